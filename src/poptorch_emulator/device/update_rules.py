"""PopART's optimizer maths, for one float32 weight. No rule may change the gradient that it is given."""

import math
from typing import Any, Dict, Optional, Type

import numpy as np
import torch
from torch import Tensor

from .half import slices
from .hyperparameters import Group

State = Dict[str, Tensor]
Values = Dict[str, float]

# torch 2.0 has this operator for CUDA only.
_HAS_FUSED_ADAM = torch._C._dispatch_has_kernel_for_dispatch_key("aten::_fused_adam_", "CPU")


class UpdateRule:
    """An update has two halves, with PopART's clipping between them."""

    def __init__(self, fixed: Dict[str, Any]) -> None:
        self.fixed = fixed

    def initial_state(self, weight: Tensor, group: Group, values: Values) -> State:
        raise NotImplementedError

    def direction(self, weight: Tensor, gradient: Tensor, state: State, values: Values) -> Tensor:
        """What ``max_grad_norm`` applies to."""
        return gradient

    def apply(self, weight: Tensor, direction: Tensor, state: State, values: Values, clip: Optional[Tensor]) -> None:
        raise NotImplementedError

    def _zeros(self, weight: Tensor, dtype_attribute: str) -> Tensor:
        return torch.zeros_like(weight, dtype=self.fixed[dtype_attribute])


def _with_decay(weight: Tensor, gradient: Tensor, values: Values) -> Tensor:
    return gradient.add(weight, alpha=values["weight_decay"]) if values["weight_decay"] else gradient


def _square_root(tensor: Tensor) -> Tensor:
    """torch's own is many times slower on zeros, of which the moments of unused weights are full."""
    return torch.from_numpy(np.asarray(np.sqrt(tensor.numpy())))


def _clipped(direction: Tensor, clip: Optional[Tensor]) -> Tensor:
    return direction if clip is None else direction * clip


class SGD(UpdateRule):
    """The velocity is stored times its scaling. The combined one also holds the next step's momentum and decay."""

    def initial_state(self, weight: Tensor, group: Group, values: Values) -> State:
        if group["momentum"] == (0, True):
            return {}
        if not self.fixed["use_combined_accum"]:
            return {"Accl1": self._zeros(weight, "velocity_accum_type")}
        return {"Accl": weight * (self._gradient_share(values) * values["weight_decay"])}

    def _scaling(self, values: Values) -> float:
        return values["velocity_scaling" if self.fixed["use_combined_accum"] else "loss_scaling"]

    def _gradient_share(self, values: Values) -> float:
        return (1 - values["dampening"]) * self._scaling(values)

    def direction(self, weight: Tensor, gradient: Tensor, state: State, values: Values) -> Tensor:
        if not state:
            return gradient
        share = self._gradient_share(values)
        if "Accl" in state:
            velocity = state["Accl"].add_(gradient, alpha=share)
        else:
            velocity = state["Accl1"].mul_(values["momentum"]).add_(_with_decay(weight, gradient, values), alpha=share)
        if not values["nesterov"]:
            return velocity
        return (velocity * values["momentum"]).add_(_with_decay(weight, gradient, values), alpha=self._scaling(values))

    def apply(self, weight: Tensor, direction: Tensor, state: State, values: Values, clip: Optional[Tensor]) -> None:
        direction = _clipped(direction, clip)
        if not state:
            weight.add_(_with_decay(weight, direction, values), alpha=-values["lr"] * (1 - values["dampening"]))
            return
        weight.add_(direction, alpha=-values["lr"] / self._scaling(values))
        if "Accl" in state:
            decay = self._gradient_share(values) * values["weight_decay"]
            state["Accl"].mul_(values["momentum"]).add_(weight, alpha=decay)


