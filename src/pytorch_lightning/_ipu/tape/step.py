"""One run of a step's Python: its inputs, what it wants of the device, and the values that have come back."""

import weakref
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Protocol, Set

import torch
from torch import Tensor

from ..base.calls import Arguments, Keywords, substitute
from ..base.errors import refusal
from ..base.modes import in_plain_torch, outside_autograd, plain_torch
from ..base.private import without_subclasses
from . import stand_ins
from .graph import Call, Kind, Value, ancestors
from .layouts import any_overlap, laid_out
from .plan import SMALL, Plan
from .precision import IN_FLOAT16
from .stand_ins import Memory, StandIn
from .widening import Widening

#: The operations of PopTorch's that only an IPU can compute.
HAVE_NO_CPU_FORM = {"custom_operation", "ctc_beam_search_decoder", "fps", "nearest", "nearest_batch_list"}


class Supplier(Protocol):
    """Gives a step the values that the device computes. In a run, that is the ``StepQueue``."""

    def supply(self, step: "Step", wanted: Value) -> None:
        """Puts what the device can tell of ``wanted`` into ``step.known``. The host computes the rest."""

    def weight(self, step: "Step", name: str) -> Tensor:
        """Returns the weight's contents at the start of the step."""

    def call_outside_step(self, func: Callable, args: Arguments, kwargs: Keywords) -> Any:
        """Makes a torch call on stand-ins that no recorder has seen, such as a hook's."""

    def note_result(self, tensor: Tensor) -> None:
        """Notes that the user has kept this result of the device, which a later step may use."""

    def view_of(self, name: str) -> Tensor:
        """Returns a tensor on the weight's own memory."""


class Effect(NamedTuple):
    """A call of a Python function that waits for the device. Its arguments hold a ``Value`` for each tensor."""

    function: Callable
    arguments: Any
    results: List[Value]  #: the inputs that stand for the tensors that it returns
    announce: Optional[Callable[["Step", "Effect"], None]] = None  #: is called for each step that gets the effect


class Log(NamedTuple):
    """A call of ``self.log`` that waits for the device. It holds a ``Value`` for each tensor."""

    hook: Optional[str]
    name: str
    value: Any
    step_value: Any  #: for a torchmetrics object, what its last ``forward`` has returned
    options: Dict[str, Any]
    context: Any = None  #: of the batch, if a hook has made the call. A step's own logs have the step's


