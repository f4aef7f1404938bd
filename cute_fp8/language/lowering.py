"""Turns the terms of a finished tile loop into a `codegen.ir.Program`, and the views and numbers to run it on."""

import keyword
import math
import re
from typing import Any, NamedTuple

import torch

from codegen import ir
from cute_fp8.dtypes import to_dtype
from cute_fp8.language import checks
from cute_fp8.language.errors import Line, unsupported
from cute_fp8.language.floats import FloatArgument
from cute_fp8.language.graph import Access, Axis, Term, TileLoop, Trace
from cute_fp8.language.host import View
from cute_fp8.language.packed import ONLY_OPERANDS
from cute_fp8.language.values import Constant, IntegerConstant
from cute_fp8.limits import MAX_BUFFERS
from mma_support import DType

_CONSTANTS = {"0", "1", "-1", "0.0", "1.0", "-1.0", "inf", "-inf", "True", "False"}


class Launch(NamedTuple):
    """A step that runs a program."""

    program: ir.Program
    extents: ir.Extents
    views: tuple[View, ...]  # one for each buffer; that of INT4 codes is their bytes
    numbers: tuple[Any, ...]  # one for each scalar
    hazards: tuple[checks.Hazard, ...]
    line: Line

    @property
    def device(self) -> torch.device:
        return self.views[0].root.device


def identifier(name: str) -> str:
    """A name that is safe to write into source."""
    safe = re.sub(r"\W", "_", name, flags=re.ASCII).strip("_")[:40]
    return safe if safe.isidentifier() and not keyword.iskeyword(safe) else f"x_{safe}"


def lower(trace: Trace, loop: TileLoop) -> Launch | None:
    """The launch for an outermost loop, or None if it stores nothing."""
    last = {term.attr[0]: term for term in trace.tape if term.op == "store"}
    if not last:
        return None
    stores = checks.in_safe_order(list(last.values()))
    needed = checks.needed(stores)
    terms = [term for term in trace.tape if term in needed]
    lowering = _Lowering(_name_axes(loop, stores, terms))
    checks.check_stores(stores, loop)
    for term in terms:
        if term.op != "store":
            lowering.add(term)
    written = tuple(ir.Store(lowering.buffer(term.attr[0], "store"), lowering.node(term.args[0])) for term in stores)
    offsets = None if loop.offsets is None else lowering.buffer(loop.offsets, "offsets")

    k_loops: dict[Axis, list[Term]] = {}
    for term in terms:
        if term.op == "carry":
            k_loops.setdefault(term.attr, []).append(term)
    loops = tuple(lowering.loop(k, carries, trace.fast_accum) for k, carries in k_loops.items())
    if len(lowering.buffers) > MAX_BUFFERS:
        raise unsupported(
            f"a kernel makes at most {MAX_BUFFERS} different loads and stores, not {len(lowering.buffers)}; "
            "split it into several kernels",
            loop.line,
        )
    nodes, buffers = tuple(lowering.nodes), tuple(lowering.buffers)
    program = ir.Program(identifier(trace.name), buffers, tuple(lowering.scalars), nodes, loops, written, offsets)
    sizes = {name: axis.size for axis, name in lowering.axes.items()}
    k_sizes = tuple(k.size for k in k_loops)
    extents = ir.Extents(sizes.get("b", 1), sizes.get("m", 1), sizes.get("n", 1), k_sizes)

    views = tuple(lowering.views)
    hazards = checks.hazards(stores, terms, lowering.found, loop)
    return Launch(program, extents, views, tuple(lowering.numbers), hazards, loop.line)


def _name_axes(loop: TileLoop, stores: list[Term], terms: list[Term]) -> dict[Axis, ir.Axis]:
    """M and N are the rows and columns of the first product, or else the last two axes."""
    axes = list(stores[0].attr[1])
    dots = [term for term in terms if term.op == "dot"]
    for store in stores:
        if any(dot.attr[4] in store.attr[1] for dot in dots):
            raise unsupported("a K loop cannot store; sum into a variable, and store that after the loop", store.line)
        if list(store.attr[1]) != axes:
            raise unsupported("all of a loop's stores must be in the same, innermost, loop over the output", store.line)
    if len(axes) > 3:
        raise unsupported(
            "a kernel has rows, columns and at most one batch axis; merge the batch axes with .flatten(0, -3) above "
            "the loop. A loop that sums over K must not store",
            loop.line,
        )
    matrix = list(dots[0].attr[2:4]) if dots and loop.offsets is None else axes[-2:]
    for dot in dots:
        if set(dot.attr[2:4]) != set(matrix) or not set(matrix) <= set(axes):
            raise unsupported("each product must have the output's rows and columns, and sum over a K loop", dot.line)
    names: dict[Axis, ir.Axis] = {axis: "b" for axis in axes}
    names.update(zip(matrix, ("m", "n"), strict=False))
    return names


