"""Goes from the tensors of a step to values of the graph, and from values to stand-ins."""

from typing import Any, Callable, Dict, Optional, Tuple
from weakref import WeakValueDictionary

from torch import Tensor

from ...base.private import base_of
from ...base.storages import storage_id
from .. import stand_ins
from ..graph import Kind, Node, TensorMetadata, Value
from ..inputs import OPERAND, Inputs
from ..stand_ins import Alias, Handle, Link, Memory, OwningStep, StandIn
from ..subclasses import is_users
from .views import read_selection, root_of
from .weights import WeightTracker
from .wrappers import Wrappers


class ValueTracker(WeightTracker):
    """Finds the value of any tensor: a stand-in, a weight, a wrapper or a real tensor.

    A tensor counts as *on the device* if a torch call that takes it has to go onto the tape.
    """

    inputs: Inputs
    wrappers: Wrappers
    #: The real tensors that the device has computed and the user has kept, by their identity.
    results: "WeakValueDictionary[int, Tensor]"
    #: Host tensors that may turn out to be weights, by their identity. Each has a function that settles the question.
    undecided: Dict[int, Callable[[], None]]
    #: The memories of real tensors that await values of the device, by their storage.
    _adopted: Dict[int, Memory]
    #: The host tensors that have ``requires_grad``, by their identity.
    _host_leaves: Dict[int, Tuple[Tensor, Memory]]

    def is_on_device(self, tensor: Tensor, counts_leaves: bool = True) -> bool:
        """Tells whether a torch call that takes this tensor has to go onto the tape.

        With ``counts_leaves`` that also holds of a host tensor that collects a gradient, since the way from it to the
        loss has to be on the tape.
        """
        if type(tensor) is StandIn or id(tensor) in self._weights.names:
            return True
        if id(tensor) in self.undecided:
            self.undecided.pop(id(tensor))()
            return self.is_on_device(tensor)
        if id(tensor) in self.wrappers:
            _, inner = self.wrappers[id(tensor)]
            return self.is_on_device(inner, counts_leaves)
        if counts_leaves and tensor.requires_grad and tensor.is_leaf:
            kind = type(tensor)
            if kind is Tensor or is_users(kind):
                return True
        return bool(self._adopted) and storage_id(tensor) in self._adopted

    def is_plain_host_tensor(self, tensor: Tensor) -> bool:
        """Tells whether the host has the tensor's values, and no gradient passes through the tensor."""
        return type(tensor) is Tensor and not tensor.requires_grad and not self.is_on_device(tensor)

    def value(self, tensor: Tensor, purpose: str = OPERAND) -> Value:
        """Returns the tensor's present value. A host tensor becomes an input with this ``purpose``."""
        if type(tensor) is StandIn:
            handle = tensor.handle
            if handle.step is not self.step:
                self._take_over(tensor)
            return handle.value if handle.memory is None else self.current(handle)
        name = self._weights.names.get(id(tensor))
        if name is not None:
            if name in self.outdated or name in self.weight_memories:
                return self.handle(tensor).value
            return self._weight(name, tensor)
        if self.is_on_device(tensor) or (tensor.requires_grad and self._weight_under(tensor) is not None):
            return self.handle(tensor).value
        if type(tensor) is not Tensor:
            self._weights.note_use(tensor)
        return self.inputs.value(tensor, purpose)

    def handle(self, tensor: Tensor) -> Handle:
        """Returns the handle of a tensor that is on the device. The handle always has a memory."""
        if type(tensor) is StandIn:
            self.value(tensor)  # it brings the handle up to date
            handle = tensor.handle
            if handle.memory is None:
                handle.memory, handle.base = Memory(self.step, handle.value), handle.value
            return handle
        name = self._weights.names.get(id(tensor))
        if name is not None:
            memory = self._weight_memory(name, tensor)
            return Handle(self.step, memory.value, memory)
        if id(tensor) in self.wrappers:
            _, inner = self.wrappers[id(tensor)]
            return self.handle(inner)
        if storage_id(tensor) in self._adopted:
            return self._handle_of_adopted(tensor)
        weight = None if id(tensor) in self._host_leaves else self._weight_under(tensor)
        return self._handle_of_host_leaf(tensor) if weight is None else self._view_of_weight(weight, tensor)

    def _handle_of_adopted(self, tensor: Tensor) -> Handle:
        """Returns the handle of a real tensor whose storage awaits values of the device."""
        memory = self._adopted[storage_id(tensor)]
        self._take_over_memory(memory)
        if id(root_of(tensor)) != memory.root:
            return self._handle_into(memory, tensor, self._alias_of(root_of(tensor)))
        if tensor.requires_grad and tensor.is_leaf and base_of(tensor) is None and memory.value not in self.owners:
            memory.value = self._as_leaf(memory.value, tensor)
        return self._handle_into(memory, tensor)

    def _handle_of_host_leaf(self, tensor: Tensor) -> Handle:
        """Returns the handle of a host tensor that collects a gradient, and is no weight."""
        if id(tensor) not in self._host_leaves:
            value = self._input(tensor)
            if TensorMetadata.of(tensor).span == tensor.numel():
                value = self._placed(value, TensorMetadata.of(tensor, int(tensor.storage_offset())))
            self._host_leaves[id(tensor)] = tensor, Memory(self.step, self._as_leaf(value, tensor))
        _, memory = self._host_leaves[id(tensor)]
        return Handle(self.step, memory.value, memory)

    def _view_of_weight(self, weight: Tensor, view: Tensor) -> Handle:
        """Returns the handle of a view of a weight that was taken outside the step and has ``requires_grad``."""
        memory: Memory = self.handle(weight).memory  # type: ignore[assignment]
        if id(view) in self.results or (base_of(view) is weight and not view.is_leaf):
            return self._handle_into(memory, view)
        root = root_of(view)
        if root is weight:  # it was taken under `no_grad`
            return self._handle_into(memory, view, self._alias_of(view))
        if id(root) not in self._aliases:
            leaf = self._leaf_handle(self._handle_into(memory, root, Alias(has_own_version=True)), root)
            self._aliases[id(root)] = root, leaf.alias or Alias()
        return self._handle_into(memory, view, self._alias_of(root))

    def follow_flag(self, stand_in: StandIn) -> None:
        """Begins or ends the stand-in's history, after the step has set its ``requires_grad``."""
        if self.value(stand_in).form.requires_grad != stand_in.requires_grad:
            stand_in.handle = self._leaf_handle(stand_in.handle, stand_in)

    # Inputs

    def _input(self, tensor: Tensor) -> Value:
        self._weights.note_use(tensor)
        return self.inputs.take(tensor, OPERAND)

    def give_number(self, leaf: Value, number: Any) -> None:
        """Gives a number its value for this step. A constant that has changed becomes an input for good."""
        self.step.known[leaf] = number
        if leaf.node.constant != number:
            leaf.node.constant = None

    def promise(self, form: TensorMetadata, find: Callable[[], Any]) -> Value:
        """Returns an input whose contents are found when they are needed.

        ``find`` either returns them, or puts them among the step's known values.
        """
        key = OPERAND, form.shape, form.dtype, form.stride
        node = self.find(key) or self.add(key, Node(Kind.INPUT, [form._replace(offset=0, requires_grad=False).dense()]))
        node.constant, value = None, node.results[0]
        self.step.promised[value] = find
        self.step.carried.add(value)
        return value

    def _from_earlier_step(self, step: OwningStep, value: Value) -> Value:
        return self.promise(value.form, step.owe(value, self.step))

    def _take_over(self, stand_in: StandIn) -> None:
        """Makes a stand-in that an earlier step has left one of the running step. The device has yet to compute it."""
        handle = stand_in.handle
        memory = handle.memory
        if memory is not None and memory.weight in self._weights.tensors:
            handle.memory, handle.base = self.handle(self._weights.tensors[memory.weight]).memory, None
        elif memory is not None and memory.host is not None:
            self._take_over_memory(memory)
        else:
            handle.memory, handle.value = None, self._from_earlier_step(handle.step, handle.value)
        if handle.alias is not None and handle.alias.history is not None:
            handle.alias = Alias(handle.alias.has_own_version)
        handle.step = self.step
        self.step.hold(stand_in)

    def _take_over_memory(self, memory: Memory) -> None:
        """Has the running step write a real tensor's memory back, in the place of an earlier step."""
        if memory.step is not self.step:
            earlier, form = memory.step, memory.value.form
            if memory in earlier.on_host:
                earlier.on_host.remove(memory)
            value = self._from_earlier_step(earlier, memory.value)
            memory.step, memory.value = self.step, self._placed(value, form)
            self.step.on_host.append(memory)

    # Stand-ins

    def stand_in(self, value: Value, source: Optional[Tensor] = None, name: str = "", has_flag: bool = True) -> StandIn:
        """Returns a new stand-in for the value.

        If the value is a view, ``source`` is the tensor that it views, and ``name`` that of the torch function. Without
        ``has_flag`` the stand-in lacks ``requires_grad``, since torch's autograd is going to set that.
        """
        if source is None or not self.is_on_device(source):
            handle = Handle(self.step, value)
        else:
            parent = self.handle(source)
            alias = parent.alias
            if name in ("data", "detach"):
                # Beneath autograd, `.data` arrives as `detach`.
                alias = Alias(name == "data" or not has_flag or (alias is not None and alias.has_own_version))
            elif parent.value.form.requires_grad and not value.form.requires_grad:
                alias = Alias(alias is not None and alias.has_own_version)
                if value.form.dtype == parent.value.form.dtype:  # torch leaves the flag to a view under `no_grad`
                    value = self._with_flag(value)
            handle = Handle(self.step, value, parent.memory, alias)
        made = stand_ins.make(handle, has_flag and value.form.requires_grad)
        self.step.hold(made)
        return made

    def selection(self, tensor: Tensor, dim: int, index: Tensor) -> StandIn:
        """Returns ``tensor.index_select(dim, index)`` as a view, so that a write to either tensor reaches the other."""
        source = self.handle(tensor)
        shape = [len(index) if axis == dim else size for axis, size in enumerate(tensor.shape)]
        form = TensorMetadata.contiguous(shape, tensor.dtype, source.value.form.requires_grad)
        positions = self.value(index)
        made = self.stand_in(self.derive(read_selection, [source.value, positions], form, dim))
        self.handle(made).memory.link = Link(source, dim, positions, source.value)  # type: ignore[union-attr]
        return made
