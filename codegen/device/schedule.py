"""Which tiles a thread block computes. Every warp works the order out for itself, so none waits to be told."""

from collections.abc import Iterator
from typing import NamedTuple

from cutlass import Int32, cute

from codegen.device.context import Context, Position, divide, quotient, tiles_in
from codegen.device.control import Value, Variable, loop, select, when


class Work(NamedTuple):
    """One tile, or with stream-K a part of one."""

    origin: Position
    end: Position  # of the rows and columns that exist, which may be inside the tile or before it
    is_first: Value  # of this thread block
    is_last: Value
    is_alone: Value  # in using its right operands, which L2 then need not keep
    is_tail: Value | None  # with groups, whether the rows are past the last one
    share: tuple[Value, Value] | None = None  # with stream-K, its `steps`
    finishes: Value = True  # whether they are the tile's last

    def steps(self, context: Context, position: int) -> tuple[Value, Value]:
        """The first of a loop's steps, and the one after the last."""
        first, last = self.share or context.step_range(position, context.plan.loops[position])
        return first, last if self.is_tail is None else select(self.is_tail, first, last)

    def clamped(self, axis: str, position: Value) -> Value:
        """The nearest position that exists. Loading from there takes no branch, and no store uses the value."""
        return cute.math.min(position, self.end[axis] - 1)


def _band_order(context: Context, index: Value, tiles_m: Value, tiles_n: Value) -> tuple[Value, Value]:
    """The tile with this number, when bands along M are each swept along N."""
    band, (of_tiles, of_band, of_last) = context.sizes.band, context.sizes.reciprocals
    start = quotient(index, band * tiles_n, of_tiles) * band
    height = cute.math.min(band, tiles_m - start)
    of_height = None if context.plan.offsets else select(height == band, of_band, of_last)  # groups vary
    n, m = divide(index - start * tiles_n, height, of_height)
    return start + m, n


class _Shares:
    """Stream-K. After whole waves, each cluster takes an equal run of the other tiles' steps, last tile first."""

    def __init__(self, context: Context, count: Value) -> None:
        self.context, self.whole = context, count - context.sizes.shared
        self.steps = context.step_range(0, context.plan.loops[0])[1]
        stop = Variable(count)
        with when(context.sizes.shared > 0):
            begin, end = self._run()
            stop.set(self.whole + (tiles_in(end, self.steps) - quotient(begin, self.steps)) * context.sizes.clusters)
        self.stop = stop.get()

    def _run(self) -> tuple[Value, Value]:
        sizes = self.context.sizes
        begin, end = (quotient(sizes.shared * self.steps * (self.context.cluster + i), sizes.clusters) for i in (0, 1))
        return begin, end

    def at(self, turn: Value) -> tuple[Value, tuple[Value, Value]]:
        """The tile that takes the place of this one, and the steps of it."""
        tile, first, last = Variable(turn), Variable(Int32(0)), Variable(self.steps)
        with when(turn >= self.whole):
            begin, end = self._run()
            number = quotient(end - 1, self.steps) - quotient(turn - self.whole, self.context.sizes.clusters)
            tile.set(self.whole + number)
            first.set(cute.math.max(begin - number * self.steps, Int32(0)))
            last.set(cute.math.min(end - number * self.steps, self.steps))
        return tile.get(), (first.get(), last.get())


def tiles(context: Context) -> Iterator[Work]:
    tiling, sizes = context.tiling, context.sizes
    place = {tiling.row_axis: context.cluster_row, tiling.col_axis: context.cluster_col}
    span = {axis: tiling.span(axis) for axis in "mn"}
    tiles_n = tiles_in(sizes.n, span["n"])

    def origin(index: Value, batch: Value, first_row: Value, tiles_m: Value) -> Position:
        m, n = _band_order(context, index, tiles_m, tiles_n)
        return {
            "b": batch,
            "m": first_row + m * span["m"] + place["m"] * tiling.extent("m"),
            "n": n * span["n"] + place["n"] * tiling.extent("n"),
        }

    if context.plan.offsets is None:
        tiles_m = tiles_in(sizes.m, span["m"])
        batched = any(buffer.divisor("b") for buffer in context.plan.buffers)
        count = (sizes.b if batched else 1) * tiles_m * tiles_n
        shares = _Shares(context, count) if tiling.stream_k else None
        stop, end = shares.stop if shares else count, {"m": sizes.m, "n": sizes.n}
        for turn in loop(context.cluster, stop, sizes.clusters):
            index, share = shares.at(turn) if shares else (turn, None)
            batch, inside = divide(index, tiles_m * tiles_n) if batched else (Int32(0), index)
            is_first, is_last = turn == context.cluster, turn + sizes.clusters >= stop
            work = Work(origin(inside, batch, 0, tiles_m), end, is_first, is_last, tiles_m * sizes.b == 1, None)
            yield work._replace(share=share, finishes=share[1] == shares.steps) if shares and share else work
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
