"""Makes gradients flow on the IPU where they flow in torch, and nowhere else.

PopTorch differentiates the recorded operators, and only ``detach`` stops it. It knows nothing of ``no_grad`` blocks,
custom backward functions or gradient hooks. And its ``detach`` is a new tensor, so writes through one get lost.
"""

from typing import Any, Dict, List

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..lowering.lowerer import Lowerer
from ..lowering.views import VIEW_FUNCTIONS
from .errors import refusal

_OWN_GRADIENTS = (
    "The IPU derives all gradients itself, from the loss that the step returns or passes to `self.manual_backward`."
)
_VIEWS = {
    "__getitem__", "flatten", "narrow", "permute", "reshape", "select", "squeeze", "t", "transpose", "unsqueeze",
    "view",
}  # fmt: skip
_TAKE_ONLY_METADATA = {"expand_as", "reshape_as", "to", "type_as", "view_as"}


class GradientFlow:
    def __init__(self, weights: List[Tensor], training: bool, lowerer: Lowerer) -> None:
        self._training, self._lowerer = training, lowerer
        self._weights = {id(weight) for weight in weights}
        self.trained = {id(weight) for weight in weights if weight.requires_grad}
        self._aliases: Dict[int, Tensor] = {}  # what torch would let the step write through

    def refuse_own_gradients(self, name: str, operands: List[Tensor]) -> None:
        if name in ("backward", "grad"):
            what = "calls `backward()` itself" if name == "backward" else "uses a gradient"
            raise refusal(f"The step {what}, and gradients never reach its Python. {_OWN_GRADIENTS}")
        if name == "register_hook" and self._training:
            raise refusal(f"A gradient hook would never run. {_OWN_GRADIENTS} Express the change in the forward pass.")
        for operand in operands:
            self.refuse_custom_backward(operand)

    def refuse_custom_backward(self, tensor: Tensor) -> None:
        if self._training and isinstance(tensor.grad_fn, BackwardCFunction):
            function = type(tensor.grad_fn).__name__[: -len("Backward")]
            raise refusal(
                f"The custom backward of `{function}` would never run. {_OWN_GRADIENTS} Get the same gradient from"
                " `.detach()`, as in `x + (f(x) - x).detach()`; to recompute, use `poptorch.recomputationCheckpoint`."
            )

    def detached(self, tensor: Tensor) -> Tensor:
        owner = tensor if tensor._base is None else tensor._base
        is_state = id(owner) in self._weights and id(owner) not in self.trained
        if not tensor.requires_grad and (is_state or not self._training):
            return tensor  # no gradient to stop, and writes through it arrive
        result = self._lowerer.call(Tensor.detach, (tensor,), {})
        if tensor.requires_grad or id(tensor) in self._aliases:
            self._aliases[id(result)] = result
        return result

    def check_write(self, target: Tensor, name: str) -> None:
        is_hidden = target.requires_grad and (not torch.is_grad_enabled() or name == "detach_")
        if name != "requires_grad_" and (is_hidden or id(target) in self._aliases):
            raise refusal(
                "The step changes a trained parameter, or a tensor that has a gradient, behind autograd's back, which"
                " an IPU cannot follow. Change a `.detach().clone()` of it; change weights in `on_train_batch_end`."
            )

    def operand(self, tensor: Tensor) -> Tensor:
        is_frozen_now = id(tensor) in self.trained and not tensor.requires_grad
        return (
            self.detached(tensor) if is_frozen_now or (tensor.requires_grad and not torch.is_grad_enabled()) else tensor
        )

    def result(self, name: str, operands: List[Tensor], result: Any) -> Any:
        if name in _VIEWS and id(operands[0]) in self._aliases:
            self._aliases[id(result)] = result
        makes_new = (
            name in VIEW_FUNCTIONS or name.endswith("_like") or name.startswith("new") or name in _TAKE_ONLY_METADATA
        )
        if makes_new or not (torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)):
            return result
        return _with_flag(result, operands)


def _with_flag(result: Any, operands: List[Tensor]) -> Any:
    """PopTorch loses ``requires_grad`` in dropout, pooling and more, and the rules above go by that flag."""
    if type(result) in (tuple, list):
        return type(result)(_with_flag(item, operands) for item in result)
    is_new_float = isinstance(result, Tensor) and result.is_floating_point() and all(result is not t for t in operands)
    return result.requires_grad_().clone() if is_new_float and not result.requires_grad else result
