"""Loads and stores by byte address. A 32-bit address is in shared memory, and a 64-bit one in global memory."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Uint32, cute
from cutlass.cute.nvgpu import warp

from codegen.device.control import Value, ptx

UNSIGNED = {1: cutlass.Uint8, 2: cutlass.Uint16, 4: Uint32, 8: cutlass.Uint64}
LONGEST_LINE = 128  # bytes; a tile with longer lines is kept as several panels


def pointer(kind: Any, address: Value, alignment: int) -> Any:
    space = cutlass.AddressSpace.gmem if address.dtype.width == 64 else cutlass.AddressSpace.smem
    return cute.make_ptr(kind, address, space, assumed_align=alignment)


def _run(kind: Any, address: Value, count: int) -> Any:
    return cute.make_tensor(pointer(kind, address, count * kind.width // 8), cute.make_layout(count))


def registers(values: Sequence[Value]) -> Any:
    tensor = cute.make_rmem_tensor(len(values), type(values[0]))
    for position, value in enumerate(values):
        tensor[position] = value
    return tensor


def read(kind: Any, address: Value, count: int = 1) -> list[Value]:
    """`count` numbers in one access, from an address that is a multiple of their total size."""
    if count == 1:
        return [_run(kind, address, 1)[0]]
    values = _run(kind, address, count).load()
    return [values[position] for position in range(count)]


def write(address: Value, values: Sequence[Value]) -> None:
    _run(type(values[0]), address, len(values)).store(registers(values).load())


def read_bits(address: Value, size: int) -> list[Value]:
    """`size` bytes, as 32-bit words."""
    return read(Uint32, address, size // 4) if size >= 4 else [Uint32(read(UNSIGNED[size], address)[0])]


def write_bits(address: Value, words: Sequence[Value], size: int) -> None:
    write(address, words if size >= 4 else [UNSIGNED[size](words[0])])


def copy_async(source: Value, target: Value, size: int, valid: Value | None = None) -> None:
    """Starts to copy 4 or 16 bytes to shared memory. With `valid`, only that many are read, and the rest are zeros."""
    instruction = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}"
    if valid is None:
        ptx(f"{instruction};", target, source)
    else:
        ptx(f"{instruction}, $2;", target, source, valid)


def load_matrices(address: Value) -> list[Value]:
    """Four matrices of 8 lines by 16 bytes. Each lane gives one line's address, and gets a word of each matrix."""
    atom = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(False, 4), cutlass.Uint16)
    words = cute.make_rmem_tensor(4, Uint32)
    cute.copy(atom, _run(cutlass.Uint16, address, 8), cute.recast_tensor(words, cutlass.Uint16))
    return [words[position] for position in range(4)]


def store_matrices(address: Value, words: Sequence[Value], transposed: bool) -> None:
    """The reverse of `load_matrices`, for two or four matrices of 16-bit elements."""
    atom = cute.make_copy_atom(warp.StMatrix8x8x16bOp(transposed, len(words)), cutlass.Uint16)
    line = cute.make_tensor(pointer(cutlass.Uint16, address, 16), cute.make_layout(2 * len(words)))
    cute.copy(atom, cute.recast_tensor(registers(words), cutlass.Uint16), line)


def swizzled(offset: Value, line_bytes: int) -> Value:
    """Where TMA and WGMMA keep a byte of a tile with lines of this length: each 16 bytes move to another bank."""
    return offset ^ ((offset >> 3) & (line_bytes - 1) & 0x70)
