"""Builds the DSL's operation for an atom of `mma_support`."""

import operator
from typing import Any

import cutlass
from cutlass.cute import nvgpu

from mma_support import Atom


def make_op(atom: Atom, n: int, a_in_registers: bool = False) -> Any:
    """The operation of width `n`, for K-major operands. A warp atom's operands are always in registers."""
    if n not in atom.n:
        raise ValueError(f"{atom.op} has no width {n}; it has {atom.n}")
    op = operator.attrgetter(atom.op)(nvgpu)
    operands = (atom.a, atom.b) if op is nvgpu.warpgroup.MmaF8Op else (atom.a,)
    arguments = [*(getattr(cutlass, dtype.cutlass_name) for dtype in operands), cutlass.Float32, (atom.m, n, atom.k)]
    if atom.family == "hopper":
        source = nvgpu.warpgroup.OperandSource
        arguments += [source.RMEM if a_in_registers else source.SMEM, *[nvgpu.OperandMajorMode.K] * 2]
    return op(*arguments)
