"""The warp-level kernel: its launch, and the job of each warp.

| Warps                    | Job                                  | Rings                                  |
|--------------------------|--------------------------------------|----------------------------------------|
| the first `tiling.warps` | multiply, then run the epilogue      | read all three                         |
| the next one             | loads operands by `cp.async`         | fills the stages                       |
| the last three           | gather scales, biases and their like | fill the loop vectors and tile vectors |

It uses no instruction that sm_80 lacks, other than those for FP8, so it runs the same way on every GPU.
"""

from typing import Any

from cutlass import cute

from codegen.device.context import Arguments, Context, launch_grid
from codegen.device.control import either, when
from codegen.device.ring import Rings
from codegen.device.schedule import tiles
from codegen.device.tile import Compute, Multiplier, Tile
from codegen.device.vectors import gather_vectors
from codegen.plan import Plan
from codegen.warp.loader import load_operands
from codegen.warp.mma import WarpMma


def launch(plan: Plan, compute: Compute, *given: Any, stream: Any) -> None:
    @cute.kernel(preprocess=False)
    def kernel(arguments: Arguments) -> None:
        _run(Context(plan, arguments), compute)

    launch_grid(plan, kernel, Arguments.on_host(plan, *given), stream=stream)


def _run(context: Context, compute: Compute) -> None:
    rings = Rings.of(context)
    helper = context.warp - context.tiling.warps
    with when((helper == 0) & (context.lane == 0)):
        rings.initialize(stage_fillers=32)
    cute.arch.sync_threads()

    loads, multiplies = either(helper >= 0)
    with loads:
        with when(helper == 0):
            load_operands(context, rings.stages)
        gather_vectors(context, rings, helper - 1)
    with multiplies:
        multipliers: list[Multiplier] = [WarpMma(context, loop) for loop in context.plan.loops]
        for work in tiles(context):
            compute(Tile(context, work, rings, multipliers, {}))
