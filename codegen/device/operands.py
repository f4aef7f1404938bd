"""Brings operands from a stage into registers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import cutlass
from cutlass import Uint32, cute

from codegen.device import memory
from codegen.device.control import Value, ptx
from codegen.device.convert import widen
from codegen.device.fragment import Fragment, element
from mma_support import DType

if TYPE_CHECKING:
    from codegen.device.tile import BlockPart, Step


def staged_address(step: "Step", name: str, line: Value, byte: Value, k: int, more_lines: int = 0) -> Value:
    """Where a step holds line `line + more_lines` of an operand, `byte` bytes past position `k`.

    `more_lines` is a multiple of 8, and `byte` has no bit in common with the offset of `k`.
    """
    context = step.tile.context
    bits, lines = context.plan.buffer(name).dtype.bits, context.tiling.extent(context.plan.operands(step.loop)[name])
    line_bytes = min(step.length * bits // 8, memory.LONGEST_LINE)
    panel, column = divmod(k * bits // 8, line_bytes)
    start = context.operand(step.loop, name) + step.slot * context.shared.stage_bytes
    start += memory.swizzled(line * line_bytes + byte, line_bytes) ^ (column & ~15)
    return start + ((panel * lines + more_lines) * line_bytes + column % 16)


def widened_rows(part: "BlockPart", name: str, dtype: DType, k: int, powers: Fragment | None) -> list[Value]:
    """A thread's four words of 16 rows by 16 positions of a narrow operand, times their `powers` of two."""
    plan = part.context.plan
    stored = plan.buffer(name).dtype
    places = [(k + across, down) for across in (0, 8) for down in (0, 8)]
    addresses = [staged_address(part.block.step, name, part.row, part.pair * stored.bits >> 3, *at) for at in places]
    words = [widen(memory.read_bits(at, stored.bits // 4)[0], stored, dtype, plan.software_fp8) for at in addresses]
    if not powers:
        return words
    # The top half of an FP32 power of two is the same number in BF16.
    factors = [Uint32(cute.arch.prmt(element(powers, row, 0).bitcast(Uint32), 0, 0x3232)) for row in (0, 1)] * 2
    return [
        ptx("fma.rn.bf16x2 $0, $1, $2, $3;", word, factor, Uint32(0x80008000), returns=(Uint32,), pure=True)[0]
        for word, factor in zip(words, factors, strict=True)
    ]


def operand_registers(words: Sequence[Value], dtype: DType) -> Any:
    """Two or four words, in the shape that an atom takes."""
    start = cute.recast_ptr(memory.registers(words).iterator, dtype=getattr(cutlass, dtype.cutlass_name))
    return cute.make_tensor(start, cute.make_layout(((32 // dtype.bits, *[2] * (len(words) // 2)),)))
