"""Records the model's forward pass. Autograd has no say in it, as it has none in PopTorch."""

import os
import sys
from contextlib import contextmanager
from types import FrameType
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence, Set, Tuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from ..errors import Error
from ..execution import Placement
from .copies import Copies, Copy
from .dtypes import device_copy, stored_dtype
from .graph import Graph, Node, Value, leaves, replay, substitute
from .half import Widening
from .host_call import HostCall
from .recorder import Recorder, bound_arguments, storage_of, written_tensors
from .valueless import ValuelessTensor

aten = torch.ops.aten
_LIBRARY_FOLDERS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_NEEDS_VALUES = {"_local_scalar_dense", "equal", "allclose", "is_nonzero"}
_NLL = {"nll_loss_forward", "nll_loss2d_forward"}


@contextmanager
def plain_torch() -> Iterator[None]:
    """Steps outside every function and dispatch mode."""
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
        yield


class Interceptor(TorchDispatchMode):
    def __init__(self, handle: Callable[[OpOverload, Tuple[Any, ...], Dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its whole compiler for us

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._handle(op, args, kwargs or {})


class Tracer:
    """A tensor is on the device if the recorder knows it."""

    current: Optional["Tracer"] = None

    def __init__(self, training: bool, location_excludes: Sequence[str]) -> None:
        self.training = training
        self.placement: Optional[Placement] = Placement(0, -1, 0)
        self.creates_on_device = False  #: whether the factories that run now make device tensors
        self.hidden_from_autograd = False
        self._recorder = Recorder()
        self._widening = Widening()
        self._excludes = location_excludes
        self._copies = Copies()
        self._lost_flag: Set[Value] = set()  # torch would say that these require a gradient
        self._from_data: Set[int] = set()  # the identities of what `.data` returned

    @property
    def graph(self) -> Graph:
        return self._recorder.graph

    def owns(self, tensor: Tensor) -> bool:
        return self._recorder.knows(tensor)

    def add_input(self, host: Tensor) -> Tensor:
        tensor = device_copy(host)
        self.graph.inputs.append(self._recorder.declare(tensor))
        self._copies.track(self.graph.inputs[-1])
        return tensor

    def add_weight(self, name: str, host: Tensor) -> Tensor:
        tensor = device_copy(host)
        if isinstance(host, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, host.requires_grad)
        if host.is_floating_point():
            self.graph.weights[name] = self._recorder.declare(tensor)
            self._copies.track(self.graph.weights[name])
        else:
            self.graph.origins[self._recorder.value_of(tensor)] = self.location()
        return tensor

    def add_constant(self, host: Tensor) -> Tensor:
        with plain_torch():
            tensor = device_copy(host)
            self.graph.origins[self._recorder.value_of(tensor)] = self.location()
        return tensor

    def finish(self, outputs: List[Tensor]) -> None:
        """Ends the graph. Only here does a write through a detached weight or input reach it."""
        self._copies.read(map(self._recorder.value_of, outputs), "")
        copies, self._copies = self._copies, Copies()
        self.placement = next((node.placement for node in reversed(self.graph.nodes) if node.placement), None)
        overwritten = {storage_of(copy.source) for copy in copies.written_back}
        with self.recording(), torch.no_grad():
            outputs = [tensor.clone() if storage_of(tensor) in overwritten else tensor for tensor in outputs]
            for copy in reversed(copies.written_back):
                copy.source.copy_(copy.tensor.reshape(copy.source.shape))
                self.graph.nodes[-1].location = copy.location
        copies.drop_needless(self.graph.nodes)
        self.graph.outputs = [self._recorder.value_of(tensor) for tensor in outputs]

    def detach(self, tensor: Tensor) -> Tensor:
        return self._copy(tensor.detach(), writes_back=True)

    def _copy(self, source: Tensor, writes_back: bool) -> Tensor:
        tensor = source.clone()
        self._copies.add(Copy(source, tensor, self.graph.nodes[-1], writes_back))
        return tensor

    def data(self, tensor: Tensor) -> Tensor:
        """PopTorch sees no operator in ``.data``, so it is the same value under another name, gradient and all."""
        self.hidden_from_autograd = True
        with plain_torch():
            alias = self._record(aten.alias.default, (tensor,), {}, lambda *_: tensor.data)
        self._from_data.add(id(alias))
        return alias

    def without_flag(self, result: Tensor, operands: List[Tensor]) -> Tensor:
        """A new tensor whose ``requires_grad`` is off. The gradient comes from the graph, so it flows all the same."""
        if result._base is not None or any(result is operand for operand in operands):
            result = self._copy(result, writes_back=False)
        if result.requires_grad:
            self._lost_flag.add(self._recorder.value_of(result))
            with plain_torch():
                result.detach_()
        return result

    def has_gradient_in_torch(self, tensor: Tensor) -> bool:
        return tensor.requires_grad or self._recorder.value_of(tensor) in self._lost_flag

    def end_subgraph(self, results: List[Tensor]) -> List[Tensor]:
        self.graph.from_subgraphs += map(self._recorder.value_of, results)
        return results

    def mark_loss(self, tensor: Tensor, name: str) -> Tensor:
        marked = tensor.clone()
        self.graph.nodes[-1].loss = name
        return marked

    def record_loss(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """For a loss function that PopTorch has a handler of its own for."""
        start = len(self.graph.nodes)
        result = compute()
        for node in self.graph.nodes[start:]:
            node.lowered_whole = True
        return self.mark_loss(result, name)

    def call_host(self, call: HostCall, tensors: Sequence[Tensor]) -> Tuple[Tensor, ...]:
        with plain_torch(), torch.no_grad():
            results = self._record(call, tuple(tensors), {}, lambda op, args, kwargs: call.while_compiling(*args))
            differentiable = call.backward is not None and tensors[0].requires_grad
        # Keeps `requires_grad` true to torch, at the price of a node that has no gradient of its own.
        return tuple(each.requires_grad_().clone() for each in results) if differentiable else results

    def repeat(self, nodes: List[Node], replacements: Sequence[Tuple[Tensor, Tensor]], results: List[Tensor]) -> Any:
        """Records ``nodes`` again, with other tensors in place of some, and returns what then replaces ``results``."""
        tensors = dict(self._recorder.tensors)
        tensors.update({self._recorder.value_of(old): new for old, new in replacements})
        for node in nodes:
            replay(node, tensors, self._run_again)
        return [tensors[self._recorder.value_of(tensor)] for tensor in results]

    def _run_again(self, op: Callable, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> Any:
        if isinstance(op, HostCall):
            return self.call_host(op, args)
        with plain_torch():
            return self._record(op, args, kwargs, self._widening)

    def location(self) -> str:
        """The innermost line of the user's own code."""
        frame: Optional[FrameType] = sys._getframe()
        while frame is not None:
            file = frame.f_code.co_filename
            if not file.startswith(_LIBRARY_FOLDERS) and not any(part in file for part in self._excludes):
                return f"{file}:{frame.f_lineno}"
            frame = frame.f_back
        return ""

    def error(self, message: str) -> Error:
        return Error(message, location=self.location())

    def no_values(self, what: str) -> Error:
        return self.error(
            f"{what} needs the values of an IPU tensor, and it has none while the model is traced: aten::item is only"
            " supported outside `forward`. Keep to tensor operations, such as `torch.where`, or return the tensor."
        )

    @contextmanager
    def recording(self) -> Iterator[None]:
        Tracer.current = self
        try:
            with Interceptor(self._dispatch):
                yield
        finally:
            Tracer.current = None

    def discard_values(self) -> None:
        for tensor in self._recorder.tensors.values():
            tensor.__class__ = ValuelessTensor

    def _dispatch(self, op: OpOverload, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> Any:
        tensors = list(leaves((args, kwargs), Tensor))
        on_device = any(map(self.owns, tensors))
        name = op.__name__.split(".")[0]
        if not on_device and (not self.creates_on_device or name in _NEEDS_VALUES):
            return op(*args, **kwargs)
        self._refuse(op, name, bound_arguments(op, args, kwargs))
        if name == "lift_fresh":
            return self.add_constant(args[0])
        if op is not aten.view.dtype:
            args, kwargs = substitute((args, kwargs), torch.dtype, stored_dtype)
        args, kwargs = substitute((args, kwargs), Tensor, lambda t: t if self.owns(t) else self.add_constant(t))
        kwargs.pop("generator", None)  # the device has only its own
        if name != "native_batch_norm" and any(t.dtype == torch.half for t in written_tensors(op, args, kwargs)):
            args = tuple(map(self._as_half, args))  # an in-place operator computes in its destination's type
        result = self._record(op, args, kwargs, self._widening)
        if name in _NLL:
            self.graph.nodes[-1].loss = "nll_loss"
        return result

    def _as_half(self, operand: Any) -> Any:
        if not (isinstance(operand, Tensor) and operand.dtype == torch.float):
            return operand
        return self._record(aten._to_copy.default, (operand,), {"dtype": torch.half}, self._widening)

    def _record(self, op: Callable, args: Tuple[Any, ...], kwargs: Dict[str, Any], run: Callable) -> Any:
        result = self._recorder.record(op, args, kwargs, run)
        node = self.graph.nodes[-1]
        node.location, node.placement = self.location(), self.placement
        written = [self._recorder.tensors[value] for value in node.writes]
        through_data = any(id(each) in self._from_data or id(each._base) in self._from_data for each in written)
        node.hidden_from_autograd = self.hidden_from_autograd or through_data
        if not node.reads_only_shapes:
            self._follow_values(node)
        return result

    def _follow_values(self, node: Node) -> None:
        reads = node.reads
        self._copies.read(reads, node.location)
        if not node.reshapes_in_place:
            for value in node.writes:
                self._copies.write(value, node.location)
        if not (node.hidden_from_autograd or node.name == "detach" or self._lost_flag.isdisjoint(reads)):
            made = (*node.results, *node.writes)
            self._lost_flag.update(value for value in made if self._recorder.tensors[value].is_floating_point())

    def _refuse(self, op: OpOverload, name: str, given: Dict[str, Any]) -> None:
        if name in _NEEDS_VALUES:
            raise self.no_values("This line")
        if torch.Tag.dynamic_output_shape in op.tags and not _has_static_shape(name, given):
            raise self.error(
                f"The shape of the result of aten::{name} depends on the data, and an IPU program has fixed shapes."
                " Keep every element, and mask the unwanted ones with `torch.where`."
            )
        if name in _NLL and given.get("weight") is not None:
            raise self.error(
                'Parameter "weight" of the NLL and cross-entropy losses is not supported. Use `reduction="none"` and'
                " weigh the result yourself."
            )
        if name == "embedding" and (given.get("sparse") or given.get("scale_grad_by_freq")):
            raise self.error("Unsupported aten::embedding operation: set `sparse` and `scale_grad_by_freq` to False.")
        if name == "addmm" and len({tensor.dtype for tensor in leaves(given, Tensor)}) > 1:
            raise self.error(
                "The operands of a linear layer with a bias must have the same dtype, but float16 and float32 meet"
                " here. Cast the weight and the bias to the input's dtype."
            )


def _has_static_shape(name: str, given: Dict[str, Any]) -> bool:
    if name == "index":
        return all(index.dtype not in (torch.bool, torch.uint8) for index in leaves(given["indices"], Tensor))
    return bool(given.get("minlength") or given.get("output_size"))
