"""FP64 oracles and data makers that the tests share. Nothing here calls the library's arithmetic."""

import functools
import itertools
import math
from unittest import mock

import torch
import torch.nn.functional as F

import cute_fp8 as cf
from codegen import backend
from cute_fp8 import devices

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def block_of(scaling, rows, columns):
    """The rows and columns that share one scale."""
    rows, columns = max(rows, 1), max(columns, 1)
    return {"tensor": (rows, columns), "row": (1, columns), "column": (rows, 1)}.get(scaling, scaling)


def scale_shape(shape, scaling):
    *batch, rows, columns = shape
    if isinstance(scaling, str):
        return {"tensor": (), "row": (*batch, rows, 1), "column": (*batch, 1, columns)}[scaling]
    return (*batch, math.ceil(rows / scaling[0]), math.ceil(columns / scaling[1]))


def random_data(shape, dtype=E4M3, device="cpu"):
    if dtype.is_floating_point:
        return torch.randn(shape, device=device).to(dtype)
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max + 1, shape, dtype=dtype, device=device)


def random_scale(shape, dtype=torch.float32, device="cpu"):
    """Scales between 1/8 and 2, so that taking a neighbour's shows."""
    if dtype == E8M0:
        return torch.randint(124, 129, shape, dtype=torch.uint8, device=device).view(E8M0)
    return torch.exp2(torch.rand(shape, device=device) * 4 - 3).to(dtype)


def scaled(shape, scaling="row", device="cpu", dtype=E4M3, scale_dtype=torch.float32):
    """A random row-major ScaledTensor, or a plain tensor if `scaling` is None."""
    if dtype == torch.int4:
        data = random_data((*shape[:-1], (shape[-1] + 1) // 2), torch.uint8, device)
        scale = random_scale(scale_shape(shape, scaling), scale_dtype, device)
        return cf.ScaledTensor.from_int4(data, scale, scaling, k=shape[-1])
    data = random_data(shape, dtype, device)
    if scaling is None:
        return data
    return cf.ScaledTensor(data, random_scale(scale_shape(shape, scaling), scale_dtype, device), scaling)


def operands(m, n, k, scalings=("row", "row"), device="cpu", dtypes=(E4M3, E4M3), scale_dtype=torch.float32):
    """A (M, K) and B (K, N), both K-major. The second scaling is that of the (N, K) weight."""
    a = scaled((m, k), scalings[0], device, dtypes[0], scale_dtype)
    return a, scaled((n, k), scalings[1], device, dtypes[1], scale_dtype).T


def codes(x):
    """A ScaledTensor's codes in FP64."""
    if x.dtype != torch.int4:
        return real(x.data)
    if x.packing.along_rows:
        return codes(x.T).mT
    k = torch.arange(x.shape[-1], device=x.device)
    nibbles = x.data.long()[..., k // 2] // 16 ** (k % 2) % 16
    return torch.where(nibbles < 8, nibbles, nibbles - 16).double()


def real(x):
    """The FP64 values that a tensor or ScaledTensor stands for."""
    if isinstance(x, torch.Tensor):
        if x.dtype == E8M0:
            return torch.exp2(x.view(torch.uint8).double() - 127)
        return x.detach().double()
    data, scale = codes(x), real(x.scale)
    if x.scaling == "tensor":
        return data * scale.reshape(() if scale.numel() == 1 else (*data.shape[:-2], 1, 1))
    rows, columns = data.shape[-2:]
    if isinstance(x.scaling, str):
        return data * scale.reshape(scale_shape(data.shape, x.scaling))
    high, wide = x.scaling
    return data * scale.repeat_interleave(high, -2).repeat_interleave(wide, -1)[..., :rows, :columns]


def product(a, b, bias=None, activation=None, residual=None):
    """`activation(a @ b + bias) + residual`, and the sum of the sizes of the terms in each element."""
    a, b = real(a), real(b)
    exact, size = a @ b, a.abs() @ b.abs()
    if bias is not None:
        exact, size = exact + real(bias), size + real(bias).abs()
    exact = ACTIVATIONS[activation](exact)
    if residual is not None:
        exact, size = exact + real(residual), size + real(residual).abs()
    return exact, size


def sum_error(device):
    """The error allowed in a sum, relative to its terms' sizes. FP8 tensor cores keep about 14 bits, and truncate."""
    return 2**-9 if torch.device(device).type == "cuda" else 2**-18


def assert_close(out, exact, size):
    """Each element is within the error of its sum, plus one rounding to the output's dtype."""
    assert out.shape == exact.shape
    limits = torch.finfo(out.dtype)
    summing = sum_error(out.device) * size
    allowed = summing + limits.eps / 2 * (exact.abs() + summing + limits.smallest_normal)
    wrong = ~((real(out) - exact).abs() <= allowed)
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} of {wrong.numel()} elements are wrong; the first, at {at}, is {real(out)[at]:.6g} "
            f"and should be {exact[at]:.6g} ± {allowed[at]:.3g}"
        )


def assert_product(out, a, b, bias=None, activation=None, residual=None):
    assert_close(out, *product(a, b, bias, activation, residual))


def experts(sizes, scalings, device, *, tail=0, n=136, k=272, dtype=E4M3):
    a = scaled((sum(sizes) + tail, k), scalings[0], device, dtype)
    b = scaled((len(sizes), n, k), scalings[1], device).T
    return a, b, torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)


def assert_grouped(out, a, b, offs, bias=None, activation=None):
    a, b = real(a), real(b)
    exact, size = (torch.zeros(len(a), b.shape[-1], dtype=torch.float64, device=a.device) for _ in range(2))
    for group, (start, end) in enumerate(itertools.pairwise([0, *offs.tolist()])):
        shift = real(bias[group]) if bias is not None else exact.new_zeros(())
        exact[start:end] = ACTIVATIONS[activation](a[start:end] @ b[group] + shift)
        size[start:end] = a[start:end].abs() @ b[group].abs() + shift.abs()
    assert_close(out, exact, size)


def relative_error(out, exact):
    return float((real(out) - exact).norm() / exact.norm())


def poisoned(shape, dtype=torch.bfloat16, device="cpu"):
    return torch.full(shape, math.nan, device=device).to(dtype)


def surrounded(x, margin=16):
    """A copy of `x` as a view into a buffer of NaN that is `margin` larger on each side, and that buffer."""
    buffer = poisoned([size + 2 * margin for size in x.shape] or [2 * margin + 1], x.dtype, x.device)
    view = buffer[tuple(slice(margin, margin + size) for size in x.shape) or margin]
    return view.copy_(x), buffer


def sources(function, *args, arch="sm_90a", **options):
    """The kernels that a call on meta tensors would launch."""
    with devices.rehearsal(devices.named_target(arch)) as found:
        function(*args, **options)
    return found


def problem_of(call, target):
    """What the back end is given for the last product of a call on meta tensors."""
    with mock.patch.object(backend, "specialize", wraps=backend.specialize) as specialize, devices.rehearsal(target):
        call()
    return specialize.call_args.args[0]


def check_gemm(a, b, *, bias=None, activation=None, residual=None, out_dtype=torch.bfloat16, **options):
    """Multiplies into a poisoned output, and compares each element with FP64."""
    exact, size = product(a, b, bias, activation, residual)
    out = poisoned(exact.shape, out_dtype, exact.device)
    given = {"bias": bias, "activation": activation, "residual": residual, "out_dtype": out_dtype}
    assert cf.gemm(a, b, out=out, **given, **options) is out
    assert_close(out, exact, size)
    return out
