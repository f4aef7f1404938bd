"""Tensor parallelism and FSDP2 on two gloo processes, against the unsharded results."""

import copy
import datetime
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from models import MLP
from reference import real, relative_error
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import cute_fp8 as cf


def block(hidden=256, bias=False, **options):
    return cf.convert(nn.Sequential(MLP(128, hidden, bias)), progress=False, **options)


def parallel(model, mesh):
    plan = {"0.gate_proj": ColwiseParallel(), "0.up_proj": ColwiseParallel(), "0.down_proj": RowwiseParallel()}
    return parallelize_module(copy.deepcopy(model), mesh, plan, src_data_rank=None)  # gloo cannot scatter FP8


def assert_near(out, expected, tolerance):
    out = out.full_tensor() if isinstance(out, DTensor) else out
    assert relative_error(out, real(expected)) <= tolerance


def assert_same_gradients(sharded, model, x, tolerance):
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    for module, given in zip((sharded, model), inputs, strict=True):
        module(given).square().sum().backward()
    for ours, theirs in zip([inputs[0], *sharded.parameters()], [inputs[1], *model.parameters()], strict=True):
        assert_near(ours.grad, theirs.grad, tolerance)


@torch.no_grad()
def tensor_parallel_inference(mesh):
    x = torch.randn(2, 3, 128)
    for scaling, bias in itertools.product(["tensor", "row", (128, 128), (1, 32)], [False, True]):
        model = block(scaling=scaling, bias=bias)
        sharded = parallel(model, mesh)
        # Each rank finds the scale of its own part of a row, but whole blocks are the same as on one.
        assert_near(sharded(x), model(x), 0.05 if isinstance(scaling, str) else 1e-5)
        for name in ("up_proj", "down_proj"):
            split = scaling != "tensor" and (name, scaling) != ("down_proj", "row")
            scale, whole = getattr(sharded[0], name).weight_scale, getattr(model[0], name).weight_scale
            assert scale.to_local().numel() * (1 + split) == whole.numel()
        assert torch.equal(sharded.float()(x), sharded(x))
    for scaling in ("row", (128, 128)):  # shards of 192 end inside a block
        model = block(384, scaling=scaling, weight_only=True).bfloat16()
        assert_near(parallel(model, mesh)(x.bfloat16()), model(x.bfloat16()), 0.01)
    with pytest.raises((ValueError, RuntimeError), match=r"int4|floating point"):  # older torch shards no integers
        parallel(block(dtype=torch.int4, weight_only=True), mesh)
    with pytest.raises(ValueError, match="multiples of 32"):
        parallel(block(144, scaling=(128, 128)), mesh)


@torch.no_grad()
def scales_come_from_the_rank_that_weights_do(mesh):
    for source in (0, 1):
        layers = [cf.nn.Linear(32, 64).quantize_() for _ in range(2)]
        layer, expected = layers[mesh.get_rank()], layers[source].weight_scale
        codes = distribute_tensor(layer.weight.view(torch.uint8), mesh, [Shard(0)], src_data_rank=source)
        layer.weight = nn.Parameter(codes.view(layer.weight.dtype), requires_grad=False)
        assert torch.equal(layer.weight_scale.full_tensor(), expected)


def tensor_parallel_training(mesh):
    for bias in (False, True):
        model = block(scaling=(128, 128), bias=bias, training=True)
        assert_same_gradients(parallel(model, mesh), model, torch.randn(8, 128), 2e-3)


@torch.no_grad()
def fully_sharded_inference(mesh):
    x = torch.randn(3, 128).bfloat16()
    for scaling, dtype in itertools.product(["row", (128, 128)], [None, torch.bfloat16]):
        # gloo has no FP8 type. With a norm among them, FSDP gathers the parameters as bytes.
        model = block(scaling=scaling).append(nn.RMSNorm(128, dtype=torch.bfloat16))
        sharded = copy.deepcopy(model)
        fully_shard(sharded, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype), reshard_after_forward=True)
        assert sharded[0].up_proj.weight.to_local().shape == (128, 128)
        for _ in range(2):
            assert torch.equal(sharded(x), model(x))


def fully_sharded_training(mesh):
    model = block(training=True)
    sharded = copy.deepcopy(model)
    for module in (sharded[0], sharded):
        fully_shard(module, mesh=mesh)
    assert_same_gradients(sharded, model, torch.randn(8, 128), 1e-6)


def work(rank, rendezvous):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2, timeout=timeout)
    mesh = init_device_mesh("cpu", (2,))
    tensor_parallel_inference(mesh)
    scales_come_from_the_rank_that_weights_do(mesh)
    tensor_parallel_training(mesh)
    fully_sharded_inference(mesh)
    fully_sharded_training(mesh)
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # gloo's threads can abort a process while Python shuts down


def test_two_processes(tmp_path, monkeypatch):
    """One test, because starting the processes takes longer than all their checks."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(work, ((tmp_path / "rendezvous").as_uri(),), nprocs=2)
