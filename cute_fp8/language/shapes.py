"""Functions that rearrange a tile's dimensions."""

from typing import Any

import torch

from cute_fp8.language.errors import invalid, unsupported
from cute_fp8.language.graph import Axis
from cute_fp8.language.values import (
    FUNCTIONS,
    Axes,
    Tile,
    Value,
    as_value,
    broadcast,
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


def dims_of(x: Value, dim: Any) -> list[int]:
    if dim is None or dim == () or dim == []:
        return list(range(x.ndim))
    return sorted({_dim(each, x.ndim) for each in _flat([dim])})


@spelled_as("squeeze")
def _squeeze(x: Value, dim: Any = None) -> Value:
    dims = dims_of(x, dim)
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


FUNCTIONS.update(
    t=lambda x: x.T,
    dim=lambda x: x.ndim,
    size=lambda x, dim=None: x.shape if dim is None else x.shape[_dim(dim, x.ndim)],
    outer=lambda x, vec2: as_value(x)[:, None] * as_value(vec2)[None, :],
    expand_as=lambda x, other: _expand(x, other.shape),
)
