"""Tells how far a process has come in `training_step`, in a form that the processes can compare."""

import dis
import linecache
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import List, Optional, Tuple

#: One number for each call on the stack, outermost first. It ends where the order is no longer known.
Position = Tuple[int, ...]
#: The innermost frames of these packages are no part of a position.
_LIBRARIES = ("torch.", __name__.partition(".")[0] + ".")
#: An error message names the first line outside these packages.
_GO_BETWEENS = (*_LIBRARIES, "contextlib.", "lightning_fabric.", "lightning_utilities.", "torchmetrics.")


def position_below(anchor: FrameType) -> Position:
    """Returns the bytecode offsets of the calls that lead from `anchor` to the innermost line of the user's code."""
    frames: List[FrameType] = []
    frame: Optional[FrameType] = sys._getframe(1)
    while frame is not anchor:
        if frame is None:  # the anchor is in another thread
            return ()
        if frames or not frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
            frames.append(frame)
        frame = frame.f_back
    offsets: List[int] = []
    for frame in reversed(frames):
        if frame.f_globals.get("__name__") == "torch._dynamo.eval_frame":  # each process compiles code of its own
            break
        offset, is_in_loop = _locate(frame.f_code, frame.f_lasti)
        offsets.append(offset)
        if is_in_loop:  # there, an earlier line may run later
            break
    return tuple(offsets)


def describe_users_line() -> str:
    """Returns the file, the number and the text of the innermost running line of the user's code."""
    frame = sys._getframe(1)
    while frame.f_back is not None and f"{frame.f_globals.get('__name__')}.".startswith(_GO_BETWEENS):
        frame = frame.f_back
    file, number = frame.f_code.co_filename, frame.f_lineno
    return f"{file}:{number}: {linecache.getline(file, number).strip()}"


def is_before(first: Position, second: Position) -> bool:
    """Tells whether `first` comes before `second`. If their order is unknown, it is false both ways."""
    return first[: len(second)] < second[: len(first)]


@lru_cache(maxsize=1024)
def _locate(code: CodeType, last_run: int) -> Tuple[int, bool]:
    """Returns the offset of the running instruction, and whether that is within a loop.

    Within a loop, the offset is that of the start of the outermost loop.
    """
    instructions = list(dis.get_instructions(code))
    index = max(index for index, each in enumerate(instructions) if each.offset <= last_run)
    # Python 3.11 makes a call from `PRECALL` once the code is hot, which it may be on one process only.
    if instructions[index].opname == "PRECALL":
        index += 1
    offset = instructions[index].offset
    jumps = [(each.argval, each.offset) for each in instructions if each.opcode in dis.hasjrel + dis.hasjabs]
    if sys.version_info >= (3, 12):  # exception handlers come last there, and their jumps back are no loops
        handlers = min((each.offset for each in instructions if each.opname == "PUSH_EXC_INFO"), default=0)
        jumps = [(target, source) for target, source in jumps if source < handlers or offset >= handlers]
    is_in_loop = False
    for target, source in sorted(jumps, reverse=True):
        if target <= offset <= source:
            offset, is_in_loop = target, True
    return offset, is_in_loop
