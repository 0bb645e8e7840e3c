"""What the model's Python sees of the device while it is traced: which calls work, and where their tensors live."""

import inspect
import traceback
from contextlib import contextmanager
from typing import Any, Callable, Dict, Iterator, Optional, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..errors import warn_of_difference
from . import indexing
from .dtypes import visible_dtype
from .forms import Call, arguments_of
from .graph import leaves, substitute
from .host_call import recomputing
from .tracer import Tracer, plain_torch
from .valueless import PLACE, describe, name_of

DEFAULT_TO_DEVICE = {
    "arange", "empty", "full", "full_like", "linspace", "logspace", "ones", "rand", "randint", "randn", "randperm",
    "range", "tensor", "zeros", "zeros_like",
}  # fmt: skip
_READ_VALUES = {
    "item", "tolist", "__bool__", "__complex__", "__contains__", "__float__", "__index__",
    "__int__",
}  # fmt: skip
_MAY_MIX_DEVICES = {"copy_", "expand_as", "view_as", "reshape_as", "_has_compatible_shallow_copy_type", "ctc_loss"}
_FROM_PYTHON_DATA = {"tensor": 0, "as_tensor": 0, "asarray": 0, "new_tensor": 1}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_FOLLOW_ACTIVATION = {
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "batch_norm",
    "layer_norm", "group_norm", "instance_norm",
}  # fmt: skip
_TAKEN_WHOLE = {
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "bilinear", "dropout", "dropout1d",
    "dropout2d", "dropout3d", "max_pool1d", "take_along_dim",
}  # fmt: skip
# The NLL and cross-entropy losses are marked among the ATen operators, since torch decomposes them first.
_LOSSES = {
    "l1_loss", "mse_loss", "smooth_l1_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits",
    "poisson_nll_loss", "hinge_embedding_loss", "soft_margin_loss", "cosine_embedding_loss", "margin_ranking_loss",
    "triplet_margin_loss", "multilabel_soft_margin_loss",
}  # fmt: skip
# torch has no derivative for these, only for their parts. PopTorch takes them whole, so autograd never sees them.
_LOSE_REQUIRES_GRAD = {
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "bilinear", "cosine_embedding_loss",
    "ctc_loss", "dropout", "dropout1d", "dropout2d", "dropout3d", "feature_dropout", "hinge_embedding_loss", "kl_div",
    "l1_loss", "lstm", "margin_ranking_loss", "max_pool1d", "max_pool3d", "poisson_nll_loss", "take_along_dim",
    "triplet_margin_loss",
}  # fmt: skip

Arguments = Tuple[Any, ...]
Keywords = Dict[str, Any]


def _is_ipu(device: Any) -> bool:
    with plain_torch():
        return isinstance(device, (str, torch.device)) and torch.device(device).type == "ipu"


def _bind(func: Callable, args: Arguments, kwargs: Keywords) -> Keywords:
    if "return_indices" in kwargs:  # the wrapper that torch puts around its max poolings has no signature
        return {"input": args[0], **dict(zip(("kernel_size", "stride", "padding", "dilation"), args[1:])), **kwargs}
    if not inspect.isfunction(func):
        packet = getattr(torch.ops.aten, func.__name__)
        return arguments_of(getattr(packet, packet.overloads()[0]), args, kwargs)
    bound = inspect.signature(func).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


@contextmanager
def _without_mkldnn() -> Iterator[None]:
    """Its fused recurrent kernel has no float16, and an opaque workspace."""
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(enabled)


