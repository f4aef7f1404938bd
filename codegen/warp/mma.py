"""Dots on warp-level MMA, which takes both operands in registers."""

import functools
from typing import Any, NamedTuple

from cutlass import Float32, cute

from codegen.device import memory
from codegen.device.atoms import make_op
from codegen.device.control import Value
from codegen.device.convert import widen
from codegen.device.operands import operand_registers, staged_address, widened_rows
from codegen.device.tile import BlockPart, Multiplier
from mma_support import Atom, DType

_LOAD_BYTES = 32  # of each of 16 lines, in one `ldmatrix`


class _Dot(NamedTuple):
    sums: Any
    part: BlockPart
    powers: Any
    rows: str
    cols: str
    atom: Atom


class WarpMma(Multiplier):
    """Dots are put off until they are waited for, so that those with the same operand load it only once."""

    _pending: tuple[_Dot, ...] = ()

    def start(self, sums: Any, add: bool, part: BlockPart, left: str, right: str) -> None:
        if not add:
            sums.fill(0.0)
        self._pending += (_Dot(sums, part, part.powers, *self.oriented(left, right)),)

    def finish(self, keep_running: bool = False) -> None:
        load = functools.cache(self._load)
        work = [
            (k, col, dot)
            for dot in self._pending
            for k in range(dot.part.block.offset, dot.part.block.offset + self.block, self._load_length(dot))
            for col in dot.part.cols[::2]
        ]
        widened: dict[tuple[int, int], list[list[Value]]] = {}
        for k, col, dot in sorted(work, key=lambda item: item[:2]):
            part, atom = dot.part, dot.atom
            if self._dtype(dot.rows).bits == self._dtype(dot.cols).bits:
                rows = load(part.block.step, dot.rows, atom.a, part.row_pass, k)
            elif (rows := widened.get((id(dot), k))) is None:  # type: ignore[assignment]
                rows = widened[id(dot), k] = [widened_rows(part, dot.rows, atom.a, k, dot.powers)]
            for a, b in zip(rows, load(part.block.step, dot.cols, atom.b, None, k, col), strict=True):
                for half in (0, 1):
                    self._multiply(dot, (col - part.cols.start) // 8 + half, a, b[2 * half : 2 * half + 2])
        self._pending = ()

    def _dtype(self, name: str) -> DType:
        return self.context.plan.buffer(name).dtype

    def _load_length(self, dot: _Dot) -> int:
        return _LOAD_BYTES * 8 // self._dtype(dot.cols).bits

    def _load(
        self, step: Any, name: str, dtype: DType, row_pass: int | None, k: int, col: int = 0
    ) -> list[list[Value]]:
        """For each instruction, the four words of a pass's 16 rows, or two words for each of two runs of 8 columns."""
        context, lane = self.context, self.context.lane
        if row_pass is None:
            address = staged_address(step, name, (lane & 7) + (lane >> 4) * 8, (lane & 8) * 2, k, col)
        else:
            address = staged_address(step, name, context.first_row(row_pass) + (lane & 15), lane & 16, k)
        words = memory.load_matrices(address)
        if self._dtype(name) is dtype:
            return [words]
        # Both operands are widened. A word's halves stand in for K and K + 8, on both sides, so the sum is the same.
        low, high = (
            [widen(word >> shift, self._dtype(name), dtype, context.plan.software_fp8) for word in words]
            for shift in (0, 16)
        )
        if row_pass is None:
            return [[low[i], high[i], low[i + 2], high[i + 2]] for i in (0, 1)]
        return [[low[i], low[i + 1], high[i], high[i + 1]] for i in (0, 2)]

    def _multiply(self, dot: _Dot, run: int, a: list[Value], b: list[Value]) -> None:
        sums = cute.make_rmem_tensor(((2, 2), 1, 1), Float32)
        for i in range(4):
            sums[i] = dot.sums[4 * run + i]
        operands = operand_registers(a, dot.atom.a), operand_registers(b, dot.atom.b)
        mma = cute.make_tiled_mma(make_op(dot.atom, 8))
        cute.gemm(mma, sums, *(cute.append_ones(operand, 3) for operand in operands), sums)
        for i in range(4):
            dot.sums[4 * run + i] = sums[i]
