"""All that is fixed when the conversion kernel is compiled, and the source text that says so.

One kernel does every job. A thread block loads a tile of a strided (..., rows, columns) source into registers, and
writes one or two outputs from it. Sizes, strides and addresses are passed at each launch.
"""

from typing import Literal, NamedTuple

from codegen.formats.facts import Format
from codegen.problem import Target

Block = tuple[int, int]  # the rows and columns that share a scale; 0 is the whole axis
Role = Literal["cast", "multiply", "given", "dynamic", "reduced", "gathered", "amax"]

MOST_GATHERED = 128


class Output(NamedTuple):
    """One thing that is made from the tile.

    | Role     | Operands           | Work                                                                       |
    |----------|--------------------|----------------------------------------------------------------------------|
    | cast     | data               | converts each element                                                      |
    | multiply | data, scale        | dequantizes                                                                |
    | given    | data, scale        | quantizes with a scale that it reads                                       |
    | dynamic  | data, scale        | quantizes with a scale that it finds in the tile, and writes               |
    | reduced  | data, scale, amax  | the same, from each block's largest magnitude, which an earlier pass wrote |
    | gathered | data, scale, amax  | the same, from up to `MOST_GATHERED` partial maxima of the whole tensor    |
    | amax     | amax               | that earlier pass                                                          |
    """

    role: Role
    dtype: Format | None = None
    saturate: bool = True
    rounding: str | None = None
    scale_dtype: Format | None = None
    block: Block = (1, 1)
    transposed: bool = False  # whether the data is contiguous along the rows
    vectorized: bool = False  # whether whole vectors may be stored, even across the edge


class Tile(NamedTuple):
    """Thread (y, x) holds `rows` neighbouring rows, and in each `vectors` runs of `width` columns, interleaved."""

    threads_y: int
    threads_x: int
    lanes_x: int  # how many of a warp's threads lie side by side
    rows: int
    vectors: int
    width: int

    @property
    def threads(self) -> int:
        return self.threads_y * self.threads_x

    @property
    def extent(self) -> Block:
        return self.threads_y * self.rows, self.threads_x * self.vectors * self.width


class Tiling(NamedTuple):
    """The operands are the source, the seed if rounding is stochastic, and those of each output."""

    dtype: Format
    vectorized: bool  # whether whole vectors may be loaded
    tile: Tile
    axes: int
    operands: int
    outputs: tuple[Output, ...]


def kernel_source(tiling: Tiling, target: Target) -> str:
    """Its `entry` takes the operands' addresses, the sizes, the operands' strides, a count, a grid, and `early`."""
    names = [f"address{i}" for i in range(tiling.operands)] + [f"size{axis}" for axis in range(tiling.axes)]
    names += [f"stride{i}_{axis}" for i in range(tiling.operands) for axis in range(tiling.axes)]
    overlap = int(target.arch.removeprefix("sm_").rstrip("af")) >= 90
    name = "fp8_" + "_".join(output.role for output in tiling.outputs)
    return f"""\
from cutlass import Int32, Int64, cute

from codegen.formats.facts import Fnuz
from codegen.formats.kernel import convert_tile
from codegen.formats.tiling import Output, Tile, Tiling
from mma_support import DType

TILING = {tiling!r}


@cute.kernel(preprocess=False)
def {name}(numbers, count, early):
    convert_tile(TILING, numbers, count, early, software={target.software_fp8}, overlap={overlap})


@cute.jit(preprocess=False)
def entry({", ".join(f"{n}: Int64" for n in names)}, count: Int32, grid: Int32, early: Int32, stream):
    {name}(({", ".join(names)}), count, early).launch(
        grid=(grid, 1, 1), block=({tiling.tile.threads}, 1, 1), stream=stream, use_pdl={overlap}
    )
"""
