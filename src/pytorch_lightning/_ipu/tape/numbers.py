"""Decides which Python numbers of a torch call may change from step to step without making it another call."""

from typing import Any, Optional, Tuple

import numpy as np
from torch import Tensor

from ..base.calls import Arguments, Keywords
from ..base.errors import users_frame

_ARITHMETIC = {
    "__add__", "__div__", "__iadd__", "__idiv__", "__imul__", "__isub__", "__itruediv__", "__mul__", "__radd__",
    "__rdiv__", "__rmul__", "__rsub__", "__rtruediv__", "__sub__", "__truediv__", "add", "add_", "div", "div_", "mul",
    "mul_", "sub", "sub_", "true_divide",
}  # fmt: skip
#: All their numbers are values, and none is a size or a dimension.
_ELEMENTWISE = {
    *_ARITHMETIC, "__eq__", "__floordiv__", "__ge__", "__gt__", "__ipow__", "__le__", "__lt__", "__mod__", "__ne__",
    "__pow__", "__rpow__", "addcdiv", "addcdiv_", "addcmul", "addcmul_", "clamp", "clamp_", "clamp_max", "clamp_max_",
    "clamp_min", "clamp_min_", "clip", "clip_", "eq", "fill_", "full_like", "ge", "gt", "le", "lerp", "lerp_", "lt",
    "masked_fill", "masked_fill_", "ne", "pow", "pow_", "remainder", "rsub", "where",
}  # fmt: skip
#: Their floats are settings. 0 and 1 often switch something off, so these stay part of the call.
_WITH_SETTINGS = {
    "batch_norm", "cross_entropy", "dropout", "dropout1d", "dropout2d", "dropout3d", "elu", "hardtanh", "huber_loss",
    "leaky_relu", "margin_ranking_loss", "smooth_l1_loss", "softplus", "triplet_margin_loss",
}  # fmt: skip
HAVE_NUMBERS = _ELEMENTWISE | _WITH_SETTINGS
#: In a `forward` that uses one of these names, a factor is most likely that of an attention or a GELU.
_NAMES_OF_FIXED_FACTORS = {"scale", "scaling", "sqrt"}


class Number:
    """Marks a Python number that becomes an operand of its call, and is no part of the call's key."""

    __slots__ = ("number",)

    def __init__(self, number: Any) -> None:
        self.number = number


def marked(name: str, args: Arguments, kwargs: Keywords) -> Tuple[Arguments, Keywords]:
    """Returns the call's arguments with a ``Number`` around each number that may change from step to step."""
    is_elementwise = name in _ELEMENTWISE
    first = args[0] if args else None
    is_real = isinstance(first, Tensor) and first.is_floating_point()

    def mark(item: Any) -> Any:
        if isinstance(item, np.number):
            item = item.item()
        if type(item) is int and is_elementwise:
            return Number(float(item) if is_real else item)
        return Number(item) if type(item) is float and (is_elementwise or item not in (0, 1)) else item

    def mark_named(key: str, item: Any) -> Any:
        """Marks a keyword argument. torch reads a factor that is given as a tensor, such as a learning rate."""
        is_factor = key in ("alpha", "value") and type(item) is Tensor and not (item.dim() or item.requires_grad)
        return mark(item.item() if is_factor else item)

    if name == "batch_norm" and "momentum" in kwargs:  # no value of it is special, and only training looks at it
        kwargs = {**kwargs, "momentum": Number(float(kwargs["momentum"])) if kwargs.get("training") else 0.0}
    return tuple(map(mark, args)), kwargs and {key: mark_named(key, item) for key, item in kwargs.items()}


def constant(name: str, number: Any, in_optimizer: bool) -> Optional[Any]:
    """Returns the number if programs may hold it as a constant until it changes, or ``None`` if it is to be an input.

    A factor or summand that is not written out in the calling code may well be a schedule. It is an input from the
    start, which saves a compile. A layer's own factors are constants all the same, since an input is float32 and would
    widen the activations that it meets.
    """
    if in_optimizer and type(number) is float and (name in _ARITHMETIC or name.startswith(("addc", "lerp"))):
        return None
    if name == "batch_norm" and number == 1:  # a cumulative average begins so
        return None
    frame = users_frame()
    is_literal = frame is None or any(type(each) in (int, float) and each == number for each in frame.f_code.co_consts)
    if frame is not None and frame.f_code.co_name == "forward":
        is_literal |= not _NAMES_OF_FIXED_FACTORS.isdisjoint(frame.f_code.co_names)
    is_wide = type(number) is int and abs(number) >= 2**31
    return number if is_literal or is_wide or name not in _ARITHMETIC else None
