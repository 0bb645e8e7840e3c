"""Proves that a step does not look at its ``batch_idx``, which differs each time. The step may pass the index on."""

import inspect
from types import CodeType, FrameType, FunctionType
from typing import Any, Dict, NamedTuple, Optional, Sequence, Tuple

from .instructions import Instruction, depth_at_next_call
from .knowledge import Unproven

_USED = "it uses `batch_idx`"


class _IndexCarrier(NamedTuple):
    """The variable of a function that holds the index."""

    name: str
    place: Optional[int]  #: the index's position if the variable is the function's ``*args``, or else ``None``


class IndexFollower:
    """Follows ``batch_idx`` from function to function during one ``Proof``, which tells it each event.

    The variable that holds the index may be loaded only as an argument for another Python function. Any other use
    raises ``Unproven``.
    """

    def __init__(self) -> None:
        self._holders: Dict[FrameType, _IndexCarrier] = {}
        self._expected: Optional[Tuple[CodeType, _IndexCarrier]] = None  # the function that has to begin next
        # For each frame that has loaded the index for a call, the number of items above it on the stack at that call.
        self._passing: Dict[FrameType, int] = {}

    def is_in(self, frame: FrameType) -> bool:
        """Tells whether a variable of this frame holds the index."""
        return frame in self._holders

    def pass_to(self, callee: Any, position: int, keyword: Optional[str] = None) -> None:
        """Notes that ``callee`` is about to get the index, as the argument with this keyword or else position."""
        if type(callee) is not FunctionType:
            raise Unproven(_USED)
        code = callee.__code__
        place = None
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
        self._expected = code, _IndexCarrier(name, place)

    def enter(self, frame: FrameType, is_watched: bool) -> None:
        """Notes that a function begins. If the index is on its way, this must be the function that gets it."""
        if self._expected is None:
            return
        code, holder = self._expected
        self._expected = None
        if frame.f_code is not code or not is_watched:
            raise Unproven(_USED)
        self._holders[frame] = holder

    def leave(self, frame: FrameType) -> None:
        self._holders.pop(frame, None)

    def on_load(self, frame: FrameType, instruction: Instruction) -> None:
        """Checks that a load of the index's variable only prepares a call."""
        if instruction.argument == self._holders[frame].name:
            above = depth_at_next_call(frame.f_code, frame.f_lasti)
            if above is None or frame in self._passing:
                raise Unproven(_USED)
            self._passing[frame] = above

    def on_call(
        self, frame: FrameType, instruction: Instruction, callee: Any, args: Sequence[Any], keywords: Sequence[str]
    ) -> None:
        """Follows the index into the callee, if the frame has loaded the index for this call.

        ``args`` begins with ``self`` for a method, and ends with the values of the ``keywords``.
        """
        if frame not in self._passing:
            return
        above = self._passing.pop(frame)
        name, place = self._holders[frame]
        if instruction.name == "CALL_FUNCTION_EX":  # a call with `*args`
            keyword_dictionaries = instruction.argument & 1
            if place is None or above != keyword_dictionaries:
                raise Unproven(_USED)
            spread = len(frame.f_locals[name])
            self.pass_to(callee, len(args) - len(keywords) - spread + place)
            return
        if instruction.name == "CALL_FUNCTION_KW":  # the tuple of keywords lies on top, and is no argument
            above -= 1
        if place is not None or above >= instruction.argument:
            raise Unproven(_USED)
        keyword = keywords[-1 - above] if above < len(keywords) else None
        self.pass_to(callee, len(args) - 1 - above, keyword)
