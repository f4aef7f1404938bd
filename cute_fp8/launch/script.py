"""Generated Python functions. Objects reach their text only by name, and strings only through `repr`."""

import functools
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

import torch


class Namespace:
    """The constants of generated functions."""

    def __init__(self) -> None:
        self._names: dict[str, Any] = {"torch": torch}

    def __call__(self, value: Any) -> str:
        """A new name for `value`."""
        name = f"c{len(self._names)}"
        self._names[name] = value
        return name

    def define(self, parameters: str, lines: Iterable[str]) -> Callable[..., Any]:
        defined: dict[str, Any] = {}
        exec(_compiled("\n    ".join([f"def launcher({parameters}):", *lines])), self._names, defined)
        return defined["launcher"]


@functools.lru_cache(maxsize=512)
def _compiled(source: str) -> CodeType:
    return compile(source, "<cute_fp8 launcher>", "exec")


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
