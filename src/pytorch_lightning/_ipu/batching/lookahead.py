"""Looks at the next batches of a loader early, but only where the user's program cannot notice that."""

import copy
from collections import deque
from contextlib import nullcontext
from itertools import chain, islice
from typing import Any, Callable, ContextManager, Deque, Iterator, List, Optional

import numpy as np
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader

from ...utilities.combined_loader import CombinedLoader
from ..base import private
from ..base.patching import shadowed
from .halving import halved_batch
from .iterators import continued
from .orders import has_plain_order
from .workers import GroupedBatches, Grouping

_SEQUENCE_ITERATORS: Any = (type(iter([])), type(iter(())))
_PLAIN_DATA = (data.TensorDataset, Tensor, np.ndarray, list, tuple, range)


def has_plain_batches(loader: DataLoader) -> bool:
    """Tells whether making a batch runs none of the user's Python."""
    return loader.collate_fn in (data.default_collate, data.default_convert) and _is_plain(loader.dataset)


def _is_plain(dataset: Any) -> bool:
    if type(dataset) is data.Subset:
        return _is_plain(dataset.dataset)
    if type(dataset) is data.ConcatDataset:
        return all(map(_is_plain, dataset.datasets))
    return type(dataset) in _PLAIN_DATA


class _Buffered:
    """An iterator over the batches of worker processes that can be looked into ahead of the loop.

    An error that comes up while looking ahead is raised only when the loop reaches that batch.
    """

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches
        self._ahead: Deque[Any] = deque()
        self._error: Optional[Exception] = None

    def __iter__(self) -> "_Buffered":
        return self

    def __next__(self) -> Any:
        if self._ahead:
            return self._ahead.popleft()
        error, self._error = self._error, None
        if error is not None:
            raise error
        return next(self._batches)

    def peek(self, count: int) -> List[Any]:
        while len(self._ahead) < count and self._error is None:
            try:
                self._ahead.append(next(self._batches))
            except Exception as error:
                self._error = error
        return list(islice(self._ahead, count))


def _previews(batches: Any, count: int) -> List[Any]:
    """Returns the next batches of an in-process iterator without advancing it.

    The loop makes these batches again when their turn comes, since the data may have changed by then.
    """
    order = continued(private.upcoming_indices(batches))
    indices = list(islice(order, count))
    private.set_upcoming_indices(batches, chain(indices, order))
    try:
        return [private.batch_at(batches, each) for each in indices]
    except Exception:  # the loop will come to this batch itself
        return []


class LoopLoader(CombinedLoader):
    """The loaders of a stage, as Lightning's loop reads them.

    It takes the place of Lightning's ``CombinedLoader``. It tells the loop's own reading from a hook's, and lets the
    strategy look at the next batches.
    """

    def __init__(self, iterables: Any, mode: Any, users: Optional[CombinedLoader] = None) -> None:
        """``users`` is the user's own ``CombinedLoader``, if the iterables come from one."""
        super().__init__(iterables, mode)
        self._users, self._users_loaders = users, None if users is None else users.flattened
        self.is_fetching = False  #: whether the loop is reading right now
        self.around_fetch: Callable[[], ContextManager] = nullcontext  #: makes the context for fetching one batch

    def __iter__(self) -> "LoopLoader":
        if self._users is not None and self._users.flattened is not self._users_loaders:
            self._users_loaders = self._users.flattened
            self.flattened = list(self._users_loaders)
        with shadowed(self, is_fetching=True):
            return super().__iter__()

    def __next__(self) -> Any:
        self.is_fetching = True
        try:
            with self.around_fetch():
                return super().__next__()
        finally:
            self.is_fetching = False

    def _lone_iterator(self) -> Any:
        """Returns the running iterator, or ``None`` if there is none or several loaders are read together."""
        iterators: List[Any] = [] if self._iterator is None else self._iterator.iterators
        return iterators[0] if len(iterators) == 1 else None

    def is_plain(self, loader_index: int) -> bool:
        """Tells whether fetching a batch runs none of the user's Python in this process, and changes no earlier one."""
        batches, loader = self._lone_iterator(), self.flattened[loader_index]
        if type(batches) is private.InProcessIterator:
            return has_plain_order(loader) and has_plain_batches(loader)
        return type(batches) in (*_SEQUENCE_ITERATORS, GroupedBatches)

    def group_batches(self, grouping: Grouping) -> None:
        """Asks the loader's workers to make several batches for each task, if they can."""
        batches = self._lone_iterator()
        if type(batches) is GroupedBatches:
            batches.group(grouping)

    def peek(self, loader: Any, count: int, may_end_early: bool) -> List[Any]:
        """Returns at most ``count`` of the next batches of ``loader``, if no other is read together with it."""
        batches = self._lone_iterator()
        if type(batches) in _SEQUENCE_ITERATORS:
            return list(islice(copy.copy(batches), count))
        if type(batches) is private.InProcessIterator and has_plain_order(loader) and has_plain_batches(loader):
            return _previews(batches, count)
        # Persistent workers would carry the random numbers of unused batches into the next epoch.
        is_from_workers = type(batches) in (private.WorkerIterator, GroupedBatches)
        if is_from_workers and has_plain_order(loader) and not (may_end_early and loader.persistent_workers):
            self._iterator.iterators[0] = batches = _Buffered(batches)  # type: ignore[union-attr]
        return batches.peek(count) if type(batches) is _Buffered else []


class Lookahead:
    """Gives a forecast the next batches of one stage, as the step would get them.

    The stage's loop keeps the public fields up to date, which say where to look.
    """

    def __init__(self, halves: bool) -> None:
        self._halves = halves  #: whether the step gets its batches in float16
        self.combined: Optional[LoopLoader] = None  #: ``None`` if the batches cannot be foreseen
        self.fetcher: Any = None  #: Lightning's fetcher, which is one batch ahead if the loader has no length
        self.loader_index = 0
        self.may_end_early = False  #: whether a hook may cut the pass short

    def peek(self, count: int) -> List[Any]:
        """Returns at most ``count`` of the next batches, and none if they cannot be foreseen."""
        combined = self.combined
        if combined is None or not count:
            return []
        loader = combined.flattened[self.loader_index]
        fetched = getattr(self.fetcher, "batches", [])[:count]
        if any(index != self.loader_index for _, _, index in fetched):
            return []
        batches = [batch for batch, _, _ in fetched]
        batches += combined.peek(loader, count - len(batches), self.may_end_early)
        try:
            return list(map(halved_batch, batches)) if self._halves else batches
        except ValueError:  # the loop will come to this batch itself
            return []
