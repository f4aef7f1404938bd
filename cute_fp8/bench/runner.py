"""Runs many cases: everything is compiled in parallel first, and then one process measures.

That process is not this one, because a kernel that faults or hangs takes its process with it.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait

import torch
from tqdm import tqdm

from codegen import batch
from cute_fp8 import devices
from cute_fp8.bench.case import OURS, Case, Inputs, Result
from cute_fp8.bench.timing import Timer, describe

_CASE_SECONDS = 90
_MOST_CRASHES = 3  # of one variant; a new process takes seconds, so its remaining cases are then left out
_PEER_JOBS = 12


def run(cases: Sequence[Case], device: str = "cuda", jobs: int | None = None) -> Iterator[Result]:
    """A result for each case, as soon as it is known. A script that calls this needs a `__main__` guard."""
    crashes = dict.fromkeys(((case.suite, case.variant) for case in cases), 0)
    with contextlib.closing(_Measurer(device)) as measurer:
        if device == "cuda":
            _compile(cases, jobs or batch.default_jobs())
        for case in tqdm(cases, "timing", leave=False, unit="case", disable=None):
            if crashes[case.suite, case.variant] >= _MOST_CRASHES:
                yield Result(case, {}, {OURS: f"not run, after {_MOST_CRASHES} crashes of this variant"})
                continue
            try:
                result = measurer.measure(case)
            except Exception as error:
                crashes[case.suite, case.variant] += 1
                result = Result(case, {}, {OURS: describe(error)})
            yield result


def sources(cases: Sequence[Case], target: devices.Target) -> set[str]:
    """The kernels that our side of the cases launches."""
    found: set[str] = set()
    for case in cases:
        with contextlib.suppress(Exception):  # it fails again when it is measured, and is reported then
            trial = case.trial(Inputs("meta"))
            with devices.rehearsal(target) as launched, torch.no_grad():
                trial.ours()
            found |= launched
    return found


def _compile(cases: Sequence[Case], jobs: int) -> None:
    slow = [case for case in cases if case.peers_compile]
    with _processes(min(jobs, _PEER_JOBS)) as pool:
        pending = [pool.submit(_call_peers, case) for case in slow]
        target = devices.target()
        try:
            batch.compile_all(sources(cases, target), target.arch, jobs, progress=sys.stderr.isatty())
        except RuntimeError as error:
            print(describe(error), file=sys.stderr)
        for future in tqdm(pending, "compiling the peers", leave=False, unit="case", disable=None):
            wait([future])


def _processes(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def _call_peers(case: Case) -> None:
    """Fills the peers' own disk caches."""
    with torch.no_grad():
        for call in case.trial(Inputs("cuda")).peers.values():
            with contextlib.suppress(Exception):
                call()
    torch.cuda.empty_cache()


class _Measurer:
    """The process that measures, which is replaced after a crash."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._start()

    def _start(self) -> None:
        self._pool = _processes(1)
        self._pid = self._pool.submit(_get_ready, self._device)

    def measure(self, case: Case) -> Result:
        future = self._pool.submit(_measure, case, self._device)
        try:
            if wait([future], _CASE_SECONDS).not_done:
                os.kill(self._pid.result(), signal.SIGKILL)
                raise TimeoutError(f"no result after {_CASE_SECONDS} s")
            return future.result()
        except Exception:
            self.close()
            self._start()
            raise

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


_timer = functools.cache(Timer)


def _get_ready(device: str) -> int:
    """Does the slow imports while the kernels are being compiled."""
    if device == "cuda":
        import cutlass.cute  # noqa: F401

        import cute_fp8.bench.trials  # noqa: F401
    _timer(device)
    return os.getpid()


def _measure(case: Case, device: str) -> Result:
    """Raises only if this process is of no more use."""
    try:
        result = _timer(device).measure(case)
    except Exception as error:
        result = Result(case, {}, {OURS: describe(error)})
    try:
        torch.rand(1, device=device).item()  # fails after a kernel's fault, and after a capture that broke off
    except RuntimeError as error:
        raise RuntimeError(result.problems or error) from None
    return result
