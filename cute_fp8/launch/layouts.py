"""Where a launch's buffers lie, as the back end is told it, and which operands must be copied first."""

from collections.abc import Mapping

from codegen.ir import Buffer
from codegen.problem import Layout, Problem, Target, packed_along
from cute_fp8.conversion import k_major
from cute_fp8.dtypes import to_dtype
from cute_fp8.language.host import View
from cute_fp8.language.lowering import Launch
from mma_support import DType


def _layout(view: View, misalignment: Mapping[str, int], contiguous: int | None) -> Layout:
    """The stride of a dimension of size 1 means nothing, so it is chosen to suit lines along `contiguous`."""
    unit = 16 // view.dtype.itemsize
    reach = max((size * stride for size, stride in zip(view.shape, view.strides, strict=True) if size > 1), default=1)
    strides = tuple(
        stride if size > 1 else 1 if dim == contiguous else max(-(-reach // unit), 1) * unit
        for dim, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True))
    )
    return Layout(strides, (misalignment.get(view.root.variable, 0) + view.offset) % 16 == 0)


def _operands(launch: Launch) -> set[int]:
    return {buffer for node in launch.program.nodes if node.op == "dot" for buffer in node.attr}


def _layouts(launch: Launch, misalignment: Mapping[str, int]) -> list[Layout]:
    operands = _operands(launch)
    layouts = []
    for at, (buffer, view) in enumerate(zip(launch.program.buffers, launch.views, strict=True)):
        axes = [dim.axis for dim in buffer.dims]
        line = "k" if at in operands else "n"
        layouts.append(_layout(view, misalignment, axes.index(line) if line in axes else None))  # type: ignore[arg-type]
    return layouts


def _k_last(launch: Launch, at: int) -> list[int]:
    dims = launch.program.buffers[at].dims
    return sorted(range(len(dims)), key=lambda dim: "bmnk".index(dims[dim].axis))


def copied_operands(launch: Launch, misalignment: Mapping[str, int]) -> dict[int, View]:
    """The operands that bulk copies cannot read, by buffer, each as a (batch, rows, K) or (rows, K) view."""
    layouts = _layouts(launch, misalignment)
    copied = {}
    for at in sorted(_operands(launch)):
        view, order = launch.views[at], _k_last(launch, at)
        stored = launch.program.buffers[at]._replace(dtype=to_dtype(view.dtype))
        if 0 in view.shape or not packed_along("k", stored, layouts[at]):
            shape, strides = [view.shape[dim] for dim in order], [view.strides[dim] for dim in order]
            if len(order) == 3 and strides[0] == 0:  # all batches share one matrix
                shape[0] = 1
            copied[at] = view._replace(shape=tuple(shape), strides=tuple(strides))
    return copied


def problem(launch: Launch, misalignment: Mapping[str, int], target: Target, batch_invariant: bool) -> Problem:
    """The launch as the back end sees it, after those copies."""
    layouts = _layouts(launch, misalignment)
    for at, view in copied_operands(launch, misalignment).items():
        order = _k_last(launch, at)
        strides = list(k_major(view.shape, view.dtype).strides)
        if len(order) == 3 and view.shape[0] == 1:
            strides[0] = 0
        layouts[at] = Layout(tuple(strides[order.index(dim)] for dim in range(len(order))), aligned=True)
    in_elements = tuple(map(_in_elements, launch.program.buffers, layouts))
    return Problem(launch.program, launch.extents, in_elements, target, batch_invariant)


def _in_elements(buffer: Buffer, layout: Layout) -> Layout:
    """An INT4 operand has been laid out as bytes so far."""
    if buffer.dtype is not DType.I4:
        return layout
    strides = (1 if dim.axis == "k" else 2 * stride for dim, stride in zip(buffer.dims, layout.strides, strict=True))
    return layout._replace(strides=tuple(strides))
