"""Finds all that a call's trace can depend on, and writes the conditions under which a later call may reuse it.

The search starts from the function and its arguments. It goes through containers, closures, defaults, the globals
that the code names, and the attributes whose names appear in any code that it has met.
"""

import copy
import dis
import enum
import functools
import inspect
import keyword
import numbers
import sys
import types
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch._C._dynamo.guards import TensorGuards

from cute_fp8.language.floats import FloatArgument
from cute_fp8.launch.script import Namespace
from mma_support import BackendUnsupported

MAX_GUARDS = 4096
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "cute_fp8", "codegen", "mma_support"}
_UNIQUE = (type(None), bool, torch.dtype, torch.memory_format, enum.Enum, types.BuiltinFunctionType)
_COMPARABLE = (int, str, bytes, range, slice, torch.device, frozenset, set, bytearray)
_NOT_STATE = ("__dict__", "__class__", "__name__")
_MISSING = object()


def _is_library(module: Any) -> bool:
    """Whether a module's globals are taken to be constant."""
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], ...]:
    """The globals, the imported modules and the possible attributes that some code uses."""
    instructions = list(dis.get_instructions(code))
    found = (
        [each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")],
        [each.argval for each in instructions if each.opname == "IMPORT_NAME"],
        [*code.co_names, *(each for each in code.co_consts if isinstance(each, str))],
    )
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for names, more in zip(found, _names_in(inner), strict=True):
                names += more
    return tuple(tuple(dict.fromkeys(names)) for names in found)


class Guards:
    """Paths and conditions are Python expressions in `a0, a1, ...` and `kwargs`."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.constant = Namespace()
        self.conditions: list[str] = []
        self.tensors: dict[int, tuple[str, torch.Tensor]] = {}  # by identity: its variable, and the tensor
        self.paths: dict[str, str] = {}  # for each of those variables
        self._seen: dict[Any, tuple[str, Any]] = {}
        self._names = dict.fromkeys(("__call__", "__getitem__", "__getattr__", "__init__"))
        self._objects: list[tuple[str, Any, set[str]]] = []  # with the names that have been tried on each

        self.conditions.append(f"len(kwargs) == {len(kwargs)}" if kwargs else "not kwargs")
        self._visit(self.constant(function), function, fixed=True)
        for path, value in self._arguments(args, kwargs).items():
            if type(value) is float:
                self.conditions.append(f"type({path}) is float")
            else:
                self._visit(path, value)
        while any(len(tried) < len(self._names) for _, _, tried in self._objects):
            for path, value, tried in list(self._objects):
                for name in [name for name in self._names if name not in tried]:
                    tried.add(name)
                    self._attribute(path, value, name)

    @staticmethod
    def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        positional = {f"a{at}": value for at, value in enumerate(args)}
        return positional | {f"kwargs[{name!r}]": value for name, value in kwargs.items()}

    def with_symbolic_floats(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], conditions: list[str]
    ) -> tuple[list[Any], dict[str, Any]]:
        values = [
            FloatArgument(value, path, conditions) if type(value) is float else value
            for path, value in self._arguments(args, kwargs).items()
        ]
        return values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))

    def tensor_condition(self) -> str:
        """Checks types, devices, sizes and strides, and that the tensors are distinct, in one call into torch."""
        tensors = [tensor for _, tensor in self.tensors.values()]
        sizes, strides = [list(each.shape) for each in tensors], [list(each.stride()) for each in tensors]
        check = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        return f"{self.constant(check)}({', '.join(self.paths)})"

    def _visit(self, path: str, value: Any, fixed: bool = False) -> None:
        """`fixed` says that `path` always gives this very object."""
        if len(self.conditions) + len(self.paths) > MAX_GUARDS or len(path) > 1000:
            raise BackendUnsupported(
                f"this kernel can reach more than {MAX_GUARDS} Python values through its arguments, closures and "
                "globals, and each call would have to check them all; pass it only the values that it needs"
            )
        require, kind = self.conditions.append, type(value)
        if isinstance(value, torch.Tensor):
            self._tensor(path, value)
        elif isinstance(value, _UNIQUE):
            require(f"{path} is {self.constant(value)}")
        elif isinstance(value, _COMPARABLE) or (isinstance(value, numbers.Number) and value and value == value):
            require(f"type({path}) is {self.constant(kind)} and {path} == {self.constant(copy.copy(value))}")
            if isinstance(value, str):
                self._names[value] = None
        elif isinstance(value, numbers.Number | np.generic):  # == is wrong for NaN and for the sign of zero
            require(f"type({path}) is {self.constant(kind)} and repr({path}) == {repr(value)!r}")
        elif isinstance(value, np.ndarray):
            require(f"{self.constant(np.array_equal)}({path}, {self.constant(value.copy())})")
        elif id(value) in self._seen:
            require(f"{path} is {self._seen[id(value)][0]}")
        elif isinstance(value, types.ModuleType | type):
            require(f"{path} is {self.constant(value)}")
            if not _is_library(value.__module__ if isinstance(value, type) else value.__name__):
                self._remember(self.constant(value), value)
        elif isinstance(value, types.FunctionType):
            self._function(path, value, fixed)
        else:
            self._composite(path, value)

    def _tensor(self, path: str, tensor: torch.Tensor) -> None:
        if id(tensor) in self.tensors:
            self.conditions.append(f"{path} is {self.tensors[id(tensor)][0]}")
        elif tensor.layout is torch.strided and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
            variable = f"t{len(self.paths)}"
            self.paths[variable] = path
            self.tensors[id(tensor)] = variable, tensor
        elif path.startswith(("a", "kwargs")):
            raise BackendUnsupported(f"a kernel takes plain strided tensors, not a {type(tensor).__name__}")

    def _remember(self, path: str, value: Any) -> None:
        self._seen[id(value)] = path, value
        self._objects.append((path, value, set()))

    def _function(self, path: str, function: types.FunctionType, fixed: bool) -> None:
        self._seen[id(function)] = path, function
        self.conditions.append(f"{path}.__code__ is {self.constant(function.__code__)}")
        used, imported, attributes = _names_in(function.__code__)
        self._names.update(dict.fromkeys(attributes))
        for at, cell in enumerate(function.__closure__ or ()):
            if cell != types.CellType():
                self._visit(f"{path}.__closure__[{at}].cell_contents", cell.cell_contents)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._visit(f"{path}.{name}", getattr(function, name))
        scope = function.__globals__
        if _is_library(scope.get("__name__")):
            return
        self._objects.append((path, function, set()))
        variable = self.constant(scope)
        if used and not fixed:
            self.conditions.append(f"{path}.__globals__ is {variable}")
        modules = [(self.constant(sys.modules), sys.modules, name) for name in imported]
        for table_path, table, name in [(variable, scope, name) for name in used] + modules:
            if (id(table), name) not in self._seen:
                self._seen[id(table), name] = table_path, table
                if name in table:
                    self._visit(f"{table_path}[{name!r}]", table[name])
                else:
                    self.conditions.append(f"{name!r} not in {table_path}")

    def _composite(self, path: str, value: Any) -> None:
        kind = type(value)
        has_state = hasattr(value, "__dict__") or hasattr(kind, "__slots__")
        if isinstance(value, types.MethodType | functools.partial | tuple | list | deque | dict) or has_state:
            self.conditions.append(f"type({path}) is {self.constant(kind)}")
        else:
            self.conditions.append(f"{path} is {self.constant(value)}")
        if not isinstance(value, tuple):  # Python shares equal tuples as it pleases
            self._seen[id(value)] = path, value
        if isinstance(value, tuple | list | deque):
            self.conditions.append(f"len({path}) == {len(value)}")
            for at, item in enumerate(value):
                self._visit(f"{path}[{at}]", item)
        elif isinstance(value, dict):
            self.conditions.append(f"tuple({path}) == {self.constant(tuple(value))}")
            for key, item in value.items():
                self._visit(f"{path}[{self.constant(key)}]", item)
        elif isinstance(value, types.MethodType | functools.partial):
            for name in (
                ("__func__", "__self__") if isinstance(value, types.MethodType) else ("func", "args", "keywords")
            ):
                self._visit(f"{path}.{name}", getattr(value, name))
        elif has_state:
            self._names["__wrapped__"] = None
        if has_state:
            self._objects.append((path, value, set()))

    def _attribute(self, path: str, owner: Any, name: str) -> None:
        if not (name.isidentifier() and name.isascii()) or keyword.iskeyword(name) or name in _NOT_STATE:
            return
        held = inspect.getattr_static(owner, name, _MISSING) if _may_have(owner, name) else _MISSING
        if isinstance(owner, types.FunctionType) and name not in vars(owner):
            return
        if isinstance(held, types.MemberDescriptorType) or (held is _MISSING and isinstance(owner, torch.nn.Module)):
            held = getattr(owner, name, _MISSING)
        elif not isinstance(owner, types.ModuleType) and held is not _own(owner).get(name, _MISSING):
            # It belongs to the class. A method's code matters, but not the object that each look-up makes of it.
            code = getattr(held, "fget", None) or getattr(held, "__func__", held)
            if isinstance(code, types.FunctionType) and (name != "__init__" or isinstance(owner, type)):
                home = path if isinstance(owner, type) else f"type({path})"
                unwrap = ".fget" if isinstance(held, property) else ".__func__" * isinstance(held, classmethod)
                self._visit(f"{home}.{name}{unwrap}", code)
            if hasattr(type(held), "__get__"):
                return
        if held is not _MISSING:
            self._visit(f"{path}.{name}", held)


def _own(owner: Any) -> Any:
    return {} if isinstance(owner, type) else getattr(owner, "__dict__", {})


def _may_have(owner: Any, name: str) -> bool:
    """Spares most names the slow `getattr_static`."""
    return name in _own(owner) or hasattr(owner if isinstance(owner, type) else type(owner), name)
