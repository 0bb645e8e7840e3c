"""From a module and one micro-batch to an executable."""

import warnings
from collections import OrderedDict
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Tuple

import torch
from torch import Tensor, nn

from ..errors import Error, createPoptorchError
from ..structure import flattenTensorStructure, reconstructTensorStructure
from ..traffic import count, count_program
from . import checks, executable_cache, pool
from .executable import Executable
from .function_rules import FunctionRules
from .fused_rounding import fuse_rounding
from .gradient_flow import GradientFlow
from .graph import Graph, Value
from .half import saturate_writes
from .heap import note_freed
from .hyperparameters import Hyperparameters
from .losses import check_scalar_buffers, select_loss, warn_if_not_returned
from .lowering import lower
from .memory_reuse import reuse_memory
from .operators import apply_forms, warn_of_half_constants, warn_of_untraceable
from .other_threads import factories_forced_to_ipu
from .outputs import constant_outputs, warn_of_unbatched
from .running_statistics import follow_running_statistics
from .serialized_updates import sliced_weights
from .simplify import simplify
from .size import size_of
from .store_order import store_early
from .tracer import Tracer, plain_torch
from .valueless import IPU, ValuelessTensor
from .views import separate_views
from .wide_weights import keep_weights_wide

if TYPE_CHECKING:
    from ..options import Options

pre_compile_hooks: "OrderedDict[int, Callable[[], Any]]" = OrderedDict()
post_compile_hooks: "OrderedDict[int, Callable[[], Any]]" = OrderedDict()
_MAY_REBIND_BUFFERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class Compiled(NamedTuple):
    executable: Executable
    output_structure: Any  #: what ``forward`` returned; its streamed tensors are ``ValuelessTensor``
    ipus: int


def named_weights(model: nn.Module) -> Dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def is_streamed(tensor: Tensor) -> bool:
    return type(tensor) is ValuelessTensor


def compile_model(
    model: nn.Module,
    call: Tuple[Any, Any],
    options: "Options",
    hyperparameters: Optional[Hyperparameters],
    group_of: Dict[str, int],
) -> Compiled:
    """``call`` holds the positional and the named arguments of one micro-batch."""
    training, grad_enabled = hyperparameters is not None, torch.is_grad_enabled()
    weights, inputs = named_weights(model), flattenTensorStructure(call)
    _check_examples(weights, inputs)
    checks.check_model_size(weights, options)
    with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled), torch.random.fork_rng(devices=[]):
        graph, result, scalars = _trace(model, call, options, training)
        shapes = [tensor.shape for tensor in filter(is_streamed, flattenTensorStructure(result))]
        warn_of_untraceable(graph)
        graph.prune()
        warn_of_half_constants(graph)
        checks.check_buffer_updates(graph, {name for name, _ in model.named_buffers()}, options)
        checks.check_joined_gathers(graph)
        if not training:
            checks.check_write_order(graph)
        reserved = pool.ipus_to_reserve(checks.ipus_per_replica(graph) * options.replication_factor, options)
        trainable = [value for name, value in graph.weights.items() if training and weights[name].requires_grad]
        checks.check_pipeline(graph, options, training, trainable)
        sliced = sliced_weights(graph, trainable)
        count_program(lambda: size_of(graph))
        count("cache_hits", executable_cache.take_or_store(graph, options, reserved, hyperparameters))
        follow_running_statistics(graph, training)
        separate_views(graph)
        graph.prune()
        loss = select_loss(graph) if training else None
        flow = GradientFlow(graph, loss, trainable)
        apply_forms(graph, flow)
        flow.check_several_outputs()
        if loss is not None:
            check_scalar_buffers(graph, loss)
        is_stochastic = bool(options._Popart.options.get("enableStochasticRounding"))
        if not (training or is_stochastic):  # lowering runs the graph, and needs less memory in this order
            store_early(graph)
        lowered = lower(graph, inputs, weights, loss, is_stochastic)
        checks.check_loss_scaling(lowered.has_half_gradient, options, training)
        if loss is not None:
            warn_if_not_returned(graph, loss, scalars)
        constants = constant_outputs(graph)
        warn_of_unbatched(graph, {index: shapes[index] for index in constants}, inputs, options)
        simplify(lowered.graph)
        wide_weights = keep_weights_wide(lowered.graph, weights)
        gradient_count = 0 if options.anchored_tensors else len(lowered.trained)  # an anchor shows their type
        fuse_rounding(lowered.graph, gradient_count)
        saturate_writes(lowered.graph)
        reuse_memory(lowered.graph)
        note_freed(sum(value.size for value in graph.weights.values()))
        executable = Executable(lowered, constants, options, weights, wide_weights, hyperparameters, group_of, sliced)
        return Compiled(executable, result, reserved)


