"""The optimizer on the device: its state, loss scaling and clipping."""

import math
from typing import Callable, Container, Dict, Iterable, List, Sequence, Tuple

import torch
from torch import Tensor

from ..errors import Error
from ..log import logger
from . import wide_weights
from .half import copy_rounded, round_nearest, write_rounded
from .heap import Heap, note_freed
from .hyperparameters import Group, Hyperparameters
from .native import native
from .state_upload import StateUpload
from .streamed_scalars import streamed_scalars
from .update_rules import RULES, State, Values

_Pending = Tuple[str, Tensor, State, Tensor]  # a weight's name, its float32 form and state, and its direction
_LOSS_SCALE_FACTOR = "lossScaleUpdateFactor"
# PopART's defaults for automatic loss scaling.
_LARGE_GRADIENT = 0.0625 * 65504
_LARGE_GRADIENT_SHARE = 1e-7
_LARGEST_LOSS_SCALE = 32768.0


def _casts_gradients(hyperparameters: Hyperparameters) -> bool:
    """PopART widens them only if it is told that the accumulators are float16, and the moments float32."""
    names = ("accum_type", "first_order_momentum_accum_type", "second_order_momentum_accum_type")
    return [hyperparameters.fixed.get(name) for name in names] == [torch.half, torch.float, torch.float]


class DeviceOptimizer:
    def __init__(
        self,
        hyperparameters: Hyperparameters,
        weights: Dict[str, Tensor],
        wide: Dict[str, Tensor],
        group_of: Dict[str, int],
        divisor: int,
        accumulates: bool,
        sliced: Container[str],
        automatic_loss_scaling: bool,
        round_to_half: Callable[[Tensor], Tensor],
        heap: Heap,
    ) -> None:
        """The state of the ``sliced`` weights goes by the name of a slice."""
        self._hyperparameters, self._divisor = hyperparameters, divisor
        self._heap = heap
        self._keeps_gradient_type = not (accumulates or _casts_gradients(hyperparameters))
        self._weights, self._wide, self._group_of, self._round = weights, wide, group_of, round_to_half
        self._rule = RULES[hyperparameters.kind](hyperparameters.fixed)
        self._values: Dict[str, Values] = {}
        self.set_hyperparameters(hyperparameters)
        self._states = {
            name: self._rule.initial_state(weight, self._group(name), self._values[name])
            for name, weight in weights.items()
        }
        self._variables = {
            f"{slot}___{name}{'_Slice' * (name in sliced)}": tensor
            for name, state in self._states.items()
            for slot, tensor in state.items()
        }
        if automatic_loss_scaling:
            self._variables[_LOSS_SCALE_FACTOR] = torch.ones(())
        stored = (*weights.values(), *self._variables.values())
        self._all_float32 = not wide and all(each.dtype == torch.float for each in stored)
        self._upload = StateUpload(self._variables)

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
        self._upload.before_update()
        scale, divisor = self.loss_scale, self._divisor
        if _LOSS_SCALE_FACTOR in self._variables:
            self._adapt_loss_scale(gradients, divisor, scale)
        unscaled: Iterable[Tensor] = gradients
        if scale * divisor != 1:
            unscaled = (gradient / (scale * divisor) for gradient in gradients)
            if self._hyperparameters.kind != "SGD":  # it has the scale in its float32 learning rate
                unscaled = map(self._in_gradient_type, self._weights, unscaled)
        # One weight at a time, so that its float32 copy is still in the cache. Only clipping needs them all first.
        pending: Iterable[_Pending] = map(self._begin_update, self._weights, unscaled)
        clip = None
        if self._hyperparameters.fixed.get("max_grad_norm", math.inf) != math.inf:
            pending = list(pending)
            clip = self._clip_factor(pending, scale * divisor)
        for name, weight, state, direction in pending:
            self._rule.apply(weight, direction, state, self._values[name], clip)
            if not self._all_float32:
                self._store(name, weight, state)
            self._heap.note(4 * weight.numel())

    def _in_gradient_type(self, name: str, tensor: Tensor) -> Tensor:
        """Without accumulation, no float32 accumulator lies between a float16 gradient and the update."""
        is_half = self._keeps_gradient_type and self._weights[name].dtype == torch.half
        return round_nearest(tensor).float() if is_half else tensor

    def _begin_update(self, name: str, gradient: Tensor) -> _Pending:
        weight, state = self._weights[name], self._states[name]
        if not self._all_float32:
            weight = self._wide[name] if weight.dtype == torch.half and name in self._wide else weight.float()
            state = {slot: tensor.float() for slot, tensor in state.items()}
        return name, weight, state, self._rule.direction(weight, gradient, state, self._values[name])

    def _clip_factor(self, pending: List[_Pending], excess: float) -> Tensor:
        limit = self._hyperparameters.fixed["max_grad_norm"]
        # Stateless SGD clips before it divides by the loss scale and the number of micro-batches.
        total = torch.zeros(())
        for name, _, state, direction in pending:
            total = total + (direction.norm() * (1 if state else excess)).square()
            if not (state and self._hyperparameters.kind == "SGD"):  # its velocity has a type of its own
                total = self._in_gradient_type(name, total)
        return limit / total.sqrt().clamp(min=limit)

    def _store(self, name: str, weight: Tensor, state: State) -> None:
        stored, wide = self._weights[name], self._wide.get(name)
        if weight is wide and self._round is round_nearest:
            wide_weights.store(wide, stored)
        else:
            self._write_back(stored, weight)
            if wide is not None:
                copy_rounded(wide, stored)
        for slot, tensor in self._states[name].items():
            self._write_back(tensor, state[slot])

    def _write_back(self, stored: Tensor, computed: Tensor) -> None:
        if stored is not computed:
            write_rounded(stored, computed if self._round is round_nearest else self._round(computed))

    def _adapt_loss_scale(self, gradients: Sequence[Tensor], divisor: int, scale: float) -> None:
        large = sum(int((~(gradient.abs() < _LARGE_GRADIENT * divisor)).sum()) for gradient in gradients)
        too_large = large > _LARGE_GRADIENT_SHARE * sum(gradient.numel() for gradient in gradients)
        next_scale = scale / 2 if too_large else min(scale * 2, _LARGEST_LOSS_SCALE)
        self._variables[_LOSS_SCALE_FACTOR].fill_(next_scale / self._hyperparameters.loss_scaling.value)

    def reset_to_upload(self) -> None:
        self._upload.restore()

    def drop_state(self) -> None:
        self._upload.drop_state()

    def _scalars(self) -> Dict[str, Tensor]:
        return streamed_scalars(self._hyperparameters, self._weights, self._group_of, self._divisor)

    @native
    def read_state(self) -> Dict[str, Dict[str, Tensor]]:
        if self._upload.is_state_dropped:
            self._upload.restore()
        note_freed(sum(4 * tensor.numel() for tensor in self._variables.values()))  # to make room
        with torch.inference_mode(False):
            state = {name: tensor.clone() for name, tensor in self._variables.items()}
        self._upload.note_transfer(state)
        written = {name: tensor.clone() for name, tensor in self._written_scalars.items()}
        return {"ipu_state": state, "ipu_param": {**self._scalars(), **written}}

    def write_state(self, state: Dict[str, Tensor], scalars: Dict[str, Tensor]) -> None:
        self.reset_to_upload()
        for name, target in self._variables.items():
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
        self._upload.note_transfer(state)
        # PopTorch puts these in a host buffer that is never sent: they read back, but change no update.
        self._written_scalars.update({name: scalars[name].clone() for name in self._scalars() if name in scalars})
