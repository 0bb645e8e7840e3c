"""Agrees between the processes on which of them go on next.

A process that reads a gradient needs the others to contribute theirs, though they may not read at all. So each process
asks for its turn before it changes a gradient or blocks in a collective, and while it waits it serves the readers.
"""

import struct
from datetime import timedelta
from enum import IntEnum
from typing import List, NamedTuple, Sequence

from .channels import open_channel
from .position import Position, describe_users_line, is_before

#: A position travels with exactly this many numbers, and is cut or padded to fit.
_POSITION_LENGTH = 16
_PADDING = -1
#: A request as it travels: the intent, two flags, the subject and the position.
MESSAGE = struct.Struct(f"<3BI{_POSITION_LENGTH}q")


class Intent(IntEnum):
    """What a process is about to do. Where their positions do not decide, the lowest goes first."""

    READ = 0
    OVERWRITE = 1
    BLOCKED_BACKWARD = 2
    BARE_BACKWARD = 3
    MANUAL_BACKWARD = 4
    # All processes do these together, so they wait for everything above.
    COLLECTIVE = 5
    STEP = 6


BACKWARD = (Intent.BLOCKED_BACKWARD, Intent.BARE_BACKWARD, Intent.MANUAL_BACKWARD)


class Request(NamedTuple):
    """What one process asks for when it waits for its turn."""

    intent: Intent
    position: Position
    #: Whether it has gradients that are not yet averaged. For a step, only the step's own count.
    has_unaveraged: bool = False
    #: Whether a step is to leave some of its gradients as they are on this process.
    has_local: bool = False
    #: A checksum of what a step is about, such as its optimizer.
    subject: int = 0


class Turn(NamedTuple):
    """The decision on who goes on next. Every process works out the same one from the same requests."""

    intent: Intent
    #: The processes that may go on, all of which have that intent.
    ranks: List[int]
    #: What each process has asked for, in the order of their ranks.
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

    @property
    def has_local(self) -> bool:
        return any(request.has_local for request in self.requests)


def have_parted(requests: Sequence[Request]) -> bool:
    """Tells whether a process waits in a step that another will not make."""
    step = min((each for each in requests if each.intent is Intent.STEP), key=lambda each: each.position, default=None)
    if step is None:
        return False
    return any(
        other.position[0] > step.position[0]  # it has finished the batch
        or other.intent is Intent.COLLECTIVE
        or (other.intent is Intent.STEP and other.subject != step.subject)
        for other in requests
    )


def choose_turn(requests: Sequence[Request]) -> Turn:
    """Returns the next turn, given the request of every process.

    Processes that are behind catch up first, so a reader sees the backward calls that only the others make.
    """
    alone = {request for request in requests if request.intent < Intent.COLLECTIVE}
    earliest = {one for one in alone if not any(is_before(other.position, one.position) for other in alone)}
    intent = min(request.intent for request in earliest or requests)
    # Backward calls run side by side wherever they are: they take long, and may hold collectives.
    chosen = earliest if intent in (Intent.READ, Intent.OVERWRITE) else set(requests)
    ranks = [rank for rank, request in enumerate(requests) if request.intent == intent and request in chosen]
    return Turn(intent, ranks, requests)


class TurnChannel:
    """Tells all processes what each of them asks for."""

    def __init__(self, timeout: timedelta) -> None:
        self._channel = open_channel(MESSAGE.size, timeout)

    def next_turn(self, request: Request) -> Turn:
        """Sends this process's request, waits for those of all others, and returns the turn that follows."""
        position = (*request.position, *[_PADDING] * _POSITION_LENGTH)[:_POSITION_LENGTH]
        message = MESSAGE.pack(request.intent, request.has_unaveraged, request.has_local, request.subject, *position)
        try:
            messages = self._channel.exchange(message)
        except (OSError, RuntimeError) as error:
            raise RuntimeError(
                f"This process waited for the others, and got no answer ({error}), at\n  {describe_users_line()}\nIf"
                " none has failed, one may wait for it in `recv` or in a collective of a subgroup, from where it cannot"
                " answer. Put that call before this line."
            ) from error
        return choose_turn([_decode(*numbers) for numbers in MESSAGE.iter_unpack(messages)])

    def close(self) -> None:
        self._channel.close()


def _decode(intent: int, has_unaveraged: int, has_local: int, subject: int, *padded: int) -> Request:
    position = tuple(number for number in padded if number != _PADDING)
    return Request(Intent(intent), position, bool(has_unaveraged), bool(has_local), subject)
