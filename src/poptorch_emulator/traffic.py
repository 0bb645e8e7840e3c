"""Counts what crosses between the host and the emulated device."""

from contextlib import contextmanager
from dataclasses import dataclass
from typing import Iterator, List


@dataclass(eq=False)
class Traffic:
    """Live counts, over all executors of this process."""

    compiles: int = 0
    calls: int = 0
    updates: int = 0
    pulls: int = 0  #: copies of all weights to the host
    pushes: int = 0  #: copies of all weights to the device
    optimizer_pushes: int = 0  #: changes of hyper-parameters sent to the device
    state_reads: int = 0  #: copies of the optimizer's state to the host; PopTorch moves the weights with it
    state_writes: int = 0  #: the same, to the device
    input_bytes: int = 0
    reductions: int = 0  #: gradient reductions across replicas or processes


_open_records: List[Traffic] = []


@contextmanager
def record() -> Iterator[Traffic]:
    """Counts the traffic inside the block. Blocks may nest."""
    traffic = Traffic()
    _open_records.append(traffic)
    try:
        yield traffic
    finally:
        _open_records.remove(traffic)


def count(event: str, amount: int = 1) -> None:
    for traffic in _open_records:
        setattr(traffic, event, getattr(traffic, event) + amount)
