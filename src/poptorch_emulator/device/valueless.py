"""What becomes of a traced tensor that the model keeps: on an IPU it never had any values."""

from typing import Any, Callable, Dict, Optional, Tuple

import torch
from torch import Tensor

from ..errors import Error
from .dtypes import visible_dtype

IPU = torch.device("ipu", 0)
PLACE = {"device": IPU, "is_cpu": False, "is_ipu": True}
_METADATA = {"shape", "size", "dim", "ndim", "numel", "requires_grad", "is_floating_point", "__len__", "__hash__"}


def name_of(func: Callable) -> str:
    """The name of a function, or of the tensor attribute that it reads or sets."""
    name = getattr(func, "__name__", "")
    return getattr(func, "__self__").__name__ if name in ("__get__", "__set__") else name  # noqa: B009


def describe(tensor: Tensor) -> str:
    return f"tensor(<unavailable>, device='ipu:0', size={tuple(tensor.shape)}, dtype={visible_dtype(tensor.dtype)})"


class ValuelessTensor(Tensor):
    @classmethod
    def __torch_function__(
        cls, func: Callable, types: Any, args: Tuple[Any, ...] = (), kwargs: Optional[Dict[str, Any]] = None
    ) -> Any:
        name = name_of(func)
        with torch._C.DisableTorchFunction():
            if name in PLACE:
                return PLACE[name]
            if name == "dtype":
                return visible_dtype(args[0].dtype)
            if name in ("__repr__", "__format__"):
                return describe(args[0])
            if name in _METADATA:
                return func(*args, **(kwargs or {}))
        raise Error(
            f"`{name}` was used on an IPU tensor that the model stored while it was traced. There is no active dispatch"
            " now, and the tensor has no values. Return it from `forward`, or copy it into a registered buffer."
        )
