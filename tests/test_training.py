"""Gradients through `linear` and `gated_mlp`, and their refusal elsewhere."""

import pytest
import torch
import torch.nn.functional as F
from reference import E4M3, E5M2, assert_close, assert_product, operands, real, relative_error, scaled

import cute_fp8 as cf

BF16 = torch.bfloat16


def leaves(*shapes, device="cpu", dtype=BF16):
    return [(torch.randn(shape, device=device) / 4).to(dtype).requires_grad_() for shape in shapes]


def exact_gradients(function, tensors, upstream):
    copies = [real(tensor).requires_grad_() for tensor in tensors]
    return torch.autograd.grad(function(*copies), copies, real(upstream))


@pytest.mark.parametrize(
    ("scaling", "lines", "grad_dtype"),
    [("tensor", "tensor", E5M2), ("row", "row", E4M3), ((128, 128), (1, 128), E4M3)],
    ids=str,
)
def test_all_three_products_are_fp8(device, scaling, lines, grad_dtype):
    x, weight, bias = leaves((2, 75, 272), (136, 272), (136,), device=device)
    out = cf.linear(x, weight, bias, scaling=scaling, grad_dtype=grad_dtype)
    upstream = torch.randn_like(out)
    out.backward(upstream)

    rows, w, g = x.detach().view(150, 272), weight.detach(), upstream.view(150, 136)
    assert_product(out.view(150, 136), cf.quantize(rows, lines), cf.quantize(w, scaling).T, bias)
    assert_product(x.grad.view(150, 272), cf.quantize(g, lines, dtype=grad_dtype), cf.quantize(w.T, scaling).T)
    assert_product(weight.grad, cf.quantize(g.T, lines, dtype=grad_dtype), cf.quantize(rows.T, lines).T)
    assert_close(bias.grad, real(g).sum(0), real(g).abs().sum(0))
    with torch.no_grad():
        assert torch.equal(cf.linear(x, weight, bias, scaling=scaling), out)


def test_autocast_keeps_fp32_master_gradients(device):
    tensors = leaves((64, 128), (96, 128), (96,), device=device, dtype=torch.float32)
    with torch.autocast(device.type, dtype=BF16):
        out = cf.linear(*tensors)
    assert out.dtype == BF16
    upstream = torch.randn_like(out)
    out.backward(upstream)
    for tensor, exact in zip(tensors, exact_gradients(F.linear, tensors, upstream), strict=True):
        assert tensor.grad.dtype == torch.float32
        assert relative_error(tensor.grad, exact) < 0.05


@pytest.mark.parametrize("weight_only", [False, True])
@pytest.mark.parametrize("scaling", ["tensor", "row", (128, 128), (1, 32)], ids=str)
def test_a_frozen_weight_passes_gradients_on(scaling, weight_only):
    x, bias, residual = leaves((3, 5, 160), (136,), (3, 5, 136))
    weight = scaled((136, 160), scaling)
    out = cf.linear(x, weight, bias, residual=residual, weight_only=weight_only)
    upstream = torch.randn_like(out)
    out.backward(upstream)
    assert_product(x.grad, upstream, real(weight).to(BF16))
    assert relative_error(bias.grad, real(upstream).sum((0, 1))) < 0.005
    assert torch.equal(residual.grad, upstream)


@pytest.mark.parametrize("trained", range(4))
def test_each_input_alone_gets_its_gradient(trained):
    tensors = [
        tensor.requires_grad_(i == trained) for i, tensor in enumerate(leaves((40, 64), (48, 64), (48,), (40, 48)))
    ]
    out = cf.linear(*tensors[:3], activation="gelu", residual=tensors[3])
    out.sum().backward()
    exact = exact_gradients(lambda x, w, b, r: F.gelu(F.linear(x, w, b)) + r, tensors, torch.ones_like(out))
    assert relative_error(tensors[trained].grad, exact[trained]) < 0.06


def test_a_warm_call_notices_that_gradients_are_wanted():
    (x,), weight = leaves((4, 32)), scaled((16, 32))
    with torch.no_grad():
        assert not cf.linear(x, weight).requires_grad
    assert not cf.linear(x.detach(), weight).requires_grad
    assert cf.linear(x, weight).requires_grad


def test_a_result_can_be_updated_in_place():
    x, weight = leaves((2, 3, 32), (16, 32))
    out, seen = cf.linear(x, weight), []
    out.register_hook(seen.append)
    out.mul_(2).sum().backward()
    assert torch.equal(*seen, torch.full_like(out, 2))


def test_gated_mlp_trains():
    tensors = leaves((40, 128), (160, 128), (160, 128), (128, 160))
    out = cf.gated_mlp(*tensors, scaling=(128, 128))
    upstream = torch.randn_like(out)
    out.backward(upstream)
    exact = exact_gradients(lambda x, g, u, d: (F.silu(x @ g.T) * (x @ u.T)) @ d.T, tensors, upstream)
    for tensor, gradient in zip(tensors, exact, strict=True):
        assert relative_error(tensor.grad, gradient) < 0.09


def test_an_empty_batch_gives_zero_gradients():
    x, weight = leaves((0, 32), (16, 32))
    cf.linear(x, weight).sum().backward()
    assert torch.equal(weight.grad, torch.zeros_like(weight))


def test_no_gradient_is_dropped_silently():
    (bias,), (a, b) = leaves((16,)), operands(8, 16, 32)
    offs, experts = torch.tensor([8], dtype=torch.int32), scaled((1, 16, 32)).T
    for out in (
        cf.gemm(a, b, bias=bias),
        cf.scaled_mm(a.data, b.data, a.scale, b.scale, bias, out_dtype=BF16),
        cf.grouped_gemm(a, experts, offs, bias=bias[None]),
    ):
        with pytest.raises(RuntimeError, match="no gradient"):
            out.sum().backward()
    with pytest.raises(RuntimeError, match="no gradient"):
        cf.gemm(a, b, bias=bias, out=torch.empty(8, 16, dtype=BF16))
    with pytest.raises(RuntimeError, match="no gradient"):
        cf.linear(torch.ones(8, 32), b.T, input_scale=torch.ones(1, requires_grad=True))
    with pytest.raises(RuntimeError, match="no gradient"):
        cf.linear(torch.ones(8, 32), cf.ScaledTensor(b.T.data, torch.ones(16, 1, requires_grad=True), "row"))
