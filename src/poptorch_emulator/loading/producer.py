"""The loading process: it iterates the dataset and fills the ring."""

import multiprocessing
import os
import pickle
import signal
import threading
import time
from contextlib import suppress
from itertools import chain, count
from multiprocessing.connection import Connection, wait
from typing import Any, Callable, Iterable, List, Optional

import torch

from ..log import logger
from .messages import Demand, Exhausted, Failed, Filled, Settings
from .ring import Ring

GRACE_SECONDS = 2.0


class _Abandoned(Exception):
    """The caller wants no more of this epoch."""


def produce(dataset: Any, settings: Settings, connection: Connection, start_method: Optional[str]) -> None:
    """The process's entry point. It returns only when told to stop, or when the caller has died."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the caller decides what it means
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a fork inherits the caller's handler
    # torch's workers start as they would in the caller. Under a fork server they would not notice this process die.
    multiprocessing.set_start_method(start_method, force=True)
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    logger.debug("AsynchronousDataAccessor worker process: %d", os.getpid())
    caller = _Caller(connection)
    try:
        dataset = pickle.loads(dataset) if isinstance(dataset, bytes) else dataset
        _Producer(dataset, settings, caller).run()
    except _Abandoned:
        pass
    except Exception as error:
        if not caller.demand.stop:
            logger.exception("The asynchronous loader failed.")
            caller.send(Failed(f"{type(error).__name__}: {error}"))
            # The caller fetches the ring's memory from this process, and may not have done so yet.
            caller.wait_until(lambda demand: demand.stop)
    finally:
        persistent_workers: Any = getattr(dataset, "_iterator", None)
        if hasattr(persistent_workers, "_shutdown_workers"):
            persistent_workers._shutdown_workers()


class _Caller:
    """Follows the caller on a thread, so that the process can be stopped even while the dataset blocks."""

    def __init__(self, connection: Connection) -> None:
        self.demand = Demand()
        self._connection = connection
        self._changed = threading.Condition()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: Any) -> None:
        with suppress(ConnectionError):
            self._connection.send(message)

    def wait_until(self, ready: Callable[[Demand], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: ready(self.demand))

    def _listen(self) -> None:
        while not self.demand.stop:
            demand = self._receive()
            with self._changed:
                self.demand = demand
                self._changed.notify()
        time.sleep(GRACE_SECONDS)
        for worker in multiprocessing.active_children():
            worker.kill()
            worker.join()
        os._exit(0)

    def _receive(self) -> Demand:
        parent: Any = multiprocessing.parent_process()
        with suppress(EOFError, ConnectionError):
            if parent.sentinel not in wait([self._connection, parent.sentinel]):
                return self._connection.recv()
        return Demand(stop=True)


class _Producer:
    def __init__(self, dataset: Iterable[Any], settings: Settings, caller: _Caller) -> None:
        self._dataset = dataset
        self._settings = settings
        self._caller = caller
        self._epoch = 0
        self._published = 0
        self._rows = 0  # of the slot being filled, when rebatching
        self._batches = iter(dataset)
        first = next(self._batches, None)
        if first is None:
            raise ValueError("The Dataset is empty, or smaller than one batch. Add data or use a smaller batch.")
        self._batches = chain([first], self._batches)
        self._ring = Ring(first, settings.buffer_size, settings.rebatched_size)

    def run(self) -> None:
        self._caller.send(self._ring)
        lead = int(self._settings.load_indefinitely)
        for self._epoch in count():
            if self._epoch > 0:
                self._wait_until(lambda demand: demand.epoch + lead >= self._epoch)
                self._batches = iter(self._dataset)
            with suppress(_Abandoned):
                self._load_epoch()
            self._batches = iter(())  # ends the epoch's workers now, not when the next epoch begins

    def _load_epoch(self) -> None:
        self._rows = 0
        for batch in self._batches:
            tensors = self._ring.unpack(batch)
            if self._settings.rebatched_size is None:
                self._ring.write(self._free_slot(), tensors)
                self._publish(None)
            else:
                self._rebatch(tensors, self._settings.rebatched_size)
            self._wait_until(lambda demand: demand.epoch >= 0 or self._settings.early_preload)
        if self._rows and self._settings.keep_tail:
            self._publish(slice(self._rows))
        self._caller.send(Exhausted(self._epoch))

    def _rebatch(self, tensors: List[torch.Tensor], size: int) -> None:
        while any(len(tensor) for tensor in tensors):
            taken = min(max(map(len, tensors)), size - self._rows)
            rows = slice(self._rows, self._rows + taken)
            self._ring.write(self._free_slot(), [tensor[:taken] for tensor in tensors], rows)
            tensors = [tensor[taken:] for tensor in tensors]
            self._rows = rows.stop % size
            if self._rows == 0:
                self._publish(None)

    def _free_slot(self) -> int:
        self._wait_until(lambda demand: self._published - demand.released < self._ring.slots)
        return self._published % self._ring.slots

    def _publish(self, rows: Optional[slice]) -> None:
        self._caller.send(Filled(self._epoch, self._published % self._ring.slots, rows))
        self._published += 1

    def _wait_until(self, ready: Callable[[Demand], bool]) -> None:
        self._caller.wait_until(lambda demand: self._is_abandoned(demand) or ready(demand))
        if self._is_abandoned(self._caller.demand):
            raise _Abandoned

    def _is_abandoned(self, demand: Demand) -> bool:
        return demand.stop or demand.epoch > self._epoch
