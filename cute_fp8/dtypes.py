"""The map between torch's element types, ours and the CuTe DSL's."""

from typing import Any

import torch

from mma_support import BackendUnsupported, DType

INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]  # torch's stubs lack it

_OURS = {
    torch.float8_e4m3fn: DType.E4M3,
    torch.float8_e5m2: DType.E5M2,
    torch.float8_e8m0fnu: DType.E8M0,
    torch.float16: DType.F16,
    torch.bfloat16: DType.BF16,
    torch.float32: DType.F32,
    torch.float64: DType.F64,
    INT4: DType.I4,
    torch.int8: DType.I8,
    torch.uint8: DType.U8,
    torch.int16: DType.I16,
    torch.uint16: DType.U16,
    torch.int32: DType.I32,
    torch.uint32: DType.U32,
    torch.int64: DType.I64,
    torch.uint64: DType.U64,
    torch.bool: DType.BOOL,
}
_TORCH = {ours: theirs for theirs, ours in _OURS.items()}
_NEAREST_TO_FNUZ = {torch.float8_e4m3fnuz: torch.float8_e4m3fn, torch.float8_e5m2fnuz: torch.float8_e5m2}


def to_dtype(dtype: torch.dtype) -> DType:
    """Our name for a torch type."""
    if dtype in _OURS:
        return _OURS[dtype]
    if dtype in _NEAREST_TO_FNUZ:
        raise BackendUnsupported(
            f"NVIDIA's GPUs have no {dtype}, and its bytes mean other values in their formats; "
            f"convert it by value with cute_fp8.cast(x, {_NEAREST_TO_FNUZ[dtype]})"
        )
    raise BackendUnsupported(f"{dtype} is not supported; the types are {', '.join(map(str, _OURS))}")


def from_dtype(dtype: DType) -> torch.dtype:
    """Torch's name for one of our types."""
    return _TORCH[dtype]


def to_cutlass_dtype(dtype: torch.dtype) -> Any:
    """The CuTe DSL's type for a torch type: `cutlass.Float8E4M3FN` for `torch.float8_e4m3fn`."""
    name = to_dtype(dtype).cutlass_name
    import cutlass

    return getattr(cutlass, name)


def to_torch_dtype(dtype: Any) -> torch.dtype:
    """The torch type for one of the CuTe DSL's: the inverse of `to_cutlass_dtype`."""
    for candidate in _OURS:
        if to_cutlass_dtype(candidate) is dtype:
            return candidate
    raise BackendUnsupported(f"{dtype} is not a CuTe DSL type that has a supported torch dtype")
