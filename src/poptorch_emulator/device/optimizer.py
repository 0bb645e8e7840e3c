"""The optimizer on the device: its state, loss scaling and clipping."""

import math
from typing import Callable, Dict, List, Optional, Sequence

import torch
from torch import Tensor

from ..errors import Error
from ..log import logger
from .hyperparameters import Group, Hyperparameters
from .streamed_scalars import streamed_scalars
from .update_rules import RULES, State, Values

_LOSS_SCALE_FACTOR = "lossScaleUpdateFactor"
# PopART's defaults for automatic loss scaling.
_LARGE_GRADIENT = 0.0625 * 65504
_LARGE_GRADIENT_SHARE = 1e-7
_LARGEST_LOSS_SCALE = 32768.0


class DeviceOptimizer:
    def __init__(
        self,
        hyperparameters: Hyperparameters,
        weights: Dict[str, Tensor],
        group_of: Dict[str, int],
        divisor: int,
        automatic_loss_scaling: bool,
        round_to_half: Callable[[Tensor], Tensor],
    ) -> None:
        self._hyperparameters, self._divisor = hyperparameters, divisor
        self._weights, self._group_of, self._round = weights, group_of, round_to_half
        self._rule = RULES[hyperparameters.kind](hyperparameters.fixed)
        self._values: Dict[str, Values] = {}
        self.set_hyperparameters(hyperparameters)
        self._states = {
            name: self._rule.initial_state(weight, self._group(name), self._values[name])
            for name, weight in weights.items()
        }
        self._variables = {
            f"{slot}___{name}": tensor for name, state in self._states.items() for slot, tensor in state.items()
        }
        if automatic_loss_scaling:
            self._variables[_LOSS_SCALE_FACTOR] = torch.ones(())
        self._all_float32 = all(each.dtype == torch.float for each in (*weights.values(), *self._variables.values()))
        # What a push sends along with the weights. It moves only when the host reads or writes the state.
        self._upload = self._copy_of_state()

    def _group(self, name: str) -> Group:
        return self._hyperparameters.group(self._group_of.get(name))

    def set_hyperparameters(self, hyperparameters: Hyperparameters) -> None:
        self._hyperparameters.check_replacement(hyperparameters)
        self._hyperparameters = hyperparameters
        self._written_scalars: Dict[str, Tensor] = {}
        for name in self._weights:
            self._values[name] = {key: setting.value for key, setting in self._group(name).items()}
            self._values[name]["loss_scaling"] = hyperparameters.loss_scaling.value

    @property
    def loss_scale(self) -> float:
        factor = self._variables.get(_LOSS_SCALE_FACTOR)
        return self._hyperparameters.loss_scaling.value * (1.0 if factor is None else factor.item())

    def update(self, gradients: Sequence[Tensor]) -> None:
        scale, divisor = self.loss_scale, self._divisor
        if _LOSS_SCALE_FACTOR in self._variables:
            self._adapt_loss_scale(gradients, divisor, scale)
        if scale * divisor != 1:
            gradients = [gradient / (scale * divisor) for gradient in gradients]
        weights, states = list(self._weights.values()), list(self._states.values())
        if not self._all_float32:
            weights = [weight.float() for weight in weights]
            states = [{slot: tensor.float() for slot, tensor in state.items()} for state in states]
        values = list(self._values.values())
        directions = list(map(self._rule.direction, weights, gradients, states, values))
        clip = self._clip_factor(directions, states, scale * divisor)
        for weight, direction, state, own_values in zip(weights, directions, states, values):
            self._rule.apply(weight, direction, state, own_values, clip)
        if not self._all_float32:
            self._store(weights, states)

    def _clip_factor(self, directions: List[Tensor], states: List[State], excess: float) -> Optional[Tensor]:
        limit = self._hyperparameters.fixed.get("max_grad_norm", math.inf)
        if limit == math.inf:
            return None
        # Stateless SGD clips before it divides by the loss scale and the number of micro-batches.
        norms = [direction.norm() * (1 if state else excess) for direction, state in zip(directions, states)]
        return limit / torch.stack(norms).norm().clamp(min=limit)

    def _store(self, weights: List[Tensor], states: List[State]) -> None:
        for name, weight, state in zip(self._weights, weights, states):
            for stored, computed in zip((self._weights[name], *self._states[name].values()), (weight, *state.values())):
                if stored is not computed:
                    stored.copy_(self._round(computed))

    def _adapt_loss_scale(self, gradients: Sequence[Tensor], divisor: int, scale: float) -> None:
        large = sum(int((~(gradient.abs() < _LARGE_GRADIENT * divisor)).sum()) for gradient in gradients)
        too_large = large > _LARGE_GRADIENT_SHARE * sum(gradient.numel() for gradient in gradients)
        next_scale = scale / 2 if too_large else min(scale * 2, _LARGEST_LOSS_SCALE)
        self._variables[_LOSS_SCALE_FACTOR].fill_(next_scale / self._hyperparameters.loss_scaling.value)

    def _copy_of_state(self) -> Dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self._variables.items()}

    def reset_to_upload(self) -> None:
        for name, tensor in self._variables.items():
            tensor.copy_(self._upload[name])

    def _scalars(self) -> Dict[str, Tensor]:
        return streamed_scalars(self._hyperparameters, self._weights, self._group_of, self._divisor)

    def read_state(self) -> Dict[str, Dict[str, Tensor]]:
        self._upload = self._copy_of_state()
        written = {name: tensor.clone() for name, tensor in self._written_scalars.items()}
        return {"ipu_state": self._copy_of_state(), "ipu_param": {**self._scalars(), **written}}

    def write_state(self, state: Dict[str, Tensor], scalars: Dict[str, Tensor]) -> None:
        for name, target in self._upload.items():
            given = state.get(name)
            if given is None:
                logger.warning("writeOptimizerState: ignoring missing state %s", name)
            elif (given.numel(), given.dtype) != (target.numel(), target.dtype) or not given.is_contiguous():
                raise Error(
                    f"The optimizer state {name} must be a contiguous {target.dtype} tensor of shape"
                    f" {tuple(target.shape)}, not {given.dtype} of {tuple(given.shape)}. PopTorch would misread it."
                )
            else:
                target.copy_(given.view(target.shape))
        self.reset_to_upload()
        # PopTorch puts these in a host buffer that is never sent: they read back, but change no update.
        self._written_scalars.update({name: scalars[name].clone() for name in self._scalars() if name in scalars})
