"""Decodes a function's bytecode, so that a proof knows which instruction is about to run."""

import dis
from functools import lru_cache
from types import CodeType
from typing import Any, Dict, NamedTuple, Optional, Tuple

CALLS = ("CALL", "CALL_FUNCTION", "CALL_FUNCTION_EX", "CALL_FUNCTION_KW", "CALL_METHOD")
# These instructions may come between an argument and its call, since they do not look at the argument. Each changes
# the height of the stack by this much.
_PUSHES = {"LOAD_CONST": 1, "LOAD_FAST": 1, "BUILD_MAP": 1, "DICT_MERGE": -1, "KW_NAMES": 0, "PRECALL": 0}


class Instruction(NamedTuple):
    """One bytecode instruction, with its argument resolved."""

    name: str
    argument: Any  #: a name, or the count of a call's arguments
    keywords: Tuple[str, ...]  #: the names of a call's keyword arguments in Python 3.11. In 3.8 they are on the stack


@lru_cache(maxsize=8192)
def instructions_of(code: CodeType) -> Dict[int, Instruction]:
    """Returns the code's instructions by the offset at which a trace function sees each of them.

    For an instruction with an ``EXTENDED_ARG`` prefix, that is the offset of the prefix.
    """
    found: Dict[int, Instruction] = {}
    offset: Optional[int] = None
    keywords: Tuple[str, ...] = ()
    for each in dis.get_instructions(code):
        if offset is None:
            offset = each.offset
        if each.opname == "KW_NAMES":
            keywords = code.co_consts[each.arg]  # type: ignore[index]
        if each.opname != "EXTENDED_ARG":
            found[offset] = Instruction(each.opname, each.argval, keywords)
            offset = None
        if each.opname in CALLS:
            keywords = ()
    return found


def depth_at_next_call(code: CodeType, offset: int) -> Optional[int]:
    """Returns how many items lie on the stack above the variable that is loaded at ``offset``, at the next call.

    Returns ``None`` if an instruction before that call may use the variable.
    """
    above = 0
    for later, instruction in instructions_of(code).items():
        if later <= offset:
            continue
        if instruction.name in CALLS:
            return above
        if instruction.name not in _PUSHES or (instruction.name == "BUILD_MAP" and instruction.argument):
            break
        above += _PUSHES[instruction.name]
        if above < 0:
            break
    return None
