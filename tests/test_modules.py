"""`nn.Linear`, `nn.GatedMLP` and `convert`."""

import copy
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from models import MLP, Net, llama, snapshot
from reference import E4M3, E5M2, E8M0, assert_product, real, relative_error, scaled
from torch import nn

import cute_fp8 as cf

SCALINGS = ["tensor", "row", (128, 128), (1, 32)]


def converted(model, *args, **keywords):
    return cf.convert(model, *args, progress=False, **keywords)


def ours(model):
    return {name for name, module in model.named_modules() if isinstance(module, cf.nn.Linear)}


@pytest.mark.parametrize("scaling", ["row", (128, 128)])
@pytest.mark.parametrize("weight_only", [False, True])
def test_a_layer_computes_its_product(device, scaling, weight_only):
    weight, bias = scaled((200, 384), scaling, device), torch.randn(200, device=device)
    x = torch.randn(5, 384, device=device).bfloat16()
    layer = cf.nn.Linear.from_quantized(weight, bias, weight_only=weight_only)
    a = x if weight_only else cf.quantize(x, "row" if scaling == "row" else (1, 128))
    assert_product(layer(x), a, weight.T, bias)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_converted_model_is_close_to_the_original(device, scaling):
    model, tokens = Net().to(device, torch.bfloat16), torch.randint(50, (2, 7), device=device)
    with torch.no_grad():
        exact, keys = real(copy.deepcopy(model).double()(tokens)), set(model.state_dict())
        assert converted(model, scaling) is model
        assert 1e-3 < relative_error(model(tokens), exact) < 0.12
    assert ours(model) == {"proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}
    assert isinstance(model.mlp, cf.nn.GatedMLP)
    assert set(model.state_dict()) == keys | {f"{name}.weight_scale" for name in ours(model)}


@pytest.mark.parametrize("k", [256, 161])
def test_int4_weights(device, k):
    layer, x = nn.Linear(k, 48).bfloat16(), torch.randn(5, k, device=device).bfloat16()
    weight, options = cf.quantize(layer.weight, (1, 128), dtype=torch.int4), {"weight_only": True, "dtype": torch.int4}
    assert converted(layer, **options).weight.shape == (48, (k + 1) // 2)
    other = converted(nn.Linear(k, 48), **options)
    other.load_state_dict(layer.state_dict())
    for twin in (other, copy.deepcopy(layer), saved_and_loaded(layer)):
        assert_product(twin.to(device, torch.bfloat16)(x), x, weight.to(device).dequantize().T, twin.bias)
    (gradient,) = torch.autograd.grad(twin(x.requires_grad_()).sum(), x)
    assert relative_error(gradient.cpu(), real(weight.dequantize()).sum(0).expand(5, k)) < 0.01


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded])
@torch.no_grad()
def test_copies_are_equal_and_independent(scaling, clone):
    model, tokens = converted(Net(), scaling), torch.arange(9)
    before = model(tokens)
    twin = clone(model)
    assert snapshot(twin) == snapshot(model)
    model.proj.weight.view(torch.uint8).zero_()
    assert torch.equal(twin(tokens), before)
    assert not torch.equal(model(tokens), before)


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16, E8M0])
@pytest.mark.parametrize(
    "change", [nn.Module.half, nn.Module.float, lambda m: m.to(torch.bfloat16), lambda m: m.type(torch.float16)]
)
def test_moves_and_casts_keep_codes_and_scales(device, scale_dtype, change):
    weight, scale = scaled((48, 64), "row", scale_dtype=scale_dtype), torch.tensor([1e-9])
    layer = cf.nn.Linear.from_quantized(weight, torch.randn(48), input_scale=scale)
    layer.scaled_weight()  # fills the cache
    change(layer.to(device))
    assert (layer.weight.dtype, layer.weight_scale.dtype) == (E4M3, scale_dtype)
    assert layer.bias.dtype == change(nn.Linear(1, 1)).bias.dtype
    assert layer.scaled_weight().device.type == layer.input_scale.device.type == device.type
    assert torch.equal(real(layer.scaled_weight().to("cpu")), real(weight))
    assert torch.equal(layer.input_scale.cpu(), scale)


