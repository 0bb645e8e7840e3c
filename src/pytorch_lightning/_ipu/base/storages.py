"""Which tensors share memory."""

from types import SimpleNamespace
from typing import Sequence

import numpy as np
from torch import Tensor

from .private import address_of, count_references, has_storage, is_zero_tensor


def storage_id(tensor: Tensor) -> int:
    return address_of(tensor.untyped_storage()) if has_storage(tensor) and not is_zero_tensor(tensor) else id(tensor)


def count_users(tensor: Tensor) -> int:
    """How many tensors use this one's memory."""
    return count_references(tensor.untyped_storage()) - 1  # asking makes one more


def phantom_array(address: int, shape: Sequence[int], strides: Sequence[int], width: int) -> np.ndarray:
    """Returns an array that is only good for ``np.shares_memory``. ``strides`` count elements of ``width`` bytes."""
    layout = {"shape": tuple(shape), "strides": tuple(stride * width for stride in strides)}
    interface = {"version": 3, "typestr": f"|V{width}", "data": (address, True), **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
