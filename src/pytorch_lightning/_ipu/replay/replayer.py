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
from ..tape.tracker import DeviceWeights
from .knowledge import Unproven
from .proof import can_prove
from .recording import Obstacle, Recording
from .region import Region
from .signature import Signature, switches
from .word import Word

_MOST_SIGNATURES = 64  # of one site
_MOST_PATHS = 4  # for one signature, where the checks tell them apart
_REPLAYS_THAT_PAY = 16  # for the proof


class VersionedWeights(DeviceWeights, Protocol):
    generation: int


class Replayed(NamedTuple):
    """One replay of a whole step."""

    region: Region
    signature: Signature
    switches: Hashable
    slots: Slots


class _Site:
    """One function of one object. After each failure it rests four times as long, since a proof takes time."""

    def __init__(self) -> None:
        self.regions: Dict[Hashable, List[Region]] = {}
        self.sightings: Set[Hashable] = set()
        self.obstacle: Optional[Obstacle] = None
        self.owner: Any = None  #: a weak reference, which ends the site together with its module
        self.is_unprovable = False  #: set if the user's word is all that there is to go by
        self.failures = 0
        self.calls_to_rest: float = 0

    def back_off(self, obstacle: Obstacle) -> None:
        self.obstacle, self.calls_to_rest, self.failures = obstacle, 4**self.failures - 1, self.failures + 1


def arguments_without_index(arguments: Sequence[Any]) -> Any:
    """A step's second argument is its batch's index, which a proven step does not look at."""
    return (arguments[0], *arguments[2:]), {}


class Replayer:
    """Serves the steps of one stage. A call is proven at its second sighting, the outermost first."""

    def __init__(self, recorder: Recorder, weights: VersionedWeights, word: Optional[Word]) -> None:
        """With a ``word``, a step is also replayed where its proof fails."""
        self._recorder, self._tracker, self._weights, self.word = recorder, recorder.tracker, weights, word
        self._step_site = _Site()
        self._module_sites: Dict[int, _Site] = {}
        #: Set if the running step has been replayed as a whole.
        self.replayed: Optional[Replayed] = None
        recorder.call_module = self._call_module

    @property
    def obstacle(self) -> Optional[Obstacle]:
        """Why the step's own Python has run the last time."""
        return self._step_site.obstacle

    def forget(self) -> None:
        self._step_site, self.replayed = _Site(), None
        self._module_sites.clear()

    def call_step(self, module: Any, name: str, arguments: Sequence[Any]) -> Any:
        function = getattr(module, name)
        if self.word is not None:
            self.word.begin_step()

        def prepare(recording: Recording) -> None:
            recording.takes_word = self.word is not None
            recording.proof.attempt(recording.footprint.admit, module)
            recording.proof.attempt(recording.footprint.use_attribute, module, name)
            if len(arguments) > 1:
                is_method = type(function) is MethodType
                recording.proof.attempt(
                    recording.proof.index.pass_to, function.__func__ if is_method else function, 1 + is_method
                )

        return self._call(self._step_site, function, tuple(arguments), {}, arguments_without_index(arguments), prepare)

    def _call_module(self, stock: Callable, args: Arguments, kwargs: Keywords) -> Any:
        module = args[0]
        site = self._module_sites.get(id(module))
        if site is None:
            site = self._module_sites[id(module)] = _Site()
            site.owner = weakref.ref(module, partial(self._module_sites.pop, id(module)))
        if site.calls_to_rest:
            site.calls_to_rest -= 1
            return stock(*args, **kwargs)

        def prepare(recording: Recording) -> None:
            recording.proof.attempt(recording.footprint.admit, module)

        return self._call(site, stock, args, kwargs, (args[1:], kwargs), prepare)

    def _call(
        self, site: _Site, function: Callable, args: Arguments, kwargs: Keywords, given: Any, prepare: Callable
    ) -> Any:
        """``given`` has the arguments that make the signature."""
        is_step = site is self._step_site
        word = self.word if is_step else None
        if is_step and site.calls_to_rest:
            site.calls_to_rest -= 1
            return function(*args, **kwargs)
        if not (self._is_on_plain_tape() and (word is not None or can_prove())):
            return function(*args, **kwargs)
        tracker, around = self._tracker, switches()
        with plain_torch(), private.without_subclasses():
            try:
                signature: Optional[Signature] = Signature(given, tracker)
            except Unproven as error:
                signature = site.back_off(Obstacle(str(error), None))  # type: ignore[func-returns-value]
            if signature is not None:
                key = signature.key, around, self._situation()
                for region in self._candidates(site, key, word):
                    slots = region.work.run(list(signature.found.values())) if self._fits(region, signature) else None
                    if slots is not None:
                        site.failures *= region.replays < _REPLAYS_THAT_PAY
                        self.replayed = Replayed(region, signature, around, slots) if is_step else self.replayed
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
        """No mode of anybody else's may miss a call, and the tape must be in no state that a region would ignore."""
        is_alone = private.count_function_modes() == private.count_dispatch_modes() == 1
        is_plain = private.are_subclasses_enabled() and not private.is_transformed()
        return is_alone and is_plain and self._tracker.is_in_plain_state and not self._tracker.log.is_in_call

    def _situation(self) -> Hashable:
        tracker, recorder, weights = self._tracker, self._recorder, self._weights
        of_weights = weights.generation, len(weights.names), tracker.writes_weights
        return *of_weights, tracker.place, tracker.graph.offloads, recorder.is_native, recorder.note_state is None

    def _fits(self, region: Region, signature: Signature) -> bool:
        return region.fits(self._tracker, self._weights.tensors, signature)

    def _candidates(self, site: _Site, key: Hashable, word: Optional[Word]) -> List[Region]:
        """Returns the regions whose guards hold, and drops the others."""
        regions = site.regions.get(key, [])
        for region in list(regions):
            broken = region.broken_guard()
            if broken is not None:
                regions.remove(region)
                site.is_unprovable |= word is not None
                if region.replays < _REPLAYS_THAT_PAY and word is None:
                    site.back_off(Obstacle(f"it uses {broken.subject()}, which keeps changing", broken.line))
        return [each for each in regions if each.is_proven or not (word and word.is_check_due)]

    def _is_due_for_proof(self, site: _Site, key: Hashable, word: Optional[Word]) -> bool:
        is_known = key in site.sightings
        if len(site.sightings) >= _MOST_SIGNATURES and not is_known:
            site.sightings = set(site.regions)
            site.back_off(Obstacle("its arguments differ each time in more than the values of tensors", None))
        site.sightings.add(key)
        is_full = len(site.regions.get(key, ())) >= _MOST_PATHS or len(site.regions) >= _MOST_SIGNATURES
        if is_full and not (word and word.is_check_due):
            site.back_off(Obstacle("it takes too many paths by the values of host tensors", None))
            return False
        return (is_known or word is not None) and not site.calls_to_rest

    def _add(
        self, site: _Site, key: Hashable, recording: Recording, region: Optional[Region], word: Optional[Word]
    ) -> None:
        if region is None:
            site.back_off(recording.unrepeatable or recording.unproven)  # type: ignore[arg-type]
        elif not recording.is_worthwhile:
            site.calls_to_rest = float("inf")
        else:
            regions = site.regions.setdefault(key, [])
            for earlier in [each for each in regions if word is not None and not each.is_proven]:
                if earlier.work.outcomes == region.work.outcomes:
                    word.compare(earlier, region)  # type: ignore[union-attr]
                    regions.remove(earlier)
                    site.is_unprovable |= not region.is_proven and earlier.replays > 0
            regions.append(region)
            site.obstacle = None
