"""Makes all processes use a training executor together: each of its device programs waits for all of them.

Before a device program, the processes say in a round what they want. A read is granted at once, since a hook may make
it in one process while the others wait for that hook: a thread answers for a process that is busy elsewhere. All else
leads up to a step, so it waits until every process wants something.
"""

import threading
import time
import zlib
from contextlib import suppress
from enum import IntEnum
from typing import Any, Callable, List, NamedTuple, Optional, Set

import torch

from ..utilities.exceptions import MisconfigurationException
from .processes import Processes

_SECONDS_BETWEEN_ROUNDS = 0.02
_NO_EXECUTOR = -1


class Action(IntEnum):
    """What a process wants. Of the wishes in a round, the first in this order is granted."""

    LEAVE = 0
    READ_WEIGHTS = 1
    READ_OPTIMIZER_STATE = 2
    READ_RANDOM_STATE = 3
    NOTHING = 4
    FINISH_COMPILING = 5
    COMPILE = 6
    ATTACH = 7
    WRITE_WEIGHTS = 8
    WRITE_HYPERPARAMETERS = 9
    WRITE_OPTIMIZER_STATE = 10
    WRITE_RANDOM_STATE = 11
    SHARE_A_NUMBER = 12
    STEP = 13


_READS = (Action.READ_WEIGHTS, Action.READ_OPTIMIZER_STATE, Action.READ_RANDOM_STATE)
_ONLY_TOGETHER = (Action.COMPILE, Action.WRITE_HYPERPARAMETERS)


class Wish(NamedTuple):
    action: Action
    executor: int = _NO_EXECUTOR  #: its number, in the order of compiling
    digest: int = 0  #: of what has to be the same in all processes


class Lockstep:
    """The rounds of one ``fit``."""

    def __init__(self, processes: Processes) -> None:
        self._processes, self._channel = processes, processes.side_channel()
        self._lock, self._has_ended = threading.RLock(), threading.Event()
        self._why_ended = "the run has ended"
        self._thread = threading.Thread(target=self._answer, name="ipu-lockstep", daemon=True)
        self.executors: List[SharedExecutor] = []
        self.is_compiling = False
        self._shared_number = 0

    def __enter__(self) -> "Lockstep":
        self._thread.start()
        return self

    def __exit__(self, *exception: Any) -> None:
        with self._lock, suppress(RuntimeError):  # a process that has died need not be told
            if not self._has_ended.is_set():
                self._round(Wish(Action.LEAVE))
        self._thread.join()

    def share(self, program: Any) -> None:
        """Puts the program's executor and optimizer behind the rounds."""
        program.executor = SharedExecutor(program.executor, program.twin.optimizer, self)
        program.twin.optimizer = _SharedOptimizer(program.twin.optimizer, program.executor)

    def _answer(self) -> None:
        with suppress(Exception):  # it has ended the rounds, and the next request reports it
            while not self._has_ended.wait(_SECONDS_BETWEEN_ROUNDS):
                with self._lock:
                    if not self._has_ended.is_set():
                        self._round(Wish(Action.FINISH_COMPILING if self.is_compiling else Action.NOTHING))

    def request(self, wish: Wish, act: Optional[Callable[[], Any]] = None) -> Any:
        """Calls ``act`` once the others do the same. A read needs none."""
        deadline = time.monotonic() + self._processes.timeout.total_seconds()
        with self._lock:
            while not (act is None and wish.action not in self.executors[wish.executor].unread):
                if self._has_ended.is_set():
                    raise RuntimeError(f"Process {self._processes.rank} cannot {_words(wish)}: {self._why_ended}.")
                if time.monotonic() > deadline:
                    raise RuntimeError(
                        f"Process {self._processes.rank} has waited {self._processes.timeout} for the others to"
                        f" {_words(wish)}. Give all the same number of steps, or raise `IPUStrategy(timeout=...)`."
                    )
                if self._round(wish) and act is not None:
                    return act()
        return None

    def broadcast(self, number: int) -> int:
        """Process 0's number. A plain broadcast would wait for a process that is waiting here to write."""
        return self.request(Wish(Action.SHARE_A_NUMBER, digest=number), lambda: self._shared_number)

    def end(self, reason: str) -> None:
        self._why_ended = reason
        self._has_ended.set()

    def _round(self, own: Wish) -> bool:
        """Tells whether this process's wish is granted. Otherwise it takes part in the one that is."""
        try:
            sent = torch.tensor(own, dtype=torch.int64, device="cpu")
            received = self._channel.all_gather([torch.empty_like(sent) for _ in range(self._processes.count)], sent)
            wishes = [Wish(Action(action), *rest) for action, *rest in (each.tolist() for each in received)]
            return self._grant(own, wishes)
        except MisconfigurationException:  # all raise it in the same round, and can still read what they have trained
            raise
        except BaseException as error:
            self.end(f"the exchange with the other processes has failed ({error!r})")
            raise

    def _grant(self, own: Wish, wishes: List[Wish]) -> bool:
        first = min(wishes)
        if first.action is Action.LEAVE:
            self.end(f"process {wishes.index(first)} has ended its run")
            return False
        if first.action is Action.NOTHING or any(wish.action is Action.FINISH_COMPILING for wish in wishes):
            return False
        if first.action is Action.SHARE_A_NUMBER:
            self._shared_number = wishes[0].digest
            return own.action is first.action
        if first.action not in _READS:
            _check_agreement(first, wishes)
            if first.action is Action.WRITE_RANDOM_STATE and len(set(wishes)) > 1:  # some write back what they have
                self.executors[first.executor].take_part(Action.READ_RANDOM_STATE)
            if own == first:
                return True
        self.executors[first.executor].take_part(first.action)
        return False


