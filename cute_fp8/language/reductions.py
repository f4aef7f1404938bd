"""Reductions over a tile's rows or columns, and the statistics that are made of them."""

import functools
import math
import operator
from typing import Any, Literal

import torch

from cute_fp8.language.errors import line_of, unsupported
from cute_fp8.language.functions import in_float32
from cute_fp8.language.graph import current
from cute_fp8.language.shapes import dims_of
from cute_fp8.language.values import FUNCTIONS, Value, apply, as_value, convert, describe, operand, spelled_as


def _reduce(kind: Literal["sum", "amax", "amin"], x: Any, dim: Any = None, keepdim: bool = False) -> Value:
    x = as_value(x)
    dims = dims_of(x, dim)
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


def _count(x: Value, dim: Any) -> Any:
    """How many elements a reduction takes in, which is fewer in the last tile."""
    return functools.reduce(operator.mul, [operand(x.shape[at]) for at in dims_of(x, dim)] or [1])


@spelled_as("mean")
def _mean(x: Value, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    return convert(_sum(x, dim, keepdim, dtype=torch.float32) / _count(x, dim), dtype or x.dtype)


@spelled_as("var")
@in_float32
def _var(x: Value, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None) -> Value:
    squares = _sum((x - _mean(x, dim, keepdim=True)).square(), dim, keepdim)
    return squares / (_count(x, dim) - (int(unbiased) if correction is None else correction))


@spelled_as("linalg_vector_norm")
@in_float32
def _vector_norm(x: Value, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Value:
    if ord == math.inf:
        return _reduce("amax", x.abs(), dim, keepdim)
    if ord not in (1, 2):
        raise unsupported(f"a tile's norm can be of order 1, 2 or infinity, not {ord!r}; compose others from sum")
    return _sum(x.abs(), dim, keepdim) if ord == 1 else _sum(x.square(), dim, keepdim).sqrt()


@spelled_as("norm")
def _norm(x: Value, p: Any = 2, dim: Any = None, keepdim: bool = False, out: None = None, dtype: Any = None) -> Value:
    if out is not None:
        raise unsupported("a tile's `norm` takes no out=")
    return _vector_norm(x.to(dtype), 2 if p == "fro" else p, dim, keepdim)


@spelled_as("logsumexp", "special_logsumexp")
@in_float32
def _logsumexp(x: Value, dim: Any, keepdim: bool = False) -> Value:
    top = _reduce("amax", x, dim, keepdim=True)
    top = apply("where", top.isinf(), 0, top)
    total = _sum((x - top).exp(), dim, keepdim).log()
    return total + (top if keepdim else top.squeeze(dims_of(x, dim)))


def _softmax(logarithm: bool, x: Value, dim: Any, dtype: torch.dtype | None = None, _stacklevel: int = 0) -> Value:
    if dim is None:
        raise unsupported("a tile's softmax needs its dim=")
    shifted = x.float() - _reduce("amax", x.float(), dim, keepdim=True)
    mass = _sum(shifted.exp(), dim, keepdim=True)
    return convert(shifted - mass.log() if logarithm else shifted.exp() / mass, dtype or x.dtype)


@spelled_as("rms_norm")
@in_float32
def _rms_norm(x: Value, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Value:
    if len(normalized_shape) != 1 or not x.axes or not x.axes[-1]:
        raise unsupported("a tile can be normalized only along its last dimension")
    if isinstance(normalized_shape[0], int) and normalized_shape[0] != x.axes[-1].block:
        raise unsupported(f"to normalize runs of {normalized_shape[0]}, pass that as block_size= to their cl.tile")
    unit = x * (_mean(x.square(), -1, keepdim=True) + (torch.finfo(torch.float32).eps if eps is None else eps)).rsqrt()
    return unit if weight is None else unit * weight


@spelled_as("layer_norm")
@in_float32
def _layer_norm(x: Value, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Value:
    unit = _rms_norm(x - _mean(x, -1, keepdim=True), normalized_shape, weight, eps)
    return unit if bias is None else unit + bias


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
    std=in_float32(lambda *args, **kwargs: _var(*args, **kwargs).sqrt()),
    normalize=in_float32(lambda x, p=2, dim=1, eps=1e-12, out=None: x / _norm(x, p, dim, True, out).clamp(min=eps)),
    softmax=functools.partial(_softmax, False),
    log_softmax=functools.partial(_softmax, True),
)
