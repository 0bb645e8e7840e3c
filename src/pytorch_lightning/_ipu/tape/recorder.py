"""Runs a step's Python. Calls on the weights and what follows from them go onto the tape; all others run at once."""

import types
from contextlib import contextmanager, nullcontext
from typing import Any, Callable, ContextManager, Hashable, Iterator, List, Optional, Tuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..base.calls import SHARE_MEMORY_UNSEEN, Arguments, Keywords, function_name, map_tensors, substitute, tensors_in
from ..base.errors import Line, refusal, users_line
from ..base.modes import plain_torch, with_autograd, with_torch_functions
from ..base.private import (
    DispatchMode,
    OpOverload,
    count_dispatch_modes,
    dispatch_modes,
    function_modes,
    is_transformed,
    no_dispatch,
    unsafe_view,
    without_modes,
    without_subclasses,
)
from ..base.trust import trusted
from ..base.watches import beneath_users_modes, users_modes_alone
from . import numbers, precision, rules, subclass_dispatch, subclasses
from .autograd import Autograd
from .decoding import Decoding
from .graph import Call, Graph, Kind, Operand, Value
from .graph_breaks import run_off_the_tape, with_visible_calls
from .new_calls import NewCall, describe_function, make_node
from .numbers import Number
from .offloading import OFFLOADABLE, Offloader
from .shape_propagation import GraphBreak
from .stand_ins import METADATA, StandIn
from .tail import Tails
from .tracker import Tracker
from .tracking.weights import DeviceWeights
from .widening import run_and_tell

# Arguments of these types are part of a call's key as they are.
_PLAIN = {int, str, type(None), torch.dtype, type(Ellipsis), torch.device, torch.memory_format, torch.layout}
# torch has chosen these by the strides of a stand-in, which are not those of its values.
_FOR_ANY_LAYOUT = dict.fromkeys([torch.ops.aten.view.default, unsafe_view], torch.reshape)
# These change a mode of torch's, and compute nothing.
_SWITCHES = {"_set_grad_enabled", "set_autocast_cpu_enabled", "set_autocast_enabled"}
_UNWITNESSED = nullcontext()


class _FunctionMode(TorchFunctionMode):
    """Sees each torch function that a step calls, and hands the call to the recorder."""

    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self.recorder = recorder
        self._wrappers = recorder.tracker.wrappers
        self._users_classes = subclasses.UsersClasses()

    @trusted
    def __torch_function__(self, func: Callable, types: Any, args: Arguments = (), kwargs: Any = None) -> Any:
        """Makes or records one torch call. ``types`` is ``None`` once the user's subclasses have had their turn."""
        recorder, kwargs = self.recorder, kwargs or {}
        log = recorder.tracker.log
        if (self._wrappers or (types and self._users_classes[types])) and types is not None:
            log.forbid_replay("it uses a subclass of `Tensor`")
            return subclass_dispatch.dispatch(recorder, func, self._users_classes[types], args, kwargs)
        name, is_poptorchs = describe_function(func)
        with without_subclasses():
            if name in METADATA and name not in ("grad_fn", "is_leaf"):
                if log.witness is not None:
                    log.witness.note_question(name, args)
                return func(*args, **kwargs)
            if is_transformed():  # it hands us plain operators
                log.forbid_replay("it uses `torch.func`")
                return func(*args, **kwargs)
            is_on_device = is_poptorchs or recorder.uses_device(args) or recorder.uses_device(kwargs.values())
            if is_on_device:
                with _UNWITNESSED if log.witness is None else log.witness.tape_call(func, name, args, kwargs):
                    return recorder.on_device(func, name, args, kwargs)
        return recorder.on_host(func, name, args, kwargs)


