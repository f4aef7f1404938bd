"""Finds gated MLPs in a model. Names prove nothing, so a module is traced, and must compute exactly that formula."""

import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.nn import Module

from cute_fp8.nn.linear import Linear
from cute_fp8.nn.mlp import GatedMLP, is_hooked

_FUNCTIONS: dict[Any, str] = {F.silu: "silu", F.relu: "relu", torch.relu: "relu", F.gelu: "gelu"}


def prepare(model: Module, fuse: bool) -> None:
    """Makes the modules around newly converted layers use them, and use them well."""
    for parent in list(model.modules()):
        if isinstance(parent, GatedMLP):
            parent.compare_input_scales()
        # The inference shortcuts of these two read their layers' weights and never call the layers.
        if isinstance(parent, torch.nn.TransformerEncoderLayer) and _holds_ours(parent):
            parent.activation_relu_or_gelu = 0
        if isinstance(parent, torch.nn.TransformerEncoder) and _holds_ours(parent):
            parent.use_nested_tensor = False
        for name, child in list(parent.named_children()):
            if fuse and (mlp := _fused(child)):
                setattr(parent, name, mlp)


def _holds_ours(module: Module) -> bool:
    return any(isinstance(inner, Linear) for inner in module.modules())


def _fused(module: Module) -> GatedMLP | None:
    children: dict[str, Any] = dict(module.named_children())
    layers: Any = {name: child for name, child in children.items() if type(child) is Linear and child.bias is None}
    if len(layers) != 3 or isinstance(module, GatedMLP) or not _is_replaceable(module, list(layers.values())):
        return None
    formula = _formula(module, training=False)
    if formula is None or formula != _formula(module, training=True) or set(formula[0]) != set(layers):
        return None
    names, activation = formula
    gate, up, down = (layers[name] for name in names)
    mlp = GatedMLP.from_layers(gate, up, down, activation, names=names)
    mlp.training, mlp._modules = module.training, dict(module._modules)
    for name, value in vars(module).items():  # such as `intermediate_size`, which the model may read
        vars(mlp).setdefault(name, value)
    return mlp


def _is_replaceable(module: Module, layers: list[Linear]) -> bool:
    """Whether it has no state, hook or method that a `GatedMLP` would lose."""
    others = [inner for inner in module.modules() if inner not in layers]
    kind = type(module)
    return not (
        any(is_hooked(inner) or inner._parameters or inner._buffers for inner in others)
        or module._state_dict_hooks
        or module._load_state_dict_pre_hooks
        or kind.__call__ is not Module.__call__
        or any(inspect.isroutine(getattr(kind, name, None)) for name in set(dir(kind)) - set(dir(Module)))
        or len(inspect.signature(module.forward).parameters) != 1
    )


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: Module, module_qualified_name: str) -> bool:
        return isinstance(m, Linear)


def _formula(module: Module, training: bool) -> tuple[tuple[str, ...], str] | None:
    """The names of the gate, up and down layers and the activation, if they are all that the module computes."""
    modes = [(inner, inner.training) for inner in module.modules()]
    try:
        nodes = list(_Tracer().trace(module.train(training)).nodes)
    except Exception:  # what cannot be traced is not known to be a gated MLP
        return None
    finally:
        for inner, mode in modes:
            inner.training = mode
    if len(nodes) != 7:  # the input, three layers, the activation, the product and the output
        return None
    x, down = nodes[0], nodes[-1].args[0]
    product = _input_of_layer(down)
    if not (isinstance(product, fx.Node) and product.target in (operator.mul, torch.mul) and len(product.args) == 2):
        return None
    for activated, up in (product.args, product.args[::-1]):
        if isinstance(activated, fx.Node) and (activation := _activation(activated)):
            layers: Any = activated.args[0], up, down
            if _input_of_layer(layers[0]) is x and _input_of_layer(up) is x:
                return tuple(layer.target for layer in layers), activation
    return None


def _input_of_layer(node: Any) -> Any:
    return node.args[0] if isinstance(node, fx.Node) and node.op == "call_module" and len(node.args) == 1 else None


def _activation(node: fx.Node) -> str | None:
    name = _FUNCTIONS.get(node.target) if node.op == "call_function" and len(node.args) == 1 else None
    return "gelu_tanh" if name == "gelu" and node.kwargs.get("approximate") == "tanh" else name
