"""What makes a warm call cheap: a key that describes the arguments, and a plan for each key that has been checked."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from codegen.config import Config
from cute_fp8.decorator import kernel
from cute_fp8.scaled_tensor import ScaledTensor

Plan = Callable[..., Any]

LIMIT = 8192  # past this many plans, the oldest is forgotten
known: dict[Any, Any] = {}
_lock = threading.Lock()


def describe(x: Any) -> Any:
    """All of an argument that a plan may depend on."""
    if type(x) is ScaledTensor:
        return x.signature
    try:
        return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15, x.requires_grad
    except AttributeError:
        return getattr(x, "signature", type(x))  # a subclass, or something that the checks will refuse


def find(key: Any) -> Any:
    try:
        return known.get(key)
    except TypeError:  # an unhashable option, which the checks will name
        return None


def remember(key: Any, plan: Any) -> Any:
    with _lock, contextlib.suppress(TypeError):
        known[key] = plan
        while len(known) > LIMIT:
            del known[next(iter(known))]
    return plan


def bind(
    function: Callable[..., Any],
    *args: Any,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    config: Config | None = None,
    **constants: Any,
) -> Plan:
    """One of `cute_fp8.kernels`, as a function of positional arguments that `describe` cannot tell from `args`."""

    @kernel(backend="cute", config=config, fast_accum=fast_accum, batch_invariant=batch_invariant)
    @functools.wraps(function)
    def specialized(*args: Any) -> Any:
        parts = [(x.data, x.scale, x.block, x.packing) if isinstance(x, ScaledTensor) else x for x in args]
        return function(*parts, **constants)

    return specialized.bind(*map(_distinct, args))


def _distinct(x: Any) -> Any:
    """A trace reads a tensor that is passed twice from one place, and later calls may pass two."""
    if isinstance(x, ScaledTensor):
        return ScaledTensor._unchecked(x.data.detach(), x.scale.detach(), x.scaling, x.packing)
    if isinstance(x, tuple):
        return tuple(map(_distinct, x))
    return x.detach() if isinstance(x, torch.Tensor) else x


def deferred(*binders: Callable[..., Plan]) -> list[Plan]:
    """Steps that each bind themselves to the first arguments they get, which may be an earlier step's results."""

    def first_call(position: int, *args: Any) -> Any:
        steps[position] = binders[position](*args)
        return steps[position](*args)

    steps: list[Plan] = [functools.partial(first_call, position) for position in range(len(binders))]
    return steps


def writing_to_out(plan: Plan, *args: Any) -> Plan:
    """`plan`, for calls like this one, whose last argument is the output or None."""
    if args[-1] is None:
        return plan
    # The kernel refuses every other overlap, but would take the very same elements for an update in place.
    twins = [at for at, x in enumerate(args[:-1]) if isinstance(x, torch.Tensor) and x.numel() == args[-1].numel()]

    def write(*args: Any) -> Any:
        out = args[-1]
        for at in twins:
            if args[at].data_ptr() == out.data_ptr() != 0:
                raise ValueError("out overlaps an input; use a separate output")
        plan(*args)
        torch.autograd.graph.increment_version(out)  # so that autograd notices if it had saved the old values
        return out

    return write
