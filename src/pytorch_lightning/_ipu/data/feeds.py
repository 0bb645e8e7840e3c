"""Iterables that yield the same samples as the user's loader, a device call's worth at a time."""

import copy
from collections import Counter, deque
from contextlib import suppress
from itertools import chain, islice, starmap
from operator import itemgetter
from typing import Any, Callable, Deque, Dict, Iterable, Iterator, List, Optional, Sequence, Tuple, TypeVar

from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ...utilities.data import sized_len
from ...utilities.seed import isolate_rng
from .. import internals
from . import batches
from .selection import Selection, Survey

_T = TypeVar("_T")
_FIRST_BATCHES, _MOST_SAMPLES_MEASURED = 100, 2 * 10**7


def is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def is_indexed(loader: Any) -> bool:
    """Whether another batch sampler is all that it takes to regroup the loader."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and not is_stateful(loader)
        and sized_len(loader.batch_sampler) is not None
    )


def rehearsed(loader: DataLoader, read: Callable[[Iterator[Any]], _T]) -> Optional[_T]:
    """Reads one pass of a copy of the batch sampler, so that the user's shuffles as it would have on the CPU."""
    with suppress(TypeError), isolate_rng(include_cuda=False):
        rehearsal: Any = copy.deepcopy(loader.batch_sampler, {id(loader.dataset): loader.dataset})
        return read(islice(rehearsal, len(loader)))
    return None


def _count_sizes(sizes: Iterator[int], length: int) -> Dict[int, int]:
    """Of a very long loader only the first batches are measured, and its last is taken to be short."""
    counts = Counter(islice(sizes, _FIRST_BATCHES))
    full = max(counts, default=0)
    if length <= _FIRST_BATCHES or length * full <= _MOST_SAMPLES_MEASURED:
        return counts + Counter(sizes)
    is_even = len(counts) == 1 and full > 1
    return counts + Counter({full: length - _FIRST_BATCHES - is_even, full - 1: int(is_even)})


def survey(loader: Any, training: bool) -> Survey:
    if isinstance(loader, (Sequence, Tensor)):
        return Survey(len(loader), _count_sizes(map(batches.count_samples, loader), len(loader)), can_measure=True)
    if not isinstance(loader, DataLoader):
        return Survey(sized_len(loader))
    sampler = loader.batch_sampler
    found = Survey(sized_len(loader), drop_last=bool(loader.drop_last or getattr(sampler, "drop_last", False)))
    is_stream = isinstance(loader.dataset, IterableDataset)
    if is_stream and loader.num_workers > 1:  # each worker has a last batch, so the length is a guess
        found.length = None
    if found.length is None:
        return found
    if sampler is None:
        # The data set holds whole batches, of which the last may be short.
        if training and not is_stream and 0 < found.length == sized_len(loader.dataset):
            with isolate_rng(include_cuda=False):
                ends = [loader.collate_fn(loader.dataset[index]) for index in (0, found.length - 1)]
            first, last = map(batches.count_samples, ends)
            if last <= first:
                found.sizes, found.can_measure = Counter({first: found.length - 1}) + Counter([last]), True
    elif type(sampler) is BatchSampler:
        samples = sized_len(loader.dataset if is_stream else sampler.sampler) or 0
        found.batch_size, found.samples = sampler.batch_size, samples
        found.sizes = batches.count_sizes(min(samples, found.length * sampler.batch_size), sampler.batch_size)
    elif training and is_indexed(loader):
        found.sizes = rehearsed(loader, lambda order: _count_sizes(map(len, order), len(loader)))
        found.can_measure = found.sizes is not None
    return found


class Feed:
    """Joins the batches of any iterable."""

    def __init__(self, source: Any, selection: Selection, parts: int) -> None:
        self.source, self.selection, self._parts = source, selection, parts
        self.batch_sampler: Any = None
        #: For each batch that awaits its step: the sizes of its micro-batches, or ``None`` if they are all alike.
        self.layouts: Deque[Optional[List[int]]] = deque(maxlen=8)

    def __len__(self) -> int:
        if self.selection.length is None:
            raise TypeError(f"{type(self.source).__name__} has no known length")
        return self.selection.length

    def __iter__(self) -> Iterator[Any]:
        if self._parts == 1:
            return map(itemgetter(0), self._groups())
        if internals.loader_being_fetched() is None:  # these batches await no step
            return map(itemgetter(0), map(_joined, self._groups()))
        self.layouts.clear()
        return starmap(self._announced, map(_joined, self._groups()))

    def _groups(self) -> Iterator[List[Any]]:
        return self.selection.groups(self.source, batches.count_samples)

    def _announced(self, batch: Any, sizes: List[int]) -> Any:
        self.layouts.append(None if sizes == [sizes[0]] * self._parts else sizes)
        return batch


def _joined(group: List[Any]) -> Tuple[Any, List[int]]:
    sizes = [batches.count_samples(part) for part in group]
    return batches.join(group, sizes) if len(group) > 1 else group[0], sizes


class _RegroupedSampler:
    def __init__(self, order: Callable[[], Iterable[List[int]]], selection: Selection) -> None:
        self._order, self._selection = order, selection
        self.recorder: Any = None

    def __len__(self) -> int:
        return self._selection.length or 0

    def __iter__(self) -> Iterator[List[int]]:
        if self.recorder is not None:
            self.recorder.seen_batch_indices = []
        for group in self._selection.groups(self._order(), len):
            if self.recorder is not None:
                self.recorder.seen_batch_indices.append(list(chain.from_iterable(group)))
            yield from group


class IndexedFeed(Feed):
    """Regroups a loader's indices, so that no process loads a sample that it does not use."""

    def __init__(
        self,
        loader: DataLoader,
        selection: Selection,
        parts: int,
        order: Callable[[], Iterable[List[int]]],
        records_indices: bool,
    ) -> None:
        """``order`` gives the batch sampler's indices for one pass."""
        super().__init__(copy.copy(loader), selection, parts)
        sampler = _RegroupedSampler(order, selection)
        vars(self.source).update(batch_sampler=sampler, _iterator=None)
        if records_indices:
            self.batch_sampler = sampler.recorder = internals.recording_indices(sampler)
            self.batch_sampler.seen_batch_indices = []

    def _groups(self) -> Iterator[List[Any]]:
        loaded = iter(self.source)
        return iter(lambda: list(islice(loaded, self._parts)), [])
