"""Tile loops.

Each loop's body runs twice. A value that the second run takes from the first is carried from tile to tile, which a
K loop may do and a loop over the output may not. A nested loop is a K loop if it stores nothing.
"""

import contextlib
import contextvars
import operator
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from cute_fp8.language.errors import invalid, line_of, unsupported
from cute_fp8.language.floats import spelled
from cute_fp8.language.graph import Access, Axis, Term, TileLoop, Trace, current, finest_grain
from cute_fp8.language.lowering import lower
from cute_fp8.language.values import Tile, Value
from cute_fp8.limits import MAX_EXTENT
from mma_support import DType

_CHANGES = "must do the same for every tile, but {} from one tile to the next; use the tile's .id and torch.where"

_SKIPPING = contextvars.ContextVar("skipping", default=False)


@contextlib.contextmanager
def skipped_loops() -> Iterator[None]:
    """Makes every tile loop empty, so that a kernel's function only allocates its results."""
    token = _SKIPPING.set(True)
    try:
        yield
    finally:
        _SKIPPING.reset(token)


def tile(begin_or_end: Any, end: Any = None, /, block_size: Any = None) -> Iterator[Any]:
    """Loops over a size, or a list of sizes, in tiles. Given two arguments, it starts at the first.

    The outer loops cover the output, and run in parallel. A loop within them that stores nothing is a K loop.
    Give `block_size`, one for each size, only where the result depends on it.
    """
    several = isinstance(begin_or_end, list | tuple)
    stops = begin_or_end if end is None else end
    stops = list(stops) if several else [stops]
    starts = [0] * len(stops) if end is None else list(begin_or_end) if several else [begin_or_end]
    for tiles in _loop(sys._getframe(1), starts, stops, block_size):
        yield tuple(tiles) if several else tiles[0]


def grid(sizes: Any) -> Iterator[Any]:
    """Loops over a size, or a list of sizes, one index at a time, as for a batch: `x[b, i, k]` is then a matrix."""
    several = isinstance(sizes, list | tuple)
    stops = list(sizes) if several else [sizes]
    for tiles in _loop(sys._getframe(1), [0] * len(stops), stops, 1):
        yield tuple(each.begin for each in tiles) if several else tiles[0].begin


def grouped_tile(offs: torch.Tensor, sizes: Any, block_size: Any = None) -> Iterator[tuple[Value, Tile, Tile]]:
    """Loops over an (M, N) output whose rows are in groups, and yields a group's index and two tiles.

    `offs` is int32, and holds each group's last row plus one. Rows past the last group are set to zero.
    """
    if _SKIPPING.get():
        return
    view = current().host.view(offs)
    if view.dtype is not torch.int32 or len(view.shape) != 1 or len(sizes) != 2:
        raise invalid(
            f"cl.grouped_tile needs a vector of int32 offsets and two sizes, but got {view.dtype} of shape "
            f"{view.shape} and {len(sizes)} sizes"
        )
    if current().loops:
        raise unsupported("cl.grouped_tile must be the outermost tile loop")
    view.root.name = view.root.name or "offs"
    blocks = [1, *(block_size if isinstance(block_size, list | tuple) else [block_size] * 2)]
    for group, rows, columns in _loop(sys._getframe(1), [0] * 3, [*view.shape, *sizes], blocks, offs):
        yield group.begin, rows, columns


def specialize(size: Any) -> Any:
    """Returns `size`. Helion needs this to see a size as an int; here a kernel always sees its real sizes."""
    return size


def _integer(size: Any, least: int) -> int:
    if not hasattr(type(size), "__index__") or isinstance(size, torch.Tensor):
        raise unsupported(
            f"a tile loop's bounds and block size must be Python ints, not {type(size).__name__}; loop over the whole "
            "size and mask with torch.where, or use cl.grouped_tile for groups of rows"
        )
    if operator.index(size) < least:
        raise invalid(f"a tile loop's bound or block size is {size}, and must be at least {least}")
    if operator.index(size) > MAX_EXTENT:
        raise unsupported(f"a tile loop covers at most {MAX_EXTENT} positions, not {size}; split the call")
    return operator.index(size)


