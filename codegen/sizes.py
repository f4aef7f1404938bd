"""The integers that a kernel reads at each launch. They reach it as one array, which is cheaper than many arguments."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from codegen.plan import Number, Plan

RECIPROCAL_BITS = 62


def reciprocal(divisor: int) -> int:
    """With this, a multiplication divides any 31-bit number exactly, several times sooner than the GPU could."""
    return (1 << RECIPROCAL_BITS) // divisor + 1


class Sizes(NamedTuple):
    b: Number
    m: Number
    n: Number
    clusters: Number  # in the grid
    band: Number  # clusters' worth of M that are swept along N together, so that their operand stays in L2
    shared: Number  # the last tiles, whose steps stream-K shares out evenly among the clusters
    k: tuple[Number, ...]
    reciprocals: tuple[Number, ...]  # of a band's tiles, of `band`, and of the last band
    strides: tuple[tuple[Number, ...], ...]  # in elements

    def words(self) -> tuple[int, ...]:
        return (*self[:-3], *self.k, *self.reciprocals, *(stride for strides in self.strides for stride in strides))

    @classmethod
    def read(cls, plan: Plan, narrow: Iterator[Number], wide: Iterator[Number]) -> "Sizes":
        """The inverse of `words`. Both iterators advance through the one array, giving 32 and 64 bits."""
        b, m, n, clusters, band, shared, *k = islice(narrow, 6 + len(plan.loops))
        reciprocals = tuple(islice(wide, 3))
        strides = tuple(tuple(islice(wide, len(buffer.dims))) for buffer in plan.buffers)
        return cls(b, m, n, clusters, band, shared, tuple(k), reciprocals, strides)
