"""The user's own ``poptorch.DataLoader``. Its batches fill a device call already, so it is iterated as it is."""

from itertools import islice
from typing import Any, Iterator, List, Optional

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from ...trainer.states import RunningStage
from ...utilities.data import sized_len
from ...utilities.exceptions import MisconfigurationException
from ...utilities.rank_zero import rank_zero_warn
from .. import internals
from ..options import Geometry
from . import batches
from .selection import Selection, Survey


class _View:
    """The loader's first ``length`` batches."""

    def __init__(self, loader: Any, length: Optional[int]) -> None:
        self.sampler, self.combinedBatchSize = loader.sampler, loader.combinedBatchSize
        self.batch_sampler: Any = None
        self._loader, self._length = loader, length

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("This loader has no known length")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        if self._length is not None:
            return islice(self._loader, self._length)
        # Lightning looks one batch ahead for the end, and an asynchronous loader then overwrites the current one.
        return (apply_to_collection(batch, Tensor, Tensor.clone) for batch in self._loader)


def check_fits(loader: Any, stage: RunningStage, geometry: Geometry, processes: int) -> None:
    if loader.combinedBatchSize is None:  # the data set yields whole batches
        return
    own, own_processes = Geometry.of(loader.options), loader.options.Distributed.numProcesses
    if own.micro_batches != geometry.micro_batches:
        problem = f"joins {own} micro-batches, but a step of the strategy takes {geometry}"
    elif own_processes != processes:
        problem = f"was made for {own_processes} processes, but there are {processes}"
    else:
        return
    name = "training_opts" if stage is RunningStage.TRAINING else "inference_opts"
    raise MisconfigurationException(
        f"The {stage.dataloader_prefix} `poptorch.DataLoader` {problem}. Build it from `trainer.strategy.{name}` in a"
        " dataloader hook, or pass a plain torch `DataLoader`."
    )


def has_own_batch_sampler(loader: Any) -> bool:
    return loader.batch_size is None and loader.batch_sampler is not None


def as_torch_loader(loader: Any) -> DataLoader:
    """With a batch sampler, PopTorch's ``len()`` counts micro-batches, and Lightning would never see an epoch end."""
    names = ("batch_sampler", "num_workers", "collate_fn", "worker_init_fn", "generator", "persistent_workers")
    return DataLoader(loader.dataset, **{name: getattr(loader, name) for name in names})


def accept(loader: Any, stage: RunningStage, geometry: Geometry) -> Any:
    per_call, length = loader.combinedBatchSize, sized_len(loader)
    if length is None:
        return _View(loader, None)
    if per_call is None:
        return loader
    samples = sized_len(loader.dataset if isinstance(loader.dataset, IterableDataset) else loader.sampler) or 0
    if stage is RunningStage.TRAINING:
        if 0 < length * per_call <= samples:
            return loader
        batch_size = per_call // geometry.micro_batches
        sizes = batches.count_sizes(samples, batch_size)
        return _View(loader, Selection(Survey(sum(sizes.values()), sizes, batch_size), geometry, True, 0, 1).length)
    if length * per_call < samples:
        rank_zero_warn(
            f"The {stage.dataloader_prefix} `poptorch.DataLoader` drops the last {samples - length * per_call} of"
            f" {samples} samples, since its `drop_last` is on by default. Pass `drop_last=False` to count them all."
        )
    in_order = type(loader.sampler) is SequentialSampler and loader.options.Distributed.numProcesses == 1
    if stage is not RunningStage.PREDICTING or not in_order:
        return loader
    view = _View(loader, length)
    view.batch_sampler = internals.recording_indices(loader.batch_sampler)
    view.batch_sampler.seen_batch_indices = list(BatchSampler(loader.sampler, per_call, drop_last=False))
    return view


def layout(loader: Any, batch: Any, parts: int) -> Optional[List[int]]:
    per_call, samples = getattr(loader, "combinedBatchSize", None), batches.count_samples(batch)
    return batches.sizes_of(samples, per_call // parts) if per_call and samples < per_call else None
