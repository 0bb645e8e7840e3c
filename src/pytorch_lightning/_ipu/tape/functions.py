"""The torch functions that do not simply go onto the tape."""

import inspect
from typing import TYPE_CHECKING, Any, Callable, Dict, List, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.calls import Arguments, Keywords, bound, map_tensors
from ..base.errors import refusal
from ..base.private import no_dispatch
from . import addresses, checks, indexing, joining, sequences
from .derivatives import is_leaf
from .plan import SMALL
from .stand_ins import Handle, StandIn

if TYPE_CHECKING:
    from .recorder import Recorder

Rule = Callable[["Recorder", Any, str, Arguments, Keywords], Any]
RULES: Dict[str, Rule] = {
    "__getitem__": indexing.get_item,
    "__setitem__": indexing.set_item,
    "data_ptr": addresses.data_ptr,
    **checks.RULES,
    **joining.RULES,
    **sequences.RULES,
}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _in_torch(names: str) -> Callable[[Callable], Callable]:
    """For a function that takes the call's own arguments, and whose torch calls are recorded in its place."""

    def register(spelled_out: Callable) -> Callable:
        def rule(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
            with recorder.functions:
                result = spelled_out(*args, **kwargs)
            return recorder.record(func, name, args, kwargs) if result is NotImplemented else result

        _rule(names)(rule)
        return spelled_out

    return register


# Values


@_rule("""
    __array__ __bool__ __complex__ __contains__ __deepcopy__ __dlpack__ __float__ __format__ __index__ __int__
    __reduce_ex__ __repr__ allclose equal is_nonzero item numpy storage tolist untyped_storage
""")
def _read(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    if name in ("__deepcopy__", "__reduce_ex__") and type(args[0]) is not StandIn:
        return recorder.on_weight(func, args, kwargs)
    if name in ("__array__", "numpy") and type(args[0]) is StandIn and not args[0].requires_grad:
        recorder.tracker.move_to_host(args[0])  # the array and the tensor share their memory
    host_args, kwargs = map_tensors((args[:1] if name == "__deepcopy__" else args, kwargs), recorder.read)
    if name in ("__array__", "numpy"):
        checks.require_no_write(recorder, args[0], host_args[0])
    return func(*host_args, *args[len(host_args) :], **kwargs)


@_rule("tensor as_tensor asarray new_tensor")
def _from_data(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    if name == "new_tensor":
        return recorder.call(torch.tensor, *args[1:], **{"dtype": args[0].dtype, **kwargs})
    data = args[0] if args else kwargs["obj" if name == "asarray" else "data"]
    if not isinstance(data, Tensor):
        if type(data) in (list, tuple) and all(isinstance(item, Tensor) and not item.dim() for item in data):
            data, name = recorder.call(torch.stack, data), "tensor"
        else:
            return _read(recorder, func, name, args, kwargs)
    data = recorder.call(Tensor.detach, data) if name == "tensor" else data
    data = recorder.call(Tensor.clone, data) if name == "tensor" or kwargs.get("copy") else data
    data = recorder.call(Tensor.to, data, kwargs.get("dtype") or (args[1] if len(args) > 1 else None) or data.dtype)
    return recorder.call(Tensor.requires_grad_, data) if kwargs.get("requires_grad") else data


# Shapes and types


def _blank(tensor: Tensor) -> Tensor:
    with no_dispatch():
        return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)


def _laid_out_like(recorder: "Recorder", tensor: Tensor) -> Tensor:
    """Random numbers fill it in the order of its memory."""
    form = recorder.tracker.value(tensor).form
    with no_dispatch():
        return torch.empty_strided(form.shape, form.stride, dtype=form.dtype, device="cpu")


@_rule("""
    empty_like full_like new new_empty new_empty_strided new_full new_ones new_zeros ones_like rand_like randint_like
    randn_like zeros_like
""")
def _alike(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    model, kwargs = (args[0], kwargs) if args else (kwargs["input"], {k: v for k, v in kwargs.items() if k != "input"})
    if not recorder.tracker.is_on_device(model):  # it is the value to fill with
        return recorder.record(func, name, args, kwargs)
    is_uniform = name in ("full_like", "ones_like", "zeros_like") and not kwargs.get("requires_grad")
    if is_uniform and model.numel() > SMALL and recorder.note_state is None:
        return recorder.record(func, name, (model, *args[1:]), kwargs)
    made = recorder.call(func, _laid_out_like(recorder, model), *args[1:], **kwargs)
    if recorder.note_state is not None:
        recorder.note_state(made)
    return made


@_rule("is_contiguous stride storage_offset")
def _layout(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    form = recorder.tracker.value(args[0]).form
    with no_dispatch():
        twin = torch.empty(form.offset + form.span, device="meta").as_strided(form.shape, form.stride, form.offset)
        return func(twin, *args[1:], **kwargs)


@_rule("expand_as reshape_as view_as")
def _shaped_as(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    (other,) = (*args[1:], *kwargs.values())
    return recorder.call(getattr(Tensor, name[: -len("_as")]), args[0], other.shape)


@_rule("is_same_size")
def _is_same_size(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> bool:
    return args[0].shape == args[1].shape


@_rule("resize_as_")
def _resize_as(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    if recorder.tracker.is_on_device(args[0]) and args[0].shape != args[1].shape:
        raise refusal("`resize_as_` would resize a tensor on the IPU. Make a new one, as with `torch.zeros_like`.")
    return args[0] if args[0].shape == args[1].shape else args[0].resize_(args[1].shape)


@_rule("to type_as type")
def _to(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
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


@_rule("cpu pin_memory share_memory_")
def _nothing(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    return args[0]


@_rule("detach_ squeeze_ swapaxes_ swapdims_ t_ transpose_ unsqueeze_")
def _reshape_in_place(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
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


@_rule("data=")
def _set_data(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> None:
    tensor, values = args
    if (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
        raise refusal(
            f"The step assigns the shape {tuple(values.shape)} to the `.data` of a tensor of {tuple(tensor.shape)}, or"
            " another type. Assign the new tensor itself to the attribute or variable."
        )
    recorder.tracker.part_from_views(tensor)
    target = recorder.call(Tensor.data.__get__, tensor)  # type: ignore[attr-defined]
    recorder.call(Tensor.copy_, target, recorder.call(Tensor.detach, values))
    if values is not tensor and recorder.tracker.is_on_device(values):
        recorder.tracker.share(tensor, values)


# Gradients


@_rule("requires_grad_ requires_grad= _is_param=")
def _set_flag(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    result = func(*args, **kwargs)
    if type(args[0]) is StandIn:
        recorder.tracker.follow_flag(args[0])
    return result


@_rule("backward grad grad=")
def _gradient(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    if inspect.isfunction(func):  # torch's own Python leads to the engine
        if kwargs.get("is_grads_batched"):
            raise refusal("`is_grads_batched=True` has no form on an IPU. Call `autograd.grad` once for each.")
        return recorder.open(func, args, kwargs)
    keeper = recorder.autograd.keeper
    if recorder.tracker.is_weight(args[0]):
        return keeper.gradient_of(*args) if name == "grad" else keeper.set_gradient(*args)
    keeper.before_read()
    return func(*args, **kwargs)


class _OpaqueFunction:
    def __init__(self, call: str) -> None:
        self._call = call

    def name(self) -> str:
        return f"the gradient of {self._call}"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise refusal(
            f"`grad_fn.{name}` needs torch's own graph, which a step on the IPU has not. Use `register_hook`."
        )


@_rule("grad_fn")
def _gradient_function(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """A module's backward hooks hang on that of a custom function."""
    if type(args[0]) is not StandIn:
        return func(*args)
    value = recorder.tracker.value(args[0])
    if not value.form.requires_grad or is_leaf(value.node):
        return None
    return recorder.autograd.functions.get(value.node) or _OpaqueFunction(value.node.name)


@_rule("is_leaf")
def _is_leaf(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> bool:
    return _gradient_function(recorder, func, name, args, kwargs) is None if type(args[0]) is StandIn else func(*args)


@_rule("register_hook retain_grad")
def _hook(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    tensor = args[0]
    if type(tensor) is not StandIn or not tensor.requires_grad:
        return func(*args, **kwargs)
    autograd = recorder.autograd
    return autograd.retain_gradient(tensor) if name == "retain_grad" else autograd.register_hook(*args, **kwargs)


def for_each(recorder: "Recorder", name: str, args: Arguments, kwargs: Keywords) -> Optional[List[Tensor]]:
    """One of torch's ``_foreach_`` functions, tensor by tensor."""
    lists = [each for each in args if isinstance(each, (list, tuple))]
    results = []
    with recorder.functions:
        for index in range(len(lists[0])):
            first, *rest = (each[index] if isinstance(each, (list, tuple)) else each for each in args)
            if name.startswith("addc"):
                results.append(getattr(first, name)(*rest[:2], **{"value": rest[2]} if rest[2:] else kwargs))
            elif name.startswith(("maximum", "minimum")):
                bound = "min" if name.startswith("maximum") else "max"
                results.append((first.clamp_ if name.endswith("_") else first.clamp)(**{bound: rest[0]}))
            else:
                results.append(first ** rest[0] if name == "pow" else getattr(first, name)(*rest, **kwargs))
    return None if name.endswith("_") else results


# Random numbers come from the host, as on the CPU. Only dropout draws on the device.


@_rule("bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_")
def _draw_in_place(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    target = args[0]
    if recorder.uses_device(args[1:]):
        chances = recorder.call(Tensor.expand, args[1], target.shape)
        return recorder.call(Tensor.copy_, target, recorder.call(torch.bernoulli, chances, **kwargs))
    form = recorder.tracker.value(target).form
    blank = torch.empty_strided(form.shape, form.stride, dtype=form.dtype, device="cpu")
    return recorder.call(Tensor.copy_, target, func(blank, *args[1:], **kwargs))


@_in_torch("bernoulli")
def _bernoulli(input: Tensor, p: Any = None, *, generator: Any = None) -> Tensor:
    if p is not None:
        return torch.empty_like(input).bernoulli_(p, generator=generator)
    return (torch.rand(input.shape, generator=generator) < input).to(input.dtype)


@_in_torch("normal")
def _normal(mean: Any, std: Any = 1.0, *, generator: Any = None) -> Tensor:
    shape = torch.broadcast_shapes(*(each.shape for each in (mean, std) if isinstance(each, Tensor)))
    with torch.no_grad():
        return torch.randn(shape, generator=generator) * std + mean


@_in_torch("multinomial")
def _multinomial(input: Tensor, num_samples: int, replacement: bool = False, *, generator: Any = None) -> Any:
    if replacement and num_samples > 1:
        return NotImplemented
    races = input.detach().float() / torch.empty_like(input, dtype=torch.float).exponential_(generator=generator)
    return races.argmax(-1, keepdim=True) if num_samples == 1 else races.topk(num_samples).indices


@_rule("gumbel_softmax")
def _open(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    return recorder.open(func, args, kwargs)


@_rule("multi_head_attention_forward")
def _attention(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Its products and its softmax have different types under the 16-bit modes."""
    return (
        recorder.record(func, name, args, kwargs)
        if recorder.precision == "32-true"
        else recorder.open(func, args, kwargs)
    )


# Functions that look at values although their shapes are fixed, or follow from the host's values


@_in_torch("one_hot")
def _one_hot(input: Tensor, num_classes: int = -1) -> Any:
    return NotImplemented if num_classes < 0 else (input.unsqueeze(-1) == torch.arange(num_classes)).long()


@_in_torch("embedding")
def _embedding(
    input: Tensor, weight: Tensor, *args: Any, max_norm: Any = None, norm_type: float = 2, **rest: Any
) -> Any:
    if max_norm is None:
        return NotImplemented
    with torch.no_grad():
        is_used = torch.zeros(len(weight)).index_add(0, input.reshape(-1), torch.ones(input.numel())).unsqueeze(1) > 0
        norms = weight.norm(norm_type, 1, keepdim=True)
        weight.copy_(torch.where(is_used & (norms > max_norm), weight * (max_norm / (norms + 1e-7)), weight))
    return F.embedding(input, weight, **rest)


@_in_torch("masked_select")
def _masked_select(input: Tensor, mask: Tensor) -> Tensor:
    input, mask = torch.broadcast_tensors(input, mask) if input.shape != mask.shape else (input, mask)
    return input[mask]


@_in_torch("repeat_interleave")
def _repeat_interleave(input: Tensor, repeats: Any = None, dim: Any = None, *, output_size: Any = None) -> Any:
    if repeats is None:
        return NotImplemented
    input, dim = (input.reshape(-1), 0) if dim is None else (input, dim % input.dim())
    if isinstance(repeats, Tensor):
        return input.index_select(dim, torch.arange(input.shape[dim]).repeat_interleave(torch.tensor(repeats.tolist())))
    shape = [*input.shape[: dim + 1], repeats, *input.shape[dim + 1 :]]
    return input.unsqueeze(dim + 1).expand(shape).flatten(dim, dim + 1).contiguous()


@_rule("tensor_split")
def _tensor_split(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """torch reads a tensor of indices straight from its memory, where a rehearsal does not see it."""
    given = {**dict(zip(("input", "places", "dim"), args)), **kwargs}
    tensor, dim = given.pop("input"), given.pop("dim", 0)
    (places,) = given.values()
    places = recorder.read(places).tolist() if isinstance(places, Tensor) else places
    if not recorder.tracker.is_on_device(tensor):
        return tensor.tensor_split(places, dim)
    return recorder.record(Tensor.tensor_split, name, (tensor, places, dim), {})


@_in_torch("_sparse_mm spmm")
def _sparse_product(sparse: Tensor, dense: Tensor) -> Tensor:
    return sparse.to_dense() @ dense


@_rule("nll_loss")
def _picking_loss(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Under "16-true" their sum is float32, like any other. With class probabilities, torch's mean is a sum too."""
    reduction = kwargs.get("reduction") if recorder.precision == "16-true" else None
    is_old_way = kwargs.get("reduce") is not None or kwargs.get("size_average") is not None
    if is_old_way or not (reduction == "sum" or (reduction == "mean" and args[1].is_floating_point())):
        return recorder.record(func, name, args, kwargs)
    return recorder.call(getattr(torch, reduction), recorder.record(func, name, args, {**kwargs, "reduction": "none"}))


@_rule("cross_entropy")
def _cross_entropy(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """With label smoothing, torch counts the targets in a way that looks like a data-dependent shape."""
    if not kwargs.get("label_smoothing") or func is not F.cross_entropy:
        return _picking_loss(recorder, func, name, args, kwargs)
    given = bound(func, args, kwargs)
    scores, target, weight, smoothing = given["input"], given["target"], given["weight"], given["label_smoothing"]
    dim, reduction = min(1, scores.dim() - 1), given["reduction"]
    if given["reduce"] is not None or given["size_average"] is not None:  # the old way to say it
        reduction = "none" if given["reduce"] is False else "sum" if given["size_average"] is False else "mean"
    with recorder.functions:
        if target.is_floating_point():
            target = target * (1 - smoothing) + smoothing / scores.shape[dim]
            return F.cross_entropy(scores, target, weight, reduction=reduction)
        log_probabilities, is_counted = scores.log_softmax(dim), target != given["ignore_index"]
        sharp = F.nll_loss(log_probabilities, target, weight, ignore_index=given["ignore_index"], reduction="none")
        if weight is not None:
            log_probabilities = log_probabilities * weight.view(-1, *[1] * (scores.dim() - dim - 1))
        # If no target counts, the mean is NaN, and no gradient may come of that.
        losses = torch.where(is_counted, sharp.lerp(-log_probabilities.mean(dim), smoothing), 0.0)
        if reduction != "mean":
            return losses.sum() if reduction == "sum" else losses
        return losses.sum() / (is_counted if weight is None else weight[target * is_counted] * is_counted).sum()


# Running statistics


@_rule("batch_norm instance_norm")
def _norm(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Only a training program keeps a batch norm's statistics. Elsewhere their update is spelled out."""
    functional = getattr(F, name)
    if func is not functional:
        switch = "training" if name == "batch_norm" else "use_input_stats"
        order = ("input", "weight", "bias", "running_mean", "running_var", switch, "momentum", "eps")
        input, weight, bias, mean, variance, *settings = *args, *(kwargs[key] for key in order[len(args) :])
        return recorder.call(functional, input, mean, variance, weight, bias, *settings[:3])
    given = bound(func, args, kwargs)
    input, mean, variance = (given.pop(key) for key in ("input", "running_mean", "running_var"))
    is_kept = name == "batch_norm" and recorder.is_native and recorder.tracker.is_weight(mean)
    if is_kept or mean is None or not given.get("training", given.get("use_input_stats")):
        return recorder.record(func, name, (input, mean, variance), given)
    with recorder.functions, torch.no_grad():
        samples = input.float().transpose(0, 1)
        samples = samples.reshape(len(samples), 1 if name == "batch_norm" else len(input), -1)
        mean.lerp_(samples.mean((1, 2)).to(mean.dtype), given["momentum"])
        variance.lerp_(samples.var(2).mean(1).to(variance.dtype), given["momentum"])
    return recorder.record(func, name, (input, None, None), given)


@_rule("start_for_loop for_loop")
def _loop(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    raise refusal("A step must call this function as `poptorch.for_loop`. Import `poptorch`, and not the name itself.")
