"""Records torch's ``_foreach_`` functions, with which optimizers change many tensors at once."""

from typing import Any, List, Optional

from torch import Tensor

from ...base.calls import Arguments, Keywords
from ..protocol import RecorderProtocol


def for_each(recorder: RecorderProtocol, name: str, args: Arguments, kwargs: Keywords) -> Optional[List[Tensor]]:
    """Records the function ``_foreach_<name>`` tensor by tensor."""
    lists = [each for each in args if isinstance(each, (list, tuple))]
    results = []
    with recorder.functions:
        for index in range(len(lists[0])):
            first, *rest = (each[index] if isinstance(each, (list, tuple)) else each for each in args)
            results.append(_for_one(name, first, rest, kwargs))
    return None if name.endswith("_") else results


def _for_one(name: str, first: Tensor, rest: List[Any], kwargs: Keywords) -> Tensor:
    if name.startswith("addc"):  # the method takes its factor only by name
        factor = {"value": rest[2]} if len(rest) > 2 else kwargs
        return getattr(first, name)(*rest[:2], **factor)
    if name.startswith(("maximum", "minimum")):
        clamp: Any = first.clamp_ if name.endswith("_") else first.clamp
        return clamp(min=rest[0]) if name.startswith("maximum") else clamp(max=rest[0])
    if name == "pow":  # the base may be a number
        return first ** rest[0]
    return getattr(first, name)(*rest, **kwargs)
