"""Which tensors share memory."""

from torch import Tensor

from .private import address_of, count_references, has_storage, is_zero_tensor


def storage_id(tensor: Tensor) -> int:
    return address_of(tensor.untyped_storage()) if has_storage(tensor) and not is_zero_tensor(tensor) else id(tensor)


def count_users(tensor: Tensor) -> int:
    """How many tensors use this one's memory."""
    return count_references(tensor.untyped_storage()) - 1  # asking makes one more
