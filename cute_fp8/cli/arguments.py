"""Kinds of argument that several commands take."""

import argparse
from collections.abc import Callable
from pathlib import Path

from mma_support import ARCHITECTURES


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def shape(axes: str) -> Callable[[str], tuple[int, ...]]:
    """Reads one size for each letter of `axes`, with x or a comma between them."""

    def read(text: str) -> tuple[int, ...]:
        sizes = text.lower().replace(",", "x").split("x")
        if len(sizes) != len(axes):
            raise argparse.ArgumentTypeError(f"{text!r} is not of the form {'x'.join(axes)}")
        return tuple(map(positive, sizes))

    return read


def output_file(text: str) -> Path:
    """Refuses now what could otherwise fail after minutes of work."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in an existing folder")
    return path


def add_arch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", help=f"{', '.join(ARCHITECTURES)} (default: this GPU's, or sm_90a without one)")


def add_jobs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", type=positive, help="processes that compile (default: one a core, at most 16)")
