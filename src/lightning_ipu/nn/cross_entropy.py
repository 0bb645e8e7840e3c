"""The vocabulary projection and its cross entropy, a few tokens at a time."""

import math
from numbers import Real
from typing import Any, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .arguments import whole_number
from .chunked_autograd import Settings, token_losses
from .executor import tracing_poptorch
from .linear import default_factor, project_on_ipu

_REDUCTIONS = ("mean", "sum", "none")


def serialized_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Optional[Tensor] = None,
    chunk_size: int = 128,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: Optional[float] = None,
    lse_square_scale: float = 0.0,
) -> Tensor:
    """``F.cross_entropy(F.linear(hidden, weight, bias), target)``, with the logits of one chunk of tokens at a time.

    The projection runs in the type of `hidden`, or in autocast's. The softmax, the sum and the result are float32, or
    float64 for float64 inputs. The backward pass computes each chunk's logits again, and cannot itself be
    differentiated. To PopTorch, a reduced result is one loss, like that of ``F.cross_entropy``.

    Args:
        hidden: ``[..., features]``.
        weight: ``[classes, features]``, as in ``nn.Linear`` and ``nn.Embedding``.
        target: Class indices, with the leading shape of `hidden`.
        bias: ``[classes]``.
        chunk_size: Tokens per chunk. The last chunk may be shorter.
        ignore_index: The target of tokens that add nothing to the loss or the gradient, and that a mean does not count.
            If that is all of them, the mean is NaN and its gradient zero, as in torch.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a result in the shape of `target`.
        label_smoothing: From 0 to 1, as in ``F.cross_entropy``.
        softcap: Bounds the logits: they become ``softcap * tanh(logits / softcap)``.
        lse_square_scale: A z-loss: each counted token's loss gets this many times the square of its ``logsumexp``.
    """
    chunk_size = whole_number("chunk_size", chunk_size, minimum=1)
    if reduction not in _REDUCTIONS:
        raise ValueError(f"`reduction` is {reduction!r}, which is unknown. Choose from {list(_REDUCTIONS)}.")
    _check_tensors(hidden, weight, target, bias)
    settings = _settings(chunk_size, label_smoothing, softcap, lse_square_scale)
    rows, labels = hidden.reshape(target.numel(), hidden.shape[-1]), target.reshape(-1)

    poptorch = tracing_poptorch()
    if poptorch is None:
        losses = token_losses(rows, weight, bias, labels, settings, ignore_index)
    else:
        losses = _token_losses_on_ipu(poptorch, rows, weight, bias, labels, settings, ignore_index)
    if reduction == "none":
        return losses.reshape(target.shape)

    loss = losses.sum()
    if reduction == "mean":
        count = (labels != ignore_index).sum().to(loss.dtype)
        # Dividing by zero would give the NaN too, but would send an infinite gradient back.
        loss = (loss / count.clamp(min=1)).masked_fill(count == 0, math.nan)
    # Each chunk's cross entropy is a loss to PopTorch. Only a last marker makes it train their reduction instead.
    return loss if poptorch is None else poptorch.identity_loss(loss, reduction="none")


def _token_losses_on_ipu(
    poptorch: Any,
    rows: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    labels: Tensor,
    settings: Settings,
    ignore_index: int,
) -> Tensor:
    chunk_size, smoothing, softcap, lse_square_scale = settings
    factor = default_factor(weight.shape[0])
    weight = weight.to(rows.dtype)  # once, not once per chunk
    # With checkpoints on both sides, the logits between them are recomputed instead of stored.
    rows = poptorch.recomputationCheckpoint(rows)
    losses = []
    for start in range(0, rows.shape[0], chunk_size):
        chunk = slice(start, start + chunk_size)
        logits = project_on_ipu(poptorch, rows[chunk], weight, bias, factor).float()
        logits = logits if softcap is None else (logits / softcap).tanh() * softcap
        loss = F.cross_entropy(logits, labels[chunk].long(), ignore_index=ignore_index, reduction="none")
        if smoothing:  # PopTorch has no form of torch's own argument
            spread = -logits.log_softmax(1).mean(1) * (labels[chunk] != ignore_index).to(logits.dtype)
            loss = loss * (1 - smoothing) + spread * smoothing
        if lse_square_scale:
            is_counted = (labels[chunk] != ignore_index).to(logits.dtype)
            loss = loss + logits.logsumexp(1).square() * is_counted * lse_square_scale
        losses.append(poptorch.recomputationCheckpoint(loss))
    return torch.cat(losses)


def _settings(chunk_size: int, smoothing: Any, softcap: Any, lse_square_scale: Any) -> Settings:
    is_number = lambda value: isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number(smoothing) and 0 <= smoothing <= 1):
        raise ValueError(f"`label_smoothing` is {smoothing!r}, but it is a share. Pass a number from 0 to 1.")
    if softcap is not None and not (is_number(softcap) and 0 < softcap < math.inf):
        raise ValueError(f"`softcap` is {softcap!r}, but it is a bound. Pass a positive, finite number, or None.")
    if not (is_number(lse_square_scale) and 0 <= lse_square_scale < math.inf):
        raise ValueError(
            f"`lse_square_scale` is {lse_square_scale!r}, but it is a penalty's weight. Pass a finite number from 0 on."
        )
    return Settings(chunk_size, float(smoothing), None if softcap is None else float(softcap), float(lse_square_scale))


def _check_tensors(hidden: Tensor, weight: Tensor, target: Tensor, bias: Optional[Tensor]) -> None:
    for name, value in {"hidden": hidden, "weight": weight, "target": target, "bias": bias}.items():
        if not isinstance(value, Tensor) and not (name == "bias" and value is None):
            raise TypeError(f"`{name}` is a {type(value).__name__}. Pass a tensor, such as a layer's `.weight`.")
    if not hidden.is_floating_point() or not weight.is_floating_point():
        raise TypeError(
            f"`hidden` is {hidden.dtype} and `weight` is {weight.dtype}, but both must be floating point. The order of"
            " the arguments is hidden, weight, target."
        )
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        raise TypeError(
            f"`target` is {target.dtype}, but it must hold class indices. Pass integers, or use `F.cross_entropy` for"
            " class probabilities."
        )
    if weight.dim() != 2 or hidden.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"`weight` has shape {list(weight.shape)}, which cannot project `hidden` of shape {list(hidden.shape)}."
            " Pass [classes, features] and [..., features], as for `F.linear`."
        )
    if target.shape != hidden.shape[:-1]:
        raise ValueError(
            f"`target` has shape {list(target.shape)}, but `hidden` of shape {list(hidden.shape)} needs one class per"
            f" token. Pass a target of shape {list(hidden.shape[:-1])}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"`bias` has shape {list(bias.shape)}, but `weight` has {weight.shape[0]} classes. Pass a bias of shape"
            f" [{weight.shape[0]}], or None."
        )
