"""The device accumulates within one step, so for the length of a fit the Trainer must count in steps."""

from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Iterator

from ..utilities.rank_zero import rank_zero_warn
from .patching import replaced

if TYPE_CHECKING:
    from .. import Trainer


def to_steps(batches: int, accumulation: int) -> int:
    return -(-batches // accumulation)


@contextmanager
def counting_steps(trainer: "Trainer") -> Iterator[None]:
    accumulation = trainer.accumulate_grad_batches
    with ExitStack() as stack:
        stack.enter_context(replaced(trainer, "accumulate_grad_batches", 1))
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
