"""Finds which of PopTorch's optimizers does what the user's optimizer does. Its name is the optimizer's *kind*."""

import inspect
from typing import Any, Dict

import torch

from ...utilities.exceptions import MisconfigurationException
from ..base.imports import import_poptorch
from ..base.private import has_step_hooks

#: The schedulers of these packages wrap an optimizer's ``step``, which does no harm.
_STOCK = ("poptorch", "torch.")
#: PopART cannot make the update if a parameter group turns one of these on.
SWITCHES = ("amsgrad", "maximize", "differentiable")
_ADAM_SETTINGS = ("lr", "betas", "eps", "weight_decay")
#: What the device reads from each parameter group.
SETTINGS = {
    "SGD": ("lr", "momentum", "dampening", "weight_decay", "nesterov"),
    "Adam": _ADAM_SETTINGS,
    "AdamW": _ADAM_SETTINGS,
    "RMSprop": ("lr", "momentum", "alpha", "eps", "weight_decay", "centered"),
    "LAMB": (*_ADAM_SETTINGS, "max_weight_norm"),
}
_DEVICE_ATTRIBUTES = (
    "accum_type",
    "bias_correction",
    "first_order_momentum_accum_type",
    "second_order_momentum_accum_type",
    "use_combined_accum",
    "use_tf_variant",
    "velocity_accum_type",
)


class NotNative(MisconfigurationException):
    """Says that PopART's update would differ from torch's. The fit then changes to a whole step, if it can.

    ``reason`` is a clause that follows "since", and ``remedy`` is a sentence without its full stop.
    """

    def __init__(
        self, reason: str, remedy: str = "Leave the gradients to `gradient_clip_val` and the optimizer"
    ) -> None:
        super().__init__(f"PopART cannot make this update, since {reason}. {remedy}.")
        self.reason, self.remedy = reason, remedy


def kind_of(optimizer: Any) -> str:
    """Returns the name of the matching optimizer in ``poptorch.optim``.

    It raises ``NotNative`` for an optimizer, or a setting of one, that the device would not follow.
    """
    # AdamW comes before Adam, from which a newer torch derives it.
    bases = {name: getattr(torch.optim, name) for name in ("SGD", "AdamW", "Adam", "RMSprop")}
    bases["LAMB"] = import_poptorch().optim.LAMB
    kind = next((name for name, base in bases.items() if isinstance(optimizer, base)), None)
    name = type(optimizer).__name__
    if kind is None or _defining_class(type(optimizer), "step") not in bases[kind].__mro__:
        raise NotNative(f"PopART has no `{name}`", "Use SGD, Adam, AdamW or RMSprop, or one from `poptorch.optim`")
    groups = optimizer.param_groups
    for flag in SWITCHES:
        if any(group.get(flag) for group in groups):
            remedy = "Return the negated loss instead" if flag == "maximize" else "Leave it off"
            raise NotNative(f"PopART has no `{name}({flag}=True)`", remedy)
    for flag in ("centered", "decoupled_weight_decay"):
        if len({bool(group.get(flag)) for group in groups}) > 1:
            raise NotNative(f"`{flag}` differs between the groups of `{name}`", "Make it the same in all")
    if has_more_than_step(optimizer):
        raise NotNative("the optimizer's `step` has hooks or a wrapper", "Move their work into `on_train_batch_end`")
    if any(len(set(map(id, group["params"]))) < len(group["params"]) for group in groups):
        raise NotNative("the optimizer holds a parameter twice", "List each once")
    if kind == "AdamW" and not getattr(optimizer, "bias_correction", True):
        raise MisconfigurationException(
            "PopTorch ignores `AdamW(bias_correction=False)` and corrects the bias all the same. Leave it out."
        )
    return "AdamW" if kind == "Adam" and groups[0].get("decoupled_weight_decay") else kind


def has_more_than_step(optimizer: Any) -> bool:
    """Tells whether the optimizer's ``step`` has hooks, or a wrapper that is not torch's or PopTorch's."""
    if has_step_hooks(optimizer):
        return True
    step = vars(optimizer).get("step")
    while step is not None:
        # A callable that is no function has no module to judge by, so only what it wraps counts.
        if hasattr(step, "__globals__") and not step.__globals__["__name__"].startswith(_STOCK):
            return True
        step = getattr(step, "__wrapped__", None)
    return False


def _defining_class(cls: type, attribute: str) -> type:
    """Returns the class that has written the method which ``cls`` uses for ``attribute``."""
    # torch wraps `step` anew on every subclass that it instantiates, so the wrappers have to come off first.
    function = inspect.unwrap(getattr(cls, attribute))
    owners = [base for base in cls.__mro__ if attribute in vars(base)]
    return [base for base in owners if inspect.unwrap(vars(base)[attribute]) is function][-1]


def device_attributes(optimizer: Any) -> Dict[str, Any]:
    """Returns the settings that only a ``poptorch.optim`` optimizer has. A torch optimizer gives none."""
    return {name: getattr(optimizer, name) for name in _DEVICE_ATTRIBUTES if hasattr(optimizer, name)}


def check_clipping(kind: str, optimizer: Any, adapts_scale: bool) -> None:
    """Raises ``NotNative`` unless PopART's clipping by norm equals torch's for this optimizer.

    PopART clips whatever it is about to apply, which is the gradient only for some optimizers.
    """
    groups = optimizer.param_groups
    if kind in ("RMSprop", "LAMB"):
        reason, remedy = f"PopART's {kind} has no clipping", "Use AdamW"
    elif kind == "Adam" and any(group["weight_decay"] for group in groups):
        reason = "PopART would clip Adam's weight decay along with the gradient"
        remedy = "Use AdamW, or `weight_decay=0`"
    elif kind == "SGD" and any(group["momentum"] for group in groups):
        reason, remedy = "PopART would clip SGD's velocity rather than the gradient", "Use AdamW, or `momentum=0`"
    elif kind == "SGD" and adapts_scale:
        reason, remedy = "PopART would clip SGD's gradient before undoing the loss scaling", "Use AdamW"
    else:
        return
    raise NotNative(reason, f"{remedy}, or train without clipping")
