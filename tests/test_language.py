"""What the tile language can say, against eager torch in FP64."""

import math

import pytest
import torch
import torch.nn.functional as F
from reference import E4M3, E5M2, E8M0, assert_close, assert_product, poisoned, product, random_data, real

import cute_fp8 as cf
import cute_fp8.language as cl

M, N, K = 70, 272, 400


def matrices(device, m=M, n=N, k=K, dtype=E4M3):
    return random_data((m, k), dtype, device), random_data((n, k), dtype, device).T


@cf.kernel
def pointwise(functions, x, y, dtype=torch.float32):
    out = torch.full([len(functions), *x.shape], 7, dtype=dtype, device=x.device)
    for i, j in cl.tile(x.shape):
        for at in range(len(functions)):
            out[at, i, j] = functions[at](x[i, j], y[i, j])
    return out


@cf.kernel
def summed(update, x, w, block=None, finish=lambda acc, i, j: acc):
    out = torch.full([x.size(0), w.size(1)], math.nan, device=x.device)
    for i, j in cl.tile(out.shape):
        acc = cl.zeros([i, j])
        for k in cl.tile(x.size(1), block_size=block):
            acc = update(acc, x[i, k], w[k, j], k)
        out[i, j] = finish(acc, i, j)
    return out


def plain(acc, a, b, k):
    return acc + a @ b


FLOAT_FUNCTIONS = [
    *(lambda x, y, f=f: f(x) for f in (F.relu, F.relu6, F.gelu, F.silu, F.elu, F.celu, F.selu, F.softplus, F.mish)),
    *(lambda x, y, f=f: f(x) for f in (F.hardswish, F.hardsigmoid, F.hardtanh, F.softsign, F.logsigmoid, F.sigmoid)),
    *(lambda x, y, f=f: f(x) for f in (F.tanhshrink, F.softshrink, F.hardshrink, F.leaky_relu, torch.special.expit)),
    *(lambda x, y, f=f: f(x) for f in (torch.sinh, torch.cosh, torch.erfc, torch.frac, torch.sign, torch.square)),
    *(lambda x, y, f=f: f(x) for f in (torch.floor, torch.ceil, torch.round, torch.trunc, torch.expm1, torch.exp2)),
    *(lambda x, y, f=f: f(x.abs() + 0.1) for f in (torch.log, torch.log2, torch.log10, torch.log1p, torch.rsqrt)),
    lambda x, y: F.gelu(x, approximate="tanh") + F.leaky_relu(y, 0.2) + F.softplus(x, 2.0, 3.0) + F.elu(y, 0.5),
    lambda x, y: x.clamp(-1, 0.5) + torch.clip(x, max=y) + x.clamp_min(0.25) + torch.max(x, y) - x.minimum(y),
    lambda x, y: x**2 + x**3 + 2**y + x.abs() ** 0.5 + (y.abs() + 1) ** -1.5 + torch.pow(x.abs() + 1, y),
    lambda x, y: x.masked_fill((x > 0) & ~(y > 0) | (x == y), -3.0) + x.where(y < 0, y) + torch.where(x >= y, 1, 0.5),
    lambda x, y: torch.logical_or(x > 1, torch.logical_not(y > 0)).float() * (x != y) - (x <= 0).to(x.dtype),
    lambda x, y: torch.add(x, y, alpha=3) - torch.sub(x, y, alpha=0.5) + 3 / (1 + x * x) - (2 - y) + -x,
    lambda x, y: torch.lerp(x, y, 0.3) + torch.addcmul(x, x, y, value=2) + F.threshold(x, 0.1, 5.0) + (x / 4).tan(),
    lambda x, y: x.clone().mul_(2).add_(y).relu_() + F.silu(y * 1, inplace=True) + torch.ones_like(x),
    lambda x, y: torch.nan_to_num(x.log(), 2.0) + x.sqrt().isnan() + (1 / (x * 0)).isinf() + y.isfinite(),
    lambda x, y: x.T.unsqueeze(0).transpose(1, 2).squeeze(0) + y.t().mT[None, :, :][0] + torch.full_like(x, 2.5),
    lambda x, y: x.sin() * y.cos() + x.erf() + y.tanh() + x.exp() + (y.abs() + 1).reciprocal(),
]


@pytest.mark.parametrize("first", range(0, len(FLOAT_FUNCTIONS), 8))
def test_float_functions(first, device):
    functions = FLOAT_FUNCTIONS[first : first + 8]
    x, y = torch.randn(2, 9, 40, device=device)
    exact = torch.stack([function(x.double(), y.double()) for function in functions])
    torch.testing.assert_close(pointwise(functions, x, y).double(), exact, rtol=1e-4, atol=2e-5)


