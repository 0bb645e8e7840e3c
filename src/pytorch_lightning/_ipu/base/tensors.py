"""Copying and comparing the values of tensors."""

import ctypes
import hashlib
from typing import Hashable

import torch
from torch import Tensor

_MANY_ELEMENTS = 2**13


def copy_of(tensor: Tensor) -> Tensor:
    """Returns a copy of the tensor that has no history."""
    return (tensor.detach() if tensor.requires_grad else tensor).clone()


def is_same(first: Tensor, second: Tensor) -> bool:
    """Tells whether two tensors have the same shape and values. NaN counts as equal to NaN."""
    if first.shape != second.shape:
        return False
    if first.numel() > _MANY_ELEMENTS and _have_same_bits(first, second):
        return True
    return torch.equal(first, second) or bool(((first == second) | ((first != first) & (second != second))).all())


def _have_same_bits(first: Tensor, second: Tensor) -> bool:
    """Compares eight bytes at a time, which is several times as fast as comparing elements.

    The result is also false if the tensors' layout does not allow that comparison.
    """
    is_dense = first.is_contiguous() and second.is_contiguous() and first.dtype == second.dtype
    offsets = (each.storage_offset() * each.element_size() for each in (first, second))
    if not is_dense or bytes_of(first) % 8 or any(offset % 8 for offset in offsets):
        return False
    return torch.equal(*(each.detach().view(-1).view(torch.long) for each in (first, second)))


def digest_of(tensor: Tensor) -> Hashable:
    """Returns a key that changes with the tensor's shape, type or bits. It takes no memory, as a copy would."""
    dense = tensor.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8)
    memory = (ctypes.c_char * dense.numel()).from_address(dense.data_ptr())  # `numpy` would forbid resizing it
    return tensor.shape, tensor.dtype, hashlib.sha256(memory).digest()


def bytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
