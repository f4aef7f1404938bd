"""The integers that a kernel reads at each launch. They reach it as one array, which is cheaper than many arguments."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from codegen.plan import Number, Plan


class Sizes(NamedTuple):
    b: Number
    m: Number
    n: Number
    clusters: Number  # in the grid
    band: Number  # clusters' worth of M that are swept along N together, so that their operand stays in L2
    k: tuple[Number, ...]
    strides: tuple[tuple[Number, ...], ...]  # in elements

    def words(self) -> tuple[int, ...]:
        return (*self[:-2], *self.k, *(stride for strides in self.strides for stride in strides))

    @classmethod
    def read(cls, plan: Plan, narrow: Iterator[Number], wide: Iterator[Number]) -> "Sizes":
        """The inverse of `words`. Both iterators advance through the one array, giving 32 and 64 bits."""
        b, m, n, clusters, band, *k = islice(narrow, 5 + len(plan.loops))
        strides = tuple(tuple(islice(wide, len(buffer.dims))) for buffer in plan.buffers)
        return cls(b, m, n, clusters, band, tuple(k), strides)
