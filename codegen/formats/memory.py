"""Guarded loads and stores of a thread's elements, as packed words."""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Boolean, Int64, Uint32

from codegen.device.control import Value, ptx

_ACCESSES = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}


class Operand(NamedTuple):
    """One matrix of a strided tensor."""

    address: Int64
    row_stride: Int64
    column_stride: Int64


def load(address: Int64, size: int, inside: Boolean) -> list[Uint32]:
    """`size` bytes, zero-extended to whole words, or zeros where not `inside`."""
    if size > 16:
        return load(address, 16, inside) + load(address + 16, size - 16, inside)
    count = max(size // 4, 1)
    zeros = " ".join(f"mov.b32 ${i}, 0;" for i in range(count))
    text = f"{zeros} @${count + 1} ld.global.{_ACCESSES[size]} {_registers(count)}, [${count}];"
    return list(ptx(text, address, inside, returns=(Uint32,) * count))


def store(address: Int64, words: Sequence[Uint32], size: int, inside: Boolean) -> None:
    if size > 16:
        store(address + 16, words[4:], size - 16, inside)
        words, size = words[:4], 16
    count = len(words)
    ptx(f"@${count + 1} st.global.{_ACCESSES[size]} [${count}], {_registers(count)};", *words, address, inside)


def gather(address: Int64, stride: Value, size: int, inside: Sequence[Boolean]) -> list[Uint32]:
    """Loads elements of `size` bytes that lie `stride` elements apart, and packs them as one vector load would."""
    words: list[Uint32] = []
    for i, wanted in enumerate(inside):
        element, shift = load(address + stride * (i * size), size, wanted), i * size % 4 * 8
        words += [words.pop() | element[0] << shift] if shift else element
    return words


def scatter(address: Int64, stride: Value, words: Sequence[Uint32], size: int, inside: Sequence[Boolean]) -> None:
    """The inverse of `gather`."""
    for i, wanted in enumerate(inside):
        first, shift = i * size // 4, i * size % 4 * 8
        element = [word >> shift for word in words[first : first + max(size // 4, 1)]]
        store(address + stride * (i * size), element, size, wanted)


def _registers(count: int) -> str:
    return "$0" if count == 1 else "{" + ", ".join(f"${i}" for i in range(count)) + "}"
