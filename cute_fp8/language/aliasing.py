"""Whether strided views share memory."""

import functools
from types import SimpleNamespace

import numpy as np

from cute_fp8.language.host import View

_Geometry = tuple[int, tuple[int, ...], tuple[int, ...]]  # bytes in an element, shape, strides


def span(view: View) -> int:
    """The bytes from a view's first element to the end of its last."""
    if 0 in view.shape:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
    return (last + 1) * view.dtype.itemsize


def overlaps_itself(view: View) -> bool:
    """Whether some dimension fails to step over all those with smaller strides."""
    reach = 0
    for stride, size in sorted(zip(view.strides, view.shape, strict=True)):
        if size > 1 and stride <= reach:
            return 0 not in view.shape
        reach += (size - 1) * stride
    return False


def overlap(first: View, second: View, distance: int) -> bool:
    """Whether two views share a byte, if the second starts `distance` bytes after the first."""
    if not (span(first) and span(second) and -span(second) < distance < span(first)):
        return False
    return _interleaved_overlap(
        *((view.dtype.itemsize, view.shape, view.strides) for view in (first, second)), distance
    )


@functools.lru_cache(maxsize=1024)
def _interleaved_overlap(first: _Geometry, second: _Geometry, distance: int) -> bool:
    """Asks numpy's solver, which tells column ranges of one matrix apart. It never reads the made-up addresses."""

    def array(address: int, itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
        layout = {"shape": shape, "strides": tuple(stride * itemsize for stride in strides), "typestr": f"|V{itemsize}"}
        return np.asarray(SimpleNamespace(__array_interface__={"version": 3, "data": (address, True), **layout}))

    return np.may_share_memory(array(2**56, *first), array(2**56 + distance, *second), max_work=100_000)  # type: ignore[arg-type]
