import copy
import io
import pickle
import weakref

import numpy as np
import pytest
import torch
from formats import E4M3, E8M0, codes, thin_out, values

import cute_fp8 as cf
from cute_fp8.quantization import quantize_with_transpose


def data(*shape):
    return torch.randn(shape).to(E4M3)


@pytest.mark.parametrize(
    ("scaling", "given", "shaped"),
    [
        ("tensor", (), ()),
        ("tensor", (1,), ()),
        ("tensor", (3,), (3, 1, 1)),
        ("tensor", (3, 1, 1), (3, 1, 1)),
        ("row", (3, 5), (3, 5, 1)),
        ("row", (5,), (1, 5, 1)),
        ("row", (5, 1), (1, 5, 1)),
        ("column", (3, 7), (3, 1, 7)),
        ("column", (7,), (1, 1, 7)),
        ("column", (1, 1, 7), (1, 1, 7)),
    ],
    ids=str,
)
def test_the_scaling_says_what_a_scale_means(device, scaling, given, shaped):
    thin_out(device)
    x, scale = data(3, 5, 7), torch.rand(given)
    tensor = cf.ScaledTensor(x.to(device), scale.to(device), scaling)
    np.testing.assert_array_equal(values(tensor.dequantize(torch.float64)), values(x) * values(scale).reshape(shaped))


@pytest.mark.parametrize(
    ("x", "scale", "scaling", "message"),
    [
        (data(5120, 128), torch.ones(40, 1), "row", r"shape \(5120, 1\), not shape \(40, 1\)"),
        (data(8, 4), torch.ones(8), "column", r"shape \(1, 4\)"),
        (data(8, 8), torch.ones(1, 8), "row", r"shape \(8, 1\)"),
        (data(8, 300), torch.ones(8, 2), (1, 128), r"shape \(8, 3\)"),
        (data(8, 4), torch.ones(8), "tensor", "one element"),
        (data(8, 4), torch.ones(8, dtype=torch.uint8), "row", "E8M0 bits"),
        (data(8, 4), torch.ones(8, device="meta"), "row", "is on meta"),
        (data(8, 4), 1.0, "tensor", "must be a torch.Tensor"),
        (torch.ones(8, 4), torch.ones(8), "row", "see quantize"),
        (data(8, 4), torch.ones(8, requires_grad=True), "row", "no gradient"),
    ],
)
def test_refusals(x, scale, scaling, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        cf.ScaledTensor(x, scale, scaling)


def test_transpose_is_a_view_that_keeps_nothing_alive():
    q = cf.quantize(torch.randn(5, 300), (1, 128))
    assert q.T is q.T and (q.T.scaling, q.T.shape, q.T.data.data_ptr()) == ((128, 1), (300, 5), q.data.data_ptr())
    assert torch.equal(q.T.dequantize(), q.dequantize().T)
    alive = weakref.ref(q.data)
    del q
    assert alive() is None


def test_is_immutable():
    q = cf.quantize(torch.randn(5, 32))
    for name in ("data", "scale", "scaling", "other"):
        with pytest.raises(AttributeError):
            setattr(q, name, None)


def test_signature_tells_apart_all_but_addresses():
    x, scale = data(32, 48), torch.rand(32, 2)
    variants = [
        (x[:, :32], scale[:, 0], "row"),
        (x[:, 1:33], scale[:, 0], "row"),
        (x[:, :32].contiguous(), scale[:, 0], "row"),
        (x[:, :32].view(torch.int8), scale[:, 0], "row"),
        (x[:, :32], scale[:, 0].contiguous(), "row"),
        (x[:, :32], scale[:, 0].half(), "row"),
        (x[:, :32], scale[:, 0], "column"),
    ]
    assert len({cf.ScaledTensor(*variant).signature for variant in variants}) == len(variants)
    assert cf.ScaledTensor(x[:, 16:], scale.clone()[:, 0], "row").signature == cf.ScaledTensor(*variants[0]).signature


def test_copies_keep_their_values_and_layout(device):
    q = cf.quantize(torch.randn(5, 70), (1, 32), scale_dtype=E8M0).T
    file = io.BytesIO()
    torch.save(q, file)
    file.seek(0)
    for other in (copy.deepcopy(q), pickle.loads(pickle.dumps(q)), torch.load(file), q.to(device).to("cpu")):
        assert torch.equal(other.dequantize(), q.dequantize())
        assert (other.scaling, other.data.stride()) == (q.scaling, q.data.stride())


def test_compiles_once_for_all_row_counts(device):
    weight = cf.quantize(torch.randn(576, 200, device=device), (128, 128))
    graphs = []

    def function(x, weight, scale):
        q, transposed = quantize_with_transpose(x, (1, 128))
        static = cf.quantize(x, "tensor", scale=scale)
        rebuilt = cf.ScaledTensor(static.data, scale, "tensor")
        return q, transposed.T.dequantize(), rebuilt.dequantize(), weight.T.dequantize(), cf.cast(x, E4M3).float()

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(function, fullgraph=True, backend=backend)
    for rows in (133, 300, 257):
        arguments = torch.randn(rows, 200, device=device), weight, torch.tensor([0.01], device=device)
        torch._dynamo.mark_dynamic(arguments[0], 0)
        (q, *actual), (eager, *expected) = compiled(*arguments), function(*arguments)
        assert (codes(q.data) == codes(eager.data)).all() and q.signature == eager.signature
        assert all(map(torch.equal, actual, expected))
    assert len(graphs) == 1


def test_opcheck(device):
    # torch's schema test cannot compare 8-bit floats, so the cast goes without it.
    x, operators = torch.randn(2, 5, 70, device=device), torch.ops.cute_fp8
    without_schema = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    q = cf.quantize(x, (1, 32), dtype=torch.int8).T
    arguments = x, [1, 32, 0, 0, 1, 1], torch.int8, None, torch.float32, "nearest", None
    results = [
        torch.library.opcheck(operators.quantize, arguments),
        torch.library.opcheck(operators.dequantize, (q.data, q.scale, [32, 1], torch.bfloat16)),
        torch.library.opcheck(operators.cast, (x.mT, E4M3, True, "nearest", None), test_utils=without_schema),
    ]
    assert all(outcome == "SUCCESS" for result in results for outcome in result.values())
