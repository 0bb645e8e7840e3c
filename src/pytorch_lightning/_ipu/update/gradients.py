"""Keeps the weights' gradients in a whole step. Between steps they lie in buffers on the device."""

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
    """The tensors that live on the device. ``device/weights.py`` implements it."""

    tensors: Dict[str, Tensor]  #: by name
    names: Dict[int, str]  #: by the tensor's ``id``

    def add(self, name: str, tensor: Tensor) -> None:
        """Makes the tensor one of the device's buffers."""


class Accumulation(NamedTuple):
    """What one step has added to the gradients."""

    #: Each buffer's value after the step's one backward pass. Empty if it made several, or used a gradient before.
    sums: Dict[str, Value]
    #: Whether the step has done nothing else with the gradients.
    only_adds: bool


def number_leaf() -> Value:
    """Returns a new leaf of the graph for a Python number that each step provides."""
    return Node(Kind.NUMBER, [NUMBER]).results[0]


def accumulated(gradient: Tensor, stored: Tensor, keeps: Any) -> Tensor:
    """Returns the gradient plus the stored one, or the gradient alone if ``keeps`` is zero."""
    return (torch.where(torch.as_tensor(keeps) > 0, stored, 0) + gradient).contiguous()


def buffer_name(weight: str) -> str:
    """Returns the name on the device of the buffer for a weight's gradient."""
    return f"_gradients.{weight.replace('.', '/')}"


