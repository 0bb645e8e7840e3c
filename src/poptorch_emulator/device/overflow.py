"""What becomes of a number that is too large for float16.

PopART asks for anything but saturation only together with the floating-point checks. So the largest float16 is taken
to be the chip's default. Since that is inferred, ``POPTORCH_EMULATOR_INFINITIES=1`` gives the other reading.
"""

from contextlib import contextmanager
from contextvars import ContextVar
from typing import Iterator

import torch
from torch import Tensor

from .pool import integer_variable

LARGEST_HALF = 65504.0
_is_checked: ContextVar[bool] = ContextVar("is_checked", default=False)


@contextmanager
def checked(has_checks: bool) -> Iterator[None]:
    """With the floating-point checks on, an overflow must show in the results."""
    token = _is_checked.set(has_checks)
    try:
        yield
    finally:
        _is_checked.reset(token)


def saturated(wide: Tensor) -> Tensor:
    """Prepares values for their conversion to float16. An infinity stays one."""
    if wide.dtype != torch.float or not wide.numel():
        return wide
    lowest, highest = torch.aminmax(wide) if wide.is_contiguous() else (wide.amin(), wide.amax())
    if lowest.item() >= -LARGEST_HALF and highest.item() <= LARGEST_HALF:
        return wide
    if _is_checked.get() or integer_variable("POPTORCH_EMULATOR_INFINITIES", 0):
        return wide
    limited = torch.where(wide.isinf(), wide, wide.clamp(-LARGEST_HALF, LARGEST_HALF))
    return torch.empty_like(wide).copy_(limited)  # with the strides that were traced
