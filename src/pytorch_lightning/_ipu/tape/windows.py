"""A view, told by its place in the memory of a dense tensor."""

from typing import NamedTuple, Tuple

import torch
from torch import Tensor


class Window(NamedTuple):
    shape: Tuple[int, ...]
    stride: Tuple[int, ...]
    offset: int


def _laid_out(tensor: Tensor, layout: Window) -> Tensor:
    """A copy with the strides that the tensor has in torch."""
    order = sorted(range(len(layout.shape)), key=lambda dim: -layout.stride[dim])
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).as_strided(*layout)


def read_window(whole: Tensor, layout: Window, window: Window) -> Tensor:
    return _laid_out(whole, layout).as_strided(*window)


def replace_window(whole: Tensor, part: Tensor, layout: Window, window: Window) -> Tensor:
    whole = _laid_out(whole, layout)
    whole.as_strided(*window).copy_(part)
    return whole
