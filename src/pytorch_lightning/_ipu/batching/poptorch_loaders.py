"""The ``poptorch.DataLoader`` that stands for a plain loader, and yields the same batches."""

import functools
from typing import Any, Iterator

from torch.utils.data import DataLoader

from ..base import private
from .feeds import is_stateful
from .micro_batches import MicroBatches
from .tables import TableFetcher, is_table
from .workers import GroupingLoader, can_group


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
            if "grouping" not in vars(self):  # it keeps persistent workers
                self.__dict__.update(grouping=GroupingLoader(self.feed) if can_group(self.feed) else None)
            batches = iter(vars(self)["grouping"] or self.feed)
            is_batched_here = type(batches) is private.InProcessIterator and source.batch_sampler is not None
            if is_batched_here and is_table(source.dataset, source.collate_fn):
                private.wrap_fetcher(batches, TableFetcher)
            return batches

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
