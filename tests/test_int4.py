"""Packed INT4 weights: making them, carrying them about, and multiplying by them."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from reference import (
    assert_close,
    assert_product,
    block_of,
    check_gemm,
    codes,
    operands,
    product,
    real,
    relative_error,
    scaled,
    sources,
)

import cute_fp8 as cf
import cute_fp8.language as cl
from cute_fp8 import devices

BF16, FP16, INT4 = torch.bfloat16, torch.float16, torch.int4
GROUP = (1, 128)


def pair(m, n, k, device, scaling=GROUP, dtype=BF16):
    return operands(m, n, k, (None, scaling), device, (dtype, INT4))


@cf.kernel
def grouped_scales(x, w):
    out = torch.empty([x.size(0), w.shape[0]], device=x.device)
    weight = cl.int4(w.data, x.size(1)).T
    for i, j in cl.tile(out.size()):
        acc = cl.zeros([i, j])
        for k in cl.tile(weight.size(0), block_size=128):
            acc = acc + cl.dot(x[i, k], weight[k, j].to(x.dtype)) * w.scale[j, k.id][None, :]
        out[i, j] = acc
    return out


def test_the_bytes_are_as_documented(device):
    x = torch.tensor([[1.0, -2, 7, -7, 3]], device=device)
    q = cf.quantize(x, dtype=INT4)
    assert (q.shape, q.dtype, q.data.dtype, q.data.tolist()) == ((1, 5), INT4, torch.uint8, [[0xE1, 0x97, 0x03]])
    saturated = cf.quantize(x, "tensor", dtype=INT4, scale=0.5)
    assert codes(saturated).tolist() == [[2, -4, 7, -8, 6]]


@pytest.mark.parametrize(
    ("shape", "scaling", "dtype", "transposed"),
    [
        ((70, 512), GROUP, BF16, False),
        ((2, 35, 333), GROUP, BF16, False),
        ((133, 301), (1, 32), BF16, True),
        ((5, 130), (1, 64), torch.float32, False),
        ((19, 77), "row", FP16, False),
        ((77, 19), "column", BF16, False),
        ((3, 64), "tensor", BF16, False),
        ((9, 1), "tensor", BF16, False),
        ((0, 7), "row", BF16, False),
    ],
    ids=str,
)
def test_quantize_and_dequantize(device, shape, scaling, dtype, transposed):
    x = torch.randn(shape).to(dtype)
    x = x.mT.contiguous().mT if transposed else x
    q = cf.quantize(x.to(device), scaling, dtype=INT4)
    assert q.shape == shape and q.data.stride(-2 if scaling == "column" else -1) == 1
    on_cpu = q.to("cpu")
    scale = real(cf.ScaledTensor(torch.ones(shape, dtype=torch.int8), on_cpu.scale, scaling))
    assert torch.equal(codes(on_cpu), (x.float() * scale.float().reciprocal()).round().double())
    if x.numel():
        rows, columns = block_of(scaling, *shape[-2:])
        largest = x[..., :rows, -1 - (shape[-1] - 1) % columns :].double().abs().amax((-2, -1))
        torch.testing.assert_close(scale[..., 0, -1], largest / 7, rtol=1e-6, atol=0)
    assert torch.equal(q.dequantize(), real(q).float())
    assert torch.equal(q.T.dequantize(BF16), real(q).float().bfloat16().mT)


def test_quantize_with_transpose(device):
    x = torch.randn(45, 131, device=device).to(BF16)
    for made, source in zip(cf.quantize_with_transpose(x, (1, 32), dtype=INT4), (x, x.T), strict=True):
        assert torch.equal(real(made), real(cf.quantize(source, (1, 32), dtype=INT4)))


def test_copies_keep_the_packing(device):
    w = scaled((6, 131), GROUP, device, INT4).T
    file = io.BytesIO()
    torch.save(w, file)
    file.seek(0)
    for made in (pickle.loads(pickle.dumps(w)), copy.deepcopy(w), torch.load(file), w.to("cpu").to(device), w.T.T):
        assert (made.shape, made.dtype) == ((131, 6), INT4)
        assert torch.equal(real(made), real(w))
    assert w.to("meta").shape == (131, 6)


@pytest.mark.parametrize("shape", [(1, 256, 1024), (19, 282, 1367), (300, 130, 416), (3, 5, 1), (3, 5, 0)], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_gemm(device, dtype, shape):
    check_gemm(*pair(*shape, device, dtype=dtype))


@pytest.mark.parametrize("scaling", ["tensor", "row", (1, 32), (1, 64)], ids=str)
def test_scalings(device, scaling):
    check_gemm(*pair(16, 282, 417, device, scaling), bias=torch.randn(282, device=device), activation="silu")


def test_every_code_is_upcast_exactly(device):
    data = torch.arange(256, device=device).to(torch.uint8).view(16, 16)
    w = cf.ScaledTensor.from_int4(data, torch.ones((), device=device), "tensor")
    out = cf.gemm(torch.eye(32, dtype=BF16, device=device), w.T, out_dtype=torch.float32)
    assert torch.equal(real(out), real(w).T)


def test_the_sides_may_be_exchanged(device):
    x, w = pair(16, 130, 257, device)
    check_gemm(w.T, x.T)


def test_bytes_in_any_layout(device):
    x, w = pair(16, 64, 256, device)
    shifted = F.pad(w.T.data, (1, 15))[:, 1:-15].T
    for data in (w.data.contiguous(), shifted, w.data.view(torch.int8)):
        wrapped = cf.ScaledTensor.from_int4(data, w.scale, w.scaling, dim=0)
        assert_product(cf.gemm(x, wrapped), x, w)
        assert torch.equal(wrapped.dequantize(), real(w).float())


def test_batches_and_groups(device):
    x, w = scaled((3, 16, 257), None, device, BF16), scaled((3, 130, 257), GROUP, device, INT4).T
    check_gemm(x, w)
    out = cf.grouped_gemm(x.view(48, 257), w, torch.tensor([5, 5, 40], dtype=torch.int32, device=device))
    rows, weights = real(x).view(48, 257), real(w)
    assert_product(out[:5], rows[:5], weights[0])
    assert_product(out[5:40], rows[5:40], weights[2])
    assert not out[40:].any()


def test_layers(device):
    x = torch.randn(2, 8, 257, device=device).to(BF16)
    gate, up, down = (
        cf.quantize(torch.randn(shape, device=device) / 16, GROUP, dtype=INT4)
        for shape in [(131, 257), (131, 257), (257, 131)]
    )
    assert_product(cf.linear(x, gate, weight_only=True), x, gate.T)
    hidden = F.silu(real(x) @ real(gate).T) * (real(x) @ real(up).T)
    exact, size = product(hidden, down.T)
    out = cf.gated_mlp(x, gate, up, down, weight_only=True)
    assert ((real(out) - exact).abs() <= size / 64).all() and relative_error(out, exact) < 0.01


def test_the_decorator(device):
    for k in (384, 383, 384):
        x, w = pair(16, 130, k, device)
        assert_product(grouped_scales(x, w.T), x, w)


def test_a_part_of_k(device):
    @cf.kernel
    def tail(x, w):
        out = torch.empty([x.size(0), w.size(0)], device=x.device)
        for i, j in cl.tile(out.size()):
            out[i, j] = F.linear(x[i, 64:101], cl.int4(w)[j, 64:101])
        return out

    x, w = pair(16, 64, 128, device)
    assert_close(tail(x, w.T.data), *product(x[:, 64:101], codes(w)[64:101]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile(device, dynamic):
    def function(x, w, weight):
        made = cf.quantize(weight, GROUP, dtype=INT4)
        wrapped = cf.ScaledTensor.from_int4(made.data, made.scale, GROUP, k=weight.size(1))
        return cf.gemm(x, w.T), cf.linear(x, wrapped, weight_only=True), grouped_scales(x, w), made.T.dequantize()

    torch.compiler.reset()
    x, w = pair(16, 130, 257, device)
    arguments = x, w.T, torch.randn(130, 257, device=device)
    results = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")(*arguments)
    assert_product(results[0], x, w)
    assert all(map(torch.equal, results, function(*arguments)))


def test_the_back_end_counts_nibbles():
    x, w = torch.empty(16, 300, dtype=BF16), cf.quantize(torch.empty(64, 300), GROUP, dtype=INT4)
    binding = grouped_scales.trace((x, w), {})
    problem = binding.problem(binding.launches[0], devices.named_target("sm_90a"))
    ((buffer, layout),) = [
        e for e in zip(problem.program.buffers, problem.layouts, strict=True) if e[0].dtype.bits == 4
    ]
    assert dict(zip([dim.axis for dim in buffer.dims], layout.strides, strict=True)) == {"n": 320, "k": 1}
    assert problem.extents.k == (300,)


def test_what_quantize_makes_is_not_copied():
    w = cf.quantize(torch.empty(64, 296, device="meta"), GROUP, dtype=INT4)
    assert len(sources(cf.gemm, torch.empty(16, 296, dtype=BF16, device="meta"), w.T)) == 1


X, W, BYTES = torch.ones(4, 32, dtype=BF16), scaled((32, 32), "tensor", dtype=INT4), torch.ones(32, 16).byte()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cf.gemm(X, W), cf.BackendUnsupported, "not packed along K"),
        (lambda: cf.gemm(cf.quantize(X), W.T), cf.BackendUnsupported, "BF16 or F16 partner"),
        (lambda: cf.linear(X, W), cf.BackendUnsupported, "weight_only"),
        (lambda: cf.gemm(X, torch.empty(32, 8, dtype=INT4)), TypeError, "from_int4"),
        (lambda: cf.cast(X, INT4), TypeError, "quantize"),
        (lambda: cf.quantize(X[0], "tensor", dtype=INT4), ValueError, "two axes"),
        (lambda: cf.ScaledTensor.from_int4(BYTES.int(), W.scale, "tensor"), TypeError, "uint8"),
        (lambda: cf.ScaledTensor.from_int4(BYTES, W.scale, "tensor", k=30), ValueError, "hold 32 codes"),
        (lambda: cf.ScaledTensor.from_int4(BYTES, W.scale, "tensor", dim=2), ValueError, "last two axes"),
        (lambda: cf.ScaledTensor.from_int4(BYTES, torch.ones(32, 1), (1, 16)), ValueError, r"\(32, 2\)"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, w, i, j: w[i, j] * 2.0, "only be a dot's operand"),
        (lambda x, w, i, j: w[i, 0][:, None], "needs a K tile"),
        (lambda x, w, i, j: w.float(), "no `float`"),
        (lambda x, w, i, j: cl.store(w, (i, j), 0), "only be a dot's operand"),
        (lambda x, w, i, j: x[i, :] @ w[:, j], "packed along K"),
        (lambda x, w, i, j: x[i, 1:] @ w.T[1:, j], "even position"),
        (lambda x, w, i, j: x[i, j].to(INT4), "cannot make INT4"),
    ],
)
def test_refusals_in_a_kernel_name_the_line(body, message):
    @cf.kernel
    def kernel(x, w):
        out = torch.empty(4, 32)
        for i, j in cl.tile(out.size()):
            out[i, j] = body(x, cl.int4(w), i, j)
        return out

    with pytest.raises(cf.BackendUnsupported, match=f"(?s){message}.*lambda x, w"):
        kernel(X, BYTES)
