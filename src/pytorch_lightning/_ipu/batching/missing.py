"""Tells beforehand whether a loader may yield ``None``, as one does that drops broken batches. It is only a hint."""

import dis
import inspect
import linecache
from typing import Any

from torch.utils.data import DataLoader


def may_yield_none(loader: Any) -> bool:
    """Tells whether the loader holds a ``None``, or the code that makes its batches spells one out."""
    if not isinstance(loader, DataLoader):
        return _may_hold_none(loader)
    collate = getattr(loader.collate_fn, "func", loader.collate_fn)  # unwraps a partial
    is_batched = loader.batch_sampler is not None
    return (
        _gives_none(collate)
        or _gives_none(type(collate).__call__)
        or (not is_batched and _may_hold_none(loader.dataset))
    )


def _may_hold_none(items: Any) -> bool:
    if isinstance(items, (list, tuple)):
        return any(item is None for item in items)
    return any(_gives_none(getattr(type(items), name, None)) for name in ("__getitem__", "__iter__", "__next__"))


def _gives_none(function: Any) -> bool:
    """Tells whether the function's code spells out that it returns or yields ``None``."""
    code = getattr(function, "__code__", None)
    if code is None:
        return False
    giving = "YIELD_VALUE" if code.co_flags & inspect.CO_GENERATOR else "RETURN_VALUE"
    instructions = list(dis.get_instructions(code))
    lines = dict(dis.findlinestarts(code))
    line = code.co_firstlineno
    by_offset = {each.offset: each for each in instructions}
    for first, second in zip(instructions, instructions[1:]):
        if second.opname == "JUMP_FORWARD":  # as in `return None if broken else batch`
            second = by_offset[second.argval]
        line = lines.get(first.offset) or line
        if first.opname == "LOAD_CONST" and first.argval is None and second.opname == giving:
            text = linecache.getline(code.co_filename, line)
            if "None" in text or text.strip() in ("return", "yield"):  # not the implicit `return None` at the end
                return True
    return False
