"""Translates optimizer state between the device's form and torch's. Checkpoints hold torch's, so any CPU reads them."""

from typing import Any, Callable, Dict, Iterator, Mapping, Optional, Tuple

import torch
from torch import Tensor

from ...utilities.exceptions import MisconfigurationException
from . import kinds

State = Dict[Tensor, Dict[str, Any]]  #: as in `optimizer.state`

#: For each kind of optimizer, PopART's name for a part of the state (a *slot*), and torch's.
_ADAM_SLOTS = {"Accl1": "exp_avg", "Accl2": "exp_avg_sq", "Step": "step"}
_SLOTS = {
    "SGD": {"Accl1": "momentum_buffer", "Accl": "momentum_buffer"},
    "Adam": _ADAM_SLOTS,
    "AdamW": _ADAM_SLOTS,
    "LAMB": _ADAM_SLOTS,
    "RMSprop": {"Accl1": "square_avg", "Accl2": "grad_avg", "Accl3": "momentum_buffer"},
}
# The earlier IPU integrations saved the device's own state, named from the root of a wrapper module.
_OLD_PREFIXES = ("", "_forward_module.", "module.")


class StateTranslator:
    """Translates one optimizer's state between torch's form and PopART's *variables*.

    PopART names a variable ``<slot>___<weight's name>``. ``kind`` comes from ``kinds.kind_of``, and ``loss_scaling`` is
    the scale that the variables carry.
    """

    def __init__(self, optimizer: Any, kind: str, weights: Mapping[str, Tensor], loss_scaling: float) -> None:
        self._optimizer, self._kind, self._loss_scaling = optimizer, kind, loss_scaling
        groups = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
        #: Each weight of the optimizer and its parameter group, by the weight's name.
        self._members = {name: (weight, groups[id(weight)]) for name, weight in weights.items() if id(weight) in groups}

    def _slots_in(
        self, variables: Mapping[str, Tensor], prefix: str = ""
    ) -> Iterator[Tuple[str, str, Tensor, Dict[str, Any]]]:
        """Yields the name, the slot, the weight and the parameter group of each variable that belongs to a weight."""
        for name, (weight, group) in self._members.items():
            for slot in _SLOTS[self._kind]:
                key = f"{slot}___{prefix}{name}"
                if key in variables:
                    yield key, slot, weight, group

    def _scale_and_offset(self, slot: str, weight: Tensor, group: Dict[str, Any]) -> Tuple[float, Any]:
        """Returns the numbers for which the device holds ``scale * value + offset`` in place of torch's value."""
        if self._kind != "SGD":
            return 1.0, 0.0
        if slot == "Accl1":
            return self._loss_scaling, 0.0
        # SGD with `use_combined_accum` has the next update's momentum and decay applied already.
        scaling = group["velocity_scaling"]
        decay = (1 - group["dampening"]) * group["weight_decay"] * scaling
        return (group["momentum"] or 1.0) * scaling, decay * weight.detach().float()

    def to_host(self, variables: Mapping[str, Tensor], count: Callable[[Tensor], float], prefix: str = "") -> State:
        """Returns the variables as torch's state. ``count`` tells how many updates a weight has had."""
        translated: State = {}
        for key, slot, weight, group in self._slots_in(variables, prefix):
            state = translated.setdefault(weight, {})
            scale, offset = self._scale_and_offset(slot, weight, group)
            value = variables[key].float()
            if _is_changed_by(scale, offset) or value.is_inference():
                value = (value - offset).div_(scale)
            state[_SLOTS[self._kind][slot]] = value.reshape(() if slot == "Step" else weight.shape)
            if self._kind == "RMSprop" and slot == "Accl1":  # the device keeps no count for it
                state["step"] = count(weight) * torch.ones(())
        return translated

    def to_device(self, variables: Mapping[str, Tensor]) -> Dict[str, Tensor]:
        """Returns the optimizer's state as variables, with the names, shapes and types of those in ``variables``.

        The device would accept other shapes without an error, so this checks them.
        """
        translated = dict(variables)
        for key, slot, weight, group in self._slots_in(variables):
            saved = self._optimizer.state.get(weight, {}).get(_SLOTS[self._kind][slot])
            if saved is None:
                self._check_may_start_afresh(key, _SLOTS[self._kind][slot], weight, group)
                starts_at_one = slot == "Accl1" and getattr(self._optimizer, "use_tf_variant", False)
                saved = torch.full(variables[key].shape, float(starts_at_one))
            value = torch.as_tensor(saved).float()
            if value.numel() != variables[key].numel():
                raise MisconfigurationException(
                    f"The optimizer state for `{key.split('___')[1]}` has the shape {tuple(value.shape)}, but the"
                    f" weight has {tuple(weight.shape)}. Resume with the model and optimizer that were saved."
                )
            scale, offset = self._scale_and_offset(slot, weight, group)
            if _is_changed_by(scale, offset):
                value = value * scale + offset
            translated[key] = value.reshape(variables[key].shape).to(variables[key].dtype).contiguous()
        return translated

    def _check_may_start_afresh(self, key: str, entry: str, weight: Tensor, group: Dict[str, Any]) -> None:
        """Raises an error if a weight has only part of its state.

        As in torch, it must have all or none. SGD's one entry, and an entry that the group does not use, may be
        missing.
        """
        switch = {"momentum_buffer": "momentum", "grad_avg": "centered"}.get(entry)
        present = self._optimizer.state.get(weight)
        if present and self._kind != "SGD" and (switch is None or group[switch]):
            raise MisconfigurationException(
                f"The optimizer state for `{key.split('___')[1]}` has {', '.join(map(str, present))}, but lacks"
                f" `{entry}`. Resume from a whole checkpoint of this optimizer, or load only the weights."
            )

    def require_known_names(self, variables: Mapping[str, Tensor]) -> None:
        """Raises an error for a variable that belongs to no weight, since checkpoints would silently lack it."""
        known = {key for key, *_ in self._slots_in(variables)}
        unknown = [key for key in variables if key.partition("___")[0] in _SLOTS[self._kind] and key not in known]
        if unknown:
            raise MisconfigurationException(
                f"PopART keeps the optimizer state `{min(unknown)}`, which belongs to no weight as a whole, so a"
                " checkpoint could not hold it. Use `IPUStrategy(whole_step=True)`, and please send us this message."
            )

    def take_old_state(self, variables: Mapping[str, Tensor], updates: int) -> None:
        """Loads variables that a checkpoint of ``poptorch.optim`` holds into the host optimizer's state."""
        prefix = next((each for each in _OLD_PREFIXES if any(self._slots_in(variables, each))), None)
        if prefix is not None:
            for weight, state in self.to_host(variables, lambda _: updates, prefix).items():
                self._optimizer.state[weight].update(state)
        elif any(name.startswith("Accl") for name in variables):
            raise MisconfigurationException(
                f"The checkpoint's optimizer state ({next(iter(variables))}, ...) fits no parameter of this model."
                " Resume with the model that was saved, or load only the weights."
            )