class Gradients:
    """The gradients of all weights, by the weight's name. ``trainer/whole_step.py`` makes one for a fit.

    Within a step each gradient is a stand-in. Between steps it is stored in a buffer on the device, or it is *lent* to
    the host as the weight's plain ``.grad``. Call the methods with the recorder paused.

    A backward pass leaves each replica with its own *part* of a gradient. The parts are summed over the replicas when
    the first of them is needed.
    """

    def __init__(self, weights: WeightStore, recorder: Recorder, has_replicas: bool) -> None:
        self._weights, self._tracker, self._has_replicas = weights, recorder.tracker, has_replicas
        #: The leaf for the factor by which a replica's part goes into the sum.
        self.share = number_leaf()
        #: The leaves that say whether a backward pass adds to what a buffer holds, each with its weight's name.
        self.keeps: Dict[Value, str] = {}
        #: The same leaves, by the weight's name.
        self._keep_leaves: Dict[str, Value] = {}
        #: The weights whose buffer holds their gradient. Any other buffer's values mean nothing.
        self._stored: Set[str] = set()
        #: The weights whose gradient is lent to the host.
        self._lent: Dict[str, Tensor] = {}
        #: For each plan that only adds gradients: its leaves among ``keeps``, their weights, and what it adds.
        self._additions: WeakKeyDictionary[Plan, Tuple[List[Value], List[str], Accumulation]] = WeakKeyDictionary()
        self.begin(1.0)

    def begin(self, share: float) -> None:
        """Forgets the running step's stand-ins, and sets the number that the leaf ``share`` gets from now on."""
        self._share = share
        #: The stand-in for each gradient that the running step has made or used.
        self._current: Dict[str, Tensor] = {}
        #: The parts that are not yet summed.
        self._parts: Dict[str, Value] = {}
        #: This becomes ``Accumulation.sums``. It is ``None`` until parts have been summed.
        self._sums: Optional[Dict[str, Value]] = None
        #: Whether the running step has read or replaced a gradient.
        self._is_used = False
        #: Each gradient as the last backward pass left it.
        self.derived: Dict[str, Value] = {}

    def _buffer(self, name: str) -> Tensor:
        """Returns the buffer for a weight's gradient, which is made at the first use and when the shape changes."""
        weights = self._weights
        weight = weights.tensors[name]
        buffer = weights.tensors.get(buffer_name(name))
        if buffer is None or buffer.shape != weight.shape:
            buffer = _zeros(weight)
            weights.add(buffer_name(name), buffer)
        return buffer

    def has(self, name: str) -> bool:
        """Tells whether the weight has a gradient on the tape or on the device."""
        return name in self._current or name in self._parts or name in self._stored

    def add(self, weight: Tensor, part: Value) -> None:
        """Adds what a backward pass has derived for a weight to this replica's part."""
        name = self._weights.names[id(weight)]
        self._parts[name] = derivatives.add(self._tracker.graph, self._parts.get(name), part)

    def after_backward(self) -> None:
        """Sums the parts, unless that takes an exchange between replicas and can wait.

        It cannot wait if the step has a stand-in for one of these gradients, which has to show the new value.
        """
        can_wait = self._has_replicas and self._current.keys().isdisjoint(self._parts)
        if not can_wait:
            self._sum_parts()

    def _totals(self, step: Step, parts: Dict[str, Value]) -> Dict[str, Value]:
        """Returns each part's sum over the replicas."""
        if not (self._has_replicas and parts):
            return parts
        step.known[self.share] = self._share
        values = list(parts.values())
        node = self._tracker.graph.once((SumOfReplicas, *values), SumOfReplicas, values, self.share)
        return dict(zip(parts, node.results))

    def _add_to_buffer(self, step: Step, name: str, total: Value) -> Value:
        """Returns ``total`` plus the gradient that the weight's buffer holds, if it holds one.

        A number decides that on the device, so a first and a later micro-batch have the same graph.
        """
        if name not in self._keep_leaves:
            self._keep_leaves[name] = number_leaf()
            self.keeps[self._keep_leaves[name]] = name
        keep = self._keep_leaves[name]
        if keep in step.known and name not in self._stored:  # it has been cleared within the step
            return total
        step.known[keep] = float(name in self._stored)
        operands = [total, self._tracker.stored_value(self._buffer(name)), keep]
        return self._tracker.graph.apply(accumulated, operands, total.form.requires_grad)

    def _sum_parts(self) -> None:
        """Sums the waiting parts over the replicas, and adds them to the running step's gradients."""
        tracker = self._tracker
        parts, self._parts = self._parts, {}
        sums = {}
        for name, total in self._totals(tracker.step, parts).items():
            held = self._current.get(name)
            if held is None:
                sums[buffer_name(name)] = self.derived[name] = self._add_to_buffer(tracker.step, name, total)
                self._current[name] = tracker.stand_in(self.derived[name])
            else:
                self.derived[name] = derivatives.add(tracker.graph, tracker.value(held), total)
                with torch.enable_grad():
                    tracker.assign(held, self.derived[name])
        if parts:
            is_first_and_unused = self._sums is None and not self._is_used
            self._sums = sums if is_first_and_unused else {}

    def get(self, name: str) -> Optional[Tensor]:
        """Returns the stand-in for a weight's gradient, or ``None`` if it has none."""
        if name in self._parts:
            self._sum_parts()
        if name not in self._current and name in self._stored:
            self._current[name] = self._tracker.stand_in(self._tracker.stored_value(self._buffer(name)))
        if name in self._current:
            self._is_used = True
        return self._current.get(name)

    def set(self, name: str, gradient: Optional[Tensor]) -> None:
        """Replaces a weight's gradient, or removes it if ``gradient`` is ``None``."""
        if gradient is not None or name in self._current or name in self._parts:
            self._is_used = True
        self._parts.pop(name, None)
        self._current.pop(name, None)
        self._stored.discard(name)
        if gradient is not None:
            self._current[name] = gradient

    def set_zero(self, name: str) -> None:
        """Gives a weight a gradient of zeros, within a step."""
        buffer = self._tracker.stored_value(self._buffer(name))
        self._current[name] = self._tracker.stand_in(self._tracker.graph.apply(filled, [buffer], False, 0))

    def finish(self) -> Accumulation:
        """Writes the running step's gradients to their buffers, and returns what the step has added."""
        self._sum_parts()
        tracker = self._tracker
        for name, gradient in self._current.items():
            value = tracker.value(gradient)
            buffer = self._buffer(name)
            if value is not tracker.stored_value(buffer):
                tracker.overwrite_weight(buffer, as_float32(tracker.graph, value))
        self._stored.update(self._current)
        accumulation = Accumulation(self._sums or {}, only_adds=not self._is_used)
        self.begin(self._share)
        return accumulation

    def add_to_finished(self, step: Step, parts: Dict[str, Value]) -> Accumulation:
        """Adds the gradients of a step that was recorded while the backward pass was still left to PopART.

        The sums that it returns are to become that step's writes.
        """
        totals = self._totals(step, parts)
        sums = {buffer_name(name): self._add_to_buffer(step, name, total) for name, total in totals.items()}
        self._stored.update(parts)
        return Accumulation(sums, only_adds=True)

    def reached_in(self, step: Step) -> Set[str]:
        """Returns the weights to whose buffer a recorded step has added."""
        return {name for leaf, name in self.keeps.items() if leaf in step.known}

    def has_none_but(self, names: Set[str]) -> bool:
        """Tells whether no other weights than these have a gradient, between two steps."""
        return self._stored <= names and not self._lent

    def add_again(self, step: Step) -> Accumulation:
        """Accounts for a step that repeats an earlier one's plan, and returns what it adds if it does nothing else."""
        if step.plan not in self._additions:
            leaves = [leaf for leaf in step.plan.leaves if leaf in self.keeps]
            names = [self.keeps[leaf] for leaf in leaves]
            sums = {buffer: step.plan.writes[buffer] for buffer in map(buffer_name, names)}
            self._additions[step.plan] = leaves, names, Accumulation(sums, only_adds=True)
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
        """Gives every weight that has a gradient on the device its plain ``.grad``."""
        for name in self._stored & self._weights.tensors.keys():
            self.lend(name)

    def take_back(self) -> None:
        """Moves the lent gradients back into their buffers, with any edits. Call it before a step."""
        for name, weight in self._lent.items():
            gradient = own_gradient(weight)
            if gradient is not None and name in self._weights.tensors:
                self._buffer(name).detach().copy_(gradient.detach().to_dense())
                self._stored.add(name)
                set_own_gradient(weight, None)
        self._lent = {}


def _zeros(like: Tensor) -> Tensor:
    """Returns a new buffer for a weight's gradient. It is float32 for a float16 weight too, as in PopART."""
    with plain_torch(), torch.inference_mode(False):
        return torch.zeros(like.shape, dtype=torch.float)
