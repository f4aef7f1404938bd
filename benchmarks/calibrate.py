"""Fits the constants of `codegen.cost` to a GPU. Only the second step needs one.

python benchmarks/calibrate.py plan plan.pickle
python benchmarks/calibrate.py measure plan.pickle times.pickle
python benchmarks/calibrate.py fit times.pickle
"""

import argparse
import collections
import itertools
import math
import pickle
import statistics
from collections.abc import Callable, Iterator, Sequence
from ctypes import addressof, c_int64
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from codegen import backend, batch, cache, cost, grid, selection
from codegen.config import Config
from codegen.plan import Tiling
from codegen.problem import Problem
from cute_fp8 import devices, overlap
from cute_fp8.bench import suites, trials
from cute_fp8.bench.case import BLOCK, Inputs
from cute_fp8.dtypes import to_dtype
from mma_support import DType

_GRAPH_MICROSECONDS = 600
_POOL_ELEMENTS = 3 << 29


def _grouped(inputs: Inputs, m: int, n: int, k: int, **options: Any) -> Any:
    groups = min(m, 16)
    return trials.grouped(inputs, m // groups * groups, n, k, sizes=(m // groups,) * groups, **options)


KINDS: dict[str, Callable[..., Any]] = {
    "row": partial(trials.gemm, scaling="row"),
    "fast": partial(trials.gemm, scaling="row", fast_accum=True),
    "block": partial(trials.gemm, scaling=BLOCK),
    "1x128": partial(trials.gemm, scaling=(1, 128)),
    "gated": partial(trials.gated_mlp, scaling=BLOCK),
    "grouped row": partial(_grouped, scaling="row"),
    "grouped block": partial(_grouped, scaling=BLOCK),
    "mixed row": partial(trials.against_bf16, scaling="row"),
    "mixed block": partial(trials.against_bf16, scaling=BLOCK),
    "mxfp8": partial(trials.against_bf16, scaling=(1, 32)),
    "int4": partial(trials.against_bf16, scaling=(1, 128), dtype=torch.int4),
}


class Race(NamedTuple):
    """Several tilings of one problem."""

    kind: str
    problem: Problem
    tilings: list[Tiling]
    microseconds: Sequence[float] = ()

    def predicted(self, constants: cost.Constants = cost.H100) -> np.ndarray:
        return predictor([self])(constants)[0]

    def launchables(self) -> list[backend.Launchable]:
        plan = backend.request_of(self.problem, Config()).plan
        return [backend.launchable(self.problem, plan._replace(tiling=tiling)) for tiling in self.tilings]


def predictor(races: list[Race]) -> Callable[[cost.Constants], list[np.ndarray]]:
    """The model's times for each race. All that share a plan are worked out in one call."""
    groups, starts = collections.defaultdict(list), np.cumsum([0, *(len(race.tilings) for race in races)])
    for race, start in zip(races, starts, strict=False):
        plan, (b, n, (k,), *others), *_ = backend.request_of(race.problem, Config())
        for at, (swap, *fields) in enumerate(race.tilings, start):
            groups[plan, swap, *others].append((at, b, race.problem.extents.m, n, k, *fields))
    columns = {key: np.array(rows).T for key, rows in groups.items()}

    def predict(constants: cost.Constants) -> list[np.ndarray]:
        times = np.zeros(starts[-1])
        for (plan, swap, *others), (at, b, m, n, k, *fields) in columns.items():
            tiled = plan._replace(tiling=Tiling(swap, *fields))
            times[at] = cost.microseconds(tiled, grid.Shape(b, n, (k,), *others), m, constants)
        return np.split(times, starts[1:-1])

    return predict


def problem_of(kind: str, shape: suites.Shape) -> Problem:
    """The first product that this kind of call launches."""
    call = KINDS[kind](Inputs("meta"), *shape).ours
    spy = mock.patch.object(backend, "specialize", wraps=backend.specialize)
    with spy as specialize, devices.rehearsal(devices.chosen_target()), torch.no_grad():
        call()
    return specialize.call_args_list[0].args[0]


def races(kind: str, shapes: list[suites.Shape], best: int = 3, raced: int = 16) -> Iterator[Race]:
    """Every shape nominates the tilings that the model likes `best`, and races the likeliest of all nominees."""
    problems = [problem_of(kind, shape) for shape in shapes]
    nominees = {t for p in problems for t in selection.ranked(backend.request_of(p, Config()), p.extents.m, best)}
    for problem in problems:
        everyone = Race(kind, problem, sorted(nominees))
        yield everyone._replace(tilings=[everyone.tilings[at] for at in everyone.predicted().argsort()[:raced]])


def shapes_of(seed: int) -> list[suites.Shape]:
    """In every fourth, K leaves the operands' lines off their 128-byte boundaries."""
    shapes = enumerate(suites.random_shapes(120, seed))
    return [(m, n, k + (16 * (at // 4 % 7 + 1) if at % 4 == 0 else 0)) for at, (m, n, k) in shapes]


class _Memory:
    """Random data of each type, handed out in turn, so that L2 is always cold."""

    def __init__(self) -> None:
        values = torch.randn(_POOL_ELEMENTS, dtype=torch.bfloat16, device="cuda")
        pools = [values, values.to(torch.float8_e4m3fn), torch.rand(_POOL_ELEMENTS // 16, device="cuda")]
        pools += [torch.full_like(values, 127, dtype=torch.uint8).view(torch.float8_e8m0fnu)]
        self._pools: dict[DType | None, torch.Tensor] = {to_dtype(pool.dtype): pool for pool in pools}
        self._pools |= {DType.I4: pools[1], None: torch.empty_like(values)}
        self._used = dict.fromkeys(self._pools, 0)
        self.workspace = torch.empty(grid.WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
        self._offsets: dict[tuple[int, int], torch.Tensor] = {}

    def addresses(self, problem: Problem) -> Iterator[int]:
        program, (groups, m, n, (k,)) = problem.program, problem.extents
        extents, outputs = {"b": groups, "m": m, "n": n, "k": k}, {store.buffer for store in program.stores}
        for at, (buffer, layout) in enumerate(zip(program.buffers, problem.layouts, strict=True)):
            if at == program.offsets:
                yield self._offsets[groups, m].data_ptr()
                continue
            steps = zip(buffer.dims, layout.strides, strict=True)
            elements = 1 + sum((extents[axis] - 1) // divisor * stride for (axis, divisor), stride in steps)
            size, kind = -(-elements * buffer.dtype.bits // 4096) * 512, None if at in outputs else buffer.dtype
            start = self._used[kind] if self._used[kind] + size <= self._pools[kind].nbytes else 0
            self._used[kind] = start + size
            yield self._pools[kind].data_ptr() + start

    def make_offsets(self, groups: int, m: int) -> None:
        self._offsets[groups, m] = torch.arange(1, groups + 1, dtype=torch.int32, device="cuda") * (m // groups)


def _graph(race: Race, launchable: backend.Launchable, memory: _Memory, calls: int) -> torch.cuda.CUDAGraph:
    entry = cache.load(launchable.source, race.problem.target.arch)
    words, stream = (c_int64 * len(launchable.words))(*launchable.words), torch.cuda.current_stream().cuda_stream
    scalars = [*[0.01] * len(race.problem.program.scalars), memory.workspace.data_ptr()]
    entry(addressof(words), *memory.addresses(race.problem), *scalars, 0, stream)  # loads the kernel
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for _ in range(calls):
        overlap.launch_in_graph(entry, [addressof(words), *memory.addresses(race.problem), *scalars], stream, [], [])
    graph.capture_end()
    return graph


def measure(planned: list[Race]) -> Iterator[Race]:
    launchables = [race.launchables() for race in planned]
    batch.compile_all({each.source for each in itertools.chain(*launchables)}, planned[0].problem.target.arch)
    torch.cuda.set_stream(torch.cuda.Stream())
    memory = _Memory()
    for race, kernels in zip(planned, launchables, strict=True):
        memory.make_offsets(*race.problem.extents[:2])
        calls = min(math.ceil(_GRAPH_MICROSECONDS / race.predicted().min()), 48)
        graphs = [_graph(race, launchable, memory, calls) for launchable in kernels]
        events = [torch.cuda.Event(enable_timing=True) for _ in range(4 * len(graphs) + 1)]
        for event, graph in zip(events, itertools.cycle(graphs)):
            event.record()
            graph.replay()
        torch.cuda.synchronize()
        laps = np.reshape([start.elapsed_time(end) for start, end in itertools.pairwise(events)], (4, -1))
        yield race._replace(microseconds=(np.median(laps[1:], axis=0) * 1e3 / calls).tolist())


def fit(measured: list[Race], start: cost.Constants = cost.H100) -> cost.Constants:
    """Least squares on the logarithms of the times, the leaders' above all, and on what each race's choice loses."""
    from scipy.optimize import least_squares

    predict = predictor(measured)

    def errors(exponents: np.ndarray) -> np.ndarray:
        constants, found = cost.Constants(*(start * np.exp(exponents)).tolist()), [0.15 * exponents]
        for race, predicted in zip(measured, predict(constants), strict=True):
            times = np.array(race.microseconds)
            error, weights = np.log(predicted / times), (times.min() / np.minimum(times, 1.05 * predicted)) ** 8
            weights = np.minimum(weights, 1)
            found.append(weights * (error - 0.85 * np.average(error, weights=weights)))
            chances = (predicted.min() / predicted) ** 100  # of being chosen
            found.append([12 * np.average(np.log(times / times.min()), weights=chances)])
        return np.concatenate(found)

    def slopes(exponents: np.ndarray) -> np.ndarray:
        here = errors(exponents)
        return np.array([errors(exponents + nudge) - here for nudge in 0.01 * np.eye(len(start))]).T / 0.01

    best = least_squares(errors, np.zeros(len(start)), slopes, loss="soft_l1", f_scale=0.04, max_nfev=60)
    return cost.Constants(*(float(f"{value:.3g}") for value in start * np.exp(best.x)))


def report(measured: list[Race], constants: cost.Constants) -> None:
    for kind in dict.fromkeys(race.kind for race in measured):
        own = [race for race in measured if race.kind == kind]
        losses = [race.microseconds[race.predicted(constants).argmin()] / min(race.microseconds) for race in own]
        print(
            f"{kind:<16}its choice takes {statistics.geometric_mean(losses):.3f}× the best, at worst {max(losses):.2f}×"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=("plan", "measure", "fit"))
    parser.add_argument("files", nargs="+", type=Path)
    options = parser.parse_args()
    if options.step == "plan":
        planned = [race for seed, kind in enumerate(KINDS, 100) for race in races(kind, shapes_of(seed))]
        options.files[0].write_bytes(pickle.dumps(planned))
    elif options.step == "measure":
        options.files[1].write_bytes(pickle.dumps(list(measure(pickle.loads(options.files[0].read_bytes())))))
    else:
        measured = [race for file in options.files for race in pickle.loads(file.read_bytes())]
        constants = fit(measured)
        print(constants)
        report(measured, constants)


if __name__ == "__main__":
    main()
