"""Runs a kernel's function once, with torch's calls intercepted, to learn the steps that every call must take."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cute_fp8.language.errors import unsupported
from cute_fp8.language.graph import ACTIVE, Trace
from cute_fp8.language.host import Host, pinned
from cute_fp8.language.loops import refuse_abandoned
from cute_fp8.language.values import FUNCTIONS, Proxy, dispatch, operand

_QUERIES = {"shape", "size", "stride", "dim", "ndim", "dtype", "numel", "element_size", "is_contiguous", "__len__"}
_QUERIES |= {"requires_grad", "is_floating_point", "__repr__", "__format__"}
_VIEWS = {"__getitem__", "t", "transpose", "permute", "view", "reshape", "squeeze", "unsqueeze", "expand", "detach"}
_REFLECTED = {f"__r{name}__": name for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")}


def _has_proxy(arguments: Any) -> bool:
    return any(isinstance(each, Proxy) or (type(each) in (tuple, list) and _has_proxy(each)) for each in arguments)


class _Interceptor(TorchFunctionMode):
    """Sends calls on tiles to the language, and calls on whole tensors to the host's record. It is per thread."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        in_loop = bool(self.trace.loops)
        if name in _QUERIES:
            return function(*args, **kwargs)
        on_tiles = _has_proxy((*args, *kwargs.values()))
        if in_loop and name in ("tensor", "as_tensor", "scalar_tensor") and not isinstance(args[0], list | tuple):
            return dispatch("to", operand(args[0]), dtype=kwargs.get("dtype"))
        # In a loop, arithmetic on a tensor such as `scale[0]` is part of the kernel.
        pointwise = name not in _VIEWS and (name.strip("_") in FUNCTIONS or name in _REFLECTED)
        if on_tiles or (pointwise and (in_loop or name == "item") and self._is_scalar(args)):
            if name in _REFLECTED:
                return dispatch(_REFLECTED[name], args[1], args[0])
            if name not in ("__getitem__", "__setitem__", "type_as", "to"):
                args = [operand(each) if isinstance(each, torch.Tensor) else each for each in args]
            if function is torch.Tensor.where:
                return args[0].where(*args[1:], **kwargs)
            return dispatch(name, *args, **kwargs)
        if not pointwise:
            args, kwargs = pinned((args, kwargs))
        return self.trace.host.call(name, function, args, kwargs, in_loop)

    @staticmethod
    def _is_scalar(args: Any) -> bool:
        sizes = [each.numel() for each in args if isinstance(each, torch.Tensor)]
        return bool(sizes) and all(size == 1 for size in sizes)


def run(function: Callable[..., Any], args: Any, kwargs: Any, host: Host, fast_accum: bool) -> Any:
    """Fills in `host.steps`, and returns what the function returned."""
    if ACTIVE.get() is not None:
        raise unsupported("one kernel cannot call another; call its plain `.function`, or call it first")
    trace = Trace(host, getattr(function, "__name__", "kernel"), fast_accum)
    token = ACTIVE.set(trace)
    try:
        # Twins need version counters, which tensors lack in inference mode.
        with torch.inference_mode(False), _Interceptor(trace):
            result = function(*args, **kwargs)
    finally:
        ACTIVE.reset(token)
    refuse_abandoned(trace, None)
    return result
