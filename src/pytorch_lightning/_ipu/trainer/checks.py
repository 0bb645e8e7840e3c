"""Refuses what a run on the IPU cannot honour, and says how it counts, before the first update."""

from typing import TYPE_CHECKING, List

from ... import core
from ...trainer.states import RunningStage
from ...utilities.exceptions import MisconfigurationException
from ...utilities.rank_zero import rank_zero_info, rank_zero_warn
from ...utilities.signature_utils import is_param_in_hook_signature
from ..base.options import Geometry
from ..base.private import BatchNorm, has_old_backward_hook
from . import internals
from .stages import HOOKS

if TYPE_CHECKING:
    from ... import Trainer


def check_trainer(trainer: "Trainer", stages: List[RunningStage], world_size: int) -> None:
    """Refuses steps that fetch their own data, and several nodes with only one process."""
    for stage in stages:
        step = getattr(trainer.lightning_module, HOOKS[stage])
        if is_param_in_hook_signature(step, "dataloader_iter", explicit=True):
            raise MisconfigurationException(
                f"`{HOOKS[stage]}(dataloader_iter)` cannot run on an IPU, whose program does not fetch data. Take"
                " `batch` instead."
            )
    if trainer.num_nodes > 1 and world_size == 1:
        raise MisconfigurationException(
            f"`num_nodes={trainer.num_nodes}` needs a process on each host, and there is only this one. Start them"
            " with PopRun, `mpirun` or `torchrun`."
        )


def check_training(trainer: "Trainer", geometry: Geometry) -> None:
    """Refuses the Trainer's flags that training on the device cannot follow."""
    has_batch_norm = any(isinstance(module, BatchNorm) for module in trainer.lightning_module.modules())
    has_replicas = geometry.replicas * trainer.world_size > 1
    if internals.syncs_batch_norm(trainer) and has_batch_norm and has_replicas:
        raise MisconfigurationException(
            "`sync_batchnorm=True` cannot work on an IPU, where each replica normalizes its own micro-batch. Leave it"
            " off, or use `GroupNorm`."
        )
    if internals.detects_anomalies(trainer):
        raise MisconfigurationException(
            "`detect_anomaly=True` cannot work on an IPU, where autograd does not run. Use"
            " `poptorch.Options().Precision.enableFloatingPointExceptions(True)`."
        )


def check_backward_hooks(module: "core.LightningModule") -> None:
    for name, each in module.named_modules():
        if has_old_backward_hook(each):
            raise MisconfigurationException(
                f"The hook from `register_backward_hook` on `{name or 'the module'}` needs torch's own graph, which a"
                " step on the IPU has not. Use `register_full_backward_hook`."
            )


def announce_batching(trainer: "Trainer", geometry: Geometry, batch_size: int) -> None:
    """Prints the samples of an update, and warns if device iterations change the meaning of a number of steps."""
    per_update = batch_size * geometry.accumulation * geometry.input_groups * trainer.world_size
    iterations = geometry.device_iterations
    rank_zero_info(
        f"IPU: {batch_size} samples per micro-batch, {per_update} per update, {per_update * iterations} per step"
    )
    is_manual = not trainer.lightning_module.automatic_optimization
    affected = []
    if trainer.max_steps > 0:
        affected.append(f"`max_steps={trainer.max_steps}` means {trainer.max_steps * iterations} updates")
    if any(is_manual or config.interval == "step" for config in trainer.lr_scheduler_configs):
        affected.append(f"a per-step scheduler moves once in {iterations} updates")
    if iterations > 1 and affected:
        rank_zero_warn(
            f"With `device_iterations={iterations}` one step makes {iterations} updates, so {' and '.join(affected)}."
            f" Divide the numbers of steps by {iterations}, or use `device_iterations=1` to count as the CPU does."
        )
