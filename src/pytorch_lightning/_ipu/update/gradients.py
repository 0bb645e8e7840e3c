"""The weights' ``.grad`` when a step makes the update itself. Between steps it lies in buffers on the device."""

from typing import Any, Dict, List, NamedTuple, Optional, Protocol, Set, Tuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..base.modes import plain_torch
from ..tape import derivatives
from ..tape.autograd import filled
from ..tape.derivatives import SumOfReplicas
from ..tape.graph import NUMBER, Kind, Node, Value
from ..tape.plan import Plan
from ..tape.recorder import Recorder
from ..tape.step import Step
from .attribute import own_gradient, set_own_gradient
from .unscaling import as_float32


class WeightStore(Protocol):
    tensors: Dict[str, Tensor]
    names: Dict[int, str]

    def add(self, name: str, tensor: Tensor) -> None: ...


class Accumulation(NamedTuple):
    """What one step has added to the gradients."""

    sums: Dict[str, Value]  #: by buffer, after its one backward pass. Empty if it made several, or looked earlier
    is_all: bool  #: whether it has done nothing else with them


def number_leaf() -> Value:
    return Node(Kind.NUMBER, [NUMBER]).results[0]


def accumulated(gradient: Tensor, stored: Tensor, keeps: Any) -> Tensor:
    return (torch.where(torch.as_tensor(keeps) > 0, stored, 0) + gradient).contiguous()


def buffer_name(weight: str) -> str:
    return f"_gradients.{weight.replace('.', '/')}"


