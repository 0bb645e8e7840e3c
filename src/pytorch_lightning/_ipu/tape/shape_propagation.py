"""Shape propagation: runs a new call once on the CPU, with example tensors.

That shows the forms of its results, which operands it changes or views, and whether it looks at values. Meta tensors
would not do, since many functions lack a form for them.
"""

from enum import Enum
from typing import Any, Callable, Dict, List, Optional, Set, Tuple, Union

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.calls import map_tensors, substitute, tensors_in, written_by
from ..base.private import DispatchMode, schema_of
from ..base.storages import storage_id
from .graph import Call, Kind, Limits, Operand, TensorMetadata, Value
from .widening import Widening, run_operator

#: These operators hand values to Python.
_READS = {"_local_scalar_dense", "allclose", "equal", "is_nonzero"}
#: Their shapes follow from values, but they lack the tag that says so.
_UNTAGGED = {"torchvision::nms"}
_INDEX_ALONG = {"gather", "index_add", "index_copy", "index_select", "scatter", "scatter_add", "scatter_reduce"}
#: A function with one of these in its name may draw its random numbers on the device.
_DROPS_OUT = ("dropout", "attention", "lstm", "gru", "rnn_", "rrelu")
_EXACT_ONLY_ON_HOST = (torch.double, torch.cfloat, torch.cdouble, torch.bfloat16)


class GraphBreak(Enum):
    """The reason why a torch call cannot be a node. The graph keeps it in the node's place."""

    NEEDS_HOST_VALUES = "its shapes follow from the values of host tensors"
    NEEDS_DEVICE_VALUES = "it looks at values that depend on the weights"
    DRAWS = "it draws random numbers"


class _Observer(DispatchMode):
    """Watches the operators of one call. It tells tensors apart by their storages."""

    def __init__(self, from_device: Set[int], from_host: Set[int]) -> None:
        """Takes the storages of the operands whose values only the device has, and of those that the host has."""
        super().__init__()
        self._from_device, self._from_host = from_device, from_host
        self._alive: List[Any] = []  # so that no storage takes another's identity
        self.graph_breaks: Set[GraphBreak] = set()
        self.written: Set[int] = set()
        self.limits: Dict[int, Limits] = {}  #: of each storage that is used as an index

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, schema_of(op).name[len("aten::") :]
        storages = set(map(storage_id, tensors_in((args, kwargs))))
        looked_at = set(map(storage_id, _looked_at(op, name, args, kwargs)))
        if not looked_at.isdisjoint(self._from_device):
            self.graph_breaks.add(GraphBreak.NEEDS_DEVICE_VALUES)
        elif not looked_at.isdisjoint(self._from_host):
            self.graph_breaks.add(GraphBreak.NEEDS_HOST_VALUES)
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.graph_breaks.add(GraphBreak.DRAWS)
        self.written.update(map(storage_id, written_by(op, args, kwargs)))
        result = run_operator(op, args, kwargs)
        self.limits.update({storage_id(index): limits for index, limits in _indices(name.rstrip("_"), args)})
        self._alive.append(result)
        if not (name.endswith("_like") or name.startswith("new_")):
            for origin in (self._from_device, self._from_host):
                if not storages.isdisjoint(origin):
                    origin.update(map(storage_id, tensors_in(result)))
        return result


def _looked_at(op: Any, name: str, args: Any, kwargs: Any) -> List[Tensor]:
    """Returns the operands whose values reach Python, or decide a shape."""
    if name == "index":
        return [index for index in tensors_in(args[1]) if index.dtype in (torch.bool, torch.uint8)]
    if name == "masked_select":
        return [args[1]]
    is_dynamic = torch.Tag.dynamic_output_shape in op.tags and name != "_ctc_loss" and not kwargs.get("output_size")
    return tensors_in(args) if is_dynamic or name in _READS or schema_of(op).name in _UNTAGGED else []


def _indices(name: str, args: Any) -> List[Tuple[Tensor, Limits]]:
    """Returns the operands that an operator uses as indices, each with the numbers that it may hold."""
    if name == "embedding":
        return [(args[1], Limits(range(len(args[0]))))]
    if name in ("nll_loss_forward", "nll_loss2d_forward"):
        return [(args[1], Limits(range(args[0].shape[min(1, args[0].dim() - 1)]), args[4]))]
    if name in _INDEX_ALONG and args[0].dim():
        return [(args[2], Limits(range(args[0].shape[args[1]])))]
    if name in ("index", "index_put") and all(each.dtype == torch.long for each in tensors_in(args[1])):
        return [(each, Limits(range(-size, size))) for each, size in zip(args[1], args[0].shape) if each is not None]
    return []


def _example(value: Value, given: Any) -> Any:
    """Returns an operand with the value's form. It holds ``given`` if that is known, and zeros otherwise."""
    if value.node.kind is Kind.NUMBER:
        return given
    form = value.form
    memory = torch.zeros(form.span, dtype=form.dtype, device="cpu")
    if given is not None and form.size:
        places = torch.arange(form.span).as_strided(form.shape, form.stride)
        memory[places] = given
    return memory.requires_grad_(form.requires_grad).clone().as_strided(form.shape, form.stride)


def propagate_shapes(
    node: Call, given: List[Any], read: Callable[[Value], Any], may_read_host: bool
) -> Union[Call, GraphBreak]:
    """Completes ``node`` and returns it, or returns the reason why the call cannot be a node.

    ``given`` has the operands that the host knows, and ``None`` for the others. ``read`` gives those if zeros do not
    do. With ``may_read_host``, the call's shapes may follow from the values of host tensors.
    """
    grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(True), torch.random.fork_rng(devices=[]):
        try:
            return _run_on_examples(node, given, given, grad_enabled, may_read_host)
        except Exception:  # zeros do not suit every function. With the real values it fails as on the CPU
            if all(each is not None for each in given):
                raise
        real = [read(value) if each is None else each for value, each in zip(node.operands, given)]
        return _run_on_examples(node, real, given, grad_enabled, may_read_host)


