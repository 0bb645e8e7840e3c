"""Notices when the user's code reads or changes the host optimizer, whose real state lives on the device."""

from collections import defaultdict
from enum import Enum
from operator import itemgetter
from typing import Any, Callable, Dict, Hashable, List, NamedTuple, Optional, Tuple

from torch import Tensor

from ..base.interrupts import uninterrupted
from ..base.modes import in_plain_torch
from ..base.tensors import digest_of
from . import kinds
from .state import State


class Change(Enum):
    """Says what is new about an optimizer."""

    NONE = "nothing"
    RATES = "only learning rates, on which no program depends"
    MORE = "anything may be"


class HyperparameterWatch:
    """Tells cheaply whether a scheduler or the user has changed the optimizer since the last look."""

    def __init__(self) -> None:
        self._optimizer: Any = None
        #: The settings that the last look found.
        self._values: Any = None
        #: Whether a setting is a tensor, or nothing is known yet.
        self.may_hold_tensors = True

    def find_change(self, optimizer: Any, groups: List[Dict[str, Any]]) -> Change:
        """Tells how the optimizer, or the settings in ``groups``, differ from the last call's."""
        if optimizer is not self._optimizer:
            self._optimizer, self._values = optimizer, None
            names = kinds.SETTINGS[kinds.kind_of(optimizer)]
            switches = [name for name in kinds.SWITCHES if all(name in group for group in groups)]
            self._read = itemgetter(*names, *switches)  # the rate comes first
            self.may_hold_tensors = any(
                isinstance(group[name], Tensor) for group in optimizer.param_groups for name in names
            )
        settings = list(map(self._read, groups))
        rest = list(map(len, map(itemgetter("params"), groups))), kinds.has_more_than_step(optimizer)
        before, self._values = self._values, (settings, rest)
        if self.may_hold_tensors or before is None:  # a scheduler changes a tensor in place
            return Change.MORE
        if before == self._values:
            return Change.NONE
        are_others_equal = before[1] == rest and all(old[1:] == new[1:] for old, new in zip(before[0], settings))
        return Change.RATES if are_others_equal else Change.MORE


class _WatchedState(defaultdict):
    """An ``optimizer.state`` that calls ``on_first_use`` before it is used. Its copies and pickles are plain."""

    on_first_use: Optional[Callable[[], None]] = None

    def __reduce__(self) -> Any:
        return defaultdict, (dict, dict(self.items()))

    def copy(self) -> Any:
        return defaultdict(dict, self.items())

    __copy__ = copy


def _noting_use(name: str) -> Callable:
    """Returns the dictionary's method of this name, preceded by the call of ``on_first_use``."""

    def method(state: _WatchedState, *args: Any) -> Any:
        if state.on_first_use is not None:
            state.on_first_use()
        return getattr(defaultdict, name)(state, *args)

    return method


_USES = "__contains__ __delitem__ __getitem__ __iter__ __len__ __setitem__ clear get items keys pop setdefault values"
for _name in _USES.split():
    setattr(_WatchedState, _name, _noting_use(_name))


class StateWatch:
    """Fetches the optimizer's state from the device only when somebody uses it, and notices edits of it.

    ``device/device.py`` makes one whenever it sends the state. It calls ``arm`` after each device call that trains, and
    ``was_edited`` before the next.
    """

    def __init__(self, optimizer: Any, fetch: Callable[[], State]) -> None:
        self._optimizer, self._fetch = optimizer, fetch
        self._state = _WatchedState(dict, optimizer.state)
        #: The state as it was fetched, with digests in place of tensors, or ``None`` after ``arm``.
        self._fetched: Optional[Dict[Tuple[int, str], Any]] = None

    def install(self) -> None:
        """Gives the optimizer the watched dictionary as its state."""
        self._optimizer.state = self._state

    def arm(self) -> None:
        """Notes that the device has newer state, which the next use has to fetch."""
        self._state.on_first_use = self.pull
        self._fetched = None

    @in_plain_torch
    @uninterrupted
    def pull(self, is_last: bool = False) -> None:
        """Brings the state up to date, unless the user has replaced it. After the last time, it counts as edited."""
        if self._state.on_first_use is None or self._optimizer.state is not self._state:
            return
        for weight, state in self._fetch().items():
            dict.setdefault(self._state, weight, state).update(state)
        # Digests, since an edit through `.data` or NumPy leaves no other sign.
        watched = {} if is_last else self._flat()
        self._fetched = {
            key: _Digest(digest_of(each)) if isinstance(each, Tensor) else each for key, each in watched.items()
        }
        self._state.on_first_use = None

    def replace_outdated(self) -> None:
        """Fetches the state if the host holds an older one, whose memory is then freed."""
        if dict.__len__(self._state):
            self.pull()

    def _flat(self) -> Dict[Tuple[int, str], Any]:
        """Returns all entries of the state by the weight's ``id`` and their name, without counting as a use."""
        states = dict.items(self._state)
        return {(id(weight), name): value for weight, state in states for name, value in state.items()}

    def was_edited(self) -> bool:
        """Tells whether the state has been replaced, or changed since it was fetched."""
        if self._optimizer.state is not self._state:
            return True
        if self._fetched is None:
            return False
        now = self._flat()
        return now.keys() != self._fetched.keys() or not all(_is_same(now[key], self._fetched[key]) for key in now)

    def release(self) -> None:
        """Gives the optimizer a plain dictionary again."""
        self._state.on_first_use = None
        if self._optimizer.state is self._state:
            self._optimizer.state = self._state.copy()


class _Digest(NamedTuple):
    key: Hashable


def _is_same(entry: Any, fetched: Any) -> bool:
    if isinstance(entry, Tensor) and isinstance(fetched, _Digest):
        return digest_of(entry) == fetched.key
    return entry is fetched