class Step:
    """One batch's work, from its Python until its stand-ins have become real tensors.

    The graph is shared by all steps. A step holds what is its own: the inputs, the values that are known so far, and
    the calls that wait for them.
    """

    def __init__(self, supplier: Supplier, batch: Any, previous: Optional["Step"]) -> None:
        """Makes a running step. ``previous`` is the step before, if that is still waiting for the device."""
        self.supplier = supplier
        self.batch = batch
        self.previous = previous
        self.is_running = True  #: whether its Python has yet to end
        self.draws = False  #: whether it has drawn random numbers on the host
        self.context: Any = None  #: what Lightning's logging has to know of the batch
        self.ends_update = False  #: whether the optimizer steps after it
        self.later_batches = 0  #: how many of the loader's next batches could share its call
        self.is_remainder = False  #: whether it holds the few samples that are left of a loader
        self.edits_weights = False  #: whether one of its effects changes a weight
        self.loss: Optional[Tensor] = None  #: while it runs, what PopART is to derive
        self.known: Dict[Value, Any] = {}  #: the tensor or the number of each value that the host has
        self.promised: Dict[Value, Callable[[], Any]] = {}  #: inputs that an earlier step or an effect will give
        self.carried: Set[Value] = set()  #: the inputs that stem from results of the device
        self.crossings: Dict[Value, Value] = {}  #: the promised inputs that its own tail gives, with their sources
        self.halved: Dict[Value, Tensor] = {}  #: inputs that the host has cast already
        self.foreseen: Dict[Value, Any] = {}  #: while it runs, the inputs that a forecast has taken for it
        self.reads: Dict[Value, None] = {}  #: the results that its Python has read, in order
        self.effects: List[Effect] = []
        self.logs: List[Any] = []  #: each a ``Log``, or a mark of the Trainer's between them
        self.shown_logs = 0  #: how many of them Lightning has been given
        self.stand_ins: List[Any] = []  #: a weak reference to each of its stand-ins
        self.on_host: List[Memory] = []  #: real tensors that it has written to
        self.on_read: Optional[Callable[[], None]] = None  #: is told when one of its values is asked for
        self.plan: Plan  #: it is set when the step's Python has ended
        self._effects_run = 0
        self._owed: Set[Value] = set()  # to steps of another stage, which may be delivered after it

    def lacks_outputs(self) -> bool:
        """Tells whether the device has yet to give any output of the step's plan."""
        return not all(map(self.known.__contains__, self.plan.outputs))

    def add_effect(self, effect: Effect) -> None:
        self.effects.append(effect)
        if effect.announce is not None:
            effect.announce(self, effect)

    def add_crossing(self, crossing: Value, source: Value) -> None:
        """Promises the input ``crossing`` the contents of ``source``, which is a value of the step's tail."""
        self.crossings[crossing], self.promised[crossing] = source, lambda: self.read(source)

    def owe(self, value: Value, later: "Step") -> Callable[[], Any]:
        """Returns the function by which a later step gets one of this step's values."""
        if later.supplier is not self.supplier:
            self._owed.add(value)
        return _Debt(self, value)

    def release(self) -> None:
        """Lets go of the batch and of its values, once the step has been delivered and its logs have been shown."""
        self.known = {value: self.known[value] for value in self._owed}
        self.halved, self.promised, self.batch, self.context = {}, {}, None, None

    def hold(self, stand_in: Tensor) -> None:
        """Notes a stand-in that is to get its values when the step is delivered, if it is still alive then."""
        self.stand_ins.append(weakref.ref(stand_in))

    def call_outside_step(self, func: Callable, args: Arguments, kwargs: Keywords) -> Any:
        """Makes a torch call on the step's stand-ins that no recorder has seen, such as a hook's."""
        return self.supplier.call_outside_step(func, args, kwargs)

    def kept(self) -> List[StandIn]:
        """Returns the step's stand-ins that somebody still refers to."""
        alive = (reference() for reference in self.stand_ins)
        return [each for each in alive if type(each) is StandIn and each.handle.step is self]

    @in_plain_torch
    def read(self, value: Value) -> Any:
        """Returns the contents of a value. If they are not known, the supplier is asked, and may call the device."""
        if self.on_read is not None:
            self.on_read()
        if value in self.promised:
            return self.leaf(value)
        if value not in self.known:
            self.supplier.supply(self, value)
            self.compute(value)
        elif self.is_running and value.node.kind is not Kind.INPUT:
            self.reads[value] = None
        return self.known[value]

    def leaf(self, value: Value) -> Any:
        """Returns the contents of a value that is known, promised or a weight."""
        if value not in self.known:
            if value.node.kind is Kind.WEIGHT:
                return self.supplier.weight(self, value.node.name)
            found = self.promised[value]()
            self.known.setdefault(value, found)
        return self.known[value]

    def compute(self, wanted: Value) -> Any:
        """Computes a value on the host from the known ones, and returns its contents."""
        known = self.known
        for node in ancestors([wanted], known.__contains__):
            if not isinstance(node, Call):
                if node.results[0] is wanted:
                    known[wanted] = self.leaf(wanted).clone()
                continue
            if node.name in HAVE_NO_CPU_FORM:
                raise refusal(f"The step reads a value that needs `{node.name}`, which only an IPU has.", node.line)
            for value, tensor in zip(node.results, run_on_host(node, [self.leaf(each) for each in node.operands])):
                known.setdefault(value, tensor)
        return known[wanted]

    def drop_intermediates(self) -> None:
        """Forgets the results of calls that the plan neither gives nor wants."""
        needed = {*self.plan.outputs, *self.plan.wanted}
        self.forget([value for value in self.known if value.node.operands and value not in needed])

    def forget(self, values: List[Value]) -> None:
        """Removes values from ``known``. That stays the same dictionary, since a slot of a call may share it."""
        for value in values:
            del self.known[value]

    def awaits_others(self) -> bool:
        """Tells whether the device needs a result of an earlier step before it can compute this one."""
        if self.crossings:
            return not all(leaf in self.known or leaf in self.crossings for leaf in self.plan.leaves)
        return not self.known.keys() >= self.plan.leaves.keys()

    def effect_results(self) -> Set[Value]:
        """Returns the inputs that the step's effects give."""
        return {value for effect in self.effects for value in effect.results}

    def in_full_precision(self, value: Value) -> Tensor:
        """Reads a value, and returns float32 in the place of float16."""
        tensor = self.read(value)
        return tensor.float() if tensor.dtype == torch.half else tensor

    @in_plain_torch
    def run_effects(self) -> None:
        """Runs the effects that have not run yet, beginning with those of the earliest step that still waits."""
        waiting: List[Step] = [self]
        while waiting[-1].previous is not None:
            waiting.append(waiting[-1].previous)
        for step in reversed(waiting):
            while step._effects_run < len(step.effects):
                position = step._effects_run
                effect = step.effects[position]
                args, kwargs = substitute(effect.arguments, Value, step.in_full_precision)
                if position == step._effects_run:  # the device may have needed its result first
                    step._effects_run += 1
                    step.known.update(zip(effect.results, effect.function(*args, **kwargs)))
        self.previous = None

    def shared_memories(self) -> List[Value]:
        """Returns the values of the memories in which kept stand-ins overlap. All others are parted from theirs."""
        sharers: Dict[Memory, List[StandIn]] = {}
        for stand_in in self.kept():
            memory = stand_in.handle.memory
            if memory is not None and is_temporary(memory):
                sharers.setdefault(memory, []).append(stand_in)
        shared = []
        for memory, tensors in sharers.items():
            if len(tensors) > 1 and memory.link is None and any_overlap([each.handle.value.form for each in tensors]):
                shared.append(memory.value)
            else:
                for tensor in tensors:
                    tensor.handle.memory = None
        return shared

    def fill(self, stand_in: StandIn) -> None:
        """Turns one of the step's stand-ins into a real tensor.

        Stand-ins that share a temporary memory with it become views of the same tensor.
        """
        memory = stand_in.handle.memory
        with outside_autograd():
            if memory is None:
                stand_ins.become(stand_in, self.read(stand_in.handle.value).clone())
                self.supplier.note_result(stand_in)
            elif is_temporary(memory):
                owner = laid_out(self.read(memory.value), memory.value.form)
                for each in [stand_in, *(each for each in self.kept() if each is not stand_in)]:
                    if each.handle.memory is memory:
                        self._make_view(each, owner)
            else:
                self._make_view(stand_in, self._real_memory(memory))

    def _make_view(self, stand_in: StandIn, owner: Tensor) -> None:
        """Turns a stand-in into a view of ``owner``, which is the real tensor of its memory."""
        memory, form = stand_in.handle.memory, stand_in.handle.value.form
        view = owner.as_strided(form.shape, form.stride, form.offset)
        if _is_at(stand_in, view):  # it has been a real tensor all along
            stand_ins.become(stand_in, None)
        else:
            stand_ins.become(stand_in, view.clone() if view.is_inference() else view)
            stand_in.requires_grad = form.requires_grad and memory is not None and memory.weight is not None
        self.supplier.note_result(stand_in)

    def _real_memory(self, memory: Memory) -> Tensor:
        if memory.weight is not None:
            return self.supplier.view_of(memory.weight)
        assert memory.host is not None
        memory.step.write_back(memory)
        return memory.host

    def write_back(self, memory: Memory) -> None:
        """Copies the memory's last value into the real tensor that awaits it, unless that has been done."""
        if memory in self.on_host and memory.host is not None:
            values = self.read(memory.value)
            with torch.inference_mode(memory.host.is_inference()), torch.no_grad():
                memory.host.copy_(values)
            self.on_host.remove(memory)

    def deliver(self) -> None:
        """Runs the effects, and gives real tensors and stand-ins their values. The device's outputs must be known."""
        if not (self.effects or self.on_host or self.stand_ins or self._owed):
            self.previous = None
            return
        self.run_effects()
        for value in self._owed:
            self.known[value] = self.read(value).clone()  # an input's memory may only be lent
        for memory in list(self.on_host):
            self.write_back(memory)
        for stand_in in self.kept():
            if type(stand_in) is StandIn:
                self.fill(stand_in)
        self.stand_ins = []


