"""Puts off averaging each gradient until something uses it."""

import os
import sys
import threading
from contextlib import contextmanager
from types import FrameType
from typing import Any, Callable, Dict, Iterable, Iterator, List, Optional, Sequence, Set

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .inspection import checksums_of_gradients, gradient_of, is_gradient_held, version_of
from .position import Position, position_below
from .replicas import Replicas, gather, parameters_of
from .turns import BACKWARD, Intent, Request, Turn, TurnChannel


class LazyGradients:
    """Makes the gradients look as if every backward call had averaged them."""

    def __init__(self, replicas: Replicas, channel: TurnChannel, optimizers: Callable[[], Sequence[Optimizer]]) -> None:
        self._replicas = replicas
        self._channel = channel
        self._optimizers = optimizers
        self._owner = (os.getpid(), threading.get_ident())
        self._is_suspended = False
        self._names: Dict[Tensor, str] = {}
        self._refresh_names()
        #: The parameters to whose gradients this process has added something of its own.
        self._unaveraged: Set[Tensor] = set()
        #: Those of them that are averaged even for a lone reader. The rest may be one process's side calculation.
        self._promised: Set[Tensor] = set()
        #: The parameters whose gradients other code has seen, and so may have kept.
        self._handed_out = {p for p in self._names if gradient_of(p) is not None}
        #: What this process may do without asking for another turn.
        self._readable: Set[Tensor] = set()
        self._overwritable: Set[Tensor] = set()
        #: Further on in the program, the others may have made a backward call that this process skipped.
        self._readable_at: Position = ()
        self._batch_frame: Optional[FrameType] = None
        self._backward_intent = Intent.BARE_BACKWARD
        self.batches_done = 0
        #: The same on all processes, also on one that has made no backward call.
        self.saw_manual_backward = False

    def run_batch(self, training_step: Callable[[], Any]) -> Any:
        self._refresh_names()
        self._end_turn()
        self._batch_frame = sys._getframe()
        try:
            return training_step()
        finally:
            self._batch_frame = None
            self.batches_done += 1
            self._end_turn()

    def before_read(self, parameter: Tensor) -> None:
        if parameter not in self._names:
            return
        self._handed_out.add(parameter)
        if self._is_watching() and (parameter not in self._readable or self._position() != self._readable_at):
            self._read([parameter])

    def before_zeroing(self, parameter: Tensor) -> None:
        if parameter in self._names and self._is_watching():
            self._before_overwrite(parameter)

    def before_assignment(self, parameter: Tensor, gradient: Optional[Tensor]) -> None:
        if parameter not in self._names or not self._is_watching():
            return
        if gradient is None:
            self._before_overwrite(parameter)
            self._unaveraged.discard(parameter)
            self._handed_out.discard(parameter)
            return
        if parameter not in self._readable:  # otherwise it is an edit of the average
            self._before_overwrite(parameter)
            self._unaveraged.add(parameter)
        self._handed_out.add(parameter)

    def before_collective(self, group: Any) -> None:
        # Only a collective of all processes is sure to find the others asking for the same turn.
        if self._is_watching() and group.size() == dist.get_world_size():
            self.wait_for_all()

    def wait_for_all(self) -> None:
        self._wait_for_turn(Intent.COLLECTIVE)
        self._end_turn()

    @contextmanager
    def manual_backward(self) -> Iterator[None]:
        outer, self._backward_intent = self._backward_intent, Intent.MANUAL_BACKWARD
        try:
            yield
        finally:
            self._backward_intent = outer

    def run_backward(self, backward: Callable[[], Any]) -> Any:
        if not self._is_watching():
            return backward()
        turn = self._wait_for_turn(self._backward_intent)
        with self._noting_changes(promise=turn.intent is Intent.MANUAL_BACKWARD or turn.is_at_one_position):
            result = backward()
        # Nothing tells us when a kept tensor is used, so it must hold the average from now on.
        held = [parameter for parameter in self._handed_out if is_gradient_held(parameter)]
        if held:
            self._read(held)
        return result

    def average_together(self, parameters: Sequence[Tensor]) -> None:
        """Makes these gradients equal on all processes, whatever changed them. All processes must call it."""
        if not parameters:
            return
        turn = self._wait_for_turn(Intent.STEP, parameters)
        with self._suspended():
            if turn.has_unaveraged or self._differ(parameters):
                self._average(parameters)
        self._allow_reading(parameters)

    def _is_watching(self) -> bool:
        """Other threads and forked loader workers have no part in the turns."""
        return not self._is_suspended and self._owner == (os.getpid(), threading.get_ident())

    @contextmanager
    def _suspended(self) -> Iterator[None]:
        outer, self._is_suspended = self._is_suspended, True
        try:
            yield
        finally:
            self._is_suspended = outer

    @contextmanager
    def _noting_changes(self, promise: bool) -> Iterator[None]:
        before = [(p, gradient_of(p), version_of(gradient_of(p))) for p in self._names]
        try:
            with self._suspended():  # as in DDP, hooks within the backward pass see this process's own gradients
                yield
        finally:
            changed = [p for p, old, version in before if gradient_of(p) is not old or version_of(old) != version]
            self._unaveraged.update(changed)
            self._promised.update(changed if promise else ())
            self._end_turn()

    def _refresh_names(self) -> None:
        self._names = {parameter: name for name, parameter in self._replicas.named_parameters().items()}

    def _end_turn(self) -> None:
        self._readable.clear()
        self._overwritable.clear()

    def _allow_reading(self, parameters: Iterable[Tensor]) -> None:
        position = self._position()
        if position != self._readable_at:
            self._readable.clear()
        self._readable_at = position
        self._readable.update(parameters)

    def _read(self, parameters: Iterable[Tensor]) -> None:
        self._wait_for_turn(Intent.READ, self._with_companions(parameters))

    def _before_overwrite(self, parameter: Tensor) -> None:
        if parameter not in self._readable and parameter not in self._overwritable:
            self._wait_for_turn(Intent.OVERWRITE)
            self._overwritable.update(self._with_companions([parameter]))
        self._overwritable.add(parameter)
        self._readable.discard(parameter)
        self._promised.discard(parameter)

    def _with_companions(self, parameters: Iterable[Tensor]) -> List[Tensor]:
        """Gradients travel by optimizer: clipping a generator does not send the discriminator's."""
        given = set(parameters)
        groups = [set(parameters_of(optimizer)) for optimizer in self._optimizers()]
        groups.append(set(self._names).difference(*groups))
        companions = set().union(*(group for group in groups if not group.isdisjoint(given)))
        return [parameter for parameter in self._names if parameter in companions]

    def _position(self) -> Position:
        if self._batch_frame is None:
            return (2 * self.batches_done,)
        return (2 * self.batches_done + 1, *position_below(self._batch_frame))

    def _wait_for_turn(self, intent: Intent, parameters: Sequence[Tensor] = ()) -> Turn:
        position = self._position()
        with self._suspended():
            while True:
                unaveraged = self._unaveraged.intersection(parameters) if intent is Intent.STEP else self._unaveraged
                turn = self._channel.next_turn(Request(intent, position, bool(unaveraged)))
                is_mine = dist.get_rank() in turn.ranks
                if turn.intent in BACKWARD:
                    self._end_turn()
                    self.saw_manual_backward |= turn.intent is Intent.MANUAL_BACKWARD
                elif turn.intent is Intent.READ:
                    self._serve_readers(turn, parameters if is_mine else ())
                if is_mine:
                    return turn

    def _serve_readers(self, turn: Turn, reading: Sequence[Tensor]) -> None:
        left: Set[str] = set()
        if turn.has_unaveraged:
            wanted, unaveraged, promised = self._join_names(reading, self._unaveraged, self._promised)
            due = wanted & (unaveraged if turn.is_unanimous else promised)
            self._average([parameter for parameter, name in self._names.items() if name in due])
            left = unaveraged - due
        # What is left is asked for again at each read, since the others may come to read it too.
        self._allow_reading(parameter for parameter in reading if self._names[parameter] not in left)

    def _join_names(self, *groups: Iterable[Tensor]) -> List[Set[str]]:
        """For each group, the names that any process has in it."""
        own = [{self._names[p] for p in group if p in self._names} for group in groups]
        return [set().union(*names) for names in zip(*gather(own))]

    def _differ(self, parameters: Sequence[Tensor]) -> bool:
        """Compares values, since an edit through `.data` or NumPy leaves no other trace."""
        first, *others = gather(checksums_of_gradients(parameters))
        return any(other != first for other in others)

    def _average(self, parameters: Sequence[Tensor]) -> None:
        with torch.inference_mode(False):  # a process may serve a reader from within validation
            self._replicas.average_gradients(parameters)
        self._unaveraged.difference_update(parameters)
        self._promised.difference_update(parameters)
