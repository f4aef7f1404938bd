"""What a program needs from the hardware, whatever its tiles: atoms, loads, and the algebra of its loops."""

import functools
import math
from typing import NamedTuple

from codegen.ir import Buffer, Carry, Loop, Program, Reduce, held_as
from codegen.problem import Target
from mma_support import Atom, BackendUnsupported, DType, architecture

PROMOTION_BLOCK = 128  # the most FP8 products that are summed in the tensor cores before an FP32 addition


class Dot(NamedTuple):
    """A pair of operands, and the atom that multiplies them."""

    left: int
    right: int
    atom: Atom


class LoopFacts(NamedTuple):
    dots: tuple[Dot, ...]
    vectors: tuple[int, ...]  # buffers that are staged in shared memory with each K block
    block: int  # the length of K that one update sums, or at most sums if the loop is `linear`
    additive: bool  # each update adds to its carry something that no carry affects, so K can be split
    linear: bool  # and what it adds is dots times factors, so its blocks can be cut shorter
    in_place: frozenset[int]  # carries that the tensor cores update
    scratch: int  # dot results that are held at once
    held: int  # accumulators that are held during the loop

    def operands(self, axis: str) -> list[int]:
        """The operands along m or n."""
        return sorted({dot.left if axis == "m" else dot.right for dot in self.dots})


class Facts(NamedTuple):
    loops: tuple[LoopFacts, ...]
    vectors: tuple[int, ...]  # buffers that are staged in shared memory for the epilogue
    matrices: tuple[int, ...]  # buffers that the epilogue reads straight from memory
    outputs: tuple[int, ...]  # stored buffers with an element for each position
    reductions: tuple[Reduce, ...]
    upcast_axis: str | None  # of the narrower operands of mixed dots
    epilogue_nodes: int


def is_vector(buffer: Buffer) -> bool:
    """Whether a tile's share of the buffer is one line of 32-bit values."""
    return None in (buffer.divisor("m"), buffer.divisor("n")) and held_as(buffer.dtype) is not DType.I64


def addends(program: Program, node: int) -> list[int]:
    """The terms of a sum. A partial sum that is used again counts, from then on, as one term."""
    terms, opened, pending = [], set(), [node]
    while pending:
        term = pending.pop()
        if program.nodes[term].op == "add" and term not in opened:
            opened.add(term)
            pending += program.nodes[term].args[::-1]
        else:
            terms.append(term)
    return terms


def _used(program: Program, op: str, roots: list[int]) -> list[int]:
    return [node for node in program.needed(roots) if program.nodes[node].op == op]


def _linear_nodes(program: Program, roots: list[int]) -> set[int]:
    """The nodes that are sums of dots times factors, where no dot and no carry affects a factor."""
    linear: set[int] = set()
    varying: set[int] = set()
    for position in program.needed(roots):
        op, _, args, _ = program.nodes[position]
        if op in ("dot", "carry") or varying.intersection(args):
            varying.add(position)
        if (
            op == "dot"
            or (op in ("add", "sub", "neg") and linear.issuperset(args))
            or (op in ("mul", "div") and args[0] in linear and args[1] not in varying)
            or (op == "mul" and args[1] in linear and args[0] not in varying)
        ):
            linear.add(position)
    return linear


def increments(program: Program, carry: Carry) -> list[int] | None:
    """The terms that an update adds to its carry, or None if it does anything else."""
    terms = addends(program, carry.update)
    if carry.node not in terms:
        return None
    terms.remove(carry.node)
    return None if _used(program, "carry", terms) else terms


def split_powers(program: Program, term: int) -> tuple[int, int | None]:
    """A BF16 dot times E8M0 scales of its 8-bit right operand, as the dot and the scales' buffer.

    Such scales are applied exactly as that operand is widened. Any other term is returned whole, with None.
    """
    op, _, args, _ = program.nodes[term]
    for dot, factor in (args, args[::-1]) if op == "mul" else ():
        if program.nodes[dot].op == "dot" and program.nodes[factor].op == "load":
            left, right = (program.buffers[buffer].dtype for buffer in program.nodes[dot].attr)
            scales = program.buffers[program.nodes[factor].attr]
            if left is DType.BF16 and right.bits < 16 and scales.dtype is DType.E8M0 and not scales.divisor("m"):
                return dot, program.nodes[factor].attr
    return term, None


