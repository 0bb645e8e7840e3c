"""Lets a step call torchmetrics objects. Their updates wait for the device, until somebody looks at their state.

A call of a metric waits twice. First it is an ``Effect`` of its step, until the device has computed the arguments. Then
it may wait in ``WaitingUpdates``, to be made together with the calls of later batches.
"""

import copy
import warnings
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Dict, Hashable, Iterator, List, Union

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.aggregation import BaseAggregator

from ..base.calls import Arguments, Keywords, find, map_tensors, substitute, tensors_in
from ..base.modes import in_plain_torch, plain_torch
from ..base.patching import shadowed, wrapped
from ..base.private import without_subclasses
from ..base.trust import transparent, trusted
from ..tape.epilogue import Epilogue
from ..tape.graph import TensorMetadata, Value
from ..tape.recorder import Recorder, active, forbid_replay
from ..tape.step import Effect, Step
from . import hook_scan, internals
from .metric_folding import WaitingUpdates, can_fold
from .metric_scan import keeps_to_itself, may_draw
from .stages import Stages

if TYPE_CHECKING:
    from ... import Trainer

_DEFERRED = ("forward", "update", "reset")
_USE_STATE = {*_DEFERRED, "__reduce_ex__", "add_metrics", "compute", "metric_state", "state_dict"}
_FOLLOWERS: Dict[int, "DeferredMetrics"] = {}  # by the identity of a metric


def _wrap_getattribute(stock: Callable) -> Callable:
    """Returns a ``__getattribute__`` that tells a metric's follower of each use of the metric's state."""

    @transparent
    def attribute(metric: Any, name: str) -> Any:
        follower = _FOLLOWERS.get(id(metric))
        if follower is None or not (name in _USE_STATE or internals.is_state(name, stock(metric, "__dict__"))):
            return stock(metric, name)
        return follower.attribute(metric, name, partial(stock, metric, name))

    return attribute


def _wrap_setattr(stock: Callable) -> Callable:
    """Returns a ``__setattr__`` that first makes a metric's waiting calls, since they need the old setting."""

    def set_attribute(metric: Any, name: str, value: Any) -> None:
        follower = _FOLLOWERS.get(id(metric))
        if follower is not None and not name.startswith("_") and name != "training":
            follower.before_change(metric, is_new=vars(metric).get(name) is not value)
        stock(metric, name, value)

    return set_attribute


def _wrap_hash(stock: Callable) -> Callable:
    """Returns a ``__hash__`` that leaves a metric's waiting calls alone.

    Any walk over the modules hashes each metric's state, and has no need of the latest state.
    """

    def hashed(metric: Any) -> int:
        follower = _FOLLOWERS.get(id(metric))
        return stock(metric) if follower is None else follower.at_once(stock, metric)

    return hashed


