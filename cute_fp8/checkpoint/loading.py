"""`load_checkpoint`: checks a whole checkpoint against the model, and only then changes the model."""

import copy
import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from tqdm import tqdm

from cute_fp8.checkpoint.files import Tensors
from cute_fp8.checkpoint.schemes import Scheme, read_schemes
from cute_fp8.layer_options import E4M3, E8M0
from cute_fp8.nn import fusing
from cute_fp8.nn.codes import check_layer, is_sharded
from cute_fp8.nn.converting import Model, declared, matches, unwrapped
from cute_fp8.nn.experts import Experts, Stack, is_stacked, make_experts, shapes_of
from cute_fp8.nn.linear import is_linear, make_quantized, shape_of
from cute_fp8.scaled_tensor import ScaledTensor
from mma_support import BackendUnsupported

Step = Callable[[], None]
Read = Callable[[], tuple[ScaledTensor, Tensor | None]]  # gives a weight, and the static scale of its input

_CODES = {"F8_E4M3": E4M3, "I8": torch.int8}
_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "scale")  # all three multiply
_INPUT_SCALES = ("input_scale", "activation_scale")
_ZERO_POINTS = ("weight_zero_point", "input_zero_point")
_UNUSED = ("q_scale", "k_scale", "v_scale", "kv_scale", "output_scale", "inv_freq")  # for FP8 attention, or recomputed


def load_checkpoint(
    model: Model,
    folder: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    strict: bool = True,
    rename: Callable[[str], str] | None = None,
    fuse: bool = True,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    progress: bool = True,
) -> Model:
    """Loads an fp8, compressed-tensors or modelopt checkpoint into the model, one tensor at a time, and returns it.

    Layers whose weights are FP8 in the files become `cute_fp8.nn.Linear`, with the same bytes and scales. Tensors go
    to `device`, or else to where the model has them, and to the CPU from the meta device. `strict=False` passes over
    modules that the model lacks. `rename` maps the files' names of tensors to the model's. `fast_accum` and
    `batch_invariant`, which no checkpoint records, are those of `cute_fp8.linear`.
    """
    inner, folder = unwrapped(model), Path(folder)
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder; huggingface_hub.snapshot_download gives one for a model")
    target = None if device is None else torch.empty(0, device=device).device
    schemes = read_schemes(folder)
    with Tensors(folder, rename or str) as tensors, torch.no_grad():
        plan = _Plan(inner, tensors, target, {"fast_accum": fast_accum, "batch_invariant": batch_invariant})
        try:
            steps = plan.steps(schemes, strict)
        except ValueError as error:
            raise ValueError(f"{folder}: {error}") from None
        for step in tqdm(steps, "loading", unit="tensor", leave=False, disable=not progress):
            step()
    if target is not None:
        inner.to(target)  # the buffers that no checkpoint holds
    fusing.prepare(inner, fuse)
    return model


