"""The iterators that emitted source calls. A kernel family supplies the multiplication and the rest is shared."""

import abc
import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from cutlass import Int32, cute

from codegen.device import control
from codegen.device.context import Context, quotient
from codegen.device.control import Value
from codegen.device.epilogue import BulkStores, EpiloguePart, epilogue_parts
from codegen.device.fragment import Fragment
from codegen.device.part import Accumulator, Part, new_sums
from codegen.device.ring import Lap, Ring, Rings
from codegen.device.schedule import Work
from codegen.device.vectors import Vectors
from codegen.plan import LoopPlan
from mma_support import Atom, find_atom

Compute = Callable[["Tile"], None]


class Multiplier(abc.ABC):
    """Runs one loop's dots on the tensor cores."""

    overlaps = False  # whether a step's products may still be running during the next step
    unrolls = False  # whether it pays to unroll a whole lap of the stages

    def __init__(self, context: Context, loop: LoopPlan) -> None:
        self.context, self.loop = context, loop
        self.block = int(context.plan.block(loop))

    def oriented(self, left: str, right: str) -> tuple[str, str, Atom]:
        """The operands of the rows and of the columns, and their atom."""
        plan = self.context.plan
        rows, cols = (right, left) if plan.tiling.swap else (left, right)
        types = plan.buffer(rows).dtype, plan.buffer(cols).dtype
        atom = find_atom(plan.arch, *types, plan.family, software_fp8=plan.software_fp8, imitated=plan.imitated)
        return rows, cols, atom

    @abc.abstractmethod
    def start(self, sums: Any, add: bool, part: "BlockPart", left: str, right: str) -> None:
        """Starts to put, or to add, a part's product over its block into `sums`."""

    @abc.abstractmethod
    def finish(self, keep_running: bool = False) -> None:
        """Waits for all products, or all but those started since the last call."""


class Product:
    """A dot that the tensor cores may still be working on."""

    def __init__(self, multiplier: Multiplier, sums: Any, values: Fragment | None = None) -> None:
        self.multiplier, self.sums, self._values = multiplier, sums, values

    def result(self) -> Fragment:
        if self._values is None:
            self.multiplier.finish()
            groups = range(0, cute.size(self.sums), 4)
            self._values = [[self.sums[first + row + half] for first in groups for half in (0, 1)] for row in (0, 2)]
        return self._values


class BlockPart(Part):
    block: "Block"
    powers: Fragment | None = None

    def dot(self, left: str, right: str) -> Product:
        self.powers, oldest = None, self.block.products.popleft()
        oldest.result()
        oldest.multiplier.start(oldest.sums, False, self, left, right)
        self.block.products.append(Product(oldest.multiplier, oldest.sums))
        return self.block.products[-1]

    def accumulate(self, accumulator: Accumulator, left: str, right: str, powers: str | None = None) -> None:
        """Adds the dot in the tensor cores. `powers` of two scale the rows' operand as it is widened."""
        self.powers = self.load(powers) if powers else None
        self.block.multiplier.start(accumulator.tensor(self, self.cols.start), True, self, left, right)


class Block:
    """One block of K, which is the `number`th of its step."""

    def __init__(self, step: "Step", number: int) -> None:
        self.step, self.number, self.multiplier = step, number, step.multiplier
        self.offset = number * step.block  # in the stage
        self.k = step.k + self.offset
        self.products = collections.deque(Product(self.multiplier, sums, []) for sums in step.scratch)
        self.fragments: dict[Any, Any] = {}  # operands that the multiplier has loaded into registers

    def start(self, size: int) -> Fragment:
        """Where the program's own block begins."""
        return [[quotient(self.k, size) * size]]

    def parts(self) -> Iterator[BlockPart]:
        step, context = self.step, self.step.tile.context
        for row_pass, cols in _passes(context):
            part = BlockPart(context, step.tile.work, row_pass, cols, context.lane)
            part.block, part.vectors = self, step.vectors
            part.vector_block = step.slot * step.blocks + self.number
            part.fixed["k"] = cute.math.min(self.k, context.sizes.k[step.position] - 1)
            yield part


