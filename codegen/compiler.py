"""Compiles a kernel's source text with the CuTe DSL. No GPU is needed.

A kernel is a Python module that defines `entry`, a `cute.jit` function. Every parameter but the last is annotated
with a cutlass number type (an address is an `Int64`), and the last is the CUDA stream.
"""

import hashlib
import inspect
import linecache
import threading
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
