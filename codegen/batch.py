"""Compiles many kernels into the disk cache at once.

The DSL compiles one kernel at a time in a process, so each gets a process that runs this module. `multiprocessing`
would do the same, but would first run the user's script again in each of them.
"""

import os
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed

from tqdm.auto import tqdm

from codegen import cache


def default_jobs() -> int:
    """One for each usable core, up to a number whose memory any machine with that many cores has."""
    return min(len(os.sched_getaffinity(0)), 16)


def compile_all(sources: Iterable[str], arch: str, jobs: int | None = None, progress: bool = True) -> int:
    """Compiles those that the cache lacks, and returns how many they were. One failure does not stop the others."""
    missing = [source for source in set(sources) if not cache.contains(source, arch)]
    pool = ThreadPoolExecutor(default_jobs() if jobs is None else jobs)
    try:
        done = as_completed([pool.submit(_compile_apart, source, arch) for source in missing])
        bar = tqdm(done, "compiling", len(missing), leave=False, unit="kernel", disable=not (progress and missing))
        failures = [process for future in bar if (process := future.result()).returncode]
    finally:
        pool.shutdown(cancel_futures=True)
    if failures:
        reason = failures[0].stderr.strip() or f"the compiler ended with status {failures[0].returncode}"
        raise RuntimeError(f"{len(failures)} of {len(missing)} kernels were not cached. The first: {reason}")
    return len(missing)


def _compile_apart(source: str, arch: str) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", __name__, arch]
    return subprocess.run(command, input=source, env=environment, capture_output=True, encoding="utf-8")


if __name__ == "__main__":
    try:
        cache.store(sys.stdin.buffer.read().decode(), sys.argv[1])
    except OSError as error:
        sys.exit(f"{error}; set CUTE_FP8_CACHE_DIR to a folder that can be written")
