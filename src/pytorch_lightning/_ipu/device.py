"""Lends the IPUs to one program at a time, and carries weights and optimizer state from each to the next."""

from typing import Any, Dict, List, Optional

import torch
from torch import Tensor

from ..utilities.exceptions import MisconfigurationException
from ..utilities.rank_zero import rank_zero_warn
from .imports import import_poptorch
from .optim.state import StateTranslator
from .optim.twin import Twin
from .optim.watch import StateWatch
from .program import Program
from .weights import Weights


class Device:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._attached: Optional[Program] = None
        self._trainer: Optional[Program] = None  # has newer optimizer state than the host optimizer, if any has
        self._state_watch: Optional[StateWatch] = None
        self._updates = 0  # since the host optimizer was brought up to date
        self._undampened: List[int] = []
        self.has_old_weights = False
        self.has_old_hyperparameters = False
        #: What a resumed run needs and torch's optimizer state has no place for.
        self.extra_state: Dict[str, Any] = {}

    def run(self, program: Program, inputs: List[Tensor]) -> Any:
        if program is not self._attached:
            self._attach(program)
        elif self.has_old_weights:
            program.executor.copyWeightsToDevice()
        self.has_old_weights = False
        twin = program.twin
        if twin is not None:
            if program is not self._trainer or self._state_watch is None or self._state_watch.was_edited():
                self._hand_over_training(program, twin)
            elif self.has_old_hyperparameters:
                self._send_hyperparameters(program, twin)

        outputs = program.executor(*inputs)

        geometry = program.geometry
        if twin is not None and self._state_watch is not None:
            self._updates += geometry.device_iterations
            self._state_watch.arm()
            if self._undampened:
                self._undampened, self.has_old_hyperparameters = [], True
            steps = geometry.device_iterations * geometry.accumulation
            self._weights.mark_stale(program.executor.copyWeightsToHost, program.trace.counted, steps)
        elif program.trace.changed_weights:
            self._weights.mark_stale(program.executor.copyWeightsToHost, {}, 0)
        self._weights.watch()
        return outputs

    def vacate(self) -> None:
        self._weights.pull()
        program, self._attached = self._attached, None
        if program is not None:
            program.executor.detachFromDevice()

    def note_compiled(self, program: Program) -> None:
        """Compiling attaches, unless the options say otherwise."""
        if program.executor.isAttachedToDevice():
            self._attached, self.has_old_weights = program, False

    def _attach(self, program: Program) -> None:
        self.vacate()
        program.executor.attachToDevice()
        self._attached = program

    def retire(self, program: Program) -> None:
        try:
            self._weights.pull()
            if program is self._trainer:
                self._end_training()
        finally:
            self._attached = None if program is self._attached else self._attached
            program.executor.destroy()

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
        variables = self.extra_state.get("variables", {})
        if program.has_trained or twin.host.state or variables:
            saved = twin.optimizer.state_dict()
            state = self._translator(twin).to_device(saved["ipu_state"])
            state.update({name: value for name, value in variables.items() if name in state})
            twin.optimizer.load_state_dict({**saved, "ipu_state": state})
        if self.extra_state:
            self._restore_random_state(program.executor)
        self._trainer, program.has_trained = program, True
        self._state_watch = StateWatch(twin.host, self._fetch_optimizer_state)

    def _restore_random_state(self, executor: Any) -> None:
        seed = int(self.extra_state["seed"])
        try:
            executor.rng_state = [seed, *self.extra_state["rng_state"].tolist()]
        except import_poptorch().Error:
            executor.rng_state = [seed]
            rank_zero_warn(
                "The saved random state is that of another kind or number of IPUs. Training goes on from its seed, so"
                " dropout masks differ from those of an uninterrupted run."
            )

    def _fetch_optimizer_state(self) -> None:
        program = self._trainer
        if program is None or program.twin is None or not self._updates:
            return
        variables = program.twin.optimizer.state_dict()["ipu_state"]
        updates, self._updates = self._updates, 0
        with torch.inference_mode(False):
            self._translator(program.twin).to_host(variables, updates)
            seed, *random_state = program.executor.rng_state
            self.extra_state = {
                "seed": str(seed),  # it may not fit an int64
                "rng_state": torch.tensor(random_state, dtype=torch.int64),
                "variables": {name: value.clone() for name, value in variables.items() if "___" not in name},
            }

    def _end_training(self) -> None:
        """Leaves the newest state with the host optimizer."""
        watch, self._state_watch = self._state_watch, None
        try:
            if watch is not None:
                watch.close()
        finally:
            self._trainer, self._updates = None, 0

    def note_host_optimizer_loaded(self, extra_state: Dict[str, Any]) -> None:
        self._end_training()
        self.extra_state = extra_state
