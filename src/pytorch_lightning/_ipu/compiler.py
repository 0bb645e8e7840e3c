"""Builds a program for a step, tracing again where the first trace shows how it has to be built."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Dict, List, Optional, Sequence, Set, Tuple

from torch import Tensor

from ..trainer.states import RunningStage
from ..utilities.exceptions import MisconfigurationException
from ..utilities.rank_zero import WarningCache, rank_zero_info
from . import placement, shared_executor
from .data.batches import HostBatch
from .device import Device
from .imports import import_poptorch
from .lockstep import Lockstep
from .lowering.stages import Sharing
from .optim.twin import Recipe, make_recipe
from .options import Geometry, confine_to_this_process
from .program import Program
from .tracing import errors
from .tracing.capture import Effects
from .tracing.guards import Source
from .tracing.placeholders import Output
from .tracing.step import Request, StepTracer, Trace
from .weights import Weights

if TYPE_CHECKING:
    from .. import Trainer
    from ..strategies.ipu import IPUStrategy

HOOKS = {
    RunningStage.TRAINING: "training_step",
    RunningStage.VALIDATING: "validation_step",
    RunningStage.TESTING: "test_step",
    RunningStage.PREDICTING: "predict_step",
}
_STATISTICS = ("running_mean", "running_var")  # a norm changes them in a way that no trace sees


@dataclass
class _Lessons:
    """What earlier traces of a step have shown."""

    live: Dict[str, Source] = field(default_factory=dict)  #: numbers that change, and reach the step as tensors
    optional: Set[str] = field(default_factory=set)  #: those of them that the step may prove unable to take so
    frozen: Set[str] = field(default_factory=set)  #: those that it could not
    blocks: placement.Blocks = field(default_factory=list)
    sharing: Sharing = Sharing()
    own_norms: Set[str] = field(default_factory=set)  #: the running means that the program updates itself


class Compiler:
    def __init__(
        self,
        trainer: "Trainer",
        strategy: "IPUStrategy",
        weights: Weights,
        device: Device,
        lockstep: Optional[Lockstep],
    ) -> None:
        self._trainer, self._strategy, self._weights, self._device = trainer, strategy, weights, device
        self._lockstep = lockstep
        self._lessons = {stage: _Lessons() for stage in HOOKS}
        self._clip_norm: Optional[float] = float(trainer.gradient_clip_val or 0) or None
        self._warnings = WarningCache()
        self._prepared: Dict[RunningStage, Program] = {}

    def recipe(self) -> Recipe:
        scaling = self._strategy.precision_plugin.loss_scaling
        return make_recipe(self._trainer.optimizers[0], self._weights.tensors, scaling, self._clip_norm)

    def prepare(self, stage: RunningStage) -> Program:
        """The executor that the stage's first batch will compile, unless something changes until then."""
        program = self._prepared[stage] = self._new_program(stage)
        return program

    def _new_program(self, stage: RunningStage) -> Program:
        recipe = self.recipe() if stage is RunningStage.TRAINING else None
        optimizer = None if recipe is None else self._trainer.optimizers[0]
        program = self._prepared.pop(stage, None)
        if program is not None and program.was_built_for(self._weights, optimizer, recipe):
            return program
        program = Program(self._weights, self._options(stage, recipe), optimizer, recipe)
        if self._lockstep is not None and recipe is not None:
            shared_executor.share(program, self._lockstep)
        return program

    def _options(self, stage: RunningStage, recipe: Optional[Recipe]) -> Any:
        poptorch, strategy = import_poptorch(), self._strategy
        options = strategy.options_for(stage).clone()
        if not (options.defaultOutputMode() or options.output_mode == poptorch.OutputMode.All):
            self._warnings.warn(
                "The `outputMode` in the options has no effect under Lightning: logging and metrics need the results"
                " of every micro-batch. Return less from the step to transfer less."
            )
        options.outputMode(poptorch.OutputMode.All)
        options.appendToLocationExcludes(errors.OWN_FOLDER)
        if recipe is None:
            confine_to_this_process(options)
        if strategy.executable_cache_dir is not None:
            options.enableExecutableCaching(str(strategy.executable_cache_dir))
        if strategy.compile_only and options.connection_type != poptorch.ConnectionType.Never:
            options.useOfflineIpuTarget()
        numbers_stages, device_iterations = self._adjustments(stage)
        if numbers_stages:
            options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
        options.deviceIterations(device_iterations)
        if self._lessons[stage].own_norms:  # each replica has its own statistics, as with PopART's batch norm
            options.broadcastBuffers(False)
        if recipe is not None and recipe.adapts_loss_scaling:
            options.Training.setAutomaticLossScaling(True)
        if self._loss_factor(recipe) != 1:
            options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
        return options

    def _adjustments(self, stage: RunningStage) -> Tuple[bool, int]:
        """Where the options are ours: whether stages cannot be numbered by IPU, and the device iterations."""
        given, blocks, options = (
            self._strategy.given_options,
            self._lessons[stage].blocks,
            self._strategy.options_for(stage),
        )
        is_ours_in_inference = stage is not RunningStage.TRAINING and given.inference is None
        is_ours = given.training is None and (stage is RunningStage.TRAINING or is_ours_in_inference)
        stages = placement.count_stages(blocks)
        least = stages if stages > 1 and is_ours_in_inference and placement.is_pipelined(options) else 1
        return is_ours and placement.revisits_an_ipu(blocks), max(options.device_iterations, least)

    def _loss_factor(self, recipe: Optional[Recipe]) -> float:
        """PopART clips SGD's gradient before it takes the mean. So the step divides, and the device only sums."""
        if recipe is None or recipe.kind != "SGD" or recipe.clip_norm is None:
            return 1.0
        options = self._strategy.training_opts
        if options.Training.accumulation_and_replication_reduction_type == import_poptorch().ReductionType.Sum:
            return 1.0
        geometry = Geometry.of(options)
        return 1 / (geometry.accumulation * geometry.replicas * self._strategy.world_size)

    def try_as_tensors(self, stage: RunningStage, numbers: List[Source]) -> bool:
        """Tells whether any of them is new."""
        lessons = self._lessons[stage]
        new = [each for each in numbers if each.label not in lessons.frozen and each.label not in lessons.live]
        lessons.live.update({source.label: source for source in new})
        lessons.optional.update(source.label for source in new)
        return bool(new)

    def compile(self, stage: RunningStage, batch: HostBatch, start: int, later_arguments: Sequence[Any]) -> Program:
        lessons = self._lessons[stage]
        while True:
            program = self._new_program(stage)
            try:
                self._compile(program, stage, batch, start, later_arguments)
            except errors.Retrace:
                continue
            except Exception as error:
                if not lessons.optional:
                    if errors.is_trace_failure(error, import_poptorch().Error):
                        raise errors.explain(error, HOOKS[stage]) from error
                    raise
                lessons.frozen |= lessons.optional
                lessons.live = {label: each for label, each in lessons.live.items() if label not in lessons.frozen}
                lessons.optional = set()
                continue
            lessons.optional = set()
            for message in program.trace.warnings:
                self._warnings.warn(message)
            return program

    def _compile(self, program: Program, stage: RunningStage, batch: HostBatch, start: int, later: Sequence) -> None:
        program.signature, program.live = batch.signature(start), list(self._lessons[stage].live.values())
        parts = Geometry.of(self._strategy.options_for(stage)).micro_batches
        lessons = self._lessons[stage]
        sharing = lessons.sharing if placement.is_pipelined(program.executor.options) else None
        factor = self._loss_factor(program.recipe)
        request = Request(HOOKS[stage], batch[start], later, program.live, parts, factor, sharing, lessons.own_norms)

        def on_trace(on_device: Dict[str, Tensor], inputs: Sequence[Tensor]) -> Tuple[Tensor, ...]:
            program.trace, outputs = StepTracer(self._trainer, self._weights, request).trace(on_device, inputs)
            # Still inside the trace, so before the minutes that Poplar takes.
            if self._learn(program, stage):
                raise errors.Retrace
            self._check(program, program.trace, stage)
            return outputs

        self._device.compile(program, lambda: program.compile(on_trace, program.inputs(batch, start, start + 1, 0)))

    def _learn(self, program: Program, stage: RunningStage) -> bool:
        """Tells whether the program has to be built in another way."""
        lessons, trace = self._lessons[stage], program.trace
        adjustments = self._adjustments(stage)
        lessons.blocks = trace.blocks
        is_news = self._adjustments(stage) != adjustments or bool(trace.lowerer.needs_own_norms)
        lessons.own_norms |= trace.lowerer.needs_own_norms
        sharing = lessons.sharing._replace(passed_on=lessons.sharing.passed_on | trace.stages.astray)
        if trace.stages.followed and not self._has_room_for(trace.blocks, stage):
            sharing = sharing._replace(may_add_stages=False)
            rank_zero_info(
                f"IPU: `{min(trace.stages.followed)}` is used on two IPUs, so the pipeline passes a copy of it on with"
                " every micro-batch. A last stage on its own IPU takes less memory. That needs the strategy's own"
                f" options and `accumulate_grad_batches={2 * placement.count_stages(trace.blocks) - 1}` or more."
            )
        is_news |= sharing != lessons.sharing
        lessons.sharing = sharing
        if stage is RunningStage.TRAINING:
            lessons.live.update({source.label: source for source in trace.counters})
            is_news |= self.try_as_tensors(stage, trace.hyperparameters) or bool(trace.counters)
            if not self._trainer.lightning_module.automatic_optimization and trace.clip_norm != self._clip_norm:
                self._clip_norm, is_news = trace.clip_norm, True
        return is_news

    def _has_room_for(self, blocks: placement.Blocks, stage: RunningStage) -> bool:
        given = self._strategy.given_options
        if stage is not RunningStage.TRAINING:
            return given.training is None and given.inference is None
        accumulation = Geometry.of(self._strategy.training_opts).accumulation
        return given.training is None and accumulation >= 2 * placement.count_stages(blocks) - 1

    def _check(self, program: Program, trace: Trace, stage: RunningStage) -> None:
        options, training = program.executor.options, stage is RunningStage.TRAINING
        changed = {*trace.changed_weights, *(() if program.recipe is None else program.recipe.trained)}
        statistics = [slot.name for slot in self._weights.slots if slot.key in _STATISTICS and slot.module.training]
        self._weights.require_own_memory(changed.union(statistics))
        placement.check_pipeline(trace.blocks, options, training)
        placement.check_ipus(trace.blocks, options, needs_hardware=not self._strategy.compile_only)
        if (
            trace.lowerer.changed
            and options.replication_factor > 1
            and self._strategy.options_for(stage).broadcast_buffers
        ):
            raise MisconfigurationException(
                f"`{HOOKS[stage]}` changes the buffer `{min(trace.lowerer.changed)}`, and each of the"
                f" {options.replication_factor} replicas would keep its own. If that will do, give options with"
                " `broadcastBuffers(False)`."
            )
        rows = [shape[0] for shape in _returned_shapes(trace.effects) if shape]
        if stage is RunningStage.PREDICTING and program.slots > 1 and any(n % trace.effects.samples for n in rows):
            self._warnings.warn(
                "`predict_step` returns a tensor whose first dimension is not the batch's. The results of a step's"
                " micro-batches are joined along that dimension, so return the samples first."
            )
        if trace.changed_weights and not training and program.slots > 1:
            raise MisconfigurationException(
                f"`{HOOKS[stage]}` changes the buffer `{trace.changed_weights[0]}`, which replicas and padding would"
                " get wrong. Use a torchmetrics object, or append to a list and reduce it when the epoch ends."
            )


def _returned_shapes(effects: Effects) -> List[Tuple[int, ...]]:
    """Of the tensors that are returned by themselves, or in a tuple or a dictionary."""
    result = effects.result
    items = result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else [result]
    return [effects.shapes[item.index] for item in items if isinstance(item, Output)]
