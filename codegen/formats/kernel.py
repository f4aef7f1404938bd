"""The device code of the conversion kernel. `codegen.formats.tiling` describes its parameters."""

import functools
from collections.abc import Iterator, Sequence

from cutlass import Boolean, Float32, Float64, Int32, Int64, Uint32, Uint64, cute

from codegen.device.control import Value, ptx, select, when
from codegen.device.convert import decode, encode, larger_magnitudes, random_bits, widen
from codegen.formats import nibbles
from codegen.formats.facts import SMALLEST_GIVEN_SCALE, Format, scale_factor, scale_floor
from codegen.formats.memory import Operand, gather, load, scatter, store
from codegen.formats.tiling import MOST_GATHERED, Block, Output, Tiling
from codegen.ir import Cast
from mma_support import DType

Place = tuple[int, int]  # rows and columns from the thread's first element

_HALVES = (DType.F16, DType.BF16)
_WIDENED = (DType.E4M3, DType.E5M2, DType.I8, DType.U8)


def convert_tile(
    tiling: Tiling, numbers: Sequence[Int64], count: Int32, early: Int32, software: bool, overlap: bool
) -> None:
    if overlap:
        with when(early != 0):
            cute.arch.griddepcontrol_launch_dependents()
    patch = _Patch(tiling, numbers, software)
    operands = patch.operands()
    if overlap:
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
    patch.read(next(operands))
    if tiling.outputs[0].rounding == "stochastic":
        patch.read_seed(next(operands))
    for output in tiling.outputs:
        if output.role == "amax":
            maxima = next(operands)
            for place, amax in patch.maxima(output.block).items():
                patch.write_block(maxima, output.block, place, amax, DType.F32)
        else:
            data = next(operands)
            patch.write(data, output, _factors(patch, output, operands, count))


def _factors(patch: "_Patch", output: Output, operands: Iterator[Operand], count: Int32) -> dict[Place, Float32]:
    """What each of the thread's groups is multiplied by. Scales that are found on the way are written."""
    if output.role == "cast":
        return {}
    scales, block, dtype = next(operands), output.block, output.scale_dtype
    assert isinstance(dtype, DType) and output.dtype is not None
    if output.role in ("multiply", "given"):
        given = patch.read_blocks(scales, block, dtype)
        if output.role == "multiply":
            return given
        return {place: select(abs(s) < SMALLEST_GIVEN_SCALE, Float32(0), _reciprocal(s)) for place, s in given.items()}
    if output.role == "dynamic":
        maxima = patch.maxima(block)
    elif output.role == "reduced":
        maxima = patch.read_blocks(next(operands), block, DType.F32)
    else:
        maxima = {(0, 0): patch.gather_maximum(next(operands).address, count)}
    factors = {}
    for place, amax in maxima.items():
        product, floor = amax * scale_factor(output.dtype), Float32(scale_floor(dtype))
        (scale,) = ptx("max.NaN.f32 $0, $1, $2;", product, floor, returns=(Float32,), pure=True)
        factors[place] = _reciprocal(patch.write_block(scales, block, place, scale, dtype))
    return factors


def _reciprocal(x: Float32) -> Float32:
    return ptx("rcp.rn.f32 $0, $1;", x, returns=(Float32,), pure=True)[0]


def _largest(words: Sequence[Uint32], dtype: Format = DType.F32, software: bool = False) -> Uint32:
    """The largest magnitude in each field, by a tree, whose steps can overlap."""
    if len(words) > 2:
        words = [_largest(half, dtype, software) for half in (words[::2], words[1::2])]
    return larger_magnitudes(words[0], words[-1], dtype, software)


def _exchange(word: Uint32, masks: Sequence[int]) -> Uint32:
    """The largest FP32 magnitude among the lanes whose numbers differ only in these bits."""
    for mask in masks:
        word = _largest([word, *ptx(f"shfl.sync.bfly.b32 $0, $1, {mask}, 31, -1;", word, returns=(Uint32,))])
    return word


