"""A plain FP8 matrix product, spelled as it would be for Helion."""

import torch

import cute_fp8 as cf
import cute_fp8.language as cl


@cf.kernel(backend="cute")
def fp8_gemm(x, y):
    m, k = x.size()
    n = y.size(1)
    out = torch.empty([m, n], dtype=torch.bfloat16, device=x.device)
    for tile_m, tile_n in cl.tile([m, n]):
        acc = cl.zeros([tile_m, tile_n], dtype=torch.float32)
        for tile_k in cl.tile(k):
            acc = cl.dot(x[tile_m, tile_k], y[tile_k, tile_n], acc=acc)
        out[tile_m, tile_n] = acc.to(out.dtype)
    return out


def make_inputs(m, n, k, device):
    """The weight is stored as (N, K), as in `nn.Linear`: the tensor cores read both operands along K."""
    x, weight = (torch.randn(rows, k, device=device).to(torch.float8_e4m3fn) for rows in (m, n))
    return x, weight.T


def formula(x, y):
    return x.double() @ y.double()


if __name__ == "__main__":
    inputs = make_inputs(256, 512, 1024, "cuda" if torch.cuda.is_available() else "cpu")
    exact = formula(*inputs)
    error = (fp8_gemm(*inputs).double() - exact).norm() / exact.norm()
    print(f"relative error against FP64: {error:.1e}")
    assert error < 5e-3
