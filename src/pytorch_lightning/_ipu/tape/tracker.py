"""Knows which value each tensor of a step has at the moment. Writes and views end here: the graph has neither."""

from typing import Any, Callable, Collection, Dict, List, Optional, Protocol, Set, Tuple
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor

from ..base.errors import refusal
from ..base.modes import plain_torch
from ..base.private import base_of, no_dispatch
from ..base.storages import count_users, storage_id
from ..base.tensors import is_same
from . import stand_ins
from .derivatives import as_leaf, is_leaf
from .graph import Call, Graph, Kind, Node, TensorMetadata, Value
from .host_log import HostLog
from .inputs import OPERAND, Inputs
from .matching import Matcher
from .stand_ins import Alias, Handle, Link, Memory, StandIn
from .step import Step
from .subclasses import is_users
from .windows import Window, read_window, replace_window


class DeviceWeights(Protocol):
    tensors: Dict[str, Tensor]
    names: Dict[int, str]  #: by the identity of the tensor

    def note_use(self, tensor: Tensor) -> None:
        """Brings a host tensor up to date if it is a view of a weight."""

    def leave_on_host(self, name: str) -> Tensor: ...


def pass_gradient(old: Tensor, new: Tensor) -> Tensor:
    """What a write that autograd does not see leaves: the new values, with the gradient of the old."""
    finite = torch.where(old.detach().isfinite(), old, 0.0)
    return new.detach() + (finite - finite.detach())


def _window(form: TensorMetadata, base: TensorMetadata) -> Window:
    return Window(tuple(form.shape), form.stride, form.offset - base.offset)


