import itertools

import numpy as np
import pytest
import torch
from formats import (
    E4M3,
    E5M2,
    E8M0,
    PATHS,
    assert_same_values,
    codes,
    layouts,
    numpy_type,
    on_path,
    rounded,
    short,
    thin_out,
    values,
)

import cute_fp8 as cf
from cute_fp8.quantization import bind_quantize, quantize_with_transpose
from cute_fp8.rounding import convert

SCALINGS = ["tensor", "row", "column", (1, 128), (128, 128), (1, 32), (128, 1)]
LARGEST = {E4M3: 448, E5M2: 57344, torch.int8: 127}


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    yield from on_path(request.param, monkeypatch)


def varied(*shape, device, dtype=torch.bfloat16):
    """Rows and columns differ in size, so that a scale from the wrong block shows."""
    x = torch.randn(shape) * torch.randn(*shape[:-1], 1).exp() * torch.randn(shape[-1]).exp()
    return x.to(dtype).to(device)


def sides(shape, scaling):
    return {"tensor": shape[-2:], "row": (1, shape[-1]), "column": (shape[-2], 1)}.get(scaling, scaling)


def per_element(scale, shape, scaling):
    for axis, side in zip((-2, -1), sides(shape, scaling), strict=True):
        scale = scale.take(np.arange(shape[axis]) // side, axis) if scale.ndim else scale
    return scale


@np.errstate(all="ignore")
def expected_scale(x, scaling, dtype, scale_dtype):
    amax = np.abs(x).max() if scaling == "tensor" else np.abs(x)
    for axis, side in () if scaling == "tensor" else zip((-2, -1), sides(x.shape, scaling), strict=True):
        amax = np.maximum.reduceat(amax, np.arange(0, x.shape[axis], side), axis)
    floor = np.float32(2.0**-14 if scale_dtype == torch.float16 else 2.0**-126)
    scale = np.maximum(amax * np.float32(1 / LARGEST[dtype]), floor)
    if scale_dtype == E8M0:
        return rounded(np.float64(scale), E8M0, "up", False).view(numpy_type(E8M0)).astype(np.float32)
    return scale.astype(numpy_type(scale_dtype)).astype(np.float32)


@np.errstate(all="ignore")
def check(q, x, scaling, given=None, rounding="nearest"):
    """The scales, codes and real values have exactly the bits of the documented formula, worked in numpy."""
    x = values(x).astype(np.float32)
    scale = expected_scale(x, scaling, q.dtype, q.scale.dtype) if given is None else values(given).astype(np.float32)
    assert (q.scaling, q.shape, q.scale.shape) == (scaling, x.shape, scale.shape)
    np.testing.assert_array_equal(values(q.scale), scale)
    scale = per_element(scale, x.shape, scaling)
    scaled = (x * np.where(scale == 0, np.float32(0), np.float32(1) / scale)).astype(np.float64)
    if q.dtype == torch.int8:
        np.testing.assert_array_equal(values(q.data), np.clip(np.rint(np.nan_to_num(scaled)), -128, 127))
    else:
        np.testing.assert_array_equal(codes(q.data), rounded(scaled, q.dtype, rounding, True))
    if q.data.dim() >= 2:
        lines = q.data.mT if scaling in ("column", (128, 1)) else q.data
        assert lines.stride(-1) == 1 and all(stride % 16 == 0 for stride in lines.stride()[:-1])
    return values(q.data) * scale


@pytest.mark.parametrize("scaling", SCALINGS, ids=str)
def test_follows_the_formula_at_any_size(device, scaling):
    thin_out(device, keep=scaling in ("tensor", "row", (1, 128)))
    for shape in [(1, 1), (3, 17), (133, 1368), (1, 4096), (300, 256), (2, 3, 129, 272)]:
        x = varied(*shape, device=device)
        check(cf.quantize(x, scaling), x, scaling)


@pytest.mark.parametrize("scaling", SCALINGS[:5], ids=str)
def test_follows_the_formula_at_any_strides(device, scaling):
    thin_out(device)
    x = varied(2, 144, 400, device=device)
    leading = varied(3, 4, 5, 400, device=device)
    for view in (*layouts(x), leading.transpose(0, 1), leading[:, :, :1], x[0, :1].expand(5, 400)):
        check(cf.quantize(view, scaling), view, scaling)


@pytest.mark.parametrize(
    ("shape", "scaling"),
    [
        ((3, 7168), "row"),
        ((2, 14336), "row"),
        ((2, 28672), "row"),
        ((3, 50257), "row"),
        ((17000, 8), "column"),
        ((1100, 1024), "tensor"),
        ((1000,), "tensor"),
        ((), "tensor"),
        ((70, 200), (16, 64)),
        ((70, 200), (1, 2)),
    ],
    ids=str,
)
def test_long_lines_and_other_blocks(device, shape, scaling):
    thin_out(device, keep=shape == (2, 28672))
    x = varied(*shape or (1,), device=device).reshape(shape)
    q = cf.quantize(x, scaling)
    if len(shape) < 2:
        q, x = cf.ScaledTensor(q.data.reshape(1, -1), q.scale, scaling), x.reshape(1, -1)
        assert (codes(q.data) == codes(cf.quantize(x, scaling).data)).all()
    else:
        check(q, x, scaling)


@pytest.mark.parametrize(
    ("source", "scaling", "dtype", "scale_dtype"),
    [
        (torch.bfloat16, (1, 32), E4M3, E8M0),
        (torch.float16, "row", E5M2, torch.float32),
        (torch.float32, (128, 128), E4M3, torch.bfloat16),
        (torch.float32, "row", torch.int8, torch.float16),
        (torch.float16, "column", torch.int8, torch.float32),
        (torch.float64, (1, 128), E5M2, E8M0),
        (E5M2, (1, 128), E4M3, torch.float32),
    ],
    ids=short,
)
def test_dtypes(path, source, scaling, dtype, scale_dtype):
    thin_out(path, keep=source == torch.bfloat16)
    x = varied(133, 400, device=path, dtype=source)
    q = cf.quantize(x, scaling, dtype=dtype, scale_dtype=scale_dtype)
    assert (q.dtype, q.scale.dtype) == (dtype, scale_dtype)
    assert_same_values(values(q.dequantize(torch.float64)), check(q, x, scaling))


@pytest.mark.parametrize("scaling", [*SCALINGS[:5], (3, 20)], ids=str)
def test_given_scales_saturate_and_dequantize(device, scaling):
    thin_out(device, keep=scaling == "tensor")
    x = varied(2, 133, 400, device=device)
    counts = [-(-size // side) for size, side in zip(x.shape[1:], sides(x.shape, scaling), strict=True)]
    scale = torch.rand(() if scaling == "tensor" else (*counts[::-1], 2), device=device) * 0.01 + 0.001
    scale = scale if scaling == "tensor" else scale.permute(2, 1, 0)
    q = cf.quantize(x, scaling, scale=scale)
    real = check(q, x, scaling, given=scale)
    assert np.abs(values(q.data)).max() == 448
    assert_same_values(values(q.dequantize()), real.astype(np.float32))
    assert_same_values(values(q.T.dequantize(torch.bfloat16).mT), values(torch.tensor(real).float().bfloat16()))


@pytest.mark.parametrize("rounding", ["zero", "up"])
def test_directed_rounding(device, rounding):
    thin_out(device)
    x = varied(33, 400, device=device)
    check(cf.quantize(x, "row", rounding=rounding), x, "row", rounding=rounding)


def test_stochastic_rounding_is_the_cast_of_the_scaled_values(device):
    thin_out(device)
    x = varied(2, 133, 144, device=device)
    first, second = quantize_with_transpose(x, (1, 128), rounding="stochastic", seed=7)
    for q in (first, second.T, cf.quantize(x, "column", rounding="stochastic", seed=7)):
        factor = 1 / per_element(q.scale.cpu().numpy(), x.shape, q.scaling)
        expected = convert(x.cpu().float() * torch.from_numpy(factor), E4M3, True, "stochastic", torch.tensor(7))
        np.testing.assert_array_equal(codes(q.data), codes(expected))


@pytest.mark.parametrize(
    ("first", "second"),
    [("tensor", "tensor"), ("row", "row"), ((1, 128), (1, 128)), ((128, 128), (128, 128)), ((1, 32), "row")],
    ids=str,
)
def test_with_transpose(device, first, second):
    thin_out(device, keep=first == (1, 128))
    for x in (varied(300, 400, device=device), varied(2, 17, 133, device=device), varied(144, 8, device=device).T):
        q, transposed = quantize_with_transpose(x, first, second)
        check(q, x, first)
        check(transposed, x.mT, second)


@pytest.mark.parametrize("scaling", SCALINGS[:5], ids=str)
def test_zero_blocks(device, scaling):
    thin_out(device, keep=scaling == (128, 128))
    x = torch.zeros(256, 256, dtype=torch.bfloat16, device=device)
    x[5, 200] = 1
    q = cf.quantize(x, scaling)
    assert (np.isfinite(values(q.scale)) & (values(q.scale) > 0)).all()
    np.testing.assert_array_equal(values(q.dequantize(torch.bfloat16)), values(x))
    assert not codes(cf.quantize(x, scaling, scale=torch.zeros_like(q.scale)).data).any()


@pytest.mark.parametrize("scaling", ["row", (1, 128)], ids=str)
@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16], ids=short)
def test_extremes(path, scaling, source):
    thin_out(path, keep=(scaling, source) == ("row", torch.bfloat16))
    x = torch.rand(8, 128)
    x[:, 0] = 1
    x *= torch.tensor([5.7e-35, 1e-38, 1e-43, torch.finfo(source).max, 1, 1, 1, 1])[:, None]
    x[4, 77], x[6, 3] = torch.nan, -torch.inf
    x = x.to(source).to(path)
    q = cf.quantize(x, scaling)
    check(q, x, scaling)
    real = values(q.dequantize())
    assert np.isfinite(real).all(1).tolist() == [True, True, True, True, False, True, False, True]
    np.testing.assert_allclose(real[0, 0], values(x)[0, 0], rtol=1e-6)


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=short)
def test_e8m0_scales_change_exactly_at_the_largest_code(device, dtype):
    thin_out(device, keep=dtype == E4M3)
    powers = torch.arange(-120, 110)
    amax = (LARGEST[dtype] * 2.0 ** powers.double()).float()
    x = torch.stack([amax.nextafter(amax * 0), amax, amax.nextafter(amax * 2), amax * torch.inf], 1).repeat_interleave(
        32, 1
    )
    scale = codes(cf.quantize(x.to(device), (1, 32), dtype=dtype, scale_dtype=E8M0).scale)
    np.testing.assert_array_equal(scale[:, :3], powers[:, None].numpy() + 127 + [0, 0, 1])
    assert (scale[:, 3] == 0xFF).all()


