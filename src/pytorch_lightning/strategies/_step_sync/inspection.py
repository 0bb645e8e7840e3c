"""Looks at a parameter's gradient without counting as a read of it."""

import ctypes
import sys
from functools import lru_cache
from typing import Any, List, Optional, Sequence, Tuple

import torch
from torch import Tensor

#: The integer type for each size of an element, in bytes.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_GRAD: Any = Tensor.grad


def gradient_of(parameter: Tensor) -> Optional[Tensor]:
    return _GRAD.__get__(parameter)


def version_of(gradient: Optional[Tensor]) -> int:
    """Returns the counter that torch raises at each change of the gradient in place."""
    return 0 if gradient is None else gradient._version


def is_gradient_held(parameter: Tensor) -> bool:
    """Tells whether anything but the parameter refers to its gradient, or to that memory."""
    if gradient_of(parameter) is None:
        return False
    return any(count > least for count, least in zip(_references(parameter), _least_references()))


def checksums_of_gradients(parameters: Sequence[Tensor]) -> List[Optional[List[int]]]:
    """Returns a checksum for each parameter's gradient, or `None` where it has none."""
    gradients = [gradient_of(parameter) for parameter in parameters]
    sums = [_checksum(gradient).to(parameters[0].device) for gradient in gradients if gradient is not None]
    rows = iter(torch.stack(sums).tolist() if sums else [])  # one copy from the device
    return [None if gradient is None else next(rows) for gradient in gradients]


def _checksum(gradient: Tensor) -> Tensor:
    """Returns the sum of the gradient's values and the sum of their bits.

    The first alone would miss small changes, and the second would miss pairs of flipped signs.
    """
    values = gradient.detach().coalesce().values() if gradient.is_sparse else gradient.detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    integer = _INTEGERS[values.element_size()]
    return torch.stack([values.sum().view(integer), values.view(integer).sum(dtype=integer)]).long()


def _references(parameter: Tensor) -> Tuple[int, int]:
    """Returns the number of references to the parameter's gradient, and the number of users of its memory."""
    gradient = _GRAD.__get__(parameter)
    return sys.getrefcount(gradient), _users_of_memory(gradient._values() if gradient.is_sparse else gradient.detach())


def _users_of_memory(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    if hasattr(torch._C, "_storage_Use_Count"):
        return torch._C._storage_Use_Count(storage._cdata)
    # torch 2.0 has no binding for the count, which is the first field after the pointer to the virtual table.
    return ctypes.c_size_t.from_address(storage._cdata + ctypes.sizeof(ctypes.c_void_p)).value


@lru_cache(maxsize=None)
def _least_references() -> Tuple[int, int]:
    """Returns `_references` for a gradient that nobody holds. The counts differ by version of Python and torch."""
    probe = torch.zeros(1, device="cpu")
    probe.grad = torch.zeros(1, device="cpu")
    return _references(probe)
