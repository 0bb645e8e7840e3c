"""Folds the logs of a call's many batches into a few that leave Lightning with the same values."""

from typing import TYPE_CHECKING, Any, Callable, ContextManager, Dict, Hashable, List, NamedTuple, Optional

import torch
from torchmetrics import Metric

from ...utilities.data import extract_batch_size
from ..tape.graph import Value
from ..tape.step import Log, Step
from . import internals

if TYPE_CHECKING:
    from ... import Trainer

_REDUCTIONS = {"mean": "mean", "avg": "mean", torch.mean: "mean", "sum": "sum", torch.sum: "sum"}
_REDUCTIONS.update({"max": "max", torch.max: "max", "min": "min", torch.min: "min"})


class BatchContext:
    """What Lightning's logging knows of the batch that is under way.

    It is kept with a waiting log, so that Lightning can later take the log as if that batch were still under way.
    """

    __slots__ = ("batch", "dataloader_idx", "is_first")

    def __init__(self, batch: Any, dataloader_idx: Optional[int], is_first: Optional[bool]) -> None:
        self.batch, self.dataloader_idx, self.is_first = batch, dataloader_idx, is_first

    @classmethod
    def current(cls, trainer: "Trainer") -> "BatchContext":
        return cls(*internals.logged_batch(trainer))

    def restored(self, trainer: "Trainer") -> ContextManager:
        """Returns a context within which Lightning logs for this batch."""
        return internals.with_logged_batch(trainer, self.batch, self.dataloader_idx, self.is_first)


class Publication(NamedTuple):
    """Marks the place among a step's logs at which the loggers get the batch's values."""

    publish: Callable[[], None]
    context: BatchContext


class WaitingLog(NamedTuple):
    """One ``Log`` or ``Publication`` that waits, with its step and its batch."""

    step: Step
    log: Any
    context: BatchContext


def folded(entries: List[WaitingLog], is_training: bool) -> List[WaitingLog]:
    """Returns fewer entries that leave Lightning with the same values.

    Of the logs with one name, only the last is shown as a step's value. The others count only for the epoch's value, so
    one log of their reduction can take their place.
    """
    if len(entries) <= 2 or any(isinstance(entry.log, Publication) for entry in entries):
        return entries
    first = [entry for entry in entries if entry.context.is_first]  # these logs reset what the last epoch has left
    by_name: Dict[Hashable, List[WaitingLog]] = {}
    for entry in entries[len(first) :]:
        by_name.setdefault((entry.log.hook, entry.log.name, entry.context.dataloader_idx), []).append(entry)
    return [*first, *(each for group in by_name.values() for each in _folded_group(group, is_training))]


def _folded_group(group: List[WaitingLog], is_training: bool) -> List[WaitingLog]:
    """Returns the last of one name's logs, after a summary of the earlier ones if the epoch's value needs it.

    A group that cannot be folded is returned as it is.
    """
    *earlier, last = group
    log = last.log
    options = _without_size(log.options)
    if len(earlier) < 2 or any(each.log is not log and _without_size(each.log.options) != options for each in earlier):
        return group
    is_for_epoch = options.get("on_epoch")
    if is_for_epoch is None:
        is_for_epoch = not is_training
    if not is_for_epoch or all(each.log.value is log.value and isinstance(log.value, Metric) for each in earlier):
        return [last]
    reduction = _REDUCTIONS.get(options.get("reduce_fx", "mean"))
    if reduction is None or any(isinstance(each.log.value, Metric) for each in group):
        return group
    values = [_read(each.step, each.log.value) for each in earlier]
    column = torch.tensor(list(map(float, values)), dtype=torch.double)
    sizes = torch.tensor(_batch_sizes(earlier) if reduction == "mean" else [1] * len(earlier), dtype=torch.double)
    if not sizes.sum():
        return group
    total = (column * sizes).sum() / sizes.sum() if reduction == "mean" else getattr(column, reduction)()
    dtype = torch.double if getattr(values[0], "dtype", None) == torch.double else torch.get_default_dtype()
    size = sizes.sum().item()
    if size == int(size):  # Lightning's count takes the size's type, which has to be the same in all processes
        size = int(size)
    summary: Log = log._replace(value=total.to(dtype), options={**options, "batch_size": size})
    return [last._replace(log=summary), last]


def _without_size(options: Dict[str, Any]) -> Dict[str, Any]:
    return {key: option for key, option in options.items() if key != "batch_size"}


def _read(step: Step, value: Any) -> Any:
    if not isinstance(value, Value):
        return value
    return step.known[value] if value in step.known else step.read(value)


def _batch_sizes(entries: List[WaitingLog]) -> List[float]:
    """Returns the weight of each log in a mean: its ``batch_size``, or else the size that Lightning would guess."""
    found: Dict[int, int] = {}  # by the batch's identity, since repeated steps share one outline of a batch
    sizes: List[float] = []
    for step, log, context in entries:
        size = log.options.get("batch_size")
        if size is not None:
            sizes.append(float(_read(step, size)))
            continue
        if id(context.batch) not in found:
            found[id(context.batch)] = 1 if context.batch is None else extract_batch_size(context.batch)
        sizes.append(found[id(context.batch)])
    return sizes
