"""Puts off averaging each gradient until something uses it."""

import os
import sys
import threading
import zlib
from contextlib import contextmanager
from types import FrameType
from typing import Any, Callable, Dict, Iterable, Iterator, List, Optional, Sequence, Set

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .blocking import Blocking, SyncBlocker
from .inspection import checksums_of_gradients, gradient_of, is_gradient_held, version_of
from .position import Position, describe_users_line, position_below
from .replicas import Replicas, gather, parameters_of
from .turns import BACKWARD, Intent, Request, Turn, TurnChannel, have_parted

#: How an error message describes what a process is doing.
_ACTIONS = {
    Intent.READ: "reads a gradient",
    Intent.OVERWRITE: "overwrites a gradient",
    Intent.BLOCKED_BACKWARD: "makes a backward call",
    Intent.BARE_BACKWARD: "calls `backward`",
    Intent.MANUAL_BACKWARD: "calls `manual_backward`",
    Intent.COLLECTIVE: "has gone on to a collective, or to the end of the fit",
}


class LazyGradients:
    """Makes the gradients look as if every backward call had averaged them, but averages only those in use.

    The strategy makes one in each process for a fit in manual optimization. `interception.py` tells it of each read of
    a gradient, each change of one, and each collective. It then waits for its turn (see `turns.py`), and meanwhile
    contributes its gradients to the processes that read.
    """

    def __init__(
        self,
        replicas: Replicas,
        channel: TurnChannel,
        blocker: SyncBlocker,
        optimizers: Callable[[], Sequence[Optimizer]],
    ) -> None:
        self._replicas = replicas
        self._channel = channel
        self._blocker = blocker
        self._optimizers = optimizers
        #: The process and the thread that take part in the turns.
        self._owner = (os.getpid(), threading.get_ident())
        #: This is set during our own work and during a backward pass, when nothing is intercepted.
        self._is_suspended = False
        #: The name of each replicated parameter, by which the processes refer to it.
        self._names: Dict[Tensor, str] = {}
        self._refresh_names()
        #: The parameters to whose gradients this process has added something of its own.
        self._unaveraged: Set[Tensor] = set()
        #: Those of them that are averaged even for a lone reader. The rest may be one process's side calculation.
        self._promised: Set[Tensor] = set()
        #: The parameters whose gradients a blocked backward call has changed. No read averages them.
        self._local: Dict[Tensor, Blocking] = {}
        #: The parameters whose gradients other code has seen, and so may have kept.
        self._handed_out = {p for p in self._names if gradient_of(p) is not None}
        #: The parameters whose gradients this process may read, or overwrite, without asking for another turn.
        self._readable: Set[Tensor] = set()
        self._overwritable: Set[Tensor] = set()
        #: Where `_readable` holds. Further on, the others may have made a backward call that this process skipped.
        self._readable_at: Position = ()
        #: The frame from which `training_step` is running, or `None` between batches.
        self._batch_frame: Optional[FrameType] = None
        #: Tells `run_backward` whether its call comes through `manual_backward`.
        self._backward_intent = Intent.BARE_BACKWARD
        #: Lightning catches the errors of some of its collectives, so every later turn raises this one again.
        self._failure: Optional[RuntimeError] = None
        self.batches_done = 0
        #: Whether any process has called `manual_backward`. A blocked call counts only on its own process.
        self.saw_manual_backward = False

    def run_batch(self, training_step: Callable[[], Any]) -> Any:
        """Runs `training_step` and returns its result. Positions within the batch are counted from this frame."""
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
        """Makes sure that the parameter's `.grad` holds what it would hold under DDP."""
        if parameter not in self._names:
            return
        self._handed_out.add(parameter)
        if self._is_watching() and (parameter not in self._readable or self._position() != self._readable_at):
            self._read([parameter])

    def before_zeroing(self, parameter: Tensor) -> None:
        """Prepares for `zero_grad`, which looks at the gradient only to discard it."""
        if parameter in self._names and self._is_watching():
            self._before_discarding(parameter)

    def before_assignment(self, parameter: Tensor, gradient: Optional[Tensor]) -> None:
        """Prepares for `parameter.grad = gradient`."""
        if parameter not in self._names or not self._is_watching():
            return
        if gradient is None:
            self._before_discarding(parameter)
            self._handed_out.discard(parameter)
            return
        if parameter not in self._readable:  # otherwise it is an edit of the average
            self._before_overwrite(parameter)
            if parameter not in self._local:
                self._note_own([parameter])
        self._handed_out.add(parameter)

    def before_collective(self, group: dist.ProcessGroup) -> None:
        """Serves the other processes' reads before this one blocks in a collective of `group`."""
        # Only a collective of all processes is sure to find the others asking for the same turn.
        if self._is_watching() and group.size() == dist.get_world_size():
            self.wait_for_all()

    def wait_for_all(self) -> None:
        """Serves the other processes' reads until all of them have come to a collective or to the end of the fit."""
        self._wait_for_turn(Intent.COLLECTIVE)
        self._end_turn()

    @contextmanager
    def manual_backward(self) -> Iterator[None]:
        """Marks the backward calls within the block as those of `manual_backward`."""
        outer, self._backward_intent = self._backward_intent, Intent.MANUAL_BACKWARD
        try:
            yield
        finally:
            self._backward_intent = outer

    def run_backward(self, backward: Callable[[], Any]) -> Any:
        """Runs a backward call in its turn, and notes which gradients it has changed."""
        if not self._is_watching():
            return backward()
        intent = self._backward_intent
        if self._blocker.current:
            if intent is Intent.MANUAL_BACKWARD:
                self.saw_manual_backward = True
            intent = Intent.BLOCKED_BACKWARD
            if self._promised:  # what earlier calls owe the others could not be told apart afterwards
                self._read(self._promised)
        turn = self._wait_for_turn(intent)
        # A bare call that only some processes make may be a side calculation.
        promise = intent is Intent.MANUAL_BACKWARD or (intent is Intent.BARE_BACKWARD and turn.is_at_one_position)
        with self._noting_changes(promise):
            result = backward()
        # Nothing tells us when a kept tensor is used, so it must hold the average from now on.
        held = [parameter for parameter in self._handed_out if is_gradient_held(parameter)]
        if held:
            self._read(held)
        return result

    def average_together(self, parameters: Sequence[Tensor], action: str, overrides: Blocking) -> bool:
        """Makes these gradients equal on all processes, whatever changed them. All processes must call it.

        Args:
            parameters: Whose gradients to average.
            action: What the caller is doing, such as "steps optimizer 0". All processes must give the same.
            overrides: The strongest block whose gradients are averaged all the same.

        Returns:
            False if blocked backward calls keep all of them local.
        """
        if not parameters:
            return True
        self._make_due([p for p in parameters if p in self._local and self._local[p] <= overrides])
        turn = self._wait_for_turn(Intent.STEP, parameters, action)
        shared = parameters
        with self._suspended():
            if turn.has_local:
                local, unaveraged = self._gather_names(self._local, self._unaveraged)
                withheld = local - unaveraged
                shared = [p for p in parameters if self._names.get(p) not in withheld]
            if shared and (turn.has_unaveraged or self._differ_between_processes(shared)):
                self._average(shared)
        self._allow_reading(parameters)
        return turn.has_unaveraged or not turn.has_local

    def _is_watching(self) -> bool:
        """Tells whether the caller takes part in the turns. Other threads and forked loader workers do not."""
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
        """Notes which gradients the block changes. With `promise`, even a lone reader gets their average."""
        before = [(p, gradient_of(p), version_of(gradient_of(p))) for p in self._names]
        try:
            with self._suspended():  # as in DDP, hooks within the backward pass see this process's own gradients
                yield
        finally:
            changed = [p for p, old, version in before if gradient_of(p) is not old or version_of(old) != version]
            self._note_own(changed)
            if promise:
                self._promised.update(changed)
            self._end_turn()

    def _note_own(self, parameters: Sequence[Tensor]) -> None:
        """Notes that this process has put something of its own into these gradients."""
        block = self._blocker.current
        if block:
            self._local.update(dict.fromkeys(parameters, block))
            self._unaveraged.difference_update(parameters)
        else:
            self._unaveraged.update(parameters)
            self._forget_local(parameters)

    def _make_due(self, local: Sequence[Tensor]) -> None:
        """Makes local gradients due for averaging."""
        self._forget_local(local)
        self._unaveraged.update(local)
        self._promised.update(local)

    def _forget_local(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            self._local.pop(parameter, None)

    def _refresh_names(self) -> None:
        self._names = {parameter: name for name, parameter in self._replicas.named_parameters().items()}

    def _end_turn(self) -> None:
        self._readable.clear()
        self._overwritable.clear()

    def _allow_reading(self, parameters: Iterable[Tensor]) -> None:
        """Lets this process read the gradients without another turn, for as long as it stays at its position."""
        position = self._position()
        if position != self._readable_at:
            self._readable.clear()
        self._readable_at = position
        self._readable.update(parameters)

    def _read(self, parameters: Iterable[Tensor]) -> None:
        """Waits for a turn to read, in which the gradients of these parameters' optimizers are averaged."""
        self._wait_for_turn(Intent.READ, self._with_same_optimizer(parameters))

    def _before_overwrite(self, parameter: Tensor) -> None:
        """Waits until no other process can still want the gradient that is about to be overwritten."""
        if parameter not in self._readable and parameter not in self._overwritable:
            self._wait_for_turn(Intent.OVERWRITE)
            self._overwritable.update(self._with_same_optimizer([parameter]))
        self._overwritable.add(parameter)
        self._readable.discard(parameter)
        self._promised.discard(parameter)

    def _before_discarding(self, parameter: Tensor) -> None:
        self._before_overwrite(parameter)
        self._unaveraged.discard(parameter)
        self._local.pop(parameter, None)

    def _with_same_optimizer(self, parameters: Iterable[Tensor]) -> List[Tensor]:
        """Returns the parameters and all that share an optimizer with them. Those without one form one more group.

        Gradients travel by optimizer, so clipping a generator does not send the discriminator's.
        """
        given = set(parameters)
        groups = [set(parameters_of(optimizer)) for optimizer in self._optimizers()]
        groups.append(set(self._names).difference(*groups))
        companions = set().union(*(group for group in groups if not group.isdisjoint(given)))
        return [parameter for parameter in self._names if parameter in companions]

    def _position(self) -> Position:
        """Returns how far this process has come. The first number is odd within a batch, and even between two."""
        if self._batch_frame is None:
            return (2 * self.batches_done,)
        return (2 * self.batches_done + 1, *position_below(self._batch_frame))

    def _request(self, intent: Intent, position: Position, parameters: Sequence[Tensor], action: str) -> Request:
        """Returns what this process tells the others when it asks for a turn."""
        if intent is not Intent.STEP:
            return Request(intent, position, bool(self._unaveraged))
        has_unaveraged = not self._unaveraged.isdisjoint(parameters)
        has_local = not self._local.keys().isdisjoint(parameters)
        subject = " ".join([action, *(self._names.get(parameter, "") for parameter in parameters)])
        return Request(intent, position, has_unaveraged, has_local, zlib.crc32(subject.encode()))

    def _wait_for_turn(self, intent: Intent, parameters: Sequence[Tensor] = (), action: str = "") -> Turn:
        """Takes part in the others' turns until this process has its own, and returns that one."""
        position = self._position()
        with self._suspended():
            while True:
                turn = self._next_turn(self._request(intent, position, parameters, action), action)
                is_mine = dist.get_rank() in turn.ranks
                if turn.intent in BACKWARD:
                    self._end_turn()
                if turn.intent is Intent.MANUAL_BACKWARD:
                    self.saw_manual_backward = True
                    self._make_due(list(self._local))  # DDP would now average the whole model
                elif turn.intent is Intent.READ:
                    self._serve_readers(turn, parameters if is_mine else ())
                if is_mine:
                    return turn

    def _next_turn(self, request: Request, action: str) -> Turn:
        """Returns the next turn of any process, or raises an error if the processes have parted ways."""
        if self._failure is None:
            try:
                turn = self._channel.next_turn(request)
            except RuntimeError as error:
                self._failure = error
                raise
            if not have_parted(turn.requests):
                return turn
            self._failure = self._parting_error(action or _ACTIONS[request.intent])
        raise self._failure

    def _parting_error(self, action: str) -> RuntimeError:
        """Returns the error that says where each process is. All have seen the same requests, so all call this."""
        if self._batch_frame is None:
            when = f"after batch {self.batches_done}"
        else:
            when = f"in batch {self.batches_done + 1}"
        places = gather(f"{when} of the fit, {action}, at\n    {describe_users_line()}")
        lines = "".join(f"\n  Rank {rank}, {place}" for rank, place in enumerate(places))
        return RuntimeError(
            f"The processes do not step the same optimizers:{lines}\nA step averages the gradients, so all must make"
            " it, and likewise `clip_gradients` and `reduce_gradients`. Decide by a value that they share, such as"
            " `self.trainer.strategy.reduce(loss.detach().clone())`."
        )

    def _serve_readers(self, turn: Turn, reading: Sequence[Tensor]) -> None:
        """Averages the gradients that any process reads in this turn. `reading` are those that this one reads."""
        left: Set[str] = set()
        if turn.has_unaveraged:
            wanted, unaveraged, promised = self._gather_names(reading, self._unaveraged, self._promised)
            due = wanted & (unaveraged if turn.is_unanimous else promised)
            self._average([parameter for parameter, name in self._names.items() if name in due])
            left = unaveraged - due
        # What is left is asked for again at each read, since the others may come to read it too.
        self._allow_reading(parameter for parameter in reading if self._names[parameter] not in left)

    def _gather_names(self, *groups: Iterable[Tensor]) -> List[Set[str]]:
        """Returns for each group the names of the parameters that any process has in it."""
        own = [{self._names[p] for p in group if p in self._names} for group in groups]
        return [set().union(*names) for names in zip(*gather(own))]

    def _differ_between_processes(self, parameters: Sequence[Tensor]) -> bool:
        """Tells whether the gradients differ, by checksums. An edit through `.data` leaves no other trace."""
        first, *others = gather(checksums_of_gradients(parameters))
        return any(other != first for other in others)

    def _average(self, parameters: Sequence[Tensor]) -> None:
        with torch.inference_mode(False):  # a process may serve a reader from within validation
            self._replicas.average_gradients(parameters)
        self._unaveraged.difference_update(parameters)
        self._promised.difference_update(parameters)
        self._forget_local(parameters)
