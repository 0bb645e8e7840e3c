"""The rule for ``data_ptr``. Code compares addresses to tell which tensors share memory, and that takes no values."""

from typing import Any

import torch

from ...base.calls import Arguments, Keywords
from ...base.modes import plain_torch
from ..protocol import RecorderProtocol
from .registry import rule


@rule("data_ptr")
def _data_ptr(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> int:
    """Returns an address that relates to those of the step's other tensors as it would on the CPU."""
    tracker, (tensor,) = recorder.tracker, args
    if tracker.is_weight(tensor):
        return recorder.on_weight(func, args, kwargs)
    handle = tracker.handle(tensor)
    memory: Any = handle.memory
    offset = handle.value.form.offset - memory.value.form.offset
    while memory.link is not None:
        source, dim, positions, _ = memory.link
        first = 0 if positions is None else int(tracker.step.read(positions)[0]) * source.value.form.stride[dim]
        memory = source.memory
        offset += first + source.value.form.offset - memory.value.form.offset
    with plain_torch():
        real = tracker.real_memory(memory)
        if real is None and memory.blank is None:
            memory.blank = torch.empty(memory.value.form.span, dtype=memory.value.form.dtype, device="cpu")
        return (memory.blank if real is None else real).data_ptr() + offset * tensor.element_size()
