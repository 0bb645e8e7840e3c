"""Square brackets."""

from typing import Any, List, Optional, Tuple

import torch
from torch import Tensor


def _is_basic(item: Any) -> bool:
    return item is None or item is Ellipsis or isinstance(item, slice) or (
        hasattr(item, "__index__") and not hasattr(item, "__len__")
    )  # fmt: skip


def _items(index: Any) -> Tuple[Any, ...]:
    is_nested = isinstance(index, list) and any(isinstance(each, (list, tuple, slice, Tensor)) for each in index)
    return tuple(index) if isinstance(index, tuple) or is_nested else (index,)


def is_basic(index: Any) -> bool:
    """Whether the result is a view."""
    return all(map(_is_basic, _items(index)))


def get(tensor: Tensor, index: Any) -> Tensor:
    """PopTorch has no handler for the alias that an index gives if it selects everything."""
    items = _items(index)
    if all(item is Ellipsis or (isinstance(item, slice) and not isinstance(item.start, Tensor)) for item in items):
        is_whole = torch.empty(tensor.shape, device="meta")[items].shape == tensor.shape
        if is_whole:
            return tensor.view(tensor.shape)
    return tensor[index]


def split(index: Any) -> Tuple[Tuple[Any, ...], Optional[Tuple[Any, ...]]]:
    """``x[index]`` as ``x[first][second]``: first all that makes a view, then the index tensors, if there are any."""
    items = _items(index)
    if is_basic(items):
        return items, None
    first: List[Any] = []
    second: List[Any] = []
    for item in items:
        if _is_basic(item):
            first.append(item)
            second += [item] if item is Ellipsis else [slice(None)] if item is None or isinstance(item, slice) else []
        else:
            is_mask = isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)
            first += [slice(None)] * (item.dim() if is_mask else 1)
            second.append(item)
    return tuple(first), tuple(second)
