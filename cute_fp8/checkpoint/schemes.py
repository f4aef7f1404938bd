"""What a checkpoint's configuration says about each layer, in the three families' words."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from cute_fp8.checkpoint.files import CONFIG, MODELOPT_CONFIG, read_json
from cute_fp8.layer_options import E4M3, E8M0
from cute_fp8.nn.linear import Linear
from cute_fp8.scaling import Scaling, block_of, check_scaling


class Scheme(NamedTuple):
    scaling: Scaling  # of the weight
    options: dict[str, Any]  # of the layer
    static: bool = False  # whether the file has a scale for the layer's input
    dtype: torch.dtype = E4M3


Schemes = Callable[[str], Scheme]  # of the layer with this name

_WEIGHT_ONLY = {"weight_only": True}
_MODELOPT = {
    "FP8": Scheme("tensor", {}, static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("row", {}),
    "FP8_PB_WO": Scheme((128, 128), _WEIGHT_ONLY),
    "MXFP8": Scheme((1, 32), {}),
}


def read_schemes(folder: Path) -> Schemes:
    path = folder / CONFIG
    config = read_json(path) if path.exists() or not (folder / MODELOPT_CONFIG).exists() else {}
    try:
        found = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
        if not found and (folder / MODELOPT_CONFIG).exists():
            path = folder / MODELOPT_CONFIG
            found = {"quant_method": "modelopt", **read_json(path)}
        if not found:
            raise ValueError("there is no quantization_config; load a high-precision model as usual, and convert it")
        return _pick(_FAMILIES, "quant_method", found.get("quant_method"))(found)
    except (KeyError, TypeError, AttributeError, re.error) as error:
        raise ValueError(f"{path}: the quantization config is malformed ({type(error).__name__}: {error})") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _pick(choices: dict[Any, Any], field: str, value: Any) -> Any:
    if value not in choices:
        raise ValueError(f"{field} is {value!r}, but must be one of {list(choices)}")
    return choices[value]


def _fp8(config: dict[str, Any]) -> Schemes:
    block = config.get("weight_block_size")
    static = _pick({"dynamic": False, "static": True}, "activation_scheme", config.get("activation_scheme", "dynamic"))
    scale_dtype = _pick({None: None, "float": None, "ue8m0": E8M0}, "scale_fmt", config.get("scale_fmt"))
    scheme = Scheme(check_scaling(block or "tensor"), {} if static else {"input_scale_dtype": scale_dtype}, static)
    return lambda name: scheme


def _modelopt(config: dict[str, Any]) -> Schemes:
    scheme = _pick(_MODELOPT, "quant_algo", config.get("quantization", config).get("quant_algo"))
    return lambda name: scheme


def _compressed_tensors(config: dict[str, Any]) -> Schemes:
    if config.get("transform_config"):
        raise ValueError("transform_config rotates the layers' inputs, which is not supported")
    names, patterns = {}, []
    for group in config["config_groups"].values():
        if group.get("weights") is None:  # a group for attention's own inputs
            continue
        scheme = _read_group(group)
        for target in group["targets"]:
            if target.startswith("re:"):
                patterns.append((re.compile(target[3:]), scheme))
            else:
                names[target] = scheme

    def find(name: str) -> Scheme:
        matched = (scheme for pattern, scheme in patterns if pattern.match(name))
        if scheme := names.get(name) or next(matched, None) or names.get("Linear"):
            return scheme
        raise ValueError(f"{name}.weight is quantized, but no group in {CONFIG} targets it")

    return find


def _read_group(group: dict[str, Any]) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations")
    dtype = _read_dtype("weights", weights, {"float": E4M3} if inputs else {"float": E4M3, "int": torch.int8})
    scaling = _read_scaling("weights", weights, "channel")
    if not inputs:
        return Scheme(scaling, _WEIGHT_ONLY, dtype=dtype)
    _read_dtype("input_activations", inputs, {"float": E4M3})
    input_scaling = _read_scaling("input_activations", inputs, "token")
    if not inputs.get("dynamic"):
        _pick({"tensor": None}, "the strategy of static input_activations", input_scaling)
        return Scheme(scaling, {}, static=True)
    scale_dtype = E8M0 if inputs.get("scale_dtype") in ("torch.uint8", "uint8") else None
    return Scheme(scaling, {"input_scaling": input_scaling, "input_scale_dtype": scale_dtype})


def _read_dtype(field: str, args: dict[str, Any], types: dict[str, torch.dtype]) -> torch.dtype:
    _pick({8: None}, f"{field}.num_bits", args.get("num_bits", 8))
    _pick({True: None}, f"{field}.symmetric", args.get("symmetric", True))
    return _pick(types, f"{field}.type", args.get("type"))


def _read_scaling(field: str, args: dict[str, Any], row: str) -> Scaling:
    block = args.get("block_structure")
    choices = {"tensor": "tensor", row: "row", "group": (1, args.get("group_size")), "block": block}
    if isinstance(block, str):
        choices["block"] = [int(side) for side in block.split("x")]
    return check_scaling(_pick(choices, f"{field}.strategy", args.get("strategy")))


_FAMILIES = {"fp8": _fp8, "compressed-tensors": _compressed_tensors, "modelopt": _modelopt}


def describe(layers: dict[str, Linear], others: list[str]) -> dict[str, Any]:
    """The compressed-tensors config of a model with these quantized layers, and `others` that are not."""
    groups: list[dict[str, Any]] = []
    targets: list[list[str]] = []
    for name, layer in layers.items():
        group = _write_group(name, layer)
        if group not in groups:
            groups.append(group)
            targets.append([])
        targets[groups.index(group)].append(name)
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{n}": {"targets": targets[n] if len(groups) > 1 else ["Linear"], **group}
            for n, group in enumerate(groups)
        },
        "ignore": others,
    }


def _write_group(name: str, layer: Linear) -> dict[str, Any]:
    weight, options = layer.scaled_weight(), layer.options
    if weight.dtype not in (E4M3, torch.int8):
        raise ValueError(f"{name}.weight is {weight.dtype}, but compressed-tensors has only E4M3 and int8 weights")
    weights = _write_args(weight.scaling, "channel", weight.scale.dtype, dynamic=False)
    inputs = None
    if layer.input_scale is not None:
        inputs = _write_args("tensor", "token", torch.float32, dynamic=False)
    elif not options.get("weight_only"):
        settled = layer.settled_options()
        inputs = _write_args(settled.scaling_of_input(weight), "token", settled.scale_dtype(weight), dynamic=True)
    form = "mxfp8-quantized" if weight.scaling == (1, 32) and weight.scale.dtype == E8M0 else "float-quantized"
    if weight.dtype == torch.int8:
        weights["type"], form = "int", "int-quantized"
    return {"weights": weights, "input_activations": inputs, "format": form}


def _write_args(scaling: Scaling, row: str, scale_dtype: torch.dtype, dynamic: bool) -> dict[str, Any]:
    args: dict[str, Any] = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": dynamic}
    rows, columns = block_of(scaling)
    if scale_dtype == E8M0 and (dynamic or scaling == (1, 32)):
        args["scale_dtype"] = "torch.uint8"
    if isinstance(scaling, str):
        return {**args, "strategy": row if scaling == "row" else "tensor"}
    if rows == 1:
        return {**args, "strategy": "group", "group_size": columns}
    return {**args, "strategy": "block", "block_structure": [rows, columns]}
