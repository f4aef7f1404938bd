"""Gradients through `linear`. Both passes are made of public operations, so they compile as those do."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from cute_fp8.arguments import AnyTensor, wants_gradient
from cute_fp8.kernels import ACTIVATIONS
from cute_fp8.layer_options import E4M3, Options
from cute_fp8.matmul import gemm
from cute_fp8.quantization import quantize, quantize_with_transpose
from cute_fp8.scaled_tensor import ScaledTensor
from cute_fp8.scaling import Scaling


def linear(
    x: Tensor, weight: AnyTensor, bias: Tensor | None, residual: Tensor | None, input_scale: Any, options: Options
) -> Tensor:
    """`cute_fp8.linear`, with the activation and the residual left to torch, which has their derivatives."""
    rows = x.reshape(x.shape[:-1].numel(), x.size(-1))
    if isinstance(weight, ScaledTensor):
        form = weight.scaling, weight.packing
        out = _FrozenWeight.apply(rows, bias, weight.data, weight.scale, input_scale, form, options)
    else:
        out = _MasterWeight.apply(rows, bias, weight, input_scale, wants_gradient(x), wants_gradient(weight), options)
    # As in `torch.matmul`: were the result a view, updating it in place would drop the hooks that FSDP puts on it.
    out = ACTIVATIONS[options.activation](torch.ops.aten._unsafe_view(out, (*x.shape[:-1], weight.shape[0])))
    return out if residual is None else (out + residual).to(out.dtype)


def gated_mlp(
    x: Tensor, gate: Any, up: Any, down: Any, residual: Any, input_scale: Any, hidden_scale: Any, options: Options
) -> Tensor:
    plain = options._replace(activation=None)
    hidden = linear(x, gate, None, None, input_scale, options) * linear(x, up, None, None, input_scale, plain)
    return linear(hidden, down, None, residual, hidden_scale, plain)


def _quantized(
    x: Tensor, scaling: Scaling, straight: bool, transposed: bool, **formats: Any
) -> tuple[ScaledTensor | Any, ScaledTensor | Any]:
    """Those of `x` and `x.T` that are asked for, from one reading of `x`."""
    if straight and transposed:
        return quantize_with_transpose(x, scaling, **formats)
    if transposed:
        return None, quantize(x.T, scaling, **formats)
    return quantize(x, scaling, **formats) if straight else None, None


def _forward(a: AnyTensor, weight: ScaledTensor, bias: Tensor | None, dtype: torch.dtype, options: Options) -> Tensor:
    return gemm(
        a, weight.T, bias=bias, out_dtype=dtype, fast_accum=options.fast_accum, batch_invariant=options.batch_invariant
    )


def _bias_gradient(ctx: Any, gradient: Tensor) -> Tensor | None:
    return gradient.sum(0, dtype=torch.float32).sum_to_size(ctx.bias_shape) if ctx.needs_input_grad[1] else None


class _MasterWeight(torch.autograd.Function):
    """Three FP8 products. Each sums over another axis, so each tensor is quantized along both of its own."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Any, weight: Tensor, scale: Any, train_x: bool, train_weight: bool, options: Options
    ) -> Tensor:
        ctx.scalings = options.scaling_of_input(weight, scale), options.weight_scaling(weight)
        ctx.formats = {"dtype": options.grad_dtype or E4M3, "scale_dtype": options.scale_dtype(weight)}
        ctx.dtypes, ctx.bias_shape = (x.dtype, weight.dtype), None if bias is None else bias.shape
        scale_dtype = ctx.formats["scale_dtype"]
        w, w_t = _quantized(weight, ctx.scalings[1], True, train_x, scale_dtype=scale_dtype)
        a, a_t = _quantized(x, ctx.scalings[0], scale is None, train_weight, scale_dtype=scale_dtype)
        if scale is not None:
            a = quantize(x, "tensor", scale=scale)
        ctx.save_for_backward(
            *[part for t in (a_t, w_t) for part in ((None, None) if t is None else (t.data, t.scale))]
        )
        return _forward(a, w, bias, options.out_dtype(x), options)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x_t, x_t_scale, w_t, w_t_scale = ctx.saved_tensors
        lines, weight_scaling = ctx.scalings
        g, g_t = _quantized(gradient, lines, w_t is not None, x_t is not None, **ctx.formats)
        x_gradient = weight_gradient = None
        if g is not None:
            x_gradient = gemm(g, ScaledTensor._unchecked(w_t, w_t_scale, weight_scaling).T, out_dtype=ctx.dtypes[0])
        if g_t is not None:
            weight_gradient = gemm(g_t, ScaledTensor._unchecked(x_t, x_t_scale, lines).T, out_dtype=ctx.dtypes[1])
        return x_gradient, _bias_gradient(ctx, gradient), weight_gradient, None, None, None, None


class _FrozenWeight(torch.autograd.Function):
    """The gradient of `x` sums over N, along which the weight's scales vary, so that product is a 16-bit one."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Any, data: Tensor, scale: Tensor, x_scale: Any, form: Any, options: Options
    ) -> Tensor:
        ctx.form, ctx.dtype, ctx.bias_shape = form, x.dtype, None if bias is None else bias.shape
        ctx.save_for_backward(data, scale)
        weight, dtype = ScaledTensor._unchecked(data, scale, *form), options.out_dtype(x)
        a: AnyTensor
        if options.weight_only:
            a = x.to(dtype)
        else:
            scale_dtype = options.scale_dtype(weight) if x_scale is None else x_scale.dtype
            a = quantize(x, options.scaling_of_input(weight, x_scale), scale=x_scale, scale_dtype=scale_dtype)
        return _forward(a, weight, bias, dtype, options)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x_gradient = None
        if ctx.needs_input_grad[0]:
            narrow = torch.float16 if gradient.dtype == torch.float16 else torch.bfloat16
            data, scale = ctx.saved_tensors
            weight = ScaledTensor._unchecked(data, scale, *ctx.form).dequantize(narrow)
            x_gradient = gemm(gradient.to(narrow), weight, out_dtype=ctx.dtype)
        return x_gradient, _bias_gradient(ctx, gradient), None, None, None, None, None
