"""Results as text, as JSON and as a chart. A ratio is the best peer's time over ours."""

import json
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from cute_fp8.bench.case import COPY, OURS, Result

Key = TypeVar("Key")
_RANGES: dict[str, Callable[[int], bool]] = {
    "M <= 128": lambda m: m <= 128,
    "M >= 512": lambda m: m >= 512,
    "all": lambda m: True,
}


def _by(results: Iterable[Result], key: Callable[[Result], Key]) -> dict[Key, list[Result]]:
    groups: dict[Key, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups


def _row_name(result: Result) -> str:
    return f"{result.case.note} {'x'.join(map(str, result.case.shape))}".strip()


def summary(results: Sequence[Result]) -> dict[str, dict[str, float]]:
    """The geometric mean and the worst of the ratios, for each range of M that has some."""
    found = {}
    for name, holds in _RANGES.items():
        if ratios := [result.ratio for result in results if result.ratio and holds(result.case.shape[0])]:
            found[name] = {"mean": statistics.geometric_mean(ratios), "worst": min(ratios), "cases": len(ratios)}
    return found


def _cell(result: Result) -> str:
    times = result.microseconds
    if OURS not in times:
        return "FAILED"
    ratio = f"{result.ratio:.2f}x" if result.ratio else "    -"
    return f"{times[OURS]:.1f} {ratio}" + (f" {times[COPY] / times[OURS]:4.0%}" if COPY in times else "")


def _table(suite: str, results: Sequence[Result]) -> str:
    variants = _by(results, lambda result: result.case.variant)
    lines = [[suite, *variants]]
    for name, row in _by(results, _row_name).items():
        cells = {result.case.variant: _cell(result) for result in row}
        lines.append([name, *(cells.get(variant, "") for variant in variants)])
    for name in _RANGES:
        found = [summary(column).get(name) for column in variants.values()]
        if any(found):
            lines.append([f"{name}: mean, worst", *(f"{s['mean']:.2f}x {s['worst']:.2f}x" if s else "" for s in found)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)


def _problems(results: Sequence[Result]) -> list[str]:
    """Each of our failures' reasons once, and one line for each peer that is absent somewhere."""
    found: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        for name, reason in result.problems.items():
            found.setdefault((name, reason if name == OURS else result.case.suite), []).append(result)
    return [
        f"{'FAILED' if name == OURS else f'{name} is absent'} in {1 + len(others)} case(s), first "
        f"{first.case.suite} {first.case.variant} {_row_name(first)}: {first.problems[name]}"
        for (name, _), (first, *others) in found.items()
    ]


def text(results: Sequence[Result]) -> str:
    """A table for each suite, then what went wrong."""
    legend = "Each cell: our microseconds, and the best peer's time over ours (above 1x, ours is faster)."
    if any(COPY in result.microseconds for result in results):
        legend += "\nA percentage is our share of the speed of a plain copy."
    tables = [_table(*suite) for suite in _by(results, lambda result: result.case.suite).items()]
    return "\n\n".join([legend, *tables, "\n".join(_problems(results))]).rstrip()


def as_json(results: Sequence[Result], machine: dict[str, str]) -> str:
    def record(result: Result) -> dict[str, Any]:
        case = {name: getattr(result.case, name) for name in ("suite", "variant", "shape", "note")}
        return case | {name: getattr(result, name) for name in ("microseconds", "best_peer", "ratio", "problems")}

    columns = _by(results, lambda result: f"{result.case.suite} {result.case.variant}")
    summaries = {name: summary(column) for name, column in columns.items()}
    return json.dumps({"machine": machine, "summary": summaries, "cases": [record(r) for r in results]}, indent=1)


def draw(results: Sequence[Result], path: Path, title: str) -> None:
    """Saves a chart of ratio against M: a dot for each case, and a line through the geometric means."""
    from matplotlib.figure import Figure

    suites = _by((result for result in results if result.ratio), lambda result: result.case.suite)
    figure = Figure(figsize=(8, 4 * max(len(suites), 1)), layout="constrained")
    figure.suptitle(title)
    for position, (suite, members) in enumerate(suites.items(), 1):
        axes = figure.add_subplot(len(suites), 1, position, title=suite, xlabel="M", ylabel="best peer's time / ours")
        for variant, column in _by(members, lambda result: result.case.variant).items():
            means = {m: summary(at)["all"]["mean"] for m, at in sorted(_by(column, lambda r: r.case.shape[0]).items())}
            (line,) = axes.plot(list(means), list(means.values()), marker="o", label=variant)
            ms, ratios = zip(*((result.case.shape[0], result.ratio) for result in column), strict=True)
            axes.scatter(ms, ratios, s=10, alpha=0.35, color=line.get_color())
        axes.axhline(1, color="gray", linestyle="--", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_ylim(bottom=0)
        axes.legend()
    figure.savefig(path)
