"""Checks of the arguments that the matrix products share. They run once for each kind of call, before any launch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from codegen.config import check_config
from cute_fp8.conversion import require_tensor
from cute_fp8.dtypes import INT4, to_dtype
from cute_fp8.kernels import ACTIVATIONS
from cute_fp8.language.aliasing import overlaps_itself
from cute_fp8.language.host import View
from cute_fp8.limits import MAX_EXTENT
from cute_fp8.scaled_tensor import ScaledTensor
from mma_support import BackendUnsupported, find_atom

AnyTensor = torch.Tensor | ScaledTensor

REAL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_SHORTEST_BLOCK = 32  # the tensor cores sum this many positions of K at once


def check_matrix(name: str, x: Any) -> None:
    if not isinstance(x, ScaledTensor):
        require_tensor(name, x)
        if x.dtype == INT4:
            raise TypeError(f"{name} is a plain int4 tensor; pass quantize(..., dtype=torch.int4), or see from_int4")
    if len(x.shape) < 2:
        raise ValueError(f"{name} needs at least two axes, but has shape {tuple(x.shape)}")


def check_scaling_along_k(name: str, x: AnyTensor, k_axis: int, fast_accum: bool) -> None:
    """`k_axis` is -1 for a left operand or a weight, and -2 for a right operand."""
    if not isinstance(x, ScaledTensor):
        return
    depth = x.block[k_axis]
    if depth % _SHORTEST_BLOCK:
        usable = '"row", (1, 128), (1, 32)' if k_axis == -1 else '"column", (128, 1), (32, 1)'
        raise BackendUnsupported(
            f"{name} has {x.scaling!r} scaling, so its scale changes every {depth} position(s) along K and cannot be "
            f'taken out of the sum. Quantize it with {usable}, (128, 128) or "tensor" scaling'
            + ("; for an (N, K) weight w, pass quantize(w, ...).T" if k_axis == -2 else "")
        )
    if x.packing is not None and x.packing.along_rows != (k_axis == -2):
        raise BackendUnsupported(
            f"{name} has INT4 codes that are not packed along K; quantize the (N, K) weight w, and pass "
            + ("w.T" if k_axis == -2 else "that")
        )
    if depth and fast_accum:
        raise ValueError(
            f"fast_accum cannot take effect, because {name} has {x.scaling!r} scaling and each block's sum must leave "
            "the tensor cores to be scaled; leave it False"
        )


def check_dtypes(a: torch.dtype, b: torch.dtype, hint: str = "") -> None:
    pair = to_dtype(a), to_dtype(b)
    try:
        find_atom("sm_90a", *pair)  # every architecture takes the same pairs
    except BackendUnsupported as error:
        raise BackendUnsupported(f"cannot multiply {a} by {b}: {error}{hint}") from None


def check_product(a: Any, b: Any, fast_accum: bool) -> tuple[int, ...]:
    """Returns the shape of `a @ b`."""
    check_matrix("a", a)
    check_matrix("b", b)
    check_device("b", b, a.device)
    check_dtypes(a.dtype, b.dtype)
    shapes = f"a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}"
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"{shapes}, but they must be (..., M, K) and (..., K, N); for an (N, K) weight w, pass w.T")
    check_scaling_along_k("a", a, -1, fast_accum)
    check_scaling_along_k("b", b, -2, fast_accum)
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])  # torch's would import sympy, which is slow
    except ValueError:
        raise ValueError(f"{shapes}, whose batch axes do not broadcast") from None
    check_sizes(math.prod(batch), a.shape[-2], a.shape[-1], b.shape[-1])
    return (*batch, a.shape[-2], b.shape[-1])


def check_sizes(batches: int, m: int, k: int, n: int) -> None:
    for name, size in {"the number of batches": batches, "M": m, "K": k, "N": n}.items():
        if size > MAX_EXTENT:
            raise BackendUnsupported(f"{name} is {size}, but can be at most {MAX_EXTENT}; split the call")


def check_device(name: str, x: AnyTensor, device: torch.device) -> None:
    if x.device != device:
        raise ValueError(f"{name} is on {x.device}, but the first operand is on {device}")


def check_real(name: str, x: Any, device: torch.device | None = None) -> None:
    require_tensor(name, x)
    if x.dtype not in REAL_DTYPES:
        raise TypeError(f"{name} must be bfloat16, float16 or float32, not {x.dtype}")
    if device is not None:
        check_device(name, x, device)


def check_addend(name: str, x: Any, shape: Sequence[int], device: torch.device) -> None:
    """A bias or a residual, which may be None."""
    if x is None:
        return
    check_real(name, x, device)
    if x.dim() > len(shape) or any(
        size != needed and size != 1 for size, needed in zip(x.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} has shape {tuple(x.shape)}, which does not broadcast to {tuple(shape)}")


def check_single_scale(name: str, scale: Any, device: torch.device) -> None:
    check_real(name, scale, device)
    if scale.numel() != 1:
        raise ValueError(f"{name} must have one element, but has shape {tuple(scale.shape)}")


def check_options(activation: Any, config: Any = None) -> None:
    if not (activation is None or (isinstance(activation, str) and activation in ACTIVATIONS)):
        raise ValueError(f"activation is {activation!r}, but must be one of {list(ACTIVATIONS)}")
    if config is not None:
        check_config(config)


def output_dtype(
    out_dtype: Any, out: Any, default: torch.dtype = torch.bfloat16, allowed: Sequence[torch.dtype] = REAL_DTYPES
) -> torch.dtype:
    if out is not None:
        require_tensor("out", out)
        if out_dtype not in (None, out.dtype):
            raise TypeError(f"out is {out.dtype}, but out_dtype is {out_dtype}")
    dtype = out.dtype if out is not None else default if out_dtype is None else out_dtype
    if dtype not in allowed:
        raise TypeError(f"{'out_dtype' if out is None else 'out'} is {dtype}, but must be one of {list(allowed)}")
    return dtype


def check_out(out: torch.Tensor | None, shape: Sequence[int], device: torch.device) -> None:
    """Whether it overlaps an input depends on addresses, so the kernel's launcher checks that at each call."""
    if out is None:
        return
    check_device("out", out, device)
    if tuple(out.shape) != tuple(shape):
        raise ValueError(f"out has shape {tuple(out.shape)}, but the result has shape {tuple(shape)}")
    if not torch.compiler.is_compiling() and overlaps_itself(View(None, 0, out.dtype, out.shape, out.stride())):  # type: ignore[arg-type]
        raise ValueError(f"out overlaps itself: its shape is {tuple(out.shape)} and its strides are {out.stride()}")


def wants_gradient(*arguments: Any) -> bool:
    """Whether autograd would record a call with these arguments."""
    return torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in arguments)
