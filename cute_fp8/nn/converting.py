"""`convert`: chooses a model's linear layers and turns them into ours."""

import collections
import fnmatch
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.nn import Module
from tqdm import tqdm

from cute_fp8.arguments import REAL_DTYPES
from cute_fp8.dtypes import INT4
from cute_fp8.layer_options import E4M3
from cute_fp8.nn import fusing
from cute_fp8.nn.codes import check_layer, is_sharded, quantized
from cute_fp8.nn.experts import Stack, is_stacked, make_experts, stacks_of
from cute_fp8.nn.linear import is_linear, make_quantized, make_trainable, matrix_of
from cute_fp8.scaling import Scaling

Model = TypeVar("Model", bound=Module)
Skip = str | Iterable[str] | Callable[[str, Module], bool]

_HEADS = ("lm_head", "embed_out", "output", "head", "classifier", "score", "qa_outputs")
_ROUTERS = ("gate", "router")


def convert(
    model: Model,
    scaling: Scaling | None = None,
    *,
    skip: Skip = (),
    head: bool = False,
    training: bool = False,
    dtype: torch.dtype = E4M3,
    fuse: bool = True,
    progress: bool = True,
    **options: Any,
) -> Model:
    """Turns the model's linear layers into `cute_fp8.nn.Linear` in place, one at a time, and returns the model.

    Weights are quantized to `dtype`, by default with "row" scaling, or (1, 128) for int4. With `training=True` they
    are kept as master weights. Tied weights, the routers of experts and, unless `head` is true, the output head are
    left alone. So is what `skip` names: modules' names or their endings, with `*` for any text, or a function of a
    layer's name and the layer. `options` are those of `cute_fp8.linear`, such as `weight_only=True`.
    """
    inner = unwrapped(model)
    scaling = scaling if scaling is not None else (1, 128) if dtype == INT4 else "row"
    if training and dtype != E4M3:
        raise ValueError(f"training quantizes weights to float8_e4m3fn, not {dtype}; see grad_dtype for the gradients")
    sample = torch.empty(128, 128, device="meta")
    check_layer(
        sample if training else quantized(sample, scaling, dtype), options, scaling=scaling if training else None
    )
    layers = _choose(inner, skip, head, training)
    for name, layer in layers.items():
        for part, weight in _weights(layer).items():
            _check_weight(f"{name}.{part}", weight, "_hf_hook" in vars(layer), training)
    for layer in tqdm(layers.values(), "converting", unit="layer", leave=False, disable=not progress):
        if training:
            make_trainable(layer, scaling, options)
        elif is_stacked(layer):
            weights = {name: quantized(weight, scaling, dtype) for name, weight in stacks_of(layer).items()}
            make_experts(layer, {name: Stack(weight, options) for name, weight in weights.items()})
        else:
            make_quantized(layer, quantized(matrix_of(layer), scaling, dtype), options)
    fusing.prepare(inner, fuse)
    return model


def unwrapped(model: Module) -> Module:
    """The model inside the wrappers of `torch.compile` and DDP, which put their own names before its modules'."""
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    parallel = isinstance(model, torch.nn.parallel.DistributedDataParallel)
    inner = model._modules.get("module" if parallel else "_orig_mod")
    return model if inner is None else unwrapped(inner)


def _weights(layer: Module) -> dict[str, Any]:
    return {name: weight for name, weight in layer.named_parameters(recurse=False) if name != "bias"}


def _choose(model: Module, skip: Skip, head: bool, training: bool) -> dict[str, Module]:
    modules = dict(model.named_modules())
    skipped, tied = _skipper(skip, modules), _tied(model)
    spared = _sensitive(modules) + ([] if head else _heads(model))
    left = {inner for module in spared for inner in module.modules()}
    layers = {
        name: module
        for name, module in modules.items()
        if (is_linear(module) or (is_stacked(module) and not training))
        and not getattr(module, "is_quantized", False)
        and tied.isdisjoint(map(_place, _weights(module).values()))
        and not (module in left or skipped(name, module))
    }
    if not layers:
        raise ValueError(
            "the model has no linear layer left to convert: each is skipped, tied, an output head or already quantized"
        )
    return layers


def _skipper(skip: Skip, names: Iterable[str]) -> Callable[[str, Module], bool]:
    if callable(skip):
        return skip
    patterns = [skip] if isinstance(skip, str) else list(skip)
    for pattern in patterns:
        if not isinstance(pattern, str) or not any(matches(name, pattern) for name in names):
            raise ValueError(f"skip has {pattern!r}, which matches no name in model.named_modules()")
    return lambda name, _: any(matches(name, pattern) for pattern in patterns)


def matches(name: str, pattern: str) -> bool:
    """Whether the pattern matches whole parts of the dotted name."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _heads(model: Module) -> list[Module]:
    found = [child for name, child in model.named_children() if name in _HEADS]
    found += [module.get_output_embeddings() for module in model.modules() if hasattr(module, "get_output_embeddings")]  # type: ignore[operator]
    return [module for module in found if module is not None]


def declared(model: Module, attribute: str) -> set[str]:
    """The patterns that a transformers model and its parts list under that name."""
    return {pattern for module in model.modules() for pattern in getattr(module, attribute, None) or ()}


def _sensitive(modules: dict[str, Module]) -> list[Module]:
    """Routers, where a small error picks another expert, and what a transformers model wants kept in FP32."""
    patterns = declared(modules[""], "_keep_in_fp32_modules") | declared(modules[""], "_keep_in_fp32_modules_strict")
    found = [module for name, module in modules.items() if any(matches(name, pattern) for pattern in patterns)]
    mixtures = [module for module in modules.values() if "experts" in module._modules]
    return found + [child for module in mixtures for name, child in module.named_children() if name in _ROUTERS]


def _place(weight: Any) -> int:
    return id(weight) if is_sharded(weight) or not weight.data_ptr() else weight.data_ptr()


def _tied(model: Module) -> set[int]:
    owners = collections.Counter(
        _place(weight) for module in model.modules() for weight in module.parameters(recurse=False)
    )
    return {place for place, count in owners.items() if count > 1}


def _check_weight(name: str, weight: Any, hooked: bool, training: bool) -> None:
    if weight.dtype not in REAL_DTYPES:
        raise TypeError(
            f"{name} is {weight.dtype}, but must be bfloat16, float16 or float32; "
            "for an FP8 checkpoint use load_checkpoint"
        )
    if not training and is_sharded(weight):
        raise ValueError(f"{name} is sharded; convert the model first, then shard it")
    if not training and weight.is_meta and hooked:
        raise ValueError(f"{name} is offloaded, so it cannot be quantized; load the model into memory")