class _OperatorMode(DispatchMode):
    """Sees what runs on the host, and the calls that bypass Python: TorchScript's, functorch's and some of torch's."""

    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self._recorder = recorder

    @trusted
    def __torch_dispatch__(self, op: Any, types: Any, args: Arguments = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        with without_modes():
            if recorder.uses_device((args, *kwargs.values()), counts_leaves=False):
                recorder.tracker.log.forbid_replay("TorchScript or other C++ computes with a weight")
                with with_autograd():
                    return recorder.on_operator(op, args, kwargs)
            if "pin_memory" in kwargs and torch.is_inference_mode_enabled():
                with torch.inference_mode(False):  # torch 2.0 cannot finish a new inference tensor that we hold
                    result, is_widened = run_and_tell(op, args, kwargs)
            else:
                result, is_widened = run_and_tell(op, args, kwargs)
        recorder.tracker.log.add_operator(op, args, kwargs, result, is_widened)
        return result


def _refuse_other_dispatch_modes() -> None:
    """Refuses a mode that would miss the device's operators. Those of checkpointing only save memory, and may stay."""
    for mode in dispatch_modes():
        if not isinstance(mode, DispatchMode) and type(mode).__module__ != "torch.utils.checkpoint":
            raise refusal(
                f"`{type(mode).__name__}` is a `TorchDispatchMode`, and would miss this call, since the IPU runs none"
                " of torch's operators. Enter it outside of the step, as in `on_train_start`, or use a"
                " `TorchFunctionMode`."
            )


@trusted
def active() -> Optional["Recorder"]:
    """Returns the recorder of the step that this thread is running, if there is one."""
    return next((mode.recorder for mode in function_modes() if isinstance(mode, _FunctionMode)), None)


def forbid_replay(reason: str) -> None:
    """Keeps the running step from being replayed.

    Code of ours calls this if it has done more for the step than a replay would do again.
    """
    recorder = active()
    if recorder is not None:
        recorder.tracker.log.forbid_replay(reason)


class Recorder:
    """Puts the torch calls of one stage's steps onto the tape.

    Each ``StepQueue`` makes one, and runs a step's Python within :meth:`recording`. A torch function then arrives at
    :meth:`on_host` if all of its tensors are the host's, and at :meth:`on_device` otherwise. The latter applies a rule
    from ``rules/``, or else goes to :meth:`record`, which finds or makes the node and returns stand-ins.
    """

    def __init__(self, weights: DeviceWeights, precision: str, graph: Optional[Graph] = None) -> None:
        """Makes a recorder whose steps match the nodes of ``graph``, if that is given from an earlier run."""
        self.tracker = Tracker(weights, graph or Graph())
        self.precision = precision
        self._weights = weights
        self.autograd = Autograd(self)
        self.tails = Tails(self.tracker)
        self.decoding = Decoding(self.tracker, precision)
        #: Where the step has branched on a tensor since its last call on the tape.
        self._decided_at: Optional[Line] = None
        #: Only evaluation has this. Its context leaves the tape, and gives a function that calls the device at once.
        self.rounds: Optional[Callable[[], ContextManager[Callable]]] = None
        self.trains = False  #: whether the running step is one of training
        self.is_native = False  #: whether PopART is going to train on the running step
        self.may_fuse_norms = True  #: whether PopART may then update the statistics of batch norms itself
        #: This is set while an optimizer runs. It gets each tensor that the optimizer makes in the likeness of another.
        self.note_state: Optional[Callable[[Tensor], None]] = None
        #: The mode that sees torch functions. A rule enters it to have its own torch calls recorded.
        self.functions: TorchFunctionMode = _FunctionMode(self)
        self._operators = _OperatorMode(self)
        self._offloader = Offloader(self.tracker, self.call, precision)
        #: Gets a module's own ``__call__``, the module and the arguments, and may replay the call.
        self.call_module: Optional[Callable] = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Records the torch calls that this thread makes within the block."""
        with self._operators, beneath_users_modes(self.functions):
            yield

    @staticmethod
    def paused() -> ContextManager:
        """Returns a context in which nothing is recorded.

        Our own work with the tracker needs it, unless a torch call has led to that work.
        """
        return without_modes()

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Records again within a paused recorder, so that our own work can call the user's Python."""
        with users_modes_alone(), with_torch_functions(), self.recording():
            yield

    def uses_device(self, items: Any, counts_leaves: bool = True) -> bool:
        """Tells whether any tensor in these nested lists is on the device, as ``Tracker.is_on_device`` defines it."""
        for item in items:
            if isinstance(item, Tensor):
                if self.tracker.is_on_device(item, counts_leaves):
                    return True
            elif isinstance(item, (list, tuple)) and self.uses_device(item, counts_leaves):
                return True
        return False

    def call(self, func: Callable, *args: Any, **kwargs: Any) -> Any:
        """Makes or records a torch call as if the step had made it."""
        return self.functions.__torch_function__(func, (), args, kwargs)

    def on_host(self, func: Callable, name: str, args: Arguments, kwargs: Keywords) -> Any:
        """Makes a torch call whose tensors are all the host's, and notes it in the step's log."""
        tracker, log = self.tracker, self.tracker.log
        if name == "__bool__":
            self._decided_at = users_line()
        if name in ("data", "data="):
            with without_subclasses():
                tracker.expose(args[0])
        if log.is_in_call or name in _SWITCHES:
            return func(*args, **kwargs)
        kwargs = precision.for_host(name, args, kwargs, self.precision)
        if self.decoding.is_on and not torch.is_grad_enabled():
            return self.decoding.on_host(func, args, kwargs)
        may_offload = name in OFFLOADABLE and tracker.graph.offloads
        first = tracker.inputs.offloaded(args[0]) if may_offload and args else None
        result, call = log.run_call(func, args, kwargs)
        with without_subclasses():
            if name in SHARE_MEMORY_UNSEEN:
                log.note_writes(tensors_in(args))
            elif may_offload:
                self._offloader.consider(name, call, first)
        return result

    def on_device(self, func: Callable, name: str, args: Arguments, kwargs: Keywords) -> Any:
        """Handles a torch function that has a tensor on the device, and returns what the step gets."""
        if count_dispatch_modes() > 1:
            _refuse_other_dispatch_modes()
        if type(func) is types.FunctionType and func.__module__ == torch.nn.init.__name__:
            return self.step_into(func, args, kwargs)  # they share their names with methods
        if kwargs.get("out") is not None:
            result = self.call(func, *args, **{key: value for key, value in kwargs.items() if key != "out"})
            for target, source in zip(tensors_in(kwargs["out"]), tensors_in(result)):
                self.call(Tensor.copy_, target if target.numel() else target.resize_(source.shape), source)
            return kwargs["out"]
        at_once = self.decoding.on_device(func, name, args, kwargs) if self.decoding.is_on else None
        if at_once is not None:
            return at_once
        if name == "__bool__":
            self._decided_at = users_line()
        rule = rules.RULES.get(name)
        if rule is not None and not isinstance(func, OpOverload):
            return rule(self, func, name, args, kwargs)
        if name.startswith("_foreach_"):
            return rules.for_each(self, name[len("_foreach_") :], args, kwargs)
        return self.record(func, name, args, kwargs)

    def on_operator(self, op: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Records an ATen operator that has a tensor on the device, and that no torch function has led to."""
        name = function_name(op)
        if name == "set_":
            raise refusal("`set_` would share the memory of a tensor on the IPU. Assign the tensor, or use `copy_`.")
        if name in ("squeeze_", "t_", "transpose_", "unsqueeze_") and type(args[0]) is StandIn:
            view = self.record(getattr(Tensor, name[:-1]), name[:-1], args, kwargs, is_hidden=True)
            with no_dispatch(), torch.no_grad():
                op(*args, **kwargs).handle = view.handle
            return args[0]
        return self.record(_FOR_ANY_LAYOUT.get(op, op), name, args, kwargs, is_hidden=True)

    def record(
        self,
        func: Callable,
        name: str,
        args: Arguments,
        kwargs: Keywords,
        is_hidden: bool = False,
        suits_host: bool = False,
    ) -> Any:
        """Puts a torch call onto the tape, and returns its result with a stand-in for each new tensor.

        ``is_hidden`` marks a call from beneath autograd, which sets ``requires_grad`` on the results itself.
        ``suits_host`` says that the host should compute the node if the plan leaves a choice.
        """
        tracker, given = self.tracker, (args, kwargs)
        if name in numbers.HAVE_NUMBERS and (not is_hidden or func.__name__.endswith(".Tensor")):
            args, kwargs = numbers.marked(name, args, kwargs)
        operands: List[Any] = []
        values: List[Any] = []
        autocasts = self.precision != "16-mixed" or name not in precision.IN_FLOAT16 or not precision.is_autocast_off()
        key: Hashable = (
            func,
            tracker.place,
            torch.is_grad_enabled(),
            autocasts,
            self._describe(args, operands, values),
            (*kwargs, self._describe(kwargs.values(), operands, values)) if kwargs else None,
        )
        node = tracker.find(key)
        if type(node) is not Call or node.is_superseded:
            call = NewCall(func, name, (args, kwargs), operands, values, autocasts, self._decided_at)
            node = node or self._add_node(key, call)
            while type(node) is Call and node.is_superseded:
                key = key, Tails
                node = tracker.find(key) or self._add_node(key, call)
            if type(node) is GraphBreak and tracker.inputs.forget_offloaded(operands):
                return self.record(func, name, *given, is_hidden, suits_host)
            if node is GraphBreak.NEEDS_HOST_VALUES:
                key = key, self._host_values(values)
                node = tracker.find(key) or self._add_node(key, call, holds_inputs=True)
            if type(node) is GraphBreak:
                return run_off_the_tape(self, func, name, *given)
        node.suits_host |= suits_host
        self._decided_at = None
        return self._results(node, operands, is_hidden)

    def _describe(self, items: Any, operands: List[Any], values: List[Any]) -> Tuple[Any, ...]:
        """Returns a hashable description that is equal for equal arguments.

        Each tensor and each ``Number`` is appended to ``operands``, and its value to ``values``. A number has ``None``
        there.
        """
        described = []
        for item in items:
            kind = type(item)
            if kind in _PLAIN:
                pass
            elif kind is StandIn or isinstance(item, Tensor):
                operands.append(item)
                item = self.tracker.value(item)
                values.append(item)
            elif kind is Number:
                operands.append(item)
                values.append(None)
                item = type(item.number)
            elif isinstance(item, (list, tuple)):
                item = self._describe(item, operands, values)
            elif kind is slice:
                item = slice, item.start, item.stop, item.step
            elif kind is torch.Generator:
                item = kind
            elif kind in (bool, float) or isinstance(item, np.generic) or kind.__hash__ is None:
                item = repr(item), kind
            described.append(item)
        return tuple(described)

    def _host_values(self, values: List[Optional[Value]]) -> Tuple[bytes, ...]:
        """Returns the contents of the inputs among ``values``, for the key of a call whose shapes follow from them."""
        inputs = [value for value in values if value is not None and value.node.kind is Kind.INPUT]
        with plain_torch():
            return tuple(self.tracker.step.read(value).numpy().tobytes() for value in inputs)

    def _add_node(self, key: Hashable, call: NewCall, holds_inputs: bool = False) -> Any:
        """Files the call's new node under ``key`` and returns it. A ``GraphBreak`` is filed in the same way."""
        return self.tracker.add(key, make_node(self, self._weights, call, holds_inputs))

    def _results(self, node: Call, operands: List[Any], is_hidden: bool) -> Any:
        """Applies a node to the running step: gives it its numbers, makes its writes, and returns its result."""
        tracker = self.tracker
        for operand, value in zip(operands, node.operands):
            if type(operand) is Number:
                tracker.give_number(value, operand.number)
        if not node.results:
            return substitute(node.returns, Operand, lambda each: operands[each.index]) if operands else None
        if len(node.results) == 1 and not node.writes and type(node.returns) is Operand and not node.returns.index:
            source = operands[node.sources[0]] if node.sources else None
            return tracker.stand_in(node.results[0], source, node.name, not is_hidden)
        for index, value in zip(node.writes, node.results[len(node.picks) :]):
            tracker.assign(operands[index], value, is_statistic=node.name == "batch_norm")
        made: List[Any] = []
        for position, value in enumerate(node.results[: len(node.picks)]):
            source = operands[node.sources[position]] if position in node.sources else None
            made.append(tracker.stand_in(value, source, node.name, not is_hidden))
        made += [*[None] * len(node.writes), *operands]
        return substitute(node.returns, Operand, lambda each: made[each.index])

    # Calls that need values

    def read(self, tensor: Tensor) -> Tensor:
        """Returns a host tensor with the values of ``tensor``. That is a copy if the tensor is on the device."""
        if not self.tracker.is_on_device(tensor):
            return tensor
        values = self.tracker.step.read(self.tracker.value(tensor))
        with no_dispatch():
            return values.clone()

    def on_weight(self, func: Callable, args: Arguments, kwargs: Keywords) -> Any:
        """Makes a call on the weight's own tensor, brought up to date, as a copy of the module needs it."""
        self._weights.note_use(args[0])
        with plain_torch():
            return func(*args, **kwargs)

    def step_into(self, func: Callable, args: Arguments, kwargs: Keywords) -> Any:
        """Runs one of torch's Python functions, and records the torch calls inside it instead of the function."""
        with self.functions:
            return with_visible_calls(func)(*args, **kwargs)

    # For calls that wait for the device

    def template(self, tree: Any, purpose: str = "kept") -> Any:
        """Returns the tree with the present value of each tensor in the tensor's place."""
        with without_modes():
            return map_tensors(tree, lambda tensor: self.tracker.value(tensor, purpose))
