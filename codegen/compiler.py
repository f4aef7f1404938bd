"""Compiles a kernel's source text with the CuTe DSL. No GPU is needed.

A kernel is a Python module that defines `entry`, a `cute.jit` function. Every parameter but the last is annotated
with a cutlass number type (an address is an `Int64`), and the last is the CUDA stream.
"""

import contextlib
import hashlib
import inspect
import linecache
import os
import platform
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_COMPILING = threading.Lock()  # two compiles at once abort the process


def compile_source(source: str, arch: str, dump: Path | None = None) -> Any:
    """The compiled `entry`, callable with Python numbers. With `dump`, its PTX and cubin are left in that folder."""
    from cutlass import cute

    filename = f"<cute_fp8 kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    options = f"--gpu-arch {arch} --enable-tvm-ffi"
    if dump is not None:
        options += f" --keep-ptx --keep-cubin --dump-dir {dump}"
    with _COMPILING:
        module: dict[str, Any] = {"__name__": "cute_fp8_kernel"}
        exec(compile(source, filename, "exec"), module)
        *numbers, _ = inspect.signature(module["entry"]).parameters.values()
        examples = [parameter.annotation(0) for parameter in numbers]
        return cute.compile(module["entry"], *examples, cute.runtime.make_fake_stream(), options=options)


def compile_object(source: str, arch: str) -> bytes:
    """An object file that holds the host code and the kernels of `entry`."""
    compiled = compile_source(source, arch)
    with _COMPILING, _memory_file() as path:
        _target_any_cpu(compiled.ir_module)
        compiled.export_to_c(str(path), function_name="entry")
        return path.read_bytes()


def load_object(code: bytes) -> Any:
    """Links the result of `compile_object` into this process, and gives its `entry` as a `tvm_ffi.Function`."""
    from cutlass import cute

    with _COMPILING, _memory_file() as path:
        path.write_bytes(code)
        return cute.runtime.load_module(str(path), enable_tvm_ffi=True).entry


def _target_any_cpu(module: Any) -> None:
    """By default host code uses every extension of the compiling CPU, and would crash a plainer one that loads it."""
    from cutlass._mlir import ir

    cpu, feature = {"x86_64": ("x86-64", "sse2"), "aarch64": ("generic", "neon")}[platform.machine()]
    with module.context:
        for operation in module.body.operations:
            if operation.operation.name == "llvm.func":
                operation.attributes["target_cpu"] = ir.StringAttr.get(cpu)
                operation.attributes["target_features"] = ir.Attribute.parse(f'#llvm.target_features<["+{feature}"]>')


@contextlib.contextmanager
def _memory_file() -> Iterator[Path]:
    """The DSL takes only paths. This one works when every disk is full or read-only."""
    descriptor = os.memfd_create("cute_fp8")
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)
