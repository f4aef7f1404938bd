"""The Hopper kernel: its launch, and the job of each warp.

| Warps                    | Job                                  | Rings                                  |
|--------------------------|--------------------------------------|----------------------------------------|
| the first `tiling.warps` | multiply, then run the epilogue      | read all three                         |
| the next one             | loads operands by TMA                | fills the stages                       |
| the last three           | gather scales, biases and their like | fill the loop vectors and tile vectors |

The kernel may start while its predecessor runs. Each warp waits for that before it touches global memory, save for
the loader's early loads, and the successor is let start only after that wait.
"""

import functools
import itertools
from typing import Any

from cutlass import GridConstant, cute

from codegen.device.context import Arguments, Context, launch_grid
from codegen.device.control import either, when
from codegen.device.epilogue import Chunk, part_widths
from codegen.device.ring import Rings
from codegen.device.schedule import tiles
from codegen.device.tile import Compute, Multiplier, Tile
from codegen.device.vectors import gather_vectors
from codegen.hopper.loader import Maps, describe_operands, load_operands
from codegen.hopper.split_k import SplitTile, initialize_exchange
from codegen.hopper.stream_k import StreamTile
from codegen.hopper.teams import TeamTile, initialize_turns, team_tiles
from codegen.hopper.tma import Box, map_address, prefetch_map
from codegen.hopper.wgmma import Wgmma
from codegen.plan import Plan


def launch(plan: Plan, compute: Compute, *given: Any, stream: Any) -> None:
    arguments = Arguments.on_host(plan, *given)
    outputs = [box.describe(plan, arguments, chunk.lines) for (_, chunk), box in _output_boxes(plan).items()]

    @cute.kernel(preprocess=False)
    def kernel(arguments: Arguments, operands: GridConstant[list], outputs: GridConstant[list]) -> None:
        _run(Context(plan, arguments), compute, operands, outputs)

    launch_grid(plan, kernel, arguments, describe_operands(plan, arguments), outputs, use_pdl=True, stream=stream)


def _output_boxes(plan: Plan) -> dict[tuple[str, Chunk], Box]:
    chunks = [(name, Chunk.of(plan, name, width)) for name, _, _ in plan.outputs for width in part_widths(plan)]
    return {(name, c): Box(name, c.across, c.along, c.length) for name, c in chunks if c.aligned}


def _run(context: Context, compute: Compute, operands: Maps, outputs: list) -> None:
    plan, tiling = context.plan, context.tiling
    rings = Rings.of(context)
    helper = context.warp - tiling.warps

    with when(helper == 0), cute.arch.elect_one():
        for tensor_map in itertools.chain(*operands, outputs):
            prefetch_map(tensor_map)
    with when(helper == 1), cute.arch.elect_one():
        rings.initialize()
        if tiling.split > 1:
            initialize_exchange(context)
        if tiling.teams > 1:
            initialize_turns(context)
        cute.arch.mbarrier_init_fence()
    if tiling.cluster > 1:
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()
    cute.arch.sync_threads()

    moves_registers = (
        plan.registers() + 40 > tiling.shared_registers and tiling.most_registers > tiling.shared_registers
    )
    loads, multiplies = either(helper >= 0)
    with loads:
        if moves_registers:
            cute.arch.setmaxregister_decrease(int(tiling.loader_registers))
        with when(helper == 0):
            load_operands(context, rings.stages, operands)
        gather_vectors(context, rings, helper - 1)
    with multiplies:
        if moves_registers:
            cute.arch.setmaxregister_increase(int(tiling.most_registers))
        _multiply(context, compute, rings, outputs)


def _multiply(context: Context, compute: Compute, rings: Rings, outputs: list) -> None:
    boxes = zip(_output_boxes(context.plan).items(), outputs, strict=True)
    bulk_stores = {key: functools.partial(box.store, context, map_address(each)) for (key, box), each in boxes}
    multipliers: list[Multiplier] = [Wgmma(context, loop) for loop in context.plan.loops]
    tiling = context.tiling
    kind = SplitTile if tiling.split > 1 else TeamTile if tiling.teams > 1 else StreamTile if tiling.stream_k else Tile
    cute.arch.griddepcontrol_wait()
    for work in team_tiles(context, rings) if kind is TeamTile else tiles(context):
        compute(kind(context, work, rings, multipliers, bulk_stores))
    # Shared memory must outlive the stores that read it.
    cute.arch.cp_async_bulk_wait_group(0, read=True)
