import ctypes
import importlib.util
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from formats import (
    E4M3,
    E5M2,
    E8M0,
    PATHS,
    SIGNED,
    assert_same_values,
    boundaries,
    codes,
    every_code,
    grid,
    layouts,
    numpy_type,
    on_path,
    rounded,
    short,
    thin_out,
    values,
)

import cute_fp8 as cf
from cute_fp8 import casting
from cute_fp8.conversion import facts
from cute_fp8.rounding import convert

MODES = [(dtype, mode) for dtype in SIGNED for mode in ("nearest", "zero", "up")] + [(E8M0, "up"), (E8M0, "zero")]
INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]

CUDA_ORACLE = """
#include <cuda_fp8.h>
extern "C" void down(const float* x, unsigned char* out, int count, int format, int saturate, int up) {
    __nv_saturation_t limit = saturate ? __NV_SATFINITE : __NV_NOSAT;
    for (int i = 0; i < count; i++)
        out[i] = format == 2 ? __nv_cvt_float_to_e8m0(x[i], limit, up ? cudaRoundPosInf : cudaRoundZero)
                             : __nv_cvt_float_to_fp8(x[i], limit, format ? __NV_E5M2 : __NV_E4M3);
}
template <class From, class To> void all_codes(To* out) {
    for (int i = 0; i < 256; i++) { From x; x.__x = i; out[i] = To(x); }
}
#define UP(name, To) extern "C" void name(To* out, int format) { \\
    format == 2 ? all_codes<__nv_fp8_e8m0>(out) \\
    : format ? all_codes<__nv_fp8_e5m2>(out) : all_codes<__nv_fp8_e4m3>(out); }
UP(int8, signed char) UP(int16, short) UP(int32, int) UP(int64, long long) UP(float32, float)
UP(uint8, unsigned char) UP(uint16, unsigned short) UP(uint32, unsigned) UP(uint64, unsigned long long)
extern "C" int default_e8m0(float x) { return __nv_fp8_e8m0(x).__x; }
"""


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    yield from on_path(request.param, monkeypatch)


@pytest.fixture(scope="module")
def cuda_header(tmp_path_factory):
    wheels = importlib.util.find_spec("nvidia")
    folders = [Path(root) / "cu13/include" for root in (wheels.submodule_search_locations if wheels else [])]
    folders += sorted(Path("/usr/local").glob("cuda-13*/include"))
    folders = [folder for folder in folders if (folder / "cuda_fp8.h").exists() and (folder / "crt").exists()]
    if not folders or not shutil.which("g++"):
        pytest.skip("needs g++, and cuda_fp8.h from the CUDA 13 toolkit or the nvidia-cuda-runtime and -crt wheels")
    library = tmp_path_factory.mktemp("oracle") / "oracle.so"
    command = ["g++", "-shared", "-fPIC", "-I", folders[0], "-x", "c++", "-", "-o", library]
    subprocess.run(command, input=CUDA_ORACLE, text=True, check=True)
    return ctypes.CDLL(str(library))


def all_floats(dtype):
    return torch.cat(
        [every_code(torch.float16).float(), every_code(torch.bfloat16).float(), boundaries(dtype, torch.float32)]
    )


@pytest.mark.parametrize("saturate", [True, False])
@pytest.mark.parametrize(("dtype", "rounding"), MODES, ids=short)
def test_rounds_every_half_and_every_boundary(path, dtype, rounding, saturate):
    thin_out(path, keep=dtype in (E4M3, E5M2) and (rounding == "nearest" or (dtype == E4M3 and saturate)))
    x = all_floats(dtype)
    out = cf.cast(x.to(path), dtype, rounding=rounding, saturate=saturate)
    np.testing.assert_array_equal(codes(out), rounded(values(x), dtype, rounding, saturate))


@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16, torch.float64, *SIGNED, E8M0], ids=short)
@pytest.mark.parametrize(("dtype", "rounding"), [(E4M3, "nearest"), (E5M2, "nearest"), (E8M0, "up")], ids=short)
def test_other_floats_round_once(device, source, dtype, rounding):
    thin_out(device, keep=(source, dtype) == (torch.float64, E8M0))
    x = boundaries(dtype, source) if source == torch.float64 else every_code(source)
    np.testing.assert_array_equal(codes(cf.cast(x.to(device), dtype)), rounded(values(x), dtype, rounding, True))


