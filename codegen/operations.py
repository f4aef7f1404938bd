"""The pointwise operations: one row serves the tracer, the interpreter and the emitter.

An operation has torch's name and torch's meaning. Its device code is the function of that name in
`codegen.device.pointwise`. Anything else that the language offers is composed from these by the tracer.
"""

from typing import Literal, NamedTuple


class Operation(NamedTuple):
    """`takes` is the kind of its arguments, which the tracer has cast to one type (`where`'s condition aside)."""

    arity: int
    takes: Literal["float", "number", "integer", "bits", "any"]  # "bits" is integer or bool
    gives_bool: bool = False
    symbol: str | None = None  # the Python operator that spells it


_FLOAT_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "reciprocal", "sin", "cos", "tanh", "erf"),
    *("floor", "ceil", "round", "trunc", "sigmoid", "silu", "gelu", "gelu_tanh"),
)
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}

OPERATIONS: dict[str, Operation] = {
    "add": Operation(2, "number", symbol="+"),
    "sub": Operation(2, "number", symbol="-"),
    "mul": Operation(2, "number", symbol="*"),
    "div": Operation(2, "float", symbol="/"),
    "pow": Operation(2, "float"),
    "floor_divide": Operation(2, "integer", symbol="//"),
    "remainder": Operation(2, "integer", symbol="%"),
    "maximum": Operation(2, "number"),
    "minimum": Operation(2, "number"),
    "neg": Operation(1, "number"),
    "abs": Operation(1, "number"),
    "bitwise_and": Operation(2, "bits", symbol="&"),
    "bitwise_or": Operation(2, "bits", symbol="|"),
    "bitwise_xor": Operation(2, "bits", symbol="^"),
    "bitwise_not": Operation(1, "bits"),
    "where": Operation(3, "any"),
    **{name: Operation(1, "float") for name in _FLOAT_FUNCTIONS},
    **{name: Operation(2, "number", gives_bool=True, symbol=symbol) for name, symbol in _COMPARISONS.items()},
}
