"""Finds all that a call's trace can depend on, and writes the conditions under which a later call may reuse it.

The search starts from the function and its arguments. It goes through containers, closures, defaults, the globals
that the code names, and the attributes whose names appear in any code that it has met.
"""

import copy
import dataclasses
import dis
import enum
import functools
import itertools
import keyword
import numbers
import site
import sys
import types
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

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
_OPERATORS = ("__call__", "__getitem__", "__iter__", "__init__")  # methods that code uses without naming them
_CODE = ("fget", "func", "__func__")  # where properties and other wrappers of methods keep their function
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
# The globals of another installed package that are followed. Its classes and objects would lead to all of it.
_SETTINGS = (numbers.Number, str, type(None), torch.Tensor, types.FunctionType)
_MISSING = object()


def _is_library(module: Any) -> bool:
    """Whether a module's globals are taken to be constant."""
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


class Names(NamedTuple):
    """The names that some code uses, the code nested in it included."""

    globals: tuple[str, ...]
    modules: tuple[str, ...]
    attributes: tuple[str, ...]  # or strings that could become one
    bare: tuple[str, ...]  # variables that are used other than by taking an attribute


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> Names:
    instructions = list(dis.get_instructions(code))
    loads = [(each, after) for each, after in itertools.pairwise(instructions) if each.opname in _LOADS]
    found = (
        # A name that is no identifier was put there by a tool, such as pytest's rewriting of asserts.
        [each.argval for each, _ in loads if each.opname != "LOAD_DEREF" and each.argval.isidentifier()],
        [each.argval for each in instructions if each.opname == "IMPORT_NAME"],
        [*code.co_names, *(each for each in code.co_consts if isinstance(each, str))],
        [each.argval for each, after in loads if after.opname not in ("LOAD_ATTR", "LOAD_METHOD")],
    )
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for names, more in zip(found, names_in(inner), strict=True):
                names.extend(more)
    return Names(*(tuple(dict.fromkeys(names)) for names in found))


def _foreign_package(function: Callable[..., Any]) -> str | None:
    """The installed package that a function belongs to."""
    scope = getattr(function, "__globals__", {})
    return scope["__name__"].partition(".")[0] if str(scope.get("__file__")).startswith(_INSTALLED) else None


@dataclasses.dataclass
class _Owner:
    """An object whose attributes may matter."""

    path: str
    value: Any
    wanted: list[str]  # names that matter for it alone
    tried: set[str] = dataclasses.field(default_factory=set)


