"""Takes back what an optimizer's ``step`` has done on the host, if the device does not make that update."""

from collections import deque
from typing import Any, Callable, Collection, Dict, List, Optional, Tuple

import torch
from torch import Tensor

from ..base.modes import plain_torch
from ..base.private import COUNTS_FOR_SCHEDULERS

_CONTAINERS = (dict, list, deque)
_NOT_THE_STEPS = {*COUNTS_FOR_SCHEDULERS, "defaults", "param_groups", "params", "state"}
_ABSENT = object()


def with_inner(optimizer: Any) -> List[Any]:
    """A wrapper such as Lookahead has the state of another."""
    inner = [each for each in vars(optimizer).values() if isinstance(each, torch.optim.Optimizer)]
    return [optimizer, *inner]


class HostState:
    """An optimizer's counts, settings and all other state that stays on the host, as they are before a step."""

    def __init__(self, optimizer: Any, is_on_device: Callable[[Tensor], bool]) -> None:
        self._is_on_device = is_on_device
        self._containers: List[Tuple[Any, Any]] = []
        self._states = [each.state for each in with_inner(optimizer)]
        self._stores = [store for each in with_inner(optimizer) for store in (vars(each), *each.param_groups)]
        self._settings = list(map(dict, self._stores))
        self._changed: Optional[List[Tuple[Dict[str, Any], str, Any]]] = None
        with plain_torch():
            self._saved(self._states)
            self._copies = [
                {key: self._saved(item) for key, item in store.items() if key not in _NOT_THE_STEPS and key != "lr"}
                for store in self._stores
            ]
        self._size = self._count_state()
        self.has_created = False  #: whether the step has made new entries of state

    def _saved(self, item: Any) -> Any:
        if isinstance(item, dict):
            self._containers.append((item, {key: self._saved(each) for key, each in item.items()}))
        elif isinstance(item, _CONTAINERS):
            self._containers.append((item, list(map(self._saved, item))))
        return item.clone() if isinstance(item, Tensor) and not self._is_on_device(item) else item

    def _count_state(self) -> int:
        return sum(len(each) for state in self._states for each in state.values() if isinstance(each, dict))

    def note_end(self) -> None:
        """What changes after the step, as a scheduler moves the rate, is not its work."""
        self.has_created = self._count_state() > self._size
        self._changed = [
            (store, key, copies.get(key, before.get(key, _ABSENT)))
            for store, before, copies in zip(self._stores, self._settings, self._copies)
            for key in store.keys() - _NOT_THE_STEPS
            if store[key] is not before.get(key, _ABSENT) or copies.get(key, store[key]) is not store[key]
        ]

    def restore(self, but: Collection[str] = ()) -> None:
        if self._changed is None:
            self.note_end()
        for container, saved in self._containers:
            container.clear()
            container.update(saved) if isinstance(container, dict) else container.extend(saved)
        for store, key, saved in self._changed or ():
            if saved is _ABSENT:
                store.pop(key, None)
            elif key not in but:
                store[key] = saved

    def uncount(self) -> None:
        """For a step that later ones have built on."""
        for state in (each for states in self._states for each in states.values()):
            if isinstance(state, dict) and "step" in state:
                state["step"] = state["step"] - 1
