"""Past a limit, the refusal is quick and names it."""

import time

import pytest
import torch
from reference import E4M3, sources

import cute_fp8 as cf
import cute_fp8.language as cl

LARGEST = 2**31 - 2**20


def empty(*shape, dtype=E4M3):
    return torch.empty(shape, dtype=dtype, device="meta")


@cf.kernel
def pointwise(x, body):
    out = torch.empty_like(x)
    for i, j in cl.tile(x.size()):
        out[i, j] = body(x, i, j)
    return out


def endless(x, i, j):
    value = x[i, j]
    while True:
        value = value + 1


def weight():
    return cf.quantize(empty(16, 16, dtype=torch.float32))


CALLS = {
    "M is 2147483648": lambda: cf.gemm(empty(2**31, 16), empty(16, 16)),
    "N is 2146435073": lambda: cf.gemm(empty(16, 16), empty(LARGEST + 1, 16).T),
    "K is 2147483648": lambda: cf.gemm(empty(1, 2**31), empty(1, 2**31).T),
    "batches is 4294967296": lambda: cf.gemm(empty(2**16, 1, 1, 16), empty(2**16, 16, 16)),
    "M is 4294967296": lambda: cf.linear(empty(2**16, 2**16, 16, dtype=torch.bfloat16), weight()),
    "at most 2146435072 tiles": lambda: sources(cf.gemm, empty(2**25, 16), empty(2**25, 16).T),
    r"below 2\^40": lambda: sources(cf.gemm, empty(2, 2**40)[:, :16], empty(16, 16).T),
    "at most 2146435072 positions": lambda: pointwise(empty(2**31, 1), lambda x, i, j: x[i, j]),
    "at most 1024 operations": lambda: pointwise(torch.ones(4, 4), endless),
    "at most 128 different": lambda: pointwise(torch.ones(200, 4), lambda x, i, j: sum(x[t, j] for t in range(200))),
    "more than 4096 Python values": lambda: pointwise(torch.ones(4, 4), [0] * 10**6),
}


@pytest.mark.parametrize("message", CALLS)
def test_refusal(message):
    start = time.process_time()
    with pytest.raises(cf.BackendUnsupported, match=message):
        CALLS[message]()
    assert time.process_time() - start < 5


@pytest.mark.parametrize(
    ("a", "b"), [((LARGEST, 16), (16, 16)), ((16, 16), (LARGEST, 16)), ((1, LARGEST),) * 2, ((4, 2**30, 16), (16, 16))]
)
def test_the_largest_sizes_get_a_kernel(a, b):
    assert sources(cf.gemm, empty(*a), empty(*b).T)