class Tracker(Matcher):
    """Works with the handlers of tensor subclasses switched off."""

    def __init__(self, weights: DeviceWeights, graph: Graph) -> None:
        super().__init__(graph)
        self._weights = weights
        self._weight_values: Dict[str, Tuple[Callable[[], Any], bool, Value]] = {}
        self._adopted: Dict[int, Memory] = {}  # real tensors that await a value, by their storage
        self.results: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  #: those that the user has kept
        #: The stand-in behind each instance of a user's subclass, by the identity of that instance.
        self.shells: Dict[int, Tuple[Any, Tensor]] = {}
        self.step: Step
        self.inputs = Inputs(self, self.results)
        self.log: HostLog
        self.undecided: Dict[int, Callable[[], None]] = {}

    def begin(self, step: Step, halved: Dict[int, Tensor], writes_weights: bool) -> None:
        """``halved`` has the batch's tensors in float16, by their identity."""
        self.restart()
        self.step = self.inputs.step = step
        self.log, self.writes_weights = HostLog(step.batch), writes_weights
        self.inputs.begin(self.log, halved)
        if self.shells:  # a step has failed
            self._drop_shells()
        #: Which new values the weights may get in any case, since the step makes the update itself.
        self.may_write: Callable[[str, Value], bool] = lambda name, value: False
        #: Those that PopART is going to change, although the step has called the optimizer already.
        self.outdated: Collection[str] = ()
        #: Has the step make the update itself, and is told why.
        self.take_over_update: Optional[Callable[[str], Any]] = None
        #: Host tensors that may turn out to be weights, by their identity. Each has a function that settles it.
        self.undecided = {}
        self.owners: Dict[Value, Tensor] = {}  #: whose ``.grad`` gets the gradient of a value
        self.overwritten: Set[Value] = set()  #: through ``.data``
        self._exposed: List[Tuple[Tensor, Value]] = []  # inputs whose `.data` the step has taken since their use
        self._aliases: Dict[int, Tuple[Tensor, Alias]] = {}  # of real tensors, by their identity
        self._sharing: List[Memory] = []  # those of tensors whose `.data` has been assigned
        self._host_leaves: Dict[int, Tuple[Tensor, Memory]] = {}
        self.weight_memories: Dict[str, Memory] = {}
        self.padded: Dict[Value, Value] = {}  #: the data of packed sequences, and what it was packed from
        if self._adopted:
            self._adopted = {key: memory for key, memory in self._adopted.items() if memory in memory.step.on_host}

    @property
    def is_in_plain_state(self) -> bool:
        """Whether each real tensor but the weights has its own values, and each weight may be used."""
        return not (self._adopted or self.undecided or self.outdated or self.padded or self.shells or self._sharing)

    def count_special_cases(self) -> int:
        """Returns a number that grows with each aliasing of real tensors that the step makes."""
        return len(self._host_leaves) + len(self._aliases) + len(self._exposed) + len(self.overwritten)

    # From tensors to values

    def is_weight(self, tensor: Optional[Tensor]) -> bool:
        return id(tensor) in self._weights.names

    def is_on_device(self, tensor: Tensor, counts_leaves: bool = True) -> bool:
        """So is a host tensor that collects a gradient: the way from it to the loss has to be on the tape."""
        if type(tensor) is StandIn or id(tensor) in self._weights.names:
            return True
        if id(tensor) in self.undecided:
            self.undecided.pop(id(tensor))()
            return self.is_on_device(tensor)
        if id(tensor) in self.shells:
            return self.is_on_device(self.shells[id(tensor)][1], counts_leaves)
        if (
            counts_leaves
            and tensor.requires_grad
            and tensor.is_leaf
            and (type(tensor) is Tensor or is_users(type(tensor)))
        ):
            return True
        return bool(self._adopted) and storage_id(tensor) in self._adopted

    def is_plain_host_tensor(self, tensor: Tensor) -> bool:
        """Tells whether the host has its values, and no gradient passes through it."""
        return type(tensor) is Tensor and not tensor.requires_grad and not self.is_on_device(tensor)

    def value(self, tensor: Tensor, purpose: str = OPERAND) -> Value:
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

    def _weight(self, name: str, tensor: Tensor) -> Value:
        if self.log.witness is not None:
            self.log.witness.note_weight(tensor)
        requires_grad, known = tensor.requires_grad, self._weight_values.get(name)
        if known is None or known[0]() is not tensor or known[1] != requires_grad:
            known = self._weight_values[name] = ref(tensor), requires_grad, self.stored_value(tensor)
        if requires_grad:
            self.owners[known[2]] = tensor
        return known[2]

    def follow_weights(self) -> None:
        """They may have other shapes or types."""
        self._weight_values.clear()

    def stored_value(self, weight: Tensor) -> Value:
        """As a step finds it."""
        name, requires_grad = self._weights.names[id(weight)], weight.requires_grad
        key = name, weight.shape, weight.dtype, weight.stride(), requires_grad
        if key not in self.graph.weight_leaves:
            form = TensorMetadata.of(weight, int(weight.storage_offset()), requires_grad)
            self.graph.weight_leaves[key] = Node(Kind.WEIGHT, [form], name=name).results[0]
        return self.graph.weight_leaves[key]

    def _weight_memory(self, name: str, tensor: Tensor) -> Memory:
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

    def _before_use(self, name: Optional[str]) -> None:
        if name in self.outdated and self.take_over_update is not None:
            self.take_over_update(f"`{name}` is used after `optimizer.step()`")

    def _detached(self, value: Value) -> Value:
        if not value.form.requires_grad:
            return value
        return self.derive(Tensor.detach, [value], value.form._replace(requires_grad=False))

    def _with_flag(self, value: Value) -> Value:
        """The result has ``requires_grad``, and passes no gradient on."""
        return self.derive(as_leaf, [self._detached(value)], value.form._replace(requires_grad=True))

    def _as_leaf(self, value: Value, owner: Tensor) -> Value:
        """Without its history. It collects a gradient if ``owner`` asks for one."""
        if not owner.requires_grad:
            return self._detached(value)
        value = self._with_flag(value)
        self.owners[value] = owner
        return value

    def _with_history_of(self, old: Value, new: Value) -> Value:
        """A write that autograd does not see gives a tensor the values of ``new``, and leaves it its history."""
        if old in self.owners and is_leaf(old.node):
            return self._as_leaf(new, self.owners[old])
        new = self._detached(new)
        return self.derive(pass_gradient, [old, new], old.form) if old.form.requires_grad else new

    def follow_flag(self, stand_in: StandIn) -> None:
        """Its ``requires_grad`` has been set."""
        if self.value(stand_in).form.requires_grad != stand_in.requires_grad:
            stand_in.handle = self._leaf_handle(stand_in.handle, stand_in)

    def _leaf_handle(self, handle: Handle, owner: Tensor) -> Handle:
        """The same place in the same memory, where the history now begins."""
        leaf, memory = self._as_leaf(handle.value, owner), handle.memory
        if memory is None or leaf.form.span < leaf.form.size:  # torch refuses to write to an expanded tensor
            return Handle(self.step, leaf)
        alias = Alias(handle.alias is not None and handle.alias.has_own_version)
        if owner.requires_grad:
            alias.history, alias.seen = self._written(self._detached(memory.value), leaf.form, leaf), memory.value
        return Handle(self.step, leaf, memory, alias)

    def _weight_under(self, tensor: Tensor) -> Optional[Tensor]:
        """The weight that ``tensor`` is a view of. Any other way to a weight was taken outside the step."""
        storage = storage_id(tensor)
        weight = next((each for each in self._weights.tensors.values() if storage_id(each) == storage), None)
        functions, seen = [tensor.grad_fn] if weight is None and torch.is_grad_enabled() else [], set()
        while functions:
            function: Any = functions.pop()
            if function is not None and function not in seen:
                seen.add(function)
                functions += [following for following, _ in function.next_functions]
                name = self._weights.names.get(id(getattr(function, "variable", None)))
                if name is not None:
                    raise refusal(
                        f"This tensor was computed from `{name}` outside the step, so its gradient would not reach"
                        " the IPU. Compute it inside the step, or `.detach()` it."
                    )
        return weight

    def _input(self, tensor: Tensor) -> Value:
        self._weights.note_use(tensor)
        return self.inputs.take(tensor, OPERAND)

    def give_number(self, leaf: Value, number: Any) -> None:
        """Gives a number its value for this step. A constant that has changed becomes an input for good."""
        self.step.known[leaf] = number
        if leaf.node.constant != number:
            leaf.node.constant = None

    def promise(self, form: TensorMetadata, find: Callable[[], Any]) -> Value:
        """An input whose values ``find`` gives, or puts among the step's known ones, when they are needed."""
        key = OPERAND, form.shape, form.dtype, form.stride
        node = self.find(key) or self.add(key, Node(Kind.INPUT, [form._replace(offset=0, requires_grad=False).dense()]))
        node.constant, value = None, node.results[0]
        self.step.promised[value] = find
        self.step.carried.add(value)
        return value

    def _from_earlier_step(self, step: Step, value: Value) -> Value:
        return self.promise(value.form, lambda: step.read(value))

    def _take_over(self, stand_in: StandIn) -> None:
        """Of a tensor that an earlier step has left, and the device has yet to compute."""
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
        if memory.step is not self.step:
            earlier, form = memory.step, memory.value.form
            if memory in earlier.on_host:
                earlier.on_host.remove(memory)
            value = self._from_earlier_step(earlier, memory.value)
            memory.step, memory.value = self.step, self._placed(value, form)
            self.step.on_host.append(memory)

    def _placed(self, value: Value, form: TensorMetadata) -> Value:
        """The same values, as they lie in a memory."""
        if value.form[:4] == form[:4]:
            return value
        return self.derive(Tensor.clone, [value], form._replace(requires_grad=value.form.requires_grad))

    # Views

    def handle(self, tensor: Tensor) -> Handle:
        """Of a tensor that is on the device. It has a memory."""
        if type(tensor) is StandIn:
            self.value(tensor)
            handle = tensor.handle
            if handle.memory is None:
                handle.memory, handle.base = Memory(self.step, handle.value), handle.value
            return handle
        name = self._weights.names.get(id(tensor))
        if name is not None:
            memory = self._weight_memory(name, tensor)
            return Handle(self.step, memory.value, memory)
        if id(tensor) in self.shells:
            return self.handle(self.shells[id(tensor)][1])
        if storage_id(tensor) in self._adopted:
            memory = self._adopted[storage_id(tensor)]
            self._take_over_memory(memory)
            if id(_root_of(tensor)) != memory.root:
                return self._handle_into(memory, tensor, self._alias_of(_root_of(tensor)))
            if tensor.requires_grad and tensor.is_leaf and base_of(tensor) is None and memory.value not in self.owners:
                memory.value = self._as_leaf(memory.value, tensor)
            return self._handle_into(memory, tensor)
        weight = None if id(tensor) in self._host_leaves else self._weight_under(tensor)
        if weight is not None:
            return self._view_of_weight(weight, tensor)
        if id(tensor) not in self._host_leaves:
            value = self._input(tensor)
            if TensorMetadata.of(tensor).span == tensor.numel():
                value = self._placed(value, TensorMetadata.of(tensor, int(tensor.storage_offset())))
            self._host_leaves[id(tensor)] = tensor, Memory(self.step, self._as_leaf(value, tensor))
        memory = self._host_leaves[id(tensor)][1]
        return Handle(self.step, memory.value, memory)

    def _view_of_weight(self, weight: Tensor, view: Tensor) -> Handle:
        """``view`` is a real tensor from outside the step, and has ``requires_grad``."""
        memory: Memory = self.handle(weight).memory  # type: ignore[assignment]
        if id(view) in self.results or (base_of(view) is weight and not view.is_leaf):
            return self._handle_into(memory, view)
        root = _root_of(view)
        if root is weight:  # it was taken under `no_grad`
            return self._handle_into(memory, view, self._alias_of(view))
        if id(root) not in self._aliases:
            leaf = self._leaf_handle(self._handle_into(memory, root, Alias(has_own_version=True)), root)
            self._aliases[id(root)] = root, leaf.alias or Alias()
        return self._handle_into(memory, view, self._alias_of(root))

    def _alias_of(self, root: Tensor) -> Alias:
        """A real tensor does not tell whether ``detach`` or ``.data`` has made it."""
        return self._aliases.setdefault(id(root), (root, Alias(has_own_version=True)))[1]

    def _handle_into(self, memory: Memory, tensor: Tensor, alias: Optional[Alias] = None) -> Handle:
        place = Value(memory.value.node, TensorMetadata.of(tensor, int(tensor.storage_offset())))
        handle = Handle(self.step, place, memory, alias)
        handle.base = None
        self.current(handle)
        return handle

    def current(self, handle: Handle) -> Value:
        memory = handle.memory
        if memory is None:
            return handle.value
        self._before_use(memory.weight)
        if memory.link is not None:
            self._follow_link(memory)
        if memory.value is not handle.base:
            whole = memory.value if handle.alias is None else self._seen_through(handle.alias, memory)
            form = handle.value.form._replace(requires_grad=whole.form.requires_grad)
            if form != whole.form:
                windows = _window(whole.form, whole.form), _window(form, whole.form)
                whole = self.derive(read_window, [whole], form, *windows)
            handle.value, handle.base = whole, memory.value
        return handle.value

    def _seen_through(self, alias: Alias, memory: Memory) -> Value:
        """The memory's values, with the history of the alias."""
        if alias.history is None:
            return self._detached(memory.value)
        if alias.seen is not memory.value:
            alias.history, alias.seen = self._with_history_of(alias.history, memory.value), memory.value
        return alias.history

    def _follow_link(self, memory: Memory) -> None:
        link: Link = memory.link  # type: ignore[assignment]
        source, old = self.current(link.source), memory.value
        if source is link.seen:
            return
        memory.link = link._replace(seen=source)
        if link.positions is None:
            self._note_overwritten(memory)
            memory.value = self._with_history_of(old, self._placed(source, old.form))
        else:
            form = old.form._replace(requires_grad=source.form.requires_grad)
            memory.value = self.derive(_select, [source, link.positions], form, link.dim)

    def stand_in(self, value: Value, source: Optional[Tensor] = None, name: str = "", has_flag: bool = True) -> StandIn:
        """``source`` is the tensor that the call ``name`` has made it a view of."""
        if source is None or not self.is_on_device(source):
            handle = Handle(self.step, value)
        else:
            parent = self.handle(source)
            alias = parent.alias
            if name in ("data", "detach"):
                # Beneath autograd, `.data` arrives as `detach`.
                alias = Alias(name == "data" or not has_flag or (alias is not None and alias.has_own_version))
            elif parent.value.form.requires_grad > value.form.requires_grad:
                alias = Alias(alias is not None and alias.has_own_version)
                if value.form.dtype == parent.value.form.dtype:  # torch leaves the flag to a view under `no_grad`
                    value = self._with_flag(value)
            handle = Handle(self.step, value, parent.memory, alias)
        made = stand_ins.make(handle, has_flag and value.form.requires_grad)
        self.step.hold(made)
        return made

    def real_memory(self, memory: Memory) -> Optional[Tensor]:
        """The host's tensor that it stands for, if there is one."""
        return memory.host if memory.weight is None else self._weights.tensors[memory.weight]

    def _aliased(self, handle: Handle, has_own_version: bool) -> Handle:
        return Handle(self.step, self._detached(handle.value), handle.memory, Alias(has_own_version))

    def selection(self, tensor: Tensor, dim: int, index: Tensor) -> StandIn:
        """``tensor.index_select(dim, index)``, as a view."""
        source = self.handle(tensor)
        shape = [len(index) if axis == dim else size for axis, size in enumerate(tensor.shape)]
        form = TensorMetadata.of(
            torch.empty(shape, dtype=tensor.dtype, device="meta"), 0, source.value.form.requires_grad
        )
        positions = self.value(index)
        made = self.stand_in(self.derive(_select, [source.value, positions], form, dim))
        self.handle(made).memory.link = Link(source, dim, positions, source.value)  # type: ignore[union-attr]
        return made

    # Subclasses

    def add_shell(self, shell: Tensor, inner: StandIn) -> None:
        key = id(shell)
        self.shells[key] = ref(shell, lambda _: self.shells.pop(key, None)), inner

    def _drop_shells(self) -> None:
        """Outside a step nothing looks behind a shell, so each that is still there becomes a stand-in itself."""
        while self.shells:
            reference, inner = self.shells.popitem()[1]
            shell = reference()
            if shell is not None and type(inner) is StandIn:
                shell.own_class, shell.__class__, shell.handle = type(shell), StandIn, inner.handle
                inner.handle.step.hold(shell)

    # Writes

    def assign(self, tensor: Tensor, new: Value, is_statistic: bool = False) -> None:
        """Gives ``tensor``, and all that share its memory, new values."""
        if type(tensor) is StandIn and tensor.handle.memory is None and torch.is_grad_enabled():
            tensor.handle.value = new
            if new.form.requires_grad and not tensor.requires_grad:
                tensor.requires_grad = True
            return
        is_known = self.is_on_device(tensor) or (tensor.requires_grad and self._weight_under(tensor) is not None)
        self._assign(self.handle(tensor) if is_known else self.adopt(tensor), new, is_statistic)

    def overwrite_weight(self, weight: Tensor, new: Value) -> None:
        """Does what :meth:`assign` does under ``no_grad``, but works the result out only once for all steps."""
        memory = self._weight_memory(self._weights.names[id(weight)], weight)
        key = Tracker.overwrite_weight, memory.value, new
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
        if is_recorded and not handle.value.form.requires_grad or whole.form.requires_grad > old.form.requires_grad:
            for each in self.step.kept():
                if each.handle.memory is memory and each.handle.alias is alias and each.is_leaf:
                    each.requires_grad = True

    def _written(self, old: Value, place: TensorMetadata, part: Value) -> Value:
        """A whole memory, with ``part`` at ``place``."""
        whole = old.form._replace(requires_grad=True) if part.form.requires_grad > old.form.requires_grad else old.form
        if place[:4] == whole[:4]:
            return self._placed(part, whole)
        return self.derive(replace_window, [old, part], whole, _window(whole, whole), _window(place, whole))

    def _write_to_source(self, memory: Memory, is_unnoticed: bool) -> None:
        link: Link = memory.link  # type: ignore[assignment]
        source, into, new = link.source, self.current(link.source), memory.value
        if link.positions is None:
            new = self._detached(new)
        else:
            form = into.form._replace(requires_grad=into.form.requires_grad or new.form.requires_grad)
            new = self.derive(_unselect, [into, link.positions, new], form, link.dim)
        if is_unnoticed:
            self._note_overwritten(source.memory)  # type: ignore[arg-type]
        self._assign(source, new)
        memory.link = link._replace(seen=self.current(source))

    def _note_overwritten(self, memory: Memory) -> None:
        self.overwritten.update((memory.value, *memory.parts))

    def expose(self, tensor: Tensor) -> None:
        """The step uses the ``.data`` of this host tensor, and may change what an earlier call has saved."""
        self._exposed += self.inputs.from_memory_of(tensor)

    def changed_unnoticed(self) -> Set[Value]:
        """The values that torch's backward pass would find changed, without an error."""
        if self._exposed:
            with plain_torch():
                known = self.step.known
                self.overwritten.update(value for each, value in self._exposed if not is_same(known[value], each))
        return self.overwritten

    def share(self, tensor: Tensor, source: Tensor) -> None:
        """After ``tensor.data = source``, a write to either reaches the other."""
        origin, memory = self._aliased(self.handle(source), has_own_version=True), self.handle(tensor).memory
        if memory is not None and memory.value.form.shape == origin.value.form.shape:
            memory.link = Link(origin, 0, None, origin.value)
            self._sharing.append(memory)

    def _end_sharing(self) -> None:
        """Each weight has a memory of its own on the device."""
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

    def drop_torchs_histories(self) -> None:
        """Where TorchScript writes to a buffer, torch's own autograd is at work too, and would outlast the step."""
        for name in self.weight_memories:
            if not self._weights.tensors[name].is_leaf:
                self._weights.tensors[name].detach_()

    def move_to_host(self, stand_in: StandIn) -> None:
        """Makes it a real tensor at once, unless it has views."""
        self.value(stand_in)
        if stand_in.handle.memory is None:
            with plain_torch():
                stand_ins.become(stand_in, self.step.read(stand_in.handle.value).clone())
            self.results[id(stand_in)] = stand_in

    def part_from_views(self, tensor: Tensor) -> None:
        """Gives it a memory of its own, as assigning to its ``.data`` does. Its views keep the old one."""
        name = self._weights.names.get(id(tensor))
        if name in self.weight_memories:
            old = self.weight_memories[name]
            self.weight_memories[name], old.weight = Memory(self.step, old.value, name), None
        elif type(tensor) is StandIn:
            tensor.handle = Handle(self.step, self.value(tensor))
        elif name is None and not tensor.requires_grad:
            with no_dispatch():
                tensor.data = tensor.clone()

    def _check_weight_write(self, memory: Memory, new: Value, is_statistic: bool) -> None:
        name: str = memory.weight  # type: ignore[assignment]
        is_trained = self._weights.tensors[name].requires_grad
        if is_trained and self.take_over_update is not None:
            self.take_over_update(f"the step changes the trained parameter `{name}`")
        if not (self.writes_weights or is_statistic or is_trained or self.may_write(name, new)):
            self.leave_on_host(name)

    def leave_on_host(self, name: str) -> None:
        """The weight becomes a real tensor, and gets what the step writes to it."""
        memory, tensor = self.weight_memories.pop(name, None), self._weights.leave_on_host(name)
        if memory is not None:
            memory.weight = None
            self._await_value(memory, tensor)
            self._stand_in_for(tensor, self._handle_into(memory, tensor))

    def _await_value(self, memory: Memory, tensor: Tensor) -> None:
        form = memory.value.form
        with no_dispatch(), torch.inference_mode(tensor.is_inference()):
            memory.host = torch.empty(0, dtype=form.dtype, device="cpu")
            memory.host.set_(tensor.untyped_storage(), form.offset, form.shape, form.stride)
        self._adopted[storage_id(tensor)], memory.root = memory, id(_root_of(tensor))
        self.step.on_host.append(memory)

    def adopt(self, tensor: Tensor) -> Handle:
        """The step writes values of the device into a real tensor."""
        root = _root_of(tensor)
        # If the backward pass needs what it has held, torch either fails or takes the new values.
        self.overwritten.update(value for _, value in self.inputs.from_memory_of(tensor))
        size = root.untyped_storage().nbytes() // root.element_size()
        whole = root
        if not root.numel() == TensorMetadata.of(root).span == size:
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
        """So that a use between two steps finds its values."""
        if type(tensor) is Tensor and not tensor.requires_grad:
            tensor.__class__, tensor.handle = StandIn, handle  # type: ignore[attr-defined]
            self.step.hold(tensor)

    # The end of a step

    def weight_writes(self) -> Dict[str, Value]:
        if self._sharing:
            self._end_sharing()
        memories = self.weight_memories.items()
        return {name: memory.value for name, memory in memories if memory.value.node.kind is not Kind.WEIGHT}

    def end(self) -> List[Value]:
        """The values of all that outlives the step."""
        step = self.step
        self._drop_shells()
        self.log, self._aliases, self._exposed = HostLog(None), {}, []
        self.inputs.begin(self.log, {})
        self.owners, self._host_leaves, self.undecided, self.take_over_update = {}, {}, {}, None
        for memory in [each for each in step.on_host if count_users(each.host) == 1]:  # type: ignore[arg-type]
            step.on_host.remove(memory)
            del self._adopted[storage_id(memory.host)]  # type: ignore[arg-type]
            memory.host = None
        wanted = [memory.value for memory in step.on_host]
        for stand_in in step.kept():
            shared = stand_in.handle.memory
            if shared is None or (shared.host is None and shared.weight is None):
                wanted.append(self.current(stand_in.handle))
            elif stand_in.handle.alias is not None:  # no later step may lead a gradient through it to the weight
                stand_in.handle.value = self._detached(stand_in.handle.value)
        return wanted


def _root_of(tensor: Tensor) -> Tensor:
    base = base_of(tensor)
    return tensor if base is None else base


def shares_memory(node: Call, operand: int) -> List[Value]:
    """The results that, in torch, are views of this operand."""
    if node.func in (read_window, _select):
        return node.results if operand == 0 else []
    return [node.results[result] for result, source in node.sources.items() if source == operand]


def _select(tensor: Tensor, index: Tensor, dim: int) -> Tensor:
    return tensor.index_select(dim, index)


def _unselect(tensor: Tensor, index: Tensor, part: Tensor, dim: int) -> Tensor:
    return tensor.scatter(
        dim, index.view([-1 if axis == dim else 1 for axis in range(part.dim())]).expand_as(part), part
    )
