"""Does what a step asks of autograd, since torch's engine never sees a stand-in's history."""

from collections import OrderedDict
from typing import (
    Any,
    Callable,
    Collection,
    ContextManager,
    Dict,
    Iterable,
    List,
    NamedTuple,
    Optional,
    Protocol,
    Sequence,
)

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..base.errors import refusal
from ..base.modes import in_plain_torch
from ..base.private import accumulation_hooks, gradient_hooks, may_have_hooks, no_dispatch
from . import derivatives
from .graph import Call, Kind, Node, Value
from .shape_propagation import saved_by
from .tail import Tails
from .tracker import Tracker
from .tracking.views import shares_memory


class Pass(NamedTuple):
    """Describes one backward pass that a step asks for."""

    seeds: Dict[Value, Optional[Value]]  #: each root and its gradient, or ``None`` for 1
    inputs: Optional[List[Value]]  #: the only values that are to get a gradient, if the step names any
    keeps_graph: bool  #: torch's ``create_graph``
    divisor: int = 1  #: a gradient that is ``None`` is 1 divided by this


class GradientHolder(Protocol):
    """Has the weights' ``.grad``, and decides when a backward pass runs."""

    def backward(self, request: Pass) -> None:
        """Runs the pass, or notes it for later."""

    def before_read(self) -> None:
        """Is told that the step is about to use the gradient of a tensor that is no weight."""

    def gradient_of(self, weight: Tensor) -> Optional[Tensor]: ...

    def set_gradient(self, weight: Tensor, gradient: Optional[Tensor]) -> None: ...


class CustomBackward(Protocol):
    """The context of one call of a ``torch.autograd.Function``, whose ``backward`` is the user's Python."""

    def describe(self) -> str:
        """Returns a clause that names the function, for messages."""

    def derive(self, autograd: "Autograd", node: Call, given: Dict[int, Value], keeps_graph: bool) -> Dict[int, Value]:
        """Returns the gradients of the node's operands from those of its results. Both are keyed by position."""


class AutogradRecorder(Protocol):
    """The part of the ``Recorder`` that ``Autograd`` uses."""

    tracker: Tracker
    tails: Tails
    trains: bool

    def resumed(self) -> ContextManager: ...


def filled(like: Tensor, number: Any) -> Tensor:
    """Returns a contiguous tensor of ``number``, with the shape and the type of ``like``."""
    return torch.zeros_like(like, memory_format=torch.contiguous_format) + number


def unscaled(gradient: Tensor, scale: Any) -> Tensor:
    return (gradient.float() / scale).to(gradient.dtype)


def scaled(gradient: Tensor, scale: Any) -> Tensor:
    return (gradient.float() * scale).to(gradient.dtype)


