"""Imports PopTorch when it is first needed: importing Lightning must not."""

import importlib
from typing import Any, Optional

from ...utilities.exceptions import MisconfigurationException

NO_DEVICE_REMEDIES = (
    "To use IPUs, enable the Poplar SDK (`source /path/to/poplar-sdk/enable`) and install its PopTorch wheel on a"
    " machine that has some. To rehearse on the CPU, switch on the PopTorch emulator with POPTORCH_EMULATOR=1."
)


def why_no_poptorch() -> Optional[str]:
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
    """PopTorch cannot count IPUs, but it tells which power of two it could reserve. 0 if there is none."""
    sizes = (size for size in (64, 32, 16, 8, 4, 2, 1) if size <= limit)
    return 0 if why_no_poptorch() else next(filter(import_poptorch().ipuHardwareIsAvailable, sizes), 0)
