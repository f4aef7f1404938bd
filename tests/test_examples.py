"""The files in examples/, against their own FP64 formulas."""

import functools
import runpy
from pathlib import Path

import pytest
import torch
from reference import real, sum_error

import cute_fp8 as cf

FOLDER = Path(__file__).parent.parent / "examples"
NAMES = sorted(path.stem for path in FOLDER.glob("*.py"))
SHAPES = [(256, 512, 1024), (133, 282, 328), (1, 17, 1)]


@functools.cache
def example(name):
    return runpy.run_path(FOLDER / f"{name}.py")


def function_of(name):
    return example(name)["bias_relu" if name == "epilogue" else name]


def assert_near(out, exact, rounding):
    """Each element is within its own rounding, plus the error of a sum of the usual size."""
    finite = exact.isfinite()
    assert torch.equal(out[~finite], exact[~finite])
    allowed = rounding * exact.abs() + 4 * sum_error(out.device) * exact[finite].abs().max()
    assert ((out - exact).abs() <= allowed)[finite].all()


@pytest.mark.parametrize("shape", SHAPES[:2], ids=str)
@pytest.mark.parametrize("name", sorted(set(NAMES) - {"swiglu_quantized"}))
def test_each_element_is_right(name, shape, device):
    inputs = example(name)["make_inputs"](*shape, device)
    outs, exacts = function_of(name)(*inputs), example(name)["formula"](*inputs)
    for out, exact in zip(outs, exacts, strict=True) if isinstance(outs, tuple) else [(outs, exacts)]:
        assert_near(out.double(), exact, 2**-8)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_kernel_quantizes_its_own_output(shape, device):
    inputs = example("swiglu_quantized")["make_inputs"](*shape, device)
    data, scale = function_of("swiglu_quantized")(*inputs)
    exact = example("swiglu_quantized")["formula"](*inputs)
    assert_near(real(cf.ScaledTensor(data, scale, (1, 128))), exact, 2**-4)
    largest = torch.stack([block.abs().amax(1) for block in exact.split(128, 1)], 1)
    assert_near(scale.double() * 448, largest, 2**-20)


@pytest.mark.parametrize("name", NAMES)
def test_the_script_runs(name, capsys):
    runpy.run_path(FOLDER / f"{name}.py", run_name="__main__")
    assert "relative error" in capsys.readouterr().out


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"epilogue"}))
def test_the_source_needs_no_gpu_and_no_size_changes_the_program(name):
    kernel = function_of(name)
    calls = [example(name)["make_inputs"](*shape, "meta") for shape in SHAPES]
    assert len({kernel.trace(inputs, {}).launches[0].program for inputs in calls}) == 1
    source = kernel.source(*calls[0], arch="sm_90a")
    compile(source, name, "exec")
    assert name in source and source.count("\n") < 150
