"""Prepares measurements in processes of their own, all at once, and then times them in turns on a quiet GPU."""

import collections
import contextlib
import multiprocessing
import statistics
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from cute_fp8.bench.timing import describe

_ROUNDS = 7
_LAP_SECONDS = 15  # a process that takes longer than this over one lap has hung


class Entry(NamedTuple):
    """One side of one line of the results."""

    label: str
    side: Any
    lap: Callable[[], float]  # runs it, and gives the milliseconds


Job = Callable[[], Iterator[Entry]]  # other processes must be able to unpickle it


class Turns(contextlib.AbstractContextManager):
    """A job that fails is reported and keeps the entries that it had made. One that hangs or dies is left out."""

    def __init__(self, jobs: dict[str, Job]) -> None:
        self.failures = 0
        self._start = time.monotonic()
        self._workers: dict[Any, tuple[str, Any]] = {}  # each pipe's job and process
        self._lines: dict[str, dict[Any, Any]] = collections.defaultdict(dict)  # each side's pipe
        context = multiprocessing.get_context("spawn")
        for name, job in jobs.items():
            pipe, other_end = context.Pipe()
            self._workers[pipe] = name, context.Process(target=_serve, args=(other_end, job))
            self._workers[pipe][1].start()
            other_end.close()

    def __exit__(self, *error: Any) -> None:
        for _, process in self._workers.values():
            process.kill()

    def prepare(self, seconds: float) -> None:
        """Returns once each job is ready, or `seconds` after the start."""
        pending = list(self._workers)
        while pending:
            for pipe in wait(pending, max(self._start + seconds - time.monotonic(), 0)) or list(pending):
                pending.remove(pipe)
                for label, side in self._receive(pipe, 0) or ():
                    self._lines[label][side] = pipe
                print(f"# {self._workers[pipe][0]}: {time.monotonic() - self._start:.0f} s", flush=True)

    def times(self) -> Iterator[tuple[str, dict[Any, float]]]:
        """Each line's label, and each side's median."""
        for label, pipes in sorted(self._lines.items()):
            readings: dict[Any, list[Any]] = {side: [] for side in pipes}
            for _ in range(_ROUNDS):
                for side, pipe in pipes.items():
                    if None not in readings[side]:
                        with contextlib.suppress(OSError):
                            pipe.send((label, side))
                        readings[side].append(self._receive(pipe, _LAP_SECONDS))
            yield label, {side: statistics.median(laps) for side, laps in readings.items() if None not in laps}

    def _receive(self, pipe: Any, seconds: float) -> Any:
        name, process = self._workers[pipe]
        try:
            value, problem = pipe.recv() if pipe.poll(seconds) else (None, "it ran out of time")
        except (EOFError, OSError):
            value, problem = None, "its process has ended"
        if problem:
            self.failures += 1
            print(f"FAILED {name}: {problem}", flush=True)
        if value is None:
            process.kill()
            process.join(5)  # until then it may use the GPU
        return value


def _serve(pipe: Any, job: Job) -> None:
    """Each message is a value, and a problem or None."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    tqdm.set_lock(threading.RLock())  # its own lock would leak when the process is killed
    laps: dict[tuple[str, Any], Callable[[], float]] = {}
    problem = None
    try:
        for label, side, lap in job():
            laps[label, side] = lap
    except Exception as error:
        traceback.print_exc(limit=-6)
        problem = describe(error)
    pipe.send((list(laps), problem))
    with contextlib.suppress(EOFError):
        while laps:
            lap = laps[pipe.recv()]
            try:
                pipe.send((lap(), None))
            except Exception as error:
                pipe.send((None, describe(error)))
