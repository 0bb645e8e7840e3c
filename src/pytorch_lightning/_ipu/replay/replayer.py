"""Decides for a step, and for each module that it calls, whether to run its Python, to prove it or to replay it."""

import weakref
from functools import partial
from types import MethodType
from typing import Any, Callable, Dict, Hashable, List, NamedTuple, Optional, Protocol, Sequence, Set

from ..base import private
from ..base.calls import Arguments, Keywords
from ..base.modes import plain_torch
from ..tape.recorder import Recorder
from ..tape.script import Slots
from ..tape.tracking.weights import DeviceWeights
from .knowledge import Unproven
from .proof import can_prove
from .recording import Recording, ReplayObstacle
from .region import Region
from .signature import Signature, switches
from .word import StaticGraphPromise

_MOST_SIGNATURES = 64  # of one site
_MOST_PATHS = 4  # regions for one signature, which the checks of their host work tell apart
_REPLAYS_THAT_PAY = 16  # after so many replays, a region has saved the time that its proof has taken


class VersionedWeights(DeviceWeights, Protocol):
    """The weights on the device, with a number that changes whenever earlier regions no longer fit them."""

    generation: int


class Replayed(NamedTuple):
    """One replay of a whole step, from which the queue can learn to repeat that step without the tape."""

    region: Region
    signature: Signature
    switches: Hashable  #: the state of torch in which the step was called
    slots: Slots  #: as the region's work on the host has left them


class _CallSite:
    """What the replayer remembers of the step method, or of one module.

    A proof takes time, so after each failure the site *rests* about four times as long as before. While it rests, its
    Python simply runs.
    """

    def __init__(self) -> None:
        self.regions: Dict[Hashable, List[Region]] = {}  #: by a key of the signature and the state around the call
        self.sightings: Set[Hashable] = set()  #: the keys with which it has been called
        self.obstacle: Optional[ReplayObstacle] = None  #: the reason for the latest failure
        self.owner: Any = None  #: a weak reference, which ends the site together with its module
        self.is_unprovable = False  #: set if the user's word is all that there is to go by
        self.failures = 0
        self.calls_to_rest: float = 0

    def back_off(self, obstacle: ReplayObstacle) -> None:
        """Notes a failure, and begins the next rest."""
        self.obstacle = obstacle
        self.calls_to_rest = 4**self.failures - 1
        self.failures += 1


def arguments_without_index(arguments: Sequence[Any]) -> Any:
    """Returns a step's ``args`` and ``kwargs`` for its signature.

    The second argument is left out. It is the batch's index, which a proven step does not look at.
    """
    return (arguments[0], *arguments[2:]), {}


