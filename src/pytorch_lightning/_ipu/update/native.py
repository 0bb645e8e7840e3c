"""The update that PopART makes itself, with its own backward pass and optimizer."""

import math
from typing import Any, Callable, Dict, FrozenSet, List, Optional, Protocol

from torch import Tensor

from ..base.imports import import_poptorch
from ..base.options import Geometry
from .gradients import WeightStore
from .loss_scale import LossScale
from .twin import Recipe, make_recipe
from .watch import HyperparameterWatch


class OptimizerOwner(Protocol):
    """Has the optimizers, which a callback may replace during a fit."""

    @property
    def optimizers(self) -> List[Any]: ...


class NativeUpdate:
    """Follows the user's optimizer, and tells what the next update is to be."""

    def __init__(
        self,
        owner: OptimizerOwner,
        weights: WeightStore,
        scale: LossScale,
        clip_norm: Optional[float],
        agree: Optional[Callable[[int], int]],
    ) -> None:
        """With several processes, ``agree`` gives the first one's number."""
        self._owner, self._weights, self.scale, self._agree = owner, weights, scale, agree or int
        self._is_alone = agree is None
        self.clip_norm, self._watch = clip_norm, HyperparameterWatch()
        self._recipe: Optional[Recipe] = None
        self._held_groups: Optional[List[Dict[str, Any]]] = None
        self._trained: FrozenSet[str] = frozenset()
        self._reached: FrozenSet[str] = frozenset()
        self._accumulates = False
        self.is_unsent = False  #: whether the device has other settings

    @property
    def optimizer(self) -> Any:
        return self._owner.optimizers[0]

    @property
    def groups(self) -> List[Dict[str, Any]]:
        return self._held_groups or self.optimizer.param_groups

    @property
    def recipe(self) -> Recipe:
        if self._recipe is None:
            scaling = self.scale.setting or ((self.scale.value or 1.0) if self.takes_measured_scale else None)
            self._recipe = make_recipe(
                self.optimizer, self._weights.tensors, self._reached, scaling, self.clip_norm, self._accumulates
            )
            self._trained = frozenset(self._recipe.trained)
        return self._recipe

    @property
    def trained(self) -> FrozenSet[str]:
        return self._trained if self.recipe else frozenset()

    @property
    def takes_measured_scale(self) -> bool:
        return self.scale.is_needed and self.scale.setting is None and getattr(self.optimizer, "loss_scaling", 1.0) == 1

    def follow_gradients(self, updates: int, loss: float, measure: Callable[[], Optional[float]]) -> None:
        """After a call. Each process has its own loss, so several go by the number of updates alone."""
        scale = self.scale
        if scale.value is not None and scale.is_due(updates, loss * self._is_alone) and self.takes_measured_scale:
            self.adopt_scale(scale.after(measure() or scale.value))

    def adopt_scale(self, scale: float) -> None:
        self.scale.value, self._recipe = 2.0 ** self._agree(int(math.log2(scale))), None

    def use_accumulation(self, steps: int) -> None:
        if self._accumulates != (steps > 1):
            self._accumulates, self._recipe = steps > 1, None

    def follow_optimizer(self) -> None:
        if self._watch.has_changed(self.optimizer, self.groups):
            self.is_unsent, self._recipe = True, None

    def follow_weights(self, has_gradients: bool = False) -> None:
        """A parameter may have been frozen."""
        self._recipe, self._reached = None, self._reached if has_gradients else frozenset()

    def note_backward(self, reached: FrozenSet[str]) -> None:
        if not reached <= self._reached:
            self._recipe, self._reached = None, self._reached | reached

    def differs_from_held(self) -> bool:
        """Tells whether the optimizer has other settings now than at the last ``optimizer.step()`` of this call."""
        return self._held_groups is not None and _settings_of(self._held_groups) != _settings_of(self._plain_groups())

    def _plain_groups(self) -> List[Dict[str, Any]]:
        groups = list(map(dict, self.optimizer.param_groups))
        for group in groups if self._watch.may_hold_tensors else ():
            group.update({key: float(each) for key, each in group.items() if isinstance(each, Tensor)})
        return groups

    def hold(self, clip_norm: Optional[float]) -> None:
        """For ``optimizer.step()``: a scheduler may move on before the device is called."""
        self._held_groups = self._plain_groups()
        if clip_norm != self.clip_norm:
            self.clip_norm, self._recipe = clip_norm, None
        self.follow_optimizer()

    def release(self) -> None:
        self._held_groups = None


def _settings_of(groups: List[Dict[str, Any]]) -> List[Dict[str, Any]]:
    return [{**group, "params": len(group["params"])} for group in groups]


def loss_factor(recipe: Recipe, options: Any) -> float:
    """PopART clips SGD's gradient before it takes the mean. So the step divides, and the device only sums."""
    sums = options.Training.accumulation_and_replication_reduction_type == import_poptorch().ReductionType.Sum
    if recipe.kind != "SGD" or recipe.clip_norm is None or sums:
        return 1.0
    geometry = Geometry.of(options)
    return 1 / (geometry.accumulation * geometry.replicas * options.Distributed.numProcesses)


def mark_loss(loss: Tensor, rivals: List[Tensor]) -> Tensor:
    """PopTorch trains the one loss operation that flows into no other, whatever the model returns.

    So ours comes last, and every other flows into it without a gradient.
    """
    for rival in rivals:
        loss = loss + rival.detach().float() * 0
    return import_poptorch().identity_loss(loss, reduction="none")
