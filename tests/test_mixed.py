"""16-bit activations by 8-bit weights, and MXFP8."""

import pytest
import torch
import torch.nn.functional as F
from reference import (
    E4M3,
    E5M2,
    E8M0,
    assert_product,
    check_gemm,
    operands,
    real,
    relative_error,
    scaled,
    sources,
)

import cute_fp8 as cf

BF16, FP16 = torch.bfloat16, torch.float16
MX = ((1, 32), (1, 32))


@pytest.mark.parametrize("weight_dtype", [E4M3, E5M2, torch.int8, torch.uint8], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_mixed_pairs(device, dtype, weight_dtype):
    check_gemm(*operands(19, 282, 1368, (None, "row"), device, (dtype, weight_dtype)))


@pytest.mark.parametrize("m", [1, 300])
@pytest.mark.parametrize("scaling", ["tensor", (128, 128), (1, 128)], ids=str)
def test_weight_scalings(device, scaling, m):
    a, b = operands(m, 282, 400, (None, scaling), device, (BF16, E4M3))
    check_gemm(a, b, bias=torch.randn(282, device=device), activation="silu")


@pytest.mark.parametrize("dtype", [E4M3, E5M2, torch.int8, torch.uint8], ids=str)
def test_every_finite_code_is_upcast_exactly(device, dtype):
    codes = torch.arange(256, device=device).to(torch.uint8).view(dtype)
    finite = codes.view(torch.uint8).where(real(codes).isfinite(), 0).view(dtype).view(16, 16)
    out = cf.gemm(torch.eye(16, dtype=BF16, device=device), finite.T, out_dtype=torch.float32)
    assert torch.equal(real(out), real(finite).T)


@pytest.mark.parametrize("shape", [(1, 128, 32), (19, 282, 1368), (300, 256, 416)], ids=str)
def test_mxfp8(device, shape):
    check_gemm(*operands(*shape, MX, device, scale_dtype=E8M0))


def mx(shape, device, dtype=E4M3):
    return scaled(shape, (1, 32), device, dtype, E8M0)


def test_mxfp8_with_batches_groups_and_a_transposed_left_operand(device):
    a, b = mx((2, 19, 203), device, E5M2), mx((2, 130, 203), device).T
    check_gemm(a, b)
    rows = cf.ScaledTensor(a.data[0].T.contiguous().T, a.scale[0], a.scaling)
    out = cf.grouped_gemm(rows, b, torch.tensor([7, 19], dtype=torch.int32, device=device))
    assert_product(out[:7], real(rows)[:7], real(b)[0])
    assert_product(out[7:], real(rows)[7:], real(b)[1])


@pytest.mark.parametrize("shape", [(0, 8, 64), (8, 8, 0)], ids=str)
def test_empty_mxfp8(device, shape):
    check_gemm(*operands(*shape, MX, device, scale_dtype=E8M0))


def test_mxfp8_layers(device):
    x, gate, up = torch.randn(2, 9, 203, device=device).to(BF16), mx((130, 203), device), mx((130, 203), device)
    down, quantized = mx((203, 130), device), cf.quantize(x, (1, 32), scale_dtype=E8M0)
    assert quantized.scale.is_contiguous()
    for _ in range(2):
        assert_product(cf.linear(x, gate), quantized, gate.T)
    hidden = F.silu(real(quantized) @ real(gate).T) * (real(quantized) @ real(up).T)
    assert relative_error(cf.gated_mlp(x, gate, up, down), hidden @ real(down).T) < 0.04


def test_only_hopper_widens_the_left_operand_of_mxfp8():
    a, w, experts = mx((128, 512), "meta"), mx((512, 512), "meta"), mx((2, 512, 512), "meta")
    x, offs = torch.empty(128, 512, dtype=BF16, device="meta"), torch.empty(2, dtype=torch.int32, device="meta")
    calls = [
        (cf.gemm, a, w.T),
        (cf.scaled_mm, a.data, w.data.T, a.scale.flatten(), w.scale.flatten()),
        (cf.grouped_gemm, a, experts.T, offs),
        (cf.linear, x, w),
        (cf.gated_mlp, x, w, w, w),
    ]
    for call in calls:
        products = [source for source in sources(*call) if "PLAN" in source]
        assert products and all("powers=" in source for source in products)
        assert not any("fp8_multiply" in source for source in sources(*call, arch="sm_120a"))


@pytest.mark.parametrize("scaling", ["row", (128, 128)], ids=str)
def test_weight_only_linear(device, scaling):
    x, weight = torch.randn(2, 9, 400, device=device).to(BF16), scaled((288, 400), scaling, device)
    out = cf.linear(x, weight, weight_only=True)
    assert out.dtype == BF16
    assert_product(out, x, weight.T)


def test_an_integer_weight_needs_weight_only():
    with pytest.raises(cf.BackendUnsupported, match="weight_only"):
        cf.linear(torch.ones(4, 32, dtype=BF16), scaled((16, 32), dtype=torch.int8))


def test_weight_only_needs_a_16_bit_input():
    with pytest.raises(cf.BackendUnsupported, match="float32"):
        cf.linear(torch.ones(4, 32), scaled((16, 32)), weight_only=True)
