"""PopART cannot differentiate an operator if one of its outputs reaches the loss without a gradient."""

from typing import Any, Callable

from torch import Tensor

from .calls import Arguments, Keywords


def values_by_gather(func: Callable, args: Arguments, kwargs: Keywords) -> Any:
    """For ``max``, ``min``, ``median``, ``sort`` and ``topk``."""
    source = args[0]
    if not source.dim() or (len(args) > 1 and isinstance(args[1], Tensor)) or "other" in kwargs:
        return func(*args, **kwargs)
    name = func.__name__
    position = 2 if name == "topk" else 1
    dim = args[position] if len(args) > position else kwargs.get("dim", kwargs.get("axis"))
    if dim is None and name not in ("sort", "topk"):
        return func(*args, **kwargs)
    dim = -1 if dim is None else dim
    found = func(source.detach(), *args[1:], **kwargs)
    indices = found[1]
    if indices.dim() == source.dim():
        return type(found)((source.gather(dim, indices), indices))
    return type(found)((source.gather(dim, indices.unsqueeze(dim)).squeeze(dim), indices))


def lstm_with_all_gradients(func: Callable, args: Arguments, kwargs: Keywords) -> Any:
    """Each output gets a share of nothing from the others, so a gradient for one is a gradient for all."""
    sequence, hidden, cell = func(*args, **kwargs)
    nothing = (hidden.reshape(-1)[0] + cell.reshape(-1)[0]) * 0
    return sequence + nothing, hidden + nothing, cell + nothing
