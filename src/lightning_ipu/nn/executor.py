"""Tells whether a PopTorch executor is tracing the calling code."""

import sys
from typing import Any


def tracing_poptorch() -> Any:
    """The ``poptorch`` module during a trace, else ``None``. Whoever traces has imported it, so we never do."""
    poptorch = sys.modules.get("poptorch")
    return poptorch if poptorch is not None and poptorch.isRunningOnIpu() else None
