"""Tells whether the indices of a loader's next batches can be taken early without anybody noticing."""

from typing import Any

from torch.utils import data
from torch.utils.data import DataLoader

from .feeds import Share

# These samplers draw random numbers only when their pass begins, or from a generator that they make themselves.
_PLAIN_SAMPLERS = (
    data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler,
    data.DistributedSampler, Share, list, tuple, range,
)  # fmt: skip


def _innermost_sampler(loader: DataLoader) -> Any:
    order: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    order = getattr(order, "__dict__", {}).get("_batch_sampler", order)  # Lightning wraps it for prediction
    return order.sampler if type(order) is data.BatchSampler else order


def has_own_generator(loader: DataLoader) -> bool:
    """Tells whether the loader shuffles with a generator of the user's.

    Such a sampler draws from the generator once more when its pass ends.
    """
    order = _innermost_sampler(loader)
    return type(order) is data.RandomSampler and order.generator is not None


def has_plain_order(loader: Any) -> bool:
    """Tells whether the next indices can be taken early without running the user's Python or moving a generator."""
    if not isinstance(loader, DataLoader):  # it may hand out the iterator of one, whose settings are unknown
        return False
    order = _innermost_sampler(loader)
    if has_own_generator(loader) and (order.replacement or order.num_samples != len(order.data_source)):
        return False
    return type(order) in _PLAIN_SAMPLERS or isinstance(loader.dataset, data.IterableDataset)
