"""What a run on the IPU cannot honour, said before the first update."""

from typing import TYPE_CHECKING, Any, List

from torch.nn.modules.batchnorm import _BatchNorm

from .. import callbacks, core
from ..trainer.states import RunningStage
from ..utilities.exceptions import MisconfigurationException
from ..utilities.model_helpers import is_overridden
from ..utilities.rank_zero import rank_zero_info, rank_zero_warn
from ..utilities.signature_utils import is_param_in_hook_signature
from . import internals
from .compiler import HOOKS
from .options import Geometry

if TYPE_CHECKING:
    from .. import Trainer

_CALLBACK_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
_MODULE_HOOKS = (*_CALLBACK_HOOKS, "optimizer_zero_grad", "backward", "configure_gradient_clipping")


def check_trainer(trainer: "Trainer", stages: List[RunningStage], world_size: int) -> None:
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
    has_batch_norm = any(isinstance(module, _BatchNorm) for module in trainer.lightning_module.modules())
    has_replicas = geometry.replicas * trainer.world_size > 1
    refusals = [
        (
            _uses(trainer, callbacks.GradientAccumulationScheduler),
            "`GradientAccumulationScheduler` cannot work on an IPU, where accumulation is compiled into the program."
            " Use one `accumulate_grad_batches` for the whole run.",
        ),
        (
            _uses(trainer, callbacks.ModelPruning),
            "`ModelPruning` cannot work on an IPU: it reads the pruned weights of the last forward pass, which stay on"
            " the device. Prune with `torch.nn.utils.prune` before or between calls to `fit`.",
        ),
        (
            _uses(trainer, callbacks.StochasticWeightAveraging) and has_batch_norm,
            "`StochasticWeightAveraging` ends a model with batch norm on an epoch without updates, which an IPU program"
            " cannot run. Average with `torch.optim.swa_utils.AveragedModel` in a callback, then call `update_bn`.",
        ),
        (
            internals.syncs_batch_norm(trainer) and has_batch_norm and has_replicas,
            "`sync_batchnorm=True` cannot work on an IPU, where each replica normalizes its own micro-batch. Leave it"
            " off, or use `GroupNorm`.",
        ),
        (
            internals.detects_anomalies(trainer),
            "`detect_anomaly=True` cannot work on an IPU, where autograd does not run. Use"
            " `poptorch.Options().Precision.enableFloatingPointExceptions(True)`.",
        ),
        (
            bool(trainer.gradient_clip_val) and trainer.gradient_clip_algorithm == "value",
            "`gradient_clip_algorithm='value'` cannot work on an IPU, which clips only by norm. Use 'norm'.",
        ),
    ]
    for applies, message in refusals:
        if applies:
            raise MisconfigurationException(message)


def _uses(trainer: "Trainer", kind: type) -> bool:
    return any(isinstance(callback, kind) for callback in trainer.callbacks)  # type: ignore[attr-defined]


def check_optimizers(optimizers: List[Any]) -> None:
    if len(optimizers) > 1:
        raise MisconfigurationException(
            "IPUs currently only support one optimizer. Give one optimizer a parameter group for each part of the"
            " model and steer the gradients with `.detach()`, or use CPUs or GPUs with `strategy='ddp_step_sync'`."
        )


def check_gradient_hooks(module: "core.LightningModule") -> None:
    hooked = [name for name, parameter in module.named_parameters() if _has_gradient_hook(parameter)]
    hooked += [name or "the module" for name, each in module.named_modules() if each._backward_hooks]
    if hooked:
        raise MisconfigurationException(
            f"The gradient hook on `{hooked[0]}` would never run, since the IPU derives all gradients itself. Remove"
            " it, and express the change in the forward pass or through the optimizer's parameter groups."
        )


def _has_gradient_hook(parameter: Any) -> bool:
    return bool(parameter._backward_hooks or getattr(parameter, "_post_accumulate_grad_hooks", None))


def warn_of_skipped_hooks(trainer: "Trainer") -> None:
    module, optimizer = trainer.lightning_module, trainer.optimizers[0]
    owners = [(module, core.LightningModule, _MODULE_HOOKS)]
    owners += [(callback, callbacks.Callback, _CALLBACK_HOOKS) for callback in trainer.callbacks]  # type: ignore
    skipped = [
        f"`{type(owner).__name__}.{hook}`"
        for owner, parent, hooks in owners
        for hook in hooks
        if is_overridden(hook, owner, parent)
    ]
    if any(getattr(optimizer, f"_optimizer_step_{when}_hooks", None) for when in ("pre", "post")):
        skipped.append("the optimizer's step hooks")
    if skipped:
        rank_zero_warn(
            f"You have overridden {', '.join(skipped)}, which will not be called. On an IPU the backward pass and the"
            " update run inside the compiled program, and gradients never reach the host. `gradient_clip_val`,"
            " schedulers and the batch-start and batch-end hooks do work."
        )


def announce_batching(trainer: "Trainer", geometry: Geometry, batch_size: int) -> None:
    per_update = batch_size * geometry.accumulation * geometry.input_groups * trainer.world_size
    iterations = geometry.device_iterations
    rank_zero_info(
        f"IPU: {batch_size} samples per micro-batch, {per_update} per update, {per_update * iterations} per step"
    )
    is_manual = not trainer.lightning_module.automatic_optimization
    affected = [f"`max_steps={trainer.max_steps}` means {trainer.max_steps * iterations} updates"] * (
        trainer.max_steps > 0
    )
    if any(is_manual or config.interval == "step" for config in trainer.lr_scheduler_configs):
        affected.append(f"a per-step scheduler moves once in {iterations} updates")
    for flag in ("limit_train_batches", "val_check_interval"):
        if isinstance(getattr(trainer, flag), int) and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            affected.append(f"`{flag}` covers {iterations} times as many batches")
    if iterations > 1 and affected:
        rank_zero_warn(
            f"With `device_iterations={iterations}` one step makes {iterations} updates, so {' and '.join(affected)}."
            f" Divide the numbers of steps by {iterations}, or use `device_iterations=1` to count as the CPU does."
        )
