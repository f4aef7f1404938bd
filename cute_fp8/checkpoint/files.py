"""The files of a checkpoint's folder."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


class Tensors(contextlib.ExitStack):
    """The tensors of all the folder's files. Opening them checks their headers and lengths, and reads no tensor."""

    def __init__(self, folder: Path, rename: Callable[[str], str]) -> None:
        super().__init__()
        self.places: dict[str, tuple[Any, str]] = {}  # each tensor's open file, and its name there
        for path, listed in _shards(folder).items():
            if not path.is_file():
                raise FileNotFoundError(f"{path} is missing")
            try:
                file = self.enter_context(safe_open(path, "pt"))
            except SafetensorError as error:
                raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from None
            present = file.keys()
            if absent := sorted(set(listed) - set(present)):
                raise ValueError(f"{path} lacks {absent[0]}, which {INDEX} places there")
            for key in listed or present:
                if self.places.setdefault(rename(key), (file, key)) != (file, key):
                    raise ValueError(f"rename gives {key} the name {rename(key)}, which another tensor has")

    def __contains__(self, name: str) -> bool:
        return name in self.places

    def shape(self, name: str) -> tuple[int, ...]:
        file, key = self.places[name]
        return tuple(file.get_slice(key).get_shape())

    def kind(self, name: str) -> str:
        """The dtype, as safetensors spells it."""
        file, key = self.places[name]
        return file.get_slice(key).get_dtype()

    def read(self, name: str, device: Any = "cpu", dtype: torch.dtype | None = None) -> torch.Tensor:
        """Always a copy: safetensors maps the file, which may change later."""
        file, key = self.places[name]
        return file.get_tensor(key).to(device, dtype, copy=True)


def _shards(folder: Path) -> dict[Path, list[str]]:
    """Each file, with the names that the index lists for it."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return {folder / WEIGHTS: []}
    places = read_json(folder / INDEX).get("weight_map")
    if not isinstance(places, dict):
        raise ValueError(f"{folder / INDEX} has no weight_map")
    shards: dict[Path, list[str]] = {}
    for name, file in places.items():
        if not isinstance(file, str) or Path(file).name != file:
            raise ValueError(f"{folder / INDEX} places {name} in {file!r}, which is not a file of that folder")
        shards.setdefault(folder / file, []).append(name)
    return shards
