"""Lends the IPUs to one program at a time, and carries weights and optimizer state from each to the next.

Any hand-over may be cut short by an exception, so each does its work first and forgets the obligation last. What a
call will change is noted before the call, and follows from ``training_calls``, which moves with the call itself.
"""

import os
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Dict, Iterator, List, Optional, Tuple

import torch
from torch import Tensor

from ..base.interrupts import finish, uninterrupted
from ..update.native import NativeUpdate
from ..update.state import State, StateTranslator
from ..update.twin import Twin, awaiting_undampened_update
from ..update.watch import StateWatch
from .journal import Entry, Journal
from .program import Program
from .randomness import RandomStream
from .weights import Weights

_WAITS = "POPTORCH_WAIT_FOR_IPU"


def _have_own_ipus(*programs: Program) -> bool:
    """Tells whether the options give each of these programs another ``ipu_id``, so that all can stay attached.

    Only the user can tell that IPUs are spare: an executor whose attach has failed cannot try again.
    """
    options = [program.executor.options for program in programs]
    return len({each.ipu_id for each in options if each.exists("ipu_id")}) == len(programs)


@contextmanager
def _waiting_for_ipus() -> Iterator[None]:
    """Makes an attach wait for free IPUs, since another job may have taken them since we let go."""
    is_unset = _WAITS not in os.environ
    try:
        os.environ.setdefault(_WAITS, "1")
        yield
    finally:
        if is_unset:
            os.environ.pop(_WAITS, None)