def _words(wish: Wish) -> str:
    return wish.action.name.lower().replace("_", " ")


def _check_agreement(first: Wish, wishes: List[Wish]) -> None:
    needs_all = first.action in _ONLY_TOGETHER
    executors = (first.executor, _NO_EXECUTOR)
    other = next((wish for wish in wishes if wish.executor not in executors or (needs_all and wish != first)), None)
    if other is None:
        return
    pair = "Processes {} and {}".format(*sorted(map(wishes.index, (first, other))))
    if first.action is Action.WRITE_HYPERPARAMETERS and other.executor in executors:
        raise MisconfigurationException(
            f"{pair} have different optimizer settings, so their weights would drift apart. Change the learning rate"
            " in all processes alike, and log a scheduler's monitored value with `sync_dist=True`."
        )
    raise MisconfigurationException(
        f"{pair} need different programs for this `training_step`, but their IPUs run it as one. Give the batches of a"
        " step one shape in all processes, and change what the step reads in all of them alike."
    )


def _digest(value: Any) -> int:
    return zlib.crc32(repr(value).encode())


class SharedExecutor:
    """Stands in for a training executor whose options span several processes."""

    def __init__(self, executor: Any, optimizer: Any, lockstep: Lockstep) -> None:
        self._executor, self._optimizer, self._lockstep = executor, optimizer, lockstep
        self._number = _NO_EXECUTOR
        self._hyperparameters = self._current_hyperparameters()
        #: The reads that would run on the device. It is the same in all processes, and PopTorch caches the others.
        self.unread: Set[Action] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_executor"), name)

    def read(self, *actions: Action) -> None:
        for action in actions:
            if self._number != _NO_EXECUTOR:
                self._lockstep.request(Wish(action, self._number))

    def write(self, action: Action, act: Callable[[], Any], digest: int = 0) -> None:
        self._lockstep.request(Wish(action, self._number, digest), lambda: self._write(action, act))

    def _write(self, action: Action, act: Callable[[], Any]) -> None:
        act()
        if action is Action.WRITE_WEIGHTS:
            self.unread.discard(Action.READ_WEIGHTS)
        if action is Action.WRITE_RANDOM_STATE:
            self.unread.discard(Action.READ_RANDOM_STATE)
        if action is Action.ATTACH:
            self.unread.add(Action.READ_OPTIMIZER_STATE)

    def take_part(self, action: Action) -> None:
        """Does what another process wants, with this process's own values."""
        executor = self._executor
        if action in _READS:
            self._read(action)
        elif action is Action.ATTACH:
            executor.detachFromDevice()
            self._write(action, executor.attachToDevice)
        elif action is Action.WRITE_WEIGHTS:
            self._write(action, executor.copyWeightsToDevice)
        elif action is Action.WRITE_OPTIMIZER_STATE:
            self.load_optimizer_state(self._optimizer.state_dict())
        else:
            executor.rng_state = executor.rng_state

    def _read(self, action: Action) -> None:
        if action is Action.READ_WEIGHTS:
            self._executor.copyWeightsToHost()
        elif action is Action.READ_OPTIMIZER_STATE:
            self._optimizer.state_dict()
        else:
            _ = self._executor.rng_state
        self.unread.discard(action)

    def load_optimizer_state(self, state: Any) -> None:
        self._optimizer.load_state_dict(state)
        self._executor.setOptimizer(self._optimizer)  # sends it now, and not with some later call

    def _current_hyperparameters(self) -> int:
        return _digest([sorted({**group, "params": None}.items()) for group in self._optimizer.param_groups])

    # PopTorch's methods

    def __call__(self, *inputs: Any) -> Any:
        def step() -> Any:
            self.unread = set(_READS)
            try:
                return self._executor(*inputs)
            except BaseException as error:  # the others may still be in the step
                self._lockstep.end(f"its last step has failed ({error!r})")
                raise

        return self._lockstep.request(Wish(Action.STEP, self._number), step)

    def compile(self, *inputs: Any) -> None:
        lockstep = self._lockstep
        if not lockstep.is_compiling:  # one process may need more traces than another
            shapes = _digest([(tensor.shape, tensor.dtype) for tensor in inputs])
            wish = Wish(Action.COMPILE, len(lockstep.executors), shapes)
            lockstep.request(wish, lambda: setattr(lockstep, "is_compiling", True))
        self._executor.compile(*inputs)
        self._number = len(lockstep.executors)
        self.unread = {Action.READ_OPTIMIZER_STATE} if self._executor.isAttachedToDevice() else set()
        lockstep.executors.append(self)
        lockstep.is_compiling = False

    def attachToDevice(self) -> None:
        self.write(Action.ATTACH, self._executor.attachToDevice)

    def detachFromDevice(self) -> None:
        self.read(*_READS)
        self._executor.detachFromDevice()

    def destroy(self) -> None:
        self.read(*_READS)
        self._executor.destroy()

    def copyWeightsToHost(self) -> None:
        self.read(Action.READ_WEIGHTS)

    def copyWeightsToDevice(self) -> None:
        self.write(Action.WRITE_WEIGHTS, self._executor.copyWeightsToDevice)

    def setOptimizer(self, optimizer: Any) -> None:
        """``optimizer`` is the one that the executor was made with."""
        current = self._current_hyperparameters()
        if current != self._hyperparameters:
            self.write(Action.WRITE_HYPERPARAMETERS, lambda: self._executor.setOptimizer(self._optimizer), current)
            self._hyperparameters = current

    @property
    def rng_state(self) -> List[int]:
        self.read(Action.READ_RANDOM_STATE)
        return self._executor.rng_state

    @rng_state.setter
    def rng_state(self, state: List[int]) -> None:
        self.write(Action.WRITE_RANDOM_STATE, lambda: setattr(self._executor, "rng_state", state))


class _SharedOptimizer:
    """Stands in for that executor's optimizer, whose state is on the device."""

    def __init__(self, optimizer: Any, executor: SharedExecutor) -> None:
        self._optimizer, self._executor = optimizer, executor

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_optimizer"), name)

    def state_dict(self) -> Any:
        self._executor.read(Action.READ_OPTIMIZER_STATE)
        return self._optimizer.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._executor.read(Action.READ_WEIGHTS, Action.READ_OPTIMIZER_STATE)  # PopTorch writes both
        self._executor.write(Action.WRITE_OPTIMIZER_STATE, lambda: self._executor.load_optimizer_state(state))
