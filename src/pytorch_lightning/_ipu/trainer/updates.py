"""Who makes the update: PopART, wherever that is exact, and else the step itself, as on the CPU."""

from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterator, List, Optional, TypeVar

import torch
from torch import Tensor

from ...utilities.rank_zero import rank_zero_info
from ..base import placement
from ..base.errors import refusal
from ..base.modes import plain_torch
from ..base.options import Geometry
from ..base.patching import shadowed
from ..device.whole_step_cache import refusal_for
from ..schedule.native_packing import NativePacking
from ..schedule.queue import StepQueue
from ..tape.autograd import Pass
from ..tape.recorder import active
from ..tape.step import Step
from ..update import loss_scale
from ..update.attribute import own_gradient
from ..update.kinds import NotNative
from ..update.optimizers import parameters_of
from ..update.twin import require_module_parameters
from . import hook_scan
from .popart_update import PopARTUpdate, obstacle_here
from .update_protocol import KEEP_GRADIENTS, DroppedGradients, Pattern, Update
from .whole_step import WholeStepUpdate

if TYPE_CHECKING:
    from ... import Trainer

_Result = TypeVar("_Result")
#: A whole step can give a value without an update, where PopART's program needs all weights copied.
_STEERED_CALLS = 3


class Updates:
    """Hands each call that concerns gradients or the optimizer to the ``Update`` in charge, for one fit.

    That is PopART's at first. If it raises ``NotNative``, :meth:`switch` puts the whole step in its place for good, and
    the call is made again.
    """

    def __init__(self, trainer: "Trainer", queue: StepQueue, packing: NativePacking) -> None:
        self._trainer, self._queue, self._native_packing = trainer, queue, packing
        self._recorder, self._weights, self._scale = queue.recorder, queue.weights, packing.update.scale
        self._is_automatic = trainer.lightning_module.automatic_optimization
        # Steps that the replicas take together must be alike, also if the whole step takes over within the first.
        self._recorder.may_fuse_norms = self._is_automatic or packing.geometry.input_groups == 1
        self._dropped = DroppedGradients()
        self._popart = PopARTUpdate(trainer, queue, packing, self._dropped)
        self._current: Update = self._popart
        self._reason: Optional[str] = None  # why the update is not PopART's
        self._may_switch = False  # whether nothing rules out a whole step from the start
        self._returned: Any = None  # the running step's own loss

    @property
    def optimizer_sees_loss(self) -> bool:
        """Tells whether the optimizer's own ``step`` runs, and so gets the closure's result."""
        return self._current.runs_optimizer

    @property
    def needs_even_rows(self) -> bool:
        return self._current.needs_even_rows

    def _dispatch(self, action: Callable[[Update], _Result]) -> _Result:
        """Calls ``action`` with the update in charge, and again with the whole step if PopART's gives up."""
        with self._recorder.paused():
            update = self._current
            try:
                return action(update)
            except NotNative as obstacle:
                if update is not self._popart:
                    raise
                self.switch(obstacle)
            return action(self._current)

    # The choice

    def start(self, is_forced: bool) -> None:
        """Chooses the kind of update by what is known before the first step. ``is_forced`` asks for the whole step."""
        trainer = self._trainer
        found = (*trainer.optimizers, *hook_scan.held(trainer, torch.optim.Optimizer))
        optimizers = {id(each.param_groups) for each in found}  # Lightning's wrapper shares them
        for optimizer in trainer.optimizers:
            require_module_parameters(optimizer, self._weights.names)
        self._popart.lent = [each for each in self._weights.tensors.values() if own_gradient(each) is not None]
        self._may_switch = self._refusal_of_whole_step(NotNative("")) is None
        try:
            if is_forced:
                raise NotNative("`whole_step=True` asks for it", "Leave that out")
            if len(optimizers) > 1:
                raise NotNative(
                    f"there are {len(optimizers)} optimizers",
                    "Give one optimizer a parameter group for each part, and steer the gradients with `.detach()`",
                )
            if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
                raise NotNative("it clips by value", "Use `gradient_clip_algorithm='norm'`")
            reader = hook_scan.reader_of_gradients(trainer, hook_scan.BETWEEN_STEPS)
            if reader is not None:
                self.keep_gradients_if_possible(f"`{reader}` uses gradients")
            if self._current is self._popart:
                self._native_packing.prepare()
        except NotNative as obstacle:
            self.switch(obstacle)

    def keep_gradients_if_possible(self, reason: str) -> None:
        """Switches to the whole step, on a hint that gradients will be needed.

        A hint may be wrong, so it never leads to a refusal.
        """
        if self._refusal_of_whole_step(NotNative(reason)) is None:
            self.switch(NotNative(reason))

    def _refusal_of_whole_step(self, obstacle: NotNative) -> Optional[Exception]:
        """Returns the error to raise if the whole step cannot take over now, and ``None`` if it can."""
        trainer = self._trainer
        if trainer.world_size > 1:
            return refusal_for("several processes", obstacle)
        if placement.lists_stages(self._queue.caller.cache.settings.options):
            return refusal_for("stages that the options list", obstacle)
        if not self._is_automatic and self._native_packing.geometry.accumulation > 1:
            return refusal_for("`gradientAccumulation` in manual optimization", obstacle)
        if not self._is_automatic and self._popart.earlier:
            return refusal(
                f"Only some of the batches of one update need torch's own backward pass: {obstacle.reason}. Do the"
                f" same for all of them. {KEEP_GRADIENTS}"
            )
        return None

    def switch(self, obstacle: NotNative) -> None:
        """Has the whole step take over, with the earlier steps of this update and what the running one has done."""
        popart, step = self._popart, self._queue.backlog.running
        if self._current is not popart:
            return
        obstacle = obstacle.with_traceback(None)  # its frames would keep stand-ins alive
        refused = self._refusal_of_whole_step(obstacle)
        if refused is not None:
            raise refused
        with plain_torch():
            self._native_packing.settle()
            if step is None:
                self._queue.hide_buffers()
            self._queue.caller.cache.retire_all()
            self._queue.repeater.forget()
            self._queue.replayer.replayed = None
            whole = WholeStepUpdate(self._trainer, self._queue, self._scale, self._dropped, obstacle)
            self._current, self._reason = whole, obstacle.reason
            rank_zero_info(f"IPU: the program holds torch's own backward pass and optimizer, since {obstacle.reason}")
            whole.adopt(popart.lent, popart.zeroed, popart.earlier)
        if step is not None:
            self._recorder.tracker.outdated = ()
            with self._recorder.paused():
                whole.begin(step)
                for make_up in popart.hand_over():
                    make_up(whole)

    # Between steps

    def use_options(self, options: Any) -> None:
        self._current.use_options(options)

    def expect_batches(self, count: float, geometry: Geometry) -> None:
        self._native_packing.expect_batches(count, geometry)

    def follow_weights(self) -> None:
        """Takes over what hooks have changed. The steps that wait for the device still get the old values."""
        queue, weights = self._queue, self._weights
        if self._native_packing.gives_infinities and self._current is self._popart:
            self.keep_gradients_if_possible("an overflow is infinite on this device, and PopART cannot skip an update")
            self._native_packing.gives_infinities = False
        if queue.steered_calls >= _STEERED_CALLS and self._current is self._popart and not queue.backlog.steps:
            queue.steered_calls = 0
            self.keep_gradients_if_possible(
                "the step is steered by a value that it reads, and PopART cannot stop for it"
            )
        self._current.before_step()
        edited = queue.find_edits()
        if edited is None:
            return
        try:
            queue.accept_edits(edited)
        except NotNative as obstacle:
            values = weights.set_edits_aside(edited)
            if values is None:
                raise
            try:
                self.switch(obstacle)
            finally:
                weights.expose()
                weights.write(values)
            queue.follow_weights()
        self._native_packing.update.follow_weights(has_gradients=bool(queue.backlog.pending))

    def end_call(self) -> None:
        self._current.end_call()

    def close(self) -> None:
        self._current.close()

    # One step

    @contextmanager
    def during(self, step: Step) -> Iterator[None]:
        """Takes the calls that concern the update, while the step is being recorded."""
        tracker, plugin, optimizers = self._recorder.tracker, self._trainer.precision_plugin, self._trainer.optimizers
        self._recorder.autograd.gradient_holder = self
        # A tail needs the whole step, which in manual optimization can take over only at an update's first batch.
        self._recorder.tails.follows_shapes = self._may_switch and (self._is_automatic or not self._popart.earlier)
        tracker.take_over_update = lambda reason: self.switch(obstacle_here(reason))
        with ExitStack() as stack, shadowed(plugin, clip_grad_by_norm=partial(self._clip, plugin.clip_grad_by_norm)):
            for optimizer in optimizers:
                own: Any = partial(self._step, optimizer, optimizer.step)
                vars(own).update(getattr(optimizer.step, "__dict__", {}), __wrapped__=optimizer.step)  # for schedulers
                stack.enter_context(shadowed(optimizer, step=own))
            self._current.begin(step)
            try:
                yield
            finally:
                self._returned = None
            with self._recorder.paused():
                for optimizer in optimizers:  # it may keep those of a layer that has been replaced
                    if tracker.count_special_cases():  # else the step has used no host tensor with a gradient
                        require_module_parameters(optimizer, self._weights.names, tracker.inputs.has_taken)
            step.loss = self._dispatch(lambda update: update.finish())

    def note_loss(self, loss: Any) -> None:
        """Notes the loss that the step has returned, before Lightning divides it."""
        self._returned = loss if self._is_automatic and self._queue.backlog.running is not None else None

    def note_division(self, divided: Tensor) -> None:
        """Notes what the step's loss has become, now that Lightning has divided it by the batches of an update."""
        if self._returned is not None and self._current is self._popart:
            self._popart.undivided[self._recorder.template(divided, "operand")] = self._returned

    def backward_from(self, loss: Tensor, divisor: int) -> Optional[Pass]:
        """Does what Lightning would with ``loss / divisor``.

        Returns that backward pass, or ``None`` if it calls the user's Python and so cannot be repeated.
        """
        with self._recorder.paused():
            root = self._recorder.tracker.value(loss)
            if self._current is self._popart:
                self._popart.undivided[root] = loss
            request = Pass({root: None}, None, False, divisor)
            self.backward(request)
            is_plain = self._current is self._popart or not self._recorder.autograd.python_on_the_way(request.seeds)
        return request if is_plain else None

    def may_repeat(self, step: Step, pattern: Pattern) -> bool:
        return self._current.may_repeat(step, pattern)

    def repeat(self, step: Step, pattern: Pattern, is_first: bool) -> None:
        """Does the update's part of a step that has been repeated. The first of an update clears the gradients."""
        if is_first:
            self.clear(parameters_of(self._trainer.optimizers[0]), True)
        self._current.repeat(step, pattern)

    def backward(self, request: Pass) -> None:
        if self._scale.is_needed and self._scale.value is None:
            self._measure_scale(request)
        self._dispatch(lambda update: update.backward(request))

    def _measure_scale(self, request: Pass) -> None:
        """Chooses the first loss scale from what goes into this backward pass.

        For PopART, that is the undivided loss.
        """
        tracker, undivided = self._recorder.tracker, self._popart.undivided
        self._recorder.autograd.check_way_back(request.seeds)
        roots = [tracker.value(undivided[root]) if root in undivided else root for root in request.seeds]
        self._native_packing.update.adopt_scale(loss_scale.measure(tracker.step.leaf, roots) or 1.0)

    def _clip(self, stock: Callable, optimizer: Any, norm: float) -> None:
        self._dispatch(lambda update: update.clip(stock, optimizer, norm))

    def _step(self, optimizer: Any, stock: Callable, closure: Optional[Callable] = None, **settings: Any) -> Any:
        """Takes the place of the optimizer's ``step``. If its own Python will not run, the closure is called here."""
        if closure is not None and not self._current.runs_optimizer:
            result = closure()
            closure = lambda: result
        return self._dispatch(lambda update: update.step(optimizer, partial(stock, **settings), closure))

    # The gradients and the optimizer's state, for steps and for the hooks between them

    def before_state_use(self, optimizer: Any) -> None:
        """Brings the state up to date that a step or a hook is about to use, if it is that of one of our optimizers."""
        if any(optimizer is each for each in self._trainer.optimizers):
            self._queue.before_weight_use()
            if self._queue.backlog.running is not None and active() is self._recorder:
                self._dispatch(lambda update: update.before_state_use())

    def before_read(self) -> None:
        self._dispatch(lambda update: update.before_read())

    def holds(self, weight: Tensor) -> bool:
        """Tells whether the tensor is one of the weights on the device."""
        return id(weight) in self._weights.names

    def gradient_of(self, weight: Tensor) -> Optional[Tensor]:
        return self._dispatch(lambda update: update.gradient_of(self._weights.names[id(weight)]))

    def set_gradient(self, weight: Tensor, gradient: Optional[Tensor]) -> None:
        self.clear([weight], True)
        if gradient is not None:
            self._dispatch(lambda update: update.set_gradient(self._weights.names[id(weight)], gradient))

    def clear(self, weights: List[Tensor], set_to_none: bool) -> None:
        names = self._weights.names_of(weights)
        dropped = self._dropped.forget(names)
        self._dispatch(lambda update: update.clear(names, set_to_none, dropped))

    def lend(self, weight: Tensor) -> None:
        self._dispatch(lambda update: update.lend(self._weights.names[id(weight)]))

    # Checkpoints

    def state_dict(self) -> Dict[str, Any]:
        """Returns the loss scale and, for a whole step, its reason, so that a resumed run goes on in the same way."""
        return {**self._scale.state_dict(), **({} if self._reason is None else {"whole_step": self._reason})}

    def load_state_dict(self, saved: Dict[str, Any]) -> None:
        self._scale.load_state_dict(saved)
        self._native_packing.update.follow_weights()
        if "whole_step" in saved:
            self.keep_gradients_if_possible(saved["whole_step"])
