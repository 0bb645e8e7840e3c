"""``self.log`` in a step. It waits for the device, so that the step need not."""

import numbers
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Dict, Iterator, List

from torch import Tensor
from torchmetrics import Metric

from ..base.modes import in_plain_torch
from ..base.patching import shadowed, wrapped
from ..tape.recorder import active
from ..tape.step import Effect, Step
from . import internals

if TYPE_CHECKING:
    from ... import LightningModule, Trainer

_LOG_ARGUMENTS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx")
_READERS: Dict[int, Callable[[], None]] = {}  # by the identity of a Trainer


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
        for log in step.logs[step.logs_run :]:
            step.logs_run += 1
            step.run(log._replace(function=partial(log.function, syncs=syncs)))

    @contextmanager
    def showing(self, trainer: "Trainer", steps: Callable[[], List[Step]]) -> Iterator[None]:
        """Whoever reads the Trainer's metrics in training finds the logs of ``steps`` there."""
        with ExitStack() as stack:
            _READERS[id(trainer)] = partial(self._catch_up, trainer, steps)
            stack.callback(_READERS.pop, id(trainer))
            for name in ("callback_metrics", "logged_metrics", "progress_bar_metrics"):
                stack.enter_context(wrapped(type(trainer), name, _after_logs))
            yield

    @in_plain_torch
    def _catch_up(self, trainer: "Trainer", steps: Callable[[], List[Step]]) -> None:
        lacking = [step for step in steps() if step.logs_run < len(step.logs)]
        for step in lacking if trainer.training else ():
            with internals.inside_batch(trainer, step.batch):
                self.replay(step, syncs=False)


def _after_logs(stock: Any) -> property:
    def metrics(trainer: "Trainer") -> Any:
        if id(trainer) in _READERS:
            _READERS[id(trainer)]()
        return stock.__get__(trainer)

    return property(metrics)
