"""Nodes that run Python at every replay, where a recording of their operators would not do."""

from dataclasses import dataclass
from typing import Any, Callable, Optional, Sequence, Tuple

import torch
from torch import Tensor

from .graph import Node


@dataclass(eq=False)
class HostCall:
    """``forward`` maps tensors to a tuple of new tensors; ``backward`` maps inputs and gradients to gradients."""

    forward: Callable[..., Tuple[Tensor, ...]]
    backward: Optional[Callable[[Sequence[Tensor], Sequence[Tensor]], Tuple[Optional[Tensor], ...]]] = None
    #: Gives results of the right shape while compiling, where ``forward`` must not have its effect yet.
    rehearse: Optional[Callable[..., Tuple[Tensor, ...]]] = None
    rehearse_backward: Optional[Callable[..., Tuple[Optional[Tensor], ...]]] = None

    def __call__(self, *tensors: Tensor) -> Tuple[Tensor, ...]:
        return self.forward(*tensors)

    def while_compiling(self, *tensors: Tensor) -> Tuple[Tensor, ...]:
        return (self.rehearse or self.forward)(*tensors)


#: PopART's ``ReplicatedAllReduce``. The executable adds up what the replicas hand in.
SUM_OF_REPLICAS = HostCall(lambda tensor: (tensor.clone(),))


def recomputing(function: Callable[..., Tensor]) -> HostCall:
    """For a torch function that reads its operands' values in Python or C++. Only its first operand has a gradient."""

    def forward(first: Tensor, *others: Tensor) -> Tuple[Tensor, ...]:
        return (function(first.float(), *others).to(first.dtype),)

    def backward(inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tuple[Any, ...]:
        with torch.inference_mode(False), torch.enable_grad():
            first, *others = (tensor.clone() for tensor in inputs)
            (gradient,) = torch.autograd.grad(forward(first.requires_grad_(), *others), first, gradients[0].clone())
        return (gradient, *[None] * len(others))

    return HostCall(forward, backward)


def is_host_call(node: Node) -> bool:
    return isinstance(node.op, HostCall)
