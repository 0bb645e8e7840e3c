"""Makes ``self.log`` wait for the device, so that the steps and the hooks between them need not wait."""

import numbers
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterator, List, Optional

from torch import Tensor
from torchmetrics import Metric

from ... import core
from ..base.calls import substitute
from ..base.modes import in_plain_torch
from ..base.patching import shadowed, wrapped
from ..base.trust import trusted
from ..tape.graph import Value
from ..tape.recorder import active, forbid_replay
from ..tape.stand_ins import StandIn
from ..tape.step import Log, Step
from . import internals
from .log_folding import BatchContext, Publication, WaitingLog, folded
from .stages import Stages

if TYPE_CHECKING:
    from ... import Trainer

_LOG_ARGUMENTS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx")
_METRICS = ("callback_metrics", "logged_metrics", "progress_bar_metrics")
_RUNNING: Dict[int, "DeferredLogging"] = {}  # by the identity of a Trainer


class DeferredLogging:
    """Keeps each call of ``log`` with its step, and gives it to Lightning once the step has its values.

    A run has one. Whoever reads the Trainer's metrics before the device has run gets the waiting logs first, which is a
    read like ``.item()``. Only the progress bar is content with the values that are there.
    """

    def __init__(self, trainer: "Trainer", stages: Stages) -> None:
        self._trainer, self._module, self._stages = trainer, trainer.lightning_module, stages
        self._is_showing = False  # while it is set, nothing waits and nothing is fetched
        self.has_step_values = False  #: whether an evaluation has logged with `on_step=True`

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Makes logs wait for the length of the block, and lets the Trainer's metrics fetch them."""
        trainer = self._trainer
        with ExitStack() as stack:
            _RUNNING[id(trainer)] = self
            stack.callback(_RUNNING.pop, id(trainer))
            stack.enter_context(wrapped(core.LightningModule, "log", _wrap_log))
            for name in _METRICS:
                stack.enter_context(wrapped(type(trainer), name, _with_waiting_logs))
            for callback in trainer.callbacks:  # type: ignore[attr-defined]
                stack.enter_context(shadowed(callback, log=self._module.log))
            bar = trainer.progress_bar_callback
            if bar is not None:
                stack.enter_context(shadowed(bar, get_metrics=partial(self._as_far_as_known, bar.get_metrics)))
            stack.enter_context(internals.with_step_publisher(trainer, self._publish))
            yield

    def _as_far_as_known(self, get_metrics: Callable, *args: Any) -> Any:
        """Returns the progress bar's metrics without fetching the waiting logs."""
        with shadowed(self, _is_showing=True):
            return get_metrics(*args)

    # Taking logs

    def defer(self, name: str, value: Any, options: Dict[str, Any]) -> bool:
        """Keeps a call of ``log`` with its step if it can wait, and tells whether it has done so.

        If not, the caller has to give the call to Lightning at once.
        """
        recorder, queue = active(), self._stages.current_queue()
        self.has_step_values |= bool(options.get("on_step")) and not self._trainer.training
        tape: Any = recorder
        if tape is None and queue is not None and not self._is_showing:
            tape = queue.epilogue()
        if tape is None or self._trainer.predicting:
            return False
        _check(name, value)
        hook = internals.running_hook(self._module)
        if recorder is None and not internals.is_between_batches(self._trainer):
            self.show_waiting()
            return False
        is_for_step = options.get("on_step")
        if is_for_step is None:
            is_for_step = self._trainer.training
        step_value = None
        if isinstance(value, Metric) and is_for_step:
            step_value = internals.step_value(value)
        context = None if recorder is not None else BatchContext.current(self._trainer)
        step = tape.step if recorder is None else recorder.tracker.step
        if step_value is not None and type(step_value) is not StandIn:
            forbid_replay("it logs what a metric has returned in an earlier step")
        value, step_value, options = tape.template((value, step_value, options))
        step.logs.append(Log(hook, name, value, step_value, options, context))
        return True

    def _publish(self, stock: Callable[[int], None], step: int) -> None:
        """Sends the loggers an evaluation batch's values, or puts that off until the batch's logs have been shown."""
        queue = self._stages.current_queue()
        if self.has_step_values and queue is not None and queue.backlog.steps:
            queue.backlog.steps[-1].logs.append(Publication(partial(stock, step), BatchContext.current(self._trainer)))
        else:
            stock(step)

    # Giving them to Lightning

    def show_waiting(self) -> None:
        """Gives Lightning all logs that still wait, which reads any value that the device has yet to compute."""
        queue = self._stages.current_queue()
        if queue is None or self._is_showing or queue.backlog.is_calling:
            return
        steps = list(queue.backlog.steps)
        if queue.backlog.running is not None:
            steps.append(queue.backlog.running)
        waiting = (log for step in steps for log in step.logs[step.shown_logs :])
        lockstep = self._stages.lockstep if self._trainer.training else None
        if lockstep is not None and any(log.options.get("sync_dist") for log in waiting):
            lockstep.meet_to_show_logs()
        self.show(steps)

    @in_plain_torch
    def show(self, steps: List[Step]) -> None:
        """Gives Lightning those logs of these steps that it has not been given yet."""
        entries = []
        for step in steps:
            entries += [WaitingLog(step, log, log.context or step.context) for log in step.logs[step.shown_logs :]]
            step.shown_logs = len(step.logs)
        if not entries:
            return
        with shadowed(self, _is_showing=True):
            for step, log, context in folded(entries, is_training=self._trainer.training):
                with context.restored(self._trainer):
                    if isinstance(log, Publication):
                        log.publish()
                    else:
                        self._log_now(step, log)

    def _log_now(self, step: Step, log: Log) -> None:
        value, step_value, options = substitute((log.value, log.step_value, log.options), Value, step.in_full_precision)
        if step_value is not None:
            internals.set_step_value(value, step_value)
        if isinstance(options.get("batch_size"), Tensor):
            options["batch_size"] = options["batch_size"].item()
        # In evaluation the processes may take different numbers of steps, and meet only when the epoch ends.
        processes = self._stages.processes
        syncs_later = log.context is None and processes.count > 1 and not self._trainer.training
        if syncs_later and not options.get("rank_zero_only"):
            options["sync_dist"] = True
        with internals.inside_hook(self._module, log.hook), processes.apart() if syncs_later else nullcontext():
            core.LightningModule.log(self._module, log.name, value, **options)