@pytest.mark.parametrize("way", ["copy", "assign", "data", "functional"])
@torch.no_grad()
def test_a_warm_model_sees_new_weights(device, way):
    model, other = (converted(Net().to(device, torch.bfloat16)) for _ in range(2))
    tokens, state = torch.arange(9, device=device), other.state_dict()
    before = model(tokens)
    if way == "functional":
        assert torch.equal(torch.func.functional_call(model, state, tokens), other(tokens))
        assert torch.equal(model(tokens), before)
        return
    if way == "data":
        for name, tensor in model.state_dict(keep_vars=True).items():
            tensor.data = state[name]
    else:
        model.load_state_dict(state, assign=way == "assign")
    assert torch.equal(model(tokens), other(tokens))


def test_replaced_weights_are_freed():
    layer = nn.Linear(64, 64)
    master = weakref.ref(layer.weight.untyped_storage())
    converted(layer)(torch.randn(1, 64))
    codes = weakref.ref(layer.weight.untyped_storage())
    layer.to("meta")
    assert master() is None and codes() is None


def test_a_state_dict_of_another_precision_is_refused():
    layer = converted(nn.Linear(64, 64))
    before = snapshot(layer)
    with pytest.raises(RuntimeError, match=r"weight is torch\.float32"):
        layer.load_state_dict(nn.Linear(64, 64).state_dict(), strict=False)
    assert snapshot(layer) == before
    with pytest.raises(RuntimeError, match=r"weight is torch\.float8"):
        cf.nn.Linear(64, 64).load_state_dict(layer.state_dict(), strict=False)


def test_a_meta_model_takes_a_state_dict():
    model = converted(Net(), (128, 128))
    with torch.device("meta"):
        empty = Net()
    converted(empty, (128, 128)).to_empty(device="cpu").load_state_dict(model.state_dict())
    assert torch.equal(empty(torch.arange(9)), model(torch.arange(9)))


def test_gradients_pass_through_quantized_layers_after_inference():
    model, tokens = Net(), torch.arange(9)
    (exact,) = torch.autograd.grad(model(tokens).square().sum(), model.embed.weight)
    converted(model)
    with torch.inference_mode():
        model(tokens)
    model(tokens).square().sum().backward()
    assert relative_error(model.embed.weight.grad, real(exact)) < 0.15


def test_training_keeps_parameters_and_learns(device):
    model, tokens = Net().to(device), torch.arange(48, device=device)
    optimizer, keys = torch.optim.Adam(model.parameters(), 3e-3), list(model.state_dict())
    converted(model, training=True, grad_dtype=E5M2)
    assert list(model.state_dict()) == keys
    model.embed.requires_grad_(False), model.lm_head.requires_grad_(False)
    for _ in range(12):
        with torch.autocast(device.type, torch.bfloat16):
            loss = F.cross_entropy(model(tokens), tokens)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 1


@pytest.mark.parametrize("scaling", SCALINGS)
@torch.no_grad()
def test_quantizing_a_trained_layer_keeps_its_results(scaling):
    layer, x = cf.nn.Linear(160, 40, scaling=scaling, grad_dtype=E5M2), torch.randn(3, 160)
    before = layer(x)
    assert torch.equal(layer.quantize_()(x), before)
    assert layer.weight.dtype == E4M3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scaling": (128, 128)},
        {"scaling": "tensor"},
        {"training": True},
        {"weight_only": True, "dtype": torch.int4},
    ],
)
def test_models_compile_as_one_graph(device, options):
    torch.compiler.reset()
    model = converted(Net().to(device, torch.bfloat16), **options)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.set_grad_enabled("training" in options):
        for count in (4, 9):
            tokens = torch.arange(count, device=device)
            assert torch.equal(compiled(tokens), model(tokens))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"skip": "mlp"}, {"proj"}),
        ({"skip": ["*_proj"], "head": True}, {"proj", "lm_head"}),
        ({"skip": ["proj", "mlp.up_proj"]}, {"mlp.gate_proj", "mlp.down_proj"}),
        ({"skip": lambda name, layer: layer.out_features != 160}, {"proj", "mlp.down_proj"}),
    ],
)
def test_skip_and_head(options, expected):
    assert ours(converted(Net(), **options)) == expected


