"""The warp that keeps the stages full of operands."""

from typing import Any

from cutlass import Int16, Int32, cute
from cutlass.cute.nvgpu import cpasync

from codegen.device import control
from codegen.device.context import Arguments, Context
from codegen.device.control import Value, select, when
from codegen.device.ring import Ring
from codegen.device.schedule import Work, tiles
from codegen.hopper.tma import Box
from codegen.plan import LoopPlan, Plan

Descriptions = list[list[tuple[Any, Any]]]  # for each operand of each loop


def wait_for_predecessor() -> None:
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()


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
        context, ring = self.context, self.ring
        if context.plan.offsets:
            wait_for_predecessor()
        for work in tiles(context):
            for position, loop in enumerate(context.plan.loops):
                first, last = work.steps(context, position)
                loaded = self._load_early(work, first, last) if position == 0 and not context.plan.offsets else first
                for step in control.loop(first, last):
                    ring.wait_until_empty()
                    with cute.arch.elect_one():
                        size = int(sum(context.plan.operand_bytes(loop).values()))
                        cute.arch.mbarrier_arrive_and_expect_tx(ring.full(ring.slot), size)
                    self._load("m", work, position, step, ring.slot)
                    with when(step >= loaded):
                        self._load("n", work, position, step, ring.slot)
                    ring.advance()
        # The thread block must outlive the arrivals that its cluster still sends it.
        if ring.sharers > 1:
            for _ in control.loop(0, ring.slots):
                ring.wait_until_empty()
                ring.advance()

    def _load_early(self, work: Work, first: Value, last: Value) -> Value:
        """Fills the stages with the right operands while the previous kernel runs. Returns the first step left."""
        allowed = work.is_first & (self.context.arguments.early != 0)
        count = select(allowed, cute.math.min(last - first, Int32(self.ring.slots)), 0)
        prefetch = self.context.arguments.early == 2
        for slot in control.loop(0, count):
            yes, no = control.either(prefetch)
            with yes:
                self._load("n", work, 0, first + slot, slot, True)
            with no:
                self._load("n", work, 0, first + slot, slot)
        wait_for_predecessor()
        return first + select(prefetch, Int32(0), count)

    def _load(self, axis: str, work: Work, position: int, step: Value, slot: Value, prefetch: bool = False) -> None:
        context, tiling = self.context, self.context.tiling
        loop = context.plan.loops[position]
        if axis == tiling.row_axis:
            sharer, first, spacing = context.cluster_col, context.cluster_row, tiling.cluster_rows
        else:
            sharer, first, spacing = context.cluster_row, context.cluster_col * tiling.cluster_rows, 1
        for box, described in zip(_boxes(context.plan, loop), self.descriptions[position], strict=True):
            if box.across != axis:
                continue
            address = context.operand(loop, box.name) + slot * context.shared.stage_bytes
            origin = {**work.origin, "k": step * box.length}
            inside, outside = box.ends(context, described, address, origin, sharer if box.sharers > 1 else 0)
            if prefetch:
                cute.prefetch(described[0], outside)
                continue
            sharers = sum(1 << spacing * number for number in range(box.sharers))
            mask = Int16(sharers << (first + context.split_rank * tiling.multicast)) if box.sharers > 1 else None
            cute.copy(described[0], outside, inside, tma_bar_ptr=self.ring.full(slot), mcast_mask=mask)
