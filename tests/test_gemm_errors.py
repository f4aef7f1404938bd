"""Arguments that `gemm` refuses, and what it says."""

import pytest
import torch
from reference import E4M3, operands, poisoned, scaled

import cute_fp8 as cf


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bias": torch.ones(7)}, ValueError, r"bias.*\(7,\).*\(8, 16\)"),
        ({"bias": torch.ones(16, dtype=torch.int32)}, TypeError, "bias.*int32"),
        ({"bias": 1.0}, TypeError, "bias.*float"),
        ({"bias": torch.ones(16, device="meta")}, ValueError, "bias.*meta.*cpu"),
        ({"residual": torch.ones(2, 8, 16)}, ValueError, r"residual.*\(2, 8, 16\)"),
        ({"activation": "swish"}, ValueError, "swish.*silu"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype.*int8"),
        ({"out": poisoned((8, 15))}, ValueError, r"out.*\(8, 15\).*\(8, 16\)"),
        ({"out": poisoned((8, 16)), "out_dtype": torch.float32}, TypeError, "out.*bfloat16.*float32"),
        ({"out": poisoned((1, 16)).expand(8, 16)}, ValueError, "overlaps itself"),
        ({"out": poisoned((200,)).as_strided((8, 16), (4, 1))}, ValueError, "overlaps itself"),
        ({"config": {"tile_m": 64}}, TypeError, "config"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        cf.gemm(*operands(8, 16, 32), **options)


@pytest.mark.parametrize(
    ("a", "b", "error", "message"),
    [
        (scaled((8, 32)), scaled((16, 32)), ValueError, r"\(8, 32\).*\(16, 32\)"),
        (scaled((32,), None), scaled((16, 32)).T, ValueError, "two axes"),
        (scaled((2, 8, 32)), scaled((3, 16, 32)).T, ValueError, "batch"),
        (torch.ones(8, 32), scaled((16, 32)).T, cf.BackendUnsupported, "float32"),
        ([[1.0]], scaled((16, 32)).T, TypeError, "list"),
        (scaled((8, 32)), scaled((16, 32), None).to("meta").T, ValueError, "meta.*cpu"),
        (scaled((8, 32), "column"), scaled((16, 32)).T, cf.BackendUnsupported, 'position.*"row"'),
        (scaled((8, 32)), scaled((32, 16), "row"), cf.BackendUnsupported, 'position.*"column"'),
        (scaled((8, 32)), scaled((32, 256), (1, 128)), cf.BackendUnsupported, "position"),
        (torch.ones(8, 32).to(torch.float8_e4m3fnuz), scaled((16, 32)).T, cf.BackendUnsupported, "e4m3fnuz.*cast"),
    ],
)
def test_bad_operands(a, b, error, message):
    with pytest.raises(error, match=message):
        cf.gemm(a, b)


def test_fast_accum_with_block_scales_is_refused():
    with pytest.raises(ValueError, match="fast_accum"):
        cf.gemm(*operands(8, 128, 256, ((1, 128), (128, 128))), fast_accum=True)


def test_out_may_not_overlap_an_input_even_on_a_warm_call(device):
    a, b = operands(16, 16, 32, device=device)
    buffer = torch.zeros(3, 16, 16, dtype=torch.bfloat16, device=device)
    cf.gemm(a, b, residual=buffer[0], out=buffer[1])
    before = buffer.clone()
    with pytest.raises(ValueError, match="overlaps"):
        cf.gemm(a, b, residual=buffer[0], out=buffer.view(48, 16)[8:24])
    with pytest.raises(ValueError, match="overlaps"):
        cf.gemm(a, b, residual=buffer[1], out=buffer[1])
    with pytest.raises(ValueError, match="overlaps"):
        cf.gemm(buffer[1].view(E4M3), b, out=buffer[1])
    assert torch.equal(buffer, before)


def test_the_stated_scaling_decides():
    data = scaled((5120, 128), None)
    with pytest.raises(ValueError, match="5120"):
        cf.ScaledTensor(data, torch.ones(40, 1), "row")
    x, scale = scaled((4, 128), None), torch.rand(5120)
    flat, upright = (cf.gemm(x, cf.ScaledTensor(data, s, "row").T) for s in (scale, scale[:, None]))
    assert torch.equal(flat, upright)


@pytest.mark.gpu
def test_mixed_devices_are_refused():
    with pytest.raises(ValueError, match=r"cpu.*cuda"):
        cf.gemm(scaled((8, 32), device="cuda"), scaled((16, 32)).T)
