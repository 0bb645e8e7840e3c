"""Takes what the traced step has stored out of the user's objects, and has the host store real values instead."""

from collections import deque
from typing import Any, Callable, Dict, List

from torch import Tensor

from ..data import trees
from .capture import Capture, exists_only_at_run_time
from .errors import refusal
from .guards import ABSENT, Source, fingerprint
from .spy import MODULE_MACHINERY, SeenContainer, Spy


class Writes:
    """State that the step writes is no guard of its program, so this also takes it out of ``spy.values``."""

    def __init__(self, spy: Spy, capture: Capture, depends_on_batch: Callable[[Any], bool]) -> None:
        self._spy, self._capture, self._depends_on_batch = spy, capture, depends_on_batch
        self.changed: List[str] = []  #: Python state that the step both reads and writes
        self.appended_once: List[str] = []  #: lists to which it adds only Python values
        self.overwritten: List[str] = []  #: dictionaries in which it stores tensors
        self.refusals: List[Exception] = []

    def undo(self) -> None:
        spy = self._spy
        stored = [(seen, _stored_in(seen)) for seen in spy.containers.values()]
        # In a step that collects tensors, the Python values that go with them are appended every time too.
        collects = any(exists_only_at_run_time(list(items.values())) for _, items in stored)
        for seen, items in stored:
            appends = collects and items and isinstance(seen.container, list) and items.keys().isdisjoint(seen.before)
            if appends or exists_only_at_run_time(list(items.values())):
                self._undo_items(seen, items)
        for instance, label, before in spy.objects.values():
            for name, value in list(vars(instance).items()):
                if value is not before.get(name, ABSENT) and name not in MODULE_MACHINERY:
                    self._undo_attribute(Source(instance, name, f"{label}.{name}"), before.get(name, ABSENT), value)
        for label, value in list(spy.values.items()):
            if fingerprint(value) != spy.fingerprints[label]:
                del spy.values[label]
                (self.appended_once if isinstance(value, (list, deque)) else self.changed).append(label)

    def _undo_attribute(self, source: Source, old: Any, new: Any) -> None:
        spy, store = self._spy, vars(source.owner)
        was_read = source.label in spy.values
        if not exists_only_at_run_time(new):
            if was_read and fingerprint(new) != spy.fingerprints[source.label]:
                del spy.values[source.label]
                if source.name != "training":
                    self.changed.append(source.label)
            return
        if old is ABSENT:
            del store[source.name]
        else:
            store[source.name] = old
        if (was_read or source.label in spy.live) and any(map(self._depends_on_batch, trees.leaves_of(new))):
            self._refuse(
                f"The step carries `{source.label}` over from one batch to the next. It keeps its value on the device"
                " only as a float buffer (`register_buffer`)."
            )
        # Weight norm and pruning derive a weight anew in a hook before each use, so the host needs no copy of it.
        elif not (isinstance(old, Tensor) and getattr(source.owner, "_forward_pre_hooks", None)):
            self._repeat(lambda value: setattr(source.owner, source.name, value), new)

    def _undo_items(self, seen: SeenContainer, items: Dict[Any, Any]) -> None:
        container, label = seen.container, seen.source.label
        self._spy.values.pop(label, None)
        container.clear()
        if not isinstance(container, dict):
            container.extend(seen.before.values())
            if not items.keys().isdisjoint(seen.before):
                self._refuse(f"The step replaces items of `{label}` with tensors. It can only append to a list.")
            self._repeat(lambda new: seen.locate().extend(new), list(items.values()))
            return
        container.update(seen.before)
        for key, item in items.items():
            if type(item) is list and key not in seen.before:
                self._repeat(lambda key, new: seen.locate().setdefault(key, []).extend(new), key, item)
                continue
            self._repeat(lambda key, new: seen.locate().__setitem__(key, new), key, item)
            if label not in self.overwritten:
                self.overwritten.append(label)

    def _repeat(self, write: Callable, *arguments: Any) -> None:
        self._capture.defer(write, arguments, {}, in_float32=False)

    def _refuse(self, message: str) -> None:
        """Not at once: everything else has to be undone first."""
        self.refusals.append(refusal(message))


def _stored_in(seen: SeenContainer) -> Dict[Any, Any]:
    now = seen.container.items() if isinstance(seen.container, dict) else enumerate(seen.container)
    return {key: item for key, item in now if item is not seen.before.get(key, ABSENT)}
