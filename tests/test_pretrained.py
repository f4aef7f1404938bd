"""Real models, and checkpoints that go to and from other libraries."""

import copy

import pytest
import torch
from models import llama
from reference import real, relative_error

import cute_fp8 as cf

transformers = pytest.importorskip("transformers")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = """The ferry leaves the harbour at seven in the morning and reaches the island a little before nine. In winter \
it carries mostly letters, flour and fuel, and the crew know every passenger by name. In summer the deck is full of \
visitors with bicycles, who come for the long beaches and the birds. The island has one school, two shops and a \
lighthouse that has not needed a keeper for forty years. Most families once lived by fishing, but the catch grew \
smaller each season, and many young people moved to the city to find work. Some have now come back, because a new \
cable under the sea lets them work from home. They have repaired the old houses, planted apple trees behind the church and \
opened a small bakery. When a storm stops the ferry, nobody is much worried. People check on their neighbours, share \
what they have in the kitchen, and wait for the wind to drop. The teacher says that the children like those days best, \
since lessons end early and they can watch the waves break over the harbour wall. By the next morning the sea is \
usually calm again, and the sound of the engine tells everyone that the bread flour and the newspapers have arrived."""


def loaded(folder):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    return cf.load_checkpoint(model.eval(), folder, progress=False)


@pytest.fixture(scope="module")
def pretrained():
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
        tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be fetched: {error}")
    with torch.no_grad():
        return model, tokens, model(tokens, labels=tokens).loss.exp().item()


@pytest.mark.parametrize("scaling", ["row", (128, 128)])
@torch.no_grad()
def test_a_pretrained_model_keeps_its_perplexity(pretrained, tmp_path, scaling):
    original, tokens, expected = pretrained
    model = cf.convert(copy.deepcopy(original), scaling, progress=False)
    perplexity = model(tokens, labels=tokens).loss.exp().item()
    print(f"perplexity on {tokens.numel()} tokens: {expected:.3f} in BF16, {perplexity:.3f} with {scaling} scales")
    assert perplexity == pytest.approx(expected, rel=0.03)
    cf.save_checkpoint(model, tmp_path, progress=False)
    assert torch.equal(loaded(tmp_path)(tokens[:, :8]).logits, model(tokens[:, :8]).logits)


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
