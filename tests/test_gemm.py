"""`gemm` against FP64: scalings, shapes, layouts, dtypes and epilogues."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import (
    E4M3,
    E5M2,
    assert_close,
    assert_product,
    check_gemm,
    operands,
    poisoned,
    product,
    random_data,
    real,
    relative_error,
    scaled,
    surrounded,
)

import cute_fp8 as cf

TENSOR, ROW, BLOCK = ("tensor", "tensor"), ("row", "row"), ((1, 128), (128, 128))
USUAL = pytest.mark.parametrize("scalings", [TENSOR, ROW, BLOCK], ids=str)
EVERY_SCALING = [None, "tensor", "row", (1, 128), (128, 128), (1, 32)]


def with_parts(x, data=None, scale=None):
    return cf.ScaledTensor(x.data if data is None else data, x.scale if scale is None else scale, x.scaling)


@pytest.mark.parametrize("scalings", list(itertools.product(EVERY_SCALING, repeat=2)), ids=str)
def test_every_pair_of_scalings(scalings):
    check_gemm(*operands(133, 282, 300, scalings), out_dtype=torch.float32)


@pytest.mark.parametrize(
    "scalings",
    [(None, None), ("tensor", "row"), ("row", (128, 128)), ((1, 128), (1, 128)), ((128, 128), (1, 128))],
    ids=str,
)
def test_less_usual_scalings(device, scalings):
    check_gemm(*operands(133, 288, 400, scalings, device))


@USUAL
@pytest.mark.parametrize("shape", [(1, 282, 1), (3, 282, 17), (133, 282, 1368), (3, 50257, 17)], ids=str)
def test_ragged_sizes(device, scalings, shape):
    check_gemm(*operands(*shape, scalings, device))


@pytest.mark.parametrize("k", [384, 10944])
@pytest.mark.parametrize("transposed", [False, True])
def test_block_scales_in_either_major_order(device, k, transposed):
    a, b = operands(70, 576, k, BLOCK, device)
    if transposed:
        a, b = with_parts(a, scale=a.scale.T.contiguous().T), with_parts(b, scale=b.scale.contiguous())
    check_gemm(a, b)


@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float16, torch.float8_e8m0fnu])
def test_scale_dtypes(device, scale_dtype):
    check_gemm(*operands(33, 256, 384, BLOCK, device, scale_dtype=scale_dtype))


def test_row_major_b_and_transposed_a(device):
    a, b = scaled((200, 133), "column", device).T, scaled((200, 288), "column", device)
    check_gemm(a, b)


def test_views_of_larger_buffers(device):
    a, b = operands(1024, 1024, 1024, TENSOR, device)
    a, b = with_parts(a, a.data[512:, 256:768]), with_parts(b, b.data[:512, 512:])
    buffer = poisoned((1024, 1024), device=device)
    assert_product(cf.gemm(a, b, out=buffer[256:768, 512:]), a, b)
    assert int(buffer.isnan().sum()) == 1024 * 1024 - 512 * 512


def test_rows_that_overlap_and_batches_between_rows(device):
    windows = random_data((2000,), device=device).unfold(0, 272, 16)
    interleaved = random_data((72, 3, 272), device=device).permute(1, 2, 0)
    check_gemm(windows, interleaved[0])
    check_gemm(windows, interleaved)


def test_storage_offset_of_one(device):
    def shifted(x):
        return torch.empty(x.numel() + 1, dtype=x.dtype, device=device)[1:].view(x.shape).copy_(x)

    a, w = scaled((64, 256), "row", device), scaled((128, 256), "row", device)
    bias = torch.randn(128, device=device)
    check_gemm(a, w.T, bias=bias)  # the same sizes and strides, aligned, must not leave a plan that the next call takes
    a, w = (with_parts(x, shifted(x.data), shifted(x.scale)) for x in (a, w))
    out = cf.gemm(a, w.T, bias=shifted(bias), out=shifted(poisoned((64, 128), device=device)))
    assert_product(out, a, w.T, bias)


def test_column_major_out(device):
    a, b = operands(40, 72, 128, ROW, device)
    assert_product(cf.gemm(a, b, out=poisoned((72, 40), device=device).T), a, b)


@USUAL
def test_nothing_is_read_or_written_out_of_bounds(device, scalings):
    a, w = scaled((35, 144), scalings[0], device), scaled((136, 144), scalings[1], device)
    a, w = (with_parts(x, surrounded(x.data)[0], surrounded(x.scale)[0]) for x in (a, w))
    bias, residual = (surrounded(torch.randn(shape, device=device))[0] for shape in [(136,), (35, 136)])
    out, buffer = surrounded(poisoned((35, 136), device=device))
    cf.gemm(a, w.T, bias=bias, residual=residual, out=out)
    assert_product(out, a, w.T, bias, None, residual)
    assert int(buffer.isnan().sum()) == buffer.numel() - out.numel()


@pytest.mark.parametrize("m", [3, 133])
@pytest.mark.parametrize("transposed", [False, True])
def test_aligned_lines_that_end_inside_16_bytes_keep_their_neighbours(device, m, transposed):
    a, b = operands(m, 130, 128, ROW, device)
    buffer = poisoned((144, 144), device=device)
    out = (buffer.T if transposed else buffer)[:m, :130]
    assert_product(cf.gemm(a, b, out=out), a, b)
    assert int(buffer.isnan().sum()) == buffer.numel() - out.numel()


@USUAL
@pytest.mark.parametrize("shape", [(0, 16, 32), (16, 0, 32), (16, 32, 0), (0, 0, 0)], ids=str)
def test_empty_sizes(device, scalings, shape):
    check_gemm(*operands(*shape, scalings, device), bias=torch.randn(shape[1], device=device), activation="relu")


@pytest.mark.gpu
def test_output_past_two_to_the_31_elements():
    a, b = operands(65537, 32768, 128, ROW, "cuda")
    out = cf.gemm(a, b)
    for rows in (slice(0, 2), slice(32767, 32770), slice(65535, None)):
        assert_product(out[rows], with_parts(a, a.data[rows], a.scale[rows]), b)


@pytest.mark.parametrize("dtypes", list(itertools.product([E4M3, E5M2], repeat=2)), ids=str)
def test_fp8_pairs(device, dtypes):
    check_gemm(*operands(64, 128, 256, ROW, device, dtypes))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_operands(device, dtype):
    check_gemm(*operands(64, 128, 200, (None, None), device, (dtype, dtype)))


@pytest.mark.parametrize(("bias_dtype", "out_dtype"), [(torch.float32,) * 2, (torch.float16, torch.bfloat16)])
def test_the_result_is_rounded_once(device, bias_dtype, out_dtype):
    a, b = (torch.randint(-3, 4, (64, 128), device=device).to(E4M3) for _ in range(2))  # the sums are exact
    bias = torch.randn(64, device=device).to(bias_dtype)
    out = cf.gemm(a, b.T, bias=bias, out_dtype=out_dtype)
    assert torch.equal(out, product(a, b.T, bias)[0].float().to(out_dtype))


def test_a_raw_sum_beyond_fp16_stays_finite(device):
    a = cf.ScaledTensor(
        torch.full((16, 256), 448.0, device=device).to(E4M3), torch.tensor(1e-3, device=device), "tensor"
    )
    assert check_gemm(a, a.T, out_dtype=torch.float16).isfinite().all()


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_epilogue(device, activation):
    bias, residual = torch.randn(136, device=device), torch.randn(70, 136, device=device).bfloat16()
    check_gemm(*operands(70, 136, 32, ROW, device), bias=bias, activation=activation, residual=residual)


@pytest.mark.parametrize("shape", [(), (1, 24), (10, 1), (10, 24)], ids=str)
def test_bias_and_residual_broadcast(shape):
    check_gemm(*operands(10, 24, 32), bias=torch.randn(shape), activation="relu", residual=torch.randn(shape))


@pytest.mark.parametrize("scalings", [TENSOR, ROW], ids=str)
def test_fast_accum(device, scalings):
    check_gemm(*operands(256, 256, 512, scalings, device), fast_accum=True)


def test_a_given_config(device):
    check_gemm(*operands(200, 256, 512, ROW, device), config=cf.Config(tile_m=128, tile_n=128, split_k=1))


BATCHES = [
    ((3,), (3,)),
    ((3,), ()),
    ((), (3,)),
    ((2, 3), (2, 3)),
    ((2, 1), (1, 3)),
    ((2, 3), ()),
    ((1,), (1,)),
    ((0,), ()),
]


@pytest.mark.parametrize("scalings", [ROW, BLOCK, ((128, 128), "tensor")], ids=str)
@pytest.mark.parametrize("batches", BATCHES, ids=str)
def test_batch_axes_broadcast(scalings, batches):
    a, w = scaled((*batches[0], 5, 160), scalings[0]), scaled((*batches[1], 136, 160), scalings[1])
    shape = (*torch.broadcast_shapes(*batches), 5, 136)
    check_gemm(a, w.T, bias=torch.randn(136), residual=torch.randn(shape))
    assert_product(cf.gemm(a, w.T, residual=torch.ones(5, 136)), a, w.T, residual=torch.ones(5, 136))


@pytest.mark.parametrize("scalings", [ROW, BLOCK], ids=str)
@pytest.mark.parametrize("batches", BATCHES[:3] + BATCHES[4:5], ids=str)
def test_batches(device, scalings, batches):
    a, w = scaled((*batches[0], 37, 272), scalings[0], device), scaled((*batches[1], 136, 272), scalings[1], device)
    check_gemm(a, w.T)


def test_batch_axes_that_cannot_be_merged():
    a, b = scaled((3, 2, 5, 32), None).transpose(0, 1), scaled((16, 32), None).T
    assert_product(cf.gemm(a, b, out=poisoned((3, 2, 5, 16)).transpose(0, 1)), a, b)


@pytest.mark.parametrize(("positive", "bound"), [(False, 1.5e-4), (True, 7e-4)])
@pytest.mark.parametrize("scalings", [TENSOR, BLOCK], ids=str)
def test_error_at_long_k(device, scalings, positive, bound):
    x, w = (torch.randn(128, 65536, device=device) for _ in range(2))
    a, b = (cf.quantize(t.abs() if positive else t, scaling) for t, scaling in zip((x, w), scalings, strict=True))
    assert relative_error(cf.gemm(a, b.T, out_dtype=torch.float32), real(a) @ real(b).T) <= bound


def test_a_scale_of_zero_gives_exact_zeros(device):
    a, b = operands(16, 128, 256, ROW, device)
    assert not cf.gemm(with_parts(a, scale=torch.zeros_like(a.scale)), b).any()


def test_nan_stays_in_its_row(device):
    a, b = operands(16, 128, 256, ROW, device)
    exact, size = product(a, b)
    a.data.view(torch.uint8)[0, 200] = 0x7F
    out = cf.gemm(a, b)
    assert out[0].isnan().all()
    assert_close(out[1:], exact[1:], size[1:])


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_random_shapes_scalings_and_broadcasts(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    def broadcastable(shape):
        return [pick(size, 1) for size in shape[data.draw(st.integers(0, len(shape))) :]]

    batch, m, n, k = pick((), (1,), (3,), (2, 3)), pick(0, 1, 5, 130), pick(1, 7, 130), pick(0, 1, 40, 130)
    a, w = (scaled((*broadcastable(batch), rows, k), pick(*EVERY_SCALING, (64, 256))) for rows in (m, n))
    if getattr(a, "scaling", None) == "tensor":
        a = with_parts(a, scale=torch.rand(a.shape[:-2]))  # one for each matrix
    shape = product(a, w.mT)[0].shape
    bias, residual = (torch.randn(broadcastable(shape)) if pick(True, False) else None for _ in range(2))
    out = cf.gemm(a, w.mT, bias=bias, activation="silu", residual=residual, out_dtype=torch.float32)
    assert_product(out, a, w.mT, bias, "silu", residual)
