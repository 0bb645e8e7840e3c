"""Runs a call's Python once more, under a proof, and turns what it has done into a region."""

from contextlib import contextmanager
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Set

import torch
from torch import Tensor, nn

from ..base import trees
from ..base.calls import SHARE_MEMORY_UNSEEN, Arguments, Keywords, find, function_name, tensors_in
from ..base.errors import Line, users_line
from ..base.modes import plain_torch
from ..base.private import is_cpu_autocast_enabled, owner_of, without_modes, without_subclasses
from ..tape import rules
from ..tape.graph import Kind, Value
from ..tape.host_log import HostCall
from ..tape.recorder import Recorder
from ..tape.script import Preview
from ..tape.stand_ins import StandIn
from ..tape.tracking.weights import DeviceWeights
from .footprint import Footprint
from .guards import Guards, form_of
from .host_work import HostWork
from .knowledge import ATOMS, Unproven
from .proof import Proof
from .region import Region, TapeChange, requires_grad, states_of
from .results import ResultPattern
from .signature import Signature, switches

# These rules of the tape decide nothing by a host tensor's values but through a logged call, and keep no state.
_REPEATABLE_RULES = {
    "__getitem__", "__setitem__", "as_tensor", "batch_norm", "bernoulli", "bernoulli_", "cat", "concat", "concatenate",
    "cpu", "cross_entropy", "embedding", "empty_like", "expand_as", "exponential_", "full_like", "gru",
    "gumbel_softmax", "instance_norm", "is_contiguous", "lstm", "multi_head_attention_forward", "new", "new_empty",
    "new_full", "new_ones", "new_tensor", "new_zeros", "normal", "normal_", "one_hot", "ones_like", "rand_like",
    "randn_like", "reshape_as", "rnn_relu", "rnn_tanh", "squeeze_", "stack", "stride", "to", "type", "type_as",
    "uniform_", "unsqueeze_", "view_as", "zeros_like",
}  # fmt: skip
_UNREPEATABLE_ON_HOST = {*SHARE_MEMORY_UNSEEN, "apply_", "as_strided", "backward", "grad", "register_hook", "set_"}
_UNGUARDED_METADATA = {"_backward_hooks", "_base", "_cdata", "_is_view", "_version", "is_inference", "retains_grad"}
_HIDDEN_FROM_MODES = {"alias", "select", "slice", "unsqueeze"}  # torch 2.0 indexes a plain tensor behind their back
_LEAST_CALLS = 3  # a module with fewer torch calls on the device takes no longer than its replay


class ReplayObstacle(NamedTuple):
    """The reason why a call's Python is not skipped, and the user's line that is to blame if that is known."""

    reason: str
    line: Optional[Line]


