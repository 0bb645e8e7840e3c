"""Manual optimization: the step's backward calls and its one ``step()`` become one loss."""

from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Dict, List, Optional, Tuple

from torch import Tensor

from .. import internals
from ..patching import shadowed
from .capture import Capture
from .errors import refusal
from .functions import StepFunctions

if TYPE_CHECKING:
    from ... import Trainer

_ONE_PROGRAM = "On an IPU every batch runs the same program: clear the gradients, any backward calls, one update."


class ManualOptimization:
    def __init__(self, trainer: "Trainer", capture: Capture, functions: StepFunctions, stack: ExitStack) -> None:
        self._capture, self._functions = capture, functions
        self._losses: List[Tensor] = []
        self._clears_gradients = False
        self.clip_norm: Optional[float] = None
        optimizer, counting_optimizer = trainer.optimizers[0], internals.lightning_optimizers(trainer)[0]
        stand_ins: List[Tuple[Any, Dict[str, Callable]]] = [
            (trainer.strategy, {"backward": self._backward}),
            (trainer.precision_plugin, {"clip_gradients": self._clip}),
            (trainer.lightning_module, {"zero_grad": self._zero_grad}),
            # As on the CPU, only Lightning's wrapper of the optimizer moves `global_step`.
            (counting_optimizer, {"zero_grad": self._zero_grad, "step": partial(self._step, counting_optimizer)}),
            (optimizer, {"zero_grad": self._zero_grad, "step": partial(self._step, None)}),
        ]
        for module in trainer.lightning_module.children():
            if {id(each) for each in module.parameters()} >= functions.gradients.trained:
                stand_ins.append((module, {"zero_grad": self._zero_grad}))
        for config in trainer.lr_scheduler_configs:
            stand_ins.append((config.scheduler, {"step": partial(self._step_scheduler, config.scheduler)}))
        for owner, attributes in stand_ins:
            stack.enter_context(shadowed(owner, **attributes))

    def _backward(self, loss: Tensor, optimizer: Any, gradient: Optional[Tensor] = None, **options: Any) -> Tensor:
        self._functions.gradients.refuse_custom_backward(loss)
        if self._functions.has_stepped or self.clip_norm is not None:
            raise refusal(f"The step calls `manual_backward` after clipping or `optimizer.step()`. {_ONE_PROGRAM}")
        if options.get("inputs") is not None or options.get("create_graph"):
            raise refusal(f"`manual_backward` with `inputs` or `create_graph` has no form on an IPU. {_ONE_PROGRAM}")
        if gradient is None and loss.numel() != 1:
            raise refusal(f"`manual_backward` needs a single value, not the shape {tuple(loss.shape)}. Reduce it.")
        self._losses.append((loss if gradient is None else loss * gradient.detach()).float().sum())
        return loss.detach()

    def _zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._clears_gradients = True
        if not self._functions.has_stepped:
            self._losses.clear()

    def _clip(self, optimizer: Any, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm") -> None:
        if clip_val <= 0:
            return
        if gradient_clip_algorithm != "norm":
            raise refusal("An IPU clips gradients only by norm. Use `gradient_clip_algorithm='norm'`.")
        if self._losses and not self._functions.has_stepped:
            self.clip_norm = min(float(clip_val), self.clip_norm or float("inf"))

    def _step(self, counting_optimizer: Any, closure: Optional[Callable[[], Any]] = None) -> Any:
        if self._functions.has_stepped:
            raise refusal(f"The step calls `optimizer.step()` twice. {_ONE_PROGRAM}")
        result = None if closure is None else closure()
        if not self._losses:
            raise refusal(f"The step calls `optimizer.step()` with no `self.manual_backward` before it. {_ONE_PROGRAM}")
        self._functions.has_stepped = True
        if counting_optimizer is not None:
            self._capture.defer_once(lambda: counting_optimizer.step())
        return result

    def _step_scheduler(self, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        if not self._functions.has_stepped:
            raise refusal("The step calls `scheduler.step()` before `optimizer.step()`. Swap the two.")
        self._capture.defer_once(lambda *given, **named: scheduler.step(*given, **named), *args, **kwargs)

    def loss(self) -> Tensor:
        if not self._functions.has_stepped:
            raise refusal(
                f"`training_step` did not call `optimizer.step()` for this batch. {_ONE_PROGRAM} To accumulate, use"
                " `poptorch.Options().Training.gradientAccumulation`."
            )
        if not self._clears_gradients:
            raise refusal(
                f"`training_step` never calls `optimizer.zero_grad()`, so its gradients would pile up. {_ONE_PROGRAM}"
            )
        return sum(self._losses[1:], self._losses[0])
