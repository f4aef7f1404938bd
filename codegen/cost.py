"""Predicts a kernel's time. Like `codegen.plan`, it works on one tiling or on arrays of them.

A step takes as long as the busiest of the units that it uses, a tile is its steps and its epilogue, and a kernel is
its waves of tiles, unless memory is slower still. `benchmarks/calibrate.py` fits the constants.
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

    # A step
    sm_rate: float = 65.5  # into one multiprocessor
    l2_rate: float = 10000
    shared_rate: float = 106  # from shared memory to the tensor cores
    load_latency: float = 1860
    dot_latency: float = 102  # from starting a dot until its sums can be read, beyond the tensor cores' own time
    barrier: float = 1.91
    add: float = 1.67  # for each sum that is promoted
    scale: float = 0.35  # more, if it is scaled too
    column_scale: float = 3.16  # more, if each column has its own scale
    scale_latency: float = 23.4
    widen: float = 1.74  # for each position of K
    widen_latency: float = 56.4
    issue: float = 1.33  # of that arithmetic, the share that warpgroups cannot do at once
    multicast: float = 11.6
    warp_product: float = 0.001
    warp_widen: float = 1
    step_sharpness: float = 4.85
    # A tile
    epilogue: float = 918
    epilogue_element: float = 21.3
    epilogue_node: float = 0.509
    narrow_store: float = 7.61  # for each element, where the stores' lines are short
    exchange: float = 46.7
    exchange_element: float = 48.5
    exchange_block: float = 26.4
    # A kernel
    launch: float = 774
    overlapped_launch: float = 693
    cluster_cost: float = 254
    dram_rate: float = 1890
    short_lines: float = 0.127  # more time in memory, if the weights are read 64 bytes at a time
    memory_gap: float = 232
    overlapped_memory_gap: float = 1740
    prefetched: float = 0.875  # of the stages' weights, which shorten that gap
    doubled_up: float = 0.16  # two blocks that fit one multiprocessor may get it, though another is idle
    crowded: float = 1980  # if the next kernel finds no room
    tail: float = 0.781  # of a last, partial wave, in which memory idles
    power: float = 0.249  # the clock slows as a long kernel moves more bytes for each product
    total_sharpness: float = 2.76


H100 = Constants()
_MEGAHERTZ = 1650  # under load


def _ceil(top: Number, bottom: Number) -> Number:
    return np.ceil(top / bottom)


def _slowest(sharpness: float, *times: Number) -> Number:
    """A soft maximum: units that are nearly as busy as the busiest get in its way."""
    longest = functools.reduce(np.maximum, times)
    return longest * sum(np.float32(time / longest) ** np.float32(sharpness) for time in times) ** (1 / sharpness)


def _room(plan: Plan, shape: Shape) -> Number:
    """How many clusters fit, one block to a multiprocessor. Large ones leave out about a tenth of those."""
    size = plan.tiling.cluster
    return np.maximum(np.where(size > 2, shape.sm_count * 10 // 11 - size % 2, shape.sm_count) // size, 1)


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


class _Step(NamedTuple):
    own: Number  # the time that one thread block needs, whatever else runs
    shared: Number  # for which it occupies its multiprocessor
    from_l2: Number


def _step(plan: Plan, loop: LoopPlan, c: Constants) -> _Step:
    tiling, step, widens = plan.tiling, plan.step(loop), plan.upcasts(loop)
    sizes, axes = plan.operand_bytes(loop), plan.operands(loop)
    rows, cols = (
        sum(size for name, size in sizes.items() if axes[name] == axis) for axis in (tiling.row_axis, tiling.col_axis)
    )
    if plan.family == "hopper":
        tensor = sum(max(plan.buffer(name).dtype.bytes for name in dot) for dot in loop.dots) * step / 4096
        tensor = tensor * tiling.rows * np.maximum(tiling.cols, 16)
        reads = rows * tiling.col_passes + cols * tiling.rows / 64
        arithmetic = c.widen * step * len(loop.dots) * tiling.row_passes * widens
    else:
        tensor = c.warp_product * tiling.rows * tiling.cols * step * len(loop.dots)
        reads = rows * tiling.col_passes + cols * tiling.warps * (1 if loop.in_place else tiling.row_passes)
        arithmetic = c.warp_widen * reads / 128 / tiling.warpgroups
    waits = c.widen_latency * widens + c.barrier + c.multicast * (tiling.multicast > 1)
    if not loop.in_place:
        updates = len(loop.dots) * step // plan.block(loop)
        per_column = any(plan.buffer(name).divisor(tiling.col_axis) == 1 for name in loop.vectors)
        each = c.add + c.scale * bool(loop.vectors) + c.column_scale * per_column
        arithmetic = arithmetic + updates * each * tiling.accumulator_registers
        latency = c.dot_latency + c.scale_latency * bool(loop.vectors)
        waits = waits + updates * tiling.row_passes * tiling.col_passes * latency
    chain = tensor / tiling.warpgroups * tiling.teams + arithmetic + waits
    own = _slowest(c.step_sharpness, chain, c.load_latency / (tiling.stages - (loop.in_place and not widens) + 0.01))
    busy = tensor, c.issue * arithmetic * tiling.warpgroups, (rows + cols) / c.sm_rate, reads / c.shared_rate
    return _Step(
        own, _slowest(c.step_sharpness, *busy), (rows / tiling.cluster_cols + cols / tiling.cluster_rows) / c.l2_rate
    )


def microseconds(plan: Plan, shape: Shape, m: Number, c: Constants = H100) -> Number:
    tiling = plan.tiling
    tiles, room = cluster_tiles(plan, shape, m), _room(plan, shape)
    elements = tiling.accumulator_registers * tiling.warpgroups / tiling.teams / 2
    each = c.epilogue_element + c.epilogue_node * shape.epilogue_nodes + c.narrow_store * tiling.swap
    exchange = c.exchange + elements * c.exchange_element + tiling.split * c.exchange_block
    epilogue = c.epilogue + elements * each + (tiling.split > 1) * exchange
    steps = [
        (_ceil(_ceil(k, plan.step(loop)), tiling.split), _step(plan, loop, c))
        for loop, k in zip(plan.loops, shape.k, strict=True)
    ]

    def wave(clusters: Number) -> Number:
        neighbours, blocks = _ceil(clusters, room), clusters * tiling.cluster
        neighbours = np.maximum(neighbours, 1 + c.doubled_up * (tiling.blocks_per_sm - 1))
        loops = sum(
            count * _slowest(c.step_sharpness, own, shared * neighbours, from_l2 * blocks)
            for count, (own, shared, from_l2) in steps
        )
        return np.where(tiling.teams > 1, np.maximum(loops, (loops + epilogue) / 2), loops + epilogue)

    slots = room * tiling.blocks_per_sm
    earlier = _ceil(tiles, slots) - 1
    rest = tiles - earlier * slots
    last = wave(rest)
    overlaps = tiling.blocks_per_sm > 1
    compute = earlier * wave(slots) + last + (tiling.teams > 1) * epilogue + c.cluster_cost * (tiling.cluster > 1)
    compute = compute + c.power * tiles * tiling.cluster * sum(count * step.from_l2 for count, step in steps)
    crowded = c.crowded * np.clip(2 * tiles / slots - 1, 0, 1)
    compute = compute + np.where(overlaps, c.overlapped_launch + crowded, c.launch)

    lines = {"m": m * (1 if plan.offsets else shape.b), "n": shape.n * shape.b}
    memory = ahead = 0
    for loop, k in zip(plan.loops, shape.k, strict=True):
        for name, axis in plan.operands(loop).items():
            size = plan.buffer(name).dtype.bits / 8
            memory = (
                memory + lines[axis] * k * size * (1 + c.short_lines * (plan.step(loop) * size < 128)) / c.dram_rate
            )
            if axis == "n" and loop is plan.loops[0]:
                ahead = ahead + plan.operand_bytes(loop)[name] * tiling.stages * c.prefetched / c.dram_rate
    ahead = ahead * np.minimum(tiles, room) * tiling.cluster
    idle = (
        c.tail
        * np.maximum(last - epilogue - memory * rest / tiles, 0)
        * (earlier > 0)
        * ((tiling.split > 1) | overlaps)
    )
    gap = np.where(overlaps, c.overlapped_memory_gap + np.maximum(epilogue - ahead, 0), c.memory_gap + epilogue)
    return _slowest(c.total_sharpness, compute, memory + gap + idle) / _MEGAHERTZ
