"""Registers operators with torch at the least cost for each call."""

from collections.abc import Callable
from typing import Any

import torch


def bare_operator(name: str, function: Callable[..., Any], fake: Callable[..., Any], schema: str | None = None) -> Any:
    """An operator that writes no argument, for calls that autograd does not record.

    `torch.library.custom_op` would pass each call through Python twice more, which takes longer than our whole launch.
    """
    qualified = f"cute_fp8::{name}"
    schema = schema or torch.library.infer_schema(function, mutates_args=())
    torch.library.define(qualified, schema, tags=torch.Tag.pt2_compliant_tag)
    torch.library.impl(qualified, "default", function)
    torch.library.register_fake(qualified, fake)
    return getattr(torch.ops.cute_fp8, name).default
