"""What the device code and the torch code must agree on to give the same bits."""

import enum
from typing import NamedTuple

from mma_support import DType


class Fnuz(enum.Enum):
    """AMD's 8-bit floats. They can be converted but not multiplied, so they are no `DType`."""

    E4M3 = enum.auto()
    E5M2 = enum.auto()

    @property
    def bits(self) -> int:
        return 8

    @property
    def bytes(self) -> int:
        return 1

    def __repr__(self) -> str:
        return f"Fnuz.{self.name}"


Format = DType | Fnuz


class Minifloat(NamedTuple):
    """A signed 8-bit float. The code after `largest_code` is what an overflow gives: infinity or NaN."""

    mantissa_bits: int
    bias: int
    largest_code: int
    nan_code: int
    has_infinity: bool = False

    def magnitude(self, code: int) -> float:
        """The value of a code without its sign, as if no code were special."""
        exponent, mantissa = divmod(code, 1 << self.mantissa_bits)
        return (min(exponent, 1) + mantissa / (1 << self.mantissa_bits)) * 2.0 ** (max(exponent, 1) - self.bias)

    @property
    def has_negative_zero(self) -> bool:
        return self.nan_code != 0x80


MINIFLOATS: dict[Format, Minifloat] = {
    DType.E4M3: Minifloat(3, 7, 0x7E, 0x7F),
    DType.E5M2: Minifloat(2, 15, 0x7B, 0x7F, has_infinity=True),
    Fnuz.E4M3: Minifloat(3, 8, 0x7F, 0x80),
    Fnuz.E5M2: Minifloat(2, 16, 0x7F, 0x80),
}

# Odd multipliers with well-mixed bits, for the hash behind stochastic rounding.
HASH_MULTIPLIERS = (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35)

# A given scale below this counts as zero, because FP32 cannot hold its reciprocal.
SMALLEST_GIVEN_SCALE = 2.0**-127


def roundings(dtype: Format) -> tuple[str, ...]:
    """The modes in which a float can be rounded to a type. The first is the default, which is CUDA's."""
    if isinstance(dtype, Fnuz) or dtype in MINIFLOATS:
        return ("nearest", "zero", "up", "stochastic")
    if dtype is DType.E8M0:
        return ("up", "zero")
    return ("nearest",) if dtype.is_float or dtype is DType.BOOL else ("zero", "nearest", "up")


def scale_factor(dtype: Format) -> float:
    """What a block's largest magnitude is multiplied by, in FP32, to give its scale."""
    form = MINIFLOATS.get(dtype)
    return 1 / (form.magnitude(form.largest_code) if form else 2 ** (dtype.bits - 1) - 1)


def scale_floor(scale_dtype: Format) -> float:
    """The smallest dynamic scale. It is a normal number of its type, and has a finite reciprocal."""
    return 2.0**-14 if scale_dtype is DType.F16 else 2.0**-126
