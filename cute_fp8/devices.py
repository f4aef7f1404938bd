"""What a GPU can do, and the cheapest ways to allocate and launch on it."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from codegen import settings
from codegen.problem import Target
from cute_fp8.dtypes import to_dtype
from mma_support import Atom, architecture

Device = torch.device | str | int | None


def _no_cuda(*_: Any) -> Any:
    raise RuntimeError("this build of torch has no CUDA support")


# Torch's own functions with no Python around them: the public spellings cost microseconds of every call.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", _no_cuda)
raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _no_cuda)
# Takes (size, stride, dtype), the first two as tuples, and allocates on the current device.
empty_strided_cuda: Callable[..., torch.Tensor] = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", _no_cuda)


def empty_strided(
    size: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """`torch.empty_strided`, by the cheap route if `device` is the current GPU."""
    if device.type == "cuda" and device.index == current_device():
        return empty_strided_cuda(size, stride, dtype)
    return torch.empty_strided(size, stride, dtype=dtype, device=device)


def software_fp8(arch: str) -> bool:
    """Whether kernels for `arch` convert FP8 by bit arithmetic."""
    return not architecture(arch).has_fp8 or settings.software_fp8()


def named_target(arch: str, sm_count: int | None = None) -> Target:
    """The target for an architecture's name, which needs no GPU. `sm_count` defaults to a common card's."""
    gpu = architecture(arch)
    return Target(gpu.name, sm_count or gpu.sm_count, settings.family(), software_fp8(arch), settings.imitated_atoms())


def target(device: Device = None) -> Target:
    """The target of a CUDA device, by default the current one."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return _target(torch.cuda.current_device() if index is None else index)


@functools.cache
def _target(index: int) -> Target:
    gpu = torch.cuda.get_device_properties(index)
    return named_target(f"sm_{gpu.major}{gpu.minor}", gpu.multi_processor_count)


def chosen_target(arch: str | None = None, sm_count: int | None = None) -> Target:
    """The target that a user names, or else the current GPU's, or else an H100's."""
    if arch is None and torch.cuda.is_available():
        return target()._replace(sm_count=sm_count or target().sm_count)
    return named_target(arch or "sm_90a", sm_count)


def is_fp8_accelerated(device: Device = None) -> bool:
    """Whether the device, by default the current GPU, has FP8 tensor cores. False where there is no GPU."""
    if not torch.cuda.is_available() or torch.version.hip:
        return False
    if isinstance(device, str | torch.device) and torch.device(device).type != "cuda":
        return False
    return torch.cuda.get_device_capability(device) >= (8, 9)


def mma_atom(a: torch.dtype, b: torch.dtype, arch: str | None = None) -> Atom:
    """The tensor-core instruction that multiplies these types. A notebook draws its layout."""
    return chosen_target(arch).atom(to_dtype(a), to_dtype(b))


_rehearsal: contextvars.ContextVar[tuple[Target, set[str]] | None] = contextvars.ContextVar("rehearsal", default=None)


@contextlib.contextmanager
def rehearsal(gpu: Target) -> Iterator[set[str]]:
    """Collects the sources of the kernels that calls on meta tensors would launch if the tensors were on `gpu`."""
    sources: set[str] = set()
    token = _rehearsal.set((gpu, sources))
    try:
        yield sources
    finally:
        _rehearsal.reset(token)


def family(device: torch.device) -> str | None:
    """The family of the kernels that tensors on `device` run, or that meta tensors rehearse."""
    rehearsed = _rehearsal.get() if device.type == "meta" else None
    gpu = target(device) if device.type == "cuda" else rehearsed and rehearsed[0]
    return (gpu.family or architecture(gpu.arch).families[0]) if gpu else None


def rehearse(source_for: Callable[[Target], str]) -> None:
    """Takes the place of a launch on meta tensors. Outside a `rehearsal` it does nothing."""
    if current := _rehearsal.get():
        gpu, sources = current
        sources.add(source_for(gpu))
