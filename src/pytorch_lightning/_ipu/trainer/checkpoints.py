"""Saves and restores checkpoints.

They hold what the CPU's would, plus the device's random state under one extra key of the optimizer's state.
"""

import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Dict, List, Mapping, Optional

import torch

from ...plugins.io import TorchCheckpointIO
from ...utilities.exceptions import MisconfigurationException
from ...utilities.rank_zero import rank_zero_warn
from ..base.processes import Processes
from ..update.state import load_state
from . import internals
from .stages import Stages

if TYPE_CHECKING:
    from ... import Trainer

EXTRA_STATE = "ipu_extra_state"  # the key of a list in the optimizer's state, with an entry for each process
COUNTS_BATCHES = "counts_batches"  # a key in such an entry, which marks the current format


def restore(optimizers: List[Any], checkpoint: Mapping[str, Any], stages: Stages) -> Dict[str, Any]:
    """Loads the optimizers' state, and returns this process's extra state."""
    states, updates = checkpoint["optimizer_states"], checkpoint.get("global_step", 0)
    stages.weights.expose()
    for optimizer, saved in zip(optimizers, states):
        load_state(optimizer, saved, stages.weights.tensors, updates)
    extras = states[0].get(EXTRA_STATE) if states else None
    extra_state = extras[stages.processes.rank % len(extras)] if extras else {}
    stages.device.note_host_optimizer_loaded(extra_state)
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    keeps_state = any(group.get("momentum") or "betas" in group or "alpha" in group for group in groups)
    if updates and keeps_state and not any(optimizer.state for optimizer in optimizers):
        rank_zero_warn(
            "The checkpoint holds no optimizer state, as those of the earlier IPU integrations with a torch optimizer"
            " do not. The weights and the counters are restored, and the optimizer's moments start afresh."
        )
    return extra_state


def refusal_after_loss(global_step: int, last_good_step: int) -> MisconfigurationException:
    """Returns the error for saving a checkpoint after the weights on the IPUs have been lost."""
    return MisconfigurationException(
        f"No checkpoint is saved for step {global_step}: the IPUs could not be read when the run ended, so what they"
        f" had trained is lost. The module holds the weights of step {last_good_step}, which"
        " `torch.save(model.state_dict(), path)` keeps. To go on, pass an earlier checkpoint as `ckpt_path`."
    )


def migrated(checkpoint: Dict[str, Any], trainer: "Trainer", per_step: int) -> Dict[str, Any]:
    """Returns the checkpoint in the current format. ``per_step`` is the number of batches in one device call.

    The first format left replicas and device iterations out of its counts of batches.
    """
    extras = [extra for state in checkpoint.get("optimizer_states", ()) for extra in state.get(EXTRA_STATE, ())]
    if not extras or COUNTS_BATCHES in extras[0] or per_step == 1:
        return checkpoint
    return internals.with_counts_in_batches(checkpoint, trainer.accumulate_grad_batches, per_step, trainer)


def with_extra_state_of_all(checkpoint: Dict[str, Any], processes: Processes) -> Dict[str, Any]:
    """Returns the checkpoint with the extra state of every process, in place of only this one's.

    The states are gathered only when saving, so that one process alone may ask the strategy for the optimizer's state.
    """
    if processes.count == 1 or not any(EXTRA_STATE in state for state in checkpoint.get("optimizer_states", ())):
        return checkpoint
    (state,) = checkpoint["optimizer_states"]
    extras = processes.gather_objects(state[EXTRA_STATE][0])
    return {**checkpoint, "optimizer_states": [{**state, EXTRA_STATE: extras}]}


def save_whole(checkpoint_io: Any, checkpoint: Dict[str, Any], path: Any, storage_options: Optional[Any]) -> None:
    """Saves a checkpoint. A local file is written under another name first, and then renamed.

    So a process that is killed while it writes does not destroy the previous checkpoint.
    """
    if type(checkpoint_io) is not TorchCheckpointIO or "://" in str(path) or storage_options is not None:
        checkpoint_io.save_checkpoint(checkpoint, path, storage_options=storage_options)
        return
    path = os.path.expanduser(path)
    partial = f"{path}.{os.getpid()}.partial"
    try:
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
        with open(partial, "wb") as file:  # Lightning would build the whole file in memory first
            torch.save(checkpoint, file)
        os.replace(partial, path)
    finally:
        with suppress(FileNotFoundError):
            os.remove(partial)
