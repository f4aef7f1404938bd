"""Stages scales, biases and other vectors in shared memory, as 32-bit values, ahead of the warps that use them.

They are gathered element by element, so they may have any strides and any alignment. A load queues behind all the
operands that are in flight, so each gathering warp fetches several steps at once, into a slot of its own.
"""

import functools
import itertools
from collections.abc import Callable, Iterator

import cutlass
from cutlass import Int32, Uint32, cute

from codegen.device import control, memory
from codegen.device.context import Context, quotient
from codegen.device.control import Value, when
from codegen.device.convert import decode
from codegen.device.fragment import Fragment
from codegen.device.ring import Ring, Rings
from codegen.device.schedule import Work, tiles
from codegen.ir import held_as
from codegen.plan import LoopPlan
from mma_support import DType

Copy = tuple[DType, Value, Value]  # an element's type, its address, and where it is staged


class Vectors:
    """The vectors of the epilogue, or those of the `number`th step in a slot of a loop."""

    def __init__(self, context: Context, slot: Value, loop: LoopPlan | None = None, number: Value = 0) -> None:
        plan, shared = context.plan, context.shared
        self.context = context
        self.block = int(plan.block(loop)) if loop else 0
        self.blocks = int(plan.step(loop)) // self.block if loop else 1
        self.sizes = {
            name: int(size) for name, size in plan.vector_bytes(loop.vectors if loop else plan.vectors, loop).items()
        }
        self.offsets = dict(zip(self.sizes, itertools.accumulate(self.sizes.values(), initial=0), strict=False))
        if loop:
            self.start = context.base + shared.loop_vectors + (slot * shared.batch + number) * shared.step_vector_bytes
        else:
            self.start = context.base + shared.tile_vectors + slot * sum(self.sizes.values())

    def _address(self, name: str, block: int, index: Value) -> Value:
        return self.start + (self.offsets[name] + block * self.sizes[name] // self.blocks) + 4 * index

    def copies(self, work: Work, k: Value = 0, k_end: Value = 0) -> Iterator[Copy]:
        """This lane's elements, each inside a branch on its existence."""
        context, lane = self.context, control.fresh_lane()
        for name, block in itertools.product(self.sizes, range(self.blocks)):
            axis, run, count = context.plan.vector_shape(name)
            buffer = context.plan.buffer(name)
            position = {**work.origin, "k": cute.math.min(k + block * self.block, k_end - 1) if block else k}
            source = None
            for first in range(0, count, 32):
                exists = lane < int(count) - first if first + 32 > count else True
                if axis:
                    position[axis] = work.origin[axis] + (lane + first) * int(run)
                    exists = (position[axis] < work.end[axis]) & exists
                if axis and source is not None and buffer.divisor(axis) == 1:
                    source += context.arguments.place(context.plan, name)[1][axis] * (32 * buffer.dtype.bytes)
                else:
                    source = context.address(name, position)
                with when(exists):
                    yield buffer.dtype, source, self._address(name, block, lane + first)

    def read(self, name: str, block: int, row: Value, pair: Value, cols: range) -> Fragment:
        """The values at the tile's rows `row` and `row + 8`, and columns `col + pair` and the next for each `col`."""
        axis, run, _ = self.context.plan.vector_shape(name)
        held = getattr(cutlass, held_as(self.context.plan.buffer(name).dtype).cutlass_name)

        def at(index: Value, count: int = 1) -> list[Value]:
            values = memory.read(held if held.width == 32 else Int32, self._address(name, block, index), count)
            return [held(value) for value in values]

        if axis is None:
            return [at(0)]
        if axis == self.context.tiling.row_axis:
            return [at(row), at(row + 8)] if run == 1 else [at(quotient(row, int(run)))]
        if run == 1:
            return [[value for col in cols for value in at(pair + col, 2)]]
        runs = {index: at(index) for index in sorted({col // int(run) for col in cols})}
        return list(runs.values()) if len(runs) == 1 else [[value for col in cols for value in 2 * runs[col // run]]]


def _fill(context: Context, ring: Ring, names: tuple[str, ...], copies: Callable[[], Iterator[Copy]]) -> None:
    """Narrow elements arrive inside their aligned words, and are widened where they land."""
    ring.wait_until_empty()
    for dtype, source, target in copies():
        memory.copy_word_async(source, target, dtype.bytes)
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)
    if any(context.plan.buffer(name).dtype.bytes < 4 for name in names):
        for dtype, source, target in copies():
            if dtype.bytes < 4:
                bits = memory.read(Uint32, target)[0] >> (Uint32(source) & 3) * 8
                (value,) = decode([bits & (1 << dtype.bits) - 1], dtype, 1, context.plan.software_fp8)
                memory.write(target, [value if value.dtype.width == 32 else Int32(value)])
    # One arrival for the warp: an arrival for each lane's copies would hold up every other use of barriers.
    cute.arch.sync_warp()
    with when(context.lane == 0):
        cute.arch.mbarrier_arrive(ring.full(ring.slot))


def batches(context: Context, work: Work, position: int) -> Iterator[tuple[Value, Value]]:
    """A loop's steps, in the runs that share a slot of vectors."""
    first, last = work.steps(context, position)
    if not context.plan.loops[position].vectors:
        yield first, last
        return
    for start in control.loop(first, last, context.shared.batch):
        yield start, cute.math.min(start + context.shared.batch, last)


def _gather_loop(context: Context, ring: Ring, work: Work, position: int, gatherer: Value) -> None:
    loop = context.plan.loops[position]
    for first, last in batches(context, work, position):

        def copies(first: Value = first, last: Value = last) -> Iterator[Copy]:
            for step in control.loop(first, last):
                vectors = Vectors(context, gatherer, loop, step - first)
                yield from vectors.copies(work, step * int(context.plan.step(loop)), context.sizes.k[position])

        with when(ring.slot == gatherer):
            _fill(context, ring, loop.vectors, copies)
        ring.advance()


def gather_vectors(context: Context, rings: Rings, gatherer: Value) -> None:
    """The job of each gathering warp."""
    plan = context.plan
    for work in tiles(context):
        for position, loop in enumerate(plan.loops):
            if loop.vectors:
                _gather_loop(context, rings.loop_vectors, work, position, gatherer)
        if plan.vectors:
            with when(gatherer == 0):
                vectors = Vectors(context, rings.tile_vectors.slot)
                _fill(context, rings.tile_vectors, plan.vectors, functools.partial(vectors.copies, work))
            rings.tile_vectors.advance()
