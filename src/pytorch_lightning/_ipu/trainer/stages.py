"""The queue of each stage of a run, and the weights and the device that the queues share."""

from typing import TYPE_CHECKING, Dict, Optional, Tuple

from ...trainer.states import RunningStage
from ..base.processes import Processes
from ..batching.lookahead import Lookahead
from ..device.cache import ProgramCache
from ..device.device import Device
from ..device.lockstep import Lockstep
from ..device.randomness import RandomStream
from ..device.retention import Retention
from ..device.settings import StageSettings
from ..replay.word import StaticGraphPromise
from ..schedule.caller import Caller
from ..schedule.forecast import Forecaster
from ..schedule.native_packing import NativePacking
from ..schedule.packing import EvaluationPacking, GuessingPacking
from ..schedule.queue import StepQueue
from ..tape.recorder import Recorder, active
from ..update.loss_scale import LossScale
from ..update.native import NativeUpdate
from .strategy_protocol import ConfiguredStrategy

if TYPE_CHECKING:
    from ... import Trainer

HOOKS = {
    RunningStage.TRAINING: "training_step",
    RunningStage.VALIDATING: "validation_step",
    RunningStage.TESTING: "test_step",
    RunningStage.PREDICTING: "predict_step",
}


def running_stage(trainer: "Trainer") -> Optional[RunningStage]:
    """Returns the Trainer's stage. The sanity check counts as validation."""
    return RunningStage.VALIDATING if trainer.sanity_checking else trainer.state.stage


class Stages:
    """Builds the queues of a run, each with its own tape and programs, and holds the weights and the device.

    One queue at a time has the IPUs.
    """

    def __init__(
        self, trainer: "Trainer", processes: Processes, lockstep: Optional[Lockstep], retention: Retention
    ) -> None:
        self._trainer, self.processes, self.lockstep, self._retention = trainer, processes, lockstep, retention
        self._strategy: ConfiguredStrategy = trainer.strategy  # type: ignore[assignment]
        self._precision = self._strategy.precision_plugin.precision
        broadcast = processes.broadcast if lockstep is None else lockstep.broadcast
        self._broadcast = broadcast if processes.count > 1 else None
        self.weights = retention.weights_for(trainer.lightning_module, self._precision)
        self.device = Device(self.weights, RandomStream(self._broadcast), is_shared=lockstep is not None)
        self.queues: Dict[RunningStage, StepQueue] = {}
        self.lookahead = {stage: Lookahead(halves=self._precision == "16-true") for stage in HOOKS}

    def current_queue(self) -> Optional[StepQueue]:
        """Returns the queue of the step that is running, or else that of the Trainer's stage."""
        recorder = active()
        supplier = None if recorder is None else recorder.tracker.step.supplier
        return supplier if isinstance(supplier, StepQueue) else self.queues.get(running_stage(self._trainer))  # type: ignore[arg-type]

    def evaluation_queue(self, stage: RunningStage) -> Tuple[StepQueue, EvaluationPacking]:
        """Returns a new queue with inference programs.

        For the training stage, it takes steps that no update follows.
        """
        caller = self._caller(self._settings(stage, trains=False), None)
        packing = EvaluationPacking(caller)
        return self._queue(stage, caller, packing), packing

    def training_queue(self) -> Tuple[StepQueue, NativePacking]:
        """Returns a new queue for training, which begins with PopART's update."""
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
        """Builds a queue, with the graph and the programs that an earlier run has left for this stage."""
        reader = Forecaster(caller, packing, self.lookahead[stage])
        graph, caller.cache.programs = self._retention.take(stage, caller.cache.settings)
        self.device.adopt(caller.cache.programs)
        is_manual = stage is RunningStage.TRAINING and not self._trainer.lightning_module.automatic_optimization
        word = StaticGraphPromise(HOOKS[stage]) if self._strategy.static_graph and not is_manual else None
        return StepQueue(caller, Recorder(self.weights, self._precision, graph), packing, reader, word)

    def recall_loans(self) -> None:
        """Has all queues copy the inputs that their waiting steps have only borrowed from the batches."""
        for queue in self.queues.values():
            queue.staging.recall_loans()

    def retain_programs(self) -> None:
        """Leaves the programs to the Trainer's next run. Those that several processes share end with this one."""
        for stage, queue in self.queues.items():
            cache = queue.caller.cache
            is_shared = self.lockstep is not None and stage is RunningStage.TRAINING
            programs = [program for program in cache.programs if program.can_serve_later_runs and not is_shared]
            self.device.hand_over(programs)
            self._retention.keep(stage, cache.settings, queue.recorder.tracker.graph, programs)

    def _settings(self, stage: RunningStage, trains: bool) -> StageSettings:
        strategy, given = self._strategy, self._strategy.given_options
        return StageSettings(
            stage,
            HOOKS[stage],
            strategy.options_for(stage if trains else RunningStage.VALIDATING),
            strategy.ipus_per_replica,
            has_own_iterations=given.inference is None,
            cache_folder=strategy.executable_cache_dir,
            compiles_only=strategy.compile_only,
            max_compiles=strategy.max_compiles,
            compilations=strategy.compilations,
            descriptions=strategy.program_texts,
            executors=strategy.poptorch_models,
        )