def test_tied_weights_routers_and_subclasses_are_left():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = Net(tied=True)
    model.proj = Doubling(160, 160)
    model.mlp = nn.ModuleDict({"gate": nn.Linear(160, 2), "experts": nn.ModuleList([nn.Linear(160, 160)])})
    assert ours(converted(model, head=True)) == {"mlp.experts.0"}
    assert model.lm_head.weight is model.embed.weight


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": "porj"}, "porj"),
        ({"skip": "*"}, "no linear layer"),
        ({"scaling": "rows"}, "rows"),
        ({"scaling": "column"}, "along K"),
        ({"scaling": (128, 128), "fast_accum": True}, "fast_accum"),
        ({"training": True, "weight_only": True}, "weight_only"),
        ({"dtype": torch.int8}, "weight_only"),
        ({"dtype": torch.int4}, "weight_only"),
        ({"weights_only": True}, "weights_only"),
    ],
)
def test_bad_options_leave_the_model(options, message):
    model = Net()
    before = snapshot(model)
    with pytest.raises((ValueError, TypeError, cf.BackendUnsupported), match=message):
        converted(model, **options)
    assert snapshot(model) == before


def mlp_computing(formula):
    return type("Variant", (MLP,), {"forward": lambda self, x: formula(self, x)})()


@pytest.mark.parametrize(
    ("formula", "fused"),
    [
        (lambda m, x: m.down_proj(m.gate_proj(x) * F.gelu(m.up_proj(x), approximate="tanh")), True),
        (lambda m, x: m.down_proj(F.relu(m.gate_proj(x)) * m.up_proj(x)), True),
        (lambda m, x: m.down_proj(F.silu(m.gate_proj(x)) * m.up_proj(x).clamp(max=1e4)), False),
        (lambda m, x: m.down_proj(F.silu(m.gate_proj(x)) + m.up_proj(x)), False),
        (lambda m, x: m.down_proj(F.mish(m.gate_proj(x)) * m.up_proj(x)), False),
        (lambda m, x: MLP.forward(m, x) * 2 if m.training else MLP.forward(m, x), False),
        (lambda m, x: MLP.forward(m, x) if len(x) < 100 else x, False),
    ],
)
@torch.no_grad()
def test_only_true_gated_mlps_are_fused(formula, fused):
    model, x = nn.Sequential(mlp_computing(formula)).eval(), torch.randn(5, 128)
    exact = real(model(x))
    assert isinstance(converted(model)[0], cf.nn.GatedMLP) == fused
    assert not any(module.training for module in model.modules())
    assert relative_error(model(x), exact) < 0.1


def test_hooks_still_run():
    model, calls = Net(), []
    model.proj.register_forward_hook(lambda *_: calls.append("before"))
    converted(model).mlp.up_proj.register_forward_hook(lambda *_: calls.append("after"))
    model(torch.arange(3))
    assert calls == ["before", "after"]


@torch.no_grad()
def test_an_mlp_honours_differing_static_scales():
    weights = [scaled(shape) for shape in ((64, 32), (64, 32), (32, 64))]
    scales = torch.tensor([1.0, 1e-3, 1.0])  # the second saturates
    gate, up, down = (cf.nn.Linear.from_quantized(w, input_scale=s) for w, s in zip(weights, scales, strict=True))
    x = torch.randn(4, 32)
    assert torch.equal(cf.nn.GatedMLP.from_layers(gate, up, down)(x), down(F.silu(gate(x)) * up(x)))


@torch.no_grad()
def test_the_transformer_encoder_of_torch():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 128, batch_first=True), 2).eval()
    x = torch.randn(2, 5, 64)
    exact = real(model(x))
    assert 1e-4 < relative_error(converted(model)(x), exact) < 0.05


@pytest.mark.parametrize("training", [False, True])
def test_conv1d(training):
    layer = pytest.importorskip("transformers.pytorch_utils").Conv1D(96, 64)
    x, weight = torch.randn(3, 64), layer.weight.detach().T.clone()
    assert_product(converted(layer, training=training)(x), cf.quantize(x), cf.quantize(weight).T, layer.bias)
    assert layer.weight.shape == ((64, 96) if training else (96, 64))


@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh"])
@torch.no_grad()
def test_llama(activation):
    model, tokens = llama(hidden_act=activation), torch.randint(64, (2, 9))
    exact = real(model(tokens).logits)
    assert relative_error(converted(model)(tokens).logits, exact) < 0.1
    assert isinstance(model.model.layers[0].mlp, cf.nn.GatedMLP) and "lm_head" not in ours(model)
    assert model.dtype == torch.bfloat16