class Autograd:
    """Adds backward passes to the graph, and calls the user's hooks and custom functions on the way.

    Each ``Recorder`` makes one. Call its methods with the recorder paused.
    """

    def __init__(self, recorder: AutogradRecorder) -> None:
        self._recorder, self._tracker = recorder, recorder.tracker
        self.interrupts_update = False  #: whether it serves a validation between two batches of one update
        self.reset()

    def reset(self) -> None:
        """Forgets the step's hooks, functions and gradients.

        Any stand-in that they still held would be fetched from the device.
        """
        self.gradient_holder: GradientHolder = _EvaluationGradients(self, self._tracker)
        self.functions: Dict[Node, CustomBackward] = {}  #: the step's calls of custom functions
        self._dead_ends: Dict[Node, str] = {}  # each with the name of the torch function
        self._hooks: Dict[Value, OrderedDict[int, Callable]] = {}

    def count_python_on_the_way(self) -> int:
        """Returns a number that grows with each custom function, hook or dead end that a backward pass may meet."""
        return len(self.functions) + len(self._hooks) + len(self._dead_ends)

    def register_hook(self, tensor: Tensor, hook: Callable) -> RemovableHandle:
        hooks = self._hooks.setdefault(self._tracker.value(tensor), OrderedDict())
        handle = RemovableHandle(hooks)
        hooks[handle.id] = hook
        return handle

    def retain_gradient(self, tensor: Tensor) -> None:
        self._tracker.owners.setdefault(self._tracker.value(tensor), tensor)

    def dead_end(self, result: Tensor, name: str) -> Tensor:
        """Returns a stand-in for a result that the host has computed from the device's values.

        The step may use it, but a backward pass that reaches it is refused.
        """
        tracker = self._tracker
        with no_dispatch():
            value = tracker.value(result.detach() if result.requires_grad else result)
        tracker.step.carried.add(value)
        value = tracker.derive(derivatives.as_leaf, [value], value.form._replace(requires_grad=True))
        self._dead_ends[value.node] = name
        return tracker.stand_in(value)

    def check_way_back(self, roots: Collection[Value]) -> None:
        """Raises an error if the backward pass from ``roots`` meets a dead end, or needs an overwritten value."""
        if self._tracker.changed_unnoticed():
            self._check_overwritten(roots)
        if not self._dead_ends:
            return
        for node in derivatives.with_gradient(roots):
            if node in self._dead_ends:
                raise refusal(
                    f"What `{self._dead_ends[node]}` does depends on the values of a tensor that the IPU computes, and"
                    " its result needs a gradient. An IPU program has fixed shapes and cannot stop halfway. Keep every"
                    " element and mask with `torch.where`, or call it on a `.detach()`ed tensor.",
                    node.line,
                )

    def python_on_the_way(self, roots: Iterable[Value]) -> Optional[str]:
        """Names a hook or a custom function that the backward pass from ``roots`` would call."""
        owners = self._tracker.owners if may_have_hooks(self._tracker.owners.values()) else {}
        hooked = {value: owner for value, owner in owners.items() if _has_hooks(owner)}
        if not (hooked or self._hooks or self.functions):
            return None
        for node in derivatives.with_gradient(list(roots)):
            if node in self.functions:
                return self.functions[node].describe()
            for value in node.results:
                if value in hooked or self._hooks.get(value):
                    return f"`{node.name}` has a gradient hook" if value in hooked else "a tensor has a gradient hook"
        return None

    def run_engine(
        self,
        roots: Sequence[Tensor],
        gradients: Sequence[Tensor],
        keeps_graph: bool,
        inputs: Sequence[Tensor],
        **how: bool,
    ) -> Any:
        """Does the work of torch's engine for ``backward`` and ``autograd.grad``, with the arguments that it gets."""
        tracker = self._tracker
        seeds: Dict[Value, Optional[Value]] = {}
        for position, (root, gradient) in enumerate(zip(roots, gradients)):
            if not root.requires_grad:
                raise RuntimeError(f"element {position} of tensors does not require grad and does not have a grad_fn")
            value = tracker.value(root)
            is_one = not tracker.is_on_device(gradient) and gradient.numel() == 1 and gradient.item() == 1
            seed = None if is_one else tracker.value(gradient)
            seeds[value] = self._added(value, seeds[value], seed) if value in seeds else seed
        targets = list(map(tracker.value, inputs))
        if how["accumulate_grad"]:
            for tensor in inputs:
                self.retain_gradient(tensor)
            return self.gradient_holder.backward(Pass(seeds, targets or None, keeps_graph))
        found = self._derive(Pass(seeds, targets, keeps_graph), None)
        if not (how["allow_unreachable"] or found.keys() >= {*targets}):
            raise RuntimeError("One of the differentiated Tensors appears to not have been used in the graph.")
        return tuple(tracker.stand_in(found[value]) if value in found else None for value in targets)

    def _added(self, root: Value, first: Optional[Value], second: Optional[Value]) -> Value:
        """Returns the sum of two gradients that are given for the same root."""
        return derivatives.add(self._tracker.graph, self._seed(root, first, None), self._seed(root, second, None))

    def _seed(self, root: Value, gradient: Optional[Value], scale: Optional[Value], divisor: int = 1) -> Value:
        """Returns the gradient with which a pass begins at ``root``, multiplied by the loss scale."""
        graph = self._tracker.graph
        gradient = gradient or graph.apply(filled, [root], False, 1 / divisor)
        return gradient if scale is None else graph.apply(scaled, [gradient, scale], gradient.form.requires_grad)

    def run(self, request: Pass, scale: Optional[Value], take: Callable[[Tensor, Value], None]) -> None:
        """Adds a backward pass to the graph.

        ``take`` gets each weight with its gradient, and other tensors get a ``.grad``. The gradients are ``scale``
        times as large on their way, and are divided by it at the end.
        """
        tracker, graph = self._tracker, self._tracker.graph
        for value, gradient in self._derive(request, scale).items():
            owner = tracker.owners[value]
            gradient = gradient if scale is None else graph.apply(unscaled, [gradient, scale], request.keeps_graph)
            if tracker.is_weight(owner):
                take(owner, gradient)
            else:
                earlier = None if owner.grad is None else tracker.value(owner.grad)
                owner.grad = tracker.stand_in(derivatives.add(graph, earlier, gradient))
            for hook in accumulation_hooks(owner):
                with self._recorder.resumed(), torch.set_grad_enabled(request.keeps_graph):
                    hook(owner)

    def run_for_finished(self, requests: List[Pass], scale: Optional[Value]) -> Dict[str, Value]:
        """Returns each weight's gradient from the passes of an earlier step, which had no Python on the way."""
        graph = self._tracker.graph
        found: Dict[str, Value] = {}
        for request in requests:
            seeds = self._seeds(request, scale)
            gradients = derivatives.propagate(graph, seeds, lambda value: value.node.kind is Kind.WEIGHT)
            for weight, gradient in gradients.items():
                if scale is not None:
                    gradient = graph.apply(unscaled, [gradient, scale], False)
                found[weight.node.name] = derivatives.add(graph, found.get(weight.node.name), gradient)
        return found

    def _seeds(self, request: Pass, scale: Optional[Value]) -> Dict[Value, Value]:
        return {root: self._seed(root, gradient, scale, request.divisor) for root, gradient in request.seeds.items()}

    def _derive(self, request: Pass, scale: Optional[Value]) -> Dict[Value, Value]:
        """Returns the gradient of each value that the pass is for."""
        tracker, owners = self._tracker, self._tracker.owners
        seeds = self._seeds(request, scale)
        self.check_way_back(seeds)
        inputs = None if request.inputs is None else {*request.inputs}

        def is_target(value: Value) -> bool:
            if inputs is not None:
                return value in inputs
            return value in owners and owners[value].requires_grad

        def run_hooks(value: Value, gradient: Value) -> Value:
            own = gradient_hooks(owners[value]) if value in owners else []
            for hook in (*own, *self._hooks.get(value, {}).values()):
                tensor = tracker.stand_in(gradient)
                result = self.run_users_python(hook, request.keeps_graph, tensor)
                gradient = tracker.value(tensor if result is None else result)
            return gradient

        def own_rule(node: Call, given: Dict[int, Value]) -> Optional[Dict[int, Value]]:
            context = self.functions.get(node)
            return None if context is None else context.derive(self, node, given, request.keeps_graph)

        is_for_update = self._recorder.trains and inputs is None and not request.keeps_graph
        cross = self._recorder.tails.cross if is_for_update else None
        arguments = tracker.graph, seeds, is_target, request.keeps_graph, run_hooks, own_rule, cross, _is_view_of_result
        has_tail = any(seed.node.cut is not None for seed in (*seeds, *seeds.values()))
        if has_tail or self.count_python_on_the_way() or may_have_hooks(owners.values()):
            return derivatives.propagate(*arguments)
        # Without Python on the way, the same pass gives the same nodes in every step.
        targets = tuple(filter(is_target, owners)) if request.inputs is None else tuple(request.inputs)
        key = derivatives.propagate, *seeds.items(), targets, request.keeps_graph
        return tracker.graph.once(key, derivatives.propagate, *arguments)

    def _check_overwritten(self, roots: Collection[Value]) -> None:
        """Raises an error if the backward pass needs a value that has been changed through ``.data``."""
        graph, changed = self._tracker.graph, set(self._tracker.overwritten)
        for node in derivatives.with_gradient(roots):
            if not isinstance(node, Call) or changed.isdisjoint((*node.operands, *node.results)):
                continue
            for index, operand in enumerate(node.operands):
                if operand in changed:
                    changed.update(shares_memory(node, index))
            if not changed.isdisjoint(graph.once((saved_by, node), in_plain_torch(saved_by), node)):
                raise refusal(
                    "The backward pass needs this call's operand or result, which has been changed through `.data`"
                    " since. torch would take the new values without noticing. Change it before this call, or change"
                    " a `.clone()`.",
                    node.line,
                )

    def run_users_python(self, function: Callable, keeps_graph: bool, *args: Any) -> Any:
        """Calls a hook or a custom ``backward``, and records its torch calls."""
        with self._recorder.resumed(), torch.set_grad_enabled(keeps_graph):
            return function(*args)


