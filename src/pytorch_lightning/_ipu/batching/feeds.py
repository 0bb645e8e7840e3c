"""Gives each process its share of a loader that has indices. No process loads a sample that it does not use."""

import copy
from contextlib import suppress
from itertools import cycle, islice
from typing import Any, Callable, Iterable, Iterator, List, Optional, cast

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from ...utilities.data import sized_len
from ..base.private import forget_workers
from ..base.processes import Processes
from .randomness import global_generators_kept


def is_stateful(loader: Any) -> bool:
    """Tells whether Lightning saves the loader's position in its checkpoints."""
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def is_indexed(loader: Any) -> bool:
    """Tells whether the loader can be shared out among processes by just replacing its batch sampler."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and not is_stateful(loader)
        and sized_len(loader.batch_sampler) is not None
    )


def rounds_of(items: Iterator[Any], count: int) -> Iterator[List[Any]]:
    """Yields lists of ``count`` items, one item for each process. The last list may be shorter."""
    return iter(lambda: list(islice(items, count)), [])


def share_length(length: int, training: bool, rank: int, count: int) -> int:
    """Returns how many of a loader's ``length`` batches the process ``rank`` of ``count`` takes.

    In training all processes take each step together, so repeated batches fill the last round.
    """
    return len(range(0 if training else rank, length, count))


class _SharedOrder:
    """A batch sampler that yields process 0's order of batches in every process.

    Shares are disjoint only if all processes cut them from one order. With ``reshuffles``, each pass of Lightning's
    loop gets a new order. ``is_for_loop`` tells such a pass from one that a hook makes.
    """

    def __init__(
        self, loader: DataLoader, processes: Processes, reshuffles: bool, is_for_loop: Callable[[], bool]
    ) -> None:
        self._batch_sampler = cast(Iterable[List[int]], loader.batch_sampler)
        self._processes, self._reshuffles, self._is_for_loop = processes, reshuffles, is_for_loop
        self._order = processes.broadcast(_trial_order(loader) if reshuffles else list(self._batch_sampler))

    def __iter__(self) -> Iterator[List[int]]:
        # A hook may make its pass on one process alone, so it takes the last order and does not wait for the others.
        if self._order is None or (self._reshuffles and self._is_for_loop()):
            self._order = self._processes.broadcast(list(self._batch_sampler))
        return iter(self._order)


def _trial_order(loader: DataLoader) -> Optional[List[List[int]]]:
    """Returns one pass of a copy of the batch sampler, or ``None`` if the sampler cannot be copied.

    The user's own sampler is not touched, so it later shuffles as it would have on the CPU.
    """
    with suppress(TypeError), global_generators_kept():
        rehearsal: Any = copy.deepcopy(loader.batch_sampler, {id(loader.dataset): loader.dataset})
        return list(map(list, islice(rehearsal, len(loader))))
    return None


class Share:
    """A batch sampler that yields one process's batches out of an order that all processes have in common.

    :func:`shared_out` makes it.
    """

    def __init__(self, order: Iterable[List[int]], length: int, processes: Processes, training: bool) -> None:
        self._order, self._length, self._processes, self._training = order, length, processes, training

    def __len__(self) -> int:
        return share_length(self._length, self._training, self._processes.rank, self._processes.count)

    def __iter__(self) -> Iterator[List[int]]:
        rank = self._processes.rank
        for batches in rounds_of(iter(self._order), self._processes.count):
            if self._training:  # the processes run one program, so their batches need one size
                own = batches[rank % len(batches)]
                yield list(islice(cycle(own), max(map(len, batches))))
            elif rank < len(batches):
                yield batches[rank]


def shared_out(loader: DataLoader, processes: Processes, training: bool, is_for_loop: Callable[[], bool]) -> DataLoader:
    """Returns a copy of the loader that yields only this process's batches.

    ``is_for_loop`` tells whether Lightning's loop is the one that reads, rather than a hook.
    """
    sampler: Any = loader.batch_sampler
    is_in_order = type(sampler) is BatchSampler and type(sampler.sampler) is SequentialSampler
    order = sampler if is_in_order else _SharedOrder(loader, processes, training, is_for_loop)
    share = copy.copy(loader)
    vars(share).update(batch_sampler=Share(order, len(loader), processes, training))
    forget_workers(share)
    return share
