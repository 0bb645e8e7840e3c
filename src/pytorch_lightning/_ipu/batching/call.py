"""From the values of the micro-batches to the inputs of one device call."""

from typing import List, Tuple

import torch
from torch import Tensor

from ..base.storages import side_by_side
from .halving import halved_rows

_INT32_LIMIT = 2**31
_FEW = 128  # up to this many integers, Python's own `min` and `max` are quickest


def joined(parts: List[Tensor], dtype: torch.dtype) -> Tensor:
    """Returns one input of a call, made of each micro-batch's part, for a graph input of type ``dtype``.

    The parts are joined along the first dimension, since that is where PopTorch cuts each input.
    """
    rows = side_by_side(parts) if len(parts) > 1 and parts[0].dim() else None
    if rows is not None:
        parts = [rows.flatten(0, 1)]
    if dtype == torch.half and any(part.dtype != dtype for part in parts):
        return halved_rows(parts, "An input of a float16 operator", "Scale it down, or use `precision='32-true'`")
    if len(parts) == 1 and parts[0].dim():
        tensor = parts[0]
    else:
        tensor = torch.cat(parts) if parts[0].dim() else torch.stack(parts)
    if dtype == torch.long:
        return within_32_bits(tensor).contiguous()
    if dtype in (torch.float, torch.double, torch.bfloat16):
        tensor = tensor.float()
    return tensor.contiguous()


def extremes(integers: Tensor) -> Tuple[int, int]:
    """Returns the smallest and the largest value of a non-empty tensor of integers."""
    if integers.dim() == 1 and len(integers) <= _FEW:  # a batch of labels
        labels = integers.tolist()
        return min(labels), max(labels)
    values = integers.numpy()  # torch's reductions take several times as long
    return int(values.min()), int(values.max())


def within_32_bits(tensor: Tensor) -> Tensor:
    """Returns the tensor as it is, or raises a ``ValueError`` if a value does not fit an IPU's integers."""
    low, high = extremes(tensor)
    if low < -_INT32_LIMIT or high >= _INT32_LIMIT:
        raise ValueError(
            f"The step computes on the IPU with the integer {high if high >= _INT32_LIMIT else low}, which would wrap"
            " around: an IPU has 32-bit integers. Map such values to smaller ones before they meet a weight."
        )
    return tensor
