"""The command line, and `precompile`."""

import sys

import pytest
import torch
from models import mixture
from processes import python

import cute_fp8 as cf
from codegen import batch, cache, compiler
from cute_fp8 import devices
from cute_fp8.cli import main


@pytest.fixture
def planned(monkeypatch):
    """The sources that `precompile` would compile."""
    found = set()
    monkeypatch.setattr(batch, "compile_all", lambda sources, *_: found.update(sources) or 0)
    return found


def test_the_demo_without_a_gpu_compiles_for_one(tmp_path):
    done = python("-m", "cute_fp8", "demo", folder=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr
    assert "no GPU" in done.stdout
    assert "Compiled its sm_90a kernel" in done.stdout
    assert " 0 KiB" not in done.stdout
    assert "Warning" not in done.stderr


@pytest.mark.gpu
def test_the_demo_on_a_gpu_times_torch_too(capsys):
    assert main(["demo"]) == 0
    assert capsys.readouterr().out.count("torch._scaled_mm") == 2


def test_info(capsys, tmp_path, monkeypatch):
    monkeypatch.delenv("CUTE_FP8_FAMILY", raising=False)
    monkeypatch.setenv("CUTE_FP8_CACHE_DIR", str(tmp_path))
    assert main(["info", "--arch", "sm_80", "--svg", str(tmp_path / "atom.svg")]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert f"{tmp_path} (0 kernels)" in text
    assert "E4M3 x E4M3 warp.MmaF16BF16Op 16x8x16, upcast to F16" in text
    assert "I8 x I8 none: an integer operand needs" in text
    assert (tmp_path / "atom.svg").read_text().startswith("<svg")


def test_info_says_how_to_repair_an_install(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "tvm_ffi", None)
    assert main(["info"]) == 1
    assert "pip install --force-reinstall 'apache-tvm-ffi" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("bench", "needs a CUDA GPU"),
        ("bench --shapes 16x4096", "MxNxK"),
        ("bench --shapes 0x8x8", "at least 1"),
        ("bench --json no/such/folder/out.json", "existing folder"),
        ("bench --chart out.txt", ".svg"),
        ("precompile 8x8 --arch sm_75", "sm_75"),
        ("precompile 8x8 --min-m 9 --max-m 8", "positive numbers of rows"),
    ],
)
def test_bad_arguments_are_named(argv, cause, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(argv.split()))
    assert stop.value.code
    assert cause in capsys.readouterr().err


def test_precompile_fills_the_cache_once(device, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_FP8_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_loaded", {})
    assert main(["precompile", "384x640", "--min-m", "19", "--max-m", "19"]) == 0
    kernels = len(list(tmp_path.iterdir()))
    assert kernels >= 2
    assert f"{kernels} of them are new" in capsys.readouterr().out
    assert cf.precompile([(384, 640)], m=19) == (kernels, 0)
    if device.type == "cuda":
        weight = cf.quantize(torch.ones(384, 640)).to(device)
        monkeypatch.delattr(compiler, "compile_object")
        out = cf.linear(torch.ones(19, 640, dtype=torch.bfloat16, device=device), weight)
        assert (out == 640).all()


@pytest.mark.parametrize("scaling", ["row", (128, 128)], ids=str)
def test_a_sampled_range_foresees_any_m(scaling, planned):
    cf.precompile([(4096, 4096)], scaling=scaling, arch="sm_90a")
    weight = cf.quantize(torch.empty(4096, 4096, device="meta"), scaling)
    with devices.rehearsal(devices.named_target("sm_90a")) as needed:
        for m in (2 ** (14 * torch.rand(60))).int().tolist():
            cf.linear(torch.empty(m, 4096, dtype=torch.bfloat16, device="meta"), weight)
    assert needed
    assert needed <= planned


def test_a_model_is_rehearsed_and_left_as_it_was(planned):
    layers = torch.nn.Linear(256, 384), torch.nn.Linear(384, 384), torch.nn.Linear(384, 384)
    model = torch.nn.Sequential(*layers).bfloat16()
    with pytest.raises(ValueError, match="convert"):
        cf.precompile(model)
    cf.convert(model, scaling=(128, 128))
    x = torch.randn(5, 256, dtype=torch.bfloat16)
    before = model(x)
    cf.precompile(model, m=[5, 700], arch="sm_90a")
    assert torch.equal(model(x), before)
    with devices.rehearsal(devices.named_target("sm_90a")) as needed, torch.no_grad():
        model.to("meta")(x.to("meta"))
    assert needed
    assert needed <= planned


def test_one_packed_weight_is_rehearsed(planned):
    weight = cf.quantize(torch.randn(256, 512), (1, 128), dtype=torch.int4)
    assert cf.precompile(weight, m=16, weight_only=True, arch="sm_90a").kernels == len(planned) == 1


def test_stacked_experts_are_foreseen(planned):
    model = cf.convert(mixture(), progress=False)
    cf.precompile(model, m=[5, 700], arch="sm_90a")
    with devices.rehearsal(devices.named_target("sm_90a")) as needed, torch.no_grad():
        model.model.layers[0].mlp.to("meta")(torch.empty(1, 700, 256, dtype=torch.bfloat16, device="meta"))
    assert needed
    assert needed <= planned


@pytest.mark.parametrize("weights", [(4096, 4096), [(0, 8)], [(8, 8, 8)], []], ids=str)
def test_precompile_refuses_what_is_no_weight(weights):
    with pytest.raises(ValueError, match="weights"):
        cf.precompile(weights)
