"""Everything that is fixed when a kernel is compiled, and the shared memory and registers that follow from it.

The tensor cores see rows and columns. Rows are M and columns N, or the other way round when a tiling swaps them.

The arithmetic here takes a `Tiling` of numbers or one of equally long numpy arrays, so the search for a tiling and
the kernel that uses it share one account of the resources.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from codegen.analysis import PROMOTION_BLOCK
from codegen.ir import Buffer, Scalar

Number = Any  # an int, or an array with one for each candidate tiling

WARP_ROWS = 16
WARPGROUP_ROWS = 64
SWIZZLE_BYTES = 1024  # the period of the widest swizzle, and so the alignment of what it applies to
BARRIER_BYTES = 512
MAX_STAGES = 16
GATHERING_WARPS = 3
QUAD_BYTES = 32 * 16  # a warp passes on four sums a thread at a time
MARK_BYTES = 128  # before a warp's sums in the workspace of stream-K
SEPARATE_EXCHANGE_BYTES = 16384  # larger split-K partial sums reuse the stages, after one more barrier


class Tiling(NamedTuple):
    swap: bool
    rows: Number
    cols: Number
    warpgroups: Number
    col_passes: Number  # the columns are multiplied in this many parts, which share one scratch accumulator
    cluster_rows: Number
    cluster_cols: Number
    depth: Number  # with 2, a stage holds twice as much K, which halves what narrow tiles spend on barriers
    split: Number
    blocks_per_sm: Number
    teams: Number  # with 2, the warpgroups take whole tiles in turns, and one multiplies while the other stores
    stream_k: Number  # with 1, clusters share the last waves' work evenly, by handing tiles on in the middle of K
    stages: Number = 0
    staging: Number = 0  # bytes of shared memory through which each warp stores

    @property
    def row_axis(self) -> str:
        return "n" if self.swap else "m"

    @property
    def col_axis(self) -> str:
        return "m" if self.swap else "n"

    @property
    def row_passes(self) -> Number:
        return self.rows * self.teams // (WARPGROUP_ROWS * self.warpgroups)

    @property
    def mma_cols(self) -> Number:
        return self.cols // self.col_passes

    @property
    def warps(self) -> Number:
        """The warps that multiply. One more warpgroup loads."""
        return 4 * self.warpgroups

    @property
    def multicast(self) -> Number:
        return self.cluster_rows * self.cluster_cols

    @property
    def cluster(self) -> Number:
        return self.multicast * self.split

    @property
    def one_tile_each(self) -> Number:
        """Whether a thread block ends after one tile, instead of walking many."""
        return (self.split > 1) | (self.blocks_per_sm > 1)

    @property
    def accumulator_registers(self) -> Number:
        return self.row_passes * self.cols // 2

    @property
    def loader_registers(self) -> Number:
        return np.where(self.warpgroups * self.blocks_per_sm > 2, 32, 40)

    @property
    def shared_registers(self) -> Number:
        """What each thread has if the loaders keep their share."""
        return np.minimum(512 // self.blocks_per_sm // (self.warpgroups + 1) // 8 * 8, 248)

    @property
    def most_registers(self) -> Number:
        """What each multiplying thread has if the loaders give up theirs."""
        pool = self.shared_registers * (self.warpgroups + 1) - self.loader_registers
        return np.minimum(pool // self.warpgroups // 8 * 8, 248)

    def extent(self, axis: str) -> Number:
        return self.rows if axis == self.row_axis else self.cols

    def sharers(self, axis: str) -> Number:
        """The thread blocks of a cluster that have the same operands along the axis."""
        return self.cluster_cols if axis == self.row_axis else self.cluster_rows

    def span(self, axis: str) -> Number:
        """The extent of a cluster's tiles."""
        return self.extent(axis) * (self.cluster_rows if axis == self.row_axis else self.cluster_cols)


class LoopPlan(NamedTuple):
    """A K loop. Buffers go by name; the other fields are those of `LoopFacts`."""

    dots: tuple[tuple[str, str], ...]
    vectors: tuple[str, ...]
    block: int
    linear: bool
    scratch: int
    held: int
    in_place: bool  # whether the tensor cores do every update


