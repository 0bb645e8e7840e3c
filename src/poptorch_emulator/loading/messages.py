"""What the caller and the loading process tell each other.

The process first sends its ``Ring``, then ``Filled`` and ``Exhausted`` in order. It fills the slots in rotation, so two
counters are enough to say which are free.
"""

from typing import NamedTuple, Optional


class Settings(NamedTuple):
    buffer_size: int
    load_indefinitely: bool
    early_preload: bool
    rebatched_size: Optional[int]
    keep_tail: bool


class Demand(NamedTuple):
    """The caller's whole state. Each one replaces the one before."""

    epoch: int = -1  #: the pass over the data that it is reading; earlier ones are abandoned
    released: int = 0  #: how many batches it has finished with, over all epochs
    stop: bool = False


class Filled(NamedTuple):
    epoch: int
    slot: int
    rows: Optional[slice]


class Exhausted(NamedTuple):
    epoch: int


class Failed(NamedTuple):
    cause: str