@pytest.mark.parametrize("dtype", SIGNED, ids=short)
def test_agrees_with_ml_dtypes(dtype):
    x = all_floats(dtype)
    with np.errstate(all="ignore"):
        expected = x.numpy().astype(numpy_type(dtype)).astype(np.float64)
    assert_same_values(values(cf.cast(x, dtype, saturate=False)), expected)


@pytest.mark.parametrize("saturate", [True, False])
@pytest.mark.parametrize(("dtype", "rounding"), [(E4M3, None), (E5M2, None), (E8M0, "up"), (E8M0, "zero")], ids=short)
def test_agrees_with_cuda_on_the_way_down(cuda_header, dtype, rounding, saturate):
    x = all_floats(dtype)
    expected = torch.empty(len(x), dtype=torch.uint8)
    addresses = ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(expected.data_ptr())
    cuda_header.down(*addresses, len(x), (E4M3, E5M2, E8M0).index(dtype), saturate, rounding == "up")
    np.testing.assert_array_equal(codes(cf.cast(x, dtype, saturate=saturate, rounding=rounding)), expected.numpy())


def test_e8m0_rounds_as_cuda_does_by_default(cuda_header):
    assert codes(cf.cast(torch.tensor([1.25]), E8M0))[0] == cuda_header.default_e8m0(ctypes.c_float(1.25))


@pytest.mark.parametrize("source", [E4M3, E5M2, E8M0], ids=short)
def test_agrees_with_cuda_on_the_way_up(cuda_header, source):
    for dtype in (*INTEGERS, torch.float32):
        expected = torch.empty(256, dtype=dtype)
        getattr(cuda_header, short(dtype))(ctypes.c_void_p(expected.data_ptr()), (E4M3, E5M2, E8M0).index(source))
        np.testing.assert_array_equal(cf.cast(every_code(source), dtype).numpy(), expected.numpy(), err_msg=str(dtype))


@pytest.mark.parametrize("source", [*SIGNED, E8M0], ids=short)
def test_widens_every_code(path, source):
    thin_out(path, keep=source in (E4M3, E5M2))
    x = every_code(source)
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        assert_same_values(values(cf.cast(x.to(path), dtype)), values(torch.from_numpy(values(x)).to(dtype)))


@pytest.mark.gpu
@pytest.mark.parametrize("source", [torch.int8, torch.uint8], ids=short)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=short)
def test_widens_integer_weights(source, dtype):
    x = every_code(source).cuda()
    (out,) = casting._plan_cast(facts(x), dtype, True, "nearest")(x)
    np.testing.assert_array_equal(values(out), values(x))


@pytest.mark.parametrize("dtype", INTEGERS, ids=short)
def test_integers_saturate(device, dtype):
    thin_out(device, keep=dtype in (torch.int8, torch.uint64))
    limits = torch.iinfo(dtype)
    for source, rounding, to_whole in ((E5M2, None, np.trunc), (E8M0, "nearest", np.rint), (E4M3, "up", np.ceil)):
        x = every_code(source)
        nan = 0 if limits.bits < 64 else limits.min or 2**63
        expected = [
            nan if np.isnan(v) else int(min(max(v, limits.min), limits.max)) for v in to_whole(values(x)).tolist()
        ]
        assert cf.cast(x.to(device), dtype, rounding=rounding).cpu().tolist() == expected


@pytest.mark.parametrize("source", INTEGERS, ids=short)
def test_integers_round_once(device, source):
    thin_out(device)
    limits = torch.iinfo(source)
    numbers = [sign * 2**power + step for sign in (1, -1) for power in range(65) for step in (-1, 0, 1)]
    numbers = [n for n in (*numbers, *range(-500, 500)) if limits.min <= n <= limits.max]
    x = torch.from_numpy(np.array(numbers, dtype=numpy_type(source))).to(device)
    assert codes(cf.cast(x, E8M0)).tolist() == [127 + (abs(n) - 1).bit_length() if n else 0 for n in numbers]
    np.testing.assert_array_equal(codes(cf.cast(x, E4M3)), rounded(values(x), E4M3, "nearest", True))


