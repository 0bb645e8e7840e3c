"""Rewrites products, convolutions, norms, attention and recurrent layers.

PopART's fused operators are used where they give torch's result and PopART derives the gradient.
"""

import math
from functools import partial
from typing import Any, Callable, List, Optional, Sequence, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tape.sequences import recurrent
from .activations import dropout, safe_softmax
from .builder import REWRITES, current, emit, rewrite
from .indexing import along
from .pointwise import broadcast, cast, real


@rewrite("matmul mm bmm mv dot vdot")
def _matmul(left: Tensor, right: Tensor) -> Tensor:
    if right.dim() == 1:
        return _matmul(left, right.unsqueeze(1)).squeeze(-1)
    if left.dim() == 1:
        return _matmul(left.unsqueeze(0), right).squeeze(-2)
    if not left.is_floating_point():
        return cast(_matmul(real(left), real(right)), left.dtype)
    batch = broadcast(left[..., 0, 0], right[..., 0, 0]) if left.numel() and right.numel() else [0]
    if 0 in batch:
        return torch.matmul(torch.zeros_like(left), torch.zeros_like(right))
    return emit("matmul", [left, right], [*batch, left.shape[-2], right.shape[-1]], left.dtype)


@rewrite("linear")
def _linear(input: Tensor, weight: Tensor, bias: Optional[Tensor] = None) -> Tensor:
    product = _matmul(input, weight.t())
    return product if bias is None else product + bias


