"""A program together with the sizes, strides and GPU of one call."""

from typing import NamedTuple

from codegen.ir import Buffer, Extents, Program
from mma_support import Atom, DType, find_atom


class Target(NamedTuple):
    arch: str  # such as "sm_90a"
    sm_count: int
    family: str | None = None  # forces a kernel family in place of the table's choice
    software_fp8: bool = False  # converts FP8 by bit arithmetic
    imitated: bool = False  # uses the warp family's FP8 atoms even where the assembler imitates them

    def atom(self, a: DType, b: DType) -> Atom:
        return find_atom(self.arch, a, b, self.family, software_fp8=self.software_fp8, imitated=self.imitated)


class Layout(NamedTuple):
    """Where a buffer's elements lie."""

    strides: tuple[int, ...]  # in elements, one for each of the buffer's dimensions
    aligned: bool  # whether the address is a multiple of 16


class Problem(NamedTuple):
    """B, M and N are at least 1. Each dot operand is `packed_along` k, and is readable even where K is 0."""

    program: Program
    extents: Extents
    layouts: tuple[Layout, ...]  # one for each buffer
    target: Target
    batch_invariant: bool = False


def packed_along(axis: str, buffer: Buffer, layout: Layout) -> bool:
    """Whether the buffer consists of contiguous lines along `axis` that each start on a multiple of 16 bytes.

    Bulk copies need this. Only the batch stride may be zero.
    """
    return (
        layout.aligned
        and buffer.divisor(axis) == 1
        and all(
            stride == 1
            if dim.axis == axis
            else stride * buffer.dtype.bits % 128 == 0 and (stride > 0 or dim.axis == "b")
            for dim, stride in zip(buffer.dims, layout.strides, strict=True)
        )
    )