def _sums_in_fp32(atom: Atom, target: Target) -> bool:
    """Only true FP8 instructions have a narrower accumulator."""
    return atom.a.bits == 16 or (atom.family == "warp" and architecture(target.arch).imitates_warp_fp8)


def _loop_facts(program: Program, loop: Loop, target: Target, later: list[int]) -> LoopFacts:
    updates = [carry.update for carry in loop.carries]
    dots = {}
    for node in _used(program, "dot", updates):
        left, right = program.nodes[node].attr
        types = program.buffers[left].dtype, program.buffers[right].dtype
        dots[node] = Dot(left, right, target.atom(*types))

    added = [increments(program, carry) for carry in loop.carries]
    additive = None not in added
    linear_nodes = _linear_nodes(program, updates)
    linear = all(terms is not None and linear_nodes.issuperset(terms) for terms in added)
    exact = {node for node, dot in dots.items() if loop.fast_accum or _sums_in_fp32(dot.atom, target)}
    in_place = {
        carry.node
        for carry, terms in zip(loop.carries, added, strict=True)
        if additive and terms and exact.issuperset(split_powers(program, term)[0] for term in terms)
    }
    scratch = [len(_used(program, "dot", [carry.update])) for carry in loop.carries if carry.node not in in_place]

    block = loop.block or PROMOTION_BLOCK
    widths = [sorted(program.buffers[buffer].dtype.bits for buffer in dot[:2]) for dot in dots.values()]
    shortest = max((max(128 // narrow, 256 // wide) for narrow, wide in widths), default=1)
    if linear:
        block = math.gcd(block, PROMOTION_BLOCK)
    if dots and (block < shortest or 256 % block):
        raise BackendUnsupported(
            f"{program.name}: the tensor cores cannot sum K in blocks of {loop.block}; "
            + (f"use a multiple of {shortest}" if linear else f"use a power of two from {shortest} to 256")
        )
    loads = [program.nodes[node].attr for node in _used(program, "load", updates)]
    own = {carry.node for carry in loop.carries}
    earlier = {node for node in _used(program, "carry", updates + later) if node < max(own, default=0)}
    return LoopFacts(
        dots=tuple(dict.fromkeys(dots.values())),
        vectors=tuple(sorted({buffer for buffer in loads if is_vector(program.buffers[buffer])})),
        block=block,
        additive=additive,
        linear=linear,
        in_place=frozenset(in_place),
        scratch=max(scratch, default=0),
        held=len(own | earlier),
    )


@functools.lru_cache(maxsize=256)
def analyse(program: Program, target: Target) -> Facts:
    stored = [store.value for store in program.stores]
    loops = []
    for position, loop in enumerate(program.loops):
        carries = [carry for other in program.loops[position + 1 :] for carry in other.carries]
        later = stored + [node for carry in carries for node in (carry.initial, carry.update)]
        loops.append(_loop_facts(program, loop, target, later))

    upcast = {
        axis
        for loop_facts in loops
        for dot in loop_facts.dots
        for axis, own, other in (("m", dot.left, dot.right), ("n", dot.right, dot.left))
        if program.buffers[own].dtype.bits < program.buffers[other].dtype.bits
    }
    if len(upcast) > 1:
        raise BackendUnsupported(
            f"{program.name}: one dot has its narrower operand on the left and another on the right; "
            "put the narrower operands of mixed dots on one side"
        )
    loads = sorted({program.nodes[node].attr for node in _used(program, "load", stored)})
    written = [(store.buffer, program.buffers[store.buffer]) for store in program.stores]
    return Facts(
        loops=tuple(loops),
        vectors=tuple(buffer for buffer in loads if is_vector(program.buffers[buffer])),
        matrices=tuple(buffer for buffer in loads if not is_vector(program.buffers[buffer])),
        outputs=tuple(index for index, buffer in written if buffer.divisor("m") == buffer.divisor("n") == 1),
        reductions=tuple(program.nodes[node].attr for node in _used(program, "reduce", stored)),
        upcast_axis=next(iter(upcast), None),
        epilogue_nodes=len(program.needed(stored)),
    )
