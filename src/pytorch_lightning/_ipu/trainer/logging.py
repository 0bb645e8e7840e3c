"""``self.log`` and torchmetrics objects in a step. They wait for the device, so that the step need not."""

import copy
import numbers
import warnings
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Dict, Hashable, Iterator, List

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from ..base.calls import find, map_tensors, substitute, tensors_in
from ..base.modes import plain_torch
from ..base.patching import shadowed
from ..tape.graph import Form, Value
from ..tape.recorder import Recorder, active
from ..tape.step import Effect, Step
from . import internals

if TYPE_CHECKING:
    from ... import LightningModule

_LOG_ARGUMENTS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx")
_METHODS = ("forward", "update", "compute", "reset")


class Logging:
    def __init__(self, module: "LightningModule") -> None:
        self._module = module
        self._metrics: List[Any] = []
        self._examples: Dict[Hashable, Any] = {}
        self.follow_module()

    def follow_module(self) -> None:
        self._metrics = [each for each in self._module.modules() if isinstance(each, (Metric, MetricCollection))]

    @contextmanager
    def deferring(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(shadowed(self._module, log=partial(self._log, self._module.log)))
            for metric in self._metrics:
                methods = {name: partial(self._call_metric, metric, name, getattr(metric, name)) for name in _METHODS}
                stack.enter_context(shadowed(metric, **methods))
            yield

    def _log(self, log: Callable, name: str, value: Any, *args: Any, **options: Any) -> None:
        recorder = active()
        if recorder is None:
            return log(name, value, *args, **options)
        if not isinstance(value, (Tensor, numbers.Number, Metric)):
            raise ValueError(
                f"`self.log({name}, ...)` was called, but `{type(value).__name__}` values cannot be logged"
            )
        if isinstance(value, Tensor) and value.numel() != 1:
            raise ValueError(
                f"`self.log({name}, ...)` was called, but the tensor must have a single element, not the shape"
                f" {tuple(value.shape)}. Log its `.mean()`."
            )
        step_value = internals.step_value(value) if isinstance(value, Metric) else None
        arguments = (
            (internals.running_hook(self._module), name, value, step_value),
            {**dict(zip(_LOG_ARGUMENTS, args)), **options},
        )
        recorder.tracker.step.logs.append(Effect(self._log_now, recorder.template(arguments), []))
        return None

    def _log_now(self, hook: str, name: str, value: Any, step_value: Any, syncs: bool = False, **options: Any) -> None:
        if isinstance(value, Metric):
            internals.set_step_value(value, step_value)
        if isinstance(options.get("batch_size"), Tensor):
            options["batch_size"] = int(options["batch_size"])
        if syncs and not options.get("rank_zero_only"):
            options["sync_dist"] = True
        with internals.inside_hook(self._module, hook):
            self._module.log(name, value, **options)

    def replay(self, step: Step, syncs: bool) -> None:
        for log in step.logs:
            step.run(log._replace(function=partial(log.function, syncs=syncs)))

    def _call_metric(self, metric: Any, name: str, method: Callable, *args: Any, **kwargs: Any) -> Any:
        recorder = active()
        if recorder is None:
            return method(*args, **kwargs)
        step = recorder.tracker.step
        with torch._C.DisableTorchFunction():
            arguments = recorder.template((args, kwargs))
        may_be_loss = name == "forward" and any(value.form.requires_grad for value in find(arguments, Value))
        if name == "compute" or (may_be_loss and any(each.is_differentiable for each in _members(metric).values())):
            step.run_effects()
            with ExitStack() as stack:  # its own calls of these methods are part of this one
                for each in (metric, *metric.modules()):
                    stack.enter_context(shadowed(each, **_originals(each)))
                return method(*args, **kwargs)
        results: List[Value] = []
        step.effects.append(Effect(lambda *args, **kwargs: tensors_in(method(*args, **kwargs)), arguments, results))
        return self._promised_result(recorder, metric, arguments, results) if name == "forward" else None

    def _promised_result(self, recorder: Recorder, metric: Any, arguments: Any, results: List[Value]) -> Any:
        tracker, step = recorder.tracker, recorder.tracker.step
        key = id(metric), *((value.form.shape, value.form.dtype) for value in find(arguments, Value))
        if key not in self._examples:
            self._examples[key] = _example_result(metric, step, arguments)

        def promised(example: Tensor) -> Tensor:
            results.append(tracker.promise(Form.of(example), step.run_effects))
            return tracker.stand_in(results[-1])

        with torch._C.DisableTorchFunction():
            result = map_tensors(self._examples[key], promised)
        for member_key, member in _members(metric).items():
            internals.set_step_value(member, result if member is metric else result.get(member_key))
        return result


def _members(metric: Any) -> Dict[Any, Metric]:
    return (
        dict(zip(metric.keys(), metric.values(copy_state=False)))
        if isinstance(metric, MetricCollection)
        else {None: metric}
    )


def _originals(module: Any) -> Dict[str, Callable]:
    shadows = {name: vars(module).get(name) for name in _METHODS}
    return {name: shadow.args[2] for name, shadow in shadows.items() if isinstance(shadow, partial)}


def _example_result(metric: Any, step: Step, arguments: Any) -> Any:
    """What its ``forward`` returns for such arguments, from a copy."""

    def example(value: Value) -> Tensor:
        dtype = torch.float if value.form.dtype == torch.half else value.form.dtype
        return step.known[value].to(dtype) if value in step.known else torch.zeros(value.form.shape, dtype=dtype)

    with plain_torch(), warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        shadows = {
            id(shadow): None
            for each in metric.modules()
            for shadow in vars(each).values()
            if isinstance(shadow, partial)
        }
        duplicate = _without_shadows(copy.deepcopy(metric, shadows))
        args, kwargs = substitute(arguments, Value, example)
        try:
            return duplicate(*args, **kwargs)
        except (RuntimeError, ValueError):  # zeros do not suit every metric
            args, kwargs = substitute(arguments, Value, step.in_full_precision)
            return duplicate(*args, **kwargs)


def _without_shadows(metric: Any) -> Any:
    for each in metric.modules():
        for name in _METHODS:
            if name in vars(each) and vars(each)[name] is None:
                del vars(each)[name]
    return metric
