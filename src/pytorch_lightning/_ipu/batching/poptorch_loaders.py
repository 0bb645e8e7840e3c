"""The ``poptorch.DataLoader`` that stands for a plain loader, and yields the same batches."""

import functools
from typing import Any, Iterator

from torch.utils.data import DataLoader

from ..base import private
from .feeds import is_stateful
from .micro_batches import MicroBatches
from .tables import TableFetcher, is_table
from .workers import GroupingLoader, can_group

# These are read from the user's loader and written to it. torch lets a program change the first few between passes.
_CHANGEABLE_SETTINGS = ("collate_fn", "generator", "num_workers", "prefetch_factor", "timeout", "worker_init_fn")
_USERS_SETTINGS = (*_CHANGEABLE_SETTINGS, "batch_sampler", "batch_size", "drop_last", "persistent_workers", "sampler")


def _identity(loader: DataLoader) -> DataLoader:
    return loader


@functools.lru_cache(maxsize=None)
def _loader_class(poptorch_loader: Any, stateful: bool) -> Any:
    """Returns our subclass of ``poptorch.DataLoader``, which can be defined only once PopTorch is imported."""

    class FedDataLoader(poptorch_loader):
        """A ``poptorch.DataLoader`` that yields the batches of another loader, its ``feed``.

        PopTorch's own iteration would drop and regroup samples. Settings are read from and written to the user's
        loader, ``original``.
        """

        def __init__(self, options: Any, loader: DataLoader, feed: Any) -> None:
            batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", 1)
            super().__init__(options, loader.dataset, batch_size=batch_size, auto_distributed_partitioning=False)
            for name in _USERS_SETTINGS:
                self.__dict__.pop(name, None)
            self.__dict__.update(feed=feed, original=loader, grouping=None)

        def __getattr__(self, name: str) -> Any:
            return getattr(object.__getattribute__(self, "original"), name)

        def __setattr__(self, name: str, value: Any) -> None:
            if "original" in vars(self) and (name in _USERS_SETTINGS or name not in vars(self)):
                setattr(self.original, name, value)
            else:
                super().__setattr__(name, value)

        def __len__(self) -> int:
            return len(self.feed)

        def __iter__(self) -> Iterator[Any]:
            source = self.feed if isinstance(self.feed, DataLoader) else self.feed.source
            vars(source).update({name: getattr(self.original, name) for name in _CHANGEABLE_SETTINGS})
            if self.grouping is None or not source.persistent_workers:
                self.__dict__.update(grouping=GroupingLoader(self.feed) if can_group(self.feed) else None)
            batches = iter(self.grouping or self.feed)
            is_batched_here = type(batches) is private.InProcessIterator and source.batch_sampler is not None
            if is_batched_here and is_table(source.dataset, source.collate_fn):
                private.wrap_fetcher(batches, TableFetcher)
            return batches

        def __reduce__(self) -> Any:
            return _identity, (self.original,)  # a local class cannot be pickled, so the user's loader is

    class StatefulFedDataLoader(FedDataLoader):
        """A ``FedDataLoader`` whose position is that of the user's loader, for checkpoints."""

        def state_dict(self) -> Any:
            return self.original.state_dict()

        def load_state_dict(self, state: Any) -> None:
            self.original.load_state_dict(state)

    return StatefulFedDataLoader if stateful else FedDataLoader


def fed(poptorch_loader: Any, options: Any, loader: DataLoader, feed: Any) -> Any:
    """Returns an instance of ``poptorch_loader``, PopTorch's class, that yields the batches of ``feed``.

    ``feed`` is the user's ``loader`` itself, or this process's share of it.
    """
    return _loader_class(poptorch_loader, is_stateful(loader))(options, loader, feed)


def original(loader: Any) -> Any:
    """Returns the user's own loader for one that an earlier run has converted, and any other loader as it is."""
    if isinstance(loader, MicroBatches):
        return loader.source
    attributes = getattr(loader, "__dict__", {})
    return attributes["original"] if "feed" in attributes and "original" in attributes else loader