def _check_examples(weights: Dict[str, Tensor], inputs: List[Tensor]) -> None:
    for tensor in inputs:
        if tensor.numel() == 0:
            raise Error(f"Zero-sized tensors are unsupported, and an input has the shape {tuple(tensor.shape)}.")
    for name, tensor in weights.items():
        if tensor.dtype == torch.float64 or (tensor.is_floating_point() and not tensor.is_contiguous()):
            raise Error(
                f"PopTorch would misread the weight {name}, since it copies raw memory. Make it a contiguous float32 or"
                f" float16 tensor; it is {tensor.dtype} with the strides {tensor.stride()}."
            )


def _trace(model: nn.Module, call: Any, options: "Options", training: bool) -> Tuple[Graph, Any, List[Value]]:
    """Returns the graph, what ``forward`` returned, and the outputs that could be meant as a loss."""
    tracer = Tracer(training, options._source_location_excludes)
    with ExitStack() as stack:
        stack.callback(tracer.discard_values)
        stack.enter_context(factories_forced_to_ipu())
        check_bindings = stack.enter_context(_weights_on_device(model, tracer))
        args, kwargs = reconstructTensorStructure(call, [tracer.add_input(t) for t in flattenTensorStructure(call)])
        with tracer.recording(), FunctionRules(tracer), _tracing_scope(options):
            model.to(IPU)
            result = model(*args, **kwargs)
        check_bindings()
        returned = flattenTensorStructure(result)
        outputs = list(filter(tracer.owns, returned))
        if len(outputs) < len(returned):
            warnings.warn("Output expected to be on the IPU, but it is on the CPU: it stays constant.", stacklevel=2)
        tracer.finish(outputs)
        pairs = zip(tracer.graph.outputs, outputs)
        scalars = [value for value, tensor in pairs if tracer.has_gradient_in_torch(tensor) and tensor.numel() == 1]
        # The executor keeps the result, and autograd's history of it would hold a copy of every weight.
        with plain_torch():
            shells = [each.detach().as_subclass(ValuelessTensor) if tracer.owns(each) else each for each in returned]
    return tracer.graph, reconstructTensorStructure(result, shells), scalars


@contextmanager
def _tracing_scope(options: "Options") -> Iterator[None]:
    validates = torch.distributions.Distribution._validate_args
    torch.distributions.Distribution.set_default_validate_args(False)
    # A newer torch looks for the device's module in `torch.utils.checkpoint`, where PopTorch's does not.
    vars(torch)["ipu"] = ModuleType("torch.ipu")
    try:
        for hook in list(pre_compile_hooks.values()):
            hook()
        options._execution_strategy.onStartTracing()
        yield
    finally:
        options._execution_strategy.onEndTracing()
        vars(torch).pop("ipu", None)
        torch.distributions.Distribution.set_default_validate_args(validates)
        for hook in list(post_compile_hooks.values()):
            hook()


@contextmanager
def _weights_on_device(model: nn.Module, tracer: Tracer) -> Iterator[Callable[[], None]]:
    """Swaps parameters and buffers by identity, which keeps ties. Yields a check that none was rebound."""
    on_device = {id(host): tracer.add_weight(name, host) for name, host in named_weights(model).items()}
    slots = [
        (kind, f"{path}.{name}".lstrip("."), module, store, name, host)
        for path, module in model.named_modules()
        for kind, store in (("Buffer", module._buffers), ("Parameter", module._parameters))
        for name, host in store.items()
        if host is not None
    ]

    def check_bindings() -> None:
        for kind, path, module, store, name, host in slots:
            if store.get(name) is on_device[id(host)] or (kind == "Buffer" and isinstance(module, _MAY_REBIND_BUFFERS)):
                continue
            raise createPoptorchError(
                f"{kind} {path} is {'reassigned within' if name in store else 'removed from'} the model when calling"
                f" the forward method, and the device keeps it at one address. Use `self.{path}.copy_(...)`."
            )

    def bind(module: nn.Module, store: Dict[str, Any], name: str, tensor: Tensor) -> None:
        store[name] = tensor
        if isinstance(module, nn.RNNBase):  # it keeps a list of its weights, which `setattr` maintains
            setattr(module, name, tensor)

    try:
        for _, _, module, store, name, host in slots:
            bind(module, store, name, on_device[id(host)])
        yield check_bindings
    finally:
        for _, _, module, store, name, host in slots:
            bind(module, store, name, host)
