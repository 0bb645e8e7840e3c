"""Proves that a step does not look at its ``batch_idx``, which differs each time. It may pass it on."""

import inspect
from types import CodeType, FrameType, FunctionType
from typing import Any, Dict, Optional, Sequence, Tuple

from .instructions import Instruction, call_that_takes
from .knowledge import Unproven

_USED = "it uses `batch_idx`"


class IndexFollower:
    """Knows for each running function the variable that holds the index, alone or among its ``*args``."""

    def __init__(self) -> None:
        self._holders: Dict[FrameType, Tuple[str, Optional[int]]] = {}  # the variable, and the place in it
        self._expected: Optional[Tuple[CodeType, str, Optional[int]]] = None
        self._passing: Dict[FrameType, Tuple[int, int]] = {}

    def is_in(self, frame: FrameType) -> bool:
        return frame in self._holders

    def pass_to(self, callee: Any, position: int, keyword: Optional[str] = None) -> None:
        """The index is about to be this argument of a call."""
        if type(callee) is not FunctionType:
            raise Unproven(_USED)
        code, place = callee.__code__, None
        named = code.co_argcount + code.co_kwonlyargcount
        if keyword is not None:
            name = keyword if keyword in code.co_varnames[code.co_posonlyargcount : named] else None
        elif position < code.co_argcount:
            name = code.co_varnames[position]
        else:
            name = code.co_varnames[named] if code.co_flags & inspect.CO_VARARGS else None
            place = position - code.co_argcount
        starts_later = code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
        if name is None or name in code.co_cellvars or starts_later:
            raise Unproven(_USED)
        self._expected = code, name, place

    def enter(self, frame: FrameType, is_watched: bool) -> None:
        if self._expected is not None:
            (code, name, place), self._expected = self._expected, None
            if frame.f_code is not code or not is_watched:
                raise Unproven(_USED)
            self._holders[frame] = name, place

    def leave(self, frame: FrameType) -> None:
        self._holders.pop(frame, None)

    def on_load(self, frame: FrameType, instruction: Instruction) -> None:
        if instruction.argument == self._holders[frame][0]:
            found = call_that_takes(frame.f_code, frame.f_lasti)
            if found is None or frame in self._passing:
                raise Unproven(_USED)
            self._passing[frame] = found

    def on_call(
        self, frame: FrameType, instruction: Instruction, callee: Any, args: Sequence[Any], keywords: Sequence[str]
    ) -> None:
        """``args`` begins with ``self`` for a method, and ends with the values of the ``keywords``."""
        if frame not in self._passing:
            return
        above, place = self._passing.pop(frame)[1], self._holders[frame][1]
        if instruction.name == "CALL_FUNCTION_EX":
            if place is None or above != instruction.argument & 1:
                raise Unproven(_USED)
            spread = len(frame.f_locals[self._holders[frame][0]])
            self.pass_to(callee, len(args) - len(keywords) - spread + place)
            return
        above -= instruction.name == "CALL_FUNCTION_KW"  # the names lie on top
        if place is not None or above >= instruction.argument:
            raise Unproven(_USED)
        self.pass_to(callee, len(args) - 1 - above, keywords[-1 - above] if above < len(keywords) else None)
