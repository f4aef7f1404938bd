"""Rings of shared-memory slots between the warps that fill them and the warps that read them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from cutlass import Int32, Int64, cute

from codegen.device import memory
from codegen.device.context import Context, divide
from codegen.device.control import Value, Variable, loop, ptx, select, when
from codegen.plan import GATHERING_WARPS, MAX_STAGES

_RING_BARRIERS = 2 * (MAX_STAGES + GATHERING_WARPS + 2)
# Older GPUs cannot sleep on a barrier.
_POLL = """{.reg .pred done;
again: mbarrier.test_wait.parity.shared.b64 done, [$0], $1;
@!done nanosleep.u32 $2;
@!done bra again;}"""
_READER_NAP, _FILLER_NAP = 20, 250  # in ns; a filler is ahead, and its polls take issue slots from the readers


def _barrier(context: Context, number: Value) -> Any:
    return memory.pointer(Int64, context.base + context.shared.barriers + 8 * number, 8)


def spare_barrier(context: Context, number: Value) -> Any:
    """A barrier that no ring uses."""
    return _barrier(context, _RING_BARRIERS + number)


class Lap(NamedTuple):
    """One round of a ring. Code that is unrolled over it knows each slot's addresses when it is compiled."""

    start: Value  # the step that goes with slot 0
    low: Value  # the first slot in use
    high: Value  # the one after the last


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
        self._wait(self._empty(self.slot), self._phase.get() ^ 1, _FILLER_NAP)

    def wait_until_full(self, slot: Value | None = None) -> None:
        self._wait(self.full(self.slot if slot is None else slot), self._phase.get(), _READER_NAP)

    def _wait(self, barrier: Any, phase: Value, nap: int) -> None:
        if self.context.plan.family == "hopper":
            cute.arch.mbarrier_wait(barrier, phase)
        else:
            ptx(_POLL, Int32(barrier.toint()), phase, Int32(nap))

    def laps(self, first: Value, last: Value) -> Iterator[Lap]:
        """Moves on by one slot for each of these steps, a lap at a time. The first and last laps may be partial."""
        slot, count = self.slot, last - first
        for start in loop(-slot, count, self.slots):
            low, high = cute.math.max(-start, Int32(0)), cute.math.min(count - start, Int32(self.slots))
            yield Lap(first + start, low, high)
            self._phase.set(self._phase.get() ^ Int32(high == self.slots))
        self._slot.set(divide(slot + count, self.slots)[1])

    def release(self, slot: Value, condition: Value = True) -> None:
        context = self.context
        sharer = context.split_rank * self.sharers + context.lane if self.sharers > 1 else None
        cute.arch.sync_warp()
        with when((context.lane < self.sharers) & condition):
            self._arrive(self._empty(slot), sharer)

    def mark_full(self) -> None:
        """One arrival for the warp: one for each lane would hold up every other use of barriers."""
        cute.arch.sync_warp()
        with when(self.context.lane == 0):
            self._arrive(self.full(self.slot))

    def _arrive(self, barrier: Any, sharer: Value = None) -> None:
        if self.context.plan.family == "hopper":
            cute.arch.mbarrier_arrive(barrier, sharer)
        else:
            ptx("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [$0];}", Int32(barrier.toint()))

    def advance(self) -> None:
        wraps = self.slot == self.slots - 1
        self._phase.set(self._phase.get() ^ Int32(wraps))
        self._slot.set(select(wraps, Int32(0), self.slot + 1))

    def skip(self, count: Value) -> None:
        laps, slot = divide(self.slot + count, self.slots)
        self._slot.set(slot)
        self._phase.set(self._phase.get() ^ (laps & 1))


class Rings(NamedTuple):
    stages: Ring
    loop_vectors: Ring
    tile_vectors: Ring

    def initialize(self, stage_fillers: int = 1) -> None:
        self.stages.initialize(stage_fillers)
        self.loop_vectors.initialize()
        self.tile_vectors.initialize()

    @classmethod
    def of(cls, context: Context) -> "Rings":
        tiling = context.tiling
        return cls(
            Ring(context, 0, tiling.stages, tiling.multicast),
            Ring(context, 2 * MAX_STAGES, GATHERING_WARPS),
            Ring(context, 2 * (MAX_STAGES + GATHERING_WARPS), tiling.teams),
        )
