"""Independent oracles for the conversions, and the paths that they are checked on."""

import os

import ml_dtypes
import numpy as np
import pytest
import torch

from cute_fp8 import casting, dequantization, devices, quantization

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
FNUZ = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
SIGNED = (E4M3, E5M2, *FNUZ)

PATHS = ["cpu", pytest.param("hardware", marks=pytest.mark.gpu), pytest.param("software", marks=pytest.mark.gpu)]


def on_path(name, monkeypatch):
    """The body of a fixture: yields a path's device, with the software conversions forced if it asks for them."""
    plans = (casting._plan_cast, quantization._plan, dequantization._plan) if name == "software" else ()
    if plans:
        forced = devices.target()._replace(software_fp8=True)
        monkeypatch.setattr(devices, "target", lambda device=None: forced)
    for plan in plans:
        plan.cache_clear()
    yield torch.device("cpu" if name == "cpu" else "cuda")
    for plan in plans:
        plan.cache_clear()


def thin_out(device, keep=False):
    """Each case compiles kernels of its own, so by default a GPU runs only those that are kept."""
    if device.type == "cuda" and not keep and not os.environ.get("CUTE_FP8_TEST_EXHAUSTIVE"):
        pytest.skip("runs on the GPU with CUTE_FP8_TEST_EXHAUSTIVE=1")


def short(value):
    return str(value).removeprefix("torch.")


def numpy_type(dtype):
    return getattr(ml_dtypes, short(dtype), None) or getattr(np, short(dtype))


def codes(x):
    return x.cpu().view(torch.uint8).numpy()


def values(x):
    """A tensor in FP64, decoded without torch's own 8-bit conversions."""
    if x.is_floating_point() and x.itemsize == 1:
        return codes(x).view(numpy_type(x.dtype)).astype(np.float64)
    return x.cpu().double().numpy()


def every_code(dtype):
    bits = 8 * dtype.itemsize
    return torch.arange(2**bits).to(torch.uint8 if bits == 8 else torch.int16).view(dtype)


def grid(dtype):
    """The format's finite magnitudes in the order of their codes, then where the next one would be."""
    finite = values(every_code(dtype))[: 255 if dtype == E8M0 else 128]
    finite = finite[np.isfinite(finite)]
    step = finite[-1] if dtype == E8M0 else finite[-1] - finite[-2]
    return np.append(finite, finite[-1] + step)


def boundaries(dtype, real):
    """Each value of the format and each midpoint, with their neighbours in `real`, and the special values."""
    points = grid(dtype)
    points = torch.tensor([*points, *(points[1:] + points[:-1]) / 2, 1e-45, 1e30, np.inf, np.nan]).to(real)
    points = torch.cat([points, points.nextafter(points * 2), points.nextafter(points * 0)])
    return torch.cat([points, -points])


def rounded(x, dtype, rounding, saturate):
    """The codes of FP64 values, by searching the format's list of values."""
    points, magnitude, negative = grid(dtype), np.abs(x), np.signbit(x) & (dtype != E8M0)
    overflow = len(points) - 1
    below = np.clip(np.searchsorted(points, magnitude, "right") - 1, 0, overflow)
    above = np.minimum(np.searchsorted(points, magnitude, "left"), overflow)
    if rounding == "nearest":
        middle = (points[below] + points[above]) / 2
        code = np.where((magnitude > middle) | ((magnitude == middle) & (below % 2 == 1)), above, below)
    else:
        truncated = np.where(np.isinf(x) | (dtype == E8M0), below, np.minimum(below, overflow - 1))
        code = np.where(~negative & (rounding == "up"), above, truncated)
    if saturate:
        code = np.minimum(code, overflow - 1)
    code = code | (negative & ((code != 0) | (dtype not in FNUZ))) << 7
    return np.where(np.isnan(x), 0xFF if dtype == E8M0 else 0x80 if dtype in FNUZ else 0x7F, code).astype(np.uint8)


def assert_same_values(actual, expected):
    """Equal, with the signs of zeros, and with NaN in the same places."""
    np.testing.assert_array_equal(actual, expected)
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


def layouts(x):
    """Views with the values of `x`, inside buffers of NaN: aligned, transposed, misaligned, and with gaps."""
    *batch, rows, columns = x.shape

    def buffer(*shape):
        return torch.full((*batch, *shape), torch.nan, device=x.device).to(x.dtype)

    yield x.contiguous()
    yield buffer(rows + 2, columns + -columns % 16 + 32)[..., 1:-1, 16 : 16 + columns].copy_(x)
    yield buffer(columns + 1, rows + -rows % 16).mT[..., :rows, :columns].copy_(x)
    yield buffer(rows, columns + 2)[..., 1:-1].copy_(x)
    yield buffer(rows, 2 * columns)[..., ::2].copy_(x)
