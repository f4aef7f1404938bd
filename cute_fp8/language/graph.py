"""What the tracer records: terms over the axes of tile loops, before those axes are known as b, m, n or k."""

import contextvars
import dataclasses
import math
from typing import Any, NamedTuple

from cute_fp8.language.errors import Line, unsupported
from cute_fp8.language.host import Host, View
from cute_fp8.limits import MAX_TERMS
from mma_support import DType


class Axis(NamedTuple):
    """The range of one tile loop. A `:` in an index spans an axis too, whose number is -1."""

    number: int
    size: int
    block: int | None = None


class Position(NamedTuple):
    """An index that needs no gather: at position p of the axis it is `p // divisor * step + offset`."""

    axis: Axis
    divisor: int = 1
    step: int = 1
    offset: int = 0


class Access(NamedTuple):
    """A tensor indexed by tiles: the view has one dimension for each (axis, divisor) in `dims`."""

    view: View
    dims: tuple[tuple[Axis, int], ...]
    packed: Axis | None = None  # the axis along which each of the view's bytes holds two INT4 codes


class Term:
    """One operation. Besides those of `codegen.ir.Node` there are `number`, `begin` and `store`.

    `grain` says how the value varies: along an axis it is the same over each aligned run of `grain[axis]` positions,
    and along an axis that is missing it is the same everywhere.
    """

    __slots__ = ("args", "attr", "dtype", "grain", "line", "op", "outside", "update")

    def __init__(self, op: str, dtype: DType, args: tuple["Term", ...] = (), attr: Any = None) -> None:
        self.op, self.dtype, self.args, self.attr = op, dtype, args, attr
        self.grain = finest_grain(args)
        self.line: Line | None = None
        self.update: Term | None = None  # a carry's value after one more block
        self.outside: Term | None = self  # what stands for it at this point of the trace, or None once out of scope


def finest_grain(terms: Any) -> dict[Axis, int]:
    grain: dict[Axis, int] = {}
    for term in terms:
        for axis, run in term.grain.items():
            grain[axis] = math.gcd(run, grain.get(axis, 0))
    return grain


def in_scope(term: Term) -> Term:
    """The term that a variable means here: after a K loop, an accumulator's last update means its final value."""
    while term.outside is not term:
        if term.outside is None:
            raise unsupported(
                "this value was computed in a tile loop that has ended, and only accumulators outlive their loop; "
                "write `acc = cl.zeros(...)` above the K loop and `acc = acc + ...` in it"
            )
        term = term.outside
    return term


@dataclasses.dataclass(eq=False)
class TileLoop:
    """A `for` statement that is being traced."""

    axes: tuple[Axis, ...]
    line: Line
    offsets: Access | None = None


class Trace:
    """The state of one run of a kernel's function."""

    def __init__(self, host: Host, name: str, fast_accum: bool) -> None:
        self.host, self.name, self.fast_accum = host, name, fast_accum
        self.tape: list[Term] = []
        self.loops: list[TileLoop] = []  # the open ones, outermost first
        self.axis_count = 0
        # For each dimension that a tile indexes by itself, the tensor's size there and its whole shape.
        self.sizes: dict[tuple[Access, Axis], tuple[int, tuple[int, ...]]] = {}

    def record(self, op: str, dtype: DType, args: tuple[Term, ...] = (), attr: Any = None) -> Term:
        if len(self.tape) >= MAX_TERMS:
            raise unsupported(f"a kernel holds at most {MAX_TERMS} operations; split it into several kernels")
        term = Term(op, dtype, tuple(map(in_scope, args)), attr)
        self.tape.append(term)
        return term

    def open_axes(self) -> list[Axis]:
        return [axis for loop in self.loops for axis in loop.axes]


ACTIVE: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)


def current() -> Trace:
    trace = ACTIVE.get()
    if trace is None:
        raise RuntimeError("the tile language works only inside a function that is decorated with cute_fp8.kernel")
    return trace