def _is_view_of_result(node: Node) -> bool:
    """Tells whether the node's only result is a view of another call's result."""
    if not (isinstance(node, Call) and node.operands and len(node.results) == 1):
        return False
    return bool(shares_memory(node, 0)) and not derivatives.is_leaf(node.operands[0].node)


def _has_hooks(tensor: Tensor) -> bool:
    return bool(gradient_hooks(tensor) or accumulation_hooks(tensor))


class _EvaluationGradients:
    """Holds the weights' gradients where no update follows, as in evaluation. They end with the step."""

    def __init__(self, autograd: Autograd, tracker: Tracker) -> None:
        self._autograd, self._tracker = autograd, tracker
        self._gradients: Dict[int, Optional[Tensor]] = {}

    def backward(self, request: Pass) -> None:
        self._autograd.run(request, None, self._add)

    def _refuse_within_update(self) -> None:
        if self._autograd.interrupts_update:
            raise refusal(
                "This validation runs between two batches of one update, and changes the weights' `.grad`, which that"
                " update would use. Call `torch.autograd.grad` in place of `backward`, or make `val_check_interval` a"
                " multiple of the batches of an update."
            )

    def _add(self, weight: Tensor, gradient: Value) -> None:
        self._refuse_within_update()
        tracker, earlier = self._tracker, self._gradients.get(id(weight))
        total = derivatives.add(tracker.graph, None if earlier is None else tracker.value(earlier), gradient)
        self._gradients[id(weight)] = tracker.stand_in(total)

    def before_read(self) -> None:
        pass

    def gradient_of(self, weight: Tensor) -> Optional[Tensor]:
        return self._gradients.get(id(weight))

    def set_gradient(self, weight: Tensor, gradient: Optional[Tensor]) -> None:
        self._refuse_within_update()
        self._gradients[id(weight)] = gradient
