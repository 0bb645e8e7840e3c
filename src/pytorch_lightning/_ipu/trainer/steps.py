"""Runs the Python of Lightning's steps, and puts them into the queue of their stage."""

import time
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Dict, List, NamedTuple, Optional, Sequence, Set, Tuple

from torch import Tensor

from ...trainer.states import RunningStage
from ...utilities.rank_zero import rank_zero_info
from ..base import placement
from ..base.interrupts import finish
from ..base.options import for_whole_step
from ..base.processes import Processes
from ..batching.batches import count_samples
from ..batching.poptorch_loaders import original
from ..device.cache import ProgramCache, Stage
from ..device.device import Device
from ..device.lockstep import Lockstep
from ..device.randomness import RandomStream
from ..device.weights import Weights
from ..device.whole_step_cache import WholeStepCache, refusal_for
from ..schedule.queue import Job, StepQueue
from ..schedule.training_queue import TrainingQueue
from ..schedule.whole_step_queue import WholeStepQueue
from ..tape.recorder import Recorder
from ..tape.step import Step
from ..update.kinds import NotNative
from ..update.loss_scale import LossScale
from ..update.native import NativeUpdate
from . import internals, shapes
from .casting import BatchCaster
from .logging import Logging, showing
from .metrics import Metrics
from .updates import Updates

if TYPE_CHECKING:
    from ... import Trainer
    from ...strategies.ipu import IPUStrategy

HOOKS = {
    RunningStage.TRAINING: "training_step",
    RunningStage.VALIDATING: "validation_step",
    RunningStage.TESTING: "test_step",
    RunningStage.PREDICTING: "predict_step",
}
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class Compilation(NamedTuple):
    stage: RunningStage
    reason: str
    seconds: float


class Deferred(BaseException):
    """Leaves Lightning's loop halfway through a batch. The rest follows after the device call."""


class Ticket(NamedTuple):
    """A batch whose step has run."""

    step: Step
    result: Any
    batch_idx: int
    dataloader_idx: int