@pytest.mark.parametrize(
    ("scaling", "shape"), list(itertools.product(SCALINGS[:5], [(0, 5), (5, 0), (0, 3, 4)])), ids=str
)
def test_empty(device, scaling, shape):
    x = torch.empty(shape, device=device)
    for q in (cf.quantize(x, scaling), quantize_with_transpose(x, scaling)[1].T):
        assert q.dequantize().shape == shape and (values(q.scale) == 2.0**-126).all()
        assert cf.ScaledTensor(q.data, q.scale, q.scaling).scale.shape == q.scale.shape


def test_bound_quantizer(device):
    x, later = varied(16, 400, device=device), varied(16, 400, device=device)
    q = bind_quantize(x, (1, 128))(later)
    check(q, later, (1, 128))
    assert q.signature is cf.quantize(later, (1, 128)).signature
    scale = torch.tensor([0.03], device=device)
    check(bind_quantize(x, "tensor", scale=scale)(later, scale * 2), later, "tensor", given=scale[0] * 2)


@pytest.mark.gpu
def test_huge():
    rows, columns = 2**19 + 3, 4096
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    x = torch.ones(rows, columns, dtype=torch.bfloat16, device="cuda")
    tail = x[-3:].copy_(varied(3, columns, device="cuda"))
    for scaling in SCALINGS[:2] + SCALINGS[3:5]:
        q = cf.quantize(x, scaling)
        scale = q.scale if scaling == "tensor" else q.scale[-1 if scaling == (128, 128) else -3 :]
        check(cf.ScaledTensor(q.data[-3:], scale, scaling), tail, scaling)
        del q, scale
    np.testing.assert_array_equal(codes(cf.cast(x, E4M3)[-3:]), rounded(values(tail), E4M3, "nearest", True))


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", SCALINGS[:5], ids=str)
def test_replays_in_a_graph_without_a_large_temporary(scaling):
    x = varied(1024, 1368, device="cuda")
    cf.quantize(x, scaling)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    cf.quantize(x, scaling)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before < 1.1 * x.numel()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q = cf.quantize(x, scaling)
    x.copy_(varied(1024, 1368, device="cuda"))
    graph.replay()
    check(q, x, scaling)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ([1.0], {}, "must be a torch.Tensor"),
        (torch.ones(4, 4).int(), {}, "floating-point"),
        (torch.ones(4), {}, "last two axes"),
        (torch.ones(4, 4), {"scaling": "block"}, "scaling must be"),
        (torch.ones(4, 4), {"scaling": (1, 0)}, "scaling must be"),
        (torch.ones(4, 4), {"scaling": (1, 100)}, "powers of two"),
        (torch.ones(4, 4), {"dtype": torch.float16}, "dtype must be"),
        (torch.ones(4, 4), {"scale_dtype": torch.float64}, "scale_dtype must be"),
        (torch.ones(4, 4), {"scale": torch.ones(3)}, r"shape \(4, 1\)"),
        (torch.ones(4, 4), {"scale": torch.ones(4), "scale_dtype": E8M0}, "given scale is"),
        (torch.ones(4, 4), {"scale": 0.5}, "pass a tensor"),
        (torch.ones(4, 4), {"dtype": torch.int8, "rounding": "stochastic"}, "not 'stochastic'"),
    ],
)
def test_refusals(x, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cf.quantize(x, **options)
