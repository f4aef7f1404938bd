"""Dots on WGMMA. The columns' operand is read from shared memory; the rows' is too, unless it has to be widened."""

from typing import Any

import cutlass
from cutlass import Int64, cute
from cutlass.cute.nvgpu import tcgen05, warpgroup

from codegen.device import memory
from codegen.device.atoms import make_op
from codegen.device.context import Context, quotient
from codegen.device.operands import operand_registers, widened_rows
from codegen.device.tile import BlockPart, Multiplier
from codegen.plan import LoopPlan
from mma_support import Atom

_DESCRIPTOR_UNIT = 16  # bytes
_BUSY_COLS = 96
_SWIZZLES = {16: "K_INTER", 32: "K_SW32", 64: "K_SW64", 128: "K_SW128"}  # by the bytes of a line


class Wgmma(Multiplier):
    def __init__(self, context: Context, loop: LoopPlan) -> None:
        super().__init__(context, loop)
        # An operand in registers must stay there until its product is done.
        self.overlaps = loop.in_place and not context.plan.upcasts(loop) and not loop.vectors
        # Beside busy tensor cores, each instruction of bookkeeping costs about 3 cycles.
        self.unrolls = context.tiling.cols >= _BUSY_COLS and not context.plan.upcasts(loop)
        self.prepared: list[tuple[Any, ...]] = []  # instructions whose operands are ready
        self.uncommitted = self.running = False
        self.descriptors: dict[str, Any] = {}  # in the first stage, by pass and by instruction
        tiling = context.tiling
        for dot in loop.dots:
            rows, cols, atom = self.oriented(*dot)
            mma = self._mma(atom, False)
            self.descriptors[cols] = mma.make_fragment_B(mma.get_slice(0).partition_B(self._box(cols, tiling.cols)))
            if not self._in_registers(rows, atom):
                every = mma.make_fragment_A(mma.get_slice(0).partition_A(self._box(rows, tiling.rows)))
                first = quotient(context.team_warp, 4) * tiling.row_passes
                self.descriptors[rows] = cute.make_tensor(every[None, first, None].iterator, every.layout)

    def _in_registers(self, rows: str, atom: Atom) -> bool:
        return self.context.plan.buffer(rows).dtype is not atom.a

    def _mma(self, atom: Atom, rows_in_registers: bool) -> Any:
        return cute.make_tiled_mma(make_op(atom, self.context.tiling.mma_cols, rows_in_registers))

    def _box(self, name: str, lines: int) -> Any:
        kind = getattr(cutlass, self.context.plan.buffer(name).dtype.cutlass_name)
        length = int(self.context.plan.step(self.loop))
        line_bytes = min(length * kind.width // 8, memory.LONGEST_LINE)
        atom = warpgroup.make_smem_layout_atom(getattr(warpgroup.SmemLayoutAtomKind, _SWIZZLES[line_bytes]), kind)
        layout = cute.tile_to_shape(atom, (lines, length), order=(0, 1))
        start = memory.pointer(kind, self.context.operand(self.loop, name), 8 * line_bytes)
        return cute.make_tensor(cute.recast_ptr(start, layout.inner, kind), layout.outer)

    def _descriptors(self, part: BlockPart, name: str) -> Any:
        """Those of the part's stage. Stepped as 64-bit integers, they take one instruction each instead of two."""
        first, step = self.descriptors[name], part.block.step
        start = tcgen05.smem_descriptor_to_int(first.iterator) + Int64(step.zero)
        start += Int64(step.slot * (self.context.shared.stage_bytes // _DESCRIPTOR_UNIT))
        return cute.make_tensor(tcgen05.int_to_smem_descriptor(start), first.layout)

    def start(self, sums: Any, add: bool, part: BlockPart, left: str, right: str) -> None:
        if self.prepared and self.prepared[-1][1] is not sums:
            self._issue()
        rows, cols, atom = self.oriented(left, right)
        block, in_registers = part.block, self._in_registers(rows, atom)
        instructions = [k // atom.k for k in range(block.offset, block.offset + self.block, atom.k)]
        if not in_registers:
            descriptors = self._descriptors(part, rows)
            row_operands = [descriptors[None, part.row_pass, i] for i in instructions]
        else:
            key = rows, part.row_pass, atom.a, id(part.powers)
            if key not in block.fragments:
                words = [widened_rows(part, rows, atom.a, i * atom.k, part.powers) for i in instructions]
                block.fragments[key] = [operand_registers(each, atom.a) for each in words], part.powers
            row_operands, _ = block.fragments[key]

        mma, descriptors = self._mma(atom, in_registers), self._descriptors(part, cols)
        col_pass = part.cols.start // self.context.tiling.mma_cols
        for i, row_operand in zip(instructions, row_operands, strict=True):
            self.prepared.append((mma, sums, add or i != instructions[0], row_operand, descriptors[None, col_pass, i]))
        if not add:
            self._commit()

    def _issue(self) -> None:
        """No load moves past the fence, so the blocks of one sum share it, and their operands are widened together."""
        if self.prepared and (self.context.plan.upcasts(self.loop) or not self.uncommitted):
            warpgroup.fence()
        for mma, sums, add, *operands in self.prepared:
            mma.set(warpgroup.Field.ACCUMULATE, add)
            cute.gemm(mma, sums, *(cute.append_ones(operand, 3) for operand in operands), sums)
            self.uncommitted = self.running = True
        self.prepared.clear()

    def _commit(self) -> None:
        self._issue()
        if self.uncommitted:
            warpgroup.commit_group()
        self.uncommitted = False

    def finish(self, keep_running: bool = False) -> None:
        self._commit()
        if self.running:
            warpgroup.wait_group(int(keep_running))
        self.running = keep_running
