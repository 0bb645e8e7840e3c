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
_MOST_BATCHES = 64
_MOST_ELEMENTS = 2**15  # of one argument in one batch, since a larger one gains nothing


def _members(metric: Any) -> List[Metric]:
    return list(metric.values(copy_state=False)) if isinstance(metric, MetricCollection) else [metric]


def _updating_class(metric: Metric) -> Optional[str]:
    """Returns the name of the torchmetrics class whose ``update`` the metric has.

    Returns ``None`` if the user has replaced ``update`` or ``forward``, or if the processes synchronize at each step.
    """
    kind = type(metric)
    is_stock = kind.update.__module__.startswith("torchmetrics.") and kind.forward is Metric.forward
    is_own_update = getattr(vars(metric).get("update"), "__qualname__", None) == kind.update.__qualname__
    is_alone = is_stock and is_own_update and not metric.dist_sync_on_step
    return kind.update.__qualname__.partition(".")[0] if is_alone else None


def can_fold(metric: Any, args: Arguments, kwargs: Keywords) -> bool:
    """Tells whether the metric's calls with such arguments may be put together into one.

    The arguments hold a ``Value`` in place of each tensor.
    """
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
    """Holds the arguments of one metric's calls, until there are many or somebody needs the metric's state.

    It takes only calls for which :func:`can_fold` holds. All calls that wait together have arguments of one kind.
    """

    def __init__(self, metric: Any) -> None:
        self.metric = metric
        self._guesses_logits = any(_updating_class(each) in _GUESS_LOGITS for each in _members(metric))
        self._calls: List[Tuple[Arguments, Keywords]] = []
        self._method = "update"
        self._kind: Any = None  # the description of the arguments, which all waiting calls have in common
        self._may_form_groups = isinstance(metric, MetricCollection)

    def add(self, method: str, args: Arguments, kwargs: Keywords) -> None:
        """Keeps a call of ``method``, which is ``"forward"`` or ``"update"``.

        Earlier calls of another kind are made first.
        """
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
        """Returns what the tensors of two calls must have in common in order to be joined."""
        looks_like_logits = self._guesses_logits and tensor.is_floating_point() and not _is_in_unit_range(tensor)
        return tensor.dtype, tensor.dim(), tensor.shape[1:], looks_like_logits

    def flush(self) -> None:
        """Gives the metric all waiting calls as one, and corrects its count of updates."""
        calls, self._calls = self._calls, []
        if not calls:
            return
        columns = iter(zip(*map(tensors_in, calls)))

        def joined(first: Tensor) -> Tensor:
            column = next(columns)
            return torch.cat(column) if first.dim() else torch.stack(column)

        args, kwargs = map_tensors(calls[0], joined)
        members = _members(self.metric)
        if self._method == "forward" and isinstance(self.metric, MetricCollection):
            # A collection's `update` would let members share their state, which its `forward` does not.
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
