"""`Linear`: a `torch.nn.Linear` whose products run in FP8."""

import copy
import types
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module, Parameter

from cute_fp8.layer_options import E4M3, E8M0, Options, check_linear
from cute_fp8.layers import linear
from cute_fp8.quantization import quantize
from cute_fp8.scaled_tensor import ScaledTensor
from cute_fp8.scaling import Scaling, check_scaling

_DEFAULTS = Options(None, None, None, False, None, None, False, False, None)
_OPTIONS = ("input_scaling", "input_scale_dtype", "weight_only", "grad_dtype", "fast_accum", "batch_invariant")
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_CACHE = "_cute_fp8_scaled"


class Linear(torch.nn.Linear):
    """Made by its constructor, it trains: `weight` is a master weight that each call quantizes with `scaling`.

    After `quantize_`, `convert` or `load_checkpoint`, or made by `from_quantized`, it holds 8-bit codes in `weight`
    and their scales in the buffer `weight_scale`. `options` are those of `cute_fp8.linear`.
    """

    weight_scale: Tensor | None
    input_scale: Tensor | None
    scaling: Scaling
    options: dict[str, Any]
    _code_dtype: torch.dtype | None
    _transposed: bool  # a master weight that came from a Conv1D stays (K, N)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        scaling: Scaling = "row",
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        make_trainable(self, scaling, options)

    @classmethod
    def from_quantized(
        cls, weight: ScaledTensor, bias: Tensor | None = None, *, input_scale: Tensor | None = None, **options: Any
    ) -> Self:
        """A layer around an (N, K) weight that is already quantized. `input_scale` is a static scale for its inputs."""
        if not isinstance(weight, ScaledTensor):
            raise TypeError(f"weight must be a ScaledTensor, not {type(weight).__name__}; see quantize")
        check_layer(weight, options, input_scale, bias)
        layer = cls(1, 1, bias=False, device="meta")
        if bias is not None:
            layer.bias = bias if isinstance(bias, Parameter) else Parameter(bias, requires_grad=False)
        make_quantized(layer, weight, options, input_scale)
        return layer

    @property
    def is_quantized(self) -> bool:
        return self._code_dtype is not None

    def settled_options(self) -> Options:
        """`options` with their defaults, which say how inputs are quantized."""
        return _DEFAULTS._replace(**self.options)

    def quantize_(self) -> Self:
        """Ends training: replaces the master weight by the codes and scales that the forward pass has been using."""
        if not self.is_quantized:
            options = {**self.options, "grad_dtype": None}
            if self.scaling == "tensor":
                options.setdefault("input_scaling", "tensor")
            make_quantized(self, quantized(matrix_of(self), self.scaling), options)
        return self

    def scaled_weight(self) -> ScaledTensor:
        """The quantized weight. It shares the layer's memory."""
        weight, scale = self.weight, self.weight_scale
        if scale is None or is_sharded(weight):
            raise RuntimeError(f"this layer's weight is {'not quantized' if scale is None else 'sharded'}")
        return self._wrap(weight, scale)

    def _wrap(self, weight: Tensor, scale: Tensor) -> ScaledTensor:
        # FSDP's mixed precision widens the codes as it gathers them. Narrowing them again is exact.
        scaled = ScaledTensor(weight.detach().to(self._code_dtype), scale.detach(), self.scaling)
        if not is_compiling() and type(weight) is Parameter and weight.dtype == scaled.dtype and not weight.is_meta:
            # The cache lives on the parameter, so that it never keeps a replaced weight's memory alive.
            vars(weight)[_CACHE] = scaled, scale, weight.data_ptr(), scale.data_ptr()
        return scaled

    def forward(self, input: Tensor) -> Tensor:
        if not is_compiling():
            # The dictionaries are read directly: Module's own lookup of a tensor costs most of a microsecond.
            parameters, buffers, options = self._parameters, self._buffers, self.options
            if scaled := cached_weight(parameters, buffers):
                if options or buffers["input_scale"] is not None:
                    return linear(input, scaled, parameters["bias"], input_scale=buffers["input_scale"], **options)
                return linear(input, scaled, parameters["bias"])  # keywords cost a third of a microsecond
        weight = self.weight.T if self._transposed else self.weight
        tensors = input, weight, self.bias, self.weight_scale, self.input_scale
        if not is_sharded(weight):
            return self._product(*tensors)
        from cute_fp8.nn import sharding  # importing DTensor is slow

        return sharding.product(self._product, *tensors)

    def _product(self, x: Tensor, weight: Tensor, bias: Any, scale: Any, input_scale: Any) -> Tensor:
        if scale is None:
            return linear(x, weight, bias, scaling=self.scaling, **self.options)
        return linear(x, self._wrap(weight, scale), bias, input_scale=input_scale, **self.options)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """torch's parallel styles know only of `weight` and `bias`, so the scales follow the weight from here."""
        if name == "weight" and is_sharded(param) and self._buffers.get("weight_scale") is not None:
            from cute_fp8.nn import sharding

            if not is_sharded(self.weight):
                self.weight_scale, self.scaling = sharding.shard_scale(self.scaled_weight(), param)
        super().register_parameter(name, param)

    def reset_parameters(self) -> None:
        if self._buffers.get("weight_scale") is not None:
            raise RuntimeError("a quantized layer cannot be initialized again; make a new one")
        super().reset_parameters()

    def _exact(self) -> dict[str, Tensor]:
        """The tensors whose bits must never change."""
        found = {name: getattr(self, name) for name in ("weight", "weight_scale", "input_scale") if self.is_quantized}
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        exact = {id(tensor) for tensor in self._exact().values()}

        def move(tensor: Tensor) -> Tensor:
            if id(tensor) not in exact:
                return fn(tensor)
            bits = tensor.detach().view(_BITS[tensor.itemsize])  # casts to a floating-point type pass integers by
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
                state["_bytes"][name] = tensor.detach().view(torch.uint8), tensor.dtype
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
        return ", ".join([super().extra_repr(), *(f"{name}={value}" for name, value in shown.items())])


