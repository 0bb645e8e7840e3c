"""DDP for manual optimization: gradients cross between processes once per optimizer step."""

import sys
from contextlib import ExitStack
from functools import partial
from typing import Any, Callable, Dict, Iterable, Optional, Sequence, Tuple, Union

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from typing_extensions import override

from ..core.optimizer import LightningOptimizer, do_nothing_closure
from ..utilities.exceptions import MisconfigurationException
from ._step_sync.arguments import arguments_that_need_the_wrapper, common_arguments
from ._step_sync.blocking import Blocking, SyncBlocker
from ._step_sync.clipping import is_unscaled, scaled_limit
from ._step_sync.gradients import LazyGradients
from ._step_sync.interception import intercept
from ._step_sync.patching import replace
from ._step_sync.replicas import Replicas, average_loss, parameters_of
from ._step_sync.turns import TurnChannel
from .ddp import DDPStrategy

__all__ = ["StepSyncDDPStrategy", "arguments_that_need_the_wrapper", "common_arguments"]

# DDP keeps its buckets small to overlap them with the backward pass. Nothing overlaps here, so fewer calls are faster.
_DEFAULT_BUCKET_CAP_MB = 64
# `toggle_model(sync_grad=False)` blocks through this function of the loops, which import the strategies.
_TOGGLING = "_block_parallel_sync_behavior"