class _Patch:
    """One thread's part of the tile. Its elements that share a block form a group, named by its first place."""

    def __init__(self, tiling: Tiling, numbers: Sequence[Int64], software: bool) -> None:
        self.tiling, self.tile, self.software = tiling, tiling.tile, software
        tile, axes = tiling.tile, tiling.axes
        self._addresses, rest = numbers[: tiling.operands], numbers[tiling.operands :]
        sizes, self._strides = rest[:axes], rest[axes:]

        index = Uint32(cute.arch.block_idx()[0])
        coordinates: list[Int64] = []
        extents = [*[1] * (axes - 2), *tile.extent]
        for axis in range(axes - 1, 0, -1):
            tiles = Uint32(sizes[axis] + (extents[axis] - 1) >> extents[axis].bit_length() - 1)
            coordinates.insert(0, Int64(index % tiles) * extents[axis])
            index //= tiles
        *self._batch, top, left = Int64(index) * extents[0], *coordinates

        # From its lowest bit up, a thread's number holds its lane's x and y, and then its warp's.
        self.thread = Uint32(cute.arch.thread_idx()[0])
        lane, warp = self.thread % 32, self.thread // 32
        lanes_y, warps_x = 32 // tile.lanes_x, tile.threads_x // tile.lanes_x
        x = warp % warps_x * tile.lanes_x + lane % tile.lanes_x
        y = warp // warps_x * lanes_y + lane // tile.lanes_x
        self._x_masks = [*_bits(1, tile.lanes_x), *_bits(32, 32 * warps_x)]
        self._y_masks = [*_bits(tile.lanes_x, 32), *_bits(32 * warps_x, tile.threads)]

        self.origin = top + Int64(y * tile.rows), left + Int64(x * tile.width)
        remaining = [size - start for size, start in zip(sizes[-2:], self.origin, strict=True)]
        self._remaining = [Int32(select(count < 2**30, count, 2**30)) for count in remaining]
        self.starts = [vector * tile.threads_x * tile.width for vector in range(tile.vectors)]
        self.words: dict[Place, list[Uint32]] = {}
        self._seed: tuple[Int64, Int64, Operand] | None = None
        self._inside = functools.cache(lambda axis, offset: self._remaining[axis] > offset)

    def operands(self) -> Iterator[Operand]:
        """Each operand in turn, with its address moved to the tile's matrix."""
        axes, sizes = self.tiling.axes, [self.tiling.dtype.bits]
        sizes += [0] if self.tiling.outputs[0].rounding == "stochastic" else []
        for output in self.tiling.outputs:
            sizes += [dtype.bits for dtype in (output.dtype, output.scale_dtype) if dtype is not None]
            sizes += [32] if output.role in ("amax", "reduced", "gathered") else []
        operands = []
        for i, (address, size) in enumerate(zip(self._addresses, sizes, strict=True)):
            *outer, row_stride, column_stride = self._strides[i * axes : (i + 1) * axes]
            offset = sum((index * stride for index, stride in zip(self._batch, outer, strict=True)), Int64(0))
            operands.append(Operand(address + _bytes(offset, size), row_stride, column_stride))
            if not size:
                self._first_position = offset + self.origin[0] * row_stride + self.origin[1] * column_stride
        return iter(operands)

    def inside(self, place: Place) -> Boolean:
        return self._inside(0, place[0]) & self._inside(1, place[1])

    def read(self, source: Operand) -> None:
        """Issues all loads before any is used. Elements past the edge are zero."""
        bits, width, vectorized = self.tiling.dtype.bits, self.tile.width, self.tiling.vectorized
        source = source._replace(column_stride=1) if vectorized else source
        for row in range(self.tile.rows):
            for start in self.starts:
                place = row, start
                if vectorized:
                    self.words[place] = load(self._address(source, place, bits), width * bits // 8, self.inside(place))
                    continue
                inside, stride = [self.inside((row, start + i)) for i in range(width)], source.column_stride
                if bits == 4:
                    self.words[place] = nibbles.gather(source.address, self._offset(source, place), stride, inside)
                else:
                    self.words[place] = gather(self._address(source, place, bits), stride, bits // 8, inside)

    def read_seed(self, seed: Operand) -> None:
        (value,) = decode(load(seed.address, 8, self.inside((0, 0))), DType.I64, 1, self.software)
        self._seed = value, self._first_position, seed

    def read_blocks(self, operand: Operand, block: Block, dtype: DType) -> dict[Place, Float32]:
        places = dict.fromkeys(self._group((row, column), block) for row, column in self._places())
        words = {p: load(self._block_address(operand, block, p, dtype), dtype.bytes, self.inside(p)) for p in places}
        return {place: decode(word, dtype, 1, self.software)[0] for place, word in words.items()}

    def write_block(self, operand: Operand, block: Block, place: Place, value: Float32, dtype: DType) -> Float32:
        """Rounds a block's value to `dtype` and returns it. The thread with the block's first element stores it."""
        words, first = encode([value], Cast(dtype, saturate=False), self.software), self.inside(place)
        for start, offset, side in zip(self.origin, place, block, strict=True):
            first &= (start + offset & side - 1) == 0  # a side of 0 gives a mask of all ones
        store(self._block_address(operand, block, place, dtype), words, dtype.bytes, first)
        return decode(words, dtype, 1, self.software)[0]

    def maxima(self, block: Block) -> dict[Place, Float32]:
        """For each group, the largest magnitude in the part of its block that lies in the tile."""
        rows, columns = (side or extent for side, extent in zip(block, self.tile.extent, strict=True))
        masks = (
            self._y_masks[: len(_bits(self.tile.rows, rows))] + self._x_masks[: len(_bits(self.tile.width, columns))]
        )
        lanes, warps = [mask for mask in masks if mask < 32], [mask for mask in masks if mask >= 32]
        found = {place: _exchange(word, lanes) for place, word in self._own_maxima(block).items()}
        if warps:
            threads, peers = self.tile.threads, [0]
            for mask in warps:
                peers += [peer | mask for peer in peers]
            shared = cute.make_tensor(cute.arch.alloc_smem(Uint32, len(found) * threads), len(found) * threads)
            for i, word in enumerate(found.values()):
                shared[Int32(self.thread) + i * threads] = word
            cute.arch.sync_threads()
            for i, place in enumerate(found):
                found[place] = _largest([Uint32(shared[Int32(self.thread ^ peer) + i * threads]) for peer in peers])
        return {place: word.bitcast(Float32) for place, word in found.items()}

    def gather_maximum(self, address: Int64, count: Int32) -> Float32:
        """Each warp reduces the partial maxima for itself, which needs no barrier."""
        lane = Int32(self.thread % 32)
        words = gather(address + Int64(lane) * 4, 32, 4, [lane + i < count for i in range(0, MOST_GATHERED, 32)])
        return _exchange(_largest(words), _bits(1, 32)).bitcast(Float32)

    def write(self, data: Operand, output: Output, factors: dict[Place, Float32]) -> None:
        assert output.dtype is not None
        bits, rows, width = output.dtype.bits, range(self.tile.rows), range(self.tile.width)
        if output.transposed:
            runs = [[(row, start + i) for row in rows] for start in self.starts for i in width]
        else:
            runs = [[(row, start + i) for i in width] for row in rows for start in self.starts]
        if output.vectorized:
            data = data._replace(row_stride=1) if output.transposed else data._replace(column_stride=1)
        values = self._values()
        for run in runs:
            words, address = self._encode(run, values, output, factors), self._address(data, run[0], bits)
            if output.vectorized:
                store(address, words, len(run) * bits // 8, self.inside(run[0]))
                continue
            inside = [self.inside(place) for place in run]
            stride = data.row_stride if output.transposed else data.column_stride
            if bits == 4:
                nibbles.scatter(address, stride, words, inside)
            else:
                scatter(address, stride, words, bits // 8, inside)

    def _encode(
        self, run: Sequence[Place], values: dict[Place, Value], output: Output, factors: dict[Place, Float32]
    ) -> list[Uint32]:
        source, target = self.tiling.dtype, output.dtype
        if not factors and not output.transposed and source in _WIDENED and target in _HALVES:
            pairs = [pair for word in self.words[run[0]] for pair in (word, word >> 16)]
            return [widen(pair, source, target, self.software, signed_zero=True) for pair in pairs]
        results, random = [values[place] for place in run], None
        if factors:
            kind = Float64 if target is DType.F64 else Float32
            results = [kind(values[place]) * kind(factors[self._group(place, output.block)]) for place in run]
        if target is DType.I4:
            return nibbles.encode(results, output.rounding)
        if self._seed:
            seed, first, strides = self._seed
            random = [random_bits(seed, first + strides.row_stride * y + strides.column_stride * x) for y, x in run]
        cast = Cast(target, output.saturate, output.rounding)  # type: ignore[arg-type]
        return encode(results, cast, self.software, random)

    def _values(self) -> dict[Place, Value]:
        dtype, width = self.tiling.dtype, self.tile.width

        def decoded(words: list[Uint32]) -> list[Value]:
            return (
                nibbles.decode(words, width) if dtype is DType.I4 else decode(words, dtype, width, self.software, True)
            )

        return {(y, x + i): value for (y, x), words in self.words.items() for i, value in enumerate(decoded(words))}

    def _own_maxima(self, block: Block) -> dict[Place, Uint32]:
        """16-bit floats are compared two at a time, and stay packed, which halves the registers that they take."""
        dtype = self.tiling.dtype
        if dtype in _HALVES:
            words = {(y, x + 2 * i): word for (y, x), run in self.words.items() for i, word in enumerate(run)}
        else:
            dtype, words = DType.F32, {place: Float32(x).bitcast(Uint32) for place, x in self._values().items()}
        groups: dict[Place, list[Uint32]] = {}
        for place, word in words.items():
            groups.setdefault(self._group(place, block), []).append(word)
        found = {}
        for (row, column), members in groups.items():
            packed = _largest(members, dtype, self.software)
            fields = [abs(x).bitcast(Uint32) for x in decode([packed], dtype, 4 // dtype.bytes, self.software)]
            if block[1] == 1:
                found.update({(row, column + i): field for i, field in enumerate(fields)})
            else:
                found[row, column] = _largest(fields)
        return found

    def _places(self) -> list[Place]:
        return [(row, start + i) for row, start in self.words for i in range(self.tile.width)]

    @staticmethod
    def _group(place: Place, block: Block) -> Place:
        """Patches are aligned to powers of two, so the largest one that divides a side never spans two blocks."""
        row, column = (offset & -(side & -side) for offset, side in zip(place, block, strict=True))
        return row, column

    def _offset(self, operand: Operand, place: Place) -> Int64:
        return (self.origin[0] + place[0]) * operand.row_stride + (self.origin[1] + place[1]) * operand.column_stride

    def _address(self, operand: Operand, place: Place, bits: int) -> Int64:
        if bits == 4:
            return operand.address + _bytes(self._offset(operand, place), bits)
        size = bits // 8
        first = operand.address + (self.origin[0] * operand.row_stride + self.origin[1] * operand.column_stride) * size
        return first + operand.row_stride * (place[0] * size) + operand.column_stride * (place[1] * size)

    def _block_address(self, operand: Operand, block: Block, place: Place, dtype: DType) -> Int64:
        address = operand.address
        for start, offset, side, stride in zip(self.origin, place, block, operand[1:], strict=True):
            if side:
                address += Int64(Uint64(start + offset) // side) * stride * dtype.bytes
        return address


def _bytes(elements: Int64, bits: int) -> Int64:
    return elements >> 1 if bits == 4 else elements * (bits // 8)


def _bits(start: int, stop: int) -> list[int]:
    """The powers of two from `start` up to, but without, `stop`."""
    return [1 << bit for bit in range(start.bit_length() - 1, stop.bit_length() - 1)]
