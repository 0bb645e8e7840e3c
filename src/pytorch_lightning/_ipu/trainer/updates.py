"""Who makes the update: PopART, wherever that is exact, and else the step itself, as on the CPU.

While it is PopART's, a step's calls of ``zero_grad``, ``backward``, clipping and ``step`` are only noted. As soon as
the step needs more, they are made up for on the tape, and the rest of the run goes on in that way.
"""

from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Dict, FrozenSet, List, Optional, Sequence, Set, Tuple

import torch
from torch import Tensor

from ...utilities.rank_zero import rank_zero_info
from ..base.errors import refusal, users_line
from ..base.modes import plain_torch
from ..base.patching import shadowed
from ..base.private import note_step
from ..schedule.training_queue import TrainingQueue
from ..schedule.whole_step_queue import WholeStepQueue
from ..tape.autograd import Pass
from ..tape.graph import Value
from ..tape.plan import reached_by_gradient
from ..tape.recorder import active
from ..tape.step import Step
from ..update import loss_scale
from ..update.attribute import own_gradient, set_own_gradient
from ..update.kinds import NotNative
from ..update.optimizers import parameters_of
from ..update.twin import require_module_parameters
from . import hook_scan
from .whole_step import WholeStep

if TYPE_CHECKING:
    from ... import Trainer

_SAY_SO = "Set `IPUStrategy(whole_step=True)`, which keeps the gradients from the first step on."


