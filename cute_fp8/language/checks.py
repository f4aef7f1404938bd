"""Refuses loops whose result would depend on the order or the size of their tiles."""

from collections.abc import Iterable
from typing import NamedTuple

from cute_fp8.language.errors import Line, invalid, unsupported
from cute_fp8.language.graph import Access, Axis, Term, TileLoop


class Hazard(NamedTuple):
    """Two buffers, the first of them written, that must not overlap."""

    written: int
    other: int
    may_coincide: bool  # whether they may be the very same elements: an elementwise update in place
    line: Line | None


def needed(roots: Iterable[Term | None], through_loops: bool = True) -> set[Term]:
    """The terms that `roots` are computed from, themselves included."""
    found: set[Term] = set()
    waiting = list(roots)
    while waiting:
        term = waiting.pop()
        if term is not None and term not in found:
            found.add(term)
            if through_loops or term.op != "carry":
                waiting += (*term.args, term.update)
    return found


def _loads(store: Term) -> set[Access]:
    return {term.attr for term in needed([store], through_loops=False) if term.op == "load"}


def in_safe_order(stores: list[Term]) -> list[Term]:
    """A value is evaluated where it is stored, so a tensor is written after the other stores that read it."""
    if len(stores) == 1:
        return stores
    reads = {store: _loads(store) for store in stores}
    waiting = sorted(stores, key=lambda store: any(store.attr[0] in loads for loads in reads.values()))
    ordered = []
    while waiting:
        free = (s for s in waiting if not any(s.attr[0] in reads[other] for other in waiting if other is not s))
        ordered.append(next(free, waiting[0]))
        waiting.remove(ordered[-1])
    return ordered


def check_stores(stores: list[Term], loop: TileLoop) -> None:
    """Positions that share an element of an output must all write the same value to it."""
    for store in stores:
        access, axes = store.attr
        divisors = dict(access.dims)
        grain = store.args[0].grain
        if loop.offsets is not None:
            group, rows, _ = axes
            reduced = [term.attr[1] for term in needed([store]) if term.op == "reduce"]
            if group in divisors or divisors.get(rows) != 1 or rows in reduced:
                raise unsupported("with groups, each row is stored by itself; index the output by its rows", store.line)
            divisors[group] = 1
        for axis, run in grain.items():
            if axis in axes and run < axis.size and (axis not in divisors or run % divisors[axis]):
                raise invalid(
                    f"different values would be written to one element of `{access.view.root.name}`. Index it with "
                    "every tile that the value varies over, or with the tile's .id after a sum or amax over it",
                    store.line,
                )


def check_k_loop(k: Axis, carries: list[Term]) -> list[Term]:
    """Returns the loop's dots. Unless its block is fixed, cutting K in other places must give the same result."""
    body = needed((carry.update for carry in carries), through_loops=False)
    for term in body:
        if term.op == "reduce":
            raise unsupported("a K loop cannot use a reduction; reduce after the last K loop", term.line)
    if k.block is None and not all(_adds_products(carry, carries) for carry in carries):
        raise unsupported(
            "this loop does more than add products to float32 accumulators, so its result depends on how K is cut; "
            "pass block_size= to its cl.tile",
            carries[0].line,
        )
    return [term for term in body if term.op == "dot"]


def _adds_products(carry: Term, carries: list[Term]) -> bool:
    """Whether the update is the carry, once, plus dots times factors that stay the same."""

    def fixed(term: Term) -> bool:
        return not any(each.op == "dot" or each in carries for each in needed([term], through_loops=False))

    count = 0
    waiting = [(carry.update, False)]
    seen = set()
    while waiting:
        term, multiplied = entry = waiting.pop()
        assert term is not None
        if term is carry and not multiplied:
            count += 1
        elif entry in seen and multiplied:
            continue
        elif entry in seen and carry in needed([term], through_loops=False):
            return False
        elif entry in seen:
            continue
        elif term.op in ("add", "sub"):
            waiting += [(term.args[0], multiplied), (term.args[1], multiplied or term.op == "sub")]
        elif term.op == "neg" or (term.op in ("mul", "div") and fixed(term.args[1])):
            waiting.append((term.args[0], True))
        elif term.op == "mul" and fixed(term.args[0]):
            waiting.append((term.args[1], True))
        elif term.op != "dot":
            return False
        seen.add(entry)
    return count == 1


def hazards(
    stores: list[Term], terms: list[Term], buffers: dict[tuple[Access, str], int], loop: TileLoop
) -> tuple[Hazard, ...]:
    """The pairs of buffers that could be the same memory."""
    found = []
    for at, store in enumerate(stores):
        target, axes = store.attr
        root = target.view.root
        others = [key for key in buffers if key[0].view.root is root or (root.given and key[0].view.root.given)]
        if others == [(target, "store")]:
            continue
        # Each position must have an element to itself, and must have read it for the last time.
        elementwise = all((axis, 1) in target.dims for axis in axes[loop.offsets is not None :] if axis.size > 1)
        read_later = {term.attr for term in terms[terms.index(store) :] if term.op == "load"}
        read_later.update(*map(_loads, stores[at + 1 :]))
        for access, role in others:
            if (access, role) != (target, "store"):
                in_place = role == "load" and elementwise and access not in read_later and _alike(access, target)
                found.append(Hazard(buffers[target, "store"], buffers[access, role], in_place, store.line))
    return tuple(found)


def _alike(first: Access, second: Access) -> bool:
    """Whether two accesses that start at one address name the same bytes at every position."""

    def steps(access: Access) -> set[tuple[tuple[Axis, int], int]]:
        view = access.view
        return {
            (dim, stride) for dim, size, stride in zip(access.dims, view.shape, view.strides, strict=True) if size > 1
        }

    return first.view.dtype.itemsize == second.view.dtype.itemsize and steps(first) == steps(second)
