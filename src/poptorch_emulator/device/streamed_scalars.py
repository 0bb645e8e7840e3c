"""The ``ipu_param`` part of an optimizer's state: the scalars that PopART streams, under its names.

Each one is folded from several settings, and exists only if one of those is variable.
"""

import math
from typing import Dict, Iterator, Optional, Tuple

import torch
from torch import Tensor

from .hyperparameters import Group, Hyperparameters, Setting

_Scalars = Iterator[Tuple[str, Setting]]


def streamed_scalars(
    hyperparameters: Hyperparameters, weights: Dict[str, Tensor], group_of: Dict[str, int], divisor: int
) -> Dict[str, Tensor]:
    """``divisor`` is the number of gradients whose sum the update still has to turn into a mean."""
    found = {"lossScaling_FLOAT": hyperparameters.loss_scaling}
    for name, weight in weights.items():
        index: Optional[int] = group_of.get(name)
        owner = f"specific___{name}" if index is not None else f"default___FLOAT{'16' * (weight.dtype == torch.half)}"
        scalars = _sgd if hyperparameters.kind == "SGD" else _adaptive
        for prefix, setting in scalars(hyperparameters, hyperparameters.group(index), divisor):
            found[f"{prefix}___{owner}"] = setting
    return {name: torch.tensor(setting.value) for name, setting in found.items() if not setting.constant}


def _folded(value: float, *ingredients: Setting) -> Setting:
    return Setting(value, all(each.constant for each in ingredients))


def _sgd(hyperparameters: Hyperparameters, group: Group, divisor: int) -> _Scalars:
    lr, momentum, dampening, decay = (group[key] for key in ("lr", "momentum", "dampening", "weight_decay"))
    loss, kept = hyperparameters.loss_scaling, 1 - dampening.value
    if momentum == (0, True):
        yield "scaledLearningRate0", _folded(lr.value * kept / (loss.value * divisor), lr, dampening, loss)
        yield "weightDecayScaleFactor0", _folded(1 - lr.value * kept * decay.value, lr, dampening, decay)
        return
    variant, velocity = (1, group["velocity_scaling"]) if hyperparameters.fixed["use_combined_accum"] else (2, loss)
    share = kept * velocity.value
    yield "scaledWeightDecay1", _folded(share * decay.value, dampening, decay, velocity)
    yield f"scaledLearningRate{variant}", _folded(lr.value / velocity.value, lr, velocity)
    yield f"scaledMomentum{variant}", momentum
    yield f"dampeningScaleFactor{variant}", _folded(share / (loss.value * divisor), dampening, velocity, loss)
    if group["nesterov"].value and momentum.value:
        inverse = divisor / share if share else math.inf
        yield f"nesterovDampeningScaleFactor{variant}", _folded(inverse, dampening, velocity, loss)
        yield f"nesterovGradScaleFactor{variant}", velocity
        yield "sgdMomentum", momentum
        yield "sgdWeightDecay", decay


def _adaptive(hyperparameters: Hyperparameters, group: Group, divisor: int) -> _Scalars:
    family = "adaptive" if hyperparameters.kind == "RMSprop" else "adam"
    general = {"lr": "learningRate", "weight_decay": "weightDecay", "max_weight_norm": "maxWeightNorm"}
    for key, setting in group.items():
        yield general.get(key, family + key.capitalize()), setting
    loss = hyperparameters.loss_scaling
    yield f"{family}GradientScaling", _folded(1 / (loss.value * divisor), loss)
