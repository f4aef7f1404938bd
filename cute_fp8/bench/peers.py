"""The other libraries, each in its fastest form. Operands are laid out here, outside the calls that are timed."""

import functools
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from cute_fp8.bench.case import BLOCK, Call, column_major, real
from cute_fp8.scaled_tensor import ScaledTensor

Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # of an input's data and scale with one weight
_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_GROUP_ROWS = 128  # DeepGEMM wants each group to start on a multiple of this


@functools.cache
def has_deep_gemm() -> bool:
    return importlib.util.find_spec("deep_gemm") is not None


@functools.cache
def _deep_gemm() -> Any:
    import deep_gemm

    getattr(deep_gemm, "set_pdl", deep_gemm._C.set_pdl)(True)  # overlapped launches
    return deep_gemm


def products(weight: ScaledTensor, fast_accum: bool = False) -> dict[str, Product]:
    """Each peer's product with an (N, K) weight, in BF16."""
    transposed, scale = weight.data.T, weight.scale
    if weight.scaling == BLOCK:  # cuBLAS reads rows of scales that start on multiples of 16 bytes
        scale = F.pad(scale, (0, -scale.shape[1] % 4))[:, : scale.shape[1]]
    scale = scale.t()

    def with_torch(data: torch.Tensor, data_scale: torch.Tensor) -> torch.Tensor:
        return torch._scaled_mm(data, transposed, data_scale, scale, None, None, torch.bfloat16, fast_accum)

    def with_deep_gemm(data: torch.Tensor, data_scale: torch.Tensor) -> torch.Tensor:
        out = data.new_empty((data.shape[0], transposed.shape[1]), dtype=torch.bfloat16)
        _deep_gemm().fp8_gemm_nt((data, data_scale), (weight.data, weight.scale), out, compiled_dims="nk")
        return out

    if weight.scaling == BLOCK and has_deep_gemm():
        return {"torch": with_torch, "DeepGEMM": with_deep_gemm}
    return {"torch": with_torch}


def grouped(a: ScaledTensor, weights: ScaledTensor, sizes: tuple[int, ...], offs: torch.Tensor) -> dict[str, Call]:
    """Each peer's product of groups of rows with (G, N, K) weights."""
    if weights.scaling == "row":
        operands = (a.data, weights.data.mT, a.scale.squeeze(-1), weights.scale.squeeze(-1))
        return {"torch": lambda: torch._scaled_grouped_mm(*operands, offs=offs, out_dtype=torch.bfloat16)}
    if not has_deep_gemm():
        return {}
    padded = [size + -size % _GROUP_ROWS for size in sizes]
    starts = itertools.accumulate(padded, initial=0)
    places = torch.cat([torch.arange(size) + start for size, start in zip(sizes, starts, strict=False)]).to(a.device)
    groups = torch.arange(len(sizes), dtype=torch.int32).repeat_interleave(torch.tensor(sizes)).to(a.device)

    def spread(x: torch.Tensor, fill: int) -> torch.Tensor:
        return x.new_full((sum(padded), *x.shape[1:]), fill).index_copy_(0, places, x)

    left = (spread(a.data.view(torch.uint8), 0).view(a.data.dtype), column_major(spread(a.scale, 0)))
    layout = spread(groups, -1)

    def with_deep_gemm() -> Callable[[torch.Tensor], torch.Tensor]:
        out = layout.new_empty((len(layout), weights.shape[1]), dtype=torch.bfloat16)
        _deep_gemm().m_grouped_fp8_gemm_nt_contiguous(left, (weights.data, weights.scale), out, layout)
        return lambda rows: real(out, places[rows])

    return {"DeepGEMM": with_deep_gemm}


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile`, specialized for each shape."""
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    dynamo.recompile_limit = dynamo.accumulated_recompile_limit
    inductor.compile_threads = 1  # the cases are already compiled in parallel
    # Those processes share the GPU, so the configs that they find fastest must not be kept.
    return torch.compile(function, fullgraph=True, dynamic=False, options={"autotune_local_cache": False})


def cast(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)


def quantize(x: torch.Tensor, scaling: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The data and scale of a matrix whose sides are multiples of the block's."""
    m, k = x.shape
    rows, columns = (m, k) if scaling == "tensor" else (1, k) if scaling == "row" else scaling
    blocks = x.float().view(m // rows, rows, k // columns, columns)
    scale = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-12) / _LARGEST
    if scaling == (1, 32):
        exponent = (scale.view(torch.int32) + 0x7FFFFF) >> 23
        data = cast(blocks / (exponent << 23).view(torch.float32)).view(m, k)
        return data, exponent.to(torch.uint8)[:, 0, :, 0]
    data, scale = cast(blocks / scale).view(m, k), scale[:, 0, :, 0]
    return data, scale.T.contiguous().T if scaling == (1, 128) else scale


def swiglu(gate_and_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_and_up.chunk(2, dim=1)
    return F.silu(gate) * up


def quantized_swiglu(gate_and_up: torch.Tensor, scaling: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return quantize(swiglu(gate_and_up), scaling)
