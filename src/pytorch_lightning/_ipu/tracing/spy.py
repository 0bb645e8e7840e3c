"""Notes which Python state the step reads, since the program freezes it."""

import inspect
from collections import deque
from contextlib import ExitStack, suppress
from typing import Any, Callable, Dict, List, NamedTuple, Set, Tuple

import numpy as np
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from ..data import trees
from ..patching import shadowed
from .capture import Capture
from .errors import refusal
from .guards import ABSENT, CONTAINERS, Guards, Source, fingerprint, is_immutable

MODULE_MACHINERY = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs", "_all_weights"} - {"training"}
_LIBRARIES = {"builtins", "lightning", "lightning_fabric", "logging", "pathlib", "pytorch_lightning", "torch"}


class SeenContainer(NamedTuple):
    container: Any
    before: Dict[Any, Any]  #: its items, by key or index
    source: Source
    path: Tuple[Any, ...]  #: the keys that lead from the source to it

    def locate(self) -> Any:
        """The user may well assign a new list between epochs."""
        found = self.source.read()
        for key in self.path:
            found = found.setdefault(key, []) if isinstance(found, dict) else found[key]
        return found


class _Items:
    """A dictionary's items as attributes. It is looked up each time, since loading a checkpoint replaces it."""

    def __init__(self, look_up: Callable[[], Dict[str, Any]]) -> None:
        self._look_up = look_up

    def __getattr__(self, name: str) -> Any:
        return dict.get(self._look_up(), name, ABSENT)


class Spy:
    def __init__(self, capture: Capture, live: Dict[str, Tensor], micro_batches: int) -> None:
        """``live`` has the device's inputs for the numbers that the step gets as tensors."""
        self.values: Dict[str, Any] = {}
        self.sources: Dict[str, Source] = {}
        self.hyperparameters: Set[str] = set()
        self._capture, self.live, self._micro_batches = capture, live, micro_batches
        self._stack = ExitStack()
        self.objects: Dict[int, Tuple[Any, str, Dict[str, Any]]] = {}
        self.containers: Dict[int, SeenContainer] = {}
        self.fingerprints: Dict[str, Any] = {}
        self._classes: Dict[Tuple[type, bool], type] = {}
        self._is_muted = False

    def watch(self, instance: Any, label: str, is_opaque: bool = False) -> None:
        """Of an opaque object the properties count as state, and what they read inside does not."""
        if id(instance) in self.objects:
            return
        plain = type(instance)
        with suppress(TypeError):  # a class that cannot be derived from
            object.__setattr__(instance, "__class__", self._watching_class(plain, is_opaque))
            self._stack.callback(object.__setattr__, instance, "__class__", plain)
        self.objects[id(instance)] = instance, label, dict(vars(instance))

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
                return spy._note(Source(_Items(lambda: optimizer.param_groups[self.index]), key, label), value)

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
                if id(instance) in self.objects and not (
                    was_muted or name[:1] == "_" or _is_registered(instance, name)
                ):
                    self._note(Source(instance, name, f"{self.objects[id(instance)][1]}.{name}"), ABSENT)
                raise
            finally:
                self._is_muted = was_muted
            if was_muted or name.startswith("__") or name in MODULE_MACHINERY or id(instance) not in self.objects:
                return value
            _, label, before = self.objects[id(instance)]
            is_computed = isinstance(getattr(plain, name, None), property) and not is_opaque
            if is_computed or vars(instance).get(name, ABSENT) is not before.get(name, ABSENT):
                return value  # not the state from before the step
            return self._note(Source(instance, name, f"{label}.{name}"), value)

        if (plain, is_opaque) not in self._classes:
            members = {"__getattribute__": getattribute, "__module__": plain.__module__, "__slots__": ()}
            self._classes[plain, is_opaque] = type(plain)(plain.__name__, (plain,), members)
        return self._classes[plain, is_opaque]

    def _note(self, source: Source, value: Any) -> Any:
        if source.label in self.live:
            value = self.live[source.label]
        elif source.label not in self.sources:
            self.sources[source.label] = source
            if isinstance(value, dict) and type(value).__name__ == "AttributeDict":  # Lightning has several
                self._watch_keys(value, source.label.replace("._hparams", ".hparams"))
                return value
            if _is_data(value) or value is ABSENT or source.name in getattr(source.owner, "__dict__", ()):
                self.values[source.label] = value
                self.fingerprints[source.label] = fingerprint(value)
            self._look_into(value, source, ())
        # The step's `batch_idx` counts micro-batches, so its end must too.
        return value * self._micro_batches if source.label == "trainer.num_training_batches" else value

    def _watch_keys(self, hparams: Any, label: str) -> None:
        """Each hyper-parameter is state of its own, so that one may change without the others mattering."""
        plain = type(hparams)

        def note(key: Any) -> Any:
            if not isinstance(key, str):
                return dict.get(hparams, key, ABSENT)
            return self._note(Source(_Items(lambda: hparams), key, f"{label}.{key}"), dict.get(hparams, key, ABSENT))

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
            if id(value) not in self.containers and not is_immutable(value):
                items = dict(value) if isinstance(value, dict) else dict(enumerate(value))
                self.containers[id(value)] = SeenContainer(value, items, source, path)
                for key, item in items.items():
                    self._look_into(item, source, (*path, key))
        elif _is_users_object(value):
            self.watch(value, source.label + "".join(f"[{key!r}]" for key in path))

    def stop(self) -> None:
        self._stack.close()

    def guards(self) -> Guards:
        """Once the trace's stand-ins are gone: they are no state of the user's."""
        values = {k: v for k, v in self.values.items() if _is_data(v) or self.sources[k].read() is v}
        return Guards(values, self.sources)


def _is_data(value: Any) -> bool:
    """Anything else, such as a function or a configuration object, is guarded by its identity."""
    return is_immutable(value) or isinstance(value, (*CONTAINERS, tuple, Tensor, np.ndarray, float))


def _is_registered(instance: Any, name: str) -> bool:
    return any(name in vars(instance).get(store, ()) for store in ("_parameters", "_buffers", "_modules"))


def _is_users_object(value: Any) -> bool:
    if not hasattr(value, "__dict__") or isinstance(value, (type, Tensor, *CONTAINERS, *trees.PRIMITIVES)):
        return False
    return not inspect.isroutine(value) and type(value).__module__.split(".")[0] not in _LIBRARIES