class Updates:
    """For one fit. It has the weights' gradients, for the steps and for the hooks between them."""

    def __init__(
        self, trainer: "Trainer", queue: TrainingQueue, take_over: Callable[[NotNative], WholeStepQueue]
    ) -> None:
        self._trainer, self._native, self._take_over = trainer, queue, take_over
        self._recorder, self._weights, self.scale = queue.recorder, queue.weights, queue.update.scale
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self.whole: Optional[WholeStep] = None
        self.reason: Optional[str] = None  #: why the update is not PopART's
        self._consumed: Set[str] = set()  # gradients that the CPU would still have, and PopART has dropped
        self._unkept: Set[str] = set()  # the same, of weights that the optimizer does not hold
        self._zeroed: Set[str] = set()
        self._ever_updated: Set[str] = set()
        self._rates: List[float] = []
        self._lent: List[Tensor] = []
        self._open: Dict[Step, List[Pass]] = {}  # the earlier steps of this update
        self._has_updated = self._is_in_step = self._has_skipped = False
        self._reset(True)

    def _reset(self, ends_update: bool) -> None:
        self._ends_update = ends_update
        self._noted: List[Callable[[WholeStep], Any]] = []
        self._passes: List[Pass] = []
        self._losses: List[Tensor] = []
        self._undivided: Dict[Value, Tensor] = {}
        self._clip_norm: Optional[float] = None
        self._has_stepped = self._has_cleared = False

    # The choice

    def start(self, is_forced: bool) -> None:
        """Before the first step, by what is known then."""
        trainer = self._trainer
        reader = hook_scan.reader_of_gradients(trainer, hook_scan.BETWEEN_STEPS)
        found = (*trainer.optimizers, *hook_scan.held(trainer, torch.optim.Optimizer))
        optimizers = {id(each.param_groups) for each in found}  # Lightning's wrapper shares them
        for optimizer in trainer.optimizers:
            require_module_parameters(optimizer, self._weights.names)
        try:
            if is_forced:
                raise NotNative("`whole_step=True` asks for it", "Leave that out")
            if len(optimizers) > 1:
                raise NotNative(
                    f"there are {len(optimizers)} optimizers",
                    "Give one optimizer a parameter group for each part, and steer the gradients with `.detach()`",
                )
            if reader is not None:
                raise NotNative(f"`{reader}` uses gradients")
            if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
                raise NotNative("it clips by value", "Use `gradient_clip_algorithm='norm'`")
            self._native.prepare()
        except NotNative as obstacle:
            self.leave_native(obstacle)
        for weight in self._weights.tensors.values():
            if own_gradient(weight) is not None:
                self._lend_own(weight)

    def leave_native(self, obstacle: NotNative) -> WholeStep:
        if self.whole is not None:
            return self.whole
        with plain_torch():
            if self._open and (self._has_skipped or not self._is_automatic):
                raise refusal(
                    f"Only some of the batches of one update need torch's own backward pass: {obstacle.reason}. Do the"
                    f" same for all of them. {_SAY_SO}"
                )
            queue = self._take_over(obstacle)
            self.whole, self.reason = WholeStep(self._trainer, queue, self.scale), obstacle.reason
            rank_zero_info(f"IPU: the program holds torch's own backward pass and optimizer, since {obstacle.reason}")
            self.whole.adopt(self._lent, self._zeroed, self._open)
            self._open = {}
        if self._is_in_step:
            self._recorder.tracker.outdated = ()
            with self._recorder.paused():
                self.whole.begin(self._ends_update)
                for make_up in self._noted:
                    make_up(self.whole)
        self._noted, self._losses, self._undivided = [], [], {}
        return self.whole

    def _because(self, reason: str) -> WholeStep:
        line = users_line()
        return self.leave_native(NotNative(reason if line is None else f"{reason} ({line})"))

    # One step

    def before_step(self) -> None:
        self._native.update.release()
        if self.whole is not None:
            self.whole.gradients.take_back()

    def run_step(self, optimize: Callable[[], Any], ends_update: bool) -> Tuple[Any, Optional[Tensor]]:
        """Within the recording. Gives the result of ``optimize``, and the loss if PopART is to derive it."""
        tracker, plugin = self._recorder.tracker, self._trainer.precision_plugin
        self._reset(ends_update)
        self._recorder.autograd.keeper, tracker.take_over_update = self, self._because
        clip = partial(self._clip, plugin.clip_grad_by_norm)
        with ExitStack() as stack, shadowed(plugin, clip_grad_by_norm=clip), shadowed(self, _is_in_step=True):
            for optimizer in self._trainer.optimizers:
                step: Any = partial(self._step, optimizer, optimizer.step)
                vars(step).update(getattr(optimizer.step, "__dict__", {}), __wrapped__=optimizer.step)  # for schedulers
                stack.enter_context(shadowed(optimizer, step=step))
            if self.whole is not None:
                self.whole.begin(ends_update)
            result = optimize()
            with self._recorder.paused():
                for optimizer in self._trainer.optimizers:  # it may keep those of a layer that has been replaced
                    require_module_parameters(optimizer, self._weights.names, tracker.has_taken)
            return result, self._finish()

    def _finish(self) -> Optional[Tensor]:
        with self._recorder.paused():
            if self.whole is None:
                self._check_pattern()
            if self.whole is not None:
                self.whole.finish()
                return None
        losses, passes = self._losses, self._passes
        self._note_native_step(self._recorder.tracker.step, passes, self._ends_update)
        self._reset(True)
        return sum(losses[1:], losses[0]) if losses else None

    def _check_pattern(self) -> None:
        is_due = self._ends_update or not self._is_automatic
        if is_due and not self._has_stepped and (self._passes or (self._is_automatic and any(self._open.values()))):
            self._because("a batch ends without `optimizer.step()`")
        elif self._passes and not (self._is_automatic or self._has_cleared):
            self._because("the gradients outlast the step")

    def note_repeat(self, step: Step, ends_update: bool) -> None:
        """For a step whose Python has been skipped."""
        self._has_skipped = not ends_update
        self._consumed = {*self._native.update.trained} if ends_update else set()
        self._note_native_step(step, [], ends_update)

    def _note_native_step(self, step: Step, passes: List[Pass], ends_update: bool) -> None:
        self._open[step] = passes
        if ends_update:
            if not self._has_updated:
                rank_zero_info("IPU: PopART derives the gradients and makes the update")
            self._open, self._has_updated, self._has_skipped = {}, True, False

    def forget_earlier_steps(self) -> None:
        """The epoch has ended in the middle of an update."""
        self._open, self._has_skipped = {}, False

    def note_division(self, divided: Tensor, loss: Tensor) -> None:
        """Lightning divides the loss by the number of micro-batches. PopART takes their mean itself."""
        if self.whole is None:
            self._undivided[self._recorder.template(divided, "operand")] = loss

    def _names(self, weights: Sequence[Tensor]) -> List[str]:
        return list(filter(None, map(self._weights.names.get, map(id, weights))))

    def backward_from(self, loss: Tensor, divisor: int) -> None:
        """As Lightning would, from ``loss / divisor``."""
        with self._recorder.paused():
            root = self._recorder.tracker.value(loss)
            self._undivided[root] = loss
            self.backward(Pass({root: None}, None, False, divisor))

    def backward(self, request: Pass) -> None:
        self._recorder.autograd.check_way_back(request.seeds)
        if self.scale.is_needed and self.scale.value is None:
            self._measure_scale(request)
        obstacle = None if self.whole is not None else self._backward_obstacle(request)
        if obstacle is not None:
            self._because(obstacle)
        if self.whole is not None:
            return self.whole.backward(request)
        self._noted.append(lambda whole: whole.backward(request))
        self._passes.append(request)
        self._native.update.note_backward(self._reached([request]))
        self._losses += [self._loss(root, gradient) for root, gradient in request.seeds.items()]
        return None

    def _measure_scale(self, request: Pass) -> None:
        """On what goes into the backward pass: for PopART, that is the undivided loss."""
        tracker = self._recorder.tracker
        roots = [tracker.value(self._undivided[root]) if root in self._undivided else root for root in request.seeds]
        self._native.update.adopt_scale(loss_scale.measure(tracker.step, roots))

    def _backward_obstacle(self, request: Pass) -> Optional[str]:
        if request.inputs is not None or request.keeps_graph:
            return "`backward` is given `inputs` or `create_graph`"
        if self._has_stepped or self._clip_norm is not None:
            return "a backward pass follows clipping or `optimizer.step()`"
        if self._lent:
            return "the weights have gradients from before"
        if self._consumed and not self._consumed.isdisjoint(reached_by_gradient(list(request.seeds))):
            raise refusal(f"The step adds to gradients that the last update has used. {_SAY_SO}")
        return self._recorder.autograd.python_on_the_way(request.seeds)

    def _loss(self, root: Value, gradient: Optional[Value]) -> Tensor:
        if gradient is None and root in self._undivided:
            return self._undivided[root]
        tracker, geometry = self._recorder.tracker, self._native.geometry
        tensors = [tracker.stand_in(value) for value in (root, gradient) if value is not None]
        with self._recorder.resumed(), torch.enable_grad():
            loss = (tensors[0] if gradient is None else tensors[0] * tensors[1].detach()).float().sum()
            return loss * geometry.per_update if self._is_automatic and geometry.per_update > 1 else loss

    def _clip(self, stock: Callable, optimizer: Any, norm: float) -> None:
        with self._recorder.paused():
            if self.whole is None and self._has_stepped:
                self._because("it clips after `optimizer.step()`")
        if self.whole is not None:
            return stock(optimizer, norm)
        self._noted.append(lambda whole: whole.call(stock, optimizer, norm))
        self._clip_norm = min(float(norm), self._clip_norm or float("inf"))
        return None

    def _step(self, optimizer: Any, stock: Callable, closure: Optional[Callable] = None, **settings: Any) -> Any:
        stock = partial(stock, **settings)
        if self.whole is not None:
            with self._recorder.paused():
                return self.whole.step(optimizer, stock, closure)
        result = None if closure is None else closure()
        again = None if closure is None else lambda: result
        with self._recorder.paused():
            try:
                if self.whole is None:
                    self._step_natively(optimizer)
            except NotNative as obstacle:
                self.leave_native(obstacle)
            if self.whole is not None:
                return self.whole.step(optimizer, stock, again)
        self._noted.append(partial(_step_with, self._native.update.groups, optimizer, stock, again))
        return result

    def before_state_use(self, optimizer: Any) -> None:
        """PopART's state does not show an update until its call has run."""
        if not any(optimizer is each for each in self._trainer.optimizers):
            return
        self._weights.before_use()
        is_behind = self._has_stepped or self._native.geometry.device_iterations > 1
        if self._is_in_step and self.whole is None and is_behind and active() is self._recorder:
            with self._recorder.paused():
                self._because("the step uses the optimizer's state")

    def _step_natively(self, optimizer: Any) -> None:
        update = self._native.update
        if self._has_stepped or (self._is_automatic and not self._ends_update):
            raise NotNative("`optimizer.step()` is called more often than once for an update")
        if len(self._trainer.optimizers) > 1 or self._lent:
            raise NotNative("there are more optimizers, or gradients from outside the step")
        if self._has_updated and self._passes and self._clip_norm != update.clip_norm:
            raise NotNative("the clipping changes from step to step")
        self._check_rates(optimizer)
        update.hold(self._clip_norm)
        trained = update.trained
        if not (self._passes or self._consumed.isdisjoint(trained)):
            raise refusal(f"`optimizer.step()` would apply the last update's gradients again. {_SAY_SO}")
        for name in sorted(self._unkept & trained) if self._unkept else ():
            self._require_known(name)
        passes = [*self._passes, *(each for passes in self._open.values() for each in passes)]
        reached = trained & self._reached(passes)
        if self._zeroed and self._zeroed.intersection(self._names(parameters_of(optimizer))) - reached:
            raise NotNative("`zero_grad(set_to_none=False)` leaves a gradient to a weight that the step does not use")
        is_late = self._has_updated and not reached <= self._ever_updated
        if is_late and any(group.get("dampening") for group in optimizer.param_groups):
            raise NotNative("torch's SGD leaves `dampening` out of each weight's first update", "Use `dampening=0`")
        note_step(optimizer)
        self._has_stepped, self._recorder.tracker.outdated = True, reached
        self._consumed, self._zeroed = self._consumed | reached, set()
        self._ever_updated |= reached
        self._unkept |= self._reached(passes) - trained

    def _check_rates(self, optimizer: Any) -> None:
        """In manual optimization, the replicas' steps make one update together."""
        if self._is_automatic:
            return
        earlier, self._rates = self._rates, [float(group["lr"]) for group in optimizer.param_groups]
        if self._open and earlier != self._rates:
            raise refusal(
                "The replicas make each update together, but their steps have different learning rates. Use a"
                " scheduler, or set the rate from `self.global_step`, which they share."
            )

    def _reached(self, passes: List[Pass]) -> FrozenSet[str]:
        roots = tuple(dict.fromkeys(root for each in passes for root in each.seeds))
        return self._recorder.tracker.graph.once((reached_by_gradient, *roots), reached_by_gradient, list(roots))

    # The gradients, in a step

    def before_read(self) -> None:
        if self.whole is None and self._passes:
            self._because("the step uses a gradient")

    def gradient_of(self, weight: Tensor) -> Optional[Tensor]:
        whole, (name,) = self._because("the step uses a gradient"), self._names([weight])
        self._require_known(name)
        return whole.gradients.get(name)

    def set_gradient(self, weight: Tensor, gradient: Optional[Tensor]) -> None:
        self.clear([weight], True)
        if gradient is not None:
            self._because("the step sets a gradient").gradients.set(self._names([weight])[0], gradient)

    def _require_known(self, name: str) -> None:
        is_new = self.whole is not None and self.whole.gradients.has(name)
        if name in self._unkept or (name in self._consumed and not is_new):
            raise refusal(f"The gradient of `{name}` is used after an update, and PopART has dropped it. {_SAY_SO}")

    # The gradients, anywhere

    def holds(self, weight: Tensor) -> bool:
        return id(weight) in self._weights.names

    def clear(self, weights: List[Tensor], set_to_none: bool) -> None:
        with self._recorder.paused():
            names = self._names(weights)
            had = self._consumed.intersection(names)
            self._consumed -= had
            self._unkept.difference_update(names)
            if self.whole is None and not self._has_stepped and self._is_pending(names):
                self._because("gradients are cleared before their update")
            if self.whole is not None:
                return self.whole.clear(names, set_to_none, had, self._is_in_step)
            if self._lent:
                had.update(self._names([each for each in weights if own_gradient(each) is not None]))
                for weight in weights:
                    set_own_gradient(weight, None)
                self._lent = [each for each in self._lent if own_gradient(each) is not None]
            self._zeroed = self._zeroed.difference(names) if set_to_none else self._zeroed | had
            self._has_cleared = True
            if self._has_stepped and self._is_in_step:
                self._noted.append(lambda whole: whole.clear(names, set_to_none, set(), True))
        return None

    def _is_pending(self, names: List[str]) -> bool:
        earlier = [each for passes in self._open.values() for each in passes] if self._is_automatic else []
        passes = [*self._passes, *earlier]
        return bool(passes) and not self._reached(passes).isdisjoint(names)

    def lend(self, weight: Tensor) -> None:
        (name,) = self._names([weight])
        self._require_known(name)
        self._because("a hook uses a gradient").lend(name)

    def _lend_own(self, weight: Tensor) -> None:
        self._lent.append(weight) if self.whole is None else self.whole.lend(self._names([weight])[0])

    # Checkpoints

    def state_dict(self) -> Dict[str, Any]:
        return {**self.scale.state_dict(), **({} if self.reason is None else {"whole_step": self.reason})}

    def load_state_dict(self, saved: Dict[str, Any]) -> None:
        self.scale.load_state_dict(saved)
        self._native.update.follow_weights()
        if "whole_step" in saved and self._trainer.world_size == 1:
            self.leave_native(NotNative(saved["whole_step"]))


def _step_with(
    settings: List[Dict[str, Any]], optimizer: Any, stock: Callable, closure: Optional[Callable], whole: WholeStep
) -> None:
    """A scheduler may have moved on since the step called the optimizer."""
    with ExitStack() as stack:
        for group, held in zip(optimizer.param_groups, settings):
            stack.callback(group.update, dict(group))
            group.update(held)
        whole.step(optimizer, stock, closure)
