"""The tilings that can run a plan."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from codegen.config import Config
from codegen.plan import GATHERING_WARPS, MAX_STAGES, WARP_ROWS, WARPGROUP_ROWS, Number, Plan, Tiling, shared_memory
from mma_support import BackendUnsupported, architecture

Rules = Iterator[tuple[Number, str]]  # what must hold of a tiling, and what to say if it holds of none

_SHAPES = ((64, 1), (128, 2), (192, 3), (256, 2))  # rows, and the warpgroups that share them
_COLS = (8, 24, 40, *range(16, 257, 16))
_CLUSTERS = ((1, 1), (2, 1), (1, 2))
# The split of K, blocks to a multiprocessor, teams, and stream-K.
_SCHEDULES = (*itertools.product((1, 2, 3, 4, 6, 8), (1, 2), (1,), (0,)), (1, 1, 2, 0), (1, 1, 1, 1))
_HALF_SM_BYTES = 111 * 1024  # leaves room for a small kernel between two GEMMs
_LEAST_STAGING, _MOST_STAGING = 2048, 8192


def _choices(usual: Iterable[tuple[int, ...]], *given: int | None) -> list[tuple[int, ...]]:
    """The usual values of a few fields, with those that are given in their place."""
    return sorted({tuple(a if b is None else int(b) for a, b in zip(each, given, strict=True)) for each in usual})


def _grid(config: Config, swap: bool) -> Tiling:
    """Every combination of the choices."""
    rows, cols = (config.tile_n, config.tile_m) if swap else (config.tile_m, config.tile_n)
    across, along = (config.cluster_n, config.cluster_m) if swap else (config.cluster_m, config.cluster_n)
    choices = (
        _choices(_SHAPES, rows, config.warpgroups),
        _choices(zip(_COLS), cols),
        _choices(zip((1, 2)), None),
        _choices(_CLUSTERS, across, along),
        _choices(zip((1, 2)), config.depth),
        _choices(_SCHEDULES, config.split_k, config.blocks_per_sm, config.teams, config.stream_k),
    )
    picks = np.indices([len(choice) for choice in choices]).reshape(len(choices), -1)
    rows, groups, cols, *others = itertools.chain(
        *(np.array(choice)[pick].T for choice, pick in zip(choices, picks, strict=True))
    )
    return Tiling(swap, rows, cols, groups, *others)


def _with_buffers(plan: Plan, config: Config) -> Tiling:
    """Spends shared memory on stages first, and what is left on staging the output."""
    tiling = plan.tiling._replace(staging=_LEAST_STAGING)
    most = architecture(plan.arch).shared_memory
    capacity = np.where(tiling.blocks_per_sm == 1, most, min(most // 2 - 1024, _HALF_SM_BYTES))
    empty = shared_memory(plan._replace(tiling=tiling))
    stage = np.maximum(empty.stage_bytes + GATHERING_WARPS * empty.step_vector_bytes, 1)
    stages = np.minimum((capacity - empty.total) // stage, MAX_STAGES)
    if config.stages:
        stages = np.where(stages >= config.stages, config.stages, 0)
    spare = (capacity - empty.total - stages * stage) // tiling.warps // 1024 * 1024
    return tiling._replace(stages=stages, staging=np.minimum(_LEAST_STAGING + spare, _MOST_STAGING))


def _suits_teams(plan: Plan) -> bool:
    plain = all(loop.in_place and not loop.vectors for loop in plan.loops)
    return bool(plan.loops) and plain and not plan.reduces_across_warps


def _suits_stream_k(plan: Plan) -> bool:
    return plan.family == "hopper" and len(plan.loops) == 1 and plan.offsets is None


def _shape_rules(plan: Plan, upcast_axis: str | None, can_split: bool) -> Rules:
    tiling = plan.tiling
    yield upcast_axis in (None, tiling.row_axis), "the narrower operand of a mixed dot must be on the atom's rows"
    if plan.family == "warp":
        yield (
            (tiling.cluster == 1) & (tiling.teams == 1) & (tiling.mma_cols % 16 == 0),
            "the warp kernels have no clusters, split of K or teams, and take columns in multiples of 16",
        )
    yield (
        (tiling.rows * tiling.teams % (WARPGROUP_ROWS * tiling.warpgroups) == 0)
        & (tiling.rows <= 256)
        & (tiling.warpgroups <= 3),
        "a tile has up to 256 rows, in multiples of 64 for each of up to 3 warpgroups",
    )
    yield (
        (tiling.cols % (8 * tiling.col_passes) == 0) & (tiling.cols <= 256),
        "a tile has up to 256 columns, in multiples of 8",
    )
    yield (
        (tiling.cluster <= 8)
        & (tiling.cols % (8 * tiling.cluster_rows) == 0)
        & (tiling.rows % (8 * tiling.cluster_cols) == 0),
        "a cluster has up to 8 thread blocks, which each load a multiple of 8 lines",
    )
    yield (tiling.split == 1) | can_split, "K can be split only in one plain sum, with no groups or batch invariance"
    yield (
        (tiling.teams == 1) | (tiling.teams == 2) & (tiling.warpgroups == 2) & (tiling.split == 1) & _suits_teams(plan),
        "two teams need two warpgroups, loops that the tensor cores accumulate, and no split of K",
    )
    yield (
        (tiling.stream_k == 0) | ~tiling.one_tile_each & (tiling.teams == 1) & _suits_stream_k(plan),
        "stream-K needs the hopper family, one loop, one block to a multiprocessor, and no groups, teams or split of K",
    )
    across, along = plan.reduced(tiling.row_axis), plan.reduced(tiling.col_axis)
    yield (
        (tiling.cols % along == 0)
        & (tiling.rows % across == 0)
        & all(block % (WARP_ROWS if axis == tiling.row_axis else 8) == 0 for axis, block in plan.reductions)
        & ((not plan.reduces_across_warps) | (tiling.row_passes == 1) & (tiling.split == 1)),
        "a tile must hold whole blocks of each reduction, so their sizes must be multiples of 16, up to 256",
    )


def _register_rules(plan: Plan) -> Rules:
    tiling = plan.tiling
    single = plan._replace(tiling=tiling._replace(col_passes=1))
    yield (
        plan.fits_registers()
        & (tiling.blocks_per_sm <= 2)
        & (tiling.warpgroups * tiling.blocks_per_sm <= 4)
        & ((tiling.col_passes == 1) | ~single.fits_registers()),
        "its accumulators do not fit in the registers",
    )


def _memory_rules(plan: Plan) -> Rules:
    shared = shared_memory(plan)
    yield (
        (plan.tiling.stages >= 2) & ((shared.exchange > 0) | (shared.exchange_bytes <= shared.staging)),
        "its operands do not fit in shared memory",
    )


def promising(plan: Plan) -> Number:
    """The other tilings are seldom the fastest, and the cost model often takes them for it."""
    tiling, widens = plan.tiling, any(map(plan.upcasts, plan.loops))
    long_steps = widens or plan.family == "warp"
    area = tiling.rows * tiling.cols
    return (
        ((tiling.stages >= 4) | long_steps)
        & ((tiling.multicast == 1) | (area >= 128 * 96) & (tiling.split == 1))
        & ((tiling.blocks_per_sm == 1) | (area <= 128 * (64 if widens else 32)))
        & ((tiling.depth == 1) | (area <= 128 * 64) | long_steps)
        & ((tiling.cluster_rows * tiling.split > 1) | (area < 128 * 176) | (not widens or plan.family == "warp"))
        & ((tiling.depth == 1) | (not plan.software_fp8 or plan.family == "hopper"))
        & ((tiling.split <= 2) | (area <= 128 * 64))
        & ((tiling.teams == 1) | (area >= 128 * 128))
        & ((tiling.stream_k == 0) | (area >= 128 * 128) & (tiling.multicast > 1))
        & ((tiling.rows <= 128) | (tiling.cols >= 64))
        & ((tiling.rows > 64) | (tiling.cols <= 128))
        & ((tiling.mma_cols % 16 == 0) | (tiling.cols <= 40))
        & ((tiling.extent("m") <= 128) | (tiling.extent("m") == 256) | (plan.offsets is None))
    )


def legal_tilings(plan: Plan, config: Config, swap: bool, upcast_axis: str | None, can_split: bool) -> Tiling | str:
    """The legal tilings that agree with the config, as arrays, or the reason that there is none."""
    plan = plan._replace(tiling=_grid(config, swap))
    try:  # the dearer rules come later, and so get fewer tilings
        plan = _obeying(plan, _shape_rules(plan, upcast_axis, can_split))
        plan = _obeying(plan, _register_rules(plan))
        plan = plan._replace(tiling=_with_buffers(plan, config))
        return _obeying(plan, _memory_rules(plan)).tiling
    except BackendUnsupported as error:
        return str(error)


def _obeying(plan: Plan, rules: Rules) -> Plan:
    legal = np.ones(len(plan.tiling.rows), dtype=bool)
    for holds, reason in rules:
        legal &= holds
        if not legal.any():
            raise BackendUnsupported(reason)
    return plan._replace(tiling=pick(plan.tiling, legal))


def pick(tilings: Tiling, which: Number) -> Tiling:
    """Some of an array of tilings or, given one position, that tiling in plain numbers."""
    fields: list[Number] = [field[which] if isinstance(field, np.ndarray) else field for field in tilings]
    return Tiling(*(field.item() if isinstance(field, np.generic) else field for field in fields))
