"""The library's own kernels, in the tile language. They trust their arguments, which `cute_fp8.arguments` checks.

Inside a kernel a view costs nothing at run time, so all transposing, folding and broadcasting is done here.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import cute_fp8.language as cl
from codegen.formats.passes import dense_strides
from cute_fp8.conversion import k_major
from cute_fp8.limits import MAX_EXTENT
from cute_fp8.packing import Packing
from cute_fp8.quantization import dynamic_scale

ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}
HIDDEN_BLOCK = (1, 128)  # the scaling that `gated` can quantize its output to

Matrix = Tensor | tuple[Tensor, Tensor, tuple[int, int], Packing | None]  # plain, or the parts of a ScaledTensor
Batch = tuple[Any, ...]  # the index of a tile's batch or group, if there is one


class Operand(NamedTuple):
    """Lines of K elements: the rows of a left operand, or the columns of a right one."""

    data: Tensor  # (..., lines, K)
    scale: Tensor | None = None  # has the data's axes, or none if it is one for all
    lines: int = 0  # how many lines share a scale, with 0 for all
    depth: int = 0  # how many positions of K share a scale, with 0 for all
    packed: int | None = None  # K, if the data holds INT4 codes

    def map(self, function: Callable[[Any], Any]) -> "Operand":
        return self._replace(data=function(self.data), scale=function(self.scale))

    def codes(self) -> Any:
        return self.data if self.packed is None else cl.int4(self.data, self.packed)


def gemm(
    a: Matrix,
    b: Matrix,
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor | None = None,
    out_scale: Tensor | None = None,
    *,
    activation: str | None,
    out_dtype: torch.dtype,
    b_is_weight: bool = False,
) -> Tensor:
    """`(activation(a @ b + bias) + residual) * out_scale`. A weight is (N, K) where any other `b` is (K, N)."""
    left, right = _operand(a), _operand(b, transpose=not b_is_weight)
    batch = np.broadcast_shapes(left.data.shape[:-2], right.data.shape[:-2])
    shape = (*batch, left.data.size(-2), right.data.size(-2))
    result = left.data.new_empty(shape, dtype=out_dtype) if out is None else out
    left, right, bias, residual, out = _merge_batch_axes(left, right, bias, residual, result)
    for at, i, j in _tiles(out.shape):
        (value,) = _products(left, [right], at, i, j)
        value = _epilogue(value, bias, activation, residual, at, i, j)
        out[*at, i, j] = value if out_scale is None else value * cl.load(out_scale, (0,) * out_scale.dim()).float()
    if not _can_view(result, out.shape):  # then `out` is a copy
        result.copy_(out.view(shape))
    return result


def grouped_gemm(
    a: Matrix,
    b: Matrix,
    offs: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    *,
    activation: str | None,
    out_dtype: torch.dtype,
) -> Tensor:
    """Each group of the rows of `a` times its own matrix of `b`."""
    left, right = _operand(a), _operand(b, transpose=True)
    if out is None:
        out = left.data.new_empty((left.data.size(0), right.data.size(1)), dtype=out_dtype)
    if bias is not None and bias.dim() == 2:
        bias = bias[:, None]
    for group, i, j in cl.grouped_tile(offs, out.shape):
        (value,) = _products(left, [right], (group,), i, j)
        out[i, j] = _epilogue(value, bias, activation, None, (group,), i, j)
    return out


def gated(
    x: Matrix, gate: Matrix, up: Matrix, *, activation: str | None, dtype: torch.dtype, scale_dtype: torch.dtype | None
) -> Matrix:
    """`activation(x @ gate.T) * (x @ up.T)`, laid out as a left operand. With `scale_dtype` it is quantized."""
    left, weights = _operand(x), [_operand(gate), _operand(up)]
    leading, n = left.data.shape[:-1], weights[0].data.size(0)
    m, width = math.prod(leading), HIDDEN_BLOCK[1]
    left = left.map(lambda part: part.reshape(m, part.size(-1)) if _is_matrix(part) else part)
    hidden = k_major((*leading, n), dtype).empty(left.data.device)
    out = hidden.view(m, n)
    if scale_dtype is not None:
        blocks = -(-n // width)
        # The next product reads one block's scales of many rows, so those are neighbours.
        between_blocks, *between_rows = dense_strides([blocks, *leading])
        scales = hidden.new_empty_strided((*leading, blocks), (*between_rows, between_blocks), dtype=scale_dtype)
        out_scale = scales.view(m, blocks)
    for i, j in cl.tile([m, n], block_size=[None, None if scale_dtype is None else width]):
        gates, values = _products(left, weights, (), i, j)
        values = ACTIVATIONS[activation](gates) * values
        if scale_dtype is not None:
            scale = dynamic_scale(values.abs().amax(-1), dtype, scale_dtype)
            scale = cl.cast(scale, scale_dtype, saturate=False)
            cl.store(out_scale, (i, j.id), scale)
            values = values * torch.reciprocal(scale.float())[:, None]
        out[i, j] = values
    return hidden if scale_dtype is None else (hidden, scales, HIDDEN_BLOCK, None)


def _products(left: Operand, rights: Sequence[Operand], at: Batch, i: cl.Tile, j: cl.Tile) -> list[Any]:
    """One tile of the real values of `left` times each of `rights`."""
    block = math.gcd(left.depth, *(right.depth for right in rights))
    sums = [cl.zeros([i, j]) for _ in rights]
    for k in cl.tile(left.codes().size(-1), block_size=block or None):
        for n, right in enumerate(rights):
            a, b = left.codes(), right.codes().mT
            product = cl.dot(a[_index(a, at, i, k)], b[_index(b, at, k, j)])
            if scales := _scales(left, right, at, i, j, k, block):
                product = product * functools.reduce(torch.mul, scales)  # one fused multiply-add for each element
            sums[n] = sums[n] + product
    return [_scaled(total, left, right, at, i, j) for total, right in zip(sums, rights, strict=True)]


def _scaled(total: Any, left: Operand, right: Operand, at: Batch, i: cl.Tile, j: cl.Tile) -> Any:
    """A whole sum times the scales that apply once. Two tensor scales cost one multiplication for each element."""
    scales = _scales(left, right, at, i, j)
    if len(scales) == 2 and not left.lines and not right.lines:
        scales = [scales[0] * scales[1]]
    return math.prod(scales, start=total)


def _scales(
    left: Operand, right: Operand, at: Batch, i: cl.Tile, j: cl.Tile, k: Any = None, block: int = 0
) -> list[Any]:
    """With `k`, the scales that vary along K and so apply to each block's sum. Without, those that apply once."""
    a_scale, b_scale = left.scale, right.scale  # the generated source takes its names from variables
    found = []
    for x, scale, line in ((left, a_scale, i.index[:, None]), (right, b_scale, j.index[None, :])):
        if scale is not None and bool(x.depth) == (k is not None):
            place = line // x.lines if x.lines else 0, k.id // (x.depth // block) if x.depth else 0
            found.append(cl.load(scale, _index(scale, at, *place)).float())
    return found


