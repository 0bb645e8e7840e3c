"""Builds the *twin* of the user's optimizer: the ``poptorch.optim`` optimizer that a program is compiled with."""

import math
from dataclasses import dataclass, field
from typing import Any, Callable, Container, Dict, List, NamedTuple, Optional, Tuple, Union

import torch
from torch import Tensor, nn

from ...utilities.exceptions import MisconfigurationException
from ..base.imports import import_poptorch
from . import kinds


class GroupSwitches(NamedTuple):
    """The settings of a parameter group that decide which code PopART compiles for it."""

    has_momentum: bool
    nesterov: bool
    centered: bool

    @classmethod
    def of(cls, group: Dict[str, Any]) -> "GroupSwitches":
        return cls(bool(group.get("momentum")), bool(group.get("nesterov")), bool(group.get("centered")))


@dataclass(frozen=True)
class Recipe:
    """Everything about an optimizer that is fixed when a program is compiled. ``make_recipe`` makes it.

    Updates with equal recipes can use the same program.
    """

    kind: str  #: the name of the class in ``poptorch.optim``
    groups: Tuple[Tuple[int, Tuple[str, ...]], ...]  #: each host group's index and the weights that it trains
    switches: Tuple[GroupSwitches, ...]  #: one for each of those groups
    attributes: Dict[str, Any]  #: the constructor's arguments that only ``poptorch.optim`` has
    loss_scaling: float = field(compare=False)  #: it reaches a compiled program through `setOptimizer`
    is_scaled: bool  #: whether the program is compiled with a loss scale that can be changed
    adapts_loss_scaling: bool  #: whether the device adapts the scale by itself
    clip_norm: Optional[float]  #: as torch would apply it

    @property
    def trained(self) -> List[str]:
        """Returns the names of the weights that the optimizer updates."""
        return [name for _, names in self.groups for name in names]


def require_module_parameters(
    optimizer: Any, names: Dict[int, str], is_used: Callable[[Tensor], bool] = lambda _: True
) -> None:
    """Raises an error if the optimizer would train a tensor that is no parameter of the module.

    ``names`` has the module's tensors by ``id``. A tensor for which ``is_used`` does not hold is let through.
    """
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            is_known = id(parameter) in names and isinstance(parameter, nn.Parameter)
            if not is_known and parameter.requires_grad and parameter.numel() and is_used(parameter):
                raise MisconfigurationException(
                    f"The optimizer holds a tensor of shape {tuple(parameter.shape)} that is no parameter of the"
                    " LightningModule, so it never reaches the IPU. Assign it to the module as an `nn.Parameter`."
                )


def make_recipe(
    optimizer: Any,
    weights: Dict[str, Tensor],
    reached: Container[str],
    loss_scaling: Union[float, str, None],
    clip_norm: Optional[float],
    accumulates: bool,
) -> Recipe:
    """Returns the recipe for an optimizer, or raises ``NotNative`` if PopART's update would differ from torch's.

    The weights that a backward pass has ``reached`` are trained, even if they have been frozen since.
    """
    kind = kinds.kind_of(optimizer)
    names = {id(tensor): name for name, tensor in weights.items()}
    groups = []
    for index, group in enumerate(optimizer.param_groups):
        known = [each for each in group["params"] if id(each) in names]
        trained = [each for each in known if each.requires_grad or names[id(each)] in reached]
        if trained:
            groups.append((index, tuple(names[id(parameter)] for parameter in trained)))
    if not groups:
        raise MisconfigurationException("No parameter of the optimizer requires a gradient: there is nothing to train.")

    own_scaling = getattr(optimizer, "loss_scaling", 1.0)
    scaling = float(loss_scaling) if isinstance(loss_scaling, (int, float)) else own_scaling
    if own_scaling not in (1.0, scaling):
        raise MisconfigurationException(
            f"`IPUPrecision(loss_scaling={scaling})` contradicts the optimizer's {own_scaling}. Set only one of them."
        )
    attributes = kinds.device_attributes(optimizer)
    own_norm = getattr(optimizer, "max_grad_norm", math.inf)
    if own_norm != math.inf and clip_norm not in (None, own_norm):
        raise MisconfigurationException(
            f"`gradient_clip_val={clip_norm}` contradicts the optimizer's `max_grad_norm={own_norm}`. Set only one."
        )
    if clip_norm is not None:
        kinds.check_clipping(kind, optimizer, loss_scaling == "auto")
        attributes["max_grad_norm"] = clip_norm * (scaling if kind == "SGD" else 1)  # SGD's is clipped while scaled
    elif own_norm != math.inf:
        attributes["max_grad_norm"] = own_norm
    switches = tuple(GroupSwitches.of(optimizer.param_groups[index]) for index, _ in groups)
    if not accumulates and any(weights[name].dtype == torch.half for _, trained in groups for name in trained):
        _widen_gradients(kind, attributes)
    is_scaled = loss_scaling is not None or scaling != 1
    return Recipe(kind, tuple(groups), switches, attributes, scaling, is_scaled, loss_scaling == "auto", clip_norm)


