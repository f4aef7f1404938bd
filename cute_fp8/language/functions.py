"""Torch's pointwise functions, activations and casts, composed from the operations of `codegen.operations`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from codegen.ir import Cast
from codegen.operations import OPERATIONS
from cute_fp8.casting import check_rounding
from cute_fp8.dtypes import to_dtype
from cute_fp8.language.errors import invalid, unsupported
from cute_fp8.language.graph import Position, current
from cute_fp8.language.shapes import axes_of
from cute_fp8.language.values import (
    FUNCTIONS,
    Tile,
    Value,
    apply,
    as_value,
    constant,
    convert,
    dispatch,
    operand,
    result_type,
    spelled_as,
)
from mma_support import DType


def _primitive(op: str) -> Callable[..., Value]:
    by_arity: dict[int, Callable[..., Value]] = {
        1: lambda x: apply(op, x),
        2: lambda x, other: apply(op, x, other),
        3: lambda condition, x, other: apply(op, condition, x, other),
    }
    return by_arity[OPERATIONS[op].arity]


FUNCTIONS.update({op: _primitive(op) for op in OPERATIONS})


def _moved(result: Value, x: Any, number: Any, move: Callable[[Position, int], Position | None]) -> Value:
    """Keeps track of arithmetic on a tile's index for as long as it can be folded into an address."""
    if isinstance(x, Value) and x.position and isinstance(number, int):
        result.position = move(x.position, int(number))
        if result.position:
            result.term.grain = {result.position.axis: result.position.divisor}
    return result


def _shifted(position: Position, number: int) -> Position:
    return position._replace(offset=position.offset + number)


def _stretched(position: Position, number: int) -> Position | None:
    return position._replace(step=position.step * number, offset=position.offset * number) if number > 0 else None


