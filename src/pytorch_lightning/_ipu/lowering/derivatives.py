"""The gradient of each operator of the core. PopTorch has no handler for any of torch's backward operators."""

import math
from functools import partial
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple, Union

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.calls import Arguments, substitute
from .builder import current
from .terms import Term, Unsupported, needed_for

#: A rule returns the gradient of one operand. It takes the result's gradient (``g``), the result (``y``), the position
#: of that operand among the operator's tensors, and then the operator's arguments.
Rule = Callable[..., Tensor]
#: These operations of PopTorch's return their operand's values unchanged.
_MARKERS = {
    "ipu_print_tensor", "nop", "recomputationCheckpoint", "recomputation_checkpoint", "set_available_memory",
    "set_matmul_serialization", "set_overlap_for_input", "set_overlap_for_output",
}  # fmt: skip
_ONLY_POPART_DERIVES = (
    "Only PopART has this gradient, and the step needs torch's own backward pass. Use another operator, or an optimizer"
    " and hooks that leave the update to PopART."
)
#: The derivative of each elementwise function, from its operand ``x`` and its result ``y``.
_SLOPES: Dict[str, Callable[[Tensor, Tensor], Any]] = {
    "abs": lambda x, y: x.sign(),
    "acos": lambda x, y: -(1 - x * x).rsqrt(),
    "acosh": lambda x, y: (x * x - 1).rsqrt(),
    "asin": lambda x, y: (1 - x * x).rsqrt(),
    "asinh": lambda x, y: (x * x + 1).rsqrt(),
    "atan": lambda x, y: (x * x + 1).reciprocal(),
    "atanh": lambda x, y: (1 - x * x).reciprocal(),
    "cos": lambda x, y: -x.sin(),
    "cosh": lambda x, y: x.sinh(),
    "erf": lambda x, y: (-x * x).exp() * (2 / math.sqrt(math.pi)),
    "exp": lambda x, y: y,
    "expm1": lambda x, y: y + 1,
    "reciprocal": lambda x, y: -y * y,
    "rsqrt": lambda x, y: y * y * y * -0.5,
    "sigmoid": lambda x, y: y * (1 - y),
    "sin": lambda x, y: x.cos(),
    "sinh": lambda x, y: x.cosh(),
    "tan": lambda x, y: 1 + y * y,
    "tanh": lambda x, y: 1 - y * y,
}


def _along_slope(slope: Callable, gradient: Tensor, result: Tensor, position: int, tensor: Tensor) -> Tensor:
    return gradient * slope(tensor, result)


def _pow(gradient: Tensor, result: Tensor, position: int, base: Tensor, exponent: Tensor) -> Tensor:
    if position == 1:
        return gradient * result * base.log()
    return torch.where(exponent == 0, 0, gradient * exponent * base.pow(exponent - 1))


def _cat(gradient: Tensor, result: Tensor, position: int, parts: List[Tensor], dim: int) -> Tensor:
    return gradient.narrow(dim, sum(part.shape[dim] for part in parts[:position]), parts[position].shape[dim])


def _slice(
    gradient: Tensor, result: Tensor, position: int, tensor: Tensor, dim: int, start: int, stop: int, step: int
) -> Any:
    moved = gradient.movedim(dim, -1)
    if step > 1:
        moved = F.pad(moved.unsqueeze(-1), (0, step - 1)).flatten(-2)[..., : stop - start]
        return F.pad(moved, (start, tensor.shape[dim] - stop)).movedim(-1, dim)
    return F.pad(gradient, [*[0, 0] * (tensor.dim() - 1 - dim), start, tensor.shape[dim] - stop])


def _matmul(gradient: Tensor, result: Tensor, position: int, left: Tensor, right: Tensor) -> Tensor:
    if position == 0:
        return gradient @ right.transpose(-1, -2)
    if right.dim() == 2:  # one product, and no sum over the batch
        return left.reshape(-1, left.shape[-1]).t() @ gradient.reshape(-1, gradient.shape[-1])
    return left.transpose(-1, -2) @ gradient


def _convolve(input: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int) -> Tensor:
    return torch.convolution(input, weight, None, stride, padding, dilation, False, [0] * len(stride), groups)


def _convolution(
    gradient: Tensor, result: Tensor, position: int, input: Tensor, weight: Tensor, *settings: Any
) -> Tensor:
    """Returns the gradient of the input (position 0), the weight (1) or the bias (2)."""
    _, stride, padding, dilation, output_padding, groups = settings
    if position == 2:
        return gradient.sum([0, *range(2, gradient.dim())])
    if position == 0 and output_padding is not None:
        return _convolve(gradient, weight, stride, padding, dilation, groups)
    if position == 0:
        sizes = zip(input.shape[2:], weight.shape[2:], stride, padding, dilation)
        left_over = [(size + 2 * pad - gap * (kernel - 1) - 1) % step for size, kernel, step, pad, gap in sizes]
        return torch.convolution(gradient, weight, None, stride, padding, dilation, True, left_over, groups)
    # The samples become the channels, and the gradient the kernel.
    image, kernel = (input, gradient) if output_padding is None else (gradient, input)
    image = image.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
    summed = _convolve(image, kernel.transpose(0, 1), dilation, padding, stride, groups).transpose(0, 1)
    return summed[tuple(map(slice, weight.shape))]


