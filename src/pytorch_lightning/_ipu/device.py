"""Lends the IPUs to one program at a time, and carries weights and optimizer state from each to the next.

Any hand-over may be cut short by an exception, so each does its work first and forgets the obligation last. What a
call will change is noted before the call, and follows from ``training_calls``, which moves with the call itself.
"""

from functools import partial
from typing import Any, Callable, Dict, List, Optional

import torch
from torch import Tensor

from ..utilities.exceptions import MisconfigurationException
from .interrupts import finish, uninterrupted
from .optim.state import State, StateTranslator
from .optim.twin import Twin
from .optim.watch import StateWatch
from .program import Program
from .randomness import RandomStream
from .weights import Weights


class Device:
    """Call ``compile``, ``run`` and ``retire`` with signals held: PopTorch's own Python cannot be repeated."""

    def __init__(self, weights: Weights, random: RandomStream) -> None:
        self._weights, self._random = weights, random
        self._programs: List[Program] = []  # all that may hold IPUs
        self._attached: Optional[Program] = None
        self._training: Optional[Program] = None  # has newer optimizer state than the host optimizer, if any has
        self._state_watch: Optional[StateWatch] = None
        self._undampened: List[int] = []
        self._calls_before_training = 0
        self._variables: Optional[Dict[str, Tensor]] = None  # of the optimizer as a whole, such as its loss scale
        self._final_extra_state: Optional[Dict[str, Any]] = None
        self.training_calls = 0
        self.has_old_hyperparameters = False

    def compile(self, program: Program, compile_it: Callable[[], None]) -> None:
        """Needs the IPUs vacated."""
        self._programs.append(program)
        try:
            compile_it()
        except BaseException:
            finish([self._weights.unswap, partial(self.retire, program)])
            raise
        if program.executor.isAttachedToDevice():  # compiling attaches, unless the options say otherwise
            self._attached, self._weights.are_edited = program, False

    def run(self, program: Program, inputs: List[Tensor]) -> Any:
        executor, twin = program.executor, program.twin
        if program is not self._attached:
            self.vacate()
            executor.attachToDevice()
            self._attached = program
        elif self._weights.are_edited:
            executor.copyWeightsToDevice()
        self._weights.are_edited = False
        if twin is not None:
            self._update_optimizer(program, twin)
        self._random.before_call(executor, training=twin is not None)
        self._expect_changes(program)

        outputs, self.training_calls = executor(*inputs), self.training_calls + (twin is not None)

        self._expect_changes(program)  # reading an input that is a view of a weight has ended the watch
        self._random.after_call(executor)
        self._weights.serve_unwatched_views()
        return outputs

    def _expect_changes(self, program: Program) -> None:
        self._weights.watch()
        if not self._weights.is_stale and program.changes_weights:
            counters = {name: int(self._weights.mirrors[name]) for name in program.counted_per_call}
            self._weights.mark_stale(partial(self._fetch_weights, program, counters, self.training_calls))
        if program.twin is not None and self._state_watch is not None:
            self._state_watch.arm()

    def _fetch_weights(self, program: Program, counters: Dict[str, int], calls_before: int) -> None:
        program.executor.copyWeightsToHost()
        for name, count in program.counted_per_call.items():
            self._weights.mirrors[name].fill_(counters[name] + count * (self.training_calls - calls_before))

    def vacate(self) -> None:
        self._weights.pull()
        self._attached = None
        for program in self._programs:
            if program.executor.isAttachedToDevice():
                program.executor.detachFromDevice()

    def retire(self, program: Program) -> None:
        self._weights.pull()
        if program is self._training:
            self._end_training()
        self._destroy(program)

    def _destroy(self, program: Program) -> None:
        self._attached = None if program is self._attached else self._attached
        program.executor.destroy()
        self._programs = [each for each in self._programs if each is not program]

    def close(self) -> None:
        """Leaves the trained weights in the module and the state in its optimizer, and frees the IPUs."""
        rescue = [self._weights.pull, self._end_training, self._keep_extra_state]
        release = [self._weights.release, self._abandon_training, self._random.close]
        finish([*rescue, *release, *(partial(self._destroy, program) for program in reversed(self._programs))])

    # The optimizer

    def _update_optimizer(self, program: Program, twin: Twin) -> None:
        if program is not self._training or self._state_watch is None or self._state_watch.was_edited():
            self._hand_over_training(program, twin)
        elif self._undampened and self.training_calls > self._calls_before_training:
            self._undampened, self.has_old_hyperparameters = [], True
        if self.has_old_hyperparameters:
            self._send_hyperparameters(program, twin)

    def _send_hyperparameters(self, program: Program, twin: Twin) -> None:
        twin.follow_host(self._undampened)
        program.executor.setOptimizer(twin.optimizer)
        self.has_old_hyperparameters = False

    def _translator(self, twin: Twin) -> StateTranslator:
        if twin.recipe.attributes.get("use_combined_accum"):  # its state has the weights in it
            self._weights.pull()
        return StateTranslator(twin.host, self._weights.tensors, twin.recipe.loss_scaling)

    def _hand_over_training(self, program: Program, twin: Twin) -> None:
        self._end_training()
        self._undampened = twin.awaits_undampened_update()
        if self._undampened and program.geometry.device_iterations > 1:
            raise MisconfigurationException(
                "torch's SGD leaves `dampening` out of its first update, and with several device iterations the IPU"
                " cannot. Use `dampening=0`, `device_iterations=1`, or `poptorch.optim.SGD`, which always dampens."
            )
        self._send_hyperparameters(program, twin)
        variables = self._variables or {}
        if program.has_trained or twin.host.state or variables:
            saved = twin.optimizer.state_dict()
            state = self._translator(twin).to_device(saved["ipu_state"])
            state.update({name: value for name, value in variables.items() if name in state})
            twin.optimizer.load_state_dict({**saved, "ipu_state": state})
        self._random.send_device_state(program.executor)
        steps = {weight: float(state.get("step", 0)) for weight, state in twin.host.state.items()}
        self._training, self._calls_before_training, program.has_trained = program, self.training_calls, True
        self._state_watch = StateWatch(twin.host, partial(self._fetch_optimizer_state, program, twin, steps))
        self._state_watch.install()

    def _fetch_optimizer_state(self, program: Program, twin: Twin, steps_before: Dict[Tensor, float]) -> State:
        updates = (self.training_calls - self._calls_before_training) * program.geometry.device_iterations
        if not updates:
            return {}
        variables = twin.optimizer.state_dict()["ipu_state"]
        with torch.inference_mode(False):
            self._random.fetch_device_state(program.executor)
            self._variables = {name: value.clone() for name, value in variables.items() if "___" not in name}
            return self._translator(twin).to_host(variables, lambda weight: steps_before.get(weight, 0) + updates)

    def _end_training(self) -> None:
        """Leaves the newest state with the host optimizer."""
        if self._state_watch is not None:
            self._state_watch.pull()
        self._abandon_training()

    def _abandon_training(self) -> None:
        if self._state_watch is not None:
            self._state_watch.release()
        self._training = self._state_watch = None

    @property
    def extra_state(self) -> Dict[str, Any]:
        """What a resumed run needs and torch's optimizer state has no place for. Read that state first."""
        if self._final_extra_state is not None:
            return self._final_extra_state
        return {} if self._variables is None else {**self._random.state_dict(), "variables": self._variables}

    def _keep_extra_state(self) -> None:
        self._final_extra_state = self.extra_state

    @uninterrupted
    def note_host_optimizer_loaded(self, extra_state: Dict[str, Any]) -> None:
        self._end_training()
        self._random.load_state_dict(extra_state)
        self._variables = extra_state.get("variables")
