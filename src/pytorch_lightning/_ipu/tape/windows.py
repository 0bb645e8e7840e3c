"""Reads and writes a view by its place in the memory of a dense tensor. These functions are nodes of the graph."""

from typing import NamedTuple, Tuple

import torch
from torch import Tensor

from .graph import TensorMetadata


class Window(NamedTuple):
    """The arguments of ``as_strided`` that give a view."""

    shape: Tuple[int, ...]
    stride: Tuple[int, ...]
    offset: int


def _laid_out(tensor: Tensor, layout: Window) -> Tensor:
    """Returns a copy of the tensor with the strides that it has in torch."""
    order = sorted(range(len(layout.shape)), key=lambda dim: -layout.stride[dim])
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).as_strided(*layout)


def read_window(whole: Tensor, layout: Window, window: Window) -> Tensor:
    """Returns the view ``window`` of a tensor that lies in its memory as ``layout`` says."""
    return _laid_out(whole, layout).as_strided(*window)


def replace_window(whole: Tensor, part: Tensor, layout: Window, window: Window) -> Tensor:
    """Returns a copy of ``whole`` with ``part`` in the place that :func:`read_window` reads."""
    whole = _laid_out(whole, layout)
    whole.as_strided(*window).copy_(part)
    return whole


def window_of(form: TensorMetadata, base: TensorMetadata) -> Window:
    """Returns the place of a tensor with this ``form`` in the memory of ``base``."""
    return Window(tuple(form.shape), form.stride, form.offset - base.offset)
