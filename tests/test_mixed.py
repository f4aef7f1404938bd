"""16-bit activations by 8-bit weights, and MXFP8."""

import pytest
import torch
from reference import E4M3, E5M2, E8M0, assert_product, check_gemm, operands, real, scaled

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
