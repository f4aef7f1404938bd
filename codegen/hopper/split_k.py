"""Adds the partial sums of a cluster's thread blocks, through their shared memory and in a fixed order.

The warps take turns as to which thread block finishes their rows, so the epilogue is shared out too.
"""

from collections.abc import Iterator

from cutlass import Float32, Int32, cute

from codegen.device import memory
from codegen.device.context import Context, divide
from codegen.device.control import either, when
from codegen.device.epilogue import EpiloguePart
from codegen.device.ring import spare_barrier
from codegen.device.tile import Tile
from codegen.plan import QUAD_BYTES

_STAGES_FREE = 0
_RECEIVED = _STAGES_FREE + 1  # one for each warp


def initialize_exchange(context: Context) -> None:
    tiling = context.tiling
    cute.arch.mbarrier_init(spare_barrier(context, _STAGES_FREE), tiling.warps * tiling.split)
    for warp in range(tiling.warps):
        cute.arch.mbarrier_init(spare_barrier(context, _RECEIVED + warp), 1)


class SplitTile(Tile):
    """The only tile of its thread block, so nothing here is used twice."""

    def epilogue(self) -> Iterator[EpiloguePart]:
        context, split = self.context, self.context.tiling.split
        quads = self.quads()
        turn, owner = divide(context.warp, split)
        share = len(quads) * QUAD_BYTES
        inbox = context.base + context.shared.exchange + turn * ((split - 1) * share) + context.lane * 16
        received = spare_barrier(context, _RECEIVED + context.warp)
        if context.shared.exchange == 0:
            self._wait_for_stages()

        owns, sends = either(owner == context.split_rank)
        with sends:
            start = inbox + divide(context.split_rank + (split - 1) - owner, split)[1] * share
            for position, (tensor, first) in enumerate(quads):
                words = tuple(tensor[first + i].bitcast(Int32) for i in range(4))
                target = memory.pointer(Int32, start + position * QUAD_BYTES, 16)
                cute.arch.store_async_dsmem(target, words, received, self._rank(owner))
        with owns:
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(received, (split - 1) * share)
            cute.arch.mbarrier_wait(received, 0)
            for sender in range(split - 1):
                for position, (tensor, first) in enumerate(quads):
                    for i, value in enumerate(
                        memory.read(Float32, inbox + (sender * share + position * QUAD_BYTES), 4)
                    ):
                        tensor[first + i] += value
            yield from super().epilogue()

    def _rank(self, split_rank: Int32) -> Int32:
        context = self.context
        return context.rank + (split_rank - context.split_rank) * context.tiling.multicast

    def _wait_for_stages(self) -> None:
        """The sums will overwrite the stages, so every warp that they go to must be done with those."""
        context = self.context
        with when(context.lane < context.tiling.split):
            cute.arch.mbarrier_arrive(spare_barrier(context, _STAGES_FREE), self._rank(context.lane))
        cute.arch.mbarrier_wait(spare_barrier(context, _STAGES_FREE), 0)
