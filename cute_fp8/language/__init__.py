"""The tile language in which `cute_fp8.kernel` functions are written. Import it as `cl`."""

from cute_fp8.language.functions import cast, full, zeros
from cute_fp8.language.indexing import load, store
from cute_fp8.language.loops import grid, grouped_tile, tile
from cute_fp8.language.products import dot
from cute_fp8.language.values import Tile, Value

__all__ = ["Tile", "Value", "cast", "dot", "full", "grid", "grouped_tile", "load", "store", "tile", "zeros"]