class StepRunner:
    def __init__(
        self, trainer: "Trainer", stages: List[RunningStage], processes: Processes, lockstep: Optional[Lockstep]
    ) -> None:
        self._trainer, self._processes, self._lockstep = trainer, processes, lockstep
        self._strategy: IPUStrategy = trainer.strategy  # type: ignore[assignment]
        self._module = trainer.lightning_module
        self.weights = Weights(self._module, may_overflow=self._strategy.precision_plugin.precision != "32-true")
        broadcast = processes.broadcast if lockstep is None else lockstep.broadcast
        self._broadcast = broadcast if processes.count > 1 else None
        self.device = Device(self.weights, RandomStream(self._broadcast))
        self.caster = BatchCaster(self._strategy.precision_plugin)
        self._logging, self.metrics, self._clock = Logging(self._module), Metrics(self._module), _Clock()
        self.has_transfer_hooks = internals.overrides_any(trainer, _TRANSFER_HOOKS)
        self._dataloader_idx = self._first_size = 0
        self._surveyed: Set[Tuple[RunningStage, int]] = set()
        self.queues: Dict[Any, Any] = {}
        self.updates: Optional[Updates] = None
        for stage in stages:
            if stage is RunningStage.TRAINING:
                self.queues[stage] = self._training_queue()
                self.updates = Updates(trainer, self.queues[stage], self._whole_step_queue)
            else:
                self.queues[stage] = self._evaluation_queue(stage)
                self.queues[stage].prepare()

    def _settings(self, stage: RunningStage, trains: bool) -> Stage:
        trainer, strategy, given = self._trainer, self._strategy, self._strategy.given_options
        return Stage(
            HOOKS[stage],
            partial(strategy.options_for, stage if trains else RunningStage.VALIDATING),
            has_own_options=given.training is None and (trains or given.inference is None),
            has_own_iterations=given.inference is None,
            cache_folder=strategy.executable_cache_dir,
            compiles_only=strategy.compile_only,
            max_compiles=strategy.max_compiles,
            period=lambda: (trainer.current_epoch, self._dataloader_idx),
            on_compile=lambda reason, seconds: strategy.compilations.append(Compilation(stage, reason, seconds)),
            on_use=partial(strategy.poptorch_models.__setitem__, stage),
        )

    def _recorder(self) -> Recorder:
        return Recorder(self.weights, self._strategy.precision_plugin.precision)

    def _evaluation_queue(self, stage: RunningStage) -> StepQueue:
        cache = ProgramCache(self._settings(stage, trains=False), self.weights, self.device, None, None)
        return StepQueue(cache, self.weights, self.device, self._recorder(), HOOKS[stage])

    def _training_queue(self) -> TrainingQueue:
        trainer, precision, options = self._trainer, self._strategy.precision_plugin, self._strategy.training_opts
        update = NativeUpdate(
            lambda: trainer.optimizers[0],
            lambda: self.weights.tensors,
            LossScale(precision.loss_scaling, precision.precision),
            float(trainer.gradient_clip_val or 0) or None,
            self._broadcast or (lambda number: number),
        )
        settings = self._settings(RunningStage.TRAINING, trains=True)
        cache = ProgramCache(settings, self.weights, self.device, update, self._lockstep)
        keeps_buffers = options.replication_factor * self._processes.count == 1 or not options.broadcast_buffers
        name = settings.step_name
        return TrainingQueue(cache, self.weights, self.device, self._recorder(), name, update, keeps_buffers)

    def _whole_step_queue(self, obstacle: NotNative) -> WholeStepQueue:
        stage, is_manual = RunningStage.TRAINING, not self._module.automatic_optimization
        native, settings = self.queues[stage], self._settings(stage, trains=True)
        if self._processes.count > 1:
            raise refusal_for("several processes", obstacle)
        if placement.count_stages(placement.declared_blocks(self._module)) > 1:
            raise refusal_for("a model on several IPUs", obstacle)
        if is_manual and native.geometry.accumulation > 1:
            raise refusal_for("`gradientAccumulation` in manual optimization", obstacle)
        native.hand_over()
        derived, training = lru_cache(None)(for_whole_step), settings.options
        settings.options = lambda: derived(training())
        cache = WholeStepCache(settings, self.weights, self.device, obstacle)
        self.queues[stage] = WholeStepQueue(native, cache, is_manual)
        return self.queues[stage]

    def forward_only_queue(self) -> StepQueue:
        """For training steps that no update follows."""
        if None not in self.queues:
            self.queues[None] = self._evaluation_queue(RunningStage.TRAINING)
        return self.queues[None]

    def record(
        self,
        queue: StepQueue,
        stage: RunningStage,
        batch: Any,
        place: Tuple[int, int],
        run: Callable[[], Tuple[Any, Optional[Tensor]]],
        on_repeat: Optional[Callable[[Step], None]] = lambda step: None,
    ) -> Ticket:
        """``place`` holds the index of the batch and that of its loader. Without ``on_repeat``, ``run`` always runs."""
        trains = queue is self.queues.get(RunningStage.TRAINING)
        self._dataloader_idx, halved = place[1], self.caster.restore(batch)
        if not place[0]:
            self.metrics.follow_module()
        may_skip, upcoming = (
            self._strategy.static_graph and on_repeat is not None,
            partial(self._upcoming, stage, trains),
        )
        is_remainder = stage is not RunningStage.TRAINING and self._is_remainder(stage, batch, place)
        job = Job(batch, halved, partial(self._clock.timed, run), upcoming, may_skip, not place[0], is_remainder)
        with self._logging.deferring():
            result = queue.add(job if on_repeat is None else job._replace(on_repeat=on_repeat))
        step = queue.waiting[-1]
        self.metrics.note_calls(step)
        if trains:
            self.device.draws_on_host |= step.draws
        if trains and on_repeat is not None and not self._strategy.static_graph:
            self._clock.advise(len(self._strategy.compilations))
        if (stage, place[1]) not in self._surveyed and not self.has_transfer_hooks:
            self._surveyed.add((stage, place[1]))
            for loader, batches in internals.loaders_of_batch(self._trainer, stage, place[1]):
                shapes.check(original(loader), batches, step, HOOKS[stage], self._strategy.max_compiles)
        self.caster.learn(stage, place[1], step)
        return Ticket(step, result, *place)

    def _is_remainder(self, stage: RunningStage, batch: Any, place: Tuple[int, int]) -> bool:
        if not place[0]:
            self._first_size = count_samples(batch)
        return internals.ends_loader(self._trainer, stage, *place) and count_samples(batch) < self._first_size

    def evaluate(
        self, queue: StepQueue, stage: RunningStage, arguments: Sequence[Any], place: Tuple[int, int]
    ) -> Ticket:
        step = getattr(self._module, HOOKS[stage])
        return self.record(queue, stage, arguments[0], place, lambda: (step(*arguments), None))

    def _upcoming(self, stage: RunningStage, trains: bool, count: int) -> Optional[List[Any]]:
        """In training, all that the call still takes."""
        trainer = self._trainer
        if self._strategy.compile_only or (trains and self._processes.count > 1):
            return None
        if trains:
            loop = trainer.fit_loop.epoch_loop
            per_call, ready = self.queues[stage].geometry.micro_batches, loop.batch_progress.current.ready
            count = (
                0
                if loop.batch_progress.is_last_batch
                else int(min(-ready % per_call, trainer.num_training_batches - ready))
            )
        if count and (self.has_transfer_hooks or self._processes.count > 1):
            return None
        items = internals.upcoming_items(trainer, stage, count)
        return [self.caster.as_seen_by_step(batch) for batch, _, loader in items if loader == self._dataloader_idx]

    def showing_logs(self) -> ContextManager:
        """A process that ran its steps early and alone would wait for the others for ever."""
        is_alone = RunningStage.TRAINING in self.queues and self._processes.count == 1
        return showing(self._trainer, self._unfinished_steps) if is_alone else nullcontext()

    def _unfinished_steps(self) -> List[Step]:
        queue = self.queues[RunningStage.TRAINING]
        return [*queue.waiting, *([] if queue.running is None else [queue.running])]

    def replay_logs(self, ticket: Ticket, stage: RunningStage) -> None:
        if not ticket.step.logs:
            return
        if stage is RunningStage.TRAINING or self._processes.count == 1:
            self._logging.replay(ticket.step, syncs=False)
        else:  # the processes may take different numbers of steps, and meet only when the epoch ends
            with self._processes.apart():
                self._logging.replay(ticket.step, syncs=True)

    def close(self) -> None:
        whole = None if self.updates is None else self.updates.whole
        finish(
            [self.device.close] if whole is None else [whole.queue.abandon, whole.gradients.lend_all, self.device.close]
        )


class _Clock:
    """Tells once if the Python of the training step takes a large share of the time."""

    _LEAST_STEPS, _LEAST_SECONDS, _LARGE_SHARE = 8, 0.2, 0.3

    def __init__(self) -> None:
        self._compiles, self._steps, self._since = -1, 0, 0.0
        self._in_python = self._latest = 0.0
        self._has_advised = False

    def timed(self, run: Callable) -> Any:
        started = time.perf_counter()
        result = run()
        self._latest = time.perf_counter() - started
        return result

    def advise(self, compiles: int) -> None:
        now = time.perf_counter()
        if compiles != self._compiles:
            self._compiles, self._steps, self._since, self._in_python = compiles, 0, now, 0.0
            return
        self._steps, self._in_python = self._steps + 1, self._in_python + self._latest
        share = self._in_python / (now - self._since)
        is_telling = compiles and self._steps >= self._LEAST_STEPS and self._in_python >= self._LEAST_SECONDS
        if is_telling and share > self._LARGE_SHARE and not self._has_advised:
            self._has_advised = True
            rank_zero_info(
                f"IPU: the Python of `training_step` takes {share:.0%} of the time. If it does the same for every"
                " batch, `IPUStrategy(static_graph=True)` skips it."
            )
