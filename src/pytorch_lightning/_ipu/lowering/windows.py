"""Reads and replaces a window of a term, with operators that share no memory.

A window is a view, given by its shape, strides and offset. Where it is a slice along each dimension it is lowered to
slices, and otherwise to an ``index_select`` with a constant index.
"""

from typing import List, NamedTuple, Optional, Sequence, Tuple

import torch

from ..tape.windows import Window
from .terms import Term, Terms


class _Box(NamedTuple):
    """A window that is one slice along each dimension, once the whole term has been reshaped."""

    whole: Tuple[int, ...]  #: the shape in which the whole is sliced
    ranges: List[range]  #: the slice along each dimension of that shape


def _moving_dims(window: Window) -> List[int]:
    """Returns the dimensions along which the window moves through memory, the largest stride first."""
    dims = [dim for dim, size in enumerate(window.shape) if size > 1 and window.stride[dim]]
    return sorted(dims, key=lambda dim: -window.stride[dim])


def _box_in(whole: Sequence[int], window: Window) -> Optional[_Box]:
    """Returns the window as slices of a contiguous tensor of the shape ``whole``, or ``None`` if it is not that."""
    ranges = []
    offset = window.offset
    unit = torch.Size(whole).numel()  # becomes the stride of each dimension of the whole in turn
    waiting = _moving_dims(window)
    for size in whole:
        unit //= size
        start, offset = divmod(offset, unit)
        count, step = 1, 1
        if waiting and size > 1 and window.stride[waiting[0]] >= unit:
            dim = waiting.pop(0)
            count = window.shape[dim]
            step, rest = divmod(window.stride[dim], unit)
            if rest:
                return None
        ranges.append(range(start, start + count * step, step))
        if ranges[-1][-1] >= size:
            return None
    return None if waiting else _Box(tuple(whole), ranges)


def _boxes(whole: Term, window: Window) -> List[_Box]:
    """Returns the ways to slice the window: from the term's own shape, and from the one that the strides imply."""
    strides = [whole.size, *(window.stride[dim] for dim in _moving_dims(window)), 1]
    shapes = [whole.shape]
    if all(outer % inner == 0 for outer, inner in zip(strides, strides[1:])):
        shapes.append(tuple(outer // inner for outer, inner in zip(strides, strides[1:])))
    return [box for box in (_box_in(shape, window) for shape in shapes) if box is not None]


def _positions(size: int, window: Window) -> torch.Tensor:
    """Returns the position of each of the window's elements in a storage of ``size`` elements."""
    return torch.arange(size).as_strided(*window).reshape(-1)


def read(terms: Terms, whole: Term, window: Window) -> Term:
    """Returns the term for the part of ``whole`` that the window shows."""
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
    """Returns a term with the elements of ``whole``, but with ``part`` in the window. Its shape may be another."""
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
    """Returns ``whole`` with ``block`` in place of the slices ``ranges``, from the dimension ``dim`` on."""
    if dim == len(ranges):
        return block
    middle = _with_block(terms, terms.slice(whole, dim, ranges[dim]), ranges, block, dim + 1)
    before, after = range(ranges[dim].start), range(ranges[dim].stop, whole.shape[dim])
    parts = [middle]
    if before:
        parts.insert(0, terms.slice(whole, dim, before))
    if after:
        parts.append(terms.slice(whole, dim, after))
    return terms.cat(parts, dim)
