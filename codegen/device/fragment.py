"""The values that one thread holds of a part of a tile."""

from collections.abc import Callable

from codegen.device.control import Value

Fragment = list[list[Value]]
"""Two rows by some columns. A fragment with one row, or one column, has the same values in all of them."""


def element(fragment: Fragment, row: int, col: int) -> Value:
    line = fragment[row % len(fragment)]
    return line[col % len(line)]


def elementwise(function: Callable[..., Value]) -> Callable[..., Fragment]:
    """Lifts a function of numbers to fragments. It runs once for each distinct set of arguments."""

    def lifted(*fragments: Fragment) -> Fragment:
        done: dict[tuple[int, ...], Value] = {}

        def at(row: int, col: int) -> Value:
            arguments = [element(fragment, row, col) for fragment in fragments]
            key = tuple(map(id, arguments))
            if key not in done:
                done[key] = function(*arguments)
            return done[key]

        cols = max(len(fragment[0]) for fragment in fragments)
        return [[at(row, col) for col in range(cols)] for row in range(max(map(len, fragments)))]

    return lifted
