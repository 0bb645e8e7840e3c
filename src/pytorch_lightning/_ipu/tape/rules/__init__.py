"""Rules for the torch functions that cannot simply go onto the tape.

The recorder looks a call up in ``RULES`` by its function's name, if one of its tensors is on the device. A rule runs
with the recorder switched off. It uses ``recorder.call`` or ``with recorder.functions:`` to make other torch calls as
the step would, and ``recorder.record`` to put a call onto the tape as it is.
"""

from . import (  # noqa: F401 - importing a module registers its rules
    addresses,
    checks,
    gradients,
    indexing,
    joining,
    layers,
    losses,
    metadata,
    packed_sequences,
    reads,
    sampling,
    static_shapes,
)
from .foreach import for_each
from .registry import RULES

__all__ = ["RULES", "for_each"]