class AdamW(UpdateRule):
    def initial_state(self, weight: Tensor, group: Group, values: Values) -> State:
        return {
            "Accl1": self._zeros(weight, "first_order_momentum_accum_type"),
            "Accl2": self._zeros(weight, "second_order_momentum_accum_type"),
            "Step": torch.zeros(()),
        }

    def _decay(self, values: Values) -> float:
        return values["weight_decay"]

    def apply(self, weight: Tensor, direction: Tensor, state: State, values: Values, clip: Optional[Tensor]) -> None:
        gradient = _clipped(direction, clip).contiguous()
        lr, beta1, beta2, decay = values["lr"], values["beta1"], values["beta2"], self._decay(values)
        step = state["Step"].add_(1)
        if _HAS_FUSED_ADAM:
            torch._fused_adamw_(
                [weight], [gradient], [state["Accl1"]], [state["Accl2"]], [], [step],
                lr=lr, beta1=beta1, beta2=beta2, weight_decay=decay, eps=values["eps"], amsgrad=False, maximize=False,
            )  # fmt: skip
            return
        count = step.item()
        root = math.sqrt(1 - beta2**count) if count >= 0 else math.nan  # a loaded state can hold any count
        for w, g, mean, square in slices(weight, gradient, state["Accl1"], state["Accl2"]):
            if decay:
                w.mul_(1 - lr * decay)
            mean.lerp_(g, 1 - beta1)
            square.mul_(beta2).addcmul_(g, g, value=1 - beta2)
            w.addcdiv_(mean, _square_root(square).add_(values["eps"] * root), value=-lr * root / (1 - beta1**count))


class Adam(AdamW):
    def direction(self, weight: Tensor, gradient: Tensor, state: State, values: Values) -> Tensor:
        return _with_decay(weight, gradient, values)

    def _decay(self, values: Values) -> float:
        return 0.0


class LAMB(AdamW):
    def apply(self, weight: Tensor, direction: Tensor, state: State, values: Values, clip: Optional[Tensor]) -> None:
        beta1, beta2, count = values["beta1"], values["beta2"], state["Step"].add_(1).item()
        mean = state["Accl1"].lerp_(direction, 1 - beta1)
        square = state["Accl2"].mul_(beta2).addcmul_(direction, direction, value=1 - beta2)
        if self.fixed["bias_correction"]:
            mean, square = mean / (1 - beta1**count), square / (1 - beta2**count)
        change = _with_decay(weight, mean / (square.sqrt() + values["eps"]), values)
        weight_norm, change_norm = min(weight.norm().item(), values["max_weight_norm"]), change.norm().item()
        trust = weight_norm / change_norm if weight_norm and change_norm else 1.0
        weight.add_(change, alpha=-values["lr"] * trust)


class RMSprop(UpdateRule):
    def initial_state(self, weight: Tensor, group: Group, values: Values) -> State:
        state = {"Accl1": self._zeros(weight, "first_order_momentum_accum_type") + int(self.fixed["use_tf_variant"])}
        if self.fixed["centered"]:
            state["Accl2"] = self._zeros(weight, "second_order_momentum_accum_type")
        if group["momentum"] != (0, True):
            state["Accl3"] = torch.zeros_like(weight, dtype=torch.float)
        return state

    def apply(self, weight: Tensor, direction: Tensor, state: State, values: Values, clip: Optional[Tensor]) -> None:
        gradient, alpha, lr = _with_decay(weight, direction, values), values["alpha"], values["lr"]
        variance = state["Accl1"].mul_(alpha).addcmul_(gradient, gradient, value=1 - alpha)
        if "Accl2" in state:
            mean = state["Accl2"].lerp_(gradient, 1 - alpha)
            variance = variance.addcmul(mean, mean, value=-1)
        if self.fixed["use_tf_variant"]:
            change, lr = lr * gradient / (variance + values["eps"]).sqrt(), 1.0
        else:
            change = gradient / variance.sqrt().add_(values["eps"])
        if "Accl3" in state:
            change = state["Accl3"].mul_(values["momentum"]).add_(change)
        weight.add_(change, alpha=-lr)


RULES: Dict[str, Type[UpdateRule]] = {rule.__name__: rule for rule in (SGD, Adam, AdamW, RMSprop, LAMB)}
