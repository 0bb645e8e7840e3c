"""Square brackets, such that what an index holds is an input of the device and only its form is part of the graph."""

from typing import TYPE_CHECKING, Any, Callable, List, Set, Tuple

import numpy as np
import torch
from torch import Tensor

from ..base.calls import Arguments, Keywords

if TYPE_CHECKING:
    from .recorder import Recorder

_GET, _SET = Tensor.__getitem__, Tensor.__setitem__
_ALL = slice(None)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)


def _items(recorder: "Recorder", index: Any, dims: int) -> List[Any]:
    """Integers, slices of integers, ``None`` and tensors, for all dimensions."""
    is_nested = type(index) is list and len(index) < 32 and any(map(_makes_a_tuple, index))
    items = [_item(recorder, item) for item in (index if isinstance(index, tuple) or is_nested else (index,))]
    named = sum(item.dim() if _is_mask(item) else item is not None and item is not Ellipsis for item in items)
    if named > dims:
        raise IndexError(f"too many indices for tensor of dimension {dims}")
    position = next((position for position, item in enumerate(items) if item is Ellipsis), len(items))
    return [*items[:position], *[_ALL] * (dims - named), *items[position + 1 :]]


def _makes_a_tuple(item: Any) -> bool:
    return item is None or item is Ellipsis or isinstance(item, (list, tuple, slice, Tensor))


def _item(recorder: "Recorder", item: Any) -> Any:
    if item is None or item is Ellipsis or type(item) is int or isinstance(item, Tensor):
        return item
    if type(item) is slice:
        bounds = (item.start, item.stop, item.step)
        return slice(*(int(recorder.read(each)) if isinstance(each, Tensor) else each for each in bounds))
    if isinstance(item, np.integer):
        return int(item)
    made = recorder.call(torch.tensor, item)
    return made if made.numel() or made.dtype == torch.bool else made.long()


def _basic_view(recorder: "Recorder", tensor: Tensor, items: List[Any]) -> Tuple[Tensor, List[Any]]:
    """Applies all but the index tensors. Returns the view, and the index that remains for it."""
    basic: List[Any] = []
    rest: List[Any] = []
    places: List[Tuple[int, int, range]] = []  # a position in `basic`, its dimension, and what it selects
    dim = 0
    for item in items:
        if isinstance(item, Tensor) and not item.dim() and not _is_mask(item):
            index = recorder.call(torch.remainder, recorder.call(torch.reshape, item, (1,)), tensor.shape[dim])
            tensor, item = recorder.tracker.selection(tensor, dim, index), 0
        elif type(item) is int:
            if not -tensor.shape[dim] <= item < tensor.shape[dim]:
                raise IndexError(f"index {item} is out of bounds for dimension {dim} with size {tensor.shape[dim]}")
            places.append((len(basic), dim, range(tensor.shape[dim])[item:][:1]))
        elif type(item) is slice and item != _ALL:
            places.append((len(basic), dim, range(tensor.shape[dim])[item]))
        covered = item.dim() if _is_mask(item) else item is not None
        basic += [_ALL] * covered if isinstance(item, Tensor) else [item]
        rest += [] if type(item) is int else [item] if isinstance(item, Tensor) else [_ALL]
        dim += covered
    for position, dim, selected in _moving(recorder, tensor, places) if places else ():
        tensor = recorder.tracker.selection(tensor, dim, torch.tensor(selected))
        basic[position] = 0 if type(basic[position]) is int else _ALL
    return recorder.record(_GET, "__getitem__", (tensor, tuple(basic)), {}), rest


def _moving(recorder: "Recorder", tensor: Tensor, places: List[Tuple[int, int, range]]) -> List[Tuple[int, int, range]]:
    """Those that have been elsewhere in an earlier step."""
    tracker = recorder.tracker
    key = "index", tracker.value(tensor), tuple((dim, len(selected), selected.step) for _, dim, selected in places)
    site = tracker.find(key) or tracker.add(key, _Site([selected for _, _, selected in places]))
    site.moving.update(count for count, place in enumerate(places) if place[2] != site.first[count])
    return [places[count] for count in sorted(site.moving)]


class _Site:
    def __init__(self, first: List[range]) -> None:
        self.first = first
        self.moving: Set[int] = set()


def _without_masks(recorder: "Recorder", items: List[Any]) -> Tuple[Any, ...]:
    return tuple(
        part
        for item in items
        for part in (recorder.read(item).nonzero(as_tuple=True) if _is_mask(item) and item.dim() else (item,))
    )


def _scalar_masks(recorder: "Recorder", tensor: Tensor, items: List[Any]) -> Tuple[Tensor, List[Any]]:
    """``x[True]`` adds a dimension of one, and ``x[False]`` of none."""
    for position, item in enumerate(items):
        if _is_mask(item) and not item.dim():
            dim = sum(each.dim() if _is_mask(each) else 1 for each in items[:position])
            tensor = recorder.call(Tensor.unsqueeze, tensor, dim)
            items[position] = recorder.call(Tensor.reshape, item, (1,))
    return tensor, items


def get_item(recorder: "Recorder", func: Callable, name: str, args: Arguments, kwargs: Keywords) -> Tensor:
    tensor, index = args
    items = _items(recorder, index, tensor.dim())
    if not recorder.tracker.is_on_device(tensor):  # only an index is
        tensor = recorder.record(Tensor.clone, "clone", (tensor,), {})
    view, rest = _basic_view(recorder, tensor, items)
    if not any(isinstance(item, Tensor) for item in rest):
        return view
    view, rest = _scalar_masks(recorder, view, rest)
    has_mask = any(map(_is_mask, rest))  # then the shape may differ in each batch
    return recorder.record(_GET, name, (view, _without_masks(recorder, rest)), {}, suits_host=has_mask)


def set_item(recorder: "Recorder", func: Callable, name: str, args: Arguments, kwargs: Keywords) -> None:
    tensor, index, value = args
    items = _items(recorder, index, tensor.dim())
    if not recorder.tracker.is_on_device(tensor):
        recorder.tracker.adopt(tensor)
    view, rest = _basic_view(recorder, tensor, items)
    if not isinstance(value, Tensor):
        value = torch.tensor(value, dtype=view.dtype)
    while value.dim() and value.shape[0] == 1:
        value = recorder.call(Tensor.squeeze, value, 0)
    tensors = [item for item in rest if isinstance(item, Tensor)]
    if not tensors:
        recorder.call(Tensor.copy_, view, value)
        return
    view, rest = _scalar_masks(recorder, view, rest)
    before = next(position for position, item in enumerate(rest) if isinstance(item, Tensor))
    mask, after = rest[before], len(rest) - before - 1
    value = recorder.call(Tensor.to, value, view.dtype)
    if len(tensors) == 1 and _is_mask(mask) and value.dim() <= after:  # the same for all, however many they are
        mask = recorder.call(Tensor.reshape, recorder.call(Tensor.bool, mask), (*mask.shape, *[1] * after))
        recorder.call(Tensor.copy_, view, recorder.call(torch.where, mask, value, view))
    else:
        has_mask = any(map(_is_mask, rest))
        recorder.record(_SET, name, (view, _without_masks(recorder, rest), value), {}, suits_host=has_mask)
