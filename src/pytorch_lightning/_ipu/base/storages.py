"""Which tensors share memory."""

from types import SimpleNamespace
from typing import Any, Optional, Sequence

import numpy as np
from torch import Tensor

from .private import address_of, count_references, has_storage, is_zero_tensor, without_modes


def storage_id(tensor: Tensor) -> int:
    """Returns a number that is equal for tensors with one storage. A tensor without a storage has its own number."""
    return address_of(tensor.untyped_storage()) if has_storage(tensor) and not is_zero_tensor(tensor) else id(tensor)


def addresses_of(tensor: Tensor) -> range:
    """Returns the addresses of all bytes of the tensor's storage, or none if it has no memory on the host."""
    if not has_storage(tensor) or is_zero_tensor(tensor) or not tensor.is_cpu:
        return range(0)
    with without_modes():
        storage = tensor.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def count_users(tensor: Tensor) -> int:
    """Returns how many tensors use this tensor's memory, including itself."""
    return count_references(tensor.untyped_storage()) - 1  # the storage object that is made here counts too


def belongs_to_torch_alone(tensor: Tensor) -> bool:
    """Tells whether no NumPy array, file or other process has ever shared the tensor's memory.

    The sign is that torch may still resize the memory.
    """
    storage: Any = tensor.untyped_storage()
    if hasattr(storage, "resizable"):
        return storage.resizable() and not storage.is_shared()
    try:  # torch 2.0 tells only in the error for a size that no machine has
        storage.resize_(2**62)
    except RuntimeError as error:
        return "not resizable" not in str(error) and not storage.is_shared()
    return False


def side_by_side(parts: Sequence[Tensor]) -> Optional[Tensor]:
    """Returns a view with a row for each of these equally shaped parts, without copying them.

    Returns ``None`` unless the parts directly follow each other in one memory.
    """
    first = parts[0]
    start, size = first.data_ptr(), first.numel() * first.element_size()
    if storage_id(first) != storage_id(parts[-1]) or not size:
        return None
    for count, part in enumerate(parts):
        if part.data_ptr() != start + count * size or part.dtype != first.dtype or not part.is_contiguous():
            return None
    return first.as_strided((len(parts) * first.numel(),), (1,)).view(len(parts), *first.shape)


def phantom_array(address: int, shape: Sequence[int], strides: Sequence[int], width: int) -> np.ndarray:
    """Returns an array that claims the memory at ``address``, for ``np.shares_memory`` only. Never read it.

    ``strides`` count elements of ``width`` bytes.
    """
    layout = {"shape": tuple(shape), "strides": tuple(stride * width for stride in strides)}
    interface = {"version": 3, "typestr": f"|V{width}", "data": (address, True), **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
