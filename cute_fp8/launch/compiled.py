"""Decorated kernels under `torch.compile`: each call becomes one operator, which makes the eager call at run time.

Dynamo traces `call`, which splits the arguments into a constant recipe and the leaves that the graph carries. The
operator's fake kernel runs the function with its tile loops skipped, which gives the outputs' symbolic sizes.
"""

import functools
import types
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.variables import ConstantVariable, NestedUserFunctionVariable, TupleVariable
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import TreeSpec, tree_flatten

from cute_fp8.decorator import KERNELS, Kernel
from cute_fp8.dequantization import flatten_form
from cute_fp8.language.host import View
from cute_fp8.language.loops import skipped_loops
from cute_fp8.launch.guards import names_in
from cute_fp8.ops import unflatten
from cute_fp8.registration import bare_operator
from cute_fp8.scaled_tensor import ScaledTensor
from mma_support import BackendUnsupported

_SIZE_OF_AN_UNKNOWN = 16  # stands in for a size that depends on data, while we learn which arguments are written


class _Site(NamedTuple):
    """A call in compiled code."""

    kernel: Kernel
    recipe: Any


class _Scopes:
    """Has the globals of the functions that calls pass, as attributes, which Dynamo can read and guard."""


_SITES: dict[str, _Site] = {}
_SCOPES = _Scopes()


