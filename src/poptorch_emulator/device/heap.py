"""Gives freed memory back to the system.

glibc keeps what tensors of up to 32 MiB have used, and often cannot fit the next tensor into it. Left alone, that
doubles the memory of a large model. Nothing here changes a setting of the allocator, and elsewhere nothing is done.
"""

import ctypes
import mmap
import sys
from typing import Iterable

from torch import Tensor

#: So many bytes may be freed between two checks, and the process may hold so many more than it has ever needed.
SLACK = 1 << 24

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def _resident_bytes() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE


class Heap:
    """Watches the process for one compile or one program. Memory that is used again and again is left to it."""

    def __init__(self) -> None:
        self._most_needed = 0  # the largest size of the process right after a trim
        self._turnover = 0

    def note(self, size: int) -> None:
        """Notes that about ``size`` bytes have been allocated or freed, and trims the heap if it has grown."""
        self._turnover += size
        if self._turnover >= SLACK and _trim is not None:
            self._turnover = 0
            if _resident_bytes() > self._most_needed + SLACK:
                _trim(0)
                self._most_needed = max(self._most_needed, _resident_bytes())


def note_freed(size: int) -> None:
    """Trims the heap, if ``size`` bytes are worth it."""
    Heap().note(size)


def free(tensors: Iterable[Tensor]) -> None:
    """Takes the memory from contiguous tensors that have no views. Nothing may use them before ``allocate``."""
    size = 0
    for tensor in tensors:
        size += tensor.untyped_storage().nbytes()
        tensor.set_(tensor.new_empty(tensor.shape))  # type: ignore[call-overload]  # NumPy may have fixed the old size
        tensor.untyped_storage().resize_(0)
    note_freed(size)


def allocate(tensors: Iterable[Tensor]) -> None:
    """Gives memory to those that have been freed. It has no values yet."""
    for tensor in tensors:
        if not tensor.untyped_storage().nbytes():
            tensor.untyped_storage().resize_(tensor.numel() * tensor.element_size())
