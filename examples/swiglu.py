"""SwiGLU with row scales. The two products share each load of `x`, and neither goes to memory."""

import torch
import torch.nn.functional as F

import cute_fp8 as cf
import cute_fp8.language as cl


@cf.kernel(backend="cute")
def swiglu(x, gate, up, x_scale, gate_scale, up_scale):
    out = torch.empty([x.size(0), gate.size(1)], dtype=torch.bfloat16, device=x.device)
    for i, j in cl.tile(out.size()):
        g, u = cl.zeros([i, j]), cl.zeros([i, j])
        for k in cl.tile(x.size(1)):
            g = cl.dot(x[i, k], gate[k, j], acc=g)
            u = cl.dot(x[i, k], up[k, j], acc=u)
        rows = x_scale[i][:, None]
        out[i, j] = F.silu(g * rows * gate_scale[j]) * (u * rows * up_scale[j])
    return out


def make_inputs(m, n, k, device):
    x, gate, up = (torch.randn(rows, k, device=device).to(torch.float8_e4m3fn) for rows in (m, n, n))
    x_scale, gate_scale, up_scale = (torch.rand(size, device=device) + 0.5 for size in (m, n, n))
    return x, gate.T, up.T, x_scale / (k + 1) ** 0.5, gate_scale, up_scale


def formula(x, gate, up, x_scale, gate_scale, up_scale):
    x = x.double() * x_scale[:, None]
    return F.silu(x @ gate.double() * gate_scale) * (x @ up.double() * up_scale)


if __name__ == "__main__":
    inputs = make_inputs(256, 512, 1024, "cuda" if torch.cuda.is_available() else "cpu")
    exact = formula(*inputs)
    error = (swiglu(*inputs).double() - exact).norm() / exact.norm()
    print(f"relative error against FP64: {error:.1e}")
    assert error < 5e-3