class Device:
    """Compiles, runs and destroys the programs of one run, and knows which of them has the newest values.

    All stages share one. It attaches the program that is called, and first moves the weights and the optimizer's state
    there by way of the host.

    Call ``compile``, ``run`` and ``retire`` with signals held: PopTorch's own Python cannot be repeated.
    """

    def __init__(self, weights: Weights, random: RandomStream, is_shared: bool) -> None:
        """``is_shared`` tells whether other processes take part in each update."""
        self._weights, self._random, self._is_shared = weights, random, is_shared
        self._programs: List[Program] = []  # all that may hold IPUs
        self._attached: Optional[Program] = None
        self._resting: Optional[Program] = None  # the one before, if it has IPUs of its own and so stays attached
        self._is_resting_behind = False  # whether the weights have changed since its last call
        self._training: Optional[Program] = None  # has newer optimizer state than the host optimizer, if any has
        self._state_watch: Optional[StateWatch] = None
        self._undampened: List[int] = []  # SGD's groups that await their first update, which has no dampening
        self._calls_before_training = 0  # `training_calls` when that program took over the state
        self._variables: Optional[Dict[str, Tensor]] = None  # of the optimizer as a whole, such as its loss scale
        self._final_extra_state: Optional[Dict[str, Any]] = None  # kept from when the run ended
        self._journal: Optional[Journal] = None
        self._tentative: Optional[Tuple[Journal, Entry]] = None  # the update that awaits `confirm`
        self.training_calls = 0  #: how many calls have trained, without a tentative one
        self.has_lost_state = False  #: whether optimizer state has stayed on a device that could not be read
        self.draws_on_host = False  #: whether training takes noise from the host's generator

    @property
    def keeps_inputs(self) -> bool:
        """Tells whether the inputs of the next call may be needed again later, to take an update back."""
        return self._journal is not None

    @property
    def can_take_back(self) -> bool:
        """Tells whether an update can be tentative. That takes one process, and a seed for each call."""
        return self._random.is_repeatable and not self._is_shared

    def compile(self, program: Program, inputs: List[Tensor]) -> None:
        """Compiles a program, and retires it if that fails. Call :meth:`vacate` first."""
        self._programs.append(program)
        try:
            program.compile(inputs)
        except BaseException:
            finish([partial(self.retire, program)])
            raise
        if program.executor.isAttachedToDevice():  # compiling attaches, unless the options say otherwise
            self._attached, self._weights.edited = program, set()

    def run(
        self,
        program: Program,
        inputs: List[Tensor],
        update: Optional[NativeUpdate] = None,
        is_tentative: bool = False,
        commits: bool = True,
    ) -> Any:
        """Calls a program, and returns its outputs.

        A tentative update counts only once it is confirmed. Any call or fetch before that takes it back. Without
        ``commits``, the inputs must be those of a whole step that changes no weight.
        """
        executor, twin = program.executor, program.twin
        self._take_back()
        if program is not self._attached:
            self._switch_to(program)
        elif not self._weights.edited.isdisjoint(program.weight_names):
            self._journal = None
            executor.copyWeightsToDevice()
        self._is_resting_behind |= program.trains or bool(self._weights.edited)
        self._weights.edited = set()
        if twin is not None and update is not None:
            self._update_optimizer(program, twin, update)
        if is_tentative and self._journal is None:
            self._weights.pull()
            self._journal = Journal(program, self._weights.mirrors)
        seed = self._random.before_call(executor, training=twin is not None)
        if not commits:  # the call that does will draw the same random numbers
            return executor(*inputs)
        self._expect_changes(program)
        journal, self._journal = self._journal, None
        entry = None if journal is None else journal.entry(inputs, seed)
        if is_tentative and journal is not None and entry is not None:
            self._tentative = journal, entry
            return executor(*inputs)

        # One statement, so that no exception can come between the call and its count.
        outputs, self.training_calls = executor(*inputs), self.training_calls + program.trains

        self._after_call(program, journal, entry)
        return outputs

    def _switch_to(self, program: Program) -> None:
        """Attaches this program with the newest weights. The former stays attached only if it has IPUs of its own."""
        former = self._attached
        if former is None or self._is_shared or not _have_own_ipus(former, program):
            former = None
            self.vacate()
        self._weights.pull()
        resting, self._resting, self._journal = self._resting, None, None
        if resting is program:
            has_own_buffers = program.changed_weights and not program.trains
            if self._is_resting_behind or self._weights.edited or has_own_buffers:
                program.executor.copyWeightsToDevice()
        else:
            for each in self._programs:
                if each is not former and each.executor.isAttachedToDevice():
                    each.executor.detachFromDevice()
            with _waiting_for_ipus() if former is None else nullcontext():
                program.executor.attachToDevice()
        self._attached, self._resting, self._is_resting_behind = program, former, False

    def _after_call(self, program: Program, journal: Optional[Journal], entry: Optional[Entry]) -> None:
        if journal is not None and entry is not None and journal.add(entry):
            self._journal = journal
        self._random.after_call(program.executor)
        self._weights.serve_unwatched_views()

    @property
    def is_tentative(self) -> bool:
        return self._tentative is not None

    def confirm(self, update: NativeUpdate) -> bool:
        """Lets the tentative update count if its settings, state and seed still hold, and tells whether they do."""
        if self._tentative is None or self._state_watch is None:
            return False
        journal, entry = self._tentative
        program = journal.program
        is_seeded_alike = self._random.next_seed(program.executor) in (None, entry.seed)
        if (
            update.has_unsent_settings
            or update.recipe != program.recipe
            or self._state_watch.was_edited()
            or not is_seeded_alike
        ):
            return False

        self._tentative, self.training_calls = None, self.training_calls + 1

        self._after_call(program, journal, entry)
        return True

    def _take_back(self) -> None:
        """Undoes the tentative update, if there is one."""
        if self._tentative is not None:
            journal, _ = self._tentative
            journal.replay()
            self._tentative = None

    def _expect_changes(self, program: Program) -> None:
        """Notes before a call what it will change, so that any use of those values fetches them first."""
        self._weights.watch()
        if program.trains:
            if program.twin is None:
                self._variables = {}
            self._weights.changed_on_device |= program.changed_weights
            if not self._weights.is_stale:
                self._weights.mark_stale(partial(self._fetch_weights, program))
            if self._state_watch is not None:
                self._state_watch.arm()

    def _fetch_weights(self, program: Program) -> None:
        self._take_back()
        program.executor.copyWeightsToHost()

    def vacate(self) -> None:
        """Fetches the weights, and detaches all programs."""
        self._weights.pull()
        self._attached = self._resting = self._journal = None
        for program in self._programs:
            if program.executor.isAttachedToDevice():
                program.executor.detachFromDevice()
        if self._state_watch is not None and not (self._is_shared or self._weights.is_behind):
            self._state_watch.replace_outdated()  # a detach has read the state anyway

    @uninterrupted
    def take_back_overflow(self) -> bool:
        """Undoes the first call of a fit if it has made a weight infinite or NaN, and tells whether it has.

        Only then does the host still have all weights and state from before the call.
        """
        is_ruined = not self._is_shared and self._weights.take_back_if_ruined()
        if is_ruined:
            self._abandon_training()
        return is_ruined

    def retire(self, program: Program) -> None:
        """Destroys a program, once the host has the weights and the optimizer state that it has trained."""
        self._weights.pull()
        if program is self._training:
            self._end_training()
        self._destroy(program)

    def _destroy(self, program: Program) -> None:
        self._attached = None if program is self._attached else self._attached
        self._resting = None if program is self._resting else self._resting
        program.executor.destroy()
        self._programs = [each for each in self._programs if each is not program]

    def adopt(self, programs: List[Program]) -> None:
        """Takes charge of programs that an earlier run has compiled."""
        self._programs += programs

    def hand_over(self, programs: List[Program]) -> None:
        """Detaches these programs, and leaves them to a later run."""
        self._rescue()
        self.vacate()
        for program in programs:
            program.release_optimizer()
        self._programs = [each for each in self._programs if each not in programs]

    def _rescue(self) -> None:
        """Brings the weights, the optimizer's state and the extra state to the host, as far as each can be read."""
        finish([self._weights.pull, self._end_training, self._keep_extra_state])

    def close(self) -> None:
        """Leaves the trained weights in the module and the state in its optimizer, and frees the IPUs."""
        release = [self._note_lost_state, self._weights.release, self._abandon_training, self._random.close]
        finish([self._rescue, *release, *(partial(self._destroy, program) for program in reversed(self._programs))])

    def _note_lost_state(self) -> None:
        self.has_lost_state |= self._training is not None

    # The optimizer

    def _update_optimizer(self, program: Program, twin: Twin, update: NativeUpdate) -> None:
        """Gives the program the state and the hyperparameters that it lacks for the next update."""
        is_rescaled = twin.loss_scaling != update.recipe.loss_scaling
        if program is not self._training or is_rescaled or self._state_watch is None or self._state_watch.was_edited():
            self._hand_over_training(program, twin, update)
        elif self._undampened and self.training_calls > self._calls_before_training:
            self._undampened, update.has_unsent_settings = [], True
        if update.has_unsent_settings:
            self._send_hyperparameters(program, twin, update)

    def _send_hyperparameters(self, program: Program, twin: Twin, update: NativeUpdate) -> None:
        twin.follow(update.groups, self._undampened)
        program.executor.setOptimizer(twin.optimizer)
        update.has_unsent_settings = False

    def _translator(self, program: Program, twin: Twin) -> StateTranslator:
        if twin.recipe.attributes.get("use_combined_accum"):  # its state has the weights in it
            self._weights.pull()
        return StateTranslator(twin.host, twin.recipe.kind, program.tensors, twin.loss_scaling)

    def _hand_over_training(self, program: Program, twin: Twin, update: NativeUpdate) -> None:
        """Makes this the program with the newest optimizer state, which it gets by way of the host optimizer."""
        self._journal = None
        self._end_training()
        if twin.host is None:  # an earlier run has compiled the program
            twin.host = update.optimizer
            program.tensors = {name: self._weights.tensors.get(name, old) for name, old in program.tensors.items()}
        twin.rescale(update.recipe.loss_scaling)
        self._undampened = awaiting_undampened_update(twin.host, twin.recipe)
        self._send_hyperparameters(program, twin, update)
        variables = self._variables or {}
        if program.has_trained or twin.host.state or variables:
            saved = twin.optimizer.state_dict()
            state = self._translator(program, twin).to_device(saved["ipu_state"])
            state.update({name: value for name, value in variables.items() if name in state})
            twin.optimizer.load_state_dict({**saved, "ipu_state": state})
        self._random.send_device_state(program.executor)
        steps = {weight: float(state.get("step", 0)) for weight, state in twin.host.state.items()}
        self._training, self._calls_before_training, program.has_trained = program, self.training_calls, True
        self._state_watch = StateWatch(twin.host, partial(self._fetch_optimizer_state, program, twin, steps))
        self._state_watch.install()

    def _fetch_optimizer_state(self, program: Program, twin: Twin, steps_before: Dict[Tensor, float]) -> State:
        """Returns the device's optimizer state in torch's form, which is empty if the program has made no update."""
        self._take_back()
        updates = (self.training_calls - self._calls_before_training) * program.geometry.device_iterations
        if not updates:
            return {}
        variables = twin.optimizer.state_dict()["ipu_state"]
        with torch.inference_mode(False):
            self._random.fetch_device_state(program.executor)
            self._variables = {name: value.clone() for name, value in variables.items() if "___" not in name}
            translator = self._translator(program, twin)
            translator.require_known_names(variables)
            state = translator.to_host(variables, lambda weight: steps_before.get(weight, 0) + updates)
        for name in twin.without_momentum():
            state.get(program.tensors[name], {}).pop("momentum_buffer", None)
        return state

    def _end_training(self) -> None:
        """Leaves the newest state with the host optimizer."""
        if self._state_watch is not None and not self._weights.is_behind:  # or it belongs to weights that are lost
            self._state_watch.pull(is_last=True)
        self._abandon_training()

    def _abandon_training(self) -> None:
        """Forgets the optimizer state on the device, without fetching it."""
        if self._state_watch is not None:
            self._state_watch.release()
        self._training = self._state_watch = self._tentative = self._journal = None

    @property
    def extra_state(self) -> Dict[str, Any]:
        """Returns what a resumed run needs and torch's optimizer state has no place for. Read that state first."""
        if self._final_extra_state is not None:
            return self._final_extra_state
        if self._variables is None:
            return {}
        host = {"host_random_state": torch.get_rng_state()} if self.draws_on_host else {}
        return {**self._random.state_dict(), **host, "variables": self._variables}

    def _keep_extra_state(self) -> None:
        self._final_extra_state = self.extra_state

    @uninterrupted
    def note_host_optimizer_loaded(self, extra_state: Dict[str, Any]) -> None:
        """Makes the next call start from the host optimizer's state, and from a checkpoint's extra state."""
        self._end_training()
        if "host_random_state" in extra_state:
            torch.set_rng_state(extra_state["host_random_state"])
        self._random.load_state_dict(extra_state)
        self._variables = extra_state.get("variables")
