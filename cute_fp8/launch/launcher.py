"""Writes a trace's steps as straight-line Python: the allocations, and one call for each launch."""

import ctypes
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves

from codegen import backend, cache
from codegen.config import Config
from codegen.problem import Problem
from cute_fp8 import devices
from cute_fp8.casting import k_major_copy
from cute_fp8.conversion import k_major
from cute_fp8.language.aliasing import overlap, span
from cute_fp8.language.checks import Hazard
from cute_fp8.language.errors import invalid, unsupported
from cute_fp8.language.floats import FloatArgument
from cute_fp8.language.host import Allocate, Call, View
from cute_fp8.language.interpreter import interpret
from cute_fp8.language.lowering import Launch
from cute_fp8.language.values import Proxy
from cute_fp8.launch import layouts
from cute_fp8.limits import MAX_EXTENT, MAX_STRIDE_BYTES
from cute_fp8.overlap import capturing, launch_in_graph
from mma_support import BackendUnsupported

if TYPE_CHECKING:
    from cute_fp8.launch.binding import Binding


class Writer:
    """The lines that follow the guards. A root's tensor is in its `variable`, and its address in `p_<variable>`."""

    def __init__(self, binding: "Binding", tuned: Mapping[Problem, Config]) -> None:
        self.binding, self.tuned = binding, tuned
        self.constant = binding.guards.constant
        for launch in binding.launches:
            _check_devices(launch)
        on_gpu = [launch.device for launch in binding.launches if launch.device.type == "cuda"]
        self.gpu = on_gpu[0] if on_gpu else None
        if len(set(on_gpu)) > 1:
            raise invalid("all of a kernel's loops must run on one GPU", binding.launches[-1].line)

    def addresses(self) -> list[str]:
        return [f"p_{variable} = {variable}.data_ptr()" for variable in self.binding.given]

    def define(self, parameters: str, head: list[str]) -> Callable[..., Any]:
        lines = list(head)
        again: list[Callable[..., Any]] = []
        if self.gpu is not None:
            call = f"{self.constant(_on_device)}({self.gpu.index}, {self.constant(again)}[0])({parameters})"
            lines.append(f"if {self.constant(devices.current_device)}() != {self.gpu.index}: return {call}")
        for launch in self.binding.launches:  # before any step, so that a refused call changes nothing
            lines += self._overlap_checks(launch)
        for step in self.binding.host.steps:
            write: Any = {Allocate: self._allocate, Call: self._call, Launch: self._launch}[type(step)]
            lines += write(step)
        again.append(self.constant.define(parameters, [*lines, f"return {self._expression(self.binding.result)}"]))
        return again[0]

    def _tensor(self, view: View) -> str:
        if view.is_root():
            return view.root.variable
        return f"{self.constant(_view_of)}({view.root.variable}, *{self.constant(view[1:])})"

    def _expression(self, tree: Any) -> str:
        """Rebuilds a nest of containers that holds views, float arguments and constants."""
        if isinstance(tree, View):
            return self._tensor(tree)
        if type(tree) is FloatArgument:
            return tree.expression
        if type(tree) is tuple:
            return f"({''.join(self._expression(item) + ', ' for item in tree)})"
        leaves, structure = tree_flatten(tree, is_leaf=lambda item: isinstance(item, View))
        if not structure.is_leaf():
            return f"{self.constant(structure.unflatten)}({self._expression(tuple(leaves))})"
        if isinstance(tree, Proxy):
            raise BackendUnsupported("a kernel cannot return a tile; store it in a tensor, and return that")
        if hasattr(tree, "__dict__") or hasattr(type(tree), "__slots__"):
            if callable(tree) or isinstance(tree, int | float | str | tuple):
                return self.constant(tree)
            return self._object(tree)
        return self.constant(tree)

    def _object(self, value: Any) -> str:
        """A result such as a `ScaledTensor`: a new instance, whose attributes are rebuilt."""
        slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()) if name[:2] != "__"]
        state = {name: getattr(value, name) for name in (*getattr(value, "__dict__", ()), *slots)}
        items = self._expression(tuple(self.binding.host.views(state).items()))
        return f"{self.constant(_instance)}({self.constant(type(value))}, {items})"

    def _allocate(self, step: Allocate) -> list[str]:
        root, _, dtype, shape, strides = step.view
        arguments = ", ".join(map(self.constant, (shape, strides, dtype)))
        if root.device == self.gpu:
            return [f"{root.variable} = {self.constant(devices.empty_strided_cuda)}({arguments})"]
        return [f"{root.variable} = {self.constant(devices.empty_strided)}({arguments}, {self.constant(root.device)})"]

    def _call(self, step: Call) -> list[str]:
        function, args, kwargs = self.constant(step.function), step.args, step.kwargs
        lines = [f"results = {function}(*{self._expression(tuple(args))}, **{self._expression(kwargs)})"]
        for at, view in enumerate(step.made):
            if view is not None:
                traced = self.constant((view.shape, view.strides, view.dtype, view.root.device))
                lines.append(f"{view.root.variable} = {self.constant(_as_traced)}(results, {at}, *{traced})")
        return lines

    def _overlap_checks(self, launch: Launch) -> list[str]:
        lines = []
        for hazard in launch.hazards if launch.device.type != "meta" else ():
            written, other = launch.views[hazard.written], launch.views[hazard.other]
            if written.root is not other.root:
                distance = f"p_{other.root.variable} - p_{written.root.variable}"
                apart = written.offset - other.offset
                low, high = self.constant(apart - span(other)), self.constant(apart + span(written))
                check = self.constant(functools.partial(check_overlap, launch, hazard))
                lines.append(f"if {low} < {distance} < {high}: {check}({distance})")
        return lines

    def _launch(self, launch: Launch) -> list[str]:
        program, extents, device = launch.program, launch.extents, launch.device
        options = self.binding.options
        if 0 in (extents.m, extents.n) or (extents.b == 0 and program.offsets is None):
            return []
        numbers = list(map(self._expression, launch.numbers))
        # With no groups there is only the zeroing of the rows past the last one.
        if device.type != "meta" and (options.backend == "reference" or device.type == "cpu" or extents.b == 0):
            run = self.constant(functools.partial(interpret, program, extents, exact=options.batch_invariant))
            return [f"{run}({self._expression(launch.views)}, [{', '.join(numbers)}])"]
        if device.type not in ("cuda", "meta"):
            raise unsupported(f'kernels run on CUDA or the CPU; for {device}, pass backend="reference"', launch.line)

        copied = layouts.copied_operands(launch, self.binding.misalignment)
        lines = [f"copy{at} = {self._copy(view)}" for at, view in copied.items()]
        if device.type == "meta":
            rehearsed = options.backend == "cute" and extents.b > 0
            problem = self.binding.problem(launch, devices.named_target("sm_90a"))
            source_for = self.constant(lambda gpu: specialize(problem._replace(target=gpu), options.config).source)
            return [*lines, f"{self.constant(devices.rehearse)}({source_for})"] if rehearsed else []

        problem = self.binding.problem(launch, devices.target(device))
        launchable = specialize(problem, self.tuned.get(problem, options.config), launch)
        entry = cache.load(launchable.source, problem.target.arch)
        addresses = [
            f"copy{at}.data_ptr()" if at in copied else self._address(view) for at, view in enumerate(launch.views)
        ]
        tensors = [f"copy{at}" if at in copied else view.root.variable for at, view in enumerate(launch.views)]
        written = [tensors[store.buffer] for store in program.stores]
        weights = [tensors[at] for at in sorted(program.weights())]
        if launchable.workspace:
            shape = self.constant(((launchable.workspace,), (1,), torch.uint8))
            lines.append(f"workspace = {self.constant(devices.empty_strided_cuda)}(*{shape})")
        arguments = [*addresses, *numbers, "workspace.data_ptr()" if launchable.workspace else "0"]
        return [*lines, *self._gpu_call(entry, launchable.words, arguments, written, weights)]

    def _copy(self, view: View) -> str:
        if view.shape[-1]:
            return f"{self.constant(k_major_copy)}({self._tensor(view)})"
        # With K = 0 there is nothing to copy, but an empty tensor has no address, and the kernel needs one.
        spare = k_major((*view.shape[:-1], 16 // view.dtype.itemsize), view.dtype)
        return f"{self.constant(spare.empty)}({self.constant(view.root.device)})"

    def _address(self, view: View) -> str:
        start = f"p_{view.root.variable}" if view.root.given else f"{view.root.variable}.data_ptr()"
        return f"{start} + {self.constant(view.offset)}" if view.offset else start

    def _gpu_call(
        self, entry: Any, words: tuple[int, ...], arguments: list[str], written: list[str], weights: list[str]
    ) -> list[str]:
        """Every launch of a decorated kernel on a GPU is one of these two lines."""
        assert self.gpu is not None
        array = (ctypes.c_int64 * len(words))(*words)
        self.constant(array)  # keeps it alive
        kernel, stream = self.constant(entry), f"{self.constant(devices.raw_stream)}({self.gpu.index})"
        values = ", ".join([self.constant(ctypes.addressof(array)), *arguments])
        in_graph = f"{kernel}, [{values}], {stream}, [{', '.join(written)}], [{', '.join(weights)}]"
        return [
            f"if {self.constant(capturing)}(): {self.constant(launch_in_graph)}({in_graph})",
            f"else: {kernel}({values}, 0, {stream})",
        ]


def specialize(problem: Problem, config: Config, launch: Launch | None = None) -> backend.Launchable:
    """The back end's kernel for a problem, or its refusal with the line of the user's loop."""
    try:
        return _within_limits(problem, backend.specialize(problem, config))
    except BackendUnsupported as error:
        if launch is None:
            raise
        raise unsupported(str(error), launch.line) from None


def _within_limits(problem: Problem, launchable: backend.Launchable) -> backend.Launchable:
    (batches, m, n, _), config, program = problem.extents, launchable.config, problem.program
    rows, columns = (config.tile_m or 1) * (config.cluster_m or 1), (config.tile_n or 1) * (config.cluster_n or 1)
    tiles = (batches if program.offsets is None else 1) * -(-m // rows) * -(-n // columns)
    if tiles > MAX_EXTENT:
        raise BackendUnsupported(f"a launch has at most {MAX_EXTENT} tiles, and this one needs {tiles}; split the call")
    for buffer, layout in zip(program.buffers, problem.layouts, strict=True):
        if (stride := max(layout.strides, default=0) * buffer.dtype.bits // 8) > MAX_STRIDE_BYTES:
            raise BackendUnsupported(f"`{buffer.name}` has a stride of {stride} bytes, but strides must be below 2^40")
    return launchable


def _check_devices(launch: Launch) -> None:
    first = launch.views[0].root
    for view in launch.views:
        if view.root.device != first.device:
            raise invalid(
                f"`{first.name}` is on {first.device} and `{view.root.name}` is on {view.root.device}; "
                "a kernel's tensors must be on one device",
                launch.line,
            )


def _on_device(index: int, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.cuda.device(index):
            return function(*args, **kwargs)

    return call


def _view_of(root: torch.Tensor, offset: int, dtype: torch.dtype, shape: Any, strides: Any) -> torch.Tensor:
    start = (root.storage_offset() * root.element_size() + offset) // dtype.itemsize
    if dtype is root.dtype:
        return (root.detach() if root.requires_grad else root).as_strided(shape, strides, start)
    return root.new_empty(0, dtype=dtype).set_(root.untyped_storage(), start, shape, strides)


def _as_traced(results: Any, at: int, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """A replayed call's result. Torch does not promise the strides that its twin had, and autocast changes types."""
    result = results if isinstance(results, torch.Tensor) else tree_leaves(results)[at]
    if result.stride() == strides and result.dtype is dtype and result.device == device and not result.storage_offset():
        return result
    return torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(result)


def _instance(kind: type, state: Any) -> Any:
    instance: Any = object.__new__(kind)
    for name, value in state:
        object.__setattr__(instance, name, value)
    return instance


def check_overlap(launch: Launch, hazard: Hazard, distance_of_roots: int) -> None:
    written, other = launch.views[hazard.written], launch.views[hazard.other]
    distance = distance_of_roots + other.offset - written.offset
    if not (hazard.may_coincide and distance == 0) and overlap(written, other, distance):
        raise invalid(
            f"`{written.root.name}` is written, and overlaps `{other.root.name}`, which other tiles read or write; "
            "only an elementwise update such as `out[i, j] = out[i, j] + ...` can be in place. Use a separate output",
            hazard.line,
        )
