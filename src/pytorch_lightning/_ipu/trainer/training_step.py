"""Records Lightning's optimization of one batch: the step, the hooks around the update, and the optimizer's call."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Callable, Dict, Optional, Tuple

from torch import Tensor

from ...trainer.states import RunningStage
from ...utilities.exceptions import MisconfigurationException
from ..base.patching import shadowed
from ..batching.batches import count_samples, filled
from ..tape.autograd import Pass
from ..tape.step import Step
from ..update.optimizers import parameters_of
from ..update.twin import note_step
from . import hook_scan, internals
from .steps import StepRunner, Ticket
from .updates import Updates

if TYPE_CHECKING:
    from ... import Trainer

_STAGE = RunningStage.TRAINING


class TrainingStep:
    """Of the batches of a call, only the last moves ``global_step`` and the schedulers."""

    def __init__(self, trainer: "Trainer", runner: StepRunner, undo: ExitStack) -> None:
        self._trainer, self._runner, self._loop = trainer, runner, trainer.fit_loop.epoch_loop
        self._updates: Updates = runner.updates  # type: ignore[assignment]
        self._automatic: Any = self._loop.automatic_optimization
        self._stock_backward = self._automatic._make_backward_fn
        self._stock_result = self._automatic.output_result_cls.from_training_step_output
        self._has_hooks = hook_scan.has_own(trainer, hook_scan.AROUND_UPDATE)
        self.is_running = False
        self._counted = self._row_size = 0
        undo.enter_context(
            shadowed(
                self._automatic,
                _make_backward_fn=self._make_backward,
                _make_zero_grad_fn=self._make_zero_grad,
                output_result_cls=SimpleNamespace(from_training_step_output=self._wrap_result),
            )
        )

    @property
    def _queue(self) -> Any:
        return self._runner.queues[_STAGE]

    def may_run_alone(self) -> bool:
        """Whether the device can take the last step without the rest of its call."""
        is_alone = self._trainer.lightning_module.automatic_optimization or self._queue.geometry.per_update == 1
        return self._updates.whole is not None and is_alone

    def record(self, optimize: Callable[[], Any], arguments: Dict[str, Any], batch_idx: int, ends_call: bool) -> Ticket:
        """``optimize`` will take the batch from ``arguments``."""
        trainer, is_automatic = self._trainer, self._trainer.lightning_module.automatic_optimization
        before = self._loop.global_step
        with ExitStack() as stack:
            stack.enter_context(shadowed(self, is_running=True))
            ends_update = not internals.is_accumulating(trainer)
            for config in () if ends_call or is_automatic else trainer.lr_scheduler_configs:
                stack.enter_context(shadowed(config.scheduler, step=lambda *args, **kwargs: None))
            self._updates.before_step()
            batch = arguments["batch"] = self._as_long_as_its_row(arguments["batch"], batch_idx)
            may_skip = is_automatic and not self._has_hooks and self._updates.whole is None
            on_repeat = partial(self._count_repeat, ends_update) if may_skip else None
            run = partial(self._run, optimize, ends_update)
            try:
                return self._runner.record(self._queue, _STAGE, batch, (batch_idx, 0), run, on_repeat)
            finally:
                made = self._loop.global_step - before
                self._counted = max(self._counted, made)
                internals.uncount_optimizer_steps(trainer, made - (self._counted if ends_call else 0))
                self._counted *= not ends_call

    def _as_long_as_its_row(self, batch: Any, batch_idx: int) -> Any:
        """Replicas that each make the update need batches of one size."""
        if self._updates.whole is None or self.may_run_alone():
            return batch
        if batch_idx % self._queue.geometry.per_update == 0:
            self._row_size = count_samples(batch)
        return filled(batch, self._row_size) if count_samples(batch) < self._row_size else batch

    def _run(self, optimize: Callable[[], Any], ends_update: bool) -> Tuple[Any, Optional[Tensor]]:
        with self._updates.stepping(ends_update):
            return optimize(), self._updates.finish()

    def _count_repeat(self, ends_update: bool, step: Step) -> None:
        self._updates.note_repeat(step, ends_update)
        if ends_update:
            note_step(self._trainer.optimizers[0])
            internals.count_optimizer_step(self._trainer)

    def forward_only(self, optimize: Callable[[], Any], arguments: Dict[str, Any]) -> Ticket:
        """For a step that no update follows."""
        queue, optimizer = self._runner.forward_only_queue(), self._trainer.optimizers[0]
        with shadowed(optimizer, step=lambda closure: closure()):
            place = self._loop.batch_idx, 0
            ticket = self._runner.record(queue, _STAGE, arguments["batch"], place, lambda: (optimize(), None), None)
        queue.run()
        queue.deliver()
        return ticket

    # Lightning's closure. With no hook of the user's in it, the host neither clears nor derives.

    def _wrap_result(self, result: Any, normalize: int = 1) -> Any:
        """A hook sees the loss as it counts in its update."""
        loss = result.get("loss") if isinstance(result, Mapping) else result
        if result is not None and not self._has_hooks and not internals.skips_backward(self._trainer):
            _check_loss(loss)
        wrapped = self._stock_result(result, self._queue.geometry.per_update)
        if self.is_running and loss is not None and wrapped.closure_loss is not None:
            self._updates.note_division(wrapped.closure_loss, loss)
        return wrapped

    def _make_zero_grad(self, batch_idx: int, optimizer: Any) -> Optional[Callable[[], None]]:
        if batch_idx % self._queue.geometry.per_update or internals.skips_backward(self._trainer):
            return None
        if self._has_hooks:
            return partial(internals.clear_gradients, self._automatic, batch_idx, optimizer)
        return partial(self._updates.clear, parameters_of(optimizer), True)

    def _make_backward(self, optimizer: Any) -> Optional[Callable[[Tensor], None]]:
        stock = self._stock_backward(optimizer)
        return stock if stock is None or self._has_hooks else self._backward

    def _backward(self, loss: Tensor) -> None:
        recorder = self._queue.recorder
        with recorder.paused():
            self._updates.backward(Pass({recorder.tracker.value(loss): None}, None, False))


def _check_loss(loss: Any) -> None:
    if isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad:
        return
    found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
    found += " without a gradient" if isinstance(loss, Tensor) and not loss.requires_grad else ""
    raise MisconfigurationException(
        "`training_step` must return the loss as one value that has a gradient, a dict with it under 'loss', or `None`."
        f" It gave {found}."
    )
