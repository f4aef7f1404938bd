"""How many tiles a problem has, and how many clusters of thread blocks take them. It works on arrays of tilings too."""

from typing import NamedTuple

import numpy as np

from codegen.plan import Number, Plan, round_up

WORKSPACE_BYTES = 16 << 20  # stream-K takes less than this
_LEAST_SAVING = 0.125  # of a wave; to hand tiles on costs about that
_LONGEST_STREAM = 1 << 20  # of K, so that all clusters' steps can be counted in 32 bits


class Shape(NamedTuple):
    """A problem's sizes other than M."""

    b: int
    n: int
    k: tuple[int, ...]
    sm_count: int
    epilogue_nodes: int
    alignment: int  # the bytes, up to 128, that divide the distance between any operand's lines


class Grid(NamedTuple):
    tiles: Number  # how many times some cluster has to compute; with groups it is an estimate
    room: Number  # the clusters that fit, one thread block to a multiprocessor
    clusters: Number  # that are launched
    streams: Number  # whether they share tiles by stream-K


def ceil(top: Number, bottom: Number) -> Number:
    return np.ceil(top / bottom)


def _room(plan: Plan, shape: Shape) -> Number:
    """A large cluster must fit in a group of about 16 multiprocessors."""
    size = round_up(plan.tiling.cluster, np.minimum(plan.tiling.cluster, 2))  # they come in pairs
    return np.maximum(np.where(size > 2, (shape.sm_count - 12) * (16 // size) // 16, shape.sm_count // size), 1)


def _tiles(plan: Plan, shape: Shape, m: Number) -> Number:
    span = plan.tiling.span("m")
    if plan.offsets:
        groups = np.minimum(shape.b, m)
        along_m = groups * (ceil(m, groups * span) + np.maximum(m / (groups * span) + 0.5, 1)) / 2
    else:
        along_m = shape.b * ceil(m, span)
    return along_m * ceil(shape.n, plan.tiling.span("n"))


def grid_of(plan: Plan, shape: Shape, m: Number) -> Grid:
    """A cluster for each tile, or all that stream-K can use, or the fewest that need no more waves than a full GPU."""
    tiling, tiles, room, k = plan.tiling, _tiles(plan, shape, m), _room(plan, shape), sum(shape.k)
    if plan.offsets:
        return Grid(tiles, room, room * tiling.blocks_per_sm, False)
    waves = ceil(tiles, room)
    sharing = np.minimum(room, (WORKSPACE_BYTES - 1) // plan.handover_bytes() + 1)  # the last hands nothing on
    pays = (waves > 1) & (waves > tiles / sharing + _LEAST_SAVING)
    streams = (tiling.stream_k == 1) & (k > 0) & (k <= _LONGEST_STREAM) & pays
    clusters = np.where(tiling.one_tile_each, tiles, np.where(streams, sharing, ceil(tiles, waves)))
    return Grid(tiles, room, clusters, streams)
