"""Packed sequences. The device works on the padded form, whose shape does not depend on the lengths."""

from typing import TYPE_CHECKING, Any, List, Optional, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.calls import Arguments, Keywords

if TYPE_CHECKING:
    from .recorder import Recorder


def _is_present(batch_sizes: Tensor, steps: int) -> Tensor:
    """For each time step and sample."""
    return torch.arange(int(batch_sizes[0])) < F.pad(batch_sizes, (0, steps - len(batch_sizes))).unsqueeze(1)


def _packed(recorder: "Recorder", padded: Tensor, batch_sizes: Tensor) -> Tensor:
    with recorder.functions:
        data = padded[_is_present(batch_sizes, len(padded))]
    if recorder.tracker.is_on_device(data):
        recorder.tracker.padded[recorder.tracker.value(data)] = recorder.tracker.value(padded)
    return data


def _padded(recorder: "Recorder", data: Tensor, batch_sizes: Tensor) -> Tensor:
    tracker = recorder.tracker
    known = tracker.padded.get(tracker.value(data)) if tracker.is_on_device(data) else None
    if known is not None:
        return tracker.stand_in(known)
    with recorder.functions:
        present = _is_present(batch_sizes, len(batch_sizes))
        return data[(present.flatten().cumsum(0) - 1).view(present.shape)]


def _pack(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Tuple[Tensor, Tensor]:
    input, lengths, batch_first = args
    input = recorder.call(Tensor.transpose, input, 0, 1) if batch_first else input
    _, batch_sizes = func(torch.empty(input.shape[:2]), recorder.read(lengths), False)
    return _packed(recorder, input, batch_sizes), batch_sizes


def _unpack(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Tuple[Tensor, Tensor]:
    data, batch_sizes, batch_first, padding, steps = args
    padded = _padded(recorder, data, batch_sizes)
    with recorder.functions:
        present = _is_present(batch_sizes, steps)
        padded = (
            torch.cat([padded, padded.new_zeros(steps - len(padded), *padded.shape[1:])])
            if steps > len(padded)
            else padded[:steps]
        )
        padded = padded.masked_fill(~present.view(*present.shape, *[1] * (padded.dim() - 2)), padding)
        return padded.transpose(0, 1) if batch_first else padded, present.sum(0)


def _cell(kind: str, input: Tensor, state: List[Tensor], weights: List[Tensor], has_biases: bool) -> List[Tensor]:
    """``input`` has been through its own weight and bias."""
    hidden = F.linear(state[0], weights[1], weights[3] if has_biases else None)
    if kind == "gru":
        (reset, update, new), (from_reset, from_update, from_new) = input.chunk(3, -1), hidden.chunk(3, -1)
        new = torch.tanh(new + torch.sigmoid(reset + from_reset) * from_new)
        return [new + torch.sigmoid(update + from_update) * (state[0] - new)]
    if kind != "lstm":
        return [torch.tanh(input + hidden) if kind == "rnn_tanh" else torch.relu(input + hidden)]
    admit, forget, candidate, emit = (input + hidden).chunk(4, -1)
    cell = torch.sigmoid(forget) * state[1] + torch.sigmoid(admit) * torch.tanh(candidate)
    output = torch.sigmoid(emit) * torch.tanh(cell)
    return [F.linear(output, weights[-1]) if len(weights) % 2 else output, cell]


def recurrent(
    kind: str,
    input: Tensor,
    present: Optional[Tensor],
    initial: List[Tensor],
    params: List[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> Tuple[Tensor, ...]:
    """Any of torch's recurrent layers, time step by time step. Where a sample is not present its state stays."""
    directions = 1 + bidirectional
    each, finals = len(params) // (layers * directions), []
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            count = layer * directions + direction
            weights, state = params[count * each : (count + 1) * each], [part[count] for part in initial]
            steps = list(F.linear(input, weights[0], weights[2] if has_biases else None).unbind(0))
            for time in reversed(range(len(steps))) if direction else range(len(steps)):
                new = _cell(kind, steps[time], state, weights, has_biases)
                state = new if present is None else [torch.where(present[time], *pair) for pair in zip(new, state)]
                steps[time] = state[0]
            outputs.append(torch.stack(steps))
            finals.append(state)
        input = F.dropout(torch.cat(outputs, -1), dropout, train and layer < layers - 1)
    return (input, *map(torch.stack, zip(*finals)))


def _recurrent(recorder: "Recorder", func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    if isinstance(args[3], bool):  # not packed
        return recorder.record(func, name, args, kwargs)
    data, batch_sizes, initial, params, *settings = args
    padded = _padded(recorder, data, batch_sizes)
    present = _is_present(batch_sizes, len(padded)).unsqueeze(-1)
    arguments = name, padded, present, list(initial) if name == "lstm" else [initial], list(params), *settings
    output, *finals = recorder.record(recurrent, name, arguments, {})
    return (_packed(recorder, output, batch_sizes), *finals)


RULES = {
    "_pack_padded_sequence": _pack,
    "_pad_packed_sequence": _unpack,
    **dict.fromkeys(("gru", "lstm", "rnn_relu", "rnn_tanh"), _recurrent),
}
