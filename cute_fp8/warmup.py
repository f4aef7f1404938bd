"""Compiles kernels ahead of their first call.

The calls are rehearsed on meta tensors, so they choose the kernels that real calls will, with no GPU and no memory.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

import cute_fp8 as cf
from codegen import batch
from cute_fp8 import devices
from cute_fp8.scaled_tensor import ScaledTensor

_Work = tuple[int, Callable[[torch.Tensor], Any]]  # an input's width, and a call on that input
_TILE_EDGES = (
    *range(1, 16),
    *(edge + past for edge in range(16, 257, 8) for past in (0, 1)),
    *range(320, 4096, 64),
    *range(4096, 16385, 128),
    *(2**power for power in range(15, 31)),
)


class Precompiled(NamedTuple):
    kernels: int  # that the calls need
    compiled: int  # of those, the ones that the cache lacked


def precompile(
    weights: torch.nn.Module | ScaledTensor | Iterable[tuple[int, int] | ScaledTensor],
    *,
    scaling: Any = "row",
    m: int | Iterable[int] = range(1, 16385),
    dtype: torch.dtype = torch.bfloat16,
    bias: bool = False,
    weight_only: bool = False,
    arch: str | None = None,
    sm_count: int | None = None,
    jobs: int | None = None,
    progress: bool = True,
) -> Precompiled:
    """Fills the disk cache with the kernels that a converted model, or `linear` and `gemm` on some weights, will need.

    A weight is a ScaledTensor or an (N, K) shape. A shape stands for an E4M3 weight with `scaling`, or with each of a
    list of scalings. `m` is the inputs' number of rows, and `dtype` their type. `arch` and `sm_count` name the GPU:
    by default the current one, or an H100 where there is none.
    """
    target, sizes = devices.chosen_target(arch, sm_count), _sizes(m)
    with torch.no_grad():
        if isinstance(weights, torch.nn.Module):
            work = list(_layers(weights, set()))
        else:
            given = [weights] if isinstance(weights, ScaledTensor) else weights
            work = [_products(weight, dtype, bias, weight_only) for weight in _weights(given, scaling)]
        if not work:
            raise ValueError(
                "there is nothing to compile: give weights, or a model after `convert` or `load_checkpoint`"
            )
        with devices.rehearsal(target) as sources:
            for k, call in tqdm(work, "planning", leave=False, unit="weight", disable=not progress):
                for rows in sizes:
                    call(torch.empty(rows, k, dtype=dtype, device="meta"))
    return Precompiled(len(sources), batch.compile_all(sources, target.arch, jobs, progress))


def _sizes(m: int | Iterable[int]) -> list[int]:
    """The sizes to rehearse. The choice of kernel follows the number of tiles, so a long range can be sampled."""
    sizes = [m] if isinstance(m, int) else m if isinstance(m, range) else list(m)
    if isinstance(sizes, range) and len(sizes) > 256:
        sizes = [sizes[0], sizes[-1], *(size for size in _TILE_EDGES if size in sizes)]
    if not sizes or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(f"m must give one or more positive numbers of rows, not {m!r}")
    return sorted(set(sizes))


def _weights(given: Iterable[tuple[int, int] | ScaledTensor], scaling: Any) -> Iterator[ScaledTensor]:
    for weight in given:
        shape = tuple(weight.shape) if isinstance(weight, ScaledTensor) else weight
        if not (
            isinstance(shape, tuple | list) and len(shape) == 2 and all(isinstance(n, int) and n > 0 for n in shape)
        ):
            raise ValueError(f"weights must be a list of (N, K) shapes or ScaledTensors, but holds {shape!r}")
        if isinstance(weight, ScaledTensor):
            yield weight.to("meta")
            continue
        for one in scaling if isinstance(scaling, list) else [scaling]:
            scale_dtype = torch.float8_e8m0fnu if one == (1, 32) else torch.float32
            yield cf.quantize(torch.empty(shape, device="meta"), one, scale_dtype=scale_dtype)


def _products(weight: ScaledTensor, dtype: torch.dtype, has_bias: bool, weight_only: bool) -> _Work:
    n, k = weight.shape
    bias = torch.empty(n, dtype=dtype, device="meta") if has_bias else None
    scaling = weight.scaling if isinstance(weight.scaling, str) else (1, weight.scaling[1])
    scale_dtype = torch.float8_e8m0fnu if weight.scale.dtype == torch.float8_e8m0fnu else torch.float32

    def call(x: torch.Tensor) -> None:
        cf.linear(x, weight, bias, weight_only=weight_only)
        a = x if weight_only else cf.quantize(x, scaling, scale_dtype=scale_dtype)
        cf.gemm(a, weight.T, bias=bias, out_dtype=dtype)

    return k, call


def _layers(module: torch.nn.Module, seen: set[str]) -> Iterator[_Work]:
    """A copy on the meta device of each FP8 layer that is unlike those before it."""
    if not isinstance(module, cf.nn.Linear | cf.nn.GatedMLP | cf.nn.Experts):
        for child in module.children():
            yield from _layers(child, seen)
        return
    tensors = [*module.parameters(), *module.buffers()]
    description = repr((module, [(t.shape, t.stride(), t.dtype) for t in tensors]))
    if description not in seen:
        seen.add(description)
        stand_ins = {id(t): torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in tensors}
        width: Any = next(layer.in_features for layer in module.modules() if hasattr(layer, "in_features"))
        twin = copy.deepcopy(module, stand_ins).to("meta")
        yield width, functools.partial(_routed, twin) if isinstance(twin, cf.nn.Experts) else twin


def _routed(experts: torch.nn.Module, x: torch.Tensor) -> None:
    """Which experts a row goes to changes no kernel, but how many does."""
    shape = len(x), getattr(getattr(experts, "config", None), "num_experts_per_tok", 1)
    experts(x, x.new_empty(shape, dtype=torch.int64), x.new_empty(shape))
