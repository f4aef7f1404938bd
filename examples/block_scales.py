"""DeepSeek's scaling: one scale for each 1 × 128 block of the activations and each 128 × 128 block of the weight."""

import math

import torch

import cute_fp8 as cf
import cute_fp8.language as cl


@cf.kernel(backend="cute")
def block_scales(x, w, x_scale, w_scale):
    out = torch.empty([x.size(0), w.size(0)], dtype=torch.bfloat16, device=x.device)
    for i, j in cl.tile(out.size()):
        acc = cl.zeros([i, j])
        for k in cl.tile(x.size(1), block_size=128):
            scale = x_scale[i, k.id][:, None] * w_scale[j.index // 128, k.id]
            acc += cl.dot(x[i, k], w[j, k].T) * scale
        out[i, j] = acc
    return out


def make_inputs(m, n, k, device):
    x_scale = torch.rand(m, math.ceil(k / 128), device=device) + 0.1
    w_scale = torch.rand(math.ceil(n / 128), math.ceil(k / 128), device=device) + 0.1
    x, w = (torch.randn(size, device=device).to(torch.float8_e4m3fn) for size in [(m, k), (n, k)])
    return x, w, x_scale, w_scale


def formula(x, w, x_scale, w_scale):
    rows, columns = (torch.arange(size, device=x.device) // 128 for size in w.shape)
    return (x.double() * x_scale[:, columns]) @ (w.double() * w_scale[rows][:, columns]).T


if __name__ == "__main__":
    inputs = make_inputs(256, 512, 1024, "cuda" if torch.cuda.is_available() else "cpu")
    exact = formula(*inputs)
    error = (block_scales(*inputs).double() - exact).norm() / exact.norm()
    print(f"relative error against FP64: {error:.1e}")
    assert error < 5e-3
