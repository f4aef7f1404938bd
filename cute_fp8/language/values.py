"""The objects that stand for tiles and their values while a kernel is traced, and torch's typing rules for them."""

import functools
import numbers
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

from codegen.ir import Cast, held_as
from codegen.operations import OPERATIONS
from cute_fp8.dtypes import to_dtype
from cute_fp8.language.errors import invalid, unsupported
from cute_fp8.language.floats import FloatArgument
from cute_fp8.language.graph import Access, Axis, Position, Term, current
from mma_support import DType

Axes = tuple[Axis | None, ...]  # None is a dimension of size 1

# By the name that torch gives it as a function, a method or an operator. The other modules fill this in.
FUNCTIONS: dict[str, Callable[..., Any]] = {}

_EIGHT_BIT_FLOATS = (torch.float8_e4m3fn, torch.float8_e5m2)
_HOLDS_EXACTLY = {
    torch.float16: _EIGHT_BIT_FLOATS,
    torch.bfloat16: (*_EIGHT_BIT_FLOATS, torch.float8_e8m0fnu),
    torch.int16: (torch.int8, torch.uint8),
}
# Torch has no arithmetic on these.
_COMPUTED_AS = {
    **dict.fromkeys((*_HOLDS_EXACTLY[torch.bfloat16], torch.float64), torch.float32),
    **{torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64},
}


