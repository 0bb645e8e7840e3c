"""PopTorch's data loader, whose batches hold everything that one device call consumes."""

from copy import copy
from itertools import islice
from typing import Any, Dict, Iterable, Iterator, Optional, Sequence

import torch
from torch.utils.data import IterableDataset

from .enums import DataLoaderMode, SharingStrategy
from .errors import createPoptorchError
from .loading.consumer import Consumer
from .loading.messages import Settings
from .loading.shard import Shard
from .log import logger
from .option_set import assert_type
from .options import Options
from .structure import flattenTensorStructure, reconstructTensorStructure


class DataLoader(torch.utils.data.DataLoader):
    """Yields ``batch_size`` samples for every device iteration, accumulation step and replica, as one batch.

    It freezes ``options``. The inherited ``batch_size`` attribute is the combined size, not the argument. In the
    asynchronous modes a batch is overwritten once the next is requested, so clone what you keep.
    """

    _accessor: Optional["AsynchronousDataAccessor"] = None

    def __init__(
        self,
        options: Options,
        dataset: Any,
        batch_size: Optional[int] = 1,
        shuffle: Optional[bool] = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: Optional[bool] = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: Optional[Dict[str, Any]] = None,
        rebatched_worker_size: Optional[int] = None,
        batch_sampler: Optional[Iterable[Sequence]] = None,
        **kwargs: Any,
    ) -> None:
        assert_type("options, the first argument,", options, Options)
        partitioned = auto_distributed_partitioning and options.Distributed.numProcesses > 1
        self._samples_micro_batches = batch_sampler is not None
        if self._samples_micro_batches:
            _check_batch_sampler_arguments(batch_size, shuffle, partitioned)
            batch_size = getattr(batch_sampler, "batch_size", 1)

        options._freeze()
        self._micro_batches = _micro_batches_per_call(options)
        self._combined_batch_size = None if batch_size is None else batch_size * self._micro_batches
        if batch_size is not None:
            self._options = options
        self._drops_tail = drop_last

        if isinstance(dataset, IterableDataset):
            _check_iterable_arguments(partitioned, num_workers, kwargs)
        elif not drop_last:
            self._warn_of_short_batch(len(dataset), batch_sampler, options.Distributed.numProcesses)
        self._shuffles_shard = partitioned and bool(shuffle)
        if partitioned:
            dataset = self._shard(dataset, options)

        self._rebatched_size = self._size_to_rebatch_to(mode)
        torch_batch_size = 1 if self._samples_micro_batches else self._combined_batch_size
        if self._rebatched_size is not None and rebatched_worker_size is not None:
            assert rebatched_worker_size <= self._rebatched_size, (
                f"rebatched_worker_size is {rebatched_worker_size}, but may not exceed the combined batch size,"
                f" {self._rebatched_size}."
            )
            torch_batch_size = rebatched_worker_size
        super().__init__(
            dataset,
            batch_size=torch_batch_size,
            shuffle=bool(shuffle) and not partitioned,
            batch_sampler=batch_sampler,  # type: ignore[arg-type]
            num_workers=num_workers,
            drop_last=drop_last and not self._samples_micro_batches and mode != DataLoaderMode.AsyncRebatched,
            persistent_workers=num_workers > 0 if persistent_workers is None else persistent_workers,
            **kwargs,
        )

        if mode != DataLoaderMode.Sync:
            assert "rebatched_size" not in (async_options or {}), (
                "async_options may not hold rebatched_size. DataLoaderMode.AsyncRebatched sets it."
            )
            # A copy, so that no reference cycle keeps the process alive once this loader is dropped.
            self._accessor = AsynchronousDataAccessor(
                copy(self), **(async_options or {}), rebatched_size=self._rebatched_size
            )

    @property
    def combinedBatchSize(self) -> Optional[int]:
        """The samples in one batch, or ``None`` if batching is off."""
        return self._combined_batch_size

    @property
    def options(self) -> Options:
        """The caller's own object. As in PopTorch, it is missing if batching is off."""
        return self._options

    def terminate(self) -> None:
        """Stops the loading process, if there is one."""
        if self._accessor is not None:
            self._accessor.terminate()

    def __len__(self) -> int:
        if self._rebatched_size is None:
            return super().__len__()  # with a batch sampler this counts micro-batches, as in PopTorch
        whole, rest = divmod(len(self.dataset), self._rebatched_size)  # type: ignore[arg-type]
        return whole + (rest > 0 and self._keeps_rebatched_tail)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._accessor is not None:
            return iter(self._accessor)
        if self._shuffles_shard:
            self.dataset.shuffle()  # type: ignore[attr-defined]
        if self._samples_micro_batches and self._micro_batches > 1:
            return _concatenate(super().__iter__(), self._micro_batches, self._drops_tail)
        return super().__iter__()

    @property
    def _keeps_rebatched_tail(self) -> bool:
        # A batch sampler's tail is dropped earlier, when its micro-batches are concatenated.
        return self._rebatched_size is not None and (self._samples_micro_batches or not self._drops_tail)

    def _size_to_rebatch_to(self, mode: DataLoaderMode) -> Optional[int]:
        size = self._combined_batch_size
        may_end_short = not self._drops_tail and size != 1
        rebatches = mode == DataLoaderMode.AsyncRebatched or (mode == DataLoaderMode.Async and may_end_short)
        return size if rebatches else None

    def _shard(self, dataset: Any, options: Options) -> Shard:
        assert not self._shuffles_shard or options.exists("random_seed"), (
            "To shuffle with auto_distributed_partitioning, all processes need one order. Call options.randomSeed()."
        )
        assert self._combined_batch_size is not None, (
            "batch_size=None cannot be partitioned. Give a batch size, or set auto_distributed_partitioning=False."
        )
        return Shard(dataset, options, self._combined_batch_size, self._drops_tail)

    def _warn_of_short_batch(self, samples: int, batch_sampler: Any, processes: int) -> None:
        advice = "With drop_last=False the last batch %s, and a compiled model rejects it. Use drop_last=True."
        if batch_sampler is None:
            unit, total, step = "samples", samples, (self._combined_batch_size or 0) * processes
        else:
            try:
                unit, total, step = "micro-batches", len(batch_sampler), self._micro_batches
            except (TypeError, NotImplementedError):
                logger.warning("The batch sampler has no length. " + advice, "may be short")
                return
        if step and total % step:
            logger.warning("%d %s are not divisible by the %d of one step. " + advice, total, unit, step, "is short")


