"""Predicts a kernel's time. Like `codegen.plan`, it works on one tiling or on arrays of them.

A step takes as long as the busiest of the units that it uses, a tile is its steps and its epilogue, and a kernel is
its waves of tiles, unless memory is slower still. The constants are fitted to timings on an H100.
"""

import functools
from typing import NamedTuple

import numpy as np

from codegen.plan import LoopPlan, Number, Plan


class Shape(NamedTuple):
    """A problem's sizes other than M."""

    b: int
    n: int
    k: tuple[int, ...]
    sm_count: int
    epilogue_nodes: int


class Constants(NamedTuple):
    """Times are in cycles, and rates in bytes a cycle."""

    megahertz: float = 1600  # under load
    sm_rate: float = 62  # into one multiprocessor
    l2_rate: float = 7000
    dram_rate: float = 1950
    load_latency: float = 1200
    dot_latency: float = 110  # from starting a dot until its sums can be read, beyond the tensor cores' own time
    barrier: float = 60
    add: float = 1.5  # for each sum that is promoted
    scale: float = 0.3  # more, if it is scaled too
    scale_latency: float = 30
    widen: float = 3.0  # for each position of K
    epilogue: float = 300
    epilogue_element: float = 6
    epilogue_node: float = 0.7
    narrow_store: float = 2  # for each element, where the stores' lines are short
    exchange: float = 900
    exchange_element: float = 12
    launch: float = 3500
    overlapped_launch: float = 2500  # with room left for the next kernel
    memory_gap: float = 3500
    overlapped_memory_gap: float = 1000
    prefetched: float = 0.5  # of the stages' weights, which shorten that gap
    warp_slowness: float = 1e-3  # for each product of warp-level MMA
    warp_chain: float = 1.0
    cluster_cost: float = 200
    shared_left: float = 0.6  # the share of L2 traffic that remains when neighbours want the same tile unasked
    step_sharpness: float = 8
    total_sharpness: float = 6


H100 = Constants()


