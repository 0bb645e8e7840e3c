"""Activations, in forms whose gradient stays finite: a branch that ``where`` leaves out is derived all the same."""

import math
from typing import Any, Optional, Tuple

import torch
from torch import Tensor

from .builder import REWRITES, current, emit, rewrite
from .pointwise import cast, copy_of
from .reductions import axis

_ALPHA_LIMIT = 1.7580993408473766  # minus SELU's lowest value


def _along(name: str, tensor: Tensor, dim: int) -> Tensor:
    """PopART works on the last dimension of a matrix."""
    if not tensor.dim():
        return _along(name, tensor.reshape(1), 0).reshape(())
    moved = tensor.transpose(axis(tensor, dim), -1)
    return emit(name, [moved, moved.dim() - 1], moved.shape, moved.dtype).transpose(axis(tensor, dim), -1)


REWRITES.update(
    _softmax=lambda tensor, dim, widens: _along("softmax", cast(tensor, torch.float) if widens else tensor, dim),
    _log_softmax=lambda tensor, dim, widens: _along(
        "log_softmax", cast(tensor, torch.float) if widens else tensor, dim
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
    """A row that is masked entirely gives zeros."""
    is_masked = tensor.detach().amax(dim, keepdim=True) == -math.inf
    return torch.where(is_masked, 0, tensor).softmax(dim, dtype) * ~is_masked


@rewrite("gelu")
def _gelu(tensor: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh" and current().spells_out:
        return tensor * (((tensor + tensor**3 * 0.044715) * math.sqrt(2 / math.pi)).tanh() * 0.5 + 0.5)
    if approximate == "tanh":
        return emit("gelu", [tensor], tensor.shape, tensor.dtype)
    return tensor * ((tensor * math.sqrt(0.5)).erf() * 0.5 + 0.5)


@rewrite("hardtanh")
def _hardtanh(tensor: Tensor, low: Any = -1, high: Any = 1) -> Tensor:
    if tensor.is_floating_point() and not (isinstance(low, Tensor) or isinstance(high, Tensor)):
        ends = [torch.tensor(each, dtype=tensor.dtype).item() for each in (low, high)]
        if all(map(math.isfinite, ends)):
            return emit("hardtanh", [tensor, *ends], tensor.shape, tensor.dtype)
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
    below = torch.where(tensor < 0, tensor, 0)
    return below - (2 * below - tensor).exp().log1p(), torch.empty(0)


# Dropout


def _uniform(like: Tensor, shape: Any) -> Tensor:
    return emit("rand", [like, tuple(shape)], shape, torch.float)


def _kept(tensor: Tensor, p: Any, by_channel: bool) -> Tensor:
    shape = [*tensor.shape[:2], *[1] * (tensor.dim() - 2)] if by_channel else tensor.shape
    return _uniform(tensor, shape) >= p


def dropout(tensor: Tensor, p: Any, train: bool, by_channel: bool = False) -> Tensor:
    """``p`` may be a tensor. PopART's own operator drops nothing in an inference program."""
    if not isinstance(p, Tensor):
        if not train or p in (0, 1):
            return copy_of(tensor * 0 if train and p else tensor)
        if current().is_training and not (by_channel or current().spells_out):
            return emit("dropout", [tensor, p], tensor.shape, tensor.dtype)
    return tensor * (_kept(tensor, p, by_channel) / (1 - p)).to(tensor.dtype)


def _alpha_dropout(tensor: Tensor, p: float, train: bool, by_channel: bool = False) -> Tensor:
    if not train or p in (0, 1):
        return dropout(tensor, p, train)
    scale = ((_ALPHA_LIMIT**2 * p + 1) * (1 - p)) ** -0.5
    return (torch.where(_kept(tensor, p, by_channel), tensor, -_ALPHA_LIMIT) + _ALPHA_LIMIT * p) * scale


@rewrite("rrelu")
def _rrelu(tensor: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: Any) -> Tensor:
    slope = (
        (_uniform(tensor, tensor.shape) * (upper - lower) + lower).to(tensor.dtype) if training else (lower + upper) / 2
    )
    return torch.where(tensor > 0, tensor, tensor * slope)


REWRITES.update(
    dropout=dropout,
    feature_dropout=lambda tensor, p, train: dropout(tensor, p, train, by_channel=True),
    alpha_dropout=_alpha_dropout,
    feature_alpha_dropout=lambda tensor, p, train: _alpha_dropout(tensor, p, train, by_channel=True),
)
