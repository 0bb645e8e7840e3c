"""torchmetrics objects in a step. Their updates wait for the device, until somebody looks at their state."""

import copy
import warnings
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Callable, Dict, Hashable, Iterator, List, Union

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.aggregation import BaseAggregator

from ..base.calls import find, map_tensors, substitute, tensors_in
from ..base.modes import plain_torch
from ..base.patching import shadowed, wrapped
from ..base.private import without_subclasses
from ..tape.epilogue import Epilogue
from ..tape.graph import Form, Value
from ..tape.recorder import Recorder, active
from ..tape.step import Effect, Step
from . import hook_scan, internals
from .stages import Stages

if TYPE_CHECKING:
    from ... import Trainer

_DEFERRED = ("forward", "update", "reset")
_USE_STATE = {*_DEFERRED, "__reduce_ex__", "compute", "metric_state", "state_dict"}
_DRAWS = {"bernoulli", "multinomial", "rand", "rand_like", "randint", "randn", "randn_like", "random", "randperm"}
_KEEPERS: Dict[int, "Metrics"] = {}  # by the identity of a metric


def _watching(stock: Callable) -> Callable:
    def attribute(metric: Any, name: str) -> Any:
        keeper = _KEEPERS.get(id(metric))
        if keeper is None or not (name in _USE_STATE or internals.is_state(name, stock(metric, "__dict__"))):
            return stock(metric, name)
        return keeper.attribute(metric, name, partial(stock, metric, name))

    return attribute


def _setting(stock: Callable) -> Callable:
    """The calls that wait were made with the old setting."""

    def set_attribute(metric: Any, name: str, value: Any) -> None:
        keeper = _KEEPERS.get(id(metric))
        if keeper is not None and not name.startswith("_") and name != "training":
            keeper.before_change(metric)
        stock(metric, name, value)

    return set_attribute


@lru_cache(maxsize=None)
def _may_draw(kind: Any) -> bool:
    """One that does must not wait, or it would take other numbers than on the CPU."""
    return hook_scan.mentions(_DRAWS, kind.update, [kind])


def _hashing(stock: Callable) -> Callable:
    """Any walk over the modules hashes a metric's state, and has no need of the latest."""

    def hashed(metric: Any) -> int:
        keeper = _KEEPERS.get(id(metric))
        return stock(metric) if keeper is None else keeper.at_once(stock, metric)

    return hashed


