"""The atom table against the DSL itself, and the dtype map."""

import itertools
from xml.etree import ElementTree

import pytest
import torch

import cute_fp8 as cf
from codegen.compiler import compile_source
from cute_fp8 import devices, dtypes
from mma_support import ARCHITECTURES, OPERAND_TYPES, BackendUnsupported, DType, find_atom, picture

E4M3, E5M2, F16, BF16 = DType.E4M3, DType.E5M2, DType.F16, DType.BF16

# Builds each atom while a kernel is traced, and holds the picture against the DSL's own layouts.
BUILD_ATOMS = """
import cutlass
from cutlass import cute
from codegen.device.atoms import make_op
from mma_support import Atom, DType, picture

def build(atom, n):
    cute.make_tiled_mma(make_op(atom, n))
    mma = cute.make_tiled_mma(make_op(atom, n, a_in_registers=True))
    for name, cells in picture.owners(atom, n).items():
        layout, rows = getattr(mma, "tv_layout_" + name), max(cells)[0] + 1
        assert cute.size(layout) == len(cells) and cute.size(layout, [0]) == atom.threads
        for (row, column), owner in list(cells.items())[::37]:
            assert layout(owner) == row + rows * column, (atom, name, row, column)

def build_all():
    for atom in {atoms}:
        build(atom, atom.n[0])
        build(atom, atom.n[-1])

@cute.kernel
def kernel():
    build_all()

@cute.jit
def entry(stream):
    kernel().launch(grid=(1, 1, 1), block=(128, 1, 1), stream=stream)
"""


def rows(arch):
    for family, a, b, software in itertools.product(ARCHITECTURES[arch].families, DType, DType, (False, True)):
        try:
            yield a, b, find_atom(arch, a, b, family, software_fp8=software, imitated=True)
        except BackendUnsupported:
            continue


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_row_builds_in_the_dsl(arch):
    atoms = list(dict.fromkeys(atom for _, _, atom in rows(arch)))
    assert atoms
    assert compile_source(BUILD_ATOMS.format(atoms=atoms), arch) is not None


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_tensor_cores_see_the_operands_exact_values(arch):
    codes = torch.arange(256, dtype=torch.uint8)
    for given, seen in {pair for a, b, atom in rows(arch) for pair in ((a, atom.a), (b, atom.b))}:
        assert given in OPERAND_TYPES
        if given is not seen:
            values = (codes % 16).double() - 8 if given is DType.I4 else codes.view(dtypes.from_dtype(given)).double()
            assert given.bits < seen.bits == 16
            assert torch.equal(values.to(dtypes.from_dtype(seen)).double().nan_to_num(), values.nan_to_num())


@pytest.mark.parametrize(
    ("arch", "a", "b", "options", "op", "seen"),
    [
        ("sm_90a", E4M3, E5M2, {}, "warpgroup.MmaF8Op", (E4M3, E5M2)),
        ("sm_90", DType.I8, BF16, {}, "warpgroup.MmaF16BF16Op", (BF16, BF16)),
        ("sm_90a", E4M3, E4M3, {"family": "warp", "imitated": True}, "warp.MmaFP8Op", (E4M3, E4M3)),
        ("sm_100a", E4M3, E4M3, {}, "warp.MmaF16BF16Op", (F16, F16)),
        ("sm_90a", E4M3, E4M3, {"family": "warp", "software_fp8": True}, "warp.MmaF16BF16Op", (F16, F16)),
        ("sm_89", E5M2, E5M2, {}, "warp.MmaFP8Op", (E5M2, E5M2)),
        ("sm_120a", E4M3, E5M2, {}, "warp.MmaF16BF16Op", (F16, F16)),
        ("sm_80", E4M3, E4M3, {}, "warp.MmaF16BF16Op", (F16, F16)),
    ],
)
def test_choice(arch, a, b, options, op, seen):
    atom = find_atom(arch, a, b, **options)
    assert (atom.op, (atom.a, atom.b)) == (op, seen)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("sm_75", E4M3, E4M3), "sm_75"),
        (("sm_89", E4M3, E4M3, "hopper"), "do not run on sm_89"),
        (("sm_90a", DType.F32, E4M3), "F32 is no operand type"),
        (("sm_90a", E4M3, DType.E8M0), "for scales"),
        (("sm_90a", F16, BF16), "cast one"),
        (("sm_90a", DType.I8, DType.I8), "partner"),
    ],
)
def test_refusals_give_the_reason(arguments, reason):
    with pytest.raises(BackendUnsupported, match=reason):
        find_atom(*arguments)


@pytest.mark.parametrize("arch", ["sm_89", "sm_90a"])
def test_the_picture_labels_every_element(arch):
    atom = devices.mma_atom(torch.float8_e4m3fn, torch.float8_e4m3fn, arch)
    labels = [text.text for text in ElementTree.fromstring(atom._repr_svg_()).findall("{*}text")]
    expected = [f"{t}:{v}" for cells in picture.owners(atom, 8).values() for t, v in cells.values()]
    assert [label for label in labels if label[0].isdigit()] == expected


@pytest.mark.parametrize("ours", DType)
def test_the_dtype_map_goes_both_ways(ours):
    dtype = dtypes.from_dtype(ours)
    assert (dtypes.to_dtype(dtype), dtype.itemsize, dtype.is_floating_point) == (ours, ours.bytes or 1, ours.is_float)
    assert cf.to_cutlass_dtype(dtype).__name__ == ours.cutlass_name
    assert cf.to_torch_dtype(cf.to_cutlass_dtype(dtype)) is dtype


def test_other_dtypes_are_refused_by_name():
    with pytest.raises(BackendUnsupported, match=r"float8_e4m3fnuz.*cast"):
        cf.to_cutlass_dtype(torch.float8_e4m3fnuz)
    with pytest.raises(BackendUnsupported, match="complex64"):
        cf.to_cutlass_dtype(torch.complex64)
    with pytest.raises(BackendUnsupported, match="float32"):
        cf.to_torch_dtype(torch.float32)


def test_settings_reach_the_target(monkeypatch):
    monkeypatch.setenv("CUTE_FP8_FAMILY", "warp")
    monkeypatch.setenv("CUTE_FP8_SOFTWARE_FP8", "1")
    monkeypatch.setenv("CUTE_FP8_IMITATED_ATOMS", "1")
    assert devices.named_target("sm_90") == ("sm_90a", 132, "warp", True, True)
    monkeypatch.setenv("CUTE_FP8_SOFTWARE_FP8", "0")
    assert [devices.software_fp8(arch) for arch in ("sm_86", "sm_89")] == [True, False]
    monkeypatch.setenv("CUTE_FP8_FAMILY", "wrap")
    with pytest.raises(ValueError, match="CUTE_FP8_FAMILY"):
        devices.named_target("sm_90a")


def test_capability_and_allocation(device):
    on_gpu = device.type == "cuda"
    assert cf.is_fp8_accelerated(device) == (on_gpu and torch.cuda.get_device_capability() >= (8, 9))
    device = torch.empty(0, device=device).device
    made = devices.empty_strided((3, 5), (16, 1), torch.float8_e4m3fn, device)
    assert (made.shape, made.stride(), made.dtype, made.device) == ((3, 5), (16, 1), torch.float8_e4m3fn, device)
    if on_gpu:
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            assert devices.raw_stream(devices.current_device()) == stream.cuda_stream
