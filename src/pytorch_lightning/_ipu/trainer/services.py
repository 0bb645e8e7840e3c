"""What the loops of all stages use in the same way."""

from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Iterator

from ...trainer.states import RunningStage
from ...utilities.model_helpers import is_overridden
from ..schedule.queue import StepQueue
from ..tape.step import Step
from . import internals
from .casting import BatchCaster
from .costs import CostReport
from .hook_watch import HookWatch
from .logging import Logging
from .metrics import Metrics
from .stages import Stages

if TYPE_CHECKING:
    from ... import Trainer

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class Services:
    """Holds one run's cast of the batches, its waiting logs and metrics, and its watch over the user's hooks."""

    def __init__(self, trainer: "Trainer", stages: Stages, undo: ExitStack) -> None:
        self._trainer, self.stages = trainer, stages
        self.caster = BatchCaster(trainer.precision_plugin)  # type: ignore[arg-type]
        self.logging, self.metrics, self.costs = Logging(trainer, stages), Metrics(trainer, stages), CostReport(stages)
        self.has_transfer_hooks = internals.overrides_any(trainer, _TRANSFER_HOOKS)
        self._hooks = HookWatch(trainer, stages.weights, self.caster, self.costs)
        for context in (self.metrics.watched(), self.logging.deferring(), self._hooks.watching()):
            undo.enter_context(context)

    def begin_loader(self, stage: RunningStage, queue: StepQueue, dataloader_idx: int) -> None:
        """Looks again at what a hook may have changed since the last pass over a loader."""
        trainer, lookahead = self._trainer, self.stages.lookahead[stage]
        self.metrics.follow_module()
        self._hooks.forget_hooks()
        queue.reader.forget_guesses()
        queue.caller.cache.settings.period = trainer.current_epoch, dataloader_idx
        combined, lookahead.fetcher = internals.combined_loader_of(trainer, stage), internals.fetcher_of(trainer, stage)
        is_alone = combined is not None and (
            internals.mode_of(combined) == "sequential" or combined.flattened[0] is combined.iterables
        )
        can_foresee = is_alone and not self.has_transfer_hooks and self.stages.processes.count == 1
        lookahead.combined, lookahead.loader_index = combined if can_foresee else None, dataloader_idx
        lookahead.may_end_early = stage is RunningStage.TRAINING and is_overridden(
            "on_train_batch_start", trainer.lightning_module
        )

    @contextmanager
    def recording(self, queue: StepQueue, step: Step) -> Iterator[None]:
        with queue.recording(step, self.caster.halves()):
            yield
        self.caster.learn(step)
        self.costs.note_copies(queue.caller.cache.settings.step_name)