def cached_weight(parameters: Any, buffers: Any) -> ScaledTensor | None:
    """The ScaledTensor of a layer's last call, unless its weight or scales have been replaced or moved since."""
    weight, scale = parameters.get("weight"), buffers["weight_scale"]
    cached = getattr(weight, _CACHE, None)
    if cached and cached[1] is scale and cached[2] == weight.data_ptr() and cached[3] == scale.data_ptr():
        return cached[0]
    return None


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def is_conv1d(module: Module) -> bool:
    """GPT-2's linear layer, whose weight is (K, N)."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def is_linear(module: Module) -> bool:
    """Whether it is known to compute a linear layer and no more. A subclass, or a patched layer, may do anything."""
    state = vars(module)
    own = state.get("_old_forward" if "_hf_hook" in state else "forward")  # accelerate's hooks only move tensors
    return (
        (type(module) in (torch.nn.Linear, Linear) or is_conv1d(module))
        and "weight" in module._parameters
        and (own is None or getattr(own, "__func__", None) is type(module).forward)
    )


def matrix_of(layer: Module) -> Tensor:
    """The (N, K) weight of a linear layer."""
    weight: Any = layer.weight
    return weight.T if is_conv1d(layer) or getattr(layer, "_transposed", False) else weight


def quantized(weight: Tensor, scaling: Scaling, dtype: torch.dtype = E4M3) -> ScaledTensor:
    """As in training, blocks of 1 × 32 are MXFP8."""
    mx = check_scaling(scaling) == (1, 32) and dtype.is_floating_point
    return quantize(weight.detach(), scaling, dtype=dtype, scale_dtype=E8M0 if mx else torch.float32)


def check_layer(
    weight: Any, options: dict[str, Any], input_scale: Any = None, bias: Any = None, scaling: Scaling | None = None
) -> None:
    """Raises now what the layer's first call would."""
    if unknown := sorted(set(options) - set(_OPTIONS)):
        raise TypeError(f"unknown option {unknown[0]!r}; the options are {', '.join(_OPTIONS)}")
    x = torch.empty((0, *weight.shape[-1:]), dtype=torch.bfloat16, device=weight.device)
    check_linear(x, weight, bias, None, input_scale, _DEFAULTS._replace(scaling=scaling, **options))


def make_trainable(layer: Module, scaling: Scaling, options: dict[str, Any]) -> None:
    """Turns a linear layer into ours in place. Its parameters stay the same objects, so optimizers still hold them."""
    weight = matrix_of(layer)
    check_layer(torch.empty(weight.shape, dtype=weight.dtype, device="meta"), options, scaling=scaling)
    _adopt(layer, weight.shape, scaling, options, None, weight is not layer.weight)


def make_quantized(layer: Any, weight: ScaledTensor, options: dict[str, Any], input_scale: Any = None) -> None:
    """Turns a linear layer into ours in place, with this weight. Its bias stays."""
    check_layer(weight, options, input_scale)
    codes = Parameter(weight.data.contiguous(), requires_grad=False)
    _adopt(layer, weight.shape, weight.scaling, options, weight.dtype, False)
    layer.weight = codes
    layer.weight_scale = torch.atleast_1d(weight.scale)
    layer.input_scale = None if input_scale is None else input_scale.reshape(1)


def _adopt(
    layer: Any, shape: Any, scaling: Scaling, options: dict[str, Any], code_dtype: Any, transposed: bool
) -> None:
    """Changing the class keeps the layer's hooks, and every reference to it."""
    if not isinstance(layer, Linear):
        layer.__class__ = Linear
        if "_hf_hook" in vars(layer):
            layer._old_forward = types.MethodType(Linear.forward, layer)
        else:
            vars(layer).pop("forward", None)
    layer.out_features, layer.in_features = shape
    layer.scaling = check_scaling(scaling)
    layer.options = {name: value for name, value in options.items() if value}
    layer._code_dtype, layer._transposed = code_dtype, transposed
    layer.register_buffer("weight_scale", None)
    layer.register_buffer("input_scale", None)
