"""The queue of each stage of a run, and the weights and the device that the queues share."""

from typing import TYPE_CHECKING, Dict, Optional, Tuple

from ...trainer.states import RunningStage
from ..base.processes import Processes
from ..batching.lookahead import Lookahead
from ..device.cache import ProgramCache, StageSettings
from ..device.device import Device
from ..device.lockstep import Lockstep
from ..device.randomness import RandomStream
from ..device.weights import Weights
from ..schedule.caller import Caller
from ..schedule.forecast import Forecaster
from ..schedule.native_packing import NativePacking
from ..schedule.packing import EvaluationPacking, GuessingPacking
from ..schedule.queue import StepQueue
from ..tape.recorder import Recorder, active
from ..update.loss_scale import LossScale
from ..update.native import NativeUpdate

if TYPE_CHECKING:
    from ... import Trainer
    from ...strategies.ipu import IPUStrategy

HOOKS = {
    RunningStage.TRAINING: "training_step",
    RunningStage.VALIDATING: "validation_step",
    RunningStage.TESTING: "test_step",
    RunningStage.PREDICTING: "predict_step",
}


def running_stage(trainer: "Trainer") -> Optional[RunningStage]:
    """The sanity check counts as validation."""
    return RunningStage.VALIDATING if trainer.sanity_checking else trainer.state.stage


class Stages:
    """Builds the queues, each with its own tape and programs. One of them at a time holds the IPUs."""

    def __init__(self, trainer: "Trainer", processes: Processes, lockstep: Optional[Lockstep]) -> None:
        self._trainer, self.processes, self.lockstep = trainer, processes, lockstep
        self._strategy: IPUStrategy = trainer.strategy  # type: ignore[assignment]
        self._precision = self._strategy.precision_plugin.precision
        broadcast = processes.broadcast if lockstep is None else lockstep.broadcast
        self._broadcast = broadcast if processes.count > 1 else None
        self.weights = Weights(trainer.lightning_module, may_overflow=self._precision != "32-true")
        self.device = Device(self.weights, RandomStream(self._broadcast), is_shared=lockstep is not None)
        self.queues: Dict[RunningStage, StepQueue] = {}
        self.lookahead = {stage: Lookahead(halves=self._precision == "16-true") for stage in HOOKS}

    def current_queue(self) -> Optional[StepQueue]:
        """Returns the queue of the step that is running, or else that of the Trainer's stage."""
        recorder = active()
        supplier = None if recorder is None else recorder.tracker.step.supplier
        return supplier if isinstance(supplier, StepQueue) else self.queues.get(running_stage(self._trainer))  # type: ignore[arg-type]

    def evaluation_queue(self, stage: RunningStage) -> Tuple[StepQueue, EvaluationPacking]:
        """For the training stage, it takes steps that no update follows."""
        caller = self._caller(self._settings(stage, trains=False), None)
        packing = EvaluationPacking(caller)
        return self._queue(stage, caller, packing), packing

    def training_queue(self) -> Tuple[StepQueue, NativePacking]:
        trainer, precision, options = self._trainer, self._strategy.precision_plugin, self._strategy.training_opts
        update = NativeUpdate(
            trainer,
            self.weights,
            LossScale(precision.loss_scaling, precision.precision),
            float(trainer.gradient_clip_val or 0) or None,
            self._broadcast,
        )
        caller = self._caller(self._settings(RunningStage.TRAINING, trains=True), update)
        keeps_buffers = options.replication_factor * self.processes.count == 1 or not options.broadcast_buffers
        packing = NativePacking(caller, update, keeps_buffers)
        return self._queue(RunningStage.TRAINING, caller, packing), packing

    def _caller(self, settings: StageSettings, update: Optional[NativeUpdate]) -> Caller:
        return Caller(
            ProgramCache(settings, self.weights, self.device, update, self.lockstep), self.weights, self.device
        )

    def _queue(self, stage: RunningStage, caller: Caller, packing: GuessingPacking) -> StepQueue:
        reader = Forecaster(caller, packing, self.lookahead[stage])
        return StepQueue(caller, Recorder(self.weights, self._precision), packing, reader)

    def _settings(self, stage: RunningStage, trains: bool) -> StageSettings:
        strategy, given = self._strategy, self._strategy.given_options
        return StageSettings(
            stage,
            HOOKS[stage],
            strategy.options_for(stage if trains else RunningStage.VALIDATING),
            has_own_options=given.training is None and (trains or given.inference is None),
            has_own_iterations=given.inference is None,
            cache_folder=strategy.executable_cache_dir,
            compiles_only=strategy.compile_only,
            max_compiles=strategy.max_compiles,
            compilations=strategy.compilations,
            executors=strategy.poptorch_models,
        )
