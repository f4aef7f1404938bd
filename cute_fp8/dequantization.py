"""The real values of a ScaledTensor's parts."""

import functools
from collections.abc import Callable, Sequence

import torch

from codegen.formats.passes import Result, Shape, View, dense_strides, swapped
from codegen.formats.tiling import Block, Output
from cute_fp8.casting import k_major_copy
from cute_fp8.conversion import PLANS_KEPT, Allocation, Conversion, Facts, as_matrix, facts, k_major
from cute_fp8.dtypes import INT4
from cute_fp8.packing import Packing, unpack
from cute_fp8.registration import bare_operator
from cute_fp8.rounding import format_of
from cute_fp8.scaling import scale_view, spread

Tensor = torch.Tensor


def flatten_form(block: Block, packing: Packing | None) -> list[int]:
    """All of a ScaledTensor but its tensors, as the flat list that an operator takes."""
    return [*block] if packing is None else [*block, int(packing.along_rows), packing.length]


def unflatten_form(form: Sequence[int]) -> tuple[Block, Packing | None]:
    return (form[0], form[1]), Packing(bool(form[2]), form[3]) if len(form) > 2 else None


def lies_along_rows(data: Tensor, packing: Packing | None) -> bool:
    """Whether a copy should be contiguous along the last axis but one."""
    if packing is not None:
        return packing.along_rows
    return data.dim() >= 2 and data.stride(-2) == 1 and data.stride(-1) != 1


def dequantize(data: Tensor, scale: Tensor, form: Sequence[int], dtype: torch.dtype) -> Tensor:
    if torch.compiler.is_compiling():
        return _operator(data.detach(), scale.detach(), form, dtype)
    return _dequantize(data, scale, form, dtype)


def bind_dequantize(data: Tensor, scale: Tensor, block: Block, dtype: torch.dtype) -> Callable[..., list[Tensor]]:
    """For later `(data, scale)` with these ones' layouts, not on the CPU. The result is laid out as a left operand."""
    return _plan(facts(data), scale.stride(), scale.dtype, block, k_major(data.shape, dtype), False)


def _dense(data: Tensor, packing: Packing | None, dtype: torch.dtype) -> Allocation:
    shape = tuple(data.shape) if packing is None else packing.shape(data.shape)
    strides = swapped(dense_strides(swapped(shape))) if lies_along_rows(data, packing) else dense_strides(shape)
    return Allocation(shape, strides, dtype)


def _dequantize(data: Tensor, scale: Tensor, form: Sequence[int], dtype: torch.dtype) -> Tensor:
    block, packing = unflatten_form(form)
    out, along_rows = _dense(data, packing, dtype), lies_along_rows(data, packing)
    if data.is_cpu:
        codes, wide = data if packing is None else unpack(data, packing), torch.promote_types(dtype, torch.float32)
        product = codes.detach().to(wide) * spread(scale.detach().to(wide), out.shape, block)
        return out.empty(data.device).copy_(product)
    source = facts(data)
    if packing is not None:
        if data.stride(-2 if along_rows else -1) != 1:
            data = k_major_copy(data.mT).mT if along_rows else k_major_copy(data)
        source = (out.shape, packing.strides(data.stride()), INT4, *facts(data)[3:])
    return _plan(source, scale.stride(), scale.dtype, block, out, along_rows)(data, scale)[0]


_operator = bare_operator(
    "dequantize",
    _dequantize,
    lambda data, _, form, dtype: _dense(data, unflatten_form(form)[1], dtype).empty(data.device),
)


@functools.lru_cache(PLANS_KEPT)
def _plan(
    data: Facts, scale_strides: Shape, scale_dtype: torch.dtype, block: Block, out: Allocation, along_rows: bool
) -> Conversion:
    output = Output(
        "multiply", format_of(out.dtype), scale_dtype=format_of(scale_dtype), block=block, transposed=along_rows
    )
    views = View(2, as_matrix(out.strides, 0)), scale_view(1, scale_strides, len(out.shape), block)
    return Conversion(data, 2, [out], [Result(output, views)])
