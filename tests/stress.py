"""Stresses the kernels, on the GPU if there is one. Run it as a script; `--help` lists the parts."""

import argparse
import functools
import itertools
import os
import queue
import random
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import stress_cases
import stress_launches
import torch
from reference import E8M0
from stress_cases import BF16, VARIANTS, Case, Sizes
from stress_workers import Lost, Worker

import cute_fp8 as cf
from codegen import batch
from cute_fp8 import devices
from cute_fp8.quantization import quantize_with_transpose

_MOST_LOST = 6  # processes; each costs many seconds
_MOST_FAILURES = 2  # of one kernel
_RAGGED = [Sizes(3, 282, 17, 3), Sizes(133, 130, 1368, 3), Sizes(290, 410, 400, 5)]
_CONVERSIONS = {
    "tensor scale": functools.partial(cf.quantize, scaling="tensor"),
    "row scales, and back": lambda x: cf.quantize(x, "row").dequantize(BF16),
    "column scales": functools.partial(cf.quantize, scaling="column"),
    "1 x 128 scales": functools.partial(cf.quantize, scaling=(1, 128)),
    "MXFP8 scales": functools.partial(cf.quantize, scaling=(1, 32), scale_dtype=E8M0),
    "128 x 128 scales, and transposed": functools.partial(quantize_with_transpose, scaling=(128, 128)),
    "cast": functools.partial(cf.cast, dtype=torch.float8_e5m2),
}


def _describe(error):
    return str(error) if isinstance(error, AssertionError) else traceback.format_exc(limit=-3)[-1500:]


def _cases(options):
    """Each one's kernel, and its number among that kernel's cases."""
    return [options.case] if options.case else [divmod(i, options.each) for i in range(options.cases)]


def _try_case(options, recipe, number):
    """What went wrong, if anything."""
    case = "while drawing the case"
    try:
        case = stress_cases.draw(options.seed, recipe, number, options.largest, options.device)
        case.launch()
        case.check()
    except Exception as error:
        return f"{_describe(error)}\n{case}"
    return None


def _try_job(options, name):
    try:
        stress_launches.checked(name, options.device)
    except Exception as error:
        return _describe(error)
    return None


def _try_soak(options, names):
    try:
        print(stress_launches.soak(options.launches, options.seed, options.device, names), flush=True)
    except Exception as error:
        return _describe(error)
    return None


class _Run:
    """Groups of calls, each of which one worker makes, since they share a kernel."""

    def __init__(self, options):
        self.options, self.groups = options, queue.SimpleQueue()
        self.passed, self.failed, self.lost = [], [], []

    def serve(self, worker):
        while len(self.lost) < _MOST_LOST:
            try:
                group = self.groups.get_nowait()
            except queue.Empty:
                return
            failures = 0
            for each in group:
                failures += not self.call(worker, *each)
                if failures == _MOST_FAILURES or not worker.running:
                    break

    def call(self, worker, again, function, *args, seconds=None):
        """Whether it passed. `again` is the options that repeat the call."""
        options = self.options
        try:
            failure = worker.call(seconds or options.timeout, function, options, *args)
        except Lost as error:
            failure = str(error)
            self.lost.append(again)
        (self.failed if failure else self.passed).append((function, *args))
        if failure:
            settings = "".join(f"{name}={os.environ[name]} " for name in os.environ if name.startswith("CUTE_FP8_"))
            command = f"{settings}python tests/stress.py {again} --seed {options.seed} --largest {options.largest}"
            if function is _try_case and not worker.running:
                failure += f"\n{stress_cases.draw(options.seed, *args, options.largest, 'meta')}"
            print(f"FAILED {command}\n{failure}\n", flush=True)
        return not failure


def stress(options):
    """The random cases and the launches. Returns the number of failures."""
    run, start = _Run(options), time.monotonic()
    launches = f"launches --launches {options.launches}"
    if options.part != "cases":  # checks the jobs, and so compiles their kernels, side by side
        for name in stress_launches.JOBS:
            run.groups.put([(launches, _try_job, name)])
    if options.part != "launches":
        cases = _cases(options)
        for _, group in itertools.groupby(cases, lambda case: case[0]):
            run.groups.put([(f"cases --case {r} {c}", _try_case, r, c) for r, c in group])
    workers = [Worker() for _ in range(min(options.jobs, run.groups.qsize()))]
    try:
        with ThreadPoolExecutor(len(workers)) as pool:
            list(pool.map(run.serve, workers))
        if options.part != "launches":
            right, wrong = (sum(call[0] is _try_case for call in calls) for calls in (run.passed, run.failed))
            unrun = len(cases) - right - wrong
            print(f"{right} cases right, {wrong} wrong, {unrun} not run; {time.monotonic() - start:.0f} s", flush=True)
        if names := [name for name in stress_launches.JOBS if (_try_job, name) in run.passed]:
            run.call(workers[0], launches, _try_soak, names, seconds=options.timeout + options.launches // 5000)
    finally:
        with ThreadPoolExecutor(len(workers)) as pool:
            list(pool.map(Worker.close, workers))
    print(f"{len(run.failed)} failures on {options.device} in {time.monotonic() - start:.0f} s")
    return len(run.failed)


def _variants(options, device):
    """Launches each kind of kernel on ragged sizes, and no kernel of torch's. Yields their names as they start."""
    for number, name in enumerate(VARIANTS):
        yield name
        recipe = stress_cases.recipe_of(options.seed, number, options.largest)
        for sizes in _RAGGED:
            Case(recipe, sizes, random.Random(0), device, tight=True).launch()
    for name, function in _CONVERSIONS.items():
        yield name
        for shape in [(3, 17), (133, 1368)]:
            function(torch.randn(shape).to(BF16).to(device))


def tour(options):
    """Checking is left to a sanitizer."""
    wait = torch.cuda.synchronize if options.device == "cuda" else lambda: None
    for name in _variants(options, options.device):
        wait()
        print(name, flush=True)
    wait()
    return 0


def compile_only(options):
    target = devices.chosen_target()
    with devices.rehearsal(target) as sources:
        if options.part == "variants":
            list(_variants(options, "meta"))
        else:
            for case in _cases(options):
                stress_cases.draw(options.seed, *case, options.largest, "meta").launch()
    print(f"{len(sources)} kernels, {batch.compile_all(sources, target.arch, options.jobs, False)} of them new")
    return 0


def main(argv=None):
    parser = argparse.ArgumentParser(description="Stresses the kernels.")
    add = parser.add_argument
    add(
        "part",
        nargs="?",
        default="both",
        choices=["both", "cases", "launches", "variants"],
        help="random cases against FP64; mixed launches on two streams; both; or each kernel variant, for a sanitizer",
    )
    add("--cases", type=int, default=2000, help="how many random cases")
    add("--each", type=int, default=16, help="how many of them share a kernel")
    add("--case", type=int, nargs=2, metavar=("KERNEL", "CASE"), help="runs only this one")
    add("--largest", type=int, default=3000, help="about the largest M, N or K")
    add("--launches", type=int, default=100_000, help="how many mixed launches")
    add("--seed", type=int, default=0)
    add("--jobs", type=int, default=batch.default_jobs(), help="processes")
    add("--timeout", type=int, default=45, help="seconds after which a case, with its compiles, counts as a hang")
    add("--compile", action="store_true", help="only fills the cache, for cases or variants; needs no GPU")
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)
    if options.compile and options.part not in ("cases", "variants"):
        parser.error("--compile goes with cases or variants")
    run = compile_only if options.compile else tour if options.part == "variants" else stress
    return int(run(options) > 0)


if __name__ == "__main__":
    sys.exit(main())