class Recording:
    """Witnesses one run of a call's Python, and makes a ``Region`` of it.

    The ``Replayer`` makes it, calls :meth:`run` and then :meth:`region`. Meanwhile the tape tells it of each torch
    call. A recording can fail in two ways. If the call is *unproven*, the user's word (``static_graph=True``) can still
    allow a replay. If it is *unrepeatable*, it has done something that a replay would not repeat.
    """

    def __init__(self, recorder: Recorder, weights: DeviceWeights, signature: Signature, is_step: bool) -> None:
        self._recorder = recorder
        self._tracker = recorder.tracker
        self._weights = weights
        self._signature = signature
        self._is_step = is_step  # or else it is the call of a module
        self.footprint = Footprint(self._tracker.is_weight)
        self.proof = Proof(self.footprint, self.give_up_proof)
        self.takes_word = False  #: whether the region may do without a proof
        self.unproven: Optional[ReplayObstacle] = None
        self.unrepeatable: Optional[ReplayObstacle] = None
        self._used_weights: Dict[int, Tensor] = {}
        self._seen: Set[int] = set(signature.found)  # the host tensors whose origin is known
        self._questioned: Set[int] = set()  # the tensors whose form the Python has looked at
        self._tape_calls = 0
        self._tape_call_depth = 0

        # The state before the call, from which its changes are told afterwards.
        tracker, step = self._tracker, self._tracker.step
        self._switches = switches()
        self._unchanging = self._what_must_not_change()
        self._counts = dict(tracker.counts)
        self._states = states_of(tracker, list(tracker.weight_memories))
        self._first_entry = len(tracker.log.entries)
        self._first_known = len(step.known)
        self._first_log = len(step.logs)
        self._first_effect = len(step.effects)
        self._promised = set(step.promised)

    def run(self, function: Callable, args: Arguments, kwargs: Keywords) -> Any:
        """Calls the function under the proof, as the tape's witness, and returns the function's result."""
        log, step = self._tracker.log, self._tracker.step
        for item in (*self._signature.shared, *map(type, self._signature.found.values())):
            self.proof.attempt(self.footprint.admit, item)
        if self._is_proven_or_promised:
            log.witness = self
            step.on_read = lambda: self.forbid("it reads a value that the device computes")
        try:
            return self.proof.run(function, args, kwargs)
        finally:
            self._leave()

    @property
    def _is_proven_or_promised(self) -> bool:
        return self.unproven is None or self.takes_word

    def _leave(self) -> None:
        """Stops being the tape's witness. From here on, each module within the call can be replayed by itself."""
        if self._tracker.log.witness is self:
            self._tracker.log.witness = self._tracker.step.on_read = None

    def give_up_proof(self, reason: str) -> None:
        """Marks the call as unproven. The recording goes on only if it may rest on the user's word."""
        self.unproven = self.unproven or ReplayObstacle(reason, users_line())
        self.proof.stop()
        if not self.takes_word:
            self._leave()

    # As the tape's witness

    def forbid(self, reason: str) -> None:
        """Marks the call as unrepeatable, and ends the recording."""
        self.unrepeatable = self.unrepeatable or ReplayObstacle(reason, users_line())
        self.proof.stop()
        self._leave()

    @contextmanager
    def tape_call(self, func: Callable, name: str, args: Arguments, kwargs: Keywords) -> Iterator[None]:
        """Encloses a torch call that goes onto the tape, and forbids the replay unless that call can be repeated."""
        takes_function = any(callable(each) and not isinstance(each, type) for each in (*args, *kwargs.values()))
        is_known = name in _REPEATABLE_RULES or name not in rules.RULES
        if not (is_known and _is_torchs(func)) or takes_function or name.endswith("="):
            self.forbid(f"it calls `{name}` on a result of the device")
        self._tape_calls += 1
        self._tape_call_depth += 1
        try:
            yield
        except BaseException:
            self.forbid(f"`{name}` raises an exception")
            raise
        finally:
            self._tape_call_depth -= 1

    def note_host_call(self, call: HostCall, is_operator: bool) -> None:
        """Forbids the replay unless this torch call on host tensors can be repeated."""
        name = function_name(call.func)
        with without_modes():
            is_plain = _is_data((call.args, tuple(call.kwargs.values()), call.results)) and _is_torchs(call.func)
        is_hidden = is_operator and not self._tape_call_depth and name not in _HIDDEN_FROM_MODES
        inference_mode, cpu_autocast, *_ = self._switches
        if not is_plain or is_hidden or name in _UNREPEATABLE_ON_HOST or name.endswith("="):
            self.forbid(f"it calls `{name}` on the host")
        elif (torch.is_inference_mode_enabled(), is_cpu_autocast_enabled()) != (inference_mode, cpu_autocast):
            self.forbid("it switches autocast or inference mode for a call on the host")
        for tensor in tensors_in((call.args, call.kwargs)):
            self.note_handover(tensor)
        self._seen.update(map(id, call.results))

    def note_handover(self, tensor: Tensor) -> None:
        """Checks that the origin of a host tensor that a torch call takes is known.

        Within a call on the device, an unknown tensor is a template that a rule of the tape has made, and does no harm.
        """
        is_known = id(tensor) in self._seen or id(tensor) in self.footprint.objects
        if type(tensor) not in (Tensor, nn.Parameter):
            self.forbid("it uses a view of a weight that was taken outside the step")
        elif not is_known and not self._tape_call_depth:
            self.give_up_proof("it uses a tensor of unknown origin")

    def note_question(self, name: str, args: Arguments) -> None:
        """Notes that the Python has read the metadata ``name``, such as the shape, of a tensor."""
        self._questioned.update(map(id, args))
        if name in _UNGUARDED_METADATA:
            self.forbid(f"it uses `{name}` of a tensor")

    def note_weight(self, weight: Tensor) -> None:
        self._used_weights[id(weight)] = weight

    # The region

    def _what_must_not_change(self) -> Any:
        """Returns the tape's state that a region cannot restore, and that the call must therefore leave alone."""
        tracker = self._tracker
        special = tracker.count_special_cases() + self._recorder.autograd.count_python_on_the_way()
        return special, tracker.is_in_plain_state, len(self._weights.names), tracker.graph.offloads

    def region(self, result: Any, describe: Callable[[], Signature]) -> Optional[Region]:
        """Returns the region for the call that has returned ``result``, or else notes the obstacle.

        ``describe`` gives the signature that the arguments have now, after the call.
        """
        if self.unrepeatable is not None or not self._is_proven_or_promised:
            return None
        has_restored_switches = switches() == self._switches
        with plain_torch(), without_subclasses():
            try:
                if not has_restored_switches or self._what_must_not_change() != self._unchanging:
                    raise Unproven("it changes more than the tape")
                after = describe()
                if (after.key, *after.found) != (self._signature.key, *self._signature.found):
                    raise Unproven("it changes an argument")
                if self.unproven is None:
                    self._finish_proof()
                return self._build(result) if self._is_proven_or_promised else None
            except Unproven as error:
                self.unrepeatable = ReplayObstacle(str(error), None)
                return None

    def _finish_proof(self) -> None:
        """Checks that the call has left all that it has read as it has found it."""
        broken = next((each for each in self.footprint.guards if not each.holds()), None)
        if broken is not None:
            self.unproven = ReplayObstacle(f"it changes {broken.subject()}", broken.line)
        elif not self.footprint.objects.keys().isdisjoint(self._signature.found):
            self.unproven = ReplayObstacle("it also reaches one of its arguments in another way", None)

    @property
    def is_worthwhile(self) -> bool:
        """Tells whether a replay would be quicker than the call's Python."""
        return self._is_step or self._tape_calls >= _LEAST_CALLS

    def _build(self, result: Any) -> Region:
        tracker = self._tracker
        is_proven = self.unproven is None
        older = self.footprint.objects if is_proven else {}
        arguments = list(self._signature.found.values())
        places = {id(each): place for place, each in enumerate(arguments)}
        foreign = {id(each.handle.memory) for each in arguments if type(each) is StandIn and each.handle.memory}
        returned = self._host_tensors_in(result, places, older, foreign)
        entries = tracker.log.entries[self._first_entry :]
        work = HostWork(entries, arguments, returned, tracker.step.known)

        def slot_of(item: Any) -> Any:
            return places.get(id(item), work.slot_of(item))

        pattern = ResultPattern(result, slot_of, older, foreign, tracker.value)
        change = self._change(work, returned)
        if not is_proven:
            self._require_nothing_kept(pattern, change)
        given = [each for each in arguments if type(each) is Tensor]
        preview = Preview(entries, given, {each.value for each in work.inputs}, returned)
        guards = self._needed_guards(work) if is_proven else None
        region = Region(guards, older, change, work, pattern, preview, list(map(slot_of, returned)))
        region.result_values = [tracker.value(each) for each in trees.leaves_of(result) if type(each) is StandIn]
        return region

    def _host_tensors_in(
        self, result: Any, places: Dict[int, int], older: Dict[int, Any], foreign: Set[int]
    ) -> List[Tensor]:
        """Returns the host tensors in the result that are neither arguments nor older objects."""
        found: Dict[int, Tensor] = {}

        def collect(item: Any) -> Optional[int]:
            if type(item) is Tensor and id(item) not in places:
                if id(item) not in self._seen:
                    raise Unproven("it returns a tensor of unknown origin")
                found[id(item)] = item
                return 0  # any slot will do, since this pattern is made only for its walk through the result
            return places.get(id(item))

        ResultPattern(result, collect, older, foreign, self._tracker.value)
        return list(found.values())

    def _needed_guards(self, work: HostWork) -> Guards:
        """Returns the guards without those on the form of mere counters, which are counted up alike in any form."""
        only_counted = {*map(id, work.counters)} - self._questioned
        guards = self.footprint.guards
        return Guards(
            [each for each in guards if each.read is not form_of or id(each.arguments[0]) not in only_counted]
        )

    def _change(self, work: HostWork, returned: List[Tensor]) -> TapeChange:
        """Returns what the call has done to the tape, or raises ``Unproven`` if a replay could not do the same."""
        tracker, step = self._tracker, self._tracker.step
        new_values = list(step.known)[self._first_known :]
        logs = step.logs[self._first_log :]
        effects = step.effects[self._first_effect :]
        used = {**self._used_weights, **{id(each): each for each in self.footprint.weights}}
        weights = {self._weights.names[key]: each for key, each in used.items()}
        states = states_of(tracker, list(weights))
        before = {name: self._states[name] for name in weights if name in self._states}
        for name, (value, _) in states.items():
            value_before, _ = before.get(name, (None, ()))
            is_changed = value.node.kind is not Kind.WEIGHT and value_before is not value
            if (is_changed and weights[name].requires_grad) or tracker.weight_memories[name].link is not None:
                raise Unproven(f"it changes the parameter `{name}`")
        results = {value for effect in effects for value in effect.results}
        if step.promised.keys() - self._promised - results:
            raise Unproven("it uses a result of an earlier step")
        if not self._is_step and (logs or effects):
            raise Unproven("it logs, or calls a metric")
        counts = {key: count for key, count in tracker.counts.items() if self._counts.get(key) != count}
        current = {value for value, _ in states.values()}
        owners = {
            value: owner
            for value, owner in tracker.owners.items()
            if id(owner) in used and (value.node.kind is Kind.WEIGHT or value in current)
        }
        offloaded = [(work.slot_of(each), tracker.inputs.offloaded(each)) for each in returned]
        return TapeChange(
            weights=weights,
            flags=list(map(requires_grad, weights.values())),
            counts_before=list(map(self._counts.get, counts)),
            counts=counts,
            states_before=before,
            states=states,
            owners=owners,
            place=tracker.place,
            numbers={value: step.known[value] for value in new_values if value.node.kind is Kind.NUMBER},
            logs=logs,
            effects=effects,
            offloaded=[(place, each) for place, each in offloaded if place is not None and each is not None],
        )

    def _require_nothing_kept(self, pattern: ResultPattern, change: TapeChange) -> None:
        """Raises ``Unproven`` if the step has stored a stand-in.

        Without a proof, the only sign of that is a stand-in which is still alive.
        """
        of_metrics = {value for effect in change.effects for value in effect.results}
        for stand_in in self._tracker.step.kept():
            value: Value = stand_in.handle.value
            is_of_metric = not of_metrics.isdisjoint([value, *value.node.operands])
            if id(stand_in) not in pattern.stand_ins and not is_of_metric:
                raise Unproven("it keeps a tensor")


def _is_torchs(func: Callable) -> bool:
    """Tells whether a function belongs to torch or PopTorch.

    A function of the user's can ask for torch's dispatch too, and would then run unwatched.
    """
    owner = owner_of(func)
    return not owner or owner.startswith(("aten::", "poptorch", "torch.")) or owner == "torch"


def _is_data(item: Any) -> bool:
    """Tells whether an argument or a result is made only of constants, generators and plain host tensors."""
    if isinstance(item, (list, tuple)):
        return all(map(_is_data, item))
    if type(item) is slice:
        return _is_data((item.start, item.stop, item.step)) and not find((item.start, item.stop, item.step), Tensor)
    if type(item) in (Tensor, nn.Parameter):
        return not item.requires_grad and item.layout is torch.strided
    return type(item) in ATOMS or type(item) is torch.Generator or any(item is each for each in (bool, float, int))
