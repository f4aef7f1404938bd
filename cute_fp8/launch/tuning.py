"""Times a call under each of the cost model's best configs."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from tqdm import tqdm

from codegen import backend
from codegen.config import Config
from codegen.problem import Problem
from cute_fp8 import devices
from cute_fp8.launch.binding import Binding

_CALLS_IN_A_GRAPH = 8
_ROUNDS = 7


def race(binding: Binding, args: Any, kwargs: Any, count: int) -> dict[Problem, Config]:
    """The fastest config for each of a call's launches. Tensors that the call writes are put back afterwards."""
    launches = [each for each in binding.launches if each.device.type == "cuda" and 0 not in each.extents[:3]]
    if not launches or binding.options.backend != "cute":
        raise ValueError(
            'autotune times kernels on a GPU, so it needs CUDA tensors that are not empty and backend="cute"'
        )
    if count < 1:
        raise ValueError(f"candidates must be at least 1, not {count}")
    device = launches[0].device
    winners: dict[Problem, Config] = {}
    with torch.cuda.device(device), torch.no_grad():
        saved = [(tensor, tensor.clone()) for tensor in binding.written()]
        try:
            for launch in launches:
                problem = binding.problem(launch, devices.target(device))
                configs = _candidates(problem, binding.options.config, count)
                progress = tqdm(configs, desc=f"Tuning {launch.program.name}", unit="config", leave=False)
                calls = [binding.unguarded({**winners, problem: config}, None) for config in progress]
                times = _times(calls, args, kwargs)
                winners[problem] = configs[times.index(min(times))]
        finally:
            for tensor, before in saved:
                tensor.copy_(before)
    return winners


def _candidates(problem: Problem, overrides: Config, count: int) -> list[Config]:
    """What an untuned call uses, and then the best configs that agree with the user's overrides."""
    ranked = backend.best_configs(problem, count if overrides == Config() else 32 * count)
    agreeing = [
        each for each in ranked if all(given in (None, own) for given, own in zip(overrides, each, strict=True))
    ]
    return list(dict.fromkeys([backend.specialize(problem, overrides).config, *agreeing]))[:count]


def _times(calls: list[Callable[..., Any]], args: Any, kwargs: Any) -> list[float]:
    """Median times, each with the same constant added.

    A model's weights are not in L2 when their turn comes, so other memory is read before each call. The graphs take
    turns, because a card slows down as it warms up.
    """
    other_memory = torch.zeros(torch.cuda.get_device_properties().L2_cache_size // 2, device="cuda")
    graphs: list[torch.cuda.CUDAGraph] = []
    for call in calls:
        other_memory.amax()
        call(*args, **kwargs)  # loads the kernel, which a capture must not do
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=graphs[0].pool() if graphs else None, capture_error_mode="thread_local"):
            for _ in range(_CALLS_IN_A_GRAPH):
                other_memory.amax()
                call(*args, **kwargs)
        graphs.append(graph)

    laps: list[list[float]] = [[] for _ in graphs]
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(_ROUNDS):
        for graph, times in zip(graphs, laps, strict=True):
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
    return list(map(statistics.median, laps))
