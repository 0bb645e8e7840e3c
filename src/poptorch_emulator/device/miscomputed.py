"""What PopTorch computes for the forms that it gets wrong, and the tests on shapes that the table needs."""

import math
from typing import List

import torch
import torch.nn.functional as F
from torch import Tensor

from .forms import Call
from .graph import leaves

aten = torch.ops.aten


def has_floats(call: Call) -> bool:
    operands = [call.x, call.other]
    return any(isinstance(each, float) or (isinstance(each, Tensor) and each.is_floating_point()) for each in operands)


def has_mixed_types(call: Call) -> bool:
    return len({tensor.dtype for tensor in leaves(call.given, Tensor)}) > 1


def integer_quotient(call: Call) -> Tensor:
    quotient = torch.div(call.x.long(), call.other, rounding_mode="trunc")
    return quotient.float() if call.name == "div" and call.rounding_mode is None else quotient


def truncation_shows(call: Call) -> bool:
    return not integer_quotient(call).equal(torch.div(call.x.long(), call.other, rounding_mode="floor"))


def without(call: Call, **defaults: object) -> Tensor:
    """The call with these arguments back at their defaults."""
    return getattr(aten, call.name)(call.x, **{**dict(list(call.given.items())[1:]), **defaults})


def pooled_dimensions(call: Call) -> int:
    return int(call.name.partition("pool")[2][0])


def _per_dimension(call: Call, name: str) -> List[int]:
    given = call.given[name]
    sizes = [given] if isinstance(given, int) else list(given)
    return sizes * (pooled_dimensions(call) // len(sizes))


def is_dilated(call: Call) -> bool:
    return set(_per_dimension(call, "dilation")) != {1}


def drops_last_window(call: Call) -> bool:
    """With ``ceil_mode`` torch leaves out a window that would start in the padding. PopART keeps it."""
    if not (call.ceil_mode and call.stride):
        return False
    count, result = pooled_dimensions(call), leaves(call.result, Tensor)[0]
    settings = (_per_dimension(call, name) for name in ("kernel_size", "stride", "padding"))
    sizes = [math.ceil((n + 2 * pad - k) / stride) + 1 for n, k, stride, pad in zip(call.x.shape[-count:], *settings)]
    return sizes != list(result.shape[-count:])


def pools_unevenly(call: Call) -> bool:
    count = pooled_dimensions(call)
    return any(before % after for before, after in zip(call.x.shape[-count:], call.result.shape[-count:]))


def resizes_unevenly(call: Call) -> bool:
    """PopTorch takes the factor of the height, to six digits, for both sides."""
    (height, width), (new_height, new_width) = call.x.shape[2:], call.result.shape[2:]
    factor = round(new_height / height, 6)
    return (int(height * factor), int(width * factor)) != (new_height, new_width)


def has_inexact_factor(call: Call) -> bool:
    return not call.align_corners and call.scales_h is not None and call.x.shape[2] * call.scales_h % 1 != 0


def index_tensors(call: Call) -> List[Tensor]:
    return [index for index in call.indices if index is not None]


def has_mask(call: Call) -> bool:
    return any(index.dtype in (torch.bool, torch.uint8) for index in index_tensors(call))


def has_value_for_each(call: Call) -> bool:
    """As opposed to one value, or one row, for all that the mask selects."""
    return call.values.numel() > 1 and call.values.dim() > call.x.dim() - call.indices[0].dim()


def needs_broadcast(call: Call) -> bool:
    """PopTorch takes the shape of the first index of the highest rank for that of them all."""
    shapes = [index.shape for index in index_tensors(call)]
    return max(shapes, key=len) != torch.broadcast_shapes(*shapes)


def has_negative_index(call: Call) -> bool:
    return any(bool(index.min() < 0) for index in index_tensors(call))


def has_uneven_bags(call: Call) -> bool:
    ends = call.offsets.tolist() + [len(call.indices)] * (not call.include_last_offset)
    return len({end - start for start, end in zip(ends, ends[1:])}) > 1


def needs_gradient(operand: object) -> bool:
    return isinstance(operand, Tensor) and operand.requires_grad


def without_divisor_gradient(call: Call) -> Tensor:
    return without(call, other=call.other.detach())


def plain_elu(call: Call) -> Tensor:
    return F.elu(call.x, call.alpha)
