"""Imports run one way: cute_fp8 -> codegen -> mma_support."""

import ast

import pytest
from processes import ROOT, python

FORBIDDEN = {"codegen": {"cute_fp8", "torch"}, "mma_support": {"cute_fp8", "codegen", "torch", "cutlass"}}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("package", FORBIDDEN)
def test_no_package_imports_upward(package):
    paths = list((ROOT / package).rglob("*.py"))
    assert paths
    assert [(path, name) for path in paths for name in imported(path) if name in FORBIDDEN[package]] == []


def test_the_cpu_path_never_imports_the_dsl(tmp_path):
    script = """
import sys, torch, cute_fp8 as cf, cute_fp8.language
cf.linear(torch.ones(2, 16, dtype=torch.bfloat16), cf.quantize(torch.ones(8, 16)))
print("cutlass" in sys.modules)
"""
    done = python("-c", script, folder=tmp_path)
    assert done.stdout.strip() == "False", done.stderr


@pytest.mark.parametrize("name", ["codegen.py", "mma_support.py", "codegen/__init__.py"])
def test_a_users_file_that_hides_a_package_is_named(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("raise SystemExit('the file ran')")
    assert f"ImportError: {tmp_path / name} hides" in python("-c", "import cute_fp8", folder=tmp_path).stderr
