"""Which tiles a thread block computes. Every warp works the order out for itself, so none waits to be told."""

from collections.abc import Iterator
from typing import NamedTuple

from cutlass import Int32, cute

from codegen.device.context import Context, Position, divide, quotient, tiles_in
from codegen.device.control import Value, Variable, loop, select


class Work(NamedTuple):
    """One tile."""

    origin: Position
    end: Position  # of the rows and columns that exist, which may be inside the tile or before it
    is_first: Value  # of this thread block
    is_last: Value
    is_alone: Value  # in using its right operands, which L2 then need not keep
    is_tail: Value | None  # with groups, whether the rows are past the last one

    def steps(self, context: Context, position: int) -> tuple[Value, Value]:
        """The first of a loop's steps, and the one after the last."""
        first, last = context.step_range(position, context.plan.loops[position])
        return first, last if self.is_tail is None else select(self.is_tail, first, last)

    def clamped(self, axis: str, position: Value) -> Value:
        """The nearest position that exists. Loading from there takes no branch, and no store uses the value."""
        return cute.math.min(position, self.end[axis] - 1)


def band_order(index: Value, tiles_m: Value, tiles_n: Value, band: Value) -> tuple[Value, Value]:
    """The tile with this number, when bands along M are each swept along N."""
    start = quotient(index, band * tiles_n) * band
    n, m = divide(index - start * tiles_n, cute.math.min(band, tiles_m - start))
    return start + m, n


def tiles(context: Context) -> Iterator[Work]:
    tiling, sizes = context.tiling, context.sizes
    place = {tiling.row_axis: context.cluster_row, tiling.col_axis: context.cluster_col}
    span = {axis: tiling.span(axis) for axis in "mn"}
    tiles_n = tiles_in(sizes.n, span["n"])

    def origin(index: Value, batch: Value, first_row: Value, tiles_m: Value) -> Position:
        m, n = band_order(index, tiles_m, tiles_n, sizes.band)
        return {
            "b": batch,
            "m": first_row + m * span["m"] + place["m"] * tiling.extent("m"),
            "n": n * span["n"] + place["n"] * tiling.extent("n"),
        }

    if context.plan.offsets is None:
        tiles_m = tiles_in(sizes.m, span["m"])
        batched = any(buffer.divisor("b") for buffer in context.plan.buffers)
        count = (sizes.b if batched else 1) * tiles_m * tiles_n
        for index in loop(context.cluster, count, sizes.clusters):
            batch, inside = divide(index, tiles_m * tiles_n) if batched else (Int32(0), index)
            is_first, is_last = index == context.cluster, index + sizes.clusters >= count
            end = {"m": sizes.m, "n": sizes.n}
            yield Work(origin(inside, batch, 0, tiles_m), end, is_first, is_last, tiles_m * sizes.b == 1, None)
        return

    # The rows past the last group are one more group. Offsets are clamped, so bad ones cannot reach out of bounds.
    start, upcoming = Variable(Int32(0)), Variable(context.cluster)
    for group in loop(0, sizes.b + 1):
        batch, first_row = cute.math.min(group, sizes.b - 1), start.get()
        (offset,) = context.fetch(context.address(context.plan.offsets, {"b": batch}), context.plan.offsets)
        offset = cute.arch.make_warp_uniform(cute.math.max(cute.math.min(offset, sizes.m), first_row))
        end = {"m": select(group == sizes.b, sizes.m, offset), "n": sizes.n}
        tiles_m = tiles_in(end["m"] - first_row, span["m"])
        for index in loop(upcoming.get(), tiles_m * tiles_n, sizes.clusters):
            yield Work(origin(index, batch, first_row, tiles_m), end, False, False, tiles_m == 1, group == sizes.b)
            upcoming.set(index + sizes.clusters)
        start.set(end["m"])
        upcoming.set(upcoming.get() - tiles_m * tiles_n)
