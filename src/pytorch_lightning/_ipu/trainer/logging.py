"""``self.log`` in a step. It waits for the device, so that the step need not."""

import numbers
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Dict, Iterator, List

import torch
from torch import Tensor
from torchmetrics import Metric

from ..base.modes import in_plain_torch
from ..base.patching import shadowed, wrapped
from ..tape.graph import Value
from ..tape.recorder import active
from ..tape.step import Effect, Step
from . import internals

if TYPE_CHECKING:
    from ... import LightningModule, Trainer

_LOG_ARGUMENTS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx")
_UNFINISHED: Dict[int, Callable[[], List[Step]]] = {}  # by the identity of a Trainer


class Logging:
    def __init__(self, module: "LightningModule") -> None:
        self._module = module

    def deferring(self) -> ContextManager:
        return shadowed(self._module, log=partial(self._log, self._module.log))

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


@contextmanager
def showing(trainer: "Trainer", steps: Callable[[], List[Step]]) -> Iterator[None]:
    """Whoever reads the Trainer's metrics in training also finds what ``steps`` have logged for their batches."""
    with ExitStack() as stack:
        _UNFINISHED[id(trainer)] = steps
        stack.callback(_UNFINISHED.pop, id(trainer))
        for name in ("callback_metrics", "logged_metrics", "progress_bar_metrics"):
            stack.enter_context(wrapped(type(trainer), name, partial(_with_waiting_logs, name)))
        yield


def _with_waiting_logs(kind: str, stock: Any) -> property:
    def metrics(trainer: "Trainer") -> Any:
        steps = _UNFINISHED[id(trainer)]() if id(trainer) in _UNFINISHED and trainer.training else []
        found = stock.__get__(trainer)
        found.update(_latest_logs(kind, steps) if steps else {})
        return found

    return property(metrics)


@in_plain_torch
def _latest_logs(kind: str, steps: List[Step]) -> Dict[str, Any]:
    """Under the names that Lightning will give them."""
    latest = {}
    for step, log in [(each, log) for each in steps for log in each.logs]:
        (_, name, value, step_value), options = log.arguments
        is_shown = {
            "logged_metrics": options.get("logger") is not False,
            "progress_bar_metrics": options.get("prog_bar"),
        }
        value = step_value if isinstance(value, Metric) else value
        if options.get("on_step") is not False and is_shown.get(kind, True) and value is not None:
            own = f"{name}_step" if options.get("on_epoch") else name
            latest.update(dict.fromkeys([name, own] if kind == "callback_metrics" else [own], (step, value)))
    numbers = {
        name: float(step.read(value) if isinstance(value, Value) else value) for name, (step, value) in latest.items()
    }
    return numbers if kind == "progress_bar_metrics" else {name: torch.tensor(each) for name, each in numbers.items()}
