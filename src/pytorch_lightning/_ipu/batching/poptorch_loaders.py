"""The user's own ``poptorch.DataLoader``, which joins the micro-batches of a call, and ours, which does not."""

import functools
from typing import Any, Iterator, List, Optional

from torch.utils.data import DataLoader, IterableDataset

from ...utilities.data import sized_len
from ...utilities.exceptions import MisconfigurationException
from ...utilities.rank_zero import rank_zero_warn
from ..base.options import Geometry
from . import batches
from .feeds import is_stateful


def _sizes(samples: int, batch_size: int) -> List[int]:
    return [min(batch_size, samples - start) for start in range(0, samples, batch_size)]


def _count_samples(loader: Any) -> Optional[int]:
    return sized_len(loader.dataset if isinstance(loader.dataset, IterableDataset) else loader.sampler)


class MicroBatches:
    """Takes its batches apart again."""

    def __init__(self, loader: Any) -> None:
        self.source, self._parts = loader, Geometry.of(loader.options).micro_batches
        self.batch_size = loader.combinedBatchSize and loader.combinedBatchSize // self._parts

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "source"), name)

    def __len__(self) -> int:
        whole, samples = len(self.source) * self._parts, _count_samples(self.source)
        return min(whole, -(-samples // self.batch_size)) if self.batch_size and samples else whole

    def __iter__(self) -> Iterator[Any]:
        for batch in self.source:
            samples = batches.count_samples(batch)
            is_short = self.batch_size and samples < self.batch_size * self._parts
            yield from batches.split(
                batch, _sizes(samples, self.batch_size) if is_short else [max(samples // self._parts, 1)] * self._parts
            )


def accept(loader: Any, prefix: str, training: bool, processes: int) -> Any:
    if loader.batch_size is None and loader.batch_sampler is not None:  # PopTorch would join its batches
        names = ("batch_sampler", "num_workers", "collate_fn", "worker_init_fn", "generator", "persistent_workers")
        return DataLoader(loader.dataset, **{name: getattr(loader, name) for name in names})
    per_call, length, own_processes = (
        loader.combinedBatchSize,
        sized_len(loader),
        loader.options.Distributed.numProcesses,
    )
    if per_call is not None and own_processes != processes:
        raise MisconfigurationException(
            f"The {prefix} `poptorch.DataLoader` was made for {own_processes} processes, but there are {processes}."
            f" Build it from `trainer.strategy.{'training' if training else 'inference'}_opts` in a dataloader hook, or"
            " pass a plain torch `DataLoader`."
        )
    samples = _count_samples(loader) or 0
    if per_call and length is not None and length * per_call < samples and not (training and length):
        rank_zero_warn(
            f"The {prefix} `poptorch.DataLoader` drops the last {samples - length * per_call} of {samples} samples,"
            " since its `drop_last` is on by default. Pass `drop_last=False` to count them all."
        )
    # Without a length Lightning reads one batch ahead, and an asynchronous loader then overwrites the current one.
    return loader if Geometry.of(loader.options).micro_batches == 1 and length is not None else MicroBatches(loader)


def _identity(loader: DataLoader) -> DataLoader:
    return loader


@functools.lru_cache(maxsize=None)
def _loader_class(poptorch_loader: Any, stateful: bool) -> Any:
    class FedDataLoader(poptorch_loader):
        """A ``poptorch.DataLoader`` that yields the batches of a feed: its own would drop and regroup samples."""

        def __init__(self, options: Any, loader: DataLoader, feed: Any) -> None:
            batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", 1)
            super().__init__(options, loader.dataset, batch_size=batch_size, auto_distributed_partitioning=False)
            names = (
                "batch_sampler batch_size collate_fn drop_last num_workers persistent_workers sampler worker_init_fn"
            )
            self.__dict__.update({name: getattr(loader, name) for name in names.split()}, feed=feed, original=loader)

        def __getattr__(self, name: str) -> Any:
            return getattr(object.__getattribute__(self, "original"), name)

        def __len__(self) -> int:
            return len(self.feed)

        def __iter__(self) -> Iterator[Any]:
            source = self.feed if isinstance(self.feed, DataLoader) else self.feed.source
            source.worker_init_fn = self.worker_init_fn  # Lightning sets ours, to seed the workers
            return iter(self.feed)

        def __reduce__(self) -> Any:
            return _identity, (self.original,)  # this class exists only once PopTorch is imported

    class StatefulFedDataLoader(FedDataLoader):
        def state_dict(self) -> Any:
            return self.original.state_dict()

        def load_state_dict(self, state: Any) -> None:
            self.original.load_state_dict(state)

    return StatefulFedDataLoader if stateful else FedDataLoader


def fed(poptorch_loader: Any, options: Any, loader: DataLoader, feed: Any) -> Any:
    """``feed`` is ``loader`` itself, or this process's share of it."""
    return _loader_class(poptorch_loader, is_stateful(loader))(options, loader, feed)


def original(loader: Any) -> Any:
    """Of a loader that an earlier run has converted."""
    return (
        loader.source
        if isinstance(loader, MicroBatches)
        else vars(loader)["original"]
        if "feed" in getattr(loader, "__dict__", ()) and "original" in vars(loader)
        else loader
    )
