"""Knows which value each tensor of a step has at the moment. Writes and views end here: the graph has neither."""

from typing import Any, Callable, Collection, Dict, Hashable, List, Optional, Protocol, Set, Tuple
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor

from ..base.errors import refusal, users_line
from ..base.modes import plain_torch
from ..base.private import base_of, no_dispatch, to_dense
from ..base.storages import count_users, storage_id
from . import stand_ins
from .derivatives import as_leaf, is_leaf
from .graph import Call, Form, Graph, Kind, Node, Operand, Value
from .plan import SMALL
from .script import HostLog, copy_of
from .stand_ins import Handle, Link, Memory, StandIn
from .step import Step
from .windows import Window, read_window, replace_window


class DeviceWeights(Protocol):
    tensors: Dict[str, Tensor]
    names: Dict[int, str]  #: by the identity of the tensor

    def note_use(self, tensor: Tensor) -> None:
        """Brings a host tensor up to date if it is a view of a weight."""

    def leave_on_host(self, name: str) -> Tensor: ...


def pass_gradient(old: Tensor, new: Tensor) -> Tensor:
    """What a write that autograd does not see leaves: the new values, with the gradient of the old."""
    finite = torch.where(old.isfinite(), old, 0.0)
    return new.detach() + (finite - finite.detach())


def _window(form: Form, base: Form) -> Window:
    return Window(tuple(form.shape), form.stride, form.offset - base.offset)


