"""`grouped_gemm`: one product for each expert of a mixture, in one launch."""

import functools
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from codegen.config import Config
from cute_fp8 import arguments, kernels, ops, plans
from cute_fp8.arguments import AnyTensor
from cute_fp8.conversion import require_tensor
from cute_fp8.mxfp8 import bind_product
from cute_fp8.plans import describe, find, remember


def grouped_gemm(
    a: AnyTensor,
    b: AnyTensor,
    offs: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    config: Config | None = None,
) -> Tensor:
    """`activation(a[offs[g - 1] : offs[g]] @ b[g] + bias[g])` for each group g, as one (M, N) tensor.

    `a` is (M, K), `b` is (G, K, N) and `bias` is (G, N). `offs` is int32, stays on the device, and holds each group's
    last row plus one. Rows past the last group are zero. The other arguments are those of `gemm`.
    """
    options = activation, out_dtype, fast_accum, batch_invariant, config
    return (_through_operator if is_compiling() else _grouped_gemm)(options, a, b, offs, bias, out)


def _grouped_gemm(options: tuple[Any, ...], *tensors: Any) -> Tensor:
    key = ("grouped_gemm", options, is_grad_enabled(), *[x is None or describe(x) for x in tensors])
    return (find(key) or remember(key, _plan(options, *tensors)))(*tensors)


def _plan(options: tuple[Any, ...], a: AnyTensor, b: AnyTensor, offs: Tensor, bias: Any, out: Any) -> plans.Plan:
    activation, out_dtype, fast_accum, batch_invariant, config = options
    *_, m, n = arguments.check_product(a, b, fast_accum)
    if len(a.shape) != 2 or len(b.shape) != 3:
        raise ValueError(f"a and b must be (M, K) and (G, K, N), but have shapes {tuple(a.shape)} and {tuple(b.shape)}")
    groups = b.shape[0]
    require_tensor("offs", offs)
    arguments.check_device("offs", offs, a.device)
    if offs.dtype != torch.int32:
        raise TypeError(f"offs must be int32, not {offs.dtype}; pass sizes.cumsum(0, dtype=torch.int32)")
    if offs.shape != (groups,):
        raise ValueError(f"offs has shape {tuple(offs.shape)}, but needs the end of each group of b: {(groups,)}")
    arguments.check_addend("bias", bias, (groups, n), a.device)
    arguments.check_options(activation, config)
    out_dtype = arguments.output_dtype(out_dtype, out)
    arguments.check_out(out, (m, n), a.device)
    if arguments.wants_gradient(a, b, bias, out):
        return functools.partial(_through_operator, options)
    chosen = {"fast_accum": fast_accum, "batch_invariant": batch_invariant, "config": config}
    plan = bind_product(
        kernels.grouped_gemm, a, b, offs, bias, out, activation=activation, out_dtype=out_dtype, **chosen
    )
    return plans.writing_to_out(plan, a, b, offs, bias, out)


def _through_operator(
    options: tuple[Any, ...], a: AnyTensor, b: AnyTensor, offs: Tensor, bias: Any, out: Any
) -> Tensor:
    flat = ops.flatten_options(options, out)
    return ops.into(out, _operator(*ops.flatten(a), *ops.flatten(b), offs, bias, *flat), "grouped_gemm")


@ops.define(
    "grouped_gemm",
    f"{ops.matrix('a')}, {ops.matrix('b')}, Tensor offs, Tensor? bias, {ops.OPTIONS}",
    functools.partial(ops.fake_product, batched=False),
)
def _operator(*flat: Any) -> Tensor:
    a, b, (offs, bias) = ops.unflatten(*flat[:3]), ops.unflatten(*flat[3:6]), flat[6:8]
    return _grouped_gemm(ops.unflatten_options(flat[8:]), a, b, offs, bias, None)
