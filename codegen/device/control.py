"""Run-time control flow for device code that is written as plain Python.

The DSL rewrites `if` and `for` only inside decorated functions, and a generator cannot be one. With these, any
function, method or generator can open a run-time branch or loop, while Python's own statements run at compile time.
A value that changes inside a branch or loop lives in a `Variable`, which the compiler keeps in a register.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import cutlass
from cutlass import cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm, scf
from cutlass.cutlass_dsl import LoopUnroll, yield_out

Value = Any  # a DSL number, or a Python one where the value is known at compile time

_CONSTRAINTS = {"Float32": "f", "Float64": "d", "Boolean": "b", 16: "h", 32: "r", 64: "l"}


class Variable:
    """A register that can be assigned under run-time control flow."""

    def __init__(self, value: Value) -> None:
        self._cell = cute.make_rmem_tensor(1, type(value))
        self.set(value)

    def get(self) -> Value:
        return self._cell[0]

    def set(self, value: Value) -> None:
        self._cell[0] = self._cell.element_type(value)


def _region(block: Any) -> Iterator[None]:
    with ir.InsertionPoint(block):
        yield
        yield_out()


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    """`with when(c):` runs its body in the threads where c holds."""
    if condition is True:
        yield
        return
    yield from _region(scf.IfOp(cutlass.Boolean(condition).ir_value(), [], has_else=False).then_block)


def either(condition: Value) -> tuple[contextlib.AbstractContextManager[None], ...]:
    """The two arms of one branch: `yes, no = either(c)`, then `with yes:` and `with no:`."""
    branch = scf.IfOp(cutlass.Boolean(condition).ir_value(), [], has_else=True)
    return tuple(contextlib.contextmanager(_region)(block) for block in (branch.then_block, branch.else_block))


def loop(start: Value, stop: Value, step: Value = 1, *, unroll: int = 1) -> Iterator[Value]:
    """`for i in loop(a, b):` is a run-time loop over 32-bit integers. Its body must not `break`."""
    counted = scf.ForOp(*(cutlass.Int32(bound).ir_value() for bound in (start, stop, step)))
    counted.attributes["loop_annotation"] = LoopUnroll(count=unroll)
    with ir.InsertionPoint(counted.body):
        yield cutlass.Int32(counted.induction_variable)
        yield_out()


def select(condition: Value, yes: Value, no: Value) -> Value:
    """`yes if condition else no`, without a branch. The result has the type of `yes`."""
    if isinstance(condition, bool):
        return yes if condition else type(yes)(no)
    return type(yes)(cutlass.select_(condition, yes, type(yes)(no)))


def ptx(text: str, *arguments: Value, returns: tuple[type, ...] = (), pure: bool = False) -> tuple[Value, ...]:
    """An instruction that the DSL lacks. In `text`, $0, $1, ... are the results and then the arguments."""
    kinds: list[Any] = [*returns, *map(type, arguments)]
    letters = [_CONSTRAINTS.get(kind.__name__) or _CONSTRAINTS[kind.width] for kind in kinds]
    constraints = [f"={letter}" for letter in letters[: len(returns)]] + letters[len(returns) :]
    types = [kind.mlir_type for kind in kinds[: len(returns)]]
    result = llvm.inline_asm(
        llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None),
        [argument.ir_value() for argument in arguments],
        text,
        ",".join(constraints if pure else [*constraints, "~{memory}"]),
        has_side_effects=not pure,
    )
    if len(types) > 1:
        return tuple(kind(llvm.extractvalue(types[i], result, [i])) for i, kind in enumerate(returns))
    return tuple(kind(result) for kind in returns)


def fresh_lane() -> Value:
    """The lane's number, read anew, so that what follows from it is not hoisted out of loops into scarce registers."""
    return ptx("mov.u32 $0, %laneid;", returns=(cutlass.Int32,))[0] & 31
