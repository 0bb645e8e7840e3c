"""Compiles the stages of a run for the batches that they will see, with no device attached."""

from typing import TYPE_CHECKING, Any, Dict, List, Tuple

import torch

from ...trainer.states import RunningStage
from ...utilities.signature_utils import is_param_in_hook_signature
from ..base.patching import replaced
from . import internals
from .stages import HOOKS

if TYPE_CHECKING:
    from ... import Trainer


def compile_stages(trainer: "Trainer", loops: Dict[RunningStage, Any]) -> None:
    """Compiles the programs of each stage with that stage's loop of ours, and restores the modules' modes."""
    modes = {module: module.training for module in trainer.lightning_module.modules()}
    try:
        for stage, loop in loops.items():
            with replaced(trainer.state, "stage", stage), torch.set_grad_enabled(stage is RunningStage.TRAINING):
                _compile_stage(trainer, stage, loop)
    finally:
        for module, training in modes.items():
            module.training = training


def _compile_stage(trainer: "Trainer", stage: RunningStage, loop: Any) -> None:
    """Sets up the stage's loaders as Lightning would, and has ``loop`` record and compile steps for their batches."""
    module, training = trainer.lightning_module, stage is RunningStage.TRAINING
    internals.loop_of(trainer, stage).setup_data()
    combined = internals.combined_loader_of(trainer, stage)
    if combined is None:
        return
    if not training:
        getattr(module, f"on_{HOOKS[stage][: -len('_step')]}_model_eval")()
    takes_index = is_param_in_hook_signature(getattr(module, HOOKS[stage]), "batch_idx", min_args=2)
    has_several = internals.mode_of(combined) == "sequential" and len(combined.flattened) > 1

    def prepared(item: Any) -> Tuple[List[Any], Tuple[int, int]]:
        """Returns the step's arguments for an item of the loader, and the indices of its batch and its loader."""
        batch, batch_idx, dataloader_idx = item
        batch = internals.before_transfer(module, trainer.precision_plugin.convert_input(batch), dataloader_idx)
        batch = trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)
        arguments = [batch]
        if takes_index:
            arguments.append(batch_idx)
        if has_several:
            arguments.append(dataloader_idx)
        return arguments, (batch_idx, dataloader_idx)

    if training:
        loop.compile(arguments for arguments, _ in map(prepared, combined))
        return
    # Evaluation reads all its data, since the last batch of each loader may have a shape of its own.
    for arguments, place in map(prepared, combined):
        loop.enter_batch(*place)
        with internals.inside_hook(module, HOOKS[stage]):
            loop.record(arguments)
        loop.compile()
