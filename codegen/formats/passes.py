"""Turns a conversion of strided tensors into launches of the one kernel.

Most take one launch. Where a block is larger than a tile, earlier launches find its largest magnitude. They write one
maximum for each tile and then reduce those, so nothing has to be zeroed first and nothing is atomic.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from codegen.formats.facts import Format
from codegen.formats.tiling import MOST_GATHERED, Block, Output, Tile, Tiling
from mma_support import BackendUnsupported, DType

Shape = tuple[int, ...]

_THREADS = 256
_SQUARE = 128  # the side of the tile that transposes, and that holds blocks of several rows
_LONGEST_ROW = 4096  # in vectors: 512 threads with 8 each


class View(NamedTuple):
    """A tensor that is indexed by the source's coordinates, the last two divided by `block`."""

    slot: int  # its place in the caller's list of addresses
    strides: Shape
    block: Block = (1, 1)


class Result(NamedTuple):
    """An output and its operands. The storage of its data must reach to a multiple of 16 elements."""

    output: Output
    views: tuple[View, ...]


class Launch(NamedTuple):
    """The kernel is called with the addresses in `slots`, then `numbers`, `early` and the stream."""

    tiling: Tiling
    slots: tuple[int, ...]
    numbers: tuple[int, ...]


class Source(NamedTuple):
    shape: Shape  # at least two axes, none empty
    dtype: Format
    view: View
    aligned: bool = True  # whether its address is a multiple of 16


def dense_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def swapped(values: Sequence[int]) -> Shape:
    """With the last two exchanged."""
    return (*values[:-2], values[-1], values[-2])


