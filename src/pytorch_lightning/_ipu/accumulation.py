"""The device accumulates within one step, so for the length of a fit the Trainer must count in steps."""

import sys
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Iterator

from ..utilities.rank_zero import rank_zero_warn
from .patching import replaced

if TYPE_CHECKING:
    from .. import Trainer


def to_steps(batches: int, accumulation: int) -> int:
    return -(-batches // accumulation)


class _One(int):
    """``accumulate_grad_batches`` during a fit. Code that counts updates with it would be off by the real value."""

    def _divide(self, dividend: Any) -> Any:
        if sys._getframe(2).f_globals["__name__"].split(".")[0] != __name__.split(".")[0]:
            rank_zero_warn(
                "`trainer.accumulate_grad_batches` reads 1 during a fit on the IPU, where a step is a whole update."
                " To count updates, use `trainer.estimated_stepping_batches`."
            )
        return dividend

    def __rfloordiv__(self, dividend: Any) -> Any:
        return self._divide(dividend) // 1

    def __rtruediv__(self, dividend: Any) -> Any:
        return self._divide(dividend) / 1

    def __reduce__(self) -> Any:
        return int, (1,)


@contextmanager
def counting_steps(trainer: "Trainer") -> Iterator[None]:
    accumulation = trainer.accumulate_grad_batches
    with ExitStack() as stack:
        stack.enter_context(replaced(trainer, "accumulate_grad_batches", _One(1) if accumulation > 1 else 1))
        for flag in ("limit_train_batches", "val_check_interval") if accumulation > 1 else ():
            batches = getattr(trainer, flag)
            if not isinstance(batches, int):
                continue
            steps = to_steps(batches, accumulation)
            stack.enter_context(replaced(trainer, flag, steps))
            if batches % accumulation and not trainer.fast_dev_run:  # type: ignore[attr-defined]
                rank_zero_warn(
                    f"`{flag}={batches}` is rounded up to {steps * accumulation}, since an IPU runs the"
                    f" {accumulation} batches of an update together. Use a multiple of `accumulate_grad_batches`."
                )
        yield
