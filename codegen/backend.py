"""Turns a problem into a kernel's source, and the sizes to launch it with."""

import functools
import math
from typing import NamedTuple

from codegen import selection
from codegen.analysis import Facts, analyse
from codegen.config import Config
from codegen.emit import emit
from codegen.grid import Shape, grid_of
from codegen.ir import Program
from codegen.plan import WARP_ROWS, LoopPlan, Plan, Tiling, round_up
from codegen.problem import Problem, Target, packed_along
from codegen.sizes import Sizes, reciprocal
from mma_support.architectures import architecture

_L2_BAND_BYTES = 16 << 20  # of the left operand, which stay in L2 while the right one streams past


class Launchable(NamedTuple):
    source: str
    words: tuple[int, ...]
    config: Config
    workspace: int  # bytes, which need no clearing


def specialize(problem: Problem, config: Config = Config()) -> Launchable:  # noqa: B008
    request = request_of(problem, config)
    return launchable(problem, request.plan._replace(tiling=selection.choose(request, problem.extents.m)))


def best_configs(problem: Problem, count: int) -> list[Config]:
    """The configs that the cost model expects to be fastest, the best first."""
    return [_config(tiling) for tiling in selection.ranked(request_of(problem, Config()), problem.extents.m, count)]


def launchable(problem: Problem, plan: Plan) -> Launchable:
    extents, tiling = problem.extents, plan.tiling
    tiles, _, clusters, streams = map(int, grid_of(plan, shape_of(problem), extents.m))
    shared, workspace = (clusters + tiles % clusters, (clusters - 1) * plan.handover_bytes()) if streams else (0, 0)
    strides = tuple(layout.strides for layout in problem.layouts)
    band, (tiles_m, tiles_n) = _band(problem, plan), (-(-getattr(extents, axis) // tiling.span(axis)) for axis in "mn")
    reciprocals = tuple(map(reciprocal, (band * tiles_n, band, tiles_m % band or band)))
    sizes = Sizes(extents.b, extents.m, extents.n, clusters, band, shared, extents.k, reciprocals, strides)
    return Launchable(_source(problem.program, problem.target, plan), sizes.words(), _config(tiling), workspace)


@functools.lru_cache(maxsize=1024)
def _source(program: Program, target: Target, plan: Plan) -> str:
    return emit(program, analyse(program, target), plan)


def _config(tiling: Tiling) -> Config:
    m, n = tiling.extent("m"), tiling.extent("n")
    others = tiling.split, tiling.warpgroups, tiling.teams, tiling.blocks_per_sm, tiling.stages, tiling.depth
    return Config(m, n, tiling.swap, tiling.span("m") // m, tiling.span("n") // n, *others, bool(tiling.stream_k))


def _band(problem: Problem, plan: Plan) -> int:
    """As many rows as stay in L2, but at least those of a square wave of tiles; then evened out."""
    tiling = plan.tiling
    line = sum(
        k * plan.buffer(name).dtype.bits // 8
        for loop, k in zip(plan.loops, problem.extents.k, strict=True)
        for name, axis in plan.operands(loop).items()
        if axis == "m"
    )
    rows = max(_L2_BAND_BYTES // max(line, 1), math.isqrt(problem.target.sm_count * tiling.rows * tiling.cols))
    span = tiling.span("m")
    tiles = -(-problem.extents.m // span)
    return -(-tiles // -(-tiles // max(rows // span, 1)))


def shape_of(problem: Problem) -> Shape:
    extents, buffers, facts = problem.extents, problem.program.buffers, analyse(problem.program, problem.target)
    distances = (
        stride * buffers[at].dtype.bits // 8
        for at in {at for loop in facts.loops for dot in loop.dots for at in (dot.left, dot.right)}
        for dim, stride in zip(buffers[at].dims, problem.layouts[at].strides, strict=True)
        if dim.axis in "mn"
    )
    alignment = math.gcd(128, *distances)
    return Shape(extents.b, extents.n, extents.k, problem.target.sm_count, facts.epilogue_nodes, alignment)


def request_of(problem: Problem, config: Config) -> selection.Request:
    facts = analyse(problem.program, problem.target)
    can_split = len(facts.loops) == 1 and facts.loops[0].additive and problem.program.offsets is None
    can_split = can_split and not problem.batch_invariant
    return selection.Request(untiled_plan(problem, facts), shape_of(problem), config, facts.upcast_axis, can_split)


def untiled_plan(problem: Problem, facts: Facts) -> Plan:
    program, target = problem.program, problem.target
    buffers, extents = program.buffers, problem.extents._asdict()

    def names(positions: tuple[int, ...]) -> tuple[str, ...]:
        return tuple(buffers[position].name for position in positions)

    def contiguous_axis(position: int) -> tuple[str, str, bool]:
        buffer, layout = buffers[position], problem.layouts[position]
        strides = {dim.axis: stride for dim, stride in zip(buffer.dims, layout.strides, strict=True)}
        axis = "m" if strides["m"] == 1 and strides["n"] != 1 else "n"
        starts_anywhere = axis == "m" and program.offsets is not None  # as a group does
        return buffer.name, axis, packed_along(axis, buffer, layout) and not starts_anywhere

    outputs = {position: contiguous_axis(position) for position in facts.outputs}

    def paired(position: int) -> bool:
        buffer = buffers[position]
        return extents["n"] % 2 == 0 and packed_along("n", buffer, problem.layouts[position])

    loops = tuple(
        LoopPlan(
            dots=tuple((buffers[dot.left].name, buffers[dot.right].name) for dot in loop.dots),
            vectors=names(loop.vectors),
            block=loop.block,
            linear=loop.linear,
            scratch=loop.scratch,
            held=loop.held,
            in_place=len(loop.in_place) == len(program.loops[position].carries),
        )
        for position, loop in enumerate(facts.loops)
    )
    # A block that spans its whole axis may as well be longer, since positions past the edge are ignored.
    reductions = {
        (r.axis, round_up(r.block, WARP_ROWS) if r.block >= extents[r.axis] else r.block) for r in facts.reductions
    }
    return Plan(
        name=program.name if program.name.isidentifier() and program.name.isascii() else "kernel",
        arch=target.arch,
        family=target.family or architecture(target.arch).families[0],
        software_fp8=target.software_fp8,
        imitated=target.imitated,
        tiling=Tiling(False, *[0] * 11),
        buffers=buffers,
        scalars=program.scalars,
        loops=loops,
        vectors=names(facts.vectors),
        matrices=tuple((buffers[position].name, paired(position)) for position in facts.matrices),
        outputs=tuple(outputs.values()),
        ragged=tuple(
            name
            for at, (name, axis, aligned) in outputs.items()
            if aligned and extents[axis] * buffers[at].dtype.bytes % 16
        ),
        reductions=tuple(sorted(reductions)),
        offsets=None if program.offsets is None else buffers[program.offsets].name,
    )
