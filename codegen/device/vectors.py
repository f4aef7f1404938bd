"""Stages scales, biases and other vectors in shared memory, as 32-bit values, ahead of the warps that use them.

They are gathered element by element, so they may have any strides and any alignment.
"""

import itertools
from collections.abc import Iterator

import cutlass
from cutlass import Int32, cute

from codegen.device import control, memory
from codegen.device.context import Context, quotient
from codegen.device.control import Value, when
from codegen.device.fragment import Fragment
from codegen.device.ring import Ring
from codegen.device.schedule import Work, tiles
from codegen.ir import held_as
from codegen.plan import LoopPlan, Plan
from mma_support import DType

_VALUES_PER_LANE = 6  # each takes an address, and a loading thread has few registers


class Vectors:
    """The vectors of one stage of a loop, or those of the epilogue."""

    def __init__(self, context: Context, slot: Value, loop: LoopPlan | None = None) -> None:
        plan, shared = context.plan, context.shared
        self.context = context
        self.block = int(plan.block(loop)) if loop else 0
        self.blocks = int(plan.step(loop)) // self.block if loop else 1
        self.sizes = {
            name: int(size) for name, size in plan.vector_bytes(loop.vectors if loop else plan.vectors, loop).items()
        }
        self.offsets = dict(zip(self.sizes, itertools.accumulate(self.sizes.values(), initial=0), strict=False))
        self.start = context.base + (
            shared.stage_vectors + slot * shared.vector_stage_bytes if loop else shared.tile_vectors
        )

    def _address(self, name: str, block: int, index: Value) -> Value:
        return self.start + (self.offsets[name] + block * self.sizes[name] // self.blocks) + 4 * index

    def fill(self, ring: Ring, work: Work, thread: Value, threads: int, k: Value = 0, k_end: Value = 0) -> None:
        """Waits for the ring's slot, and fills it. What has to be converted is loaded before the wait."""
        context = self.context

        def copies(name: str) -> Iterator[tuple[Value, Value, Value]]:
            """The source, the target and the condition of each value that this thread copies."""
            axis, run, count = context.plan.vector_shape(name)
            for block, first in itertools.product(range(self.blocks), range(0, count, threads)):
                position = {**work.origin, "k": cute.math.min(k + block * self.block, k_end - 1) if block else k}
                index = thread + first
                if axis:
                    position[axis] = work.clamped(axis, work.origin[axis] + index * int(run))
                wanted = index < int(count) if first + threads > count else True
                yield context.address(name, position), self._address(name, block, index), wanted

        direct = [name for name in self.sizes if context.plan.buffer(name).dtype in (DType.F32, DType.I32)]
        converted = [
            (context.fetch(source, name)[0], target, wanted)
            for name in self.sizes
            if name not in direct
            for source, target, wanted in copies(name)
        ]
        ring.wait_until_empty()
        for source, target, wanted in itertools.chain.from_iterable(map(copies, direct)):
            with when(wanted):
                memory.copy_word_async(source, target)
        for value, target, wanted in converted:
            with when(wanted):
                memory.write(target, [value if value.dtype.width == 32 else Int32(value)])
        if converted:
            _finish_copies()
            cute.arch.mbarrier_arrive(ring.full(ring.slot))
        else:
            cute.arch.cp_async_mbarrier_arrive_noinc(ring.full(ring.slot))
        ring.advance()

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


def stage_warps(plan: Plan) -> int:
    """How many warps stage the vectors of the loops."""
    values = [
        sum(-(-int(plan.vector_shape(name)[2]) // 32) for name in loop.vectors) * plan.step(loop) // plan.block(loop)
        for loop in plan.loops
    ]
    return min(2, -(-int(max(values, default=0)) // _VALUES_PER_LANE))


def stage_loop_vectors(context: Context, ring: Ring, thread: Value) -> None:
    threads = 32 * stage_warps(context.plan)
    for work in tiles(context):
        for position, loop in enumerate(context.plan.loops):
            for step in control.loop(*work.steps(context, position)):
                k = step * int(context.plan.step(loop))
                Vectors(context, ring.slot, loop).fill(ring, work, thread, threads, k, context.sizes.k[position])
    _finish_copies()


def stage_tile_vectors(context: Context, ring: Ring) -> None:
    for work in tiles(context):
        Vectors(context, 0).fill(ring, work, control.fresh_lane(), 32)
    _finish_copies()


def _finish_copies() -> None:
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)
