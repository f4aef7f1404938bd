"""Decides how far a kernel may run ahead of the kernels before it.

A GEMM that loads its weights before its predecessor has finished is wrong if that predecessor writes them. Only while
a CUDA graph is captured can the predecessor be known for sure, so only then is a kernel launched `early`:

- a GEMM, if its predecessor is ours and no kernel that may still be running writes its weights;
- a conversion that follows one of our GEMMs. It lets its own successor start at once, so that GEMM may still be
  running too.

Otherwise our kernels let the next one start only after all before them have finished.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

capturing: Callable[[], bool] = getattr(torch._C, "_cuda_isCurrentStreamCapturing", bool)  # absent in CPU builds


class _Launched(NamedTuple):
    frontier: tuple[int, ...]  # of the capture, right after the launch
    is_gemm: bool
    unfinished: list[range]  # the bytes that may still be written when the next kernel starts


_last: dict[int, _Launched] = {}  # for each stream


def _frontier(stream: int) -> tuple[int, ...]:
    """The capture, and the nodes on which its next kernel will depend."""
    from cuda.bindings import driver

    error, _, capture, _, nodes, *_ = driver.cuStreamGetCaptureInfo(driver.CUstream(stream))
    return () if error != driver.CUresult.CUDA_SUCCESS else (int(capture), *map(int, nodes))


def _bytes(tensor: torch.Tensor) -> range:
    storage = tensor.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def launch_in_graph(
    entry: Any,
    arguments: Sequence[Any],
    stream: int,
    written: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor] | None = None,
) -> None:
    """Calls `entry(*arguments, early, stream)`. A kernel with `weights` is a GEMM, and any other a conversion."""
    last, frontier = _last.get(stream), _frontier(stream)
    unfinished = list(map(_bytes, written))
    if last is None or not frontier or last.frontier != frontier:
        early = False
    elif weights is None:
        early = last.is_gemm
        unfinished += last.unfinished if early else []
    else:
        early = all(a.stop <= b.start or b.stop <= a.start for a in map(_bytes, weights) for b in last.unfinished)
    entry(*arguments, int(early), stream)
    _last[stream] = _Launched(_frontier(stream), weights is not None, unfinished)
