"""What a batch meets between its loader and its cast."""

from typing import TYPE_CHECKING

from ...utilities.model_helpers import is_overridden

if TYPE_CHECKING:
    from ... import Trainer

_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def has_transfer_hooks(trainer: "Trainer") -> bool:
    holders = [each for each in (trainer.lightning_module, trainer.datamodule) if each is not None]  # type: ignore
    return any(is_overridden(hook, holder) for hook in _HOOKS for holder in holders)
