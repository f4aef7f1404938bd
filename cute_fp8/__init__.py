"""FP8 matrix multiplication for PyTorch, written in NVIDIA's CuTe DSL."""

from cute_fp8 import _shadowing  # noqa: F401

# isort: split
from codegen.config import Config
from cute_fp8 import language, nn
from cute_fp8.casting import cast
from cute_fp8.checkpoint import load_checkpoint, save_checkpoint
from cute_fp8.decorator import kernel
from cute_fp8.devices import is_fp8_accelerated, mma_atom
from cute_fp8.dtypes import to_cutlass_dtype, to_torch_dtype
from cute_fp8.experts import grouped_gemm
from cute_fp8.layers import gated_mlp, linear
from cute_fp8.matmul import gemm
from cute_fp8.nn import convert
from cute_fp8.quantization import dynamic_scale, quantize, quantize_with_transpose
from cute_fp8.scaled_tensor import ScaledTensor
from cute_fp8.torch_compat import scaled_mm
from cute_fp8.warmup import precompile
from mma_support import BackendUnsupported

__version__ = "0.1.0"

__all__ = [
    "BackendUnsupported",
    "Config",
    "ScaledTensor",
    "cast",
    "convert",
    "dynamic_scale",
    "gated_mlp",
    "gemm",
    "grouped_gemm",
    "is_fp8_accelerated",
    "kernel",
    "language",
    "linear",
    "load_checkpoint",
    "mma_atom",
    "nn",
    "precompile",
    "quantize",
    "quantize_with_transpose",
    "save_checkpoint",
    "scaled_mm",
    "to_cutlass_dtype",
    "to_torch_dtype",
]
