"""Casts to float16, and notices what would overflow."""

from itertools import count
from typing import Any, List, Optional

import numpy as np
import torch
from torch import Tensor

from ..base import trees
from .staging import Staging

_LARGEST = 65504.0
_INFINITY, _MINUS_INFINITY = 0x7C00, 0xFC00  # as bit patterns of float16
_SLICE = 3 << 15  # elements, so that the cast and the check find them in the cache


def halved(tensor: Tensor, owner: str, remedy: str, into: Optional[Tensor] = None) -> Tensor:
    """Returns a floating-point tensor in float16, and any other tensor as it is.

    A finite value that would overflow raises a ``ValueError``, whose message begins with ``owner`` and ends with
    ``remedy``. ``into`` is memory for the result, and may be given only for a contiguous tensor.
    """
    if not tensor.is_floating_point() or tensor.dtype == torch.half:
        return tensor
    if tensor.numel() <= _SLICE or tensor.requires_grad or not tensor.is_contiguous():
        half = tensor.half() if into is None else into.copy_(tensor)
        is_finite = _is_finite(half.detach())
    else:
        half = torch.empty_like(tensor, dtype=torch.half) if into is None else into
        is_finite = True
        for target, source in zip(half.view(-1).split(_SLICE), tensor.view(-1).split(_SLICE)):
            target.copy_(source)
            is_finite &= (source.dtype == torch.float and _is_small(source.numpy())) or _is_finite(target)
    if not is_finite:
        too_large = tensor[tensor.isfinite() & half.float().isinf()]
        if too_large.numel():
            raise ValueError(
                f"{owner} holds {too_large[0].item():g}, which would overflow: float16 ends at 65504. {remedy}."
            )
    return half


def halved_rows(parts: List[Tensor], owner: str, remedy: str) -> Tensor:
    """Returns the parts in float16, joined along their first dimension. It raises as :func:`halved` does."""
    if len(parts) == 1:
        return torch.atleast_1d(halved(parts[0], owner, remedy)).contiguous()
    rows = torch.empty((len(parts), *parts[0].shape), dtype=torch.half)
    for row, part in zip(rows, parts):
        if not _is_finite(row.copy_(part)):
            halved(part, owner, remedy)  # raises if the cast has overflowed, but not if the part was infinite before
    return rows.flatten(0, 1) if parts[0].dim() else rows


def _is_small(values: np.ndarray) -> bool:
    """Tells whether the norm of the values fits float16, in which case each single value does.

    That takes one quick pass, and settles the matter for normalized data.
    """
    return bool(np.vdot(values, values) < _LARGEST**2)


def _is_finite(half: Tensor) -> bool:
    """Tells whether a float16 tensor has neither an infinity nor a NaN.

    It looks at the largest bit pattern of either sign, which is several times as fast as comparing floats.
    """
    bits = half.numpy().view(np.int16)
    return not bits.size or (bits.max() < _INFINITY and bits.view(np.uint16).max() < _MINUS_INFINITY)


def halved_batch(batch: Any, staging: Optional[Staging] = None) -> Any:
    """Returns a copy of the batch with float16 in place of each floating-point tensor."""
    positions = count()

    def halve(leaf: Any) -> Any:
        if not (isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dtype != torch.half):
            return leaf
        row = None if staging is None else staging.row_for_half(next(positions), leaf)
        return halved(leaf, "The batch", "Scale the data down, or use `precision='32-true'`", row)

    return trees.map_leaves(batch, halve)
