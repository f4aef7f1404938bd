"""A kernel that takes its epilogue as a function. Tensors that the function captures become arguments."""

import torch

import cute_fp8 as cf
import cute_fp8.language as cl


@cf.kernel(backend="cute")
def matmul(x, y, epilogue=lambda acc, tile: acc):
    out = x.new_empty([x.size(0), y.size(1)], dtype=torch.bfloat16)
    for i, j in cl.tile(out.size()):
        acc = cl.zeros([i, j])
        for k in cl.tile(x.size(1)):
            acc = torch.addmm(acc, x[i, k], y[k, j])
        out[i, j] = epilogue(acc, (i, j))
    return out


def bias_relu(x, y, bias):
    """Each call makes a new lambda around another tensor, and all of them share one trace and one compiled kernel."""
    return matmul(x, y, epilogue=lambda acc, tile: torch.relu(acc + bias[tile[1]]))


def make_inputs(m, n, k, device):
    x, y = torch.randn(m, k, device=device), torch.randn(n, k, device=device).T
    return x.to(torch.float8_e4m3fn), y.to(torch.float8_e5m2), torch.randn(n, device=device) * k**0.5


def formula(x, y, bias):
    return torch.relu(x.double() @ y.double() + bias)


if __name__ == "__main__":
    x, y, first_bias = make_inputs(256, 512, 1024, "cuda" if torch.cuda.is_available() else "cpu")
    for bias in (first_bias, -first_bias):
        exact = formula(x, y, bias)
        error = (bias_relu(x, y, bias).double() - exact).norm() / exact.norm()
        print(f"relative error against FP64: {error:.1e}")
        assert error < 5e-3
