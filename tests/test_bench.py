"""The benchmark's checks, its recovery from crashes, and its report. No test here asserts a speed."""

import argparse
import json
import os
import runpy
import time
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import pytest
import reference
import torch

from cute_fp8 import devices
from cute_fp8.bench import peers, report, runner, suites, trials
from cute_fp8.bench.case import BLOCK, OURS, Case, Inputs, Result, Trial, real
from cute_fp8.bench.timing import Timer
from cute_fp8.cli import bench

SMALL = [(128, 256, 256)]
FUSED = runpy.run_path(str(Path(__file__).parent.parent / "benchmarks" / "fused.py"))["SUITES"]
ALL_SUITES = suites.SUITES | {f"fused {name}": suite for name, suite in FUSED.items()}


def select(*argv):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    return bench.select(parser.parse_args(argv))


def doubling(inputs, m, k, ours=lambda x: x * 2):
    x = inputs.normal(m, k)

    def refuses():
        raise RuntimeError("M must be a multiple of 4")

    def wrong_in_its_last_row():
        return torch.cat([x[:-1] * 2, x[-1:]])

    theirs = {"right": lambda: x + x, "wrong": wrong_in_its_last_row, "refuses": refuses}
    return Trial(partial(ours, x), theirs, lambda rows: 2 * real(x, rows))


def crash(x):
    os._exit(1)


def hang(x):
    time.sleep(600)


def test_only_right_results_are_timed(device):
    timer = Timer(device)
    for eager in (False, False, True):
        result = timer.measure(Case("suite", "variant", (1001, 4096), doubling, eager=eager))
        assert set(result.microseconds) == {OURS, "right"}
        assert result.ratio == result.microseconds["right"] / result.microseconds[OURS] > 0
        assert "wrong result" in result.problems["wrong"]
        assert "multiple of 4" in result.problems["refuses"]


def test_a_crash_or_a_hang_costs_only_its_own_case(monkeypatch):
    good = Case("suite", "good", (8, 8), doubling)
    crashes, hangs = (good._replace(variant=f.__name__, setup=partial(doubling, ours=f)) for f in (crash, hang))
    monkeypatch.setattr(runner, "_MOST_CRASHES", 1)
    results = runner.run([crashes, crashes, good, hangs], "cpu")
    assert "terminated" in next(results).problems[OURS]
    assert "not run" in next(results).problems[OURS]
    assert next(results).ratio
    monkeypatch.setattr(runner, "_CASE_SECONDS", 0.5)
    assert "no result after" in next(results).problems[OURS]
    results.close()


@pytest.mark.parametrize("scaling", ["tensor", "row", (1, 128), BLOCK, (1, 32)], ids=str)
def test_the_oracle_agrees_with_the_tests(scaling):
    x, rows = Inputs("cpu").scaled((131, 300), scaling), torch.tensor([0, 127, 130])
    assert torch.equal(real(x, rows), reference.real(x)[rows])


@pytest.mark.parametrize("suite", ALL_SUITES)
def test_our_side_of_each_suite_is_right_and_can_be_compiled_ahead(suite, monkeypatch):
    monkeypatch.setattr(peers, "compiled", lambda function: function)
    for case in ALL_SUITES[suite](SMALL):
        trial, rows = case.trial(Inputs("cpu")), torch.arange(0, 128, 9)
        exact = trial.exact(rows)
        for call in trial.calls().values() if suite in ("quantize", "mixed", "fused gemm") else [trial.ours]:
            if call is not trial.copy:
                assert (real(call(), rows) - exact).norm() < trial.tolerance * exact.norm(), case
        assert runner.sources([case], devices.named_target("sm_90a")), case


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", ["tensor", "row"])
def test_a_product_is_timed_beside_torchs(scaling):
    result = Timer().measure(Case("gemm", scaling, (64, 1024, 1024), partial(trials.gemm, scaling=scaling)))
    assert OURS in result.microseconds, result.problems
    if torch.cuda.get_device_capability() == (9, 0):
        assert result.best_peer == "torch", result.problems


def test_selection():
    assert len(select()) == 37 * 5
    assert {(c.variant, c.shape[0]) for c in select("--only", "row", "--m", "1", "16")} == {("row", 1), ("row", 16)}
    assert {c.suite for c in select("all", "--shapes", "8x128x256")} == set(suites.SUITES)
    first, again, other = ([c.shape for c in select("--random", "40", "--seed", seed)] for seed in "001")
    assert first == again != other
    assert all(1 <= m <= 8192 and n % 128 == k % 128 == 0 for m, n, k in first)
    for argv in (["gem"], ["--only", "rows"], ["--m", "7"]):
        with pytest.raises(ValueError, match="choose from"):
            select(*argv)


def test_report(tmp_path):
    def result(m, times, problems=None):
        return Result(Case("gemm", "row", (m, 8, 8), doubling), times, problems or {})

    results = [
        result(1, {OURS: 1, "torch": 9, "DeepGEMM": 8}),
        result(128, {OURS: 2, "torch": 1}, {"DeepGEMM": "no nvcc"}),
        result(512, {OURS: 2}, {"torch": "refused"}),
        result(4096, {"torch": 5}, {OURS: "wrong result"}),
    ]
    text = " ".join(report.text(results).split())
    for expected in ("1x8x8 1.0 8.00x", "512x8x8 2.0 -", "4096x8x8 FAILED", "M <= 128: mean, worst 2.00x 0.50x"):
        assert expected in text
    assert all(reason in text for reason in ("no nvcc", "refused", "wrong result"))
    saved = json.loads(report.as_json(results, {"gpu": "a card"}))
    assert saved["summary"]["gemm row"]["all"] == pytest.approx({"mean": 2, "worst": 0.5, "cases": 2})
    assert [case["best_peer"] for case in saved["cases"]] == ["DeepGEMM", "torch", None, "torch"]
    report.draw(results, tmp_path / "chart.svg", "a card")
    assert ElementTree.parse(tmp_path / "chart.svg").getroot().tag.endswith("svg")
