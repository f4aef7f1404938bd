"""Casts to and from the 8-bit floats, and the copy that makes an operand K-major."""

import functools

import torch

from codegen.formats.facts import roundings
from codegen.formats.passes import Result, View, dense_strides
from codegen.formats.tiling import Output
from cute_fp8.conversion import PLANS_KEPT, Allocation, Conversion, Facts, as_matrix, facts, k_major, require_tensor
from cute_fp8.dtypes import INT4
from cute_fp8.registration import bare_operator
from cute_fp8.rounding import FLOAT8, convert, format_of

Seed = int | torch.Tensor | None


def cast(
    x: torch.Tensor, dtype: torch.dtype, *, saturate: bool = True, rounding: str | None = None, seed: Seed = None
) -> torch.Tensor:
    """`x` by value in `dtype`, with the same bits on every device. One of the two types is an 8-bit float.

    With `saturate`, whatever is too large for an 8-bit float, infinity too, becomes its largest finite value.
    `rounding` is "nearest", "zero", "up" or "stochastic", and defaults to CUDA's for `dtype`. Stochastic rounding
    repeats with its `seed`, which by default is drawn from torch's generator. The result has no gradient.
    """
    require_tensor("x", x)
    rounding = _checked_rounding(x.dtype, dtype, saturate, rounding)
    key = seed_tensor(seed, rounding, x.device)
    if torch.compiler.is_compiling():
        return _cast_operator(x.detach(), dtype, bool(saturate), rounding, key)
    return _cast(x, dtype, bool(saturate), rounding, key)


def k_major_copy(x: torch.Tensor) -> torch.Tensor:
    """A copy of an 8- or 16-bit (..., rows, K) view whose rows are contiguous and start on multiples of 16 bytes."""
    if x.dim() < 2 or x.itemsize > 2:
        raise ValueError(f"x must have two axes or more and an 8- or 16-bit type, not {tuple(x.shape)} of {x.dtype}")
    if x.is_cpu:
        return k_major(x.shape, x.dtype).empty(x.device).copy_(x.detach())
    return _plan_copy(facts(x))(x)[0]


def check_rounding(dtype: torch.dtype, rounding: str | None) -> str:
    """The mode that `rounding` stands for, if `dtype` allows it."""
    modes = roundings(format_of(dtype))
    if rounding is not None and rounding not in modes:
        raise ValueError(f"rounding to {dtype} can be {' or '.join(map(repr, modes))}, not {rounding!r}")
    return rounding or modes[0]


def seed_tensor(seed: Seed, rounding: str, device: torch.device) -> torch.Tensor | None:
    """The seed lives on the device, so that a CUDA graph draws a new one at each replay."""
    if rounding != "stochastic":
        if seed is not None:
            raise ValueError(f'seed needs rounding="stochastic", but the rounding is {rounding!r}')
        return None
    if seed is None:
        return torch.randint(2**62, (), device=device)
    if isinstance(seed, int):
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"seed must fit in 64 bits, but is {seed}")
        return torch.full((), seed - 2**64 if seed >= 2**63 else seed, dtype=torch.int64, device=device)
    if not isinstance(seed, torch.Tensor) or (seed.dtype, seed.numel(), seed.device) != (torch.int64, 1, device):
        raise TypeError(f"seed must be an int, or an int64 tensor of one element on {device}")
    return seed.reshape(())


def _checked_rounding(source: torch.dtype, dtype: torch.dtype, saturate: bool, rounding: str | None) -> str:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    if INT4 in (source, dtype):
        raise TypeError("int4 codes are packed in a ScaledTensor; use quantize and dequantize")
    format_of(source)
    if dtype not in FLOAT8:
        if source not in FLOAT8:
            raise TypeError(f"cast converts to or from an 8-bit float; from {source} to {dtype}, use Tensor.to")
        if not saturate and not dtype.is_floating_point and dtype != torch.bool:
            raise ValueError(f"a cast to {dtype} always saturates, because it has no infinity or NaN to overflow to")
        exact = dtype.is_floating_point and (source, dtype) != (torch.float8_e8m0fnu, torch.float16)
        if exact and rounding in ("zero", "up"):
            return "nearest"
    return check_rounding(dtype, rounding)


def _cast(
    x: torch.Tensor, dtype: torch.dtype, saturate: bool, rounding: str, seed: torch.Tensor | None
) -> torch.Tensor:
    if x.is_cpu:
        return torch.empty_like(x, dtype=dtype).copy_(convert(x.detach(), dtype, saturate, rounding, seed))
    plan = _plan_cast(facts(x), dtype, saturate, rounding)
    return (plan(x) if seed is None else plan(x, seed))[0]


_cast_operator = bare_operator("cast", _cast, lambda x, dtype, *_: torch.empty_like(x, dtype=dtype))


@functools.lru_cache(PLANS_KEPT)
def _plan_cast(x: Facts, dtype: torch.dtype, saturate: bool, rounding: str) -> Conversion:
    shape, strides, source_dtype, device, aligned = x
    layout = torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride()
    order = sorted(range(len(shape)), key=lambda axis: -layout[axis])  # the axes as they lie in memory

    def in_order(values: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(values[axis] for axis in order)

    seed = View(1, as_matrix(in_order(dense_strides(shape)), 0)) if rounding == "stochastic" else None
    inputs = 2 if seed else 1
    result = Result(
        Output("cast", format_of(dtype), saturate, rounding), (View(inputs, as_matrix(in_order(layout), 0)),)
    )
    source = (in_order(shape), in_order(strides), source_dtype, device, aligned)
    return Conversion(source, inputs, [Allocation(tuple(shape), layout, dtype)], [result], seed)


@functools.lru_cache(PLANS_KEPT)
def _plan_copy(x: Facts) -> Conversion:
    shape, strides, dtype, device, aligned = x
    bits, out = torch.uint8 if dtype.itemsize == 1 else torch.uint16, k_major(shape, dtype)
    result = Result(Output("cast", format_of(bits)), (View(1, out.strides),))
    return Conversion((shape, strides, bits, device, aligned), 1, [out], [result])
