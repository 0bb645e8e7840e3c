"""The ``poptorch.DataLoader`` that stands for a plain loader, and yields the same batches."""

import functools
from typing import Any, Iterable, Iterator

from torch.utils.data import DataLoader

from ..base import private
from .feeds import is_stateful
from .micro_batches import MicroBatches
from .tables import TableFetcher, is_table
from .workers import GroupingLoader, can_group

# These are read from the user's loader and written to it. torch lets a program change the first few between passes.
_CHANGEABLE_SETTINGS = ("collate_fn", "generator", "num_workers", "prefetch_factor", "timeout", "worker_init_fn")
_USERS_SETTINGS = (
    *_CHANGEABLE_SETTINGS, "batch_sampler", "batch_size", "dataset", "drop_last", "persistent_workers", "sampler",
)  # fmt: skip


def _identity(loader: DataLoader) -> DataLoader:
    return loader


@functools.lru_cache(maxsize=None)
def _loader_class(poptorch_loader: Any, stateful: bool) -> Any:
    """Returns our subclass of ``poptorch.DataLoader``, which can be defined only once PopTorch is imported."""

    class FedDataLoader(poptorch_loader):
        """A ``poptorch.DataLoader`` that yields the batches of another loader, its ``feed``.

        PopTorch's own iteration would drop and regroup samples. Settings are read from and written to the user's
        loader, ``original``, whose class it has too for ``isinstance``.
        """

        def __init__(self, options: Any, loader: DataLoader, feed: Any) -> None:
            batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", 1)
            batch_size = batch_size if isinstance(batch_size, int) and batch_size > 0 else 1  # a sampler's may vary
            super().__init__(options, loader.dataset, batch_size=batch_size, auto_distributed_partitioning=False)
            for name in _USERS_SETTINGS:
                self.__dict__.pop(name, None)
            self.__dict__.pop(private.KEPT_WORKERS, None)
            self.__dict__.update(feed=feed, original=loader, grouping=None)

        @property  # type: ignore[misc]
        def __class__(self) -> type:
            return type(vars(self).get("original", self))

        def _source_of_feed(self) -> Any:
            """Returns the ``DataLoader`` that makes the feed's batches."""
            return self.feed if isinstance(self.feed, DataLoader) else self.feed.source

        def _with_workers(self) -> Any:
            """Returns the loader that keeps the persistent workers, which Lightning ends after a run."""
            return self._source_of_feed() if self.grouping is None else self.grouping.inner

        def __getattr__(self, name: str) -> Any:
            original = object.__getattribute__(self, "original")
            return getattr(self._with_workers() if name == private.KEPT_WORKERS else original, name)

        def __setattr__(self, name: str, value: Any) -> None:
            if "original" in vars(self) and name == private.KEPT_WORKERS:
                setattr(self._with_workers(), name, value)
                self.__dict__.update(grouping=None)
            elif "original" in vars(self) and (name in _USERS_SETTINGS or name not in vars(self)):
                setattr(self.original, name, value)
            else:
                super().__setattr__(name, value)

        def __delattr__(self, name: str) -> None:
            if name == private.KEPT_WORKERS:  # a later Lightning ends the workers in this way
                setattr(self, name, None)
            else:
                super().__delattr__(name)

        def __len__(self) -> int:
            return len(self.feed)

        def __iter__(self) -> Iterator[Any]:
            source = self._source_of_feed()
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


def take_over_workers(loader: Any, earlier: Iterable[Any]) -> None:
    """Gives a new result of :func:`fed` the persistent workers of an earlier one with the same feed."""
    for attributes in (getattr(each, "__dict__", {}) for each in earlier):
        if attributes.get("feed") is loader.feed:
            vars(loader).update(grouping=attributes["grouping"])


def original(loader: Any) -> Any:
    """Returns the user's own loader for one that an earlier run has converted, and any other loader as it is."""
    if isinstance(loader, MicroBatches):
        return loader.source
    attributes = getattr(loader, "__dict__", {})
    return attributes["original"] if "feed" in attributes and "original" in attributes else loader
