"""What the `torch.library` operators share. Calls go through them only when compiled, or recorded by autograd.

An operator takes tensors and flat lists, so a ScaledTensor travels as its data, its scale, and its block and packing.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from codegen.config import Config
from cute_fp8.arguments import AnyTensor, check_out, output_dtype, wants_gradient
from cute_fp8.dequantization import flatten_form, unflatten_form
from cute_fp8.registration import bare_operator
from cute_fp8.scaled_tensor import ScaledTensor
from cute_fp8.scaling import Scaling

OPTIONS = "str? activation, ScalarType out_dtype, bool fast_accum, bool batch_invariant, SymInt[]? config"
_NAMED: dict[tuple[int, int], Scaling] = {(0, 0): "tensor", (1, 0): "row", (0, 1): "column"}
_NO_GRADIENT = "cute_fp8.{} has no gradient; train through cute_fp8.linear, or call it under torch.no_grad()"


def scaling_of(block: Sequence[int]) -> Scaling:
    rows, columns = map(operator.index, block)  # in a fake kernel they may be symbols
    return _NAMED.get((rows, columns), (rows, columns))


def matrix(name: str) -> str:
    """The part of a schema that `flatten` fills."""
    return f"Tensor {name}, Tensor? {name}_scale, SymInt[] {name}_form"


def flatten(x: AnyTensor) -> tuple[Tensor, Tensor | None, list[int]]:
    return (x.data, x.scale, flatten_form(x.block, x.packing)) if isinstance(x, ScaledTensor) else (x, None, [0, 0])


def unflatten(data: Tensor, scale: Tensor | None, form: Sequence[int]) -> AnyTensor:
    block, packing = unflatten_form(form)
    return data if scale is None else ScaledTensor._unchecked(data, scale, scaling_of(block), packing)


def flatten_options(options: tuple[Any, ...], out: Tensor | None) -> tuple[Any, ...]:
    """The options of `gemm` and `grouped_gemm`. A config's open fields become -1."""
    activation, out_dtype, fast_accum, batch_invariant, config = options
    fields = None if config is None else [-1 if field is None else int(field) for field in config]
    return activation, output_dtype(out_dtype, out), bool(fast_accum), bool(batch_invariant), fields


def unflatten_options(flat: Sequence[Any]) -> tuple[Any, ...]:
    *others, fields = flat
    if fields is None:
        return tuple(flat)
    config = Config(*[None if field == -1 else field for field in fields])
    return *others, config._replace(swap=None if config.swap is None else bool(config.swap))


def fake_product(a: Tensor, _a_scale: Any, _a_form: Any, b: Tensor, *rest: Any, batched: bool = True) -> Tensor:
    """The result of an operator that starts with two matrices and ends with `OPTIONS`."""
    *_, out_dtype, _fast_accum, _batch_invariant, _config = rest
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if batched else ()
    return a.new_empty((*batch, a.size(-2), b.size(-1)), dtype=out_dtype)


def into(out: Tensor | None, result: Tensor, name: str) -> Tensor:
    """Serves `out=` for an operator, which always makes a new tensor."""
    if out is None:
        return result
    if wants_gradient(out, result):
        raise RuntimeError(_NO_GRADIENT.format(name))
    check_out(out, result.shape, result.device)
    return out.copy_(result)


def define(name: str, parameters: str, fake: Callable[..., Tensor]) -> Callable[[Callable[..., Tensor]], Any]:
    """Registers an operator. As with torch's own that have no derivative, it runs, and its backward pass raises."""

    def remember_shapes(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.shapes = [x.shape if isinstance(x, Tensor) and x.requires_grad else None for x in inputs]

    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refusal = _refuse_gradient(gradient, name)
        return tuple(None if shape is None else refusal.expand(shape) for shape in ctx.shapes)

    def register(function: Callable[..., Tensor]) -> Any:
        schema = f"({parameters}) -> Tensor"
        bare = bare_operator(name, function, fake, schema)
        recorded = torch.library.custom_op(f"cute_fp8::{name}_recorded", function, mutates_args=(), schema=schema)
        recorded.register_fake(fake)
        recorded.register_autograd(backward, setup_context=remember_shapes)
        return lambda *flat: (recorded if wants_gradient(*flat) else bare)(*flat)

    return register


# An operator itself, so that compiling a forward pass, which traces the backward one too, does not raise.
@torch.library.custom_op("cute_fp8::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor, name: str) -> Tensor:
    raise RuntimeError(_NO_GRADIENT.format(name))


_refuse_gradient.register_fake(lambda gradient, name: gradient.new_empty((), dtype=torch.float32))
