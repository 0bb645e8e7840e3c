"""Reads from a function's bytecode which of its instructions can reach an older object."""

import dis
from functools import lru_cache
from types import CodeType
from typing import Any, Dict, NamedTuple, Optional, Tuple

CALLS = ("CALL", "CALL_FUNCTION", "CALL_FUNCTION_EX", "CALL_FUNCTION_KW", "CALL_METHOD")
# These come between the arguments of a call and the call, and look at no argument.
_PUSHES = {"LOAD_CONST": 1, "LOAD_FAST": 1, "BUILD_MAP": 1, "DICT_MERGE": -1, "KW_NAMES": 0, "PRECALL": 0}


class Instruction(NamedTuple):
    name: str
    argument: Any  #: a name, or the count of a call's arguments
    keywords: Tuple[str, ...]  #: of a call, where Python 3.11 gives them beforehand


@lru_cache(maxsize=8192)
def instructions_of(code: CodeType) -> Dict[int, Instruction]:
    """Returns them by offset. Python reports an instruction with a prefix at the offset of the prefix."""
    found: Dict[int, Instruction] = {}
    offset: Optional[int] = None
    keywords: Tuple[str, ...] = ()
    for each in dis.get_instructions(code):
        offset = each.offset if offset is None else offset
        if each.opname == "KW_NAMES":
            keywords = code.co_consts[each.arg]  # type: ignore[index]
        if each.opname != "EXTENDED_ARG":
            found[offset] = Instruction(each.opname, each.argval, keywords)
            offset, keywords = None, () if each.opname in CALLS else keywords
    return found


def call_that_takes(code: CodeType, offset: int) -> Optional[Tuple[int, int]]:
    """Finds out whether the variable that is loaded at this offset is merely an argument of a call.

    Returns the offset of that call, and how many items lie above the variable on the stack by then.
    """
    above = 0
    for later, instruction in instructions_of(code).items():
        if later <= offset:
            continue
        if instruction.name in CALLS:
            return later, above
        if instruction.name not in _PUSHES or (instruction.name == "BUILD_MAP" and instruction.argument):
            break
        above += _PUSHES[instruction.name]
        if above < 0:
            break
    return None
