"""The epilogue iterators: from FP32 accumulators, through swizzled shared memory, to an output of any type.

Each warp stages and stores its own rows, so the warps never wait for one another, and one warpgroup's epilogue can
run while another still multiplies.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from cutlass import Int32, cute

from codegen.device import memory
from codegen.device.context import Context, Position, divide
from codegen.device.control import Value, either, fresh_lane, loop, select, when
from codegen.device.convert import decode, encode
from codegen.device.fragment import Fragment, element
from codegen.device.part import Part
from codegen.device.schedule import Work
from codegen.device.vectors import Vectors
from codegen.ir import Cast
from codegen.plan import WARP_ROWS, Plan

# For an output and a kind of chunk, what starts the copy from a slot to a position.
BulkStores = Mapping[tuple[str, "Chunk"], Callable[[Value, Position], None]]


def part_widths(plan: Plan) -> list[int]:
    """The epilogue takes this many columns at a time: up to 64, or else whole blocks of the reductions."""
    cols, block = plan.tiling.cols, plan.reduced(plan.tiling.col_axis)
    if block == 1:
        return [64] * (cols // 64) + [width for width in (32, 16, 8) if cols & width]
    width = math.lcm(math.gcd(cols, 64), block)
    return [width] * (cols // width)


def slot_bytes(plan: Plan) -> int:
    """A warp fills one slot while others are being copied out."""
    return 2048 if plan.tiling.staging >= 4096 else 1024


class Chunk(NamedTuple):
    """What a warp stages at a time: 16 rows by `cols`, as lines along the output's contiguous axis."""

    cols: int
    along: str
    across: str
    transposed: bool  # whether the lines run along the rows
    element_bytes: int
    aligned: bool  # whether each line starts on a multiple of 16 bytes

    @classmethod
    def of(cls, plan: Plan, name: str, part_width: int) -> "Chunk":
        along, aligned = next(output[1:] for output in plan.outputs if output[0] == name)
        size = plan.buffer(name).dtype.bytes
        cols = math.gcd(part_width, slot_bytes(plan) // WARP_ROWS // size)
        transposed = along == plan.tiling.row_axis
        aligned = aligned and (transposed or cols * size >= 16)
        return cls(cols, along, "m" if along == "n" else "n", transposed, size, aligned)

    @property
    def lines(self) -> int:
        return self.cols if self.transposed else WARP_ROWS

    @property
    def length(self) -> int:
        return WARP_ROWS if self.transposed else self.cols

    def offset(self, row: Value, col: Value) -> Value:
        line, position = (col, row) if self.transposed else (row, col)
        return memory.swizzled((line * self.length + position) * self.element_bytes, self.length * self.element_bytes)


class Staging:
    """One warp's slots, during one tile."""

    def __init__(self, context: Context, work: Work, bulk_stores: BulkStores, lane: Value) -> None:
        self.context, self.work, self.bulk_stores, self.lane = context, work, bulk_stores, lane
        self.slots = context.tiling.staging // slot_bytes(context.plan)
        self.used = 0

    def store(self, name: str, chunk: Chunk, cast: Cast, values: Fragment, origin: Position) -> None:
        context, bulk_store = self.context, self.bulk_stores.get((name, chunk))
        slot = context.base + context.shared.staging + context.warp * context.tiling.staging
        slot += self.used % self.slots * slot_bytes(context.plan)
        if self.bulk_stores and (self.used == 0 or self.used >= self.slots):
            cute.arch.cp_async_bulk_wait_group(self.slots - 1 if self.used else 0, read=True)
        self.used += 1
        cute.arch.sync_warp()
        self._stage(chunk, slot, cast, values)
        if bulk_store:
            cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()

        # A bulk store stops at the edge of the tensor, but not at that of a group, nor inside 16 bytes.
        inside = [origin["m"] + chunk.lines <= self.work.end["m"]] if context.plan.offsets else []
        if name in context.plan.ragged:
            inside.append(origin[chunk.along] + chunk.length <= self.work.end[chunk.along])
        if bulk_store is None:
            self._copy_out(name, chunk, slot, origin)
        elif not inside:
            bulk_store(slot, origin)
        else:
            whole, cut = either(functools.reduce(operator.and_, inside))
            with whole:
                bulk_store(slot, origin)
            with cut:
                self._copy_out(name, chunk, slot, origin)
        if self.bulk_stores:
            cute.arch.cp_async_bulk_commit_group()

    def _stage(self, chunk: Chunk, slot: Value, cast: Cast, values: Fragment) -> None:
        lane, software = self.lane, self.context.plan.software_fp8
        pairs = list(itertools.product(range(0, chunk.cols, 8), (0, 1)))
        if chunk.element_bytes == 2 and self.context.plan.family == "hopper":
            words = [encode(values[row][col // 4 : col // 4 + 2], cast, software)[0] for col, row in pairs]
            row, col = (lane & 8, (lane & 7) + (lane >> 4) * 8) if chunk.transposed else (lane & 15, (lane >> 4) * 8)
            for first in range(0, len(words), 4):
                address = slot + chunk.offset(row, col + 4 * first)
                memory.store_matrices(address, words[first : first + 4], chunk.transposed)
            return
        count = 1 if chunk.transposed else 2
        for (col, row), half in itertools.product(pairs, range(0, 2, count)):
            words = encode(values[row][col // 4 + half :][:count], cast, software)
            address = slot + chunk.offset((lane >> 2) + 8 * row, (lane & 3) * 2 + col + half)
            memory.write_bits(address, words, count * chunk.element_bytes)

    def _copy_out(self, name: str, chunk: Chunk, slot: Value, origin: Position) -> None:
        """Stores a chunk without TMA: 16 bytes at a time where it can, else element by element."""
        end = self.work.end

        def copy(width: int, unroll: int) -> None:
            for first in loop(0, chunk.lines * chunk.length, 32 * width, unroll=unroll):
                index = first + self.lane * width
                line, place = divide(index, chunk.length)
                position = {
                    **origin,
                    chunk.across: origin[chunk.across] + line,
                    chunk.along: origin[chunk.along] + place,
                }
                with when((line < chunk.lines) & (position["m"] < end["m"]) & (position["n"] < end["n"])):
                    size = width * chunk.element_bytes
                    offset = memory.swizzled(index * chunk.element_bytes, chunk.length * chunk.element_bytes)
                    memory.write_bits(self.context.address(name, position), memory.read_bits(slot + offset, size), size)

        if not chunk.aligned:
            copy(1, unroll=4)
            return
        whole, cut = either(origin[chunk.along] + chunk.length <= end[chunk.along])
        with whole:
            copy(16 // chunk.element_bytes, unroll=1)
        with cut:
            copy(1, unroll=1)


class EpiloguePart(Part):
    staging: Staging
    pairs: dict[str, list[list[list[Value]]]]  # the bits of each matrix that is read in pairs of columns

    def prefetch(self) -> None:
        """Starts the loads of paired matrices, which are too slow to wait for when they are needed."""
        rows, cols = self.tiling.row_axis, self.tiling.col_axis
        self.pairs = {}
        for name in (name for name, paired in self.context.plan.matrices if paired and cols == "n"):
            size = self.context.plan.buffer(name).dtype.bytes
            offsets = [cute.math.min(col, self.work.end[cols] - 2) * size for col in self.index(cols)[0][::2]]
            starts = [
                self.context.address(name, {**self.fixed, rows: self.work.clamped(rows, row), cols: Int32(0)})
                for (row,) in self.index(rows)
            ]
            self.pairs[name] = [[memory.read_bits(start + offset, 2 * size) for offset in offsets] for start in starts]

    def load(self, name: str) -> Fragment:
        if name not in self.pairs:
            return super().load(name)
        dtype, software = self.context.plan.buffer(name).dtype, self.context.plan.software_fp8
        return [[value for pair in line for value in decode(pair, dtype, 2, software)] for line in self.pairs[name]]

    def store(self, name: str, values: Fragment, cast: Cast | None = None) -> None:
        plan, tiling = self.context.plan, self.tiling
        cast = cast or Cast(plan.buffer(name).dtype)
        if self.work.is_tail is not None:
            values = [[self._zero_in_tail(value) for value in line] for line in values]
        if all(output[0] != name for output in plan.outputs):
            self._store_shared_elements(name, values, cast)
            return
        chunk, origin = Chunk.of(plan, name, 8 * len(self.cols)), dict(self.work.origin)
        origin[tiling.row_axis] += self.first_row
        for first in range(0, 8 * len(self.cols), chunk.cols):
            origin[tiling.col_axis] = self.work.origin[tiling.col_axis] + (self.cols.start + first)
            held = [[element(values, row, first // 4 + col) for col in range(chunk.cols // 4)] for row in (0, 1)]
            self.staging.store(name, chunk, cast, held, origin)

    def _zero_in_tail(self, value: Value) -> Value:
        return select(self.work.is_tail, type(value)(0), value)

    def _store_shared_elements(self, name: str, values: Fragment, cast: Cast) -> None:
        """Where several positions share an element, the thread that holds the first of them stores it."""
        tiling, buffer = self.tiling, self.context.plan.buffer(name)
        rows, cols = self.index(tiling.row_axis), self.index(tiling.col_axis)
        moves = self.work.is_tail is not None and tiling.swap  # a group's tiles start anywhere
        run = 1 if moves else math.gcd(buffer.divisor(tiling.col_axis) or 0, tiling.cols)
        for row, col in itertools.product((0, 1), range(len(cols[0]))):
            if (self.cols[col // 2] + col % 2) % (run if run % 8 == 0 else math.gcd(run, 2)):
                continue
            position = {**self.fixed, tiling.row_axis: rows[row][0], tiling.col_axis: cols[0][col]}
            conditions = [position[axis] < self.work.end[axis] for axis in "mn"]
            for axis in "mn":
                divisor = buffer.divisor(axis)
                conditions.append((divide(position[axis], divisor)[1] if divisor else position[axis]) == 0)
            with when(functools.reduce(lambda a, b: a & b, conditions)):
                words = encode([element(values, row, col)], cast, self.context.plan.software_fp8)
                memory.write_bits(self.context.address(name, position), words, buffer.dtype.bytes)


def epilogue_parts(context: Context, work: Work, bulk_stores: BulkStores) -> Iterator[EpiloguePart]:
    lane = fresh_lane()
    staging, vectors = Staging(context, work, bulk_stores, lane), Vectors(context, context.team)
    edges = list(itertools.accumulate(part_widths(context.plan), initial=0))
    parts = [
        EpiloguePart(context, work, row_pass, range(first, last, 8), lane)
        for row_pass in range(context.tiling.row_passes)
        for first, last in itertools.pairwise(edges)
    ]
    parts[0].prefetch()
    for part, following in itertools.zip_longest(parts, parts[1:]):
        part.staging, part.vectors = staging, vectors
        if following:
            following.prefetch()
        yield part
