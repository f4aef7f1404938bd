"""Time our kernels beside torch's and, if it is installed, DeepGEMM's."""

import argparse
import importlib.util
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch

from cute_fp8.bench import report, runner, suites
from cute_fp8.bench.case import OURS, Case, Result
from cute_fp8.cli import arguments, info

Suites = Mapping[str, Callable[[suites.Shapes], Iterable[Case]]]
_MOST_RANDOM_SHAPES = 10_000


def add_arguments(parser: argparse.ArgumentParser, known: Suites = suites.SUITES, default: str = "gemm") -> None:
    parser.set_defaults(known=known)
    add = parser.add_argument
    add("suites", nargs="*", default=[default], metavar="SUITE", help=f"{', '.join(known)} or all (default: {default})")
    add("--shapes", nargs="+", action="extend", type=arguments.shape("MNK"), metavar="MxNxK", help="your own shapes")
    add("--random", type=arguments.positive, metavar="COUNT", help="that many random shapes")
    add("--seed", type=int, default=0, help="of the random shapes")
    add("--m", nargs="+", action="extend", type=arguments.positive, help="only the cases with these M")
    add("--only", nargs="+", action="extend", metavar="VARIANT", help="only these columns, such as row or block")
    add("--json", type=arguments.output_file, metavar="FILE", help="save every library's times")
    add("--chart", type=arguments.output_file, metavar="FILE", help="draw the ratios against M, as .svg, .png or .pdf")
    arguments.add_jobs(parser)


def _refuse_unknown(kind: str, given: Iterable[str], known: Iterable[str]) -> None:
    known = dict.fromkeys(known)
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"there is no {kind} {unknown[0]!r}; choose from {', '.join(known)}")


def select(options: argparse.Namespace) -> list[Case]:
    _refuse_unknown("suite", options.suites, [*options.known, "all"])
    names = options.known if "all" in options.suites else dict.fromkeys(options.suites)
    if (options.random or 0) > _MOST_RANDOM_SHAPES:
        raise ValueError(f"--random takes at most {_MOST_RANDOM_SHAPES} shapes")
    shapes = list(dict.fromkeys([*(options.shapes or ()), *suites.random_shapes(options.random or 0, options.seed)]))
    cases = [case for name in names for case in options.known[name](shapes or None)]
    if options.only:
        _refuse_unknown("variant", options.only, (case.variant for case in cases))
        cases = [case for case in cases if case.variant in options.only]
    if options.m:
        _refuse_unknown("case with M =", map(str, options.m), (str(case.shape[0]) for case in cases))
        cases = [case for case in cases if case.shape[0] in options.m]
    return cases


def _check_chart(path: Path) -> None:
    if path.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise ValueError(f"--chart takes a .svg, .png or .pdf file, not {path}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("--chart needs matplotlib: pip install matplotlib")


def run(options: argparse.Namespace) -> int:
    cases = select(options)
    if options.chart:
        _check_chart(options.chart)
    if not torch.cuda.is_available():
        raise RuntimeError("the benchmark needs a CUDA GPU; `cute-fp8 demo` runs without one")
    machine = info.machine()
    print(", ".join(f"{name} {value}" for name, value in machine.items()), flush=True)
    results: list[Result] = []
    try:
        for result in runner.run(cases, jobs=options.jobs):
            results.append(result)
            if options.json:  # each time, so that a run that is killed keeps its results
                options.json.write_text(report.as_json(results, machine))
    finally:
        print(report.text(results), flush=True)
    if options.chart:
        report.draw(results, options.chart, torch.cuda.get_device_name())
    return 1 if any(OURS in result.problems for result in results) else 0
