"""Bulk copies between a buffer and a swizzled box in shared memory. Loads fill in zeros past the buffer's edges.

The maps are built by the driver and the copies are inline PTX, as CuTe's TMA atoms fix a box's size when compiled.
"""

from typing import NamedTuple

from cutlass import Int32, Int64, cute
from cutlass.experimental.cuda import TensorMap, TensorMapL2Promotion, TensorMapSwizzle, create_tensor_map_tiled

from codegen.device import memory
from codegen.device.context import Arguments, Context, Position
from codegen.device.control import Value, ptx, select
from codegen.plan import Plan

_SWIZZLES = {16: "none", 32: "s32b", 64: "s64b", 128: "s128b"}  # by the bytes of a line


def map_address(tensor_map: TensorMap) -> Value:
    return Int64(tensor_map.get_ptr().toint())


def prefetch_map(tensor_map: TensorMap) -> None:
    ptx("prefetch.tensormap [$0];", map_address(tensor_map))


class Destination(NamedTuple):
    address: Value
    barrier: Value  # counts the bytes that arrive
    mask: Value  # of the cluster's thread blocks that all get them, or None


class Box(NamedTuple):
    """Lines along the axis `across`, each of `length` contiguous elements along the axis `along`."""

    name: str
    across: str
    along: str
    length: int

    def describe(self, plan: Plan, arguments: Arguments, lines: Value, k: Value = None) -> TensorMap:
        """On the host: the map with which TMA copies this many lines at a time."""
        sizes, dtype, packed = arguments.sizes, plan.buffer(self.name).dtype, self._packed(plan)
        address, strides = arguments.place(plan, self.name)
        extents = {"m": sizes.m, "n": sizes.n, "k": k}
        steps = {axis: stride * dtype.bits >> 7 for axis, stride in strides.items()}  # of 16 bytes
        axes = [(extents[self.across], steps[self.across], lines)]
        if "b" in strides:
            repeats = strides["b"] == 0
            axes.append((select(repeats, Int32(1), sizes.b), select(repeats, Int64(1), steps["b"]), 1))
        counts, distances, taken = zip(*axes, strict=True)
        return create_tensor_map_tiled(
            address,
            memory.UNSIGNED[dtype.bytes or 1],
            [cute.math.max(extents[self.along] + packed >> packed, Int32(1)), *counts],
            distances,
            [self.length >> packed, *taken],
            swizzle=TensorMapSwizzle[_SWIZZLES[self.length * dtype.bits // 8]],
            l2_promotion=TensorMapL2Promotion.l2_128b,
        )

    def _packed(self, plan: Plan) -> int:
        """The log2 of the elements that are copied as one."""
        return int(plan.buffer(self.name).dtype.bytes == 0)

    def _copy(self, context: Context, text: str, tensor_map: Value, origin: Position, *others: Value) -> None:
        """One lane runs the bulk copy `text`, in which the others are $1, $2, ..."""
        _, strides = context.arguments.place(context.plan, self.name)
        place = [origin[self.along] >> self._packed(context.plan), origin[self.across]]
        if "b" in strides:
            place.append(select(strides["b"] == 0, Int32(0), origin["b"]))
        box = ", ".join(f"${len(others) + 1 + axis}" for axis in range(len(place)))
        text = text.format(tensor=f"tensor.{len(place)}d", box=f"[$0, {{{box}}}]")
        with cute.arch.elect_one():
            ptx(f"cp.async.bulk.{text};", tensor_map, *others, *map(Int32, place))

    def load(self, context: Context, tensor_map: Value, origin: Position, to: Destination, policy: Value) -> None:
        text, others = ".L2::cache_hint [$1], {box}, [$2], $3", [policy]
        if to.mask is not None:
            text, others = f".multicast::cluster{text}, $4", [to.mask, policy]
        text = "{tensor}.shared::cluster.global.mbarrier::complete_tx::bytes" + text
        self._copy(context, text, tensor_map, origin, to.address, to.barrier, *others)

    def prefetch(self, context: Context, tensor_map: Value, origin: Position, policy: Value) -> None:
        self._copy(context, "prefetch.{tensor}.L2.global.L2::cache_hint {box}, $1", tensor_map, origin, policy)

    def store(self, context: Context, tensor_map: Value, source: Value, origin: Position) -> None:
        self._copy(context, "{tensor}.global.shared::cta.bulk_group {box}, [$1]", tensor_map, origin, source)
