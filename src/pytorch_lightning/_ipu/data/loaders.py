"""Gives each stage loaders whose batches fill one device call."""

import functools
from typing import TYPE_CHECKING, Any, Iterable, Iterator, List, Optional, cast

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from ...trainer.states import RunningStage
from ...utilities.combined_loader import CombinedLoader
from ...utilities.exceptions import MisconfigurationException
from ...utilities.rank_zero import rank_zero_warn
from .. import internals
from ..imports import import_poptorch
from ..options import Geometry
from ..processes import Processes
from . import feeds, poptorch_loaders, streams
from .selection import Selection

if TYPE_CHECKING:
    from ... import Trainer

_SINGLE = Geometry(1, 1, 1, 1)


def _identity(loader: DataLoader) -> DataLoader:
    return loader


@functools.lru_cache(maxsize=None)
def _loader_class(poptorch_loader: Any, stateful: bool) -> Any:
    class FedDataLoader(poptorch_loader):
        """A ``poptorch.DataLoader`` that takes its batches from a feed: its own would drop and regroup samples."""

        def __init__(self, options: Any, loader: DataLoader, feed: feeds.Feed) -> None:
            batch_size = feed.selection.survey.batch_size or getattr(loader.batch_sampler, "batch_size", 1)
            super().__init__(options, loader.dataset, batch_size=batch_size, auto_distributed_partitioning=False)
            names = ("sampler", "batch_sampler", "collate_fn", "num_workers", "persistent_workers", "worker_init_fn")
            self.__dict__.update({name: getattr(loader, name) for name in names}, feed=feed, original=loader)
            if feed.batch_sampler is not None:
                self.__dict__["batch_sampler"] = feed.batch_sampler

        def __len__(self) -> int:
            return len(self.feed)

        def __iter__(self) -> Iterator[Any]:
            self.feed.source.worker_init_fn = self.worker_init_fn  # Lightning sets ours, to seed the workers
            return iter(self.feed)

        def __reduce__(self) -> Any:
            return _identity, (self.original,)  # this class exists only once PopTorch is imported

    class StatefulFedDataLoader(FedDataLoader):
        def state_dict(self) -> Any:
            return self.feed.source.state_dict()

        def load_state_dict(self, state: Any) -> None:
            self.feed.source.load_state_dict(state)

    return StatefulFedDataLoader if stateful else FedDataLoader


class _Zipped:
    """Several loaders as one, so that they are zipped and cycled micro-batch by micro-batch, as on the CPU."""

    def __init__(self, combined: CombinedLoader, originals: List[Any]) -> None:
        self._combined, self._originals = combined, originals

    def __iter__(self) -> Iterator[Any]:
        steps = iter(self._combined)
        return (batch for batch, _, _ in iter(functools.partial(next, steps, None), None))

    def __len__(self) -> int:
        lengths = [len(loader) for loader in self._combined.flattened]
        return min(lengths) if internals.mode_of(self._combined) == "min_size" else max(lengths)

    def set_epoch(self, epoch: int) -> None:
        for loader in self._originals:
            internals.set_sampler_epoch(loader, epoch)


class _SharedOrder:
    """Shards are disjoint only if all processes cut them from one order."""

    def __init__(self, loader: DataLoader, processes: Processes, reshuffles: bool) -> None:
        self._batch_sampler = cast(Iterable[List[int]], loader.batch_sampler)
        self._processes, self._reshuffles = processes, reshuffles
        self._order = processes.broadcast(
            feeds.rehearsed(loader, lambda order: list(map(list, order))) if reshuffles else list(self._batch_sampler)
        )

    def __call__(self) -> List[List[int]]:
        # A hook may make its pass on one process alone, so it takes the last order and does not wait for the others.
        if self._order is None or (self._reshuffles and internals.loader_being_fetched() is not None):
            self._order = self._processes.broadcast(list(self._batch_sampler))
        return self._order


