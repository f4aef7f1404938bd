"""Loads and stores: a tensor indexed by tiles becomes a strided view with one dimension for each axis."""

import operator
from typing import Any

import torch

from codegen.ir import Cast, held_as
from cute_fp8.dtypes import to_dtype
from cute_fp8.language.aliasing import overlaps_itself
from cute_fp8.language.errors import invalid, line_of, unsupported, user_frame
from cute_fp8.language.graph import Access, Axis, Position, current, in_scope
from cute_fp8.language.host import View
from cute_fp8.language.packed import ONLY_OPERANDS, Packed
from cute_fp8.language.shapes import expand_ellipsis, subscript
from cute_fp8.language.values import (
    Axes,
    Tile,
    Value,
    apply,
    as_value,
    broadcast,
    convert,
    describe,
    operand,
    read,
    spelled_as,
)
from mma_support import DType


def _name(tensor: torch.Tensor | Packed, view: View) -> str:
    """What the kernel calls the tensor, for messages and for the generated source."""
    if view.root.name is None:
        variables = user_frame().f_locals
        view.root.name = next((name for name, value in variables.items() if value is tensor), "tensor")
    return view.root.name


def _position(entry: Any) -> tuple[Position, Axes]:
    if isinstance(entry, Tile):
        position, axes = Position(entry.axis, offset=entry.start), (entry.axis,)
    elif isinstance(entry, Value) and entry.position:
        position, axes = entry.position, entry.axes  # type: ignore[assignment]
    else:
        raise unsupported(
            "this index is a gather, which kernels lack. An index is a tile, an int, or a tile's .index, .id or "
            ".begin with +, * and // by Python ints; gather before the tile loop, as in `x = x[rows]`"
        )
    if position.axis not in current().open_axes():
        raise invalid("this tile's loop has ended")
    return position, axes


def _locate(tensor: torch.Tensor | Packed, index: Any, writing: bool) -> tuple[Access, Axes]:
    """Checks an index against the tensor's sizes. Returns the elements that it names, and their shape."""
    if isinstance(tensor, Packed):
        return _locate_codes(tensor, index, writing)
    if not isinstance(tensor, torch.Tensor):
        raise invalid(f"only a tensor can be indexed with tiles, not a {type(tensor).__name__}")
    view = current().host.view(tensor)
    _name(tensor, view)
    if to_dtype(view.dtype) is DType.I4:
        raise unsupported(f"{ONLY_OPERANDS}, and are packed in bytes; see cl.int4")
    return _place(view, index, writing)


def _locate_codes(codes: Packed, index: Any, writing: bool) -> tuple[Access, Axes]:
    if writing or not current().loops:
        raise unsupported(f"{ONLY_OPERANDS}; take other views of the bytes before cl.int4")
    view = current().host.view(codes.data)
    _name(codes, view)
    packed_dim = codes.dim() - 1 - codes.packing.along_rows
    return _place(view._replace(shape=tuple(codes.shape)), index, writing, packed_dim)


