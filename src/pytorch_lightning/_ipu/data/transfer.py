"""What a batch meets between its loader and its cast."""

from typing import TYPE_CHECKING

from ...plugins.precision.ipu import IPUPrecision
from ...utilities.model_helpers import is_overridden

if TYPE_CHECKING:
    from ... import Trainer

_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def has_transfer_hooks(trainer: "Trainer") -> bool:
    holders = [each for each in (trainer.lightning_module, trainer.datamodule) if each is not None]  # type: ignore
    return any(is_overridden(hook, holder) for hook in _HOOKS for holder in holders)


def is_halved_unseen(trainer: "Trainer") -> bool:
    """Whether batches become float16 with no hook or subclass to see them before, so that they may be loaded so."""
    from ...strategies.ipu import IPUStrategy

    plugin = trainer.precision_plugin
    return not (
        plugin.precision == "32-true"
        or has_transfer_hooks(trainer)
        or is_overridden("batch_to_device", trainer.strategy, IPUStrategy)
        or any(is_overridden(name, plugin, IPUPrecision) for name in ("convert_input", "cast_batch"))
    )
