"""Rules for the torch functions that hand values to Python, or make a tensor from data."""

from typing import Any

import torch
from torch import Tensor

from ...base.calls import Arguments, Keywords, map_tensors
from ..protocol import RecorderProtocol
from ..stand_ins import StandIn
from . import checks
from .registry import rule


@rule("""
    __array__ __bool__ __complex__ __contains__ __deepcopy__ __dlpack__ __float__ __format__ __index__ __int__
    __reduce_ex__ __repr__ allclose equal is_nonzero item numpy storage tolist untyped_storage
""")
def _read(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Makes the call on host tensors with the values of its operands."""
    if name in ("__deepcopy__", "__reduce_ex__") and type(args[0]) is not StandIn:
        return recorder.on_weight(func, args, kwargs)
    if name in ("__array__", "numpy") and type(args[0]) is StandIn and not args[0].requires_grad:
        recorder.tracker.move_to_host(args[0])  # the array and the tensor share their memory
    host_args, kwargs = map_tensors((args[:1] if name == "__deepcopy__" else args, kwargs), recorder.read)
    if name in ("__array__", "numpy"):
        checks.require_no_write(recorder, args[0], host_args[0])
    return func(*host_args, *args[len(host_args) :], **kwargs)


@rule("tensor as_tensor asarray new_tensor")
def _from_data(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Records the making of a tensor from another tensor, or from a list of scalar tensors. Other data is read."""
    if name == "new_tensor":
        return recorder.call(torch.tensor, *args[1:], **{"dtype": args[0].dtype, **kwargs})
    data = args[0] if args else kwargs["obj" if name == "asarray" else "data"]
    is_new_leaf = name == "tensor"
    if not isinstance(data, Tensor):
        if type(data) not in (list, tuple) or not all(isinstance(item, Tensor) and not item.dim() for item in data):
            return _read(recorder, func, name, args, kwargs)
        data = recorder.call(torch.stack, data)
        is_new_leaf = True
    if is_new_leaf:
        data = recorder.call(Tensor.detach, data)
    if is_new_leaf or kwargs.get("copy"):
        data = recorder.call(Tensor.clone, data)
    dtype = kwargs.get("dtype") or (args[1] if len(args) > 1 else None)
    data = recorder.call(Tensor.to, data, dtype or data.dtype)
    return recorder.call(Tensor.requires_grad_, data) if kwargs.get("requires_grad") else data
