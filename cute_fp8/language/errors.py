"""Errors that name the line of the kernel that caused them."""

import linecache
import os
import sys
from types import FrameType
from typing import NamedTuple

import torch

from mma_support import BackendUnsupported

_NOT_THE_USERS = (os.path.dirname(__file__) + os.sep, os.path.dirname(torch.__file__) + os.sep)


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"  at {self.file}:{self.number}\n    {linecache.getline(self.file, self.number).strip()}".rstrip()


def user_frame() -> FrameType:
    """The innermost caller outside the language and torch."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return frame


def line_of(frame: FrameType | None = None) -> Line:
    frame = frame or user_frame()
    return Line(frame.f_code.co_filename, frame.f_lineno)


def unsupported(message: str, line: Line | None = None) -> BackendUnsupported:
    """The error for something that the language lacks."""
    return BackendUnsupported(f"{message}\n{line or line_of()}")


def invalid(message: str, line: Line | None = None) -> ValueError:
    """The error for something that no back end could do."""
    return ValueError(f"{message}\n{line or line_of()}")
