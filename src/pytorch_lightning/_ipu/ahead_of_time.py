"""Compiles the stages of a run for the batches that they will see, with no device attached."""

from itertools import islice
from typing import TYPE_CHECKING, Any, List

import torch

from ..trainer.states import RunningStage
from ..utilities.signature_utils import is_param_in_hook_signature
from . import internals
from .compiler import HOOKS
from .patching import replaced
from .steps import StepRunner

if TYPE_CHECKING:
    from .. import Trainer


def compile_stages(trainer: "Trainer", stages: List[RunningStage], runner: StepRunner) -> None:
    modes = {module: module.training for module in trainer.lightning_module.modules()}
    try:
        for stage in stages:
            with replaced(trainer.state, "stage", stage), torch.set_grad_enabled(stage is RunningStage.TRAINING):
                _compile_stage(trainer, stage, runner)
    finally:
        for module, training in modes.items():
            module.training = training


def _compile_stage(trainer: "Trainer", stage: RunningStage, runner: StepRunner) -> None:
    module, training = trainer.lightning_module, stage is RunningStage.TRAINING
    internals.loop_of(trainer, stage).setup_data()
    combined = internals.combined_loader_of(trainer, stage)
    if combined is None:
        return
    if not training:
        getattr(module, f"on_{HOOKS[stage][: -len('_step')]}_model_eval")()
    takes_index = is_param_in_hook_signature(getattr(module, HOOKS[stage]), "batch_idx", min_args=2)
    has_several = internals.mode_of(combined) == "sequential" and len(combined.flattened) > 1
    # Evaluation reads all its data, since the last batch of each loader may have a shape of its own.
    for batch, batch_idx, dataloader_idx in islice(internals.fetch_like_a_loop(combined), 1 if training else None):
        batch = trainer.precision_plugin.convert_input(batch)
        arguments: List[Any] = [trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)]
        arguments += [batch_idx] * takes_index + [dataloader_idx] * has_several
        runner.compile_for(stage, arguments)
