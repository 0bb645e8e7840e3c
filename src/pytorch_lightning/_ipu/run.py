"""One call of ``fit``, ``validate``, ``test`` or ``predict``. Whatever it changes, ``close`` undoes."""

from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Dict, List, Mapping, Optional

from ..trainer.states import RunningStage, TrainerFn
from ..utilities.exceptions import MisconfigurationException
from . import ahead_of_time, autoreport, checkpoints, checks, gathering, internals, placement
from .accumulation import counting_steps
from .data import batches
from .data.loaders import LoaderConverter
from .data.transfer import has_transfer_hooks
from .interrupts import finish
from .lockstep import Lockstep
from .options import Geometry
from .processes import Processes
from .steps import StepRunner
from .updates import WholeUpdates

if TYPE_CHECKING:
    from .. import Trainer
    from ..strategies.ipu import IPUStrategy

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
        self._loaders = LoaderConverter(trainer, processes)
        self._undo = ExitStack()
        self._has_announced = False
        self._updates: Optional[WholeUpdates] = None
        self._loading_stage = self._stages[0]
        self.runner: Optional[StepRunner] = None
        self.is_in_optimizer_step = False
        self._has_transfer_hooks = has_transfer_hooks(trainer)

    def prepare_trainer(self) -> None:
        """Before any ``setup`` hook, since one may ask for ``estimated_stepping_batches`` and so load the data."""
        trainer, strategy = self._trainer, self._strategy
        internals.require_names(trainer)
        checks.check_trainer(trainer, self._stages, self._processes.count)
        if self._is_fit:
            self._undo.enter_context(counting_steps(trainer))
            self._undo.callback(internals.skip_host_backward, trainer, False)
        if self._has_transfer_hooks:
            self._undo.enter_context(internals.postponing_transfer_hooks(trainer.lightning_module))
        self._undo.enter_context(gathering.accepting_uneven_lists(trainer.lightning_module, self._processes))
        if strategy.autoreport:
            self._undo.enter_context(autoreport.reporting(strategy.autoreport_dir))
        self._undo.enter_context(internals.intercepted_loaders(trainer, self._stages, self._combine))

    def _combine(self, loaders: Any, stage: RunningStage) -> Any:
        self._loading_stage = stage  # `process_dataloader` follows, and is not told the stage
        return self._loaders.combine(loaders, stage, self._strategy.options_for(stage))

    def convert_loader(self, loader: Any) -> Any:
        return self._loaders.convert(loader, self._loading_stage, self._strategy.options_for(self._loading_stage))

    def prepare_device(self) -> None:
        """Once the module has its weights and its optimizer."""
        trainer, strategy, module = self._trainer, self._strategy, self._trainer.lightning_module
        if self._is_fit:
            checks.check_optimizers(trainer.optimizers)
            checks.check_training(trainer, Geometry.of(strategy.training_opts))
            checks.check_gradient_hooks(module)
            self._processes.share_weights(module)
        for stage in self._stages:
            if stage is RunningStage.TRAINING or not self._is_fit or trainer.enable_validation:
                placement.check_ipus(
                    placement.declared_blocks(module), strategy.options_for(stage), not strategy.compile_only
                )
        strategy.poptorch_models.clear()
        is_shared = self._is_fit and self._processes.count > 1
        lockstep = self._undo.enter_context(Lockstep(self._processes)) if is_shared else None
        self.runner = StepRunner(trainer, strategy, self._stages, self._processes, lockstep)
        if self._is_fit:
            device = self.runner.device
            self._updates = WholeUpdates(trainer, lambda: device.training_calls, self._undo)
            checks.warn_of_skipped_hooks(trainer)
        if strategy.compile_only:
            ahead_of_time.compile_stages(trainer, self._stages, self.runner)
            internals.leave_run()

    def receive(self, batch: Any, dataloader_idx: int) -> Any:
        stage = self._trainer.state.stage
        if self.runner is None or stage is None:
            return batch
        run_hooks = None
        if self._has_transfer_hooks:
            run_hooks = partial(
                internals.run_transfer_hooks, self._trainer.lightning_module, dataloader_idx=dataloader_idx
            )
        stage = RunningStage.VALIDATING if stage is RunningStage.SANITY_CHECKING else stage
        return self.runner.receive(stage, batch, dataloader_idx, run_hooks)

    def begin_training_batch(self, batch: Any) -> None:
        trainer = self._trainer
        internals.skip_host_backward(trainer)  # every time, as `StochasticWeightAveraging` resets it
        if trainer.accumulate_grad_batches != 1:
            raise MisconfigurationException(
                f"`trainer.accumulate_grad_batches` was set to {trainer.accumulate_grad_batches} during `fit`, but"
                " accumulation is compiled into the IPU's program. Pass it to the `Trainer` once."
            )
        if not self._has_announced:
            self._has_announced = True
            geometry = Geometry.of(self._strategy.training_opts)
            first = batches.HostBatch(batch, None, geometry.micro_batches)[0]
            checks.announce_batching(trainer, geometry, batches.count_samples(first.tree))

    @property
    def extra_state(self) -> Dict[str, Any]:
        return {} if self.runner is None else self.runner.device.extra_state

    def restore_optimizer(self, checkpoint: Mapping[str, Any]) -> None:
        assert self.runner is not None
        for optimizer, saved in zip(self._trainer.optimizers, checkpoint["optimizer_states"]):
            checkpoints.restore(optimizer, saved, self.runner, self._processes.rank, checkpoint.get("global_step", 0))

    def step(self, stage: RunningStage, arguments: Any) -> Any:
        assert self.runner is not None
        if stage is RunningStage.TRAINING and self._updates is not None:
            self._updates.begin_step()
        return self.runner.step(stage, arguments)

    def close(self) -> None:
        finish([self._undo.close] if self.runner is None else [self.runner.close, self._undo.close])
