"""When a call reuses a trace, when it must not, and how it launches."""

import copy
import dataclasses
import functools
import gc
import math
import subprocess
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from reference import assert_close, assert_product, product, random_data

import cute_fp8 as cf
import cute_fp8.language as cl
from cute_fp8 import decorator, devices

GAIN = 2.0


def apply(x, function, *extra):
    out = torch.empty_like(x)
    for i, j in cl.tile(x.shape):
        out[i, j] = function(x[i, j], j, *extra)
    return out


def accumulate(x, w, out):
    for i, j in cl.tile(out.shape):
        acc = cl.zeros([i, j])
        for k in cl.tile(x.size(1)):
            acc += x[i, k] @ w[k, j]
        out[i, j] += acc
    return out


def product_inputs(device, m=70):
    return random_data((m, 512), device=device), random_data((256, 512), device=device).T


@pytest.fixture
def programs(monkeypatch):
    """The program of each trace that is made."""
    made, trace = [], decorator.Kernel.trace

    def spy(*args):
        binding = trace(*args)
        made.append(binding.launches[0].program)
        return binding

    monkeypatch.setattr(decorator.Kernel, "trace", spy)
    return made


def test_new_floats_and_captured_tensors_need_no_trace(programs, device):
    kernel, x = cf.kernel(apply), torch.randn(4, 32, device=device)
    for alpha in (0.0, 1.0, -2.5, 3.0):
        bias = torch.randn(32, device=device)
        out = kernel(x, lambda v, j, a, bias=bias: torch.clamp(v, min=-abs(a)) * (1 - a / 2) + bias[j], alpha)
        torch.testing.assert_close(out, x.clamp(min=-abs(alpha)) * (1 - alpha / 2) + bias)
    assert len(programs) == 1


def test_what_python_learns_about_a_float_is_checked(programs):
    def function(v, j, alpha):
        assert isinstance(alpha, float)
        return v * math.sqrt(alpha) if alpha > 2 else v + alpha

    kernel, x = cf.kernel(apply), torch.ones(1, 1)
    bound = kernel.bind(x, function, 0.25)
    for call in (kernel, bound):
        assert [call(x, function, alpha).item() for alpha in (0.5, 1.5, 4.0, 9.0)] == [1.5, 2.5, 2, 3]
    assert (len(programs), len(set(programs))) == (4, 2)


@dataclasses.dataclass(slots=True)
class Settings:
    gain: float

    @property
    def doubled(self):
        return self.gain * 2


class Gain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(2.0))

    def scale(self, v, j):
        return v * self.weight


def test_no_change_gives_a_stale_result(monkeypatch):
    kernel, x = cf.kernel(apply), torch.ones(1, 1)
    cell, table, settings, array, layer = 2.0, {"gain": [2.0]}, Settings(1.0), np.array([2.0]), Gain()
    module, holder = types.ModuleType("settings_of_a_user"), type("Holder", (), {"gain": 2.0})
    module.gain = 2.0
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def helper(v):
        return v * GAIN

    def importer(v, j):
        from settings_of_a_user import gain

        return v * gain

    functions = [
        lambda v, j: v * GAIN,
        lambda v, j: helper(v),
        lambda v, j: v * cell,
        lambda v, j: v * table["gain"][0],
        lambda v, j: v * settings.doubled,
        lambda v, j: array[0] * v,
        lambda v, j: v * module.gain,
        lambda v, j: v * holder.gain,
        lambda v, j: v * holder().gain,
        functools.partial(lambda s, v, j: v * 2 * s.gain, settings),
        torch.no_grad()(lambda v, j: v * GAIN),
        layer.scale,
        importer,
    ]
    assert [kernel(x, function).item() for function in functions] == [2] * len(functions)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    cell = table["gain"][0] = array[0] = module.gain = holder.gain = 3.0
    settings.gain, layer.weight = 1.5, torch.nn.Parameter(torch.tensor(3.0))
    assert [kernel(x, function).item() for function in functions] == [3] * len(functions)