def test_bool(device):
    thin_out(device)
    x = every_code(E4M3)
    np.testing.assert_array_equal(cf.cast(x.to(device), torch.bool).cpu().numpy(), values(x) != 0)
    assert values(cf.cast(torch.tensor([True, False], device=device), E5M2)).tolist() == [1, 0]


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=short)
def test_stochastic_rounding_is_unbiased(path, dtype):
    thin_out(path)
    points, draws = grid(dtype), 20000
    lower = np.array([0, 1, 7, 8, 50, 63, len(points) - 3])
    steps = points[lower + 1] - points[lower]
    x = torch.tensor((points[lower] + steps * np.array([0.1, 0.5, 0.9, 0, 0.25, 0.7, 0.01])) * (-1.0) ** lower).float()
    out = values(cf.cast(x.to(path).repeat(draws, 1), dtype, rounding="stochastic", seed=1))
    assert ((np.abs(out) == points[lower]) | (np.abs(out) == points[lower + 1])).all()
    assert (np.abs(out.mean(0) - values(x)) < 2.5 * steps / draws**0.5).all()  # five standard deviations at most
    assert (out[:, 3] == values(x)[3]).all()
    assert abs(np.corrcoef(out[:-1, 1], out[1:, 1])[0, 1]) < 5 / draws**0.5


@pytest.mark.parametrize(("dtype", "saturate"), [(E4M3, True), (E5M2, False)], ids=short)
def test_stochastic_rounding_follows_its_seed(path, dtype, saturate):
    thin_out(path, keep=saturate)
    x = all_floats(dtype)[-131072:].view(512, 256).T

    def draw(seed):
        return codes(cf.cast(x.to(path), dtype, saturate=saturate, rounding="stochastic", seed=seed))

    seed = -(2**40) - 5
    np.testing.assert_array_equal(draw(seed), codes(convert(x, dtype, saturate, "stochastic", torch.tensor(seed))))
    assert (draw(1) != draw(2)).any() and (draw(1) != draw(1 + 2**32)).any() and (draw(None) != draw(None)).any()
    torch.manual_seed(0)
    first = draw(None)
    torch.manual_seed(0)
    np.testing.assert_array_equal(draw(None), first)


def test_any_shape_and_strides(device):
    thin_out(device)
    x = torch.randn(3, 5, 33, 48, device=device).bfloat16()
    views = [*layouts(x[0]), x.permute(2, 0, 3, 1), x[::2, 1:, 3:], x[0, 0, :1].expand(7, 48), x[..., 0], x[..., :0]]
    for view in (*views, x[0, 0, 0, 0], x.flatten()[:1001]):
        out = cf.cast(view, E4M3)
        assert out.shape == view.shape
        np.testing.assert_array_equal(codes(out), rounded(values(view), E4M3, "nearest", True))


@pytest.mark.parametrize("dtype", [E4M3, torch.bfloat16], ids=short)
@pytest.mark.parametrize("shape", [(1, 1), (3, 17), (256, 144), (2, 133, 282), (5, 0)], ids=str)
def test_k_major_copy(device, dtype, shape):
    thin_out(device, keep=(dtype, shape) == (E4M3, (256, 144)))
    x = torch.randn(shape, device=device).to(dtype)
    for view in layouts(x):
        out = casting.k_major_copy(view)
        assert out.stride(-1) == 1 and out.stride(-2) > 0 and out.stride(-2) * dtype.itemsize % 16 == 0
        assert_same_values(values(out), values(x))


@pytest.mark.parametrize(
    ("source", "dtype", "options", "message"),
    [
        (torch.float32, torch.float16, {}, "use Tensor.to"),
        (torch.float32, "e4m3", {}, "must be a torch.dtype"),
        (torch.float32, E8M0, {"rounding": "nearest"}, "can be 'up' or 'zero'"),
        (torch.float32, E4M3, {"rounding": "down"}, "not 'down'"),
        (torch.float32, E4M3, {"seed": 1}, "seed needs"),
        (torch.float32, E4M3, {"seed": 2**64, "rounding": "stochastic"}, "64 bits"),
        (torch.complex64, E4M3, {}, "complex64"),
        (E4M3, torch.int8, {"saturate": False}, "always saturates"),
    ],
)
def test_refusals(source, dtype, options, message):
    with pytest.raises((TypeError, ValueError, cf.BackendUnsupported), match=message):
        cf.cast(torch.empty(4, dtype=source), dtype, **options)
