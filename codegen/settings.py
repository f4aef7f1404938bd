"""The environment variables. Each is read when it is first needed, so set it before the first call."""

import os
from pathlib import Path


def _choice(name: str, *choices: str) -> str | None:
    value = os.environ.get(name) or None
    if value is not None and value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be {' or '.join(choices)}, or unset")
    return value


def family() -> str | None:
    """The kernel family to use in place of the architecture's fastest."""
    return _choice("CUTE_FP8_FAMILY", "hopper", "warp")


def software_fp8() -> bool:
    """Whether to convert FP8 by bit arithmetic even on a GPU that has instructions for it."""
    return _choice("CUTE_FP8_SOFTWARE_FP8", "0", "1") == "1"


def imitated_atoms() -> bool:
    """Whether the warp family uses its FP8 atoms even on a GPU that only imitates them."""
    return _choice("CUTE_FP8_IMITATED_ATOMS", "0", "1") == "1"


def cache_dir() -> Path:
    """The folder of compiled kernels."""
    if folder := os.environ.get("CUTE_FP8_CACHE_DIR"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cute_fp8"


def cached_dsl() -> str | None:
    """A version of the CuTe DSL whose cached kernels are preferred to the installed version's."""
    return os.environ.get("CUTE_FP8_CACHED_DSL") or None
