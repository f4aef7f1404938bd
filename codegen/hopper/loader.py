"""The warp that keeps the stages full of operands.

It also keeps memory busy from one kernel to the next. It lets the next kernel start as its own loads run out, and
until the previous kernel has finished it fetches what it safely can: anything into L2, which always holds the truth,
and the right operands into the stages if the launch promises that nothing is still writing them.

TMA takes about three times as long to fill a line with zeros as to load one. So a tile on the edge of M or N has a
map of its own, which leaves out the lines past the edge: what they would hold reaches no stored element.
"""

from collections.abc import Iterator
from typing import Any

from cutlass import Int16, Int32, Int64, cute

from codegen.device import control
from codegen.device.context import Arguments, Context, Position, divide, quotient
from codegen.device.control import Value, select, when
from codegen.device.memory import LONGEST_LINE
from codegen.device.ring import Ring
from codegen.device.schedule import Work, tiles
from codegen.hopper.tma import Box, Destination, map_address
from codegen.plan import LoopPlan, Plan
from codegen.sizes import Sizes

Maps = list[list[Any]]  # for each operand of each loop: that of a whole tile, and that of a tile on the edge

_EVICT_NORMAL, _EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000  # L2's cache policies
_EARLY_ROWS = 256
_HANDOVER_STEPS = 4  # at depth 1; any earlier, the next kernel's loads delay ours; any later, memory idles
_LEFT_STEPS, _RIGHT_STEPS = 8, 2  # of each operand that are prefetched; more would delay the first
_PREFETCHED_K = 512  # beyond the stages; twice this if those cannot be loaded early


