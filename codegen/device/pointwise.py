"""The rows of `codegen.operations`, on fragments."""

import functools
import math
import operator
from collections.abc import Callable

import cutlass
from cutlass import Float32, cute

from codegen.device.control import Value, select
from codegen.device.convert import decode, encode, random_bits
from codegen.device.fragment import Fragment, elementwise
from codegen.ir import Cast
from mma_support import DType

# A polynomial for log2 of the normal distribution's tail on [0, 6], lowest power first. GELU is within 2e-7 with it.
_TAIL = (-0.99999899, -1.15114892, -0.45891336, -0.05324639, 0.0079888394, -0.00074568513, 3.0900068e-05)
_TAIL_END = 6.0
_LOG2_E = math.log2(math.e)


def _rounded(floats: Callable[..., Value], integers: Callable[..., Value]) -> Callable[..., Fragment]:
    """Naming the rounding keeps the compiler from fusing operations in one tiling and not in another."""
    nearest = cute.math.RoundingMode.NEAREST_EVEN
    return elementwise(lambda x, y: floats(x, y, rounding=nearest) if x.dtype.is_float else integers(x, y))


def _max(x: Value, y: Value) -> Value:
    return cute.math.max(x, type(x)(y), propagate_nan=True)


def _min(x: Value, y: Value) -> Value:
    return cute.math.min(x, type(x)(y), propagate_nan=True)


def _exp2(x: Value) -> Value:
    return cute.math.exp2(x, approx=True, ftz=True)


def _logistic(exponent: Value) -> Value:
    """1 / (1 + 2 ** exponent), in two special-function instructions."""
    return cute.math.rcp(_exp2(exponent) + 1.0, approx=True, ftz=True)


def _gelu(x: Value) -> Value:
    distance = cute.math.min(cute.math.abs(x), Float32(_TAIL_END))
    log_tail = functools.reduce(lambda total, term: cute.math.fma(total, distance, term), map(Float32, _TAIL[::-1]))
    return cute.math.fma(-distance, _exp2(log_tail), _max(x, 0.0))


def _gelu_tanh(x: Value) -> Value:
    slope = -2 * math.sqrt(2 / math.pi) * _LOG2_E
    return x * _logistic(x * cute.math.fma(x * x, Float32(0.044715 * slope), Float32(slope)))


def _floor_divide(x: Value, y: Value) -> Value:
    """The DSL's signed division is avoided: its versions disagree on negative numbers."""
    unsigned = cutlass.Uint64 if x.dtype.width == 64 else cutlass.Uint32
    negative = (x < 0) != (y < 0)
    top, bottom = (unsigned(cute.math.abs(value)) for value in (x, y))
    quotient = type(x)(select(negative, top + bottom - unsigned(1), top) // bottom)
    return select(negative, -quotient, quotient)


def constant(value: float, dtype: DType) -> Fragment:
    return [[getattr(cutlass, dtype.cutlass_name)(value)]]


def cast(rule: Cast, software: bool, values: Fragment, *seed_and_position: Fragment) -> Fragment:
    def rounded(value: Value, *key: Value) -> Value:
        words = encode([value], rule, software, [random_bits(*key)] if key else None)
        return decode(words, rule.dtype, 1, software)[0]

    return elementwise(rounded)(values, *seed_and_position)


add = _rounded(cute.math.add, operator.add)
sub = _rounded(lambda x, y, rounding: cute.math.add(x, -y, rounding=rounding), operator.sub)
mul = _rounded(cute.math.mul, operator.mul)
fma = elementwise(cute.math.fma)
div = elementwise(functools.partial(cute.math.div, full=True))
pow = elementwise(cute.math.pow)
floor_divide = elementwise(_floor_divide)
remainder = elementwise(lambda x, y: x - y * _floor_divide(x, y))
maximum = elementwise(_max)
minimum = elementwise(_min)
neg = elementwise(operator.neg)
abs = elementwise(cute.math.abs)
bitwise_and = elementwise(operator.and_)
bitwise_or = elementwise(operator.or_)
bitwise_xor = elementwise(operator.xor)
bitwise_not = elementwise(lambda x: x ^ type(x)(True if isinstance(x, cutlass.Boolean) else -1))
where = elementwise(select)

lt = elementwise(operator.lt)
le = elementwise(operator.le)
gt = elementwise(operator.gt)
ge = elementwise(operator.ge)
eq = elementwise(operator.eq)
ne = elementwise(lambda x, y: (x == y) ^ cutlass.Boolean(True))

exp = elementwise(lambda x: cute.math.exp2(x * _LOG2_E, approx=True))
exp2 = elementwise(functools.partial(cute.math.exp2, approx=True))
expm1 = elementwise(cute.math.expm1)
log = elementwise(cute.math.log)
log2 = elementwise(cute.math.log2)
log1p = elementwise(cute.math.log1p)
sqrt = elementwise(functools.partial(cute.math.sqrt, approx=True))
rsqrt = elementwise(cute.math.rsqrt)
reciprocal = elementwise(cute.math.rcp)
sin = elementwise(cute.math.sin)
cos = elementwise(cute.math.cos)
tanh = elementwise(cute.math.tanh)
erf = elementwise(cute.math.erf)
floor = elementwise(cute.math.floor)
ceil = elementwise(cute.math.ceil)
round = elementwise(cute.math.roundeven)
trunc = elementwise(cute.math.trunc)
sigmoid = elementwise(lambda x: _logistic(x * -_LOG2_E))
silu = elementwise(lambda x: x * _logistic(x * -_LOG2_E))
gelu = elementwise(_gelu)
gelu_tanh = elementwise(_gelu_tanh)
