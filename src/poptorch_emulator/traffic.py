"""Counts what crosses between the host and the emulated device."""

from contextlib import contextmanager
from dataclasses import dataclass
from typing import Callable, Dict, Iterator, List, NamedTuple, Optional


class ProgramSize(NamedTuple):
    """What a traced forward pass holds, once its constants are folded."""

    operators: Dict[str, int]  #: how often each ATen operator occurs
    constant_bytes: int
    widened_bytes: int  #: of the float32 copies of float16 tensors


@dataclass(eq=False)
class Traffic:
    """Live counts, over all executors of this process."""

    compiles: int = 0
    cache_hits: int = 0  #: those of the compiles whose program came from the executable cache
    calls: int = 0
    updates: int = 0
    pulls: int = 0  #: copies of all weights to the host
    pushes: int = 0  #: copies of all weights to the device
    optimizer_pushes: int = 0  #: changes of hyper-parameters sent to the device
    state_reads: int = 0  #: copies of the optimizer's state to the host; PopTorch moves the weights with it
    state_writes: int = 0  #: the same, to the device
    input_bytes: int = 0
    reductions: int = 0  #: gradient reductions across replicas or processes
    switches: int = 0  #: calls of another program than the one before


_open_records: Dict[Traffic, Optional[int]] = {}  # each with the program of its last call
_open_lists: Dict[int, List[ProgramSize]] = {}


@contextmanager
def record() -> Iterator[Traffic]:
    """Counts the traffic inside the block. Blocks may nest."""
    traffic = Traffic()
    _open_records[traffic] = None
    try:
        yield traffic
    finally:
        del _open_records[traffic]


def count(event: str, amount: int = 1) -> None:
    for traffic in _open_records:
        setattr(traffic, event, getattr(traffic, event) + amount)


@contextmanager
def record_programs() -> Iterator[List[ProgramSize]]:
    """Lists the size of each program that is compiled inside the block."""
    sizes: List[ProgramSize] = []
    _open_lists[id(sizes)] = sizes
    try:
        yield sizes
    finally:
        del _open_lists[id(sizes)]


def count_program(measure: Callable[[], ProgramSize]) -> None:
    for sizes in _open_lists.values():
        sizes.append(measure())


def count_call(program: int) -> None:
    for traffic in _open_records:
        traffic.calls += 1
        traffic.switches += _open_records[traffic] not in (None, program)
        _open_records[traffic] = program