class Guards:
    """Paths and conditions are Python expressions in `a0, a1, ...` and `kwargs`."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.constant = Namespace()
        self.conditions = [f"len(kwargs) == {len(kwargs)}" if kwargs else "not kwargs"]
        self.identities: list[str] = []  # the conditions that two paths lead to one object
        self.tensors: dict[int, tuple[str, torch.Tensor]] = {}  # by identity: its variable, and the tensor
        self.paths: dict[str, str] = {}  # for each of those variables
        self._root = function
        self._owners: dict[int, _Owner] = {}
        self._names = {"__wrapped__": None}  # attributes that may matter on any object

        self._visit(self.constant(function), function)
        for path, value in self._arguments(args, kwargs).items():
            if type(value) is float:
                self.conditions.append(f"type({path}) is float")
            else:
                self._visit(path, value)
        while untried := [
            (owner, name)
            for owner in self._owners.values()
            for name in {**self._names, **dict.fromkeys(owner.wanted)}
            if name not in owner.tried
        ]:
            for owner, name in untried:
                owner.tried.add(name)
                self._attribute(owner, name)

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
        check = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[arg-type]
        return f"{self.constant(check)}({', '.join(self.paths)})"

    def _visit(self, path: str, value: Any, bare: bool = True) -> None:
        """Unless it is `bare`, code only takes the value's attributes."""
        if len(self.conditions) + len(self.identities) + len(self.paths) > MAX_GUARDS or len(path) > 1000:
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
        elif isinstance(value, types.ModuleType | type):
            require(f"{path} is {self.constant(value)}")
            if not _is_library(value.__module__ if isinstance(value, type) else value.__name__):
                self._owners.setdefault(id(value), _Owner(self.constant(value), value, list(_OPERATORS)))
        elif owner := self._owners.get(id(value)):
            self.identities.append(f"{path} is {owner.path}")
            owner.wanted += _OPERATORS * bare
        elif isinstance(value, types.FunctionType):
            self._names.update(dict.fromkeys(names_in(value.__code__).attributes))
            self._function(path, value)
        else:
            self._composite(path, value, bare)

    def _tensor(self, path: str, tensor: torch.Tensor) -> None:
        if id(tensor) in self.tensors:
            self.identities.append(f"{path} is {self.paths[self.tensors[id(tensor)][0]]}")
        elif tensor.layout is torch.strided and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
            variable = f"t{len(self.paths)}"
            self.paths[variable] = path
            self.tensors[id(tensor)] = variable, tensor
        elif path.startswith(("a", "kwargs")):
            raise BackendUnsupported(f"a kernel takes plain strided tensors, not a {type(tensor).__name__}")

    def _function(self, path: str, function: types.FunctionType) -> None:
        self._owners[id(function)] = _Owner(path, function, [])
        self.conditions.append(f"{path}.__code__ is {self.constant(function.__code__)}")
        names = names_in(function.__code__)
        for at, (name, cell) in enumerate(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)):
            if _is_filled(cell):
                self._visit(f"{path}.__closure__[{at}].cell_contents", cell.cell_contents, bare=name in names.bare)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._visit(f"{path}.{name}", getattr(function, name))
        scope = function.__globals__
        if _is_library(scope.get("__name__")):
            return
        tables = [(self.constant(scope) if function is self._root else f"{path}.__globals__", scope, names.globals)]
        foreign = _foreign_package(function) not in (None, _foreign_package(self._root))
        if not foreign:
            tables.append((self.constant(sys.modules), sys.modules, names.modules))
        for table_path, table, used in tables:
            for name in used:
                if name not in table:
                    self.conditions.append(f"{name!r} not in {table_path}")
                elif not foreign or isinstance(table[name], _SETTINGS):
                    self._visit(f"{table_path}[{name!r}]", table[name], bare=name in names.bare)

    def _composite(self, path: str, value: Any, bare: bool) -> None:
        kind = type(value)
        parts: dict[str, Any] = {}
        if isinstance(value, tuple | list | deque):
            self.conditions.append(f"len({path}) == {len(value)}")
            parts = {f"[{at}]": item for at, item in enumerate(itertools.islice(value, MAX_GUARDS + 1))}
        elif isinstance(value, dict):
            self.conditions.append(f"tuple({path}) == {self.constant(tuple(value))}")
            parts = {f"[{self.constant(key)}]": item for key, item in itertools.islice(value.items(), MAX_GUARDS + 1)}
        elif isinstance(value, types.MethodType):
            parts = {".__func__": value.__func__, ".__self__": value.__self__}
        elif isinstance(value, functools.partial):
            parts = {".func": value.func, ".args": value.args, ".keywords": value.keywords}
        elif not hasattr(value, "__dict__") and not hasattr(kind, "__slots__"):
            self.conditions.append(f"{path} is {self.constant(value)}")
        self.conditions.append(f"type({path}) is {self.constant(kind)}")
        if kind not in (tuple, types.MethodType):  # Python shares or remakes these as it pleases
            # A lambda that reads `self.bias` does not depend on the whole model that `self(...)` would run.
            wanted = [*_OPERATORS * bare, *["__getattr__"] * (not isinstance(value, torch.nn.Module))]
            self._owners[id(value)] = _Owner(path, value, wanted)
        for suffix, part in parts.items():
            self._visit(path + suffix, part)

    def _attribute(self, owner: _Owner, name: str) -> None:
        path, value = owner.path, owner.value
        is_class = isinstance(value, type)
        own = {} if is_class else getattr(value, "__dict__", {})
        if not (name.isidentifier() and name.isascii()) or keyword.iskeyword(name) or name in _NOT_STATE:
            return
        if name in own:
            self._visit(f"{path}.{name}", own[name])
            return
        kind = value if is_class else type(value)
        held = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), _MISSING)
        if isinstance(value, types.FunctionType | types.ModuleType) or (name == "__init__" and not is_class):
            return
        if isinstance(held, types.MemberDescriptorType) or (held is _MISSING and isinstance(value, torch.nn.Module)):
            held = _MISSING if is_class else getattr(value, name, _MISSING)
        elif hasattr(type(held), "__get__"):
            # A method's code matters, but not the object that each look-up makes of it.
            suffix, code = next(
                ((f".{each}", getattr(held, each)) for each in _CODE if hasattr(held, each)), ("", held)
            )
            if isinstance(code, types.FunctionType) and _is_library(code.__module__):
                owner.wanted += names_in(code.__code__).attributes
            elif isinstance(code, types.FunctionType):
                self._visit(f"{self.constant(kind)}.{name}{suffix * (not isinstance(held, staticmethod))}", code)
            return
        if held is not _MISSING:
            self._visit(f"{path}.{name}", held)


def _is_filled(cell: types.CellType) -> bool:
    try:
        return cell.cell_contents is cell.cell_contents
    except ValueError:
        return False
