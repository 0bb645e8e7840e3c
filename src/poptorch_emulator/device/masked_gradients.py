"""Gradients that PopART multiplies by a mask, where torch selects. So an infinite one becomes NaN, and not zero."""

from typing import Any, Callable, Dict, Optional, Sequence, Tuple

import torch
from torch import Tensor

aten = torch.ops.aten
#: From the result and the arguments, the mask of each argument that has a gradient.
MASKS: Dict[Any, Callable[..., Sequence[Optional[Tensor]]]] = {
    aten.where.self: lambda result, condition, *_: (None, condition.clone(), ~condition),
    aten.hardtanh.default: lambda result, tensor, low=-1, high=1: ((result != low) & (result != high),),
}


class WithMaskedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Callable, *args: Any) -> Tensor:
        result = op(*args)
        ctx.masks = dict(enumerate(MASKS[op](result, *args), 1))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tuple[Optional[Tensor], ...]:
        return tuple(
            gradient * ctx.masks[position].to(gradient.dtype) if is_needed else None
            for position, is_needed in enumerate(ctx.needs_input_grad)
        )
