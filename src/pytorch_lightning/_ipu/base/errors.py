"""Errors that name the user's line."""

import dis
import linecache
import os
import sys
import sysconfig
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple, Optional

from ...utilities.exceptions import MisconfigurationException

OWN_FOLDER = os.path.dirname(os.path.dirname(__file__))
_PACKAGES = {
    "lightning", "lightning_fabric", "lightning_ipu", "lightning_utilities", "poptorch", "poptorch_emulator",
    "pytorch_lightning", "torch", "torchmetrics",
}  # fmt: skip
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"]


class Line(NamedTuple):
    """A line of a source file, for messages that point to the user's code."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    def quoted(self) -> str:
        return f"\n  at {self}\n    {linecache.getline(self.file, self.number).strip()}"


def quoted(line: Optional[Line]) -> str:
    """Returns the end of a message that names and shows the line, or an empty string if there is no line."""
    return "" if line is None else line.quoted()


@lru_cache(maxsize=None)
def _is_users(file: str, module: Any) -> bool:
    """Tells whether code belongs neither to the standard library nor to a package that we build on.

    The package is told by the module's name, since a folder of the user's may have any name.
    """
    return os.path.dirname(file) != _STANDARD_LIBRARY and str(module).partition(".")[0] not in _PACKAGES


def is_users_class(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in _PACKAGES


def users_frame() -> Optional[FrameType]:
    """Returns the innermost frame of the user's code, or of a library that we do not build on."""
    frame: Optional[FrameType] = sys._getframe(1)
    while frame is not None and not _is_users(frame.f_code.co_filename, frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame


def users_line() -> Optional[Line]:
    frame = users_frame()
    if frame is None:
        return None
    if frame.f_trace is None:
        return Line(frame.f_code.co_filename, frame.f_lineno)
    # While a frame is traced by instructions, as in a proof, Python 3.8 lets its `f_lineno` lag behind.
    numbers = [number for offset, number in dis.findlinestarts(frame.f_code) if offset <= frame.f_lasti and number]
    return Line(frame.f_code.co_filename, numbers[-1])


def refusal(message: str, line: Optional[Line] = None) -> MisconfigurationException:
    """Returns an error whose message ends with ``line``, or else with the user's line that is running."""
    return MisconfigurationException(message + quoted(line or users_line()))
