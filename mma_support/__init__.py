"""Which tensor-core atom multiplies a pair of element types on an architecture."""

from mma_support.dtypes import DType
from mma_support.errors import BackendUnsupported

__all__ = ["BackendUnsupported", "DType"]
