"""The part of a kernel's function that lies outside its tile loops: allocations, views and other torch calls.

While tracing, each tensor is replaced by a twin on the meta device, so nothing is computed or changed. A view costs
nothing later, because it is only an offset and strides into a root. Any other call becomes a step to be replayed.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

from cute_fp8.language.errors import invalid, unsupported
from cute_fp8.language.floats import FloatArgument, plain

_FACTORIES = {"empty", "empty_strided", "zeros", "ones", "full", "arange", "linspace", "eye", "tensor", "as_tensor"}
_FACTORIES |= {"scalar_tensor", "rand", "randn", "randint", "randperm"}
_DEVICE_QUERIES: dict[str, Callable[[torch.device], Any]] = {
    "device": lambda device: device,
    "is_cuda": lambda device: device.type == "cuda",
    "is_cpu": lambda device: device.type == "cpu",
    "is_meta": lambda device: device.type == "meta",
    "get_device": lambda device: -1 if device.index is None else device.index,
}
_READS_DATA = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__", "equal"}
_READS_ADDRESS = {"data_ptr", "storage_offset", "untyped_storage", "set_", "resize_", "resize_as_"}
_META = torch.device("meta")


@dataclasses.dataclass(eq=False)
class Root:
    """Memory that a call is given or makes, and the launcher's variable for its tensor."""

    variable: str
    twin: torch.Tensor
    device: torch.device
    given: bool
    name: str | None = None


class View(NamedTuple):
    """A tensor, as a place in a root."""

    root: Root
    offset: int  # in bytes from the root's first element
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def is_root(self) -> bool:
        twin = self.root.twin
        return self[1:] == (0, twin.dtype, twin.shape, twin.stride())


class Allocate(NamedTuple):
    """A step that makes uninitialized memory."""

    view: View


class Call(NamedTuple):
    """A step that repeats a torch call. Its tensors are `View`s; `made` has None for each result that is not new."""

    function: Callable[..., Any]
    args: Any
    kwargs: Any
    made: list[View | None]