@dataclass(frozen=True)
class _Debt:
    """A value that a step owes to a later one. Calling the debt returns the value's contents."""

    step: Step
    value: Value

    def __call__(self) -> Any:
        # A running average leads back through all steps of a call, which may be too many for recursion.
        waiting, settled = [self], set()
        while waiting:
            earlier = [debt for debt in waiting[-1]._open_debts() if debt not in settled]
            if earlier:
                waiting += earlier
            else:
                debt = waiting.pop()
                contents = debt.step.read(debt.value)
                settled.add(debt)
        return contents

    def _open_debts(self) -> List["_Debt"]:
        """Returns the debts of earlier steps from which the value has yet to be computed."""
        step = self.step
        if self.value in step.known or not step.promised:
            return []
        inputs = (node.results[0] for node in ancestors([self.value], step.known.__contains__) if not node.operands)
        return [debt for debt in map(step.promised.get, inputs) if type(debt) is _Debt]


def is_temporary(memory: Memory) -> bool:
    """Tells whether the memory exists only in the graph, and is neither a weight's nor a real tensor's."""
    return memory.weight is None and memory.host is None


def resolved(stand_in: StandIn) -> Tensor:
    """Returns a tensor with the stand-in's values. Unless its step is running, that is the stand-in itself."""
    if type(stand_in) is not StandIn:  # it came twice
        return stand_in
    step = stand_in.handle.step
    if step.is_running:  # its gradient may yet be needed
        return step.read(stand_in.handle.value)
    with plain_torch():
        step.fill(stand_in)
    return stand_in


