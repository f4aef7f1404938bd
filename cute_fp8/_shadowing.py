"""Importing this fails if a user's module would be imported in place of one of our sibling packages."""

import importlib.util
from pathlib import Path

for _name in ("codegen", "mma_support"):
    _ours = Path(__file__).resolve().parent.parent / _name / "__init__.py"
    _found = importlib.util.find_spec(_name)
    if _found and _found.origin and Path(_found.origin).resolve() != _ours.resolve():
        raise ImportError(
            f"{_found.origin} hides the `{_name}` package that cute_fp8 needs; rename it, or take it off the path",
            name=_name,
            path=_found.origin,
        )
