"""Stages scales, biases and other vectors in shared memory, as 32-bit values, ahead of the warps that use them.

They are gathered element by element, so they may have any strides and any alignment. A load queues behind all the
operands that are in flight, so each gathering warp fetches a whole lap of the stages at once, into a slot of its own.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from codegen.device import control, memory
from codegen.device.context import Context, divide, quotient, tiles_in
from codegen.device.control import Value, Variable, when
from codegen.device.convert import decode
from codegen.device.fragment import Fragment
from codegen.device.ring import Ring, Rings
from codegen.device.schedule import Work, tiles
from codegen.ir import held_as
from codegen.plan import LoopPlan


class Blocks(NamedTuple):
    """Blocks of K, by number."""

    start: Value = 0  # of the slot; it may be negative
    first: Value = 0  # of those that are needed
    last: Value = 1  # after them
    final: Value = 0  # of K; it stands in for later ones, whose operands are zeros


class Run(NamedTuple):
    """The neighbouring elements that one copy brings: several of a block, or one of each of several blocks."""

    values: int = 1
    blocks: int = 1


class Vectors:
    """One slot of vectors: the epilogue's, or a loop's for each block of one lap of the stages."""

    def __init__(self, context: Context, slot: Value, loop: LoopPlan | None = None) -> None:
        plan, shared, stages = context.plan, context.shared, context.tiling.stages
        self.context = context
        self.block = int(plan.block(loop)) if loop else 0
        self.blocks = stages * int(plan.step(loop)) // self.block if loop else 1
        sizes = plan.vector_bytes(loop.vectors if loop else plan.vectors, loop)
        self.sizes = {name: int(size) * (stages if loop else 1) for name, size in sizes.items()}
        self.offsets = dict(zip(self.sizes, itertools.accumulate(self.sizes.values(), initial=0), strict=False))
        if loop:
            self.start = context.base + shared.loop_vectors + slot * (stages * shared.step_vector_bytes)
        else:
            self.start = context.base + shared.tile_vectors + slot * sum(self.sizes.values())

    def _address(self, name: str, block: Value, index: Value) -> Value:
        return self.start + 4 * index + (self.offsets[name] + block * (self.sizes[name] // self.blocks))

    def _copies(self, name: str, work: Work, blocks: Blocks, copied: Run) -> Iterator[tuple[Value, Value]]:
        """The source and target of each run that this lane copies, inside a branch on its existence."""
        context, lane, size = self.context, control.fresh_lane(), self.sizes[name] // self.blocks
        buffer, (axis, run, count) = context.plan.buffer(name), context.plan.vector_shape(name)
        values = copied.values
        k_stride = context.arguments.place(context.plan, name)[1].get("k", 0) * buffer.dtype.bytes
        # Where a block has few values, the lanes cover several blocks at a time.
        lanes = min(1 << (int(count) // values - 1).bit_length(), 32) if self.blocks > 1 else 32
        own_block, own_lane = divide(lane, lanes) if lanes < 32 else (0, lane)
        for chunk in range(0, count, lanes * values):
            position, index = {**work.origin, "k": Int32(0)}, own_lane * values + chunk
            present = index < int(count) if chunk + lanes * values > count else True
            if axis:
                position[axis] += index * int(run)
                present = (position[axis] < work.end[axis]) & present
            line = context.address(name, position)
            source, target = line + Int64(blocks.start + own_block) * k_stride, self._address(name, own_block, index)
            for block in range(0, self.blocks, 32 // lanes * copied.blocks):
                number = blocks.start + own_block + block
                exists = present & (Uint32(number - blocks.first) < Uint32(blocks.last - blocks.first))
                if block + 32 // lanes > self.blocks:
                    exists &= own_block + block < self.blocks
                if self.blocks > context.tiling.stages or buffer.divisor("k") not in (None, self.block):
                    number = cute.math.min(number, blocks.final - (copied.blocks - 1))
                    source = line + Int64(quotient(number, (buffer.divisor("k") or 1) // self.block or 1)) * k_stride
                with when(exists):
                    yield source, target + block * size
                source += k_stride * (32 // lanes)

    def _runs(self, name: str, work: Work, blocks: Blocks) -> Iterator[tuple[Value, Value, Run]]:
        """The copies of `_copies`, in the longest runs that the buffer's strides turn out to allow."""
        plan = self.context.plan
        buffer, (axis, _, count) = plan.buffer(name), plan.vector_shape(name)
        address, strides = self.context.arguments.place(plan, name)
        ways: list[tuple[Any, Run]] = [(contextlib.nullcontext(), Run())]
        if axis and self.block and count > 32 and buffer.divisor(axis) == 1:
            along, blocks_in_step = None, self.blocks // self.context.tiling.stages
            if buffer.dtype.bytes == 4:
                along, run, counts = axis, Run(values=4), [address >> 2, Int64(work.origin[axis] | work.end[axis])]
            elif buffer.dtype.bytes == 1 and buffer.divisor("k") == self.block and blocks_in_step % 4 == 0:
                along, run, counts = "k", Run(blocks=4), [address, Int64(blocks.final + 1)]
            if along:
                counts += [stride for other, stride in strides.items() if other != along]
                aligned = (strides[along] == 1) & (functools.reduce(operator.or_, counts) & 3 == 0)
                ways = list(zip(control.either(aligned), (run, Run()), strict=True))
        for branch, run in ways:
            with branch:
                for source, target in self._copies(name, work, blocks, run):
                    yield source, target, run

    def fill(self, ring: Ring, work: Work, blocks: Blocks, waited: Variable) -> None:
        """Narrow elements arrive inside their aligned words, and are widened where they land."""
        plan = self.context.plan
        if plan.family == "hopper" and not plan.offsets:
            # Scales that go with the right operands may be read as early as those.
            of_weights = bool(self.block) and not any(plan.buffer(name).divisor("m") for name in self.sizes)
            with when((waited.get() == 0) & (self.context.arguments.early == 0 if of_weights else True)):
                # The next kernel's early loads will soon fill memory's queues, so these must be in L2 by then.
                for name in self.sizes:
                    for source, _, _ in self._runs(name, work, blocks):
                        control.ptx("prefetch.global.L2 [$0];", source)
                self.context.wait_for_predecessor()
                waited.set(1)
        ring.wait_until_empty()
        ends = {"m": work.end["m"] - 1, "n": work.end["n"] - 1, "k": Int32(blocks.final * self.block)}
        for name in self.sizes:
            last = self.context.address(name, {**work.origin, **ends})
            for source, target, run in self._runs(name, work, blocks):
                size = plan.buffer(name).dtype.bytes * run.values * run.blocks
                if size >= 4:
                    memory.copy_async(source, target, size)
                else:
                    _copy_word(source, target, size, last)
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)
        for name in self.sizes:
            dtype = plan.buffer(name).dtype
            for source, target, run in self._runs(name, work, blocks) if dtype.bytes < 4 else ():
                (bits,) = memory.read(Uint32, target)
                if run.blocks == 1:
                    bits = bits >> (Uint32(source) & 3) * 8 & (1 << dtype.bits) - 1
                for block, value in enumerate(decode([bits], dtype, run.blocks, plan.software_fp8)):
                    cell = target + block * (self.sizes[name] // self.blocks)
                    memory.write(cell, [value if value.dtype.width == 32 else Int32(value)])
        ring.mark_full()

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


def _copy_word(source: Value, target: Value, size: int, last: Value) -> None:
    """Copies the aligned word around an element or, if it would reach past the `last` one, only the element."""
    before = Int32(source) & 3
    word, element = control.either(source - before + (4 - size) <= last)
    with word:
        memory.copy_async(source - before, target, 4)
    with element:
        memory.write_bits(target + before, memory.read_bits(source, size), size)


def _gather_loop(context: Context, rings: Rings, work: Work, position: int, gatherer: Value, waited: Variable) -> None:
    loop, ring = context.plan.loops[position], rings.loop_vectors
    first, last = work.steps(context, position)
    if not loop.vectors:
        rings.stages.skip(last - first)
        return
    block = int(context.plan.block(loop))
    blocks = int(context.plan.step(loop)) // block
    needed = first * blocks, last * blocks, tiles_in(context.sizes.k[position], block) - 1
    for lap in rings.stages.laps(first, last):
        with when(ring.slot == gatherer):
            Vectors(context, gatherer, loop).fill(ring, work, Blocks(lap.start * blocks, *needed), waited)
        ring.advance()


def gather_vectors(context: Context, rings: Rings, gatherer: Value) -> None:
    """The job of each gathering warp. Other warps have a negative number, and do nothing here."""
    plan = context.plan
    if plan.vectors or plan.stages_vectors:
        with when(gatherer >= 0 if plan.stages_vectors else gatherer == 0):
            _gather(context, rings, gatherer)


def _gather(context: Context, rings: Rings, gatherer: Value) -> None:
    plan = context.plan
    waited = Variable(Int32(0))  # for the previous kernel
    if plan.offsets:
        context.wait_for_predecessor()
    for work in tiles(context):
        for position in range(len(plan.loops) if plan.stages_vectors else 0):
            _gather_loop(context, rings, work, position, gatherer, waited)
        if plan.vectors:
            with when((gatherer == 0) & work.finishes):
                Vectors(context, rings.tile_vectors.slot).fill(rings.tile_vectors, work, Blocks(), waited)
                rings.tile_vectors.advance()