def _epilogue(
    value: Any, bias: Tensor | None, activation: str | None, residual: Tensor | None, at: Batch, i: Any, j: Any
) -> Any:
    if bias is not None:
        value = value + cl.load(bias, _index(bias, at, i, j)).float()
    value = ACTIVATIONS[activation](value)
    return value if residual is None else value + cl.load(residual, _index(residual, at, i, j)).float()


def _index(x: Tensor, at: Batch, row: Any, column: Any) -> tuple[Any, ...]:
    """As in broadcasting, the axes that `x` lacks are the first ones."""
    index = (*at, row, column)
    return index[len(index) - x.dim() :]


def _tiles(shape: Sequence[int]) -> Iterator[tuple[Batch, cl.Tile, cl.Tile]]:
    for *batch, i, j in cl.tile(list(shape), block_size=[1, None, None][-len(shape) :]):
        yield tuple(each.begin for each in batch), i, j


def _operand(x: Matrix, transpose: bool = False) -> Operand:
    if isinstance(x, Tensor):
        return Operand(x.mT if transpose else x)
    data, scale, block, packing = x
    packed = None if packing is None else packing.length
    if block == (0, 0) and scale.numel() == 1:
        return Operand(data.mT if transpose else data, scale.view(()), packed=packed)
    return Operand(data.mT, scale.mT, *block[::-1], packed) if transpose else Operand(data, scale, *block, packed)


def _is_matrix(x: Tensor | None) -> bool:
    return x is not None and x.dim() >= 2


def _can_view(x: Tensor, shape: Sequence[int]) -> bool:
    try:
        x.view(shape)
    except (RuntimeError, ValueError):
        return False
    return True


def _merge_batch_axes(
    left: Operand, right: Operand, bias: Tensor | None, residual: Tensor | None, out: Tensor
) -> tuple[Operand, Operand, Tensor | None, Tensor | None, Tensor]:
    """Leaves at most one batch axis, and none if all batches share `right`: one tall product reads that only once."""
    *batch, m, _ = out.shape
    count = math.prod(batch)
    if not batch:
        return left, right, bias, residual, out

    def stacked(x: Any) -> Any:
        return x.expand(*batch, m, -1).reshape(count * m, x.size(-1)) if _is_matrix(x) else x

    def batched(x: Any) -> Any:
        return x.expand(*batch, -1, -1).reshape(count, *x.shape[-2:]) if _is_matrix(x) and x.dim() > 2 else x

    by_rows = [x for x in (left.data, left.scale, bias, residual, out) if x is not None and _is_matrix(x)]
    if (
        math.prod(right.data.shape[:-2]) == 1
        and count * m <= MAX_EXTENT
        and (left.lines == 1 or not _is_matrix(left.scale))
        and all(_can_view(x.expand(*batch, m, -1), (count * m, x.size(-1))) for x in by_rows)
    ):
        shared = right.map(lambda x: x.view(x.shape[-2:]) if _is_matrix(x) else x)
        return left.map(stacked), shared, stacked(bias), stacked(residual), stacked(out)
    return left.map(batched), right.map(batched), batched(bias), batched(residual), batched(out)
