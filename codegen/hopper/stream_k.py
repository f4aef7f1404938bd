"""Hands a tile from one cluster to the next, part of the way through K.

The next cluster carries on from the sums so far, so the result has the bits that one cluster would give it. A cluster
begins such a tile before its other shared ones, and finishes one after them, so the sums are there long before they
are needed. It waits only for the cluster before it, which the GPU starts first.

Each warp has its own place in the workspace. Nothing clears that beforehand: the warp marks its sums with a number
that memory does not hold by chance, and the reader removes the mark.
"""

from collections.abc import Iterator

from cutlass import Float32, Int64, cute

from codegen.device import memory
from codegen.device.control import Value, either, fresh_lane, ptx, when
from codegen.device.epilogue import EpiloguePart
from codegen.device.tile import Block, Tile
from codegen.plan import MARK_BYTES, QUAD_BYTES

_MARK = 0x7FC5_9E37_7FCB_79B9  # as FP32, two NaNs that no arithmetic gives
_AWAIT = """{.reg .pred missing; .reg .b64 found;
again: ld.acquire.gpu.global.b64 found, [$0];
setp.ne.b64 missing, found, $1;
@missing bra again;}"""


class StreamTile(Tile):
    def _place(self, cluster: Value) -> tuple[Value, Value]:
        """The addresses of the mark and of this thread's first sums, among those that a cluster hands on."""
        context, tiling = self.context, self.context.tiling
        warp = (cluster * tiling.cluster + context.rank) * tiling.warps + context.warp
        mark = context.arguments.workspace + Int64(warp * (MARK_BYTES + context.plan.sum_bytes()))
        return mark, mark + Int64(fresh_lane() * 16) + MARK_BYTES

    def blocks(self, position: int) -> Iterator[Block]:
        with when(self.work.steps(self.context, position)[0] > 0):
            mark, start = self._place(self.context.cluster - 1)
            ptx(_AWAIT, mark, Int64(_MARK))
            for number, (tensor, first) in enumerate(self.quads()):
                for i, value in enumerate(memory.read(Float32, start + number * QUAD_BYTES, 4)):
                    tensor[first + i] = value
            self._set(mark, 0, "relaxed")
        return super().blocks(position)

    def epilogue(self) -> Iterator[EpiloguePart]:
        finishes, hands_on = either(self.work.finishes)
        with finishes:
            yield from super().epilogue()
        with hands_on:
            mark, start = self._place(self.context.cluster)
            for number, (tensor, first) in enumerate(self.quads()):
                memory.write(start + number * QUAD_BYTES, [tensor[first + i] for i in range(4)])
            self._set(mark, _MARK, "release")

    def _set(self, mark: Value, value: int, order: str) -> None:
        cute.arch.sync_warp()
        with when(fresh_lane() == 0):
            ptx(f"st.{order}.gpu.global.b64 [$0], $1;", mark, Int64(value))
