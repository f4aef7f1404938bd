"""The conversions in torch operations: what CPU tensors and the interpreter run.

They give the same bits as `codegen.device.convert`. `Tensor.to` would not: how it overflows, how it rounds E8M0 and
what it does on the way to integers all depend on torch's version.
"""

import math

import torch

from codegen.formats.facts import HASH_MULTIPLIERS, MINIFLOATS, Fnuz, Format, Minifloat, roundings
from cute_fp8.dtypes import to_dtype

FNUZ = {torch.float8_e4m3fnuz: Fnuz.E4M3, torch.float8_e5m2fnuz: Fnuz.E5M2}
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, *FNUZ)

_INFINITY = 0x7F800000
_WORD = 0xFFFFFFFF


def format_of(dtype: torch.dtype) -> Format:
    return FNUZ[dtype] if dtype in FNUZ else to_dtype(dtype)


def convert(
    x: torch.Tensor,
    dtype: torch.dtype,
    saturate: bool = True,
    rounding: str | None = None,
    seed: torch.Tensor | None = None,
    position: torch.Tensor | None = None,
) -> torch.Tensor:
    """`x` as `dtype`, for any two types. Floats saturate on the way to integers, and integers wrap.

    Stochastic rounding takes a `seed` and each element's `position`: int64 tensors that broadcast with `x`.
    Positions count in row-major order unless they are given.
    """
    target = format_of(dtype)
    rounding = rounding or roundings(target)[0]
    if x.dtype in FLOAT8:
        x = x.float()
    if dtype is torch.float8_e8m0fnu:
        return _e8m0(_odd_float(x), saturate, rounding).to(torch.uint8).view(dtype)
    if target not in MINIFLOATS:
        to_integer = x.is_floating_point() and not dtype.is_floating_point and dtype is not torch.bool
        return _integer(x, dtype, rounding) if to_integer else x.to(dtype)
    form, x, random = MINIFLOATS[target], _odd_float(x), None
    if rounding == "nearest" and saturate and form.has_negative_zero:  # within the range, all versions of torch agree
        largest = form.magnitude(form.largest_code)
        codes = x.clamp(-largest, largest).to(dtype).view(torch.uint8)
        return codes.masked_fill_(x.isnan(), form.nan_code).view(dtype)
    if rounding == "stochastic":
        assert seed is not None
        random = random_bits(
            seed, torch.arange(x.numel(), device=x.device).view(x.shape) if position is None else position
        )
    return _fp8(x, form, saturate, rounding, random).to(torch.uint8).view(dtype)


def random_bits(seed: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
    """32 bits for each position, held in int64."""
    first, second, third = HASH_MULTIPLIERS

    def mix(word: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        word = word & _WORD
        word = (word ^ word >> 16) * second & _WORD
        word = (word ^ word >> 13 ^ key) * third & _WORD
        return word ^ word >> 16

    key = mix(seed + first, seed >> 32)
    return mix(position * first + (position >> 32) * third + key, mix(key, seed))


def _odd_float(x: torch.Tensor) -> torch.Tensor:
    """Narrows to FP32, setting the last bit if any was lost, so that a second rounding is still correct."""
    if x.dtype is torch.float32 or x.itemsize < 4:
        return x.float()
    wide = x.double()
    if x.dtype in (torch.int64, torch.uint64):
        bits = x.view(torch.int64)
        coarse = (bits >> 11 | (bits & 0x7FF != 0)) << 11
        wide = torch.where(wide.abs() < 2.0**53, wide, coarse.view(x.dtype).double())
    near = wide.float()
    toward_zero = near.view(torch.int32) - (near.abs().double() > wide.abs()).int()
    return torch.where(near.double() == wide, near, (toward_zero | 1).view(torch.float32))


def _fp8(x: torch.Tensor, form: Minifloat, saturate: bool, rounding: str, random: torch.Tensor | None) -> torch.Tensor:
    negative = x.signbit()
    clamped = x.abs().nan_to_num().clamp(max=form.magnitude(form.largest_code + 1))
    exponent = (clamped.view(torch.int32) >> 23).clamp(min=128 - form.bias)
    steps = clamped * (254 + form.mantissa_bits - exponent << 23).view(torch.float32)
    whole = steps.round() if rounding == "nearest" else steps.floor()
    if random is not None:
        whole = whole + (steps - whole >= 1 - (random >> 9).float() * 2.0**-23)
    elif rounding == "up":
        whole = torch.where(negative, whole, steps.ceil())
    code = whole.int() + (exponent - (128 - form.bias) << form.mantissa_bits)
    if saturate:
        code = code.clamp(max=form.largest_code)
    elif rounding in ("zero", "up"):  # a finite value that rounds toward zero cannot overflow
        code = torch.where(x.isfinite() & (negative | (rounding == "zero")), code.clamp(max=form.largest_code), code)
    signed = negative if form.has_negative_zero else negative & (code != 0)
    return torch.where(x.isnan(), form.nan_code, code | signed * 0x80)


def _e8m0(x: torch.Tensor, saturate: bool, rounding: str) -> torch.Tensor:
    bits = (x.view(torch.int32) & 0x7FFFFFFF).clamp(max=_INFINITY)
    code = torch.where(bits > 0x400000, bits + 0x7FFFFF >> 23, 0) if rounding == "up" else bits >> 23
    return torch.where(x.isnan(), 0xFF, code.clamp(max=0xFE) if saturate else code)


def _integer(x: torch.Tensor, dtype: torch.dtype, rounding: str) -> torch.Tensor:
    whole = {"zero": torch.trunc, "nearest": torch.round, "up": torch.ceil}[rounding](x.double())
    limits = torch.iinfo(dtype)
    if limits.bits < 64:
        return whole.nan_to_num().clamp(limits.min, limits.max).long().to(dtype)
    # FP64 cannot hold the upper limit, and torch has little arithmetic for uint64, so this works on int64 bits.
    lowest = torch.iinfo(torch.int64).min
    inside = whole.nan_to_num().clamp(limits.min, math.nextafter(limits.max + 1, 0))
    bits = torch.where(inside >= 2.0**63, inside - 2.0**64, inside).long()
    bits = torch.where(whole >= float(limits.max + 1), ~lowest if dtype.is_signed else -1, bits)
    return torch.where(x.isnan(), lowest, bits).view(dtype)
