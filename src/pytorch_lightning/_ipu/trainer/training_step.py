"""Records the optimization of one batch: the step, the hooks around the update, and the optimizer's call."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Dict, Optional

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ...trainer.states import RunningStage
from ...utilities.exceptions import MisconfigurationException
from ..base.interrupts import uninterrupted
from ..base.patching import shadowed
from ..base.private import note_step
from ..batching.batches import count_samples, filled
from ..tape.step import Step
from ..update.optimizers import parameters_of
from . import hook_scan, internals
from .steps import StepRunner, Ticket
from .updates import Updates

if TYPE_CHECKING:
    from ... import Trainer

_STAGE = RunningStage.TRAINING


class TrainingStep:
    """Of the batches of a call, only the last moves ``global_step`` and the schedulers."""

    def __init__(self, trainer: "Trainer", runner: StepRunner) -> None:
        self._trainer, self._runner, self._loop = trainer, runner, trainer.fit_loop.epoch_loop
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self.updates: Updates = runner.updates  # type: ignore[assignment]
        self.is_running = False
        self._counted = self._row_size = 0
        self._returned: Any = None
        self.follow_hooks()

    def follow_hooks(self) -> None:
        #: Whether nobody would notice if Lightning's closure were left out.
        self.is_plain = self._is_automatic and not hook_scan.watches_update(self._trainer)
        self.has_listeners = hook_scan.watches_batches(self._trainer)

    @property
    def _queue(self) -> Any:
        return self._runner.queues[_STAGE]

    def may_run_alone(self) -> bool:
        """Whether the device can take the last step without the rest of its call."""
        return self.updates.whole is not None and (self._is_automatic or self._queue.geometry.per_update == 1)

    @uninterrupted  # until the count of updates is right again
    def record(
        self, stock: Callable[[], Any], arguments: Dict[str, Any], batch_idx: int, ends_update: bool, ends_call: bool
    ) -> Ticket:
        """``stock`` is Lightning's optimization, which will take the batch from ``arguments``."""
        if self._trainer.lightning_module.automatic_optimization != self._is_automatic:
            raise MisconfigurationException(
                "`automatic_optimization` has changed during the fit, which an IPU cannot follow. Use manual"
                " optimization throughout, or call `fit` once for each part."
            )
        before = internals.count_updates(self._trainer)
        with ExitStack() as stack, shadowed(self, is_running=True):
            if not ends_call:
                self.hold_schedulers(stack)
            self.updates.before_step()
            batch = arguments["batch"] = self._as_long_as_its_row(arguments["batch"], batch_idx)
            optimize = partial(self._optimize, arguments, batch_idx, ends_update) if self.is_plain else stock
            run = partial(self.updates.run_step, optimize, ends_update)
            may_skip = self.is_plain and self.updates.whole is None
            on_repeat = partial(self._count_repeat, ends_update) if may_skip else None
            try:
                return self._runner.record(self._queue, _STAGE, batch, (batch_idx, 0), run, on_repeat)
            finally:
                made, self._returned = internals.count_updates(self._trainer) - before, None
                self._counted = max(self._counted, made)
                internals.uncount_optimizer_steps(self._trainer, made - (self._counted if ends_call else 0))
                self._counted *= not ends_call

    def repeat(self, batch: Any, batch_idx: int, ends_update: bool) -> Optional[Ticket]:
        """For a batch that nobody listens to. ``None`` if its Python has to run."""
        step = self._queue.repeat(batch) if self.updates.whole is None and batch_idx else None
        if step is None:
            return None
        self.updates.note_repeat(step, ends_update)
        self._runner.metrics.note_calls(step)
        self._counted = max(self._counted, ends_update)
        return Ticket(step, None, batch_idx, 0)

    def hold_schedulers(self, stack: ExitStack) -> None:
        """For a batch that is not the last of its call. In automatic optimization Lightning sees to that."""
        if not self._is_automatic:
            configured = [config.scheduler for config in self._trainer.lr_scheduler_configs]
            for scheduler in (*configured, *hook_scan.held(self._trainer, (LRScheduler, ReduceLROnPlateau))):
                stack.enter_context(shadowed(scheduler, step=lambda *args, **kwargs: None))

    def _as_long_as_its_row(self, batch: Any, batch_idx: int) -> Any:
        """Replicas that each make the update need batches of one size."""
        if self.updates.whole is None or self.may_run_alone():
            return batch
        if batch_idx % self._queue.geometry.per_update == 0:
            self._row_size = count_samples(batch)
        return filled(batch, self._row_size) if count_samples(batch) < self._row_size else batch

    def _count_repeat(self, ends_update: bool, step: Step) -> None:
        self.updates.note_repeat(step, ends_update)
        if ends_update:
            note_step(self._trainer.optimizers[0])
            internals.count_optimizer_step(self._trainer)

    def forward_only(self, optimize: Callable[[], Any], arguments: Dict[str, Any]) -> Ticket:
        """For a step that no update follows."""
        queue, optimizer = self._runner.forward_only_queue(), self._trainer.optimizers[0]
        with shadowed(optimizer, step=lambda closure: closure()):
            place = self._loop.batch_idx, 0
            ticket = self._runner.record(queue, _STAGE, arguments["batch"], place, lambda: (optimize(), None), None)
        self._returned = None
        queue.run()
        queue.deliver()
        return ticket

    # Lightning's closure

    def note_result(self, result: Any) -> None:
        self._returned = _loss_in(result) if self._is_automatic else None

    def note_closure_loss(self, divided: Tensor) -> None:
        if self.is_running and self._returned is not None:
            self.updates.note_division(divided, self._returned)

    # The same without it

    def _optimize(self, arguments: Dict[str, Any], batch_idx: int, ends_update: bool) -> Dict[str, Any]:
        trainer, outputs = self._trainer, {}  # type: ignore[var-annotated]
        optimizer: Any = trainer.optimizers[0]
        closure = partial(self._closure, optimizer, arguments, batch_idx, ends_update, outputs)
        if ends_update:
            optimizer.step(closure=closure)
            internals.count_optimizer_step(trainer)
        else:
            closure()
        return outputs if self.has_listeners else {}

    def _closure(
        self, optimizer: Any, arguments: Dict[str, Any], batch_idx: int, ends_update: bool, outputs: Dict[str, Any]
    ) -> Optional[Tensor]:
        trainer, divisor = self._trainer, self._queue.geometry.per_update
        with torch.enable_grad():
            with internals.inside_hook(trainer.lightning_module, "training_step"):
                result = trainer.strategy.training_step(*arguments.values())
            if batch_idx % divisor == 0:
                self.updates.clear(parameters_of(optimizer), True)
            loss = None if result is None else _checked(_loss_in(result))
            if loss is not None:
                self.updates.backward_from(loss, divisor)
        if ends_update and trainer.gradient_clip_val:
            algorithm: Any = trainer.gradient_clip_algorithm or "norm"
            trainer.precision_plugin.clip_gradients(optimizer, trainer.gradient_clip_val, algorithm)
        outputs.clear()
        if loss is not None and (self.has_listeners or self.updates.whole is not None):
            # As it counts in its update.
            outputs.update(result if isinstance(result, Mapping) else {}, loss=loss.detach() / divisor)
        return outputs.get("loss")


def _loss_in(result: Any) -> Any:
    return result.get("loss") if isinstance(result, Mapping) else result


def _checked(loss: Any) -> Tensor:
    if isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad:
        return loss
    found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
    found += " without a gradient" if isinstance(loss, Tensor) and not loss.requires_grad else ""
    raise MisconfigurationException(
        "`training_step` must return the loss as one value that has a gradient, a dict with it under 'loss', or `None`."
        f" It gave {found}."
    )
