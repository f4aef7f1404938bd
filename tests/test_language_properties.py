"""Random epilogues on random shapes give what eager torch gives."""

import random

import pytest
import torch
import torch.nn.functional as F
from reference import E4M3, E5M2, poisoned

import cute_fp8 as cf
import cute_fp8.language as cl

# None of these magnifies an error much, so one tolerance serves every expression.
UNARY = [torch.tanh, torch.sigmoid, torch.abs, torch.neg, torch.erf, F.relu, F.gelu, F.silu, F.softplus, F.elu, F.mish]
UNARY += [F.hardswish, lambda x: x.clamp(-1, 2), lambda x: (x**2 + 1).rsqrt(), lambda x: (x.abs() + 1).log()]
BINARY = [torch.add, torch.sub, torch.maximum, torch.minimum, lambda x, y: x * y.tanh(), lambda x, y: x / (y * y + 1)]
LEAVES = ["acc", "acc", "acc", "row", "column", "matrix", "block", "scalar"]


def expression(rng, depth):
    """A function of a dict of values, which are tensors or tiles."""
    if depth == 0:
        name = rng.choice(LEAVES)
        return lambda values: values[name]
    first, second = expression(rng, depth - 1), expression(rng, rng.randrange(depth))
    unary, binary, number, shift = rng.choice(UNARY), rng.choice(BINARY), rng.uniform(-2, 2), rng.randint(-9, 9)
    return rng.choice(
        [
            lambda values: unary(first(values)),
            lambda values: binary(first(values), second(values)),
            lambda values: binary(second(values), first(values)) * number,
            lambda values: torch.where(values["i"] + shift > values["j"], first(values), second(values)),
            lambda values: first(values) + values["alpha"] * (values["j"] % 3 == 0),
        ]
    )


@cf.kernel
def fused(epilogue, x, w, row, column, matrix, block, scalar, alpha, out):
    for i, j in cl.tile(out.shape):
        acc = cl.zeros([i, j])
        for k in cl.tile(x.size(1)):
            acc = cl.dot(x[i, k], w[j, k].T, acc=acc)
        values = {"acc": acc / 16, "row": row[i, None], "column": column[j].float(), "matrix": matrix[i, j].float()}
        values |= {"block": block[i.index // 8, j.index // 32], "scalar": scalar[()], "alpha": alpha}
        out[i, j] = epilogue(values | {"i": i.index[:, None], "j": j.index[None, :]}) + values["acc"]


def check(seed, device):
    rng = random.Random(seed)
    epilogue = expression(rng, rng.randint(2, 5))
    m, n, k = (rng.choice([rng.randint(1, 20), rng.randint(1, 400)]) for _ in range(3))
    # Small integers sum exactly, even in the tensor cores, which leaves only the epilogue's error.
    x, w = (torch.randint(-2, 3, (rows, k), device=device).to(rng.choice([E4M3, E5M2])) for rows in (m, n))
    shapes = [(m,), (n,), (m, n), (m // 8 + 1, n // 32 + 1), ()]
    row, column, matrix, block, scalar = (torch.randn(shape, device=device) for shape in shapes)
    column, matrix, alpha = column.half(), matrix.bfloat16(), rng.random()
    out = poisoned((m, n), torch.float32, device) if rng.random() < 0.7 else poisoned((n, m), torch.float32, device).T
    fused(epilogue, x, w, row, column, matrix, block, scalar, alpha, out)

    i, j = torch.arange(m, device=device)[:, None], torch.arange(n, device=device)
    values = {"acc": x.double() @ w.double().T / 16, "row": row[:, None], "column": column, "matrix": matrix}
    values = {
        name: each.double() for name, each in (values | {"block": block[i // 8, j // 32], "scalar": scalar}).items()
    }
    exact = epilogue(values | {"alpha": alpha, "i": i, "j": j}) + values["acc"]
    torch.testing.assert_close(out.double(), exact, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_random_epilogues(seed, device):
    check(seed, device)


def test_many_more_in_the_interpreter():
    for seed in range(8, 200):
        check(seed, "cpu")