def _scaled_sum(tensor: Tensor, product: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """Returns ``beta * tensor + alpha * product``. As in torch, a ``beta`` of zero ignores NaN in the tensor."""
    if alpha != 1:
        product = product * alpha
    if beta == 0:
        return product
    return product + (tensor if beta == 1 else tensor * beta)


@rewrite("addmm addmv baddbmm")
def _add_product(tensor: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    return _scaled_sum(tensor, _matmul(left, right), **factors)


@rewrite("bilinear")
def _bilinear(first: Tensor, second: Tensor, weight: Tensor, bias: Optional[Tensor] = None) -> Tensor:
    return _linear((first.unsqueeze(-1) * second.unsqueeze(-2)).flatten(-2), weight.flatten(1), bias)


@rewrite("_cdist_forward")
def _cdist(first: Tensor, second: Tensor, p: float, mode: Any = None) -> Tensor:
    return torch.linalg.vector_norm(first.unsqueeze(-2) - second.unsqueeze(-3), p, -1)


@rewrite("_euclidean_dist")
def _euclidean_dist(first: Tensor, second: Tensor) -> Tensor:
    squares = (
        first.square().sum(-1, True) + second.square().sum(-1).unsqueeze(-2) - 2 * first @ second.transpose(-1, -2)
    )
    return torch.where(squares > 0, torch.where(squares > 0, squares, 1).sqrt(), 0)


REWRITES.update(
    addbmm=lambda tensor, left, right, **factors: _scaled_sum(tensor, _matmul(left, right).sum(0), **factors),
    addr=lambda tensor, left, right, **factors: _scaled_sum(tensor, torch.outer(left, right), **factors),
    _pdist_forward=lambda rows, p=2: _cdist(rows, rows, p)[tuple(torch.triu_indices(len(rows), len(rows), 1))],
    _weight_norm=lambda weight, gain, dim=0: weight * (gain / torch.norm_except_dim(weight, 2, dim)),
    linalg_cross=lambda first, second, dim=-1: (
        first.roll(-1, dim) * second.roll(1, dim) - first.roll(1, dim) * second.roll(-1, dim)
    ),
)


def _dilated(tensor: Tensor, gaps: Sequence[int]) -> Tensor:
    """Puts zeros between the elements of the tensor's last dimensions, so that they lie ``gaps`` apart."""
    for dim, gap in enumerate(gaps, start=tensor.dim() - len(gaps)):
        padded = F.pad(tensor.movedim(dim, -1).unsqueeze(-1), (0, gap - 1)).flatten(-2)
        tensor = padded[..., : (tensor.shape[dim] - 1) * gap + 1].movedim(-1, dim)
    return tensor


@rewrite("convolution")
def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    stride: List[int],
    padding: List[int],
    dilation: List[int],
    transposed: bool,
    output_padding: List[int],
    groups: int,
) -> Tensor:
    dims = weight.dim() - 2
    stride, padding, dilation, output_padding = (
        list(each) * (dims // len(each)) for each in (stride, padding, dilation, output_padding)
    )
    if transposed and set(dilation) != {1}:
        weight, dilation = _dilated(weight, dilation), [1] * dims
    sizes = []
    for size, kernel, step, pad, gap, extra in zip(
        input.shape[2:], weight.shape[2:], stride, padding, dilation, output_padding
    ):
        reach = gap * (kernel - 1) + 1
        if transposed:
            sizes.append((size - 1) * step - 2 * pad + reach + extra)
        else:
            sizes.append((size + 2 * pad - reach) // step + 1)
    shape = [len(input), weight.shape[1] * groups if transposed else len(weight), *sizes]
    operands = input, cast(weight, input.dtype), None if bias is None else cast(bias, input.dtype)
    return emit(
        "convolution",
        [*operands, stride, padding, dilation, output_padding if transposed else None, groups],
        shape,
        input.dtype,
    )


def _affine(weight: Optional[Tensor], bias: Optional[Tensor], shape: Sequence[int], dtype: torch.dtype) -> List[Tensor]:
    """Returns a norm's weight and bias. PopTorch needs both, so ones or zeros replace a missing one."""
    return [
        torch.full(shape, fill, dtype=dtype) if given is None else cast(given, dtype)
        for given, fill in ((weight, 1), (bias, 0))
    ]


def _standardized(rows: Tensor, eps: float) -> Tensor:
    """Returns the rows with a mean of zero and a variance of one, computed in float32."""
    variance, mean = torch.var_mean(cast(rows, torch.float), -1, unbiased=False, keepdim=True)
    return cast((rows - mean) * (variance + eps).rsqrt(), rows.dtype)


def _scaled_and_shifted(tensor: Tensor, weight: Any, bias: Any, shaped: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies a norm's weight and bias, if it has them. ``shaped`` makes each broadcast against the tensor."""
    scaled = tensor if weight is None else tensor * shaped(weight)
    return cast(scaled if bias is None else scaled + shaped(bias), tensor.dtype)


@rewrite("layer_norm")
def _layer_norm(
    input: Tensor, shape: List[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    if current().avoids_fused_operators:
        normalized = _standardized(input.flatten(-len(shape)), eps).reshape(input.shape)
        return _scaled_and_shifted(normalized, weight, bias, lambda each: each)
    return emit("layer_norm", [input, *_affine(weight, bias, shape, input.dtype), eps], input.shape, input.dtype)


@rewrite("group_norm")
def _group_norm(input: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Tensor:
    if current().avoids_fused_operators:
        normalized = _standardized(input.reshape(len(input), groups, -1), eps).reshape(input.shape)
        return _scaled_and_shifted(normalized, weight, bias, lambda each: along(each, 1, input))
    rows = input.reshape(*input.shape[:2], -1)
    normalized = emit(
        "group_norm",
        [rows, groups, *_affine(weight, bias, input.shape[1:2], input.dtype), eps],
        rows.shape,
        input.dtype,
    )
    return normalized.reshape(input.shape)


def fused_batch_norm(input: Tensor, statistics: List[Any], weight: Any, bias: Any, *settings: Any) -> Tensor:
    """Emits PopART's own batch norm. ``settings`` are ``training``, ``momentum`` and ``eps``."""
    affine = _affine(weight, bias, input.shape[1:2], input.dtype) if weight is None or bias is None else [weight, bias]
    return emit("batch_norm", [input, *statistics, *affine, *settings], input.shape, input.dtype)


@rewrite("batch_norm")
def batch_norm(
    input: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: Any,
    eps: Any,
    *_: Any,
) -> Tensor:
    """Computes a batch norm from simple operators, and updates the running statistics in place.

    PopART's own has no gradient in evaluation mode, and in training it keeps the statistics of only one call.
    """
    dims = [0, *range(2, input.dim())]
    wide = cast(input, torch.float)
    mean, variance = running_mean, running_var
    if training:
        variance, mean = torch.var_mean(wide, dims, unbiased=False)
        count = input.numel() // input.shape[1]
        for running, statistic in ((running_mean, mean), (running_var, variance * (count / max(count - 1, 1)))):
            if running is not None:
                running.copy_(running * (1 - momentum) + statistic.detach() * momentum)
    scale = (cast(variance, torch.float) + eps).rsqrt()
    scale = scale if weight is None else scale * weight
    normalized = (wide - along(mean, 1, input)) * along(scale, 1, input)
    return cast(normalized if bias is None else normalized + along(bias, 1, input), input.dtype)


@rewrite("instance_norm")
def _instance_norm(
    input: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    use_input_stats: bool,
    momentum: Any,
    eps: float,
    *_: Any,
) -> Tensor:
    """Normalizes each sample. The tape has recorded the update of the running statistics as separate calls."""
    if use_input_stats:
        return _group_norm(input, input.shape[1], weight, bias, eps)
    return batch_norm(input, weight, bias, mean, variance, False, momentum, eps)


@rewrite("rms_norm")
def _rms_norm(input: Tensor, shape: List[int], weight: Optional[Tensor] = None, eps: Optional[float] = None) -> Tensor:
    wide = cast(input, torch.float)
    if eps is None:
        eps = torch.finfo(input.dtype).eps
    normalized = cast(wide * (wide.square().mean(list(range(-len(shape), 0)), True) + eps).rsqrt(), input.dtype)
    return normalized if weight is None else normalized * weight


@rewrite("scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Optional[Tensor] = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Optional[float] = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        copies = query.shape[-3] // key.shape[-3]
        key, value = (torch.stack([each] * copies, -3).flatten(-4, -3) for each in (key, value))
    if scale is None:
        scale = query.shape[-1] ** -0.5
    scores = cast(_matmul(query * scale, key.transpose(-1, -2)), torch.float)
    if is_causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    has_safe_rows = mask is not None and hasattr(torch.ops.aten, "_safe_softmax")  # an older torch gives NaN there
    weights = safe_softmax(scores, -1) if has_safe_rows else scores.softmax(-1)
    return _matmul(dropout(cast(weights, value.dtype), dropout_p, True), value)


def _fused_lstm(input: Tensor, state: List[Tensor], weights: List[Tensor]) -> List[Tensor]:
    """Emits PopART's LSTM for one layer in one direction, and returns the output and both final states."""
    builder = current()
    size = state[0].shape[-1]
    if len(weights) == 2:  # the layer has no biases
        bias = torch.zeros(4 * size, dtype=input.dtype)
        weights = [*weights, bias, bias]
    fused = builder.term(emit("lstm", [input, state, weights], (), input.dtype))
    shapes = [(*input.shape[:2], size), state[0].shape, state[1].shape]
    return [
        builder.tensor(builder.terms.make("item", [fused, position], shape, input.dtype))
        for position, shape in enumerate(shapes)
    ]


def _recurrent(kind: str, input: Tensor, initial: Any, params: List[Tensor], *settings: Any) -> Tuple[Tensor, ...]:
    """Runs a recurrent layer: an LSTM by PopART's operator where that can be used, and all else step by step."""
    has_biases, layers, p, train, bidirectional, batch_first = settings
    if batch_first:
        input = input.transpose(0, 1)
    directions = 2 if bidirectional else 1
    params_per_cell = len(params) // (layers * directions)
    has_projection = params_per_cell % 2 == 1
    if kind != "lstm" or has_projection or current().avoids_fused_operators:
        initial_states = initial if kind == "lstm" else [initial]
        output, *finals = recurrent(
            kind, input, None, initial_states, params, has_biases, layers, p, train, bidirectional
        )
        return (output.transpose(0, 1) if batch_first else output, *finals)
    states = []
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            cell = layer * directions + direction
            reversed_dims = [0] if direction == 1 else []
            state = [part[cell : cell + 1] for part in initial]
            weights = params[cell * params_per_cell : (cell + 1) * params_per_cell]
            output, *state = _fused_lstm(input.flip(reversed_dims), state, weights)
            outputs.append(output.flip(reversed_dims))
            states.append(state)
        input = dropout(torch.cat(outputs, -1), p, train and layer < layers - 1)
    return (input.transpose(0, 1) if batch_first else input, *map(torch.cat, zip(*states)))


for _kind in ("gru", "lstm", "rnn_relu", "rnn_tanh"):
    REWRITES[_kind] = partial(_recurrent, _kind)
