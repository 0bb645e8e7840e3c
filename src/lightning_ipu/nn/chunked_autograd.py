"""The serialized loss in plain torch: one buffer of logits serves every chunk, forward and backward.

Checkpointing each chunk would free its logits too, but the C allocator keeps such blocks, and the saving is lost.
Every matmul here is in place or has ``out=``, which autocast leaves alone.
"""

from typing import Any, Iterator, NamedTuple, Optional, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .linear import lacks_fast_matmul

# With a softcap, the backward pass needs each logit twice. It then takes a chunk in so many parts.
_PARTS = 16


class Settings(NamedTuple):
    chunk_size: int
    smoothing: float
    softcap: Optional[float]
    lse_square_scale: float


def token_losses(
    rows: Tensor, weight: Tensor, bias: Optional[Tensor], labels: Tensor, settings: Settings, ignore_index: int
) -> Tensor:
    """The cross entropy of each of the `rows`, and zero where the label is `ignore_index`."""
    labels = labels.long()
    counted = labels != ignore_index
    labels = labels.masked_fill(~counted, 0)
    if labels.device.type == "cpu":  # a GPU checks its own indices, and asking it would stall the host
        _check_range(labels, weight.shape[0], ignore_index)
    rows = rows.to(_projection_dtype(rows))
    if lacks_fast_matmul(rows):
        rows = rows.float()
    bias = None if bias is None else bias.to(rows.dtype)
    losses = _ChunkedCrossEntropy.apply(rows, weight.to(rows.dtype), bias, labels.unsqueeze(1), settings)
    return losses.masked_fill(~counted, 0.0)


def _check_range(labels: Tensor, classes: int, ignore_index: int) -> None:
    outside = labels[(labels < 0) | (labels >= classes)]
    if len(outside):
        raise IndexError(
            f"`target` holds {int(outside[0])}, but `weight` has {classes} classes. Use 0 to {classes - 1}, or"
            f" `ignore_index` ({ignore_index}) for tokens to leave out."
        )


def _projection_dtype(rows: Tensor) -> torch.dtype:
    """Asks autocast by trying it, since the functions that query it differ by device and by version."""
    probe = torch.empty(0, 1, dtype=torch.float32, device=rows.device)
    autocast_dtype = F.linear(probe, probe).dtype
    return rows.dtype if autocast_dtype == torch.float32 or rows.dtype == torch.float64 else autocast_dtype


def _softmax_dtype(rows: Tensor) -> torch.dtype:
    return torch.promote_types(rows.dtype, torch.float32)


def _chunks(
    rows: Tensor, weight: Tensor, bias: Optional[Tensor], settings: Settings
) -> Iterator[Tuple[slice, Tensor, Tensor]]:
    """Each chunk's place and its logits, in the projection's type and in the softmax's: one tensor if they agree."""
    chunk_size, softcap = settings.chunk_size, settings.softcap
    narrow_buffer = rows.new_empty(min(chunk_size, len(rows)), len(weight))
    wide_buffer = narrow_buffer.to(_softmax_dtype(rows))
    for start in range(0, len(rows), chunk_size):
        chunk = slice(start, start + chunk_size)
        length = min(chunk_size, len(rows) - start)
        narrow = narrow_buffer[:length]
        if bias is None:
            torch.mm(rows[chunk], weight.t(), out=narrow)
        else:
            torch.addmm(bias, rows[chunk], weight.t(), out=narrow)
        wide = narrow if wide_buffer is narrow_buffer else wide_buffer[:length].copy_(narrow)
        yield chunk, narrow, wide if softcap is None else wide.div_(softcap).tanh_().mul_(softcap)


def _to_gradient(logits: Tensor, settings: Settings, *per_token: Tensor) -> None:
    """In place: (softmax * the z-loss's factor - the smoothed one-hot) * the loss's gradient * the softcap's slope."""
    _, smoothing, softcap, lse_square_scale = settings
    parts = zip(*(each.chunk(1 if softcap is None else _PARTS) for each in (logits, *per_token)))
    for part, labels, peaks, totals, scale in parts:
        slope = None if softcap is None else part.div(softcap).square_().neg_().add_(1)
        factor = 1 + 2 * lse_square_scale * (peaks + totals.log())
        part.sub_(peaks).exp_().mul_(factor * scale / totals).scatter_add_(1, labels, scale * (smoothing - 1))
        if smoothing:
            part.sub_(scale * (smoothing / part.shape[1]))
        if slope is not None:
            part.mul_(slope)


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Optional[Tensor], labels: Tensor, settings: Settings
    ) -> Tensor:
        peaks, totals, losses = (rows.new_empty(len(rows), 1, dtype=_softmax_dtype(rows)) for _ in range(3))
        for chunk, _, logits in _chunks(rows, weight, bias, settings):
            peaks[chunk] = logits.amax(dim=1, keepdim=True)
            chosen = logits.sub_(peaks[chunk]).gather(1, labels[chunk])
            if settings.smoothing:
                chosen = chosen.lerp(logits.mean(dim=1, keepdim=True), settings.smoothing)
            totals[chunk] = logits.exp_().sum(dim=1, keepdim=True)
            losses[chunk] = totals[chunk].log() - chosen
        if settings.lse_square_scale:
            losses += settings.lse_square_scale * (peaks + totals.log()).square()
        ctx.save_for_backward(rows, weight, bias, labels, peaks, totals)
        ctx.settings = settings
        return losses.squeeze(1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, loss_grads: Tensor) -> Tuple[Optional[Tensor], ...]:
        rows, weight, bias, labels, peaks, totals = ctx.saved_tensors
        needs_rows, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        rows_grad = rows.new_empty(rows.shape) if needs_rows else None
        # Sums over the chunks are kept wide. Autograd rounds them once, at the end.
        weight_grad = totals.new_zeros(weight.shape) if needs_weight else None
        bias_grad = totals.new_zeros(bias.shape) if needs_bias else None
        is_narrow = rows.dtype != totals.dtype
        narrow_weight_grad = weight.new_empty(weight.shape) if needs_weight and is_narrow else None

        for chunk, narrow, wide in _chunks(rows, weight, bias, ctx.settings):
            _to_gradient(wide, ctx.settings, *(each[chunk] for each in (labels, peaks, totals, loss_grads[:, None])))
            if is_narrow:
                narrow.copy_(wide)
            if rows_grad is not None:
                torch.mm(narrow, weight, out=rows_grad[chunk])
            if weight_grad is not None and is_narrow:
                weight_grad.add_(torch.mm(narrow.t(), rows[chunk], out=narrow_weight_grad))
            elif weight_grad is not None:
                weight_grad.addmm_(wide.t(), rows[chunk])
            if bias_grad is not None:
                bias_grad.add_(wide.sum(dim=0))
        return rows_grad, weight_grad, bias_grad, None, None
