"""An optimizer as the device knows it, and the changes to it that a compiled program accepts."""

from dataclasses import dataclass
from typing import Any, Dict, List, NamedTuple, Optional

from ..errors import Error


class Setting(NamedTuple):
    value: float
    constant: bool


Group = Dict[str, Setting]


@dataclass
class Hyperparameters:
    kind: str  #: SGD, Adam, AdamW, RMSprop or LAMB
    fixed: Dict[str, Any]  #: what shapes the program: variants, accumulator types, the clipping norm
    loss_scaling: Setting
    defaults: Group
    groups: List[Group]

    def group(self, index: Optional[int]) -> Group:
        """A weight in no group is trained all the same, with the defaults."""
        return self.defaults if index is None else self.groups[index]

    def check_values(self) -> None:
        if self.loss_scaling.value <= 0:
            raise Error(f"The loss scaling is {self.loss_scaling.value}, but it must be positive.")
        for group in (self.defaults, *self.groups):
            if group["lr"] == (0, True):
                raise Error("A constant learning rate of 0 trains nothing. Give `lr` to the optimizer's constructor.")
            for name, setting in group.items():
                if setting.value < 0:
                    raise Error(f"Negative {name} ({setting.value}) in the optimizer: it must be 0 or more.")

    def check_replacement(self, new: "Hyperparameters") -> None:
        new.check_values()
        if (self.kind, self.fixed, len(self.groups)) != (new.kind, new.fixed, len(new.groups)):
            raise Error(
                f"The new optimizer ({new.kind}, {len(new.groups)} groups, {new.fixed}) is not a valid replacement for"
                f" the compiled one ({self.kind}, {len(self.groups)} groups, {self.fixed}). Build a new executor."
            )
        _check_setting("loss_scaling", self.loss_scaling, new.loss_scaling)
        for before, after in zip((self.defaults, *self.groups), (new.defaults, *new.groups)):
            for name, setting in before.items():
                _check_setting(name, setting, after[name])


def _check_setting(name: str, before: Setting, after: Setting) -> None:
    if before.constant != after.constant or (before.constant and before.value != after.value):
        raise Error(
            f"The new optimizer is not a valid replacement: {name} was compiled as the"
            f" {'constant' if before.constant else 'variable'} {before.value}, and is now the"
            f" {'constant' if after.constant else 'variable'} {after.value}. To keep it variable, give it to the"
            " constructor of a `poptorch.optim` optimizer."
        )
