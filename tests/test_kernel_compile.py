"""Decorated kernels under torch.compile."""

import pytest
import torch
from reference import assert_close, assert_product, operands, poisoned, product
from torch._dynamo.testing import CompileCounterWithBackend

import cute_fp8 as cf
import cute_fp8.language as cl


@cf.kernel
def scaled_product(a, b, alpha=1.0, epilogue=None, out=None):
    out = torch.empty([a.shape[0], b.shape[1]], device=a.device) if out is None else out
    for i, j in cl.tile(out.shape):
        acc = cl.zeros([i, j])
        for k in cl.tile(a.shape[1]):
            acc += a.data[i, k] @ b.data[k, j]
        acc = acc * a.scale[i, :] * b.scale[:, j] * alpha
        out[i, j] = epilogue(acc, j) if epilogue else acc
    return out


@cf.kernel
def halves(x):
    both = x.new_empty([2, *x.shape])
    for i, j in cl.tile(x.shape):
        both[0, i, j], both[1, i, j] = x[i, j] * 2, x[i, j] + 1
    return both[0], None, [both[1]]


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def test_one_graph_serves_every_m(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda a, b: scaled_product(a, b, 0.5) * 2, fullgraph=True, backend=counter, dynamic=True)
    for m in (5, 7, 8):
        a, b = operands(m, 48, 64, device=device)
        assert_product(compiled(a, b), a, b)
    assert counter.frame_count == 1


def test_a_lambda_captures_a_tensor_of_the_graph(device):
    def model(a, b, bias):
        doubled = bias * 2
        return scaled_product(a, b, epilogue=lambda acc, j: torch.relu(acc + doubled[j]))

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    a, b = operands(8, 48, 64, device=device)
    for bias in torch.randn(2, 48, device=device):
        assert_product(compiled(a, b, bias), a, b, bias * 2, "relu")


def test_a_lambda_from_outside_the_graph_is_never_stale(device):
    namespace = {}
    exec("def make(factor):\n    return lambda acc, j: acc + bias[j] * factor[j]", namespace)
    compiled = torch.compile(lambda *args: scaled_product(*args), fullgraph=True, backend="aot_eager")
    a, b = operands(8, 48, 64, device=device)
    for namespace["bias"], factor in torch.randn(2, 2, 48, device=device):
        assert_product(compiled(a, b, 1.0, namespace["make"](factor)), a, b, namespace["bias"] * factor)


def test_an_argument_is_written(device):
    compiled = torch.compile(lambda a, b, out: scaled_product(a, b, out=out) + 1, fullgraph=True, backend="aot_eager")
    a, b = operands(8, 48, 64, device=device)
    out = poisoned((8, 48), torch.float32, device)
    result = compiled(a, b, out)
    assert_product(out, a, b)
    assert torch.equal(result, out + 1)


def test_results_that_share_memory(device):
    x = torch.randn(9, 32, device=device)
    first, nothing, [second] = torch.compile(halves, fullgraph=True, backend="aot_eager")(x)
    assert torch.equal(first, x * 2) and nothing is None and torch.equal(second, x + 1)


def test_a_tensor_that_the_graph_cannot_see_is_refused():
    hidden = torch.ones(4)

    @cf.kernel
    def add(x):
        out = torch.empty_like(x)
        for i in cl.tile(4):
            out[i] = x[i] + hidden[i]
        return out

    with pytest.raises(Exception, match="cannot see the captured tensor `hidden`"):
        torch.compile(lambda x: add(x), fullgraph=True, backend="aot_eager")(torch.ones(4))


@pytest.mark.gpu
def test_reduce_overhead():
    compiled = torch.compile(lambda a, b: scaled_product(a, b, 0.5), fullgraph=True, mode="reduce-overhead")
    for m in (5, 5, 5, 5, 7, 7, 7, 7):
        a, b = operands(m, 48, 64, device="cuda")
        exact, size = product(a, b)
        assert_close(compiled(a, b), exact / 2, size / 2)
