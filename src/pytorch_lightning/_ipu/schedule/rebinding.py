"""Follows a step that assigns a new tensor to a buffer, as in ``self.total = self.total + x``."""

from typing import Any, List, Tuple

import torch
from torch import Tensor, nn

from ..base.errors import refusal
from ..base.modes import plain_torch
from ..base.private import without_subclasses
from ..base.storages import count_users
from ..device.registrations import Registration
from ..device.weights import Weights
from ..tape import stand_ins
from ..tape.recorder import Recorder
from ..tape.stand_ins import StandIn
from ..tape.step import Step, is_temporary


def follow_rebinding(weights: Weights, recorder: Recorder, keeps_buffers: bool) -> None:
    """Turns each assignment to a buffer into a write in place, or else leaves that buffer on the host.

    Call this at the end of a step, while it is still being recorded. The new tensor becomes the buffer. The old tensor
    becomes a stand-in for the old values, so whoever still holds it gets them, and nothing is fetched if nobody does.
    """
    places = [place for place in weights.rebound() if place.name in weights.tensors]
    replaced: List[Tuple[str, Tensor, Any]] = []
    for place in places:
        old, new = weights.tensors.get(place.name), place.held()
        if old is None:
            continue
        _refuse_parameters(place, old, new, weights)
        if isinstance(old, nn.Parameter):
            continue
        is_taken_twice = sum(each.held() is new for each in places) > 1
        with recorder.paused():
            if keeps_buffers and not is_taken_twice and _may_take_over(place, old, new, weights, recorder.tracker.step):
                replaced.append((place.name, old, new))
            else:
                recorder.tracker.leave_on_host(place.name)
    old_values = [old.detach().clone() for _, old, _ in replaced]
    for (name, old, new), old_value in zip(replaced, old_values):
        with recorder.paused():
            recorder.tracker.part_from_views(old)
        with torch.no_grad():
            old.copy_(new)
        with plain_torch(), without_subclasses():
            stand_ins.become(new, old.data)
            weights.rebind(name, new)
            _turn_into(old, old_value, recorder.tracker.step)


def _refuse_parameters(place: Registration, old: Tensor, new: Any, weights: Weights) -> None:
    """Undoes and refuses an assignment that replaces a parameter, or makes a buffer a view of one."""
    if type(new) is not StandIn:
        return
    viewed = new.handle.memory and new.handle.memory.weight
    if isinstance(old, nn.Parameter):
        place.store[place.key] = old
        raise refusal(f"The step replaces the parameter `{place.name}`. Do that in `on_train_batch_end`.")
    if isinstance(weights.tensors.get(viewed or ""), nn.Parameter):
        place.store[place.key] = old
        raise refusal(f"The step makes the buffer `{place.name}` a view of `{viewed}`. Assign a `.clone()`.")


def _may_take_over(place: Registration, old: Tensor, new: Any, weights: Weights, step: Step) -> bool:
    """Tells whether the new tensor can become the buffer on the device.

    Neither tensor may share its memory with any other, since each is about to get another.
    """
    if type(new) is not StandIn or new.handle.step is not step or (new.shape, new.dtype) != (old.shape, old.dtype):
        return False
    memory = new.handle.memory
    is_alone = memory is None or (
        is_temporary(memory) and sum(each.handle.memory is memory for each in step.kept()) == 1
    )
    return is_alone and count_users(old) == 1 and weights.count_registrations(place.name) == 1


def _turn_into(tensor: Any, stand_in: Any, step: Step) -> None:
    """Makes a real tensor, in place, a stand-in for the same value as ``stand_in``."""
    tensor.data = stand_in.data
    tensor.__class__, tensor.handle = StandIn, stand_in.handle
    step.hold(tensor)
