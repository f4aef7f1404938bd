"""Which tensor-core atom multiplies a pair of element types on an architecture."""

from mma_support.architectures import ARCHITECTURES, Architecture, architecture
from mma_support.dtypes import DType
from mma_support.errors import BackendUnsupported
from mma_support.table import OPERAND_TYPES, Atom, find_atom

__all__ = [
    "ARCHITECTURES",
    "OPERAND_TYPES",
    "Architecture",
    "Atom",
    "BackendUnsupported",
    "DType",
    "architecture",
    "find_atom",
]
