"""Runs a program with torch operations, on any device: the whole grid at once, and K block by block."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from codegen.ir import Cast, Extents, Loop, Node, Program, Reduce
from codegen.operations import OPERATIONS
from cute_fp8.dtypes import from_dtype
from cute_fp8.packing import Packing, unpack
from cute_fp8.rounding import FLOAT8, convert
from mma_support import DType

_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{op: getattr(torch, op) for op in OPERATIONS if hasattr(torch, op)},
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
_GRID = "bmn"


def interpret(
    program: Program, extents: Extents, tensors: Sequence[torch.Tensor], numbers: Sequence[Any], exact: bool = False
) -> None:
    """`tensors` has a view for each buffer. With `exact`, dots sum in FP64, so that no row depends on the others."""
    device = tensors[0].device
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        whole = {"b": range(extents.b), "m": range(extents.m), "n": range(extents.n)}
        regions = [whole]
        start = 0
        if program.offsets is not None:
            regions = []
            for group, end in enumerate(tensors[program.offsets].clamp(max=extents.m).tolist()):
                regions.append({**whole, "b": range(group, group + 1), "m": range(start, end)})
                start = max(start, end)
        for ranges in regions:
            if all(ranges.values()):
                _Region(program, tensors, numbers, ranges, exact).run(extents.k)
        if program.offsets is not None:
            for store in program.stores:
                rows = [dim.axis for dim in program.buffers[store.buffer].dims].index("m")
                _as_integers(tensors[store.buffer]).narrow(rows, start, extents.m - start).zero_()


def _as_integers(x: torch.Tensor) -> torch.Tensor:
    return x.view(torch.uint8) if x.dtype in FLOAT8 else x


def _stored_as(x: torch.Tensor, cast: Cast, *random: torch.Tensor) -> torch.Tensor:
    return convert(x, from_dtype(cast.dtype), cast.saturate, cast.rounding, *random)


class _Region:
    """A box of the grid. Each value has the dimensions b, m and n, with size 1 where it does not vary."""

    def __init__(
        self,
        program: Program,
        tensors: Sequence[torch.Tensor],
        numbers: Sequence[Any],
        ranges: dict[str, range],
        exact: bool,
    ) -> None:
        self.program, self.tensors, self.numbers, self.ranges = program, tensors, numbers, dict(ranges)
        self.product_type = torch.float64 if exact else torch.float32
        self.device = tensors[0].device
        self.carries: dict[int, torch.Tensor] = {}

    def run(self, k_sizes: tuple[int, ...]) -> None:
        for loop, size in zip(self.program.loops, k_sizes, strict=True):
            self._loop(loop, size)
        values = self._evaluate([store.value for store in self.program.stores])
        for store, value in zip(self.program.stores, values, strict=True):
            self._store(store.buffer, value)

    def _loop(self, loop: Loop, size: int) -> None:
        nodes = [carry.node for carry in loop.carries]
        self.carries.update(zip(nodes, self._evaluate([carry.initial for carry in loop.carries]), strict=True))
        block = loop.block or max(size, 1)
        for start in range(0, size, block):
            self.ranges["k"] = range(start, min(start + block, size))
            self.carries.update(zip(nodes, self._evaluate([carry.update for carry in loop.carries]), strict=True))

    def _evaluate(self, roots: list[int]) -> list[torch.Tensor]:
        """Drops each value after its last use, since every one is as large as the output."""
        order = self.program.needed(roots)
        last_use = {argument: position for position in order for argument in self.program.nodes[position].args}
        values: dict[int, torch.Tensor] = {}
        for position in order:
            node = self.program.nodes[position]
            arguments = [values[argument] for argument in node.args]
            value = self.carries[position] if node.op == "carry" else self._compute(node, arguments)
            values[position] = value.to(from_dtype(node.dtype))
            for argument in set(node.args).difference(roots):
                if last_use[argument] == position:
                    del values[argument]
        return [values[root] for root in roots]

    def _compute(self, node: Node, arguments: list[torch.Tensor]) -> torch.Tensor:
        op, dtype, _, attr = node
        match op:
            case "const" | "scalar":
                number = attr if op == "const" else self.numbers[attr]
                wide = torch.float64 if dtype.is_float else torch.int64
                return torch.full((1, 1, 1), number, dtype=wide, device=self.device)
            case "index" if attr == "k":
                return torch.full((1, 1, 1), self.ranges["k"].start, device=self.device)
            case "index":
                return self._positions(attr).view([-1 if axis == attr else 1 for axis in _GRID])
            case "load":
                return self._load(attr, from_dtype(dtype))
            case "dot":
                left, right = self._operand(attr[0], "bmk"), self._operand(attr[1], "bkn")
                return left.to(self.product_type) @ right.to(self.product_type)
            case "cast":
                value, *random = torch.broadcast_tensors(*arguments)
                return _stored_as(value, attr, *random)
            case "reduce":
                return self._reduce(arguments[0], attr)
        return _FUNCTIONS[op](*arguments)

    def _positions(self, axis: str) -> torch.Tensor:
        return torch.arange(self.ranges[axis].start, self.ranges[axis].stop, device=self.device)

    def _operand(self, buffer: int, axes: str) -> torch.Tensor:
        if self.program.buffers[buffer].dtype is not DType.I4:
            return self._window(buffer, axes)
        k, at = self.ranges["k"], axes.index("k")
        pairs = self._window(buffer, axes, k=range(k.start // 2, (k.stop + 1) // 2))
        return unpack(pairs, Packing(at == 1, 2 * pairs.size(at))).narrow(at, k.start % 2, len(k))

    def _window(self, buffer: int, axes: str, **other_ranges: range) -> torch.Tensor:
        """A view of the elements that the region touches, with its dimensions in the order of `axes`."""
        tensor, dims = self.tensors[buffer], {dim.axis: at for at, dim in enumerate(self.program.buffers[buffer].dims)}
        sizes, strides, offset = [], [], int(tensor.storage_offset())
        ranges = self.ranges | other_ranges
        for axis in axes:
            if divisor := self.program.buffers[buffer].divisor(axis):
                first, last = ranges[axis][0] // divisor, ranges[axis][-1] // divisor
                sizes.append(last - first + 1)
                strides.append(tensor.stride(dims[axis]))  # type: ignore[index]
                offset += first * strides[-1]
            else:
                sizes.append(1)
                strides.append(0)
        return tensor.as_strided(sizes, strides, offset)

    def _load(self, buffer: int, dtype: torch.dtype) -> torch.Tensor:
        value = self._window(buffer, _GRID + "k").squeeze(3).to(dtype, copy=True)  # a store may overwrite it
        for at, axis in enumerate(_GRID):
            divisor = self.program.buffers[buffer].divisor(axis) or 1
            if divisor > 1 and value.size(at) > 1:
                value = value.index_select(at, self._positions(axis) // divisor - self.ranges[axis].start // divisor)
        return value

    def _reduce(self, value: torch.Tensor, reduce: Reduce) -> torch.Tensor:
        at, size = _GRID.index(reduce.axis), len(self.ranges[reduce.axis])
        value = value.expand([size if axis == reduce.axis else -1 for axis in _GRID])
        runs = [getattr(run, reduce.kind)(at, keepdim=True) for run in value.split(reduce.block, at)]
        return torch.cat(runs, at).index_select(at, self._positions(reduce.axis) // reduce.block)

    def _store(self, position: int, value: torch.Tensor) -> None:
        buffer = self.program.buffers[position]
        for at, axis in enumerate(_GRID):
            step = buffer.divisor(axis) or len(self.ranges[axis])
            value = value[(*[slice(None)] * at, slice(None, None, step))]
        _as_integers(self._window(position, _GRID)).copy_(_as_integers(_stored_as(value, Cast(buffer.dtype))))
