"""A training executor that several processes share. Whatever would run on the device first asks the lockstep."""

import zlib
from typing import Any, Callable, List, Set

from .lockstep import NO_EXECUTOR, READS, Action, Lockstep, Request
from .program import UncompiledExecutor


def share(uncompiled: UncompiledExecutor, lockstep: Lockstep) -> None:
    """Wraps a training executor and its optimizer, so that both ask the lockstep before they use the device."""
    assert uncompiled.twin is not None
    uncompiled.executor = SharedExecutor(uncompiled.executor, uncompiled.twin.optimizer, lockstep)
    uncompiled.twin.optimizer = _SharedOptimizer(uncompiled.twin.optimizer, uncompiled.executor)


def _digest(value: Any) -> int:
    return zlib.crc32(repr(value).encode())


class SharedExecutor:
    """Stands in for a training executor whose options span several processes."""

    def __init__(self, executor: Any, optimizer: Any, lockstep: Lockstep) -> None:
        self._executor, self._optimizer, self._lockstep = executor, optimizer, lockstep
        self._number = NO_EXECUTOR  # its position among the lockstep's executors, once it is compiled
        self._hyperparameters = self._current_hyperparameters()
        #: The reads that would run on the device. It is the same in all processes, and PopTorch caches the others.
        self.unread: Set[Action] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_executor"), name)

    def read(self, *actions: Action) -> None:
        """Makes these reads together with the other processes, except those whose results PopTorch still has."""
        for action in actions:
            if self._number != NO_EXECUTOR:
                self._lockstep.request(Request(action, self._number))

    def write(self, action: Action, act: Callable[[], Any], digest: int = 0) -> None:
        """Calls ``act`` together with the other processes. ``digest`` stands for what must be equal in all."""
        self._lockstep.request(Request(action, self._number, digest), lambda: self._write(action, act))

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
        if action in READS:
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
            self.unread = set(READS)
            try:
                return self._executor(*inputs)
            except BaseException as error:  # the others may still be in the step
                self._lockstep.end(f"its last step has failed ({error!r})")
                raise

        return self._lockstep.request(Request(Action.STEP, self._number), step)

    def compile(self, *inputs: Any) -> None:
        lockstep = self._lockstep
        if not lockstep.is_compiling:  # one process may need more traces than another
            shapes = _digest([(tensor.shape, tensor.dtype) for tensor in inputs])
            wish = Request(Action.COMPILE, len(lockstep.executors), shapes)
            lockstep.request(wish, lambda: setattr(lockstep, "is_compiling", True))
        self._executor.compile(*inputs)
        self._number = len(lockstep.executors)
        self.unread = {Action.READ_OPTIMIZER_STATE} if self._executor.isAttachedToDevice() else set()
        lockstep.executors.append(self)
        lockstep.is_compiling = False

    def attachToDevice(self) -> None:
        self.write(Action.ATTACH, self._executor.attachToDevice)

    def detachFromDevice(self) -> None:
        self.read(*READS)
        self._executor.detachFromDevice()

    def destroy(self) -> None:
        self.read(*READS)
        self._executor.destroy()

    def copyWeightsToHost(self) -> None:
        self.read(Action.READ_WEIGHTS)

    def copyWeightsToDevice(self) -> None:
        self.write(Action.WRITE_WEIGHTS, self._executor.copyWeightsToDevice)

    def setOptimizer(self, optimizer: Any) -> None:
        """Sends the hyperparameters if they have changed. ``optimizer`` is the one that the executor was made with."""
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
    """Stands in for the optimizer of a ``SharedExecutor``, whose state is on the device."""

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