class StepSyncDDPStrategy(DDPStrategy):
    """DDP that, in manual optimization, averages an optimizer's gradients once, when they are first used.

    .. warning:: This is an experimental feature.

    Any number of ``manual_backward`` or bare ``backward`` calls may come before the step, over any number of batches,
    and parameters may go unused on some or all processes. All processes must step the Trainer's optimizers in the same
    order, or all get an error. In automatic optimization this is :class:`DDPStrategy`, unchanged.

    Code that reads or edits ``.grad`` sees the average, as it does under DDP, even if it runs on one process alone.
    Under :meth:`block_backward_sync` or ``trainer.model.no_sync()`` a backward call stays local, also as under DDP.

    The arguments are those of :class:`DDPStrategy`. Manual optimization follows ``bucket_cap_mb`` (64 by default) and
    ``broadcast_buffers``, and refuses communication hooks.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # All three are set only during a fit in manual optimization.
        self._replicas: Optional[Replicas] = None
        self._gradients: Optional[LazyGradients] = None
        self._blocker: Optional[SyncBlocker] = None
        #: Removes the patches and hooks of such a fit.
        self._undo = ExitStack()
        #: The optimizer whose step is running. It is ``None`` while that step runs its closure.
        self._stepping_optimizer: Optional[Optimizer] = None

    def reduce_gradients(self, parameters: Union[Optimizer, Iterable[Tensor]]) -> None:
        """Averages the gradients of an optimizer, or of some parameters, now. All processes must call it.

        Unlike a read of ``.grad``, it waits until every process has come to this call, so it suits a loop whose passes
        make different numbers of backward calls on different processes. In automatic optimization it does nothing.
        """
        self._reduce(parameters, "calls `reduce_gradients`", overrides=Blocking.THROUGH_STEP)

    @override
    def block_backward_sync(self) -> Any:
        if self._blocker is None:
            return super().block_backward_sync()
        is_toggling = sys._getframe(1).f_code.co_name == _TOGGLING
        return self._blocker.blocked(Blocking.UNTIL_STEP if is_toggling else Blocking.THROUGH_STEP)

    @override
    def configure_ddp(self) -> None:
        """In manual optimization, sets up the lazy averaging of gradients in place of DDP's wrapper."""
        module = self.lightning_module
        assert module is not None
        if module.automatic_optimization:
            super().configure_ddp()
            return
        self._refuse_wrapper_arguments()
        bucket_cap_mb = self._ddp_kwargs.get("bucket_cap_mb") or _DEFAULT_BUCKET_CAP_MB
        self._replicas = Replicas(module, self.root_device, int(bucket_cap_mb * 2**20))
        self._replicas.start_equal()
        channel = TurnChannel(self._timeout or dist.constants.default_pg_timeout)
        self._undo.callback(channel.close)
        self._blocker = SyncBlocker(module)
        self._blocker.lend_no_sync(self._undo)
        self._gradients = LazyGradients(self._replicas, channel, self._blocker, lambda: self.optimizers)
        intercept(self._gradients, self._undo)
        # `self.clip_gradients` goes straight to the precision plugin, past the strategy.
        clip = partial(self._reduce_and_clip, self.precision_plugin.clip_gradients)
        replace(self.precision_plugin, "clip_gradients", clip, self._undo)
        # The hooks are global since the Trainer has no optimizers yet, and may be given others later.
        self._undo.callback(register_optimizer_step_pre_hook(self._before_raw_step).remove)
        self._undo.callback(register_optimizer_step_post_hook(self._after_raw_step).remove)

        scaler = getattr(self.precision_plugin, "scaler", None)
        if scaler is not None:
            # A scaler starts on first use, and a process may reach its first step with no backward pass of its own.
            scaler.scale(torch.zeros((), device=self.root_device))

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._replicas is None or self._gradients is None:
            return super().training_step(*args, **kwargs)
        self._stepping_optimizer = None  # a raw step that raised never reached its post-hook
        output = self._gradients.run_batch(partial(super().training_step, *args, **kwargs))
        if self._ddp_kwargs.get("broadcast_buffers", True):
            self._replicas.broadcast_buffers()
        batches = self._gradients.batches_done
        is_power_of_two = batches & (batches - 1) == 0
        if is_power_of_two:  # a check after batches 1, 2, 4, 8 ... comes early, yet is nearly free
            self._replicas.warn_if_drifted()
        return output

    @override
    def backward(self, *args: Any, **kwargs: Any) -> Tensor:
        if self._gradients is None:
            return super().backward(*args, **kwargs)
        with self._gradients.manual_backward():
            return super().backward(*args, **kwargs)

    @override
    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Optional[Module] = None, **kwargs: Any
    ) -> Any:
        if self._replicas is None or self._name_of(optimizer) is None:
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        # The reduction comes before the precision plugin's work, so that every scaler finds the same overflow.
        if closure is do_nothing_closure:
            self._reduce_for_step(optimizer)
        else:
            closure = partial(self._run_closure, optimizer, closure)
        outer, self._stepping_optimizer = self._stepping_optimizer, optimizer
        try:
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        finally:
            self._stepping_optimizer = outer

    @override
    def on_train_end(self) -> None:
        super().on_train_end()
        if self._replicas is not None:
            self._replicas.warn_if_drifted()

    @override
    def on_exception(self, exception: BaseException) -> None:
        self._stop_intercepting()  # after Ctrl-C, Lightning 2.3 never calls `teardown`
        super().on_exception(exception)

    @override
    def teardown(self) -> None:
        try:
            if self._gradients is not None:
                self._gradients.wait_for_all()  # another process may still be reading
        finally:
            self._stop_intercepting()
        super().teardown()

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(
            "ddp_step_sync", cls, description="DDP that, in manual optimization, reduces once per optimizer step"
        )

    def _refuse_wrapper_arguments(self) -> None:
        refused = arguments_that_need_the_wrapper(self)
        if refused:
            raise MisconfigurationException(
                f"`{type(self).__name__}` cannot apply {refused} in manual optimization, where it does not wrap the"
                " model in `DistributedDataParallel`. Remove them, or use `DDPStrategy`."
            )

    def _stop_intercepting(self) -> None:
        self._replicas = self._gradients = self._blocker = self._stepping_optimizer = None
        self._undo.close()

    def _name_of(self, optimizer: Optimizer) -> Optional[str]:
        """Returns the optimizer's name for messages, or ``None`` if it is not the Trainer's.

        Each process may step such an optimizer as it likes.
        """
        raw = optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
        for index, own in enumerate(self.optimizers):
            if own is raw or own is optimizer:
                return f"optimizer {index} ({type(raw).__name__})"
        return None

    def _reduce(self, parameters: Union[Optimizer, Iterable[Tensor]], action: str, overrides: Blocking) -> bool:
        """Averages the gradients now, and tells whether it did. See ``LazyGradients.average_together``."""
        if self._replicas is None or self._gradients is None:
            return False
        return self._gradients.average_together(self._replicas.select(parameters), action, overrides)

    def _reduce_for_step(self, optimizer: Optimizer) -> bool:
        return self._reduce(optimizer, f"steps {self._name_of(optimizer)}", overrides=Blocking.UNTIL_STEP)

    def _reduce_and_clip(
        self, clip: Callable[..., None], optimizer: Optimizer, clip_val: float = 0.0, *args: Any, **kwargs: Any
    ) -> None:
        """Averages the optimizer's gradients, and then calls ``clip``, the precision plugin's own method."""
        assert self._replicas is not None
        assert self._gradients is not None
        # Within its step, an optimizer's gradients are already averaged and unscaled.
        if not self._is_part_of_running_step(self._replicas.select(optimizer)):
            name = self._name_of(optimizer)
            if name is not None:
                self._reduce(optimizer, f"clips the gradients of {name}", overrides=Blocking.NONE)
            scaler = getattr(self.precision_plugin, "scaler", None)
            if scaler is not None and self._gradients.saw_manual_backward and not is_unscaled(scaler, optimizer):
                clip_val = scaled_limit(scaler, optimizer, clip_val)
        clip(optimizer, clip_val, *args, **kwargs)

    def _run_closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        """Runs the closure of an optimizer's step, averages the gradients that it leaves, and returns its loss."""
        self._stepping_optimizer = None
        loss = closure()
        if self._reduce_for_step(optimizer):
            # LBFGS and line searches branch on the loss, and all processes must take the same branch.
            loss = average_loss(loss, self.root_device)
        self._stepping_optimizer = optimizer
        return loss

    def _is_part_of_running_step(self, parameters: Sequence[Tensor]) -> bool:
        """Tells whether all the parameters belong to the optimizer whose step is running."""
        return self._stepping_optimizer is not None and set(parameters) <= set(parameters_of(self._stepping_optimizer))

    def _before_raw_step(
        self, optimizer: Optimizer, args: Tuple[Any, ...], kwargs: Dict[str, Any]
    ) -> Optional[Tuple[Tuple[Any, ...], Dict[str, Any]]]:
        """Averages the gradients for a step that does not pass through :meth:`optimizer_step`.

        This is a pre-hook of every optimizer's ``step``. It returns new arguments for that, or ``None`` to keep them.
        """
        assert self._replicas is not None
        if self._stepping_optimizer is optimizer or self._name_of(optimizer) is None:
            return None
        parameters = self._replicas.select(optimizer)
        if not parameters or self._is_part_of_running_step(parameters):
            return None
        if callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": partial(self._run_closure, optimizer, kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):  # `args[0]` is the optimizer
            args = (args[0], partial(self._run_closure, optimizer, args[1]), *args[2:])
        else:
            self._reduce_for_step(optimizer)
        if self._stepping_optimizer is None:
            self._stepping_optimizer = optimizer
        return args, kwargs

    def _after_raw_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._stepping_optimizer is optimizer:
            self._stepping_optimizer = None
