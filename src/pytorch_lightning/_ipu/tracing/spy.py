"""Notes which Python state the step reads, since the program freezes it, and which it writes, since that runs once."""

import inspect
from collections import deque
from contextlib import ExitStack, suppress
from typing import Any, Callable, Dict, List, Set, Tuple

import numpy as np
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from ..data import trees
from ..patching import shadowed
from .capture import Capture, exists_only_at_run_time
from .errors import refusal
from .guards import ABSENT, CONTAINERS, Guards, Source, fingerprint, is_immutable

_MODULE_MACHINERY = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs", "_all_weights"} - {"training"}
_LIBRARIES = {"builtins", "lightning", "lightning_fabric", "logging", "pathlib", "pytorch_lightning", "torch"}
_CHANGED_IN_STEP = "It keeps its value on the device only as a float buffer (`register_buffer`), changed in place."


class _GroupView:
    """A parameter group by position: loading a checkpoint replaces the dictionaries."""

    def __init__(self, optimizer: Any, index: int) -> None:
        self._optimizer, self._index = optimizer, index

    def __getattr__(self, name: str) -> Any:
        return self._optimizer.param_groups[self._index].get(name)


class Spy:
    def __init__(self, capture: Capture, live: Dict[str, Tensor], micro_batches: int) -> None:
        """``live`` has the device's inputs for the numbers that the step gets as tensors."""
        self.values: Dict[str, Any] = {}
        self.sources: Dict[str, Source] = {}
        self.hyperparameters: Set[str] = set()
        self.changed: List[str] = []  #: Python state that the step both reads and writes
        self.overwritten: List[str] = []  #: dictionary entries in which the step stores tensors
        self.appended_once: List[str] = []  #: lists to which it adds only Python values
        self._capture, self._live, self._micro_batches = capture, live, micro_batches
        self._stack = ExitStack()
        self._objects: Dict[int, Tuple[Any, str, Dict[str, Any]]] = {}
        self._containers: Dict[int, Tuple[Any, Any, Source, Tuple[Any, ...]]] = {}
        self._fingerprints: Dict[str, Any] = {}
        self._classes: Dict[Tuple[type, bool], type] = {}
        self._is_muted = False

    def watch(self, instance: Any, label: str, is_opaque: bool = False) -> None:
        """Of an opaque object the properties count as state, and what they read inside does not."""
        if id(instance) in self._objects:
            return
        plain = type(instance)
        with suppress(TypeError):  # a class that cannot be derived from
            object.__setattr__(instance, "__class__", self._watching_class(plain, is_opaque))
            self._stack.callback(object.__setattr__, instance, "__class__", plain)
        self._objects[id(instance)] = instance, label, dict(vars(instance))

    def watch_optimizer(self, optimizer: Any, schedulers: List[Any]) -> None:
        spy, originals = self, optimizer.param_groups

        class WatchedGroup(dict):
            index = 0

            def __getitem__(self, key: str) -> Any:
                value = super().__getitem__(key)
                if key == "params":
                    return value
                label = f"param_groups[{self.index}][{key!r}]"
                spy.hyperparameters.add(label)
                return spy._note(Source(_GroupView(optimizer, self.index), key, label), value)

            def get(self, key: str, default: Any = None) -> Any:
                return self[key] if key in self else default  # noqa: SIM401

            def __setitem__(self, key: str, value: Any) -> None:
                raise refusal(f"The step sets the optimizer's `{key}`. Use a scheduler, or `on_train_batch_start`.")

        groups = [WatchedGroup(group) for group in originals]
        for index, group in enumerate(groups):
            group.index = index
        self._stack.enter_context(shadowed(optimizer, param_groups=groups))
        for index, scheduler in enumerate(schedulers):
            self._stack.enter_context(shadowed(scheduler, get_last_lr=lambda: [group["lr"] for group in groups]))
            self.watch(scheduler, f"lr_schedulers()[{index}]")

    def _watching_class(self, plain: type, is_opaque: bool) -> type:
        def getattribute(instance: Any, name: str) -> Any:
            if name == "__class__":
                return plain
            was_muted, self._is_muted = self._is_muted, self._is_muted or is_opaque
            try:
                value = plain.__getattribute__(instance, name)  # type: ignore[call-arg]
            except AttributeError:
                if not (was_muted or name.startswith("_") or _is_registered(instance, name)):
                    self._note(Source(instance, name, f"{self._objects[id(instance)][1]}.{name}"), ABSENT)
                raise
            finally:
                self._is_muted = was_muted
            if was_muted or name.startswith("__") or name in _MODULE_MACHINERY or id(instance) not in self._objects:
                return value
            _, label, before = self._objects[id(instance)]
            is_computed = isinstance(getattr(plain, name, None), property) and not is_opaque
            if is_computed or vars(instance).get(name, ABSENT) is not before.get(name, ABSENT):
                return value  # not the state from before the step
            return self._note(Source(instance, name, f"{label}.{name}"), value)

        if (plain, is_opaque) not in self._classes:
            members = {"__getattribute__": getattribute, "__module__": plain.__module__, "__slots__": ()}
            self._classes[plain, is_opaque] = type(plain)(plain.__name__, (plain,), members)
        return self._classes[plain, is_opaque]

    def _note(self, source: Source, value: Any) -> Any:
        if source.label in self._live:
            return self._live[source.label]
        if source.label not in self.sources:
            self.sources[source.label] = source
            if isinstance(value, dict) and type(value).__name__ == "AttributeDict":  # Lightning has several
                self._watch_keys(value, source.label.replace("._hparams", ".hparams"))
                return value
            if _is_data(value) or value is ABSENT or source.name in getattr(source.owner, "__dict__", ()):
                self.values[source.label] = value
                self._fingerprints[source.label] = fingerprint(value)
            self._look_into(value, source, ())
        # The step's `batch_idx` counts micro-batches, so its end must too.
        return value * self._micro_batches if source.label == "trainer.num_training_batches" else value

    def _watch_keys(self, hparams: Any, label: str) -> None:
        """Each hyper-parameter is state of its own, so that one may change without the others mattering."""
        plain = type(hparams)

        def note(key: Any) -> Any:
            return self._note(Source(hparams, key, f"{label}.{key}"), dict.get(hparams, key, ABSENT))

        def getitem(_: Any, key: Any) -> Any:
            return note(key) if key in hparams else plain.__getitem__(hparams, key)

        members = {
            "__getitem__": getitem,
            "__iter__": lambda _: plain.__iter__(hparams),  # or `**hparams` would bypass `__getitem__`
            "get": lambda _, key, default=None: default if note(key) is ABSENT else note(key),
            "items": lambda _: [(key, note(key)) for key in hparams],
            "values": lambda _: list(map(note, hparams)),
        }
        object.__setattr__(hparams, "__class__", type(plain.__name__, (plain,), members))
        self._stack.callback(object.__setattr__, hparams, "__class__", plain)

    def _look_into(self, value: Any, source: Source, path: Tuple[Any, ...]) -> None:
        if isinstance(value, (Metric, MetricCollection)):
            self._capture.take_over_metric(value)
        elif isinstance(value, (list, deque, dict, tuple)):
            if id(value) not in self._containers and not is_immutable(value):
                items = dict(value) if isinstance(value, dict) else dict(enumerate(value))
                self._containers[id(value)] = value, items, source, path
                for key, item in items.items():
                    self._look_into(item, source, (*path, key))
        elif _is_users_object(value):
            self.watch(value, source.label + "".join(f"[{key!r}]" for key in path))

    def stop(self) -> None:
        self._stack.close()

    def undo_writes(self, depends_on_batch: Callable[[Any], bool]) -> List[Exception]:
        """Takes what the step has stored out of the user's objects, and has the host store real values instead."""
        entries = list(self._containers.values())
        collects = any(exists_only_at_run_time(list(_stored_in(each, before).values())) for each, before, *_ in entries)
        problems = [self._undo_container(*entry, collects) for entry in entries]
        for instance, label, before in self._objects.values():
            store = vars(instance)
            for name in [name for name in store if store[name] is not before.get(name, ABSENT)]:
                if name not in _MODULE_MACHINERY:
                    source = Source(instance, name, f"{label}.{name}")
                    problems.append(self._undo_attribute(source, before.get(name, ABSENT), depends_on_batch))
        for label, value in list(self.values.items()):
            if fingerprint(value) != self._fingerprints[label]:
                del self.values[label]
                (self.appended_once if isinstance(value, (list, deque)) else self.changed).append(label)
        return [problem for problem in problems if problem is not None]

    def _undo_attribute(self, source: Source, old: Any, depends_on_batch: Callable[[Any], bool]) -> Any:
        store, was_read = vars(source.owner), source.label in self.values
        new = store[source.name]
        if not exists_only_at_run_time(new):
            if was_read and fingerprint(new) != self._fingerprints[source.label]:
                del self.values[source.label]
                self.changed += [source.label] * (source.name != "training")
            return None
        if old is ABSENT:
            del store[source.name]
        else:
            store[source.name] = old
        if (was_read or source.label in self._live) and any(map(depends_on_batch, trees.leaves_of(new))):
            return refusal(f"The step carries `{source.label}` over from one batch to the next. {_CHANGED_IN_STEP}")
        # Weight norm and pruning derive a weight anew in a hook before each use, so the host needs no copy of it.
        if not (isinstance(old, Tensor) and getattr(source.owner, "_forward_pre_hooks", None)):
            self._capture.defer(lambda value: setattr(source.owner, source.name, value), (new,), {}, in_float32=False)
        return None

    def _undo_container(
        self, container: Any, before: Dict[Any, Any], source: Source, path: Tuple[Any, ...], collects: bool
    ) -> Any:
        """In a step that ``collects`` tensors, the Python values that go with them are appended every time too."""

        def locate() -> Any:  # the user may well assign a new list between epochs
            found = source.read()
            for key in path:
                found = found.setdefault(key, []) if isinstance(found, dict) else found[key]
            return found

        stored = _stored_in(container, before)
        appends = collects and stored and isinstance(container, list) and stored.keys().isdisjoint(before)
        if not (appends or exists_only_at_run_time(list(stored.values()))):
            return None
        self.values.pop(source.label, None)
        container.clear()
        if isinstance(container, dict):
            container.update(before)
            for key, item in stored.items():
                extends = type(item) is list and key not in before
                if not extends and source.label not in self.overwritten:
                    self.overwritten.append(source.label)
                self._capture.defer(_extend if extends else _store, (locate, key, item), {}, in_float32=False)
            return None
        container.extend(before.values())
        if not stored.keys().isdisjoint(before):
            return refusal(f"The step replaces items of `{source.label}` with tensors. It can only append to a list.")
        self._capture.defer(lambda items: locate().extend(items), (list(stored.values()),), {}, in_float32=False)
        return None

    def guards(self) -> Guards:
        """Once the trace's stand-ins are gone: they are no state of the user's."""
        values = {k: v for k, v in self.values.items() if _is_data(v) or self.sources[k].read() is v}
        return Guards(values, self.sources)


def _is_data(value: Any) -> bool:
    """Anything else, such as a function or a configuration object, is guarded by its identity."""
    return is_immutable(value) or isinstance(value, (*CONTAINERS, tuple, Tensor, np.ndarray, float))


def _is_registered(instance: Any, name: str) -> bool:
    return any(name in vars(instance).get(store, ()) for store in ("_parameters", "_buffers", "_modules"))


def _stored_in(container: Any, before: Dict[Any, Any]) -> Dict[Any, Any]:
    now = container.items() if isinstance(container, dict) else enumerate(container)
    return {key: item for key, item in now if item is not before.get(key, ABSENT)}


def _extend(locate: Callable[[], Any], key: Any, items: List[Any]) -> None:
    locate().setdefault(key, []).extend(items)


def _store(locate: Callable[[], Any], key: Any, item: Any) -> None:
    locate()[key] = item


def _is_users_object(value: Any) -> bool:
    if not hasattr(value, "__dict__") or isinstance(value, (type, Tensor, *CONTAINERS, *trees.PRIMITIVES)):
        return False
    return not inspect.isroutine(value) and type(value).__module__.split(".")[0] not in _LIBRARIES
