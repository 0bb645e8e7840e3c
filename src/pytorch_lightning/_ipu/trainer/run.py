"""One call of ``fit``, ``validate``, ``test`` or ``predict``. Whatever it changes, ``close`` undoes."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Dict, List, Mapping, Optional

from ...trainer.states import RunningStage, TrainerFn
from ..base import placement
from ..base.interrupts import finish
from ..base.options import Geometry
from ..base.processes import Processes
from ..base.watches import leaving_no_watch
from ..batching.batches import count_samples
from ..device.lockstep import Lockstep
from ..device.retention import Retention
from ..tape.patches import following_steps
from ..update import attribute
from . import ahead_of_time, autoreport, checkpoints, checks, gathering, internals
from .backports import extension_points
from .evaluation_loop import EvaluationLoop
from .loaders import LoaderConverter
from .services import Services
from .stages import Stages, running_stage
from .strategy_protocol import ConfiguredStrategy
from .training_loop import TrainingLoop

if TYPE_CHECKING:
    from ... import Trainer

_STAGES = {
    TrainerFn.FITTING: [RunningStage.TRAINING, RunningStage.VALIDATING],
    TrainerFn.VALIDATING: [RunningStage.VALIDATING],
    TrainerFn.TESTING: [RunningStage.TESTING],
    TrainerFn.PREDICTING: [RunningStage.PREDICTING],
}


class Run:
    """Owns the loops, the queues and the patches of one call of the Trainer, from its set-up to its end.

    The strategy makes it, and calls :meth:`prepare_trainer`, :meth:`prepare_device` and :meth:`close` in this order.
    Each change to the Trainer or to a class goes onto one stack, so that ``close`` can undo it however far the run has
    come.
    """

    def __init__(
        self, trainer: "Trainer", strategy: ConfiguredStrategy, processes: Processes, retention: Retention
    ) -> None:
        assert trainer.state.fn is not None
        self._trainer, self._strategy, self._processes, self._retention = trainer, strategy, processes, retention
        self._stages: List[RunningStage] = _STAGES[trainer.state.fn]
        self._is_fit = trainer.state.fn == TrainerFn.FITTING
        self.loaders = LoaderConverter(trainer, processes)
        self._undo = ExitStack()
        self._has_announced = False
        #: It is ``None`` outside a fit, and until the module has its optimizer.
        self.training_loop: Optional[TrainingLoop] = None
        self._evaluation_loops: Dict[RunningStage, EvaluationLoop] = {}
        self._services: Optional[Services] = None

    def prepare_trainer(self) -> None:
        """Checks the Trainer, and makes its loops ask the strategy.

        Call it before any ``setup`` hook, since one may ask for ``estimated_stepping_batches`` and so load the data.
        """
        trainer, strategy, undo = self._trainer, self._strategy, self._undo
        internals.require_names(trainer)
        checks.check_trainer(trainer, self._stages, self._processes.count)
        undo.enter_context(extension_points(trainer, self._stages))
        undo.enter_context(gathering.accepting_uneven_lists(trainer.lightning_module, self._processes))
        if strategy.autoreport:
            undo.enter_context(autoreport.reporting(strategy.autoreport_dir))
        undo.enter_context(internals.loaders_set_up_alone(trainer, self._stages))

    def convert_loader(self, loader: Any) -> Any:
        return self.loaders.convert(loader, self._strategy.options_for(self.loaders.stage))

    def prepare_device(self) -> None:
        """Builds the queues and the loops, once the module has its weights and its optimizer.

        With ``compile_only`` it then compiles the steps, and leaves the run.
        """
        trainer, strategy, module, undo = self._trainer, self._strategy, self._trainer.lightning_module, self._undo
        if self._is_fit:
            checks.check_training(trainer, Geometry.of(strategy.training_opts))
            checks.check_backward_hooks(module)
            self._processes.share_weights(module)
        for stage in self._stages:
            if stage is RunningStage.TRAINING or not self._is_fit or trainer.enable_validation:
                placement.check_ipus(
                    placement.declared_blocks(module), strategy.options_for(stage), not strategy.compile_only
                )
        strategy.poptorch_models.clear()
        is_shared = self._is_fit and self._processes.count > 1
        lockstep = undo.enter_context(Lockstep(self._processes)) if is_shared else None
        undo.enter_context(leaving_no_watch())
        undo.enter_context(following_steps())
        stages = Stages(trainer, self._processes, lockstep, self._retention)
        services = self._services = Services(trainer, stages, undo)
        for stage in reversed(self._stages):
            if stage is RunningStage.TRAINING:
                self.training_loop = TrainingLoop(trainer, services, undo)
            else:
                self._evaluation_loops[stage] = EvaluationLoop(trainer, stage, services, undo)
        if self.training_loop is not None:
            self.training_loop.updates.start(is_forced=strategy.whole_step)
            undo.enter_context(attribute.following(self.training_loop.updates))
        if strategy.compile_only:
            loops: Dict[RunningStage, Any] = {RunningStage.TRAINING: self.training_loop, **self._evaluation_loops}
            ahead_of_time.compile_stages(trainer, {stage: loops[stage] for stage in self._stages})
            internals.leave_run()

    def transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Runs the user's transfer hooks, which Lightning leaves to the strategy."""
        if self._services is not None and self._services.has_transfer_hooks:
            batch = internals.run_transfer_hooks(self._trainer.lightning_module, batch, dataloader_idx)
        if batch is None and self.training_loop is not None and self._trainer.training:
            self.training_loop.note_missing_batch()
        return batch

    def cast(self, batch: Any, dataloader_idx: int) -> Any:
        """Returns the batch as its step is to get it, and makes the float16 copies that are sent."""
        stage = running_stage(self._trainer)
        if self._services is None or stage not in self._services.stages.queues:
            return self._strategy.precision_plugin.cast_batch(batch)
        return self._services.caster.cast(batch, (stage, dataloader_idx), self._services.stages.queues[stage].staging)

    def begin_training_batch(self, batch: Any) -> None:
        if not self._has_announced:
            self._has_announced = True
            checks.announce_batching(self._trainer, Geometry.of(self._strategy.training_opts), count_samples(batch))

    @property
    def extra_state(self) -> Dict[str, Any]:
        """Returns what a checkpoint needs besides torch's optimizer state. It is empty before the first update."""
        if self._services is None or self.training_loop is None:
            return {}
        state = self._services.stages.device.extra_state
        return state and {**state, **self.training_loop.updates.state_dict()}

    def restore_optimizer(self, checkpoint: Mapping[str, Any]) -> None:
        """Loads a checkpoint's optimizer state, and the extra state that came with it."""
        assert self._services is not None
        extra_state = checkpoints.restore(self._trainer.optimizers, checkpoint, self._services.stages)
        if self.training_loop is not None:
            self.training_loop.updates.load_state_dict(extra_state)

    def step(self, stage: RunningStage, arguments: Any) -> Any:
        """Runs a step of validation, testing or prediction, and returns its result."""
        return self._evaluation_loops[stage].step(arguments)

    @property
    def last_good_step(self) -> Optional[int]:
        """Returns the step of the module's weights if later results were lost on the device, and else ``None``.

        Ask once the run is closed.
        """
        stages = None if self._services is None else self._services.stages
        if stages is None or not (stages.weights.is_behind or stages.device.has_lost_state):
            return None
        return stages.weights.step_on_host

    def close(self, has_succeeded: bool) -> None:
        """Leaves the results with the module and its optimizer, frees the IPUs, and undoes all patches.

        The programs outlast only a run that has succeeded, and whose purpose was not to compile or profile them.
        """
        steps = [] if self.training_loop is None else [self.training_loop.updates.close]
        retains = has_succeeded and not (self._strategy.compile_only or self._strategy.autoreport)
        if self._services is not None:
            stages = self._services.stages
            steps += [stages.retain_programs if retains else self._retention.clear, stages.device.close]
        finish([*steps, self._undo.close])