def _ceil(top: Number, bottom: Number) -> Number:
    return -(-top // bottom)


def _slowest(sharpness: float, *times: Number) -> Number:
    """A soft maximum: units that are nearly as busy as the busiest get in its way."""
    longest = functools.reduce(np.maximum, times)
    return longest * sum(np.float32(time / longest) ** np.float32(sharpness) for time in times) ** (1 / sharpness)


def _room(plan: Plan, shape: Shape) -> Number:
    """How many clusters run at once. Large ones leave out the odd multiprocessors of each group."""
    size = plan.tiling.cluster
    return np.maximum(shape.sm_count * (22 - np.maximum(size - 2, 0)) // (22 * size), 1)


def cluster_tiles(plan: Plan, shape: Shape, m: Number) -> Number:
    """How many times some cluster has to compute. With groups it is an estimate."""
    span = plan.tiling.span("m")
    if plan.offsets:
        groups = np.minimum(shape.b, m)
        along_m = groups * (_ceil(m, groups * span) + np.maximum(m / (groups * span) + 0.5, 1)) / 2
    else:
        along_m = shape.b * _ceil(m, span)
    return along_m * _ceil(shape.n, plan.tiling.span("n"))


def grid_clusters(plan: Plan, shape: Shape, m: Number) -> Number:
    """A cluster for each tile, or else the fewest that need no more waves than a full GPU would."""
    tiling, tiles, room = plan.tiling, cluster_tiles(plan, shape, m), _room(plan, shape)
    if plan.offsets:
        return room * tiling.blocks_per_sm
    return np.where((tiling.split > 1) | (tiling.blocks_per_sm > 1), tiles, _ceil(tiles, _ceil(tiles, room)))


def _step(plan: Plan, loop: LoopPlan, c: Constants, neighbours: Number, l2_share: Number) -> Number:
    """With `neighbours` thread blocks on a multiprocessor, the time in which each takes a step."""
    tiling, step = plan.tiling, plan.step(loop)
    sizes, axes = plan.operand_bytes(loop), plan.operands(loop)
    tensor = sum(max(plan.buffer(name).dtype.bytes for name in dot) for dot in loop.dots) * step / 4096
    tensor = tensor * tiling.rows * np.maximum(tiling.cols, 32)
    updates = len(loop.dots) * step // plan.block(loop)
    per_column = any(plan.buffer(name).divisor(tiling.col_axis) == 1 for name in loop.vectors)
    promotion = (c.add + c.scale * bool(loop.vectors) + per_column) * tiling.accumulator_registers
    arithmetic = updates * promotion * (not loop.in_place)
    arithmetic = arithmetic + c.widen * step * len(loop.dots) * tiling.row_passes * plan.upcasts(loop)
    waits = updates * tiling.row_passes * tiling.col_passes * (not loop.in_place) + plan.upcasts(loop) * loop.in_place
    chain = tensor / tiling.warpgroups + arithmetic + c.barrier
    chain = chain + waits * (c.dot_latency + c.scale_latency * bool(loop.vectors))
    if plan.family == "warp":  # every warp reads all of the columns' operand
        reads = sum(size * (tiling.warps if axes[name] == tiling.col_axis else 1) for name, size in sizes.items())
        tensor = _slowest(c.step_sharpness, c.warp_slowness * tiling.rows * tiling.cols * step * len(loop.dots), reads / 128)
        chain = chain + tensor / tiling.warpgroups * c.warp_chain
    copies = {tiling.row_axis: tiling.cluster_cols, tiling.col_axis: tiling.cluster_rows}
    from_l2 = sum(size / copies[axis] * l2_share[axis] for size, axis in zip(sizes.values(), plan.operands(loop).values(), strict=True))
    shared = (tensor, arithmetic * tiling.warpgroups, sum(sizes.values()) / c.sm_rate, from_l2 / c.l2_rate)
    latency = c.load_latency / (tiling.stages - loop.in_place + 0.01)
    return _slowest(c.step_sharpness, chain, latency, *(time * neighbours for time in shared))


def microseconds(plan: Plan, shape: Shape, m: Number, c: Constants = H100) -> Number:
    tiling = plan.tiling
    tiles, room = cluster_tiles(plan, shape, m), _room(plan, shape)
    waves = np.ceil(tiles / room)
    neighbours = np.minimum(waves, tiling.blocks_per_sm)
    busy = np.minimum(tiles, room) * tiling.cluster
    # Consecutive thread blocks are neighbours along M, and L2 serves their common operand more cheaply.
    l2_share = {"m": busy, "n": busy * np.where(m > tiling.span("m"), c.shared_left, 1)}
    loops = sum(
        _ceil(_ceil(k, plan.step(loop)), tiling.split) * _step(plan, loop, c, neighbours, l2_share)
        for loop, k in zip(plan.loops, shape.k, strict=True)
    )
    elements = tiling.accumulator_registers * tiling.warpgroups / tiling.teams / 2
    narrow = tiling.swap | (tiling.cols % 64 != 0) * (tiling.cols < 64)
    each = c.epilogue_element + c.epilogue_node * shape.epilogue_nodes + c.narrow_store * narrow
    epilogue = c.epilogue + elements * each + (tiling.split > 1) * (c.exchange + elements * c.exchange_element)
    tile = np.where(tiling.teams > 1, np.maximum(loops, (loops + epilogue) / 2), loops + epilogue)
    overlaps = tiling.blocks_per_sm > 1
    compute = waves / neighbours * tile + (tiling.teams > 1) * epilogue + c.cluster_cost * (tiling.cluster > 1)
    compute = compute + np.where(overlaps, c.overlapped_launch, c.launch)

    lines = {"m": m * (1 if plan.offsets else shape.b), "n": shape.n * shape.b}
    traffic = sum(
        lines[axis] * k * (plan.buffer(name).dtype.bits / 8)
        for loop, k in zip(plan.loops, shape.k, strict=True)
        for name, axis in plan.operands(loop).items()
    )
    ahead = sum(
        plan.operand_bytes(loop)[name] * tiling.stages * busy * c.prefetched / c.dram_rate
        for loop in plan.loops[:1]
        for name, axis in plan.operands(loop).items()
        if axis == "n"
    )
    gap = np.where(overlaps, c.overlapped_memory_gap + np.maximum(epilogue - ahead, 0), c.memory_gap + epilogue)
    return _slowest(c.total_sharpness, compute, traffic / c.dram_rate + gap) / c.megahertz
