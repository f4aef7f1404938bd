"""What a benchmark is made of: a case, its random inputs, and its result."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from cute_fp8.dtypes import INT4
from cute_fp8.packing import unpack
from cute_fp8.scaled_tensor import ScaledTensor

OURS = "ours"
COPY = "copy"
BLOCK = (128, 128)
Call = Callable[[], Any]


class Trial(NamedTuple):
    """One set of inputs, and each library's call on it.

    A call returns a tensor, a ScaledTensor, or a function that picks given rows of its result.
    """

    ours: Call
    peers: dict[str, Call]
    exact: Callable[[torch.Tensor], torch.Tensor]  # the given rows of the right result, in FP64
    tolerance: float = 0.01  # of the error's norm over the result's
    copy: Call | None = None  # moves as many bytes and does nothing else

    def calls(self) -> dict[str, Call]:
        return {OURS: self.ours, **self.peers, **({COPY: self.copy} if self.copy else {})}


class Case(NamedTuple):
    """One cell of the report: `suite` names its table, `shape` its row, and `variant` its column."""

    suite: str
    variant: str
    shape: tuple[int, ...]  # (M, N, K), or (M, K) where nothing is multiplied
    setup: Callable[..., Trial]  # takes `Inputs` and the shape; other processes must be able to unpickle it
    peers_compile: bool = False  # whether a peer's first call takes seconds
    eager: bool = False  # timed by the wall clock and not in a graph
    note: str = ""  # tells rows of one shape apart

    def trial(self, inputs: "Inputs") -> Trial:
        return self.setup(inputs, *self.shape)


class Result(NamedTuple):
    case: Case
    microseconds: dict[str, float]
    problems: dict[str, str]  # why a library has no time

    @property
    def best_peer(self) -> str | None:
        peers = [name for name in self.microseconds if name not in (OURS, COPY)]
        return min(peers, key=self.microseconds.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """Above 1 where ours is the faster."""
        if self.best_peer is None or OURS not in self.microseconds:
            return None
        return self.microseconds[self.best_peer] / self.microseconds[OURS]


class Inputs:
    """Makes random tensors on a device, and counts their bytes."""

    def __init__(self, device: torch.device | str) -> None:
        self.device = torch.device(device)
        self.bytes = 0

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        self.bytes += math.prod(shape) * dtype.itemsize
        values = torch.empty(shape, dtype=torch.bfloat16, device=self.device)
        return values.normal_(std=1 if dtype.is_floating_point else 25).to(dtype)

    def scaled(
        self, shape: tuple[int, ...], scaling: Any, dtype: torch.dtype = torch.float8_e4m3fn, size: float = 1
    ) -> ScaledTensor:
        """Values of about `size`, with scales that all differ. Blocks of 1 × 32 have E8M0 scales."""
        rows, columns = _block(shape, scaling)
        blocks = () if scaling == "tensor" else (*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns))
        scale = torch.empty(blocks, device=self.device).uniform_(0.5 * size, 1.5 * size)
        if scaling == (1, 32):
            scale = (scale.view(torch.int32) >> 23).to(torch.uint8).view(torch.float8_e8m0fnu)
        elif scaling == (1, 128):
            scale = column_major(scale)
        if dtype == INT4:
            data = torch.randint(256, (*shape[:-1], (shape[-1] + 1) // 2), dtype=torch.uint8, device=self.device)
            self.bytes += data.numel()
            return ScaledTensor.from_int4(data, scale, scaling, k=shape[-1])
        return ScaledTensor(self.normal(*shape, dtype=dtype), scale, scaling)

    def weight(self, shape: tuple[int, ...], scaling: Any, dtype: torch.dtype = torch.float8_e4m3fn) -> ScaledTensor:
        """One whose products are about as large as its inputs."""
        return self.scaled(shape, scaling, dtype, shape[-1] ** -0.5)


def input_scaling(weight_scaling: Any) -> Any:
    """The scaling of the activations that go with a weight's."""
    return (1, 128) if weight_scaling == BLOCK else weight_scaling


def column_major(scale: torch.Tensor) -> torch.Tensor:
    """A copy with contiguous columns that start on multiples of 16 bytes, as every library prefers its input scales."""
    rows, columns = scale.shape
    return scale.new_empty(columns, rows + -rows % 4)[:, :rows].T.copy_(scale)


def real(x: torch.Tensor | ScaledTensor, rows: torch.Tensor | None = None) -> torch.Tensor:
    """The FP64 values of some rows of a matrix, or of all, computed by torch alone."""
    if rows is None:
        rows = torch.arange(x.shape[0], device=x.device)
    if isinstance(x, torch.Tensor):
        picked = x.view(torch.uint8)[rows].view(x.dtype) if x.itemsize == 1 else x[rows]
        return picked.double()
    height, width = _block(x.shape, x.scaling)
    scale = real(torch.atleast_2d(x.scale), rows // height)
    codes = real(x.data, rows) if x.packing is None else unpack(x.data[rows], x.packing).double()
    return codes.mul_(scale.repeat_interleave(width, 1)[:, : x.shape[1]])


def _block(shape: tuple[int, ...], scaling: Any) -> tuple[int, int]:
    return {"tensor": (shape[-2], shape[-1]), "row": (1, shape[-1])}.get(scaling, scaling)
