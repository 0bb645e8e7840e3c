"""Rewrites the activations and dropout.

A branch that ``where`` leaves out is derived all the same, so each branch is written to keep its gradient finite.
"""

import math
from typing import Any, Optional, Tuple

import torch
from torch import Tensor

from .builder import REWRITES, current, emit, rewrite
from .pointwise import cast, copy_of
from .reductions import axis

_SELU_SATURATION = 1.7580993408473766  # minus SELU's lowest value


def _softmax(name: str, tensor: Tensor, dim: int) -> Tensor:
    """Emits ``softmax`` or ``log_softmax``. PopART works on the last dimension, so ``dim`` is moved there."""
    if not tensor.dim():
        return _softmax(name, tensor.reshape(1), 0).reshape(())
    moved = tensor.transpose(axis(tensor, dim), -1)
    return emit(name, [moved, moved.dim() - 1], moved.shape, moved.dtype).transpose(axis(tensor, dim), -1)


REWRITES.update(
    _softmax=lambda tensor, dim, half_to_float: _softmax(
        "softmax", cast(tensor, torch.float) if half_to_float else tensor, dim
    ),
    _log_softmax=lambda tensor, dim, half_to_float: _softmax(
        "log_softmax", cast(tensor, torch.float) if half_to_float else tensor, dim
    ),
    _prelu_kernel=lambda tensor, weight: torch.where(tensor > 0, tensor, tensor * weight),
    celu=lambda tensor, alpha=1.0: _elu(tensor, alpha, 1, 1 / alpha),
    glu=lambda tensor, dim=-1: tensor.chunk(2, dim)[0] * tensor.chunk(2, dim)[1].sigmoid(),
    hardsigmoid=lambda tensor: _hardtanh(tensor + 3, 0, 6) / 6,
    hardswish=lambda tensor: tensor * _hardtanh(tensor + 3, 0, 6) / 6,
    leaky_relu=lambda tensor, slope=0.01: torch.where(tensor > 0, tensor, tensor * slope),
    mish=lambda tensor: tensor * _softplus(tensor).tanh(),
    silu=lambda tensor: tensor * tensor.sigmoid(),
    threshold=lambda tensor, threshold, value: torch.where(tensor <= threshold, value, tensor),
)


@rewrite("_safe_softmax")
def safe_softmax(tensor: Tensor, dim: int, dtype: Optional[torch.dtype] = None) -> Tensor:
    """Returns a softmax that gives zeros, and not NaN, for a row that is masked entirely."""
    is_masked = tensor.detach().amax(dim, keepdim=True) == -math.inf
    return torch.where(is_masked, 0, tensor).softmax(dim, dtype) * ~is_masked


@rewrite("gelu")
def _gelu(tensor: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh" and current().avoids_fused_operators:
        return tensor * (((tensor + tensor**3 * 0.044715) * math.sqrt(2 / math.pi)).tanh() * 0.5 + 0.5)
    if approximate == "tanh":
        return emit("gelu", [tensor], tensor.shape, tensor.dtype)
    return tensor * ((tensor * math.sqrt(0.5)).erf() * 0.5 + 0.5)


@rewrite("hardtanh")
def _hardtanh(tensor: Tensor, low: Any = -1, high: Any = 1) -> Tensor:
    if tensor.is_floating_point() and not (isinstance(low, Tensor) or isinstance(high, Tensor)):
        # The gradient compares the result with the bounds, so they are rounded to the tensor's type.
        bounds = [torch.tensor(each, dtype=tensor.dtype).item() for each in (low, high)]
        if all(map(math.isfinite, bounds)):
            return emit("hardtanh", [tensor, *bounds], tensor.shape, tensor.dtype)
    return torch.where(tensor <= low, low, torch.where(tensor >= high, high, tensor)).to(tensor.dtype)


@rewrite("elu")
def _elu(tensor: Tensor, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Tensor:
    negative = (torch.where(tensor > 0, 0, tensor) * input_scale).expm1() * (alpha * scale)
    return torch.where(tensor > 0, tensor * scale, negative)


@rewrite("softplus")
def _softplus(tensor: Tensor, beta: Any = 1, threshold: Any = 20) -> Tensor:
    scaled = tensor * beta
    return torch.where(scaled > threshold, tensor, -_log_sigmoid(-scaled)[0] / beta)


@rewrite("log_sigmoid_forward")
def _log_sigmoid(tensor: Tensor) -> Tuple[Tensor, Tensor]:
    is_below = tensor < 0
    return torch.where(is_below, tensor, 0) - torch.where(is_below, tensor, -tensor).exp().log1p(), torch.empty(0)


# Dropout


def _uniform(like: Tensor, shape: Any) -> Tensor:
    """Returns random float32 numbers between 0 and 1. ``like`` only tells the trace which device to use."""
    return emit("rand", [like, tuple(shape)], shape, torch.float)


def _keep_mask(tensor: Tensor, p: Any, by_channel: bool) -> Tensor:
    """Draws a mask that drops each element, or each channel, with the probability ``p``."""
    shape = [*tensor.shape[:2], *[1] * (tensor.dim() - 2)] if by_channel else tensor.shape
    return _uniform(tensor, shape) >= p


def dropout(tensor: Tensor, p: Any, train: bool, by_channel: bool = False) -> Tensor:
    """Drops elements or whole channels with the probability ``p``, which may be a tensor.

    PopART's own operator drops nothing in an inference program, so it is used only where PopART trains.
    """
    if not isinstance(p, Tensor):
        if not train or p in (0, 1):
            return copy_of(tensor * 0 if train and p == 1 else tensor)
        if current().is_training and not (by_channel or current().avoids_fused_operators):
            return emit("dropout", [tensor, p], tensor.shape, tensor.dtype)
    return tensor * (_keep_mask(tensor, p, by_channel) / (1 - p)).to(tensor.dtype)


def _alpha_dropout(tensor: Tensor, p: float, train: bool, by_channel: bool = False) -> Tensor:
    if not train or p in (0, 1):
        return dropout(tensor, p, train)
    scale = ((_SELU_SATURATION**2 * p + 1) * (1 - p)) ** -0.5
    return (torch.where(_keep_mask(tensor, p, by_channel), tensor, -_SELU_SATURATION) + _SELU_SATURATION * p) * scale


@rewrite("rrelu")
def _rrelu(tensor: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: Any) -> Tensor:
    if not training:
        return torch.where(tensor > 0, tensor, tensor * ((lower + upper) / 2))
    slope = (_uniform(tensor, tensor.shape) * (upper - lower) + lower).to(tensor.dtype)
    return torch.where(tensor > 0, tensor, tensor * slope)


REWRITES.update(
    dropout=dropout,
    feature_dropout=lambda tensor, p, train: dropout(tensor, p, train, by_channel=True),
    alpha_dropout=_alpha_dropout,
    feature_alpha_dropout=lambda tensor, p, train: _alpha_dropout(tensor, p, train, by_channel=True),
)
