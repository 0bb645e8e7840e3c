"""Does on the host, with the device's results, what the step's Python would have done."""

import math
from itertools import chain
from typing import TYPE_CHECKING, Any, Dict, List, Optional, Sequence

import torch
from torch import Tensor
from torchmetrics import Metric

from .. import internals
from ..data import trees
from ..data.batches import HostBatch
from .capture import Effects, HostCall, LogCall
from .placeholders import BatchLeaf, BatchText, HostResult, Output, Placeholder

if TYPE_CHECKING:
    from ... import LightningModule


class Replay:
    """One device call, for the micro-batches from ``start`` to ``stop``. The rest of its slots held padding."""

    def __init__(
        self, effects: Effects, outputs: Sequence[Tensor], slots: int, batch: HostBatch, start: int, stop: int
    ) -> None:
        self._effects, self._outputs, self._slots = effects, outputs, slots
        self._batch, self._start, self.count = batch, start, stop - start
        self.template = effects.result
        self._rows: Dict[int, Tensor] = {}
        self._results: Dict[int, List[Any]] = {}

    def rows(self, output: Output) -> Tensor:
        """One row for each real micro-batch."""
        rows = self._rows.get(output.index)
        if rows is None:
            tensor, shape = self._outputs[output.index], self._effects.shapes[output.index]
            if self._slots > 1 and tensor.numel() == math.prod(shape):  # PopTorch returns a constant only once
                tensor = tensor.view(shape).expand(self._slots, *shape).contiguous()
            rows = tensor.view(self._slots, *shape)
            rows = rows if self.count == self._slots else rows[: self.count]
            rows = self._rows[output.index] = rows.long() if rows.dtype == torch.int32 else rows
        return rows

    def _only_row(self, output: Output) -> Tensor:
        tensor = self._outputs[output.index]
        # PopTorch's own tensor has an attribute that does not pickle.
        return tensor.long() if tensor.dtype == torch.int32 else tensor.detach()

    def value(self, leaf: Any, micro_batch: int, in_float32: bool = False) -> Any:
        if isinstance(leaf, Output):
            row = self._only_row(leaf) if self._slots == 1 else self.rows(leaf)[micro_batch]
            return row.float() if in_float32 and row.dtype == torch.half else row
        if isinstance(leaf, (BatchText, BatchLeaf)):
            return self._batch[self._start + micro_batch].leaves[leaf.position]
        return self._results[id(leaf)][micro_batch] if isinstance(leaf, HostResult) else leaf

    def materialize(self, template: Any, micro_batch: int, in_float32: bool = False) -> Any:
        return trees.map_leaves(template, lambda leaf: self.value(leaf, micro_batch, in_float32))

    def run(self, module: "LightningModule", sync_dist: bool) -> None:
        effects = self._effects
        for micro_batch in range(self.count if effects.per_micro_batch else 0):
            for call in effects.per_micro_batch:
                args, kwargs = self.materialize(call.arguments, micro_batch, call.in_float32)
                self._results.setdefault(id(call.result), []).append(call.function(*args, **kwargs))
        for metric, result in effects.step_values:
            values = self._results[id(result)]
            if self.count > 1 and all(isinstance(value, Tensor) and value.numel() == 1 for value in values):
                internals.set_step_value(metric, torch.stack(values).float().mean(0))
        for log in effects.logs:
            self._log(module, log, sync_dist)
        for call in effects.per_step:
            self._call_once(call)

    def _call_once(self, call: HostCall) -> None:
        args, kwargs = trees.map_leaves(call.arguments, lambda x: self._column(x).mean() if _is_live(x) else x)
        call.function(*args, **kwargs)

    def _column(self, leaf: Any) -> Tensor:
        """A number for each micro-batch, in float32."""
        if isinstance(leaf, Output):
            return self.rows(leaf).view(-1).float()
        return torch.tensor([float(self.value(leaf, micro_batch)) for micro_batch in range(self.count)])

    def _log(self, module: "LightningModule", log: LogCall, sync_dist: bool) -> None:
        options = dict(log.options)
        if sync_dist and not options.get("rank_zero_only"):
            options["sync_dist"] = True
        given_size = options.get("batch_size")
        weights: Optional[Tensor] = self._column(given_size) if isinstance(given_size, Placeholder) else None
        if weights is None:
            options["batch_size"] = (given_size or self._effects.samples) * self.count
        else:
            options["batch_size"] = int(weights.sum())
        if isinstance(log.value, HostResult) and log.name is None:
            results = self._results[id(log.value)]
            for name in results[0]:
                column = torch.tensor([float(result[name]) for result in results])
                module.log(name, _reduce(column, options.get("reduce_fx"), weights), **options)
        elif log.name is None:
            module.log_dict(log.value, **options)
        elif isinstance(log.value, Metric):
            module.log(log.name, log.value, **options)
        else:
            module.log(log.name, _reduce(self._column(log.value), options.get("reduce_fx"), weights), **options)

    def result(self, keeps_scalars: bool) -> Any:
        """What the step returned, over all micro-batches at once."""

        def merged(leaf: Any) -> Any:
            if not isinstance(leaf, Output):
                return leaf
            rows = self.rows(leaf)
            return rows.flatten(0, 1) if rows.dim() > 1 else _merge_scalars(rows, None, keeps_scalars)

        return trees.map_leaves(self.template, merged)

    @property
    def returns_only_outputs(self) -> bool:
        result = self.template
        if isinstance(result, Output):
            return True
        leaves = trees.leaves_of(result)
        from_host = any(isinstance(leaf, Placeholder) and not isinstance(leaf, Output) for leaf in leaves)
        return not (from_host or _holds_list(result))

    def results(self) -> List[Any]:
        return [self.materialize(self.template, micro_batch) for micro_batch in range(self.count)]

    @property
    def sizes(self) -> List[int]:
        return [self._effects.samples] * self.count


