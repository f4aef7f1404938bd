"""Quantization to 8 or 4 bits. Every path follows one formula:

scale = dynamic_scale(amax(abs(block)))
code = cast(x * reciprocal(scale))
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from codegen.formats.facts import SMALLEST_GIVEN_SCALE, scale_factor, scale_floor
from codegen.formats.passes import Result, Shape, View, block_counts, dense_strides, swapped
from codegen.formats.tiling import Block, Output
from cute_fp8.casting import Seed, check_rounding, seed_tensor
from cute_fp8.conversion import PLANS_KEPT, Allocation, Conversion, Facts, as_matrix, facts, k_major, require_tensor
from cute_fp8.dtypes import INT4
from cute_fp8.packing import Packing, pack, packing_for
from cute_fp8.registration import bare_operator
from cute_fp8.rounding import convert, format_of
from cute_fp8.scaled_tensor import ScaledTensor, signature_of
from cute_fp8.scaling import (
    SCALE_DTYPES,
    Scaling,
    block_of,
    check_scale,
    check_scaling,
    scale_view,
    spread,
    transposed,
)

_CODE_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, INT4)
_DYNAMIC_SIDES = (0, 1, 2, 4, 8, 16, 32, 64, 128)


def quantize(
    x: torch.Tensor,
    scaling: Scaling = "row",
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scale: torch.Tensor | float | None = None,
    scale_dtype: torch.dtype = torch.float32,
    rounding: str = "nearest",
    seed: Seed = None,
) -> ScaledTensor:
    """`x` in E4M3, E5M2, int8 or packed int4, with a scale for the "tensor", each "row", each "column", or each block.

    The scales map each block's largest magnitude to the largest code, unless `scale` gives them. (1, 32) blocks with
    `scale_dtype=torch.float8_e8m0fnu` are MXFP8. `rounding` and `seed` are as for `cast`.

    The result is laid out for `gemm`: as its right operand with "column" scaling or blocks taller than wide, and
    otherwise as its left operand, or its right one after `.T`. It has no gradient.
    """
    scaling = _check(x, scaling, dtype, scale_dtype, rounding, dynamic=scale is None)
    key = seed_tensor(seed, rounding, x.device)
    if scale is not None:
        scale = _given_scale(scale, x, scaling, scale_dtype)
        scale_dtype = scale.dtype
    data, *made = _run(x, _flat([_request(scaling)]), dtype, scale, scale_dtype, rounding, key)
    return ScaledTensor._unchecked(
        data, made[0] if scale is None else scale, scaling, _packing(x.shape, scaling, dtype)
    )


def quantize_with_transpose(
    x: torch.Tensor,
    scaling: Scaling = "row",
    transposed_scaling: Scaling | None = None,
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scale_dtype: torch.dtype = torch.float32,
    rounding: str = "nearest",
    seed: Seed = None,
) -> tuple[ScaledTensor, ScaledTensor]:
    """`quantize(x, scaling)` and `quantize(x.mT, transposed_scaling)`, from the same reading of `x`.

    `transposed_scaling` speaks of the axes of `x.mT`, and defaults to `scaling`. With stochastic rounding an element
    gets the same noise in both results.
    """
    first = _check(x, scaling, dtype, scale_dtype, rounding)
    second = _check(x, first if transposed_scaling is None else transposed_scaling, dtype, scale_dtype, rounding)
    if x.dim() < 2:
        raise ValueError(f"x needs two axes to be transposed, but has shape {tuple(x.shape)}")
    rows, columns, along_rows = _request(second)
    requests = _flat([_request(first), (columns, rows, 1 - along_rows)])
    made = _run(x, requests, dtype, None, scale_dtype, rounding, seed_tensor(seed, rounding, x.device))
    other = ScaledTensor._unchecked(made[2], made[3], transposed(second), packing_for(x.shape, dtype, not along_rows))
    return ScaledTensor._unchecked(made[0], made[1], first, _packing(x.shape, first, dtype)), other.T


def bind_quantize(
    x: torch.Tensor,
    scaling: Scaling = "row",
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scale: torch.Tensor | None = None,
    scale_dtype: torch.dtype = torch.float32,
) -> Callable[..., ScaledTensor]:
    """`quantize` with its checks and planning done once: call the result as `(x, scale=None)`.

    The caller vouches that later tensors have these ones' shapes, strides, dtypes, device and 16-byte alignment.
    """
    scaling = _check(x, scaling, dtype, scale_dtype, "nearest", dynamic=scale is None)
    if x.is_cpu or x.numel() == 0:
        return lambda x, scale=None: quantize(x, scaling, dtype=dtype, scale=scale, scale_dtype=scale_dtype)
    requests, packing, wrap = _flat([_request(scaling)]), _packing(x.shape, scaling, dtype), ScaledTensor._unchecked
    if scale is None:
        plan = _plan(facts(x), requests, dtype, None, scale_dtype, "nearest")
        data, scales = _allocations(x.shape, _requests(requests)[0], dtype, scale_dtype)
        signature = signature_of((*data, x.device, True), (*scales, x.device, True), scaling, packing)

        def dynamic(x: torch.Tensor, scale: None = None) -> ScaledTensor:
            data, scales = plan(x)
            return wrap(data, scales, scaling, packing, signature)

        return dynamic
    shaped = _given_scale(scale, x, scaling, scale_dtype)
    plan = _plan(facts(x), requests, dtype, shaped.stride(), shaped.dtype, "nearest")
    layout = None if shaped.shape == scale.shape else (shaped.shape, shaped.stride())

    def static(x: torch.Tensor, scale: torch.Tensor) -> ScaledTensor:
        return wrap(plan(x, scale)[0], scale.as_strided(*layout) if layout else scale, scaling, packing)

    return static


def dynamic_scale(amax: Any, dtype: torch.dtype = torch.float8_e4m3fn, scale_dtype: torch.dtype = torch.float32) -> Any:
    """The FP32 scale of a block whose largest magnitude is `amax`: an FP32 tensor, or a value in a tile kernel.

    For a narrower `scale_dtype`, cast the result to it without saturation before taking the reciprocal.
    """
    return torch.clamp(amax * scale_factor(format_of(dtype)), min=scale_floor(format_of(scale_dtype)))


class _Request(NamedTuple):
    """One result, in the axes of `x`."""

    block: Block
    along_rows: bool  # whether the data is contiguous along the rows


def _request(scaling: Scaling) -> tuple[int, int, int]:
    rows, columns = block_of(scaling)
    return rows, columns, int(scaling == "column" or rows > columns > 0)


def _packing(shape: Shape, scaling: Scaling, dtype: torch.dtype) -> Packing | None:
    return packing_for(shape, dtype, bool(_request(scaling)[2]))


def _flat(requests: Sequence[tuple[int, int, int]]) -> tuple[int, ...]:
    """Operators take only flat lists."""
    return sum(requests, ())


def _requests(flat: Sequence[int]) -> list[_Request]:
    return [_Request((flat[i], flat[i + 1]), bool(flat[i + 2])) for i in range(0, len(flat), 3)]


def _check(
    x: torch.Tensor, scaling: Scaling, dtype: torch.dtype, scale_dtype: torch.dtype, rounding: str, dynamic: bool = True
) -> Scaling:
    require_tensor("x", x)
    if not x.is_floating_point():
        raise TypeError(f"x must hold floating-point numbers, not {x.dtype}")
    if dtype not in _CODE_DTYPES:
        raise TypeError(f"dtype must be float8_e4m3fn, float8_e5m2, int8 or int4, not {dtype}")
    if dtype == INT4 and x.dim() < 2:
        raise ValueError(f"int4 codes are packed along one of two axes, but x has shape {tuple(x.shape)}")
    if scale_dtype not in SCALE_DTYPES:
        raise TypeError(f"scale_dtype must be float32, bfloat16, float16 or float8_e8m0fnu, not {scale_dtype}")
    if rounding != "nearest":
        check_rounding(dtype, str(rounding))
    scaling = check_scaling(scaling, x.dim())
    rows, columns = block_of(scaling)
    if dynamic and not (rows in _DYNAMIC_SIDES and columns in _DYNAMIC_SIDES):
        raise ValueError(f"without scale=, a block's sides must be powers of two up to 128, not {scaling}")
    return scaling


def _given_scale(scale: torch.Tensor | float, x: torch.Tensor, scaling: Scaling, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(scale, (int, float)):
        if scaling != "tensor" or dtype != torch.float32:
            raise ValueError(
                f'a number can only be a float32 "tensor" scale; for {scaling!r} and {dtype} pass a tensor'
            )
        return torch.full((), scale, dtype=torch.float32, device=x.device)
    scale = check_scale(scale, x.shape, x.device, scaling)
    if dtype not in (torch.float32, scale.dtype):
        raise ValueError(f"scale_dtype is {dtype}, but the given scale is {scale.dtype}")
    return scale.detach() if scale.requires_grad else scale


def _allocations(
    shape: Shape, request: _Request, dtype: torch.dtype, scale_dtype: torch.dtype
) -> tuple[Allocation, Allocation]:
    """The data, and its dynamic scales. A GEMM reads one K block's scales of many rows, so those are neighbours.

    Those of MXFP8 lie along K instead, as checkpoints store them.
    """
    packing = packing_for(shape, dtype, request.along_rows)
    stored = (shape, dtype) if packing is None else (packing.stored_shape(shape), torch.uint8)
    data = k_major(*stored, request.along_rows)
    if request.block == (0, 0):
        return data, Allocation((), (), scale_dtype)
    counts = block_counts(shape, request.block)
    rows, columns = request.block
    if request.block == (32, 1):
        return data, Allocation(counts, swapped(dense_strides(swapped(counts))), scale_dtype)
    if min(rows, columns) != 1 or request.block == (1, 32):
        return data, Allocation(counts, dense_strides(counts), scale_dtype)
    *lines, blocks = counts if rows == 1 else swapped(counts)
    between_blocks, *between_lines = dense_strides([blocks, *lines])
    strides = (*between_lines, between_blocks)
    return data, Allocation(counts, strides if rows == 1 else swapped(strides), scale_dtype)


def _outputs(
    shape: Shape, requests: Sequence[int], dtype: torch.dtype, dynamic: bool, scale_dtype: torch.dtype
) -> list[Allocation]:
    return [part for r in _requests(requests) for part in _allocations(shape, r, dtype, scale_dtype)[: 1 + dynamic]]


def _run(*arguments: Any) -> list[torch.Tensor]:
    if torch.compiler.is_compiling():
        return _quantize_operator(*[x.detach() if isinstance(x, torch.Tensor) else x for x in arguments])
    return _quantize(*arguments)


def _quantize(
    x: torch.Tensor,
    requests: Sequence[int],
    dtype: torch.dtype,
    scale: torch.Tensor | None,
    scale_dtype: torch.dtype,
    rounding: str,
    seed: torch.Tensor | None,
) -> list[torch.Tensor]:
    """The data of each request, each followed by its scales unless they are given."""
    if not x.is_cpu and x.numel():
        plan = _plan(facts(x), tuple(requests), dtype, None if scale is None else scale.stride(), scale_dtype, rounding)
        return plan(x, *[tensor for tensor in (scale, seed) if tensor is not None])
    values, made = x.detach().float(), []
    for block, along_rows in _requests(requests):
        if scale is None:
            scales = convert(dynamic_scale(_amax(values, block), dtype, scale_dtype), scale_dtype, saturate=False)
            factor = scales.float().reciprocal()
        else:
            factor = torch.where(scale.float().abs() < SMALLEST_GIVEN_SCALE, 0.0, scale.float().reciprocal())
        packing, scaled = packing_for(x.shape, dtype, along_rows), values * spread(factor, x.shape, block)
        codes = convert(scaled, torch.int8 if packing else dtype, rounding=rounding, seed=seed)
        made.append(pack(codes, packing) if packing else codes)
        made += [scales] if scale is None else []
    outputs = _empty_outputs(x, requests, dtype, scale, scale_dtype)
    return [output.copy_(value) for output, value in zip(outputs, made, strict=True)]


def _empty_outputs(
    x: torch.Tensor,
    requests: Sequence[int],
    dtype: torch.dtype,
    scale: torch.Tensor | None,
    scale_dtype: torch.dtype,
    *_: Any,
) -> list[torch.Tensor]:
    return [output.empty(x.device) for output in _outputs(x.shape, requests, dtype, scale is None, scale_dtype)]


_quantize_operator = bare_operator("quantize", _quantize, _empty_outputs)


def _amax(values: torch.Tensor, block: Block) -> torch.Tensor:
    counts = () if block == (0, 0) else block_counts(values.shape, block)
    if values.numel() == 0:
        return values.new_zeros(counts)
    if not counts:
        return values.abs().amax()
    rows, columns = block[0] or values.shape[-2], block[1] or values.shape[-1]
    padded = F.pad(values.abs(), (0, -values.shape[-1] % columns, 0, -values.shape[-2] % rows))
    return padded.reshape(*counts[:-1], rows, counts[-1], columns).amax((-3, -1))


@functools.lru_cache(PLANS_KEPT)
def _plan(
    x: Facts,
    requests: tuple[int, ...],
    dtype: torch.dtype,
    scale_strides: Shape | None,
    scale_dtype: torch.dtype,
    rounding: str,
) -> Conversion:
    shape, dynamic, stochastic = x[0], scale_strides is None, rounding == "stochastic"
    inputs = 1 + (not dynamic) + stochastic
    outputs, results = _outputs(shape, requests, dtype, dynamic, scale_dtype), []
    for i, (block, along_rows) in enumerate(_requests(requests)):
        slot, packing, stored = inputs + 2 * i, packing_for(shape, dtype, along_rows), outputs[2 * i].strides
        data = View(slot, packing.strides(stored) if packing else as_matrix(stored, 0))
        scale_slot, strides = (slot + 1, outputs[2 * i + 1].strides) if scale_strides is None else (1, scale_strides)
        output = Output("dynamic" if dynamic else "given", format_of(dtype), rounding=rounding)
        output = output._replace(scale_dtype=format_of(scale_dtype), block=block, transposed=along_rows)
        results.append(Result(output, (data, scale_view(scale_slot, strides, len(shape), block))))
    seed = View(inputs - 1, as_matrix(dense_strides(shape), 0)) if stochastic else None
    return Conversion(x, inputs, outputs, results, seed)
