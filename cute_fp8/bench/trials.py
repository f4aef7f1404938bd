"""The work that is timed. Each function makes one set of inputs, and each library's call on it."""

import bisect
import itertools
from functools import partial
from typing import Any

import torch

import cute_fp8 as cf
import cute_fp8.language as cl
from cute_fp8.bench import peers
from cute_fp8.bench.case import Inputs, Trial, input_scaling, real
from cute_fp8.scaled_tensor import ScaledTensor

QUANTIZED = 0.04  # rounding to E4M3 leaves an error of 0.027


def operands(inputs: Inputs, m: int, n: int, k: int, scaling: Any) -> tuple[ScaledTensor, ScaledTensor]:
    """An (M, K) input, and an (N, K) weight with the given scaling."""
    return inputs.scaled((m, k), input_scaling(scaling)), inputs.weight((n, k), scaling)


def product(ours: Any, x: ScaledTensor, w: ScaledTensor, fast_accum: bool = False) -> Trial:
    """A call that computes `x @ w.T`, against the FP8 peers."""
    theirs = {name: partial(call, x.data, x.scale) for name, call in peers.products(w, fast_accum).items()}
    return Trial(ours, dict(theirs), lambda rows: real(x, rows) @ real(w).T)


def gemm(inputs: Inputs, m: int, n: int, k: int, *, scaling: Any, fast_accum: bool = False) -> Trial:
    x, w = operands(inputs, m, n, k, scaling)
    return product(partial(cf.gemm, x, w.T, fast_accum=fast_accum), x, w, fast_accum)


@cf.kernel(backend="cute")
def _row_scaled(a: Any, b: Any, a_scale: Any, b_scale: Any) -> torch.Tensor:
    out = torch.empty([a.size(0), b.size(1)], dtype=torch.bfloat16, device=a.device)
    for i, j in cl.tile(out.size()):
        total = cl.zeros([i, j])
        for k in cl.tile(a.size(1)):
            total = cl.dot(a[i, k], b[k, j], acc=total)
        out[i, j] = total * a_scale[i][:, None] * b_scale[j][None, :]
    return out


def decorated(inputs: Inputs, m: int, n: int, k: int) -> Trial:
    x, w = operands(inputs, m, n, k, "row")
    return product(partial(_row_scaled, x.data, w.data.T, x.scale[:, 0], w.scale[:, 0]), x, w)


def against_bf16(
    inputs: Inputs,
    m: int,
    n: int,
    k: int,
    *,
    scaling: Any,
    dtype: torch.dtype = torch.float8_e4m3fn,
    both: bool = False,
) -> Trial:
    """A narrow weight, against its values in BF16. The input is FP8 too with `both`, or with MXFP8's scaling."""
    x = inputs.scaled((m, k), scaling) if both or scaling == (1, 32) else inputs.normal(m, k)
    w = inputs.weight((n, k), scaling, dtype)
    theirs = partial(torch.mm, real(x).bfloat16(), real(w).bfloat16().T)
    return Trial(partial(cf.gemm, x, w.T), {"BF16": theirs}, lambda rows: real(x, rows) @ real(w).T)


def linear(inputs: Inputs, m: int, n: int, k: int, *, scaling: Any) -> Trial:
    x, w = inputs.normal(m, k), inputs.weight((n, k), scaling)

    def theirs(multiply: peers.Product) -> torch.Tensor:
        return multiply(*peers.compiled(peers.quantize)(x, input_scaling(scaling)))

    calls = {name: partial(theirs, multiply) for name, multiply in peers.products(w).items()}
    return Trial(partial(cf.linear, x, w), dict(calls), lambda rows: real(x, rows) @ real(w).T, QUANTIZED)


def halves(w: ScaledTensor) -> list[ScaledTensor]:
    """The gate and up weights, which the peers multiply as one."""
    return [ScaledTensor(*half, w.scaling) for half in zip(w.data.chunk(2), w.scale.chunk(2), strict=True)]


def gated_mlp(inputs: Inputs, m: int, hidden: int, k: int, *, scaling: Any) -> Trial:
    x, both, down = inputs.normal(m, k), inputs.weight((2 * hidden, k), scaling), inputs.weight((k, hidden), scaling)
    first, second = peers.products(both), peers.products(down)
    gate, up = halves(both)

    def theirs(name: str) -> torch.Tensor:
        gate_and_up = first[name](*peers.compiled(peers.quantize)(x, input_scaling(scaling)))
        return second[name](*peers.compiled(peers.quantized_swiglu)(gate_and_up, input_scaling(scaling)))

    return Trial(
        partial(cf.gated_mlp, x, gate, up, down),
        {name: partial(theirs, name) for name in first},
        lambda rows: peers.swiglu(real(x, rows) @ real(both).T) @ real(down).T,
        2 * QUANTIZED,
    )


def grouped(inputs: Inputs, m: int, n: int, k: int, *, scaling: Any, sizes: tuple[int, ...]) -> Trial:
    x, w = inputs.scaled((m, k), input_scaling(scaling)), inputs.weight((len(sizes), n, k), scaling)
    ends = list(itertools.accumulate(sizes))
    offs = torch.tensor(ends, dtype=torch.int32, device=inputs.device)

    def exact(rows: torch.Tensor) -> torch.Tensor:
        groups = (bisect.bisect_right(ends, row) for row in rows.tolist())
        experts = (real(ScaledTensor(w.data[group], w.scale[group], scaling)) for group in groups)
        return torch.stack([expert @ row for expert, row in zip(experts, real(x, rows), strict=True)])

    return Trial(partial(cf.grouped_gemm, x, w.T, offs), peers.grouped(x, w, sizes, offs), exact)


def _conversion(x: torch.Tensor, ours: Any, theirs: Any) -> Trial:
    half_the_traffic = x.view(torch.uint8).flatten()[: 3 * x.numel() // 2]  # two bytes in and one out for each element
    return Trial(ours, {"torch.compile": theirs}, partial(real, x), QUANTIZED, half_the_traffic.clone)


def cast(inputs: Inputs, m: int, k: int) -> Trial:
    x = inputs.normal(m, k)
    return _conversion(x, partial(cf.cast, x, torch.float8_e4m3fn), lambda: peers.compiled(peers.cast)(x))


def quantize(inputs: Inputs, m: int, k: int, *, scaling: Any) -> Trial:
    x = inputs.normal(m, k)
    scale_dtype = torch.float8_e8m0fnu if scaling == (1, 32) else torch.float32

    def theirs() -> ScaledTensor:
        data, scale = peers.compiled(peers.quantize)(x, scaling)
        return ScaledTensor(data, scale.view(scale_dtype), scaling)

    return _conversion(x, partial(cf.quantize, x, scaling, scale_dtype=scale_dtype), theirs)
