"""Collects, during the trace, what the host will have to do with the device's results."""

import numbers
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Dict, List, NamedTuple, Optional, Set, Tuple

from torch import Tensor
from torchmetrics import Metric, MetricCollection

from ..data import trees
from ..patching import shadowed
from .placeholders import HostResult, Output, Placeholder

if TYPE_CHECKING:
    from ... import LightningModule

_LOG_ARGUMENTS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx")


class HostCall(NamedTuple):
    function: Callable
    arguments: Tuple[Tuple[Any, ...], Dict[str, Any]]
    result: HostResult
    in_float32: bool


class LogCall(NamedTuple):
    name: Optional[str]  #: ``None`` for ``log_dict`` of a ``MetricCollection`` or a metric's value
    value: Any
    options: Dict[str, Any]


@dataclass
class Effects:
    """In all of these, placeholders stand for the values of a micro-batch."""

    result: Any = None
    shapes: List[Tuple[int, ...]] = field(default_factory=list)  #: of the outputs, for one micro-batch
    per_micro_batch: List[HostCall] = field(default_factory=list)
    logs: List[LogCall] = field(default_factory=list)
    per_step: List[HostCall] = field(default_factory=list)
    step_values: List[Tuple[Any, HostResult]] = field(default_factory=list)  #: each metric's ``forward``
    samples: int = 1


def is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and value.device.type == "ipu"


def exists_only_at_run_time(tree: Any) -> bool:
    return any(isinstance(leaf, Placeholder) or is_on_device(leaf) for leaf in trees.leaves_of(tree))


class _CollectionResult(dict):
    """What a ``MetricCollection`` returns, if each member gives one value. ``whole`` is right in any case."""

    def __init__(self, values: Dict[str, HostResult], whole: HostResult) -> None:
        super().__init__(values)
        self.whole, self._original = whole, list(map(id, values.values()))

    def is_intact(self) -> bool:
        return list(map(id, self.values())) == self._original


class Capture:
    def __init__(self, stack: ExitStack, read: Callable[[Tensor], Tensor]) -> None:
        self._read = read
        self.effects = Effects()
        self.outputs: List[Tensor] = []
        self.logged_numbers: Dict[str, Any] = {}
        self._stack = stack
        self._known: Dict[Tuple[int, int], Tuple[Tensor, Output]] = {}
        self._metrics: Set[int] = set()

    def template(self, tree: Any) -> Any:
        """The tree, with each device tensor turned into an output of the program."""
        return trees.map_leaves(tree, lambda leaf: self._output(leaf) if is_on_device(leaf) else leaf)

    def output_of(self, tensor: Tensor) -> Optional[Tensor]:
        tensor = self._read(tensor)
        known = self._known.get((id(tensor), tensor._version))
        return None if known is None else self.outputs[known[1].index]

    def _output(self, tensor: Tensor) -> Output:
        tensor = self._read(tensor)
        key = id(tensor), tensor._version
        if key not in self._known:
            self._known[key] = tensor, Output(len(self.outputs))
            self.outputs.append(tensor.detach().clone())  # the step may go on to change it in place
            self.effects.shapes.append(tuple(tensor.shape))
        return self._known[key][1]

    def defer(self, function: Callable, args: Any, kwargs: Dict[str, Any], in_float32: bool = True) -> HostResult:
        call = HostCall(function, self.template((tuple(args), kwargs)), HostResult(self.defer), in_float32)
        self.effects.per_micro_batch.append(call)
        return call.result

    def defer_once(self, function: Callable, *args: Any, **kwargs: Any) -> None:
        self.effects.per_step.append(HostCall(function, self.template((args, kwargs)), HostResult(self.defer), True))

    def take_over_logging(self, module: "LightningModule") -> None:
        self._stack.enter_context(shadowed(module, log=self._log, log_dict=self._log_dict))

    def _log(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        options.update(zip(_LOG_ARGUMENTS, args))
        if not isinstance(value, (Tensor, numbers.Number, Metric, HostResult)):
            raise ValueError(
                f"`self.log({name}, ...)` was called, but `{type(value).__name__}` values cannot be logged"
            )
        if isinstance(value, Tensor) and value.numel() != 1:
            raise ValueError(
                f"`self.log({name}, ...)` was called, but the tensor must have a single element, not the shape"
                f" {tuple(value.shape)}. Log its `.mean()`."
            )
        if isinstance(name, Placeholder):
            name = str(name)
        if not (isinstance(value, Metric) or exists_only_at_run_time(value)):
            self.logged_numbers[name] = value
        self.effects.logs.append(LogCall(name, self.template(value), self.template(options)))

    def _log_dict(self, dictionary: Any, *args: Any, **options: Any) -> None:
        whole = dictionary.whole if isinstance(dictionary, _CollectionResult) and dictionary.is_intact() else dictionary
        if isinstance(whole, (MetricCollection, HostResult)):  # only the host knows their keys
            self.effects.logs.append(
                LogCall(None, whole, self.template({**options, **dict(zip(_LOG_ARGUMENTS, args))}))
            )
            return
        for name, value in dictionary.items():
            self._log(name, value, *args, **options)

    def take_over_metric(self, metric: Any) -> None:
        """A metric's state is neither parameter nor buffer, so it is updated on the host."""
        if id(metric) in self._metrics:
            return
        self._metrics.add(id(metric))
        stand_ins = {
            name: partial(self._call_metric, metric, name) for name in ("forward", "update", "compute", "reset")
        }
        self._stack.enter_context(shadowed(metric, **stand_ins))

    def _call_metric(self, metric: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        result = self.defer(lambda *given, **named: getattr(metric, method)(*given, **named), args, kwargs)
        if not isinstance(metric, MetricCollection):
            values, members = {"": result}, {"": metric}
        elif method in ("forward", "compute"):
            members = dict(zip(map(str, metric.keys()), metric.values(copy_state=False)))
            values = {key: self.defer(lambda found, key: found.get(key), (result, key), {}) for key in members}
            result = _CollectionResult(values, result)  # type: ignore[assignment]
        if method == "forward":
            self.effects.step_values += [(members[key], value) for key, value in values.items()]
        return None if method in ("update", "reset") else result
