"""Float arguments, followed through Python arithmetic so that a new value needs no new trace."""

import math
import operator
from collections.abc import Callable
from typing import Any

_LONGEST_EXPRESSION = 400


class FloatArgument:
    """A float, and the expression that computes it from a call's arguments.

    Whatever the function learns about the number goes into `conditions`, which later calls must meet. This is no
    subclass of float, because C functions such as `math.sqrt` would then read the number without telling us.
    """

    __slots__ = ("conditions", "expression", "value")
    __class__ = float  # type: ignore[assignment]  # for the function's own isinstance checks

    def __init__(self, value: float, expression: str, conditions: list[str]) -> None:
        self.value, self.expression, self.conditions = value, expression, conditions

    @classmethod
    def __torch_function__(cls, *_: Any) -> Any:
        """Gets the object past torch's argument parser, to the tracer."""
        return NotImplemented

    def __float__(self) -> float:
        self.conditions.append(f"repr({self.expression}) == {repr(self.value)!r}")
        return self.value

    def __getattr__(self, name: str) -> Any:
        return getattr(float(self), name)

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> "FloatArgument":
        return FloatArgument(-self.value, f"(-{self.expression})", self.conditions)

    def __abs__(self) -> "FloatArgument":
        return FloatArgument(abs(self.value), f"abs({self.expression})", self.conditions)


def plain(number: Any) -> Any:
    """The present value of what may be a float argument, with no condition on later calls."""
    return number.value if type(number) is FloatArgument else number


def spelled(number: Any) -> str:
    """A Python expression for a number."""
    if type(number) is FloatArgument:
        return number.expression
    if isinstance(number, float):
        return f"({float(number)!r})" if math.isfinite(number) else f"float('{float(number)}')"
    return f"({int(number)})"


def _binary(name: str, symbol: str, reflected: bool = False) -> Callable[[FloatArgument, Any], Any]:
    def method(self: FloatArgument, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        result = getattr(operator, name)(plain(left), plain(right))
        expression = f"({spelled(left)} {symbol} {spelled(right)})"
        if not isinstance(result, float):
            self.conditions.append(f"{expression} == {result!r}")
            return result
        number = FloatArgument(float(result), expression, self.conditions)
        return number if len(expression) < _LONGEST_EXPRESSION else float(number)

    return method


def _on_the_value(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(float(self), name)(*args)


for _name, _symbol in dict(add="+", sub="-", mul="*", truediv="/", floordiv="//", mod="%", pow="**").items():
    setattr(FloatArgument, f"__{_name}__", _binary(_name, _symbol))
    setattr(FloatArgument, f"__r{_name}__", _binary(_name, _symbol, reflected=True))
for _name, _symbol in dict(lt="<", le="<=", gt=">", ge=">=", eq="==", ne="!=").items():
    setattr(FloatArgument, f"__{_name}__", _binary(_name, _symbol))
for _name in ("int", "round", "trunc", "pos", "hash", "repr", "format"):
    setattr(FloatArgument, f"__{_name}__", _on_the_value(f"__{_name}__"))
