"""Clips gradients that still carry the factor of Lightning's loss scaler."""

from typing import Any

from torch.optim import Optimizer

from .replicas import parameters_of


def is_unscaled(scaler: Any, optimizer: Optimizer) -> bool:
    """Tells whether the user has called `scaler.unscale_`, on the optimizer or on Lightning's wrapper of it."""
    states = getattr(scaler, "_per_optimizer_states", {})
    aliases = (optimizer, getattr(optimizer, "optimizer", None))
    return any(states[id(alias)]["stage"].name != "READY" for alias in aliases if id(alias) in states)


def scaled_limit(scaler: Any, optimizer: Optimizer, limit: float) -> float:
    """Returns the clipping limit in the units of the scaled gradients.

    Unscaling the gradients instead would spoil a later backward call.
    """
    gradients = [p.grad for p in parameters_of(optimizer) if p.grad is not None]
    if not all((each._values() if each.is_sparse else each).isfinite().all() for each in gradients):
        return 0.0  # no clipping, which could hide the overflow from the scaler
    return limit * scaler.get_scale()
