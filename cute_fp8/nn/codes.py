"""What all our layers share: a quantized weight whose bits survive moving, casting, copying and loading."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module, Parameter

from cute_fp8.dtypes import INT4
from cute_fp8.layer_options import E4M3, E5M2, E8M0, Options, check_linear
from cute_fp8.quantization import quantize
from cute_fp8.scaled_tensor import ScaledTensor
from cute_fp8.scaling import Scaling, check_scaling

_DEFAULTS = Options(None, None, None, False, None, None, False, False, None)
_OPTIONS = ("input_scaling", "input_scale_dtype", "weight_only", "grad_dtype", "fast_accum", "batch_invariant")
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_CACHE = "_cute_fp8_scaled"


class Codes(Module):
    """A layer with codes in `weight` and their scales in `weight_scale`, or with a master weight and no scales."""

    weight: Any
    weight_scale: Tensor | None
    input_scale: Tensor | None
    in_features: int
    out_features: int
    scaling: Scaling
    options: dict[str, Any]
    _code_dtype: torch.dtype | None

    def describe(self, shape: Sequence[int], scaling: Scaling, options: dict[str, Any], code_dtype: Any) -> None:
        self.out_features, self.in_features = shape[-2:]
        self.scaling, self._code_dtype = check_scaling(scaling), code_dtype
        self.options = {name: value for name, value in options.items() if value}
        self.register_buffer("weight_scale", None)
        self.register_buffer("input_scale", None)

    def hold(self, weight: ScaledTensor, options: dict[str, Any], input_scale: Tensor | None) -> None:
        codes = Parameter(weight.data.contiguous(), requires_grad=False)
        self.describe(weight.shape, weight.scaling, options, weight.dtype)
        self.weight = codes
        self.weight_scale, self.input_scale = torch.atleast_1d(weight.scale), input_scale

    @property
    def is_quantized(self) -> bool:
        return self._code_dtype is not None

    def settled_options(self) -> Options:
        """`options` with their defaults, which say how inputs are quantized."""
        return _DEFAULTS._replace(**self.options)

    def scaled_weight(self) -> ScaledTensor:
        """The quantized weight. It shares the layer's memory."""
        if not is_compiling() and (scaled := cached_weight(self._parameters, self._buffers)):
            return scaled
        weight, scale = self.weight, self.weight_scale
        if scale is None or is_sharded(weight):
            raise RuntimeError(f"this layer's weight is {'not quantized' if scale is None else 'sharded'}")
        return self._wrap(weight, scale)

    def _wrap(self, weight: Tensor, scale: Tensor) -> ScaledTensor:
        # FSDP's mixed precision widens the codes as it gathers them. Narrowing them again is exact.
        codes = weight.detach().to(torch.uint8 if self._code_dtype == INT4 else self._code_dtype)
        if self._code_dtype == INT4:
            scaled = ScaledTensor.from_int4(codes, scale.detach(), self.scaling, k=self.in_features)
        else:
            scaled = ScaledTensor(codes, scale.detach(), self.scaling)
        if not is_compiling() and type(weight) is Parameter and weight.dtype == codes.dtype and not weight.is_meta:
            # The cache lives on the parameter, so that it never keeps a replaced weight's memory alive.
            vars(weight)[_CACHE] = scaled, scale, weight.data_ptr(), scale.data_ptr()
        return scaled

    def _exact(self) -> dict[str, Tensor]:
        """The tensors whose bits must never change."""
        found = {name: getattr(self, name) for name in ("weight", "weight_scale", "input_scale") if self.is_quantized}
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        exact = {id(tensor) for tensor in self._exact().values()}

        def move(tensor: Tensor) -> Tensor:
            if id(tensor) not in exact:
                return fn(tensor)
            bits = bits_of(tensor)  # casts to a floating-point type pass integers by
            moved = fn(bits)
            return moved.view(tensor.dtype) if moved.dtype == bits.dtype else tensor.to(moved.device)

        self.weight.__dict__.pop(_CACHE, None)
        return super()._apply(move, recurse)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """torch would cast what it is given, and a cast is no quantization."""
        for name, own in {"weight": self.weight, **self._exact()}.items():
            given = state_dict.get(prefix + name)
            if not isinstance(given, Tensor) or given.dtype == own.dtype:
                continue
            lossy_scale = name != "weight" and not (own.dtype == torch.float32 and given.is_floating_point())
            if lossy_scale or (name == "weight" and 1 in (given.itemsize, own.itemsize)):
                rest[-1].append(
                    f"{prefix}{name} is {given.dtype}, but the layer holds {own.dtype}; load high-precision weights "
                    "before convert, and FP8 ones into a model that was converted in the same way"
                )
                return
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies the tensors themselves, not their bytes, so that what was shared stays shared."""
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(super().__getstate__(), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Plain pickle cannot restore torch's 8-bit floats, so they travel as bytes."""
        state = super().__getstate__()
        state["_parameters"], state["_buffers"], state["_bytes"] = dict(self._parameters), dict(self._buffers), {}
        for name, tensor in self._exact().items():
            if tensor.itemsize == 1:
                state["_parameters" if name == "weight" else "_buffers"][name] = None
                state["_bytes"][name] = bits_of(tensor), tensor.dtype
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, (bits, dtype) in state.pop("_bytes").items():
            if name == "weight":
                state["_parameters"][name] = Parameter(bits.view(dtype), requires_grad=False)
            else:
                state["_buffers"][name] = bits.view(dtype)
        super().__setstate__(state)

    def extra_repr(self) -> str:
        shown = {"weight": self._code_dtype or "master", "scaling": self.scaling, **self.options}
        return ", ".join(f"{name}={value}" for name, value in shown.items())


def bits_of(tensor: Tensor) -> Tensor:
    return tensor.detach().view(_BITS[tensor.itemsize])


def cached_weight(parameters: Any, buffers: Any) -> ScaledTensor | None:
    """The ScaledTensor of a layer's last call, unless its weight or scales have been replaced or moved since."""
    weight, scale = parameters.get("weight"), buffers["weight_scale"]
    cached = getattr(weight, _CACHE, None)
    if cached and cached[1] is scale and cached[2] == weight.data_ptr() and cached[3] == scale.data_ptr():
        return cached[0]
    return None


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def quantized(weight: Tensor, scaling: Scaling, dtype: torch.dtype = E4M3) -> ScaledTensor:
    """As in training, blocks of 1 × 32 are MXFP8."""
    mx = check_scaling(scaling) == (1, 32) and dtype in (E4M3, E5M2)
    return quantize(weight.detach(), scaling, dtype=dtype, scale_dtype=E8M0 if mx else torch.float32)


def check_layer(
    weight: Any, options: dict[str, Any], input_scale: Any = None, bias: Any = None, scaling: Scaling | None = None
) -> None:
    """Raises now what the layer's first call would."""
    if unknown := sorted(set(options) - set(_OPTIONS)):
        raise TypeError(f"unknown option {unknown[0]!r}; the options are {', '.join(_OPTIONS)}")
    x = torch.empty((0, *weight.shape[-1:]), dtype=torch.bfloat16, device=weight.device)
    check_linear(x, weight, bias, None, input_scale, _DEFAULTS._replace(scaling=scaling, **options))