class Host:
    """The tensors of one trace, and the steps that each call will run."""

    def __init__(self, given: dict[int, tuple[str, torch.Tensor]]) -> None:
        self.given = given  # by identity: the launcher's variable, and the tensor
        self.steps: list[Any] = []
        self.conditions: list[str] = []
        self.roots: dict[int, Root] = {}  # by the identity of the twin's storage
        self._twins: dict[int, torch.Tensor] = {}  # by the identity of a real tensor
        self._kept: list[torch.Tensor] = []  # so that those identities are not reused

    def view(self, tensor: torch.Tensor) -> View:
        with torch._C.DisableTorchFunction():
            twin = self._twin(tensor)
            offset = int(twin.storage_offset()) * twin.element_size()
            return View(self.roots[_storage(twin)], offset, twin.dtype, tuple(twin.shape), twin.stride())

    def views(self, tree: Any) -> Any:
        """The same nest of containers, with a `View` for each tensor."""
        return tree_map(lambda leaf: self.view(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)

    def _twin(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self._twins:
            return self._twins[id(tensor)]
        if id(tensor) not in self.given:
            if tensor.is_meta and _storage(tensor) in self.roots:
                return tensor
            raise unsupported("later calls would have no way to find this tensor; pass it to the kernel as an argument")
        if tensor.is_neg() or tensor.is_conj():
            raise unsupported("this tensor is a lazily negated view; pass `tensor.clone()`")
        twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)
        self.roots[_storage(twin)] = Root(self.given[id(tensor)][0], twin, tensor.device, given=True)
        self._twins[id(tensor)] = twin
        return twin

    def call(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any, in_loop: bool) -> Any:
        """Runs a torch function on the twins, and records it unless it only makes a view or answers a question."""
        if name in _DEVICE_QUERIES and args and isinstance(args[0], torch.Tensor):
            return _DEVICE_QUERIES[name](self.view(args[0]).root.device)
        if name in _READS_DATA:
            raise unsupported(
                "Python cannot see a tensor's data inside a kernel; use the tensor itself, with torch.where"
            )
        if name in _READS_ADDRESS or (name == "as_strided" and (len(args) > 3 or "storage_offset" in kwargs)):
            raise unsupported(f"`{name}` is not available inside a kernel; make this call outside it")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if not tensors and name not in _FACTORIES:
            args, kwargs = pinned((args, kwargs))
            return function(*args, **kwargs)

        device = self._device(name, tensors, args, kwargs)
        twins = [self._twin(tensor) for tensor in tensors]
        versions = [twin._version for twin in twins]
        meta_args, meta_kwargs = tree_map(self._on_meta, (args, kwargs))
        if name in ("cpu", "cuda"):
            return args[0]
        if name == "to":
            meta_args = [_META if isinstance(argument, str) else argument for argument in meta_args]
        if not tensors or "device" in kwargs:
            meta_kwargs["device"] = _META
        if not tensors and kwargs.get("dtype") is None:
            self.conditions.append(f"torch.get_default_dtype() is {torch.get_default_dtype()}")
        if name == "empty_like" and twins[0].is_contiguous() and "memory_format" not in kwargs:
            result = twins[0].new_empty(twins[0].shape, dtype=kwargs.get("dtype"))  # its meta kernel imports sympy
        else:
            result = function(*meta_args, **meta_kwargs)

        made = [self._adopt(leaf, device) for leaf in tree_leaves(result)]
        if any(made) or versions != [twin._version for twin in twins]:
            if in_loop:
                raise unsupported(f"`{name}` works on whole tensors; move it above the tile loop, or index with tiles")
            if name.removeprefix("new_").startswith("empty") and made[0]:
                self.steps.append(Allocate(made[0]))
            else:
                self.steps.append(Call(function, self.views(args), self.views(kwargs), made))
        elif made and all(twin is not tensor for twin, tensor in zip(twins, tensors, strict=True)):
            return self._real_views(function(*args, **kwargs), result)
        return result

    def _real_views(self, real: Any, result: Any) -> Any:
        """Views of given tensors stay real, because an object such as a `ScaledTensor` may keep them."""
        for tensor, twin in zip(tree_leaves(real), tree_leaves(result), strict=True):
            if isinstance(tensor, torch.Tensor):
                self._twins.setdefault(id(tensor), twin)
                self._kept.append(tensor)
        return real

    def _on_meta(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self._twin(leaf)
        return _META if isinstance(leaf, torch.device) else plain(leaf)

    def _device(self, name: str, tensors: list[torch.Tensor], args: Any, kwargs: Any) -> torch.device:
        """Where a call's result would be."""
        asked = name if name in ("cpu", "cuda") else kwargs.get("device")
        if name == "to":
            asked = next((argument for argument in args if isinstance(argument, str | torch.device)), asked)
        devices = [self.view(tensor).root.device for tensor in tensors]
        if asked is None:
            return max(devices, key=lambda device: device.type != "cpu") if devices else torch.get_default_device()
        device = torch.device(asked)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_available() else 0)
        if devices and device != devices[0]:
            raise invalid(f"a kernel cannot move a tensor from {devices[0]} to {device}; move it before the call")
        return device

    def _adopt(self, result: Any, device: torch.device) -> View | None:
        """Makes a root of a result that has memory of its own."""
        if not isinstance(result, torch.Tensor) or _storage(result) in self.roots:
            return None
        self.roots[_storage(result)] = Root(f"new{len(self.roots)}", result, device, given=False)
        return self.view(result)


def pinned(tree: Any) -> Any:
    """The same nest of containers, with each float argument fixed at its present value."""
    return tree_map(lambda leaf: float(leaf) if type(leaf) is FloatArgument else leaf, tree)


def _storage(twin: torch.Tensor) -> int:
    return twin.untyped_storage()._cdata
