"""Rings of shared-memory slots between the warps that fill them and the warps that read them."""

from typing import Any, NamedTuple

from cutlass import Int32, Int64, cute

from codegen.device import memory
from codegen.device.context import Context, divide
from codegen.device.control import Value, Variable, select, when
from codegen.plan import GATHERING_WARPS, MAX_STAGES

_RING_BARRIERS = 2 * (MAX_STAGES + GATHERING_WARPS + 2)


def _barrier(context: Context, number: Value) -> Any:
    return memory.pointer(Int64, context.base + context.shared.barriers + 8 * number, 8)


def spare_barrier(context: Context, number: Value) -> Any:
    """A barrier that no ring uses."""
    return _barrier(context, _RING_BARRIERS + number)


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
        return _barrier(self.context, self.first_barrier + slot)

    def _empty(self, slot: Value) -> Any:
        return _barrier(self.context, self.first_barrier + self.slots + slot)

    def initialize(self, fillers: int = 1) -> None:
        """One thread calls this, before any uses the ring. `fillers` threads arrive on each slot to fill it."""
        tiling = self.context.tiling
        for slot in range(self.slots):
            cute.arch.mbarrier_init(self.full(slot), fillers)
            cute.arch.mbarrier_init(self._empty(slot), tiling.warps // tiling.teams * self.sharers)

    def wait_until_empty(self) -> None:
        cute.arch.mbarrier_wait(self._empty(self.slot), self._phase.get() ^ 1)

    def wait_until_full(self) -> None:
        cute.arch.mbarrier_wait(self.full(self.slot), self._phase.get())

    def next_is_full(self) -> Value:
        slot, phase = self._next()
        return cute.arch.mbarrier_test_wait(self.full(slot), phase)

    def release(self, slot: Value, condition: Value = True) -> None:
        context = self.context
        sharer = context.split_rank * self.sharers + context.lane if self.sharers > 1 else None
        cute.arch.sync_warp()
        with when((context.lane < self.sharers) & condition):
            cute.arch.mbarrier_arrive(self._empty(slot), sharer)

    def _next(self) -> tuple[Value, Value]:
        wraps, phase = self.slot == self.slots - 1, self._phase.get()
        return select(wraps, Int32(0), self.slot + 1), select(wraps, phase ^ 1, phase)

    def advance(self) -> None:
        slot, phase = self._next()
        self._slot.set(slot)
        self._phase.set(phase)

    def skip(self, count: Value) -> None:
        laps, slot = divide(self.slot + count, self.slots)
        self._slot.set(slot)
        self._phase.set(self._phase.get() ^ (laps & 1))


class Rings(NamedTuple):
    stages: Ring
    loop_vectors: Ring
    tile_vectors: Ring

    @classmethod
    def of(cls, context: Context) -> "Rings":
        tiling = context.tiling
        return cls(
            Ring(context, 0, tiling.stages, tiling.multicast),
            Ring(context, 2 * MAX_STAGES, GATHERING_WARPS),
            Ring(context, 2 * (MAX_STAGES + GATHERING_WARPS), tiling.teams),
        )
