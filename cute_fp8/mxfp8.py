"""MXFP8 on Hopper, whose tensor cores take no scales.

Moving every 32 products to FP32 to scale them is three times slower than a BF16 product. So the left operand is
dequantized to BF16 first, and the kernel applies the right one's powers of two as it widens that one in registers.
"""

from collections.abc import Callable
from typing import Any

import torch

from codegen.analysis import PROMOTION_BLOCK
from cute_fp8 import devices, plans
from cute_fp8.dequantization import bind_dequantize
from cute_fp8.scaled_tensor import ScaledTensor


def bind_product(function: Callable[..., Any], left: Any, *rest: Any, k_axis: int = -2, **options: Any) -> plans.Plan:
    """`plans.bind` for a product. The ScaledTensors after `left` are its right operands, with K along `k_axis`."""
    rights = [x for x in rest if isinstance(x, ScaledTensor)]
    if not (rights and _is_microscaled(left, -1) and all(_is_microscaled(x, k_axis) for x in rights)):
        return plans.bind(function, left, *rest, **options)

    def bind(left: ScaledTensor, *rest: Any) -> plans.Plan:
        if devices.family(left.device) != "hopper":
            return plans.bind(function, left, *rest, **options)
        widen = bind_dequantize(left.data, left.scale, left.block, torch.bfloat16)
        steps = plans.deferred(lambda *args: plans.bind(function, *args, **options))
        return lambda left, *rest: steps[0](widen(left.data, left.scale)[0], *rest)

    if left.device.type == "meta":  # the next rehearsal may be for another GPU
        return lambda *args: bind(*args)(*args)
    return bind(left, *rest)


def _is_microscaled(x: Any, k_axis: int) -> bool:
    return (
        isinstance(x, ScaledTensor)
        and x.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
        and x.scale.dtype == torch.float8_e8m0fnu
        and 0 < x.block[k_axis] < PROMOTION_BLOCK
    )
