"""A part of a tile: the 16 rows and some columns that one warp works on at a time.

Of every 16 × 8 elements, a thread holds two neighbouring columns of two rows that are 8 apart, as the tensor cores
leave them.
"""

import functools
import itertools
from typing import Any

from cutlass import Float32, Int32, cute

from codegen.device import memory, pointwise
from codegen.device.context import Context, divide
from codegen.device.control import Value, ptx, select, when
from codegen.device.fragment import Fragment, element, elementwise
from codegen.device.schedule import Work
from codegen.device.vectors import Vectors
from codegen.plan import WARP_ROWS, round_up

_COMBINE = {"sum": pointwise.add, "amax": pointwise.maximum, "amin": pointwise.minimum}
_REDUCTION_BARRIER = 1


class Part:
    def __init__(self, context: Context, work: Work, row_pass: int, cols: range, lane: Value) -> None:
        self.context, self.tiling, self.work = context, context.tiling, work
        self.row_pass, self.cols, self.lane = row_pass, cols, lane  # `cols` steps by 8
        self.first_row = context.first_row(row_pass)
        self.row, self.pair = self.first_row + (lane >> 2), (lane & 3) * 2
        self.fixed = {"b": work.origin["b"]}  # positions that the whole part shares
        self.vectors: Vectors | None = None
        self.vector_block = 0

    def index(self, axis: str) -> Fragment:
        """The positions along b, m or n."""
        origin = self.work.origin[axis]
        if axis == self.tiling.row_axis:
            return [[origin + self.row], [origin + self.row + 8]]
        if axis == self.tiling.col_axis:
            first = origin + self.pair
            return [[first + (col + half) for col in self.cols for half in (0, 1)]]
        return [[origin]]

    def load(self, name: str) -> Fragment:
        if self.vectors and name in self.vectors.sizes:
            return self.vectors.read(name, self.vector_block, self.row, self.pair, self.cols)
        axes = [axis for axis in "mn" if self.context.plan.buffer(name).divisor(axis)]

        def fetch(*positions: Value) -> Value:
            position = {**self.fixed, **dict(zip(axes, positions, strict=True))}
            return self.context.fetch(self.context.address(name, position), name)[0]

        clamped = [elementwise(functools.partial(self.work.clamped, axis))(self.index(axis)) for axis in axes]
        return elementwise(fetch)(*clamped) if axes else [[fetch()]]

    def reduce(self, values: Fragment, kind: str, axis: str, block: int) -> Fragment:
        if (axis, block) not in self.context.plan.reductions:
            block = round_up(block, WARP_ROWS)  # as the plan does for one that spans its whole axis
        kind_of = type(values[0][0])
        if kind == "sum":
            neutral = kind_of(0)
        else:
            largest = float("inf") if kind_of is Float32 else 2 ** (kind_of.width - 1) - 1
            neutral = kind_of(largest if kind == "amin" else -largest - (kind_of is not Float32))
        exists = pointwise.lt(self.index(axis), [[self.work.end[axis]]])
        values = elementwise(lambda keep, value: select(keep, value, neutral))(exists, values)
        reduce = self._across_columns if axis == self.tiling.col_axis else self._across_rows
        return reduce(values, _COMBINE[kind], block)

    def _across_lanes(self, values: Fragment, combine: Any, distances: tuple[int, ...]) -> Fragment:
        for distance in distances:
            values = combine(
                values, elementwise(functools.partial(cute.arch.shuffle_sync_bfly, offset=distance))(values)
            )
        return values

    def _across_columns(self, values: Fragment, combine: Any, block: int) -> Fragment:
        held = min(-(-block // 8), len(self.cols)) * 2
        totals = []
        for first in range(0, len(values[0]), held):
            columns = [[[line[col]] for line in values] for col in range(first, first + held)]
            totals.append(self._across_lanes(functools.reduce(combine, columns), combine, (1, 2)))
        if len(totals) == 1:
            return totals[0]
        return [[total[row][0] for total in totals for _ in range(held)] for row in range(len(values))]

    def _across_rows(self, values: Fragment, combine: Any, block: int) -> Fragment:
        """The warps meet in shared memory. A tiling with such a reduction has one row pass."""
        context, tiling = self.context, self.tiling
        (own,) = self._across_lanes(combine(values[:1], values[1:]), combine, (4, 8, 16))
        warps = min(-(-block // WARP_ROWS), tiling.warps)
        first_warp = context.warp - divide(context.warp, warps)[1]

        def address(warp: Value, position: int) -> Value:
            col = self.pair + (position // 2 * 8 + position % 2)
            return context.base + context.shared.reduction + 4 * (warp * tiling.cols + col)

        def meet() -> None:
            cute.arch.barrier(barrier_id=_REDUCTION_BARRIER, number_of_threads=32 * tiling.warps)

        meet()
        with when(self.lane < 4):
            for position, value in enumerate(own):
                memory.write(address(context.warp, position), [value])
        meet()
        lines = (
            [[memory.read(type(own[0]), address(first_warp + warp, position))[0] for position in range(len(own))]]
            for warp in range(warps)
        )
        return functools.reduce(combine, lines)


class Accumulator:
    """A warp's share of a tile in FP32, as one register tensor for each tensor-core pass."""

    def __init__(self, context: Context) -> None:
        self.context, tiling = context, context.tiling
        passes = itertools.product(range(tiling.row_passes), range(tiling.col_passes))
        self.tensors = {place: new_sums(tiling.mma_cols) for place in passes}

    def tensor(self, part: Part, col: int) -> Any:
        return self.tensors[part.row_pass, col // self.context.tiling.mma_cols]

    def _cells(self, part: Part) -> list[list[tuple[Any, int]]]:
        width = self.context.tiling.mma_cols
        return [
            [(self.tensor(part, col), col % width // 2 + 2 * row + half) for col in part.cols for half in (0, 1)]
            for row in (0, 1)
        ]

    def __getitem__(self, part: Part) -> Fragment:
        return [[tensor[position] for tensor, position in line] for line in self._cells(part)]

    def __setitem__(self, part: Part, values: Fragment) -> None:
        for row, line in enumerate(self._cells(part)):
            for col, (tensor, position) in enumerate(line):
                tensor[position] = element(values, row, col)
        # Pins the arithmetic here. Moved past the next dot, it would need that dot's registers twice.
        ptx("", *(value for line in values for value in line))

    def start(self, part: Part, values: Fragment) -> None:
        """With K split, only the first thread block of a cluster counts the initial value."""
        if self.context.tiling.split > 1:
            values = pointwise.where([[self.context.split_rank == Int32(0)]], values, [[Float32(0)]])
        self[part] = values


def new_sums(cols: int) -> Any:
    """Registers for 16 rows of sums, in the shape that the tensor cores fill."""
    return cute.make_rmem_tensor(((2, 2, cols // 8), 1, 1), Float32)
