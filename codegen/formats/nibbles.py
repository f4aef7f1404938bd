"""INT4 codes, eight to a word. Offsets and strides count nibbles."""

from collections.abc import Sequence

from cutlass import Boolean, Float32, Int32, Int64, Uint32

from codegen.device import convert
from codegen.device.control import Value, ptx
from codegen.formats.memory import load, store
from codegen.ir import Cast
from mma_support import DType

_SATURATE = "{.reg .b32 a; max.s32 a, $1, -8; min.s32 a, a, 7; and.b32 $0, a, 15;}"


def encode(values: Sequence[Float32], rounding: str | None) -> list[Uint32]:
    wide = convert.encode(values, Cast(DType.I32, rounding=rounding), software=False)
    return _pack([ptx(_SATURATE, word, returns=(Uint32,), pure=True)[0] for word in wide])


def decode(words: Sequence[Uint32], count: int) -> list[Int32]:
    return [Int32(words[i // 8] << 28 - i % 8 * 4) >> 28 for i in range(count)]


def gather(address: Int64, first: Int64, stride: Value, inside: Sequence[Boolean]) -> list[Uint32]:
    fields = []
    for i, wanted in enumerate(inside):
        offset = first + stride * i
        (byte,) = load(address + (offset >> 1), 1, wanted)
        fields.append(byte >> Uint32(offset & 1) * 4 & 15)
    return _pack(fields)


def scatter(address: Int64, stride: Value, words: Sequence[Uint32], inside: Sequence[Boolean]) -> None:
    """Only lines of one code are stored without vectors, so each code has a byte to itself."""
    for i, wanted in enumerate(inside):
        store(address + (stride * i >> 1), [words[i // 8] >> i % 8 * 4 & 15], 1, wanted)


def _pack(fields: Sequence[Uint32]) -> list[Uint32]:
    runs = [fields[start : start + 8] for start in range(0, len(fields), 8)]
    return [sum((field << 4 * i for i, field in enumerate(run)), Uint32(0)) for run in runs]
