"""The traced form of a tile kernel.

A program computes an M × N grid of elements, once for each of B batches. It runs its K loops in order, then its
stores. It holds no size, stride or address, so one program, and one compiled kernel, serves every shape.

Values are nodes in a list, and name their arguments by position. A node has no place of its own in the program:
whatever a loop's update or a store needs is evaluated there. A `carry` node is an accumulator's present value, so
inside its loop it means the value so far, and after it the final one.
"""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from mma_support import DType

Axis = Literal["b", "m", "n", "k"]


class Dim(NamedTuple):
    """One dimension of a buffer: the element at position p of `axis` has index `p // divisor`."""

    axis: Axis
    divisor: int = 1


class Buffer(NamedTuple):
    """One way of indexing a tensor. Constant indices, offsets and broadcast dimensions are folded into the address.

    Each axis appears at most once. A dot's left operand has the dimensions m and k, its right operand k and n, in
    any order, undivided, and with b if it is batched. Any other buffer with a k dimension is read inside a loop, and
    that dimension's divisor is a multiple of the loop's block.
    """

    name: str  # a safe identifier, unique among the program's buffers and scalars
    dtype: DType
    dims: tuple[Dim, ...]

    def divisor(self, axis: str) -> int | None:
        """How many positions of `axis` share an element, or None if they all do."""
        return next((dim.divisor for dim in self.dims if dim.axis == axis), None)


class Scalar(NamedTuple):
    """A number that is passed at each launch."""

    name: str
    dtype: DType  # F32, I32 or I64


class Cast(NamedTuple):
    """Rounding to a storage type, by the rules of `cute_fp8.cast` for 8-bit floats and of torch for the rest."""

    dtype: DType
    saturate: bool = True
    rounding: str | None = None


class Reduce(NamedTuple):
    """A reduction over each aligned run of `block` positions. Every position of the run holds the result."""

    kind: Literal["sum", "amax", "amin"]
    axis: Literal["m", "n"]
    block: int


class Node(NamedTuple):
    """One value for each element of the grid.

    | op      | args                      | attr                                                              |
    |---------|---------------------------|-------------------------------------------------------------------|
    | const   |                           | the number                                                        |
    | scalar  |                           | position in `Program.scalars`                                     |
    | index   |                           | the axis; for k, the value is the start of the current block      |
    | load    |                           | position in `Program.buffers`                                     |
    | dot     |                           | (left, right) in `Program.buffers`; sums over the current K block |
    | carry   |                           | the accumulator's number, unique in the program                   |
    | cast    | value[, seed, position]   | a `Cast`; the two I64 arguments drive stochastic rounding         |
    | reduce  | value                     | a `Reduce`; not inside a loop; positions past the edge are ignored |
    | others  | see `codegen.operations`  |                                                                   |

    `dtype` is what the value is held in, always `held_as` of some type: a BF16 value is an F32 that was rounded.
    """

    op: str
    dtype: DType
    args: tuple[int, ...] = ()
    attr: Any = None


class Carry(NamedTuple):
    """An F32 accumulator: its `carry` node, its value before the loop, and its value after one more block."""

    node: int
    initial: int
    update: int


class Loop(NamedTuple):
    """A loop over one K axis."""

    carries: tuple[Carry, ...]
    block: int | None = None  # None if each update adds dots times factors that do not vary with k
    fast_accum: bool = False  # whether `carry + dot` may stay in the tensor cores' narrower accumulator


class Store(NamedTuple):
    """Writes a value, already of `held_as(buffer.dtype)`, with the default `Cast`.

    The value must be the same at all positions that share an element of the buffer.
    """

    buffer: int
    value: int


class Program(NamedTuple):
    """A whole kernel.

    With `offsets`, the b axis counts groups instead of batches. That buffer is I32 with the one dimension b, and
    holds each group's last row plus one. A row belongs to one group, m counts rows over all groups, and every store
    writes zero to the rows past the last group.
    """

    name: str
    buffers: tuple[Buffer, ...]
    scalars: tuple[Scalar, ...]
    nodes: tuple[Node, ...]
    loops: tuple[Loop, ...]
    stores: tuple[Store, ...]
    offsets: int | None = None

    def needed(self, roots: Iterable[int]) -> list[int]:
        """The nodes that `roots` are computed from, themselves included, arguments first."""
        seen = set(roots)
        for position in range(max(seen, default=-1), -1, -1):
            if position in seen:
                seen.update(self.nodes[position].args)
        return sorted(seen)

    def weights(self) -> set[int]:
        """The buffers that an early launch reads ahead: right operands, and what loops load that has no m axis."""
        updates = (carry.update for loop in self.loops for carry in loop.carries)
        nodes = [self.nodes[node] for node in self.needed(updates)]
        scales = {node.attr for node in nodes if node.op == "load" and not self.buffers[node.attr].divisor("m")}
        return scales | {node.attr[1] for node in nodes if node.op == "dot"}


class Extents(NamedTuple):
    """The sizes that a program runs at: `k` has one entry for each loop."""

    b: int
    m: int
    n: int
    k: tuple[int, ...]


def held_as(dtype: DType) -> DType:
    """The type in which values of a storage type are computed."""
    if dtype.is_float:
        return DType.F32
    if dtype is DType.BOOL:
        return dtype
    return DType.I64 if dtype.bits == 64 or dtype is DType.U32 else DType.I32
