"""Determinism, graphs, streams, threads, memory and the number of compiles."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from reference import E4M3, assert_product, operands, scale_shape, scaled, sources

import cute_fp8 as cf
from cute_fp8 import devices, plans

BF16 = torch.bfloat16
TENSOR, ROW, BLOCK = ("tensor", "tensor"), ("row", "row"), ((1, 128), (128, 128))
ROW_AND_BLOCK = pytest.mark.parametrize("scalings", [ROW, BLOCK], ids=str)


def first_rows(a, m):
    return cf.ScaledTensor(a.data[:m], a.scale[:m], a.scaling)


def empty(shape, scaling):
    data = torch.empty(shape, dtype=E4M3, device="meta")
    return cf.ScaledTensor(data, torch.empty(scale_shape(shape, scaling), device="meta"), scaling)


def refill(x):
    fresh = scaled(x.shape, x.scaling, x.data.device)
    x.data.copy_(fresh.data)
    x.scale.copy_(fresh.scale)


@ROW_AND_BLOCK
def test_the_same_call_gives_the_same_bits(device, scalings):
    a, b = operands(16, 256, 4096, scalings, device)
    outs = torch.stack([cf.gemm(a, b, out_dtype=torch.float32) for _ in range(1000 if device.type == "cuda" else 3)])
    assert (outs == outs[0]).all()


@ROW_AND_BLOCK
def test_batch_invariant_rows_keep_their_bits_at_any_m(device, scalings):
    a, b = operands(4096, 256, 2048, scalings, device)
    one, some, many = (
        cf.gemm(first_rows(a, m), b, out_dtype=torch.float32, batch_invariant=True) for m in (1, 33, 4096)
    )
    assert torch.equal(one, many[:1])
    assert torch.equal(some, many[:33])


@pytest.mark.gpu
@ROW_AND_BLOCK
def test_a_graph_replays_on_new_values_after_a_larger_call(scalings):
    (a, b), x = operands(16, 256, 4096, scalings, "cuda"), torch.randn(16, 4096, device="cuda").to(BF16)
    cf.gemm(a, b), cf.linear(x, b.T)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        product, layer = cf.gemm(a, b), cf.linear(x, b.T)
    cf.gemm(*operands(2048, 256, 4096, scalings, "cuda"))
    for _ in range(2):
        refill(a), refill(b), x.normal_()
        graph.replay()
        assert_product(product, a, b)
        assert_product(layer, cf.quantize(x, scalings[0]), b)


@pytest.mark.gpu
def test_split_k_on_two_streams():
    split = 4 if devices.family(torch.device("cuda")) == "hopper" else 1
    work = [(torch.cuda.Stream(), *operands(16, 256, 4096, ROW, "cuda"), []) for _ in range(2)]
    torch.cuda.synchronize()
    for _ in range(200):
        for stream, a, b, outs in work:
            with torch.cuda.stream(stream):
                outs.append(cf.gemm(a, b, config=cf.Config(split_k=split)))
    torch.cuda.synchronize()
    for _, a, b, outs in work:
        assert_product(outs[0], a, b)
        assert (torch.stack(outs) == outs[0]).all()


@pytest.mark.gpu
@ROW_AND_BLOCK
def test_overlapped_launches_never_read_stale_operands(scalings):
    inputs = [[torch.randn(rows, 4096, device="cuda").to(BF16) for rows in (16, 4096)] for _ in range(3)]

    def step(x, w):
        product = cf.gemm(cf.quantize(x, scalings[0]), cf.quantize(w, scalings[1]).T)
        return product, cf.linear(x, cf.quantize(w * 2, scalings[1]))

    expected = []
    for x, w in inputs:
        expected.append(step(x, w))
        assert_product(expected[-1][0], cf.quantize(x, scalings[0]), cf.quantize(w, scalings[1]).T)
        assert_product(expected[-1][1], cf.quantize(x, scalings[0]), cf.quantize(w * 2, scalings[1]).T)
    for i, outs in enumerate([step(*inputs[i % 3]) for i in range(1000)]):
        assert all(map(torch.equal, outs, expected[i % 3]))


def test_eight_new_threads_at_once(device):
    pairs = [operands(20 + i // 2, 128, 256, ROW, device) for i in range(8)]
    with ThreadPoolExecutor(8) as pool:
        for pair, out in zip(pairs, pool.map(lambda pair: cf.gemm(*pair), pairs), strict=True):
            assert_product(out, *pair)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_call_follows_its_tensors_device():
    (a, b), x = operands(16, 128, 256, ROW, "cuda:1"), torch.randn(16, 256, device="cuda:1")
    assert_product(cf.gemm(a, b), a, b)
    assert_product(cf.linear(x, b.T), cf.quantize(x), b)
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@ROW_AND_BLOCK
@pytest.mark.parametrize(("m", "k"), [(16, 4096), (2048, 4096), (16, 1368)])
def test_no_device_memory_beyond_the_output(scalings, m, k):
    a, w = (cf.quantize(torch.randn(r, k, device="cuda"), s) for r, s in zip((m, 256), scalings, strict=True))
    cf.gemm(a, w.T)
    torch.cuda.reset_peak_memory_stats()
    out = cf.gemm(a, w.T)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert out.untyped_storage().nbytes() == m * 256 * 2


@pytest.mark.parametrize("scalings", [TENSOR, ROW, BLOCK], ids=str)
def test_every_m_shares_a_handful_of_kernels(scalings):
    b = empty((4096, 4096), scalings[1]).T
    with devices.rehearsal(devices.named_target("sm_90a")) as found:
        for m in {round(2 ** (step / 10)) for step in range(141)}:
            cf.gemm(empty((m, 4096), scalings[0]), b)
    assert 1 <= len(found) <= 12


@pytest.mark.parametrize("options", [{"fast_accum": True}, {"config": cf.Config(split_k=4)}], ids=str)
def test_options_reach_the_kernel(options):
    a, b = empty((4096, 4096), "row"), empty((4096, 4096), "row").T
    assert sources(cf.gemm, a, b, **options) != sources(cf.gemm, a, b)


def test_gemm_scaled_mm_and_linear_share_their_kernel():
    x, weight = torch.empty(16, 1, 4096, dtype=BF16, device="meta"), empty((4096, 4096), (128, 128))
    a, b = cf.quantize(x[:, 0], (1, 128)), weight.T
    (source,) = sources(cf.gemm, a, b)
    assert sources(cf.scaled_mm, a.data, b.data, a.scale, b.scale, out_dtype=BF16) == {source}
    assert source in sources(cf.linear, x, weight)


def test_a_block_scaled_mlp_is_three_kernels():
    gate, down = empty((14336, 4096), (128, 128)), empty((4096, 14336), (128, 128))
    assert len(sources(cf.gated_mlp, torch.empty(16, 4096, dtype=BF16, device="meta"), gate, gate, down)) == 3


def test_the_plans_are_bounded(monkeypatch):
    monkeypatch.setattr(plans, "LIMIT", 4)
    for m in range(1, 10):
        a, b = operands(m, 24, 40)
        assert_product(cf.gemm(a, b), a, b)
    assert len(plans.known) <= 4
