"""Turns the host tensors that a step hands to the device into inputs of the graph."""

from typing import Any, Container, Dict, List, NamedTuple, Optional, Tuple

import torch
from torch import Tensor

from ..base.errors import users_line
from ..base.private import no_dispatch, to_dense
from ..base.storages import storage_id
from ..base.tensors import is_same
from ..batching.staging import Staging, is_large
from .graph import Kind, Node, TensorMetadata, Value
from .host_log import HostLog
from .matching import Matcher
from .plan import SMALL
from .step import Step
from .subclasses import as_plain

OPERAND = "operand"  #: the purpose of a tensor that a call computes with. Any other is merely kept for the host


class Offloaded(NamedTuple):
    """A value of the graph that equals a host tensor, and is cheaper to compute on the device than to send."""

    value: Value
    cost: int  #: the bytes of the inputs that it follows from


def constant_for(value: Value, tensor: Tensor) -> Optional[Tensor]:
    """Returns what programs hold in the place of this input. If the tensor differs from that, they no longer may."""
    node = value.node
    if node.constant is not None and not is_same(node.constant, tensor):
        node.constant = None
    return node.constant


class _FirstChoice(NamedTuple):
    """Remembers which offloaded value an operand has been in the first step, if any."""

    value: Optional[Value]


class Inputs:
    """Holds the inputs of the running step. The ``Tracker`` makes it.

    Each input is a copy of its tensor as that was when it was handed over.
    """

    def __init__(self, matcher: Matcher, results: Container[int]) -> None:
        """Takes ``results``, which has the identities of the tensors that the device has computed in earlier steps."""
        self._matcher = matcher
        self._results = results
        self.staging = Staging()  #: it makes the copies
        self.step: Step
        self.begin(HostLog(None), {})

    def begin(self, log: HostLog, halved: Dict[int, Tensor]) -> None:
        """Forgets all inputs. ``halved`` has the batch's tensors in float16, by the identity of the originals."""
        self.log, self._halved = log, halved
        self._taken: Dict[Tuple[int, str], Tuple[Tensor, Value]] = {}
        self._offloaded: Dict[int, Tuple[Tensor, Any, Offloaded]] = {}

    def has_taken(self, tensor: Tensor) -> bool:
        """Tells whether the step has used this host tensor as an operand on the device."""
        return (id(tensor), OPERAND) in self._taken

    def from_memory_of(self, tensor: Tensor) -> List[Tuple[Tensor, Value]]:
        """Returns each host tensor on the same storage that has become an input, with that input."""
        storage = storage_id(tensor)
        return [(each, value) for each, value in self._taken.values() if storage_id(each) == storage]

    def earlier(self, tensor: Tensor, purpose: str) -> Optional[Value]:
        """Returns the input that the tensor has become in this step, if it still has the same values."""
        _, value = self._taken.get((id(tensor), purpose), (None, None))
        return value if value is not None and is_same(self.step.known[value], tensor) else None

    def value(self, tensor: Tensor, purpose: str) -> Value:
        """Returns an input, or the value with which the device computes the same."""
        if purpose == OPERAND and tensor.numel() > SMALL and self._matcher.graph.offloads:
            offloaded = self._offloaded_as_before(tensor)
            if offloaded is not None:
                return offloaded
        return self.take(tensor, purpose)

    def take(self, tensor: Tensor, purpose: str) -> Value:
        """Returns an input with the tensor's present contents.

        It is a new one unless the step has made an equal one.
        """
        with no_dispatch():
            if tensor.layout is not torch.strided:
                return self._new(self.logged(to_dense, tensor), purpose)
            value = self.earlier(tensor, purpose)
            if value is not None:
                self.log.add_handover(tensor, value, purpose, is_new=False)
                return value
            if 0 in tensor.stride() and tensor.numel() > SMALL:
                return self._expanded(tensor, purpose)
            return self._new(tensor, purpose)

    def logged(self, op: Any, *args: Any) -> Tensor:
        """Runs an operator of our own as a part of the step's work on the host."""
        result = op(*args)
        self.log.add_operator(op, args, {}, result)
        return result

    def _expanded(self, tensor: Tensor, purpose: str) -> Value:
        """Returns the value of an expanded tensor. Only its distinct elements are sent, and the device expands them."""
        compact = tensor
        for dim, stride in enumerate(tensor.stride()):
            compact = compact if stride else self.logged(torch.ops.aten.slice.Tensor, compact, dim, 0, 1)
        value = self._new(compact, purpose)
        return self._matcher.derive(Tensor.expand, [value], TensorMetadata.of(tensor).dense(), tuple(tensor.shape))

    def _new(self, tensor: Tensor, purpose: str) -> Value:
        """Returns the step's next input of this form, and gives it the tensor's contents.

        A large tensor that follows neither from the batch nor from random numbers is a constant until it changes.
        """
        key = purpose, tensor.shape, tensor.dtype, tensor.stride()
        node = self._matcher.find(key)
        if node is None:
            node = self._matcher.add(key, Node(Kind.INPUT, [TensorMetadata.of(tensor).dense()]))
            node.line = users_line()
            may_stay = tensor.numel() > SMALL and id(tensor) not in self._results
            if not tensor.numel() or (may_stay and not self.log.varies(tensor)):
                node.constant = as_plain(tensor).detach().clone()
        self.give(node.results[0], tensor, purpose)
        self.log.add_handover(tensor, node.results[0], purpose, is_new=True)
        return node.results[0]

    def give(self, value: Value, tensor: Tensor, purpose: str, copy: Optional[Tensor] = None) -> None:
        """Makes ``tensor`` the step's input ``value``.

        A caller may bring a ``copy`` of the tensor that nobody will change.
        """
        step = self.step
        if copy is None:
            plain = as_plain(tensor)
            copy = constant_for(value, plain)
            if copy is None:
                foreseen = step.foreseen.get(value)
                is_foreseen = foreseen is not None and is_large(plain) and is_same(foreseen, plain)
                copy = foreseen if is_foreseen else self.staging.copy(value, plain)
            if id(tensor) in self._halved and not self.log.count_writes(tensor):
                step.halved[value] = self._halved[id(tensor)]
        step.known[value], self._taken[id(tensor), purpose] = copy, (tensor, value)
        if id(tensor) in self._results:
            step.carried.add(value)

    # Host tensors that the device can compute itself

    def offloaded(self, tensor: Tensor) -> Optional[Offloaded]:
        """Returns the value of the graph that equals this host tensor, unless the tensor has changed since."""
        _, state, offloaded = self._offloaded.get(id(tensor), (None, None, None))
        return offloaded if offloaded is not None and state == self._state_of(tensor) else None

    def note_offloaded(self, tensor: Tensor, offloaded: Offloaded) -> None:
        self._offloaded[id(tensor)] = tensor, self._state_of(tensor), offloaded

    def forget_offloaded(self, tensors: List[Any]) -> bool:
        """Ends offloading for the stage if any of these tensors is offloaded, and tells whether one was."""
        is_any = any(id(tensor) in self._offloaded for tensor in tensors)
        if is_any:
            self._matcher.graph.offloads = False
            self._offloaded.clear()
        return is_any

    def _state_of(self, tensor: Tensor) -> Any:
        return storage_id(tensor), self.log.count_writes(tensor)

    def _offloaded_as_before(self, tensor: Tensor) -> Optional[Value]:
        """Returns the tensor's offloaded value, if the first step has used the same one here.

        A branch on the host costs nothing, and one on the device a program. So the first branch ends offloading.
        """
        matcher, offloaded = self._matcher, self.offloaded(tensor)
        value = None if offloaded is None else offloaded.value
        key = "offloaded", tensor.shape, tensor.dtype
        first_choice = matcher.find(key) or matcher.add(key, _FirstChoice(value))
        if first_choice.value is value:
            return value
        matcher.graph.offloads = False
        return None