class _Plan:
    """Raises for all that is wrong with a checkpoint. Its steps hold no tensor of the model's, so each frees one."""

    def __init__(self, model: Module, tensors: Tensors, device: torch.device | None, options: dict[str, Any]) -> None:
        self.model, self.tensors, self.device, self.options = model, tensors, device, options
        self.unread = set(tensors.places)
        self.wide = declared(model, "_keep_in_fp32_modules_strict")  # such as the biases that choose experts
        self.quantized: set[str] = set()  # the prefixes of the weights that have been checked

    def steps(self, schemes: Callable[[str], Scheme], strict: bool) -> list[Step]:
        state = self.model.state_dict(keep_vars=True)
        if sharded := [name for name, tensor in state.items() if is_sharded(tensor)]:
            raise ValueError(f"{sharded[0]} is sharded; load the model first, then shard it")
        steps, linears, replaced = [], set(), set()
        for name, module in self.model.named_modules(remove_duplicate=False):
            prefix = f"{name}." if name else ""
            if is_linear(module):
                linears.add(prefix)
                if self._is_codes(prefix + "weight"):
                    steps.append(self._layer(prefix, module, schemes(name)))
                    replaced |= {prefix + part for part in ("weight", "weight_scale", "input_scale")}
            elif (is_stacked(module) or isinstance(module, Experts)) and prefix + "0.down_proj.weight" in self.tensors:
                steps.append(self._experts(prefix, module, schemes))
                replaced |= {prefix + part for part in module.state_dict() if not part.startswith("act_fn.")}
        rest = {name: tensor for name, tensor in state.items() if name not in replaced}
        steps += [self._plain(names, rest[names[0]]) for names in self._aliases(rest)]
        linears |= self.quantized
        spare = declared(self.model, "_keys_to_ignore_on_load_unexpected")  # such as DeepSeek-V3's draft layer
        for name in sorted(self.unread):
            in_layer = name.removesuffix(_last(name)) in linears
            unwanted = not in_layer and (not strict or any(re.search(pattern, name) for pattern in spare))
            if not (unwanted or _last(name) in _UNUSED):
                hint = "" if in_layer else "; strict=False passes over whole modules"
                raise ValueError(f"the model has no use for {name}{hint}")
        computed = [name for name, buffer in self.model.named_buffers() if buffer.is_meta and name not in state]
        return steps + [self._buffer(name) for name in computed]

    def _aliases(self, state: dict[str, Tensor]) -> list[list[str]]:
        """Each tensor's names. `init_empty_weights` unties a transformers model, which still knows its ties."""
        ties = getattr(self.model, "all_tied_weights_keys", None) or {}
        aliases: dict[int, list[str]] = {}
        for name, tensor in state.items():
            untied = tensor.is_meta and name not in self.tensors and name in ties
            aliases.setdefault(id(state.get(ties[name], tensor) if untied else tensor), []).append(name)
        return list(aliases.values())

    def _is_codes(self, name: str) -> bool:
        return name in self.tensors and self.tensors.kind(name).startswith(("F8", "I8", "U8"))

    def _place(self, tensor: Any) -> torch.device:
        return self.device or (torch.device("cpu") if tensor.is_meta else tensor.device)

    def _layer(self, prefix: str, layer: Module, scheme: Scheme) -> Step:
        read = self._weight(prefix, shape_of(layer), scheme, self._place(layer.weight))

        def load() -> None:
            weight, input_scale = read()
            make_quantized(layer, weight, scheme.options | self.options, input_scale)

        return load

    def _experts(self, prefix: str, module: Module, schemes: Callable[[str], Scheme]) -> Step:
        """The files have three layers for each expert, and the model has them stacked."""
        device, stacks = self._place(next(module.parameters())), {}
        for part, (count, *shape) in shapes_of(module).items():
            names = [f"{prefix}{expert}.{part}" for expert in range(count)]
            scheme = schemes(names[0])
            if odd := [name for name in names if schemes(name) != scheme]:
                raise ValueError(
                    f"{odd[0]} and {names[0]} have different schemes, but a layer's experts must share one"
                )
            stacks[part] = scheme.options | self.options, [self._weight(f"{n}.", shape, scheme, device) for n in names]

        def load() -> None:
            made = {part: Stack.of([read() for read in reads], options) for part, (options, reads) in stacks.items()}
            make_experts(module, made)

        return load

    def _weight(self, prefix: str, shape: Sequence[int], scheme: Scheme, device: torch.device) -> Read:
        name, tensors = prefix + "weight", self.tensors
        if name not in tensors:
            raise ValueError(f"{name} is missing")
        if _CODES.get(tensors.kind(name)) != scheme.dtype:
            raise ValueError(f"{name} is {tensors.kind(name)}, but the config's scheme has {scheme.dtype} weights")
        self._check_shape(name, shape)
        scale = self._scale(prefix, _WEIGHT_SCALES)
        if scale.dim() == 4 and scale.shape[1::2] == (1, 1):  # modelopt keeps the axes that it reduced
            scale = scale[:, 0, :, 0]
        if scale.numel() == 1:  # and drops them all from a weight that is one block
            scale = scale.reshape(1, 1)
        input_scale = self._scale(prefix, _INPUT_SCALES) if scheme.static else None
        for key in {prefix + part for part in _ZERO_POINTS} & self.unread:
            if tensors.read(key).float().any():
                raise ValueError(f"{key} is not zero, but only symmetric quantization is supported")
            self.unread.remove(key)
        self.unread.discard(name)
        self.quantized.add(prefix)
        try:
            codes = torch.empty(tensors.shape(name), dtype=scheme.dtype, device="meta")
            weight = ScaledTensor(codes, scale.to("meta"), scheme.scaling)
            check_layer(weight, scheme.options | self.options, None if input_scale is None else input_scale.to("meta"))
        except (TypeError, ValueError, BackendUnsupported) as error:
            raise ValueError(f"{name}: {error}") from None
        return lambda: (
            ScaledTensor(tensors.read(name, device), scale.to(device), scheme.scaling),
            None if input_scale is None else input_scale.to(device),
        )

    def _scale(self, prefix: str, spellings: tuple[str, ...]) -> Tensor:
        name = next((prefix + part for part in spellings if prefix + part in self.tensors), None)
        if name is None:
            raise ValueError(f"{prefix}weight is quantized, but there is no {prefix}{' or '.join(spellings)}")
        self.unread.discard(name)
        scale = self.tensors.read(name)
        scale = scale.view(E8M0) if scale.dtype == torch.uint8 else scale
        if not scale.float().isfinite().all():
            raise ValueError(f"{name} holds a NaN or an infinity")
        return scale

    def _check_shape(self, name: str, shape: Sequence[int]) -> None:
        if self.tensors.shape(name) != tuple(shape):
            raise ValueError(f"{name} has shape {self.tensors.shape(name)}, but the model's has {tuple(shape)}")

    def _plain(self, names: list[str], own: Tensor) -> Step:
        """A tensor that is not quantized. Tied ones have several names, of which files hold one or more."""
        found = [name for name in names if name in self.tensors]
        if not found:
            raise ValueError(f"{names[0]} is missing")
        for name in found:
            if own.is_floating_point() and self._is_codes(name):
                raise ValueError(f"{name} is quantized, but the model does not hold it in a linear layer")
            if getattr(_owner(self.model, name), "is_quantized", False) and _last(name) == "weight":
                raise ValueError(f"{name} is quantized in the model but not in the files; load without converting")
            self._check_shape(name, own.shape)
            if name != found[0] and not torch.equal(self.tensors.read(name), self.tensors.read(found[0])):
                raise ValueError(f"the model ties {name} to {found[0]}, but they differ in the files")
        self.unread -= set(found)
        return functools.partial(self._load_plain, found[0], names)

    def _load_plain(self, source: str, names: list[str]) -> None:
        own = getattr(_owner(self.model, source), _last(source))
        wide = self.tensors.kind(source) == "F32" and any(matches(source, pattern) for pattern in self.wide)
        value = self.tensors.read(source, self._place(own), None if wide else own.dtype)
        if (own.device, own.dtype) == (value.device, value.dtype):
            own.copy_(value)
            value = own
        elif isinstance(own, Parameter):
            value = Parameter(value, own.requires_grad)
        for name in names:
            setattr(_owner(self.model, name), _last(name), value)

    def _buffer(self, name: str) -> Step:
        """A meta buffer that no checkpoint holds, such as a rotary table. A transformers model can compute it again."""
        owner, part = _owner(self.model, name), _last(name)
        ancestors = [self.model.get_submodule(".".join(name.split(".")[:n])) for n in range(name.count(".") + 1)]
        initializers: Any = [module._init_weights for module in ancestors if hasattr(module, "_init_weights")]
        values = []
        for filler in (0, 1) if initializers else ():  # what the initializer does not write keeps the filler
            twin = copy.deepcopy(owner)
            for key, buffer in list(twin.named_buffers(recurse=False)):
                setattr(twin, key, torch.full_like(buffer, filler, device="cpu"))
            initializers[-1](twin)
            values.append(getattr(twin, part))
        if not values or not torch.equal(*values):
            raise ValueError(
                f"the buffer {name} is on the meta device and in no file; make the model under "
                "accelerate.init_empty_weights(), which keeps buffers real"
            )
        return lambda: setattr(owner, part, values[0])


def _owner(model: Module, name: str) -> Module:
    return model.get_submodule(name.rpartition(".")[0])


def _last(name: str) -> str:
    return name.rpartition(".")[2]
