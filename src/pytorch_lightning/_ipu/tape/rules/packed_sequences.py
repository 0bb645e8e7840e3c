"""Rules for packed sequences. The device works on the padded form, whose shape does not depend on the lengths."""

from typing import Any, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.calls import Arguments, Keywords
from ..protocol import RecorderProtocol
from ..sequences import recurrent
from .registry import rule


def _is_present(batch_sizes: Tensor, steps: int) -> Tensor:
    """Returns a mask that says for each time step and sample whether the sequence has it."""
    return torch.arange(int(batch_sizes[0])) < F.pad(batch_sizes, (0, steps - len(batch_sizes))).unsqueeze(1)


def _packed(recorder: RecorderProtocol, padded: Tensor, batch_sizes: Tensor) -> Tensor:
    """Returns the data of the packed sequence, and remembers the padded form that it was taken from."""
    with recorder.functions:
        data = padded[_is_present(batch_sizes, len(padded))]
    if recorder.tracker.is_on_device(data):
        recorder.tracker.padded[recorder.tracker.value(data)] = recorder.tracker.value(padded)
    return data


def _padded(recorder: RecorderProtocol, data: Tensor, batch_sizes: Tensor) -> Tensor:
    """Returns the padded form of a packed sequence's data. What the padding holds is arbitrary."""
    tracker = recorder.tracker
    known = tracker.padded.get(tracker.value(data)) if tracker.is_on_device(data) else None
    if known is not None:
        return tracker.stand_in(known)
    with recorder.functions:
        present = _is_present(batch_sizes, len(batch_sizes))
        return data[(present.flatten().cumsum(0) - 1).view(present.shape)]


@rule("_pack_padded_sequence")
def _pack(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Tuple[Tensor, Tensor]:
    input, lengths, batch_first = args
    input = recorder.call(Tensor.transpose, input, 0, 1) if batch_first else input
    _, batch_sizes = func(torch.empty(input.shape[:2]), recorder.read(lengths), False)
    return _packed(recorder, input, batch_sizes), batch_sizes


@rule("_pad_packed_sequence")
def _unpack(
    recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords
) -> Tuple[Tensor, Tensor]:
    data, batch_sizes, batch_first, padding, steps = args
    padded = _padded(recorder, data, batch_sizes)
    with recorder.functions:
        present = _is_present(batch_sizes, steps)
        if steps > len(padded):
            padded = torch.cat([padded, padded.new_zeros(steps - len(padded), *padded.shape[1:])])
        else:
            padded = padded[:steps]
        padded = padded.masked_fill(~present.view(*present.shape, *[1] * (padded.dim() - 2)), padding)
        return padded.transpose(0, 1) if batch_first else padded, present.sum(0)


@rule("gru lstm rnn_relu rnn_tanh")
def _recurrent(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Records a recurrent layer. For a packed sequence, the layer runs on the padded form."""
    if isinstance(args[3], bool):  # not packed
        return recorder.record(func, name, args, kwargs)
    data, batch_sizes, initial, params, *settings = args
    padded = _padded(recorder, data, batch_sizes)
    present = _is_present(batch_sizes, len(padded)).unsqueeze(-1)
    arguments = name, padded, present, list(initial) if name == "lstm" else [initial], list(params), *settings
    output, *finals = recorder.record(recurrent, name, arguments, {})
    return (_packed(recorder, output, batch_sizes), *finals)
