"""The rule for ``stack`` and ``cat`` of long lists, such as the losses that a module has kept of all earlier steps."""

from itertools import groupby
from typing import Any, List

import torch
from torch import Tensor

from ...base.calls import Arguments, Keywords
from ..protocol import RecorderProtocol
from .registry import rule

_SHORT_LIST = 8


@rule("cat concat concatenate stack")
def _join(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Tensor:
    """Joins each run of real tensors on the host first, so that the graph gets one input for it and not thousands."""
    if not args or len(args[0]) <= _SHORT_LIST:
        return recorder.record(func, name, args, kwargs)
    tracker, (tensors, *settings) = recorder.tracker, args
    pieces: List[Tensor] = []
    for is_real, group in groupby(tensors, tracker.is_plain_host_tensor):
        run = list(group)
        piece = func(run, *settings, **kwargs) if is_real else recorder.record(func, name, (run, *settings), kwargs)
        if is_real and any(id(tensor) in tracker.results for tensor in reversed(run)):
            tracker.results[id(piece)] = piece
        pieces.append(piece)
    return pieces[0] if len(pieces) == 1 else recorder.record(torch.cat, "cat", (pieces, *settings), kwargs)