def is_same(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return torch.equal(first, second) or bool(((first == second) | ((first != first) & (second != second))).all())


class Tracker:
    """Works with the handlers of tensor subclasses switched off."""

    def __init__(self, weights: DeviceWeights) -> None:
        self.graph, self._weights = Graph(), weights
        self._weight_leaves: Dict[Hashable, Value] = {}
        self._weight_values: Dict[str, Tuple[Callable[[], Any], bool, Value]] = {}
        self._adopted: Dict[int, Memory] = {}  # real tensors that await a value, by their storage
        self.results: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  #: those that the user has kept
        self.step: Step
        self.log: HostLog
        self.undecided: Dict[int, Callable[[], None]] = {}

    def begin(self, step: Step, halved: Dict[int, Tensor], writes_weights: bool) -> None:
        """``halved`` has the batch's tensors in float16, by their identity."""
        self.step, self.log, self.place = step, HostLog(step.batch), self.graph.start
        self.writes_weights, self._halved = writes_weights, halved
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
        self._host_leaves: Dict[int, Tuple[Tensor, Memory]] = {}
        self._counts: Dict[int, int] = {}
        self._inputs: Dict[Tuple[int, str], Tuple[Tensor, Value]] = {}
        self._weight_memories: Dict[str, Memory] = {}
        self.padded: Dict[Value, Value] = {}  #: the data of packed sequences, and what it was packed from
        if self._adopted:
            self._adopted = {key: memory for key, memory in self._adopted.items() if memory in memory.step.on_host}

    # Matching

    def find(self, key: Hashable) -> Any:
        """What the same occurrence of ``key`` has been in an earlier step, or ``None``."""
        nodes = self.graph.nodes.get(key)
        if nodes is not None:
            count = self._counts.get(id(nodes), 0)
            if count < len(nodes):
                self._counts[id(nodes)] = count + 1
                return nodes[count]
        return None

    def add(self, key: Hashable, node: Any) -> Any:
        nodes = self.graph.nodes.setdefault(key, [])
        nodes.append(node)
        self._counts[id(nodes)] = len(nodes)
        return node

    def derive(self, func: Callable, operands: List[Value], form: Form, *constants: Any) -> Value:
        """A call of our own, which needs no rehearsal."""
        key = (func, self.place, *operands, form, constants)
        node = self.find(key)
        if node is None:
            arguments: Any = (*map(Operand, range(len(operands))), *constants), {}
            node = self.add(key, Call(func, arguments, operands, [form], self.place))
            node.line = users_line()
        return node.results[0]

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
        if counts_leaves and type(tensor) is Tensor and tensor.requires_grad and tensor.is_leaf:
            return True
        return bool(self._adopted) and storage_id(tensor) in self._adopted

    def is_plain_host_tensor(self, tensor: Tensor) -> bool:
        """Tells whether the host has its values, and no gradient passes through it."""
        return type(tensor) is Tensor and not tensor.requires_grad and not self.is_on_device(tensor)

    def has_taken(self, tensor: Tensor) -> bool:
        """Whether the step has used this host tensor on the device."""
        return (id(tensor), "operand") in self._inputs

    def value(self, tensor: Tensor, purpose: str = "operand") -> Value:
        if type(tensor) is StandIn:
            handle = tensor.handle
            if handle.step is not self.step:
                self._take_over(tensor)
            return handle.value if handle.memory is None else self.current(handle)
        name = self._weights.names.get(id(tensor))
        if name is not None:
            if name in self.outdated or name in self._weight_memories:
                return self.handle(tensor).value
            return self._weight(name, tensor)
        if self.is_on_device(tensor) or (tensor.requires_grad and self._weight_under(tensor) is not None):
            return self.handle(tensor).value
        return self._input(tensor, purpose)

    def _weight(self, name: str, tensor: Tensor) -> Value:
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
        if key not in self._weight_leaves:
            form = Form.of(weight, int(weight.storage_offset()), requires_grad)
            self._weight_leaves[key] = Node(Kind.WEIGHT, [form], name=name).results[0]
        return self._weight_leaves[key]

    def _weight_memory(self, name: str, tensor: Tensor) -> Memory:
        self._before_use(name)
        memory = self._weight_memories.get(name)
        if memory is None:
            memory = self._weight_memories[name] = Memory(self.step, self._weight(name, tensor), name)
        elif memory.value.node.kind is Kind.WEIGHT:  # it may have been frozen
            memory.value = self._weight(name, tensor)
        elif tensor.requires_grad != (memory.value in self.owners):
            memory.value = self._as_leaf(memory.value, tensor)
        return memory

    def _before_use(self, name: Optional[str]) -> None:
        if name in self.outdated and self.take_over_update is not None:
            self.take_over_update(f"`{name}` is used after `optimizer.step()`")

    def _as_leaf(self, value: Value, owner: Tensor) -> Value:
        """Without its history. It collects a gradient if ``owner`` asks for one."""
        if value.form.requires_grad:
            value = self.derive(Tensor.detach, [value], value.form._replace(requires_grad=False))
        if owner.requires_grad:
            value = self.derive(as_leaf, [value], value.form._replace(requires_grad=True))
            self.owners[value] = owner
        return value

    def follow_flag(self, stand_in: StandIn) -> None:
        """Its ``requires_grad`` has been set."""
        value = self.value(stand_in)
        if value.form.requires_grad != stand_in.requires_grad:
            stand_in.handle = Handle(self.step, self._as_leaf(value, stand_in))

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

    def _input(self, tensor: Tensor, purpose: str) -> Value:
        if type(tensor) is not Tensor:
            self._weights.note_use(tensor)
        with no_dispatch():
            earlier = self._inputs.get((id(tensor), purpose))
            if tensor.layout is not torch.strided:
                return self._new_input(self._logged(to_dense, tensor), purpose)
            if earlier is not None and is_same(self.step.known[earlier[1]], tensor):
                return earlier[1]
            if 0 in tensor.stride() and tensor.numel() > SMALL:
                return self._expanded_input(tensor, purpose)
            value = self._new_input(tensor, purpose)
        self._inputs[id(tensor), purpose] = tensor, value
        return value

    def _logged(self, op: Any, *args: Any) -> Tensor:
        result = op(*args)
        self.log.add(op, args, {}, result)
        return result

    def _expanded_input(self, tensor: Tensor, purpose: str) -> Value:
        compact = tensor
        for dim, stride in enumerate(tensor.stride()):
            compact = compact if stride else self._logged(torch.ops.aten.slice.Tensor, compact, dim, 0, 1)
        value = self._new_input(compact, purpose)
        return self.derive(Tensor.expand, [value], Form.of(tensor).dense(), tuple(tensor.shape))

    def _new_input(self, tensor: Tensor, purpose: str) -> Value:
        key = purpose, tensor.shape, tensor.dtype, tensor.stride()
        node, step = self.find(key), self.step
        if node is None:
            node = self.add(key, Node(Kind.INPUT, [Form.of(tensor).dense()]))
            node.line = users_line()
            may_stay = tensor.numel() > SMALL and id(tensor) not in self.results
            if not tensor.numel() or (may_stay and not self.log.varies(tensor)):
                node.constant = tensor.detach().clone()
        if node.constant is not None and not is_same(node.constant, tensor):
            node.constant = None
        value = node.results[0]
        step.known[value] = copy_of(tensor) if node.constant is None else node.constant
        if id(tensor) in self.results:
            step.carried.add(value)
        if id(tensor) in self._halved and not self.log.has_written(tensor):
            step.halved[value] = self._halved[id(tensor)]
        self.log.add(value, (tensor,), {}, None)
        return value

    def promise(self, form: Form, find: Callable[[], Any]) -> Value:
        """An input whose values ``find`` gives, or puts among the step's known ones, when they are needed."""
        key = "operand", form.shape, form.dtype, form.stride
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

    def _placed(self, value: Value, form: Form) -> Value:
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
        if storage_id(tensor) in self._adopted:
            memory = self._adopted[storage_id(tensor)]
            self._take_over_memory(memory)
            if tensor.requires_grad and memory.value not in self.owners:
                memory.value = self._as_leaf(memory.value, tensor)
            return self._handle_into(memory, tensor)
        weight = None if id(tensor) in self._host_leaves else self._weight_under(tensor)
        if weight is not None:
            return self._handle_into(self.handle(weight).memory, tensor)  # type: ignore[arg-type]
        if id(tensor) not in self._host_leaves:
            value = self._input(tensor, "operand")
            if Form.of(tensor).span == tensor.numel():
                value = self._placed(value, Form.of(tensor, int(tensor.storage_offset())))
            self._host_leaves[id(tensor)] = tensor, Memory(self.step, self._as_leaf(value, tensor))
        memory = self._host_leaves[id(tensor)][1]
        return Handle(self.step, memory.value, memory)

    def _handle_into(self, memory: Memory, tensor: Tensor) -> Handle:
        handle = Handle(self.step, Value(memory.value.node, Form.of(tensor, int(tensor.storage_offset()))), memory)
        handle.base = None
        self.current(handle)
        return handle

    def current(self, handle: Handle) -> Value:
        memory = handle.memory
        if memory is None:
            return handle.value
        self._before_use(memory.weight)
        link = memory.link
        if link is not None and self.current(link.source) is not link.seen:
            memory.link = link._replace(seen=link.source.value)
            form = memory.value.form._replace(requires_grad=link.source.value.form.requires_grad)
            memory.value = self.derive(_select, [link.source.value, link.positions], form, link.dim)
        base = memory.value
        if base is not handle.base:
            form = handle.value.form._replace(requires_grad=base.form.requires_grad)
            value = base
            if form != base.form:
                value = self.derive(read_window, [base], form, _window(base.form, base.form), _window(form, base.form))
            if handle.detached_by and form.requires_grad:
                value = self.derive(Tensor.detach, [value], form._replace(requires_grad=False))
            handle.value, handle.base = value, base
        return handle.value

    def stand_in(self, value: Value, source: Optional[Tensor] = None, name: str = "", has_flag: bool = True) -> StandIn:
        """``source`` is the tensor that the call ``name`` has made it a view of."""
        if source is None or not self.is_on_device(source):
            handle = Handle(self.step, value)
        else:
            parent = self.handle(source)
            is_detached = name in ("data", "detach") or (parent.value.form.requires_grad > value.form.requires_grad)
            handle = Handle(self.step, value, parent.memory, parent.detached_by or (name if is_detached else ""))
        made = stand_ins.make(handle, has_flag and value.form.requires_grad)
        self.step.hold(made)
        return made

    def selection(self, tensor: Tensor, dim: int, index: Tensor) -> StandIn:
        """``tensor.index_select(dim, index)``, as a view."""
        source = self.handle(tensor)
        shape = [len(index) if axis == dim else size for axis, size in enumerate(tensor.shape)]
        requires_grad = source.value.form.requires_grad and torch.is_grad_enabled()
        form = Form.of(torch.empty(shape, dtype=tensor.dtype, device="meta"), 0, requires_grad)
        link = Link(source, dim, self.value(index), source.value)
        made = self.stand_in(self.derive(_select, [source.value, link.positions], form, dim))
        self.handle(made).memory.link = link  # type: ignore[union-attr]
        return made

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

    def _assign(self, handle: Handle, new: Value, is_statistic: bool = False) -> None:
        memory: Memory = handle.memory  # type: ignore[assignment]
        if memory.weight is not None:
            self._check_weight_write(memory, new, is_statistic)
        old, form, owner = memory.value, handle.value.form, self.owners.get(memory.value)
        if owner is not None and memory.host is None and id(owner) in self._host_leaves:
            self._await_value(memory, owner)
        whole = old.form._replace(requires_grad=True) if new.form.requires_grad > old.form.requires_grad else old.form
        if form[:4] == whole[:4]:
            new = self._placed(new, whole)
        else:
            new = self.derive(replace_window, [old, new], whole, _window(whole, whole), _window(form, whole))
        if handle.detached_by == "data":
            self.overwritten.add(old)
        if owner is not None and is_leaf(old.node):
            new = self._as_leaf(new, owner)
        elif old.form.requires_grad and (handle.detached_by or not torch.is_grad_enabled()):
            if handle.detached_by == "data":
                raise refusal(
                    "The step changes a tensor that has a gradient through `.data`, behind autograd's back, which an"
                    " IPU cannot follow. Write `x + (changed - x).detach()`, or change a `.detach().clone()` of it."
                )
            new = self.derive(pass_gradient, [old, new], whole)
        memory.value = new
        if memory.link is not None:
            source, dim, index, _ = memory.link
            into = self.current(source)
            form = into.form._replace(requires_grad=into.form.requires_grad or new.form.requires_grad)
            self._assign(source, self.derive(_unselect, [into, index, new], form, dim))
            memory.link = memory.link._replace(seen=self.current(source))
        if new.form.requires_grad > old.form.requires_grad:
            for each in self.step.kept():
                if each.handle.memory is memory and not each.handle.detached_by and each.is_leaf:
                    each.requires_grad = True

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
        if name in self._weight_memories:
            old = self._weight_memories[name]
            self._weight_memories[name], old.weight = Memory(self.step, old.value, name), None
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
        memory, tensor = self._weight_memories.pop(name, None), self._weights.leave_on_host(name)
        if memory is not None:
            memory.weight = None
            self._await_value(memory, tensor)
            self._stand_in_for(tensor, self._handle_into(memory, tensor))

    def _await_value(self, memory: Memory, tensor: Tensor) -> None:
        form = memory.value.form
        with no_dispatch(), torch.inference_mode(tensor.is_inference()):
            memory.host = torch.empty(0, dtype=form.dtype, device="cpu")
            memory.host.set_(tensor.untyped_storage(), form.offset, form.shape, form.stride)
        self._adopted[storage_id(tensor)] = memory
        self.step.on_host.append(memory)

    def adopt(self, tensor: Tensor) -> Handle:
        """The step writes values of the device into a real tensor."""
        root = tensor if base_of(tensor) is None else base_of(tensor)
        size = root.untyped_storage().nbytes() // root.element_size()
        whole = root
        if not root.numel() == Form.of(root).span == size:
            with no_dispatch():
                whole = self._logged(torch.ops.aten.as_strided.default, root, [size], [1], 0)
        memory = Memory(self.step, self._input(whole, "operand"))
        if id(root) in self.results:
            self.step.carried.add(memory.value)
        self._await_value(memory, whole)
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
        memories = self._weight_memories.items()
        return {name: memory.value for name, memory in memories if memory.value.node.kind is not Kind.WEIGHT}

    def end(self) -> List[Value]:
        """The values of all that outlives the step."""
        step = self.step
        self.log, self._inputs, self._halved = HostLog(None), {}, {}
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
        return wanted


def _select(tensor: Tensor, index: Tensor, dim: int) -> Tensor:
    return tensor.index_select(dim, index)


def _unselect(tensor: Tensor, index: Tensor, part: Tensor, dim: int) -> Tensor:
    return tensor.scatter(
        dim, index.view([-1 if axis == dim else 1 for axis in range(part.dim())]).expand_as(part), part
    )
