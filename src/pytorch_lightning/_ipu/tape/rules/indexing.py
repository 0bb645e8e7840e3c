"""Rules for square brackets. What an index holds is an input of the device, and only its form is part of the graph."""

from typing import Any, Callable, List, NamedTuple, Set, Tuple

import numpy as np
import torch
from torch import Tensor

from ...base.calls import Arguments, Keywords
from ..protocol import RecorderProtocol
from .registry import rule

_GET, _SET = Tensor.__getitem__, Tensor.__setitem__
_ALL = slice(None)


class _Selection(NamedTuple):
    """An integer or a slice in an index."""

    position: int  #: in the index
    dim: int
    selected: range


class _IndexSite:
    """Remembers what the integers and slices of one index have selected. The graph keeps it like a node."""

    def __init__(self, first: List[range]) -> None:
        self.first = first  #: what each has selected in the first step
        self.moving: Set[int] = set()  #: which of them have selected something else since


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)


def _items(recorder: RecorderProtocol, index: Any, dims: int) -> List[Any]:
    """Returns the index as a list of integers, slices of integers, ``None`` and tensors that covers all dimensions."""
    is_nested = type(index) is list and len(index) < 32 and any(map(_makes_a_tuple, index))
    items = [_item(recorder, item) for item in (index if isinstance(index, tuple) or is_nested else (index,))]
    named = sum(item.dim() if _is_mask(item) else item is not None and item is not Ellipsis for item in items)
    if named > dims:
        raise IndexError(f"too many indices for tensor of dimension {dims}")
    position = next((position for position, item in enumerate(items) if item is Ellipsis), len(items))
    return [*items[:position], *[_ALL] * (dims - named), *items[position + 1 :]]


def _makes_a_tuple(item: Any) -> bool:
    """Tells whether torch takes a short list with this item for a tuple of indices."""
    return item is None or item is Ellipsis or isinstance(item, (list, tuple, slice, Tensor))


def _item(recorder: RecorderProtocol, item: Any) -> Any:
    """Returns one part of an index as an integer, a slice of integers, ``None``, an ellipsis or a tensor."""
    if item is None or item is Ellipsis or type(item) is int or isinstance(item, Tensor):
        return item
    if type(item) is slice:
        bounds = (item.start, item.stop, item.step)
        return slice(*(int(recorder.read(each)) if isinstance(each, Tensor) else each for each in bounds))
    if isinstance(item, np.integer):
        return int(item)
    made = recorder.call(torch.tensor, item)
    return made if made.numel() or made.dtype == torch.bool else made.long()


def _basic_view(recorder: RecorderProtocol, tensor: Tensor, items: List[Any]) -> Tuple[Tensor, List[Any]]:
    """Applies all but the index tensors. Returns the view, and the index that remains for it."""
    basic: List[Any] = []
    rest: List[Any] = []
    places: List[_Selection] = []
    dim = 0
    for item in items:
        if isinstance(item, Tensor) and not item.dim() and not _is_mask(item):
            index = recorder.call(torch.remainder, recorder.call(torch.reshape, item, (1,)), tensor.shape[dim])
            tensor, item = recorder.tracker.selection(tensor, dim, index), 0
        elif type(item) is int:
            if not -tensor.shape[dim] <= item < tensor.shape[dim]:
                raise IndexError(f"index {item} is out of bounds for dimension {dim} with size {tensor.shape[dim]}")
            places.append(_Selection(len(basic), dim, range(tensor.shape[dim])[item:][:1]))
        elif type(item) is slice and item != _ALL:
            places.append(_Selection(len(basic), dim, range(tensor.shape[dim])[item]))
        covered = item.dim() if _is_mask(item) else int(item is not None)
        if isinstance(item, Tensor):
            basic += [_ALL] * covered
            rest.append(item)
        else:
            basic.append(item)
            if type(item) is not int:  # an integer removes its dimension
                rest.append(_ALL)
        dim += covered
    if not places and None not in basic and any(isinstance(item, Tensor) for item in rest):
        return tensor, rest  # so all masks on one tensor have the same operand, whichever path a step takes
    if places:
        for position, dim, selected in _moving(recorder, tensor, places):
            tensor = recorder.tracker.selection(tensor, dim, torch.tensor(selected))
            basic[position] = 0 if type(basic[position]) is int else _ALL
    return recorder.record(_GET, "__getitem__", (tensor, tuple(basic)), {}), rest


def _moving(recorder: RecorderProtocol, tensor: Tensor, places: List[_Selection]) -> List[_Selection]:
    """Returns the selections that have differed between steps. They become inputs, so that one program serves all."""
    tracker = recorder.tracker
    key = "index", tracker.value(tensor), tuple((dim, len(selected), selected.step) for _, dim, selected in places)
    site = tracker.find(key) or tracker.add(key, _IndexSite([place.selected for place in places]))
    site.moving.update(count for count, place in enumerate(places) if place.selected != site.first[count])
    return [places[count] for count in sorted(site.moving)]


def _without_masks(recorder: RecorderProtocol, items: List[Any]) -> Tuple[Any, ...]:
    """Returns the index with the positions that each mask selects in the mask's place. That reads the masks."""
    index: List[Any] = []
    for item in items:
        if _is_mask(item) and item.dim():
            index += recorder.read(item).nonzero(as_tuple=True)
        else:
            index.append(item)
    return tuple(index)


def _scalar_masks(recorder: RecorderProtocol, tensor: Tensor, items: List[Any]) -> Tuple[Tensor, List[Any]]:
    """Gives each mask without dimensions a dimension, in the tensor and in the index, and returns both.

    In torch, ``x[True]`` adds a dimension of size one, and ``x[False]`` one of size zero.
    """
    for position, item in enumerate(items):
        if _is_mask(item) and not item.dim():
            dim = sum(each.dim() if _is_mask(each) else 1 for each in items[:position])
            tensor = recorder.call(Tensor.unsqueeze, tensor, dim)
            items[position] = recorder.call(Tensor.reshape, item, (1,))
    return tensor, items


@rule("__getitem__")
def _get_item(recorder: RecorderProtocol, func: Callable, name: str, args: Arguments, kwargs: Keywords) -> Tensor:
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


@rule("__setitem__")
def _set_item(recorder: RecorderProtocol, func: Callable, name: str, args: Arguments, kwargs: Keywords) -> None:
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