def _loop(
    frame: FrameType, starts: list[Any], stops: list[Any], block_size: Any, offs: torch.Tensor | None = None
) -> Iterator[list[Tile]]:
    if _SKIPPING.get():
        return
    trace = current()
    blocks = list(block_size) if isinstance(block_size, list | tuple) else [block_size] * len(stops)
    if not stops or not len(starts) == len(stops) == len(blocks):
        raise invalid(f"this loop has {len(stops)} sizes, {len(starts)} starts and {len(blocks)} block sizes")
    tiles = []
    for start, stop, block in zip(starts, stops, blocks, strict=True):
        first = _integer(start, 0)
        axis = Axis(trace.axis_count, _integer(stop, first) - first, None if block is None else _integer(block, 1))
        tiles.append(Tile(axis, first))
        trace.axis_count += 1
    loop = TileLoop(tuple(each.axis for each in tiles), line_of(frame))
    if offs is not None:
        loop.offsets = Access(trace.host.view(offs), ((loop.axes[0], 1),))

    trace.loops.append(loop)
    mark, axis_count = len(trace.tape), trace.axis_count
    runs, variables = [], []
    for _ in range(2):
        del trace.tape[mark:]
        trace.axis_count = axis_count
        try:
            yield tiles
        except GeneratorExit:
            loop.line = line_of(frame)
            raise
        refuse_abandoned(trace, loop)
        runs.append(trace.tape[mark:])
        variables.append(_variables(frame))
    trace.loops.pop()

    carries = _find_carries(loop, *runs)
    _check_variables(loop, dict(zip(*runs, strict=True)), *variables)
    for term in (*runs[0], *runs[1]):
        term.outside = None
    if trace.loops and not any(term.op == "store" for term in runs[1]):
        _close_k_loop(loop, runs[1], carries)
        trace.tape[mark:mark] = carries
    elif carries:
        raise unsupported(
            "tiles of the output run in parallel, so none can use a value from the one before; "
            "start the accumulator inside this loop, and store it after its K loop",
            loop.line,
        )
    elif not trace.loops:
        if launch := lower(trace, loop):
            trace.host.steps.append(launch)
        del trace.tape[mark:]
        trace.axis_count = axis_count


def refuse_abandoned(trace: Trace, innermost: TileLoop | None) -> None:
    if trace.loops and trace.loops[-1] is not innermost:
        raise unsupported(
            "a tile loop must run to its end, with no `break`, `return` or `zip`; mask with torch.where instead",
            trace.loops[-1].line,
        )


def _same(first: Term, second: Term) -> bool:
    if first.op == second.op == "number":
        return spelled(first.attr) == spelled(second.attr)
    return first is second


def _find_carries(loop: TileLoop, first_run: list[Term], second_run: list[Term]) -> list[Term]:
    """Makes the second run read carries wherever it read the first."""
    signatures = [[(term.op, term.dtype, term.attr) for term in run] for run in (first_run, second_run)]
    if signatures[0] != signatures[1]:
        raise unsupported(
            "this loop's body does different things for different tiles. Start accumulators with cl.zeros in float32, "
            "and use the tile's .id with torch.where instead of Python state",
            loop.line,
        )
    twin = dict(zip(first_run, second_run, strict=True))
    carries: list[Term] = []
    for first, second in twin.items():
        args = list(second.args)
        for at, (before, now) in enumerate(zip(first.args, second.args, strict=True)):
            if twin.get(before) is now or (before not in twin and _same(before, now)):
                continue
            if before in twin or now not in twin:
                raise unsupported("a loop's body " + _CHANGES.format("a value here changes"), loop.line)
            carry = next((each for each in carries if each.update is twin[now] and _same(each.args[0], before)), None)
            if carry is None:
                carry = Term("carry", now.dtype, (before,), loop.axes[0])
                carry.update, carry.line = twin[now], loop.line
                carries.append(carry)
            args[at] = carry
        second.args = tuple(args)
    return carries


def _variables(frame: FrameType) -> dict[str, Any]:
    """The terms and Python numbers that a function's variables hold, in lists too."""
    found = {}
    for name, held in frame.f_locals.items():
        for at, each in enumerate(held[:64] if type(held) in (list, tuple) else [held]):
            if type(each) in (Value, int, bool, float):
                found[name if each is held else f"{name}[{at}]"] = each.term if type(each) is Value else repr(each)
    return found


def _check_variables(loop: TileLoop, twin: dict[Term, Term], first: dict[str, Any], second: dict[str, Any]) -> None:
    """Two runs show what every tile does only if they leave the function in the same state."""
    for name in first.keys() & second.keys():
        before, now = first[name], second[name]
        if isinstance(before, Term) and isinstance(now, Term):
            # A term of an inner loop's first run is on no tape, and cannot be used again.
            if twin.get(before) is now or (before not in twin and _same(before, now)) or now.outside is None:
                continue
        elif before == now:
            continue
        raise unsupported("a loop's body " + _CHANGES.format(f"`{name}` changes"), loop.line)


def _close_k_loop(loop: TileLoop, body: list[Term], carries: list[Term]) -> None:
    k = loop.axes[0]
    if carries and len(loop.axes) > 1:
        raise unsupported("a K loop has one size; flatten the dimensions that it sums over", loop.line)
    for term in body:
        if term.op == "carry":
            raise unsupported("K loops cannot be nested; sum over all of K in one loop", term.line)
    for carry in carries:
        assert carry.update is not None
        if carry.dtype is not DType.F32:
            raise unsupported("an accumulator must be a float; start it with cl.zeros", loop.line)
        if carry.update.grain.get(k, 0) % (k.block or 2**62):
            raise unsupported(
                "a K tile's elements can only be a dot's operands. For one scale in each block of K, "
                "pass block_size= to this loop and multiply the dot by `scale[i, k.id][:, None]`",
                loop.line,
            )
        carry.grain = finest_grain([*body, *(each.args[0] for each in carries)])
        carry.grain.pop(k, None)
        carry.update.outside = carry
