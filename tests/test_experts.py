"""`grouped_gemm` against one FP64 product for each group."""

import pytest
import torch
from reference import assert_grouped, experts, poisoned, scaled

import cute_fp8 as cf

ROW, BLOCK = ("row", "row"), ((1, 128), (128, 128))


@pytest.mark.parametrize("scalings", [ROW, BLOCK], ids=str)
@pytest.mark.parametrize(
    ("sizes", "tail"),
    [((162, 0, 2577, 446, 0, 83), 0), ((0, 0, 0), 5), ((0, 0), 0), ((3, 1, 0, 7), 200), ((4,) * 70, 0), ((130,), 1)],
    ids=["uneven", "all empty", "no rows", "tail", "many small", "one"],
)
def test_group_sizes(device, scalings, sizes, tail):
    a, b, offs = experts(sizes, scalings, device, tail=tail)
    out = poisoned((a.shape[0], 136), device=device)
    assert cf.grouped_gemm(a, b, offs, out=out) is out
    assert_grouped(out, a, b, offs)


def test_each_expert_has_its_own_bias(device):
    a, b, offs = experts((40, 0, 90), ("tensor", "tensor"), device, tail=3, n=130, k=100)
    bias = torch.randn(3, 130, device=device)
    out = cf.grouped_gemm(a, b, offs, bias=bias, activation="gelu", out_dtype=torch.float32)
    assert_grouped(out, a, b, offs, bias, "gelu")


def test_column_major_out_with_groups_that_start_anywhere(device):
    a, b, offs = experts((3, 130, 27), ROW, device)
    out = cf.grouped_gemm(a, b, offs, out=poisoned((136, 160), device=device).T)
    assert_grouped(out, a, b, offs)


def test_weight_only_experts(device):
    a, b, offs = experts((5, 0, 9), (None, "row"), device, dtype=torch.bfloat16)
    assert_grouped(cf.grouped_gemm(a, b, offs), a, b, offs)


@pytest.mark.gpu
def test_a_graph_replays_with_new_offsets():
    a, b, offs = experts((162, 0, 300, 83), BLOCK, "cuda")
    cf.grouped_gemm(a, b, offs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = cf.grouped_gemm(a, b, offs)
    offs.copy_(torch.tensor([0, 400, 401, 500]))
    graph.replay()
    assert_grouped(out, a, b, offs)


def test_bad_arguments():
    a, b, offs = experts((4, 4), ROW, "cpu")
    with pytest.raises(TypeError, match=r"offs.*int32"):
        cf.grouped_gemm(a, b, offs.long())
    with pytest.raises(ValueError, match=r"offs.*\(1,\).*\(2,\)"):
        cf.grouped_gemm(a, b, offs[:1])
    with pytest.raises(ValueError, match=r"\(G, K, N\)"):
        cf.grouped_gemm(a, scaled((136, 272)).T, offs)
