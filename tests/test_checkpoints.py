"""`load_checkpoint` and `save_checkpoint`, on files laid out as each family lays them out."""

import json
import os

import pytest
import torch
from models import Net, snapshot
from reference import E4M3, E8M0, assert_product, real, scaled
from safetensors.torch import load_file, save_file

import cute_fp8 as cf

LAYERS = ("proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
BLOCK, FLOAT8 = (128, 128), {"num_bits": 8, "type": "float"}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def compressed(weights, inputs):
    group = {"targets": ["Linear"], "weights": FLOAT8 | weights, "input_activations": inputs and FLOAT8 | inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


def as_is(scale):
    return scale


def as_bytes(scale):
    return scale.view(torch.uint8)


# The config, the weights' scaling, the scale's name, dtype and form, and how inputs are quantized.
GROUP = {"strategy": "group", "group_size": 32}
FAMILIES = {
    "fp8": (FP8, BLOCK, "weight_scale_inv", torch.float32, as_is, {"scaling": (1, 128)}),
    "fp8-ue8m0": (
        FP8 | {"scale_fmt": "ue8m0"}, BLOCK, "scale", torch.float32, as_is, {"scaling": (1, 128), "scale_dtype": E8M0},
    ),
    "fp8-e8m0": (FP8, BLOCK, "scale", E8M0, as_is, {"scaling": (1, 128), "scale_dtype": E8M0}),
    "channel": (
        compressed({"strategy": "channel"}, {"strategy": "token", "dynamic": True}),
        "row", "weight_scale", torch.bfloat16, as_is, {"scaling": "row"},
    ),
    "static": (
        compressed({"strategy": "tensor"}, {"strategy": "tensor", "dynamic": False}),
        "tensor", "weight_scale", torch.bfloat16, torch.atleast_1d, "static",
    ),
    "mxfp8": (
        compressed(GROUP, GROUP | {"dynamic": True}),
        (1, 32), "weight_scale", E8M0, as_bytes, {"scaling": (1, 32), "scale_dtype": E8M0},
    ),
    "weight-only": (compressed({"strategy": "channel"}, None), "row", "weight_scale", torch.float32, as_is, None),
    "modelopt": (modelopt("FP8"), "tensor", "weight_scale", torch.float32, as_is, "static"),
    "modelopt-block": (
        modelopt("FP8_PB_WO"), BLOCK, "weight_scale", torch.float32, lambda scale: scale[:, None, :, None], None,
    ),
}  # fmt: skip


def write(folder, family="fp8"):
    """Writes a checkpoint of a `Net`, and returns its tensors and its layers' weights."""
    config, scaling, name, dtype, form, inputs = FAMILIES[family]
    tensors, weights = Net().bfloat16().state_dict(), {}
    for layer in LAYERS:
        weight = weights[layer] = scaled(tensors[f"{layer}.weight"].shape, scaling, scale_dtype=dtype)
        tensors |= {f"{layer}.weight": weight.data, f"{layer}.{name}": form(weight.scale)}
        if inputs == "static":
            tensors[f"{layer}.input_scale"] = torch.tensor(2.0**-8)  # so small that inputs saturate
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return tensors, weights


def empty(**keywords):
    with torch.device("meta"):
        return Net(**keywords).bfloat16()


def load(model, folder, **keywords):
    return cf.load_checkpoint(model, folder, progress=False, **keywords)


def save(model, folder, **keywords):
    cf.save_checkpoint(model, folder, progress=False, **keywords)


def converted(tied=False, **options):
    return cf.convert(Net(tied).bfloat16(), progress=False, **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_each_family_loads_unchanged_and_saves(device, tmp_path, family):
    tensors, weights = write(tmp_path, family)
    model = load(empty(), tmp_path, device=device)
    save(model, tmp_path / "again")
    x, inputs = torch.randn(5, 160, device=device).bfloat16(), FAMILIES[family][-1]
    a = cf.quantize(x, "tensor", scale=2.0**-8) if inputs == "static" else cf.quantize(x, **inputs) if inputs else x
    for loaded in (model, load(Net().to(device, torch.bfloat16), tmp_path / "again")):
        assert isinstance(loaded.mlp, cf.nn.GatedMLP)
        assert torch.equal(loaded.embed.weight.cpu(), tensors["embed.weight"])
        for name, weight in weights.items():
            held = loaded.get_submodule(name).scaled_weight().to("cpu")
            assert torch.equal(as_bytes(held.data), as_bytes(weight.data))
            assert torch.equal(real(held.scale), real(weight.scale))
        assert_product(loaded.proj(x), a, weights["proj"].to(device).T, tensors["proj.bias"].to(device))
    assert model.proj.weight_scale.dtype == weights["proj"].scale.dtype


@pytest.mark.parametrize(
    ("file", "config"),
    [
        ("config.json", {"text_config": {"quantization_config": modelopt("FP8")}}),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}),
    ],
)
def test_other_places_of_the_config(tmp_path, file, config):
    write(tmp_path, "modelopt")
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / file).write_text(json.dumps(config), encoding="utf-8-sig")
    assert load(empty(), tmp_path).proj.input_scale == 2.0**-8


