"""What the two kinds of update have in common."""

from typing import Any, Callable, Collection, List, NamedTuple, Optional, Protocol, Set

from torch import Tensor

from ..base.errors import refusal
from ..tape.autograd import Pass
from ..tape.step import Step

KEEP_GRADIENTS = "Set `IPUStrategy(whole_step=True)`, which keeps the gradients from the first step on."


class Pattern(NamedTuple):
    """The part of a recorded step that an ``Update`` has done, as it needs it to do the same for a later step."""

    backward: Pass  #: the step's only one
    update: Any = None  #: the rest, if the step has made a whole step's update


class Update(Protocol):
    """Takes a step's calls of ``zero_grad``, ``backward``, clipping and ``step``, and has the weights' gradients.

    Each method is called with the recorder paused. It may raise ``NotNative`` as long as it has changed nothing.
    """

    #: Whether the optimizer's own ``step`` runs, and so calls the closure.
    runs_optimizer: bool
    #: Whether the batches that the replicas take together must have one size.
    needs_even_rows: bool

    def before_step(self) -> None:
        """Takes back the gradients that hooks have been lent since the last step."""

    def begin(self, step: Step) -> None:
        """Begins a step that is about to be recorded."""

    def finish(self) -> Optional[Tensor]:
        """Ends the step, and returns the loss if PopART is to derive it."""

    def may_repeat(self, step: Step, pattern: Pattern) -> bool:
        """Tells whether it can do its part of this step as in the pattern, without the tape."""

    def repeat(self, step: Step, pattern: Pattern) -> None:
        """Does its part of a step that has been repeated, and so has its plan already."""

    def end_call(self) -> None:
        """Notes that the device has run all steps that waited."""

    def use_options(self, options: Any) -> None:
        """Follows new training options, as after a change of ``accumulate_grad_batches``."""

    def backward(self, request: Pass) -> None:
        """Takes one backward pass of the running step."""

    def clip(self, stock: Callable, optimizer: Any, norm: float) -> None:
        """Takes the clipping of an optimizer's gradients to this norm. ``stock`` is Lightning's own function for it."""

    def step(self, optimizer: Any, stock: Callable, closure: Optional[Callable]) -> Any:
        """Takes the optimizer's step, and returns the closure's result. ``stock`` is the optimizer's own ``step``."""

    def clear(self, names: List[str], set_to_none: bool, dropped: Collection[str]) -> None:
        """Clears the gradients of these weights. ``dropped`` are those that had one which PopART has not kept."""

    def gradient_of(self, name: str) -> Optional[Tensor]:
        """Returns what the running step finds in the weight's ``.grad``."""

    def set_gradient(self, name: str, gradient: Tensor) -> None:
        """Takes the running step's assignment to the weight's ``.grad``."""

    def before_read(self) -> None:
        """Notes that the step is about to use the gradient of a tensor that is no weight."""

    def before_state_use(self) -> None:
        """Notes that the step is about to use the optimizer's state."""

    def lend(self, name: str) -> None:
        """Gives a hook the weight's gradient as a plain ``.grad``, until the next step."""

    def close(self) -> None:
        """Leaves the gradients with the weights, as far as there are any. It can be repeated."""


class DroppedGradients:
    """Names the gradients that the CPU would still have, and that PopART has not kept."""

    def __init__(self) -> None:
        self.consumed: Set[str] = set()  #: the gradients that an update has used
        self.unkept: Set[str] = set()  #: the gradients of weights that the optimizer does not hold

    def forget(self, names: List[str]) -> Set[str]:
        """Notes that these gradients have been cleared, and returns those that an update had consumed."""
        had = self.consumed.intersection(names)
        self.consumed -= had
        self.unkept.difference_update(names)
        return had

    def refuse_use(self, name: str) -> None:
        """Raises if this gradient has been dropped."""
        if name in self.unkept or name in self.consumed:
            raise refusal(
                f"The gradient of `{name}` is used after an update, and PopART has dropped it. {KEEP_GRADIENTS}"
            )

    def refuse_adding(self, names: Collection[str]) -> None:
        """Raises if one of these gradients, to which a step is about to add, has been consumed and not cleared."""
        if not self.consumed.isdisjoint(names):
            raise refusal(
                "The step adds to gradients that the last update has used: no `zero_grad` has come since, as when the"
                f" loader yields `None` for the first batch of an update. {KEEP_GRADIENTS}"
            )
