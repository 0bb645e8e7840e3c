"""Makes all processes use a training executor together: each of its device programs waits for all of them.

Before a device program, the processes say in a round what they want. A read is granted at once, since a hook may make
it in one process while the others wait for that hook: a thread answers for a process that is busy elsewhere. All else
leads up to a step, so it waits until every process wants something.
"""

import threading
import time
from contextlib import suppress
from enum import IntEnum
from typing import Any, Callable, List, NamedTuple, Optional

import torch

from ...utilities.exceptions import MisconfigurationException
from ..base.processes import Processes

_SECONDS_BETWEEN_ROUNDS = 0.02
NO_EXECUTOR = -1


class Action(IntEnum):
    """What a process wants. Of the requests in a round, the first in this order is granted."""

    LEAVE = 0
    READ_WEIGHTS = 1
    READ_OPTIMIZER_STATE = 2
    READ_RANDOM_STATE = 3
    NOTHING = 4
    FINISH_COMPILING = 5
    COMPILE = 6
    SHOW_SYNCED_LOGS = 7
    ATTACH = 8
    WRITE_WEIGHTS = 9
    WRITE_HYPERPARAMETERS = 10
    WRITE_OPTIMIZER_STATE = 11
    WRITE_RANDOM_STATE = 12
    SHARE_A_NUMBER = 13
    STEP = 14


READS = (Action.READ_WEIGHTS, Action.READ_OPTIMIZER_STATE, Action.READ_RANDOM_STATE)
_ONLY_TOGETHER = (Action.COMPILE, Action.SHOW_SYNCED_LOGS, Action.WRITE_HYPERPARAMETERS)


class Request(NamedTuple):
    """What one process says in a round. Requests sort by their action, and the least is granted."""

    action: Action
    executor: int = NO_EXECUTOR  #: its number, in the order of compiling
    digest: int = 0  #: of what has to be the same in all processes


