"""Element types, named without torch or cutlass so that every package can share them."""

import enum


class DType(enum.Enum):
    """An element type: its name in the `cutlass` module, and its width in bits."""

    E4M3 = "Float8E4M3FN", 8
    E5M2 = "Float8E5M2", 8
    E8M0 = "Float8E8M0FNU", 8
    F16 = "Float16", 16
    BF16 = "BFloat16", 16
    F32 = "Float32", 32
    F64 = "Float64", 64
    I4 = "Int4", 4
    I8 = "Int8", 8
    U8 = "Uint8", 8
    I16 = "Int16", 16
    U16 = "Uint16", 16
    I32 = "Int32", 32
    U32 = "Uint32", 32
    I64 = "Int64", 64
    U64 = "Uint64", 64
    BOOL = "Boolean", 8

    def __init__(self, cutlass_name: str, bits: int) -> None:
        self.cutlass_name = cutlass_name
        self.bits = bits
        self.bytes = bits // 8  # 0 for I4
        self.is_float = "Float" in cutlass_name

    def __repr__(self) -> str:
        return f"DType.{self.name}"
