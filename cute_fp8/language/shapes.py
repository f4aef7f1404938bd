"""Functions that rearrange a tile's dimensions or reduce over them."""

import functools
from typing import Any, Literal

import torch

from cute_fp8.language.errors import invalid, line_of, unsupported
from cute_fp8.language.graph import Axis, current
from cute_fp8.language.values import (
    FUNCTIONS,
    Axes,
    Tile,
    Value,
    apply,
    as_value,
    broadcast,
    convert,
    describe,
    spelled_as,
)


def _flat(sizes: Any) -> tuple[Any, ...]:
    """Torch takes sizes and dimensions as one sequence or as separate arguments."""
    return tuple(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], list | tuple) else sizes)


def axes_of(shape: Any) -> Axes:
    sizes = _flat(shape) if isinstance(shape, list | tuple) else (shape,)
    if not all(isinstance(size, Tile) or (isinstance(size, int) and size == 1) for size in sizes):
        raise unsupported(f"a tile's shape lists tiles and ones, not {list(sizes)}; loop over each size with cl.tile")
    return broadcast(tuple(size.axis if isinstance(size, Tile) else None for size in sizes))


def _dim(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise invalid(f"dimension {dim} is out of range for a tile with {rank} dimensions")
    return dim % rank


def _single(axis: Axis | None) -> bool:
    return axis is None or axis.block == 1


def expand_ellipsis(index: Any, rank: int) -> list[Any]:
    """An index with one entry for each dimension, besides its Nones."""
    entries = list(index) if isinstance(index, tuple | list) else [index]
    missing = rank - sum(entry is not None and entry is not ... for entry in entries)
    if missing < 0:
        raise invalid(f"{rank - missing} indices were given for {rank} dimensions")
    at = next((place for place, entry in enumerate(entries) if entry is ...), len(entries))
    return [*entries[:at], *[slice(None)] * missing, *entries[at + 1 :]]


def subscript(x: Value, index: Any) -> Value:
    remaining = iter(x.axes)
    axes = []
    for entry in expand_ellipsis(index, x.ndim):
        axis = None if entry is None else next(remaining)
        if entry is None or (isinstance(entry, slice) and entry == slice(None)):
            axes.append(axis)
        elif not (isinstance(entry, int) and entry in (0, -1) and _single(axis)):
            raise unsupported(
                "a tile can be indexed only with `:` and None; to work on two halves of a product, "
                "give each its own dot, as with w[k, j] and w[k, j.index + n]"
            )
    return x.along(axes)


@spelled_as("unsqueeze")
def _unsqueeze(x: Value, dim: int) -> Value:
    at = _dim(dim, x.ndim + 1)
    return x.along((*x.axes[:at], None, *x.axes[at:]))


def _dims(x: Value, dim: Any) -> list[int]:
    if dim is None or dim == () or dim == []:
        return list(range(x.ndim))
    return sorted({_dim(each, x.ndim) for each in _flat([dim])})


@spelled_as("squeeze")
def _squeeze(x: Value, dim: Any = None) -> Value:
    dims = _dims(x, dim)
    return x.along(axis for at, axis in enumerate(x.axes) if not (at in dims and _single(axis)))


@spelled_as("permute")
def _permute(x: Value, *dims: Any) -> Value:
    order = [_dim(dim, x.ndim) for dim in _flat(dims)]
    if sorted(order) != list(range(x.ndim)):
        raise invalid(f"{order} is not an order of {x.ndim} dimensions")
    return x.along(x.axes[dim] for dim in order)


@spelled_as("transpose", "swapaxes", "swapdims")
def _transpose(x: Value, dim0: int, dim1: int) -> Value:
    order = list(range(x.ndim))
    order[_dim(dim0, x.ndim)], order[_dim(dim1, x.ndim)] = dim1, dim0
    return _permute(x, order)


@spelled_as("reshape", "view")
def _reshape(x: Value, *shape: Any) -> Value:
    kept = [axis for axis in x.axes if not _single(axis)]
    sizes = _flat(shape)
    if any(isinstance(size, torch.dtype) for size in sizes):
        raise unsupported("a tile's bits cannot be viewed as another type; view the tensor before it is indexed")
    named = [size.axis for size in sizes if isinstance(size, Tile)]
    rest = next((Tile(axis) for axis in kept if axis and axis not in named), 1)
    axes = axes_of([rest if isinstance(size, int) and size == -1 else size for size in sizes])
    if kept != [axis for axis in axes if not _single(axis)]:
        raise unsupported("a tile can be reshaped only by adding or removing dimensions of size 1")
    return x.along(axes)


@spelled_as("expand", "broadcast_to")
def _expand(x: Value, *shape: Any) -> Value:
    sizes = [1 if isinstance(size, int) and size == -1 else size for size in _flat(shape)]
    return x.along(broadcast(x.axes, axes_of(sizes)))


def _reduce(kind: Literal["sum", "amax", "amin"], x: Any, dim: Any = None, keepdim: bool = False) -> Value:
    x = as_value(x)
    dims = _dims(x, dim)
    dtype = x.dtype
    if kind == "sum" and not dtype.is_floating_point:
        dtype = torch.int64 if dtype is torch.int64 else torch.int32
    wide = convert(x, torch.float32 if x.dtype.is_floating_point or x.dtype is torch.bool else dtype)
    term = wide.term
    for axis in (x.axes[at] for at in dims):
        if axis is None or axis.block == 1:
            continue
        if axis.block is None:
            raise unsupported(
                f"the {kind} of {describe(x.axes)} would depend on the tile's size; pass block_size= to the cl.tile "
                "of an output axis. Along K, only cl.dot can sum"
            )
        term = current().record("reduce", term.dtype, (term,), (kind, axis))
        term.line = line_of()
        term.grain[axis] = axis.block if term.grain.get(axis, 1) % axis.block else term.grain.get(axis, axis.block)
    axes = tuple(None if at in dims else axis for at, axis in enumerate(x.axes) if keepdim or at not in dims)
    return convert(Value(term, wide.dtype, axes), dtype)


@spelled_as("sum")
def _sum(x: Any, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    return _reduce("sum", as_value(x).to(dtype), dim, keepdim)


@spelled_as("mean")
def _mean(x: Value, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    mean = _sum(x, dim, keepdim, dtype=torch.float32)
    for axis in filter(None, (x.axes[at] for at in _dims(x, dim))):
        mean = mean / (Tile(axis).end - Tile(axis).begin)
    return convert(mean, dtype or x.dtype)


def _extreme(kind: Literal["amax", "amin"], op: str, x: Any, other: Any = None, *args: Any, **kwargs: Any) -> Value:
    if type(other) is int or args or kwargs:
        raise unsupported(f"`{kind[1:]}` along a dimension also gives indices, which kernels lack; write `{kind}`")
    return _reduce(kind, x) if other is None else apply(op, x, other)


FUNCTIONS.update(
    amax=functools.partial(_reduce, "amax"),
    amin=functools.partial(_reduce, "amin"),
    any=lambda x, dim=None, keepdim=False: _reduce("amax", x.bool(), dim, keepdim),
    all=lambda x, dim=None, keepdim=False: _reduce("amin", x.bool(), dim, keepdim),
    max=functools.partial(_extreme, "amax", "maximum"),
    min=functools.partial(_extreme, "amin", "minimum"),
    t=lambda x: x.T,
    dim=lambda x: x.ndim,
    size=lambda x, dim=None: x.shape if dim is None else x.shape[_dim(dim, x.ndim)],
    expand_as=lambda x, other: _expand(x, other.shape),
)
