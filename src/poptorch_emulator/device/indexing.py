"""Square brackets, in the operators that torch 2.0.1 turns them into on an IPU. A newer torch takes shortcuts."""

from typing import Any, List, Optional, Tuple

import torch
from torch import Tensor

aten = torch.ops.aten
_END = 2**63 - 1


def get(tensor: Tensor, index: Any) -> Tensor:
    view, indices = _sliced(tensor, index)
    if indices:
        return aten.index.Tensor(view, indices)
    return aten.alias.default(view) if view is tensor else view


def put(tensor: Tensor, index: Any, value: Any) -> None:
    view, indices = _sliced(tensor, index)
    if not isinstance(value, Tensor):
        value = torch.full((), value, dtype=tensor.dtype)
    while value.dim() and value.shape[0] == 1 and (indices or value.dim() > view.dim()):
        value = value.view(value.shape[1:])
    if indices:
        aten.index_put_.default(view, indices, value)
    else:
        view.copy_(value if value.shape == view.shape else value.expand(view.shape))


def _items(index: Any) -> List[Any]:
    is_nested = isinstance(index, list) and any(isinstance(each, (list, tuple, slice, Tensor)) for each in index)
    items = list(index) if isinstance(index, tuple) or is_nested else [index]
    return [each if _is_basic(each) or isinstance(each, Tensor) else torch.tensor(each) for each in items]


def _is_basic(item: Any) -> bool:
    return item is None or item is Ellipsis or isinstance(item, slice) or _is_integer(item)


def _is_integer(item: Any) -> bool:
    if isinstance(item, Tensor):
        return item.dim() == 0 and not _is_mask(item)
    return hasattr(item, "__index__") and not hasattr(item, "__len__") and not isinstance(item, bool)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)


def _sliced(tensor: Tensor, index: Any) -> Tuple[Tensor, List[Optional[Tensor]]]:
    """Applies the integers and slices, and leaves the tensors among the indices."""
    items = _items(index)
    named = sum(each.dim() if _is_mask(each) else each is not None and each is not Ellipsis for each in items)
    if named > tensor.dim():
        raise IndexError(f"too many indices for tensor of dimension {tensor.dim()}")
    view, dim, skipped = tensor, 0, tensor.dim() - named
    indices: List[Optional[Tensor]] = []
    for item in items:
        if _is_integer(item):
            view = view.select(dim, item.__index__())
            continue
        if item is None:
            view = view.unsqueeze(dim)
        elif isinstance(item, slice):
            view = _slice(view, dim, item, may_skip=not isinstance(index, slice))
        covered = skipped if item is Ellipsis else item.dim() if _is_mask(item) else 1
        indices += [item] if isinstance(item, Tensor) else [None] * covered
        dim += covered
    while indices and indices[-1] is None:
        indices.pop()
    return view, indices


def _slice(tensor: Tensor, dim: int, part: slice, may_skip: bool) -> Tensor:
    bounds = zip((part.start, part.stop, part.step), (0, _END, 1))
    start, stop, step = (default if given is None else given.__index__() for given, default in bounds)
    if step < 1:
        raise ValueError("step must be greater than zero")
    is_whole = (start, stop, step) == (0, tensor.shape[dim], 1)
    return tensor if is_whole and may_skip else aten.slice.Tensor(tensor, dim, start, stop, step)
