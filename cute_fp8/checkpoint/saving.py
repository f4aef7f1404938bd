"""`save_checkpoint`: writes the compressed-tensors form."""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Module
from tqdm import tqdm

from cute_fp8.checkpoint import schemes
from cute_fp8.checkpoint.files import CONFIG, INDEX, MODELOPT_CONFIG, WEIGHTS, read_json
from cute_fp8.layer_options import E8M0
from cute_fp8.nn.codes import is_sharded
from cute_fp8.nn.converting import unwrapped
from cute_fp8.nn.experts import Stack
from cute_fp8.nn.linear import Linear

_GENERATION_CONFIG = "generation_config.json"
_CHECKPOINT_FILES = (CONFIG, MODELOPT_CONFIG, INDEX, WEIGHTS, "model-*-of-*.safetensors")


def save_checkpoint(
    model: Module,
    folder: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    shard_bytes: int = 5 * 10**9,
    progress: bool = True,
) -> None:
    """Writes a converted model's safetensors files and `config.json`. If it fails, the folder stays as it was.

    A checkpoint that is already there is replaced only with `overwrite=True`. The folder's other files always stay.
    """
    model, folder = unwrapped(model), Path(folder)
    old = [path for pattern in _CHECKPOINT_FILES for path in sorted(folder.glob(pattern))]
    if old and not overwrite:
        raise FileExistsError(f"{old[0]} exists; choose another folder, or pass overwrite=True to replace it")
    state, linears = _contents(model)
    layers = {name: layer for name, layer in linears.items() if isinstance(layer, Linear) and layer.is_quantized}
    if not layers:
        raise ValueError("the model has no quantized layer; call convert(model) first, also after training")
    shards = _shards(state, layers, shard_bytes)
    texts = _texts(model, schemes.describe(layers, [name for name in linears if name not in layers]), shards, folder)
    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    try:
        for name, text in texts.items():
            (staging / name).write_text(text, encoding="utf-8")
        for name, shard in tqdm(shards.items(), "saving", unit="file", leave=False, disable=not progress):
            tensors = {key: _storable(tensor, layers.get(key.rpartition(".")[0])) for key, tensor in shard.items()}
            save_file(tensors, staging / name, {"format": "pt"})
            del tensors  # one file's copies at a time
            shutil.copymode(staging / CONFIG, staging / name)  # safetensors makes its files private
        _publish([staging / name for name in (*shards, *texts)], old, folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if not existed and not any(folder.iterdir()):
            folder.rmdir()


def _contents(model: Module) -> tuple[dict[str, Tensor], dict[str, Module]]:
    """The tensors and the linear layers, with each expert's by themselves, as checkpoints have them."""
    state, linears = model.state_dict(keep_vars=True), {}
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor) or tensor.is_meta or is_sharded(tensor):
            raise ValueError(f"{name} is not a whole tensor in memory; for shards use torch.distributed.checkpoint")
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, torch.nn.Linear):
            linears[name] = module
        elif isinstance(module, Stack):
            for key in module.state_dict(prefix=f"{name}."):
                del state[key]
            *parents, part = name.split(".")
            for expert, layer in enumerate(module.layers()):
                linears[own := ".".join([*parents, str(expert), part])] = layer
                state |= layer.state_dict(prefix=f"{own}.", keep_vars=True)
    return state, dict(linears)


def _shards(state: dict[str, Tensor], layers: dict[str, Linear], limit: int) -> dict[str, dict[str, Tensor]]:
    """Each file's tensors. A tied tensor is written once, under its first name."""
    shards: list[dict[str, Tensor]] = [{}]
    seen, size = set(), 0
    for name, tensor in state.items():
        if id(tensor) in seen and name.rpartition(".")[0] not in layers:
            continue
        if shards[-1] and size + tensor.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        seen.add(id(tensor))
        size += tensor.nbytes
    if len(shards) == 1:
        return {WEIGHTS: shards[0]}
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": shard for n, shard in enumerate(shards, 1)}


def _storable(tensor: Tensor, owner: Linear | None) -> Tensor:
    """compressed-tensors keeps MXFP8's scales as bytes, and has no other powers of two. FP32 holds those exactly."""
    tensor = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    if tensor.dtype != E8M0 or owner is None:
        return tensor
    return tensor.view(torch.uint8) if owner.scaling == (1, 32) else tensor.float()


def _texts(
    model: Any, quantization: dict[str, Any], shards: dict[str, dict[str, Tensor]], folder: Path
) -> dict[str, str]:
    """The JSON files, with the config last."""
    files: dict[str, Any] = {}
    if len(shards) > 1:
        files[INDEX] = {
            "metadata": {"total_size": sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())},
            "weight_map": {name: file for file, shard in shards.items() for name in shard},
        }
    if getattr(model, "generation_config", None) is not None and not (folder / _GENERATION_CONFIG).exists():
        files[_GENERATION_CONFIG] = json.loads(model.generation_config.to_json_string())
    if hasattr(getattr(model, "config", None), "to_json_string"):
        config = {**json.loads(model.config.to_json_string()), "architectures": [type(model).__name__]}
        wide = [weight.dtype for weight in model.parameters() if weight.is_floating_point() and weight.itemsize > 1]
        config.update({"dtype": str(wide[0]).removeprefix("torch.")} if wide else {})
    else:
        config = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
    (config.get("text_config") or {}).pop("quantization_config", None)
    files[CONFIG] = {**config, "quantization_config": quantization}
    return {name: json.dumps(content, indent=2) + "\n" for name, content in files.items()}


def _publish(new: list[Path], old: list[Path], folder: Path) -> None:
    """The old config leaves first and the new one arrives last, so no reader ever takes a mixture for a checkpoint.

    The old files wait in a folder of their own until the end, where even a killed process leaves them whole.
    """
    for path in new:
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    previous = Path(tempfile.mkdtemp(prefix="previous-", dir=folder))
    moves = [(path, previous / path.name) for path in old] + [(path, folder / path.name) for path in new]
    done = []
    try:
        for source, destination in moves:
            done.append((source, destination))
            os.replace(source, destination)
    except BaseException:
        for source, destination in reversed(done):
            with contextlib.suppress(FileNotFoundError):
                os.replace(destination, source)
        previous.rmdir()
        raise
    shutil.rmtree(previous)