def spelled_as(*names: str) -> Callable[[Any], Any]:
    """Offers a function to kernels under torch's names for it."""

    def register(function: Any) -> Any:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def dispatch(name: str, *args: Any, **kwargs: Any) -> Any:
    """Calls the language's version of a torch function or method."""
    in_place = kwargs.pop("inplace", False) or (name.endswith("_") and not name.endswith("__"))
    function = FUNCTIONS.get(name.strip("_"))
    if function is None:
        raise unsupported(f"the tile language has no `{name}`; compose it from pointwise functions, sum and amax")
    if "input" in kwargs:
        args = (kwargs.pop("input"), *args)
    try:
        result = function(*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        reason = str(error).partition("() ")[2] or error
        raise unsupported(f"the tile language's `{name}` does not take these arguments: {reason}") from None
    if not in_place:
        return result
    target = args[0]
    if not isinstance(target, Value):
        raise unsupported(f"`{name}` would change a whole tensor; write `tensor[i, j] = value`")
    target.term, target.axes, target.position = convert(result, target.dtype).term, result.axes, result.position
    return target


def _operator(name: str) -> Callable[..., Any]:
    return lambda *args: dispatch(name, *args)


def _reflected(name: str) -> Callable[..., Any]:
    return lambda self, other: dispatch(name, other, self)


class Proxy:
    """Sends Python's operators and torch's methods to `FUNCTIONS`."""

    __slots__ = ()
    __array_ufunc__ = None  # a numpy scalar on the left defers to us
    __hash__ = object.__hash__

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("truediv"), _reflected("truediv")
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _reflected("floordiv")
    __mod__, __rmod__ = _operator("mod"), _reflected("mod")
    __pow__, __rpow__ = _operator("pow"), _reflected("pow")
    __matmul__, __rmatmul__ = _operator("matmul"), _reflected("matmul")
    __and__, __rand__ = _operator("and"), _reflected("and")
    __or__, __ror__ = _operator("or"), _reflected("or")
    __xor__, __rxor__ = _operator("xor"), _reflected("xor")
    __lshift__, __rshift__ = _operator("lshift"), _operator("rshift")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __neg__, __pos__, __abs__, __invert__ = _operator("neg"), _operator("pos"), _operator("abs"), _operator("invert")
    __round__, __floor__, __ceil__ = _operator("round"), _operator("floor"), _operator("ceil")
    __getitem__, __setitem__ = _operator("getitem"), _operator("setitem")

    @classmethod
    def __torch_function__(cls, *_: Any) -> Any:
        """Gets the object past torch's argument parser, to the tracer."""
        return NotImplemented

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(dispatch, name, self)

    def __bool__(self) -> NoReturn:
        raise unsupported(
            "Python cannot branch on a tile's data or read it as a number; "
            "write torch.where for `if`, & and | for `and` and `or`, and torch.maximum for `max`"
        )

    __int__ = __float__ = __iter__ = __bool__


class Value(Proxy):
    """A tile of numbers, with a tensor's operators and methods. Each of its dimensions runs along a tile's axis."""

    __slots__ = ("axes", "dtype", "position", "term")

    def __init__(self, term: Term, dtype: torch.dtype, axes: Axes, position: Position | None = None) -> None:
        self.term, self.dtype, self.axes, self.position = term, dtype, axes, position

    def along(self, axes: Iterable[Axis | None]) -> "Value":
        return Value(self.term, self.dtype, tuple(axes), self.position)

    @property
    def shape(self) -> tuple["Tile | int", ...]:
        return tuple(1 if axis is None else Size(axis) for axis in self.axes)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def device(self) -> None:
        return None

    @property
    def T(self) -> "Value":
        return self.along(reversed(self.axes))

    @property
    def mT(self) -> "Value":
        return self.transpose(-1, -2)

    def __repr__(self) -> str:
        return f"Value({self.dtype}, {describe(self.axes)})"


class Tile(Proxy):
    """One tile of a loop's range. It indexes tensors, and in arithmetic it means its `index`."""

    __slots__ = ("axis", "start")

    def __init__(self, axis: Axis, start: int = 0) -> None:
        self.axis, self.start = axis, start

    @property
    def block_size(self) -> int:
        """The number of positions in a full tile."""
        if self.axis.block is None:
            raise unsupported(
                "the result would depend on the tile's size, which is not fixed; pass block_size= to its cl.tile"
            )
        return self.axis.block

    @property
    def index(self) -> Value:
        """The positions in the tile."""
        return self._first_of_each(1, "index").along((self.axis,))

    @property
    def begin(self) -> Value:
        """The tile's first position."""
        return self._first_of_each(self.block_size, "begin")

    @property
    def end(self) -> Value:
        """The tile's last position plus one."""
        return apply("minimum", self.begin + self.block_size, self.start + self.axis.size)

    @property
    def id(self) -> Value:
        """The tile's number."""
        return self.begin // constant(self.block_size)

    @property
    def count(self) -> int:
        """The number of tiles in the loop."""
        return -(-self.axis.size // self.block_size)

    def _first_of_each(self, run: int, op: str) -> Value:
        if self.axis not in current().open_axes():
            raise invalid("this tile's loop has ended")
        term = current().record(op, DType.I32, attr=self.axis)
        term.grain = {self.axis: run}
        value = Value(term, torch.int32, (), Position(self.axis, run, run))
        return value + self.start if self.start else value

    def __repr__(self) -> str:
        return f"Tile({self.axis.size})"


class Size(Tile):
    """An entry of a value's shape. In arithmetic it means the number of positions in the tile."""

    __slots__ = ()


class Constant(float):
    """A number that is part of a function's definition, and so of the compiled kernel."""


class IntegerConstant(int):
    """The same for an integer."""


def constant(number: float) -> Any:
    return IntegerConstant(number) if isinstance(number, int) else Constant(number)


def describe(axes: Axes) -> str:
    names = ("1" if axis is None else ":" if axis.number < 0 else f"tile{axis.number}" for axis in axes)
    return f"[{', '.join(names)}]"


def read(access: Access, axes: Axes) -> Value:
    dtype = access.view.dtype if access.packed is None else torch.int8
    term = current().record("load", held_as(to_dtype(dtype)), attr=access)
    term.grain = dict(access.dims)
    return Value(term, dtype, axes)


def operand(given: Any) -> Any:
    """A `Value` or a Python number, from anything that a kernel may compute with."""
    if type(given) in (Value, int, float, bool, FloatArgument, Constant, IntegerConstant):
        return given
    if isinstance(given, Tile):
        return given.end - given.begin if type(given) is Size else given.index
    if isinstance(given, torch.Tensor):
        return FUNCTIONS["load"](given, ...)
    if isinstance(given, numbers.Real):
        return int(given) if isinstance(given, numbers.Integral) else float(given)
    raise unsupported(f"a tile cannot be combined with a {type(given).__name__}; use a number or a tensor")


def as_value(given: Any) -> Value:
    given = operand(given)
    return given if isinstance(given, Value) else convert(given, _dtype_of(given))


def _dtype_of(given: Any) -> torch.dtype:
    if isinstance(given, Value):
        return _COMPUTED_AS.get(given.dtype, given.dtype)
    if isinstance(given, float):
        return torch.float32
    return torch.bool if isinstance(given, bool) else torch.int32 if -(2**31) <= given < 2**31 else torch.int64


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else 0 if dtype is torch.bool else 1


def result_type(*operands: Any) -> torch.dtype:
    """Torch's rule: the highest kind wins, and within it tiles come before 0-d values, and those before numbers."""
    ranked = [(_dtype_of(each), bool(each.axes) if isinstance(each, Value) else -1) for each in operands]
    best = max((_kind(dtype), rank) for dtype, rank in ranked)
    winners = {dtype for dtype, rank in ranked if (_kind(dtype), rank) == best}
    if best[0] == 1 and (torch.int64, -1) in ranked:
        return torch.int64
    return functools.reduce(torch.promote_types, winners)


def _number(number: Any, held: DType) -> Term:
    """Numbers are not on the tape, so that `acc = 0` starts an accumulator as `cl.zeros` does."""
    if type(number) not in (FloatArgument, Constant, IntegerConstant) or held is not DType.F32:
        if held is DType.F32:
            number = float(number)
        elif held is DType.BOOL:
            number = bool(number)
        elif type(number) is not IntegerConstant:
            number = int(number)
            if not -(2 ** (held.bits - 1)) <= number < 2 ** (held.bits - 1):
                raise invalid(f"{number} does not fit in {held.bits} bits")
    return Term("number", held, attr=number)


def convert(given: Any, dtype: torch.dtype, cast: Cast | None = None) -> Value:
    """An operand in another type. A cast that can change no value is left out."""
    target = to_dtype(dtype)
    if target is DType.I4:
        raise unsupported("a kernel cannot make INT4 codes; use cute_fp8.quantize")
    held = held_as(target)
    if not isinstance(given, Value):
        term = _number(given, held)
        exact = target is held or (type(given) in (int, float) and given in (0, 1) and target is not DType.E8M0)
        return Value(term if exact else current().record("cast", held, (term,), cast or Cast(target)), dtype, ())
    if given.dtype is dtype:
        return given
    position = given.position if target in (DType.I32, DType.I64) else None
    if given.term.dtype is held and (target is held or given.dtype in _HOLDS_EXACTLY.get(dtype, ())):
        return Value(given.term, dtype, given.axes, position)
    return Value(current().record("cast", held, (given.term,), cast or Cast(target)), dtype, given.axes, position)


def broadcast(*shapes: Axes) -> Axes:
    result: list[Axis | None] = []
    for dim in range(-max(map(len, shapes), default=0), 0):
        axes = {shape[dim] for shape in shapes if len(shape) >= -dim} - {None}
        if len(axes) > 1:
            raise invalid(
                f"the shapes {' and '.join(describe(shape) for shape in shapes if shape)} do not broadcast; "
                "index each tensor with tiles, and write [:, None] for a value that runs along the rows"
            )
        result.append(axes.pop() if axes else None)
    if len(set(result) - {None}) < len(result) - result.count(None):
        raise unsupported(f"the shape {describe(tuple(result))} uses a tile twice; give each dimension its own tile")
    return tuple(result)


def apply(op: str, *given: Any) -> Value:
    """One of `codegen.operations`. As in torch, a narrow type is computed in 32 bits and then rounded."""
    operation = OPERATIONS[op]
    condition = [convert(operand(given[0]), torch.bool)] if op == "where" else []
    operands = [operand(each) for each in given[len(condition) :]]
    dtype = computed = result_type(*operands)
    if operation.takes == "float" and not dtype.is_floating_point:
        dtype = computed = torch.float32
    elif operation.takes in ("integer", "bits") and dtype.is_floating_point:
        raise invalid(f"{op} needs integers or booleans, not {dtype}")
    elif operation.takes in ("number", "integer") and dtype is torch.bool:
        computed = torch.int32
    if not operation.gives_bool and computed.itemsize < 4 and computed is not torch.bool:
        computed = torch.float32 if dtype.is_floating_point else torch.int32
    elif computed.itemsize < 4 and _kind(computed) == 1:
        computed = torch.int32

    values = condition + [convert(each, computed) for each in operands]
    if operation.gives_bool:
        dtype = computed = torch.bool
    term = current().record(op, held_as(to_dtype(computed)), tuple(value.term for value in values))
    return convert(Value(term, computed, broadcast(*(value.axes for value in values))), dtype)