def _is_changed_by(scale: float, offset: Any) -> bool:
    """Tells whether a translation takes any arithmetic. If not, both forms of the state share their memory."""
    return scale != 1 or isinstance(offset, Tensor)


def load_state(optimizer: Any, saved: Mapping[str, Any], weights: Mapping[str, Tensor], updates: int) -> None:
    """Loads torch's format or ``poptorch.optim``'s into the host optimizer, whichever kind that is."""
    is_poptorchs = hasattr(optimizer, "variable_attrs")
    if not is_poptorchs and not saved.get("ipu_state"):  # its own method, since it may have entries of its own
        optimizer.load_state_dict({key: item for key, item in saved.items() if not key.startswith("ipu_")})
    else:
        torch.optim.Optimizer.load_state_dict(optimizer, {key: saved[key] for key in ("state", "param_groups")})
    # torch has cast the state to the weights' type, but the device keeps it in float32 for float16 weights too.
    for saved_group, group in zip(saved.get("param_groups", ()), optimizer.param_groups):
        for index, weight in zip(saved_group["params"], group["params"]):
            if weight.dtype == torch.half and index in saved["state"]:
                optimizer.state[weight].update(saved["state"][index])
    variables: Optional[Mapping[str, Tensor]] = saved.get("ipu_state")
    if variables:
        scalings = [value for name, value in (saved.get("ipu_param") or {}).items() if name.startswith("lossScaling_")]
        scaling = float(scalings[0]) if scalings else getattr(optimizer, "loss_scaling", 1.0)
        StateTranslator(optimizer, kinds.kind_of(optimizer), weights, scaling).take_old_state(variables, updates)
