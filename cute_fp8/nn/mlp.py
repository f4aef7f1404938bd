"""`GatedMLP`: three linear layers that run as one."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from cute_fp8.arguments import check_options
from cute_fp8.kernels import ACTIVATIONS
from cute_fp8.layers import gated_mlp
from cute_fp8.nn.codes import cached_weight, is_sharded
from cute_fp8.nn.linear import Linear

_NAMES = ("gate_proj", "up_proj", "down_proj")


class GatedMLP(Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, with no biases. Other keywords go to each `Linear`.

    Quantized layers run as one `gated_mlp` call. They are called one by one while they train, and once they are
    hooked, wrapped or sharded.
    """

    def __init__(self, features: int, hidden_features: int, activation: str = "silu", **keywords: Any) -> None:
        shapes = (features, hidden_features), (features, hidden_features), (hidden_features, features)
        self._setup([Linear(*shape, bias=False, **keywords) for shape in shapes], activation, _NAMES)

    @classmethod
    def from_layers(
        cls, gate: Linear, up: Linear, down: Linear, activation: str = "silu", *, names: tuple[str, ...] = _NAMES
    ) -> Self:
        """An MLP of these very layers, which `names` name in its state dict."""
        mlp = cls.__new__(cls)
        mlp._setup([gate, up, down], activation, names)
        return mlp

    def _setup(self, layers: list[Linear], activation: str, names: tuple[str, ...]) -> None:
        check_options(activation)
        super().__init__()
        self.activation, self.names = activation, tuple(names)
        for name, layer in zip(names, layers, strict=True):
            self.add_module(name, layer)
        self.register_load_state_dict_post_hook(GatedMLP.compare_input_scales)
        self.compare_input_scales()

    def compare_input_scales(self, _: Any = None) -> None:
        """One kernel quantizes `x` once, so static scales must agree. Calls cannot wait to read them."""
        scales: Any = [getattr(self._modules[name], "input_scale", None) for name in self.names[:2]]
        readable = all(type(scale) is Tensor and not scale.is_meta for scale in scales)
        self._same_input_scale = readable and scales[0].item() == scales[1].item()

    def quantize_(self) -> Self:
        """Ends training, as `Linear.quantize_` does."""
        for name in self.names:
            getattr(self, name).quantize_()
        return self

    def forward(self, x: Tensor) -> Tensor:
        layers: Any = self._modules
        names = self.names
        gate, up, down = layers[names[0]], layers[names[1]], layers[names[2]]
        compiling = is_compiling()
        weights = _bare_weight(gate, compiling), _bare_weight(up, compiling), _bare_weight(down, compiling)
        if weights[0] and weights[1] and weights[2] and gate.options == up.options == down.options:
            scale, hidden = gate._buffers["input_scale"], down._buffers["input_scale"]
            if scale is up._buffers["input_scale"] or self._same_input_scale:
                return gated_mlp(
                    x, *weights, activation=self.activation, input_scale=scale, hidden_scale=hidden, **gate.options
                )
        return down(ACTIVATIONS[self.activation](gate(x)) * up(x))

    def extra_repr(self) -> str:
        return f"activation={self.activation}"


def is_hooked(module: torch.nn.Module) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or "forward" in module.__dict__


def _bare_weight(layer: Any, compiling: bool) -> Any:
    """The layer's ScaledTensor, if calling the layer would only multiply by that."""
    if type(layer) is not Linear or is_hooked(layer):
        return None
    parameters = layer._parameters
    if layer._code_dtype is None or parameters["bias"] is not None:
        return None
    if not compiling and (scaled := cached_weight(parameters, layer._buffers)):
        return scaled
    return None if is_sharded(layer.weight) else layer.scaled_weight()
