"""Show the GPU, the versions, the cache and the tensor-core atom for each pair of types."""

import argparse
import importlib
import importlib.metadata
import itertools
import platform

import torch

from codegen import settings
from cute_fp8 import devices
from cute_fp8.cli import arguments
from cute_fp8.dtypes import from_dtype
from mma_support import OPERAND_TYPES, BackendUnsupported, DType

_PACKAGES = ("cute-fp8", "nvidia-cutlass-dsl", "apache-tvm-ffi", "cuda-bindings")
_REPAIRS = {
    "cutlass.cute": "pip install --force-reinstall 'nvidia-cutlass-dsl[cu13]>=4.8.1,<4.10'",
    "tvm_ffi": "pip install --force-reinstall 'apache-tvm-ffi>=0.1.16,<0.2'",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_arch(parser)
    parser.add_argument("--svg", type=arguments.output_file, metavar="FILE", help="draw the E4M3 atom's layout")


def machine() -> dict[str, str]:
    """What a measurement or a bug report should state."""
    found = {"gpu": _gpu(), "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in _PACKAGES:
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found


def _gpu() -> str:
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties()
        return f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.multi_processor_count} SMs"
    if torch.version.cuda is None:
        return "none: this build of torch has no CUDA; to use a GPU, install one for CUDA 13"
    return f"none: check that nvidia-smi shows one, with a driver for CUDA {torch.version.cuda}"


def _faults() -> list[str]:
    faults = []
    for module, repair in _REPAIRS.items():
        try:
            importlib.import_module(module)
        except Exception as error:  # a half-installed binary package can raise anything
            faults.append(f"{module} cannot be imported ({error}). Try: {repair}")
    return faults


def _atom(a: DType, b: DType, arch: str) -> str:
    try:
        atom = devices.mma_atom(from_dtype(a), from_dtype(b), arch)
    except BackendUnsupported as error:
        return f"none: {str(error).partition(': ')[2] or error}"
    n = atom.n[0] if len(atom.n) == 1 else f"({atom.n[0]}..{atom.n[-1]})"
    upcast = "" if (atom.a, atom.b) == (a, b) else f", upcast to {atom.a.name}"
    return f"{atom.op} {atom.m}x{n}x{atom.k}{upcast}"


def run(options: argparse.Namespace) -> int:
    facts = machine() | {"FP8 tensor cores": "yes" if devices.is_fp8_accelerated() else "no"}
    facts["cache"] = f"{settings.cache_dir()} ({len(list(settings.cache_dir().glob('*.kernel')))} kernels)"
    print("\n".join(f"{name:<20}{value}" for name, value in facts.items()))
    faults = _faults()
    print("".join(f"\nBroken install: {fault}\n" for fault in faults), end="")
    arch = devices.chosen_target(options.arch).arch
    print(f"\nAtoms on {arch}, for either order of each pair:")
    for a, b in itertools.combinations_with_replacement(OPERAND_TYPES, 2):
        print(f"  {a.name:>4} x {b.name:<6}{_atom(a, b, arch)}")
    if options.svg:
        options.svg.write_text(devices.mma_atom(torch.float8_e4m3fn, torch.float8_e4m3fn, arch).svg())
    return 1 if faults else 0
