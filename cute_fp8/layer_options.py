"""The options of `linear` and `gated_mlp`: their checks, and the scalings that they come to."""

import math
from typing import Any, NamedTuple

import torch

from cute_fp8 import arguments
from cute_fp8.arguments import AnyTensor
from cute_fp8.scaled_tensor import ScaledTensor
from cute_fp8.scaling import SCALE_DTYPES, Scaling, block_of, check_scaling

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
_INPUT_SCALINGS = ("tensor", "row", (1, 128), (1, 64), (1, 32))
_WEIGHT_SCALINGS = (*_INPUT_SCALINGS, (128, 128))


class Options(NamedTuple):
    """As the caller gave them. A warm call holds them in a bare tuple, which is cheaper to make."""

    activation: str | None
    input_scaling: Scaling | None
    input_scale_dtype: torch.dtype | None
    weight_only: bool
    scaling: Scaling | None
    grad_dtype: torch.dtype | None
    fast_accum: bool
    batch_invariant: bool
    autocast_dtype: torch.dtype | None

    def out_dtype(self, x: torch.Tensor) -> torch.dtype:
        return x.dtype if self.autocast_dtype is None else self.autocast_dtype

    def weight_scaling(self, weight: AnyTensor) -> Scaling:
        if isinstance(weight, ScaledTensor):
            return weight.scaling
        return "row" if self.scaling is None else _one_of("scaling", self.scaling, _WEIGHT_SCALINGS)

    def scaling_of_input(self, weight: AnyTensor, static_scale: Any = None) -> Scaling:
        """Unless it is given, the finest scaling that costs the weight's kernel nothing more."""
        if self.input_scaling is not None:
            return _one_of("input_scaling", self.input_scaling, _INPUT_SCALINGS)
        if static_scale is not None or self.scaling == "tensor":
            return "tensor"
        depth = block_of(self.weight_scaling(weight))[1]
        return "row" if depth == 0 else (1, 128) if depth % 128 == 0 else (1, 64) if depth % 64 == 0 else (1, 32)

    def scale_dtype(self, weight: AnyTensor) -> torch.dtype:
        """The type of dynamic scales: powers of two where the weight's are."""
        if self.input_scale_dtype is not None:
            return self.input_scale_dtype
        mx = weight.scale.dtype == E8M0 if isinstance(weight, ScaledTensor) else self.weight_scaling(weight) == (1, 32)
        return E8M0 if mx else torch.float32


def _one_of(name: str, scaling: Any, allowed: tuple[Any, ...]) -> Scaling:
    checked = check_scaling(scaling)
    if checked not in allowed:
        raise ValueError(f"{name} is {scaling!r}, but must be one of {list(allowed)}")
    return checked


def check_linear(x: Any, weight: Any, bias: Any, residual: Any, input_scale: Any, options: Options) -> None:
    _check_input(x, options)
    _check_layer("weight", weight, tuple(x.shape), "input_scale", input_scale, x, options)
    arguments.check_addend("bias", bias, weight.shape[:1], x.device)
    arguments.check_addend("residual", residual, (*x.shape[:-1], weight.shape[0]), x.device)


def check_gated_mlp(
    x: Any, gate: Any, up: Any, down: Any, residual: Any, input_scale: Any, hidden_scale: Any, options: Options
) -> None:
    _check_input(x, options)
    _check_layer("gate", gate, tuple(x.shape), "input_scale", input_scale, x, options)
    _check_layer("up", up, tuple(x.shape), "input_scale", input_scale, x, options)
    if gate.shape != up.shape:
        raise ValueError(f"gate has shape {tuple(gate.shape)} and up has shape {tuple(up.shape)}; they must be equal")
    _check_layer("down", down, (*x.shape[:-1], gate.shape[0]), "hidden_scale", hidden_scale, x, options)
    arguments.check_addend("residual", residual, (*x.shape[:-1], down.shape[0]), x.device)


def _check_input(x: Any, options: Options) -> None:
    arguments.check_real("x", x)
    arguments.check_options(options.activation)
    if options.input_scale_dtype is not None and options.input_scale_dtype not in SCALE_DTYPES:
        raise TypeError(f"input_scale_dtype is {options.input_scale_dtype}, but must be one of {list(SCALE_DTYPES)}")


def _check_layer(
    name: str, weight: Any, shape: tuple[int, ...], scale_name: str, scale: Any, x: torch.Tensor, options: Options
) -> None:
    """One weight, which multiplies an input of `shape` that may have a static `scale`."""
    arguments.check_matrix(name, weight)
    arguments.check_device(name, weight, x.device)
    if len(weight.shape) != 2 or not shape or shape[-1] != weight.shape[1]:
        raise ValueError(
            f"the input has shape {shape} and {name} has shape {tuple(weight.shape)}, "
            "but they must be (..., K) and (N, K)"
        )
    if not torch.compiler.is_compiling():  # the operator checks it when it runs
        arguments.check_sizes(1, math.prod(shape[:-1]), shape[-1], weight.shape[0])
    arguments.check_scaling_along_k(name, weight, -1, options.fast_accum)
    if isinstance(weight, ScaledTensor):
        if options.scaling is not None or options.grad_dtype is not None:
            raise ValueError(f"scaling and grad_dtype apply to a master weight, but {name} is already quantized")
        if not torch.compiler.is_compiling():  # the operator checks it when it runs
            multiplied = options.out_dtype(x) if options.weight_only else E4M3
            arguments.check_dtypes(multiplied, weight.dtype, "" if options.weight_only else "; pass weight_only=True")
    else:
        _check_master_weight(name, weight, options)

    if options.weight_only:
        if options.input_scaling is not None or options.input_scale_dtype is not None or scale is not None:
            raise ValueError(f"weight_only leaves the input as it is: drop {scale_name} and the input's other options")
        return
    scaling = options.scaling_of_input(weight, scale)
    if options.fast_accum and not (isinstance(scaling, str) and isinstance(options.weight_scaling(weight), str)):
        raise ValueError("fast_accum cannot take effect with block scales; leave it False")
    if scale is not None:
        arguments.check_single_scale(scale_name, scale, x.device)
        if scaling != "tensor" or options.input_scale_dtype is not None:
            raise ValueError(f'{scale_name} is one given "tensor" scale: drop input_scaling and input_scale_dtype')
        if arguments.wants_gradient(scale):
            raise RuntimeError(f"{scale_name} requires grad, but gets no gradient; pass {scale_name}.detach()")


def _check_master_weight(name: str, weight: torch.Tensor, options: Options) -> None:
    if weight.dtype not in arguments.REAL_DTYPES:
        raise TypeError(f"{name} is a plain {weight.dtype} tensor; pass ScaledTensor(data, scale, scaling)")
    if options.weight_only:
        raise ValueError(f"weight_only needs a quantized weight; pass quantize({name})")
    if options.grad_dtype not in (None, E4M3, E5M2):
        raise TypeError(f"grad_dtype must be float8_e4m3fn or float8_e5m2, not {options.grad_dtype}")
