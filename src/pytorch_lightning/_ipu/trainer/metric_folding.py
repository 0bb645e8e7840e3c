"""Gives a torchmetrics object the samples of many batches in one update, where that leaves it in the same state."""

from typing import Any, List, Optional, Tuple

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from ..base.calls import Arguments, Keywords, find, map_tensors, tensors_in
from ..tape.graph import Value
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


def can_fold(metric: Any, args: Arguments, kwargs: Keywords) -> bool:
    """Tells whether its calls with such arguments may be put together. They hold values in place of tensors."""
    if isinstance(metric, MetricCollection) and type(metric) is not MetricCollection:
        return False
    shapes = [torch.Size(value.form.shape) for value in find((args, kwargs), Value)]
    if len({shape[:1] for shape in shapes}) != 1 or any(shape.numel() > _MOST_ELEMENTS for shape in shapes):
        return False
    if any(_updating_class(each) == "MeanMetric" for each in _members(metric)):
        # It broadcasts the weight over the value, which would go otherwise for many batches.
        value = args[0] if args else kwargs.get("value")
        if not isinstance(value, Value) or len(set(shapes)) > 1:
            return False
    return all(map(_is_foldable, _members(metric)))


def _is_foldable(metric: Metric) -> bool:
    name = _updating_class(metric)
    return name in _BY_SAMPLE or (name in _GUESS_LOGITS and getattr(metric, "ignore_index", None) is None)


class WaitingUpdates:
    """Holds the arguments of one metric's updates, until there are many or somebody needs its state."""

    def __init__(self, metric: Any) -> None:
        self.metric = metric
        self._guesses_logits = any(_updating_class(each) in _GUESS_LOGITS for each in _members(metric))
        self._calls: List[Tuple[Arguments, Keywords]] = []
        self._method = "update"
        self._kind: Any = None  # what all of them have in common
        self._may_form_groups = isinstance(metric, MetricCollection)

    def add(self, method: str, args: Arguments, kwargs: Keywords) -> None:
        """``method`` is ``"forward"`` or ``"update"``."""
        kind = map_tensors((args, kwargs), self._describe)
        if (method, kind) != (self._method, self._kind) or len(self._calls) >= _MOST_BATCHES:
            self.flush()
        self._method, self._kind = method, kind
        self._calls.append(map_tensors((args, kwargs), torch.clone))  # a batch's memory may only be lent
        if method == "update" and self._may_form_groups:
            # A collection lets those members share a state that have the same after its first update.
            self._may_form_groups = False
            self.flush()

    def _describe(self, tensor: Tensor) -> Any:
        looks_like_logits = self._guesses_logits and tensor.is_floating_point() and not _is_in_unit_range(tensor)
        return tensor.dtype, tensor.dim(), tensor.shape[1:], looks_like_logits

    def flush(self) -> None:
        calls, self._calls = self._calls, []
        if not calls:
            return
        columns = iter(zip(*map(tensors_in, calls)))
        args, kwargs = map_tensors(calls[0], lambda first: (torch.cat if first.dim() else torch.stack)(next(columns)))
        members = _members(self.metric)
        if self._method == "forward" and isinstance(self.metric, MetricCollection):  # unlike `update`, it groups none
            step_values = list(map(internals.step_value, members))
            self.metric.forward(*args, **kwargs)
            for member, value in zip(members, step_values):
                internals.set_step_value(member, value)
        else:
            self.metric.update(*args, **kwargs)
        for member in members:
            internals.count_updates_of(member, len(calls) - 1)


def _is_in_unit_range(tensor: Tensor) -> bool:
    if not tensor.numel():
        return True
    low, high = tensor.aminmax()
    return low.item() >= 0 and high.item() <= 1
