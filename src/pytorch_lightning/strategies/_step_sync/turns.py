"""Agrees between the processes on which of them go on next.

A process that reads a gradient needs the others to contribute theirs, though they may not read at all. So each process
asks for its turn before it changes a gradient or blocks in a collective, and while it waits it serves the readers.
"""

from datetime import timedelta
from enum import IntEnum
from typing import List, NamedTuple, Optional, Sequence

import torch
import torch.distributed as dist

from .position import Position, is_before

_POSITION_LENGTH = 16
_PADDING = -1


class Intent(IntEnum):
    """What a process is about to do. Where their positions do not decide, the lowest goes first."""

    READ = 0
    OVERWRITE = 1
    BARE_BACKWARD = 2
    MANUAL_BACKWARD = 3
    # All processes do these together, so they wait for everything above.
    COLLECTIVE = 4
    STEP = 5


BACKWARD = (Intent.BARE_BACKWARD, Intent.MANUAL_BACKWARD)


class Request(NamedTuple):
    intent: Intent
    position: Position
    has_unaveraged: bool = False


class Turn(NamedTuple):
    intent: Intent
    ranks: List[int]
    requests: Sequence[Request]

    @property
    def is_unanimous(self) -> bool:
        return len(self.ranks) == len(self.requests)

    @property
    def is_at_one_position(self) -> bool:
        return self.is_unanimous and len({request.position for request in self.requests}) == 1

    @property
    def has_unaveraged(self) -> bool:
        return any(request.has_unaveraged for request in self.requests)


def choose_turn(requests: Sequence[Request]) -> Turn:
    """Processes that are behind catch up first, so a reader sees the backward calls that only the others make."""
    alone = {request for request in requests if request.intent < Intent.COLLECTIVE}
    earliest = {one for one in alone if not any(is_before(other.position, one.position) for other in alone)}
    intent = min(request.intent for request in earliest or requests)
    # Backward calls run side by side wherever they are: they take long, and may hold collectives.
    chosen = earliest if intent in (Intent.READ, Intent.OVERWRITE) else set(requests)
    ranks = [rank for rank, request in enumerate(requests) if request.intent == intent and request in chosen]
    return Turn(intent, ranks, requests)


class TurnChannel:
    """A group of its own on the host, so that asking never waits for a GPU or pairs with a collective of the user's."""

    def __init__(self, timeout: Optional[timedelta]) -> None:
        self._group = dist.new_group(backend="gloo", timeout=timeout or dist.constants.default_pg_timeout)
        # They outlive the group. In torch 2.0 it deadlocks if it ends while one of its threads frees a tensor.
        self._own_row = torch.empty(2 + _POSITION_LENGTH, dtype=torch.int64, device="cpu")
        self._table = self._own_row.repeat(dist.get_world_size(), 1)
        self._rows = list(self._table)

    def next_turn(self, request: Request) -> Turn:
        position = (*request.position, *[_PADDING] * _POSITION_LENGTH)[:_POSITION_LENGTH]
        self._own_row.copy_(torch.tensor([request.intent, request.has_unaveraged, *position], device="cpu"))
        dist.all_gather(self._rows, self._own_row, group=self._group)
        return choose_turn([_decode(*numbers) for numbers in self._table.tolist()])

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group(self._group)
        del self._group


def _decode(intent: int, has_unaveraged: int, *position: int) -> Request:
    return Request(Intent(intent), tuple(number for number in position if number != _PADDING), bool(has_unaveraged))
