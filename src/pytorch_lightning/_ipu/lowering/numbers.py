"""Lowers calls whose Python numbers change from step to step. They are inputs of the device, and arrive as tensors."""

from functools import partial
from typing import Any, Callable, Dict, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.calls import Arguments, Keywords, bound
from . import activations, layers, losses
from .builder import REWRITES
from .terms import Unsupported

_REDUCTIONS = ("none", "mean", "sum")


def _with_alpha(name: str, input: Tensor, other: Any, alpha: Any = 1) -> Tensor:
    return REWRITES[name](input, other * alpha if isinstance(alpha, Tensor) or alpha != 1 else other)


def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return REWRITES["clamp"](input, min, max)


def _dropout(input: Tensor, p: Any, training: bool = True, by_channel: bool = False, **flags: bool) -> Tensor:
    return activations.dropout(input, p, True, by_channel) if flags.get("train", training) else input


def _channel_dropout(dims: int) -> Callable:
    """Returns the replacement for ``F.dropout1d``, ``F.dropout2d`` or ``F.dropout3d``."""

    def drop(input: Tensor, p: Any, training: bool, inplace: bool) -> Tensor:
        # `dropout2d` takes an input of three dimensions for a batch too.
        is_batched = input.dim() >= dims + 2 or (dims, input.dim()) == (2, 3)
        return _dropout(input if is_batched else input[None], p, training, True).reshape(input.shape)

    return drop


def _reduction(reduction: str, size_average: Optional[bool], reduce: Optional[bool]) -> int:
    """Returns ATen's number for a reduction. ``size_average`` and ``reduce`` are the deprecated way to name it."""
    if size_average is None and reduce is None:
        return _REDUCTIONS.index(reduction)
    if reduce is False:
        return _REDUCTIONS.index("none")
    return _REDUCTIONS.index("sum" if size_average is False else "mean")


def _huber(input: Tensor, target: Tensor, reduction: str, delta: Any, weight: Optional[Tensor] = None) -> Tensor:
    return losses.reduced(REWRITES["huber_loss"](input, target, 0, delta), _REDUCTIONS.index(reduction), weight)


def _smooth_l1(input: Tensor, target: Tensor, beta: Any, **reduction: Any) -> Tensor:
    return losses.smooth_l1_loss(input, target, _reduction(**reduction), beta)


def _margin_ranking(input1: Tensor, input2: Tensor, target: Tensor, margin: Any, **reduction: Any) -> Tensor:
    return losses.reduced((margin - target * (input1 - input2)).clamp(min=0), _reduction(**reduction))


def _triplet(
    anchor: Tensor, positive: Tensor, negative: Tensor, margin: Any, p: Any, eps: Any, swap: bool, **reduction: Any
) -> Tensor:
    if isinstance(p, Tensor):
        raise Unsupported("Its `p` changes from step to step, and a program has one norm. Keep `p` fixed.")
    distance = lambda first, second: torch.linalg.vector_norm(first - second + eps, p, -1)
    to_negative = distance(anchor, negative)
    if swap:
        to_negative = torch.minimum(to_negative, distance(positive, negative))
    return losses.reduced((margin + distance(anchor, positive) - to_negative).clamp(min=0), _reduction(**reduction))


def _batch_norm(*args: Any, **kwargs: Any) -> Tensor:
    given = bound(F.batch_norm, args, kwargs)
    return layers.batch_norm(given.pop("input"), given.pop("weight"), given.pop("bias"), *given.values())


#: Replacements for the functions that accept only a Python number. None of them ignores an unknown argument.
_TAKING_TENSORS: Dict[str, Callable] = {
    "add": partial(_with_alpha, "add"),
    "sub": partial(_with_alpha, "sub"),
    "rsub": lambda input, other, alpha=1: other - input * alpha,
    "addcdiv": REWRITES["addcdiv"],
    "addcmul": REWRITES["addcmul"],
    "batch_norm": _batch_norm,
    "clamp": _clamp,
    "clip": _clamp,
    "dropout": _dropout,
    **{f"dropout{dims}d": _channel_dropout(dims) for dims in (1, 2, 3)},
    "elu": lambda input, alpha, inplace=False: REWRITES["elu"](input, alpha),
    "full_like": lambda input, fill_value, **settings: torch.zeros_like(input, **settings) + fill_value,
    "hardtanh": lambda input, min_val, max_val, inplace=False: REWRITES["hardtanh"](input, min_val, max_val),
    "huber_loss": _huber,
    "leaky_relu": lambda input, negative_slope, inplace=False: REWRITES["leaky_relu"](input, negative_slope),
    "margin_ranking_loss": _margin_ranking,
    "smooth_l1_loss": _smooth_l1,
    "softplus": REWRITES["softplus"],
    "triplet_margin_loss": _triplet,
}


def call(func: Callable, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Makes a call with tensors in place of some of its numbers. Most of torch's functions accept that as they are."""
    function = _TAKING_TENSORS.get(name.rstrip("_") if not name.startswith("__") else name)
    if function is None:
        return func(*args, **kwargs)
    result = function(*args, **kwargs)
    return args[0].copy_(result) if name.endswith("_") or kwargs.get("inplace") else result
