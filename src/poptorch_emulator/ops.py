"""PopTorch's own operations. Inside an executor they are recorded; on the CPU they do what PopTorch's do there."""

from typing import Any, Callable, List, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor

from .blocks import BeginBlock, Block, BlockFunction, LegacyBeginBlockFn, removeBlocks
from .device.graph import as_list
from .device.host_call import SUM_OF_REPLICAS, HostCall
from .device.losses import IDENTITY_LOSS
from .device.tracer import Tracer
from .errors import createPoptorchError, not_emulated
from .hints import (
    MultiConv,
    NameScope,
    nop,
    operator,
    recomputationCheckpoint,
    require_tensor,
    serializedMatMul,
    set_available_memory,
    set_overlap_for_input,
    set_overlap_for_output,
)

__all__ = [
    "CPU", "BeginBlock", "Block", "BlockFunction", "LegacyBeginBlockFn", "MultiConv", "NameScope", "cond",
    "ctc_beam_search_decoder", "custom_op", "dynamic_slice", "dynamic_update", "for_loop", "fps", "identity_loss",
    "ipu_print_tensor", "isRunningOnIpu", "nearest", "nop", "recomputationCheckpoint", "removeBlocks",
    "serializedMatMul", "set_available_memory", "set_overlap_for_input", "set_overlap_for_output",
]  # fmt: skip


def isRunningOnIpu() -> bool:
    return Tracer.current is not None


@operator
def identity_loss(x: Tensor, reduction: str) -> Tensor:
    assert reduction in ("sum", "mean", "none"), (
        f'Unsupported reduction type {reduction!r}: use "sum", "mean" or "none"'
    )
    reduced = x if reduction == "none" else getattr(x, reduction)()
    tracer = Tracer.current
    if tracer is None or not tracer.owns(x):
        return reduced.clone()
    return tracer.mark_loss(reduced, IDENTITY_LOSS, reduces=reduction != "none")


def _inference_tracer(what: str) -> Optional[Tracer]:
    tracer = Tracer.current
    if tracer is not None and tracer.training:
        raise tracer.error(f"poptorch.{what} is only supported in inference: PopART cannot differentiate it.")
    return tracer


def _require_list(function: str, tensors: Any) -> None:
    if not (isinstance(tensors, list) and all(isinstance(tensor, Tensor) for tensor in tensors)):
        raise ValueError(f"poptorch.{function} expects its inputs to be a list of tensors, not {type(tensors)}.")


@operator
def for_loop(count: int, body: Callable[..., Any], inputs: List[Tensor]) -> List[Tensor]:
    """On the CPU the body runs once, whatever ``count`` is, as in PopTorch."""
    _require_list("for_loop", inputs)
    tracer = _inference_tracer("for_loop")
    carried = [tensor.clone() for tensor in inputs]
    if tracer is None:
        return as_list(body(*carried))
    start = len(tracer.graph.nodes)
    with tracer.keeping_operands():
        first_results = results = as_list(body(*carried))
        if [tensor.shape for tensor in results] != [tensor.shape for tensor in inputs]:
            raise tracer.error("The body of poptorch.for_loop must return tensors shaped like its inputs.")
        nodes = tracer.graph.nodes[start:]
        for _ in range(count - 1):
            results = tracer.repeat(nodes, list(zip(carried, results)), first_results)
    return tracer.end_subgraph(results if count > 0 else list(inputs))


def cond(
    condition: Tensor,
    then_body: Callable[..., Any],
    then_inps: List[Tensor],
    else_body: Callable[..., Any],
    else_inps: List[Tensor],
) -> List[Tensor]:
    _require_list("cond", then_inps)
    _require_list("cond", else_inps)
    tracer = _inference_tracer("cond")
    if tracer is None:
        return as_list(then_body(*then_inps) if condition else else_body(*else_inps))
    chosen = as_list(then_body(*map(torch.clone, then_inps)))
    otherwise = as_list(else_body(*map(torch.clone, else_inps)))
    if [tensor.shape for tensor in chosen] != [tensor.shape for tensor in otherwise]:
        raise tracer.error("Both branches of poptorch.cond must return tensors of the same number and shapes.")
    return tracer.end_subgraph([torch.where(condition.reshape(()).bool(), *pair) for pair in zip(chosen, otherwise)])


def _positions(function: str, tensor: Tensor, start: Tensor, size: int, step: int = 1) -> Tensor:
    require_tensor(function, tensor)
    require_tensor(function, start)
    if not (isinstance(size, int) and isinstance(step, int)):
        raise createPoptorchError(f"The size and step of {function} must be integers, not {size!r} and {step!r}.")
    return start.reshape(()).long() + torch.arange(0, size, step, device=tensor.device)


