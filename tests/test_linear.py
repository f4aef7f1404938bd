"""`linear` and `gated_mlp`, against FP64 products of the values that `quantize` gives."""

import pytest
import torch
from reference import ACTIVATIONS, E8M0, assert_close, assert_product, real, relative_error, scaled

import cute_fp8 as cf

BF16 = torch.bfloat16
SUITS = [("tensor", "row"), ("row", "row"), ((128, 128), (1, 128)), ((1, 128), (1, 128))]


def activations(*shape, device="cpu", dtype=BF16):
    """Rows of very different sizes, so that the wrong scaling shows."""
    return (torch.randn(shape, device=device) * torch.rand(*shape[:-1], 1, device=device) * 4).to(dtype)


def mlp_weights(k, hidden, scaling, device, **options):
    shapes = [(hidden, k), (hidden, k), (k, hidden)]
    return [cf.quantize(torch.randn(shape, device=device) / shape[1] ** 0.5, scaling, **options) for shape in shapes]


def exact_mlp(x, gate, up, down, activation="silu"):
    return (ACTIVATIONS[activation](real(x) @ real(gate).T) * (real(x) @ real(up).T)) @ real(down).T


@pytest.mark.parametrize(("scaling", "input_scaling"), SUITS, ids=str)
@pytest.mark.parametrize("m", [3, 133])
def test_the_input_is_quantized_to_suit_the_weight(device, scaling, input_scaling, m):
    x, weight = activations(m, 400, device=device), scaled((288, 400), scaling, device)
    for _ in range(2):
        assert_product(cf.linear(x, weight), cf.quantize(x, input_scaling), weight.T)
        x = activations(m, 400, device=device)


def test_an_mxfp8_weight_gets_an_mxfp8_input():
    x, weight = activations(5, 100), scaled((24, 100), (1, 32), scale_dtype=E8M0)
    assert_product(cf.linear(x, weight), cf.quantize(x, (1, 32), scale_dtype=E8M0), weight.T)


def test_input_options(device):
    x, weight = activations(16, 256, device=device), scaled((128, 256), "tensor", device)
    assert_product(cf.linear(x, weight, input_scaling="tensor"), cf.quantize(x, "tensor"), weight.T)
    for value in (0.004, 0.5):  # the first saturates
        scale = torch.tensor([value], device=device)
        assert_product(cf.linear(x, weight, input_scale=scale), cf.quantize(x, "tensor", scale=scale), weight.T)


def test_power_of_two_input_scales():
    x, weight = activations(16, 256), scaled((128, 256), (128, 128))
    out = cf.linear(x, weight, input_scale_dtype=E8M0)
    assert_product(out, cf.quantize(x, (1, 128), scale_dtype=E8M0), weight.T)


@pytest.mark.parametrize("scaling", ["row", (128, 128)], ids=str)
@pytest.mark.parametrize("leading", [(), (1,), (2, 3), (3, 1), (2, 1, 3), (0,), (2, 0)], ids=str)
def test_leading_axes(device, scaling, leading):
    x, weight = activations(*leading, 256, device=device), scaled((136, 256), scaling, device)
    bias, residual = torch.randn(136, device=device).to(BF16), torch.randn(*leading, 136, device=device).to(BF16)
    out = cf.linear(x, weight, bias, activation="relu", residual=residual)
    assert out.shape == (*leading, 136)
    assert out.is_contiguous()
    rows = cf.quantize(x.view(-1, 256), dict(SUITS)[scaling])
    assert_product(out.view(-1, 136), rows, weight.T, bias, "relu", residual.view(-1, 136))


def test_strided_input_and_weight(device):
    x = activations(3, 5, 100, device=device).transpose(0, 1)[..., 1:]
    weight = scaled((99, 40), "column", device).T
    for _ in range(2):
        assert_product(cf.linear(x, weight).view(15, 40), cf.quantize(x.reshape(15, 99)), weight.T)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_the_output_has_the_input_dtype(device, dtype):
    x, weight = activations(16, 256, device=device, dtype=dtype), scaled((128, 256), "row", device)
    out = cf.linear(x, weight)
    assert out.dtype == dtype
    assert_product(out, cf.quantize(x), weight.T)
    with torch.autocast(device.type, dtype=BF16):
        assert cf.linear(x, weight).dtype == BF16
    assert cf.linear(x, weight).dtype == dtype