def test_integer_functions(device):
    functions = [
        lambda x, y: x // 7 + x % 5 + (x << 2) - (y >> 1) + x // y + x % y,
        lambda x, y: (x & y) | (~x ^ 3),
        lambda x, y: torch.div(x, y, rounding_mode="trunc") + x.abs().clamp(3, 50) + x.sign() + x**2,
        lambda x, y: x.to(torch.int8) * y.to(torch.int8) + x.to(torch.uint8),
        lambda x, y: (x.long() * 2**33 + y) // 2**30 + (x * 0.5).int(),
    ]
    x = torch.randint(-999, 999, (9, 40), dtype=torch.int32, device=device)
    y = torch.randint_like(x, -9, 9) * 2 + 1
    exact = torch.stack([function(x, y).int() for function in functions])
    assert torch.equal(pointwise(functions, x, y, torch.int32), exact)


def test_narrow_floats_round_where_torch_does(device):
    functions = [
        lambda x, y: x * y + x,
        lambda x, y: x * 1.1 - y.half(),
        lambda x, y: (x.half() * y.half()).float() * y,
        lambda x, y: x.float().type_as(y) > 0.3,
    ]
    x, y = torch.randn(2, 9, 40, device=device).bfloat16()
    assert torch.equal(pointwise(functions, x, y), torch.stack([function(x, y).float() for function in functions]))


def test_casts_have_the_bits_of_cf_cast(device):
    modes = [
        (E4M3, {}),
        (E5M2, {"saturate": False}),
        (E4M3, {"rounding": "zero"}),
        (E8M0, {"rounding": "up"}),
        (E4M3, {"rounding": "stochastic", "seed": 2**40 + 5}),
    ]
    x = torch.randn(9, 40, device=device) * torch.logspace(-4, 5, 40, device=device)
    functions = [lambda x, y, dtype=dtype, mode=mode: cl.cast(x, dtype, **mode) for dtype, mode in modes]
    exact = [cf.cast(x.cpu(), dtype, **mode).float() for dtype, mode in [*modes, modes[0]]]
    assert torch.equal(pointwise([*functions, lambda x, y: x.to(E4M3)], x, x).cpu(), torch.stack(exact))


@pytest.mark.parametrize(
    "update",
    [
        lambda acc, a, b, k: torch.addmm(acc, a, b),
        lambda acc, a, b, k: cl.dot(a.float(), b.to(torch.bfloat16), acc=acc),
        lambda acc, a, b, k: acc + F.linear(a, b.T),
        lambda acc, a, b, k: acc + (b.T @ a.T).T,
        lambda acc, a, b, k: acc.addmm_(a, b),
        lambda acc, a, b, k: acc - torch.matmul(a, b) * -0.5 + a.mm(b) / 2,
    ],
)
def test_spellings_of_a_product(update):
    x, w = matrices("cpu")
    assert_product(summed(update, x, w), x, w)


@pytest.mark.parametrize("shape", [(M, N, K), (M, N, 1), (M, N, 0), (0, N, K), (M, 0, K)], ids=str)
def test_layouts_and_empty_sizes(shape, device):
    x, w = matrices(device, *shape)
    shifted = random_data((x.numel() + 1,), E4M3, device)[1:].view(x.shape)
    for a, b in [(x, w), (x.T.contiguous().T, w.contiguous()), (shifted, w), (x[:1].expand_as(x), w)]:
        assert_product(summed(plain, a, b), a, b)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_operands(dtype, device):
    x, w = matrices(device, dtype=dtype)
    assert_product(summed(plain, x, w), x, w)


def test_any_pointwise_update(device):
    x, w = matrices(device)
    out = summed(lambda acc, a, b, k: torch.maximum(acc * 0.5, a @ b) + k.id + k.end, x, w, 64)
    exact = size = torch.zeros(M, N, dtype=torch.float64, device=device)
    for number, start in enumerate(range(0, K, 64)):
        block, block_size = product(x[:, start : start + 64], w[start : start + 64])
        exact, size = torch.maximum(exact * 0.5, block) + number + min(start + 64, K), size + block_size
    assert_close(out, exact, size + exact.abs())


def test_fast_accum_is_asked_for_by_kernel_or_by_dot(device):
    x, w = matrices(device)
    fast = lambda acc, a, b, k: cl.dot(a, b, acc=acc, fast_accum=True)  # noqa: E731
    for kernel, update, expected in [(summed, plain, False), (summed, fast, True)]:
        assert kernel.trace((update, x, w), {}).launches[0].program.loops[0].fast_accum is expected
    exact, size = product(x, w)
    assert_close(summed.with_options(fast_accum=True)(plain, x, w), exact, 4 * size)


