"""FP8 matrix multiplication for PyTorch, written in NVIDIA's CuTe DSL."""

import importlib
from typing import Any

_HOMES = {
    "BackendUnsupported": "mma_support",
    "Config": "codegen.config",
    "to_cutlass_dtype": "cute_fp8.dtypes",
    "to_torch_dtype": "cute_fp8.dtypes",
    "is_fp8_accelerated": "cute_fp8.devices",
    "precompile": "cute_fp8.warmup",
    "ScaledTensor": "cute_fp8.scaled_tensor",
    "quantize": "cute_fp8.quantization",
    "cast": "cute_fp8.casting",
    "kernel": "cute_fp8.decorator",
    "gemm": "cute_fp8.matmul",
    "scaled_mm": "cute_fp8.torch_compat",
    "grouped_gemm": "cute_fp8.experts",
    "linear": "cute_fp8.layers",
    "gated_mlp": "cute_fp8.layers",
    "convert": "cute_fp8.nn",
    "load_checkpoint": "cute_fp8.checkpoint",
    "save_checkpoint": "cute_fp8.checkpoint",
}


def __getattr__(name: str) -> Any:
    if name == "nn":
        return importlib.import_module("cute_fp8.nn")
    if name not in _HOMES:
        raise AttributeError(name)
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value
