"""Bulk copies between a buffer and a swizzled box in shared memory. Loads fill in zeros past the buffer's edges."""

from typing import Any, NamedTuple

from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync, warpgroup

from codegen.device import memory
from codegen.device.context import Arguments, Context, Position
from codegen.device.control import Value, select
from codegen.device.memory import LONGEST_LINE
from codegen.plan import Plan

_SWIZZLES = {16: "K_INTER", 32: "K_SW32", 64: "K_SW64", 128: "K_SW128"}


def box_tensor(kind: Any, address: Value, lines: int, length: int) -> Any:
    layout = _box_layout(kind, lines, length)
    alignment = 8 * min(length * kind.width // 8, LONGEST_LINE)
    return cute.make_tensor(cute.recast_ptr(memory.pointer(kind, address, alignment), layout.inner, kind), layout.outer)


def _box_layout(kind: Any, lines: int, length: int) -> Any:
    swizzle = getattr(warpgroup.SmemLayoutAtomKind, _SWIZZLES[min(length * kind.width // 8, LONGEST_LINE)])
    return cute.tile_to_shape(warpgroup.make_smem_layout_atom(swizzle, kind), (lines, length), order=(0, 1))


class Box(NamedTuple):
    """`lines` along the axis `across`, each of `length` contiguous elements along the axis `along`."""

    name: str
    across: str
    along: str
    lines: int
    length: int
    sharers: int = 1  # thread blocks that each load a slice for all

    def _units(self, plan: Plan) -> tuple[Any, int]:
        """The type that is copied, and the log2 of the elements that are packed into one."""
        size = plan.buffer(self.name).dtype.bytes
        return memory.UNSIGNED[size or 1], int(size == 0)

    def describe(self, plan: Plan, arguments: Arguments, op: Any, k: Value = None) -> tuple[Any, Any]:
        """On the host: the copy's atom and its tensor of coordinates."""
        sizes, (kind, packed) = arguments.sizes, self._units(plan)
        address, strides = arguments.place(plan, self.name)
        extents = {"m": sizes.m, "n": sizes.n, "k": k}
        shape = [extents[self.across], cute.math.max(extents[self.along] + packed >> packed, Int32(1))]
        stride = [cute.assume(strides[self.across] >> packed, divby=128 // kind.width), 1]
        if "b" in strides:
            repeats = strides["b"] == 0
            shape.append(select(repeats, Int32(1), sizes.b))
            stride.append(cute.assume(select(repeats, Int64(16), strides["b"] >> packed), divby=128 // kind.width))
        tensor = cute.make_tensor(
            memory.pointer(kind, address, 16), cute.make_layout(tuple(shape), stride=tuple(stride))
        )
        box = (self.lines, self.length >> packed)
        atom, coordinates = cpasync.make_tiled_tma_atom(op, tensor, _box_layout(kind, *box), box, self.sharers)
        return atom, coordinates

    def ends(
        self, context: Context, described: tuple[Any, Any], address: Value, origin: Position, sharer: Value = 0
    ) -> tuple[Any, Any]:
        """In the kernel: this thread block's slice of the box, in shared memory and in the buffer."""
        atom, coordinates = described
        _, strides = context.arguments.place(context.plan, self.name)
        if "b" in strides:
            coordinates = coordinates[None, None, select(strides["b"] == 0, Int32(0), origin["b"])]
        kind, packed = self._units(context.plan)
        moved = cute.domain_offset((origin[self.across], origin[self.along] >> packed), coordinates)
        outside = cute.local_tile(moved, (self.lines, self.length >> packed), (0, 0))
        inside = box_tensor(kind, address, self.lines, self.length >> packed)
        boxes = (cute.group_modes(tensor, 0, 2) for tensor in (inside, outside))
        inside, outside = cpasync.tma_partition(atom, sharer, cute.make_layout(self.sharers), *boxes)
        return inside, outside
