"""Records a ``torch.autograd.Function`` in a step. Its ``forward`` and its ``backward`` both go onto the tape."""

from collections import OrderedDict
from typing import Any, Callable, Dict, List, Optional, Tuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.utils.hooks import RemovableHandle

from ..base.private import SingleLevelFunction
from .autograd import Autograd
from .derivatives import gradient_form
from .graph import Call, Operand, Value
from .recorder import Recorder


def with_own_gradient(outputs: List[Tensor], inputs: List[Tensor]) -> List[Tensor]:
    """Marks the outputs of a custom function in the graph.

    The function's ``backward`` leads their gradients to ``inputs``.
    """
    return [output.detach() for output in outputs]


def fitted(like: Tensor, gradient: Tensor) -> Tensor:
    """Returns the gradient with the shape and the type of ``like``, as torch's engine makes it."""
    return gradient.sum_to_size(like.shape).to(like.dtype).contiguous()


class Context(FunctionCtx):
    """The ``ctx`` of one call of a custom function, and the ``grad_fn`` of its results. :func:`apply` makes it."""

    def __init__(self, recorder: Recorder, function: Any, args: Tuple[Any, ...]) -> None:
        self._recorder, self._function = recorder, function
        self.needs_input_grad = tuple(isinstance(each, Tensor) and each.requires_grad for each in args)
        self.to_save: Any = ()
        self.dirty_tensors: Any = ()
        self.non_differentiable: Any = ()
        self.materialize_grads = True
        self._outputs: List[Any] = []  # a result's position in the node, or else a zero gradient's shape and type
        self._hooks: OrderedDict[int, Callable] = OrderedDict()

    @property
    def saved_tensors(self) -> Tuple[Optional[Tensor], ...]:
        return tuple(self.to_save)

    def name(self) -> str:
        return f"{self._function.__name__}Backward"

    def describe(self) -> str:
        """Returns a clause that names the function, for messages."""
        is_for_module = self._function.__name__ == "BackwardHookFunction"
        return "a module has a backward hook" if is_for_module else f"`{self._function.__name__}` has its own backward"

    def register_hook(self, hook: Callable) -> RemovableHandle:
        handle = RemovableHandle(self._hooks)
        self._hooks[handle.id] = hook
        return handle

    def attach(self, inputs: List[Value], outputs: Tuple[Any, ...]) -> Tuple[Any, ...]:
        """Returns the outputs of ``forward``, with a history that leads their gradients to :meth:`derive`."""
        tracker, fixed = self._recorder.tracker, set(map(id, self.non_differentiable))
        tensors = [each for each in outputs if isinstance(each, Tensor)]
        tensors = [each for each in tensors if each.is_floating_point() and id(each) not in fixed]
        if not tensors:
            return outputs
        values = list(map(tracker.value, tensors))
        key = with_own_gradient, tracker.place, len(values), *values, *inputs
        operands = list(map(Operand, range(len(values) + len(inputs))))
        arguments: Any = (operands[: len(values)], operands[len(values) :]), {}
        forms = [value.form._replace(requires_grad=True) for value in values]
        node = tracker.find(key)
        node = node or tracker.add(key, Call(with_own_gradient, arguments, values + inputs, forms, tracker.place))
        self._recorder.autograd.functions[node] = self
        made, positions = {}, {id(tensor): position for position, tensor in enumerate(tensors)}
        for tensor, value in zip(tensors, node.results):
            is_dirty = any(tensor is each for each in self.dirty_tensors)
            if is_dirty:
                tracker.assign(tensor, value)
            made[id(tensor)] = tensor if is_dirty else tracker.stand_in(value)
        self._outputs = [
            positions.get(id(each), (each.shape, each.dtype) if isinstance(each, Tensor) else None) for each in outputs
        ]
        own = {id(tensor) for tensor, value in zip(tensors, values) if value not in inputs}
        self.to_save = [made[id(each)] if id(each) in own else each for each in self.to_save]
        return tuple(made.get(id(each), each) for each in outputs)

    def derive(self, autograd: Autograd, node: Call, given: Dict[int, Value], keeps_graph: bool) -> Dict[int, Value]:
        """Runs the user's ``backward``, and returns the gradients of the node's operands by their positions."""
        tracker = self._recorder.tracker

        def incoming(output: Any) -> Optional[Tensor]:
            if output in given:
                return tracker.stand_in(given[output])
            if output is None or not self.materialize_grads:
                return None
            if isinstance(output, int):
                form = node.results[output].form
                return torch.zeros(form.shape, dtype=form.dtype)
            shape, dtype = output
            return torch.zeros(shape, dtype=dtype)

        gradients = tuple(map(incoming, self._outputs))
        passed = autograd.run_users_python(self._function.backward, keeps_graph, self, *gradients)
        passed = tuple(passed) if isinstance(passed, (tuple, list)) else (passed,)
        if len(passed) < len(self.needs_input_grad):
            raise RuntimeError(f"function {self.name()} returned {len(passed)} gradients for more inputs")
        for hook in list(self._hooks.values()):
            passed = autograd.run_users_python(hook, keeps_graph, passed, gradients) or passed
        needed = [each for each, needs in zip(passed, self.needs_input_grad) if needs]
        found = {}
        for index, gradient in enumerate(needed, start=len(node.results)):
            if gradient is not None:
                value, operand = tracker.value(gradient), node.operands[index]
                has, needs = value.form, gradient_form(operand)
                is_fit = (has.shape, has.dtype, has.stride) == (needs.shape, needs.dtype, needs.stride)
                found[index] = value if is_fit else tracker.graph.apply(fitted, [operand, value], keeps_graph)
        return found


def apply(recorder: Recorder, function: Any, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> Any:
    """Takes the place of ``function.apply`` in a step. Call this with the recorder paused."""
    context, tracker = Context(recorder, function, args), recorder.tracker
    inputs = [tracker.value(each) for each, needs in zip(args, context.needs_input_grad) if needs]
    with recorder.resumed(), torch.no_grad():
        if function.setup_context is SingleLevelFunction.setup_context:
            result = function.forward(context, *args, **kwargs)
        else:
            result = function.forward(*args, **kwargs)
            function.setup_context(context, args, result)
    if not (inputs and torch.is_grad_enabled()):
        return result
    return context.attach(inputs, result) if isinstance(result, tuple) else context.attach(inputs, (result,))[0]
