"""The optimization of one batch, for a run in which nobody has a part in Lightning's closure or times it."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Dict, Optional, Sequence

import torch
from torch import Tensor

from ...utilities.exceptions import MisconfigurationException
from ..schedule.queue import StepQueue
from ..schedule.repeating import Offer
from ..tape.step import Step
from ..update.optimizers import parameters_of
from . import internals
from .casting import BatchCaster
from .update_protocol import Pattern
from .updates import Updates

if TYPE_CHECKING:
    from ... import Trainer


class PlainClosure:
    """Takes the place of Lightning's closure in automatic optimization, where no hook would notice.

    It runs the step and notes the backward pass. It calls no ``zero_grad`` and no ``backward``, and none of the dozen
    empty hooks around them.
    """

    def __init__(self, trainer: "Trainer", updates: Updates, queue: StepQueue, caster: BatchCaster) -> None:
        self._trainer, self._updates, self._queue, self._caster = trainer, updates, queue, caster

    def repeat(self, step: Step, arguments: Sequence[Any], batch_idx: int, divisor: int) -> Optional[Dict[str, Any]]:
        """Fills the step without the tape, and returns the batch-end hooks' outputs, or ``None`` if it cannot."""
        for match in self._queue.repeater.matches(arguments):
            pattern = match.repetition.note
            if pattern.backward.divisor == divisor and self._updates.may_repeat(step, pattern):
                found = self._queue.repeater.fill(step, match, self._caster.halves())
                if found is not None:
                    self._updates.repeat(step, pattern, is_first=batch_idx % divisor == 0)
                    self._queue.add_repeated(step, match)
                    return found[0]
        return None

    def optimize(
        self, arguments: Dict[str, Any], batch_idx: int, divisor: int, ends_update: bool, has_listeners: bool
    ) -> Dict[str, Any]:
        """Runs one batch's step, and its update if one is due, and returns the outputs for the batch-end hooks.

        ``divisor`` is the number of batches in an update. The outputs stay empty unless the hooks have listeners.
        """
        optimizer: Any = self._trainer.optimizers[0]
        outputs: Dict[str, Any] = {}
        closure = partial(self._run, arguments, batch_idx, divisor, outputs if has_listeners else None)
        if ends_update:
            self._trainer.strategy.optimizer_step(optimizer, closure)
        else:
            closure()
        return outputs

    def _run(
        self, arguments: Dict[str, Any], batch_idx: int, divisor: int, outputs: Optional[Dict[str, Any]]
    ) -> Optional[Tensor]:
        """Runs the step and fills ``outputs``. Returns the divided loss, unless nobody would look at it."""
        trainer, updates = self._trainer, self._updates
        with torch.enable_grad():
            with internals.inside_hook(trainer.lightning_module, "training_step"):
                result = trainer.strategy.training_step(*arguments.values())
            if batch_idx % divisor == 0:
                updates.clear(parameters_of(trainer.optimizers[0]), set_to_none=True)
            if result is None:
                return None
            loss = _checked(loss_in(result))
            request = updates.backward_from(loss, divisor)
        if request is not None:
            self._queue.repeater.offer = Offer({} if outputs is None else outputs, Pattern(request))
        if outputs is None and not updates.optimizer_sees_loss:
            return None
        share = loss.detach() / divisor  # as it counts in its update
        if outputs is not None:
            outputs.update(result if isinstance(result, Mapping) else {}, loss=share)
        return share


def loss_in(result: Any) -> Any:
    """Returns the loss in what ``training_step`` has returned."""
    return result.get("loss") if isinstance(result, Mapping) else result


def _checked(loss: Any) -> Tensor:
    if isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad:
        return loss
    found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
    if isinstance(loss, Tensor) and not loss.requires_grad:
        found += " without a gradient"
    raise MisconfigurationException(
        "`training_step` must return the loss as one value that has a gradient, a dict with it under 'loss', or `None`."
        f" It gave {found}."
    )
