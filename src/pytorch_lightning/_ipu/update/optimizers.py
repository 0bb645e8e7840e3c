"""Runs an optimizer's own ``step`` on the tape, with its state among the weights on the device."""

import math
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence, Tuple

import torch
from torch import Tensor

from ..base.modes import plain_torch
from ..base.patching import replaced
from ..tape.graph import TensorMetadata, Value
from ..tape.recorder import Recorder
from ..tape.stand_ins import StandIn
from .followers import Followers, has_followers
from .gradients import Gradients, WeightStore
from .host_state import with_inner
from .repetition import OptimizerRepetition
from .unscaling import as_float32

_FLOATS = (torch.float, torch.half)


def parameters_of(optimizer: Any) -> List[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def are_finite(*gradients: Tensor) -> Tensor:
    """Returns a boolean scalar that tells whether all elements of all gradients are finite."""
    return torch.stack([(gradient * 0).sum().float() for gradient in gradients]).sum() == 0


def unless_overflow(new: Tensor, old: Tensor, is_finite: Tensor) -> Tensor:
    """Returns ``new`` if the gradients were finite, and else ``old``."""
    return torch.where(is_finite, new, old).contiguous()


#: One tensor of an optimizer's state: its name on the device, its weight, the state of that weight, and its key there.
_StateTensor = Tuple[str, Tensor, Dict[str, Any], str]


class OptimizerSteps:
    """Records the ``step`` of a fit's optimizers, and makes the tensors of their state buffers of the device.

    ``trainer/whole_step.py`` makes one for a fit. Call its methods with the recorder paused.
    """

    def __init__(
        self, weights: WeightStore, recorder: Recorder, gradients: Gradients, settle: Callable[[], None]
    ) -> None:
        """``settle`` has the device run the steps that wait for it."""
        self._weights, self._recorder, self._gradients, self._settle = weights, recorder, gradients, settle
        self._followers = Followers(weights, recorder, gradients)
        #: A number for each optimizer's ``state``, by its ``id``. Holding the state keeps that ``id`` its own.
        self._state_numbers: Dict[int, Tuple[int, Any]] = {}
        self.creates_state = False  #: whether the running step has made state that later ones will only change

    def _state_tensors(self, optimizer: Any) -> Iterator[_StateTensor]:
        """Yields each tensor of the optimizer's state that the device could hold."""
        for each in with_inner(optimizer):
            number, _ = self._state_numbers.setdefault(id(each.state), (len(self._state_numbers), each.state))
            for weight, state in each.state.items():
                weight_name = self._weights.names.get(id(weight))
                if weight_name is None or not isinstance(state, dict):
                    continue
                for key, item in state.items():
                    if isinstance(item, Tensor) and item.dtype in _FLOATS and item.numel():
                        path = f"{weight_name}/{key}".replace(".", "/")
                        yield f"_state.{number}.{path}", weight, state, key

    def _keep_on_device(self, name: str, tensor: Tensor) -> None:
        """Makes a tensor of the state a float32 buffer, since a small gradient's square is zero in float16."""
        with plain_torch():
            if tensor.dtype == torch.half:
                tensor.data = tensor.data.float()
            if name in self._weights.tensors:
                self._settle()
            self._weights.add(name, tensor)

    def _follow_state(self, optimizer: Any) -> None:
        """Moves state to the device that a checkpoint or a hook has put on the host. Counts stay on the host."""
        tracker = self._recorder.tracker
        for name, weight, state, key in self._state_tensors(optimizer):
            item = state[key]
            if tracker.is_on_device(item):
                continue
            is_count = not item.dim() and (weight.dim() > 0 or key == "step")
            if not is_count:
                self._keep_on_device(name, item)

    def _note_new_state(self, optimizer: Any, tensor: Tensor) -> None:
        """Notes a tensor that the optimizer has just made, as with ``torch.zeros_like(p)``.

        If it is part of the state at its first use, it goes to the device then. So the first step is like all others.
        """

        def decide() -> None:
            for name, _, state, key in self._state_tensors(optimizer):
                if state[key] is tensor:
                    self._keep_on_device(name, tensor)
                    return

        self._recorder.tracker.undecided[id(tensor)] = decide

    def _store_assigned_state(self, optimizer: Any) -> None:
        """Writes state to its buffers that the optimizer has assigned, and not changed in place."""
        tracker, weights = self._recorder.tracker, self._weights
        assigned = [
            (name, state, key, tracker.value(state[key]))
            for name, _, state, key in self._state_tensors(optimizer)
            if tracker.is_on_device(state[key])
            and weights.tensors.get(name) is not state[key]
            and not _is_view_of_weight(state[key])
        ]
        for name, state, key, value in assigned:
            buffer = weights.tensors.get(name)
            if buffer is None or buffer.shape != value.form.shape:
                with plain_torch():
                    buffer = torch.zeros(value.form.shape, dtype=torch.float)
                self._keep_on_device(name, buffer)
                self.creates_state = True
            tracker.assign(buffer, as_float32(tracker.graph, value))
            state[key] = buffer

    def _start_momentum(self, optimizer: Any) -> None:
        """Gives SGD a momentum of zeros where it has none yet, and moves any state on the host to the device.

        torch's SGD starts with the gradient itself. Without dampening a zero does the same, and saves a compile.
        """
        if isinstance(optimizer, torch.optim.SGD):
            groups = [group for group in optimizer.param_groups if group["momentum"] and not group["dampening"]]
            for group in groups:
                for weight in group["params"]:
                    has_gradient = self._gradients.has(self._weights.names.get(id(weight), ""))
                    if has_gradient and optimizer.state[weight].get("momentum_buffer") is None:
                        with plain_torch():
                            optimizer.state[weight]["momentum_buffer"] = torch.zeros(weight.shape, dtype=weight.dtype)
        self._follow_state(optimizer)

    def _current_values(self, optimizer: Any) -> Dict[int, Tuple[Tensor, Value]]:
        """Returns the optimizer's weights and state on the device, by ``id``, each with its value on the tape."""
        tracker = self._recorder.tracker
        tensors = [*parameters_of(optimizer), *(state[key] for _, _, state, key in self._state_tensors(optimizer))]
        return {id(each): (each, tracker.value(each)) for each in tensors if tracker.is_weight(each)}

    def step(
        self, optimizer: Any, stock: partial, closure: Optional[Callable], checks: bool
    ) -> Tuple[Any, Optional[Value]]:
        """Records ``stock``, which is the optimizer's own ``step``, and returns its result and a verdict.

        With ``checks``, the verdict tells whether the gradients were finite, and the device skips the update if they
        were not. It is ``None`` without ``checks``, or if there are no gradients.
        """
        recorder = self._recorder
        before: Dict[int, Tuple[Tensor, Value]] = {}
        gradients: List[Value] = []

        def prepare() -> None:
            """Does what has to come after the gradients are complete, and before the update."""
            self._start_momentum(optimizer)
            if checks:
                before.update(self._current_values(optimizer))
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

        self._followers.teams = None
        with ExitStack() as until_end:
            until_end.enter_context(replaced(recorder, "note_state", partial(self._note_new_state, optimizer)))
            until_end.enter_context(_unfused(optimizer))
            if closure is None:
                prepare()
            else:
                self._follow_state(optimizer)
            with recorder.resumed():
                result = stock() if closure is None else stock(closure=run_closure)
        self._store_assigned_state(optimizer)
        recorder.tracker.undecided.clear()
        if not gradients:
            return result, None
        return result, self._skip_unless_finite(optimizer, gradients, before)

    def repetition(self, optimizer: Any) -> Optional[OptimizerRepetition]:
        """Returns a way to repeat the update that this optimizer has just made, if there is one."""
        teams = self._followers.teams
        return None if not teams or self.creates_state else OptimizerRepetition(optimizer, teams, self._recorder)

    def _derived_for(self, weights: Sequence[Tensor]) -> List[Value]:
        """Returns the weights' gradients as the backward pass left them. Clipping by value would hide an overflow."""
        names = [self._weights.names.get(id(weight), "") for weight in weights]
        found = {name: self._gradients.get(name) for name in names}
        tracker, derived = self._recorder.tracker, self._gradients.derived
        return [derived.get(name) or tracker.value(each) for name, each in found.items() if each is not None]

    def _skip_unless_finite(
        self, optimizer: Any, gradients: List[Value], before: Dict[int, Tuple[Tensor, Value]]
    ) -> Value:
        """Makes each change since ``before`` depend on whether the gradients are finite, and returns that verdict."""
        tracker = self._recorder.tracker
        is_finite = tracker.derive(are_finite, gradients, TensorMetadata((), torch.bool, ()))
        for identity, (tensor, new) in self._current_values(optimizer).items():
            if identity in before:
                _, old = before[identity]
            else:
                old = tracker.stored_value(tensor)
            if new is not old:
                tracker.overwrite_weight(tensor, tracker.graph.apply(unless_overflow, [new, old, is_finite], False))
        return is_finite


def _is_view_of_weight(tensor: Tensor) -> bool:
    return type(tensor) is StandIn and tensor.handle.memory is not None and tensor.handle.memory.weight is not None


@contextmanager
def _unfused(optimizer: Any) -> Iterator[None]:
    """Turns the optimizer's ``fused`` off within the block. A fused kernel is one call that we could not lower."""
    with ExitStack() as stack:
        for group in optimizer.param_groups:
            if group.get("fused"):
                stack.callback(group.update, fused=group["fused"])
                group["fused"] = False
        yield
