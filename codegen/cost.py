"""Predicts a kernel's time. Like `codegen.plan`, it works on one tiling or on arrays of them.

A step takes as long as the busiest of the units that it uses, a tile is its steps and its epilogue, and a kernel is
its waves of tiles, unless memory is slower still. `benchmarks/calibrate.py` fits the constants.
"""

import functools
from typing import NamedTuple

import numpy as np

from codegen.grid import Shape, ceil, grid_of
from codegen.plan import LoopPlan, Number, Plan, round_up


class Constants(NamedTuple):
    """Times are in cycles, and rates in bytes a cycle."""

    # A step
    sm_rate: float = 90.3  # into one multiprocessor
    l2_rate: float = 7570
    straddle: float = 0.7  # the share more of what it asks for, each time that the lines' alignment halves from 128
    shared_rate: float = 132  # from shared memory to the tensor cores
    load_latency: float = 1650
    dot_latency: float = 159  # from starting a dot until its sums can be read, beyond the tensor cores' own time
    add: float = 0.418  # for each sum that is promoted
    scale: float = 0.146  # more, if it is scaled too
    column_scale: float = 3.35  # for each different scale among a thread's columns
    widen: float = 0.784  # for each position of K
    fold: float = 0.54  # the share more, if scales are multiplied in
    widen_latency: float = 365
    issue: float = 3.81  # how long that arithmetic occupies the multiprocessor, for each cycle of its own
    stall: float = 0.0911  # the share of a step for which the tensor cores then idle, without a third warpgroup
    coupling: float = 0.00673  # and for which a cluster's blocks wait for each other
    few_stages: float = 0.184  # the slowing of a step, times the stages
    load: float = 190  # the loader's own time
    multicast: float = 254
    gather: float = 3.91  # for each narrow scale
    warp_step: float = 450
    warp_product: float = 0.00095
    warp_widen: float = 2.06
    step_sharpness: float = 2.83
    # A tile
    epilogue: float = 599
    epilogue_element: float = 22.2
    epilogue_node: float = 0.261
    narrow_store: float = 10.8  # for each element, where the stores' lines are short
    across_warps: float = 43.5  # for each element, in a reduction along the rows
    exchange: float = 21.6
    exchange_warp: float = 0.00525  # for each byte of sums that one warp receives
    exchange_block: float = 0.0871  # and that its thread block does
    # A kernel
    wave_sharpness: float = 8.64
    vector_latency: float = 1050  # until the scales of the first eight steps have arrived
    launch: float = 1960  # if the previous kernel leaves no room to start early
    relaunch: float = 1630  # for each further wave of new thread blocks
    refill: float = 1250  # saved by each further wave of blocks that stay, whose stages fill during the epilogue
    doubled_up: float = 0.29  # two blocks that fit one multiprocessor may get it, though another is idle
    doubled_rows: float = 0.0306  # more, each time that the tiles along M double
    last_epilogue: float = 0.826  # of teams, which nothing hides
    handover: float = 0.0715  # for each byte of sums that stream-K hands on
    out_of_step: float = 0.172  # of a wave at K = 16384, lost as its clusters share less of what L2 holds
    stream_code: float = 683  # for each wave, even if nothing is handed on
    power: float = 0.0111  # the clock slows as a long kernel moves more bytes for each product
    two_streams: float = 0.0564  # of the time in memory, lost by a cluster along N, which waits for two weights
    unshared: float = 0.0486  # and by neighbours along M that each ask for the same one
    unshared_split: float = 0.134  # more if K is split, each time that those neighbours double
    few_readers: float = 0.0372  # and by a kernel that starts late, over the share of multiprocessors that it uses
    dram_rate: float = 1840
    crowded: float = 0.0872  # or if thread blocks share multiprocessors
    memory_gap: float = 43.9  # for which memory idles between kernels
    exposed_epilogue: float = 0.642  # the share of an epilogue that adds to this
    overlapped_gap: float = 2060  # the same, if the next kernel starts early
    enough_overlap: float = 1.12
    tail: float = 0.05  # of a last, partial wave, in which memory idles
    total_sharpness: float = 3.53
    apart_sharpness: float = 4.67  # if the next kernel loads on other multiprocessors while this one multiplies