def _is_decoder_guessing_causality() -> bool:
    """A newer torch asks whether a decoder's mask is causal. PopTorch's does not, and "no" is always a safe answer."""
    return any(
        frame.f_code.co_name == "_detect_is_causal_mask"
        and isinstance(frame.f_back and frame.f_back.f_locals.get("self"), torch.nn.TransformerDecoder)
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


class FunctionRules(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, func: Callable, types: Any, args: Arguments = (), kwargs: Optional[Keywords] = None
    ) -> Any:
        tracer, name, kwargs = self._tracer, name_of(func), dict(kwargs or {})
        if name in ("_parse_to", "device") and not (args and isinstance(args[0], Tensor)):
            return func(*args, **kwargs)
        if name in ("to", "type_as", "ipu"):
            return self._move(name, args, kwargs)
        tensors = leaves((args, kwargs), Tensor)
        from_device = any(map(tracer.owns, tensors))
        if kwargs.get("device") is not None:
            on_device = _is_ipu(kwargs["device"])
        else:
            by_default = name in DEFAULT_TO_DEVICE or (name == "normal" and not tensors)
            on_device = from_device or (by_default and "device" not in kwargs)
        if not on_device:
            return self._on_host(func, name, args, kwargs) if from_device else func(*args, **kwargs)

        if "device" in kwargs:
            kwargs["device"] = "cpu"
        if from_device and name not in _MAY_MIX_DEVICES and not all(map(tracer.owns, tensors)):
            raise tracer.error(
                f"`{name}` got a tensor on the CPU: expected an IPU tensor. Register it as a buffer, pass it as an"
                " input, or make it a constant with `.to(x.device)`."
            )
        tracer.creates_on_device = True
        tracer.hidden_from_autograd = not torch.is_grad_enabled()
        try:
            result = self._on_device(func, name, args, kwargs)
            if name in _LOSE_REQUIRES_GRAD and not kwargs.get("inplace"):
                return substitute(result, Tensor, lambda each: tracer.without_flag(each, tensors))
            return result
        finally:
            tracer.creates_on_device = tracer.hidden_from_autograd = False

    def _on_host(self, func: Callable, name: str, args: Arguments, kwargs: Keywords) -> Any:
        if not (name.endswith("_like") or name.startswith("new_")):
            raise self._illegal_move()
        with plain_torch():
            return func(*args, **kwargs)

    def _illegal_move(self) -> Exception:
        return self._tracer.error(
            "Illegal move to the CPU inside the model: a tensor leaves the IPU only as an output. Return it instead."
        )

    def _move(self, name: str, args: Arguments, kwargs: Keywords) -> Tensor:
        tracer, tensor = self._tracer, args[0]
        target = {"ipu": True}.get(name, tracer.owns(tensor))
        dtype = None
        for argument in (*args[1:], *kwargs.values()):
            if isinstance(argument, Tensor):
                target, dtype = tracer.owns(argument), argument.dtype
            elif isinstance(argument, (str, torch.device)):
                target = _is_ipu(argument)
            elif isinstance(argument, torch.dtype):
                dtype = argument
        if tracer.owns(tensor) and not target:
            raise self._illegal_move()
        if target and not tracer.owns(tensor):
            tensor = tracer.add_constant(tensor)
        extras = {key: kwargs[key] for key in ("copy", "memory_format") if key in kwargs}
        return tensor.to(dtype or tensor.dtype, **extras)

    def _on_device(self, func: Callable, name: str, args: Arguments, kwargs: Keywords) -> Any:
        tracer = self._tracer
        if name in PLACE:
            return PLACE[name]
        if name == "__bool__" and _is_decoder_guessing_causality():
            return False
        if name in ("numpy", "__array__"):  # torch refuses before PopTorch is asked
            raise TypeError("can't convert ipu:0 device type tensor to numpy. Return the tensor from `forward`.")
        if name in _READ_VALUES or (name == "__format__" and args[0].dim() == 0):
            raise tracer.no_values(f"`{name}`")
        if name in _FROM_PYTHON_DATA:
            return self._from_data(func, _FROM_PYTHON_DATA[name], args, kwargs)
        if name in _LOSSES:
            return self._loss(func, name, args, kwargs)
        if name in _TAKEN_WHOLE:
            return tracer.record_whole(name, _bind(func, args, kwargs), lambda: func(*args, **kwargs))
        if name in _RECURRENT:
            with _without_mkldnn():
                return self._lstm(func, args, kwargs) if name == "lstm" else func(*args, **kwargs)
        if name in _FOLLOW_ACTIVATION or (name == "linear" and args and args[0].dim() == 1):
            return self._in_activation_dtype(func, name, args, kwargs)
        rule = getattr(self, f"_rule_{name.strip('_')}", None)  # it also serves `name_` and `__name__`
        return func(*args, **kwargs) if rule is None else rule(func, *args, **kwargs)

    def _loss(self, func: Callable, name: str, args: Arguments, kwargs: Keywords) -> Tensor:
        result = self._tracer.record_whole(name, _bind(func, args, kwargs), lambda: func(*args, **kwargs))
        return self._tracer.mark_loss(result, name, reduces=name != "l1_loss")

    def _lstm(self, func: Callable, args: Arguments, kwargs: Keywords) -> Any:
        given = arguments_of(torch.ops.aten.lstm.input, args, kwargs)
        sequence, hidden, cell = self._tracer.record_whole("lstm", given, lambda: func(*args, **kwargs))
        self._tracer.note_outputs([sequence, hidden], [cell])
        return sequence, hidden, cell

    def _from_data(self, func: Callable, position: int, args: Arguments, kwargs: Keywords) -> Tensor:
        data = args[position] if len(args) > position else kwargs["data"]
        if isinstance(data, Tensor) and self._tracer.owns(data):
            return func(*args, **kwargs)
        if any(map(self._tracer.owns, leaves(data, Tensor))):
            raise self._tracer.no_values("Building a tensor from a list of tensors (use `torch.stack`)")
        with plain_torch():
            host = func(*args, **kwargs)
        return self._tracer.add_constant(host)

    def _in_activation_dtype(self, func: Callable, name: str, args: Arguments, kwargs: Keywords) -> Tensor:
        def cast(tensor: Tensor) -> Tensor:
            # The CPU's norms misread an expanded weight, and an IPU tensor has no strides.
            return tensor.to((args[0] if args else kwargs["input"]).dtype).contiguous()

        if name.startswith("conv"):
            self._tracer.note_forms(Call(name, _bind(func, args, kwargs), None), [])
        if name not in ("batch_norm", "instance_norm"):
            args, kwargs = substitute((args, kwargs), Tensor, cast)
        elif inspect.isfunction(func):  # the running statistics keep their own type
            args, kwargs = (), _bind(func, args, kwargs)
            kwargs.update(substitute({key: kwargs[key] for key in ("weight", "bias")}, Tensor, cast))
        return func(*args, **kwargs)

    def _rule_max_pool2d_with_indices(self, func: Callable, *args: Any, **kwargs: Any) -> Any:
        return self._tracer.record_whole("max_pool_with_indices", {}, lambda: func(*args, **kwargs))

    _rule_max_pool1d_with_indices = _rule_max_pool3d_with_indices = _rule_max_pool2d_with_indices

    def _rule_interpolate(self, func: Callable, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs["mode"] != "area":
            return func(input, *args, **kwargs)
        name = f"adaptive_avg_pool{input.dim() - 2}d"
        return self._tracer.record_whole(name, {"input": input}, lambda: func(input, *args, **kwargs))

    def _rule_argsort(self, func: Callable, *args: Any, **kwargs: Any) -> Tensor:
        return self._tracer.record_whole("argsort", kwargs, lambda: func(*args, **kwargs))

    def _rule_getitem(self, func: Callable, tensor: Tensor, index: Any) -> Tensor:
        return indexing.get(tensor, index)

    def _rule_setitem(self, func: Callable, tensor: Tensor, index: Any, value: Any) -> None:
        if not self._tracer.owns(tensor):
            raise self._illegal_move()
        indexing.put(tensor, index, value)

    def _rule_dtype(self, func: Callable, tensor: Tensor) -> torch.dtype:
        return visible_dtype(func(tensor))

    def _rule_repr(self, func: Callable, tensor: Tensor, *args: Any, **kwargs: Any) -> str:
        return describe(tensor)

    _rule_format = _rule_repr

    def _rule_cpu(self, func: Callable, *args: Any, **kwargs: Any) -> None:
        raise self._illegal_move()

    def _rule_type(self, func: Callable, tensor: Tensor, dtype: Any = None, **kwargs: Any) -> Any:
        if dtype is not None and not isinstance(dtype, torch.dtype):
            raise self._illegal_move()
        return func(tensor, dtype, **kwargs)

    def _rule_copy(self, func: Callable, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not self._tracer.owns(target):
            raise self._illegal_move()
        return func(target, *args, **kwargs)

    def _rule_data(self, func: Callable, tensor: Tensor, *assigned: Tensor) -> Optional[Tensor]:
        if not assigned:
            return self._tracer.data(tensor)
        if assigned[0] is not tensor:
            raise self._tracer.error("The `.data` of an IPU tensor cannot be reassigned. Use `.copy_()` instead.")
        return None

    def _rule_backward(self, func: Callable, *args: Any, **kwargs: Any) -> None:
        raise self._tracer.error(
            "Unsupported op: the model cannot run a backward pass of its own. `poptorch.trainingModel` builds it."
        )

    def _rule_grad(self, func: Callable, *args: Any, **kwargs: Any) -> Any:
        return self._rule_backward(func) if func is torch.autograd.grad else func(*args, **kwargs)

    def _warn_of_ignored(self, what: str, way_out: str) -> None:
        if self._tracer.training:
            warn_of_difference(self._tracer.location(), f"builds its own gradients, and ignores {what}", way_out)

    def _rule_register_hook(self, func: Callable, *args: Any, **kwargs: Any) -> Any:
        self._warn_of_ignored("a gradient hook", "Express the change in the forward pass.")
        return func(*args, **kwargs)

    def _rule_detach(self, func: Callable, input: Tensor) -> Tensor:
        if name_of(func) == "detach":
            return self._tracer.detach(input)
        if self._tracer.has_gradient_in_torch(input):
            self._warn_of_ignored("`detach_()`", "Use `x = x.detach()`.")
        return func(input)

    def _rule_requires_grad(self, func: Callable, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not all((*args, *kwargs.values())) and tensor.requires_grad:
            self._warn_of_ignored("a weight frozen inside `forward`", "Freeze it before compiling, or use `.detach()`.")
        return func(tensor, *args, **kwargs)

    def _rule_cross_entropy(self, func: Callable, *args: Any, **kwargs: Any) -> Tensor:
        given = _bind(func, args, kwargs)
        if given["label_smoothing"] and given["reduction"] == "mean" and not given["target"].is_floating_point():
            raise self._tracer.error(
                "In the torch that PopTorch runs on, the mean of a cross entropy with `label_smoothing` goes through"
                ' aten::masked_select, whose shape depends on the data. Use `reduction="sum"`, and divide.'
            )
        return func(*args, **kwargs)

    def _rule_repeat_interleave(self, func: Callable, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("output_size") is None:
            raise self._tracer.error(
                "In the torch that PopTorch runs on, the shape of the result of aten::repeat_interleave depends on the"
                " data, even for a fixed count. Use `unsqueeze`, `expand` and `reshape`."
            )
        return func(*args, **kwargs)

    def _rule_one_hot(self, func: Callable, tensor: Tensor, num_classes: int = -1) -> Tensor:
        if num_classes < 0:
            raise self._tracer.error("OneHot num classes must be specified: the data cannot set a shape on the IPU.")
        return (tensor.unsqueeze(-1) == torch.arange(num_classes)).long()

    def _rule_kl_div(self, func: Callable, *args: Any, **kwargs: Any) -> Tensor:
        if func is not F.kl_div or _bind(func, args, kwargs)["reduction"] != "batchmean":
            return self._loss(func, "kl_div", args, kwargs)
        given = _bind(func, args, kwargs)
        total = self._loss(func, "kl_div", (), {**given, "reduction": "sum"})
        return total / len(given["input"]) if given["input"].dim() else total

    def _rule_ctc_loss(self, func: Callable, *args: Any, **kwargs: Any) -> Tensor:
        given = _bind(F.ctc_loss, args, kwargs)
        if given["reduction"] == "none":
            raise self._tracer.error('CTCLoss with reduction="none" is not supported. Use "mean" or "sum".')
        streamed = [key for key, value in given.items() if isinstance(value, Tensor)]
        fixed = {key: value for key, value in given.items() if key not in streamed}
        call = recomputing(lambda *tensors: F.ctc_loss(**dict(zip(streamed, tensors)), **fixed))
        return self._tracer.mark_loss(self._tracer.call_host(call, [given[key] for key in streamed])[0], "ctc_loss")
