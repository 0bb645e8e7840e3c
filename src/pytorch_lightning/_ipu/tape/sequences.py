"""Spells out torch's recurrent layers on padded sequences, in simpler torch calls."""

from typing import List, Optional, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor


def _cell(kind: str, input: Tensor, state: List[Tensor], weights: List[Tensor], has_biases: bool) -> List[Tensor]:
    """Returns the state after one time step. ``input`` has been through its own weight and bias already."""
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
    """Computes any of torch's recurrent layers, and returns the output and the final states.

    ``present`` says for each time step and sample whether the sequence has it. Where it has not, the state stays.
    """
    directions = 1 + bidirectional
    per_cell = len(params) // (layers * directions)
    finals = []
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            count = layer * directions + direction
            weights = params[count * per_cell : (count + 1) * per_cell]
            state = [part[count] for part in initial]
            steps = list(F.linear(input, weights[0], weights[2] if has_biases else None).unbind(0))
            for time in reversed(range(len(steps))) if direction else range(len(steps)):
                new = _cell(kind, steps[time], state, weights, has_biases)
                state = new if present is None else [torch.where(present[time], *pair) for pair in zip(new, state)]
                steps[time] = state[0]
            outputs.append(torch.stack(steps))
            finals.append(state)
        input = F.dropout(torch.cat(outputs, -1), dropout, train and layer < layers - 1)
    return (input, *map(torch.stack, zip(*finals)))
