"""Reads and replaces a part of a term that is given by its strides, with operators that share no memory."""

from typing import List, NamedTuple, Optional, Sequence, Tuple

import torch

from ..tape.windows import Window
from .terms import Term, Terms


class _Box(NamedTuple):
    """The window as slices of the whole."""

    whole: Tuple[int, ...]  #: the shape in which the whole is sliced
    ranges: List[range]


def _moving_dims(window: Window) -> List[int]:
    """Those along which it moves through memory, the outermost first."""
    dims = [dim for dim, size in enumerate(window.shape) if size > 1 and window.stride[dim]]
    return sorted(dims, key=lambda dim: -window.stride[dim])


def _box_in(whole: Sequence[int], window: Window) -> Optional[_Box]:
    ranges, offset, unit, waiting = [], window.offset, torch.Size(whole).numel(), _moving_dims(window)
    for size in whole:
        unit //= size
        start, offset = divmod(offset, unit)
        count, step = 1, 1
        if waiting and size > 1 and window.stride[waiting[0]] >= unit:
            dim = waiting.pop(0)
            count, (step, rest) = window.shape[dim], divmod(window.stride[dim], unit)
            if rest:
                return None
        ranges.append(range(start, start + count * step, step))
        if ranges[-1][-1] >= size:
            return None
    return None if waiting else _Box(tuple(whole), ranges)


def _boxes(whole: Term, window: Window) -> List[_Box]:
    strides = [whole.size, *(window.stride[dim] for dim in _moving_dims(window)), 1]
    shapes = [whole.shape]
    if all(outer % inner == 0 for outer, inner in zip(strides, strides[1:])):
        shapes.append(tuple(outer // inner for outer, inner in zip(strides, strides[1:])))
    return [box for box in (_box_in(shape, window) for shape in shapes) if box is not None]


def _positions(size: int, window: Window) -> torch.Tensor:
    return torch.arange(size).as_strided(*window).reshape(-1)


def read(terms: Terms, whole: Term, window: Window) -> Term:
    moving = _moving_dims(window)
    compact = [size if dim in moving else 1 for dim, size in enumerate(window.shape)]
    boxes = _boxes(whole, window)
    if not boxes:
        index = terms.constant(_positions(whole.size, window._replace(shape=tuple(compact))))
        part = terms.make("index_select", [terms.reshape(whole, [whole.size]), 0, index], index.shape, whole.dtype)
    elif torch.Size(compact).numel() == whole.size:
        part = whole
    else:
        part = terms.reshape(whole, boxes[0].whole)
        for dim, selected in enumerate(boxes[0].ranges):
            part = terms.slice(part, dim, selected)
    if boxes and moving != sorted(moving):
        part = terms.reshape(part, [window.shape[dim] for dim in moving])
        part = terms.permute(part, [moving.index(dim) for dim in sorted(moving)])
    return terms.expand(terms.reshape(part, compact), window.shape)


def replace(terms: Terms, whole: Term, window: Window, part: Term) -> Term:
    box = next((box for box in _boxes(whole, window) if all(each.step == 1 for each in box.ranges)), None)
    if box is None:
        sources = torch.arange(whole.size)
        sources[_positions(whole.size, window)] = whole.size + torch.arange(part.size)
        both = terms.cat([terms.reshape(whole, [whole.size]), terms.reshape(part, [part.size])], 0)
        return terms.make("index_select", [both, 0, terms.constant(sources)], [whole.size], whole.dtype)
    moving = _moving_dims(window)
    part = terms.reshape(part, [window.shape[dim] for dim in sorted(moving)])
    part = terms.permute(part, [sorted(moving).index(dim) for dim in moving])
    part = terms.reshape(part, [len(each) for each in box.ranges])
    return _with_block(terms, terms.reshape(whole, box.whole), box.ranges, part, 0)


def _with_block(terms: Terms, whole: Term, ranges: List[range], block: Term, dim: int) -> Term:
    if dim == len(ranges):
        return block
    middle = _with_block(terms, terms.slice(whole, dim, ranges[dim]), ranges, block, dim + 1)
    before, after = range(ranges[dim].start), range(ranges[dim].stop, whole.shape[dim])
    sides = [[terms.slice(whole, dim, side)] if side else [] for side in (before, after)]
    return terms.cat([*sides[0], middle, *sides[1]], dim)
