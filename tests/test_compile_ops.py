"""The public operations under `torch.compile`."""

import pytest
import torch
from reference import assert_product, operands, poisoned, scaled

import cute_fp8 as cf

BF16 = torch.bfloat16
BLOCK = ((1, 128), (128, 128))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    """Traces and checks all that the default back end does, without generating code for the operators around ours."""
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def test_gemm_with_dynamic_m(device):
    def function(a, b, bias):
        return cf.gemm(a, b, bias=bias, activation="gelu", config=cf.Config(split_k=1))

    function, bias = compiled(function, dynamic=True), torch.randn(576, device=device)
    for step, m in enumerate((40, 37, 50)):
        a, b = operands(m, 576, 384, BLOCK, device)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_product(function(a, b, bias), a, b, bias, "gelu")


def test_gemm_with_batches_and_out():
    a, b, out = scaled((2, 1, 5, 32), None), scaled((3, 16, 32)).T, poisoned((2, 3, 5, 16), torch.float32)
    compiled(lambda: cf.gemm(a, b, out=out))()
    assert_product(out, a, b)


@pytest.mark.parametrize("shape", [(), (1,)], ids=str)
def test_scaled_mm(device, shape):
    a, b = operands(64, 128, 256, ("tensor", "tensor"), device)
    out = compiled(cf.scaled_mm)(a.data, b.data, a.scale.view(shape), b.scale.view(shape), out_dtype=BF16)
    assert_product(out, a, b)


def test_grouped_gemm():
    a, b, offs = scaled((20, 32)), scaled((2, 16, 32)).T, torch.tensor([5, 18], dtype=torch.int32)
    assert torch.equal(compiled(cf.grouped_gemm)(a, b, offs), cf.grouped_gemm(a, b, offs))


@pytest.mark.parametrize("scaling", ["row", (128, 128)], ids=str)
def test_layers_with_dynamic_m(device, scaling):
    gate, up, down = (scaled(shape, scaling, device) for shape in [(576, 256), (576, 256), (256, 576)])

    def function(x):
        return cf.linear(x, gate), cf.gated_mlp(x, gate, up, down, residual=x)

    fast = compiled(function)
    for step, m in enumerate((3, 5, 7)):
        x = torch.randn(2, m, 256, device=device).to(BF16)
        with torch.compiler.set_stance("fail_on_recompile" if step == 2 else "default"):
            assert all(map(torch.equal, fast(x), function(x)))


@pytest.mark.parametrize(("frozen", "scaling"), [(False, "row"), (False, (128, 128)), (True, (128, 128))], ids=str)
def test_training_with_dynamic_m(frozen, scaling):
    master, bias = torch.randn(144, 200, requires_grad=True), torch.randn(144, requires_grad=True)
    weight, options = (cf.quantize(master, scaling), {}) if frozen else (master, {"scaling": scaling})

    def loss(x):
        with torch.autocast("cpu", dtype=BF16):
            return cf.linear(x, weight, bias, **options).float().square().sum()

    fast = compiled(loss, dynamic=True)
    for step, m in enumerate((70, 75)):
        x = torch.randn(2, m, 200, requires_grad=True)
        trained = [x, bias] if frozen else [x, bias, master]
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            gradients = torch.autograd.grad(fast(x), trained)
        assert all(map(torch.equal, gradients, torch.autograd.grad(loss(x), trained)))


def test_a_missing_gradient_raises_only_when_it_is_asked_for():
    (a, b), bias = operands(8, 16, 32), torch.randn(16, requires_grad=True)
    out = compiled(cf.gemm)(a, b, bias=bias)
    assert_product(out, a, b, bias)
    with pytest.raises(RuntimeError, match="no gradient"):
        out.sum().backward()


@pytest.mark.gpu
def test_reduce_overhead():
    weight = scaled((576, 256), (128, 128), "cuda")
    fast = torch.compile(lambda x: cf.linear(x, weight), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(6, 256, device="cuda").to(BF16)
        assert torch.equal(fast(x), cf.linear(x, weight))


def test_opcheck(device, monkeypatch):
    """Checks each operator on the very arguments that compiled calls give it."""
    a, b = operands(64, 128, 256, device=device)
    x, square = torch.randn(2, 3, 256, device=device).to(BF16), scaled((256, 256), "row", device)
    experts, offs = scaled((2, 128, 256), "row", device).T, torch.tensor([9, 60], dtype=torch.int32, device=device)
    checked, allclose = [], torch.allclose

    def fp8_allclose(a, b, **keywords):
        """opcheck compares each input with its copy from before the call, and torch cannot compare FP8."""
        return allclose(*[x.view(torch.uint8) if x.itemsize == 1 else x for x in (a, b)], **keywords)

    monkeypatch.setattr(torch, "allclose", fp8_allclose)

    class Checker(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "cute_fp8":
                torch.library.opcheck(target, args, kwargs)
                checked.append(target.__name__)
            return super().call_function(target, args, kwargs)

    def everything():
        return (
            cf.gemm(a, b),
            cf.scaled_mm(a.data, b.data, a.scale, b.scale, out_dtype=BF16),
            cf.grouped_gemm(a, experts, offs),
            cf.linear(x, square),
            cf.gated_mlp(x, square, square, square),
        )

    torch.compile(everything, fullgraph=True, backend=lambda graph, _: Checker(graph).run)()
    assert len(set(checked)) == 5
