"""The device's element types.

An IPU has no 64-bit types. The CPU's kernels need int64 for indices, so the emulator keeps every int32 in an int64
tensor, and narrows it where it enters, where it leaves, and where the model asks for its type.
"""

import torch
from torch import Tensor

from ..errors import Error

_STORED_AS = {torch.float64: torch.float32, torch.int32: torch.int64}
_MANY_ELEMENTS = 1 << 16


def stored_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype == torch.bfloat16 or dtype.is_complex:
        raise Error(
            f"Unsupported tensor type {dtype}: the IPU computes in float32 and float16. Cast it to one of them."
        )
    return _STORED_AS.get(dtype, dtype)


def visible_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.int32 if dtype == torch.int64 else dtype


def to_device(tensor: Tensor) -> Tensor:
    """Narrows without a range check, as PopTorch does. The result may share the tensor's storage."""
    if tensor.dtype == torch.int64:
        return tensor.int().long()
    return tensor.to(stored_dtype(tensor.dtype))


def is_large(tensor: Tensor) -> bool:
    """Tells whether it is worth some care to do without a copy of the tensor."""
    return tensor.numel() >= _MANY_ELEMENTS


def device_copy(tensor: Tensor) -> Tensor:
    return to_device(tensor.detach()).clone(memory_format=torch.contiguous_format)
