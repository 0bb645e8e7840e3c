"""Runs a step's Python. Calls on the weights and what follows from them go onto the tape; all others run at once."""

import functools
import inspect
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
    OpOverloadPacket,
    function_modes,
    is_transformed,
    no_dispatch,
    owner_of,
    unsafe_view,
    without_modes,
    without_subclasses,
)
from ..base.trust import trusted
from . import functions, numbers, precision, subclasses
from .autograd import Autograd
from .decoding import Decoding
from .graph import NUMBER, Call, Graph, Kind, Node, Operand, Value, ancestors
from .numbers import Number
from .offloading import OFFLOADABLE, Offloader
from .rehearsal import Obstacle, rehearse
from .stand_ins import METADATA, StandIn
from .tail import Tails, are_apart
from .tracker import DeviceWeights, Tracker
from .widening import run_and_tell

_PLAIN = {int, str, type(None), torch.dtype, type(Ellipsis), torch.device, torch.memory_format, torch.layout}
# torch has chosen these by the strides of a stand-in, which are not those of its values.
_FOR_ANY_LAYOUT = dict.fromkeys([torch.ops.aten.view.default, unsafe_view], torch.reshape)
_SWITCHES = {"_set_grad_enabled", "set_autocast_cpu_enabled", "set_autocast_enabled"}
_UNWITNESSED = nullcontext()


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self.recorder, self._shells, self._users_classes = recorder, recorder.tracker.shells, subclasses.UsersClasses()

    @trusted
    def __torch_function__(self, func: Callable, types: Any, args: Arguments = (), kwargs: Any = None) -> Any:
        """``types`` is ``None`` once the user's subclasses have had their turn."""
        recorder, kwargs = self.recorder, kwargs or {}
        log = recorder.tracker.log
        if (self._shells or (types and self._users_classes[types])) and types is not None:
            log.forbid_replay("it uses a subclass of `Tensor`")
            return subclasses.call(recorder, func, self._users_classes[types], args, kwargs)
        name, is_poptorchs = _describe_function(func)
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
                with _UNWITNESSED if log.witness is None else log.witness.device_call(func, name, args, kwargs):
                    return recorder.on_device(func, name, args, kwargs)
        return recorder.on_host(func, name, args, kwargs)


class _Operators(DispatchMode):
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


@functools.lru_cache(maxsize=4096)
def _describe_function(func: Callable) -> Tuple[str, bool]:
    """Its name, and whether it is one of PopTorch's operations."""
    return function_name(func), owner_of(func).startswith("poptorch")