H100 = Constants()
_MEGAHERTZ = 1650  # under load


def _slowest(sharpness: Number, *times: Number) -> Number:
    """A soft maximum: units that are nearly as busy as the busiest get in its way."""
    longest = functools.reduce(np.maximum, times)
    return longest * sum(np.float32(time / longest) ** np.float32(sharpness) for time in times) ** (1 / sharpness)


class _Step(NamedTuple):
    own: Number  # the time that one thread block needs, whatever else runs
    shared: Number  # for which it occupies its multiprocessor
    from_l2: Number


def _step(plan: Plan, loop: LoopPlan, shape: Shape, c: Constants) -> _Step:
    tiling, step, widens = plan.tiling, plan.step(loop), plan.upcasts(loop)
    sizes, axes = plan.operand_bytes(loop), plan.operands(loop)
    rows, cols = (
        sum(size for name, size in sizes.items() if axes[name] == axis) for axis in (tiling.row_axis, tiling.col_axis)
    )
    if plan.family == "hopper":
        tensor = sum(max(plan.buffer(name).dtype.bytes for name in dot) for dot in loop.dots) * step / 4096
        tensor = tensor * tiling.rows * tiling.col_passes * round_up(tiling.mma_cols, 16)
        times_read = {tiling.row_axis: tiling.col_passes, tiling.col_axis: tiling.rows / 64}
        reads = sum(sizes[name] * times_read[axes[name]] for dot in loop.dots for name in dot)
        folds = loop.in_place and bool(loop.vectors)
        arithmetic = c.widen * (1 + c.fold * folds) * step * len(loop.dots) * tiling.row_passes * widens
    else:
        tensor = c.warp_step + c.warp_product * tiling.rows * tiling.cols * step * len(loop.dots)
        reads = rows * tiling.col_passes + cols * tiling.warps * (1 if loop.in_place else tiling.row_passes)
        arithmetic = c.warp_widen * reads / 128 / tiling.warpgroups
    waits = c.widen_latency * widens
    if not loop.in_place:
        updates = len(loop.dots) * step // plan.block(loop)
        shapes = map(plan.vector_shape, loop.vectors)
        scales = sum(np.minimum(count, tiling.cols // 4) for axis, _, count in shapes if axis == tiling.col_axis)
        each = (c.add + c.scale * bool(loop.vectors)) * tiling.cols / 2 + c.column_scale * scales
        arithmetic = arithmetic + updates * each * tiling.row_passes
        waits = waits + updates * tiling.row_passes * tiling.col_passes * c.dot_latency
    chain = tensor / tiling.warpgroups * tiling.teams + arithmetic + waits
    loading = c.load + c.multicast * (tiling.multicast > 1)
    # Narrow scales are gathered one by one, unless a step has a whole word of them.
    narrow = [name for name in loop.vectors if plan.buffer(name).dtype.bytes < 4]
    gathering = c.gather * sum(plan.vector_shape(name)[2] for name in narrow) * (step // plan.block(loop) % 4)
    own = _slowest(
        c.step_sharpness,
        chain,
        loading,
        gathering,
        c.load_latency / (tiling.stages - (loop.in_place and not widens) + 0.01),
    )
    stalls = (tiling.warpgroups < 3) * (not loop.in_place) / max(len(loop.dots), 1)
    coupled = (tiling.multicast > 1) * (not widens)
    tensor = tensor * (1 + c.few_stages / tiling.stages + c.stall * stalls + c.coupling * coupled)
    asked, straddling = rows / tiling.cluster_cols + cols / tiling.cluster_rows, np.log2(128 / shape.alignment)
    arriving = (rows + cols + c.straddle * straddling * asked) / c.sm_rate
    busy = tensor, c.issue * arithmetic * tiling.warpgroups, arriving, reads / c.shared_rate
    return _Step(own, _slowest(c.step_sharpness, *busy), asked / c.l2_rate)


def _epilogue(plan: Plan, shape: Shape, c: Constants) -> Number:
    tiling = plan.tiling
    elements = tiling.accumulator_registers * tiling.warpgroups / tiling.teams / 2
    each = c.epilogue_element + c.epilogue_node * shape.epilogue_nodes + c.narrow_store * tiling.swap
    each += c.across_warps * plan.reduces_across_warps
    received = (tiling.split - 1) * plan.sum_bytes()
    exchange = c.exchange + received * (c.exchange_warp + c.exchange_block * ceil(tiling.warps, tiling.split))
    return c.epilogue + elements * each + (tiling.split > 1) * exchange


def _reading(plan: Plan, shape: Shape, m: Number, c: Constants) -> Number:
    """The time that memory needs to deliver each operand once."""
    lines, time = {"m": m * (1 if plan.offsets else shape.b), "n": shape.n * shape.b}, 0
    for loop, k in zip(plan.loops, shape.k, strict=True):
        for name, axis in plan.operands(loop).items():
            size = plan.buffer(name).dtype.bits / 8
            time = time + lines[axis] * k * size / c.dram_rate
    return time


def microseconds(plan: Plan, shape: Shape, m: Number, c: Constants = H100) -> Number:
    tiling, epilogue = plan.tiling, _epilogue(plan, shape, c)
    tiles, room, launched, streams = grid_of(plan, shape, m)
    steps = [
        (ceil(ceil(k, plan.step(loop)), tiling.split), _step(plan, loop, shape, c))
        for loop, k in zip(plan.loops, shape.k, strict=True)
    ]
    doublings = np.log2(ceil(m, tiling.extent("m")))
    doubled_up = (tiling.blocks_per_sm - 1) * (c.doubled_up + c.doubled_rows * doublings)

    def wave(clusters: Number) -> Number:
        neighbours = ceil(clusters, room) + doubled_up
        loops = sum(
            count * _slowest(c.wave_sharpness, own, shared * neighbours, from_l2 * clusters * tiling.cluster)
            for count, (own, shared, from_l2) in steps
        )
        return np.where(tiling.teams > 1, np.maximum(loops, (loops + epilogue) / 2), loops + epilogue)

    slots = np.minimum(room * tiling.blocks_per_sm, launched)
    earlier = np.where(streams, tiles / slots, ceil(tiles, slots)) - 1
    rest, running = np.maximum(tiles - earlier * slots, 1), np.minimum(tiles, slots)
    last, reading = wave(rest), _reading(plan, shape, m, c) * (1 + c.crowded * (running > room))
    # The share of the next such kernel that finds room beside this one, and fills its stages early.
    overlap = np.minimum(room * tiling.blocks_per_sm / running - 1, 1)

    compute = earlier * wave(slots) + last + (tiling.teams > 1) * epilogue * c.last_epilogue
    compute += c.power * tiles * tiling.cluster * sum(count * step.from_l2 for count, step in steps)
    compute += np.where(tiling.one_tile_each, c.relaunch * earlier, -c.refill * np.minimum(earlier, 1))
    compute += c.launch * (1 - overlap) + c.vector_latency * plan.stages_vectors * tiling.stages * tiling.depth / 8
    handing_on = c.handover * plan.sum_bytes() * tiling.warps + c.out_of_step * last * sum(shape.k) / 16384
    compute += streams * handing_on + tiling.stream_k * c.stream_code * (earlier + 2)

    shares = {axis: tiling.span(axis) > tiling.extent(axis) for axis in "mn"}
    waiting = c.two_streams * shares["n"] + c.unshared * ~shares["m"] * (doublings > 0)
    waiting += c.unshared_split * (tiling.split > 1) * doublings
    waiting += c.few_readers * (overlap < 1) * np.maximum(shape.sm_count / (running * tiling.cluster), 1)
    idle = c.tail * np.maximum(last - epilogue - reading * rest / tiles, 0) * (earlier > 0) * tiling.one_tile_each
    gap = c.memory_gap + epilogue * c.exposed_epilogue
    gap = gap + (c.overlapped_gap - gap) * np.minimum(overlap * c.enough_overlap, 1)
    sharpness = np.where(2 * running <= room, c.apart_sharpness, c.total_sharpness)
    return _slowest(sharpness, compute + reading * waiting, reading + gap + idle) / _MEGAHERTZ
