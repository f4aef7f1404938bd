"""Predicts a kernel's time. Like `codegen.plan`, it works on one tiling or on arrays of them."""

from typing import NamedTuple

import numpy as np

from codegen.plan import Number, Plan


class Shape(NamedTuple):
    """A problem's sizes other than M."""

    b: int
    n: int
    k: tuple[int, ...]
    sm_count: int
    epilogue_nodes: int


def _ceil(top: Number, bottom: Number) -> Number:
    return -(-top // bottom)


def cluster_tiles(plan: Plan, shape: Shape, m: Number) -> Number:
    """How many times some cluster has to compute. With groups it is an estimate."""
    span = plan.tiling.span("m")
    along_m = _ceil(m + shape.b * (span // 2), span) if plan.offsets else shape.b * _ceil(m, span)
    return along_m * _ceil(shape.n, plan.tiling.span("n"))


def grid_clusters(plan: Plan, shape: Shape, m: Number) -> Number:
    """The fewest clusters that need no more waves than a full GPU would. With K split, each has one tile."""
    tiles, room = cluster_tiles(plan, shape, m), shape.sm_count // plan.tiling.cluster
    if plan.offsets:
        return room
    return np.where(plan.tiling.split > 1, tiles, _ceil(tiles, _ceil(tiles, room)))


def microseconds(plan: Plan, shape: Shape, m: Number) -> Number:
    t = plan.tiling
    tiles = cluster_tiles(plan, shape, m)
    waves = _ceil(tiles, shape.sm_count // t.cluster)
    k = sum(shape.k) / t.split
    step = np.maximum(np.maximum(t.rows * t.cols / 32, 250), (t.rows / t.cluster_cols + t.cols / t.cluster_rows) * 3.5)
    tile = k / 128 * (step + 30) + 500 + t.rows * t.cols / 16 + (t.split > 1) * (1000 + t.rows * t.cols / 16)
    return 2 + np.maximum(waves * tile / 1600, (m + shape.n) * sum(shape.k) / 3e6) + 1.0 * (t.blocks_per_sm == 1) + 2 / t.stages
