"""Notices when the user's code reads or changes the host optimizer, whose real state lives on the device."""

from collections import defaultdict
from operator import itemgetter
from typing import Any, Callable, Optional

from torch import Tensor

from ..tracing.guards import fingerprint
from . import kinds


class HyperparameterWatch:
    """Tells cheaply whether a scheduler or the user has changed the optimizer since the last look."""

    def __init__(self) -> None:
        self._optimizer: Any = None
        self._values: Any = None

    def has_changed(self, optimizer: Any) -> bool:
        if optimizer is not self._optimizer:
            self._optimizer, self._values = optimizer, None
            names = kinds.SETTINGS[kinds.kind_of(optimizer)]
            self._read = itemgetter(*names)
            self._holds_tensors = any(isinstance(g[name], Tensor) for g in optimizer.param_groups for name in names)
        groups = optimizer.param_groups
        values = (*map(self._read, groups), *map(len, map(itemgetter("params"), groups)))
        changed = self._holds_tensors or values != self._values  # a scheduler changes a tensor in place
        self._values = values
        return changed


class _WatchedState(defaultdict):
    on_first_use: Optional[Callable[[], None]] = None

    def __reduce__(self) -> Any:
        return defaultdict, (dict, dict(self.items()))

    def copy(self) -> Any:
        return defaultdict(dict, self.items())

    __copy__ = copy


def _noting_use(name: str) -> Callable:
    def method(state: _WatchedState, *args: Any) -> Any:
        notify, state.on_first_use = state.on_first_use, None
        if notify is not None:
            notify()
        return getattr(defaultdict, name)(state, *args)

    return method


_USES = "__contains__ __delitem__ __getitem__ __iter__ __len__ __setitem__ clear get items keys pop setdefault values"
for _name in _USES.split():
    setattr(_WatchedState, _name, _noting_use(_name))


class StateWatch:
    """The first use of ``optimizer.state`` after a step calls ``fetch``. The next step asks whether it was edited."""

    def __init__(self, optimizer: Any, fetch: Callable[[], None]) -> None:
        self._optimizer, self._fetch = optimizer, fetch
        self._state = optimizer.state = _WatchedState(dict, optimizer.state)
        self._fetched: Any = None

    def _fetch_and_remember(self) -> None:
        self._fetch()
        self._fetched = self._fingerprint(), [list(each.values()) for each in self._state.values()]

    def _fingerprint(self) -> Any:
        return fingerprint(list(self._state.items()))

    def arm(self) -> None:
        self._state.on_first_use = self._fetch_and_remember

    def was_edited(self) -> bool:
        if self._optimizer.state is not self._state:
            return True
        return (
            self._state.on_first_use is None and self._fetched is not None and self._fingerprint() != self._fetched[0]
        )

    def close(self) -> None:
        """Gives the optimizer a plain dictionary again, which is up to date unless the user has replaced it."""
        if self._optimizer.state is self._state:
            self._optimizer.state = self._state.copy()
        self._state.on_first_use = None
