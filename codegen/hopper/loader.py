"""The warp that keeps the stages full of operands.

It also keeps memory busy from one kernel to the next. It lets the next kernel start as its own loads run out, and
until the previous kernel has finished it fetches what it safely can: anything into L2, which always holds the truth,
and the right operands into the stages if the launch promises that nothing is still writing them.

TMA takes about three times as long to fill a line with zeros as to load one. So a tile that crosses the edge of M or
N is loaded in pieces, and those past the edge are left out: what they would hold reaches no stored element.
"""

from typing import Any

from cutlass import Int16, Int32, Int64, cute
from cutlass._mlir.dialects import cute as _cute_ir
from cutlass.cute.nvgpu import cpasync

from codegen.device import control
from codegen.device.context import Arguments, Context, quotient, tiles_in
from codegen.device.control import Value, select, when
from codegen.device.memory import LONGEST_LINE
from codegen.device.ring import Ring
from codegen.device.schedule import Work, tiles
from codegen.hopper.tma import Box
from codegen.plan import LoopPlan, Plan

Descriptions = list[list[tuple[Any, Any]]]  # for each box of each loop

_EVICT_NORMAL, _EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000  # L2's cache policies
_EARLY_ROWS = 256
_HANDOVER_STEPS = 4  # at depth 1; any earlier, the next kernel's loads delay ours; any later, memory idles
_LEFT_STEPS, _RIGHT_STEPS = 8, 2  # of each operand that are prefetched; more would delay the first
_PREFETCHED_K = 512  # beyond the stages; twice this if those cannot be loaded early


