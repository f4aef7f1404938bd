"""`scaled_mm` takes the arguments of `torch._scaled_mm`."""

import pytest
import torch
from reference import E4M3, E5M2, E8M0, assert_close, assert_product, operands, poisoned, product

import cute_fp8 as cf

BF16 = torch.bfloat16
TENSOR, ROW = ("tensor", "tensor"), ("row", "row")
LAYOUTS = [TENSOR, ROW, ((1, 128), (128, 128)), ((1, 128), (1, 128)), ((128, 128), (1, 128))]


def spread(a, b):
    return a.data, b.data, a.scale, b.scale


def swizzled(scale):
    """Places each (row, K block) scale by the index formula of cuBLAS's tiled layout."""
    rows, blocks = scale.shape
    across = -(-blocks // 4)
    flat = torch.zeros(-(-rows // 128) * across * 512, dtype=torch.uint8, device=scale.device)
    r, c = torch.arange(rows, device=scale.device)[:, None], torch.arange(blocks, device=scale.device)
    flat[(r // 128 * across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = scale.view(torch.uint8)
    return flat.view(E8M0)


@pytest.mark.parametrize("scalings", LAYOUTS, ids=str)
def test_scale_layouts(device, scalings):
    a, b = operands(133, 288, 400, scalings, device)
    assert_product(cf.scaled_mm(*spread(a, b), out_dtype=BF16), a, b)


def test_swizzled_mxfp8_scales():
    a, b = operands(133, 288, 160, ((1, 32), (1, 32)), scale_dtype=E8M0)
    assert_product(cf.scaled_mm(a.data, b.data, swizzled(a.scale), swizzled(b.scale.T), out_dtype=BF16), a, b)


@pytest.mark.parametrize("scalings", [TENSOR, ROW], ids=str)
def test_agrees_with_torch(device, scalings):
    if device.type == "cpu" and scalings == ROW and torch.__version__ < "2.13":
        pytest.skip("this torch takes no row scales on the CPU")
    a, b = operands(64, 128, 256, scalings, device)
    bias = torch.randn(128, device=device).to(BF16)
    for function in (cf.scaled_mm, torch._scaled_mm):
        out = function(a.data, b.data, scale_a=a.scale, scale_b=b.scale, bias=bias, out_dtype=BF16)
        exact, size = product(a, b, bias)
        torch.testing.assert_close(out.double(), exact, rtol=2**-7, atol=float(size.max()) * 2**-9)


@pytest.mark.parametrize("dtype", [None, E5M2], ids=str)
def test_fp8_output_is_multiplied_by_scale_result(device, dtype):
    a, b = operands(64, 128, 256, TENSOR, device)
    out = cf.scaled_mm(*spread(a, b), scale_result=torch.tensor(0.3, device=device), out_dtype=dtype)
    assert out.dtype == (dtype or E4M3)
    exact, size = product(a, b)
    assert_close(out, exact * 0.3, size * 0.3)


def test_out_and_fast_accum(device):
    a, b = operands(256, 256, 512, ROW, device)
    out = poisoned((256, 256), device=device)
    assert cf.scaled_mm(*spread(a, b), None, None, BF16, True, out=out) is out
    assert_product(out, a, b)


def test_every_argument_takes_effect_or_raises():
    a, b = operands(8, 256, 256, TENSOR)
    with pytest.raises(ValueError, match=r"scale_result.*bfloat16"):
        cf.scaled_mm(*spread(a, b), scale_result=torch.tensor(2.0), out_dtype=BF16)
    with pytest.raises(ValueError, match=r"scale_result.*one element"):
        cf.scaled_mm(*spread(a, b), scale_result=torch.ones(256))
    with pytest.raises(ValueError, match="fast_accum"):
        cf.scaled_mm(*spread(*operands(8, 256, 256, LAYOUTS[2])), out_dtype=BF16, use_fast_accum=True)


def test_a_scale_of_no_known_shape_is_refused():
    a, b = operands(8, 256, 256, ROW)
    with pytest.raises(ValueError, match=r"scale_b.*\(256, 1\).*\(1, 256\)"):
        cf.scaled_mm(a.data, b.data, a.scale, b.scale.T, out_dtype=BF16)


def test_calls_that_share_their_shapes_do_not_share_a_plan():
    one = torch.ones(())
    a, b = operands(8, 256, 256, TENSOR)
    assert_product(cf.scaled_mm(a.data, b.data, one, one, out_dtype=BF16), a.data, b.data)
    for scalings, dtype in [(TENSOR, E4M3), (ROW, E4M3), (ROW, E5M2), (LAYOUTS[2], E4M3)] * 2:
        a, b = operands(8, 256, 256, scalings, dtypes=(dtype, E4M3))
        assert_product(cf.scaled_mm(*spread(a, b), out_dtype=BF16), a, b)
    with pytest.raises(TypeError, match=r"scale_a.*float"):
        cf.scaled_mm(a.data, b.data, 1.0, b.scale, out_dtype=BF16)
