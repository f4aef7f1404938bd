"""The GPUs that kernels are generated for."""

from typing import NamedTuple

from mma_support.errors import BackendUnsupported

_KIB = 1024


class Architecture(NamedTuple):
    name: str  # as the compiler spells it
    families: tuple[str, ...]  # the kernel families that run on it, the fastest first
    has_fp8: bool  # whether it has FP8 conversion and multiplication instructions
    shared_memory: int  # the most bytes that one thread block may ask for
    sm_count: int  # of a common card, for planning when the card itself is not at hand
    imitates_warp_fp8: bool = False  # whether the assembler turns warp-level FP8 MMA into FP16 MMA


ARCHITECTURES = {
    row.name: row
    for row in (
        Architecture("sm_80", ("warp",), False, 163 * _KIB, 108),
        Architecture("sm_86", ("warp",), False, 99 * _KIB, 84),
        Architecture("sm_89", ("warp",), True, 99 * _KIB, 142),
        Architecture("sm_90a", ("hopper", "warp"), True, 227 * _KIB, 132, True),
        Architecture("sm_100a", ("warp",), True, 227 * _KIB, 148, True),
        Architecture("sm_120a", ("warp",), True, 99 * _KIB, 170),
    )
}


def architecture(arch: str) -> Architecture:
    """The row for a name such as "sm_90a". The final "a" may be left out."""
    row = ARCHITECTURES.get(arch) or ARCHITECTURES.get(f"{arch}a")
    if row is None:
        raise BackendUnsupported(f"there are no kernels for {arch!r}; the architectures are {', '.join(ARCHITECTURES)}")
    return row
