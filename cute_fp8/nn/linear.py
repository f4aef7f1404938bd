"""`Linear`: a `torch.nn.Linear` whose products run in FP8."""

import types
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module, Parameter

from cute_fp8.layers import linear
from cute_fp8.nn.codes import Codes, cached_weight, check_layer, is_sharded, quantized
from cute_fp8.scaled_tensor import ScaledTensor
from cute_fp8.scaling import Scaling


class Linear(Codes, torch.nn.Linear):
    """Made by its constructor, it trains: `weight` is a master weight that each call quantizes with `scaling`.

    After `quantize_`, `convert` or `load_checkpoint`, or made by `from_quantized`, it holds codes in `weight`
    and their scales in the buffer `weight_scale`. `options` are those of `cute_fp8.linear`.
    """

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
        torch.nn.Linear.__init__(self, in_features, out_features, bias, device, dtype)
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

    def quantize_(self) -> Self:
        """Ends training: replaces the master weight by the codes and scales that the forward pass has been using."""
        if not self.is_quantized:
            options = {**self.options, "grad_dtype": None}
            if self.scaling == "tensor":
                options.setdefault("input_scaling", "tensor")
            make_quantized(self, quantized(matrix_of(self), self.scaling), options)
        return self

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

    def extra_repr(self) -> str:
        return f"{torch.nn.Linear.extra_repr(self)}, {super().extra_repr()}"


def is_conv1d(module: Module) -> bool:
    """GPT-2's linear layer, whose weight is (K, N)."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def is_linear(module: Module) -> bool:
    """Whether it is known to compute a linear layer and no more. A subclass, or a patched layer, may do anything."""
    known = type(module) in (torch.nn.Linear, Linear) or is_conv1d(module)
    return known and "weight" in module._parameters and not is_patched(module)


def is_patched(module: Module) -> bool:
    state = vars(module)
    own = state.get("_old_forward" if "_hf_hook" in state else "forward")  # accelerate's hooks only move tensors
    return own is not None and getattr(own, "__func__", None) is not type(module).forward


def matrix_of(layer: Module) -> Tensor:
    """The (N, K) weight of a linear layer."""
    weight: Any = layer.weight
    return weight.T if is_conv1d(layer) or getattr(layer, "_transposed", False) else weight


def shape_of(layer: Module) -> tuple[int, ...]:
    """(N, K). An INT4 layer's weight has half as many columns."""
    return (layer.out_features, layer.in_features) if isinstance(layer, Linear) else tuple(matrix_of(layer).shape)


def make_trainable(layer: Module, scaling: Scaling, options: dict[str, Any]) -> None:
    """Turns a linear layer into ours in place. Its parameters stay the same objects, so optimizers still hold them."""
    weight = matrix_of(layer)
    check_layer(torch.empty(weight.shape, dtype=weight.dtype, device="meta"), options, scaling=scaling)
    _adopt(layer, weight is not layer.weight).describe(weight.shape, scaling, options, None)


def make_quantized(layer: Any, weight: ScaledTensor, options: dict[str, Any], input_scale: Any = None) -> None:
    """Turns a linear layer into ours in place, with this weight. Its bias stays."""
    check_layer(weight, options, input_scale)
    _adopt(layer, False).hold(weight, options, None if input_scale is None else input_scale.reshape(1))


def _adopt(layer: Any, transposed: bool) -> Linear:
    become(layer, Linear)
    layer._transposed = transposed
    return layer


def become(module: Any, kind: type[Module]) -> None:
    """Changing the class keeps the module's hooks, and every reference to it."""
    if not isinstance(module, kind):
        module.__class__ = kind
        if "_hf_hook" in vars(module):
            module._old_forward = types.MethodType(kind.forward, module)
        else:
            vars(module).pop("forward", None)
