"""The tensor-core instructions, and which of them serves each pair of operand types."""

from itertools import product
from typing import NamedTuple

from mma_support import picture
from mma_support.architectures import architecture
from mma_support.dtypes import DType
from mma_support.errors import BackendUnsupported

_FP8 = (DType.E4M3, DType.E5M2)
_HALF = (DType.F16, DType.BF16)
_NARROW = (*_FP8, DType.I8, DType.U8, DType.I4)
OPERAND_TYPES = (*_HALF, *_NARROW)


class Atom(NamedTuple):
    """One instruction, which adds the product of an m × k and a k × n tile to an FP32 accumulator."""

    family: str  # "hopper" or "warp"
    op: str  # its class, as a dotted name under cutlass.cute.nvgpu
    a: DType  # what the tensor cores see: an operand of another type is upcast to this in registers
    b: DType
    m: int
    n: tuple[int, ...]  # the legal widths
    k: int
    layouts: tuple[str, ...]  # which axis of an operand may be the contiguous one: "k", "mn"
    threads: int  # how many issue it together

    def svg(self, n: int = 8) -> str:
        """A picture of which thread holds each element, at width `n`. A notebook shows it by itself."""
        if n not in self.n:
            raise ValueError(f"{self.op} has no width {n}; it has {self.n}")
        return picture.draw(self, n)

    def _repr_svg_(self) -> str:
        return self.svg()


_WIDTHS = tuple(range(8, 257, 8))
_HALF_ATOMS = {
    "hopper": [Atom("hopper", "warpgroup.MmaF16BF16Op", t, t, 64, _WIDTHS, 16, ("k", "mn"), 128) for t in _HALF],
    "warp": [Atom("warp", "warp.MmaF16BF16Op", t, t, 16, (8,), 16, ("k",), 32) for t in _HALF],
}
_FP8_ATOMS = {
    "hopper": [Atom("hopper", "warpgroup.MmaF8Op", a, b, 64, _WIDTHS, 32, ("k",), 128) for a, b in product(_FP8, _FP8)],
    "warp": [Atom("warp", "warp.MmaFP8Op", t, t, 16, (8,), 32, ("k",), 32) for t in _FP8],
}


def _rows(family: str, has_fp8: bool) -> dict[tuple[DType, DType], Atom]:
    """Every upcast here is exact: both 16-bit types hold all values of the narrower ones."""
    half = {atom.a: atom for atom in _HALF_ATOMS[family]}
    rows = dict.fromkeys(product(_FP8, _FP8), half[DType.F16])
    for wide, other in product(_HALF, _NARROW):
        rows[wide, wide] = rows[wide, other] = rows[other, wide] = half[wide]
    if has_fp8:
        rows.update({(atom.a, atom.b): atom for atom in _FP8_ATOMS[family]})
    return rows


_TABLE = {key: _rows(*key) for key in product(_HALF_ATOMS, (False, True))}


def find_atom(
    arch: str, a: DType, b: DType, family: str | None = None, *, software_fp8: bool = False, imitated: bool = False
) -> Atom:
    """The atom that multiplies `a` by `b`, from `family` or else the architecture's fastest.

    With `software_fp8`, the warp family gives the atoms that it has on a GPU without FP8 instructions.
    Where the assembler only imitates its FP8 atoms, an upcast is faster, so they are given only with `imitated`.
    """
    gpu = architecture(arch)
    family = family or gpu.families[0]
    if family not in gpu.families:
        raise BackendUnsupported(f"the {family!r} kernels do not run on {gpu.name}; it has {', '.join(gpu.families)}")
    upcasts = family == "warp" and (software_fp8 or (gpu.imitates_warp_fp8 and not imitated))
    atom = _TABLE[family, gpu.has_fp8 and not upcasts].get((a, b))
    if atom is None:
        raise BackendUnsupported(f"no tensor-core atom multiplies {a.name} by {b.name}: {_reason(a, b)}")
    return atom


def _reason(a: DType, b: DType) -> str:
    for dtype in (a, b):
        if dtype is DType.E8M0:
            return "E8M0 is a format for scales, not for operands"
        if dtype not in OPERAND_TYPES:
            return f"{dtype.name} is no operand type; quantize it, or cast it to BF16 or F16"
    if a in _HALF and b in _HALF:
        return "neither type holds all values of the other; cast one of them"
    return "an integer operand needs a BF16 or F16 partner"
