"""Checks of a step's values. A program cannot stop halfway, so they fail once the device has run."""

from functools import partial
from typing import Any, Callable, Tuple

import torch
from torch import Tensor
from torch.distributions import constraints

from ...base.calls import Arguments, Keywords
from ...base.errors import quoted, refusal, users_line
from ...base.private import no_dispatch, validates_arguments
from ...base.tensors import is_same
from ...base.trust import trusted
from ..protocol import RecorderProtocol
from ..step import Effect
from .registry import rule


@trusted
def _require(recorder: RecorderProtocol, holds: Tensor, kind: type, message: str) -> None:
    """Raises an error of this ``kind`` unless ``holds`` is true.

    For a tensor on the device, that happens after the step.
    """
    with recorder.paused():
        if not recorder.tracker.is_on_device(holds):
            if not holds:
                raise kind(message)
            return
        value = recorder.tracker.value(holds, "kept")
    fail = partial(_raise_unless, kind, message + quoted(users_line()))
    recorder.tracker.step.effects.append(Effect(fail, ((value,), {}), []))


def _raise_unless(kind: type, message: str, holds: Any) -> Tuple[()]:
    if not holds:
        raise kind(message)
    return ()


def require_no_write(recorder: RecorderProtocol, tensor: Tensor, copy: Tensor) -> None:
    """Has the step fail later if ``tensor`` is part of a weight, and ``copy`` has been changed by then.

    The step gets ``copy`` as an array. On the CPU, a write to that array would change ``tensor``.
    """
    memory = recorder.tracker.handle(tensor).memory if recorder.tracker.is_on_device(tensor) else None
    if memory is not None and memory.weight is not None:
        with no_dispatch():
            before = copy.clone()
        error = refusal(
            f"The step changes `{memory.weight}` through NumPy, which has only a copy. Write to the tensor."
        )

        def check() -> Tuple[()]:
            if not is_same(before, copy):
                raise error
            return ()

        recorder.tracker.step.effects.append(Effect(check, ((), {}), []))


@rule("cholesky inverse linalg_cholesky linalg_inv linalg_solve")
def _factoring(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Records a call that fails for a singular matrix on the CPU, and checks later that its result is finite."""
    result = recorder.record(func, name, args, kwargs)
    with recorder.functions:
        is_finite = result.detach().isfinite().all()
    message = (
        f"`{name}` has met a matrix that is singular or not positive-definite. An IPU reports that only after the step,"
        " where no `except` can catch it. Add a small multiple of the identity to the matrix."
    )
    _require(recorder, is_finite, torch.linalg.LinAlgError, message)
    return result


def make_distribution(recorder: RecorderProtocol, make: Callable, self: Any, *args: Any, **kwargs: Any) -> None:
    """Takes the place of ``Distribution.__init__``, and checks the parameters after the step.

    torch's own check would read them in every step.
    """
    given = {**dict(zip(("batch_shape", "event_shape", "validate_args"), args)), **kwargs}
    is_wanted = validates_arguments(self) if given.get("validate_args") is None else given["validate_args"]
    make(self, **{**given, "validate_args": False})
    try:
        limits = self.arg_constraints if is_wanted else {}
    except NotImplementedError:
        limits = {}
    for name, limit in limits.items():
        parameter = vars(self).get(name)  # a lazy one follows from another
        if isinstance(parameter, Tensor) and not constraints.is_dependent(limit) and limit.event_dim < 2:
            # On a device, rounding would fail the check of a sum.
            holds = (constraints.nonnegative if limit is constraints.simplex else limit).check(parameter.detach())
            message = f"Expected parameter {name} of {type(self).__name__} to satisfy the constraint {limit}."
            _require(recorder, holds.all(), ValueError, message)