@operator
def dynamic_slice(tensor: Tensor, dim: int, start: Tensor, size: int, step: int) -> Tensor:
    positions = _positions("dynamic_slice", tensor, start, size, step)
    if Tracer.current is not None and tensor.shape[dim] % size:
        raise createPoptorchError(
            f"The slice's size, {size}, must be a factor of its dimension's, {tensor.shape[dim]}."
        )
    return torch.index_select(tensor, dim, positions)


@operator
def dynamic_update(input: Tensor, src: Tensor, dim: int, start: Tensor, size: int) -> Tensor:
    positions = _positions("dynamic_update", input, start, size)
    if (input.dim(), input.dtype) != (require_tensor("dynamic_update", src).dim(), src.dtype):
        raise createPoptorchError(
            f"input and src must have the same dimensionality and dtype, but have {input.dim()} and {src.dim()}"
            f" dimensions, of {input.dtype} and {src.dtype}."
        )
    shape = [-1 if axis == dim % input.dim() else 1 for axis in range(input.dim())]
    return input.scatter(dim, positions.view(shape).expand_as(src), src)


@operator
def ipu_print_tensor(
    tensor: Tensor,
    title: str = "",
    print_gradient: bool = True,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 80,
    digits: int = 4,
    float_format: str = "auto",
    separator: str = ", ",
    open_bracket: str = "(",
    close_bracket: str = ")",
) -> Tensor:
    require_tensor("ipu_print_tensor", tensor)
    style = {"auto": "g", "none": "g", "fixed": "f", "scientific": "e"}[float_format]
    if Tracer.current is None:
        return tensor.clone()

    def show(label: str, values: Tensor) -> Tuple[Tensor]:
        text = np.array2string(
            values.numpy(),
            max_line_width=max_line_width,
            separator=separator,
            threshold=summarise_threshold,
            edgeitems=edge_items,
            formatter={"float_kind": lambda number: format(number, f".{digits}{style}")},
        )
        print(f"{label}: {text.translate({ord('['): open_bracket, ord(']'): close_bracket})}")
        return (values.clone(),)

    def pass_on(inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tuple[Tensor]:
        return (gradients[0].clone(),)

    call = HostCall(
        forward=lambda values: show(title, values),
        backward=(lambda _, gradients: show(f"{title}_gradient", gradients[0])) if print_gradient else pass_on,
        rehearse=lambda values: (values.clone(),),
        rehearse_backward=pass_on,
    )
    return Tracer.current.call_host(call, [tensor])[0]


class CPU:
    """Runs a callable on the host in the middle of an inference program, at every call."""

    def __init__(self, layer_to_call: Callable, ID: str) -> None:
        if isinstance(layer_to_call, torch.nn.Module):
            layer_to_call.requires_grad_(False)
        self._layer_to_call = layer_to_call

    def __call__(self, *inputs: Tensor) -> Any:
        tracer = _inference_tracer("CPU")
        if tracer is None:
            return self._layer_to_call(*inputs)
        traced: List[Any] = []

        def rehearse(*tensors: Tensor) -> Tuple[Tensor, ...]:
            if not traced:
                traced.append(self._layer_to_call(*map(torch.zeros_like, tensors)))
            return tuple(map(torch.zeros_like, as_list(traced[0])))

        def run(*tensors: Tensor) -> Tuple[Tensor, ...]:
            return tuple(map(torch.clone, as_list(self._layer_to_call(*map(torch.clone, tensors)))))

        results = tracer.call_host(HostCall(run, rehearse=rehearse), inputs)
        return results[0] if isinstance(traced[0], Tensor) else list(results)

    def execute(self) -> None:
        raise not_emulated("CPU.execute", "it is the callback of PopTorch's compiled core")

    def registerPersistentData(self) -> None:
        raise not_emulated("CPU.registerPersistentData", "it is a callback of PopTorch's compiled core")


def custom_op(
    inputs: Any, name: str, domain: str, domain_version: int, example_outputs: Any, attributes: Any = None
) -> List[Tensor]:
    tracer = Tracer.current
    if (name, domain, domain_version) != ("ReplicatedAllReduce", "ai.graphcore", 1) or attributes or tracer is None:
        raise not_emulated(f"the custom operation {domain}::{name}", "its code is a PopART library")
    if tracer.training:
        raise not_emulated("ReplicatedAllReduce in a training model", "PopART reduces the gradients itself there")
    return list(tracer.call_host(SUM_OF_REPLICAS, inputs[:1]))


def ctc_beam_search_decoder(probs: Any, lengths: Any, blank: int = 0, beam_width: int = 100, top_paths: int = 1) -> Any:
    raise not_emulated("ctc_beam_search_decoder", "it has only a Poplar kernel")


def fps(src: Any, ptr: Any, ratio: float = 0.5, random_start: bool = False) -> Tensor:
    raise not_emulated("fps", "it has only a Poplar kernel")


def nearest(x: Any, y: Any, batch_x: Any = None, batch_y: Any = None) -> Tensor:
    raise not_emulated("nearest", "it has only a Poplar kernel")
