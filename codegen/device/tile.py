"""The iterators that emitted source calls. A kernel family supplies the multiplication and the rest is shared."""

import abc
import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from cutlass import Int32, cute

from codegen.device import control
from codegen.device.context import Context, quotient
from codegen.device.control import Value
from codegen.device.epilogue import BulkStore, EpiloguePart, epilogue_parts
from codegen.device.fragment import Fragment
from codegen.device.part import Accumulator, Part, new_sums
from codegen.device.ring import Ring
from codegen.device.schedule import Work
from codegen.device.vectors import Vectors
from codegen.plan import LoopPlan


class Multiplier(abc.ABC):
    """Runs one loop's dots on the tensor cores."""

    overlaps = False  # whether a step's products may still be running during the next step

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

    def dot(self, left: str, right: str) -> Product:
        oldest = self.block.products.popleft()
        oldest.result()
        oldest.multiplier.start(oldest.sums, False, self, left, right)
        self.block.products.append(Product(oldest.multiplier, oldest.sums))
        return self.block.products[-1]

    def accumulate(self, accumulator: Accumulator, left: str, right: str) -> None:
        self.block.multiplier.start(accumulator.tensor(self, self.cols.start), True, self, left, right)


class Block:
    """One block of K, which is the `number`th of its stage."""

    def __init__(self, tile: "Tile", position: int, slot: Value, number: int, k: Value, scratch: list[Any]) -> None:
        self.tile, self.position, self.slot, self.number, self.k = tile, position, slot, number, k
        self.loop: LoopPlan = tile.context.plan.loops[position]
        self.multiplier = tile.multipliers[position]
        self.products = collections.deque(Product(self.multiplier, sums, []) for sums in scratch)
        self.fragments: dict[Any, Any] = {}  # operands that the multiplier has loaded into registers

    def start(self, size: int) -> Fragment:
        """Where the program's own block begins."""
        return [[quotient(self.k, size) * size]]

    def parts(self) -> Iterator[BlockPart]:
        context = self.tile.context
        vectors = Vectors(context, self.slot, self.loop)
        for row_pass, cols in _passes(context):
            part = BlockPart(context, self.tile.work, row_pass, cols, context.lane)
            part.block, part.vectors, part.vector_block = self, vectors, self.number
            part.fixed["k"] = cute.math.min(self.k, context.sizes.k[self.position] - 1)
            yield part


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
        rings: tuple[Ring, Ring],
        multipliers: list[Multiplier],
        bulk_stores: Mapping[str, BulkStore],
    ) -> None:
        self.context, self.work, self.multipliers, self.bulk_stores = context, work, multipliers, bulk_stores
        self.stages, self.tile_vectors = rings
        self.accumulators: list[Accumulator] = []

    def scalar(self, name: str) -> Fragment:
        names = [scalar.name for scalar in self.context.plan.scalars]
        return [[self.context.arguments.scalars[names.index(name)]]]

    def accumulator(self) -> Accumulator:
        self.accumulators.append(Accumulator(self.context))
        return self.accumulators[-1]

    def parts(self) -> Iterator[Part]:
        for row_pass, cols in _passes(self.context):
            yield Part(self.context, self.work, row_pass, cols, self.context.lane)

    def blocks(self, position: int) -> Iterator[Block]:
        plan, ring, multiplier = self.context.plan, self.stages, self.multipliers[position]
        length, block = int(plan.step(plan.loops[position])), int(plan.block(plan.loops[position]))
        first, last = self.work.steps(self.context, position)
        # Given fresh registers for each dot, the assembler overlaps the dots and spills.
        scratch = [new_sums(plan.tiling.mma_cols) for _ in range(plan.loops[position].scratch)]
        previous = control.Variable(Int32(0))
        for step in control.loop(first, last):
            ring.wait_until_full()
            slot = ring.slot
            for number in range(length // block):
                yield Block(self, position, slot, number, step * length + number * block, scratch)
            multiplier.finish(keep_running=multiplier.overlaps)
            if multiplier.overlaps:
                ring.release(previous.get(), step > first)
                previous.set(slot)
            else:
                ring.release(slot)
            ring.advance()
        if multiplier.overlaps:
            multiplier.finish()
            ring.release(previous.get(), last > first)

    def epilogue(self) -> Iterator[EpiloguePart]:
        if self.context.plan.vectors:
            self.tile_vectors.wait_until_full()
        yield from epilogue_parts(self.context, self.work, self.bulk_stores)
        if self.context.plan.vectors:
            self.tile_vectors.release(0)
            self.tile_vectors.advance()