def block_counts(shape: Sequence[int], block: Block) -> Shape:
    """The shape of a tensor with one element for each block."""
    return (
        *shape[:-2],
        *((size + side - 1) // side if side else 1 for size, side in zip(shape[-2:], block, strict=True)),
    )


def block_view(slot: int, strides: Shape, block: Block) -> View:
    rows, columns = (stride if side else 0 for stride, side in zip(strides[-2:], block, strict=True))
    return View(slot, (*strides[:-2], rows, columns), block)


class Passes:
    """The `launches` of one conversion, and the sizes of the FP32 `scratch` buffers in the slots from `free_slot` on.

    `seed` has the seed's slot, and the strides that give each element's position for `random_bits`.
    """

    def __init__(self, source: Source, results: Sequence[Result], seed: View | None, free_slot: int) -> None:
        self.launches: list[Launch] = []
        self.scratch: list[int] = []
        self._free_slot = free_slot
        source, results, seeds = _arrange(source, results, [seed] if seed else [])
        tile = _choose_tile(source, [result.output for result in results])
        too_large = [r.output.block for r in results if r.output.role == "dynamic" and not _fits(source, tile, r)]
        blocks = list(dict.fromkeys(too_large))
        partials = self._tile_maxima(source, tile, blocks) if blocks else []
        maxima = {block: self._reduce(partial, block) for block, partial in zip(blocks, partials, strict=True)}
        count, final = 0, []
        for output, views in results:
            if output.block in maxima:
                amax = maxima[output.block]
                if output.block == (0, 0):
                    output, count = output._replace(role="gathered"), amax.shape[-1]
                    views = (*views, View(amax.view.slot, (0,) * len(source.shape)))
                else:
                    output = output._replace(role="reduced")
                    views = (*views, block_view(amax.view.slot, amax.view.strides, output.block))
            final.append(Result(output, views))
        self._launch(source, tile, final, seeds, count)

    def _tile_maxima(self, source: Source, tile: Tile, blocks: Sequence[Block]) -> list[Source]:
        """Launches a pass that finds the largest magnitude in each tile's part of each block."""
        results, partials = [], []
        for rows, columns in blocks:
            part = (rows or tile.extent[0], columns or tile.extent[1])
            shape = block_counts(source.shape, part)
            view = View(self._free_slot + len(self.scratch), dense_strides(shape))
            self.scratch.append(math.prod(shape))
            results.append(Result(Output("amax", block=part), (view,)))
            partials.append(Source(shape, DType.F32, view, aligned=False))  # so that one kernel serves all sizes
        self._launch(source, tile, results)
        return partials

    def _reduce(self, partial: Source, block: Block) -> Source:
        while True:
            if block == (0, 0):
                count = math.prod(partial.shape)
                partial = partial._replace(shape=(1, count), view=View(partial.view.slot, (0, 1)))
                if count <= MOST_GATHERED:
                    return partial
            elif partial.shape[block.index(0) - 2] == 1:
                return partial
            tile = _choose_tile(partial, [Output("dynamic", block=block)])
            (partial,) = self._tile_maxima(partial, tile, [block])

    def _launch(
        self, source: Source, tile: Tile, results: Sequence[Result], seeds: Sequence[View] = (), count: int = 0
    ) -> None:
        def whole_vectors(view: View, axis: int, length: int) -> bool:
            others = [stride for i, stride in enumerate(view.strides) if i != axis and source.shape[i] > 1]
            return view.strides[axis] == 1 and all(stride % length == 0 for stride in others)

        last, outputs = len(source.shape) - 1, []
        for output, (data, *_) in results:
            if output.dtype is not None:
                axis, length = (last - 1, tile.rows) if output.transposed else (last, tile.width)
                output = output._replace(vectorized=whole_vectors(data, axis, length))
            outputs.append(output)
        loads = source.aligned and source.shape[-1] % tile.width == 0 and whole_vectors(source.view, last, tile.width)
        views = [source.view, *seeds, *(view for result in results for view in result.views)]
        grid = math.prod(block_counts(source.shape, tile.extent))
        if grid >= 2**31:
            raise BackendUnsupported(f"a tensor of shape {source.shape} has 2^31 tiles or more; convert it in parts")
        tiling = Tiling(source.dtype, loads, tile, len(source.shape), len(views), tuple(outputs))
        numbers = (*source.shape, *(stride for view in views for stride in view.strides), count, grid)
        self.launches.append(Launch(tiling, tuple(view.slot for view in views), numbers))


def _arrange(source: Source, results: Sequence[Result], seeds: list[View]) -> tuple[Source, list[Result], list[View]]:
    """Puts the source's contiguous axis last, and merges the axes that every operand steps through evenly."""
    shape, outputs = source.shape, [result.output for result in results]
    views = [source.view, *seeds, *(view for result in results for view in result.views)]
    if source.view.strides[-1] != 1 and source.view.strides[-2] == 1 and shape[-2] > 1:
        shape = swapped(shape)
        views = [View(view.slot, swapped(view.strides), view.block[::-1]) for view in views]
        outputs = [output._replace(block=output.block[::-1], transposed=not output.transposed) for output in outputs]
    scales = views[len(seeds) + 2 :]
    flat = (
        len(outputs) == 1
        and not outputs[0].transposed
        and all(v.block == (0, 0) and not any(v.strides) for v in scales)
    )
    merged: list[tuple[int, list[int]]] = []  # sizes and strides, the innermost axis first
    for axis in reversed(range(len(shape))):
        size, strides = shape[axis], [view.strides[axis] for view in views]
        if len(merged) >= (1 if flat else 2):
            inner_size, inner_strides = merged[-1]
            sides = [view.block[2 - len(merged)] if len(merged) <= 2 else 1 for view in views]
            steps = list(zip(strides, inner_strides, sides, strict=True))
            if size == 1:
                continue
            if inner_size == 1 and all(side == 1 or not (side or outer) for outer, _, side in steps):
                merged[-1] = size, strides
                continue
            if all(
                inner_size % side == 0 and outer == inner * inner_size // side if side else outer == 0
                for outer, inner, side in steps
            ):
                merged[-1] = size * inner_size, inner_strides
                continue
        merged.append((size, strides))
    if len(merged) == 1:
        merged.append((1, [0] * len(views)))
    new = iter(view._replace(strides=tuple(axis[1][i] for axis in merged[::-1])) for i, view in enumerate(views))
    source = source._replace(shape=tuple(size for size, _ in merged[::-1]), view=next(new))
    seeds = [next(new) for _ in seeds]
    return source, [Result(o, tuple(next(new) for _ in r.views)) for o, r in zip(outputs, results, strict=True)], seeds


def _choose_tile(source: Source, outputs: Sequence[Output]) -> Tile:
    """The choice ignores the number of rows, so that a layer needs one kernel for all batch sizes."""
    widest = max((dtype or source.dtype).bytes for dtype in (source.dtype, *(output.dtype for output in outputs)))
    width = max(16 // widest, 4)
    blocks = [output.block for output in outputs if output.role == "dynamic" and output.block != (0, 0)]
    if any(output.transposed for output in outputs) or any(rows != 1 for rows, _ in blocks):
        # A thread transposes its own patch in registers, and a warp's patches make whole 32-byte sectors both ways.
        threads_x = _SQUARE // min(width, 8)
        lanes_x = 4 if width >= 8 and all(output.transposed for output in outputs) else 8
        return Tile(_SQUARE // 8, threads_x, lanes_x, 8, 1, _SQUARE // threads_x)
    short = blocks == [(1, 32)] and widest == 2
    width = 16 if short else width  # so that fewer threads work out the same scale
    row = -(-source.shape[-1] // width)
    uniform = all(output.role == "cast" or output.block == (0, 0) for output in outputs)
    if row > _LONGEST_ROW or (uniform and source.shape[:-1] == (1,)):
        threads_x, vectors = _THREADS, 1 if outputs[0].role == "cast" and widest > 1 else 4
    else:
        if (1, 0) in blocks:
            most, vectors = 512, 2 if row <= 512 else 4 if row <= 2048 else 8
        else:
            most, vectors = (64, 2) if short else (32, 1) if blocks else (64, 4)
        threads_x = min(most, 1 << (-(-row // vectors) - 1).bit_length())
    return Tile(max(_THREADS // threads_x, 1), threads_x, min(threads_x, 32), 1, vectors, width)


def _fits(source: Source, tile: Tile, result: Result) -> bool:
    """Whether each block lies within one tile."""
    block = result.output.block
    if block == (0, 0) and len(source.shape) > 2:
        return False
    return all(side or size <= extent for side, size, extent in zip(block, source.shape[-2:], tile.extent, strict=True))