class LoaderConverter:
    def __init__(self, trainer: "Trainer", processes: Processes) -> None:
        self._trainer, self._processes = trainer, processes
        self._poptorch_loader = import_poptorch().DataLoader
        self._is_paired = False  # whether the loop reads the latest stage's loaders in step

    def combine(self, loaders: Any, stage: RunningStage, options: Any) -> Any:
        """Looks at a stage's loaders together, before Lightning hands them to :meth:`convert` one by one."""
        training = stage is RunningStage.TRAINING
        if isinstance(loaders, CombinedLoader):  # a copy, since Lightning changes it in place
            loaders = combined = CombinedLoader(loaders.iterables, internals.mode_of(loaders))
        else:
            combined = CombinedLoader(loaders, "max_size_cycle" if training else "sequential")
        leaves = combined.flattened
        self._is_paired = len(leaves) > 1 and internals.mode_of(combined) != "sequential"
        if (
            not self._is_paired
            or Geometry.of(options).micro_batches == 1
            or any(isinstance(leaf, self._poptorch_loader) or feeds.is_stateful(leaf) for leaf in leaves)
        ):
            return loaders
        combined.flattened = [self._feed(leaf, stage, _SINGLE) for leaf in leaves]
        return _Zipped(combined, leaves)

    def convert(self, loader: Any, stage: RunningStage, options: Any) -> Any:
        geometry = Geometry.of(options)
        if isinstance(getattr(loader, "feed", None), feeds.Feed):  # converted for an earlier run
            loader = loader.original
        if isinstance(loader, self._poptorch_loader):
            poptorch_loaders.check_fits(loader, stage, geometry, self._processes.count)
            if not poptorch_loaders.has_own_batch_sampler(loader):
                return poptorch_loaders.accept(loader, stage, geometry)
            loader = poptorch_loaders.as_torch_loader(loader)
        feed = self._feed(loader, stage, geometry)
        if isinstance(loader, DataLoader):
            return _loader_class(self._poptorch_loader, feeds.is_stateful(loader))(options, loader, feed)
        vars(feed)["sampler"] = loader if isinstance(loader, _Zipped) else getattr(loader, "sampler", None)
        if feeds.is_stateful(loader):
            vars(feed).update(state_dict=loader.state_dict, load_state_dict=loader.load_state_dict)
        return feed

    def _check_fraction(self, stage: RunningStage, batches: Optional[int], steps: Optional[int], parts: int) -> None:
        flag = f"limit_{stage.dataloader_prefix}_batches"
        limit = getattr(self._trainer, flag)
        if batches and steps and isinstance(limit, float) and limit < 1 and parts > 1:
            taken, meant = int(steps * limit) * parts, int(batches * limit)
            if taken != meant:
                rank_zero_warn(
                    f"`{flag}={limit}` takes {taken} of {batches} batches in place of {meant}, since a step holds"
                    f" {parts}. Choose a fraction that gives whole steps."
                )

    def _select(self, loader: Any, stage: RunningStage, geometry: Geometry, shards: bool) -> Selection:
        training, processes = stage is RunningStage.TRAINING, self._processes
        survey = feeds.survey(loader, training)
        if processes.count == 1 or isinstance(loader, _Zipped):
            return Selection(survey, geometry, training, 0, 1)
        if feeds.is_indexed(loader):
            selection = Selection(
                survey, geometry, training, *((processes.rank, processes.count) if shards else (0, 1))
            )
        else:
            internals.seed_workers(loader, processes.rank)  # Lightning would, but only after the first batches are read
            selection = streams.StreamSelection(loader, survey, geometry, training, processes, shards, self._is_paired)
        if training and selection.length is not None:
            lengths = processes.gather_objects(selection.length)
            selection.length = min(lengths)
            if selection.length < max(lengths):
                streams.warn_of_uneven_shards()
        if stage in (RunningStage.VALIDATING, RunningStage.TESTING) and selection.leaves_a_process_idle:
            raise MisconfigurationException(
                f"The {stage.dataloader_prefix} loader has no batch for some of the {processes.count} processes, and"
                " each needs one in order to take part in the metrics. Lower its batch size."
            )
        return selection

    def _feed(self, loader: Any, stage: RunningStage, geometry: Geometry) -> feeds.Feed:
        training, processes = stage is RunningStage.TRAINING, self._processes
        samplers = (getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None))
        is_sharded = isinstance(loader, _Zipped) or any(isinstance(each, DistributedSampler) for each in samplers)
        shards = processes.count > 1 and not is_sharded and internals.wants_sharded_data(self._trainer)
        selection = self._select(loader, stage, geometry, shards)
        self._check_fraction(stage, selection.survey.length, selection.length, selection.per_round)
        if not feeds.is_indexed(loader):
            return feeds.Feed(loader, selection, geometry.micro_batches)
        is_in_order = type(loader.batch_sampler) is BatchSampler and type(samplers[1]) is SequentialSampler
        order = (
            _SharedOrder(loader, processes, training) if shards and not is_in_order else lambda: loader.batch_sampler
        )
        predicts = stage is RunningStage.PREDICTING
        return feeds.IndexedFeed(loader, selection, geometry.micro_batches, order, predicts)


def next_layout(loader: Any, batch: Any, parts: int) -> Optional[List[int]]:
    """The sizes of the micro-batches in the loader's next batch, or ``None`` if they are all alike."""
    feed = getattr(loader, "feed", loader)
    if isinstance(feed, feeds.Feed):
        return feed.layouts.popleft() if feed.layouts else None
    return poptorch_loaders.layout(loader, batch, parts)
