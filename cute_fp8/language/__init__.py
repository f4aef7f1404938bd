"""The tile language in which `cute_fp8.kernel` functions are written. Import it as `cl`."""

from typing import TYPE_CHECKING

from cute_fp8.language import reductions  # noqa: F401  # it registers torch's names
from cute_fp8.language.errors import unsupported
from cute_fp8.language.functions import cast, full, zeros
from cute_fp8.language.graph import ACTIVE
from cute_fp8.language.indexing import load, store
from cute_fp8.language.loops import grid, grouped_tile, specialize, tile
from cute_fp8.language.packed import int4
from cute_fp8.language.products import dot
from cute_fp8.language.values import Tile, Value

__all__ = [
    "Tile",
    "Value",
    "cast",
    "dot",
    "full",
    "grid",
    "grouped_tile",
    "int4",
    "load",
    "specialize",
    "store",
    "tile",
    "zeros",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        if ACTIVE.get() is None or name.startswith("_"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        raise unsupported(f"the tile language has no `{name}`; it has {', '.join(__all__[2:])}, and torch's functions")