def _avg_pool(
    gradient: Tensor, result: Tensor, position: int, tensor: Tensor, kernel: List[int], stride: List[int]
) -> Tensor:
    """Derives the pooling as a convolution of each plane with a constant kernel."""
    weight = torch.full((1, 1, *kernel), 1 / math.prod(kernel), dtype=tensor.dtype)
    planes = tensor.flatten(0, 1).unsqueeze(1)
    bias, padding, dilation, output_padding, groups = None, [0] * len(kernel), [1] * len(kernel), None, 1
    settings = bias, stride, padding, dilation, output_padding, groups
    return _convolution(gradient.flatten(0, 1).unsqueeze(1), result, 0, planes, weight, *settings).reshape(tensor.shape)


def _scatter(
    gradient: Tensor, result: Tensor, position: int, tensor: Tensor, dim: int, index: Tensor, source: Any
) -> Tensor:
    """Returns the gradient of the tensor (position 0) or of the source (2). The index between them has none."""
    return gradient.gather(dim, index) if position == 2 else gradient.scatter(dim, index, 0)


_RULES: Dict[str, Rule] = {
    **{name: partial(_along_slope, slope) for name, slope in _SLOPES.items()},
    **dict.fromkeys(("add", "copy", "expand", "same"), lambda g, y, position, *_: g),
    "avg_pool": _avg_pool,
    "cast": lambda g, y, position, x, dtype: g.to(x.dtype),
    "cat": _cat,
    "convolution": _convolution,
    "cumsum": lambda g, y, position, x, dim: g.flip(dim).cumsum(dim).flip(dim),
    "div": lambda g, y, position, a, b: -g * y / b if position == 1 else g / b,
    "flip": lambda g, y, position, x, dims: g.flip(dims),
    "hardtanh": lambda g, y, position, x, low, high: torch.where((y > low) & (y < high), g, 0),
    "index_select": lambda g, y, position, x, dim, index: torch.zeros_like(x).index_add(dim, index, g),
    "log": lambda g, y, position, x: g / x,
    "log1p": lambda g, y, position, x: g / (x + 1),
    "log_softmax": lambda g, y, position, x, dim: g - y.exp() * g.sum(dim, True),
    "matmul": _matmul,
    "mean": lambda g, y, position, x, *_: (g / (x.numel() // y.numel())).expand(x.shape),
    "mul": lambda g, y, position, a, b: g * (a if position == 1 else b),
    "neg": lambda g, y, position, x: -g,
    "pad": lambda g, y, position, x, widths, value: F.pad(g, [-width for width in widths]),
    "permute": lambda g, y, position, x, order: g.permute([order.index(dim) for dim in range(len(order))]),
    "pow": _pow,
    "relu": lambda g, y, position, x: torch.where(y > 0, g, 0),
    "reshape": lambda g, y, position, x, shape: g.reshape(x.shape),
    "scatter": _scatter,
    "scatter_add": lambda g, y, position, x, dim, index, source: g.gather(dim, index) if position == 2 else g,
    "slice": _slice,
    "softmax": lambda g, y, position, x, dim: y * (g - (g * y).sum(dim, True)),
    "sqrt": lambda g, y, position, x: g / (y * 2),
    "sub": lambda g, y, position, a, b: -g if position == 1 else g,
    "sum": lambda g, y, position, x, *_: g.expand(x.shape),
    "where": lambda g, y, position, condition, a, b: torch.where(condition if position == 1 else ~condition, g, 0),
}


def derive(
    seeds: List[Tuple[Union[Term, Tensor], Tensor]], ends: Sequence[Optional[Term]], wanted: Sequence[Optional[Term]]
) -> List[Optional[Tensor]]:
    """Returns the gradient of each term in ``wanted``, or ``None`` for one that no gradient reaches.

    ``seeds`` pairs results, which may be constants, with their gradients. The way back stops at the terms in ``ends``.
    """
    builder = current()
    stops = set(ends)
    starts = [(term, gradient) for term, gradient in seeds if isinstance(term, Term)]
    terms = needed_for((term for term, _ in starts), lambda term: term in stops or not term.has_gradient)
    leads_to_wanted = set(wanted)
    for term in terms:
        if not leads_to_wanted.isdisjoint(term.operands):
            leads_to_wanted.add(term)
    gradients: Dict[Optional[Term], Tensor] = {}

    def add(term: Term, gradient: Tensor) -> None:
        gradient = gradient.sum_to_size(term.shape).to(term.dtype)
        gradients[term] = gradients[term] + gradient if term in gradients else gradient

    for term, gradient in starts:
        add(term, gradient)
    for term in reversed(terms):
        if term not in gradients or term not in leads_to_wanted:
            continue
        if term.op not in _RULES:
            raise Unsupported(_ONLY_POPART_DERIVES)
        arguments = substitute(term.args, Term, builder.tensor)
        for position, operand in enumerate(term.operands):
            if operand in leads_to_wanted:
                add(operand, _RULES[term.op](gradients[term], builder.tensor(term), position, *arguments))
    return [gradients.get(term) for term in wanted]


def in_plain_operators(name: str, args: Arguments) -> Any:
    """Computes one of PopTorch's operations with operators that we can derive. Its hint to the compiler is lost."""
    if name in _MARKERS:
        returns_several = name == "recomputationCheckpoint" and len(args) != 1
        return substitute(args if returns_several else args[0], Tensor, torch.clone)
    if name == "serializedMatMul":
        return args[0] @ args[1]
    raise Unsupported(_ONLY_POPART_DERIVES)
