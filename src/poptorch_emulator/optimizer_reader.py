"""Reads from a host optimizer what PopTorch sends to the device. Whatever is not read here is silently ignored."""

import numbers
import warnings
from typing import Any, Dict, Set

import torch

from . import optim
from .device.hyperparameters import Group, Hyperparameters, Setting
from .errors import DiffersFromTorchWarning
from .log import logger

# AdamW comes first, because a newer torch derives it from Adam.
_TORCH_BASES = {
    "SGD": torch.optim.SGD,
    "AdamW": torch.optim.AdamW,
    "Adam": torch.optim.Adam,
    "RMSprop": torch.optim.RMSprop,
    "LAMB": optim.LAMB,
}
_ADAM_SETTINGS = ("lr", "betas", "eps", "weight_decay")
_SETTINGS = {
    "SGD": ("lr", "momentum", "dampening", "weight_decay", "nesterov", "velocity_scaling"),
    "Adam": _ADAM_SETTINGS,
    "AdamW": _ADAM_SETTINGS,
    "RMSprop": ("lr", "momentum", "weight_decay", "alpha", "eps"),
    "LAMB": (*_ADAM_SETTINGS, "max_weight_norm"),
}
# In a plain torch optimizer these are constant at this value and variable at any other.
_CONSTANT_AT = {"weight_decay": 0, "momentum": 0, "dampening": 0, "eps": 1e-8, "velocity_scaling": 1, "loss_scaling": 1}


class OptimizerReader:
    def __init__(self, relaxed: bool, automatic_loss_scaling: bool) -> None:
        self._log = logger.debug if relaxed else logger.warning
        self._automatic_loss_scaling = automatic_loss_scaling
        self._known: Dict[str, Set[str]] = {}
        self._said: Set[str] = set()

    def read(self, optimizer: Any) -> Hyperparameters:
        kind = next((name for name, base in _TORCH_BASES.items() if isinstance(optimizer, base)), None)
        assert kind, f"Unsupported optimizer type {type(optimizer).__name__}. Use one of {', '.join(_TORCH_BASES)}."
        self._report_ignored(optimizer, kind)
        device_attributes = getattr(optim, kind).device_attributes
        fixed = {name: getattr(optimizer, name, default) for name, default in device_attributes.items()}
        for name, value in fixed.items():
            if name.endswith("accum_type") and value not in (torch.half, torch.float):
                raise ValueError(f"{name} must be set to either torch.float16 or torch.float32, not {value}.")
        if kind == "RMSprop":
            centered = {group["centered"] for group in optimizer.param_groups}
            assert len(centered) == 1, "All parameter groups must have the same value for 'centered'."
            fixed["centered"] = centered.pop()
        loss_scaling = self._setting(optimizer, kind, "loss_scaling", fixed.pop("loss_scaling"))
        if self._automatic_loss_scaling:
            loss_scaling = Setting(loss_scaling.value, False)
        defaults, *groups = (self._group(optimizer, kind, g) for g in (optimizer.defaults, *optimizer.param_groups))
        return Hyperparameters(kind, fixed, loss_scaling, defaults, groups)

    def _group(self, optimizer: Any, kind: str, values: Dict[str, Any]) -> Group:
        if values.get("amsgrad"):
            raise ValueError("Only non-amsgrad Adam and AdamW run on the IPU. Set amsgrad=False.")
        group = {}
        for name in _SETTINGS[kind]:
            if name == "velocity_scaling" and not getattr(optimizer, "use_combined_accum", False):
                continue
            value = values.get(name, 1.0) if name == "velocity_scaling" else values.get(name)
            if name != "betas":
                group[name] = self._setting(optimizer, kind, name, value)
                continue
            assert isinstance(value, tuple), f"Expected a pair for betas, as a tuple, but got {value!r}."
            group["beta1"], group["beta2"] = (self._setting(optimizer, kind, name, beta) for beta in value)
        return group

    def _setting(self, optimizer: Any, kind: str, name: str, value: Any) -> Setting:
        assert isinstance(value, numbers.Real), f"Expected a number for {name}, but got {value!r}."
        if hasattr(optimizer, "variable_attrs"):
            return Setting(float(value), optimizer.variable_attrs.isConstant(name))
        default = 0.01 if (kind, name) == ("AdamW", "weight_decay") else _CONSTANT_AT.get(name, value)
        return Setting(float(value), name != "lr" and value == default)

    def _report_ignored(self, optimizer: Any, kind: str) -> None:
        if type(optimizer) not in (_TORCH_BASES[kind], getattr(optim, kind)):
            self._say(
                logger.warning,
                f"Optimizer `{type(optimizer).__name__}` is subclassed from {kind}, and runs as a plain {kind}: the"
                " device never calls its Python code.",
            )
        for name in ("maximize", "decoupled_weight_decay"):
            if any(group.get(name) for group in optimizer.param_groups) and (name == "maximize" or kind == "Adam"):
                message = f"PopTorch ignores {name}=True, and so does the emulator."
                self._say(lambda text: warnings.warn(text, DiffersFromTorchWarning, stacklevel=2), message)
        places = {"optimizer attribute": vars(optimizer), "default group variable": optimizer.defaults}
        places.update({f"group {index} attribute": group for index, group in enumerate(optimizer.param_groups)})
        if not self._known:
            in_groups = set(optimizer.defaults).union(*optimizer.param_groups)
            self._known = {"optimizer": {*vars(optimizer), "state_dict"}, "group": in_groups}
        for place, present in places.items():
            known = self._known["optimizer" if place.startswith("optimizer") else "group"]
            if not known.issuperset(present):
                extra = [name for name in present if name not in known]
                self._say(self._log, f"Ignoring unexpected {place} in {kind.upper()} optimizer: {extra}")

    def _say(self, emit: Any, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            emit(message)