def _is_at(stand_in: Tensor, view: Tensor) -> bool:
    """Tells whether both tensors begin at the same address."""
    with without_subclasses():
        return stand_in.data_ptr() == view.data_ptr()


def run_on_host(node: Call, operands: List[Any]) -> List[Tensor]:
    """Computes a node's results on the CPU. Where torch's float16 is missing, slow or inexact, float32 is used."""
    with outside_autograd():
        return _run_on_host(node, operands)


def _run_on_host(node: Call, operands: List[Any]) -> List[Tensor]:
    # torch 2.0 counts the elements of a float16 mean in float16.
    is_large_half = any(value.form.dtype == torch.half and value.form.size > SMALL for value in node.operands)
    if not (node.needs_widening or node.is_random or node.name in IN_FLOAT16 or is_large_half):
        try:
            return node.run(operands)
        except RuntimeError:
            node.needs_widening = True
    has_half = any(value.form.dtype == torch.half for value in (*node.operands, *node.results))
    with Widening() if has_half or node.casts else nullcontext():
        if not node.is_random:
            return node.run(operands)
        # Dropout is the device's business, and takes nothing from the host's generator.
        with torch.random.fork_rng(devices=[]):
            sample = float(next(each for each in operands if isinstance(each, Tensor)).float().sum())
            torch.default_generator.manual_seed(hash((torch.initial_seed(), node.origin.order, sample)) % 2**62)
            return node.run(operands)