class DeferredMetrics:
    """Follows the metrics of the module and of its callbacks, and makes their calls wait for the device.

    A run has one. Whoever reads or changes a metric's state gets all waiting calls made first, in their order. The
    *parts* of a metric are the identities of its ``modules()``: itself, and the members of a collection.
    """

    def __init__(self, trainer: "Trainer", stages: Stages) -> None:
        self._trainer, self._stages = trainer, stages
        self._known: Dict[int, Any] = {}  # the followed metrics, by their identity
        self._awaited: Dict[int, Step] = {}  # for each part, the last step in which a call of it waits
        self._examples: Dict[Hashable, Any] = {}  # results of `forward`, by the metric and the forms of its arguments
        self._waiting: Dict[int, WaitingUpdates] = {}  # for each part, the updates that are being put together
        self._duplicates: Dict[int, Any] = {}
        self._is_inside = False  # set within `at_once`

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Wraps the attribute access of all metrics for the length of the block.

        Waiting updates are made at its end.
        """
        with ExitStack() as stack:
            stack.callback(self._follow, {})
            self.follow_module()
            for kind in (Metric, MetricCollection):
                stack.enter_context(wrapped(kind, "__getattribute__", _wrap_getattribute))
            stack.enter_context(wrapped(Metric, "__setattr__", _wrap_setattr))
            stack.enter_context(wrapped(Metric, "__hash__", _wrap_hash))
            yield

    def follow_module(self) -> None:
        """Follows the metrics that the module and the callbacks hold now, in place of those followed so far."""
        owners = [self._trainer.lightning_module, *hook_scan.held(self._trainer, (Metric, MetricCollection))]
        found = (each for owner in owners for each in owner.modules())
        self._follow({id(each): each for each in found if isinstance(each, (Metric, MetricCollection))})

    def _follow(self, metrics: Dict[int, Any]) -> None:
        try:
            for identity in list(self._waiting):
                self._flush(identity)
        finally:
            for identity in self._known:
                _FOLLOWERS.pop(identity, None)
            self._known = metrics
            self._duplicates = {}
            _FOLLOWERS.update(dict.fromkeys(metrics, self))

    @trusted
    def attribute(self, metric: Any, name: str, look_up: Callable[[], Any]) -> Any:
        """Returns an attribute that concerns a metric's state. ``look_up`` gives the attribute as it really is.

        ``forward``, ``update`` and ``reset`` are returned in a form that waits. For any other, the state is first
        brought up to date.
        """
        if self._is_inside:
            return look_up()
        if name in _DEFERRED:
            return partial(self._call, metric, name, look_up())
        self._catch_up(metric)
        if name == "add_metrics":
            return partial(self._add_members, look_up())
        return partial(self.at_once, look_up()) if name == "compute" else look_up()

    def _add_members(self, stock: Callable, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        self.follow_module()
        self._forget_results()

    def before_change(self, metric: Any, is_new: bool) -> None:
        """Makes the waiting calls of a metric that is about to get a setting, which ``is_new`` or the same."""
        if not self._is_inside:
            self._catch_up(metric)
            self._duplicates.clear()
        if not self._is_inside and self._examples and is_new:  # its results may have other shapes now
            self._forget_results()

    def _forget_results(self) -> None:
        """Forgets what metrics return, and the replays that rest on that."""
        self._examples.clear()
        for queue in self._stages.queues.values():
            queue.replayer.forget()
            queue.repeater.forget()

    def _catch_up(self, metric: Any) -> None:
        """Makes all waiting calls of the metric. If they still wait for the device, that is a read."""
        forbid_replay("it uses the state of a metric")
        parts = list(map(id, metric.modules()))  # the members of a collection may have had calls of their own
        for step in [self._awaited.pop(part) for part in parts if part in self._awaited]:
            step.run_effects()
        for part in parts:
            self._flush(part)

    @in_plain_torch
    def _flush(self, identity: int) -> None:
        """Makes the updates that were put together for the metric with this identity."""
        waiting = self._waiting.get(identity)
        if waiting is not None:
            self._waiting = {key: each for key, each in self._waiting.items() if each is not waiting}
            self.at_once(waiting.flush)

    def at_once(self, method: Callable, *args: Any, **kwargs: Any) -> Any:
        """Calls ``method`` so that whatever it does with metrics neither waits nor sets off waiting calls."""
        with shadowed(self, _is_inside=True):
            return method(*args, **kwargs)

    @trusted
    def _call(self, metric: Any, name: str, method: Callable, *args: Any, **kwargs: Any) -> Any:
        """Takes a call of ``forward``, ``update`` or ``reset``, and adds it to the step if it can wait.

        A ``forward`` that waits returns stand-ins.
        """
        recorder, queue = active(), self._stages.current_queue()
        tape: Any = recorder or (queue and queue.epilogue())
        if id(metric) not in self._known or self._is_inside:  # somebody has kept the method
            forbid_replay("it calls a metric that the module does not hold")
            return method(*args, **kwargs)
        parts = list(metric.modules())
        if tape is None or not all(keeps_to_itself(each) for each in parts if isinstance(each, Metric)):
            self._catch_up(metric)
            return self.at_once(method, *args, **kwargs)
        step = tape.step if recorder is None else recorder.tracker.step
        if self._awaited.get(id(metric), step).supplier is not step.supplier:
            self._catch_up(metric)
        arguments = substitute(tape.template((args, kwargs)), np.ndarray, np.ndarray.copy)
        example = self._example(metric, step, arguments) if name == "forward" else None
        may_be_loss = recorder is not None and any(each.requires_grad for each in tensors_in(example))
        if may_be_loss and not isinstance(metric, BaseAggregator):
            self._catch_up(metric)
            return self.at_once(method, *args, **kwargs)
        results: List[Value] = []
        result = None if example is None else _promised_result(tape, step, metric, example, results)
        folds = name != "reset" and self.at_once(can_fold, metric, *arguments)
        call = _MetricCall(self, metric, name, method, list(map(id, parts)), folds, example)
        step.add_effect(Effect(call.run, arguments, results, call.announce))
        if result is not None:
            _set_step_values(metric, result)
        if any(isinstance(each, Metric) and may_draw(type(each)) for each in parts):
            self._catch_up(metric)
        return result

    def note_call(self, step: Step, parts: List[int]) -> None:
        """Notes that a call of the metric with these parts waits in this step."""
        for identity in parts:
            earlier = self._awaited.get(identity, step)
            if earlier.supplier is not step.supplier:  # the two stages' calls have to keep their order
                earlier.run_effects()
            self._awaited[identity] = step

    def run_now(self, method: Callable, parts: List[int], args: Arguments, kwargs: Keywords) -> Any:
        """Makes a call of the metric with these parts, after the updates that were put together before it."""
        for identity in parts:
            self._flush(identity)
        return self.at_once(method, *args, **kwargs)

    def update_later(self, metric: Any, name: str, parts: List[int], args: Arguments, kwargs: Keywords) -> None:
        """Keeps a call whose arguments are now known, in order to make it together with later ones."""
        waiting = self._waiting.get(parts[0])
        if waiting is None or waiting.metric is not metric:
            for identity in parts:
                self._flush(identity)
            waiting = self.at_once(WaitingUpdates, metric)
            self._waiting.update(dict.fromkeys(parts, waiting))
        self.at_once(waiting.add, name, args, kwargs)

    def duplicate_of(self, metric: Any) -> Any:
        """Returns a metric with the settings that this one has now, whose state does not matter."""
        if id(metric) not in self._duplicates:
            self._duplicates[id(metric)] = self.at_once(_copy_of, metric)
        return self._duplicates[id(metric)]

    def _example(self, metric: Any, step: Step, arguments: Any) -> Any:
        """Returns a result with the structure, shapes and types that ``forward`` gives for such arguments."""
        key = id(metric), torch.is_grad_enabled(), *(value.form for value in find(arguments, Value))
        if key not in self._examples:
            duplicate = self.at_once(_copy_of, metric)
            self._examples[key] = _example_result(duplicate, step, arguments)
        return self._examples[key]


class _MetricCall:
    """One call of a metric that waits in a step, as the functions of an ``Effect``.

    All replays of the step share one instance, so it holds nothing that belongs to a single batch.
    """

    def __init__(
        self,
        follower: DeferredMetrics,
        metric: Any,
        name: str,
        method: Callable,
        parts: List[int],
        folds: bool,
        example: Any,
    ) -> None:
        """Describes the call. ``example`` is like its result, or ``None`` unless it is a ``forward``.

        If the call ``folds``, it is made together with others, and its own result is computed only if somebody needs
        that.
        """
        self._follower = follower
        self._metric = metric
        self._name = name
        self._method = method
        self._parts = parts
        self._folds = folds
        self._example = example

    def announce(self, step: Step, effect: Effect) -> None:
        """Tells the follower that the call waits in ``step``, and tells the step how to get the call's results."""
        self._follower.note_call(step, self._parts)
        if effect.results:
            step.carried.update(effect.results)
            compute: Callable = step.run_effects
            if self._folds:
                compute = partial(_find_results, self._follower.duplicate_of(self._metric), step, effect)
            step.promised.update(dict.fromkeys(effect.results, compute))
            values = iter(effect.results)
            _set_step_values(self._metric, map_tensors(self._example, lambda _: Epilogue(step).stand_in(next(values))))

    def run(self, *args: Any, **kwargs: Any) -> List[Tensor]:
        """Makes or keeps the call, now that its arguments are known. Returns the result's tensors if it has made it."""
        if not self._folds:
            return tensors_in(self._follower.run_now(self._method, self._parts, args, kwargs))
        self._follower.update_later(self._metric, self._name, self._parts, args, kwargs)
        return []


