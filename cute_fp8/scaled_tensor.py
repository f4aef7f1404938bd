"""Narrow codes together with the scales that give it its real values."""

import functools
from typing import Any

import torch
from torch.utils import _pytree

from codegen.formats.tiling import Block
from cute_fp8.conversion import PLANS_KEPT, Facts, facts, k_major, require_tensor
from cute_fp8.dequantization import dequantize, flatten_form, lies_along_rows
from cute_fp8.dtypes import INT4
from cute_fp8.packing import Packing, packing_of
from cute_fp8.rounding import FNUZ
from cute_fp8.scaling import Scaling, block_of, check_scale, check_scaling, transposed

_DATA_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8, torch.bfloat16, torch.float16, *FNUZ)
_REAL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class ScaledTensor:
    """A tensor whose real values are `data` times `scale`. It shares the memory of both, and is immutable.

    `scaling` says which elements of the last two axes share a scale: "tensor", "row", "column", or a block such as
    (1, 128). The last blocks may be partial. Row and column scales may be given as vectors, and scales without the
    data's leading axes serve every matrix.
    """

    __slots__ = ("_data", "_packing", "_scale", "_scaling", "_signature", "_transposed")
    _data: torch.Tensor
    _scale: torch.Tensor
    _scaling: Scaling
    _packing: Packing | None
    _signature: object
    _transposed: "ScaledTensor | None"

    def __init__(self, data: torch.Tensor, scale: torch.Tensor, scaling: Scaling) -> None:
        require_tensor("data", data)
        if data.dtype not in _DATA_DTYPES:
            advice = "see ScaledTensor.from_int4" if data.dtype == INT4 else "see quantize"
            raise TypeError(f"data must be E4M3, E5M2, int8, uint8 or a 16-bit float, not {data.dtype}; {advice}")
        self._adopt(data, scale, scaling, None)

    @staticmethod
    def from_int4(
        data: torch.Tensor, scale: torch.Tensor, scaling: Scaling, *, k: int | None = None, dim: int = -1
    ) -> "ScaledTensor":
        """Wraps bytes that each hold two neighbours along `dim`: two's complement nibbles, the earlier one low.

        `k` is the number of codes along that axis, which is needed only if it is odd.
        """
        packing, made = packing_of(data, k, dim), object.__new__(ScaledTensor)
        made._adopt(data.view(torch.uint8), scale, scaling, packing)
        return made

    def _adopt(self, data: torch.Tensor, scale: torch.Tensor, scaling: Scaling, packing: Packing | None) -> None:
        self._data, self._scaling, self._packing = _plain(data), check_scaling(scaling, data.dim()), packing
        scale = check_scale(scale, self.shape, data.device, self._scaling)
        if torch.is_grad_enabled() and (data.requires_grad or scale.requires_grad):
            raise RuntimeError("a ScaledTensor gives no gradient to its data or scale; pass them with .detach()")
        self._scale = _plain(scale)
        self._signature = self._transposed = None

    @staticmethod
    def _unchecked(
        data: torch.Tensor,
        scale: torch.Tensor,
        scaling: Scaling,
        packing: Packing | None = None,
        signature: object = None,
    ) -> "ScaledTensor":
        """For our own outputs, whose scale already has the shape that `scale` describes."""
        made = object.__new__(ScaledTensor)
        made._data, made._scale, made._scaling, made._packing = data, scale, scaling, packing
        made._signature, made._transposed = signature, None
        return made

    @property
    def data(self) -> torch.Tensor:
        """The codes. For INT4 these are their bytes, so the packed axis has half the length."""
        return self._data

    @property
    def scale(self) -> torch.Tensor:
        """Has the data's axes, with one element for each block: (M, 1) for rows. A single tensor scale has no axes."""
        return self._scale

    @property
    def scaling(self) -> Scaling:
        return self._scaling

    @property
    def block(self) -> Block:
        """The rows and columns that share a scale, with 0 for a whole axis."""
        return block_of(self._scaling)

    @property
    def packing(self) -> Packing | None:
        """For INT4, the axis along which two codes share a byte, and its length."""
        return self._packing

    @property
    def shape(self) -> torch.Size:
        return self._data.shape if self._packing is None else torch.Size(self._packing.shape(self._data.shape))

    @property
    def dtype(self) -> torch.dtype:
        return self._data.dtype if self._packing is None else INT4

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def signature(self) -> object:
        """A key that is cheap to hash. Tensors that share it differ only in their addresses and contents."""
        if self._signature is None:
            self._signature = signature_of(facts(self._data), facts(self._scale), self._scaling, self._packing)
        return self._signature

    @property
    def T(self) -> "ScaledTensor":
        """The view with the last two axes exchanged."""
        if torch.compiler.is_compiling():
            return self._transpose()
        if self._transposed is None:
            self._transposed = self._transpose()  # with no link back, which would delay freeing the memory
        return self._transposed

    mT = T

    def _transpose(self) -> "ScaledTensor":
        scale = self._scale.mT if self._scale.dim() else self._scale
        packing = None if self._packing is None else self._packing.transposed()
        return ScaledTensor._unchecked(self._data.mT, scale, transposed(self._scaling), packing)

    def to(self, device: torch.device | str | int) -> "ScaledTensor":
        """The same tensor on `device`. A copy has padded strides, so that `gemm` takes it as it is."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"to() takes a device, not {device!r}; for another dtype use dequantize()")
        scale = self._scale.to(device)
        if scale.device == self.device:
            return self
        data = k_major(self._data.shape, self._data.dtype, lies_along_rows(self._data, self._packing)).empty(
            scale.device
        )
        return ScaledTensor._unchecked(data.copy_(self._data), scale, self._scaling, self._packing)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The real values: the product in FP32, or in FP64 for that type, rounded to `dtype`."""
        if dtype not in _REAL_DTYPES:
            raise TypeError(f"dequantize gives float32, bfloat16, float16 or float64, not {dtype}")
        return dequantize(self._data, self._scale, flatten_form(self.block, self._packing), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """Plain pickle cannot restore torch's 8-bit floats, so they travel as bytes."""
        data, scale = (part.view(torch.uint8) if part.itemsize == 1 else part for part in (self._data, self._scale))
        return _restore, (data, self._data.dtype, scale, self._scale.dtype, self._scaling, *(self._packing or ()))

    def __repr__(self) -> str:
        return (
            f"ScaledTensor(shape={tuple(self.shape)}, dtype={self.dtype}, scaling={self._scaling!r}, "
            f"scale_dtype={self._scale.dtype}, device='{self.device}')"
        )


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Moving a module swaps the contents of its parameters, which would leave a signature stale."""
    return tensor.detach() if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter) else tensor


def _restore(
    data: torch.Tensor,
    dtype: torch.dtype,
    scale: torch.Tensor,
    scale_dtype: torch.dtype,
    scaling: Scaling,
    *packing: Any,
) -> ScaledTensor:
    if packing:
        along_rows, k = packing
        return ScaledTensor.from_int4(data, scale.view(scale_dtype), scaling, k=k, dim=-2 if along_rows else -1)
    return ScaledTensor(data.view(dtype), scale.view(scale_dtype), scaling)


torch.serialization.add_safe_globals([_restore])
_pytree.register_pytree_node(
    ScaledTensor,
    lambda tensor: ([tensor.data, tensor.scale], (tensor.scaling, tensor.packing)),
    lambda parts, form: ScaledTensor._unchecked(*parts, *form),
    serialized_type_name="cute_fp8.ScaledTensor",
)


@functools.lru_cache(4 * PLANS_KEPT)
def signature_of(data: Facts, scale: Facts, scaling: Scaling, packing: Packing | None) -> object:
    """One object for each description. If it is forgotten and made anew, that only costs its users a second plan."""
    return object()
