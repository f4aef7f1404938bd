"""Checks and times one case.

Each library's calls are captured in a CUDA graph, over enough sets of inputs that L2 is cold. The graphs take turns,
because a card slows down as it draws power, and a library's time is its median.
"""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from cute_fp8.bench.case import COPY, Call, Case, Inputs, Result, Trial, real

_COLD_BYTES = 160e6
_MOST_CALLS = 200  # in a graph; this also bounds the sets of inputs, so the smallest cases stay in L2
_GRAPH_SECONDS = 2e-3  # long enough that launching the graph is lost in it
_ROUNDS = 7
_CHECKED_ROWS = 16

Lap = Callable[[], Callable[[], float]]  # starts the calls; its result gives their microseconds each, once they end


def describe(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


class Timer:
    """Measures cases on a GPU. On a CPU it has only the wall clock."""

    def __init__(self, device: torch.device | str = "cuda") -> None:
        self._device = torch.device(device)
        self._stream = torch.cuda.Stream() if self._device.type == "cuda" else None  # the default one cannot capture
        self._last_graph: torch.cuda.CUDAGraph | None = None  # keeps alive the memory pool that all graphs share

    def measure(self, case: Case) -> Result:
        """A library that raises or is wrong gets a reason in place of a time. A broken CUDA context raises."""
        result = Result(case, {}, {})
        eager = case.eager or self._stream is None
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext(), torch.no_grad():
            torch.manual_seed(0)
            inputs = Inputs(self._device)
            first = case.trial(inputs)
            sets = 1 if eager else min(math.ceil(_COLD_BYTES / inputs.bytes), _MOST_CALLS)
            count = _calls_in_graph(case, inputs.bytes, sets)
            trials = [first.calls(), *(case.trial(inputs).calls() for _ in range(sets - 1))]
            laps: dict[str, Lap] = {}
            for name in self._right_calls(first, case.shape[0], result.problems):
                calls = [trial[name] for trial in trials]
                with self._noting(name, result.problems):
                    laps[name] = self._wall_clock(calls[0]) if eager else self._graph(calls, count)
            result.microseconds.update(self._race(laps))
        return result

    def _right_calls(self, trial: Trial, m: int, problems: dict[str, str]) -> list[str]:
        rows = torch.linspace(0, m - 1, min(m, _CHECKED_ROWS), dtype=torch.float64).round().long().to(self._device)
        exact = trial.exact(rows)
        for name, call in trial.calls().items():
            with self._noting(name, problems):
                out = call()
                if name != COPY:
                    _check(out, rows, exact, trial.tolerance)
                    _poison(out)
        return [name for name in trial.calls() if name not in problems]

    @contextlib.contextmanager
    def _noting(self, name: str, problems: dict[str, str]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            problems[name] = describe(error)
        try:
            self._synchronize()
        except RuntimeError as error:
            raise RuntimeError(f"after the call of {name}: {error}") from None

    def _synchronize(self) -> None:
        if self._stream:
            torch.cuda.synchronize()

    def _graph(self, calls: list[Call], count: int) -> Lap:
        # `torch.cuda.graph` would empty the allocator's cache each time, which takes longer than the measurement.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=self._last_graph.pool() if self._last_graph else None)
        try:
            for call in itertools.islice(itertools.cycle(calls), count):
                call()
        finally:
            graph.capture_end()
        self._last_graph = graph

        def lap() -> Callable[[], float]:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            return lambda: start.elapsed_time(end) * 1e3 / count

        return lap

    def _wall_clock(self, call: Call) -> Lap:
        count = _MOST_CALLS if self._stream else 1

        def lap() -> Callable[[], float]:
            start = time.perf_counter()
            for _ in range(count):
                call()
            self._synchronize()
            seconds = time.perf_counter() - start
            return lambda: seconds * 1e6 / count

        return lap

    def _race(self, laps: dict[str, Lap]) -> dict[str, float]:
        readings: dict[str, list[Callable[[], float]]] = {name: [] for name in laps}
        order = list(laps)
        for _ in range(1 + _ROUNDS):  # the first round warms up
            for name in order:
                readings[name].append(laps[name]())
            order = order[1:] + order[:1]
        self._synchronize()
        return {name: statistics.median(read() for read in reads[1:]) for name, reads in readings.items()}


def _calls_in_graph(case: Case, bytes_per_set: int, sets: int) -> int:
    rough_seconds = max(bytes_per_set / 3e12, 2 * math.prod(case.shape) / 1.2e15)
    return sets * math.ceil(min(_GRAPH_SECONDS / rough_seconds, _MOST_CALLS) / sets)


def _check(out: Any, rows: torch.Tensor, exact: torch.Tensor, tolerance: float) -> None:
    values = out(rows) if callable(out) else real(out, rows)
    error = ((values - exact).norm() / exact.norm()).item()
    if not error <= tolerance:
        raise ArithmeticError(f"wrong result: the relative error is {error:.2g}, above {tolerance}")


def _poison(out: Any) -> None:
    """The next library is given the same memory, and must not find a right result in it."""
    if not callable(out):
        out.data.view(torch.uint8).fill_(0xFF)