def test_a_lambda_depends_only_on_what_it_reads_of_a_model(programs):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(2000)))
    model.bias, model.activation = torch.nn.Parameter(torch.ones(2)), torch.nn.LeakyReLU()
    kernel, x = cf.kernel(apply), torch.full((1, 2), -3.0)
    for model.activation.negative_slope in (0.5, 0.5, 0.25):
        out = kernel(x, lambda v, j: model.activation(v + model.bias[j]))
        assert (out == -2 * model.activation.negative_slope).all()
    assert len(programs) == 2


def test_one_tensor_passed_twice_is_not_remembered_as_one():
    kernel, (x, y) = cf.kernel(apply), torch.randn(2, 1, 8)
    function = lambda v, j, other: v - other[0, j]  # noqa: E731
    for call in (kernel, kernel.bind(x, function, x)):
        assert torch.equal(call(x, function, x), x - x) and torch.equal(call(x, function, y), x - y)


def test_sizes_do_not_change_the_program_and_the_cache_is_bounded(programs, monkeypatch):
    monkeypatch.setattr(decorator, "_MAX_KEYS", 3)
    kernel, function = cf.kernel(apply), lambda v, j, n: v / n + (j.index < n - 3)
    for n in (5, 6, 7, 8, 8, 5):
        x = torch.randn(n - 4, n)
        torch.testing.assert_close(kernel(x, function, n), x / n + (torch.arange(n) < n - 3))
    assert (len(programs), len(set(programs))) == (5, 1)


def test_a_kernel_keeps_no_tensor_alive():
    kernel, x, bias = cf.kernel(apply), torch.ones(2, 4), torch.ones(4)
    references = [weakref.ref(each) for each in (x, bias, kernel(x.T.T, lambda v, j, bias=bias: v + bias[j]))]
    gc.disable()
    try:
        del x, bias
        assert [each() for each in references] == [None] * 3
    finally:
        gc.enable()
    assert copy.deepcopy(kernel) is kernel


def test_eight_threads_and_inference_mode(device):
    kernel = cf.kernel(accumulate)

    def work(m):
        x, w = product_inputs(device, m)
        with torch.inference_mode(m % 2 == 0):
            assert_product(kernel(x, w, torch.zeros(m, 256, device=device)), x, w)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, list(range(65, 73)) * 2))


def test_no_source_file_is_needed():
    code = """
import torch, cute_fp8 as cf, cute_fp8.language as cl
@cf.kernel
def größe(x):
    for i in cl.tile(3): x[i] = i.index * 2
    return x
print(größe(torch.empty(3)).tolist())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.strip() == "[0.0, 2.0, 4.0]", done.stderr


def test_a_rehearsal_and_a_config_reach_the_source():
    args = *product_inputs("meta"), torch.empty(70, 256, device="meta")
    kernel, target = cf.kernel(accumulate), devices.named_target("sm_90a")
    for _ in range(2):
        with devices.rehearsal(target) as sources:
            kernel(*args)
        assert sources == {kernel.source(*args, arch="sm_90a")}
    [launchable] = kernel.with_options(config=cf.Config(stages=3)).launchables(*args, target=target)
    assert launchable.config.stages == 3


@pytest.mark.gpu
def test_a_graph_replays_with_new_data_on_another_stream():
    kernel, (x, w), out = cf.kernel(accumulate), product_inputs("cuda"), torch.zeros(70, 256, device="cuda")
    kernel(x, w, out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel(x, w, kernel(x, w, out.zero_()))
    x.copy_(random_data(x.shape, device="cuda"))
    graph.replay()
    assert_close(out, *(2 * each for each in product(x, w)))


@pytest.mark.gpu
def test_autotune_changes_no_argument_and_keeps_its_winner():
    kernel, (x, w), out = cf.kernel(accumulate), product_inputs("cuda"), torch.zeros(70, 256, device="cuda")
    winner = kernel.autotune(x, w, out, candidates=3)
    assert not out.any()
    assert kernel.launchables(x, w, out, target=devices.target())[0].config == winner
    assert_product(kernel(x, w, out), x, w)
