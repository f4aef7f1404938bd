"""The kernel cache, with host-only functions, whose results can be checked without a GPU."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from codegen import batch, cache, compiler

ARCH = "sm_90a"


def source(factor):
    return f"""
import cutlass
from cutlass import cute

@cute.jit
def entry(address: cutlass.Int64, x: cutlass.Int32, stream):
    cute.make_tensor(cute.make_ptr(cutlass.Int32, address), 1)[0] = x * {factor}
"""


def times_seven(factor):
    out = ctypes.c_int32(-1)
    cache.load(source(factor), ARCH)(ctypes.addressof(out), 7, 0)
    return out.value


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_FP8_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.delenv("CUTE_FP8_CACHED_DSL", raising=False)
    monkeypatch.setattr(cache, "_loaded", {})
    return tmp_path / "kernels"


@pytest.fixture
def compiles(monkeypatch):
    seen, compile_object = [], compiler.compile_object
    monkeypatch.setattr(compiler, "compile_object", lambda *key: seen.append(key) or compile_object(*key))
    return seen


def test_a_kernel_is_compiled_once_and_is_a_bare_function(compiles):
    import tvm_ffi

    for _ in range(2):
        assert (times_seven(3), times_seven(5)) == (21, 35)
        assert type(cache.load(source(3), ARCH)) is tvm_ffi.Function
        cache._loaded.clear()
    assert len(compiles) == 2


@pytest.mark.parametrize(
    "change", ["cutlass.__version__", "tvm_ffi.__version__", "codegen.cache._library_digest", "platform.machine"]
)
def test_an_entry_serves_only_what_built_it(monkeypatch, change):
    cache.store(source(3), ARCH)
    assert cache.contains(source(3), ARCH)
    assert not cache.contains(source(3), "sm_89")
    monkeypatch.setattr(change, "other" if change.endswith("version__") else lambda: "other")
    assert not cache.contains(source(3), ARCH)


def test_another_dsls_kernels_are_used_only_on_request(monkeypatch, compiles):
    with monkeypatch.context() as other:
        other.setattr("cutlass.__version__", "4.99")
        cache.store(source(3), ARCH)
    monkeypatch.setenv("CUTE_FP8_CACHED_DSL", "4.99")
    assert (times_seven(3), len(compiles)) == (21, 1)
    with pytest.warns(UserWarning, match="no usable kernel from CuTe DSL 4.99"):
        assert times_seven(5) == 35


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped", "another kernel's", "unlinkable"])
def test_a_bad_entry_is_rebuilt(folder, damage):
    for factor in (3, 5):
        cache.store(source(factor), ARCH)
    path, other = (folder / cache._name(source(factor), ARCH) for factor in (3, 5))
    whole = path.read_bytes()
    bad = {
        "empty": b"",
        "truncated": whole[:-100],
        "flipped": whole[:200] + bytes([whole[200] ^ 1]) + whole[201:],
        "another kernel's": other.read_bytes(),
        "unlinkable": cache._checksum(path.name, b"text") + b"text",
    }[damage]
    path.write_bytes(bad)
    assert times_seven(3) == 21
    assert path.read_bytes() != bad
    assert cache.contains(source(3), ARCH)


def test_a_folder_that_cannot_be_made_is_not_fatal(folder):
    folder.write_text("a file is in the way")
    with pytest.warns(UserWarning, match="cannot be saved"):
        assert times_seven(3) == 21
    with pytest.raises(RuntimeError, match="CUTE_FP8_CACHE_DIR"):
        batch.compile_all([source(5)], ARCH)


def test_a_write_that_fails_leaves_no_entry(folder, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    with pytest.warns(UserWarning, match="No space"):
        assert times_seven(3) == 21
    assert not list(folder.iterdir())


def test_eight_threads_compile_each_kernel_once(compiles):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(times_seven, [3, 5] * 4)) == [21, 35] * 4
    assert len(compiles) == 2


def test_eight_processes_share_a_cold_cache_after_one_is_killed_while_writing(folder):
    script = (
        "import ctypes; from codegen import cache; out = ctypes.c_int32();"
        f"cache.load({source(3)!r}, {ARCH!r})(ctypes.addressof(out), 7, 0); print(out.value)"
    )
    dying = "import os; os.replace = lambda *paths: os._exit(9);"
    assert subprocess.run([sys.executable, "-B", "-c", dying + script]).returncode == 9
    assert not cache.contains(source(3), ARCH)
    processes = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(8)]
    assert [int(process.communicate()[0]) for process in processes] == [21] * 8
    assert cache.contains(source(3), ARCH)


def test_a_batch_goes_on_past_a_failure(compiles):
    with pytest.raises(RuntimeError, match=r"(?s)1 of 2 kernels.*nonsense"):
        batch.compile_all([source("nonsense"), source(3), source(3)], ARCH)
    assert batch.compile_all([source(3)], ARCH) == 0
    assert (times_seven(3), compiles) == (21, [])
