"""Copying and comparing the values of tensors."""

import torch
from torch import Tensor


def copy_of(tensor: Tensor) -> Tensor:
    return (tensor.detach() if tensor.requires_grad else tensor).clone()


def is_same(first: Tensor, second: Tensor) -> bool:
    """Tells whether they have one shape and the same values. NaN counts as equal to NaN."""
    if first.shape != second.shape:
        return False
    return torch.equal(first, second) or bool(((first == second) | ((first != first) & (second != second))).all())


def bytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