def _place(view: View, index: Any, writing: bool, packed_dim: int | None = None) -> tuple[Access, Axes]:
    """Along `packed_dim` the view's size counts INT4 codes, and its stride leads from one pair to the next."""
    name, packed = view.root.name, None
    remaining = enumerate(zip(view.shape, view.strides, strict=True))
    offset = 0
    shapes: list[Axes] = []
    dims: dict[Axis, tuple[int, int, int]] = {}
    sizes: dict[Axis, int] = {}
    for entry in expand_ellipsis(index, len(view.shape)):
        if entry is None:
            shapes.append((None,))
            continue
        dim, (size, stride) = next(remaining)
        if isinstance(entry, slice):
            start, stop, step = entry.indices(size)
            whole = Axis(-1, len(range(start, stop, step)))
            if whole.size == 1:
                if dim == packed_dim:
                    packed, start = whole, _first_byte(start, 1)
                offset += start * stride
                shapes.append((None,))
                continue
            position, axes = Position(whole, 1, step, start), (whole,)
        elif hasattr(type(entry), "__index__") and not isinstance(entry, torch.Tensor | bool):
            if dim == packed_dim:
                raise unsupported(f"{ONLY_OPERANDS}, so their packed axis needs a K tile")
            if not -size <= operator.index(entry) < size:
                raise invalid(f"index {entry} is out of range for dimension {dim} of `{name}`, of shape {view.shape}")
            offset += operator.index(entry) % size * stride
            continue
        else:
            position, axes = _position(entry)  # type: ignore[assignment]
        shapes.append(axes)
        axis, divisor, step, first = position
        count = -(-axis.size // divisor)
        packed = axis if dim == packed_dim else packed
        if size == 1 and count > 1 and not writing:
            continue
        needed = first + (count - 1) * step + 1
        if count and (first < 0 or needed > size):
            raise invalid(
                f"`{name}` has shape {view.shape}, but its dimension {dim} is indexed from {first} to {needed - 1}"
            )
        if axis in dims or step < 1:
            raise unsupported(f"`{name}` is indexed twice with one tile or `:`; give each dimension its own tile")
        if dim == packed_dim:
            first, count = _first_byte(first, step), (count + 1) // 2
        offset += first * stride if count else 0
        dims[axis] = (divisor, count, step * stride)
        if isinstance(entry, Tile):
            sizes[axis] = size

    place = View(
        view.root,
        view.offset + offset * view.dtype.itemsize,
        view.dtype,
        tuple(count for _, count, _ in dims.values()),
        tuple(stride for _, _, stride in dims.values()),
    )
    access = Access(place, tuple((axis, divisor) for axis, (divisor, _, _) in dims.items()), packed)
    current().sizes.update({(access, axis): (size, view.shape) for axis, size in sizes.items()})
    return access, _shape(shapes)


def _first_byte(first: int, step: int) -> int:
    if first % 2 or step != 1:
        raise unsupported("two INT4 codes share a byte, so their K must start at an even position and skip none")
    return first // 2


def _shape(shapes: list[Axes]) -> Axes:
    """Indices with one dimension combine as tiles do. Those with more, such as `i.index[:, None]`, broadcast."""
    wide = [at for at, axes in enumerate(shapes) if len(axes) > 1]
    if wide:
        together = broadcast(*(shapes[at] for at in wide))
        shapes = [together if at == wide[0] else axes for at, axes in enumerate(shapes) if at not in wide[1:]]
    return broadcast(tuple(axis for axes in shapes for axis in axes))


@spelled_as("load", "getitem")
def load(tensor: Any, index: Any, extra_mask: Any = None, eviction_policy: str | None = None) -> Value:
    """`tensor[index]`, with zero where `extra_mask` is false. The cache hint `eviction_policy` has no effect."""
    if isinstance(tensor, Value | Tile):
        return subscript(as_value(tensor), index)
    access, axes = _locate(tensor, index, writing=False)
    written = [term for term in current().tape if term.op == "store" and term.attr[0] == access]
    if written:
        stored = written[-1].args[0]
        term = current().record("cast", stored.dtype, (stored,), Cast(to_dtype(access.view.dtype)))
        value = Value(term, access.view.dtype, axes)
    else:
        value = read(access, axes)
        value.term.line = line_of()
    return value if extra_mask is None else convert(apply("where", extra_mask, value, 0), value.dtype)


@spelled_as("setitem")
def store(tensor: Any, index: Any, value: Any, extra_mask: Any = None) -> None:
    """`tensor[index] = value`. Elements where `extra_mask` is false keep their value."""
    if isinstance(tensor, Value | Tile):
        raise unsupported("a tile's elements cannot be assigned; write `x = torch.where(mask, new, x)`")
    trace = current()
    if not trace.loops:
        raise unsupported("a tile value can be stored only inside a tile loop")
    access, axes = _locate(tensor, index, writing=True)
    view = access.view
    if any(axis.number < 0 for axis, _ in access.dims):
        raise unsupported("a store cannot span a dimension with `:`; loop over that dimension with cl.tile")
    if overlaps_itself(view):
        raise invalid(f"`{view.root.name}` is written, but its elements overlap: its strides are {view.strides}")
    if extra_mask is not None:
        value = apply("where", extra_mask, convert(operand(value), view.dtype), load(tensor, index))

    given = operand(value)
    if isinstance(given, Value) and [axis for axis in broadcast(axes, given.axes) if axis and axis not in axes]:
        raise invalid(f"a value of shape {describe(given.axes)} cannot be stored to a tile of shape {describe(axes)}")
    target = to_dtype(view.dtype)
    term = in_scope(convert(given, view.dtype).term)
    if term.op == "cast" and term.attr == Cast(target) and term.args[0].dtype is term.dtype:
        term = term.args[0]  # the store itself rounds
    trace.record("store", held_as(target), (term,), (access, tuple(trace.open_axes()))).line = line_of()
