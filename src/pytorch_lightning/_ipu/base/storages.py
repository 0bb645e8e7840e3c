"""Which tensors share memory."""

import ctypes

import torch
from torch import Tensor


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def count_users(tensor: Tensor) -> int:
    """How many tensors use this one's memory."""
    storage = tensor.untyped_storage()  # one more user
    if hasattr(torch._C, "_storage_Use_Count"):
        return torch._C._storage_Use_Count(storage._cdata) - 1
    # torch 2.0, which PopTorch needs, has no function for it. There the count follows the object's virtual table.
    return ctypes.c_size_t.from_address(storage._cdata + ctypes.sizeof(ctypes.c_void_p)).value - 1
