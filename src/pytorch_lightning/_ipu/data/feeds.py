"""Iterables that yield the same samples as the user's loader, a device call's worth at a time."""

import copy
from collections import deque
from contextlib import suppress
from itertools import chain, islice
from typing import Any, Callable, Deque, Iterator, List, Optional, Sequence

from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from ...utilities.data import sized_len
from ...utilities.seed import isolate_rng
from .. import internals
from . import batches
from .selection import Selection, Survey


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


def survey(loader: Any, training: bool) -> Survey:
    if isinstance(loader, (Sequence, Tensor)):
        return Survey(len(loader), [batches.count_samples(batch) for batch in loader], can_measure=True)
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
                found.sizes, found.can_measure = [first] * (found.length - 1) + [last], True
    elif type(sampler) is BatchSampler:
        samples = sized_len(loader.dataset if is_stream else sampler.sampler) or 0
        found.batch_size, found.samples = sampler.batch_size, samples
        found.sizes = batches.sizes_of(samples, sampler.batch_size)[: found.length]
    elif training and is_indexed(loader):
        # A copy, so that the user's sampler shuffles as it would have on the CPU.
        with suppress(TypeError), isolate_rng(include_cuda=False):
            rehearsal = copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})
            found.sizes = [len(indices) for indices in islice(rehearsal, found.length)]
            found.can_measure = True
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
        self.layouts.clear()
        return self._batches()

    def _batches(self) -> Iterator[Any]:
        return map(self._joined, self.selection.groups(iter(self.source), batches.count_samples))

    def _joined(self, group: List[Any]) -> Any:
        if self._parts == 1:
            return group[0]
        sizes = [batches.count_samples(part) for part in group]
        self._announce(sizes)
        return batches.join(group, sizes) if len(group) > 1 else group[0]

    def _announce(self, sizes: List[int]) -> None:
        self.layouts.append(None if sizes == [sizes[0]] * self._parts else sizes)


class _RegroupedSampler:
    def __init__(self, batch_sampler: Any, selection: Selection, agree: Callable[[Any], Any]) -> None:
        self._batch_sampler, self._selection, self._agree = batch_sampler, selection, agree
        self.yields_whole_calls = False
        self.sizes: Deque[List[int]] = deque()
        self.recorder: Any = None

    def __len__(self) -> int:
        return self._selection.length or 0

    def __iter__(self) -> Iterator[List[int]]:
        self.sizes.clear()
        if self.recorder is not None:
            self.recorder.seen_batch_indices = []
        for group in self._selection.groups(self._agree(self._batch_sampler), len):
            indices = list(chain.from_iterable(group))
            if self.recorder is not None:
                self.recorder.seen_batch_indices.append(indices)
            if self.yields_whole_calls:
                self.sizes.append([len(part) for part in group])
                yield indices
            else:
                yield from group


class _WholeCallCollate:
    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size

    def __call__(self, samples: List[Any]) -> Any:
        try:
            return default_collate(samples)
        except RuntimeError:  # shapes may differ between micro-batches, as they may between batches on the CPU
            size = self._batch_size
            parts = [default_collate(samples[start : start + size]) for start in range(0, len(samples), size)]
            return batches.join(parts, batches.sizes_of(len(samples), size))


class IndexedFeed(Feed):
    """Regroups a loader's indices, so that no process loads a sample that it does not use."""

    def __init__(
        self, loader: DataLoader, selection: Selection, parts: int, agree: Callable[[Any], Any], records_indices: bool
    ) -> None:
        super().__init__(copy.copy(loader), selection, parts)
        sampler = self._sampler = _RegroupedSampler(loader.batch_sampler, selection, agree)
        vars(self.source).update(batch_sampler=sampler, _iterator=None)
        if records_indices:
            self.batch_sampler = sampler.recorder = internals.recording_indices(sampler)
            self.batch_sampler.seen_batch_indices = []
        # Any other collation may depend on what else is in the batch, so it has to see one micro-batch.
        if parts > 1 and loader.collate_fn is default_collate and type(loader.batch_sampler) is BatchSampler:
            sampler.yields_whole_calls = True
            self.source.collate_fn = _WholeCallCollate(loader.batch_sampler.batch_size)

    def _batches(self) -> Iterator[Any]:
        loaded = iter(self.source)
        if self._sampler.yields_whole_calls:
            return map(self._announced, loaded)
        return map(self._joined, iter(lambda: list(islice(loaded, self._parts)), []))

    def _announced(self, batch: Any) -> Any:
        self._announce(self._sampler.sizes.popleft())
        return batch
