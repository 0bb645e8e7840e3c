"""``poptorch.optim``: torch's optimizers with the device's extra attributes, and with state that can leave it."""

import math
from typing import Any, Callable, Dict, Iterable, List, Optional, Tuple

import torch

from .device.update_rules import RULES
from .log import logger

__all__ = ["LAMB", "SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "VariableAttributes"]

_MOMENT_TYPES = {"first_order_momentum_accum_type": torch.float, "second_order_momentum_accum_type": torch.float}
_COMMON = {"loss_scaling": 1.0, "accum_type": torch.float}


class VariableAttributes:
    """Which attributes may change after compiling."""

    def __init__(self, variable_attributes: List[str], allowed_attributes: List[str]) -> None:
        self._variable_attributes = set(variable_attributes)
        self._allowed_attributes = allowed_attributes

    def isConstant(self, attr: str) -> bool:
        return attr not in self._variable_attributes

    def markAsConstant(self, attr: str) -> None:
        self._variable_attributes.discard(self._known(attr))

    def markAsVariable(self, attr: str) -> None:
        self._variable_attributes.add(self._known(attr))

    def _known(self, attr: str) -> str:
        assert attr in self._allowed_attributes, f"Unknown attribute {attr}. Choose from {self._allowed_attributes}."
        return attr


class Optimizer:
    """The host's cache of the device's state, and which of the two is out of date."""

    #: The attributes that torch's class lacks, with their defaults.
    device_attributes: Dict[str, Any] = {}

    def __init__(self) -> None:
        self._state_dict: Dict[str, Any] = {"ipu_state": None, "ipu_param": None}
        self.ipu_state_is_dirty = False
        self.host_state_is_dirty = False

    def _set_up(self: Any, torch_init: Callable[..., None], arguments: Dict[str, Any], **group_defaults: Any) -> None:
        given = {name: value for name, value in arguments.items() if value is not None and name != "self"}
        Optimizer.__init__(self)
        ours = {*self.device_attributes, *group_defaults}
        torch_init(self, **{name: value for name, value in given.items() if name not in ours})
        for name, default in self.device_attributes.items():
            value = given.get(name, default)
            if name.endswith("accum_type"):
                assert value in (torch.half, torch.float), f"{name} must be either torch.float32 or torch.float16"
            setattr(self, name, value)
        for group in (self.defaults, *self.param_groups):
            for name, default in group_defaults.items():
                group.setdefault(name, given.get(name, default))
        self.variable_attrs = VariableAttributes(list(given), [*self.defaults, "loss_scaling"])

    def __getstate__(self) -> Dict[str, Any]:
        kept = ("defaults", "state", "param_groups", "variable_attrs", "_state_dict", *self.device_attributes)
        state = {name: getattr(self, name) for name in kept}
        return {**state, "ipu_state_is_dirty": self.has_state(), "host_state_is_dirty": False}

    def state_dict(self) -> Dict[str, Any]:
        return self.get_state_dict()

    def load_state_dict(self: Any, state: Dict[str, Any]) -> None:
        torchs = {key: item for key, item in state.items() if key != "ipu_state"}  # torch 2.0 would copy that
        torch.optim.Optimizer.load_state_dict(self, torchs)
        self.set_state_dict(state)

    def get_state_dict(self: Any) -> Dict[str, Any]:
        return {**self._state_dict, **torch.optim.Optimizer.state_dict(self)}

    def set_state_dict(self, state: Dict[str, Any]) -> None:
        if not state:
            raise RuntimeError("The optimizer state cannot be loaded, because it is empty.")
        if not {"ipu_state", "ipu_param"} <= set(state):
            raise RuntimeError("Only IPU optimizer states can be loaded: this one lacks `ipu_state` or `ipu_param`.")
        self._state_dict = state
        self.ipu_state_is_dirty, self.host_state_is_dirty = True, False

    def has_state(self) -> bool:
        return all(self._state_dict.get(key) is not None for key in ("ipu_state", "ipu_param"))


class SGD(Optimizer, torch.optim.SGD):
    device_attributes = {
        **_COMMON,
        "use_combined_accum": False,
        "velocity_accum_type": torch.float,
        "max_grad_norm": math.inf,
    }

    def __init__(
        self,
        params: Iterable,
        lr: float,
        momentum: Optional[float] = None,
        dampening: Optional[float] = None,
        weight_decay: Optional[float] = None,
        nesterov: Optional[bool] = None,
        maximize: Optional[bool] = None,
        foreach: Optional[bool] = None,
        differentiable: Optional[bool] = None,
        loss_scaling: Optional[float] = None,
        velocity_scaling: Optional[float] = None,
        use_combined_accum: Optional[bool] = None,
        accum_type: Optional[torch.dtype] = None,
        velocity_accum_type: Optional[torch.dtype] = None,
        max_grad_norm: Optional[float] = None,
    ) -> None:
        arguments = dict(locals())
        if use_combined_accum:
            self._set_up(torch.optim.SGD.__init__, arguments, velocity_scaling=1.0)
            return
        if arguments.pop("velocity_scaling") is not None:
            logger.warning("velocity_scaling value ignored: it applies only with use_combined_accum=True.")
        self._set_up(torch.optim.SGD.__init__, arguments)


class Adam(Optimizer, torch.optim.Adam):
    device_attributes = {**_COMMON, **_MOMENT_TYPES, "max_grad_norm": math.inf}

    def __init__(
        self,
        params: Iterable,
        lr: Optional[float] = None,
        betas: Optional[Tuple[float, float]] = None,
        eps: Optional[float] = None,
        weight_decay: Optional[float] = None,
        amsgrad: Optional[bool] = None,
        foreach: Optional[bool] = None,
        maximize: Optional[bool] = None,
        capturable: Optional[bool] = None,
        differentiable: Optional[bool] = None,
        fused: Optional[bool] = None,
        loss_scaling: Optional[float] = None,
        accum_type: Optional[torch.dtype] = None,
        first_order_momentum_accum_type: Optional[torch.dtype] = None,
        second_order_momentum_accum_type: Optional[torch.dtype] = None,
        max_grad_norm: Optional[float] = None,
    ) -> None:
        self._set_up(torch.optim.Adam.__init__, dict(locals()))


class AdamW(Optimizer, torch.optim.AdamW):
    device_attributes = {**Adam.device_attributes, "bias_correction": True}

    def __init__(
        self,
        params: Iterable,
        lr: Optional[float] = None,
        betas: Optional[Tuple[float, float]] = None,
        eps: Optional[float] = None,
        weight_decay: Optional[float] = None,
        amsgrad: Optional[bool] = None,
        maximize: Optional[bool] = None,
        foreach: Optional[bool] = None,
        capturable: Optional[bool] = None,
        differentiable: Optional[bool] = None,
        fused: Optional[bool] = None,
        loss_scaling: Optional[float] = None,
        bias_correction: Optional[bool] = None,
        accum_type: Optional[torch.dtype] = None,
        first_order_momentum_accum_type: Optional[torch.dtype] = None,
        second_order_momentum_accum_type: Optional[torch.dtype] = None,
        max_grad_norm: Optional[float] = None,
    ) -> None:
        self._set_up(torch.optim.AdamW.__init__, dict(locals()))


class RMSprop(Optimizer, torch.optim.RMSprop):
    device_attributes = {**_COMMON, **_MOMENT_TYPES, "use_tf_variant": False}

    def __init__(
        self,
        params: Iterable,
        lr: Optional[float] = None,
        alpha: Optional[float] = None,
        eps: Optional[float] = None,
        weight_decay: Optional[float] = None,
        momentum: Optional[float] = None,
        centered: Optional[bool] = None,
        foreach: Optional[bool] = None,
        maximize: Optional[bool] = None,
        differentiable: Optional[bool] = None,
        loss_scaling: Optional[float] = None,
        accum_type: Optional[torch.dtype] = None,
        first_order_momentum_accum_type: Optional[torch.dtype] = None,
        second_order_momentum_accum_type: Optional[torch.dtype] = None,
        use_tf_variant: Optional[bool] = None,
    ) -> None:
        self._set_up(torch.optim.RMSprop.__init__, dict(locals()))


class LAMB(Optimizer, torch.optim.Optimizer):
    """Layer-wise adaptive moments. torch has no such optimizer, so this one also steps on the CPU."""

    device_attributes = {**_COMMON, **_MOMENT_TYPES, "bias_correction": True}

    def __init__(
        self,
        params: Iterable,
        lr: Optional[float] = None,
        betas: Optional[Tuple[float, float]] = None,
        eps: Optional[float] = None,
        weight_decay: Optional[float] = None,
        bias_correction: Optional[bool] = None,
        loss_scaling: Optional[float] = None,
        max_weight_norm: Optional[float] = None,
        accum_type: Optional[torch.dtype] = None,
        first_order_momentum_accum_type: Optional[torch.dtype] = None,
        second_order_momentum_accum_type: Optional[torch.dtype] = None,
    ) -> None:
        self._set_up(
            lambda self, params: torch.optim.Optimizer.__init__(self, params, {}),
            dict(locals()),
            lr=1e-3,
            betas=(0.9, 0.999),
            eps=1e-8,
            weight_decay=1e-2,
            max_weight_norm=65500.0,
        )
        self.max_weight_norm = self.defaults["max_weight_norm"]

    def step(self, closure: Optional[Callable[[], float]] = None) -> Optional[float]:  # type: ignore[override]
        loss = None if closure is None else closure()
        rule = RULES["LAMB"](vars(self))
        for group in self.param_groups:
            values = {**group, "beta1": group["betas"][0], "beta2": group["betas"][1]}
            for weight in (each for each in group["params"] if each.grad is not None):
                state = self.state[weight]
                if not state:
                    zeros = torch.zeros_like(weight.data)
                    state.update(exp_avg=zeros, exp_avg_sq=zeros.clone(), step=torch.zeros(()))
                slots = {"Accl1": state["exp_avg"], "Accl2": state["exp_avg_sq"], "Step": state["step"]}
                rule.apply(weight.data, weight.grad.data, slots, values, None)
        return loss
