"""Lightning's training loop, for an IPU that takes several batches in one call.

Each batch goes through the loop up to the end of its step. Only the last of a call goes on: the device is called, the
update is counted, and then the earlier batches have their logs and their batch-end hooks.
"""

from collections import OrderedDict
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterator, List, Optional

from ...trainer.states import RunningStage
from ...utilities.exceptions import MisconfigurationException
from ...utilities.signature_utils import is_param_in_hook_signature
from ..base.interrupts import SignalHold, finish, uninterrupted
from ..base.options import Geometry
from ..base.patching import shadowed
from . import hook_scan, internals
from .steps import Deferred, StepRunner, Ticket
from .training_step import TrainingStep

if TYPE_CHECKING:
    from ... import Trainer

_STAGE = RunningStage.TRAINING
_BATCH_HOOKS = hook_scan.BETWEEN_STEPS[:2]


class TrainingLoop:
    """Signals wait from the last step of a call until Lightning has counted the update and stepped the schedulers.

    After any other exception in between, the counting is made up for before a callback hears of the exception.
    """

    def __init__(self, trainer: "Trainer", runner: StepRunner, undo: ExitStack) -> None:
        self._trainer, self._runner = trainer, runner
        loop: Any = trainer.fit_loop.epoch_loop
        self._loop, self.step = loop, TrainingStep(trainer, runner)
        self._stock = SimpleNamespace(
            run=loop.run, advance=loop.advance, update_schedulers=loop.update_lr_schedulers, validate=loop.val_loop.run
        )
        self._shows_gradients = hook_scan.reader_of_gradients(trainer, _BATCH_HOOKS) is not None
        self._waiting: List[Ticket] = []
        self._hold = SignalHold()
        self._calls_before: Optional[int] = None  # while an update is not yet accounted for
        self._global_step_before = 0
        self._rates_before: List[Any] = []
        self._scheduler_steps_before: Dict[str, int] = {}
        self._accumulation = trainer.accumulate_grad_batches
        self._takes_index = is_param_in_hook_signature(trainer.lightning_module.training_step, "batch_idx", min_args=2)
        undo.enter_context(
            shadowed(
                loop,
                run=self._run_epoch,
                advance=self._run_batch,
                update_lr_schedulers=self._step_schedulers,
            )
        )
        self._pause: Optional[ExitStack] = None
        self._may_pause = False
        undo.enter_context(shadowed(runner.weights, before_use=self._pause_for_hook))
        undo.enter_context(shadowed(loop.val_loop, run=self._validate))

    @property
    def _queue(self) -> Any:
        return self._runner.queues[_STAGE]

    @property
    def geometry(self) -> Geometry:
        if self._accumulation != self._trainer.accumulate_grad_batches and not self._waiting:
            self._accumulation = self._trainer.accumulate_grad_batches
            self._queue.follow_options()
        return self._queue.geometry

    def ends_accumulation(self, batches: int) -> bool:
        """Within a step, Lightning is told whether it ends an update, so that it calls the optimizer for each."""
        geometry = self.geometry
        return batches % (geometry.per_update if self.step.is_running else geometry.micro_batches) == 0

    def _begin_call(self) -> None:
        trainer, loop = self._trainer, self._loop
        self._global_step_before = loop.global_step
        self._rates_before = [group.get("lr") for each in trainer.optimizers for group in each.param_groups]
        self._queue.expect_batches(trainer.num_training_batches)

    def optimize(self, stock: Callable[[], Any], arguments: Dict[str, Any]) -> Any:
        """Takes the place of Lightning's automatic or manual optimization of one batch."""
        self._end_pause()
        trainer, geometry, count = self._trainer, self.geometry, self._loop.batch_progress.current.ready
        if self._accumulation != trainer.accumulate_grad_batches:
            raise MisconfigurationException(
                f"`accumulate_grad_batches` changes to {trainer.accumulate_grad_batches} between two batches that the"
                " IPU runs together. Change it in `on_train_batch_end` or `on_train_epoch_start`."
            )
        is_last = internals.is_last_training_batch(trainer)
        ends_update, ends_call = (
            is_last or count % each == 0 for each in (geometry.per_update, geometry.micro_batches)
        )
        if not self._waiting:
            self._begin_call()
        if internals.skips_backward(trainer):
            self._waiting.append(self.step.forward_only(stock, arguments))
            return self._waiting[-1].result
        if ends_call:
            self._begin_update()
        self._waiting.append(self.step.record(stock, arguments, count - 1, ends_update, ends_call))
        if ends_call:
            self._calls_before = self._runner.device.training_calls  # the step may have called for a value
        elif not (self._shows_gradients and self.step.may_run_alone()):
            raise Deferred
        self._queue.train(is_last)
        self._queue.deliver()
        return self._waiting[-1].result

    def _take_unheard_batches(self, fetcher: Any) -> bool:
        """Those before the last of the call, without Lightning's loop. Tells whether there were any."""
        trainer, step, geometry = self._trainer, self.step, self.geometry
        if geometry.micro_batches == 1 or step.has_listeners or not step.is_plain or self._runner.has_transfer_hooks:
            return False
        progress = self._loop.batch_progress
        first = progress.current.ready
        count = min(-(first + 1) % geometry.micro_batches, internals.count_uneventful_batches(trainer, fetcher))
        if count and not self._waiting:
            self._begin_call()
        for batch_idx in range(first, first + count):
            batch, ends_update = next(fetcher)[0], (batch_idx + 1) % geometry.per_update == 0
            internals.begin_batch(progress)
            if batch is not None:
                batch = self._runner.caster.as_seen_by_step(trainer.precision_plugin.convert_input(batch))
                ticket = step.repeat(batch, batch_idx, ends_update)
                if ticket is None:
                    arguments = dict(list({"batch": batch, "batch_idx": batch_idx}.items())[: 1 + self._takes_index])
                    trainer.strategy.on_train_batch_start(batch, batch_idx)
                    ticket = step.record(lambda: None, arguments, batch_idx, ends_update, ends_call=False)
                self._waiting.append(ticket)
            internals.count_batch(progress)
            if trainer.should_stop:
                break
        return count > 0

    def compile(self, batches: Iterator[List[Any]]) -> None:
        """For the first update. Each of ``batches`` holds the arguments of a step."""
        trainer, loop, progress = self._trainer, self._loop, self._loop.batch_progress.current
        self._queue.expect_batches(trainer.num_training_batches)
        for batch_idx, given in zip(range(self._queue.geometry.per_update), batches):
            arguments = OrderedDict(zip(("batch", "batch_idx"), given))
            optimize = partial(type(loop.manual_optimization).run, loop.manual_optimization, arguments)
            if trainer.lightning_module.automatic_optimization:
                automatic = loop.automatic_optimization
                optimize = partial(type(automatic).run, automatic, trainer.optimizers[0], batch_idx, arguments)
            with shadowed(progress, ready=batch_idx + 1):
                ends_update = batch_idx + 1 == self.geometry.per_update or internals.is_last_training_batch(trainer)
                self.step.record(optimize, arguments, batch_idx, ends_update, ends_call=False)
        self._queue.compile()

    def _begin_update(self) -> None:
        self._scheduler_steps_before = {}
        self._hold, self._calls_before = SignalHold(), self._runner.device.training_calls
        self._hold.begin()

    def _end_update(self) -> None:
        self._hold.end()
        self._calls_before = None

    def _run_epoch(self, *args: Any) -> None:
        self.step.follow_hooks()
        with ExitStack() as stack:
            for finder in internals.rate_finders(self._trainer):
                hooks = {name: partial(self._once_a_call, getattr(finder, name)) for name in _BATCH_HOOKS}
                stack.enter_context(shadowed(finder, **hooks))
            try:
                self._stock.run(*args)
            except BaseException:
                finish([self._queue.abandon])
                raise
            if self._waiting:  # it was told to stop, or its loader was shorter than it said
                self._finish_call(trains_all=self._trainer.world_size > 1 and not self._trainer.should_stop)

    def _once_a_call(self, hook: Callable, *args: Any) -> None:
        """The finder takes one reading for each learning rate, and tells by that flag when."""
        with shadowed(self._trainer, accumulate_grad_batches=self.geometry.micro_batches):
            hook(*args)

    def _run_batch(self, fetcher: Any) -> None:
        if self._take_unheard_batches(fetcher):
            return
        # A process that ran its steps early and alone would wait for the others for ever.
        self._may_pause = bool(self._queue.waiting) and self._trainer.world_size == 1
        try:
            self._stock.advance(fetcher)
        except Deferred:
            internals.leave_batch(self._trainer, self._loop)
            return
        except BaseException:
            self._complete_update()
            raise
        finally:
            self._end_pause()
        if self._waiting and not internals.is_accumulating(self._trainer):  # the loader has yielded `None`
            self._finish_call(trains_all=True)

    def _pause_for_hook(self) -> None:
        """One before the step uses the weights or the optimizer's state, and earlier steps are waiting."""
        if self._may_pause and not self._queue.is_calling:
            self._may_pause, self._pause = False, ExitStack()
            self._pause.enter_context(self._queue.paused())

    def _end_pause(self) -> None:
        self._may_pause, pause, self._pause = False, self._pause, None
        if pause is not None:
            pause.close()

    def _complete_update(self) -> None:
        if self._calls_before is not None:
            finish([self._make_up, self._end_update])

    def _finish_call(self, trains_all: bool) -> None:
        try:
            self._begin_update()
            self._queue.train(is_last=True) if trains_all else self._queue.run()
            if not trains_all and len(self._waiting) < self._queue.geometry.per_update:
                self._calls_before = self._runner.device.training_calls  # it has only added to the gradients
            self._queue.deliver()
            self.step.updates.forget_earlier_steps()
        finally:
            self._complete_update()
        has_logs = any(ticket.step.logs for ticket in self._waiting)
        self._catch_up(self._waiting, 0)
        if has_logs:
            internals.publish_logs(self._trainer)

    def _validate(self) -> Any:
        with self._queue.paused() if self._queue.waiting else nullcontext():
            return self._stock.validate()

    def _step_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        if self._calls_before is not None:
            self._scheduler_steps_before[interval] = self._loop.scheduler_progress.total.ready
            self._stock.update_schedulers(interval, update_plateau_schedulers)
        elif self._trainer.lr_scheduler_configs:
            uninterrupted(self._stock.update_schedulers)(interval, update_plateau_schedulers)
        if interval == "epoch" or not internals.is_last_training_batch(self._trainer):
            if self._calls_before is not None:
                self._end_update()
            if self._waiting and not self._queue.waiting:
                self._resume_last_batch()

    def _resume_last_batch(self) -> None:
        *earlier, last = self._waiting
        self._catch_up(earlier, 1)
        if earlier:
            internals.enter_batch(self._trainer, last.step.batch, None)
        self._runner.replay_logs(last, _STAGE)

    def _catch_up(self, tickets: List[Ticket], later: int) -> None:
        """``later`` batches have been started since the last of these."""
        trainer, self._waiting = self._trainer, []
        for count, ticket in enumerate(tickets):
            batch = ticket.step.batch
            if self.step.has_listeners or ticket.step.logs:
                internals.enter_batch(trainer, batch, None)
                self._runner.replay_logs(ticket, _STAGE)
            if self.step.has_listeners:
                with self._as_before_update(len(tickets) - 1 - count + later):
                    internals.end_batch(trainer, "on_train_batch_end", ticket.result, batch, ticket.batch_idx)

    @contextmanager
    def _as_before_update(self, batches: int) -> Iterator[None]:
        """The counts and the learning rate read as they did for that batch. A checkpoint has those of its weights."""
        trainer, updates = self._trainer, self._loop.global_step - self._global_step_before
        groups = [group for each in trainer.optimizers for group in each.param_groups]
        save = trainer.save_checkpoint

        def rewind() -> None:
            stack.enter_context(internals.rewound(self._loop.batch_progress, batches))
            stack.enter_context(internals.without_updates(trainer, updates))
            self.step.hold_schedulers(stack)
            for group, rate in zip(groups, self._rates_before):
                if group.get("lr") is not rate:
                    stack.callback(_restore_rate, group, rate, group["lr"])
                    group["lr"] = rate

        def save_checkpoint(*args: Any, **kwargs: Any) -> None:
            stack.close()
            save(*args, **kwargs)
            rewind()

        with ExitStack() as stack, shadowed(trainer, save_checkpoint=save_checkpoint):
            uninterrupted(rewind)()
            yield

    def _make_up(self) -> None:
        loop = self._loop
        if self._calls_before == self._runner.device.training_calls:
            internals.uncount_optimizer_steps(self._trainer, loop.global_step - self._global_step_before)
            return
        if loop.global_step == self._global_step_before:
            internals.count_optimizer_step(self._trainer)
        if loop.batch_progress.current.processed < loop.batch_progress.current.started:
            loop.batch_progress.increment_processed()
        for interval in ("step", "epoch") if internals.is_last_training_batch(self._trainer) else ("step",):
            begun = loop.scheduler_progress.total.ready
            if self._scheduler_steps_before.setdefault(interval, begun) == begun:
                self._stock.update_schedulers(interval, False)


def _restore_rate(group: Dict[str, Any], shown: Any, real: Any) -> None:
    """Unless the hook has set one."""
    if group["lr"] is shown:
        group["lr"] = real