def call(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    leaves: tuple[list[Any], ...] = ([], [], [])
    recipe = _take_apart((args, kwargs), *leaves)
    return _add_to_graph(_register(kernel.token, recipe), *leaves)


def _take_apart(value: Any, tensors: list[Any], ints: list[Any], floats: list[Any]) -> Any:
    def parts(values: Any) -> tuple[Any, ...]:
        return tuple([_take_apart(each, tensors, ints, floats) for each in values])

    if isinstance(value, torch.Tensor):
        tensors.append(value.detach() if value.requires_grad else value)
        return ("tensor",)
    if isinstance(value, (int, float)) and not isinstance(value, bool):
        (ints if isinstance(value, int) else floats).append(value)
        return ("int",) if isinstance(value, int) else ("float",)
    if isinstance(value, ScaledTensor):
        return "scaled", parts((value.data, value.scale, flatten_form(value.block, value.packing)))
    if isinstance(value, (tuple, list)):
        return "list" if isinstance(value, list) else "tuple", parts(value)
    if isinstance(value, dict):
        return "dict", parts(value.values()), tuple(value)
    if isinstance(value, types.FunctionType):
        cells, defaults, keyword_defaults, scope, names = _inside(value)
        captured = {name: getattr(_SCOPES, scope)[name] for name in names}
        return "function", parts((cells, defaults, keyword_defaults, captured)), value.__code__, scope
    return "constant", (), value


def _inside(function: Any) -> Any:
    """A function's closure and defaults, the name of its globals in `_SCOPES`, and those that are tensors or floats."""
    state = scope = names = None
    comptime(_look_inside)
    if state is None:
        state = (
            [cell.cell_contents for cell in function.__closure__ or ()],
            function.__defaults__,
            function.__kwdefaults__,
        )
    return *state, scope, names


def _look_inside(context: Any) -> None:
    """Sets the variables of `_inside`. Dynamo hides the state of a lambda that the compiled code itself makes."""
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    variables, constant = frame.symbolic_locals, ConstantVariable.create
    function = variables["function"].realize()
    scope = function.get_globals()
    setattr(_SCOPES, f"at_{id(scope)}", scope)
    variables["scope"] = constant(f"at_{id(scope)}")
    used = names_in(function.get_code()).globals
    variables["names"] = constant(tuple(name for name in used if isinstance(scope.get(name), torch.Tensor | float)))
    if isinstance(function, NestedUserFunctionVariable):
        cells = [frame.output.side_effects.load_cell(cell) for cell in getattr(function.closure, "items", ())]
        defaults = [constant(None) if each is None else each for each in (function.defaults, function.kwdefaults)]
        variables["state"] = TupleVariable([TupleVariable(cells), *defaults])


def _put_together(recipe: Any, leaves: dict[str, Iterator[Any]]) -> Any:
    kind, *rest = recipe
    if not rest:
        return next(leaves[kind])
    parts = [_put_together(each, leaves) for each in rest[0]]
    match kind:
        case "scaled":
            return unflatten(*parts)
        case "dict":
            return dict(zip(rest[1], parts, strict=True))
        case "function":
            cells, defaults, keyword_defaults, captured = parts
            scope = getattr(_SCOPES, rest[2])
            closure = tuple(map(types.CellType, cells))
            function = types.FunctionType(rest[1], scope | captured if captured else scope, None, defaults, closure)
            function.__kwdefaults__ = keyword_defaults
            return function
        case "constant":
            return rest[1]
    return parts if kind == "list" else tuple(parts)


def _arguments(site: _Site, tensors: Any, ints: Any, floats: Any) -> Any:
    return _put_together(site.recipe, {"tensor": iter(tensors), "int": iter(ints), "float": iter(floats)})


@torch.compiler.assume_constant_result
def _register(token: str, recipe: Any) -> str:
    """The name is new in each process: a cached graph would not notice that the function's outputs had changed."""
    name = uuid.uuid4().hex
    _SITES[name] = _Site(KERNELS[token], recipe)
    return name


def _example(number: Any) -> Any:
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return number
    return _SIZE_OF_AN_UNKNOWN if number.node.hint is None else number.node.hint


def _effects(site: _Site, tensors: Any, ints: Any, floats: Any) -> tuple[list[int], list[int | None], TreeSpec]:
    """Which tensors the call writes; and for each result, which tensor it is, or -1 if it is new, or None."""
    layouts = [([*map(_example, each.shape)], [*map(_example, each.stride())], each.dtype) for each in tensors]
    with _disable_current_modes(), unset_fake_temporarily():
        twins = [torch.empty_strided(size, stride, dtype=dtype, device="meta") for size, stride, dtype in layouts]
        binding = site.kernel.trace(*_arguments(site, twins, map(_example, ints), map(_example, floats)))
    places = {id(twin): at for at, twin in enumerate(twins)}
    given = {root: places.get(id(binding.tensors[name])) for name, root in binding.given.items()}
    for root, place in given.items():
        if place is None:
            raise BackendUnsupported(
                f"torch.compile cannot see the captured tensor `{root.name}`; pass it as an argument"
            )
    leaves, structure = tree_flatten(binding.result, is_leaf=lambda item: isinstance(item, View))
    for leaf in leaves:
        if leaf is not None and not (isinstance(leaf, View) and (leaf.root not in given or leaf.is_root())):
            raise BackendUnsupported("under torch.compile a kernel can return only new tensors and its own arguments")
    results = [leaf and given.get(leaf.root, -1) for leaf in leaves]
    return sorted(places[id(tensor)] for tensor in binding.written()), results, structure


@torch.compiler.allow_in_graph
def _add_to_graph(name: str, tensors: list[torch.Tensor], ints: list[int], floats: list[float]) -> Any:
    written, results, structure = _effects(_SITES[name], tensors, ints, floats)
    new = [at for at, place in enumerate(results) if place == -1]
    read = [tensor for at, tensor in enumerate(tensors) if at not in written]
    operator = _operator(len(new), bool(written))
    made = operator(name, read, [tensors[at] for at in written], written, new, ints, floats)
    outputs = iter([made] if len(new) == 1 else made or ())
    return structure.unflatten([at if at is None else next(outputs) if at < 0 else tensors[at] for at in results])


def _run(fake: bool, name: str, read: Any, written: Any, places: Any, new: Any, ints: Any, floats: Any) -> Any:
    site, tensors = _SITES[name], list(read)
    for place, tensor in zip(places, written, strict=True):
        tensors.insert(place, tensor)
    args, kwargs = _arguments(site, tensors, ints, floats)
    if fake:
        with skipped_loops():
            result = site.kernel.function(*args, **kwargs)
    else:
        result = site.kernel(*args, **kwargs)
    leaves = [result] if isinstance(result, torch.Tensor) else tree_flatten(result)[0]
    outputs, storages = [], set()
    for at in new:  # an operator's outputs may not share memory
        storage = leaves[at].untyped_storage()._cdata
        outputs.append(leaves[at].clone() if storage in storages or leaves[at].storage_offset() else leaves[at])
        storages.add(storage)
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


@functools.cache
def _operator(outputs: int, mutates: bool) -> Callable[..., Any]:
    """There is one for each number of outputs, because an operator that writes an argument cannot return a list."""
    schema = (
        f"(str site, Tensor[] read, Tensor{'(a!)' * mutates}[] written, int[] places, int[] made, SymInt[] ints, "
        f"float[] floats) -> ({', '.join(['Tensor'] * outputs)})"
    )
    real, fake = (lambda *args: _run(False, *args)), (lambda *args: _run(True, *args))
    if outputs and not mutates:
        return bare_operator(f"kernel_{outputs}", real, fake, schema)
    name = f"cute_fp8::kernel_{outputs}{'_in_place' * mutates}"
    operator = torch.library.custom_op(name, real, mutates_args=["written"] * mutates, schema=schema)
    operator.register_fake(fake)
    return operator
