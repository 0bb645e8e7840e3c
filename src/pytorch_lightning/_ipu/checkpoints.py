"""Checkpoints hold what the CPU's would, plus the device's random state under one extra key of the optimizer's."""

import os
from contextlib import suppress
from typing import Any, Dict, Mapping, Optional

from ..plugins.io import TorchCheckpointIO
from ..utilities.rank_zero import rank_zero_warn
from .optim.state import load_state
from .processes import Processes
from .steps import StepRunner

EXTRA_STATE = "ipu_extra_state"  # a list, with an entry for each process


def restore(optimizer: Any, saved: Mapping[str, Any], runner: StepRunner, rank: int, updates: int) -> None:
    runner.weights.pull()
    load_state(optimizer, saved, runner.weights.tensors, updates)
    extras = saved.get(EXTRA_STATE) or [{}]
    runner.device.note_host_optimizer_loaded(extras[rank % len(extras)])
    keeps_state = any(group.get("momentum", 1) or "alpha" in group for group in optimizer.param_groups)
    if updates and keeps_state and not optimizer.state:
        rank_zero_warn(
            "The checkpoint holds no optimizer state, as those of the earlier IPU integrations with a torch optimizer"
            " do not. The weights and the counters are restored, and the optimizer's moments start afresh."
        )


def with_extra_state_of_all(checkpoint: Dict[str, Any], processes: Processes) -> Dict[str, Any]:
    """Gathered only when saving, so that one process alone may ask the strategy for the optimizer's state."""
    if processes.count == 1 or not any(EXTRA_STATE in state for state in checkpoint.get("optimizer_states", ())):
        return checkpoint
    (state,) = checkpoint["optimizer_states"]
    extras = processes.gather_objects(state[EXTRA_STATE][0])
    return {**checkpoint, "optimizer_states": [{**state, EXTRA_STATE: extras}]}


def save_whole(checkpoint_io: Any, checkpoint: Dict[str, Any], path: Any, storage_options: Optional[Any]) -> None:
    """A process that is killed while it writes a local file must not take the previous checkpoint with it."""
    if type(checkpoint_io) is not TorchCheckpointIO or "://" in str(path):
        checkpoint_io.save_checkpoint(checkpoint, path, storage_options=storage_options)
        return
    partial = f"{path}.{os.getpid()}.partial"
    try:
        checkpoint_io.save_checkpoint(checkpoint, partial, storage_options=storage_options)
        os.replace(partial, path)
    finally:
        with suppress(FileNotFoundError):
            os.remove(partial)
