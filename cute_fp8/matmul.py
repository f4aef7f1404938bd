"""`gemm`: the scaled matrix product, with its fused epilogue."""

import functools
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from codegen.config import Config
from cute_fp8 import arguments, kernels, ops, plans
from cute_fp8.arguments import AnyTensor
from cute_fp8.mxfp8 import bind_product
from cute_fp8.plans import describe, find, remember


def gemm(
    a: AnyTensor,
    b: AnyTensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    config: Config | None = None,
) -> Tensor:
    """`activation(a @ b + bias) + residual`, computed in FP32 and rounded once.

    `a` is (..., M, K) and `b` is (..., K, N), each a ScaledTensor or a plain tensor; batch axes, `bias` and `residual`
    broadcast. The result has `out_dtype`, which defaults to that of `out`, or else to bfloat16.

    `fast_accum` leaves FP8 sums in the tensor cores' narrower accumulator. `batch_invariant` keeps a row's bits the
    same at any M. `config` overrides the cost model.
    """
    options = activation, out_dtype, fast_accum, batch_invariant, config
    if is_compiling():
        return _through_operator(options, a, b, bias, residual, out)
    return _gemm(options, a, b, bias, residual, out)


def _gemm(options: tuple[Any, ...], a: AnyTensor, b: AnyTensor, bias: Any, residual: Any, out: Any) -> Tensor:
    key = (
        "gemm",
        options,
        is_grad_enabled(),
        describe(a),
        describe(b),
        bias is None or describe(bias),
        residual is None or describe(residual),
        out is None or describe(out),
    )
    return (find(key) or remember(key, _plan(options, a, b, bias, residual, out)))(a, b, bias, residual, out)


def _plan(options: tuple[Any, ...], a: AnyTensor, b: AnyTensor, bias: Any, residual: Any, out: Any) -> plans.Plan:
    activation, out_dtype, fast_accum, batch_invariant, config = options
    shape = arguments.check_product(a, b, fast_accum)
    arguments.check_addend("bias", bias, shape, a.device)
    arguments.check_addend("residual", residual, shape, a.device)
    arguments.check_options(activation, config)
    out_dtype = arguments.output_dtype(out_dtype, out)
    arguments.check_out(out, shape, a.device)
    if arguments.wants_gradient(a, b, bias, residual, out):
        return functools.partial(_through_operator, options)
    plan = bind_product(
        kernels.gemm,
        *(a, b, bias, residual, out),
        activation=activation,
        out_dtype=out_dtype,
        fast_accum=fast_accum,
        batch_invariant=batch_invariant,
        config=config,
    )
    return plans.writing_to_out(plan, a, b, bias, residual, out)


def _through_operator(
    options: tuple[Any, ...], a: AnyTensor, b: AnyTensor, bias: Any, residual: Any, out: Any
) -> Tensor:
    flat = ops.flatten_options(options, out)
    return ops.into(out, _operator(*ops.flatten(a), *ops.flatten(b), bias, residual, *flat), "gemm")


@ops.define(
    "gemm", f"{ops.matrix('a')}, {ops.matrix('b')}, Tensor? bias, Tensor? residual, {ops.OPTIONS}", ops.fake_product
)
def _operator(*flat: Any) -> Tensor:
    a, b, (bias, residual) = ops.unflatten(*flat[:3]), ops.unflatten(*flat[3:6]), flat[6:8]
    return _gemm(ops.unflatten_options(flat[8:]), a, b, bias, residual, None)
