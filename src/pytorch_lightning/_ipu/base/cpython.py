"""All that the IPU support knows of CPython's memory: a frame's stack, and the version tag of a dictionary.

It holds for ordinary 64-bit builds of CPython 3.8 and 3.11, and tests itself before its first use. On any other Python,
:func:`is_supported` is false and nothing else here may be called.
"""

import ctypes
import sys
from functools import lru_cache
from types import FrameType
from typing import Any, Dict, List, Sequence

import numpy as np

#: Stands for an empty slot of a stack, and for an entry or attribute that does not exist.
MISSING: Any = object()

_WORD = 8
_VERSION = sys.version_info[:2]
# The offsets in bytes of the fields of CPython's structures.
_CODE_38 = 32  # PyFrameObject.f_code
_TOP_38 = 72  # PyFrameObject.f_stacktop
_CALLER_311 = 16  # PyFrameObject.f_back
_INNER_311 = 24  # PyFrameObject.f_frame, which points to a _PyInterpreterFrame
_CODE_311 = 32  # _PyInterpreterFrame.f_code
_DEPTH_311 = 64  # _PyInterpreterFrame.stacktop
_SLOTS_311 = 72  # _PyInterpreterFrame.localsplus
_LENGTH = 16  # PyDictObject.ma_used
_TAG = 24  # PyDictObject.ma_version_tag


def _word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _top_of_stack(frame: FrameType) -> int:
    if _VERSION == (3, 8):
        return _word_at(id(frame) + _TOP_38)
    inner = _word_at(id(frame) + _INNER_311)
    return inner + _SLOTS_311 + _WORD * ctypes.c_int.from_address(inner + _DEPTH_311).value


def peek(frame: FrameType, count: int) -> List[Any]:
    """Returns the topmost objects of the frame's stack, the top last. Call it only within an ``opcode`` event."""
    top = _top_of_stack(frame)
    slots = range(top - _WORD * count, top, _WORD)
    return [ctypes.py_object.from_address(slot).value if _word_at(slot) else MISSING for slot in slots]


class DictionaryTags:
    """Tells quickly which of many dictionaries have been written to.

    Each dictionary has a version tag, a word that changes with every write (PEP 509), and this class keeps a view of
    each tag. Reordering an ``OrderedDict`` does not change its tag.
    """

    def __init__(self, dictionaries: Sequence[Dict[Any, Any]]) -> None:
        self._dictionaries = list(dictionaries)  # they have to outlive the views
        self._views = [memoryview(ctypes.c_uint64.from_address(id(each) + _TAG)) for each in self._dictionaries]
        self._accepted = self._latest = b"".join(self._views)

    def changed(self) -> List[int]:
        """Returns the positions of the dictionaries that have been written to since the last :meth:`accept`."""
        self._latest = b"".join(self._views)
        if self._latest == self._accepted:
            return []
        before, now = np.frombuffer(self._accepted, np.uint64), np.frombuffer(self._latest, np.uint64)
        return (before != now).nonzero()[0].tolist()

    def accept(self) -> None:
        """Takes the tags that :meth:`changed` has seen last as the ones to compare with."""
        self._accepted = self._latest


@lru_cache(maxsize=None)
def is_supported() -> bool:
    """Tells whether this Python lays out frames and dictionaries as this module expects."""
    is_ordinary_build = ctypes.sizeof(ctypes.c_void_p) == _WORD and object.__basicsize__ == 2 * _WORD
    is_known = sys.implementation.name == "cpython" and _VERSION in ((3, 8), (3, 11)) and is_ordinary_build
    return is_known and _tags_are_as_expected() and _stacks_are_as_expected()


def _tags_are_as_expected() -> bool:
    probe = {"first": 1, "second": 2}
    if _word_at(id(probe) + _LENGTH) != len(probe):
        return False
    tags = DictionaryTags([probe])
    is_quiet = probe["first"] == 1 and not tags.changed()
    probe["first"] = 3
    return is_quiet and tags.changed() == [0]


def _is_laid_out_as_expected(frame: FrameType) -> bool:
    if _VERSION == (3, 8):
        is_inside = id(frame) < _top_of_stack(frame) <= id(frame) + sys.getsizeof(frame)
        return _word_at(id(frame) + _CODE_38) == id(frame.f_code) and is_inside
    if _word_at(id(frame) + _CALLER_311) not in (0, id(frame.f_back)):
        return False
    return _word_at(_word_at(id(frame) + _INNER_311) + _CODE_311) == id(frame.f_code)


def _stacks_are_as_expected() -> bool:
    """Traces a function whose stack is known, and compares the addresses on it without following them."""
    first, second = object(), object()
    tops: List[int] = []

    def make_pair(one: object, two: object) -> tuple:
        return one, two

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        if frame.f_code is not make_pair.__code__:  # the garbage collector may run other code meanwhile
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and _is_laid_out_as_expected(frame):
            tops.append(_word_at(_top_of_stack(frame) - _WORD))
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        pair = make_pair(first, second)
    finally:
        sys.settrace(before)
    return tops[-3:] == [id(first), id(second), id(pair)]
