"""Attention scores for a batch of heads, with tanh soft-capping and a causal mask."""

import math

import torch

import cute_fp8 as cf
import cute_fp8.language as cl


@cf.kernel(backend="cute")
def causal_scores(queries, keys, scale, cap):
    heads, m, depth = queries.size()
    out = torch.empty([heads, m, keys.size(1)], dtype=torch.bfloat16, device=queries.device)
    for h, i, j in cl.tile(out.size()):
        acc = cl.zeros([h, i, j])
        for k in cl.tile(depth):
            acc = torch.baddbmm(acc, queries[h, i, k], keys[h, j, k].transpose(1, 2))
        scores = cap * torch.tanh(acc * (scale / cap))
        out[h, i, j] = torch.where(i.index[:, None] >= j.index[None, :], scores, -math.inf)
    return out


def make_inputs(m, n, k, device, heads=3):
    """The two floats are passed at each launch, so other values need no new kernel."""
    queries, keys = (torch.randn(heads, rows, k, device=device).to(torch.float8_e4m3fn) for rows in (m, n))
    return queries, keys, (k + 1) ** -0.5, 2.5


def formula(queries, keys, scale, cap):
    scores = cap * torch.tanh(queries.double() @ keys.double().mT * scale / cap)
    return scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -math.inf)


if __name__ == "__main__":
    inputs = make_inputs(256, 256, 128, "cuda" if torch.cuda.is_available() else "cpu")
    out, exact = causal_scores(*inputs).double(), formula(*inputs)
    assert torch.equal(out.isinf(), exact.isinf())
    error = (out - exact).nan_to_num().norm() / exact.tril().norm()
    print(f"relative error against FP64: {error:.1e}")
    assert error < 5e-3
