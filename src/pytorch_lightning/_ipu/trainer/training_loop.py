"""Lightning's training loop, for an IPU that takes several batches in one call.

Lightning runs each batch from its start hooks to its end hooks, as on the CPU. The step only goes onto the tape, and
waits in the queue. The update of the call's last batch has the device run them all.
"""

from collections import OrderedDict
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ...trainer.states import RunningStage
from ...utilities.exceptions import MisconfigurationException
from ...utilities.model_helpers import is_overridden
from ..base.interrupts import finish, uninterrupted
from ..base.options import Geometry
from ..base.patching import shadowed
from ..batching.batches import count_samples, filled
from ..batching.missing import may_yield_none
from ..schedule.queue import StepQueue
from ..tape.step import Step
from . import hook_scan, internals
from .closure import PlainClosure
from .counting import CallCounter
from .log_folding import BatchContext
from .services import Services
from .shortcut import Shortcut
from .updates import Updates

if TYPE_CHECKING:
    from ... import Trainer

_STAGE = RunningStage.TRAINING


class _BatchInCall(NamedTuple):
    """The batch that is being optimized, and its place in its call."""

    step: Step
    ends_call: bool
    ends_epoch: bool


class TrainingLoop:
    """Wraps Lightning's training loop for one fit, so that several batches share a call of the device.

    It takes the optimization of each batch from Lightning, and ends a call early if an epoch or the run does. Each
    ``stock`` in this class is the method of Lightning's that has been wrapped.
    """

    def __init__(self, trainer: "Trainer", services: Services, undo: ExitStack) -> None:
        self._trainer, self._services = trainer, services
        self._loop: Any = trainer.fit_loop.epoch_loop
        self._queue, native_packing = services.stages.training_queue()
        services.stages.queues[_STAGE] = services.stages.weights.training_queue = self._queue
        self._backlog = self._queue.backlog
        self.updates = Updates(trainer, self._queue, native_packing)
        self._closure = PlainClosure(trainer, self.updates, self._queue, services.caster)
        self._counter = CallCounter(trainer, self._queue, undo)
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self._accumulation = trainer.accumulate_grad_batches  # the flag that the options follow at present
        self._row_size = 0  # the samples in the first batch of this update
        self._in_call: Optional[_BatchInCall] = None  # set while a batch is being optimized
        self._forward_only: Optional[StepQueue] = None  # the queue for steps that no update follows
        self._until_batch_ends = ExitStack()
        self._is_new_pass = True
        self._shortcut = Shortcut(trainer, self._queue, self._closure, self._counter, self)
        self._follow_hooks()
        loop = self._loop
        undo.enter_context(shadowed(trainer.fit_loop, run=partial(self._run_fit, trainer.fit_loop.run)))
        undo.enter_context(shadowed(loop, run=partial(self._run_epoch, loop.run)))
        undo.enter_context(shadowed(loop, advance=partial(self._run_batch, loop.advance)))
        undo.enter_context(shadowed(loop.val_loop, run=partial(self._validate, loop.val_loop.run)))
        undo.enter_context(internals.publishing_only_updates(trainer))

    def _follow_hooks(self) -> None:
        """Decides from the user's hooks which parts of Lightning's loop can be left out."""
        trainer = self._trainer
        self._callbacks = list(trainer.callbacks)  # type: ignore[attr-defined]
        self._is_plain = self._is_automatic and not hook_scan.watches_update(trainer)
        self._has_listeners = hook_scan.watches_batches(trainer, hook_scan.BATCH_HOOKS)
        self._may_skip_loop = self._is_plain and not (self._has_listeners or self._services.has_transfer_hooks)
        # Otherwise the user's code goes on after `optimizer_step`, and may add to the step.
        self._ends_with_update = self._is_automatic and not is_overridden("optimizer_step", trainer.lightning_module)

    # What Lightning asks about accumulation

    @property
    def geometry(self) -> Geometry:
        """Returns the geometry of a call. It follows a change of ``accumulate_grad_batches`` once no step waits."""
        if self._accumulation != self._trainer.accumulate_grad_batches and not self._backlog.steps:
            self._accumulation = self._trainer.accumulate_grad_batches
            self.updates.use_options(self._trainer.strategy.training_opts)  # type: ignore[attr-defined]
        return self._queue.packing.geometry

    def ends_call(self, batches: int) -> bool:
        """Tells whether Lightning is to count a step, now that the epoch has had this many batches."""
        return self._counter.is_counting or batches % self.geometry.micro_batches == 0

    @property
    def is_within_call_at_update(self) -> bool:
        """Tells whether the batch ends an update of a call that has further device iterations."""
        return self._in_call is not None and self._in_call.step.ends_update and not self._in_call.ends_call

    # One batch

    def _run_batch(self, stock: Callable, fetcher: Any) -> None:
        """Runs one batch through Lightning's loop, after any batches before it that can do without the loop."""
        if self._is_new_pass:
            self._begin_pass()
        elif self._callbacks != self._trainer.callbacks:  # type: ignore[attr-defined]
            self._follow_hooks()
            self._queue.repeater.forget()  # a new hook may need outputs that the repetitions lack
        self._queue.staging.rows = self.geometry.micro_batches
        self._queue.repeater.note_users_python()
        if self._may_skip_loop and self._queue.repeater:
            fetcher = self._shortcut.take_batches(fetcher)
            if fetcher is None:
                return
            self._queue.repeater.note_users_python()
        self._counter.begin_batch()
        self._services.costs.ignore_copies()
        with self._until_batch_ends:
            stock(fetcher)
        self._services.costs.note_copies("on_train_batch_end")
        if self._backlog.steps:
            self._after_missing_batch()

    @uninterrupted
    def optimize(self, stock: Callable[[], Any], arguments: Dict[str, Any]) -> Any:
        """Takes the place of Lightning's automatic or manual optimization, which takes its batch from ``arguments``."""
        self.refuse_changes()
        self.updates.follow_weights()
        if internals.skips_backward(self._trainer):
            return self._run_forward_only(stock, arguments["batch"])
        in_call = self._in_call = self._place_in_call(arguments)
        if not (in_call.ends_call or self._is_automatic):
            self._hold_schedulers()
        try:
            outputs = self._repeat(arguments, in_call) if self._is_plain and self._queue.repeater else None
            if in_call.ends_call:
                self._shortcut.takes_call_ends = outputs is not None
            if outputs is not None:
                return outputs
            with self._counter.counting_on_a_copy():
                return self._optimize(stock, arguments, in_call)
        finally:
            self._in_call = None
            if in_call.ends_call and self._backlog.has_run(in_call.step):
                self._counter.count_batch_and_call()

    def _repeat(self, arguments: Dict[str, Any], in_call: _BatchInCall) -> Optional[Dict[str, Any]]:
        """Repeats the step without the tape, makes the call if it is due, and returns the outputs, or else ``None``."""
        outputs = self._closure.repeat(
            in_call.step, [*arguments.values()], self._loop.batch_idx, self.geometry.per_update
        )
        if outputs is not None and in_call.ends_call:
            self._trainer.strategy.optimizer_step(self._trainer.optimizers[0], lambda: None)
        return outputs

    def update_after(self, step: Step) -> None:
        """Makes and counts the call that this repeated step ends, for a batch that goes without Lightning's loop."""
        self._in_call = _BatchInCall(step, ends_call=True, ends_epoch=False)
        try:
            self._trainer.strategy.optimizer_step(self._trainer.optimizers[0], lambda: None)
        finally:
            self._in_call = None
            if self._backlog.has_run(step):
                self._counter.count_batch_and_call()
        self.updates.follow_weights()

    @property
    def has_repeated_step(self) -> bool:
        """Tells whether the batch's step waits in the queue already, so that its update needs no closure."""
        return (
            self._in_call is not None
            and self._backlog.running is None
            and self._in_call.step in self._backlog.steps[-1:]
        )

    def call_device(self) -> None:
        """Has the device run the steps that wait, and hands their results to Lightning."""
        self._queue.flush(is_last=self._in_call is None or self._in_call.ends_epoch)
        self.updates.end_call()
        self._services.deliver(self._queue)

    def call_step(self, arguments: Sequence[Any]) -> Any:
        """Calls the module's ``training_step``, or replays it."""
        module = self._trainer.lightning_module
        if self._backlog.running is None:
            return module.training_step(*arguments)
        return self._queue.replayer.call_step(module, "training_step", arguments)

    def _optimize(self, stock: Callable[[], Any], arguments: Dict[str, Any], in_call: _BatchInCall) -> Any:
        """Runs the batch's optimization on the tape, with Lightning's closure or with the plain one."""
        if self._is_plain:
            place = self._loop.batch_idx, self.geometry.per_update, in_call.step.ends_update
            stock = partial(self._closure.optimize, arguments, *place, self._has_listeners)
        if in_call.step.ends_update and self._ends_with_update:
            return stock()  # it leads to `IPUStrategy.optimizer_step`
        with self.on_device():
            outputs = stock()
        return outputs  # noqa: RET504  # until here the variable keeps the stand-ins alive

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Records what runs within it as the batch's step, and then calls the device if that step is the call's last.

        Within a step that is being recorded already, or outside of any batch, it does nothing.
        """
        in_call = self._in_call
        if in_call is None or self._backlog.running is not None or not in_call.step.is_running:
            yield
            return
        with self._services.recording(self._queue, in_call.step), self.updates.during(in_call.step):
            yield
        self._services.stages.device.draws_on_host |= in_call.step.draws
        if in_call.ends_call:
            self.call_device()
        self._queue.weights.serve_unwatched_views()

    def _place_in_call(self, arguments: Dict[str, Any]) -> _BatchInCall:
        """Makes the step for the current batch, and works out whether it ends an update, a call or the epoch."""
        trainer, geometry, count = self._trainer, self.geometry, self._loop.batch_progress.current.ready
        if self.updates.needs_even_rows:
            arguments["batch"] = self._as_long_as_its_row(arguments["batch"], (count - 1) % geometry.per_update)
        step, ends_epoch = self._queue.new_step(arguments["batch"]), internals.is_last_training_batch(trainer)
        step.context = BatchContext.current(trainer)
        step.ends_update = ends_epoch or count % geometry.per_update == 0
        if not ends_epoch:
            step.later_batches = int(min(-count % geometry.micro_batches, trainer.num_training_batches - count))
        return _BatchInCall(step, not step.later_batches, ends_epoch)

    def _as_long_as_its_row(self, batch: Any, position: int) -> Any:
        """Fills a short batch up to the size of its update's first, as replicas that each make the update require."""
        if not position:
            self._row_size = count_samples(batch)
        return filled(batch, self._row_size) if count_samples(batch) < self._row_size else batch

    def _hold_schedulers(self) -> None:
        """Keeps the schedulers still for this batch.

        In manual optimization too, only a call's last batch moves them.
        """
        configured = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        for scheduler in (*configured, *hook_scan.held(self._trainer, (LRScheduler, ReduceLROnPlateau))):
            self._until_batch_ends.enter_context(shadowed(scheduler, step=lambda *args, **kwargs: None))

    def refuse_changes(self) -> None:
        """Refuses a change of the Trainer's or the module's flags that the waiting steps cannot follow."""
        trainer = self._trainer
        if trainer.lightning_module.automatic_optimization != self._is_automatic:
            raise MisconfigurationException(
                "`automatic_optimization` has changed during the fit, which an IPU cannot follow. Use manual"
                " optimization throughout, or call `fit` once for each part."
            )
        if self._backlog.steps and self._accumulation != trainer.accumulate_grad_batches:
            raise MisconfigurationException(
                f"`accumulate_grad_batches` changes to {trainer.accumulate_grad_batches} between two batches that the"
                " IPU runs together. Change it in `on_train_epoch_start`, or after a batch that ends an update."
            )

    def _run_forward_only(self, stock: Callable[[], Any], batch: Any) -> Any:
        """Runs a step that no update follows, as in the last epoch of ``StochasticWeightAveraging``."""
        if self._forward_only is None:
            self._forward_only, _ = self._services.stages.evaluation_queue(_STAGE)
        queue = self._forward_only
        step = queue.new_step(batch)
        step.context = BatchContext.current(self._trainer)
        without_update = shadowed(self._trainer.optimizers[0], step=lambda closure: closure())
        with without_update, self._services.recording(queue, step):
            outputs = stock()
        queue.flush()
        self._services.deliver(queue)
        return outputs

    # Calls that end without their last step

    def note_missing_batch(self) -> None:
        """Prepares for a ``None`` batch, for which Lightning leaves out the step, ``zero_grad`` and the update."""
        if self._is_automatic and self.geometry.per_update > 1:
            self.updates.keep_gradients_if_possible("the loader may yield `None` for a batch of an update")

    def _after_missing_batch(self) -> None:
        """Runs the steps that still wait, if the batch that should have ended their update or call had no step."""
        geometry, count = self.geometry, self._loop.batch_progress.current.ready
        last, ends_epoch = self._backlog.steps[-1], internals.is_last_training_batch(self._trainer)
        if not last.ends_update and (ends_epoch or count % geometry.per_update == 0):
            last.ends_update = not self._is_automatic  # each replica's step has called the optimizer itself
            self._end_call_early()
        elif ends_epoch or count % geometry.micro_batches == 0:
            self._end_call_early()

    @uninterrupted
    def _end_call_early(self) -> None:
        """Runs, counts and logs a call whose last batch will not come."""
        try:
            self.updates.follow_weights()
            self.call_device()
        finally:
            self._counter.count_call()
        internals.publish_logs(self._trainer)

    # Epochs

    def _run_fit(self, stock: Callable[[], None]) -> None:
        with self._services.costs.noticing_host_only(self._queue):
            stock()

    def _run_epoch(self, stock: Callable, *args: Any) -> None:
        """Runs an epoch, and leaves no step waiting, however it ends."""
        self._follow_hooks()
        self._is_new_pass = True
        with ExitStack() as stack:
            for finder in internals.rate_finders(self._trainer):
                hooks = {name: partial(self._once_a_call, getattr(finder, name)) for name in hook_scan.BATCH_HOOKS}
                stack.enter_context(shadowed(finder, **hooks))
            stack.enter_context(internals.with_cached_signature(self._trainer))
            stack.enter_context(self._shortcut.agenda.sparing_the_bar())
            try:
                stock(*args)
                if self._backlog.steps:  # it was told to stop, or its loader was shorter than it said
                    self._end_call_early()
            except BaseException:
                finish([self._queue.abandon, self._counter.count_call])
                raise

    def _begin_pass(self) -> None:
        trainer = self._trainer
        self._is_new_pass = False
        left = trainer.num_training_batches - self._loop.batch_progress.current.ready
        self._services.begin_loader(_STAGE, self._queue, 0, left)
        self.updates.expect_batches(trainer.num_training_batches, self.geometry)
        if may_yield_none(internals.combined_loader_of(trainer, _STAGE).iterables):
            self.note_missing_batch()

    def _once_a_call(self, hook: Callable, *args: Any) -> None:
        """Calls a hook of the learning rate finder so that it takes one reading for each call.

        The finder tells by ``accumulate_grad_batches`` when a reading is due.
        """
        with shadowed(self._trainer, accumulate_grad_batches=self.geometry.micro_batches):
            hook(*args)

    def _validate(self, stock: Callable[[], Any]) -> Any:
        """Runs a validation. Between two batches of a call, it first gets the CPU's weights, buffers and logs."""
        if self._backlog.steps:
            self._queue.staging.recall_loans()
            with internals.as_in_training(self._trainer):
                self._queue.weights.expose()
                self._services.logging.show_waiting()
                internals.publish_logs(self._trainer)
        return stock()

    # Compiling ahead of time

    def compile(self, batches: Iterator[List[Any]]) -> None:
        """Compiles the first update. Each of ``batches`` holds the arguments of a step."""
        trainer, loop = self._trainer, self._loop
        self._begin_pass()
        for batch_idx, given in zip(range(self.geometry.per_update), batches):
            arguments = OrderedDict(zip(("batch", "batch_idx"), given))
            stock = partial(type(loop.manual_optimization).run, loop.manual_optimization, arguments)
            if self._is_automatic:
                automatic = loop.automatic_optimization
                stock = partial(type(automatic).run, automatic, trainer.optimizers[0], batch_idx, arguments)
            with shadowed(loop.batch_progress.current, ready=batch_idx + 1), self._until_batch_ends:
                self.updates.follow_weights()
                in_call = self._place_in_call(arguments)._replace(ends_call=False)
                if not self._is_automatic:
                    self._hold_schedulers()
                with shadowed(self, _in_call=in_call), self._counter.counting_on_a_copy():
                    self._optimize(stock, arguments, in_call)
        self._queue.compile()
