"""The warp that keeps the stages full of operands.

It also keeps memory busy from one kernel to the next. It lets the next kernel start as its own loads run out, and
until the previous kernel has finished it fetches what it safely can: anything into L2, which always holds the truth,
and the right operands into the stages if the launch promises that nothing is still writing them.
"""

from typing import Any

from cutlass import Int16, Int32, Int64, cute
from cutlass._mlir.dialects import cute as _cute_ir
from cutlass.cute.nvgpu import cpasync

from codegen.device import control
from codegen.device.context import Arguments, Context, divide
from codegen.device.control import Value, select, when
from codegen.device.ring import Ring
from codegen.device.schedule import Work, tiles
from codegen.hopper.tma import Box
from codegen.plan import LoopPlan, Plan

Descriptions = list[list[tuple[Any, Any]]]  # for each operand of each loop

_EVICT_NORMAL, _EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000  # L2's cache policies
_EARLY_ROWS = 256
_HANDOVER_STEPS = 4  # any earlier, the next kernel's loads delay ours; any later, memory idles
_PREFETCHED_K = 512  # beyond the stages; twice this if those cannot be loaded early


def _boxes(plan: Plan, loop: LoopPlan) -> list[Box]:
    """The thread blocks along one axis of a cluster share the operand of the other."""
    tiling = plan.tiling
    sharers = {tiling.row_axis: tiling.cluster_cols, tiling.col_axis: tiling.cluster_rows}
    return [
        Box(name, axis, "k", tiling.extent(axis), int(plan.step(loop)), sharers[axis])
        for name, axis in plan.operands(loop).items()
    ]


def describe_operands(plan: Plan, arguments: Arguments) -> Descriptions:
    def op(box: Box) -> Any:
        return cpasync.CopyBulkTensorTileG2SMulticastOp() if box.sharers > 1 else cpasync.CopyBulkTensorTileG2SOp()

    return [
        [box.describe(plan, arguments, op(box), k) for box in _boxes(plan, loop)]
        for loop, k in zip(plan.loops, arguments.sizes.k, strict=True)
    ]


class Loader:
    def __init__(self, context: Context, ring: Ring, descriptions: Descriptions) -> None:
        self.context, self.ring, self.descriptions = context, ring, descriptions

    def run(self) -> None:
        context, ring, plan = self.context, self.ring, self.context.plan
        if plan.offsets:
            cute.arch.griddepcontrol_wait()
        for work in tiles(context):
            for position in range(len(plan.loops)):
                first, last = work.steps(context, position)
                loaded = self._start_early(work, first, last) if position == 0 and not plan.offsets else first
                hands_over = work.is_last & (position == len(plan.loops) - 1)
                handover = select(hands_over, cute.math.max(last - _HANDOVER_STEPS, first), last)
                # Separate loops keep tests out of the long one, whose instructions take time from the tensor cores.
                for step in control.loop(first, loaded):
                    with when(step == handover):
                        cute.arch.griddepcontrol_launch_dependents()
                    self._fill(work, position, step, "m")
                for step in control.loop(loaded, handover):
                    self._fill(work, position, step, "mn")
                with when(hands_over):
                    cute.arch.griddepcontrol_launch_dependents()
                for step in control.loop(cute.math.max(loaded, handover), last):
                    self._fill(work, position, step, "mn")
        if plan.offsets:
            cute.arch.griddepcontrol_launch_dependents()
        # The thread block must outlive the arrivals that its cluster still sends it.
        if ring.sharers > 1:
            for _ in control.loop(0, ring.slots):
                ring.wait_until_empty()
                ring.advance()

    def _fill(self, work: Work, position: int, step: Value, axes: str) -> None:
        plan, ring = self.context.plan, self.ring
        ring.wait_until_empty()
        with cute.arch.elect_one():
            size = int(sum(plan.operand_bytes(plan.loops[position]).values()))
            cute.arch.mbarrier_arrive_and_expect_tx(ring.full(ring.slot), size)
        for axis in axes:
            self._load(axis, work, position, step, ring.slot)
        ring.advance()

    def _start_early(self, work: Work, first: Value, last: Value) -> Value:
        """Waits for the previous kernel. Returns the first step whose right operands are still to be loaded."""
        context, tiling = self.context, self.context.tiling
        # A long wait for the right operands pays only where they are most of the traffic.
        early = work.is_first & (context.arguments.early != 0) & (context.sizes.m <= _EARLY_ROWS)
        loaded = first + select(early, cute.math.min(last - first, Int32(self.ring.slots)), 0)
        with when(work.is_first & (last > first)):
            self._load("m", work, 0, first + divide(context.cluster, last - first)[1])
            for step in control.loop(first, loaded):
                self._load("n", work, 0, step, step - first)
            if tiling.blocks_per_sm > 1:
                ahead = max(_PREFETCHED_K // int(context.plan.step(context.plan.loops[0])), 1)
                for step in control.loop(loaded, cute.math.min(last, loaded + select(early, Int32(ahead), 2 * ahead))):
                    self._load("n", work, 0, step)
        cute.arch.griddepcontrol_wait()
        return loaded

    def _load(self, axis: str, work: Work, position: int, step: Value, slot: Value | None = None) -> None:
        """Starts to load the operands along an axis into a stage, or without one into L2."""
        context, tiling = self.context, self.context.tiling
        loop = context.plan.loops[position]
        if axis == tiling.row_axis:
            sharer, first, spacing = context.cluster_col, context.cluster_row, tiling.cluster_rows
        else:
            sharer, first, spacing = context.cluster_row, context.cluster_col * tiling.cluster_rows, 1
        for box, described in zip(_boxes(context.plan, loop), self.descriptions[position], strict=True):
            if box.across != axis:
                continue
            address = context.operand(loop, box.name) + (0 if slot is None else slot * context.shared.stage_bytes)
            origin = {**work.origin, "k": step * box.length}
            inside, outside = box.ends(context, described, address, origin, sharer if box.sharers > 1 else 0)
            options = {}
            if box.sharers > 1:
                sharers = sum(1 << spacing * number for number in range(box.sharers))
                options["mcast_mask"] = Int16(sharers << (first + context.split_rank * tiling.multicast))
            if axis == "n":
                options["cache_policy"] = select(work.is_alone, Int64(_EVICT_FIRST), _EVICT_NORMAL)
            if slot is None:
                value = described[0]._unpack(tma_bar_ptr=self.ring.full(0), **options)
                _cute_ir.prefetch(value, [outside.value])
                continue
            cute.copy(described[0], outside, inside, tma_bar_ptr=self.ring.full(slot), **options)
