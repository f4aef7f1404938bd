"""Tensor parallelism: each rank multiplies its own shards, and DTensor does the communication."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from cute_fp8.scaled_tensor import ScaledTensor
from cute_fp8.scaling import Scaling

_SHORTEST_BLOCK = 32  # along K


def shard_scale(whole: ScaledTensor, weight: Any) -> tuple[DTensor, Scaling]:
    """The scales and the scaling of `weight`, which holds the codes of `whole` as a DTensor.

    Where a shard ends inside a block, the blocks are cut into smaller ones that repeat its scale, so no value changes.
    """
    mesh, block, scaling, scale = weight.device_mesh, list(whole.block), whole.scaling, torch.atleast_1d(whole.scale)
    if whole.packing is not None and any(placement.is_shard(1) for placement in weight.placements):
        raise ValueError("int4 weights are packed along K, so they cannot be split along it; use 8-bit weights there")
    bits = scale.view(torch.uint8) if scale.itemsize == 1 else scale  # collectives do not know E8M0
    placements: list[Any] = []
    for ranks, placement in zip(mesh.shape, weight.placements, strict=True):
        if not (placement.is_shard() and block[placement.dim]):
            placements.append(Replicate())
            continue
        axis, size = placement.dim, weight.shape[placement.dim]
        share = -(-size // ranks)
        side = math.gcd(block[axis], share) if ranks > 1 else block[axis]
        if (axis == 1 and side % _SHORTEST_BLOCK) or placement in placements:
            raise ValueError(
                f"a weight of shape {tuple(weight.shape)} with {scaling} blocks cannot be "
                f"placed as {weight.placements} on {tuple(mesh.shape)} ranks: split each axis once, "
                f'and K into multiples of {_SHORTEST_BLOCK}, or use "row" scaling'
            )
        bits = bits.repeat_interleave(block[axis] // side, axis).narrow(axis, 0, -(-size // side))
        block[axis] = side
        placements.append(placement)
    sharded = distribute_tensor(bits.contiguous(), mesh, placements, src_data_rank=_source(whole.data, weight))
    return sharded.view(scale.dtype), scaling if isinstance(scaling, str) else (block[0], block[1])  # type: ignore[return-value]


def _source(codes: Tensor, weight: Any) -> int | None:
    """The rank that the shards came from, or None if each kept its own. The scales must come from the same place."""
    mesh = weight.device_mesh
    if mesh.ndim > 1 or codes.is_meta:
        return 0
    own = distribute_tensor(codes.view(torch.uint8), mesh, weight.placements, src_data_rank=None).to_local()
    kept = [False] * mesh.size()
    dist.all_gather_object(kept, torch.equal(own, weight.to_local().view(torch.uint8)), mesh.get_group())
    return None if all(kept) else kept.index(True) if any(kept) else 0


def product(local_product: Callable[..., Tensor], x: Any, weight: Any, bias: Any, *scales: Any) -> Tensor:
    """`local_product(x, weight, bias, *scales)` on each rank's shards, as a DTensor."""
    if not isinstance(x, DTensor):
        raise TypeError(
            "the layer's weight is a DTensor, but its input is not; shard it with parallelize_module, "
            "or call the module that was given to fully_shard"
        )
    mesh, last = weight.device_mesh, x.dim() - 1
    inputs, input_gradients, outputs = zip(*[_roles(placement, last) for placement in weight.placements], strict=True)
    summed = any(placement.is_partial() for placement in outputs)  # then the bias must be added once, not on each rank
    out = local_product(
        x.redistribute(mesh, inputs).to_local(grad_placements=input_gradients),
        weight.to_local(),
        None if bias is None or summed else bias.to_local(),
        *[None if scale is None else scale.to_local() for scale in scales],
    )
    shape = torch.Size((*x.shape[:-1], weight.shape[0]))
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    out = DTensor.from_local(out, mesh, outputs, shape=shape, stride=strides)
    return out + bias.to(out.dtype) if summed and bias is not None else out


def _roles(weight: Any, last: int) -> tuple[Any, Any, Any]:
    """The placements of the input, its gradient and the output, along a mesh axis that places the weight so."""
    if weight.is_shard(0):
        return Replicate(), Partial(), Shard(last)
    if weight.is_shard(1):
        return Shard(last), Shard(last), Partial()
    if weight.is_replicate():
        return Replicate(), Replicate(), Replicate()
    raise ValueError(f"a weight must be sharded or replicated, not {weight}")
