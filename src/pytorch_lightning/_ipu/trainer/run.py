"""One call of ``fit``, ``validate``, ``test`` or ``predict``. Whatever it changes, ``close`` undoes."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Dict, List, Mapping, Optional

from ...trainer.states import RunningStage, TrainerFn
from ..base import placement
from ..base.interrupts import finish
from ..base.options import Geometry
from ..base.processes import Processes
from ..batching.batches import count_samples
from ..device.lockstep import Lockstep
from ..tape.patches import following_steps
from ..update import attribute
from . import ahead_of_time, autoreport, checkpoints, checks, gathering, internals
from .evaluation_loop import EvaluationLoop
from .loaders import LoaderConverter
from .steps import StepRunner
from .training_loop import TrainingLoop

if TYPE_CHECKING:
    from ... import Trainer
    from ...strategies.ipu import IPUStrategy

_STAGES = {
    TrainerFn.FITTING: [RunningStage.TRAINING, RunningStage.VALIDATING],
    TrainerFn.VALIDATING: [RunningStage.VALIDATING],
    TrainerFn.TESTING: [RunningStage.TESTING],
    TrainerFn.PREDICTING: [RunningStage.PREDICTING],
}


class Run:
    def __init__(self, trainer: "Trainer", strategy: "IPUStrategy", processes: Processes) -> None:
        assert trainer.state.fn is not None
        self._trainer, self._strategy, self._processes = trainer, strategy, processes
        self._stages: List[RunningStage] = _STAGES[trainer.state.fn]
        self._is_fit = trainer.state.fn == TrainerFn.FITTING
        self.loaders = LoaderConverter(trainer, processes)
        self._undo = ExitStack()
        self._has_announced = False
        self._loops: Dict[RunningStage, Any] = {}
        self._runner: Optional[StepRunner] = None

    def prepare_trainer(self) -> None:
        """Before any ``setup`` hook, since one may ask for ``estimated_stepping_batches`` and so load the data."""
        trainer, strategy, undo = self._trainer, self._strategy, self._undo
        internals.require_names(trainer)
        checks.check_trainer(trainer, self._stages, self._processes.count)
        undo.enter_context(internals.extension_points(trainer, self._stages))
        undo.enter_context(gathering.accepting_uneven_lists(trainer.lightning_module, self._processes))
        if strategy.autoreport:
            undo.enter_context(autoreport.reporting(strategy.autoreport_dir))
        undo.enter_context(internals.loaders_set_up_alone(trainer, self._stages))

    def convert_loader(self, loader: Any) -> Any:
        return self.loaders.convert(loader, self._strategy.options_for(self.loaders.stage))

    def prepare_device(self) -> None:
        """Once the module has its weights and its optimizer."""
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
        undo.enter_context(following_steps())
        runner = self._runner = StepRunner(trainer, self._stages, self._processes, lockstep)
        undo.enter_context(runner.metrics.watched())
        undo.enter_context(runner.showing_logs())
        for stage in self._stages:
            is_training = stage is RunningStage.TRAINING
            self._loops[stage] = (
                TrainingLoop(trainer, runner, undo) if is_training else EvaluationLoop(trainer, stage, runner, undo)
            )
        if runner.updates is not None:
            runner.updates.start(is_forced=strategy.whole_step)
            undo.enter_context(attribute.following(runner.updates))
        if strategy.compile_only:
            ahead_of_time.compile_stages(trainer, self._loops, runner)
            internals.leave_run()

    @property
    def training_loop(self) -> Any:
        """``None`` outside a fit, and before the module has its optimizer."""
        return self._loops.get(RunningStage.TRAINING)

    def receive(self, batch: Any, dataloader_idx: int) -> Any:
        """The transfer hooks, and then the cast."""
        stage, runner = self._trainer.state.stage, self._runner
        if runner is None or stage is None:
            return self._strategy.precision_plugin.cast_batch(batch)
        if runner.has_transfer_hooks:
            batch = internals.run_transfer_hooks(self._trainer.lightning_module, batch, dataloader_idx)
        return runner.caster.cast(
            batch, RunningStage.VALIDATING if stage is RunningStage.SANITY_CHECKING else stage, dataloader_idx
        )

    def begin_training_batch(self, batch: Any) -> None:
        if not self._has_announced:
            self._has_announced = True
            checks.announce_batching(self._trainer, Geometry.of(self._strategy.training_opts), count_samples(batch))

    @property
    def extra_state(self) -> Dict[str, Any]:
        state = {} if self._runner is None else self._runner.device.extra_state
        return state and {**state, **self._runner.updates.state_dict()}  # type: ignore[union-attr]

    def restore_optimizer(self, checkpoint: Mapping[str, Any]) -> None:
        assert self._runner is not None
        checkpoints.restore(self._trainer.optimizers, checkpoint, self._runner, self._processes.rank)

    def step(self, stage: RunningStage, arguments: Any) -> Any:
        return self._loops[stage].step(arguments)

    def close(self) -> None:
        finish([self._undo.close] if self._runner is None else [self._runner.close, self._undo.close])
