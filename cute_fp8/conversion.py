"""Allocates the outputs of a cast, a quantization or a copy, and launches its kernels."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from codegen import cache
from codegen.formats.passes import Passes, Result, Shape, Source, View, dense_strides, swapped
from codegen.formats.tiling import kernel_source
from cute_fp8 import devices, overlap
from cute_fp8.rounding import format_of

Facts = tuple[Shape, Shape, torch.dtype, torch.device, bool]

PLANS_KEPT = 4096  # for each kind of call


class Allocation(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: torch.dtype

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


def facts(x: torch.Tensor) -> Facts:
    """All that a plan depends on: the shape, strides, dtype and device, and whether the address is aligned."""
    return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16 == 0


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    if not torch.compiler.is_compiling() and value.layout != torch.strided:  # a traced backward cannot ask
        raise TypeError(f"{name} must be a dense tensor, not {value.layout}")


def k_major(shape: Shape, dtype: torch.dtype, along_rows: bool = False) -> Allocation:
    """Lines along the last axis, or the one before it, that each start on a multiple of 16 bytes."""
    if len(shape) < 2:
        return Allocation(tuple(shape), (1,) * len(shape), dtype)
    *outer, line = swapped(shape) if along_rows else shape
    unit = 16 // dtype.itemsize
    strides = dense_strides([torch.sym_max(size, 1) for size in (*outer, (line + unit - 1) // unit * unit)])
    strides = (*(torch.sym_max(stride, unit) for stride in strides[:-1]), 1)
    return Allocation(tuple(shape), swapped(strides) if along_rows else strides, dtype)


def as_matrix(values: Sequence[int], filler: int) -> Shape:
    """The sizes or strides of a tensor, with at least two axes."""
    return (*[filler] * (2 - len(values)), *values)


class Conversion:
    """A planned conversion of tensors that are not on the CPU. Calling it with the inputs gives the outputs.

    The slots of its views count the inputs, the source first, and then the outputs.
    """

    def __init__(
        self, x: Facts, inputs: int, outputs: Sequence[Allocation], results: Sequence[Result], seed: View | None = None
    ) -> None:
        shape, strides, dtype, self._device, aligned = x
        if self._device.type not in ("cuda", "meta"):
            raise ValueError(f"tensors must be on the CPU or a CUDA GPU, not on {self._device}")
        self._index = self._device.index
        self._outputs = len(outputs)
        self._launches, scratch = [], []
        if 0 not in shape:
            source = Source(as_matrix(shape, 1), format_of(dtype), View(0, as_matrix(strides, 0)), aligned)
            passes = Passes(source, results, seed, inputs + len(outputs))
            self._launches, scratch = passes.launches, passes.scratch
        self._allocations = [*outputs, *(Allocation((size,), (1,), torch.float32) for size in scratch)]
        if self._device.type == "cuda":
            data_slots = {result.views[0].slot - inputs for result in results}
            self._allocators = [_allocator(a, i in data_slots) for i, a in enumerate(self._allocations)]
            gpu = devices.target(self._device)
            self._calls = [
                (cache.load(kernel_source(tiling, gpu), gpu.arch), operator.itemgetter(*slots), numbers)
                for tiling, slots, numbers in self._launches
            ]

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        index = self._index
        if index is None:
            for launch in self._launches:
                devices.rehearse(functools.partial(kernel_source, launch.tiling))
            return [allocation.empty(self._device) for allocation in self._allocations[: self._outputs]]
        if index != devices.current_device():
            with torch.cuda.device(index):
                return self(*inputs)
        made = [allocate() for allocate in self._allocators]
        addresses = [tensor.data_ptr() for tensor in (*inputs, *made)]
        stream = devices.raw_stream(index)
        for kernel, pick, numbers in self._calls:
            if stream and overlap.capturing():
                overlap.launch_in_graph(kernel, (*pick(addresses), *numbers), stream, made)
            else:
                kernel(*pick(addresses), *numbers, 0, stream)
        return made[: self._outputs]


def _allocator(allocation: Allocation, padded: bool) -> Callable[[], Any]:
    """With `padded`, the storage reaches to a multiple of 16 elements, so that the last vector can be stored whole."""
    shape, strides, dtype = allocation
    span = 1 + sum((max(size, 1) - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if not padded or span % 16 == 0:
        return functools.partial(devices.empty_strided_cuda, shape, strides, dtype)
    return lambda: devices.empty_strided_cuda((span + -span % 16,), (1,), dtype).as_strided(shape, strides)
