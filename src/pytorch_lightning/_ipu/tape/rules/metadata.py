"""Rules for the torch functions that ask for, copy or change a shape, a layout or a type."""

from typing import Any

import torch
from torch import Tensor

from ...base.calls import Arguments, Keywords
from ...base.errors import refusal
from ...base.private import no_dispatch
from ..plan import SMALL
from ..protocol import RecorderProtocol
from ..stand_ins import Handle, StandIn
from .registry import rule


def _blank(tensor: Tensor) -> Tensor:
    """Returns zeros on the host with the tensor's shape and type, which take no memory."""
    with no_dispatch():
        return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)


def _laid_out_like(recorder: RecorderProtocol, tensor: Tensor) -> Tensor:
    """Returns an empty host tensor with the same strides, since random numbers fill it in the order of memory."""
    form = recorder.tracker.value(tensor).form
    with no_dispatch():
        return torch.empty_strided(form.shape, form.stride, dtype=form.dtype, device="cpu")


@rule("""
    empty_like full_like new new_empty new_empty_strided new_full new_ones new_zeros ones_like rand_like randint_like
    randn_like zeros_like
""")
def _alike(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Makes a tensor in the likeness of another.

    The host does that, unless the tensor is large and holds one number.
    """
    if args:
        model = args[0]
    else:
        kwargs = dict(kwargs)
        model = kwargs.pop("input")
    if not recorder.tracker.is_on_device(model):  # only the value to fill with is
        return recorder.record(func, name, args, kwargs)
    is_uniform = name in ("full_like", "ones_like", "zeros_like") and not kwargs.get("requires_grad")
    if is_uniform and model.numel() > SMALL and recorder.note_state is None:
        return recorder.record(func, name, (model, *args[1:]), kwargs)
    made = recorder.call(func, _laid_out_like(recorder, model), *args[1:], **kwargs)
    if recorder.note_state is not None:
        recorder.note_state(made)
    return made


@rule("is_contiguous stride storage_offset")
def _layout(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Answers a question about the layout that the tensor would have on the CPU."""
    form = recorder.tracker.value(args[0]).form
    with no_dispatch():
        twin = torch.empty(form.offset + form.span, device="meta").as_strided(form.shape, form.stride, form.offset)
        return func(twin, *args[1:], **kwargs)


@rule("expand_as reshape_as view_as")
def _shaped_as(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Records the call with the other tensor's shape, so that this tensor is no operand."""
    (other,) = (*args[1:], *kwargs.values())
    return recorder.call(getattr(Tensor, name[: -len("_as")]), args[0], other.shape)


@rule("is_same_size")
def _is_same_size(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> bool:
    return args[0].shape == args[1].shape


@rule("resize_as_")
def _resize_as(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    if recorder.tracker.is_on_device(args[0]) and args[0].shape != args[1].shape:
        raise refusal("`resize_as_` would resize a tensor on the IPU. Make a new one, as with `torch.zeros_like`.")
    return args[0] if args[0].shape == args[1].shape else args[0].resize_(args[1].shape)


@rule("resize_")
def _resize(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Refuses a new shape for a weight, or for a real tensor that awaits values of the device."""
    tensor = args[0]
    if type(tensor) is not StandIn and func(torch.empty(0, device="meta"), *args[1:], **kwargs).shape != tensor.shape:
        raise refusal(
            f"`resize_` would change the shape {tuple(tensor.shape)} of a tensor that the IPU holds. If only the first"
            " batch does that, as with an observer for quantization, call the model once in `on_fit_start`."
        )
    return recorder.record(func, name, args, kwargs)


@rule("to type_as type")
def _to(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Records a change of type or a copy. A change of device is ignored."""
    tensor, given = args[0], (*args[1:], *kwargs.values())
    if name == "type":
        typed = func(_blank(tensor)[(0,) * tensor.dim()], *args[1:], **kwargs)
        if not given:
            return typed
        given = (typed.dtype,)
    extras: Keywords = {key: kwargs[key] for key in ("copy", "memory_format") if key in kwargs}
    if name == "to" and [each for each in args[1:] if type(each) is bool][1:] == [True]:  # after `non_blocking`
        extras["copy"] = True
    if not recorder.tracker.is_on_device(tensor):
        return tensor.to(given[0].dtype, **extras)
    dtypes = [getattr(each, "dtype", each) for each in given if isinstance(each, (Tensor, torch.dtype))]
    if dtypes in ([], [tensor.dtype]) and not extras:
        return tensor
    return recorder.record(Tensor.to, "to", (tensor, dtypes[0] if dtypes else tensor.dtype), extras)


@rule("cpu pin_memory share_memory_")
def _same_tensor(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    return args[0]


@rule("detach_ squeeze_ swapaxes_ swapdims_ t_ transpose_ unsqueeze_")
def _reshape_in_place(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Makes a stand-in stand for a view of itself."""
    tensor = args[0]
    if type(tensor) is not StandIn or (tensor.handle.memory is not None and tensor.handle.memory.host is not None):
        if name == "detach_" and not tensor.requires_grad:
            return tensor
        raise refusal(f"`{name}` would reshape a weight or a tensor of the host. Use `{name[:-1]}`.")
    with torch.enable_grad():  # it keeps its history in any mode
        view = recorder.call(getattr(Tensor, name[:-1]), *args, **kwargs)
    handle: Handle = view.handle
    if tensor.is_leaf:
        tensor.requires_grad = view.requires_grad
    tensor.data, tensor.handle = handle.value.template, handle  # type: ignore[assignment]
    return tensor


def _is_half_copy(recorder: RecorderProtocol, values: Tensor, weight: Tensor) -> bool:
    """Tells whether ``values`` is the weight in float16, as when a library gives a weight the type of its input."""
    tracker = recorder.tracker
    if not (tracker.is_weight(weight) and type(values) is StandIn and values.dtype == torch.half):
        return False
    value, own = tracker.value(values), tracker.value(weight)
    while value is not own and value.node.operands and value.node.name in ("data", "detach", "half", "to", "type"):
        value = value.node.operands[0]
    return value is own


@rule("data=")
def _set_data(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> None:
    """Records ``tensor.data = values`` as a write that autograd does not see. Both tensors then share their memory."""
    tensor, values = args
    if recorder.precision == "16-mixed" and _is_half_copy(recorder, values, tensor):
        return  # in float32 it would be the weight itself, and float16 operators cast that anyway
    if (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
        raise refusal(
            f"The step assigns {values.dtype} of shape {tuple(values.shape)} to the `.data` of {tensor.dtype} of shape"
            f" {tuple(tensor.shape)}. Assign the new tensor itself to the attribute or variable."
        )
    recorder.tracker.part_from_views(tensor)
    target = recorder.call(Tensor.data.__get__, tensor)  # type: ignore[attr-defined]
    recorder.call(Tensor.copy_, target, recorder.call(Tensor.detach, values))
    if values is not tensor and recorder.tracker.is_on_device(values):
        recorder.tracker.share(tensor, values)
