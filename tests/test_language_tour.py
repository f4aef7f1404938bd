"""Kernels that no example foresees. Each is held against FP64, and compiled for Hopper."""

import math

import pytest
import torch
import torch.nn.functional as F
from reference import E4M3, E5M2, E8M0, assert_close, random_data, random_scale, real

import cute_fp8 as cf
import cute_fp8.language as cl
from codegen.compiler import compile_source
from cute_fp8 import devices

BF16, FP16 = torch.bfloat16, torch.float16
M, N, K = 37, 200, 272
TOUR = {}


def stop(function):
    """Each takes a maker of random tensors, and gives a kernel, its arguments, and exact results with their sizes."""
    TOUR[function.__name__] = function
    return function


def times(a, w):
    return real(a) @ real(w).mT, real(a).abs() @ real(w).abs().mT


@stop
def low_rank_adapter(make):
    def kernel(x, w, w_scale, down, up, alpha):
        out = x.new_empty(x.size(0), w.size(0))
        for i, j in cl.tile(out.shape):
            base = F.linear(x[i, :], w[j, :]) * w_scale[j]
            out[i, j] = torch.addmm(base, down[i, :], up[j, :].t(), alpha=alpha / down.size(1))
        return out

    x, w, s, down, up = make(M, K), make(N, K, dtype=E4M3), make(N), make(M, 16), make(N, 16)
    (base, size), (extra, more) = times(x, w), times(down, up)
    return kernel, (x, w, s, down, up, 8.0), [(base * real(s) + extra / 2, size * real(s).abs() + more)]