def test_ways_to_read_a_scale(device):
    x, w = matrices(device)
    one, none, rows, columns = (torch.rand(shape, device=device) + 0.5 for shape in [(1,), (), (M, 1), (1, N)])
    wide = rows.expand(M, N)

    def finish(acc, i, j):
        acc = acc * (one[0] * none[()].float() / 2) * none * one * cl.load(one, [0]) * one.item()
        return acc * rows[i, :] * rows[i, j] * wide[i, j] * rows.view(-1)[i].unsqueeze(-1) * columns[0, j]

    factor = real(one) ** 4 * real(none) ** 2 / 2 * real(rows) ** 4 * real(columns)
    exact, size = product(x, w)
    assert_close(summed(plain, x, w, finish=finish), exact * factor, size * factor)


def test_halves_of_one_weight(device):
    @cf.kernel
    def gated(x, w):
        n = cl.specialize(w.size(1)) // 2
        out = x.new_empty([x.size(0), n], dtype=torch.float32)
        for i, j in cl.tile(out.shape):
            sums = [0, cl.zeros([i, j])]
            for k in cl.tile(x.size(1)):
                sums[0] += x[i, k] @ w[k, j.index + n]
                sums[1] += x[i, k] @ w[k, 2 * j.index + 1]
            out[i, j] = sums[0] - sums[1]
        return out

    x, w = matrices(device)
    (first, first_size), (second, second_size) = product(x, w[:, N // 2 :]), product(x, w[:, 1::2])
    assert_close(gated(x, w), first - second, first_size + second_size)


def test_k_loops_in_sequence_and_in_a_slice(device):
    @cf.kernel
    def adapted(x, w, low, up):
        out = x.new_empty([x.size(0), w.size(1)], dtype=torch.float32)
        for i in cl.tile(out.size(0)):
            for j in cl.tile(out.size(1)):
                acc = low[i, :] @ up[:, j]
                for k in cl.tile(128, x.size(1)):
                    acc += x[i, k] @ w[k, j]
                out[i, j] = acc
        return out

    (x, w), (low, up) = matrices(device), matrices(device, k=16, dtype=torch.bfloat16)
    (main, main_size), (extra, extra_size) = product(x[:, 128:], w[128:]), product(low, up)
    assert_close(adapted(x, w, low, up), main + extra, main_size + extra_size)


@pytest.mark.parametrize("batches_of_w", [3, 1])
def test_a_batch_loop_around_the_tiles(batches_of_w, device):
    @cf.kernel
    def batched(x, w, scale):
        out = x.new_empty([*x.shape[:2], w.size(1)], dtype=torch.float32)
        for b in cl.grid(x.size(0)):
            for j, i in cl.tile([out.size(2), out.size(1)]):
                acc = cl.zeros([i, j])
                for k in cl.tile(x.size(2)):
                    acc += x[b, i, k] @ w.mT[b, k, j]
                out[b, i, j] = acc * scale[b] + b
        return out

    x, w = random_data((3, M, K), E4M3, device), random_data((batches_of_w, N, K), E5M2, device)
    scale, number = torch.rand(3, device=device), torch.arange(3, device=device).view(3, 1, 1)
    exact, size = (each * scale.view(3, 1, 1) + number for each in product(x, w.mT))
    assert_close(batched(x, w, scale), exact, size)


def test_reductions_ignore_the_padding(device):
    @cf.kernel
    def statistics(x):
        out = torch.full([3, x.size(0), -(-x.size(1) // 64)], math.nan, device=x.device)
        centred = torch.empty_like(x)
        for i, j in cl.tile(x.shape, block_size=[None, 64]):
            shifted = x[i, j] - 9
            out[0, i, j.id] = shifted.sum(-1)
            out[1, i, j.begin // 64] = torch.amax(shifted, dim=1)
            out[2, i, j.id] = (-shifted).amin([1])
            centred[i, j] = shifted - shifted.mean(1, keepdim=True)
        return out, centred

    x = torch.randn(M, N, device=device)
    out, centred = statistics(x)
    runs = (x.double() - 9).split(64, 1)
    exact = torch.stack([torch.stack([run.sum(1), run.amax(1), -run.amax(1)]) for run in runs], 2)
    torch.testing.assert_close(out.double(), exact, rtol=1e-5, atol=1e-5)
    exact = torch.cat([run - run.mean(1, keepdim=True) for run in runs], 1)
    torch.testing.assert_close(centred.double(), exact, rtol=1e-5, atol=1e-5)


def test_reductions_over_rows_and_whole_tiles():
    @cf.kernel
    def maxima(x):
        columns, blocks = x.new_empty([3, x.size(1)]), x.new_empty([3, 2])
        for i, j in cl.tile(x.shape, block_size=32):
            columns[i.id, j], blocks[i.id, j.id] = x[i, j].amax(0), x[i, j].max()
        return columns, blocks

    x = torch.randn(70, 40)
    columns, blocks = maxima(x)
    assert torch.equal(columns, torch.stack([run.amax(0) for run in x.split(32)]))
    assert torch.equal(blocks, torch.stack([run.amax(1) for run in columns.split(32, 1)], 1))


def test_updates_in_place_see_the_right_values(device):
    @cf.kernel
    def accumulate(total, x, before, after):
        for i, j in cl.tile(x.shape):
            old = total[i, j]
            total[i, j] += x[i, j]
            before[i, j] = old
            after[i, j] = total[i, j] * 2

    total, x = torch.randn(2, M, N, device=device).bfloat16()
    start, (before, after) = total.clone(), poisoned((2, M, N), torch.float32, device)
    accumulate(total, x, before, after)
    assert torch.equal(total, start + x) and torch.equal(before, start.float()) and torch.equal(after, total * 2.0)


def test_groups(device):
    @cf.kernel
    def experts(x, w, scale, offs, out):
        for g, i, j in cl.grouped_tile(offs, out.shape):
            acc = cl.zeros([i, j])
            for k in cl.tile(x.size(1)):
                acc += x[i, k] @ w[g, j, k].T
            out[i, j] = acc * scale[g, j]

    x, w, scale = matrices(device)[0], random_data((4, N, K), E4M3, device), torch.rand(4, N, device=device)
    for ends in ([9, 9, 50, 61], [0, 0, 0, 0], []):
        out, groups = poisoned((M, N), torch.float32, device), len(ends)
        experts(x, w[:groups], scale[:groups], torch.tensor(ends, dtype=torch.int32, device=device), out)
        exact, size = torch.zeros(2, M, N, dtype=torch.float64, device=device)
        for group, rows in enumerate(map(slice, [0, *ends], ends)):
            exact[rows], size[rows] = (each * scale[group] for each in product(x[rows], w[group].T))
        assert_close(out, exact, size)


def test_host_code_runs_at_each_call_around_two_loops(device):
    @cf.kernel
    def twice(x, rows, counter, gain):
        counter.add_(1)
        picked = (x * gain)[rows].reshape(-1, x.size(-1))
        first, second = torch.zeros_like(picked), torch.empty(picked.shape[::-1], device=x.device)
        for i, j in cl.tile(picked.shape):
            first[i, j] = picked[i, j] + 1
        for i, j in cl.tile(picked.shape):
            second[j, i] = first[i, j].T * 2
        return {"view": second.T.view(2, 4, -1), "half": first.half(), "gain": gain / 2}

    counter = torch.zeros((), device=device)
    for gain in (2.0, 4.0):
        x, rows = torch.randn(5, 4, 32, device=device), torch.randint(5, (2,), device=device)
        result, first = twice(x, rows, counter, gain), x[rows] * gain + 1
        assert torch.equal(result["view"], first * 2) and torch.equal(result["half"], first.half().view(8, 32))
        assert result["gain"] == gain / 2
    assert counter == 2


def test_scaled_tensors_go_in_and_come_out():
    @cf.kernel
    def transposed(x):
        data = torch.empty(x.T.shape, dtype=x.dtype)
        for i, j in cl.tile(data.shape):
            data[i, j] = x.T.data[i, j]
        return cf.ScaledTensor(data, x.scale.T, "column")

    for _ in range(3):
        x = cf.quantize(torch.randn(5, 32))
        assert torch.equal(real(transposed(x)), real(x).T) and torch.equal(real(transposed(x)), real(x.T))


def test_the_reference_back_end_runs_anywhere(device):
    x, w = matrices(device)
    exact, size = product(x, w)
    with torch.autocast(device.type):
        out = summed.with_options(backend="reference")(plain, x, w)
    assert_close(out.cpu(), exact.cpu(), size.cpu())


def test_batch_invariant_rows_keep_their_bits():
    x, w = matrices("cpu")
    kernel = summed.with_options(batch_invariant=True)
    assert torch.equal(kernel(plain, x[:1], w), kernel(plain, x, w)[:1])