@pytest.mark.parametrize("scaling", ["row", (128, 128)], ids=str)
@pytest.mark.parametrize("leading", [(2, 3), (133,)], ids=str)
def test_gated_mlp(device, scaling, leading):
    x, weights = activations(*leading, 256, device=device), mlp_weights(256, 400, scaling, device)
    residual = torch.randn_like(x)
    out = cf.gated_mlp(x, *weights, residual=residual)
    assert (out.shape, out.dtype) == (x.shape, BF16)
    exact = exact_mlp(cf.quantize(x, dict(SUITS)[scaling]), *weights)
    errors = (real(out) - real(residual) - exact).norm(dim=-1)
    assert (errors <= 0.055 * exact.norm(dim=-1) + 2**-8 * real(residual).norm(dim=-1)).all()


@pytest.mark.parametrize(
    ("scaling", "scale_dtype"), [((1, 128), torch.float32), ((1, 128), E8M0), ("row", torch.float32)], ids=str
)
def test_the_hidden_values_are_quantized_by_the_one_formula(device, scaling, scale_dtype):
    """Small integers make the first products exact, and an identity matrix as `down` shows the hidden values."""

    def integers(*shape):
        return torch.randint(-2, 3, shape, device=device).float()

    def unscaled(values):
        like = cf.quantize(values, "row" if scaling == "row" else (128, 128))
        return cf.ScaledTensor(values.to(like.data.dtype), torch.ones_like(like.scale), like.scaling)

    x, gate, up = integers(70, 128), integers(328, 128), integers(328, 128)
    x[:, 0], gate[:, 0], up[:, 0] = 448, 0, 0  # makes the input's scale 1
    x[5, 1:] = 0
    weights = map(unscaled, (gate, up, torch.eye(328, device=device)))
    out = cf.gated_mlp(x, *weights, activation="relu", input_scale_dtype=scale_dtype)
    hidden = cf.quantize((x @ gate.T).relu() * (x @ up.T), scaling, scale_dtype=scale_dtype)
    assert torch.equal(out, real(hidden).float())


def test_gated_mlp_options():
    x, weights = activations(9, 96), mlp_weights(96, 200, "tensor", "cpu")
    exact = exact_mlp(x, *weights, "gelu_tanh")
    assert relative_error(cf.gated_mlp(x, *weights, activation="gelu_tanh", weight_only=True), exact) < 0.005
    scales = {"input_scale": torch.tensor(0.05), "hidden_scale": torch.tensor(0.5)}
    assert relative_error(cf.gated_mlp(x, *weights, activation="gelu_tanh", **scales), exact) < 0.08
    assert not cf.gated_mlp(x, *weights, hidden_scale=torch.tensor(1e30)).any()
    mx = mlp_weights(96, 200, (1, 32), "cpu", scale_dtype=E8M0)
    assert relative_error(cf.gated_mlp(x, *mx), exact_mlp(x, *mx)) < 0.08


@pytest.mark.parametrize("scaling", ["row", (128, 128)], ids=str)
@pytest.mark.parametrize("shape", [(0, 128, 128), (4, 128, 0)], ids=str)
def test_empty_gated_mlp(scaling, shape):
    m, k, hidden = shape
    weights = [scaled(size, scaling) for size in [(hidden, k), (hidden, k), (k, hidden)]]
    zeros = torch.zeros(m, k, dtype=torch.float64)
    assert_close(cf.gated_mlp(activations(m, k), *weights), zeros, zeros)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": activations(4, 33)}, ValueError, r"\(4, 33\).*\(16, 32\)"),
        ({"x": torch.ones(4, 32, dtype=torch.int32)}, TypeError, "int32"),
        ({"x": scaled((4, 32))}, TypeError, "ScaledTensor"),
        ({"weight": scaled((2, 16, 32))}, ValueError, r"\(N, K\)"),
        ({"weight": scaled((16, 32), None)}, TypeError, "ScaledTensor"),
        ({"weight": scaled((16, 32), "column")}, cf.BackendUnsupported, '"row"'),
        ({"bias": torch.ones(15)}, ValueError, "bias"),
        ({"input_scaling": "column"}, ValueError, "input_scaling"),
        ({"input_scaling": "row", "input_scale": torch.ones(1)}, ValueError, "input_scale"),
        ({"input_scale": torch.ones(4)}, ValueError, "input_scale"),
        ({"input_scale": torch.ones(1), "input_scale_dtype": E8M0}, ValueError, "input_scale_dtype"),
        ({"weight_only": True, "input_scaling": "row"}, ValueError, "weight_only"),
        ({"scaling": "tensor"}, ValueError, "scaling"),
        ({"grad_dtype": torch.float8_e5m2}, ValueError, "grad_dtype"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        cf.linear(**{"x": activations(4, 32), "weight": scaled((16, 32)), **options})


def test_gate_and_up_must_match():
    with pytest.raises(ValueError, match=r"\(16, 32\).*\(24, 32\)"):
        cf.gated_mlp(activations(4, 32), scaled((16, 32)), scaled((24, 32)), scaled((32, 16)))
