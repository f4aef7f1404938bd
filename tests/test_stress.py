"""A small run of stress.py, and that it sees the faults that it looks for."""

import os
import time

import pytest
import stress
import stress_cases
import stress_launches
import torch
from stress_workers import Lost, Worker

import cute_fp8 as cf


def test_random_cases(device, capsys):
    kernels = 3 if device.type == "cuda" else 60
    options = f"cases --cases {2 * kernels} --each 2 --largest 200 --jobs 1 --timeout 120 --device {device.type}"
    assert stress.main(options.split()) == 0
    assert f"{2 * kernels} cases right" in capsys.readouterr().out


def test_mixed_launches(device):
    launches = 2000 if device.type == "cuda" else 20
    assert "no wrong element" in stress_launches.soak(launches, 0, device.type, ["linear", "quantize"])


def test_a_wrong_element_and_a_stray_write_are_seen():
    case = stress_cases.draw(0, 0, 0, 100, "cpu")
    case.launch()
    case.buffer[-1] = 0
    with pytest.raises(AssertionError, match="1 elements outside"):
        case.check()
    case.launch()
    case.out[-1, -1] = torch.nan
    with pytest.raises(AssertionError, match=r"1 of \d+ elements are wrong"):
        case.check()


def test_a_result_that_changes_is_seen(monkeypatch):
    calls, linear = iter(range(100)), cf.linear
    monkeypatch.setattr(cf, "linear", lambda x, weight: linear(x, weight) * (next(calls) != 6))
    with pytest.raises(AssertionError, match=r"wrong elements.*linear"):
        stress_launches.soak(5, 0, "cpu", ["linear"])


def test_a_worker_outlives_a_crash_and_a_hang():
    worker = Worker()
    with pytest.raises(Lost, match="status 3"):
        worker.call(60, os._exit, 3)
    with pytest.raises(Lost, match="hung"):
        worker.call(0.1, time.sleep, 60)


def test_compiling_foresees_the_kernels_of_the_variants(monkeypatch):
    found = []
    monkeypatch.setattr(stress.batch, "compile_all", lambda sources, *_: found.extend(sources))
    assert stress.main(["variants", "--compile"]) == 0
    assert len(found) > len(stress_cases.VARIANTS)
