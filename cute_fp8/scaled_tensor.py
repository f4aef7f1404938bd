"""8-bit data together with the scales that give it its real values."""

import functools
from typing import Any

import torch
from torch.utils import _pytree

from codegen.formats.passes import Result, Shape, View, dense_strides, swapped
from codegen.formats.tiling import Block, Output
from cute_fp8.conversion import PLANS_KEPT, Allocation, Conversion, Facts, as_matrix, facts, k_major, require_tensor
from cute_fp8.rounding import FNUZ, format_of
from cute_fp8.scaling import Scaling, block_of, check_scale, check_scaling, scale_view, spread, transposed

_DATA_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8, torch.bfloat16, torch.float16, *FNUZ)
_REAL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class ScaledTensor:
    """A tensor whose real values are `data` times `scale`. It shares the memory of both, and is immutable.

    `scaling` says which elements of the last two axes share a scale: "tensor", "row", "column", or a block such as
    (1, 128). The last blocks may be partial. Row and column scales may be given as vectors, and scales without the
    data's leading axes serve every matrix.
    """

    __slots__ = ("_data", "_scale", "_scaling", "_signature", "_transposed")
    _data: torch.Tensor
    _scale: torch.Tensor
    _scaling: Scaling
    _signature: object
    _transposed: "ScaledTensor | None"

    def __init__(self, data: torch.Tensor, scale: torch.Tensor, scaling: Scaling) -> None:
        require_tensor("data", data)
        if data.dtype not in _DATA_DTYPES:
            raise TypeError(f"data must be E4M3, E5M2, int8, uint8 or a 16-bit float, not {data.dtype}; see quantize")
        self._scaling = check_scaling(scaling, data.dim())
        scale = check_scale(scale, data, self._scaling)
        if torch.is_grad_enabled() and (data.requires_grad or scale.requires_grad):
            raise RuntimeError("a ScaledTensor gives no gradient to its data or scale; pass them with .detach()")
        self._data, self._scale = _plain(data), _plain(scale)
        self._signature = self._transposed = None

    @staticmethod
    def _unchecked(
        data: torch.Tensor, scale: torch.Tensor, scaling: Scaling, signature: object = None
    ) -> "ScaledTensor":
        """For our own outputs, whose scale already has the shape that `scale` describes."""
        made = object.__new__(ScaledTensor)
        made._data, made._scale, made._scaling = data, scale, scaling
        made._signature, made._transposed = signature, None
        return made

    @property
    def data(self) -> torch.Tensor:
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
    def shape(self) -> torch.Size:
        return self._data.shape

    @property
    def dtype(self) -> torch.dtype:
        return self._data.dtype

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def signature(self) -> object:
        """A key that is cheap to hash. Tensors that share it differ only in their addresses and contents."""
        if self._signature is None:
            self._signature = signature_of(facts(self._data), facts(self._scale), self._scaling)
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
        return ScaledTensor._unchecked(self._data.mT, scale, transposed(self._scaling))

    def to(self, device: torch.device | str | int) -> "ScaledTensor":
        """The same tensor on `device`. A copy has padded strides, so that `gemm` takes it as it is."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"to() takes a device, not {device!r}; for another dtype use dequantize()")
        scale = self._scale.to(device)
        if scale.device == self.device:
            return self
        data = k_major(self.shape, self.dtype, _along_rows(self._data)).empty(scale.device)
        return ScaledTensor._unchecked(data.copy_(self._data), scale, self._scaling)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The real values: the product in FP32, or in FP64 for that type, rounded to `dtype`."""
        if dtype not in _REAL_DTYPES:
            raise TypeError(f"dequantize gives float32, bfloat16, float16 or float64, not {dtype}")
        if torch.compiler.is_compiling():
            return _dequantize_operator(self._data.detach(), self._scale.detach(), *self.block, dtype)
        return _dequantize(self._data, self._scale, *self.block, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """Plain pickle cannot restore torch's 8-bit floats, so they travel as bytes."""
        data, scale = (part.view(torch.uint8) if part.itemsize == 1 else part for part in (self._data, self._scale))
        return _restore, (data, self.dtype, scale, self._scale.dtype, self._scaling)

    def __repr__(self) -> str:
        return (
            f"ScaledTensor(shape={tuple(self.shape)}, dtype={self.dtype}, scaling={self._scaling!r}, "
            f"scale_dtype={self._scale.dtype}, device='{self.device}')"
        )


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Moving a module swaps the contents of its parameters, which would leave a signature stale."""
    return tensor.detach() if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter) else tensor


def _restore(
    data: torch.Tensor, dtype: torch.dtype, scale: torch.Tensor, scale_dtype: torch.dtype, scaling: Scaling
) -> ScaledTensor:
    return ScaledTensor(data.view(dtype), scale.view(scale_dtype), scaling)


torch.serialization.add_safe_globals([_restore])
_pytree.register_pytree_node(
    ScaledTensor,
    lambda tensor: ([tensor.data, tensor.scale], tensor.scaling),
    lambda parts, scaling: ScaledTensor._unchecked(*parts, scaling),  # type: ignore[call-arg]
    serialized_type_name="cute_fp8.ScaledTensor",
)


@functools.lru_cache(4 * PLANS_KEPT)
def signature_of(data: Facts, scale: Facts, scaling: Scaling) -> object:
    """One object for each description. If it is forgotten and made anew, that only costs its users a second plan."""
    return object()


def _along_rows(data: torch.Tensor) -> bool:
    return data.dim() >= 2 and data.stride(-2) == 1 and data.stride(-1) != 1


def _dense(shape: Shape, dtype: torch.dtype, along_rows: bool) -> Allocation:
    return Allocation(
        tuple(shape), swapped(dense_strides(swapped(shape))) if along_rows else dense_strides(shape), dtype
    )


def _empty_real(data: torch.Tensor, scale: torch.Tensor, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    return _dense(data.shape, dtype, _along_rows(data)).empty(data.device)


def _dequantize(data: torch.Tensor, scale: torch.Tensor, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    if data.is_cpu:
        wide = torch.promote_types(dtype, torch.float32)
        product = data.detach().to(wide) * spread(scale.detach().to(wide), data.shape, (rows, columns))
        return _empty_real(data, scale, rows, columns, dtype).copy_(product)
    plan = _plan_dequantize(facts(data), _along_rows(data), scale.stride(), scale.dtype, (rows, columns), dtype)
    return plan(data, scale)[0]


_dequantize_operator = torch.library.custom_op("cute_fp8::dequantize", _dequantize, mutates_args=())
_dequantize_operator.register_fake(_empty_real)


@functools.lru_cache(PLANS_KEPT)
def _plan_dequantize(
    data: Facts, along_rows: bool, scale_strides: Shape, scale_dtype: torch.dtype, block: Block, dtype: torch.dtype
) -> Conversion:
    out = _dense(data[0], dtype, along_rows)
    output = Output(
        "multiply", format_of(dtype), scale_dtype=format_of(scale_dtype), block=block, transposed=along_rows
    )
    views = View(2, as_matrix(out.strides, 0)), scale_view(1, scale_strides, len(out.shape), block)
    return Conversion(data, 2, [out], [Result(output, views)])