class _Lowering:
    """The parts of a program so far. Equal nodes and equal buffers are made once."""

    def __init__(self, axes: dict[Axis, ir.Axis]) -> None:
        self.axes = axes
        self.nodes: dict[ir.Node, int] = {}
        self.buffers: list[ir.Buffer] = []
        self.views: list[View] = []
        self.scalars: list[ir.Scalar] = []
        self.numbers: list[Any] = []
        self.found: dict[tuple[Access, str], int] = {}  # each access's buffer, by its role
        self._lowered: dict[Any, int] = {}
        self._names: set[str] = set()
        self._carries = 0

    def _intern(self, op: str, dtype: DType, args: tuple[int, ...] = (), attr: Any = None) -> int:
        return self.nodes.setdefault(ir.Node(op, dtype, args, attr), len(self.nodes))

    def _unique(self, wanted: str) -> str:
        name = stem = identifier(wanted)
        while name in self._names:
            name = f"{stem}_{len(self._names)}" if name == stem else name + "_"
        self._names.add(name)
        return name

    def buffer(self, access: Access, role: str, line: Line | None = None) -> int:
        if (access, role) not in self.found:
            view = access.view
            dims = [
                (ir.Dim(self.axes.get(axis, "k"), divisor), size, stride)
                for (axis, divisor), size, stride in zip(access.dims, view.shape, view.strides, strict=True)
                if stride or role != "load"  # an expanded dimension broadcasts
            ]
            if role == "load" and access.packed:
                raise unsupported(f"{ONLY_OPERANDS}; scale the product instead", line)
            if role == "load" and any(axis.number < 0 for axis, _ in access.dims):
                raise unsupported(
                    f"`{view.root.name}` has shape {tuple(view.root.twin.shape)}; index it with tiles", line
                )
            self.found[access, role] = len(self.buffers)
            name = self._unique(view.root.name or "tensor")
            dtype = DType.I4 if access.packed else to_dtype(view.dtype)
            self.buffers.append(ir.Buffer(name, dtype, tuple(dim for dim, _, _ in dims)))
            self.views.append(view._replace(shape=tuple(d[1] for d in dims), strides=tuple(d[2] for d in dims)))
        return self.found[access, role]

    def node(self, term: Term) -> int:
        if term.op != "number":
            return self._lowered[term]
        number = term.attr
        if type(number) in (Constant, IntegerConstant) or (type(number) is not FloatArgument and _is_constant(number)):
            return self._intern("const", term.dtype, attr=_plain_constant(number, term.dtype))
        # Numbers that happen to be equal stay apart, so that their values never change the program.
        key = number.expression if type(number) is FloatArgument else term
        if key not in self._lowered:
            self._lowered[key] = self._intern("scalar", term.dtype, attr=len(self.scalars))
            self.scalars.append(ir.Scalar(self._unique(f"number{len(self.scalars)}"), term.dtype))
            self.numbers.append(number)
        return self._lowered[key]

    def add(self, term: Term) -> None:
        op, attr = term.op, term.attr
        args = () if op == "carry" else tuple(map(self.node, term.args))
        if op == "load":
            attr = self.buffer(attr, "load", term.line)
        elif op == "dot":
            operands = attr[:2] if self.axes[attr[2]] == "m" else attr[1::-1]
            attr = tuple(self.buffer(access, "operand") for access in operands)
        elif op == "carry":
            attr, self._carries = self._carries, self._carries + 1
        elif op == "reduce":
            kind, axis = attr
            if self.axes.get(axis) not in ("m", "n"):
                raise unsupported(
                    f"`{kind}` works along the output's rows or columns; only cl.dot sums over K", term.line
                )
            attr = ir.Reduce(kind, self.axes[axis], axis.block)  # type: ignore[arg-type]
        elif op in ("index", "begin"):
            op, attr = "index", self.axes.get(term.attr, "k")
            if term.op == "begin" and attr != "k" and term.attr.block > 1:
                block = self._intern("const", DType.I32, attr=term.attr.block)
                number = self._intern("floor_divide", DType.I32, (self._intern(op, DType.I32, (), attr), block))
                op, args, attr = "mul", (number, block), None
        self._lowered[term] = self._intern(op, term.dtype, args, attr)

    def loop(self, k: Axis, carries: list[Term], fast_accum: bool) -> ir.Loop:
        dots = checks.check_k_loop(k, carries)
        parts = tuple(ir.Carry(self.node(each), self.node(each.args[0]), self.node(each.update)) for each in carries)  # type: ignore[arg-type]
        return ir.Loop(parts, k.block, bool(dots) and (fast_accum or all(dot.attr[5] for dot in dots)))


def _is_constant(number: float) -> bool:
    return repr(number) in _CONSTANTS


def _plain_constant(number: float, dtype: DType) -> float:
    if dtype is DType.F32:
        return float(number) if math.isinf(number) else float(number) + 0.0
    return bool(number) if dtype is DType.BOOL else int(number)
