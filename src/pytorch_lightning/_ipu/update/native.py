"""Holds the settings of a native update, which PopART makes with its own backward pass and optimizer."""

import math
from typing import Any, Callable, Dict, FrozenSet, List, Optional, Protocol

from torch import Tensor
from torch.optim import Optimizer

from ..base.imports import import_poptorch
from ..base.options import Geometry
from .gradients import WeightStore
from .loss_scale import LossScale
from .twin import Recipe, make_recipe
from .watch import Change, HyperparameterWatch


class OptimizerOwner(Protocol):
    """Anything that has the optimizers, such as the Trainer. A callback may replace them during a fit."""

    @property
    def optimizers(self) -> List[Optimizer]: ...


class NativeUpdate:
    """Follows the user's optimizer, and tells what PopART's next update has to be.

    ``trainer/stages.py`` makes one for a fit. ``recipe`` has what a program is compiled for, and ``groups`` has the
    settings that are sent to a compiled program. Whatever may change the recipe discards it, and the next use makes it
    anew.
    """

    def __init__(
        self,
        owner: OptimizerOwner,
        weights: WeightStore,
        scale: LossScale,
        clip_norm: Optional[float],
        agree: Optional[Callable[[int], int]],
    ) -> None:
        """With several processes, ``agree`` takes a number from each and returns that of the first process."""
        self._owner, self._weights = owner, weights
        self._agree = agree
        self.scale = scale
        #: The norm to which the gradients are clipped, as torch would apply it.
        self.clip_norm = clip_norm
        self._watch = HyperparameterWatch()
        self._recipe: Optional[Recipe] = None
        #: Copies of the parameter groups from the last ``optimizer.step()``, until the device has been called.
        self._held_groups: Optional[List[Dict[str, Any]]] = None
        #: The weights that the recipe trains.
        self._trained: FrozenSet[str] = frozenset()
        #: The weights that a backward pass has reached. They are trained even if they have been frozen since.
        self._reached: FrozenSet[str] = frozenset()
        self._accumulates = False
        #: Whether the optimizer's settings have changed since the device last got them.
        self.has_unsent_settings = False

    @property
    def optimizer(self) -> Optimizer:
        return self._owner.optimizers[0]

    @property
    def groups(self) -> List[Dict[str, Any]]:
        """Returns the parameter groups whose settings the next device call is to use."""
        return self._held_groups or self.optimizer.param_groups

    @property
    def recipe(self) -> Recipe:
        """Returns what a program for this update is compiled with, or raises ``NotNative``."""
        return self._recipe or self._make_recipe()

    @property
    def trained(self) -> FrozenSet[str]:
        """Returns the names of the weights that the current recipe trains."""
        if self._recipe is None:
            self._make_recipe()
        return self._trained

    def _make_recipe(self) -> Recipe:
        scaling = self.scale.setting
        if self.takes_measured_scale:
            scaling = self.scale.value or 1.0
        self._recipe = make_recipe(
            self.optimizer, self._weights.tensors, self._reached, scaling, self.clip_norm, self._accumulates
        )
        self._trained = frozenset(self._recipe.trained)
        return self._recipe

    @property
    def takes_measured_scale(self) -> bool:
        """Tells whether the loss needs a scale that the user has given to neither the plugin nor the optimizer."""
        return self.scale.is_needed and self.scale.setting is None and getattr(self.optimizer, "loss_scaling", 1.0) == 1

    def follow_gradients(self, updates: int, loss: float, measure: Callable[[], Optional[float]]) -> None:
        """Notes a device call, and measures the loss scale again if that is due.

        Several processes have different losses and must decide alike, so they go by the number of updates alone.
        """
        scale = self.scale
        if self._agree is not None:
            loss = 0.0
        if scale.value is not None and scale.is_due(updates, loss) and self.takes_measured_scale:
            self.adopt_scale(scale.after(measure() or scale.value))

    def adopt_scale(self, scale: float) -> None:
        """Makes a power of two the loss scale. Several processes all take that of the first."""
        exponent = int(math.log2(scale))
        if self._agree is not None:
            exponent = self._agree(exponent)
        self.scale.value = 2.0**exponent
        self._recipe = None

    def use_accumulation(self, steps: int) -> None:
        """Notes how many micro-batches each replica accumulates for an update."""
        if self._accumulates != (steps > 1):
            self._accumulates = steps > 1
            self._recipe = None

    def follow_optimizer(self) -> None:
        """Notices whether the optimizer has been replaced, or its settings changed, since the last look."""
        change = self._watch.find_change(self.optimizer, self.groups)
        if change is not Change.NONE:
            self.has_unsent_settings = True
        if change is Change.MORE:
            self._recipe = None

    def follow_weights(self, has_gradients: bool = False) -> None:
        """Discards the recipe, since a parameter may have been frozen or unfrozen.

        ``has_gradients`` tells that gradients wait for their update, so the weights which they reach stay trained.
        """
        self._recipe = None
        if not has_gradients:
            self._reached = frozenset()

    def note_backward(self, reached: FrozenSet[str]) -> None:
        """Notes the names of the weights that a backward pass reaches."""
        if not reached <= self._reached:
            self._reached |= reached
            self._recipe = None

    def differs_from_held(self) -> bool:
        """Tells whether the optimizer has other settings now than at the last ``optimizer.step()`` of this call."""
        return self._held_groups is not None and _settings_of(self._held_groups) != _settings_of(self._plain_groups())

    def _plain_groups(self) -> List[Dict[str, Any]]:
        """Returns copies of the parameter groups, with Python numbers in place of tensors."""
        groups = list(map(dict, self.optimizer.param_groups))
        if self._watch.may_hold_tensors:
            for group in groups:
                group.update({key: float(each) for key, each in group.items() if isinstance(each, Tensor)})
        return groups

    def hold(self, clip_norm: Optional[float]) -> None:
        """Keeps the settings as they are at ``optimizer.step()``. A scheduler may move before the device is called."""
        self._held_groups = self._plain_groups()
        if clip_norm != self.clip_norm:
            self.clip_norm, self.has_unsent_settings = clip_norm, True
            self._recipe = None
        self.follow_optimizer()

    def release(self) -> None:
        """Lets go of the held settings, once the device call has ended."""
        self._held_groups = None


def _settings_of(groups: List[Dict[str, Any]]) -> List[Dict[str, Any]]:
    """Returns the groups in a form that can be compared, with a count in place of their parameters."""
    return [{**group, "params": len(group["params"])} for group in groups]


def loss_factor(recipe: Recipe, options: Any) -> float:
    """Returns the factor by which the program itself multiplies its loss, which is one except for clipped SGD.

    PopART clips SGD's gradient before it takes the mean over micro-batches. So there the program divides the loss, and
    the device only sums.
    """
    sums = options.Training.accumulation_and_replication_reduction_type == import_poptorch().ReductionType.Sum
    if recipe.kind != "SGD" or recipe.clip_norm is None or sums:
        return 1.0
    geometry = Geometry.of(options)
    return 1 / (geometry.accumulation * geometry.replicas * options.Distributed.numProcesses)


def mark_loss(loss: Tensor, other_losses: List[Tensor]) -> Tensor:
    """Returns the loss, marked as the one that PopTorch is to train.

    PopTorch trains the one loss operator that flows into no other, whatever the model returns. So the marker comes
    last, and the results of the program's other loss operators flow into it without a gradient.
    """
    for other in other_losses:
        loss = loss + other.detach().float() * 0
    return import_poptorch().identity_loss(loss, reduction="none")
