"""Real models, and checkpoints that go to and from other libraries."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from models import empty_from, llama, mixture
from reference import real, relative_error

import cute_fp8 as cf

transformers = pytest.importorskip("transformers")
perplexity = runpy.run_path(str(Path(__file__).parent.parent / "benchmarks" / "perplexity.py"))
MODEL, losses = perplexity["MODEL"], perplexity["losses"]


def loaded(folder):
    return cf.load_checkpoint(empty_from(folder), folder, progress=False)


@pytest.fixture(scope="module")
def pretrained():
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
        runs = perplexity["passages"](MODEL, perplexity["REFERENCE"], 3)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be fetched: {error}")
    return model, runs, losses(model, runs)


@pytest.mark.parametrize("scaling", ["row", (128, 128)])
@torch.no_grad()
def test_a_pretrained_model_keeps_its_perplexity(pretrained, tmp_path, scaling):
    """Within 3%, give or take the sampling error of a text this short. The benchmark reads a longer one."""
    original, runs, before = pretrained
    model = cf.convert(copy.deepcopy(original), scaling, progress=False)
    growth, error = perplexity["growth"](before, losses(model, runs))
    assert error < 0.008 and abs(growth) < 0.03 + 2 * error
    cf.save_checkpoint(model, tmp_path, progress=False)
    assert torch.equal(loaded(tmp_path)(runs[:1, :8]).logits, model(runs[:1, :8]).logits)


def test_a_model_made_with_empty_weights_is_tied_again(tmp_path):
    model = cf.convert(llama(tie_word_embeddings=True), progress=False)
    cf.save_checkpoint(model, tmp_path, progress=False)
    with pytest.importorskip("accelerate").init_empty_weights():
        empty = llama(tie_word_embeddings=True)
    cf.load_checkpoint(empty, tmp_path, progress=False)
    assert empty.lm_head.weight is empty.model.embed_tokens.weight
    assert torch.equal(empty.lm_head.weight, model.lm_head.weight)


def assert_same_weights(ours, theirs):
    """Theirs are dequantized in BF16: the scale is rounded, and then the product."""
    layers = {name: layer for name, layer in ours.named_modules() if isinstance(layer, cf.nn.Linear)}
    assert len(layers) == 7
    for name, layer in layers.items():
        weight = real(theirs.get_submodule(name).weight)
        torch.testing.assert_close(weight, real(layer.scaled_weight()), rtol=2**-6, atol=0)


def decompressed(folder):
    config = transformers.CompressedTensorsConfig(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


@pytest.mark.parametrize(
    "options",
    [
        *({"scaling": scaling} for scaling in ("tensor", "row", (128, 128), (1, 128), (1, 32))),
        {"weight_only": True},
        {"weight_only": True, "dtype": torch.int8},
    ],
    ids=str,
)
@torch.no_grad()
def test_transformers_loads_what_we_save(tmp_path, options):
    pytest.importorskip("compressed_tensors")
    model, tokens = cf.convert(llama(tie_word_embeddings=True), progress=False, **options), torch.randint(64, (1, 9))
    cf.save_checkpoint(model, tmp_path, shard_bytes=100_000, progress=False)
    theirs = decompressed(tmp_path)
    assert relative_error(theirs(tokens).logits, real(model(tokens).logits)) < 0.1
    assert_same_weights(model, theirs)


@torch.no_grad()
def test_transformers_loads_the_experts_that_we_save(tmp_path):
    pytest.importorskip("compressed_tensors")
    model, tokens = cf.convert(mixture(), progress=False), torch.randint(64, (1, 9))
    cf.save_checkpoint(model, tmp_path, progress=False)
    assert relative_error(decompressed(tmp_path)(tokens).logits, real(model(tokens).logits)) < 0.1


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8"])
@torch.no_grad()
def test_we_load_what_compressed_tensors_saves(tmp_path, preset):
    library = pytest.importorskip("compressed_tensors")
    model, tokens = llama(), torch.randint(64, (1, 9))
    exact = real(model(tokens).logits)
    config = library.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    library.quantization.apply_quantization_config(model, config)
    for name, scale in model.named_parameters():
        if name.endswith("_scale"):
            scale.copy_(torch.exp2(torch.randint(-11, -8, scale.shape) + 5.0 * name.endswith("input_scale")))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    ours = loaded(tmp_path)
    assert_same_weights(ours, decompressed(tmp_path))
    assert relative_error(ours(tokens).logits, exact) < 0.1


@torch.no_grad()
def test_we_load_what_the_fp8_quantizer_of_transformers_makes(tmp_path):
    from safetensors.torch import save_file

    integration = pytest.importorskip("transformers.integrations.finegrained_fp8")
    model, tokens, config = llama(), torch.randint(64, (1, 9)), transformers.FineGrainedFP8Config()
    quantizer = integration.Fp8Quantize(transformers.quantizers.AutoHfQuantizer.from_config(config))
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors |= quantizer.convert({name: [tensors[name]]})
    save_file(tensors, tmp_path / "model.safetensors")
    model.config.quantization_config = config
    model.config.save_pretrained(tmp_path)
    assert 1e-3 < relative_error(loaded(tmp_path)(tokens).logits, real(model(tokens).logits)) < 0.1


@pytest.mark.parametrize(
    "recipe", ["FP8_DEFAULT_CFG", "FP8_PER_CHANNEL_PER_TOKEN_CFG", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"]
)
@torch.no_grad()
def test_we_load_what_modelopt_exports(tmp_path, recipe):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    export = pytest.importorskip("modelopt.torch.export")
    model, tokens = llama(architectures=["LlamaForCausalLM"]), torch.randint(64, (1, 9))
    exact = real(model(tokens).logits)
    quantization.quantize(model, getattr(quantization, recipe), lambda model: model(tokens))
    export.export_hf_checkpoint(model, export_dir=tmp_path)
    assert 1e-3 < relative_error(loaded(tmp_path)(tokens).logits, exact) < 0.1


@torch.no_grad()
def test_gpt2_round_trip(tmp_path):
    config = transformers.GPT2Config(vocab_size=64, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(64, (1, 9))
    exact = real(model(tokens).logits)
    assert 1e-4 < relative_error(cf.convert(model, progress=False)(tokens).logits, exact) < 0.1
    cf.save_checkpoint(model, tmp_path, progress=False)
    assert torch.equal(loaded(tmp_path)(tokens).logits, model(tokens).logits)