@functools.lru_cache(maxsize=None)
def _opened(func: Any) -> Callable:
    """One of torch's Python functions, such that a mode sees the calls inside it."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    switched_off = dict.fromkeys(checks, lambda *_: False)
    namespace = {**func.__globals__, **switched_off}
    if "overrides" in func.__code__.co_names:  # it spells out their module
        overrides = types.SimpleNamespace(**{**vars(torch.overrides), **switched_off})
        namespace["torch"] = types.SimpleNamespace(**{**vars(torch), "overrides": overrides})
    opened = types.FunctionType(func.__code__, namespace, func.__name__, func.__defaults__, func.__closure__)
    opened.__kwdefaults__ = func.__kwdefaults__
    return opened


@trusted
def active() -> Optional["Recorder"]:
    """The recorder of the step that this thread is running."""
    return next((mode.recorder for mode in function_modes() if isinstance(mode, _Functions)), None)


def forbid_replay(reason: str) -> None:
    """For code of ours that a step calls, and that has done more than a replay would do again."""
    recorder = active()
    if recorder is not None:
        recorder.tracker.log.forbid_replay(reason)


class Recorder:
    """The tape of one stage."""

    def __init__(self, weights: DeviceWeights, precision: str, graph: Optional[Graph] = None) -> None:
        """With the ``graph`` of an earlier run, its steps match those of that run."""
        self.tracker, self.precision, self._weights = Tracker(weights, graph or Graph()), precision, weights
        self.autograd = Autograd(self)
        self.tails, self.decoding = Tails(self.tracker), Decoding(self.tracker, precision)
        self._decided_at: Optional[Line] = (
            None  # where the step has branched on a tensor since its last call on the tape
        )
        #: In evaluation: leaves the tape, and gives a function that calls the device at once.
        self.rounds: Optional[Callable[[], ContextManager[Callable]]] = None
        self.trains = False  #: whether the running step is one of training
        self.is_native = False  #: whether PopART is going to train on the running step
        #: While an optimizer runs: gets each tensor that it makes in the likeness of another.
        self.note_state: Optional[Callable[[Tensor], None]] = None
        self.functions, self._operators = _Functions(self), _Operators(self)
        self._offloader = Offloader(self.tracker, self.call, precision)
        #: Gets a module's own ``__call__``, the module and the arguments, and may replay the call.
        self.call_module: Optional[Callable] = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self._operators, self.functions:
            yield

    @staticmethod
    def paused() -> ContextManager:
        """For our own work with the tracker, where it is not a torch call that has led to it."""
        return without_modes()

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """For Python of the user's that our own work calls."""
        with plain_torch(), with_torch_functions(), self.recording():
            yield

    def uses_device(self, items: Any, counts_leaves: bool = True) -> bool:
        for item in items:
            if isinstance(item, Tensor):
                if self.tracker.is_on_device(item, counts_leaves):
                    return True
            elif isinstance(item, (list, tuple)) and self.uses_device(item, counts_leaves):
                return True
        return False

    def call(self, func: Callable, *args: Any, **kwargs: Any) -> Any:
        """As if the step had called it."""
        return self.functions.__torch_function__(func, (), args, kwargs)

    def on_host(self, func: Callable, name: str, args: Arguments, kwargs: Keywords) -> Any:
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
        result, call = log.call(func, args, kwargs)
        with without_subclasses():
            if name in SHARE_MEMORY_UNSEEN:
                log.note_writes(tensors_in(args))
            elif may_offload:
                self._offloader.consider(name, call, first)
        return result

    def on_device(self, func: Callable, name: str, args: Arguments, kwargs: Keywords) -> Any:
        if type(func) is types.FunctionType and func.__module__ == torch.nn.init.__name__:
            return self.open(func, args, kwargs)  # they share their names with methods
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
        rule = functions.RULES.get(name)
        if rule is not None and not isinstance(func, OpOverload):
            return rule(self, func, name, args, kwargs)
        if name.startswith("_foreach_"):
            return functions.for_each(self, name[len("_foreach_") :], args, kwargs)
        return self.record(func, name, args, kwargs)

    def on_operator(self, op: Any, args: Arguments, kwargs: Keywords) -> Any:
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
        """``is_hidden`` is for a call from beneath autograd, which sets the results' flags itself."""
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
        if node is None:
            node = tracker.add(key, self._learn(func, name, (args, kwargs), operands, values, autocasts, False))
        while type(node) is Call and node.is_superseded:
            key = key, Tails
            node = tracker.find(key)
            node = node or tracker.add(key, self._learn(func, name, (args, kwargs), operands, values, autocasts, False))
        if type(node) is Obstacle and tracker.inputs.forget_offloaded(operands):
            return self.record(func, name, *given, is_hidden, suits_host)
        if node is Obstacle.NEEDS_HOST_VALUES:
            key = key, self._host_values(values)
            node = tracker.find(key)
            node = node or tracker.add(key, self._learn(func, name, (args, kwargs), operands, values, autocasts, True))
        if type(node) is Obstacle:
            return self._go_around(func, name, *given)
        node.suits_host |= suits_host
        self._decided_at = None
        return self._results(node, operands, is_hidden)

    def _describe(self, items: Any, operands: List[Any], values: List[Any]) -> Tuple[Any, ...]:
        """Something hashable that is equal for equal arguments."""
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
        inputs = [value for value in values if value is not None and value.node.kind is Kind.INPUT]
        with plain_torch():
            return tuple(self.tracker.step.read(value).numpy().tobytes() for value in inputs)

    def _learn(
        self,
        func: Callable,
        name: str,
        arguments: Any,
        operands: List[Any],
        values: List[Any],
        autocasts: bool,
        holds_inputs: bool,
    ) -> Any:
        step, given = self.tracker.step, []
        values = list(values)
        for index, operand in enumerate(operands):
            if type(operand) is Number:
                dtype = torch.int if type(operand.number) is int else torch.float
                leaf = Node(Kind.NUMBER, [NUMBER._replace(dtype=dtype)])
                leaf.constant = numbers.constant(name, operand.number, in_optimizer=self.note_state is not None)
                leaf.line, values[index] = users_line(), leaf.results[0]
                given.append(operand.number)
            else:
                given.append(step.known.get(values[index]) if values[index].node.kind is Kind.INPUT else None)
        positions = iter(range(len(operands)))
        template = substitute(arguments, (Tensor, Number), lambda _: Operand(next(positions)))
        node = Call(func, template, values, [], self.tracker.place)
        node.line, node.is_poptorchs = users_line(), _describe_function(func)[1]
        node.decided_at = self._decided_at
        node.casts = precision.casts_for(name, values, self.precision, autocasts)
        with plain_torch():
            learnt = rehearse(node, given, step.read, holds_inputs)
        if holds_inputs:
            held = {index: each for index, each in enumerate(given) if isinstance(each, Tensor)}
            node.arguments = substitute(template, Operand, lambda operand: held.get(operand.index, operand))
            node.suits_host = True
        if node.is_poptorchs and learnt is Obstacle.NEEDS_DEVICE_VALUES:  # a marker, which has no result
            return node
        return self._with_cut(node) if learnt is node else learnt

    def _with_cut(self, node: Call) -> Any:
        """What follows from the batch and from buffers alone needs no tail: the host computes it at once."""
        if node.cut is not None:
            if any(value.node.kind is Kind.WEIGHT for value in node.operands):
                self.tails.tell(node.cut)
            return node
        with plain_torch():
            node.cut = self.tails.cut_at(node)
        if node.cut is None or node.writes or any(value.form.requires_grad for value in node.results):
            return node
        return node if any(map(self._needs_device, ancestors(node.operands))) else Obstacle.NEEDS_DEVICE_VALUES

    def _needs_device(self, node: Node) -> bool:
        if node.kind is Kind.WEIGHT:
            return isinstance(self._weights.tensors.get(node.name), torch.nn.Parameter)
        return getattr(node, "is_random", False) or not self.tracker.step.carried.isdisjoint(node.results)

    def _results(self, node: Call, operands: List[Any], is_hidden: bool) -> Any:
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
        """A host tensor with its values."""
        if not self.tracker.is_on_device(tensor):
            return tensor
        values = self.tracker.step.read(self.tracker.value(tensor))
        with no_dispatch():
            return values.clone()

    def on_weight(self, func: Callable, args: Arguments, kwargs: Keywords) -> Any:
        """For what concerns the weight's own tensor, such as copying the module."""
        self._weights.note_use(args[0])
        with plain_torch():
            return func(*args, **kwargs)

    def open(self, func: Callable, args: Arguments, kwargs: Keywords) -> Any:
        with self.functions:
            return _opened(func)(*args, **kwargs)

    def _go_around(self, func: Callable, name: str, args: Arguments, kwargs: Keywords) -> Any:
        if inspect.isfunction(func) and "has_torch_function" in "".join(func.__code__.co_names):
            return self.open(func, args, kwargs)
        on_device = [each for each in tensors_in((args, kwargs)) if self.tracker.is_on_device(each)]
        trained = {
            id(each) for each in on_device if torch.is_grad_enabled() and self.tracker.value(each).form.requires_grad
        }
        is_hidden = isinstance(func, (OpOverload, OpOverloadPacket))
        if 0 < len(trained) < len(set(map(id, on_device))):
            args, kwargs = map_tensors((args, kwargs), lambda each: each if id(each) in trained else self.read(each))
            return self.record(func, name, args, kwargs, is_hidden)
        read = {id(each): self.read(each).requires_grad_(id(each) in trained) for each in on_device}
        host_args, host_kwargs = map_tensors((args, kwargs), lambda each: read.get(id(each), each))
        state = torch.get_rng_state() if trained else None
        result = func(*host_args, **host_kwargs)
        is_changed = args and result is host_args[0] and result is not args[0] and name.endswith("_")
        if any(each.requires_grad for each in tensors_in(result)):
            # The backward pass makes the call again, so it must neither draw nor write.
            with plain_torch():
                is_repeatable = state is not None and torch.equal(state, torch.get_rng_state())
            if is_repeatable and not (is_changed or is_hidden) and are_apart(result, list(read.values())):
                return self.tails.take_over(func, (args, kwargs), result)
            result = map_tensors(
                result, lambda each: self.autograd.dead_end(each, name) if each.requires_grad else each
            )
        if is_changed:
            return self.record(Tensor.copy_, "copy_", (args[0], result), {}, is_hidden)
        return result

    # For calls that wait for the device

    def template(self, tree: Any, purpose: str = "kept") -> Any:
        """The tree, with the value that each tensor has now."""
        with without_modes():
            return map_tensors(tree, lambda tensor: self.tracker.value(tensor, purpose))