class Metrics:
    """Follows the metrics of the module and of its callbacks, for one run."""

    def __init__(self, trainer: "Trainer", stages: Stages) -> None:
        self._trainer, self._stages = trainer, stages
        self._known: Dict[int, Any] = {}
        self._awaited: Dict[int, Step] = {}  # for each metric, the last step with a call of it
        self._examples: Dict[Hashable, Any] = {}
        self._is_inside = False  # of a call, whose own calls are part of it

    @contextmanager
    def watched(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._follow, {})
            self.follow_module()
            for kind in (Metric, MetricCollection):
                stack.enter_context(wrapped(kind, "__getattribute__", _watching))
            stack.enter_context(wrapped(Metric, "__setattr__", _setting))
            stack.enter_context(wrapped(Metric, "__hash__", _hashing))
            yield

    def follow_module(self) -> None:
        owners = [self._trainer.lightning_module, *hook_scan.held(self._trainer, (Metric, MetricCollection))]
        found = (each for owner in owners for each in owner.modules())
        self._follow({id(each): each for each in found if isinstance(each, (Metric, MetricCollection))})

    def _follow(self, metrics: Dict[int, Any]) -> None:
        for identity in self._known:
            _KEEPERS.pop(identity, None)
        self._known = metrics
        _KEEPERS.update(dict.fromkeys(metrics, self))

    def note_calls(self, step: Step) -> None:
        for effect in step.effects:
            self._awaited.update(dict.fromkeys(getattr(effect.function, "concerns", ()), step))

    def attribute(self, metric: Any, name: str, look_up: Callable[[], Any]) -> Any:
        if self._is_inside:
            return look_up()
        if name in _DEFERRED:
            return partial(self._call, metric, name, look_up())
        self._catch_up(metric)
        return partial(self.at_once, look_up()) if name == "compute" else look_up()

    def before_change(self, metric: Any) -> None:
        if not self._is_inside:
            self._catch_up(metric)

    def _catch_up(self, metric: Any) -> None:
        step = self._awaited.pop(id(metric), None)
        if step is not None:
            step.run_effects()

    def at_once(self, method: Callable, *args: Any, **kwargs: Any) -> Any:
        with shadowed(self, _is_inside=True):
            return method(*args, **kwargs)

    def _call(self, metric: Any, name: str, method: Callable, *args: Any, **kwargs: Any) -> Any:
        recorder, queue = active(), self._stages.current_queue()
        tape: Any = recorder or (queue and queue.epilogue())
        if id(metric) not in self._known or self._is_inside:  # somebody has kept the method
            return method(*args, **kwargs)
        if tape is None:
            self._catch_up(metric)
            return self.at_once(method, *args, **kwargs)
        step = tape.step if recorder is None else recorder.tracker.step
        if self._awaited.get(id(metric), step).supplier is not step.supplier:
            self._catch_up(metric)
        arguments = tape.template((args, kwargs))
        example = self._example(metric, step, arguments) if name == "forward" else None
        may_be_loss = recorder is not None and any(each.requires_grad for each in tensors_in(example))
        if may_be_loss and not isinstance(metric, BaseAggregator):
            self._catch_up(metric)
            return self.at_once(method, *args, **kwargs)

        def effect(*args: Any, **kwargs: Any) -> List[Tensor]:
            return tensors_in(self.at_once(method, *args, **kwargs))

        parts = list(metric.modules())
        effect.concerns = list(map(id, parts))  # type: ignore[attr-defined]
        step.effects.append(Effect(effect, arguments, []))
        self.note_calls(step)
        result = None if example is None else _promised_result(tape, step, metric, example, step.effects[-1].results)
        if any(isinstance(each, Metric) and _may_draw(type(each)) for each in parts):
            self._catch_up(metric)
        return result

    def _example(self, metric: Any, step: Step, arguments: Any) -> Any:
        key = id(metric), torch.is_grad_enabled(), *(value.form for value in find(arguments, Value))
        if key not in self._examples:
            duplicate = self.at_once(_copy_of, metric)
            self._examples[key] = _example_result(duplicate, step, arguments)
        return self._examples[key]


def _copy_of(metric: Any) -> Any:
    """Its state may have a history, or await the device."""
    with plain_torch(), without_subclasses():
        held = tensors_in([vars(each) for each in metric.modules()])
        plain = {id(each): each.detach().clone() for each in held if type(each) is not nn.Parameter}
        return copy.deepcopy(metric, plain)


def _promised_result(
    tape: Union[Recorder, Epilogue], step: Step, metric: Any, example: Any, results: List[Value]
) -> Any:
    maker = tape.tracker if isinstance(tape, Recorder) else tape

    def promised(tensor: Tensor) -> Tensor:
        results.append(maker.promise(Form.of(tensor), step.run_effects))
        made = maker.stand_in(results[-1])
        is_dead_end = tensor.requires_grad and isinstance(tape, Recorder)
        return tape.autograd.dead_end(made, type(metric).__name__) if is_dead_end else made  # type: ignore[union-attr]

    with Recorder.paused():
        result = map_tensors(example, promised)
    members: Dict[Any, Metric] = {None: metric}
    if isinstance(metric, MetricCollection):
        members = dict(zip(metric.keys(), metric.values(copy_state=False)))
    for key, member in members.items():
        internals.set_step_value(member, result if member is metric else result.get(key))
    return result


def _example_result(duplicate: Any, step: Step, arguments: Any) -> Any:
    """What its ``forward`` returns for such arguments."""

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
