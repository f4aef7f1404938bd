"""`linear` and `gated_mlp`: layers that take and give high precision, and quantize their own inputs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_compiling

from cute_fp8 import autograd, kernels, ops, plans
from cute_fp8.arguments import AnyTensor, wants_gradient
from cute_fp8.layer_options import E4M3, Options, check_gated_mlp, check_linear
from cute_fp8.mxfp8 import bind_product
from cute_fp8.plans import Plan, describe, find, remember
from cute_fp8.quantization import bind_quantize
from cute_fp8.scaled_tensor import ScaledTensor
from cute_fp8.scaling import Scaling, block_of


def linear(
    x: Tensor,
    weight: AnyTensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    input_scaling: Scaling | None = None,
    input_scale: Tensor | None = None,
    input_scale_dtype: torch.dtype | None = None,
    weight_only: bool = False,
    scaling: Scaling | None = None,
    grad_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """`activation(x @ weight.T + bias) + residual` for `x` (..., K) and `weight` (N, K), in the dtype of `x`.

    `x` is quantized to suit the weight, unless `input_scaling`, a static `input_scale` or `weight_only` says otherwise.
    A plain `weight` is a master weight for training: each call quantizes it with `scaling`, and the backward pass
    quantizes the output's gradient to `grad_dtype`.
    """
    autocast = _autocast_dtype(x) if _is_any_autocast_enabled() else None
    options = (
        activation, input_scaling, input_scale_dtype, weight_only, scaling, grad_dtype, fast_accum, batch_invariant,
        autocast,
    )  # fmt: skip
    return (_traced_linear if is_compiling() else _linear)(x, weight, bias, residual, input_scale, options)


def gated_mlp(
    x: Tensor,
    gate: AnyTensor,
    up: AnyTensor,
    down: AnyTensor,
    *,
    activation: str = "silu",
    residual: Tensor | None = None,
    input_scaling: Scaling | None = None,
    input_scale: Tensor | None = None,
    hidden_scale: Tensor | None = None,
    input_scale_dtype: torch.dtype | None = None,
    weight_only: bool = False,
    scaling: Scaling | None = None,
    grad_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """`(activation(x @ gate.T) * (x @ up.T)) @ down.T + residual`, with one kernel for the first two products.

    `hidden_scale` is to the input of `down` what `input_scale` is to `x`. The other options are those of `linear`.
    """
    autocast = _autocast_dtype(x) if _is_any_autocast_enabled() else None
    options = (
        activation, input_scaling, input_scale_dtype, weight_only, scaling, grad_dtype, fast_accum, batch_invariant,
        autocast,
    )  # fmt: skip
    call = _traced_gated_mlp if is_compiling() else _gated_mlp
    return call(x, gate, up, down, residual, input_scale, hidden_scale, options)


def _autocast_dtype(x: Any) -> torch.dtype | None:
    kind = x.device.type if isinstance(x, Tensor) else None
    return torch.get_autocast_dtype(kind) if kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind) else None


def _linear(x: Any, weight: Any, bias: Any, residual: Any, input_scale: Any, options: tuple[Any, ...]) -> Tensor:
    key = (
        "linear",
        options,
        is_grad_enabled(),
        describe(x),
        describe(weight),
        bias is None or describe(bias),
        residual is None or describe(residual),
        input_scale is None or describe(input_scale),
    )
    plan = find(key) or remember(key, _plan_linear(x, weight, bias, residual, input_scale, Options(*options)))
    return plan(x, weight, bias, residual, input_scale)


def _gated_mlp(*arguments: Any) -> Tensor:
    *tensors, options = arguments
    key = ("gated_mlp", options, is_grad_enabled(), *[x is None or describe(x) for x in tensors])
    return (find(key) or remember(key, _plan_gated_mlp(*tensors, options=Options(*options))))(*tensors)


def _needs_autograd(weights: tuple[Any, ...], *others: Any) -> bool:
    return wants_gradient(*others) or not all(isinstance(weight, ScaledTensor) for weight in weights)


def _plan_linear(x: Any, weight: Any, bias: Any, residual: Any, input_scale: Any, options: Options) -> Plan:
    check_linear(x, weight, bias, residual, input_scale, options)
    if _needs_autograd((weight,), x, bias, residual):
        return functools.partial(autograd.linear, options=options)
    if x.dim() == 1:
        return lambda x, *rest: _linear(x[None], *rest, options)[0]  # type: ignore[call-arg]
    steps = plans.deferred(
        _quantizer(weight, input_scale, options.out_dtype(x), options),
        _last_product(options.activation, options.out_dtype(x), options),
    )

    def run(x: Tensor, weight: ScaledTensor, bias: Any, residual: Any, input_scale: Any) -> Tensor:
        return steps[1](steps[0](x, input_scale), weight, bias, residual)

    return run


def _plan_gated_mlp(*tensors: Any, options: Options) -> Plan:
    x, gate, up, down, residual, input_scale, hidden_scale = tensors
    check_gated_mlp(x, gate, up, down, residual, input_scale, hidden_scale, options)
    if _needs_autograd((gate, up, down), x, residual):
        return functools.partial(autograd.gated_mlp, options=options)
    if x.dim() == 1:
        return lambda x, *rest: _gated_mlp(x[None], *rest, options)[0]
    dtype = options.out_dtype(x)
    fused = not options.weight_only and options.scaling_of_input(down, hidden_scale) == kernels.HIDDEN_BLOCK
    first_products = functools.partial(
        bind_product,
        kernels.gated,
        k_axis=-1,
        activation=options.activation,
        dtype=E4M3 if fused else dtype,
        scale_dtype=options.scale_dtype(down) if fused else None,
        fast_accum=options.fast_accum,
        batch_invariant=options.batch_invariant,
    )
    steps = plans.deferred(
        _quantizer(gate, input_scale, dtype, options),
        first_products,
        _quantizer(down, hidden_scale, dtype, options),
        _last_product(None, dtype, options),
    )

    def run(x: Tensor, gate: Any, up: Any, down: Any, residual: Any, input_scale: Any, hidden_scale: Any) -> Tensor:
        hidden = steps[1](steps[0](x, input_scale), gate, up)
        return steps[3](hidden if fused else steps[2](hidden, hidden_scale), down, None, residual)

    return run


def _quantizer(weight: ScaledTensor, scale: Any, dtype: torch.dtype, options: Options) -> Callable[..., Plan]:
    """Binds the step from an input and its static scale, if any, to the left operand that suits `weight`."""
    if options.weight_only:
        return lambda x, _: (lambda x, _: x) if x.dtype == dtype else (lambda x, _: x.to(dtype))
    scaling = options.scaling_of_input(weight, scale)
    scale_dtype = options.scale_dtype(weight) if scale is None else scale.dtype
    return lambda x, scale: bind_quantize(x, scaling, scale=scale, scale_dtype=scale_dtype)


def _last_product(activation: str | None, dtype: torch.dtype, options: Options) -> Callable[..., Plan]:
    return functools.partial(
        bind_product,
        kernels.gemm,
        k_axis=-1,
        activation=activation,
        out_dtype=dtype,
        b_is_weight=True,
        fast_accum=options.fast_accum,
        batch_invariant=options.batch_invariant,
    )


def _traced_linear(x: Any, weight: Any, bias: Any, residual: Any, input_scale: Any, given: tuple[Any, ...]) -> Tensor:
    options = Options(*given)
    check_linear(x, weight, bias, residual, input_scale, options)
    if _needs_autograd((weight,), x, bias, residual):
        return autograd.linear(x, weight, bias, residual, input_scale, options)
    return _linear_operator(x, *ops.flatten(weight), bias, residual, input_scale, *_flatten(x, weight, options))


def _traced_gated_mlp(
    x: Any, gate: Any, up: Any, down: Any, residual: Any, input_scale: Any, hidden_scale: Any, given: tuple[Any, ...]
) -> Tensor:
    options = Options(*given)
    check_gated_mlp(x, gate, up, down, residual, input_scale, hidden_scale, options)
    if _needs_autograd((gate, up, down), x, residual):
        return autograd.gated_mlp(x, gate, up, down, residual, input_scale, hidden_scale, options)
    weights = *ops.flatten(down), *ops.flatten(gate), *ops.flatten(up)
    return _gated_mlp_operator(x, *weights, residual, input_scale, hidden_scale, *_flatten(x, gate, options))


def _flatten(x: Tensor, weight: ScaledTensor, options: Options) -> tuple[Any, ...]:
    block = None if options.input_scaling is None else list(block_of(options.scaling_of_input(weight)))
    flags = bool(options.weight_only), bool(options.fast_accum), bool(options.batch_invariant)
    return options.activation, block, options.input_scale_dtype, *flags, options.out_dtype(x)


def _unflatten(activation: Any, block: Any, scale_dtype: Any, weight_only: bool, *rest: Any) -> tuple[Any, ...]:
    return activation, block and ops.scaling_of(block), scale_dtype, weight_only, None, None, *rest


def _fake(x: Tensor, last_weight: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], last_weight.size(0)), dtype=rest[-1])


_OPTIONS = (
    "str? activation, SymInt[]? input_block, ScalarType? input_scale_dtype, bool weight_only, bool fast_accum, "
    "bool batch_invariant, ScalarType out_dtype"
)


@ops.define(
    "linear",
    f"Tensor x, {ops.matrix('weight')}, Tensor? bias, Tensor? residual, Tensor? input_scale, {_OPTIONS}",
    _fake,
)
def _linear_operator(x: Tensor, data: Tensor, scale: Tensor, form: list[int], *rest: Any) -> Tensor:
    bias, residual, input_scale, *options = rest
    return _linear(x, ops.unflatten(data, scale, form), bias, residual, input_scale, _unflatten(*options))


@ops.define(
    "gated_mlp",
    f"Tensor x, {ops.matrix('down')}, {ops.matrix('gate')}, {ops.matrix('up')}, Tensor? residual, "
    f"Tensor? input_scale, Tensor? hidden_scale, {_OPTIONS}",
    _fake,
)
def _gated_mlp_operator(x: Tensor, *rest: Any) -> Tensor:
    down, gate, up = (ops.unflatten(*rest[start : start + 3]) for start in (0, 3, 6))
    return _gated_mlp(x, gate, up, down, *rest[9:12], _unflatten(*rest[12:]))