@stop
def rotary_embedding(make):
    def kernel(x, w, positions):
        half = w.size(0) // 2
        out = torch.empty(x.size(0), half, 2, dtype=FP16, device=x.device)
        for i, j in cl.tile([x.size(0), half]):
            even, odd = cl.zeros([i, j]), cl.zeros([i, j])
            for k in cl.tile(x.size(1)):
                even += x[i, k] @ w[2 * j.index, k].T
                odd += x[i, k] @ w[2 * j.index + 1, k].T
            angle = positions[i].float()[:, None] * (10000 ** (-j.index / half))[None, :]
            out[i, j, 0] = even * angle.cos() - odd * angle.sin()
            out[i, j, 1] = even * angle.sin() + odd * angle.cos()
        return out.flatten(1)

    x, w = make(M, K, dtype=E4M3), make(N, K, dtype=E4M3)
    positions = torch.arange(M, device=x.device) % 5
    exact, size = (t.view(M, -1, 2) for t in times(x, w))
    angle = positions[:, None] * 10000 ** (-torch.arange(N // 2, device=x.device).double() / (N // 2))
    turned = torch.view_as_real(torch.view_as_complex(exact) * torch.polar(torch.ones_like(angle), angle))
    return kernel, (x, w, positions), [(turned.flatten(1), size.sum(-1).repeat_interleave(2, 1))]


@stop
def cross_entropy_in_parts(make):
    def kernel(x, w, targets):
        blocks = -(-w.size(0) // 128)
        peak, mass, picked = torch.empty(3, x.size(0), blocks, device=x.device).unbind()
        for i, j in cl.tile([x.size(0), w.size(0)], block_size=[None, 128]):
            logits = x[i, :] @ w[j, :].T / math.sqrt(x.size(1))
            top = logits.amax(dim=1, keepdim=True)
            peak[i, j.id] = top.squeeze(1)
            mass[i, j.id] = (logits - top).exp().sum(1)
            picked[i, j.id] = torch.where(targets[i, None] == j.index, logits, 0).sum(1)
        return (peak + mass.log()).logsumexp(1) - picked.sum(1)

    x, w = make(M, K, dtype=E4M3), make(N, K, dtype=E5M2)
    targets = torch.randint(N, (M,), device=x.device)
    exact, size = (t / math.sqrt(K) for t in times(x, w))
    return kernel, (x, w, targets), [(F.cross_entropy(exact, targets, reduction="none"), 2 * size.amax(1))]


@stop
def normalized_heads(make):
    def kernel(x, w, gain, eps):
        out = x.new_empty(x.size(0), w.size(0))
        for i, j in cl.tile(out.size(), block_size=[None, 64]):
            q = x[i, :] @ w[j, :].T
            out[i, j] = q * torch.rsqrt(q.pow(2).mean(-1, keepdim=True) + eps) * gain[j]
        return out

    x, w, gain = make(M, K), make(192, K), make(192)
    exact, size = (t.view(M, 3, 64) for t in times(x, w))
    factor = (exact.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * real(gain).view(3, 64)
    return kernel, (x, w, gain, 1e-6), [((exact * factor).flatten(1), (4 * size * factor.abs()).flatten(1))]


@stop
def asymmetric_weights(make):
    def kernel(x, codes, scale, zero, sums):
        out = torch.empty([x.size(0), codes.size(0)], device=x.device)
        for i, j in cl.tile(out.size()):
            acc = 0
            for k in cl.tile(x.size(1), block_size=64):
                raw = cl.dot(x[i, k], codes[j, k].to(x.dtype).T)
                acc = acc + (raw - sums[i, k.id][:, None] * zero[j, k.id]) * scale[j, k.id]
            out[i, j] = acc
        return out

    x, codes = make(M, 256, dtype=FP16), make(N, 256, dtype=torch.uint8)
    scale, zero = make(N, 4, dtype=FP16), make(N, 4, dtype=torch.uint8)
    spread = real(scale).repeat_interleave(64, 1)
    exact = real(x) @ ((real(codes) - real(zero).repeat_interleave(64, 1)) * spread).T
    sums = real(x).view(M, 4, 64).sum(-1).float()
    return kernel, (x, codes, scale, zero, sums), [(exact, times(x, 512 * spread)[1])]


@stop
def sliding_window_scores(make):
    def kernel(q, keys, slopes, window):
        out = torch.empty(q.size(0), q.size(1), keys.size(1), dtype=BF16, device=q.device)
        for h in cl.grid(q.size(0)):
            for i, j in cl.tile(out.shape[1:]):
                distance = (i.index[:, None] - j.index[None, :]).abs()
                scores = q[h, i, :] @ keys[h, j, :].T - slopes[h] * distance
                out[h, i, j] = scores.masked_fill(distance > window, -1e4)
        return out

    q, keys, slopes = make(3, M, 64, dtype=E4M3), make(3, N, 64, dtype=E4M3), make(3, dtype=torch.float32)
    distance = (torch.arange(M)[:, None] - torch.arange(N)).abs().to(q.device)
    exact, size = times(q, keys)
    penalty = real(slopes)[:, None, None] * distance
    return kernel, (q, keys, slopes, 20), [((exact - penalty).masked_fill(distance > 20, -1e4), size + penalty.abs())]


@stop
def weight_update_in_place(make):
    def kernel(weight, moment, gradient, x, rate, decay):
        for i, j in cl.tile(weight.size()):
            moment[i, j] = torch.lerp(gradient[:, i].T @ x[:, j], moment[i, j], decay)
            weight[i, j] -= rate * moment[i, j]
        return weight, moment

    weight, moment = make(M, N, dtype=torch.float32), make(M, N, dtype=torch.float32)
    gradient, x = make(K, M, dtype=E5M2), make(K, N, dtype=E4M3)
    step, size = times(gradient.T, x.T)
    new = 0.75 * real(moment) + 0.25 * step
    return kernel, (weight, moment, gradient, x, 0.5, 0.75), [(real(weight) - new / 2, size), (new, size)]


@stop
def complex_product(make):
    def kernel(a, b):
        out = torch.empty(2, a.size(1), b.size(1), device=a.device)
        for i, j in cl.tile(out.shape[1:]):
            re = im = cl.zeros([i, j])
            for k in cl.tile(a.size(2)):
                re = re + a[0, i, k] @ b[0, j, k].T - a[1, i, k] @ b[1, j, k].T
                im = im + a[0, i, k] @ b[1, j, k].T + a[1, i, k] @ b[0, j, k].T
            out[0, i, j], out[1, i, j] = re, im
        return out[0], out[1]

    a, b = make(2, M, K, dtype=E4M3), make(2, N, K, dtype=E4M3)
    exact = torch.complex(*real(a)) @ torch.complex(*real(b)).T
    size = real(a).abs().sum(0) @ real(b).abs().sum(0).T
    return kernel, (a, b), [(exact.real, size), (exact.imag, size)]


@stop
def causal_convolution(make):
    def kernel(x, taps, bias):
        width = taps.size(0)
        out = x.new_empty(x.size(0) - width + 1, taps.size(1))
        for i, j in cl.tile(out.size()):
            acc = bias[j][None, :].float()
            for k in cl.tile(x.size(1)):
                for t in range(width):
                    acc = acc + x[i + t, k] @ taps[t, j, k].T
            out[i, j] = F.silu(acc)
        return out

    x, taps, bias = make(M + 2, 72), make(3, N, 72), make(N)
    exact, size = (sum(parts) for parts in zip(*(times(x[t : t + M], taps[t]) for t in range(3)), strict=True))
    return kernel, (x, taps, bias), [(F.silu(exact + real(bias)), 2 * size)]


@stop
def both_layouts_and_column_sums(make):
    def kernel(x, w):
        out, flipped = x.new_empty(x.size(0), w.size(0)), x.new_empty(w.size(0), x.size(0))
        sums = torch.empty(-(-x.size(0) // 32), w.size(0), device=x.device)
        for i, j in cl.tile(out.size(), block_size=[32, None]):
            y = torch.relu(x[i, :] @ w[j, :].T)
            out[i, j], flipped[j, i], sums[i.id, j] = y, y.T, y.sum(0)
        return out, flipped, sums.sum(0)

    x, w = make(M, K), make(N, K, dtype=torch.int8)
    exact, size = times(x, w)
    exact = exact.relu()
    return kernel, (x, w), [(exact, size), (exact.T, size.T), (exact.sum(0), size.sum(0))]


@stop
def gated_experts(make):
    def kernel(x, gate, up, routing, offs):
        out = torch.empty(x.size(0), gate.size(1), dtype=BF16, device=x.device)
        for e, i, j in cl.grouped_tile(offs, out.size()):
            g, u = x[i, :] @ gate[e, j, :].T, x[i, :] @ up[e, j, :].T
            out[i, j] = g.sigmoid() * u.clamp(-7, 7) * routing[i, None]
        return out

    x, gate, up = make(M, K, dtype=E4M3), make(3, N, K, dtype=E4M3), make(3, N, K, dtype=E4M3)
    routing, offs = make(M), torch.tensor([5, 5, M], dtype=torch.int32, device=x.device)
    (g, size), (u, more) = ([torch.cat([t[0, :5], t[2, 5:]]) for t in times(x, w)] for w in (gate, up))
    weight = real(routing)[:, None]
    return (
        kernel,
        (x, gate, up, routing, offs),
        [(g.sigmoid() * u.clamp(-7, 7) * weight, 2 * (size + more) * weight.abs())],
    )


@stop
def best_matching_chunk(make):
    def kernel(x, w, scale):
        out = torch.empty(x.size(0), w.size(0), device=x.device)
        for i, j in cl.tile(out.size()):
            best = cl.full([i, j], -math.inf)
            for k in cl.tile(x.size(1), block_size=64):
                best = torch.maximum(best, x[i, k] @ w[j, k].T * scale[j, k.id].float())
            out[i, j] = best
        return out

    x, w = make(M, 256, dtype=E4M3), make(N, 256, dtype=E4M3)
    scale = random_scale((N, 4), E8M0, x.device)
    chunks = times(x.view(M, 4, 64).transpose(0, 1), w.view(N, 4, 64).transpose(0, 1))
    return kernel, (x, w, scale), [tuple((t * real(scale).T[:, None]).amax(0) for t in chunks)]


@stop
def cosine_similarity_of_two_passes(make):
    def kernel(x, w):
        hidden = x.new_empty(x.size(0), w.size(0))
        for i, j in cl.tile(hidden.size()):
            hidden[i, j] = (x[i, :] @ w[j, :].T > 0).to(x.dtype)
        norms = hidden.float().norm(dim=1)
        out = torch.empty(x.size(0), x.size(0), device=x.device)
        for i, j in cl.tile(out.size()):
            out[i, j] = hidden[i, :] @ hidden[j, :].T / torch.outer(norms[i], norms[j])
        return out

    x, w = make(M, K).round(), make(N, K).round()  # whole numbers, so that no sign is in doubt
    unit = F.normalize((times(x, w)[0] > 0).double())
    return kernel, (x, w), [times(unit, unit)]


@stop
def layer_norm_of_a_narrow_output(make):
    def kernel(x, w):
        out = x.new_empty(x.size(0), w.size(0))
        for i, j in cl.tile(out.size(), block_size=[None, w.size(0)]):
            y = x[i, :] @ w[j, :].T
            out[i, j] = (y - y.mean(1, keepdim=True)) / y.std(1, correction=0, keepdim=True)
        return out

    x, w = make(M, K), make(40, K)
    exact, size = times(x, w)
    return kernel, (x, w), [(F.layer_norm(exact, (40,), eps=0), size)]


@stop
def router_probabilities(make):
    def kernel(x, w):
        probabilities, logs = torch.empty(2, x.size(0), w.size(0), device=x.device)
        for i, j in cl.tile(logs.size(), block_size=[None, w.size(0)]):
            logits = x[i, :] @ w[j, :].T / 16
            probabilities[i, j], logs[i, j] = F.softmax(logits, dim=-1), logits.log_softmax(1)
        return probabilities, logs

    x, w = make(M, K), make(24, K, dtype=E4M3)
    exact, size = (t / 16 for t in times(x, w))
    return kernel, (x, w), [(exact.softmax(1), size), (exact.log_softmax(1), 2 * size)]


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y.var(1, keepdim=True) + y.norm(dim=1, keepdim=True) + torch.norm(y, p=1, dim=-1)[:, None] + y,
        lambda y: y - y.logsumexp(1)[:, None] + F.normalize(y),
        lambda y: F.layer_norm(y, [y.size(1)]) + F.rms_norm(y, [y.size(1)], eps=0.1),
        lambda y: y / y.size(1) + torch.rsub(y.sigmoid().logit(), 2),
    ],
)
def test_statistics_of_each_tile(device, function):
    @cf.kernel
    def by_runs(x):
        out = torch.empty_like(x)
        for i, j in cl.tile(x.size(), block_size=[None, 32]):
            out[i, j] = function(x[i, j])
        return out

    x = torch.randn(M, 88, device=device)
    exact = torch.cat([function(run) for run in real(x).split(32, 1)], 1)
    torch.testing.assert_close(real(by_runs(x)), exact, rtol=1e-4, atol=1e-3)


def visit(name, device):
    function, arguments, expected = TOUR[name](lambda *shape, dtype=BF16: random_data(shape, dtype, device))
    return cf.kernel(function), arguments, expected


@pytest.mark.parametrize("name", TOUR)
def test_result(device, name):
    kernel, arguments, expected = visit(name, device)
    results = kernel(*arguments)
    for out, (exact, size) in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
        assert_close(out, exact, size)


@pytest.mark.parametrize("name", TOUR)
def test_compiles(name):
    kernel, arguments, _ = visit(name, "cpu")
    for launchable in kernel.launchables(*arguments, target=devices.named_target("sm_90a")):
        compile_source(launchable.source, "sm_90a")