def _micro_batches_per_call(options: Options) -> int:
    input_groups = options.replication_factor // options.input_group_size
    return options.device_iterations * options.Training.gradient_accumulation * input_groups


def _check_batch_sampler_arguments(batch_size: Optional[int], shuffle: Optional[bool], partitioned: bool) -> None:
    if batch_size != 1 or shuffle:
        raise createPoptorchError(
            f"batch_sampler is mutually exclusive with batch_size={batch_size} and shuffle={shuffle}. Leave both out:"
            " the sampler decides them."
        )
    if partitioned:
        raise createPoptorchError(
            "In several processes, batch_sampler is mutually exclusive with auto_distributed_partitioning=True. Turn"
            " that off, and let the sampler pick this process's share."
        )


def _check_iterable_arguments(partitioned: bool, num_workers: int, kwargs: Dict[str, Any]) -> None:
    assert not partitioned, (
        "An IterableDataset cannot be sliced between processes. Set auto_distributed_partitioning=False, and let the"
        " dataset yield this process's share."
    )
    if num_workers > 1 and "worker_init_fn" not in kwargs:
        logger.warning(
            "Each of the %d workers iterates the whole IterableDataset, which repeats every sample. Pass a"
            " worker_init_fn that gives each its own share.",
            num_workers,
        )


def _concatenate(micro_batches: Iterator[Any], count: int, drop_last: bool) -> Iterator[Any]:
    """Joins the tensors of every ``count`` micro-batches. Other fields come from just one of them."""
    while True:
        group = list(islice(micro_batches, count))
        if not group or (drop_last and len(group) < count):
            return
        columns = zip(*(flattenTensorStructure(micro_batch) for micro_batch in group))
        yield reconstructTensorStructure(group[-1], map(torch.cat, columns))
        if len(group) < count:
            return


class AsynchronousDataAccessor:
    """Iterates a dataset or a loader in another process, which starts at once and fills a ring of shared buffers.

    A batch is overwritten once the next is requested. It is its own iterator, so all ``iter()`` calls share one cursor.
    ``miss_sleep_time_in_ms`` has no effect here: both sides block instead of polling.
    """

    def __init__(
        self,
        dataset: Any,
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float = 0.1,
        load_indefinitely: bool = True,
        early_preload: bool = False,
        sharing_strategy: SharingStrategy = SharingStrategy.ForkServer,
        rebatched_size: Optional[int] = None,
    ) -> None:
        assert buffer_size > 0, f"buffer_size must be at least 1, not {buffer_size}."
        assert rebatched_size is None or rebatched_size > 1, (
            f"rebatched_size must be None or greater than 1, not {rebatched_size}. Use DataLoaderMode.Async."
        )
        if isinstance(dataset, DataLoader):
            _check_wrapped_loader(dataset, rebatched_size)
        self._dataset = dataset
        self.rebatched_size = rebatched_size
        keep_tail = isinstance(dataset, DataLoader) and dataset._keeps_rebatched_tail
        settings = Settings(buffer_size, load_indefinitely, early_preload, rebatched_size, keep_tail)
        self._consumer: Optional[Consumer] = Consumer(dataset, settings, sharing_strategy)

    def terminate(self) -> None:
        """Stops the process. It also stops when the accessor is dropped, and when Python exits or is killed."""
        if self._consumer is not None:
            self._consumer.close()
            self._consumer = None

    def __len__(self) -> int:
        if self.rebatched_size is None or getattr(self._dataset, "_rebatched_size", None):
            return len(self._dataset)
        return len(self._dataset) * self._dataset.batch_size // self.rebatched_size

    def __iter__(self) -> "AsynchronousDataAccessor":
        self._running().rewind()
        return self

    def __next__(self) -> Any:
        return self._running().next_batch()

    def _running(self) -> Consumer:
        assert self._consumer is not None, "terminate() has stopped this loader's process. Create a new loader."
        return self._consumer


def _check_wrapped_loader(loader: DataLoader, rebatched_size: Optional[int]) -> None:
    if loader._accessor is not None:
        raise createPoptorchError(
            "This DataLoader already uses an AsynchronousDataAccessor. Iterate it directly, or create it with"
            " mode=DataLoaderMode.Sync."
        )
    may_end_short = not (loader.drop_last or loader._samples_micro_batches or loader.combinedBatchSize in (None, 1))
    assert rebatched_size is not None or not may_end_short, (
        "With drop_last=False the last batch may not fit the shared buffers. Pass rebatched_size too."
    )