class Step:
    """A warp's progress through a loop, one stage at a time."""

    slot: Value
    k: Value
    zero: Value = 0  # unknown to the compiler, which would otherwise keep every stage's addresses in registers
    vectors: Vectors | None = None

    def __init__(self, tile: "Tile", position: int) -> None:
        plan = tile.context.plan
        self.tile, self.position, self.loop = tile, position, plan.loops[position]
        self.multiplier, self.ring = tile.multipliers[position], tile.rings.stages
        self.length, self.block = int(plan.step(self.loop)), self.multiplier.block
        self.blocks = self.length // self.block
        # Given fresh registers for each dot, the assembler overlaps the dots and spills.
        self.scratch = [new_sums(plan.tiling.mma_cols) for _ in range(self.loop.scratch)]

    def _blocks(self, step: Value, slot: Value) -> Iterator[Block]:
        self.ring.wait_until_full(slot)
        self.slot, self.k = slot, step * self.length
        for number in range(self.blocks):
            yield Block(self, number)
        self.multiplier.finish(keep_running=self.multiplier.overlaps)

    def overlapped(self, first: Value, last: Value) -> Iterator[Block]:
        """Each stage is released once the next one's products have started."""
        ring, previous = self.ring, control.Variable(Int32(0))
        some, none = control.either(last > first)  # without this branch, sums that start nonzero lose the overlap
        with some:
            for step in control.loop(first, last):
                yield from self._blocks(step, ring.slot)
                ring.release(previous.get(), step > first)
                previous.set(ring.slot)
                ring.advance()
            self.tile.multiplied(self.position)
            self.multiplier.finish()
            ring.release(previous.get())
        with none:
            self.tile.multiplied(self.position)

    def in_laps(self, first: Value, last: Value) -> Iterator[Block]:
        ring, vector_ring = self.ring, self.tile.rings.loop_vectors
        for lap in ring.laps(first, last):
            with _holding(vector_ring, self.loop.vectors):
                self.vectors = Vectors(self.tile.context, vector_ring.slot, self.loop)
                for slot in self._slots(lap):
                    yield from self._blocks(lap.start + slot, slot)
                    ring.release(slot)
        self.tile.multiplied(self.position)

    def _slots(self, lap: Lap) -> Iterator[Value]:
        if not self.multiplier.unrolls:
            yield from control.loop(lap.low, lap.high)
            return
        self.zero = Int32(lap.start < -self.ring.slots)
        whole, partial = control.either(lap.high - lap.low == self.ring.slots)
        with whole:
            yield from control.loop(0, self.ring.slots, unroll=self.ring.slots)
        with partial:
            yield from control.loop(lap.low, lap.high)


def _passes(context: Context) -> Iterator[tuple[int, range]]:
    tiling = context.tiling
    for row_pass, first in itertools.product(range(tiling.row_passes), range(0, tiling.cols, tiling.mma_cols)):
        yield row_pass, range(first, first + tiling.mma_cols, 8)


class Tile:
    """A multiplying warp's view of one tile."""

    def __init__(
        self,
        context: Context,
        work: Work,
        rings: Rings,
        multipliers: list[Multiplier],
        bulk_stores: BulkStores,
    ) -> None:
        self.context, self.work, self.multipliers, self.bulk_stores = context, work, multipliers, bulk_stores
        self.rings = rings
        self.accumulators: list[Accumulator] = []

    def scalar(self, name: str) -> Fragment:
        names = [scalar.name for scalar in self.context.plan.scalars]
        return [[self.context.arguments.scalars[names.index(name)]]]

    def accumulator(self) -> Accumulator:
        self.accumulators.append(Accumulator(self.context))
        return self.accumulators[-1]

    def quads(self) -> list[tuple[Any, int]]:
        """All of a thread's sums, in fours: a register tensor, and the first position in it."""
        tensors = (tensor for accumulator in self.accumulators for tensor in accumulator.tensors.values())
        return [(tensor, first) for tensor in tensors for first in range(0, cute.size(tensor), 4)]

    def parts(self) -> Iterator[Part]:
        for row_pass, cols in _passes(self.context):
            yield Part(self.context, self.work, row_pass, cols, self.context.lane)

    def blocks(self, position: int) -> Iterator[Block]:
        step = Step(self, position)
        return (step.overlapped if step.multiplier.overlaps else step.in_laps)(*self.work.steps(self.context, position))

    def multiplied(self, position: int) -> None:
        """Called once a loop's last product has been started."""

    def epilogue(self) -> Iterator[EpiloguePart]:
        with _holding(self.rings.tile_vectors, self.context.plan.vectors):
            yield from epilogue_parts(self.context, self.work, self.bulk_stores)


@contextlib.contextmanager
def _holding(ring: Ring, vectors: tuple[str, ...]) -> Iterator[None]:
    """Holds the ring's next slot, if there are any vectors to put in it."""
    if vectors:
        ring.wait_until_full()
    yield
    if vectors:
        ring.release(ring.slot)
        ring.advance()
