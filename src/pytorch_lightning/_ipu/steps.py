"""Runs Lightning's steps on the device: finds or compiles the program for a batch, calls it, and replays the rest."""

import time
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Set, Tuple

from ..trainer.states import RunningStage
from ..utilities.exceptions import MisconfigurationException
from ..utilities.rank_zero import rank_zero_info, rank_zero_warn
from . import internals
from .compiler import HOOKS, Compiler
from .data.batches import HostBatch, count_samples, describe_difference, join
from .data.loaders import next_layout
from .device import Device
from .interrupts import announcing, uninterrupted
from .lockstep import Lockstep
from .optim.twin import Recipe
from .optim.watch import HyperparameterWatch
from .options import Geometry
from .processes import Processes
from .program import Program, is_number
from .randomness import RandomStream
from .tracing.replay import Replay, step_result
from .weights import Weights

if TYPE_CHECKING:
    from .. import Trainer
    from ..strategies.ipu import IPUStrategy

_Key = Tuple[RunningStage, int]  # a stage, and the index of one of its loaders


class Compilation(NamedTuple):
    stage: RunningStage
    reason: str
    seconds: float


class StepRunner:
    def __init__(
        self,
        trainer: "Trainer",
        strategy: "IPUStrategy",
        stages: List[RunningStage],
        processes: Processes,
        lockstep: Optional[Lockstep],
    ) -> None:
        self._trainer, self._strategy, self._processes = trainer, strategy, processes
        self._module = trainer.lightning_module
        self.weights = Weights(self._module)
        broadcast = processes.broadcast if lockstep is None else lockstep.broadcast
        self.device = Device(self.weights, RandomStream(broadcast if processes.count > 1 else None))
        self._compiler = Compiler(trainer, strategy, self.weights, self.device, lockstep)
        self._parts = {stage: Geometry.of(strategy.options_for(stage)).micro_batches for stage in stages}
        self._programs: Dict[_Key, List[Program]] = defaultdict(list)  # the most recently used comes first
        self._compiles: Dict[Tuple[_Key, int], int] = Counter()
        self._hyperparameters = HyperparameterWatch()
        self._recipe: Optional[Recipe] = None
        self._dataloader_idx = 0  # of the batch that is on its way to a step
        self._batch_parts = 1
        self._layout: Optional[List[int]] = None
        self._last_program: Optional[Program] = None
        self._warned: Set[str] = set()
        for stage in stages:
            strategy.poptorch_models[stage] = self._compiler.prepare(stage).executor

    @uninterrupted
    def step(self, stage: RunningStage, arguments: Sequence[Any]) -> Any:
        """``arguments`` are the step's: the batch, then its index and the loader's index if the step takes them."""
        training, parts = stage is RunningStage.TRAINING, self._batch_parts
        batch = self._host_batch(stage, arguments[0])
        self._follow_host(training)
        first_index = arguments[1] * parts if len(arguments) > 1 else 0
        replays, start = [], 0
        while start < batch.count:
            program = self._program((stage, self._dataloader_idx), batch, start, arguments[1:])
            stop = program.takes_until(batch, start)
            if training and stop < parts:
                self._refuse_uneven(batch, stop)
            outputs = self.device.run(program, program.inputs(batch, start, stop, first_index))
            replay = Replay(program.trace.effects, outputs, program.slots, batch, start, stop)
            if training or self._processes.count == 1:
                replay.run(self._module, sync_dist=False)
            else:  # the processes may take different numbers of steps, and meet only when the epoch ends
                with self._processes.apart():
                    replay.run(self._module, sync_dist=True)
            replays.append(replay)
            start = stop
        return step_result(replays, parts, keeps_scalars=stage is RunningStage.PREDICTING)

    @uninterrupted
    def compile_for(self, stage: RunningStage, arguments: Sequence[Any]) -> None:
        """Compiles what :meth:`step` would, and runs nothing."""
        batch = self._host_batch(stage, arguments[0])
        self._follow_host(stage is RunningStage.TRAINING)
        start = 0
        while start < batch.count:
            start = self._program((stage, self._dataloader_idx), batch, start, arguments[1:]).takes_until(batch, start)

    def receive(self, stage: RunningStage, batch: Any, dataloader_idx: int, run_hooks: Optional[Callable]) -> Any:
        """Notes where a batch comes from. The transfer hooks see one micro-batch at a time, as on the CPU."""
        parts = self._batch_parts = self._parts[stage]
        loaders = internals.loaders_of(self._trainer, stage) if parts > 1 and stage is not RunningStage.TRAINING else []
        self._dataloader_idx = dataloader_idx
        self._layout = next_layout(loaders[dataloader_idx], batch, parts) if loaders else None
        if run_hooks is None:
            return batch
        host_batch = HostBatch(batch, self._layout, parts)
        results = [run_hooks(host_batch[index].tree) for index in range(host_batch.count)]
        return results[0] if len(results) == 1 else join(results, self._layout or list(map(count_samples, results)))

    def _host_batch(self, stage: RunningStage, batch: Any) -> HostBatch:
        host_batch = HostBatch(batch, self._layout, self._batch_parts)
        if stage is RunningStage.TRAINING and host_batch.alike_until(0) < host_batch.count:
            self._refuse_uneven(host_batch, host_batch.alike_until(0))
        return host_batch

    def _refuse_uneven(self, batch: HostBatch, index: int) -> None:
        if batch.signature(0) == batch.signature(index):
            difference = "the batch has other strings, which `training_step` uses"
        else:
            difference = describe_difference(batch.signature(0), batch.signature(index))
        raise MisconfigurationException(
            f"The {batch.count} micro-batches of a training step run as one program, but in number {index}"
            f" {difference}. Pad the data to one shape, and pass what changes as tensors."
        )

    def _follow_host(self, training: bool) -> None:
        if not self.weights.is_untouched():
            self.weights.refresh()
            self._recipe = None  # a parameter may have been frozen
        if training:
            if self._hyperparameters.has_changed(self._strategy.optimizers[0]):
                self.device.has_old_hyperparameters, self._recipe = True, None
            self._recipe = self._recipe or self._compiler.recipe()

    def _is_current(self, program: Program) -> bool:
        optimizer = None if program.twin is None else self._strategy.optimizers[0]
        return program.was_built_for(self.weights, optimizer, self._recipe)

    def _program(self, key: _Key, batch: HostBatch, start: int, later_arguments: Sequence[Any]) -> Program:
        programs = self._programs[key]
        for position, program in enumerate(programs):
            if program.fits_batch(batch, start) and self._is_current(program) and program.fits_state():
                if program is self._last_program:
                    return program
                programs.insert(0, programs.pop(position))
                break
        else:
            program = self._compile(key, batch, start, later_arguments)
        self._strategy.poptorch_models[key[0]], self._last_program = program.executor, program
        return program

    def _compile(self, key: _Key, batch: HostBatch, start: int, later_arguments: Sequence[Any]) -> Program:
        stage, programs, limit = key[0], self._programs[key], self._strategy.max_compiles
        reason = self._reason(key, batch, start)
        self._compiles[key, self._trainer.current_epoch] += 1
        if self._compiles[key, self._trainer.current_epoch] > limit:
            raise MisconfigurationException(
                f"`{HOOKS[stage]}` has been compiled {limit} times in this epoch and needs it again, because {reason}."
                " Each compile takes minutes on an IPU. Pad the data to a few fixed shapes, and keep what changes in"
                " tensors or buffers; or raise `IPUStrategy(max_compiles=...)`."
            )
        self.device.vacate()
        for program in [p for i, p in enumerate(programs) if i >= limit - 1 or p.generation != self.weights.generation]:
            programs.remove(program)
            self.device.retire(program)
        started = time.perf_counter()
        with announcing("IPU: stopping when this compile has ended. Press Ctrl-C again in a moment to stop at once."):
            program = self._compiler.compile(stage, batch, start, later_arguments)
        programs.insert(0, program)
        self._recipe = program.recipe or self._recipe
        self._strategy.compilations.append(Compilation(stage, reason, time.perf_counter() - started))
        rank_zero_info(f"IPU: compiled `{HOOKS[stage]}` in {self._strategy.compilations[-1].seconds:.1f} s: {reason}")
        return program

    def _reason(self, key: _Key, batch: HostBatch, start: int) -> str:
        programs = self._programs[key]
        if not programs:
            return "this is its first batch"
        similar = next((program for program in programs if program.fits_batch(batch, start)), None)
        if similar is None:
            if programs[0].signature == batch.signature(start):
                return "it uses a string of the batch that has changed"
            return describe_difference(programs[0].signature, batch.signature(start))
        if similar.generation != self.weights.generation:
            return "the module has other layers, weight shapes or integer buffers"
        if not self._is_current(similar):
            return "the optimizer or the set of trained parameters has changed"
        changed = similar.trace.guards.broken() or [each for each in similar.live if not is_number(each.read())]
        numbers = [source for source in changed if is_number(source.read())]
        if not self._compiler.try_as_tensors(key[0], numbers) and numbers and numbers[0].label not in self._warned:
            self._warned.add(numbers[0].label)
            rank_zero_warn(
                f"`{HOOKS[key[0]]}` is compiled again whenever `{numbers[0].label}` changes, since it needs it as a"
                " Python number. Use it only in tensor arithmetic, such as `torch.where`, to avoid that."
            )
        return f"`{changed[0].label}` has changed"

    def close(self) -> None:
        self.device.close()
        self._programs.clear()
