"""SwiGLU that quantizes its own output to E4M3 in 1 × 128 blocks, ready for the next product."""

import torch
import torch.nn.functional as F

import cute_fp8 as cf
import cute_fp8.language as cl


@cf.kernel(backend="cute")
def swiglu_quantized(x, gate, up, x_scale, w_scale):
    m, n = x.size(0), gate.size(0)
    out = torch.empty([m, n], dtype=torch.float8_e4m3fn, device=x.device)
    out_scale = torch.empty([m, (n + 127) // 128], dtype=torch.float32, device=x.device)
    for i, j in cl.tile([m, n], block_size=[None, 128]):
        g = u = cl.zeros([i, j])
        for k in cl.tile(x.size(1)):
            g = g + x[i, k] @ gate[j, k].T
            u = u + x[i, k] @ up[j, k].T
        hidden = F.silu(g * x_scale[i, None] * w_scale[0, j]) * (u * x_scale[i, None] * w_scale[1, j])
        scale = (hidden.abs().amax(dim=1) / 448).clamp(min=1e-30)
        out[i, j] = hidden * scale.reciprocal()[:, None]
        out_scale[i, j.id] = scale
    return out, out_scale


def make_inputs(m, n, k, device):
    """`w_scale` holds the row scales of `gate`, and then those of `up`."""
    operands = [torch.randn(rows, k, device=device).to(torch.float8_e4m3fn) for rows in (m, n, n)]
    return *operands, (torch.rand(m, device=device) + 0.5) / (k + 1) ** 0.5, torch.rand(2, n, device=device) + 0.5


def formula(x, gate, up, x_scale, w_scale):
    """The values that the two outputs stand for."""
    g, u = (x.double() @ w.double().T * x_scale[:, None] * s for w, s in zip((gate, up), w_scale, strict=True))
    return F.silu(g) * u


if __name__ == "__main__":
    inputs = make_inputs(256, 512, 1024, "cuda" if torch.cuda.is_available() else "cpu")
    exact = formula(*inputs)
    out = cf.ScaledTensor(*swiglu_quantized(*inputs), (1, 128))
    error = (out.dequantize().double() - exact).norm() / exact.norm()
    print(f"relative error against FP64: {error:.1e}")
    assert error < 4e-2  # E4M3 has three bits of mantissa
