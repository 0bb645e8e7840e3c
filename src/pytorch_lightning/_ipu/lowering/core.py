"""The core is the set of all operators that a program can contain, besides PopTorch's own operations.

Each entry of ``CORE`` is the call that PopTorch traces for a term. PopTorch's handler and PopART's gradient are right
for the operands that the rewrites give it: one type for all, dimensions counted from the front, and every setting
spelled out.
"""

import operator
from functools import partial
from typing import Any, Callable, Dict, List, Optional, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.imports import import_poptorch

UNARY = [
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "erf", "exp", "expm1", "floor",
    "log", "log1p", "neg", "reciprocal", "relu", "round", "rsqrt", "sigmoid", "sign", "sin", "sinh", "sqrt", "tan",
    "tanh",
]  # fmt: skip
COMPARISONS = ["eq", "ge", "gt", "le", "lt", "ne"]
_AS_IN_TORCH = [
    "amax", "amin", "argmax", "argmin", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "cat", "cumsum",
    "flip", "fmod", "index_select", "isnan", "log_softmax", "logical_and", "logical_not", "logical_or", "matmul",
    "maximum", "mean", "minimum", "permute", "pow", "reshape", "softmax", "sum", "where",
]  # fmt: skip


def _copy(tensor: Tensor) -> Tensor:
    """Returns a copy of the tensor. It negates twice, since PopART would remove a plain copy."""
    return tensor.neg().neg() if tensor.is_floating_point() else tensor.clone()


def _select(condition: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Returns what ``where`` does. Its gradient goes to the chosen element alone, and the other is not multiplied."""
    shape = torch.broadcast_shapes(condition.shape, first.shape, second.shape)
    columns = shape[-1] if shape else 1
    is_first = condition.expand(shape).reshape(-1, columns)
    count = partial(torch.arange, dtype=torch.int, device=condition.device)
    # PopTorch would fold a sum of constants into one that is as large as the tensor.
    zeros = is_first.to(torch.int) * 0
    positions = zeros + count(len(is_first)).reshape(-1, 1) * columns + count(columns)
    parts = [(each if each.numel() == 1 else each.expand(shape)).reshape(-1) for each in (first, second)]
    in_first, in_second = (zeros if len(part) == 1 else positions for part in parts)
    index = torch.where(is_first, in_first, in_second + len(parts[0]))
    return torch.cat(parts).index_select(0, index.reshape(-1)).reshape(shape)


def _pool(kind: str, tensor: Tensor, kernel: Sequence[int], *settings: Any) -> Tensor:
    return getattr(F, f"{kind}_pool{len(kernel)}d")(tensor, kernel, *settings)


def _sum_of_replicas(tensor: Tensor) -> Tensor:
    return import_poptorch().custom_op([tensor], "ReplicatedAllReduce", "ai.graphcore", 1, [tensor])[0]


def _slice(tensor: Tensor, dim: int, start: int, stop: int, step: int) -> Tensor:
    if step == 1:
        return tensor.narrow(dim, start, stop - start)
    earlier_dims = [slice(None)] * dim
    return tensor[(*earlier_dims, slice(start, stop, step))]


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    output_padding: Optional[Sequence[int]],
    groups: int,
) -> Tensor:
    """Returns a convolution. If ``output_padding`` is given, it is a transposed one, which is never dilated."""
    if output_padding is None:
        return getattr(F, f"conv{len(stride)}d")(input, weight, bias, stride, padding, dilation, groups)
    return getattr(F, f"conv_transpose{len(stride)}d")(input, weight, bias, stride, padding, output_padding, groups)


def _lstm(input: Tensor, state: List[Tensor], weights: List[Tensor]) -> List[Tensor]:
    """Returns the output, the hidden state and the cell state of one LSTM layer in one direction.

    PopART can derive the layer only if all three have a gradient, so each is made to depend on both states.
    """
    sequence, hidden, cell = torch.lstm(input, state, weights, True, 1, 0.0, True, False, False)
    zero = (hidden.reshape(-1)[0] + cell.reshape(-1)[0]) * 0
    return [sequence + zero, hidden + zero, cell + zero]


def _ctc_loss(scores: Tensor, targets: Tensor, lengths: List[Tensor], blank: int, mean: bool, finite: bool) -> Tensor:
    return F.ctc_loss(scores, targets, lengths[0], lengths[1], blank, "mean" if mean else "sum", finite).reshape(())


CORE: Dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in (*UNARY, *COMPARISONS, *_AS_IN_TORCH)},
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "div_integers": lambda first, second: torch.div(first, second, rounding_mode="trunc"),
    "gelu": lambda tensor: F.gelu(tensor, approximate="tanh"),  # PopTorch has no other
    "hardtanh": F.hardtanh,
    "cast": lambda tensor, dtype: tensor.to(dtype),
    "detach": lambda tensor: tensor.detach(),
    "copy": _copy,
    "same": lambda tensor: tensor,  # marks where a derivative ends
    "expand": lambda tensor, shape: tensor.expand(shape),
    "select": _select,
    "slice": _slice,
    "pad": lambda tensor, widths, value: F.pad(tensor, widths, value=value),
    "top_indices": lambda tensor, count, dim, largest: tensor.topk(count, dim, largest)[1],
    "scatter": lambda tensor, dim, index, source: tensor.scatter(dim, index.long(), source),
    "scatter_add": lambda tensor, dim, index, source: tensor.scatter_add(dim, index.long(), source),
    "scatter_max": lambda tensor, dim, index, source: tensor.scatter_reduce(dim, index.long(), source, "amax"),
    "convolution": _convolution,
    "max_pool": partial(_pool, "max"),
    "avg_pool": partial(_pool, "avg"),
    "batch_norm": lambda *arguments: F.batch_norm(*arguments),
    "layer_norm": lambda tensor, weight, bias, eps: F.layer_norm(tensor, weight.shape, weight, bias, eps),
    "group_norm": lambda tensor, groups, weight, bias, eps: F.group_norm(tensor, groups, weight, bias, eps),
    "lstm": _lstm,
    "ctc_loss": _ctc_loss,
    "dropout": lambda tensor, p: F.dropout(tensor, p, True),
    "rand": lambda like, shape: torch.rand(shape, device=like.device),
    "sum_of_replicas": _sum_of_replicas,
    "item": operator.getitem,  # of an operator with several results
    "poptorch": lambda call, operands: call(operands),
}