def _widen_gradients(kind: str, attributes: Dict[str, Any]) -> None:
    """Sets ``attributes`` so that PopART unscales and clips the gradients of float16 weights in float32.

    Without accumulation it does that in the weight's type. But it casts the gradient to float32 first if it is told to
    use float16 accumulators, of which there are then none. SGD has no such way, and cannot be clipped.
    """
    if kind != "SGD":
        attributes["accum_type"] = torch.half
    elif "max_grad_norm" in attributes:
        raise kinds.NotNative(
            "it would take the norm of SGD's gradients in float16, where a norm ends at 256",
            "Use AdamW, `precision='16-mixed'`, or `accumulate_grad_batches=2` or more",
        )


class Twin:
    """Holds the ``poptorch.optim`` optimizer of one program, and keeps its settings equal to the host optimizer's.

    ``device/program.py`` makes one for each program with a native update. ``parameters`` are the tensors that PopTorch
    gets in place of the module's own, by name.
    """

    def __init__(self, host: Any, recipe: Recipe, parameters: Dict[str, nn.Parameter]) -> None:
        #: The user's optimizer. It is ``None`` while the program is kept between two fits.
        self.host = host
        self.recipe = recipe
        #: The loss scale that the twin has now.
        self.loss_scaling = recipe.loss_scaling
        #: Whether the user's optimizer is torch's, and not one from ``poptorch.optim``.
        self._is_host_torchs = not hasattr(host, "variable_attrs")
        groups = [
            {**self._settings(host.param_groups[index]), "params": [parameters[name] for name in names]}
            for index, names in recipe.groups
        ]
        # PopTorch lets only those settings change that the constructor is given.
        first_index, _ = recipe.groups[0]
        defaults = self._settings(host.param_groups[first_index])
        if "nesterov" in defaults:
            defaults["nesterov"] = False
        if not any(each.has_momentum for each in recipe.switches):  # a constant 0 spares the device a velocity
            for settings in (defaults, *groups):
                settings.pop("momentum", None)
        if recipe.is_scaled:
            defaults["loss_scaling"] = recipe.loss_scaling
        self.optimizer = getattr(import_poptorch().optim, recipe.kind)(groups, **defaults, **recipe.attributes)

    def _settings(self, group: Dict[str, Any], first_update: bool = False) -> Dict[str, Any]:
        """Returns the settings that the twin needs in order to do what the host's parameter group does."""
        settings = {name: _plain(group[name]) for name in kinds.SETTINGS[self.recipe.kind]}
        if "velocity_scaling" in group:
            settings["velocity_scaling"] = _plain(group["velocity_scaling"])
        # torch dampens neither the first update nor one without momentum. The device dampens both.
        if self._is_host_torchs and settings.get("dampening") and (first_update or not settings["momentum"]):
            settings["dampening"] = 0.0
        return settings

    def without_momentum(self) -> List[str]:
        """Returns the weights for which torch keeps no velocity. The device has one for all, if any group needs it."""
        if not self._is_host_torchs:
            return []
        pairs = zip(self.recipe.groups, self.recipe.switches)
        return [name for (_, names), switches in pairs if not switches.has_momentum for name in names]

    def rescale(self, loss_scaling: float) -> None:
        """Sets the twin's loss scale. SGD's velocity on the device is scaled too, so send the state again after it."""
        if loss_scaling != self.loss_scaling:
            self.loss_scaling = self.optimizer.loss_scaling = loss_scaling

    def follow(self, groups: List[Dict[str, Any]], undampened: List[int]) -> None:
        """Copies the settings of the host's ``groups``. Those with an index in ``undampened`` get no dampening."""
        for (index, _), group in zip(self.recipe.groups, self.optimizer.param_groups):
            group.update(self._settings(groups[index], first_update=index in undampened))


def awaiting_undampened_update(host: Any, recipe: Recipe) -> List[int]:
    """Returns the indices of SGD's dampened groups that await their first update, which torch does not dampen."""
    if hasattr(host, "variable_attrs") or recipe.kind != "SGD":
        return []
    groups = [(index, host.param_groups[index]) for index, _ in recipe.groups]
    return [
        index
        for index, group in groups
        if group["dampening"]
        and group["momentum"]
        and all(host.state.get(p, {}).get("momentum_buffer") is None for p in group["params"])
    ]


def _plain(value: Any) -> Any:
    """Returns a setting as Python floats. A boolean stays as it is."""
    if isinstance(value, (tuple, list)):
        return tuple(map(float, value))
    return value if isinstance(value, bool) else float(value)