def _boxes(plan: Plan, loop: LoopPlan) -> list[Box]:
    """Each operand's tile, which the thread blocks along the cluster's other axis share, and a piece of it."""
    tiling, step, boxes = plan.tiling, int(plan.step(loop)), []
    sharers = {tiling.row_axis: tiling.cluster_cols, tiling.col_axis: tiling.cluster_rows}
    for name, axis in plan.operands(loop).items():
        boxes.append(Box(name, axis, "k", tiling.extent(axis), step, sharers[axis]))
        if tiling.piece(axis) < tiling.extent(axis):
            panel = min(step, LONGEST_LINE * 8 // plan.buffer(name).dtype.bits)
            boxes.append(Box(name, axis, "k", int(tiling.piece(axis)), panel))
    return boxes


def describe_operands(plan: Plan, arguments: Arguments) -> Descriptions:
    def op(box: Box) -> Any:
        return cpasync.CopyBulkTensorTileG2SMulticastOp() if box.sharers > 1 else cpasync.CopyBulkTensorTileG2SOp()

    return [
        [box.describe(plan, arguments, op(box), k) for box in _boxes(plan, loop)]
        for loop, k in zip(plan.loops, arguments.sizes.k, strict=True)
    ]


def load_operands(context: Context, ring: Ring, descriptions: Descriptions) -> None:
    if context.plan.offsets:
        cute.arch.griddepcontrol_wait()
    for work in tiles(context):
        for position, described in enumerate(descriptions):
            _Loads(context, ring, work, position, described).run()
    if context.plan.offsets:
        cute.arch.griddepcontrol_launch_dependents()
    # The thread block must outlive the arrivals that its cluster still sends it.
    if ring.sharers > 1:
        for _ in control.loop(0, ring.slots):
            ring.wait_until_empty()
            ring.advance()


class _Loads:
    """Those of one loop of one tile."""

    def __init__(self, context: Context, ring: Ring, work: Work, position: int, described: list) -> None:
        self.context, self.ring, self.work, self.position = context, ring, work, position
        self.loop = context.plan.loops[position]
        self.boxes = list(zip(_boxes(context.plan, self.loop), described, strict=True))
        self.lines = {axis: self._lines_to_load(axis) for axis in "mn"}

    def _lines_to_load(self, axis: str) -> Value:
        extent, piece = self.context.tiling.extent(axis), int(self.context.tiling.piece(axis))
        if piece == extent:
            return extent
        lines = tiles_in(cute.math.max(self.work.end[axis] - self.work.origin[axis], Int32(0)), piece) * piece
        return select(lines <= extent * 3 // 4, lines, extent)  # more pieces would cost more than the zeros

    def run(self) -> None:
        plan, work = self.context.plan, self.work
        first, last = work.steps(self.context, self.position)
        loaded = self._start_early(first, last) if self.position == 0 and not plan.offsets else first
        hands_over = work.is_last & (self.position == len(plan.loops) - 1)
        handover = select(hands_over, cute.math.max(last - max(_HANDOVER_STEPS // plan.tiling.depth, 1), first), last)

        def fill(start: Value, stop: Value, axes: str) -> None:
            for step in control.loop(start, stop):
                with when(step == handover):
                    cute.arch.griddepcontrol_launch_dependents()
                self._fill(step, axes, self.lines)

        # Most steps take a loop with no tests, whose instructions would take time from the tensor cores.
        extents = {axis: plan.tiling.extent(axis) for axis in "mn"}
        whole = (self.lines["m"] == extents["m"]) & (self.lines["n"] == extents["n"])
        plain = select(whole, cute.math.max(loaded, handover), loaded)
        fill(first, loaded, "m")
        for step in control.loop(loaded, plain):
            self._fill(step, "mn", extents)
        fill(plain, last, "mn")

    def _fill(self, step: Value, axes: str, lines: dict[str, Value]) -> None:
        plan, ring = self.context.plan, self.ring
        operands = zip(plan.operand_bytes(self.loop).values(), plan.operands(self.loop).values(), strict=True)
        size = sum(int(whole) // plan.tiling.extent(axis) * lines[axis] for whole, axis in operands)
        ring.wait_until_empty()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(ring.full(ring.slot), size)
        for axis in axes:
            self._load(axis, step, lines[axis], ring.slot)
        ring.advance()

    def _start_early(self, first: Value, last: Value) -> Value:
        """Waits for the previous kernel. Returns the first step whose right operands are still to be loaded."""
        context, tiling, work = self.context, self.context.tiling, self.work
        # A long wait for the right operands pays only where they are most of the traffic.
        early = work.is_first & (context.arguments.early != 0) & (context.sizes.m <= _EARLY_ROWS)
        loaded = first + select(early, cute.math.min(last - first, Int32(self.ring.slots)), 0)
        with when(work.is_first & (last > first)):
            # The thread blocks that will all read an operand each fetch one step of it.
            for axis, other, most in (("n", "m", select(early, Int32(0), _RIGHT_STEPS)), ("m", "n", _LEFT_STEPS)):
                place = quotient(work.origin[other], tiling.span(other))
                with when((place < most) & (first + place < last)):
                    self._load(axis, first + place, tiling.extent(axis))
            for step in control.loop(first, loaded):
                self._load("n", step, self.lines["n"], step - first)
            if tiling.blocks_per_sm > 1:
                ahead = max(_PREFETCHED_K // int(context.plan.step(self.loop)), 1)
                for step in control.loop(loaded, cute.math.min(last, loaded + select(early, Int32(ahead), 2 * ahead))):
                    self._load("n", step, tiling.extent("n"))
        cute.arch.griddepcontrol_wait()
        return loaded

    def _load(self, axis: str, step: Value, lines: Value, slot: Value | None = None) -> None:
        """Starts to load the first `lines` of the operands along an axis into a stage, or without one into L2."""
        plan, extent = self.context.plan, self.context.tiling.extent(axis)
        length, boxes = int(plan.step(self.loop)), [each for each in self.boxes if each[0].across == axis]

        def load_whole() -> None:
            for box, described in boxes:
                if box.lines == extent:
                    self._copy(box, described, slot, 0, 0, step * length)

        if isinstance(lines, int):
            load_whole()
            return
        whole, cut = control.either(lines == extent)
        with whole:
            load_whole()
        with cut:
            for line in control.loop(0, lines, int(plan.tiling.piece(axis))):
                for box, described in boxes:
                    line_bytes = box.length * plan.buffer(box.name).dtype.bits // 8
                    for panel in range(length // box.length if box.lines < extent else 0):
                        offset = (panel * extent + line) * line_bytes
                        self._copy(box, described, slot, offset, line, step * length + panel * box.length)

    def _copy(self, box: Box, described: Any, slot: Value | None, offset: Value, line: Value, k: Value) -> None:
        context, tiling, work = self.context, self.context.tiling, self.work
        if box.across == tiling.row_axis:
            sharer, first, spacing = context.cluster_col, context.cluster_row, tiling.cluster_rows
        else:
            sharer, first, spacing = context.cluster_row, context.cluster_col * tiling.cluster_rows, 1
        address = context.operand(self.loop, box.name) + offset
        address += 0 if slot is None else slot * context.shared.stage_bytes
        origin = {**work.origin, box.across: work.origin[box.across] + line, "k": k}
        inside, outside = box.ends(context, described, address, origin, sharer if box.sharers > 1 else 0)
        options = {}
        if box.sharers > 1:
            sharers = sum(1 << spacing * number for number in range(box.sharers))
            options["mcast_mask"] = Int16(sharers << (first + context.split_rank * tiling.multicast))
        if box.across == "n":
            options["cache_policy"] = select(work.is_alone, Int64(_EVICT_FIRST), _EVICT_NORMAL)
        if slot is None:  # the DSL's own `prefetch` takes no cache policy
            _cute_ir.prefetch(described[0]._unpack(tma_bar_ptr=self.ring.full(0), **options), [outside.value])
        else:
            cute.copy(described[0], outside, inside, tma_bar_ptr=self.ring.full(slot), **options)
