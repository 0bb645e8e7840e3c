"""Copying and comparing the values of tensors."""

import torch
from torch import Tensor

_MANY = 2**13


def copy_of(tensor: Tensor) -> Tensor:
    return (tensor.detach() if tensor.requires_grad else tensor).clone()


def is_same(first: Tensor, second: Tensor) -> bool:
    """Tells whether they have one shape and the same values. NaN counts as equal to NaN."""
    if first.shape != second.shape:
        return False
    if first.numel() > _MANY and _have_same_bits(first, second):
        return True
    return torch.equal(first, second) or bool(((first == second) | ((first != first) & (second != second))).all())


def _have_same_bits(first: Tensor, second: Tensor) -> bool:
    """Comparing eight bytes at a time is several times as fast."""
    is_dense = first.is_contiguous() and second.is_contiguous() and first.dtype == second.dtype
    offsets = (each.storage_offset() * each.element_size() for each in (first, second))
    if not is_dense or bytes_of(first) % 8 or any(offset % 8 for offset in offsets):
        return False
    return torch.equal(*(each.detach().view(-1).view(torch.long) for each in (first, second)))


def bytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
