"""What the loops of all stages use in the same way."""

from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Iterator

from ...trainer.states import RunningStage
from ...utilities.model_helpers import is_overridden
from ..batching.batches import batches_per_round
from ..batching.workers import Grouping
from ..schedule.queue import StepQueue
from ..tape.step import Step
from . import internals
from .casting import BatchCaster
from .costs import CostReport
from .hook_watch import HookWatch
from .logging import DeferredLogging
from .metrics import DeferredMetrics
from .stages import Stages

if TYPE_CHECKING:
    from ... import Trainer

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class Services:
    """Holds one run's cast of the batches, its waiting logs and metrics, and its watch over the user's hooks."""

    def __init__(self, trainer: "Trainer", stages: Stages, undo: ExitStack) -> None:
        self._trainer, self.stages = trainer, stages
        self.caster = BatchCaster(trainer.precision_plugin)  # type: ignore[arg-type]
        self.logging = DeferredLogging(trainer, stages)
        self.metrics = DeferredMetrics(trainer, stages)
        self.costs = CostReport(stages)
        self.has_transfer_hooks = internals.overrides_any(trainer, _TRANSFER_HOOKS)
        self._hooks = HookWatch(trainer, stages, self.caster, self.costs)
        for context in (self.metrics.watched(), self.logging.deferring(), self._hooks.watching()):
            undo.enter_context(context)

    def begin_loader(self, stage: RunningStage, queue: StepQueue, dataloader_idx: int, batches: float) -> None:
        """Begins a pass of ``batches`` batches over a loader, and looks again at what a hook may have changed."""
        self.metrics.follow_module()
        self._hooks.forget_hooks()
        queue.reader.forget_guesses()
        queue.repeater.forget()
        queue.recorder.tails.begin_pass()
        training = self.stages.queues.get(RunningStage.TRAINING)
        waiting = [] if training is None or training is queue else training.backlog.steps
        queue.recorder.autograd.interrupts_update = bool(waiting) and not waiting[-1].ends_update
        if queue.replayer.word is not None:
            queue.replayer.word.begin_pass()
        queue.caller.cache.settings.period = self._trainer.current_epoch, dataloader_idx
        self._connect_loader(stage, queue, dataloader_idx, batches)

    def _connect_loader(self, stage: RunningStage, queue: StepQueue, dataloader_idx: int, batches: float) -> None:
        """Lets forecasts look ahead in the loader, and its workers group batches, if each batch comes from it alone."""
        trainer, lookahead = self._trainer, self.stages.lookahead[stage]
        combined = internals.combined_loader_of(trainer, stage)
        lookahead.fetcher = internals.fetcher_of(trainer, stage)
        is_alone = combined is not None and (
            internals.mode_of(combined) == "sequential" or combined.flattened[0] is combined.iterables
        )
        can_foresee = is_alone and not self.has_transfer_hooks and self.stages.processes.count == 1
        lookahead.combined = combined if can_foresee else None
        lookahead.loader_index = dataloader_idx
        lookahead.may_end_early = stage is RunningStage.TRAINING and is_overridden(
            "on_train_batch_start", trainer.lightning_module
        )
        queue.repeater.is_loader_plain = is_alone and combined.is_plain(dataloader_idx)
        if combined is not None:
            combined.around_fetch = queue.staging.watching_loader
        if is_alone:
            halves = trainer.precision_plugin.precision == "16-true" and not self.has_transfer_hooks
            size = batches_per_round(queue.packing.geometry.micro_batches)
            combined.group_batches(Grouping(size, batches, halves, lookahead.may_end_early))

    @contextmanager
    def recording(self, queue: StepQueue, step: Step) -> Iterator[None]:
        """Records a step as ``StepQueue.recording`` does, and notes what it costs and which inputs it takes."""
        self.stages.recall_loans()
        with self.costs.timing_python(queue), queue.recording(step, self.caster.halves()):
            yield
        self.caster.learn(step)
        self.costs.note_copies(queue.caller.cache.settings.step_name)

    def deliver(self, queue: StepQueue) -> None:
        """Hands out the results of the steps that the device has run, and then lets go of their batches."""
        steps = queue.deliver()
        self.logging.show(steps)
        queue.staging.end_call()
        for step in steps:
            step.release()
