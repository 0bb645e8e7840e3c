"""Gives each stage its loaders: the user's own batches, or this process's share of them."""

from typing import TYPE_CHECKING, Any, Callable, Dict, List

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from ...trainer.states import RunningStage
from ...utilities.combined_loader import CombinedLoader
from ...utilities.exceptions import MisconfigurationException
from ..base.imports import import_poptorch
from ..base.options import Geometry
from ..base.processes import Processes
from ..batching import feeds, micro_batches, poptorch_loaders
from ..batching.lookahead import LoopLoader
from ..batching.streams import Stream
from . import internals

if TYPE_CHECKING:
    from ... import Trainer


class LoaderConverter:
    """Takes part in Lightning's setup of a stage's loaders. A run has one.

    Lightning first has the stage's loaders go through :meth:`combine`, and then each single loader through
    :meth:`prepare` and :meth:`convert`.
    """

    def __init__(self, trainer: "Trainer", processes: Processes) -> None:
        self._trainer, self._processes = trainer, processes
        self._poptorch_loader = import_poptorch().DataLoader
        self.stage = RunningStage.TRAINING  #: whose loaders Lightning is setting up
        self._combined = LoopLoader([], "sequential")
        self._latest: Dict[RunningStage, LoopLoader] = {}
        self._earlier: List[Any] = []  # the loaders that the stage has had before this setup

    def combine(self, loaders: Any, stage: RunningStage) -> LoopLoader:
        """Returns the stage's loaders as one ``LoopLoader``, and notes the stage.

        The result is always a new object, since Lightning changes it in place.
        """
        if isinstance(loaders, CombinedLoader):
            self._combined = LoopLoader(loaders.iterables, internals.mode_of(loaders), users=loaders)
        elif stage is RunningStage.TRAINING:
            self._combined = LoopLoader(loaders, "max_size_cycle")
        else:
            self._combined = LoopLoader(loaders, "sequential")
        self.stage = RunningStage.VALIDATING if stage is RunningStage.SANITY_CHECKING else stage
        self._earlier = self._latest[self.stage].flattened if self.stage in self._latest else []
        self._latest[self.stage] = self._combined
        return self._combined

    def prepare(self, loader: Any, stock: Callable[[Any], Any]) -> Any:
        """Applies Lightning's own preparation, ``stock``, to a loader where that does no harm.

        Lightning would rebuild a loader of PopTorch's, and would pad the shares of several processes.
        """
        loader = poptorch_loaders.original(loader)
        return loader if isinstance(loader, self._poptorch_loader) or self._processes.count > 1 else stock(loader)

    def convert(self, loader: Any, options: Any) -> Any:
        """Returns the loader that the loop reads in place of the user's. It yields this process's micro-batches."""
        stage, loader = self.stage, poptorch_loaders.original(loader)
        if isinstance(loader, self._poptorch_loader):
            training = stage is RunningStage.TRAINING
            loader = micro_batches.accept(loader, stage.dataloader_prefix or "", training, self._processes.count)
            if type(loader) is not DataLoader:
                return self._with_indices(loader) if stage is RunningStage.PREDICTING else loader
        if hasattr(loader, "batches_per_call"):  # such a loader pads all batches of a call to one shape
            loader.batches_per_call = Geometry.of(options).micro_batches * self._processes.count
        feed = loader if self._processes.count == 1 else self._share(loader)
        if not isinstance(loader, DataLoader):
            return feed
        converted = poptorch_loaders.fed(self._poptorch_loader, options, loader, feed)
        poptorch_loaders.take_over_workers(converted, self._earlier)
        if stage is RunningStage.PREDICTING and self._processes.count > 1 and feeds.is_indexed(feed):
            vars(converted)["batch_sampler"] = internals.known_indices(feed.batch_sampler)
        return converted

    def _with_indices(self, loader: Any) -> Any:
        """Lets a ``BasePredictionWriter`` find the indices of each micro-batch of a ``poptorch.DataLoader``.

        A loader whose order is not known is returned as it is.
        """
        if not (loader.combinedBatchSize and type(loader.sampler) is SequentialSampler and self._processes.count == 1):
            return loader
        parts = loader if isinstance(loader, micro_batches.MicroBatches) else micro_batches.MicroBatches(loader)
        vars(parts)["batch_sampler"] = internals.known_indices(BatchSampler(loader.sampler, parts.batch_size, False))
        return parts

    def _share(self, loader: Any) -> Any:
        """Returns a loader of this process's share of the batches, or the loader itself if its sampler sees to that."""
        processes, combined = self._processes, self._combined
        training = self.stage is RunningStage.TRAINING
        sampler = getattr(loader, "sampler", None)
        inner_sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        if isinstance(sampler, DistributedSampler) or isinstance(inner_sampler, DistributedSampler):
            return loader
        may_share = internals.wants_sharded_data(self._trainer)
        if feeds.is_indexed(loader) and may_share:
            share: Any = feeds.shared_out(loader, processes, training, lambda: combined.is_fetching)
            leaves_one_idle = 0 < len(loader) < processes.count
        else:
            internals.seed_workers(loader, processes.rank)  # Lightning would, but only after the first batches are read
            is_paired = len(combined.flattened) > 1 and internals.mode_of(combined) != "sequential"
            share = Stream(loader, processes, training, may_share, is_paired, lambda: combined.is_fetching)
            vars(share)["sampler"] = sampler  # Lightning calls its `set_epoch`
            leaves_one_idle = share.leaves_a_process_idle
            if feeds.is_stateful(loader):
                vars(share).update(state_dict=loader.state_dict, load_state_dict=loader.load_state_dict)
        if leaves_one_idle and self.stage in (RunningStage.VALIDATING, RunningStage.TESTING):
            raise MisconfigurationException(
                f"The {self.stage.dataloader_prefix} loader has no batch for some of the {processes.count} processes,"
                " and each needs one in order to take part in the metrics. Lower its batch size."
            )
        return share
