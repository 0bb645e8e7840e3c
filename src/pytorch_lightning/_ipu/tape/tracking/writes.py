"""Turns writes in place into new values, since the calls of a graph have no side effects."""

from typing import Any, Callable, Dict, List, Set, Tuple

import torch
from torch import Tensor

from ...base.errors import refusal
from ...base.modes import plain_torch
from ...base.private import no_dispatch
from ...base.storages import storage_id
from ...base.tensors import is_same
from .. import stand_ins
from ..derivatives import is_leaf
from ..graph import TensorMetadata, Value
from ..stand_ins import Handle, Link, Memory, StandIn
from .values import ValueTracker
from .views import replace_selection, root_of


class WriteTracker(ValueTracker):
    """Gives a memory a new value for each write, whether it belongs to a stand-in, a weight or a real tensor."""

    writes_weights: bool  #: whether the step's program can keep what is written to a buffer
    #: Tells whether a weight may get a new value on the device although ``writes_weights`` is off.
    may_write: Callable[[str, Value], bool]
    #: The names of the running statistics that each replica keeps for itself. The module gets the first's.
    statistics: Set[str]
    #: The inputs whose ``.data`` the step has taken since it used them.
    _exposed: List[Tuple[Tensor, Value]]
    #: The memories of the tensors whose ``.data`` has been assigned.
    _sharing: List[Memory]

    def assign(self, tensor: Tensor, new: Value, is_statistic: bool = False) -> None:
        """Gives ``tensor``, and all tensors that share its memory, the value ``new``.

        ``is_statistic`` marks the running statistics of a batch norm, which may stay on the device in any case.
        """
        if type(tensor) is StandIn and tensor.handle.memory is None and torch.is_grad_enabled():
            tensor.handle.value = new
            if new.form.requires_grad and not tensor.requires_grad:
                tensor.requires_grad = True
            return
        is_known = self.is_on_device(tensor) or (tensor.requires_grad and self._weight_under(tensor) is not None)
        self._assign(self.handle(tensor) if is_known else self.adopt(tensor), new, is_statistic)

    def note_statistics(self, mean: Tensor, variance: Tensor) -> bool:
        """Notes the statistics that a batch norm is about to update, and tells whether the device keeps them."""
        if not (self.is_weight(mean) and self.is_weight(variance)):
            return False
        names = [self._weights.names[id(each)] for each in (mean, variance)]
        if self.writes_weights or all(map(self._weights.is_moving_average, names)):
            self.statistics.update(names)
            return True
        self.statistics.difference_update(names)
        return False

    def overwrite_weight(self, weight: Tensor, new: Value) -> None:
        """Does what :meth:`assign` does under ``no_grad``, but works the result out only once for all steps."""
        memory = self._weight_memory(self._weights.names[id(weight)], weight)
        key = WriteTracker.overwrite_weight, memory.value, new
        if key in self.graph.nodes and memory.link is None:
            self.repeat_write(weight, self.graph.nodes[key][0])
            return
        with torch.no_grad():
            self.assign(weight, new)
        self.graph.nodes[key] = [memory.value]

    def repeat_write(self, weight: Tensor, result: Value) -> None:
        """Gives a weight the value that writes under ``no_grad`` have made of its present one in an earlier step."""
        self._weight_memory(self._weights.names[id(weight)], weight).value = result
        if weight.requires_grad:
            self.owners[result] = weight

    def _assign(self, handle: Handle, new: Value, is_statistic: bool = False) -> None:
        """Writes ``new`` to the handle's place in its memory, and gives each history what torch would give it."""
        memory: Memory = handle.memory  # type: ignore[assignment]
        if memory.weight is not None:
            self._check_weight_write(memory, new, is_statistic)
        old, alias, owner = memory.value, handle.alias, self.owners.get(memory.value)
        if owner is not None and memory.host is None and id(owner) in self._host_leaves:
            self._await_value(memory, owner)
        is_recorded = new.form.requires_grad and torch.is_grad_enabled()
        is_unnoticed = alias is not None and alias.has_own_version
        if is_unnoticed:
            self._note_overwritten(memory)
        if is_recorded:
            memory.parts += (new,)
        whole = self._written(old, handle.value.form, new)
        if alias is not None or not torch.is_grad_enabled() or (owner is not None and is_leaf(old.node)):
            whole = self._with_history_of(old, whole)
        if alias is not None and torch.is_grad_enabled() and (is_recorded or alias.history is not None):
            alias.history, alias.seen = self._written(self._seen_through(alias, memory), handle.value.form, new), whole
        memory.value = whole
        if memory.link is not None:
            self._write_to_source(memory, is_unnoticed)
        part_gains_history = is_recorded and not handle.value.form.requires_grad
        if part_gains_history or (whole.form.requires_grad and not old.form.requires_grad):
            for each in self.step.kept():
                if each.handle.memory is memory and each.handle.alias is alias and each.is_leaf:
                    each.requires_grad = True

    def _write_to_source(self, memory: Memory, is_unnoticed: bool) -> None:
        """Passes a write to a linked copy on to the source of the copy."""
        link: Link = memory.link  # type: ignore[assignment]
        source, into, new = link.source, self.current(link.source), memory.value
        if link.positions is None:
            new = self._detached(new)
        else:
            form = into.form._replace(requires_grad=into.form.requires_grad or new.form.requires_grad)
            new = self.derive(replace_selection, [into, link.positions, new], form, link.dim)
        if is_unnoticed:
            self._note_overwritten(source.memory)  # type: ignore[arg-type]
        self._assign(source, new)
        memory.link = link._replace(seen=self.current(source))

    def _check_weight_write(self, memory: Memory, new: Value, is_statistic: bool) -> None:
        """Switches to a whole step, or moves the weight to the host, if the program could not make this write."""
        name: str = memory.weight  # type: ignore[assignment]
        is_trained = self._weights.tensors[name].requires_grad
        if is_trained and self.take_over_update is not None:
            self.take_over_update(f"the step changes the trained parameter `{name}`")
        may_differ = is_statistic or name in self.statistics
        if not (self.writes_weights or may_differ or is_trained or self.may_write(name, new)):
            self.leave_on_host(name)

    def drop_torchs_histories(self) -> None:
        """Detaches the buffers that TorchScript has written to.

        torch's own autograd is at work there too, and its history would outlast the step.
        """
        for name in self.weight_memories:
            if not self._weights.tensors[name].is_leaf:
                self._weights.tensors[name].detach_()

    # Uses of `.data`

    def expose(self, tensor: Tensor) -> None:
        """Notes that the step uses this host tensor's ``.data``, and may change what an earlier call has saved."""
        self._exposed += self.inputs.from_memory_of(tensor)

    def changed_unnoticed(self) -> Set[Value]:
        """Returns the values that torch's backward pass would find changed, without raising an error."""
        if self._exposed:
            with plain_torch():
                known = self.step.known
                self.overwritten.update(value for each, value in self._exposed if not is_same(known[value], each))
        return self.overwritten

    def share(self, tensor: Tensor, source: Tensor) -> None:
        """Links two tensors after ``tensor.data = source``, so that a write to either reaches the other."""
        origin, memory = self._aliased(self.handle(source), has_own_version=True), self.handle(tensor).memory
        if memory is origin.memory:  # as after `tensor.data += 1`
            return
        if memory is not None and memory.value.form.shape == origin.value.form.shape:
            memory.link = Link(origin, 0, None, origin.value)
            self._sharing.append(memory)

    def _end_sharing(self) -> None:
        """Undoes the links of :meth:`share`.

        Raises an error if two weights share a memory, since each has its own on the device.
        """
        holders: Dict[Memory, str] = {}
        for memory in self._sharing:
            self._follow_link(memory)
            origin: Any = memory
            while origin.link is not None:
                origin = origin.link.source.memory
            other = origin.weight or holders.get(origin)
            if memory.weight is not None and other is not None:
                raise refusal(
                    f"The step assigns to `{memory.weight}.data`, which then shares its memory with `{other}`. On an"
                    " IPU each weight has its own. Write `.data.copy_(...)`, or assign a `.clone()`.",
                    memory.value.node.line,
                )
            if memory.weight is not None:
                holders[origin] = memory.weight
        for memory in self._sharing:
            memory.link = None
        self._sharing = []

    def part_from_views(self, tensor: Tensor) -> None:
        """Gives the tensor a memory of its own, as assigning to its ``.data`` does. Its views keep the old one."""
        name = self._weights.names.get(id(tensor))
        if name in self.weight_memories:
            old = self.weight_memories[name]
            self.weight_memories[name], old.weight = Memory(self.step, old.value, name), None
        elif type(tensor) is StandIn:
            tensor.handle = Handle(self.step, self.value(tensor))
        elif name is None and not tensor.requires_grad:
            with no_dispatch():
                tensor.data = tensor.clone()

    # Real tensors

    def move_to_host(self, stand_in: StandIn) -> None:
        """Turns the stand-in into a real tensor at once, unless it has views."""
        self.value(stand_in)
        if stand_in.handle.memory is None:
            with plain_torch():
                stand_ins.become(stand_in, self.step.read(stand_in.handle.value).clone())
            self.results[id(stand_in)] = stand_in

    def leave_on_host(self, name: str) -> None:
        """Turns a weight into a real tensor, which gets what the step writes to it."""
        memory, tensor = self.weight_memories.pop(name, None), self._weights.leave_on_host(name)
        if memory is not None:
            memory.weight = None
            self._await_value(memory, tensor)
            self._stand_in_for(tensor, self._handle_into(memory, tensor))

    def _await_value(self, memory: Memory, tensor: Tensor) -> None:
        """Arranges that the real ``tensor`` gets the memory's last value when the step is delivered."""
        form = memory.value.form
        with no_dispatch(), torch.inference_mode(tensor.is_inference()):
            memory.host = torch.empty(0, dtype=form.dtype, device="cpu")
            memory.host.set_(tensor.untyped_storage(), form.offset, form.shape, form.stride)
        self._adopted[storage_id(tensor)], memory.root = memory, id(root_of(tensor))
        self.step.on_host.append(memory)

    def adopt(self, tensor: Tensor) -> Handle:
        """Returns a handle for a real tensor into which the step is about to write values of the device."""
        root = root_of(tensor)
        # If the backward pass needs what it has held, torch either fails or takes the new values.
        self.overwritten.update(value for _, value in self.inputs.from_memory_of(tensor))
        size = root.untyped_storage().nbytes() // root.element_size()
        whole = root
        if not root.numel() == TensorMetadata.of(root).span == size:  # it does not fill its storage
            with no_dispatch():
                whole = self.inputs.logged(torch.ops.aten.as_strided.default, root, [size], [1], 0)
        memory = Memory(self.step, self._input(whole))
        if id(root) in self.results:
            self.step.carried.add(memory.value)
        self._await_value(memory, whole)
        memory.root = id(root)
        handles = {id(each): (each, self._handle_into(memory, each)) for each in (root, tensor)}
        for each, handle in handles.values():
            self._stand_in_for(each, handle)
        return handles[id(tensor)][1]

    def _stand_in_for(self, tensor: Tensor, handle: Handle) -> None:
        """Turns a real tensor into a stand-in, so that a use between two steps finds its new values."""
        if type(tensor) is Tensor and not tensor.requires_grad:
            tensor.__class__, tensor.handle = StandIn, handle  # type: ignore[attr-defined]
            self.step.hold(tensor)