def _check(name: str, value: Any) -> None:
    """Raises an error for a value that cannot be logged.

    Lightning's own checks would come too late to name the line.
    """
    if not isinstance(value, (Tensor, numbers.Number, Metric)):
        raise ValueError(f"`self.log({name}, ...)` was called, but `{type(value).__name__}` values cannot be logged")
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(
            f"`self.log({name}, ...)` was called, but the tensor must have a single element, not the shape"
            f" {tuple(value.shape)}. Log its `.mean()`."
        )


def _wrap_log(stock: Callable) -> Callable:
    """Returns a ``LightningModule.log`` that lets the call wait if the module's Trainer is in a run on IPUs."""

    @wraps(stock)
    @trusted
    def log(module: Any, name: str, value: Any, *args: Any, **options: Any) -> None:
        logging: Optional[DeferredLogging] = _RUNNING.get(id(internals.attached_trainer(module)))
        if logging is not None and len(args) <= len(_LOG_ARGUMENTS):
            all_options = {**dict(zip(_LOG_ARGUMENTS, args)), **options}
            if logging.defer(name, value, all_options):
                return
        forbid_replay("it logs in a way that cannot wait for the device")
        stock(module, name, value, *args, **options)

    return log


def _with_waiting_logs(stock: Any) -> property:
    """Returns a property like the Trainer's ``stock`` one, which first gives Lightning the waiting logs."""

    def metrics(trainer: "Trainer") -> Any:
        if id(trainer) in _RUNNING:
            _RUNNING[id(trainer)].show_waiting()
        return stock.__get__(trainer)

    return property(metrics, doc=stock.__doc__)