def _run_on_examples(
    node: Call, values: List[Any], given: List[Any], grad_enabled: bool, may_read_host: bool
) -> Union[Call, GraphBreak]:
    operands = [_example(value, each) for value, each in zip(node.operands, values)]
    for index, dtype in node.casts.items():
        operands[index] = operands[index].to(dtype)
    storages = [storage_id(each) if isinstance(each, Tensor) else None for each in operands]
    observer = _Observer(
        {storage for storage, each in zip(storages, given) if each is None and storage is not None},
        {storage for storage, each in zip(storages, given) if each is not None and storage is not None},
    )
    args, kwargs = substitute(node.arguments, Operand, lambda operand: operands[operand.index])
    try:
        with torch.set_grad_enabled(grad_enabled), observer:
            result = node.func(*args, **kwargs)
    except Exception:
        if GraphBreak.NEEDS_DEVICE_VALUES in observer.graph_breaks:
            return GraphBreak.NEEDS_DEVICE_VALUES
        raise
    node.writes = [index for index, storage in enumerate(storages) if storage in observer.written]
    if node.func is F.batch_norm and kwargs["training"]:  # its operator keeps quiet about the running statistics
        node.writes = [index for index, each in enumerate(operands) if each is args[1] or each is args[2]]
    if node.name == "native_batch_norm" and args[5]:
        node.writes = [index for index, each in enumerate(operands) if each is args[3] or each is args[4]]
    node.is_random = GraphBreak.DRAWS in observer.graph_breaks and _drops_out(node.name, args, kwargs)
    if GraphBreak.NEEDS_DEVICE_VALUES in observer.graph_breaks or not (node.writes or tensors_in(result)):
        return GraphBreak.NEEDS_DEVICE_VALUES
    if GraphBreak.NEEDS_HOST_VALUES in observer.graph_breaks and not may_read_host:
        return GraphBreak.NEEDS_HOST_VALUES
    if GraphBreak.DRAWS in observer.graph_breaks and not any(part in node.name for part in _DROPS_OUT):
        return GraphBreak.DRAWS
    if node.is_poptorchs:  # on the CPU a marker returns its operand itself, and autograd does not know the operation
        needs_gradient = grad_enabled and any(value.form.requires_grad for value in node.operands)
        result = map_tensors(
            result, lambda each: each.detach().clone().requires_grad_(needs_gradient and each.is_floating_point())
        )
    node.limits = {index: observer.limits[each] for index, each in enumerate(storages) if each in observer.limits}
    _note_results(node, result, operands, storages, grad_enabled)
    return node


def saved_by(node: Call) -> Set[Value]:
    """Returns the operands and the results of a node that torch would keep for the backward pass."""
    alive: List[Tensor] = []  # so that no storage takes another's identity
    with torch.enable_grad(), torch.random.fork_rng(devices=[]), Widening():
        operands = [_example(each, 1 if each.node.kind is Kind.NUMBER else None) for each in node.operands]
        with torch.autograd.graph.saved_tensors_hooks(alive.append, lambda _: Tensor()):
            results = node.in_float32().run(operands)
    saved = set(map(storage_id, alive))
    pairs = zip((*node.operands, *node.results), (*operands, *results))
    return {value for value, each in pairs if isinstance(each, Tensor) and storage_id(each) in saved}


def _drops_out(name: str, args: Any, kwargs: Any) -> bool:
    """Tells whether a call with a random operator really draws, which it does not with a dropout of zero."""
    if name == "scaled_dot_product_attention":  # its operator counts as random even without dropout
        return bool(kwargs.get("dropout_p", args[4] if len(args) > 4 else 0))
    return kwargs.get("dropout_p", True) != 0


def _note_results(
    node: Call, result: Any, operands: List[Any], storages: List[Optional[int]], grad_enabled: bool
) -> None:
    """Fills in the node's results, and how they relate to what the function has returned for the examples."""
    returned = tensors_in(result)
    identities = {id(operand): index for index, operand in enumerate(operands) if index not in node.casts}
    node.picks = [position for position, tensor in enumerate(returned) if id(tensor) not in identities]
    forms: List[TensorMetadata] = []
    for position in node.picks:
        tensor, offset = returned[position], 0
        if storage_id(tensor) in storages and storages.index(storage_id(tensor)) not in node.casts:
            source = node.sources[len(forms)] = storages.index(storage_id(tensor))
            offset = node.operands[source].form.offset + int(tensor.storage_offset())
        # A view that is taken under `no_grad` has the flag of its base, but no way back to it.
        forms.append(TensorMetadata.of(tensor, offset, tensor.requires_grad and grad_enabled))
    for index in node.writes:
        forms.append(node.operands[index].form._replace(requires_grad=operands[index].requires_grad))
    node.results = [Value(node, form) for form in forms]
    new_positions = iter(range(len(forms)))

    def marker(tensor: Tensor) -> Operand:
        if id(tensor) in identities:  # the call returns one of its operands
            return Operand(len(forms) + identities[id(tensor)])
        return Operand(next(new_positions))

    node.returns = map_tensors(result, marker)
    node.suits_host = any(value.form.dtype in _EXACT_ONLY_ON_HOST for value in (*node.operands, *node.results))
