"""`nn.Experts`: mixtures of experts in transformers models, converted, loaded and saved."""

import copy
import json
import pickle

import pytest
import torch
import torch.nn.functional as F
from models import empty_from, mixture, snapshot
from reference import real, relative_error
from safetensors.torch import load_file, save_file

import cute_fp8 as cf

EXPERTS = "model.layers.0.mlp.experts"
OPTIONS = [{"scaling": "row"}, {"scaling": (128, 128)}, {"scaling": "tensor"}, {"scaling": (1, 32)}]


def routed(device="cpu", rows=9):
    """Inputs for the experts. Expert 2 gets no row, and 4 is past the last."""
    index = torch.tensor([[0, 3], [3, 1], [1, 4]], device=device).repeat(rows // 3, 1)
    return torch.randn(rows, 256, device=device).bfloat16(), index, torch.rand(rows, 2, device=device)


def one_by_one(experts, x, index, weights):
    out = torch.zeros_like(x, dtype=torch.float32)
    stacks = experts.gate_proj, experts.up_proj, experts.down_proj
    for n, (gate, up, down) in enumerate(zip(*[stack.layers() for stack in stacks], strict=True)):
        out += down(F.silu(gate(x)) * up(x)) * (weights * (index == n)).sum(1, keepdim=True)
    return real(out)


@pytest.mark.parametrize("options", [*OPTIONS[:2], {"weight_only": True, "dtype": torch.int4}], ids=str)
@torch.no_grad()
def test_a_converted_mixture_is_close_to_the_original(device, options):
    model, tokens = mixture(), torch.randint(64, (2, 7))
    exact = real(model(tokens).logits)
    experts = cf.convert(model, progress=False, **options).to(device).get_submodule(EXPERTS)
    assert isinstance(experts, cf.nn.Experts)
    assert 1e-2 < relative_error(model(tokens.to(device)).logits.cpu(), exact) < (0.3 if "dtype" in options else 0.12)
    inputs = routed(device)
    assert relative_error(experts(*inputs), one_by_one(experts, *inputs)) < 0.02


@pytest.mark.parametrize("options", [*OPTIONS, {"weight_only": True}], ids=str)
@torch.no_grad()
def test_copies_and_checkpoints(tmp_path, options):
    model, tokens = cf.convert(mixture(), progress=False, **options), torch.randint(64, (1, 9))
    cf.save_checkpoint(model, tmp_path, progress=False)
    assert f"{EXPERTS}.3.up_proj.weight_scale" in load_file(tmp_path / "model.safetensors")
    targets = empty_from(tmp_path), cf.convert(mixture(), progress=False)
    twins = [cf.load_checkpoint(target, tmp_path, progress=False) for target in targets]
    for twin in (*twins, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.get_submodule(EXPERTS).half()
        assert torch.equal(twin(tokens).logits, model(tokens).logits)


@torch.no_grad()
def test_a_checkpoint_laid_out_as_deepseek_v3(tmp_path):
    """Block scales, a shared expert, a router's bias in FP32, and a draft layer that the model lacks."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "q_lora_rank": 64, "kv_lora_rank": 64, "vocab_size": 64}
    counts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "num_hidden_layers": 1}
    config = transformers.DeepseekV3Config(
        first_k_dense_replace=0, num_attention_heads=2, num_key_value_heads=2, **sizes, **counts
    )
    model, tokens = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), torch.arange(9)[None]
    router = model.model.layers[0].mlp.gate
    router.e_score_correction_bias = 4 + torch.rand(4) / 100  # all equal in BF16
    cf.save_checkpoint(cf.convert(model.eval(), (128, 128), progress=False), tmp_path, progress=False)
    file = tmp_path / "model.safetensors"
    tensors = {name.replace("weight_scale", "weight_scale_inv"): t for name, t in load_file(file).items()}
    save_file(tensors | {"model.layers.61.enorm.weight": torch.ones(128)}, file)
    config.quantization_config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    config.save_pretrained(tmp_path)
    loaded = cf.load_checkpoint(empty_from(tmp_path), tmp_path, progress=False)
    assert isinstance(loaded.get_submodule(EXPERTS), cf.nn.Experts)
    assert torch.equal(loaded.model.layers[0].mlp.gate.e_score_correction_bias, router.e_score_correction_bias)
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


@pytest.fixture
def static(tmp_path):
    """The tensors of a modelopt checkpoint in `tmp_path`, in which each expert has scales of its own."""
    cf.save_checkpoint(cf.convert(mixture(), "tensor", progress=False), tmp_path, progress=False)
    tensors, config = load_file(tmp_path / "model.safetensors"), json.loads((tmp_path / "config.json").read_text())
    for name in [name for name in tensors if name.endswith("weight_scale")]:
        tensors[name] *= 1 + torch.rand(1)
        tensors[name.replace("weight_scale", "input_scale")] = torch.rand(()) / 200  # some inputs saturate
    save_file(tensors, tmp_path / "model.safetensors")
    config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "FP8"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tensors


@torch.no_grad()
def test_each_expert_keeps_its_static_scales(device, static, tmp_path):
    experts = cf.load_checkpoint(empty_from(tmp_path), tmp_path, device=device, progress=False).get_submodule(EXPERTS)
    for n, layer in enumerate(experts.up_proj.layers()):
        assert layer.weight_scale.item() == static[f"{EXPERTS}.{n}.up_proj.weight_scale"].item()
        assert layer.input_scale.item() == static[f"{EXPERTS}.{n}.up_proj.input_scale"].item()
    inputs = routed(device)
    assert relative_error(experts(*inputs), one_by_one(experts, *inputs)) < 0.02


@pytest.mark.parametrize("missing", ["2.up_proj.weight", "3.down_proj.weight_scale"])
def test_a_missing_tensor_of_one_expert_is_named(static, tmp_path, missing):
    del static[f"{EXPERTS}.{missing}"]
    save_file(static, tmp_path / "model.safetensors")
    model = mixture()
    before = snapshot(model)
    with pytest.raises(ValueError, match=missing):
        cf.load_checkpoint(model, tmp_path, progress=False)
    assert snapshot(model) == before


@torch.no_grad()
def test_experts_compile_as_one_graph(device):
    torch.compiler.reset()
    experts = cf.convert(mixture().to(device), (128, 128), progress=False).get_submodule(EXPERTS)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    for rows in (6, 9):
        inputs = routed(device, rows)
        assert torch.equal(compiled(*inputs), experts(*inputs))


def test_no_gradient_is_dropped_silently():
    experts, (x, *routes) = cf.convert(mixture(), progress=False).get_submodule(EXPERTS), routed()
    expected, out = experts(x, *routes), experts(x.requires_grad_(), *routes)
    assert torch.equal(out, expected)
    with pytest.raises(RuntimeError, match="no gradient"):
        out.sum().backward()


@pytest.mark.parametrize("options", [{"training": True}, {"skip": "experts"}])
def test_experts_that_are_left(options):
    assert not isinstance(cf.convert(mixture(), progress=False, **options).get_submodule(EXPERTS), cf.nn.Experts)
