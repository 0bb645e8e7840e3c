"""Imports PopTorch when it is first needed: importing Lightning must not."""

import importlib
from typing import Any, Optional

from ...utilities.exceptions import MisconfigurationException

NO_DEVICE_REMEDIES = (
    "To use IPUs, enable the Poplar SDK (`source /path/to/poplar-sdk/enable`) and install its PopTorch wheel on a"
    " machine that has some. To rehearse on the CPU, switch on the PopTorch emulator with POPTORCH_EMULATOR=1."
)


def why_no_poptorch() -> Optional[str]:
    """Returns the reason why PopTorch cannot be imported, or ``None`` if it can."""
    try:
        importlib.import_module("poptorch")
    except (ImportError, AssertionError) as error:  # PopTorch asserts its torch version
        return f"`poptorch` cannot be imported ({error})"
    return None


def import_poptorch() -> Any:
    reason = why_no_poptorch()
    if reason is not None:
        raise MisconfigurationException(f"No IPU is available: {reason}. {NO_DEVICE_REMEDIES}")
    return importlib.import_module("poptorch")


def largest_ipu_group(limit: int = 64) -> int:
    """Returns the largest number of IPUs, up to ``limit``, that could be reserved together, or 0.

    PopTorch cannot count IPUs. It only tells whether a power of two is available.
    """
    if why_no_poptorch():
        return 0
    poptorch = import_poptorch()
    for size in (64, 32, 16, 8, 4, 2, 1):
        if size <= limit and poptorch.ipuHardwareIsAvailable(size):
            return size
    return 0