@in_plain_torch
def _find_results(duplicate: Any, step: Step, effect: Effect) -> None:
    """Computes the result of one folded ``forward`` on a duplicate of the metric, and gives it to the step."""
    args, kwargs = substitute(effect.arguments, Value, step.in_full_precision)
    duplicate.reset()
    step.known.update(zip(effect.results, tensors_in(duplicate(*args, **kwargs))))


def _set_step_values(metric: Any, result: Any) -> None:
    """Stores the result of a ``forward`` where Lightning looks for it when it logs the metric for a step."""
    if isinstance(metric, MetricCollection):
        for key, member in zip(metric.keys(), metric.values(copy_state=False)):
            internals.set_step_value(member, result.get(key))
    else:
        internals.set_step_value(metric, result)


def _copy_of(metric: Any) -> Any:
    """Returns a deep copy of a metric, even if its state has a history or awaits the device."""
    with plain_torch(), without_subclasses():
        held = tensors_in([vars(each) for each in metric.modules()])
        plain = {id(each): each.detach().clone() for each in held if type(each) is not nn.Parameter}
        return copy.deepcopy(metric, plain)


def _promised_result(
    tape: Union[Recorder, Epilogue], step: Step, metric: Any, example: Any, results: List[Value]
) -> Any:
    """Returns ``example`` with a new stand-in in place of each tensor, and appends their values to ``results``."""
    maker = tape.tracker if isinstance(tape, Recorder) else tape

    def promised(tensor: Tensor) -> Tensor:
        results.append(maker.promise(TensorMetadata.of(tensor), step.run_effects))
        made = maker.stand_in(results[-1])
        if tensor.requires_grad and isinstance(tape, Recorder):
            return tape.autograd.dead_end(made, type(metric).__name__)
        return made

    with Recorder.paused():
        return map_tensors(example, promised)


def _example_result(duplicate: Any, step: Step, arguments: Any) -> Any:
    """Returns what the duplicate's ``forward`` gives for arguments of these forms.

    Zeros take the place of the values that are not known yet. Only if the metric refuses them are the real values read.
    """

    def example(value: Value, is_real: bool) -> Tensor:
        dtype = torch.float if value.form.dtype == torch.half else value.form.dtype
        tensor = step.read(value) if is_real else step.known.get(value)
        tensor = torch.zeros(value.form.shape, dtype=dtype) if tensor is None else tensor.to(dtype, copy=True)
        return tensor.requires_grad_(value.form.requires_grad)

    with plain_torch(), warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        try:
            args, kwargs = substitute(arguments, Value, partial(example, is_real=False))
            return duplicate(*args, **kwargs)
        except (RuntimeError, ValueError):  # zeros do not suit every metric
            args, kwargs = substitute(arguments, Value, partial(example, is_real=True))
            return duplicate(*args, **kwargs)
