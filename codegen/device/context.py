"""What every warp of a kernel knows: the plan, the launch's arguments, its shared memory and its place in the grid."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32, Uint64, cute

from codegen.device import memory
from codegen.device.control import Value
from codegen.device.convert import decode
from codegen.plan import SWIZZLE_BYTES, WARP_ROWS, WARPGROUP_ROWS, LoopPlan, Plan, SharedMemory, round_up, shared_memory
from codegen.sizes import RECIPROCAL_BITS, Sizes

Position = Mapping[str, Value]  # along each of the axes b, m, n and k that matters


class Arguments(NamedTuple):
    sizes: Sizes
    addresses: list[Value]
    scalars: list[Value]
    workspace: Value  # an address, if any tiles are shared
    early: Value  # nonzero if no running kernel writes what `Program.weights` names

    @classmethod
    def on_host(cls, plan: Plan, sizes: Value, *others: Any) -> "Arguments":
        start = cute.make_ptr(Int64, sizes, cutlass.AddressSpace.generic, assumed_align=8)
        words = (cute.make_tensor(start + position, cute.make_layout(1))[0] for position in itertools.count())
        return cls(Sizes.read(plan, map(Int32, words), words), *others)

    def place(self, plan: Plan, name: str) -> tuple[Value, dict[str, Value]]:
        """A buffer's address, and its stride in elements along each axis."""
        buffer = plan.buffer(name)
        position = plan.buffers.index(buffer)
        strides = zip(buffer.dims, self.sizes.strides[position], strict=True)
        return self.addresses[position], {dim.axis: stride for dim, stride in strides}


def launch_grid(plan: Plan, kernel: Any, arguments: Arguments, *others: Any, **options: Any) -> None:
    tiling = plan.tiling
    kernel.set_name_prefix(f"cute_fp8_{plan.name}", remove_cutlass_symbol=True, keep_mangled_name=False)
    kernel(arguments, *others).launch(
        grid=[arguments.sizes.clusters * tiling.cluster, 1, 1],
        block=[32 * (tiling.warps + 4), 1, 1],
        cluster=[tiling.cluster, 1, 1] if tiling.cluster > 1 else None,
        smem=int(shared_memory(plan).total),
        min_blocks_per_mp=tiling.blocks_per_sm,
        preferred_smem_carveout=100,
        **options,
    )


def quotient(top: Value, bottom: Value, reciprocal: Value = None) -> Value:
    """Division of numbers that are never negative, which is cheaper than the signed kind."""
    if reciprocal is not None:
        high, low = (Uint64(Uint32(top)) * Uint64(Uint32(half)) for half in (reciprocal >> 32, reciprocal))
        return Int32(high + (low >> 32) >> RECIPROCAL_BITS - 32)
    return top if isinstance(bottom, int) and bottom == 1 else Int32(Uint32(top) // Uint32(bottom))


def divide(top: Value, bottom: Value, reciprocal: Value = None) -> tuple[Value, Value]:
    whole = quotient(top, bottom, reciprocal)
    return whole, top - whole * bottom


def tiles_in(extent: Value, tile: int) -> Value:
    return quotient(extent + (tile - 1), tile)


class Context:
    def __init__(self, plan: Plan, arguments: Arguments) -> None:
        self.plan, self.tiling = plan, plan.tiling
        self.arguments, self.sizes = arguments, arguments.sizes
        self.shared = SharedMemory(*map(int, shared_memory(plan)))
        # Passed through a shuffle, the address stays in a register instead of being worked out anew in each loop.
        self.base = cute.arch.make_warp_uniform(Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=1024).toint()))
        self.warp = cute.arch.make_warp_uniform(quotient(cute.arch.thread_idx()[0], 32))
        self.team: Value = quotient(self.warp, 4) if self.tiling.teams > 1 else 0
        self.team_warp = self.warp - 4 * self.team
        self.lane = cute.arch.lane_idx()
        # A cluster's blocks are numbered by row, then by column, then by their part of K.
        self.cluster, self.rank = divide(cute.arch.block_idx()[0], self.tiling.cluster)
        self.split_rank, place = divide(self.rank, self.tiling.multicast)
        self.cluster_col, self.cluster_row = divide(place, self.tiling.cluster_rows)

    def first_row(self, row_pass: int) -> Value:
        """Of the 16 in the tile that this warp multiplies in a pass."""
        warpgroup, warp = divide(self.team_warp, 4)
        return (warpgroup * self.tiling.row_passes + row_pass) * WARPGROUP_ROWS + warp * WARP_ROWS

    def wait_for_predecessor(self) -> None:
        """Needed before global memory is touched, if the kernel may start before the previous one has ended."""
        if self.plan.family == "hopper":
            cute.arch.griddepcontrol_wait()

    def address(self, name: str, position: Position) -> Value:
        """Of a buffer's element."""
        buffer = self.plan.buffer(name)
        start, strides = self.arguments.place(self.plan, name)
        offset = sum(Int64(quotient(position[axis], divisor)) * strides[axis] for axis, divisor in buffer.dims)
        return start + (offset * buffer.dtype.bytes if buffer.dtype.bytes else offset >> 1)

    def fetch(self, address: Value, name: str, count: int = 1) -> list[Value]:
        """The values of `count` neighbouring elements of a buffer."""
        dtype = self.plan.buffer(name).dtype
        return decode(memory.read_bits(address, count * dtype.bytes), dtype, count, self.plan.software_fp8)

    def operand(self, loop: LoopPlan, name: str) -> Value:
        """An operand's address in the first stage."""
        sizes = self.plan.operand_bytes(loop)
        before = itertools.takewhile(name.__ne__, sizes)
        return self.base + sum(int(round_up(sizes[other], SWIZZLE_BYTES)) for other in before)

    def step_range(self, position: int, loop: LoopPlan) -> tuple[Value, Value]:
        """The steps of a loop that this thread block takes."""
        steps = tiles_in(self.sizes.k[position], int(self.plan.step(loop)))
        first, last = (quotient(steps * (self.split_rank + end), self.tiling.split) for end in (0, 1))
        return first, last
