"""Steps whose Python has run, until the device has given them their values."""

from contextlib import contextmanager
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple

from torch import Tensor, nn

from ..base.calls import Arguments, Keywords, find, substitute
from ..base.errors import refusal
from ..base.interrupts import signals_held, uninterrupted
from ..base.private import without_subclasses
from ..base.tensors import is_same
from ..lowering.probing import can_lower
from ..replay.replayer import Replayer
from ..replay.word import StaticGraphPromise
from ..tape.epilogue import Epilogue
from ..tape.graph import Kind, Value
from ..tape.patches import without_torch_compile
from ..tape.plan import SMALL
from ..tape.recorder import Recorder
from ..tape.stand_ins import StandIn
from ..tape.step import Effect, Step, resolved
from .caller import Caller
from .packing import Packing
from .reading import Reader
from .rebinding import follow_rebinding
from .recorded import RecordedStep
from .repeating import Match, Repeater


class StepQueue:
    """Takes the steps of one stage from their Python to their values, in three moves.

    :meth:`recording` puts a step onto the tape, :meth:`flush` has the device run the steps that wait, and
    :meth:`deliver` turns their stand-ins into real tensors. In between, the queue supplies any value that is asked for.
    For a step that is known to do what an earlier one did, the ``repeater`` takes the place of the tape.
    The ``packing`` says which steps share a call, and the ``reader`` how a value is got early.
    """

    def __init__(
        self,
        caller: Caller,
        recorder: Recorder,
        packing: Packing,
        reader: Reader,
        word: Optional[StaticGraphPromise] = None,
    ) -> None:
        self.caller, self.recorder, self.packing, self.reader = caller, recorder, packing, reader
        self.backlog, self.weights = caller.backlog, caller.weights
        self.staging = recorder.tracker.inputs.staging = caller.staging
        recorder.trains, recorder.tails.can_lower = packing.trains, can_lower
        self.replayer = Replayer(recorder, caller.weights, word)
        self.repeater = Repeater(caller, self.replayer, self.staging)
        self.uses_weights_on_host = False  #: whether the host has computed with a parameter
        self.steered_calls = 0  #: before how many training calls in a row a read has needed the weights
        self._call_of_last_read = -1
        self._generation = 0  # of the weights, as the tape last saw them
        self._shown: Optional[Dict[str, Tensor]] = None  # the buffers that hooks have been shown since the last step

    # Recording

    def new_step(self, batch: Any) -> Step:
        """Returns an empty step for this batch. It joins the queue once it has been recorded or repeated."""
        return Step(self, batch, self.backlog.steps[-1] if self.backlog.steps else None)

    @contextmanager
    def recording(self, step: Step, halved: Dict[int, Tensor]) -> Iterator[None]:
        """Puts the torch calls within it onto the tape, and then adds the step to those that wait.

        ``halved`` has float16 copies of the batch's tensors, by the identity of the original. Signals wait, since
        torch's stacks of modes do not survive an exception at just any line.
        """
        backlog, recorder = self.backlog, self.recorder
        with signals_held():
            self._begin(step, halved)
            try:
                with without_torch_compile(), recorder.recording():
                    yield
                    loss, step.loss = recorder.template(step.loss, "operand"), None
                    follow_rebinding(self.weights, recorder, self.packing.keeps_buffers)
                recorder.autograd.reset()
                self._finish(step, loss)
            except BaseException:
                recorder.autograd.reset()
                self.repeater.offer = None
                backlog.failed.append(step)
                raise
            finally:
                step.is_running, backlog.running = False, None

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Matches torch calls with the tape, for a step that never joins the queue. The recorder begins paused."""
        recorder = self.recorder
        with signals_held():
            self._begin(Step(self, None, None), {})
            try:
                with without_torch_compile(), recorder.paused():
                    yield
            finally:
                recorder.autograd.reset()
                with without_subclasses():
                    recorder.tracker.end()
                self.backlog.running = None

    def add_repeated(self, step: Step, match: Match) -> None:
        """Adds a step that the repeater has filled to those that wait."""
        self.reader.begin(step)
        self.reader.finish(step, match.repetition.recorded)
        self.backlog.steps.append(step)

    def _begin(self, step: Step, halved: Dict[int, Tensor]) -> None:
        """Prepares the tape and the reader for a step. An overgrown graph is pruned first, if no step waits."""
        tracker = self.recorder.tracker
        self.replayer.replayed = None
        if tracker.graph.is_overgrown() and not self.backlog.steps:
            tracker.graph.prune(node for program in self.caller.cache.programs for node in program.code.nodes)
            self.caller.plans.forget()
            self.replayer.forget()
        if self._generation != self.weights.generation:
            self._generation = self.weights.generation
            tracker.follow_weights()
        tracker.begin(step, halved, self.packing.keeps_buffers)
        self.recorder.is_native = self.packing.is_native
        self.recorder.tails.begin_step()
        self.recorder.decoding.begin_step()
        self.reader.begin(step)
        self.backlog.running = step

    def _finish(self, step: Step, loss: Optional[Value]) -> None:
        """Gives a step whose Python has ended its plan, and adds it to the backlog."""
        tracker, plans = self.recorder.tracker, self.caller.plans
        with without_subclasses():
            log = tracker.log
            writes = tracker.weight_writes()
            kept = tracker.end()
            step.draws = log.draws
            shared = step.shared_memories()
        if writes and not self.packing.trains:
            step.effects += [Effect(self._edit_weight, ((name, value), {}), []) for name, value in writes.items()]
            step.edits_weights, writes = True, {}
        for name in [name for name, value in writes.items() if value.node.cut is not None]:
            writes[name] = self.recorder.tails.cross(name, writes[name])
        waiting = find([[effect.arguments for effect in step.effects], step.logs], Value)
        if self.recorder.decoding.is_on:  # no program is to give them
            step.reads = {}
        wanted = [*kept, *shared, *step.reads, *waiting, *step.crossings.values()]
        if loss is not None:  # for the checks against the host and against overflow
            wanted.append(loss)
        step.plan = plans.get(loss, writes, wanted, step)
        recorded = RecordedStep(step, log, plans.generation)
        if step.crossings or self.recorder.decoding.is_on:  # a repeated step would do without either
            self.repeater.offer = None
        self.repeater.learn(step, recorded)
        self.reader.finish(step, recorded)
        if step.reads or self.recorder.decoding.is_on:
            step.drop_intermediates()
        self.backlog.steps.append(step)
        if self.packing.trains and not self.weights.is_watched:
            self._watch_again()

    def _watch_again(self) -> None:
        """Renews the watch that the step has ended by using a real tensor on a weight's memory.

        The hooks that follow must be noticed all the same.
        """
        edited = self.weights.find_edits()
        name = min(self.weights.changed_on_device.intersection(edited), default=None)
        if name is not None:
            self.backlog.steps.pop()
            raise refusal(
                f"The step changes `{name}` through a view that was taken outside of it, which the IPU cannot follow."
                " Take the view inside the step."
            )
        self.weights.accept_edits(edited)
        self.weights.watch()

    def _edit_weight(self, name: str, values: Tensor) -> Tuple[()]:
        """Changes a weight on the host before the next step, since an inference program cannot change a parameter."""
        self.weights.tensors[name].data.copy_(values)
        return ()

    # The weights between two steps

    def before_weight_use(self) -> None:
        """Makes the updates and shows the buffers that the CPU would have by now, since a hook is about to look."""
        backlog = self.backlog
        if self._shown is None and backlog.running is None and not backlog.is_calling and backlog.pending:
            self.packing.settle()
            self._shown = self.packing.written_buffers()
            self.weights.pull()
            self.weights.write(self._shown)
            self.weights.former_mirrors = {} if backlog.pending else None

    def hide_buffers(self) -> List[str]:
        """Takes back what :meth:`before_weight_use` has shown, but for the buffers that a hook has changed since.

        Returns the names of those.
        """
        shown, self._shown, weights = self._shown, None, self.weights
        if shown is None:
            return []
        weights.restore_mirrors()
        with without_subclasses():
            changed = [
                name
                for name in shown.keys() & weights.tensors.keys()
                if not is_same(weights.tensors[name].data, shown[name])
            ]
        weights.write({name: weights.mirrors[name] for name in shown if name not in changed})
        return changed

    def find_edits(self) -> Optional[List[str]]:
        """Names the weights that hooks have changed since the last step. Returns ``None`` if none can have been."""
        if self._shown is None and self.weights.is_untouched():
            return None
        changed = self.hide_buffers()
        return list(dict.fromkeys([*changed, *self.weights.find_edits()]))

    def accept_edits(self, names: List[str]) -> None:
        """Takes over the host's changes to these weights, and begins the watch again."""
        if names:
            self.packing.before_edit(names)
            self.reader.forget_guesses()
        self.weights.accept_edits(names)
        self.weights.watch()

    def follow_weights(self) -> None:
        """Takes over what hooks have changed. Call it before each step."""
        edited = self.find_edits()
        if edited is not None:
            self.accept_edits(edited)

    # Values that are asked for early

    def supply(self, step: Step, wanted: Value) -> None:
        """Gets from the device what it can tell of a value that Python asks for. The step computes the rest.

        If the host has to compute with the weights, the steps before are settled first, so that it finds the right
        ones.
        """
        decoding = self.recorder.decoding
        if step.is_running and decoding.is_expected:
            if not decoding.is_on and self._needs_device(step, wanted):
                decoding.note_read(step, wanted, self.caller.cache.settings.step_name)
            return
        if step.is_running:
            plan = self.caller.plans.get(None, {}, [wanted], step)
            if plan.leaves or wanted.form.size <= SMALL:  # else it costs as much as copying the weights
                step.reads[wanted] = None
        if self.backlog.is_calling or not self._needs_device(step, wanted):
            return
        copies = self.weights.copies
        self.reader.serve(step, wanted)
        is_for_host = self._needs_device(step, wanted)
        if is_for_host and (self.packing.trains or not step.is_running):
            self.packing.settle()
        elif is_for_host:
            decoding.note_read(step, wanted, self.caller.cache.settings.step_name)
        if step.is_running and wanted in step.reads and (is_for_host or self.weights.copies > copies):
            self._note_costly_read()

    def _note_costly_read(self) -> None:
        """Counts the training calls in a row before which a read has needed the weights on the host."""
        calls = self.caller.device.training_calls
        if calls != self._call_of_last_read:
            self.steered_calls = self.steered_calls + 1 if calls == self._call_of_last_read + 1 else 1
            self._call_of_last_read = calls

    def _needs_device(self, step: Step, wanted: Value) -> bool:
        """Tells whether the value follows from a parameter, or from a buffer that the device changes."""
        weights, seen, waiting = self.weights, set(), [wanted]
        while waiting:
            node = waiting[-1].node
            if waiting.pop() in step.known or node in seen:
                continue
            seen.add(node)
            waiting += node.operands
            if node.kind is Kind.WEIGHT and (
                node.name in weights.changed_on_device
                or isinstance(weights.tensors.get(node.name), nn.Parameter)
                or any(node.name in each.plan.writes for each in self.backlog.pending)
            ):
                return True
        return False

    def weight(self, step: Step, name: str) -> Tensor:
        """Returns the values of a weight as this step is to find them, for computing on the host."""
        self.uses_weights_on_host |= isinstance(self.weights.tensors.get(name), nn.Parameter)
        written = self.packing.written_buffer(step, name)
        if written is not None:
            return written
        if name in self.weights.changed_on_device:
            self.weights.pull()
        former = self.weights.former_mirrors if self._shown is not None else None
        return (former or {}).get(name, self.weights.mirrors[name])

    def view_of(self, name: str) -> Tensor:
        """Returns a real tensor on the memory of the module's weight, which ends the watch."""
        self.weights.expose()
        return self.weights.tensors[name].data

    def epilogue(self) -> Optional[Epilogue]:
        """Returns a way to add to the last step, if that is waiting for the device and only hooks are running."""
        backlog = self.backlog
        is_open = backlog.steps and backlog.running is None and not backlog.is_calling
        return Epilogue(backlog.steps[-1]) if is_open else None

    def call_outside_step(self, func: Callable, args: Arguments, kwargs: Keywords) -> Any:
        """Makes a hook's torch call on stand-ins. It waits with the last step if possible, and else gets the values."""
        epilogue = self.epilogue()
        result = NotImplemented if epilogue is None else epilogue.defer(func, args, kwargs)
        if result is NotImplemented:
            args, kwargs = substitute((args, kwargs), StandIn, resolved)
            return func(*args, **kwargs)
        return result

    def note_result(self, tensor: Tensor) -> None:
        self.recorder.tracker.results[id(tensor)] = tensor

    # Calls

    def flush(self, is_last: bool = False) -> None:
        """Has the device run all steps. ``is_last`` tells whether they end the epoch."""
        if self.backlog.pending:
            self.reader.before_flush()
            self.packing.flush(is_last)

    @uninterrupted
    def deliver(self) -> List[Step]:
        """Turns the stand-ins of the steps into real tensors, and returns the steps, which leave the queue."""
        steps = self.backlog.take_all()
        for step in steps:
            step.deliver()
        return steps

    def compile(self) -> None:
        """Compiles what the steps need, and drops them without running anything."""
        self.packing.compile()
        self.abandon()

    def abandon(self) -> None:
        """Drops the steps that the device has not run. It can be repeated."""
        self.packing.abandon()
        self.backlog.take_all()
        self.staging.end_call()
        self.reader.forget_guesses()
        if self._shown is not None:
            self._shown = self.weights.former_mirrors = None