class Gradients:
    """Within a step each is a stand-in. Call the methods with the recorder paused.

    A backward pass leaves each replica with its own part. The parts are summed when the first of them is needed.
    """

    def __init__(self, weights: WeightStore, recorder: Recorder, has_replicas: bool) -> None:
        self._weights, self._tracker, self._has_replicas = weights, recorder.tracker, has_replicas
        self.share = number_leaf()  #: what a replica's part counts for
        self.keeps: Dict[Value, str] = {}  #: for each buffer, whether a backward pass adds to what it holds
        self._keep_of: Dict[str, Value] = {}
        self._stored: Set[str] = set()
        self._lent: Dict[str, Tensor] = {}
        # For each plan that only adds: its leaves among `keeps`, their weights, and what it adds.
        self._additions: WeakKeyDictionary[Plan, Tuple[List[Value], List[str], Accumulation]] = WeakKeyDictionary()
        self.begin(1.0)

    def begin(self, share: float) -> None:
        self._share = share
        self._current: Dict[str, Tensor] = {}
        self._parts: Dict[str, Value] = {}
        self._sums: Optional[Dict[str, Value]] = None
        self._is_used = False
        #: Each gradient as the last backward pass left it.
        self.derived: Dict[str, Value] = {}

    def _buffer(self, name: str) -> Tensor:
        weights = self._weights
        weight, buffer = weights.tensors[name], weights.tensors.get(buffer_name(name))
        if buffer is None or buffer.shape != weight.shape:
            buffer = _zeros(weight)
            weights.add(buffer_name(name), buffer)
        return buffer

    def has(self, name: str) -> bool:
        return name in self._current or name in self._parts or name in self._stored

    def add(self, weight: Tensor, part: Value) -> None:
        name = self._weights.names[id(weight)]
        self._parts[name] = derivatives.add(self._tracker.graph, self._parts.get(name), part)

    def after_backward(self) -> None:
        if not (self._has_replicas and self._current.keys().isdisjoint(self._parts)):
            self._sum_parts()

    def _totals(self, step: Step, parts: Dict[str, Value]) -> Dict[str, Value]:
        if not (self._has_replicas and parts):
            return parts
        step.known[self.share] = self._share
        values = list(parts.values())
        node = self._tracker.graph.once((SumOfReplicas, *values), SumOfReplicas, values, self.share)
        return dict(zip(parts, node.results))

    def _onto_buffer(self, step: Step, name: str, total: Value) -> Value:
        """The same for a first and a later micro-batch, so that they share their code."""
        if name not in self._keep_of:
            self._keep_of[name] = number_leaf()
            self.keeps[self._keep_of[name]] = name
        keep = self._keep_of[name]
        if keep in step.known and name not in self._stored:  # it has been cleared within the step
            return total
        step.known[keep] = float(name in self._stored)
        operands = [total, self._tracker.stored_value(self._buffer(name)), keep]
        return self._tracker.graph.call(accumulated, operands, total.form.requires_grad)

    def _sum_parts(self) -> None:
        tracker, parts, self._parts = self._tracker, self._parts, {}
        sums = {}
        for name, total in self._totals(tracker.step, parts).items():
            held = self._current.get(name)
            if held is None:
                sums[buffer_name(name)] = self.derived[name] = self._onto_buffer(tracker.step, name, total)
                self._current[name] = tracker.stand_in(self.derived[name])
            else:
                self.derived[name] = derivatives.add(tracker.graph, tracker.value(held), total)
                with torch.enable_grad():
                    tracker.assign(held, self.derived[name])
        if parts:
            self._sums = sums if self._sums is None and not self._is_used else {}

    def get(self, name: str) -> Optional[Tensor]:
        if name in self._parts:
            self._sum_parts()
        if name not in self._current and name in self._stored:
            self._current[name] = self._tracker.stand_in(self._tracker.stored_value(self._buffer(name)))
        self._is_used |= name in self._current
        return self._current.get(name)

    def set(self, name: str, gradient: Optional[Tensor]) -> None:
        self._is_used |= gradient is not None or name in self._current or name in self._parts
        self._parts.pop(name, None)
        self._current.pop(name, None)
        self._stored.discard(name)
        if gradient is not None:
            self._current[name] = gradient

    def set_zero(self, name: str) -> None:
        buffer = self._tracker.stored_value(self._buffer(name))
        self._current[name] = self._tracker.stand_in(self._tracker.graph.call(filled, [buffer], False, 0))

    def finish(self) -> Accumulation:
        """Leaves the step's gradients in their buffers."""
        self._sum_parts()
        tracker = self._tracker
        for name, gradient in self._current.items():
            value, buffer = tracker.value(gradient), self._buffer(name)
            if value is not tracker.stored_value(buffer):
                tracker.overwrite_weight(buffer, as_float32(tracker.graph, value))
        self._stored.update(self._current)
        accumulation = Accumulation(self._sums or {}, not self._is_used)
        self.begin(self._share)
        return accumulation

    def add_to_finished(self, step: Step, parts: Dict[str, Value]) -> Accumulation:
        """For a step that was recorded with the backward pass left to PopART. The sums are its new writes."""
        totals = self._totals(step, parts)
        sums = {buffer_name(name): self._onto_buffer(step, name, total) for name, total in totals.items()}
        self._stored.update(parts)
        return Accumulation(sums, True)

    def add_again(self, step: Step) -> Accumulation:
        """For a step that has the plan of an earlier one, which did nothing with the gradients but add to them."""
        if step.plan not in self._additions:
            leaves = [leaf for leaf in step.plan.leaves if leaf in self.keeps]
            names = [self.keeps[leaf] for leaf in leaves]
            sums = {buffer: step.plan.writes[buffer] for buffer in map(buffer_name, names)}
            self._additions[step.plan] = leaves, names, Accumulation(sums, True)
        leaves, names, accumulation = self._additions[step.plan]
        step.known.update(zip(leaves, map(float, map(self._stored.__contains__, names))))
        self._stored.update(names)
        return accumulation

    # Between steps

    def lend(self, name: str) -> None:
        """Gives the weight its gradient as a plain ``.grad``. The device must have run all steps."""
        weight = self._lent[name] = self._weights.tensors[name]
        if name in self._stored:
            with torch.inference_mode(False):
                set_own_gradient(weight, self._buffer(name).to(weight.dtype, copy=True))
            self._stored.discard(name)

    def lend_all(self) -> None:
        for name in self._stored & self._weights.tensors.keys():
            self.lend(name)

    def take_back(self) -> None:
        """Before a step."""
        for name, weight in self._lent.items():
            gradient = own_gradient(weight)
            if gradient is not None and name in self._weights.tensors:
                self._buffer(name).detach().copy_(gradient.detach().to_dense())
                self._stored.add(name)
                set_own_gradient(weight, None)
        self._lent = {}


def _zeros(like: Tensor) -> Tensor:
    """A float16 weight's gradient is float32 too, as in PopART's accumulators."""
    with plain_torch(), torch.inference_mode(False):
        return torch.zeros(like.shape, dtype=torch.float)