class Plan(NamedTuple):
    name: str
    arch: str
    family: str
    software_fp8: bool
    imitated: bool
    tiling: Tiling
    buffers: tuple[Buffer, ...]
    scalars: tuple[Scalar, ...]
    loops: tuple[LoopPlan, ...]
    vectors: tuple[str, ...]  # staged for the epilogue
    matrices: tuple[tuple[str, bool], ...]  # read by the epilogue, and whether in pairs of columns
    outputs: tuple[tuple[str, str, bool], ...]  # the axis along which each is contiguous, and whether 16-byte aligned
    ragged: tuple[str, ...]  # aligned outputs whose lines end inside 16 bytes, all of which a bulk store would write
    reductions: tuple[tuple[str, int], ...]  # axis and block
    offsets: str | None

    @property
    def stages_vectors(self) -> bool:
        return any(loop.vectors for loop in self.loops)

    @property
    def reduces_across_warps(self) -> bool:
        return any(axis == self.tiling.row_axis for axis, _ in self.reductions)

    def sum_bytes(self) -> Number:
        """Of all the accumulators of one warp."""
        return sum(loop.held for loop in self.loops) * self.tiling.accumulator_registers // 4 * QUAD_BYTES

    def handover_bytes(self) -> Number:
        """Of the workspace of stream-K, for each cluster."""
        return self.tiling.cluster * self.tiling.warps * (MARK_BYTES + self.sum_bytes())

    def buffer(self, name: str) -> Buffer:
        return next(buffer for buffer in self.buffers if buffer.name == name)

    def operands(self, loop: LoopPlan) -> dict[str, str]:
        """The axis, m or n, of each of a loop's operands."""
        return {name: axis for dot in loop.dots for axis, name in zip("mn", dot, strict=True)}

    def upcasts(self, loop: LoopPlan) -> bool:
        return any(self.buffer(left).dtype.bits != self.buffer(right).dtype.bits for left, right in loop.dots)

    def step(self, loop: LoopPlan) -> Number:
        """The length of K in one stage: lines of 128 bytes, where the loop leaves the choice."""
        if not loop.linear:
            return loop.block
        widths = {self.buffer(name).dtype.bits for name in self.operands(loop)}
        if widths == {8} or 4 in widths:
            return PROMOTION_BLOCK * self.tiling.depth
        return PROMOTION_BLOCK // 2 * self.tiling.depth

    def block(self, loop: LoopPlan) -> Number:
        """The length of K in one update."""
        return np.minimum(self.step(loop), loop.block)

    def operand_bytes(self, loop: LoopPlan) -> dict[str, Number]:
        return {
            name: self.tiling.extent(axis) * self.step(loop) * self.buffer(name).dtype.bits // 8
            for name, axis in self.operands(loop).items()
        }

    def vector_shape(self, name: str) -> tuple[str | None, Number, Number]:
        """A staged vector's axis, how many positions share a staged value, and how many values a tile has."""
        buffer = self.buffer(name)
        axis = next((axis for axis in "mn" if buffer.divisor(axis)), None)
        if axis is None:
            return None, 1, 1
        extent = self.tiling.extent(axis)
        run = np.gcd(extent, 1 if axis == "m" and self.offsets else buffer.divisor(axis) or 1)
        # A run saves work only if it covers all that a thread holds of one tensor-core tile.
        run = np.where(run % (WARP_ROWS if axis == self.tiling.row_axis else 8) == 0, run, 1)
        return axis, run, extent // run

    def vector_bytes(self, names: tuple[str, ...], loop: LoopPlan | None = None) -> dict[str, Number]:
        """The bytes of each vector in one stage of a loop, or in the epilogue."""
        blocks = self.step(loop) // self.block(loop) if loop else 1
        return {name: blocks * round_up(4 * self.vector_shape(name)[2], 16) for name in names}

    def reduced(self, axis: str) -> int:
        """The shortest run of an axis that holds whole blocks of each reduction."""
        return math.lcm(*(block for along, block in self.reductions if along == axis))

    def registers(self) -> Number:
        """An estimate of the registers that a multiplying thread needs."""
        tiling = self.tiling
        need = tiling.accumulator_registers + np.minimum(tiling.cols, 32)
        for loop in self.loops:
            if self.family == "hopper":
                widened: Number = np.where(loop.in_place, self.step(loop), self.block(loop)) * self.upcasts(loop)
                operands = widened // 4 * tiling.row_passes
            else:
                operands = 32 + 16 * tiling.row_passes
            shapes = map(self.vector_shape, loop.vectors)
            per_column = sum(
                tiling.mma_cols // np.maximum(run, 4) for axis, run, _ in shapes if axis == tiling.col_axis
            )
            live = loop.held * tiling.accumulator_registers + loop.scratch * tiling.mma_cols // 2
            need = np.maximum(need, live + operands + per_column)
        return need + 24

    def fits_registers(self) -> Number:
        """On Hopper the loaders give up registers, but any one instruction must make do without those."""
        tiling = self.tiling
        if self.family != "hopper":
            return self.registers() <= tiling.shared_registers
        return (self.registers() <= tiling.most_registers) & (tiling.mma_cols // 2 + 32 <= tiling.shared_registers)


class SharedMemory(NamedTuple):
    """The byte at which each region starts, and the sizes of the repeated ones."""

    stage_bytes: Number
    step_vector_bytes: Number
    staging: Number
    exchange: Number  # 0 if the partial sums of split-K reuse the stages
    loop_vectors: Number
    tile_vectors: Number
    reduction: Number
    barriers: Number
    total: Number
    exchange_bytes: Number


def round_up(value: Number, multiple: Number) -> Number:
    return (value + multiple - 1) // multiple * multiple


def _largest(values: list[Number]) -> Number:
    largest = 0
    for value in values:
        largest = np.maximum(largest, value)
    return largest


def shared_memory(plan: Plan) -> SharedMemory:
    tiling = plan.tiling
    stage = _largest(
        [sum(round_up(size, SWIZZLE_BYTES) for size in plan.operand_bytes(loop).values()) for loop in plan.loops]
    )
    step_vectors = _largest([sum(plan.vector_bytes(loop.vectors, loop).values()) for loop in plan.loops])
    owned_warps = -(-tiling.warps // tiling.split)
    exchange_bytes = owned_warps * (tiling.split - 1) * plan.sum_bytes()
    separate = exchange_bytes <= SEPARATE_EXCHANGE_BYTES

    staging = tiling.stages * stage
    exchange = staging + tiling.warps * tiling.staging
    loop_vectors = exchange + exchange_bytes * separate
    tile_vectors = loop_vectors + GATHERING_WARPS * tiling.stages * step_vectors
    reduction = tile_vectors + tiling.teams * sum(plan.vector_bytes(plan.vectors).values())
    barriers = reduction + plan.reduces_across_warps * tiling.warps * tiling.cols * 4
    return SharedMemory(
        stage_bytes=stage,
        step_vector_bytes=step_vectors,
        staging=staging,
        exchange=exchange * separate,
        loop_vectors=loop_vectors,
        tile_vectors=tile_vectors,
        reduction=reduction,
        barriers=barriers,
        total=barriers + BARRIER_BYTES,
        exchange_bytes=exchange_bytes,
    )
