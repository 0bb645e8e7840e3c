"""Differentiates the forward graph, and spells out its float16 arithmetic.

As in PopART, gradients come from the recorded operators alone. So ``no_grad`` blocks, custom backward functions and
gradient hooks of the model's Python have no effect.
"""

from functools import partial
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Set, Tuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from ..errors import Error, not_emulated, warn_of_difference
from .dtypes import device_copy
from .graph import Graph, Node, Value, replay
from .half import Widening, mean_in_half
from .host_call import HostCall, is_host_call
from .masked_gradients import MASKS, WithMaskedGradient
from .recorder import Recorder, call, storage_of
from .tracer import Interceptor, plain_torch

_MEANS = (torch.ops.aten.mean.default, torch.ops.aten.mean.dim)


class Lowered(NamedTuple):
    """In training, the graph's last input is the loss scale, and its last outputs are the gradients of ``trained``."""

    graph: Graph
    trained: List[str]
    has_half_gradient: bool


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lowering: "_Lowering", host_call: HostCall, *tensors: Tensor) -> Tuple[Tensor, ...]:
        ctx.lowering, ctx.host_call = lowering, host_call
        ctx.save_for_backward(*tensors)
        return lowering.call_host(host_call, tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tuple[Optional[Tensor], ...]:
        forward, count = ctx.host_call, len(ctx.saved_tensors)

        def with_flat_arguments(function: Any) -> Any:
            return function and (lambda *tensors: function(tensors[:count], tensors[count:]))

        backward = HostCall(with_flat_arguments(forward.backward), None, with_flat_arguments(forward.rehearse_backward))
        return (None, None, *ctx.lowering.call_host(backward, (*ctx.saved_tensors, *gradients)))


class _Lowering:
    def __init__(self, training: bool, stochastic_rounding: bool) -> None:
        self.recorder = Recorder()
        self._training = training
        self.widening = Widening(partial(self.recorder.record, run=call), stochastic_rounding)
        self._saved: Dict[int, List[List[Tensor]]] = {}
        self._warned: Set[str] = set()

    def dispatch(self, op: Any, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> Any:
        if op is torch.ops.aten._local_scalar_dense.default:
            raise not_emulated("this model's backward pass", "torch's formula for it reads a tensor's values")
        return self.widening(op, args, kwargs)

    def call_host(self, host_call: HostCall, tensors: Sequence[Tensor]) -> Any:
        with plain_torch(), torch.no_grad():
            return self.recorder.record(host_call, tuple(tensors), {}, lambda *_: host_call.while_compiling(*tensors))

    def save(self, tensor: Tensor) -> List[Tensor]:
        box = [tensor]
        self._saved.setdefault(storage_of(tensor), []).append(box)
        return box

    def end_forward_pass(self) -> None:
        """From now on autograd frees each saved tensor once it has used it."""
        self._saved.clear()

    def run(self, node: Node, tensors: Dict[Value, Tensor]) -> None:
        if not node.is_batch_norm:
            self._preserve_saved([tensors[value] for value in node.writes])
        changes_parameter = any(_is_parameter(tensors[value]) for value in node.writes)
        with torch.set_grad_enabled(self._training and not changes_parameter):
            replay(node, tensors, self._call)
        if node.hidden_from_autograd:
            changed = [] if changes_parameter else [_base(tensors[value]) for value in node.writes]
            for tensor in filter(lambda each: each.requires_grad, (*map(tensors.__getitem__, node.results), *changed)):
                tensor.register_hook(lambda gradient: self._warn_of_hidden_gradient(node.location))

    def _call(self, op: Callable, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> Any:
        if "out" in kwargs and isinstance(op, OpOverload):  # autograd refuses this form, and PopART does not
            plain = {key: value for key, value in kwargs.items() if key != "out"}
            return kwargs["out"].copy_(op.overloadpacket(*args, **plain))
        if op in _MEANS and args[0].dtype == torch.half and args[0].numel() and not kwargs.get("dtype"):
            return mean_in_half(*args)
        if op in MASKS and self._training and not kwargs:
            return WithMaskedGradient.apply(op, *args)
        if not isinstance(op, HostCall):
            return op(*args, **kwargs)
        return _Differentiable.apply(self, op, *args) if op.backward else self.call_host(op, args)

    def _preserve_saved(self, overwritten: List[Tensor]) -> None:
        # PopART has no in-place operators to trip over: the backward pass sees the values from before.
        for tensor in overwritten:
            for box in self._saved.pop(storage_of(tensor), ()):
                box[0] = box[0].detach().clone()

    def _warn_of_hidden_gradient(self, location: str) -> None:
        if not self._warned:
            self._warned.add(location)
            warn_of_difference(
                location,
                "differentiates this line although it uses `.data`, or is in a `torch.no_grad()` block or a custom"
                " `autograd.Function`, whose own backward never runs",
                "Use `.detach()` to stop a gradient.",
            )


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _is_parameter(tensor: Tensor) -> bool:
    base = _base(tensor)
    return base.is_leaf and base.requires_grad


def lower(
    forward: Graph,
    inputs: Sequence[Tensor],
    weights: Dict[str, Tensor],
    loss: Optional[Node],
    stochastic_rounding: bool,
) -> Lowered:
    """Runs ``forward`` on the examples, and records it together with the backward pass of ``loss``."""
    lowering = _Lowering(loss is not None, stochastic_rounding)
    recorder, graph = lowering.recorder, lowering.recorder.graph
    tensors = {value: device_copy(tensor) for value, tensor in zip(forward.inputs, inputs)}
    graph.inputs = [recorder.declare(tensors[value]) for value in forward.inputs]
    trainable = {}
    for name, value in forward.weights.items():
        tensors[value] = recorder.example_of(weights[name])
        graph.weights[name] = recorder.declare(tensors[value])
        if loss is not None and weights[name].requires_grad:
            trainable[name] = tensors[value].requires_grad_()
    for value, constant in forward.constants.items():
        tensors[value] = constant.clone()
        recorder.value_of(tensors[value])
    loss_scale = torch.ones(())

    gradients: Dict[str, Tensor] = {}
    with Interceptor(lowering.dispatch), torch.autograd.graph.saved_tensors_hooks(lowering.save, lambda box: box[0]):
        for node, spent in zip(forward.nodes, forward.spent_values()):
            lowering.run(node, tensors)
            if node is loss:
                with torch.enable_grad():
                    objective = tensors[node.results[0]].clone()  # later nodes may overwrite the marker's result
            for value in spent:
                del tensors[value]
        lowering.end_forward_pass()
        forward_length = len(graph.nodes)
        if loss is not None:
            graph.inputs.append(recorder.declare(loss_scale))
            gradients = _differentiate(objective, loss_scale, trainable, loss.location)

    backward = [value for node in graph.nodes[forward_length:] for value in node.results]
    scaled = {value for node in graph.dependents(graph.inputs[-1:]) for value in node.results}
    has_half_gradient = any(value.dtype == torch.half for value in scaled.intersection(backward))
    results = [*(tensors[value] for value in forward.outputs), *gradients.values()]
    graph.outputs = [recorder.value_of(tensor) for tensor in results]
    graph.prune(keep=is_host_call)
    lowering.widening.forget()
    return Lowered(graph, list(gradients), has_half_gradient)


def _differentiate(objective: Tensor, scale: Tensor, trainable: Dict[str, Tensor], location: str) -> Dict[str, Tensor]:
    if objective.numel() != 1:
        raise Error(
            f"The loss must be a scalar, but it has the shape {tuple(objective.shape)}. Reduce it with"
            ' `reduction="mean"` or `"sum"`.',
            location=location,
        )
    if not objective.requires_grad:
        raise Error("The loss depends on no parameter that requires a gradient: nothing to train.", location=location)
    seed = scale.to(objective.dtype).view(objective.shape)
    found = torch.autograd.grad(objective, list(trainable.values()), seed, allow_unused=True)
    return {name: gradient for name, gradient in zip(trainable, found) if gradient is not None}
