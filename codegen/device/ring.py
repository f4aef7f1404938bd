"""A ring of shared-memory slots between the warps that fill them and the warps that read them."""

from typing import Any

from cutlass import Int32, Int64, cute

from codegen.device import memory
from codegen.device.context import Context
from codegen.device.control import Value, Variable, select, when


def barrier(context: Context, number: Value) -> Any:
    return memory.pointer(Int64, context.base + context.shared.barriers + 8 * number, 8)


class Ring:
    """One warp's place in a ring. Each slot has a barrier for "full", and one for "empty".

    Where `sharers` neighbouring thread blocks write into each other's slots, a slot is empty once all have read it.
    """

    def __init__(self, context: Context, first_barrier: int, slots: int, sharers: int = 1) -> None:
        self.context, self.first_barrier, self.slots, self.sharers = context, first_barrier, slots, sharers
        self._slot, self._phase = Variable(Int32(0)), Variable(Int32(0))

    @property
    def slot(self) -> Value:
        return self._slot.get() if self.slots > 1 else Int32(0)

    def full(self, slot: Value) -> Any:
        return barrier(self.context, self.first_barrier + slot)

    def _empty(self, slot: Value) -> Any:
        return barrier(self.context, self.first_barrier + self.slots + slot)

    def initialize(self, fillers: int) -> None:
        """One thread calls this, before any uses the ring. `fillers` threads arrive on each slot to fill it."""
        for slot in range(self.slots):
            cute.arch.mbarrier_init(self.full(slot), fillers)
            cute.arch.mbarrier_init(self._empty(slot), self.context.tiling.warps * self.sharers)

    def wait_until_empty(self) -> None:
        cute.arch.mbarrier_wait(self._empty(self.slot), self._phase.get() ^ 1)

    def wait_until_full(self) -> None:
        cute.arch.mbarrier_wait(self.full(self.slot), self._phase.get())

    def release(self, slot: Value, condition: Value = True) -> None:
        context = self.context
        sharer = context.split_rank * self.sharers + context.lane if self.sharers > 1 else None
        cute.arch.sync_warp()
        with when((context.lane < self.sharers) & condition):
            cute.arch.mbarrier_arrive(self._empty(slot), sharer)

    def advance(self) -> None:
        wraps = self.slot == self.slots - 1
        self._phase.set(select(wraps, self._phase.get() ^ 1, self._phase.get()))
        self._slot.set(select(wraps, Int32(0), self.slot + 1))
