"""Runs an optimizer's own ``step`` on the tape, with its state among the weights on the device."""

import math
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence, Tuple

import torch
from torch import Tensor

from ..base.modes import plain_torch
from ..base.patching import replaced
from ..tape.graph import Form, Value
from ..tape.recorder import Recorder
from ..tape.stand_ins import StandIn
from .followers import Followers, has_followers
from .gradients import Gradients, WeightStore
from .host_state import with_inner
from .unscaling import as_float32

_FLOATS = (torch.float, torch.half)


def parameters_of(optimizer: Any) -> List[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def are_finite(*gradients: Tensor) -> Tensor:
    return torch.stack([(gradient * 0).sum().float() for gradient in gradients]).sum() == 0


def unless_overflow(new: Tensor, old: Tensor, is_finite: Tensor) -> Tensor:
    return torch.where(is_finite, new, old).contiguous()


class OptimizerSteps:
    """Call its methods with the recorder paused."""

    def __init__(self, weights: WeightStore, recorder: Recorder, gradients: Gradients, settle: Callable) -> None:
        """``settle`` has the device run the steps that wait for it."""
        self._weights, self._recorder, self._gradients, self._settle = weights, recorder, gradients, settle
        self._followers = Followers(weights, recorder, gradients)
        self._numbers: Dict[int, Tuple[int, Any]] = {}
        self.creates_state = False  #: whether the running step has made state that later ones will only change

    def _entries(self, optimizer: Any) -> Iterator[Tuple[str, Tensor, Dict[str, Any], str]]:
        """Each tensor of its state: the name on the device, its weight, and where it is kept."""
        for each in with_inner(optimizer):
            number = self._numbers.setdefault(id(each.state), (len(self._numbers), each.state))[0]
            for weight, state in each.state.items():
                name = self._weights.names.get(id(weight))
                for key, item in state.items() if name is not None and isinstance(state, dict) else ():
                    if isinstance(item, Tensor) and item.dtype in _FLOATS and item.numel():
                        yield f"_state.{number}." + f"{name}/{key}".replace(".", "/"), weight, state, key

    def _keep_on_device(self, name: str, tensor: Tensor) -> None:
        """The state is float32, as PopART's is: the square of a small gradient is zero in float16."""
        with plain_torch():
            if tensor.dtype == torch.half:
                tensor.data = tensor.data.float()
            if name in self._weights.tensors:
                self._settle()
            self._weights.add(name, tensor)

    def _follow_state(self, optimizer: Any) -> None:
        """It may come from a checkpoint, or have been replaced by a hook. A count stays with the host."""
        tracker = self._recorder.tracker
        for name, weight, state, key in self._entries(optimizer):
            item = state[key]
            if not tracker.is_on_device(item) and (item.dim() or (not weight.dim() and key != "step")):
                self._keep_on_device(name, item)

    def _note_new(self, optimizer: Any, tensor: Tensor) -> None:
        """``torch.zeros_like(p)`` goes to the device before its first use, so the first step is like all others."""

        def decide() -> None:
            for name, _, state, key in self._entries(optimizer):
                if state[key] is tensor:
                    return self._keep_on_device(name, tensor)
            return None

        self._recorder.tracker.undecided[id(tensor)] = decide

    def _store_results(self, optimizer: Any) -> None:
        """For state that the optimizer has assigned, and not changed in place."""
        tracker, weights = self._recorder.tracker, self._weights
        moved = [
            (name, state, key, tracker.value(state[key]))
            for name, _, state, key in self._entries(optimizer)
            if tracker.is_on_device(state[key])
            and weights.tensors.get(name) is not state[key]
            and not _is_view_of_weight(state[key])
        ]
        for name, state, key, value in moved:
            own = weights.tensors.get(name)
            if own is None or own.shape != value.form.shape:
                with plain_torch():
                    own = torch.zeros(value.form.shape, dtype=torch.float)
                self._keep_on_device(name, own)
                self.creates_state = True
            tracker.assign(own, as_float32(tracker.graph, value))
            state[key] = own

    def _start_momentum(self, optimizer: Any) -> None:
        """torch's SGD starts with the gradient itself. Without dampening a zero does the same, and saves a compile."""
        for group in optimizer.param_groups if isinstance(optimizer, torch.optim.SGD) else ():
            for weight in group["params"] if group["momentum"] and not group["dampening"] else ():
                has_gradient = self._gradients.has(self._weights.names.get(id(weight), ""))
                if has_gradient and optimizer.state[weight].get("momentum_buffer") is None:
                    with plain_torch():
                        optimizer.state[weight]["momentum_buffer"] = torch.zeros(weight.shape, dtype=weight.dtype)
        self._follow_state(optimizer)

    def _values(self, optimizer: Any) -> Dict[int, Tuple[Tensor, Value]]:
        tracker = self._recorder.tracker
        tensors = [*parameters_of(optimizer), *(state[key] for _, _, state, key in self._entries(optimizer))]
        return {id(each): (each, tracker.value(each)) for each in tensors if tracker.is_weight(each)}

    def step(self, optimizer: Any, stock: partial, closure: Optional[Callable], checks: bool) -> Tuple[Any, Any]:
        """Returns the result of ``stock``. With ``checks``, also whether the gradients were finite: else it is void."""
        recorder = self._recorder
        before: Dict[int, Tuple[Tensor, Value]] = {}
        gradients: List[Value] = []

        def prepare() -> None:
            self._start_momentum(optimizer)
            if checks:
                before.update(self._values(optimizer))
                gradients[:] = self._derived_for(parameters_of(optimizer))
            if getattr(optimizer, "max_grad_norm", math.inf) != math.inf and hasattr(optimizer, "variable_attrs"):
                with recorder.resumed():  # PopTorch's optimizers leave this to the device
                    torch.nn.utils.clip_grad_norm_(parameters_of(optimizer), optimizer.max_grad_norm)
            if recorder.tracker.is_in_plain_state and has_followers(optimizer, stock.func):
                until_end.enter_context(self._followers.left_out(optimizer))

        def run_closure() -> Any:
            with replaced(recorder, "note_state", None):
                result = closure()  # type: ignore[misc]
            with recorder.paused():
                prepare()
            return result

        with ExitStack() as until_end:
            until_end.enter_context(replaced(recorder, "note_state", partial(self._note_new, optimizer)))
            until_end.enter_context(_unfused(optimizer))
            if closure is None:
                prepare()
            else:
                self._follow_state(optimizer)
            with recorder.resumed():
                result = stock() if closure is None else stock(closure=run_closure)
        self._store_results(optimizer)
        recorder.tracker.undecided.clear()
        return result, self._void_unless_finite(optimizer, gradients, before) if gradients else None

    def _derived_for(self, weights: Sequence[Tensor]) -> List[Value]:
        """As the backward pass left them, since clipping by value would hide an overflow."""
        names = [self._weights.names.get(id(weight), "") for weight in weights]
        found = {name: self._gradients.get(name) for name in names}
        tracker, derived = self._recorder.tracker, self._gradients.derived
        return [derived.get(name) or tracker.value(each) for name, each in found.items() if each is not None]

    def _void_unless_finite(self, optimizer: Any, gradients: List[Value], before: Dict[int, Any]) -> Value:
        tracker = self._recorder.tracker
        is_finite = tracker.derive(are_finite, gradients, Form((), torch.bool, ()))
        for identity, (tensor, new) in self._values(optimizer).items():
            old = before[identity][1] if identity in before else tracker.stored_value(tensor)
            if new is not old:
                tracker.overwrite_weight(tensor, tracker.graph.call(unless_overflow, [new, old, is_finite], False))
        return is_finite


def _is_view_of_weight(tensor: Tensor) -> bool:
    return type(tensor) is StandIn and tensor.handle.memory is not None and tensor.handle.memory.weight is not None


@contextmanager
def _unfused(optimizer: Any) -> Iterator[None]:
    """A fused kernel is one call that we could not lower."""
    with ExitStack() as stack:
        for group in optimizer.param_groups:
            if group.get("fused"):
                stack.callback(group.update, fused=group["fused"])
                group["fused"] = False
        yield
