"""INT4 operands: a tensor of bytes, seen as the codes that it holds."""

from typing import Any

import torch

from cute_fp8.language.errors import line_of, unsupported
from cute_fp8.language.values import FUNCTIONS
from cute_fp8.packing import Packing, packing_of

ONLY_OPERANDS = "INT4 codes can only be a dot's operand, as in `cl.dot(x[i, k], w[k, j])`"


class Packed:
    """Has a tensor's sizes and its transpose, and is indexed with tiles."""

    __slots__ = ("data", "packing")

    def __init__(self, data: torch.Tensor, packing: Packing) -> None:
        self.data, self.packing = data, packing

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.packing.shape(self.data.shape))

    @property
    def T(self) -> "Packed":
        return Packed(self.data.mT, self.packing.transposed())

    mT = T

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.data.dim()

    def __getitem__(self, index: Any) -> Any:
        return FUNCTIONS["load"](self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        FUNCTIONS["setitem"](self, index, value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise unsupported(f"{ONLY_OPERANDS}, and have no `{name}`; take views of the bytes before cl.int4")


def int4(data: torch.Tensor, k: int | None = None, dim: int = -1) -> Packed:
    """The INT4 codes in a tensor of bytes, such as a ScaledTensor's `data`. Axis `dim` holds `k` of them."""
    try:
        return Packed(data, packing_of(data, k, dim))
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error}\n{line_of()}") from None
