"""INT4 codes in bytes: two's complement nibbles, two neighbours in a byte, and the earlier one in the low half."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from codegen.formats.passes import Shape, swapped
from cute_fp8.dtypes import INT4


class Packing(NamedTuple):
    """Which of the last two axes is packed, and how many codes lie along it."""

    along_rows: bool
    length: int

    def shape(self, stored: Sequence[int]) -> Shape:
        """The codes' shape, from that of their bytes."""
        return self._with(stored, self.length)

    def stored_shape(self, shape: Sequence[int]) -> Shape:
        return self._with(shape, (self.length + 1) // 2)

    def strides(self, stored: Sequence[int]) -> Shape:
        """In nibbles, for bytes that are contiguous along the packed axis."""
        return self._with([2 * stride for stride in stored], 1)

    def transposed(self) -> "Packing":
        return Packing(not self.along_rows, self.length)

    def _with(self, values: Sequence[int], packed: int) -> Shape:
        return swapped((*values[:-2], values[-1], packed)) if self.along_rows else (*values[:-1], packed)


def packing_for(shape: Sequence[int], dtype: torch.dtype, along_rows: bool) -> Packing | None:
    """That of codes with this shape, or None if each has bytes of its own."""
    return Packing(along_rows, shape[-2 if along_rows else -1]) if dtype == INT4 else None


def packing_of(data: object, length: int | None, dim: int) -> Packing:
    """That of bytes which a caller has packed along `dim`, if they can hold `length` codes."""
    if not isinstance(data, torch.Tensor) or data.dtype not in (torch.uint8, torch.int8):
        given = data.dtype if isinstance(data, torch.Tensor) else type(data).__name__
        raise TypeError(f"packed INT4 codes must be a uint8 or int8 tensor, not {given}; pass data.view(torch.uint8)")
    if data.dim() < 2 or dim not in (-1, -2, data.dim() - 1, data.dim() - 2):
        raise ValueError(f"dim must be one of the last two axes, but is {dim} for bytes of shape {tuple(data.shape)}")
    most = 2 * data.size(dim)
    if length is not None and (not isinstance(length, int | torch.SymInt) or not max(most - 1, 0) <= length <= most):
        raise ValueError(f"{most // 2} bytes along axis {dim} hold {most} codes, or one fewer, but k is {length!r}")
    return Packing(dim in (-2, data.dim() - 2), most if length is None else length)


def pack(codes: torch.Tensor, packing: Packing) -> torch.Tensor:
    """The bytes of int8 codes, which saturate. A spare last nibble is zero."""
    lines = codes.mT if packing.along_rows else codes
    nibbles = F.pad(lines.clamp(-8, 7) & 15, (0, packing.length % 2)).view(torch.uint8)
    packed = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    return packed.mT if packing.along_rows else packed


def unpack(packed: torch.Tensor, packing: Packing) -> torch.Tensor:
    """The codes, as int8."""
    lines = (packed.mT if packing.along_rows else packed).view(torch.int8)
    codes = torch.stack([lines << 4 >> 4, lines >> 4], -1).flatten(-2)[..., : packing.length]
    return codes.mT if packing.along_rows else codes
