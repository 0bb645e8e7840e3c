"""The caller's side of the loading process: it starts the process, reads its batches and ends it."""

import pickle
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any

import torch.multiprocessing

from ..enums import SharingStrategy
from ..errors import createPoptorchError
from .messages import Demand, Exhausted, Failed, Settings
from .producer import GRACE_SECONDS, produce

_START_METHODS = {SharingStrategy.Fork: "fork", SharingStrategy.ForkServer: "forkserver"}


class Consumer:
    """One cursor over the batches. The process ends on ``close()``, with this object, or with the interpreter."""

    def __init__(self, dataset: Any, settings: Settings, sharing_strategy: SharingStrategy) -> None:
        if sharing_strategy == SharingStrategy.FileSystem:
            dataset = pickle.dumps(dataset)  # plain pickling copies the tensors instead of sharing them
        context: Any = torch.multiprocessing.get_context(_START_METHODS.get(sharing_strategy, "spawn"))
        self._connection, far_end = context.Pipe()
        workers_start_method = torch.multiprocessing.get_start_method(allow_none=True)
        # Not a daemon, since a daemon may not start torch's workers.
        self._process = context.Process(target=produce, args=(dataset, settings, far_end, workers_start_method))
        with far_end:
            self._process.start()
        # Unlike atexit, this runs before multiprocessing waits for its children, and never in a forked copy.
        self.close = Finalize(self, _stop, (self._process, self._connection), exitpriority=10)
        self._demand = Demand()
        self._received = 0
        self._has_read = self._exhausted = False
        self._failure = ""
        self._ring = self._receive()
        if isinstance(self._ring, Failed):
            raise createPoptorchError(f"AsynchronousDataAccessor worker thread failed to start. {self._failure}")

    def rewind(self) -> None:
        """Moves on to a fresh epoch, unless this one is still untouched."""
        if self._has_read or self._demand.epoch < 0:
            self._has_read = self._exhausted = False
            self._ask(self._demand.epoch + 1)

    def next_batch(self) -> Any:
        while not self._exhausted:
            self._ask(max(self._demand.epoch, 0))
            message = self._receive()
            if isinstance(message, Failed):
                raise AssertionError(f"An error occurred in the data fetcher. {message.cause}")
            self._received += not isinstance(message, Exhausted)
            if message.epoch == self._demand.epoch:
                self._has_read = True
                self._exhausted = isinstance(message, Exhausted)
                if not self._exhausted:
                    return self._ring.read(message.slot, message.rows)
        raise StopIteration

    def _ask(self, epoch: int) -> None:
        """Also hands back every slot received so far."""
        demand = Demand(epoch, self._received)
        if demand != self._demand:
            self._demand = demand
            with suppress(OSError):  # the next read reports why the process is gone
                self._connection.send(demand)

    def _receive(self) -> Any:
        if not self._failure:
            message = self._read_or_diagnose()
            if not isinstance(message, Failed):
                return message
            self._failure = message.cause
            self.close()
        return Failed(self._failure)

    def _read_or_diagnose(self) -> Any:
        with suppress(EOFError, ConnectionError):
            if self._connection in wait([self._connection, self._process.sentinel]):
                return self._connection.recv()
        self._process.join(GRACE_SECONDS)
        return Failed(
            f"The loading process ended with exit code {self._process.exitcode}; see its output above. Unless it is"
            ' forked, it imports the main module again, so a script needs an `if __name__ == "__main__":` guard and'
            " a dataset class that can be imported."
        )


def _stop(process: BaseProcess, connection: Connection) -> None:
    with suppress(OSError), connection:
        connection.send(Demand(stop=True))
    process.join(2 * GRACE_SECONDS)
    if process.is_alive():
        process.kill()
        process.join()
