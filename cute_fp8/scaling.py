"""Which elements share a scale, and the shape that the scales then have."""

import operator
from typing import Literal

import torch

from codegen.formats.passes import Shape, View, block_counts, block_view
from codegen.formats.tiling import Block
from cute_fp8.conversion import as_matrix, require_tensor

Scaling = Literal["tensor", "row", "column"] | tuple[int, int]

SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu)
_BLOCKS = {"tensor": (0, 0), "row": (1, 0), "column": (0, 1)}


def check_scaling(scaling: object, axes: int = 2) -> Scaling:
    """`scaling` in its one spelling, if it suits a tensor with that many axes."""
    checked: Scaling
    if isinstance(scaling, str) and scaling in _BLOCKS:
        checked = scaling  # type: ignore[assignment]
    elif isinstance(scaling, (tuple, list)) and len(scaling) == 2 and _is_side(scaling[0]) and _is_side(scaling[1]):
        # Under torch.compile a side may be a symbol, which would stall its solver; `index` makes it a constant.
        checked = (operator.index(scaling[0]), operator.index(scaling[1]))
    else:
        raise ValueError(f'scaling must be "tensor", "row", "column" or a block such as (1, 128), not {scaling!r}')
    if axes < 2 and checked != "tensor":
        raise ValueError(f"{checked!r} scaling speaks of the last two axes, but the tensor has {axes}")
    return checked


def _is_side(side: object) -> bool:
    return isinstance(side, int) and not isinstance(side, bool) and 0 < side < 2**31


def block_of(scaling: Scaling) -> Block:
    """The rows and columns that share a scale, with 0 for a whole axis."""
    return _BLOCKS[scaling] if isinstance(scaling, str) else scaling


def transposed(scaling: Scaling) -> Scaling:
    if isinstance(scaling, str):
        return "column" if scaling == "row" else "row" if scaling == "column" else scaling
    return scaling[1], scaling[0]


def check_scale(scale: torch.Tensor, shape: Shape, device: torch.device, scaling: Scaling) -> torch.Tensor:
    """A view of `scale` with one element for each block of each matrix, or with no axes if it is one for all."""
    require_tensor("scale", scale)
    if scale.dtype not in SCALE_DTYPES:
        hint = "; for E8M0 bits pass scale.view(torch.float8_e8m0fnu)" if scale.dtype == torch.uint8 else ""
        raise TypeError(f"a scale must be float32, bfloat16, float16 or float8_e8m0fnu, not {scale.dtype}{hint}")
    if scale.device != device:
        raise ValueError(f"the scale is on {scale.device}, but its data is on {device}")
    if scaling == "tensor" and scale.numel() == 1:
        return scale.reshape(()) if scale.dim() else scale
    given, needed = tuple(scale.shape), block_counts(as_matrix(shape, 1), block_of(scaling))
    if len(shape) >= 2:
        if given == needed:
            return scale
        if scaling == "tensor" and given == needed[:-2]:
            return scale[..., None, None]
        if len(given) == 2 and given == needed[-2:] and scaling != "tensor":
            return scale.expand(needed)
        if scaling in ("row", "column"):
            axis = -1 if scaling == "row" else -2
            vector = (*needed[:-2], needed[-3 - axis])
            if given == vector or given == vector[-1:]:
                return scale.unsqueeze(axis).expand(needed)
        if len(given) == len(needed) and given[-2:] == needed[-2:] and all(size == 1 for size in given[:-2]):
            return scale.expand(needed)
    wanted = "one element" if scaling == "tensor" else f"shape {needed}"
    raise ValueError(f"{scaling!r} scaling of shape {tuple(shape)} needs a scale of {wanted}, not shape {given}")


def spread(scale: torch.Tensor, shape: Shape, block: Block) -> torch.Tensor:
    """Repeats each block's value so that it broadcasts against the elements."""
    for axis, side in zip((-2, -1), block, strict=True):
        if side > 1:
            scale = scale.index_select(axis, torch.arange(shape[axis], device=scale.device) // side)
    return scale


def scale_view(slot: int, strides: Shape, axes: int, block: Block) -> View:
    """How a kernel indexes a scale that `check_scale` has shaped."""
    return block_view(slot, strides or (0,) * max(axes, 2), block)
