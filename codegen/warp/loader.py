"""The warp that keeps the stages full of operands, laid out as TMA would, with zeros past their edges."""

from cutlass import Int32, Int64, cute

from codegen.device import control, memory
from codegen.device.context import Context, divide
from codegen.device.control import Value, select
from codegen.device.ring import Ring
from codegen.device.schedule import Work, tiles

_COPY_BYTES = 16


def load_operands(context: Context, ring: Ring) -> None:
    plan = context.plan
    for work in tiles(context):
        for position, loop in enumerate(plan.loops):
            for step in control.loop(*work.steps(context, position)):
                ring.wait_until_empty()
                for name, axis in plan.operands(loop).items():
                    _load(context, work, position, step, ring.slot, name, axis)
                control.ptx("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", Int32(ring.full(ring.slot).toint()))
                ring.advance()
    control.ptx("cp.async.wait_all;")


def _load(context: Context, work: Work, position: int, step: Value, slot: Value, name: str, axis: str) -> None:
    plan, lines = context.plan, context.tiling.extent(axis)
    loop, bits = plan.loops[position], plan.buffer(name).dtype.bits
    length = int(plan.step(loop))
    line_bytes = min(length * bits // 8, memory.LONGEST_LINE)
    own_line, own_copy = divide(context.lane, line_bytes // _COPY_BYTES)
    lines_at_once = 32 * _COPY_BYTES // line_bytes
    stride = context.arguments.place(plan, name)[1][axis] * bits >> 3
    present = work.end[axis] - work.origin[axis]
    inside = (present >= lines) & ((step + 1) * length <= context.sizes.k[position])

    for panel in range(length * bits // 8 // line_bytes):
        k = step * length + (panel * line_bytes + own_copy * _COPY_BYTES) * 8 // bits
        source = context.address(name, {**work.origin, axis: work.origin[axis] + own_line, "k": k})
        start = context.operand(loop, name) + slot * context.shared.stage_bytes + panel * lines * line_bytes
        own = own_line * line_bytes + own_copy * _COPY_BYTES
        whole, cut = control.either(inside & (lines % lines_at_once == 0))
        with whole:  # the swizzle repeats every 8 lines, which leaves two instructions of arithmetic for each copy
            moving = source
            for line in range(0, lines, lines_at_once):
                target = start + memory.swizzled(own + line % 8 * line_bytes, line_bytes)
                memory.copy_async(moving, target + line // 8 * 8 * line_bytes, _COPY_BYTES)
                moving += lines_at_once * stride
        with cut:
            left = cute.math.min(cute.math.max(context.sizes.k[position] - k, Int32(0)), Int32(_COPY_BYTES * 8 // bits))
            for line in control.loop(0, lines - own_line, lines_at_once, unroll=4):
                target = start + memory.swizzled(own + line * line_bytes, line_bytes)
                valid = select(line + own_line < present, left * bits + 7 >> 3, 0)
                memory.copy_async(source + Int64(line) * stride, target, _COPY_BYTES, valid)
