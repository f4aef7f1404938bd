"""The conversion kernels compile for every GPU, and have the shape that makes them fast. No GPU is needed."""

import re

import pytest
import torch
from formats import E4M3, E5M2, E8M0

import cute_fp8 as cf
from codegen.compiler import compile_source
from cute_fp8 import devices
from cute_fp8.casting import k_major_copy
from cute_fp8.quantization import quantize_with_transpose

CALLS = {
    "row": lambda x: cf.quantize(x),
    "tensor": lambda x: cf.quantize(x, "tensor", dtype=E5M2),
    "mxfp8": lambda x: cf.quantize(x, (1, 32), scale_dtype=E8M0).dequantize(torch.bfloat16),
    "both": lambda x: quantize_with_transpose(x, (1, 128)),
    "cast": lambda x: cf.cast(cf.cast(x, E4M3, rounding="stochastic"), torch.bfloat16),
    "copy": lambda x: k_major_copy(x.T),
}


def sources(call, arch, rows=4096):
    with devices.rehearsal(devices.named_target(arch)) as found:
        call(torch.empty(rows, 4096, dtype=torch.bfloat16, device="meta"))
    return found


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120a"])
@pytest.mark.parametrize("name", CALLS)
def test_compiles(name, arch, tmp_path):
    texts = []
    for i, source in enumerate(sources(CALLS[name], arch)):
        folder = tmp_path / str(i)
        folder.mkdir()
        compile_source(source, arch, folder)
        texts.append(next(folder.glob("*.ptx")).read_text())
    for text in texts:
        assert ".local" not in text
        if arch in ("sm_80", "sm_89"):
            assert "griddepcontrol" not in text
        else:
            assert text.index("griddepcontrol.wait") < re.search(r"(ld|st)\.global", text).start()
    assert "ld.global.v4" in "".join(texts)
    assert ("cvt.rn.satfinite" in "".join(texts)) == (arch != "sm_80" and name != "copy")


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_int4_compiles(arch):
    def calls(x):
        cf.quantize(x, (1, 128), dtype=torch.int4).dequantize(torch.bfloat16)
        cf.quantize(x[:, :77].float(), "column", dtype=torch.int4).dequantize()
        cf.quantize(x[:, :1], "tensor", scale=1.0, dtype=torch.int4).dequantize()

    for source in sources(calls, arch, rows=77):
        compile_source(source, arch)


@pytest.mark.parametrize(("scaling", "most"), [("row", 1), ((1, 128), 1), ((128, 128), 1), ("tensor", 4)], ids=str)
def test_few_kernels_serve_all_batch_sizes(scaling, most):
    kernels = [sources(lambda x: cf.quantize(x, scaling), "sm_90a", rows) for rows in (1, 2, 3, 16, 133, 4096, 16384)]
    assert 1 <= len(set().union(*kernels)) <= most