@pytest.mark.parametrize("options", [{}, {"scaling": (1, 32)}, {"dtype": torch.int8, "weight_only": True}])
def test_a_round_trip_through_shards_with_tied_weights(tmp_path, options):
    model = converted(tied=True, **options)
    save(model, tmp_path, shard_bytes=40_000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    loaded = load(empty(tied=True), tmp_path)
    assert snapshot(loaded) == snapshot(model) and loaded.lm_head.weight is loaded.embed.weight
    assert torch.equal(loaded(torch.arange(9)), model(torch.arange(9)))


def test_a_compiled_model_keeps_its_names(tmp_path):
    model = converted()
    save(torch.compile(model, backend="eager"), tmp_path)
    assert snapshot(load(empty(), tmp_path)) == snapshot(model)


def test_options_that_no_checkpoint_records(tmp_path):
    write(tmp_path)
    assert load(empty(), tmp_path, batch_invariant=True).proj.options == {"batch_invariant": True}
    with pytest.raises(ValueError, match="fast_accum"):
        load(empty(), tmp_path, fast_accum=True)


@pytest.mark.parametrize("dtype", [torch.int4, torch.float8_e5m2])
def test_codes_that_the_form_lacks_are_refused(tmp_path, dtype):
    with pytest.raises(ValueError, match=f"proj.weight is {dtype}"):
        save(converted(dtype=dtype, weight_only=True), tmp_path / "new")
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16])
def test_a_scale_is_never_passed_over(tmp_path, dtype):
    tensors, _ = write(tmp_path)
    save_file(tensors | {"proj.weight": torch.ones(160, 160, dtype=dtype)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"proj\.weight"):
        load(empty(), tmp_path, strict=False)


def test_layers_with_different_schemes(tmp_path):
    model = cf.convert(converted(skip="mlp", weight_only=True), BLOCK, progress=False)
    save(model, tmp_path)
    assert torch.equal(load(empty(), tmp_path)(torch.arange(9)), model(torch.arange(9)))


def test_loaded_tensors_do_not_follow_the_file(tmp_path):
    write(tmp_path)
    model, path = load(empty(), tmp_path), tmp_path / "model.safetensors"
    before = snapshot(model)
    path.write_bytes(bytes(path.stat().st_size))
    assert snapshot(model) == before


def test_renamed_and_extra_tensors(tmp_path):
    tensors, _ = write(tmp_path)
    tensors["draft.weight"] = torch.ones(1)
    save_file({f"text.{name}": tensor for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    assert load(empty(), tmp_path, strict=False, rename=lambda name: name.removeprefix("text.")).proj.is_quantized


def assert_refused(folder, message, model=None):
    model = model or Net().bfloat16()
    before = snapshot(model)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load(model, folder)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("mlp.down_proj.weight_scale_inv", None, "no mlp.down_proj.weight_scale"),
        ("mlp.down_proj.weight_scale_inv", torch.ones(3, 2), r"mlp.down_proj.weight: .*\(2, 2\)"),
        ("mlp.down_proj.weight_scale_inv", torch.full((2, 2), torch.nan), "weight_scale_inv holds a NaN"),
        ("mlp.down_proj.weight", torch.ones(160, 191).to(E4M3), "mlp.down_proj.weight has shape"),
        ("mlp.down_proj.weight", torch.ones(160, 192).to(torch.float8_e5m2), "mlp.down_proj.weight is F8_E5M2"),
        ("mlp.down_proj.weight_zero_point", torch.ones(1), "zero_point is not zero"),
        ("mlp.down_proj.pre_quant_scale", torch.ones(192), "no use for mlp.down_proj.pre_quant_scale"),
        ("lm_head.weight", None, "lm_head.weight is missing"),
        ("embed.weight", torch.ones(50, 160).to(E4M3), "embed.weight is quantized"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, name, value, message):
    tensors = write(tmp_path)[0] | {name: value}
    save_file({name: t for name, t in tensors.items() if t is not None}, tmp_path / "model.safetensors")
    assert_refused(tmp_path, message)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "no quantization_config"),
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "compressed-tensors"}, "config_groups"),
        (modelopt("NVFP4"), "NVFP4"),
        (compressed({"strategy": "tensor_group"}, None), "tensor_group"),
        (compressed({"strategy": "channel", "num_bits": 4}, None), "num_bits"),
        (compressed({"strategy": "channel"}, None) | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_an_unknown_scheme_is_named(tmp_path, config, message):
    write(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    assert_refused(tmp_path, f"config.json.*{message}")


@pytest.mark.parametrize("kept", [None, 0, 20, -1])
def test_a_missing_or_truncated_shard_is_named(tmp_path, kept):
    save(converted(), tmp_path, shard_bytes=40_000)
    last = max(tmp_path.glob("*.safetensors"))
    last.unlink() if kept is None else last.write_bytes(last.read_bytes()[:kept])
    assert_refused(tmp_path, last.name)


def test_models_that_do_not_fit_the_files(tmp_path):
    write(tmp_path)
    assert_refused(tmp_path, "ties lm_head.weight", Net(tied=True))
    assert_refused(tmp_path, "lm_head.weight is quantized in the model", converted(head=True))
    model = empty()
    model.register_buffer("table", torch.ones(3, device="meta"), persistent=False)
    with pytest.raises(ValueError, match="buffer table"):
        load(model, tmp_path)


def test_saving_keeps_what_the_folder_holds(tmp_path):
    (tmp_path / "tokenizer.json").write_text("mine")
    save(converted(), tmp_path)
    before, model = contents(tmp_path), converted(scaling=BLOCK)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save(model, tmp_path)
    with pytest.raises(ValueError, match="no quantized layer"):
        save(Net(), tmp_path, overwrite=True)
    assert contents(tmp_path) == before
    save(model, tmp_path, overwrite=True, shard_bytes=40_000)
    assert contents(tmp_path)["tokenizer.json"] == b"mine" and "model.safetensors" not in contents(tmp_path)
    assert snapshot(load(empty(), tmp_path)) == snapshot(model)


@pytest.mark.parametrize(("function", "failing"), [("fsync", 0), *(("replace", n) for n in range(4))])
def test_a_failed_save_changes_nothing(tmp_path, monkeypatch, function, failing):
    save(converted(), tmp_path)
    before, original, calls = contents(tmp_path), getattr(os, function), iter(range(100))

    def unreliable(*args):
        if next(calls) == failing:
            raise OSError("no space left")
        original(*args)

    monkeypatch.setattr(os, function, unreliable)
    with pytest.raises(OSError, match="no space left"):
        save(converted(), tmp_path, overwrite=True)
    assert contents(tmp_path) == before
    assert load_file(tmp_path / "model.safetensors")["proj.weight"].dtype == E4M3
