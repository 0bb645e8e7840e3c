"""Finds the values of the weights in a step."""

from typing import Any, Callable, Dict, List, NamedTuple, Optional, Protocol
from weakref import ref

import torch
from torch import Tensor

from ...base.errors import refusal
from ...base.storages import storage_id
from ..graph import Kind, Node, TensorMetadata, Value
from ..host_log import HostLog
from ..stand_ins import Memory
from .views import ViewTracker


class DeviceWeights(Protocol):
    """The parameters and buffers that the device holds, as far as the tape has to know them."""

    tensors: Dict[str, Tensor]
    names: Dict[int, str]  #: by the identity of the tensor

    def note_use(self, tensor: Tensor) -> None:
        """Brings a host tensor up to date if it is a view of a weight."""

    def is_moving_average(self, name: str) -> bool:
        """Tells whether a running statistic follows the latest batches, so that one replica's share of them will do."""

    def leave_on_host(self, name: str) -> Tensor:
        """Makes a weight a plain host tensor from now on, and returns that tensor."""


class _KnownLeaf(NamedTuple):
    """The leaf that was last found for a weight. It holds while the tensor and its flag stay the same."""

    tensor: Callable[[], Optional[Tensor]]  #: a weak reference
    requires_grad: bool
    value: Value


class WeightTracker(ViewTracker):
    """Has a leaf of the graph for each weight, and a memory for each weight that the step views or writes."""

    log: HostLog  #: the running step's calls on the host
    weight_memories: Dict[str, Memory]
    _weights: DeviceWeights
    _weight_values: Dict[str, _KnownLeaf]

    def is_weight(self, tensor: Optional[Tensor]) -> bool:
        return id(tensor) in self._weights.names

    def _weight(self, name: str, tensor: Tensor) -> Value:
        """Returns the weight's leaf, and notes that the step uses the weight."""
        if self.log.witness is not None:
            self.log.witness.note_weight(tensor)
        requires_grad = tensor.requires_grad
        known = self._weight_values.get(name)
        if known is None or known.tensor() is not tensor or known.requires_grad != requires_grad:
            known = self._weight_values[name] = _KnownLeaf(ref(tensor), requires_grad, self.stored_value(tensor))
        value = known.value
        if requires_grad:
            self.owners[value] = tensor
        return value

    def follow_weights(self) -> None:
        """Forgets which leaf each weight has, since the weights may have other shapes or types now."""
        self._weight_values.clear()

    def stored_value(self, weight: Tensor) -> Value:
        """Returns the weight's value at the start of a step, which is a leaf of the graph."""
        name, requires_grad = self._weights.names[id(weight)], weight.requires_grad
        key = name, weight.shape, weight.dtype, weight.stride(), requires_grad
        if key not in self.graph.weight_leaves:
            form = TensorMetadata.of(weight, int(weight.storage_offset()), requires_grad)
            self.graph.weight_leaves[key] = Node(Kind.WEIGHT, [form], name=name).results[0]
        return self.graph.weight_leaves[key]

    def _weight_memory(self, name: str, tensor: Tensor) -> Memory:
        """Returns the weight's memory in this step, up to date with the tensor's ``requires_grad``."""
        self._before_use(name)
        if self.log.witness is not None:
            self.log.witness.note_weight(tensor)
        memory = self.weight_memories.get(name)
        if memory is None:
            memory = self.weight_memories[name] = Memory(self.step, self._weight(name, tensor), name)
        elif memory.value.node.kind is Kind.WEIGHT:  # it may have been frozen
            memory.value = self._weight(name, tensor)
        elif (tensor.requires_grad and tensor.is_leaf) != (memory.value in self.owners):
            memory.value = self._as_leaf(memory.value, tensor)
        if memory.link is not None:
            self._follow_link(memory)
        return memory

    def _weight_under(self, tensor: Tensor) -> Optional[Tensor]:
        """Returns the weight that a real tensor is a view of, if there is one.

        Raises an error if the tensor was computed from a weight in another way, outside the step.
        """
        storage = storage_id(tensor)
        weight = next((each for each in self._weights.tensors.values() if storage_id(each) == storage), None)
        if weight is None and torch.is_grad_enabled():
            self._require_no_weight_in_history(tensor)
        return weight

    def _require_no_weight_in_history(self, tensor: Tensor) -> None:
        functions: List[Any] = [tensor.grad_fn]
        seen = set()
        while functions:
            function = functions.pop()
            if function is None or function in seen:
                continue
            seen.add(function)
            functions += [following for following, _ in function.next_functions]
            name = self._weights.names.get(id(getattr(function, "variable", None)))
            if name is not None:
                raise refusal(
                    f"This tensor was computed from `{name}` outside the step, so its gradient would not reach"
                    " the IPU. Compute it inside the step, or `.detach()` it."
                )

    def real_memory(self, memory: Memory) -> Optional[Tensor]:
        """Returns the weight or the real tensor that the memory stands for, if there is one."""
        return memory.host if memory.weight is None else self._weights.tensors[memory.weight]
