"""Takes back what an optimizer's ``step`` has done on the host, if the device does not make that update."""

from collections import deque
from typing import Any, Callable, Collection, Dict, List, Optional, Tuple

import torch
from torch import Tensor

from ..base.modes import plain_torch
from ..base.private import COUNTS_FOR_SCHEDULERS

_CONTAINERS = (dict, list, deque)
#: These keys of an optimizer and of its groups are never restored as settings.
_NO_SETTINGS = {*COUNTS_FOR_SCHEDULERS, "defaults", "param_groups", "params", "state"}
#: Stands for the earlier value of a key that did not exist.
_ABSENT = object()


def with_inner(optimizer: Any) -> List[Any]:
    """Returns the optimizer and any that it wraps. A wrapper such as Lookahead keeps state in the inner one."""
    inner = [each for each in vars(optimizer).values() if isinstance(each, torch.optim.Optimizer)]
    return [optimizer, *inner]


class HostState:
    """A snapshot of an optimizer's counts, settings and all other state that stays on the host.

    A whole step takes one before each ``optimizer.step()``, and calls ``note_end`` after it. The snapshot is restored
    if the device skips that update or never runs it.
    """

    def __init__(self, optimizer: Any, is_on_device: Callable[[Tensor], bool]) -> None:
        self._is_on_device = is_on_device
        #: Each dictionary, list and deque within the state and the settings, with its earlier contents.
        self._containers: List[Tuple[Any, Any]] = []
        self._states = [each.state for each in with_inner(optimizer)]
        #: The dictionaries that hold settings: each optimizer's attributes, and its parameter groups.
        self._namespaces = [
            namespace for each in with_inner(optimizer) for namespace in (vars(each), *each.param_groups)
        ]
        #: The objects that each of those dictionaries held.
        self._settings = list(map(dict, self._namespaces))
        #: The dictionary, the key and the earlier value of each setting that the step may have changed.
        self._changed: Optional[List[Tuple[Dict[str, Any], str, Any]]] = None
        with plain_torch():
            self._save(self._states)
            #: Like ``_settings``, but with copies of the host's tensors, which a step may change in place.
            self._copies = [
                {key: self._save(item) for key, item in namespace.items() if key not in _NO_SETTINGS and key != "lr"}
                for namespace in self._namespaces
            ]
        self._state_count = self._count_state()
        self.has_created = False  #: whether the step has made new entries of state

    def _save(self, item: Any) -> Any:
        """Notes the contents of all containers within ``item``. Returns a copy of a host tensor, and any other item."""
        if isinstance(item, dict):
            self._containers.append((item, {key: self._save(each) for key, each in item.items()}))
        elif isinstance(item, _CONTAINERS):
            self._containers.append((item, list(map(self._save, item))))
        return item.clone() if isinstance(item, Tensor) and not self._is_on_device(item) else item

    def _count_state(self) -> int:
        return sum(len(each) for state in self._states for each in state.values() if isinstance(each, dict))

    def note_end(self) -> None:
        """Notes which settings the step has changed. A later change, such as a scheduler's, is not taken back."""
        self.has_created = self._count_state() > self._state_count
        changed = []
        for namespace, before, copies in zip(self._namespaces, self._settings, self._copies):
            for key in namespace.keys() - _NO_SETTINGS:
                earlier = before.get(key, _ABSENT)
                # A tensor that was copied always counts as changed.
                if namespace[key] is not earlier or (key in copies and copies[key] is not earlier):
                    changed.append((namespace, key, copies.get(key, earlier)))
        self._changed = changed

    def restore(self, but: Collection[str] = ()) -> None:
        """Puts the state and the settings back as they were before the step, except the settings in ``but``."""
        if self._changed is None:
            self.note_end()
        for container, saved in self._containers:
            container.clear()
            if isinstance(container, dict):
                container.update(saved)
            else:
                container.extend(saved)
        for namespace, key, saved in self._changed or ():
            if saved is _ABSENT:
                namespace.pop(key, None)
            elif key not in but:
                namespace[key] = saved

    def decrement_steps(self) -> None:
        """Takes one off each weight's ``step``. Use it for a skipped update that later ones have built on."""
        for states in self._states:
            for state in states.values():
                if isinstance(state, dict) and "step" in state:
                    state["step"] = state["step"] - 1