class Replayer:
    """Runs, proves or replays the steps of one stage, and the modules that they call.

    The stage's queue owns it. A call is proven the second time that it comes with the same signature. The outermost
    call is tried first, and the modules within it get regions of their own only where it fails.
    """

    def __init__(self, recorder: Recorder, weights: VersionedWeights, word: Optional[StaticGraphPromise]) -> None:
        """Begins to serve the recorder's module calls.

        With a ``word``, a step is also replayed where its proof fails.
        """
        self._recorder = recorder
        self._tracker = recorder.tracker
        self._weights = weights
        self.word = word
        self._step_site = _CallSite()
        self._module_sites: Dict[int, _CallSite] = {}
        #: Set if the running step has been replayed as a whole.
        self.replayed: Optional[Replayed] = None
        recorder.call_module = self._call_module

    @property
    def obstacle(self) -> Optional[ReplayObstacle]:
        """Returns the latest reason why the step could not be replayed, or ``None``."""
        return self._step_site.obstacle

    def forget(self) -> None:
        """Drops all regions and all memory of failures."""
        self._step_site = _CallSite()
        self.replayed = None
        self._module_sites.clear()

    def call_step(self, module: Any, name: str, arguments: Sequence[Any]) -> Any:
        """Returns the result of the module's step method ``name``, by a replay if there is a region for the call."""
        function = getattr(module, name)
        if self.word is not None:
            self.word.begin_step()

        def prepare(recording: Recording) -> None:
            recording.takes_word = self.word is not None
            proof = recording.proof
            proof.attempt(recording.footprint.admit, module)
            proof.attempt(recording.footprint.use_attribute, module, name)
            if len(arguments) < 2:
                return
            if type(function) is MethodType:  # the index follows `self` and the batch
                proof.attempt(proof.index.pass_to, function.__func__, 2)
            else:
                proof.attempt(proof.index.pass_to, function, 1)

        return self._call(self._step_site, function, tuple(arguments), {}, arguments_without_index(arguments), prepare)

    def _call_module(self, stock: Callable, args: Arguments, kwargs: Keywords) -> Any:
        """Returns the result of a module's call.

        ``stock`` is ``Module.__call__``, and ``args`` begins with the module.
        """
        module = args[0]
        site = self._module_sites.get(id(module))
        if site is None:
            site = self._module_sites[id(module)] = _CallSite()
            site.owner = weakref.ref(module, partial(self._module_sites.pop, id(module)))
        if site.calls_to_rest:
            site.calls_to_rest -= 1
            return stock(*args, **kwargs)

        def prepare(recording: Recording) -> None:
            recording.proof.attempt(recording.footprint.admit, module)

        return self._call(site, stock, args, kwargs, (args[1:], kwargs), prepare)

    def _call(
        self, site: _CallSite, function: Callable, args: Arguments, kwargs: Keywords, given: Any, prepare: Callable
    ) -> Any:
        """Replays the call if a region holds for it. Otherwise runs its Python, under a recording if one is due.

        ``given`` has the arguments that make the signature, and ``prepare`` gets a new recording before that runs.
        """
        is_step = site is self._step_site
        word = self.word if is_step else None
        if is_step and site.calls_to_rest:
            site.calls_to_rest -= 1
            return function(*args, **kwargs)
        if not (self._is_on_plain_tape() and (word is not None or can_prove())):
            return function(*args, **kwargs)
        tracker, current_switches = self._tracker, switches()
        with plain_torch(), private.without_subclasses():
            try:
                signature: Optional[Signature] = Signature(given, tracker)
            except Unproven as error:
                signature = None
                site.back_off(ReplayObstacle(str(error), None))
            if signature is not None:
                key = signature.key, current_switches, self._situation()
                for region in self._candidates(site, key, word):
                    if not region.fits(tracker, self._weights.tensors, signature):
                        continue
                    slots = region.work.run(list(signature.found.values()))
                    if slots is None:
                        continue
                    if region.replays >= _REPLAYS_THAT_PAY:
                        site.failures = 0
                    if is_step:
                        self.replayed = Replayed(region, signature, current_switches, slots)
                    return region.apply(tracker, signature, slots)
        if signature is None or not self._is_due_for_proof(site, key, word):
            return function(*args, **kwargs)
        recording = Recording(self._recorder, self._weights, signature, is_step)
        prepare(recording)
        if word is not None and (site.is_unprovable or key not in site.regions or not can_prove()):
            recording.give_up_proof("it is taken on the user's word")
        result = recording.run(function, args, kwargs)
        self._add(site, key, recording, recording.region(result, lambda: Signature(given, tracker)), word)
        return result

    def _is_on_plain_tape(self) -> bool:
        """Tells whether a call may be skipped or recorded now.

        Nobody else's mode may miss torch calls, and the tape must not be in a state that a region would ignore.
        """
        is_alone = private.count_function_modes() == private.count_dispatch_modes() == 1
        is_plain = private.are_subclasses_enabled() and not private.is_transformed()
        return is_alone and is_plain and self._tracker.is_in_plain_state and not self._tracker.log.is_in_call

    def _situation(self) -> Hashable:
        """Returns the state of the tape and of the weights that must be the same for a region to be used."""
        tracker, recorder, weights = self._tracker, self._recorder, self._weights
        of_weights = weights.generation, len(weights.names), tracker.writes_weights
        return *of_weights, tracker.place, tracker.graph.offloads, recorder.is_native, recorder.note_state is None

    def _candidates(self, site: _CallSite, key: Hashable, word: Optional[StaticGraphPromise]) -> List[Region]:
        """Returns the site's regions for this key whose guards hold, and drops those whose guards fail.

        A region that rests on the user's word is held back while a check of that word is due.
        """
        regions = site.regions.get(key, [])
        for region in list(regions):
            broken = region.broken_guard()
            if broken is not None:
                regions.remove(region)
                if word is not None:
                    site.is_unprovable = True
                elif region.replays < _REPLAYS_THAT_PAY:
                    site.back_off(ReplayObstacle(f"it uses {broken.subject()}, which keeps changing", broken.line))
        return [each for each in regions if each.is_proven or not (word and word.is_check_due)]

    def _is_due_for_proof(self, site: _CallSite, key: Hashable, word: Optional[StaticGraphPromise]) -> bool:
        """Notes that a call has come with this key, and tells whether to record the call now."""
        is_known = key in site.sightings
        if len(site.sightings) >= _MOST_SIGNATURES and not is_known:
            site.sightings = set(site.regions)
            site.back_off(ReplayObstacle("its arguments differ each time in more than the values of tensors", None))
        site.sightings.add(key)
        is_full = len(site.regions.get(key, ())) >= _MOST_PATHS or len(site.regions) >= _MOST_SIGNATURES
        if is_full and not (word and word.is_check_due):
            site.back_off(ReplayObstacle("it takes too many paths by the values of host tensors", None))
            return False
        return (is_known or word is not None) and not site.calls_to_rest

    def _add(
        self,
        site: _CallSite,
        key: Hashable,
        recording: Recording,
        region: Optional[Region],
        word: Optional[StaticGraphPromise],
    ) -> None:
        """Keeps the region that a recording has made, or lets the site rest if there is none worth keeping."""
        if region is None:
            site.back_off(recording.unrepeatable or recording.unproven)  # type: ignore[arg-type]
        elif not recording.is_worthwhile:
            site.calls_to_rest = float("inf")
        else:
            regions = site.regions.setdefault(key, [])
            if word is not None:
                _check_word(word, site, regions, region)
            regions.append(region)
            site.obstacle = None


def _check_word(word: StaticGraphPromise, site: _CallSite, regions: List[Region], new: Region) -> None:
    """Compares a new region with each unproven one of ``regions`` that has taken the same path, and removes those."""
    for earlier in list(regions):
        if earlier.is_proven or earlier.work.outcomes != new.work.outcomes:
            continue
        word.compare(earlier, new)
        regions.remove(earlier)
        if not new.is_proven and earlier.replays > 0:
            site.is_unprovable = True
