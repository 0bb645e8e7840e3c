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
from .dtypes import device_copy, stored_dtype
from .forms import Call, Verdict
from .graph import Graph, Node, Outputs, Value, leaves, replay, substitute
from .half import Widening
from .host_call import HostCall
from .operator_table import forms_of
from .recorder import Recorder, bound_arguments, written_tensors
from .valueless import ValuelessTensor

aten = torch.ops.aten
_LIBRARY_FOLDERS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_NEEDS_VALUES = {"_local_scalar_dense", "equal", "allclose", "is_nonzero"}
_VALUES_AND_INDICES = {"max", "median", "min", "sort", "topk"}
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
        if op.__name__.startswith("bitwise_") and not isinstance(args[-1], Tensor):
            op = op.overloadpacket.Scalar  # torch 2.0 names the overload for tensors, and then refuses the number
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
        self._widening = Widening(remembers=False)
        self._excludes = location_excludes
        self._from_host: Dict[int, Tensor] = {}  # the inputs and weights, by their identity
        self._kept: Optional[List[Tensor]] = None  # the operands so far, while they have to stay alive
        self._whole_calls = 0  # how many functions that PopTorch takes whole are under way
        self._lost_flag: Set[Value] = set()  # torch would say that these require a gradient

    @property
    def graph(self) -> Graph:
        return self._recorder.graph

    def owns(self, tensor: Tensor) -> bool:
        return self._recorder.knows(tensor)

    def add_input(self, host: Tensor) -> Tensor:
        tensor = device_copy(host)
        self.graph.inputs.append(self._recorder.declare(tensor))
        self._from_host[id(tensor)] = tensor
        return tensor

    def add_weight(self, name: str, host: Tensor) -> Tensor:
        tensor = self._recorder.example_of(host)
        if isinstance(host, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, host.requires_grad)
        if host.is_floating_point():
            self.graph.weights[name] = self._recorder.declare(tensor)
            self._from_host[id(tensor)] = tensor
        else:
            self.graph.origins[self._recorder.value_of(tensor)] = self.location()
        return tensor

    def add_constant(self, host: Tensor) -> Tensor:
        with plain_torch():
            tensor = device_copy(host)
            self.graph.origins[self._recorder.value_of(tensor)] = self.location()
        return tensor

    def finish(self, outputs: List[Tensor]) -> None:
        self.graph.outputs = [self._recorder.value_of(tensor) for tensor in outputs]

    def _alias(self, op: OpOverload, tensor: Tensor) -> Tensor:
        """The result has a version counter of its own, and no ``requires_grad``."""
        with plain_torch():
            return self._record(op, (tensor,), {}, lambda *_: tensor.data)

    def detach(self, tensor: Tensor) -> Tensor:
        return self._alias(aten.detach.default, tensor)

    def data(self, tensor: Tensor) -> Tensor:
        """PopTorch sees no operator in ``.data``, so it is the same value under another name, gradient and all."""
        self.hidden_from_autograd = True
        alias = self._alias(aten.alias.default, tensor)
        self.graph.same_tensors[self._recorder.value_of(alias)] = self._recorder.value_of(tensor)
        return alias

    def without_flag(self, result: Tensor, operands: List[Tensor]) -> Tensor:
        """A new tensor whose ``requires_grad`` is off. The gradient comes from the graph, so it flows all the same."""
        had_flag = result.requires_grad
        if result._base is not None or any(result is operand for operand in operands):
            result = self._alias(aten.alias.default, result)
        if had_flag:
            self._lost_flag.add(self._recorder.value_of(result))
            with plain_torch():
                result.detach_()
        return result

    def has_gradient_in_torch(self, tensor: Tensor) -> bool:
        return tensor.requires_grad or self._recorder.value_of(tensor) in self._lost_flag

    def end_subgraph(self, results: List[Tensor]) -> List[Tensor]:
        self.graph.from_subgraphs += map(self._recorder.value_of, results)
        return results

    def values_of(self, tensors: Sequence[Tensor]) -> List[Value]:
        return [self._recorder.value_of(tensor) for tensor in tensors if self.owns(tensor)]

    def mark_loss(self, tensor: Tensor, name: str, reduces: bool = True) -> Tensor:
        marked = tensor.clone()
        self.graph.nodes[-1].loss, self.graph.nodes[-1].is_reduced_loss = name, reduces
        return marked

    def record_whole(self, name: str, given: Dict[str, Any], compute: Callable[[], Any]) -> Any:
        """For a function that PopTorch meets before torch has decomposed it. The table goes by its name."""
        start = len(self.graph.nodes)
        self._whole_calls += 1
        try:
            result = compute()
        finally:
            self._whole_calls -= 1
        self.note_forms(Call(name, given, result), self.graph.nodes[start:])
        return result

    def note_forms(self, call: Call, nodes: List[Node]) -> None:
        with plain_torch():
            forms = forms_of(call)
        for form in forms:
            if form.verdict is Verdict.REFUSED:
                raise self.error(f"PopTorch {form.describe(call.name)}. {form.way_out}")
        for node in nodes:
            node.forms += [form.named(call.name) for form in forms]

    def note_outputs(self, *groups: Sequence[Tensor]) -> None:
        """These are the outputs of one operator, which the last node ends."""
        values = [list(map(self._recorder.value_of, group)) for group in groups]
        self.graph.several_outputs.append(Outputs(self.graph.nodes[-1], values))

    def call_host(self, call: HostCall, tensors: Sequence[Tensor]) -> Tuple[Tensor, ...]:
        with plain_torch(), torch.no_grad():
            results = self._record(call, tuple(tensors), {}, lambda op, args, kwargs: call.while_compiling(*args))
            differentiable = call.backward is not None and tensors[0].requires_grad
        # Keeps `requires_grad` true to torch, at the price of a node that has no gradient of its own.
        return tuple(each.requires_grad_().clone() for each in results) if differentiable else results

    @contextmanager
    def keeping_operands(self) -> Iterator[None]:
        """What is recorded within the block can be repeated within it."""
        outer, self._kept = self._kept, [] if self._kept is None else self._kept
        try:
            yield
        finally:
            self._kept = outer

    def repeat(self, nodes: List[Node], replacements: Sequence[Tuple[Tensor, Tensor]], results: List[Tensor]) -> Any:
        """Records ``nodes`` again, with other tensors in place of some, and returns what then replaces ``results``."""
        tensors = self._recorder.living_tensors()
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
        for tensor in self._recorder.living_tensors().values():
            tensor.__class__ = ValuelessTensor
        self._from_host.clear()

    def _dispatch(self, op: OpOverload, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> Any:
        tensors = leaves((args, kwargs), Tensor)
        on_device = any(map(self.owns, tensors))
        name = op.__name__.split(".")[0]
        if not on_device and (not self.creates_on_device or name in _NEEDS_VALUES):
            return op(*args, **kwargs)
        self._refuse(op, name, bound_arguments(op, args, kwargs))
        if name == "_reshape_alias":  # an IPU tensor has no strides to keep
            op, args = aten.view.default, args[:2]
        if name == "lift_fresh":
            return self.add_constant(args[0])
        if op is aten.fill_.Tensor and not self.creates_on_device:  # torch 2.0 hides `x[0] = y` from function modes
            source = self._dispatch(aten.expand.default, (args[1], list(args[0].shape)), {})
            return self._dispatch(aten.copy_.default, (args[0], source), {})
        if op is not aten.view.dtype:
            args, kwargs = substitute((args, kwargs), torch.dtype, stored_dtype)
        args, kwargs = substitute((args, kwargs), Tensor, lambda t: t if self.owns(t) else self.add_constant(t))
        kwargs.pop("generator", None)  # the device has only its own
        if name != "native_batch_norm" and any(t.dtype == torch.half for t in written_tensors(op, args, kwargs)):
            args = tuple(map(self._as_half, args))  # an in-place operator computes in its destination's type
        result = self._record(op, args, kwargs, self._widening)
        if name in _NLL:
            self.graph.nodes[-1].loss, self.graph.nodes[-1].is_reduced_loss = "nll_loss", True
        if name in _VALUES_AND_INDICES and isinstance(result, tuple):
            self.note_outputs(result[:1], result[1:])
        if not self._whole_calls:
            call = Call.of_operator(op, args, kwargs, result)
            call.from_host = self._from_host
            self.note_forms(call, self.graph.nodes[-1:])
        return result

    def _as_half(self, operand: Any) -> Any:
        if not (isinstance(operand, Tensor) and operand.dtype == torch.float):
            return operand
        return self._record(aten._to_copy.default, (operand,), {"dtype": torch.half}, self._widening)

    def _record(self, op: Callable, args: Tuple[Any, ...], kwargs: Dict[str, Any], run: Callable) -> Any:
        result = self._recorder.record(op, args, kwargs, run)
        node = self.graph.nodes[-1]
        node.location, node.placement = self.location(), self.placement
        written = written_tensors(op, args, kwargs) if node.writes else []
        node.hidden_from_autograd = self.hidden_from_autograd or any(map(self._is_through_data, written))
        if self._kept is not None:
            self._kept += leaves((args, kwargs), Tensor)
        self._follow_lost_flag(node)
        return result

    def _is_through_data(self, tensor: Tensor) -> bool:
        return self._recorder.value_of(tensor if tensor._base is None else tensor._base) in self.graph.same_tensors

    def _follow_lost_flag(self, node: Node) -> None:
        if not (node.hidden_from_autograd or node.name == "detach" or self._lost_flag.isdisjoint(node.operands)):
            made = (*node.results, *node.writes)
            self._lost_flag.update(value for value in made if value.dtype.is_floating_point)

    def _refuse(self, op: OpOverload, name: str, given: Dict[str, Any]) -> None:
        if name in _NEEDS_VALUES:
            raise self.no_values("This line")
        if torch.Tag.dynamic_output_shape in op.tags and not _has_static_shape(name, given):
            raise self.error(
                f"The shape of the result of aten::{name} depends on the data, and an IPU program has fixed shapes."
                " Keep every element, and mask the unwanted ones with `torch.where`."
            )


def _has_static_shape(name: str, given: Dict[str, Any]) -> bool:
    if name == "index":
        return all(index.dtype not in (torch.bool, torch.uint8) for index in leaves(given["indices"], Tensor))
    return bool(given.get("minlength") or given.get("output_size"))
