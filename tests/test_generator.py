"""Each kind of kernel compiles, for each GPU, to the instructions that make it fast. No GPU is needed."""

import re
import subprocess
from importlib.metadata import files

import pytest
import torch
from reference import E4M3, E5M2, E8M0, operands, scaled

import cute_fp8 as cf
from codegen.compiler import compile_source
from codegen.problem import Target
from cute_fp8 import devices
from mma_support import architecture

BLOCKS = (1, 128), (128, 128)
N = K = 4096


def product(m, scalings=("row", "row"), dtypes=(E4M3, E4M3), scale_dtype=torch.float32, **options):
    return lambda: cf.gemm(*operands(m, N, K, scalings, "meta", dtypes, scale_dtype), **options)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def weight_only(m, scaling, **options):
    return lambda: cf.linear(meta(m, K), cf.quantize(meta(N, K), scaling, **options), weight_only=True)


def experts(m):
    a, b = scaled((m, K), BLOCKS[0], "meta"), scaled((8, N, K), BLOCKS[1], "meta")
    return lambda: cf.grouped_gemm(a, b.mT, meta(8, dtype=torch.int32))


def mlp(m):
    return lambda: cf.gated_mlp(meta(m, K), *[scaled((N, K), BLOCKS[1], "meta") for _ in range(3)])


FP8 = {
    "tensor": product(4096, ("tensor", "tensor"), (E5M2, E4M3), out_dtype=torch.float16),
    "row": product(4096),
    "epilogue": product(4096, bias=meta(N), activation="gelu", residual=meta(4096, N)),
    "fast": product(4096, fast_accum=True),
    "block": product(4096, BLOCKS),
    "stream-K": product(4096, BLOCKS, config=cf.Config(192, 128, stream_k=True)),
    "1x128 on both sides": product(4096, (BLOCKS[0], BLOCKS[0]), out_dtype=torch.float32),
    "row, M = 16": product(16),
    "block, M = 16": product(16, BLOCKS),
    "block, M = 128": product(128, BLOCKS),
    "experts": experts(4096),
    "small experts": experts(32),
    "mlp": mlp(4096),
}
MIXED = {
    "int8": weight_only(4096, "row", dtype=torch.int8),
    "int4": weight_only(16, (1, 128), dtype=torch.int4),
    "mxfp8": weight_only(16, (1, 32), scale_dtype=E8M0),
}
KINDS = FP8 | MIXED


def compiled(call, target, folder):
    """The PTX and SASS of each product that the call launches."""
    with devices.rehearsal(target) as sources, torch.no_grad():
        call()
    disassembler = next(path for path in files("nvidia-cuda-nvdisasm") if path.name == "nvdisasm").locate()
    found = []
    for number, source in enumerate(source for source in sources if "def compute(" in source):
        (dump := folder / str(number)).mkdir()
        compile_source(source, target.arch, dump)
        sass = subprocess.run([disassembler, *dump.glob("*.cubin")], capture_output=True, text=True, check=True).stdout
        found.append((next(dump.glob("*.ptx")).read_text(), sass))
    assert found
    return found


def spills(sass):
    return len(re.findall(r"\bSTL\b", sass))


@pytest.mark.parametrize("kind", KINDS)
def test_hopper_kernels_use_wgmma_and_tma_without_spills(kind, tmp_path):
    for ptx, sass in compiled(KINDS[kind], Target("sm_90a", 132), tmp_path):
        types = r"k32\.f32\.e[45]m[23]\.e[45]m[23]" if kind in FP8 else r"k16\.f32\.bf16\.bf16"
        assert re.search(rf"wgmma\.mma_async\.sync\.aligned\.m64n\d+{types}", ptx)
        assert re.search(r"cp\.async\.bulk\.tensor\.\dd\.shared::\w+\.global", ptx)
        assert re.search(r"cp\.async\.bulk\.tensor\.\dd\.global\.shared", ptx)
        assert spills(sass) == 0


@pytest.mark.parametrize("stream_k", [False, True])
def test_unpromoted_products_overlap(stream_k, tmp_path):
    """The assembler waits after every one, silently, if it cannot follow where their sums come from."""
    call = product(4096, fast_accum=True, config=cf.Config(128, 256, stream_k=stream_k))
    [(_, sass)] = compiled(call, Target("sm_90a", 132), tmp_path)
    assert "WARPGROUP.DEPBAR.LE gsb0, 0x1" in sass


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_100a", "sm_120a"])
@pytest.mark.parametrize("kind", ["row", "block, M = 16", "small experts", "int4"])
def test_warp_kernels_compile_for_each_gpu(kind, arch, tmp_path):
    [(ptx, sass)] = compiled(KINDS[kind], devices.named_target(arch), tmp_path)
    converts = kind in FP8 and architecture(arch).has_fp8
    native = converts and not architecture(arch).imitates_warp_fp8
    assert f"mma.sync.aligned.m16n8k{32 if native else 16}" in ptx
    assert "cp.async.cg" in ptx and "ldmatrix" in ptx
    assert not re.search("wgmma|cp.async.bulk|griddepcontrol|stmatrix|try_wait", ptx)
    assert ("e4m3" in ptx) == converts
    assert spills(sass) == 0