def _divided(position: Position, number: int) -> Position | None:
    axis, divisor, step, offset = position
    if number > 0 and step % number == 0:
        return Position(axis, divisor, step // number, offset // number)
    if number > 0 and number % step == 0 and offset % number < step:
        return Position(axis, divisor * number // step, 1, offset // number)
    return None


def _commutative(op: str, x: Any, other: Any, move: Callable[[Position, int], Position | None]) -> Value:
    x, other = operand(x), operand(other)
    result = apply(op, x, other)
    return _moved(result, other, x, move) if isinstance(x, int) else _moved(result, x, other, move)


def scaled(x: Any, factor: Any) -> Any:
    return x if type(factor) in (int, float) and factor == 1 else x * factor


@spelled_as("add")
def _add(x: Any, other: Any, *, alpha: Any = 1) -> Value:
    return _commutative("add", x, scaled(other, alpha), _shifted)


@spelled_as("mul")
def _mul(x: Any, other: Any) -> Value:
    return _commutative("mul", x, other, _stretched)


@spelled_as("sub")
def _sub(x: Any, other: Any, *, alpha: Any = 1) -> Value:
    x, other = operand(x), operand(scaled(other, alpha))
    return _moved(apply("sub", x, other), x, other, lambda position, number: _shifted(position, -number))


@spelled_as("div")
def _div(x: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
    x, other = operand(x), operand(other)
    if rounding_mode not in (None, "floor", "trunc"):
        raise invalid(f"rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}")
    if rounding_mode is None:
        return apply("div", x, other)
    if result_type(x, other).is_floating_point:
        return _rounded_quotient(x, other, rounding_mode)
    if type(other) is int and other == 0:
        raise invalid("integer division by zero")
    floor = apply("floor_divide", x, other)
    if rounding_mode == "floor":
        return _moved(floor, x, other, _divided)
    return floor + ((floor < 0) & (floor * other != x))


@spelled_as("floor_divide")
def _floor_divide(x: Any, other: Any) -> Value:
    return _div(x, other, rounding_mode="floor")


@spelled_as("remainder")
def _remainder(x: Any, other: Any) -> Value:
    if result_type(operand(x), operand(other)).is_floating_point:
        raise unsupported("the remainder of floats is not available; write x - torch.floor(x / y) * y")
    return apply("remainder", x, other)


@spelled_as("pow")
def _pow(x: Any, exponent: Any) -> Value:
    x, exponent = operand(x), operand(exponent)
    if type(exponent) in (int, float):
        if exponent == 1:
            return as_value(x)
        if exponent == 2:
            return x * x
        if op := {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}.get(exponent):
            return apply(op, x)
        exponent = constant(exponent)
    if not result_type(x, exponent).is_floating_point:
        raise unsupported("powers of integers are not available; multiply them, or call .float() first")
    return _cube(x) if type(exponent) is type(constant(3)) and exponent == 3 else apply("pow", x, exponent)


@spelled_as("clamp")
def _clamp(x: Any, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else apply("maximum", x, min)
    return x if max is None else apply("minimum", x, max)


def _rounding(op: str) -> Callable[[Any], Value]:
    return lambda x: apply(op, x) if as_value(x).dtype.is_floating_point else as_value(x)


def _truth(x: Any) -> Value:
    return convert(operand(x), torch.bool)


def in_float32(function: Callable[..., Value]) -> Callable[..., Value]:
    """Makes a composite function round once, as torch's kernel for it does."""

    @functools.wraps(function)
    def rounded_once(*args: Any, **kwargs: Any) -> Value:
        operands = [operand(each) if isinstance(each, Tile | torch.Tensor) else each for each in args]
        dtype = result_type(*(each for each in operands if isinstance(each, Value | float)), 0.0)
        wide = [convert(each, torch.float32) if isinstance(each, Value) else each for each in operands]
        return convert(function(*wide, **kwargs), dtype)

    return rounded_once


_cube = in_float32(lambda x: x * x * x)
_rounded_quotient = in_float32(lambda x, other, mode: apply(mode, apply("div", x, other)))


def _softplus(x: Value, beta: Any = 1, threshold: Any = constant(20.0)) -> Value:  # noqa: B008
    stretched = scaled(x, beta)
    soft = stretched.exp().log1p()
    return apply("where", stretched > threshold, x, soft if stretched is x else soft / beta)


def _elu(x: Value, alpha: Any = 1) -> Value:
    return apply("where", x > 0, x, scaled(x.expm1(), alpha))


def _hardsigmoid(x: Value) -> Value:
    return _clamp(x + constant(3.0), 0, constant(6.0)) * constant(1 / 6)


def _gelu(x: Any, approximate: str = "none") -> Value:
    if approximate not in ("none", "tanh"):
        raise invalid(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return apply("gelu" if approximate == "none" else "gelu_tanh", x)


def _nan_to_num(x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(x.dtype).max
    result = apply("where", x != x, 0 if nan is None else nan, x)
    result = apply("where", x == math.inf, constant(largest) if posinf is None else posinf, result)
    return apply("where", x == -math.inf, constant(-largest) if neginf is None else neginf, result)


def _shift(op: str) -> Callable[[Value, int], Value]:
    def shift(x: Value, other: int) -> Value:
        if not isinstance(other, int) or as_value(x).dtype.is_floating_point:
            raise unsupported("only an integer tile can be shifted, and only by a Python int")
        return dispatch(op, x, 1 << other)

    return shift


_COMPOSITES: dict[str, Callable[..., Value]] = {
    "leaky_relu": lambda x, negative_slope=0.01: apply("where", x > 0, x, x * negative_slope),
    "elu": _elu,
    "celu": lambda x, alpha=1: apply("where", x > 0, x, (x / alpha).expm1() * alpha),
    "selu": lambda x: _elu(x, constant(1.6732632423543772)) * constant(1.0507009873554805),
    "softplus": _softplus,
    "mish": lambda x: x * _softplus(x).tanh(),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "softsign": lambda x: x / (1 + x.abs()),
    "tanhshrink": lambda x: x - x.tanh(),
    "softshrink": lambda x, lambd=0.5: x - _clamp(x, -lambd, lambd),
    "hardshrink": lambda x, lambd=0.5: apply("where", x.abs() <= lambd, 0, x),
    "log_sigmoid": lambda x: _clamp(x, max=0) - (-x.abs()).exp().log1p(),
    "log10": lambda x: x.log2() * constant(math.log10(2)),
    "erfc": lambda x: 1 - x.erf(),
    "tan": lambda x: x.sin() / x.cos(),
    "sinh": lambda x: (x.expm1() - (-x).expm1()) * constant(0.5),
    "cosh": lambda x: (x.exp() + (-x).exp()) * constant(0.5),
    "logit": lambda x: (x / (1 - x)).log(),
    "prelu": lambda x, weight: apply("where", x > 0, x, x * weight),
    "frac": lambda x: x - x.trunc(),
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "addcmul": lambda x, tensor1, tensor2, value=1: x + scaled(tensor1 * tensor2, value),
    "addcdiv": lambda x, tensor1, tensor2, value=1: x + scaled(tensor1 / tensor2, value),
}
FUNCTIONS.update({name: in_float32(function) for name, function in _COMPOSITES.items()})
FUNCTIONS.update({op: _rounding(op) for op in ("floor", "ceil", "round", "trunc")})
FUNCTIONS.update(
    gelu=_gelu,
    relu=lambda x: _clamp(x, 0),
    relu6=lambda x: _clamp(x, 0, constant(6)),
    hardtanh=lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    threshold=lambda x, threshold, value: apply("where", x <= threshold, value, x),
    clamp_min=lambda x, min: _clamp(x, min),
    clamp_max=lambda x, max: _clamp(x, max=max),
    masked_fill=lambda x, mask, value: convert(apply("where", mask, value, x), x.dtype),
    rsub=lambda x, other, alpha=1: _sub(other, x, alpha=alpha),
    square=lambda x: x * x,
    sign=lambda x: convert(x > 0, x.dtype) - convert(x < 0, x.dtype),
    isnan=lambda x: x != x,
    isinf=lambda x: x.abs() == math.inf,
    isfinite=lambda x: x.abs() < math.inf,
    nan_to_num=_nan_to_num,
    logical_and=lambda x, other: _truth(x) & _truth(other),
    logical_or=lambda x, other: _truth(x) | _truth(other),
    logical_xor=lambda x, other: _truth(x) ^ _truth(other),
    logical_not=lambda x: ~_truth(x),
    lshift=_shift("mul"),
    rshift=_shift("floor_divide"),
    clone=lambda x: as_value(x).along(as_value(x).axes),
)
_SYNONYMS = {
    "multiply": "mul", "subtract": "sub", "divide": "div", "true_divide": "div", "truediv": "div",
    "floordiv": "floor_divide", "mod": "remainder", "negative": "neg", "absolute": "abs", "clip": "clamp",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "invert": "bitwise_not", "sgn": "sign",
    "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne", "fix": "trunc",
    "special_expit": "sigmoid", "special_erf": "erf", "special_erfc": "erfc", "special_exp2": "exp2",
    "special_expm1": "expm1", "special_log1p": "log1p",
    "pos": "clone", "positive": "clone", "contiguous": "clone", "detach": "clone", "item": "clone",
}  # fmt: skip
FUNCTIONS.update({synonym: FUNCTIONS[name] for synonym, name in _SYNONYMS.items()})
Value.where = lambda self, condition, other: apply("where", condition, self, other)  # type: ignore[attr-defined]


@spelled_as("to", "type", "type_as")
def _to(x: Any, *args: Any, **kwargs: Any) -> Value:
    asked = [getattr(each, "dtype", each) for each in (*args, *kwargs.values())]
    dtype = next((each for each in asked if isinstance(each, torch.dtype)), None)
    if dtype is torch.float64:
        raise unsupported("kernels compute in float32; leave out the cast to float64")
    return convert(operand(x), dtype) if dtype else as_value(x)


for _name in ("float", "double", "half", "bfloat16", "int", "long", "short", "bool"):
    FUNCTIONS[_name] = functools.partial(_to, dtype=getattr(torch, _name))


def cast(x: Any, dtype: torch.dtype, *, saturate: bool = True, rounding: str | None = None, seed: Any = None) -> Value:
    """Converts a tile by the rules of `cute_fp8.cast`. Stochastic rounding needs a `seed`: an int, or a tensor's."""
    target = to_dtype(dtype)
    if not (target.is_float and target.bits == 8):
        if rounding not in (None, "nearest") or seed is not None:
            raise invalid(f"the rounding can be chosen only for 8-bit floats, not for {dtype}")
        return _to(x, dtype)
    is_default = check_rounding(dtype, rounding) == check_rounding(dtype, None)
    options = Cast(target, bool(saturate), None if is_default else rounding)
    if (seed is not None) != (rounding == "stochastic"):
        raise invalid("stochastic rounding needs a seed, and no other rounding takes one")
    value = convert(operand(x), torch.float32)
    if seed is None:
        return convert(value, dtype, options)
    position = convert(0, torch.int64)
    for axis in current().open_axes()[current().loops[0].offsets is not None :]:
        position = position * axis.size + convert(Tile(axis).index, torch.int64).along(())
    terms = (value.term, convert(operand(seed), torch.int64).term, position.term)
    return Value(current().record("cast", DType.F32, terms, options), dtype, value.axes)


@spelled_as("full")
def full(shape: Any, fill_value: Any, dtype: torch.dtype | None = torch.float32, device: Any = None) -> Value:
    """A tile of one number. `shape` lists tiles, and 1 for a dimension that broadcasts."""
    return convert(operand(fill_value), dtype or torch.float32).along(axes_of(shape))


def zeros(shape: Any, dtype: torch.dtype = torch.float32, device: Any = None) -> Value:
    """A tile of zeros, such as an accumulator's first value."""
    return full(shape, 0, dtype)


def _filled(number: int) -> Callable[..., Value]:
    return lambda *shape, dtype=None, device=None: full(shape, number, dtype)


@spelled_as("full_like")
def _full_like(x: Value, fill_value: Any, dtype: torch.dtype | None = None, device: Any = None) -> Value:
    return full(x.shape, fill_value, dtype or x.dtype)


FUNCTIONS.update(
    zeros=_filled(0),
    ones=_filled(1),
    zeros_like=functools.partial(_full_like, fill_value=0),
    ones_like=functools.partial(_full_like, fill_value=1),
)
