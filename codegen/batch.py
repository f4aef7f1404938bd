"""Compiles many kernels into the disk cache at once.

The DSL compiles one kernel at a time in a process, so several processes run this module. `multiprocessing` would do
the same, but would first run the user's script again in each of them.
"""

import contextlib
import json
import os
import sys
import threading
import traceback
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from subprocess import PIPE, Popen
from typing import Any

from tqdm import tqdm

from codegen import cache


def default_jobs() -> int:
    """One for each usable core, up to a number whose memory any machine with that many cores has."""
    return min(len(os.sched_getaffinity(0)), 16)


def compile_all(sources: Iterable[str], arch: str, jobs: int | None = None, progress: bool = True) -> int:
    """Compiles those that the cache lacks, and returns how many they were. One failure does not stop the others."""
    missing = [source for source in set(sources) if not cache.contains(source, arch)]
    with _Compilers(arch) as compilers:
        pool = ThreadPoolExecutor(default_jobs() if jobs is None else jobs)
        try:
            done = as_completed([pool.submit(compilers.compile, source) for source in missing])
            quiet = not (progress and missing)
            bar = tqdm(done, "compiling", len(missing), leave=False, unit="kernel", disable=quiet)
            failures = [reason for future in bar if (reason := future.result())]
        finally:
            pool.shutdown(cancel_futures=True)
    if failures:
        raise RuntimeError(f"{len(failures)} of {len(missing)} kernels were not cached. The first: {failures[0]}")
    return len(missing)


class _Compilers(contextlib.ExitStack):
    """A process for each thread, which takes a source and gives a reason for failing, or none, in lines of JSON."""

    def __init__(self, arch: str) -> None:
        super().__init__()
        self._command = [sys.executable, "-P", "-m", __name__, arch]
        self._processes: dict[int, Any] = {}

    def compile(self, source: str) -> str:
        process = self._processes.pop(threading.get_ident(), None) or self._start()
        print(json.dumps(source), file=process.stdin, flush=True)
        if not (answer := process.stdout.readline()):
            return f"the compiler ended with status {process.wait()}"
        self._processes[threading.get_ident()] = process
        return json.loads(answer)

    def _start(self) -> Any:
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        return self.enter_context(Popen(self._command, stdin=PIPE, stdout=PIPE, env=environment, text=True))


def _failure(source: str, arch: str) -> str:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            cache.store(source, arch)
    except OSError as error:
        return f"{error}; set CUTE_FP8_CACHE_DIR to a folder that can be written"
    except Exception:
        return traceback.format_exc()
    return ""


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(_failure(json.loads(line), sys.argv[1])), flush=True)
