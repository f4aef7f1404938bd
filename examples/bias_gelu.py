"""Row scales, a bias and GELU. The pre-activation is stored too, as a backward pass would need it."""

import torch
import torch.nn.functional as F

import cute_fp8 as cf
import cute_fp8.language as cl


@cf.kernel(backend="cute")
def bias_gelu(x, w, x_scale, w_scale, bias):
    out = torch.empty([x.size(0), w.size(0)], dtype=torch.bfloat16, device=x.device)
    before = torch.empty_like(out)
    for i, j in cl.tile(out.size()):
        acc = cl.zeros([i, j])
        for k in cl.tile(x.size(1)):
            acc += x[i, k] @ w[j, k].T
        acc = acc * x_scale[i, None] * w_scale[j] + bias[j]
        before[i, j] = acc
        out[i, j] = F.gelu(acc)
    return out, before


def make_inputs(m, n, k, device):
    x, w = torch.randn(m, k, device=device), torch.randn(n, k, device=device)
    x_scale, w_scale = torch.rand(m, device=device) + 0.5, (torch.rand(n, device=device) + 0.5) / (k + 1) ** 0.5
    bias = torch.randn(n, dtype=torch.bfloat16, device=device)
    return x.to(torch.float8_e4m3fn), w.to(torch.float8_e4m3fn), x_scale, w_scale, bias


def formula(x, w, x_scale, w_scale, bias):
    before = F.linear(x.double() * x_scale[:, None], w.double() * w_scale[:, None], bias.double())
    return F.gelu(before), before


if __name__ == "__main__":
    inputs = make_inputs(256, 512, 1024, "cuda" if torch.cuda.is_available() else "cpu")
    pairs = zip(bias_gelu(*inputs), formula(*inputs), strict=True)
    error = max((out.double() - exact).norm() / exact.norm() for out, exact in pairs)
    print(f"relative error against FP64: {error:.1e}")
    assert error < 5e-3
