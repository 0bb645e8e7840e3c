"""Gives a torchmetrics object the samples of many batches in one update, where that leaves it in the same state."""

from typing import Any, List, Optional, Tuple

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from ..base.calls import Arguments, Keywords, map_tensors, tensors_in
from . import internals

# The classes whose own `update` treats each sample by itself.
_BY_SAMPLE = {
    "CatMetric", "MaxMetric", "MeanAbsoluteError", "MeanMetric", "MeanSquaredError", "MinMetric",
    "MulticlassConfusionMatrix", "MulticlassStatScores", "SumMetric",
}  # fmt: skip
# These do too, once they have decided for the whole batch whether its predictions are logits.
_GUESS_LOGITS = {
    "BinaryConfusionMatrix", "BinaryPrecisionRecallCurve", "BinaryStatScores", "MulticlassPrecisionRecallCurve",
    "MultilabelConfusionMatrix", "MultilabelPrecisionRecallCurve", "MultilabelStatScores",
}  # fmt: skip
_MOST_BATCHES, _MOST_ELEMENTS = 64, 2**15  # the latter of one batch: a larger one gains nothing


def _members(metric: Any) -> List[Metric]:
    return list(metric.values(copy_state=False)) if isinstance(metric, MetricCollection) else [metric]


def _updating_class(metric: Metric) -> Optional[str]:
    """Names the class of torchmetrics whose ``update`` it has, unless somebody else has a part in its calls."""
    kind = type(metric)
    is_stock = kind.update.__module__.startswith("torchmetrics.") and kind.forward is Metric.forward
    is_own_update = getattr(vars(metric).get("update"), "__qualname__", None) == kind.update.__qualname__
    is_alone = is_stock and is_own_update and not metric.dist_sync_on_step
    return kind.update.__qualname__.partition(".")[0] if is_alone else None


def can_fold(metric: Any, shapes: List[Any]) -> bool:
    """Tells whether its calls with tensors of these shapes may be put together."""
    if isinstance(metric, MetricCollection) and type(metric) is not MetricCollection:
        return False
    is_small = bool(shapes) and all(torch.Size(shape).numel() <= _MOST_ELEMENTS for shape in shapes)
    return (
        is_small and len({shape[:1] for shape in map(tuple, shapes)}) == 1 and all(map(_is_foldable, _members(metric)))
    )


def _is_foldable(metric: Metric) -> bool:
    name = _updating_class(metric)
    return name in _BY_SAMPLE or (name in _GUESS_LOGITS and getattr(metric, "ignore_index", None) is None)


class WaitingUpdates:
    """Holds the arguments of one metric's updates, until there are many or somebody needs its state."""

    def __init__(self, metric: Any) -> None:
        self.metric = metric
        self._guesses_logits = any(_updating_class(each) in _GUESS_LOGITS for each in _members(metric))
        self._calls: List[Tuple[Arguments, Keywords]] = []
        self._kind: Any = None  # what all of them have in common

    def add(self, args: Arguments, kwargs: Keywords) -> None:
        kind = map_tensors((args, kwargs), self._describe)
        if kind != self._kind or len(self._calls) >= _MOST_BATCHES:
            self.flush()
        self._kind = kind
        self._calls.append(map_tensors((args, kwargs), torch.clone))  # a batch's memory may only be lent

    def _describe(self, tensor: Tensor) -> Any:
        looks_like_logits = self._guesses_logits and tensor.is_floating_point() and not _is_in_unit_range(tensor)
        return tensor.dtype, tensor.dim(), tensor.shape[1:], looks_like_logits

    def flush(self) -> None:
        calls, self._calls = self._calls, []
        if not calls:
            return
        columns = iter(zip(*map(tensors_in, calls)))
        args, kwargs = map_tensors(calls[0], lambda first: (torch.cat if first.dim() else torch.stack)(next(columns)))
        self.metric.update(*args, **kwargs)
        for member in _members(self.metric):
            internals.count_updates_of(member, len(calls) - 1)


def _is_in_unit_range(tensor: Tensor) -> bool:
    if not tensor.numel():
        return True
    low, high = tensor.aminmax()
    return low.item() >= 0 and high.item() <= 1
