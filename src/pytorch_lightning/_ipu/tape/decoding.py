"""Takes an evaluation step off the tape once it turns out to decode, as ``generate()`` does.

Each round of such a loop has new shapes and ends with a read, so no program could serve it. The host computes it in
any case, and on the tape each of its calls would need shape propagation as well.
"""

from collections import Counter
from contextlib import nullcontext
from typing import Any, Callable, Dict, FrozenSet, Optional, Set

import torch
from torch import Tensor

from ...utilities.rank_zero import rank_zero_info
from ..base.calls import Arguments, Keywords, map_tensors, tensors_in
from ..base.modes import plain_torch
from . import precision
from .graph import Call, Kind, Node, TensorMetadata, Value, ancestors
from .step import Step
from .tracker import Tracker
from .widening import Widening

_ROUNDS = 3
#: None of these changes an operand or returns a view of one. Any other call stays on the tape, which follows both.
_AT_ONCE = {
    "__add__", "__matmul__", "__mul__", "__radd__", "__rmul__", "__sub__", "__truediv__", "add", "addmm", "argmax",
    "baddbmm", "bmm", "cat", "conv1d", "conv2d", "div", "embedding", "gather", "index_select", "layer_norm", "linear",
    "log_softmax", "matmul", "mm", "mul", "rms_norm", "scaled_dot_product_attention", "softmax", "stack", "sub",
}  # fmt: skip


class Decoding:
    """Notices that a step decodes, and then makes its costly calls at once. Each ``Recorder`` makes one.

    Once one step of a stage has decoded, the others leave the tape at their first read of a weight's result.
    """

    def __init__(self, tracker: Tracker, precision: str) -> None:
        self._tracker, self._precision = tracker, precision
        self.is_expected = False  #: whether any step of the stage has decoded
        self.is_on = False  #: whether the running step has left the tape
        self._rounds: Dict[str, int] = Counter()  # how many have used each weight
        self._shapes: Set[FrozenSet[Any]] = set()  # those of each round so far

    def begin_step(self) -> None:
        self.is_on = False
        if self._shapes:
            self._rounds, self._shapes = Counter(), set()

    def note_read(self, step: Step, wanted: Value, step_name: str) -> None:
        """Is told that the host is about to compute this value from the weights."""
        if not self.is_expected and self._is_another_round(step, wanted):
            self.is_expected = True
            rank_zero_info(
                f"IPU: the host runs the decoding in `{step_name}`, and the rest of such a step, since each round has"
                " new shapes and ends with a read."
            )
        if self.is_expected and not self.is_on:
            self.is_on = True
            tracker = self._tracker
            tracker.log.forbid_replay("it decodes")
            tracker.inputs.begin(tracker.log, {})  # the log will miss writes, so nothing may be taken for unchanged

    def _is_another_round(self, step: Step, wanted: Value) -> bool:
        """Counts a read that goes on from the results of an earlier one, and tells whether there have been enough."""
        nodes = ancestors([wanted], step.known.__contains__)
        shapes = frozenset(value.form.shape for node in nodes for value in node.results)
        goes_on = any(value.node.operands and value in step.known for node in nodes for value in node.operands)
        if not goes_on or shapes in self._shapes:
            return False
        self._shapes.add(shapes)
        names = [node.name for node in nodes if node.kind is Kind.WEIGHT]
        for name in names:
            self._rounds[name] += 1
        return any(self._rounds[name] >= _ROUNDS for name in names)

    def on_host(self, func: Callable, args: Arguments, kwargs: Keywords) -> Any:
        """Makes a call on real tensors without logging it, since the log would keep the results of all rounds."""
        with plain_torch(), nullcontext() if self._precision == "32-true" else Widening():
            return func(*args, **kwargs)

    def on_device(self, func: Callable, name: str, args: Arguments, kwargs: Keywords) -> Optional[Tensor]:
        """Returns the call's result as a real tensor, or ``None`` if it has to go onto the tape."""
        if name not in _AT_ONCE or torch.is_grad_enabled() or "out" in kwargs or kwargs.get("max_norm") is not None:
            return None
        given = tensors_in((args, kwargs))
        operands = list(map(self._real, given))
        if self._precision != "32-true":
            autocasts = (
                self._precision != "16-mixed" or name not in precision.IN_FLOAT16 or not precision.is_autocast_off()
            )
            values = [Node(Kind.INPUT, [TensorMetadata.of(each)]).results[0] for each in operands]
            casts = precision.casts_for(name, values, self._precision, autocasts)
            with plain_torch():
                operands = [each.to(casts.get(index, each.dtype)) for index, each in enumerate(operands)]
        remaining = iter(operands)
        return self.on_host(func, *map_tensors((args, kwargs), lambda _: next(remaining)))

    def _real(self, tensor: Tensor) -> Tensor:
        """Returns a host tensor with the tensor's values, without asking the device."""
        tracker = self._tracker
        if not tracker.is_on_device(tensor):
            return tensor
        value, step = tracker.value(tensor), tracker.step
        with plain_torch():
            return step.compute(value) if isinstance(value.node, Call) else step.leaf(value)