class Lockstep:
    """Holds the rounds of one ``fit``, in which the processes agree on the next device program.

    It is a context manager. Within it, a thread takes part in the rounds whenever the main thread does not.
    """

    def __init__(self, processes: Processes) -> None:
        self._processes, self._channel = processes, processes.side_channel()
        self._lock, self._has_ended = threading.RLock(), threading.Event()
        self._why_ended = "the run has ended"
        self._thread = threading.Thread(target=self._answer, name="ipu-lockstep", daemon=True)
        self.executors: List[Any] = []  #: each `SharedExecutor` that has been compiled
        self.is_compiling = False  #: while it is set, no process is granted anything
        self._shared_number = 0

    def __enter__(self) -> "Lockstep":
        self._thread.start()
        return self

    def __exit__(self, *exception: Any) -> None:
        with self._lock, suppress(RuntimeError):  # a process that has died need not be told
            if not self._has_ended.is_set():
                self._round(Request(Action.LEAVE))
        self._thread.join()

    def _answer(self) -> None:
        """Takes part in the rounds on behalf of a main thread that is busy elsewhere."""
        with suppress(Exception):  # it has ended the rounds, and the next request reports it
            while not self._has_ended.wait(_SECONDS_BETWEEN_ROUNDS):
                with self._lock:
                    if not self._has_ended.is_set():
                        self._round(Request(Action.FINISH_COMPILING if self.is_compiling else Action.NOTHING))

    def request(self, request: Request, act: Optional[Callable[[], Any]] = None) -> Any:
        """Calls ``act`` once the other processes are ready for the same, and returns its result.

        A read has no ``act``: the round that grants it also makes it.
        """
        deadline = time.monotonic() + self._processes.timeout.total_seconds()
        with self._lock:
            while act is not None or request.action in self.executors[request.executor].unread:
                if self._has_ended.is_set():
                    raise RuntimeError(f"Process {self._processes.rank} cannot {_words(request)}: {self._why_ended}.")
                if time.monotonic() > deadline:
                    raise RuntimeError(
                        f"Process {self._processes.rank} has waited {self._processes.timeout} for the others to"
                        f" {_words(request)}. Give all the same number of steps, or raise `IPUStrategy(timeout=...)`."
                    )
                if self._round(request) and act is not None:
                    return act()
        return None

    def broadcast(self, number: int) -> int:
        """Returns process 0's number. A plain broadcast would wait for a process that is waiting here to write."""
        return self.request(Request(Action.SHARE_A_NUMBER, digest=number), lambda: self._shared_number)

    def meet_to_show_logs(self) -> None:
        """Waits for the others to read their waiting ``sync_dist`` logs too, and fails if one goes on without that."""
        self.request(Request(Action.SHOW_SYNCED_LOGS), lambda: None)

    def end(self, reason: str) -> None:
        """Ends the rounds in this process. Any later request fails with this reason."""
        self._why_ended = reason
        self._has_ended.set()

    def _round(self, own: Request) -> bool:
        """Holds one round, and tells whether ``own`` is granted. If another is, this process takes part in that."""
        try:
            sent = torch.tensor(own, dtype=torch.int64, device="cpu")
            received = self._channel.all_gather([torch.empty_like(sent) for _ in range(self._processes.count)], sent)
            requests = [Request(Action(action), *rest) for action, *rest in (each.tolist() for each in received)]
            return self._grant(own, requests)
        except MisconfigurationException:  # all raise it in the same round, and can still read what they have trained
            raise
        except BaseException as error:
            self.end(f"the exchange with the other processes has failed ({error!r})")
            raise

    def _grant(self, own: Request, requests: List[Request]) -> bool:
        first = min(requests)
        if first.action is Action.LEAVE:
            self.end(f"process {requests.index(first)} has ended its run")
            return False
        if first.action is Action.NOTHING or any(request.action is Action.FINISH_COMPILING for request in requests):
            return False
        if first.action is Action.SHARE_A_NUMBER:
            self._shared_number = requests[0].digest
            return own.action is first.action
        if first.action not in READS:
            _check_agreement(first, requests)
            if first.action is Action.WRITE_RANDOM_STATE and len(set(requests)) > 1:  # some write back what they have
                self.executors[first.executor].take_part(Action.READ_RANDOM_STATE)
            if own == first:
                return True
        self.executors[first.executor].take_part(first.action)
        return False


def _words(request: Request) -> str:
    return request.action.name.lower().replace("_", " ")


def _check_agreement(first: Request, requests: List[Request]) -> None:
    """Refuses a round in which the processes want different executors, or differ in what all must do alike."""
    needs_all = first.action in _ONLY_TOGETHER
    executors = (first.executor, NO_EXECUTOR)
    other = next(
        (request for request in requests if request.executor not in executors or (needs_all and request != first)), None
    )
    if other is None:
        return
    pair = "Processes {} and {}".format(*sorted(map(requests.index, (first, other))))
    if Action.SHOW_SYNCED_LOGS in (first.action, other.action):
        raise MisconfigurationException(
            f"{pair} disagree: only one reads the Trainer's metrics between two batches that the IPUs run together."
            " Values logged with `sync_dist=True` are then still waiting, and take all processes. Read the metrics in"
            " all of them, or only after a batch that ends an update."
        )
    if first.action is Action.WRITE_HYPERPARAMETERS and other.executor in executors:
        raise MisconfigurationException(
            f"{pair} have different optimizer settings, so their weights would drift apart. Change the learning rate"
            " in all processes alike, and log a scheduler's monitored value with `sync_dist=True`."
        )
    raise MisconfigurationException(
        f"{pair} need different programs for this `training_step`, but their IPUs run it as one. Give the batches of a"
        " step one shape in all processes, and change what the step reads in all of them alike. With several"
        " device iterations, a hook that uses a result or a weight must also do so in all of them."
    )
