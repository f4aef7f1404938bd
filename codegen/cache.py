"""Compiled kernels, kept in memory and on disk.

An entry on disk is a checksum followed by an object file. Its name is a digest of all that decides the object's
contents, so an entry is never stale. One that is damaged, or cannot be read or written, only costs a compile.
"""

import contextlib
import functools
import hashlib
import os
import platform
import tempfile
import threading
import warnings
from pathlib import Path
from typing import Any

import mma_support
from codegen import compiler, settings

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_loaded: dict[tuple[str, str], Any] = {}
_LOADING = threading.Lock()


def load(source: str, arch: str) -> Any:
    """The source's `entry`, as a bare `tvm_ffi.Function`."""
    function = _loaded.get((source, arch))
    if function is None:
        with _LOADING:
            if (source, arch) not in _loaded:
                _loaded[source, arch] = _load_or_compile(source, arch)
            function = _loaded[source, arch]
    return function


def contains(source: str, arch: str) -> bool:
    """Whether the disk holds a sound entry for this kernel."""
    return _read(_name(source, arch)) is not None


def store(source: str, arch: str) -> None:
    """Compiles a kernel into the disk cache without loading it. Raises OSError if it cannot be written."""
    _write(_name(source, arch), compiler.compile_object(source, arch))


def _load_or_compile(source: str, arch: str) -> Any:
    if version := settings.cached_dsl():
        if (function := _load_entry(_name(source, arch, version))) is not None:
            return function
        warnings.warn(f"the cache has no usable kernel from CuTe DSL {version}; using the installed DSL", stacklevel=1)
    name = _name(source, arch)
    if (function := _load_entry(name)) is not None:
        return function
    code = compiler.compile_object(source, arch)
    try:
        _write(name, code)
    except (OSError, RuntimeError) as error:  # the latter if the user has no home folder
        reason = getattr(error, "strerror", error)
        warnings.warn(f"compiled kernels cannot be saved ({reason}); set CUTE_FP8_CACHE_DIR", stacklevel=1)
    return compiler.load_object(code)


def _load_entry(name: str) -> Any:
    code = _read(name)
    with contextlib.suppress(Exception):  # the DSL's linker has no error type of its own
        return code and compiler.load_object(code)
    return None


@functools.cache
def _library_digest() -> str:
    """A kernel's source imports device code from these packages, so their text is a part of it."""
    digest = hashlib.sha256()
    for folder in (Path(__file__).parent, Path(mma_support.__file__).parent):
        for path in sorted(folder.rglob("*.py")):
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def _name(source: str, arch: str, dsl_version: str | None = None) -> str:
    import cutlass
    import tvm_ffi

    toolchain = (dsl_version or cutlass.__version__, cutlass.CUDA_VERSION.major, tvm_ffi.__version__)
    key = (source, arch, toolchain, platform.machine(), _library_digest())
    return f"{arch}-{hashlib.sha256(repr(key).encode()).hexdigest()}.kernel"


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _read(name: str) -> bytes | None:
    try:
        entry = (settings.cache_dir() / name).read_bytes()
    except (OSError, RuntimeError):
        return None
    code = entry[_CHECKSUM_BYTES:]
    return code if entry[:_CHECKSUM_BYTES] == _checksum(name, code) else None


def _write(name: str, code: bytes) -> None:
    folder = settings.cache_dir()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # entries are machine code, so no one else may add any
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=folder) as scratch:
        draft = Path(scratch, name)
        draft.write_bytes(_checksum(name, code) + code)
        os.replace(draft, folder / name)
