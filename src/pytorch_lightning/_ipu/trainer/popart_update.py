"""The update as PopART's work. A step's calls of ``zero_grad``, ``backward``, clipping and ``step`` are only noted."""

from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Collection, Dict, FrozenSet, List, Optional, Set

import torch
from torch import Tensor

from ...utilities.rank_zero import rank_zero_info
from ..base.errors import refusal, users_line
from ..base.private import note_step
from ..schedule.native_packing import NativePacking
from ..schedule.queue import StepQueue
from ..tape.autograd import Pass
from ..tape.graph import Value
from ..tape.plan import reached_by_gradient
from ..tape.step import Step
from ..update.attribute import own_gradient, set_own_gradient
from ..update.kinds import NotNative
from ..update.optimizers import parameters_of
from .update_protocol import KEEP_GRADIENTS, DroppedGradients, Pattern, Update

if TYPE_CHECKING:
    from ... import Trainer


def obstacle_here(reason: str) -> NotNative:
    """Returns a ``NotNative`` whose reason ends with the user's line that is running."""
    line = users_line()
    return NotNative(reason if line is None else f"{reason} ({line})")


class PopARTUpdate:
    """The ``Update`` with which every fit begins. It checks that a step's calls amount to one update of PopART's.

    It raises ``NotNative`` as soon as a step needs more than PopART can do exactly, and keeps what another ``Update``
    needs in order to take over at that point.
    """

    runs_optimizer = needs_even_rows = False

    def __init__(self, trainer: "Trainer", queue: StepQueue, packing: NativePacking, dropped: DroppedGradients) -> None:
        self._trainer, self._packing, self._dropped = trainer, packing, dropped
        self._recorder, self._weights, self._backlog = queue.recorder, queue.weights, queue.backlog
        self._settings, self._cache = packing.update, queue.caller.cache
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self.lent: List[Tensor] = []  #: the weights that had a gradient before the fit
        self.zeroed: Set[str] = set()  #: those whose gradient would be zero on the CPU, and not ``None``
        self.earlier: Dict[Step, List[Pass]] = {}  #: the backward passes of this update's earlier steps
        self._ever_updated: Set[str] = set()  # the weights that any update so far has moved
        self._rates: List[float] = []  # the learning rates of the last step, in manual optimization
        self._has_updated = False
        self._reset(None)

    def _reset(self, step: Optional[Step]) -> None:
        self._step = step
        self.noted: List[Callable[[Update], Any]] = []  #: the running step's calls so far
        self._passes: List[Pass] = []
        self._losses: List[Tensor] = []
        self.undivided: Dict[Value, Tensor] = {}  #: the step's own loss, for each that Lightning has divided
        self._clip_norm: Optional[float] = None
        self._has_stepped = self._has_cleared = False
        self._dropped_now: FrozenSet[str] = frozenset()  # the gradients that the running step's update drops

    def use_options(self, options: Any) -> None:
        self._cache.use_options(options)
        self._settings.use_accumulation(options.Training.gradient_accumulation)

    # One step

    def before_step(self) -> None:
        """Does nothing, since the device keeps no gradient between steps that a hook could have borrowed."""

    def begin(self, step: Step) -> None:
        self._reset(step)

    def finish(self) -> Optional[Tensor]:
        step, losses = self._step, self._losses
        assert step is not None
        has_gradients = self._passes or (self._is_automatic and any(self.earlier.values()))
        if (step.ends_update or not self._is_automatic) and has_gradients and not self._has_stepped:
            raise NotNative("a batch ends without `optimizer.step()`")
        if self._passes and not (self._is_automatic or self._has_cleared):
            raise NotNative("the gradients outlast the step")
        self.earlier[step] = self._passes
        if step.ends_update:
            if not self._has_updated:
                rank_zero_info("IPU: PopART derives the gradients and makes the update")
            self.earlier, self._has_updated = {}, True
        self._reset(None)
        return sum(losses[1:], losses[0]) if losses else None

    def may_repeat(self, step: Step, pattern: Pattern) -> bool:
        """Tells whether the step's update, if any, is like the last, so that nothing can make it a whole step."""
        if not step.ends_update:
            return True
        trainer, settings = self._trainer, self._settings
        is_clipped_alike = (trainer.gradient_clip_val or None) == settings.clip_norm
        if not is_clipped_alike or (settings.clip_norm and trainer.gradient_clip_algorithm == "value"):
            return False
        try:
            settings.follow_optimizer()
            reached = self._reached([pattern.backward, *self._earlier_passes()])
            is_usual = settings.trained & reached <= self._ever_updated
        except NotNative:
            return False
        return is_usual and self._has_updated and not self.zeroed and len(trainer.optimizers) == 1

    def repeat(self, step: Step, pattern: Pattern) -> None:
        self._reset(step)
        reached = self._reached([pattern.backward])
        self._dropped.refuse_adding(reached)
        self._passes.append(pattern.backward)
        self._settings.note_backward(reached)
        if step.ends_update:
            self._clip_norm = self._settings.clip_norm
            self.step(self._settings.optimizer, self._settings.optimizer.step, None)
        self.finish()

    def end_call(self) -> None:
        """Ends a call. If that is in the middle of an update, the gradients of that update's steps are gone."""
        if self._is_automatic:
            self._dropped.consumed |= self._reached(self._earlier_passes())
        self.earlier = {}
        self._settings.release()

    def hand_over(self) -> List[Callable[[Update], Any]]:
        """Returns the running step's calls so far, and lets go of its stand-ins."""
        noted = self.noted
        self._dropped.forget(list(self._dropped_now))
        self._reset(None)
        return noted

    # The backward pass

    def backward(self, request: Pass) -> None:
        if request.inputs is not None or request.keeps_graph:
            raise obstacle_here("`backward` is given `inputs` or `create_graph`")
        if self._has_stepped or self._clip_norm is not None:
            raise obstacle_here("a backward pass follows clipping or `optimizer.step()`")
        if self.lent:
            raise obstacle_here("the weights have gradients from before")
        for value in (*request.seeds, *request.seeds.values()):
            cut = value and value.node.cut
            if cut:
                raise NotNative(
                    f"the host finishes the loss from `{cut.name}` on ({cut.line}): {cut.reason}",
                    "Write the loss in float32, with fixed shapes and other operators, or `.detach()` that part",
                )
        self._dropped.refuse_adding(self._reached([request]))
        in_the_way = self._recorder.autograd.python_on_the_way(request.seeds)
        if in_the_way is not None:
            raise obstacle_here(in_the_way)
        self._recorder.autograd.check_way_back(request.seeds)
        self.noted.append(lambda update: update.backward(request))
        self._passes.append(request)
        self._settings.note_backward(self._reached([request]))
        self._losses += [self._loss(root, gradient) for root, gradient in request.seeds.items()]

    def _loss(self, root: Value, gradient: Optional[Value]) -> Tensor:
        """Returns the loss that PopART is to derive for one root of a backward pass.

        Lightning divides the loss by the number of micro-batches. That is undone, since PopART takes their mean itself.
        """
        if gradient is None and root in self.undivided:
            return self.undivided[root]
        tracker, per_update = self._recorder.tracker, self._packing.geometry.per_update
        tensors = [tracker.stand_in(value) for value in (root, gradient) if value is not None]
        with self._recorder.resumed(), torch.enable_grad():
            loss = (tensors[0] if gradient is None else tensors[0] * tensors[1].detach()).float().sum()
            return loss * per_update if self._is_automatic and per_update > 1 else loss

    def _earlier_passes(self) -> List[Pass]:
        return [each for passes in self.earlier.values() for each in passes]

    def _reached(self, passes: List[Pass]) -> FrozenSet[str]:
        """Returns the names of the weights that get a gradient from these passes."""
        roots = tuple(dict.fromkeys(root for each in passes for root in each.seeds))
        return self._recorder.tracker.graph.once((reached_by_gradient, *roots), reached_by_gradient, list(roots))

    # The optimizer

    def clip(self, stock: Callable, optimizer: Any, norm: float) -> None:
        if self._has_stepped:
            raise obstacle_here("it clips after `optimizer.step()`")
        self.noted.append(lambda update: update.clip(stock, optimizer, norm))
        self._clip_norm = min(float(norm), self._clip_norm or float("inf"))

    def step(self, optimizer: Any, stock: Callable, closure: Optional[Callable]) -> Any:
        """Notes the optimizer's step and its settings. The closure has run already, and only gives its result."""
        settings, dropped = self._settings, self._dropped
        self._check_pattern(optimizer)
        if settings.differs_from_held():  # a call has one set of them, so the earlier updates take one of their own
            self._packing.settle()
        settings.hold(self._clip_norm)
        trained = settings.trained
        if not (self._passes or dropped.consumed.isdisjoint(trained)):
            raise refusal(f"`optimizer.step()` would apply the last update's gradients again. {KEEP_GRADIENTS}")
        for name in sorted(dropped.unkept & trained):
            dropped.refuse_use(name)
        reached = self._reached([*self._passes, *self._earlier_passes()])
        updated = trained & reached
        self._check_updated(optimizer, updated)
        note_step(optimizer)
        self._has_stepped, self._recorder.tracker.outdated = True, updated
        self.zeroed = set()
        self._ever_updated |= updated
        self._dropped_now = reached - dropped.consumed - dropped.unkept
        dropped.consumed |= updated
        dropped.unkept |= reached - trained
        self.noted.append(partial(_step_with, settings.groups, optimizer, stock, closure))
        return None if closure is None else closure()

    def _check_pattern(self, optimizer: Any) -> None:
        """Checks that this is the only step of the only optimizer in this update, with the usual clipping."""
        if self._has_stepped or (self._is_automatic and not (self._step and self._step.ends_update)):
            raise NotNative("`optimizer.step()` is called more often than once for an update")
        if len(self._trainer.optimizers) > 1 or self.lent:
            raise NotNative("there are more optimizers, or gradients from outside the step")
        if self._has_updated and self._passes and self._clip_norm != self._settings.clip_norm:
            raise NotNative("the clipping changes from step to step")
        if not self._is_automatic:
            earlier, self._rates = self._rates, [float(group["lr"]) for group in optimizer.param_groups]
            if self.earlier and earlier != self._rates:
                raise refusal(
                    "The replicas make each update together, but their steps have different learning rates. Use a"
                    " scheduler, or set the rate from `self.global_step`, which they share."
                )

    def _check_updated(self, optimizer: Any, updated: FrozenSet[str]) -> None:
        """Checks that torch would move just the ``updated`` weights, and in the way that PopART does."""
        if self.zeroed and self.zeroed.intersection(self._weights.names_of(parameters_of(optimizer))) - updated:
            raise NotNative("`zero_grad(set_to_none=False)` leaves a gradient to a weight that the step does not use")
        is_late = self._has_updated and not updated <= self._ever_updated
        if is_late and any(group.get("dampening") for group in optimizer.param_groups):
            raise NotNative("torch's SGD leaves `dampening` out of each weight's first update", "Use `dampening=0`")

    def before_state_use(self) -> None:
        """Gives up if the state could lack an update, since PopART's does not show one until its call has run."""
        if self._has_stepped or self._packing.geometry.device_iterations > 1:
            raise obstacle_here("the step uses the optimizer's state")

    # The gradients

    def clear(self, names: List[str], set_to_none: bool, dropped: Collection[str]) -> None:
        passes = self._passes + self._earlier_passes() if self._is_automatic else self._passes
        if passes and not self._has_stepped and not self._reached(passes).isdisjoint(names):
            raise obstacle_here("gradients are cleared before their update")
        had = set(dropped)
        if self.lent:
            had.update(name for name in names if own_gradient(self._weights.tensors[name]) is not None)
            for name in names:
                set_own_gradient(self._weights.tensors[name], None)
            self.lent = [each for each in self.lent if own_gradient(each) is not None]
        self.zeroed = self.zeroed.difference(names) if set_to_none else self.zeroed | had
        self._has_cleared = True
        if self._has_stepped:
            self.noted.append(lambda update: update.clear(names, set_to_none, ()))

    def gradient_of(self, name: str) -> Optional[Tensor]:
        raise obstacle_here("the step uses a gradient")

    def set_gradient(self, name: str, gradient: Tensor) -> None:
        raise obstacle_here("the step sets a gradient")

    def before_read(self) -> None:
        if self._passes:
            raise obstacle_here("the step uses a gradient")

    def lend(self, name: str) -> None:
        self._dropped.refuse_use(name)
        raise obstacle_here("a hook uses a gradient")

    def close(self) -> None:
        """Does nothing, since PopART has kept no gradient."""


def _step_with(
    settings: List[Dict[str, Any]], optimizer: Any, stock: Callable, closure: Optional[Callable], update: Update
) -> None:
    """Has ``update`` make up for the optimizer's step, with the settings of then. A scheduler may have moved on."""
    with ExitStack() as stack:
        for group, held in zip(optimizer.param_groups, settings):
            stack.callback(group.update, dict(group))
            group.update(held)
        update.step(optimizer, stock, closure)
