"""Matrix products of tiles."""

from typing import Any

import torch

from cute_fp8.language.errors import invalid, line_of, unsupported
from cute_fp8.language.functions import scaled
from cute_fp8.language.graph import Access, Axis, Term, current, in_scope
from cute_fp8.language.values import Value, apply, as_value, broadcast, convert, describe, spelled_as
from mma_support import DType

_EXACT_CASTS = {
    DType.F32: (torch.int8, torch.uint8, torch.int16),
    DType.F16: (torch.int8, torch.uint8),
    DType.BF16: (torch.int8, torch.uint8),
}
_ANY_BLOCK = 2**62  # the grain of a dot along a K axis whose block is not fixed


def _operand(value: Value, side: Axis | None, k: Axis) -> Access:
    """The memory that the tensor cores will read."""
    term = in_scope(value.term)
    while term.op == "cast" and term.args[0].op == "load":
        if term.args[0].attr.view.dtype not in _EXACT_CASTS.get(term.attr.dtype, ()):
            break
        term = term.args[0]
    if term.op != "load":
        raise unsupported(
            "the tensor cores read a dot's operands straight from memory, so each must be a plain `x[i, k]`. "
            "Scale the product instead, as in `cl.dot(x[i, k], w[k, j]) * scale`, or prepare the operand above the loop"
        )
    view, dims, packed = term.attr
    if k == Axis(-1, 1):
        view, dims = view._replace(shape=(*view.shape, 1), strides=(*view.strides, 1)), (*dims, (k, 1))
    name = view.root.name
    if side is None or side.number < 0:
        raise unsupported(f"the rows and columns of a product need tiles; index `{name}` with one from cl.tile")
    if any(divisor != 1 for _, divisor in dims):
        raise unsupported(f"the operand `{name}` has a divided index; expand it with repeat_interleave above the loop")
    for axis in (side, k):
        if (axis, 1) not in dims:
            raise invalid(f"the operand `{name}` has size 1 where the loop has {axis.size}, and cannot be broadcast")
    if packed not in (None, k):
        raise unsupported(f"the INT4 operand `{name}` must be packed along K; check the `dim` of its cl.int4")
    return Access(view, dims, packed)


def dot(a: Any, b: Any, acc: Any = None, out_dtype: torch.dtype | None = None, *, fast_accum: bool = False) -> Value:
    """`acc + a @ b` in float32, for tiles that are read straight from tensors.

    With `fast_accum`, an FP8 sum may stay in the tensor cores' accumulator, which is faster and less exact.
    """
    a, b = as_value(a), as_value(b)
    if a.ndim < 2 or b.ndim < 2 or a.axes[-1] != b.axes[-2]:
        raise invalid(
            f"tiles of shapes {describe(a.axes)} and {describe(b.axes)} cannot be multiplied: "
            "the left one's last dimension and the right one's last but one must be the same K tile"
        )
    k = a.axes[-1] or Axis(-1, 1)
    axes = broadcast((*broadcast(a.axes[:-2], b.axes[:-2]), a.axes[-2], b.axes[-1]))
    left, right = _operand(a, axes[-2], k), _operand(b, axes[-1], k)
    trace = current()
    sizes = [trace.sizes[key] for key in ((left, k), (right, k)) if key in trace.sizes]
    if len({size for size, _ in sizes}) > 1:
        raise invalid(
            f"`{left.view.root.name}` has shape {sizes[0][1]} and `{right.view.root.name}` has shape {sizes[1][1]}, "
            "which differ along K; if only a part of one is meant, slice it above the loop"
        )
    term = trace.record("dot", DType.F32, attr=(left, right, axes[-2], axes[-1], k, fast_accum))
    term.grain = {**dict(left.dims), **dict(right.dims), k: k.block or _ANY_BLOCK}
    term.line = line_of()
    if k.number < 0:
        term = _over_all_of_k(term, k)
    result = Value(term, torch.float32, axes)
    if acc is not None:
        result = apply("add", acc, result)
    return convert(result, out_dtype) if out_dtype else result


def _over_all_of_k(product: Term, k: Axis) -> Term:
    """`x[i, :] @ w[:, j]` is a K loop of its own."""
    trace = current()
    carry = Term("carry", DType.F32, (convert(0, torch.float32).term,), k._replace(number=-2 - len(trace.tape)))
    carry.grain = {axis: run for axis, run in product.grain.items() if axis != k}
    carry.line = product.line
    trace.tape.append(carry)
    carry.update = trace.record("add", DType.F32, (carry, product))
    return carry


@spelled_as("matmul", "mm", "bmm")
def _matmul(a: Any, b: Any, out_dtype: torch.dtype | None = None) -> Value:
    return dot(a, b, out_dtype=out_dtype)


@spelled_as("addmm", "baddbmm")
def _addmm(acc: Any, a: Any, b: Any, out_dtype: torch.dtype | None = None, *, beta: Any = 1, alpha: Any = 1) -> Value:
    product = scaled(dot(a, b), alpha)
    return (scaled(acc, beta) + product if beta != 0 else product).to(out_dtype)


@spelled_as("linear")
def _linear(x: Any, weight: Any, bias: Any = None) -> Value:
    return dot(x, weight.T, acc=bias)
