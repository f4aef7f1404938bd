"""Dots on WGMMA. The columns' operand is read from shared memory; the rows' is too, unless it has to be widened."""

from typing import Any

import cutlass
from cutlass import cute
from cutlass.cute.nvgpu import warpgroup

from codegen.device import memory
from codegen.device.atoms import make_op
from codegen.device.context import Context
from codegen.device.control import Value
from codegen.device.convert import widen
from codegen.device.tile import BlockPart, Multiplier
from codegen.hopper.tma import LONGEST_LINE, box_tensor
from codegen.plan import LoopPlan
from mma_support import Atom, find_atom


class Wgmma(Multiplier):
    def __init__(self, context: Context, loop: LoopPlan) -> None:
        self.context, self.loop = context, loop
        self.step, self.block = int(context.plan.step(loop)), int(context.plan.block(loop))
        # An operand in registers must stay there until its product is done.
        self.overlaps = loop.in_place and not context.plan.upcasts(loop)
        self.uncommitted = self.running = False
        self.descriptors: dict[str, Any] = {}
        for dot in loop.dots:
            rows, cols, atom = self._oriented(*dot)
            mma = self._mma(atom, False)
            self.descriptors[cols] = mma.make_fragment_B(mma.get_slice(0).partition_B(self._stages(cols, "cols")))
            if not self._in_registers(rows, atom):
                self.descriptors[rows] = mma.make_fragment_A(mma.get_slice(0).partition_A(self._stages(rows, "rows")))

    def _oriented(self, left: str, right: str) -> tuple[str, str, Atom]:
        plan = self.context.plan
        rows, cols = (right, left) if plan.tiling.swap else (left, right)
        return rows, cols, find_atom(plan.arch, plan.buffer(rows).dtype, plan.buffer(cols).dtype, plan.family)

    def _in_registers(self, rows: str, atom: Atom) -> bool:
        return self.context.plan.buffer(rows).dtype is not atom.a

    def _mma(self, atom: Atom, rows_in_registers: bool) -> Any:
        return cute.make_tiled_mma(make_op(atom, self.context.tiling.mma_cols, rows_in_registers))

    def _stages(self, name: str, side: str) -> Any:
        context = self.context
        kind = getattr(cutlass, context.plan.buffer(name).dtype.cutlass_name)
        slots = context.tiling.stages, context.shared.stage_bytes
        return box_tensor(kind, context.operand(self.loop, name), getattr(context.tiling, side), self.step, slots)

    def _load_rows(self, part: BlockPart, name: str, atom: Atom, k: int) -> Any:
        """One instruction's share of an 8-bit operand, widened to the atom's type."""
        context, dtype = self.context, self.context.plan.buffer(name).dtype
        line = min(self.step, LONGEST_LINE)
        panel, column = divmod(k, line)
        start = context.operand(self.loop, name) + part.block.slot * context.shared.stage_bytes
        start += memory.swizzled(part.row * line + part.pair, line) ^ column
        offsets = [(panel * context.tiling.rows + row) * line + byte for byte in (0, 8) for row in (0, 8)]
        pairs = [memory.read_bits(start + offset, 2)[0] for offset in offsets]
        words = [widen(pair, dtype, atom.a, context.plan.software_fp8) for pair in pairs]
        kind = getattr(cutlass, atom.a.cutlass_name)
        start = cute.recast_ptr(memory.registers(words).iterator, dtype=kind)
        return cute.make_tensor(start, cute.make_layout(((32 // kind.width, 2, 2),)))

    def start(self, sums: Any, add: bool, part: BlockPart, left: str, right: str) -> None:
        rows, cols, atom = self._oriented(left, right)
        block, in_registers = part.block, self._in_registers(rows, atom)
        instructions = [k // atom.k for k in range(block.number * self.block, (block.number + 1) * self.block, atom.k)]
        if not in_registers:
            row_operands = [self.descriptors[rows][None, part.row_group, i, block.slot] for i in instructions]
        elif (row_operands := block.fragments.get((rows, part.row_pass, atom.a))) is None:
            row_operands = [self._load_rows(part, rows, atom, i * atom.k) for i in instructions]
            block.fragments[rows, part.row_pass, atom.a] = row_operands

        mma = self._mma(atom, in_registers)
        col_pass = part.cols.start // self.context.tiling.mma_cols
        if in_registers or not self.uncommitted:
            warpgroup.fence()
        for i, row_operand in zip(instructions, row_operands, strict=True):
            mma.set(warpgroup.Field.ACCUMULATE, add or i != instructions[0])
            operands = row_operand, self.descriptors[cols][None, col_pass, i, block.slot]
            cute.gemm(mma, sums, *(cute.append_ones(operand, 3) for operand in operands), sums)
        self.uncommitted = self.running = True
        if not add:
            self._commit()

    def _commit(self) -> None:
        if self.uncommitted:
            warpgroup.commit_group()
        self.uncommitted = False

    def finish(self, keep_running: bool = False) -> None:
        self._commit()
        if self.running:
            warpgroup.wait_group(int(keep_running))
        self.running = keep_running