def _is_live(leaf: Any) -> bool:
    return isinstance(leaf, (Output, HostResult))


def _reduce(values: Tensor, reduce_fx: Any, weights: Optional[Tensor]) -> Tensor:
    name = str(getattr(reduce_fx, "__name__", reduce_fx)).lower()
    if len(values) == 1:
        return values
    if name in ("sum", "min", "max"):
        return getattr(values, name)()
    return values.mean() if weights is None else (values * weights).sum() / weights.sum().clamp(min=1)


def _merge_scalars(values: Tensor, sizes: Optional[List[int]], keeps_scalars: bool) -> Tensor:
    """Losses are averaged. Predictions and counts stay apart, one for each micro-batch."""
    if keeps_scalars or not values.is_floating_point():
        return values
    return _reduce(values.float(), "mean", None if sizes is None else torch.tensor(sizes))


def _holds_list(node: Any) -> bool:
    found = trees.branches(node)
    return type(node) is list or (found is not None and any(map(_holds_list, found[1])))


def _has_item_per_sample(node: Any, samples: int) -> bool:
    """As a detector's results do. A list of whole-batch tensors may be as long as the batch by chance."""
    if not (type(node) is list or trees.is_column(node)) or len(node) != samples:
        return False
    tensors = [leaf for leaf in trees.leaves_of(node) if isinstance(leaf, Tensor)]
    return not tensors or any(tensor.shape[:1] != (samples,) for tensor in tensors)


def _merge(parts: List[Any], sizes: List[int], keeps_scalars: bool) -> Any:
    first = parts[0]
    if all(isinstance(part, Tensor) and part.shape[1:] == first.shape[1:] for part in parts):
        return torch.cat(parts) if first.dim() else _merge_scalars(torch.stack(parts), sizes, keeps_scalars)
    if all(map(_has_item_per_sample, parts, sizes)):
        return type(first)(chain.from_iterable(parts))
    zipped = trees.zip_children(parts)
    if zipped is not None:
        return trees.rebuild(first, zipped[0], [_merge(children, sizes, keeps_scalars) for children in zipped[1]])
    return first if all(isinstance(part, trees.PRIMITIVES) and part == first for part in parts) else parts


def step_result(replays: List[Replay], parts: int, keeps_scalars: bool) -> Any:
    """One result for Lightning's step, which may have taken several device calls."""
    first = replays[0]
    if parts == 1:
        return first.materialize(first.template, 0)
    if len(replays) == 1 and first.returns_only_outputs:
        return first.result(keeps_scalars)
    results = [result for replay in replays for result in replay.results()]
    return _merge(results, [size for replay in replays for size in replay.sizes], keeps_scalars)