def _box(plan: Plan, loop: LoopPlan, name: str) -> Box:
    """One panel of an operand's stage."""
    length = min(int(plan.step(loop)), LONGEST_LINE * 8 // plan.buffer(name).dtype.bits)
    return Box(name, plan.operands(loop)[name], "k", length)


def _edge_lines(plan: Plan, sizes: Sizes, axis: str) -> Value:
    """Those that the edge's map loads. The host cannot know where groups end, so it serves their shortest tiles."""
    extent = plan.tiling.extent(axis)
    return Int32(extent // 2) if plan.offsets and axis == "m" else divide(getattr(sizes, axis), extent)[1]


def describe_operands(plan: Plan, arguments: Arguments) -> Maps:
    tiling = plan.tiling
    return [
        [
            _box(plan, loop, name).describe(plan, arguments, lines, k)
            for lines in (tiling.extent(axis) // tiling.sharers(axis), cute.math.max(edge, Int32(1)))
        ]
        for loop, k in zip(plan.loops, arguments.sizes.k, strict=True)
        for name, axis in plan.operands(loop).items()
        for edge in [_edge_lines(plan, arguments.sizes, axis)]
    ]


def load_operands(context: Context, ring: Ring, maps: Maps) -> None:
    plan = context.plan
    if plan.offsets:
        cute.arch.griddepcontrol_wait()
    for work in tiles(context):
        pairs = iter(maps)
        for position, loop in enumerate(plan.loops):
            operands = [_Operand(context, work, loop, name, *next(pairs)) for name in plan.operands(loop)]
            _Loads(context, ring, work, position, operands).run()
    if plan.offsets:
        cute.arch.griddepcontrol_launch_dependents()
    # The thread block must outlive the arrivals that its cluster still sends it.
    if ring.sharers > 1:
        for _ in control.loop(0, ring.slots):
            ring.wait_until_empty()
            ring.advance()


class _Operand:
    """Of one tile. The thread blocks that share it each load a slice for all; on the edge, the first loads it all."""

    def __init__(self, context: Context, work: Work, loop: LoopPlan, name: str, whole: Any, edge: Any) -> None:
        plan, tiling = context.plan, context.tiling
        self.context, self.box, self.step = context, _box(plan, loop, name), int(plan.step(loop))
        self.axis = axis = self.box.across
        extent, sharers = tiling.extent(axis), tiling.sharers(axis)
        line_bytes = self.box.length * plan.buffer(name).dtype.bits // 8
        self.panel_bytes = extent * line_bytes

        existing, edge_lines = work.end[axis] - work.origin[axis], _edge_lines(plan, context.sizes, axis)
        cut = existing <= edge_lines
        lines = select(cut, edge_lines, extent)
        self.map = select(cut, map_address(edge), map_address(whole))
        self.loads: Value = True
        if tiling.span(axis) > extent:
            self.loads = existing > 0
            lines = select(self.loads, lines, 0)
        self.bytes = lines * (line_bytes * self.step // self.box.length)

        self.origin, self.target, self.mask = dict(work.origin), context.operand(loop, name), None
        if sharers > 1:
            if axis == tiling.row_axis:
                sharer, first, spacing = context.cluster_col, context.cluster_row, tiling.cluster_rows
            else:
                sharer, first, spacing = context.cluster_row, context.cluster_col * tiling.cluster_rows, 1
            pattern = sum(1 << spacing * number for number in range(sharers))
            self.mask = Int16(pattern << (first + context.split_rank * tiling.multicast))
            self.loads = ((existing > edge_lines) | (sharer == 0)) & self.loads
            self.origin[axis] += sharer * (extent // sharers)
            self.target += sharer * (extent // sharers * line_bytes)
        self.policy = select(work.is_alone & (axis == "n"), Int64(_EVICT_FIRST), _EVICT_NORMAL)

    def _panels(self, step: Value) -> Iterator[tuple[int, Position]]:
        with when(self.loads):
            for panel, k in enumerate(range(0, self.step, self.box.length)):
                yield panel * self.panel_bytes, {**self.origin, "k": step * self.step + k}

    def load(self, step: Value, slot: Value, barrier: Any) -> None:
        for offset, origin in self._panels(step):
            target = self.target + slot * self.context.shared.stage_bytes + offset
            destination = Destination(target, Int32(barrier.toint()), self.mask)
            self.box.load(self.context, self.map, origin, destination, self.policy)

    def prefetch(self, step: Value) -> None:
        for _, origin in self._panels(step):
            self.box.prefetch(self.context, self.map, origin, self.policy)


class _Loads:
    """Those of one loop of one tile."""

    def __init__(self, context: Context, ring: Ring, work: Work, position: int, operands: list[_Operand]) -> None:
        self.context, self.ring, self.work, self.position, self.operands = context, ring, work, position, operands

    def _along(self, axes: str) -> list[_Operand]:
        return [operand for operand in self.operands if operand.axis in axes]

    def run(self) -> None:
        plan, work, ring = self.context.plan, self.work, self.ring
        first, last = work.steps(self.context, self.position)
        loaded = self._start_early(first, last) if self.position == 0 and not plan.offsets else first
        hands_over = work.is_last & (self.position == len(plan.loops) - 1)
        handover = select(hands_over, cute.math.max(last - max(_HANDOVER_STEPS // plan.tiling.depth, 1), first), last)
        for start, stop, axes in ((first, loaded, "m"), (loaded, last, "mn")):
            for step in control.loop(start, stop):
                with when(step == handover):
                    cute.arch.griddepcontrol_launch_dependents()
                ring.wait_until_empty()
                with cute.arch.elect_one():
                    cute.arch.mbarrier_arrive_and_expect_tx(ring.full(ring.slot), sum(x.bytes for x in self.operands))
                for operand in self._along(axes):
                    operand.load(step, ring.slot, ring.full(ring.slot))
                ring.advance()

    def _start_early(self, first: Value, last: Value) -> Value:
        """Waits for the previous kernel. Returns the first step whose right operands are still to be loaded."""
        context, tiling, work = self.context, self.context.tiling, self.work
        # A long wait for the right operands pays only where they are most of the traffic.
        early = work.is_first & (context.arguments.early != 0) & (context.sizes.m <= _EARLY_ROWS)
        loaded = first + select(early, cute.math.min(last - first, Int32(self.ring.slots)), 0)
        with when(work.is_first):
            # The thread blocks that will all read an operand each fetch one step of it.
            for axis, other, most in (("n", "m", select(early, Int32(0), _RIGHT_STEPS)), ("m", "n", _LEFT_STEPS)):
                place = quotient(work.origin[other], tiling.span(other))
                with when((place < most) & (first + place < last)):
                    self._prefetch(axis, first + place)
            for step in control.loop(first, loaded):
                for operand in self._along("n"):
                    operand.load(step, step - first, self.ring.full(step - first))
            if tiling.blocks_per_sm > 1:
                ahead = max(_PREFETCHED_K // int(context.plan.step(context.plan.loops[0])), 1)
                for step in control.loop(loaded, cute.math.min(last, loaded + select(early, Int32(ahead), 2 * ahead))):
                    self._prefetch("n", step)
        cute.arch.griddepcontrol_wait()
        return loaded

    def _prefetch(self, axis: str, step: Value) -> None:
        for operand in self._along(axis):
            operand.prefetch(step)
