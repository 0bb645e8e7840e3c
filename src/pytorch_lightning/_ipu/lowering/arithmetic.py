"""PopTorch keeps integers integers in every operator, and ignores how a quotient is to be rounded."""

from typing import Any, Optional

import torch
from torch import Tensor

REAL_FUNCTIONS = """
    acos acosh asin asinh atan atanh cos cosh erf erfc exp expm1 log log10 log1p log2 reciprocal rsqrt sigmoid sin sinh
    sqrt tan tanh
"""


def real(operand: Any) -> Any:
    return operand.float() if isinstance(operand, Tensor) and not operand.is_floating_point() else operand


def _is_float(operand: Any) -> bool:
    return operand.is_floating_point() if isinstance(operand, Tensor) else isinstance(operand, float)


def divide(input: Any, other: Any, rounding_mode: Optional[str] = None) -> Tensor:
    if not (_is_float(input) or _is_float(other)):
        if rounding_mode is None:
            return real(input) / real(other)
        if not isinstance(input, Tensor):
            input = torch.full_like(other, input)
        return torch.div(input - input % other if rounding_mode == "floor" else input, other, rounding_mode="trunc")
    quotient = (input if isinstance(input, Tensor) else float(input)) / (other if _is_float(input) else real(other))
    return quotient if rounding_mode is None else getattr(quotient, rounding_mode)()


def floor_divide(input: Any, other: Any) -> Tensor:
    return divide(input, other, "floor")
