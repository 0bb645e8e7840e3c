"""Interleaved rounds, and the clocks that they read."""

import time
from contextlib import contextmanager
from typing import Any, Callable, Dict, Iterator, List, Mapping, NamedTuple, Sequence, TypeVar
from unittest import mock

import poptorch

T = TypeVar("T")


def interleave(contestants: Mapping[str, Callable[[], T]], rounds: int) -> Dict[str, List[T]]:
    """Runs each contestant once a round. The order turns round every time, so that drift favours nobody."""
    values: Dict[str, List[T]] = {name: [] for name in contestants}
    order = list(contestants)
    for _ in range(rounds):
        for name in order:
            values[name].append(contestants[name]())
        order.reverse()
    return values


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> List[float]:
    return [above / below for above, below in zip(numerators, denominators)]


def cpu_seconds(function: Callable[..., Any], *args: Any) -> float:
    started = time.process_time()
    function(*args)
    return time.process_time() - started


class Schedule(NamedTuple):
    rounds: int
    timed_steps: int
    #: Steps before each round that are not timed: they compile, or refill the caches after another's turn.
    warm_up_steps: int

    @property
    def steps(self) -> int:
        return 1 + self.rounds * (self.warm_up_steps + self.timed_steps)


class HostClock:
    """Times a loop from the end of each device call to the start of the next, and reports each round's mean.

    It needs no callback, which would add to what it measures.
    """

    def __init__(self, schedule: Schedule, report: Callable[[float], None]) -> None:
        self._schedule, self._report = schedule, report
        self._gaps: List[float] = []
        self._left_device = None

    def enter_device(self) -> None:
        now = time.process_time()
        if self._left_device is not None:
            self._gaps.append(now - self._left_device)
        if len(self._gaps) == self._schedule.warm_up_steps + self._schedule.timed_steps:
            self._report(sum(self._gaps[self._schedule.warm_up_steps :]) / self._schedule.timed_steps)
            self._gaps.clear()

    def leave_device(self) -> None:
        self._left_device = time.process_time()

    @contextmanager
    def watching_executors(self) -> Iterator[None]:
        call = poptorch.PoplarExecutor.__call__

        def timed_call(*args: Any, **kwargs: Any) -> Any:
            self.enter_device()
            outputs = call(*args, **kwargs)
            self.leave_device()
            return outputs

        with mock.patch.object(poptorch.PoplarExecutor, "__call__", timed_call):
            yield
