"""Keeps the module's weights and the device's in step.

PopTorch gets mirrors of the weights, never the user's tensors, so it changes nothing in the user's module. While steps
run, the user's tensors and their views belong to a watching subclass. The first use of their values fetches what the
device has trained and ends the watch; the next step then looks for edits. A run that uses none pays for neither.
"""

from itertools import chain
from operator import methodcaller
from typing import Any, Callable, Collection, Dict, Iterable, List, Optional, Protocol, Set, Tuple

import torch
from torch import Tensor, nn

from ...utilities.exceptions import MisconfigurationException
from ..base import cpython
from ..base.errors import Line, users_line
from ..base.interrupts import uninterrupted
from ..base.modes import in_plain_torch
from ..base.private import BatchNorm, own_buffers, own_modules, own_parameters, without_subclasses
from ..base.tensors import is_same
from ..tape.stand_ins import StandIn
from .registrations import Registration, device_modules, is_for_device
from .shared_mirrors import SharedMirrors
from .views import Views, overlapping
from .watching import watching_subclass


class WeightUser(Protocol):
    """A queue whose waiting steps change the weights, and which must catch up before anybody looks at them."""

    def before_weight_use(self) -> None: ...


def _contents_of(stores: List[Any]) -> List[Any]:
    return list(chain.from_iterable(map(methodcaller("values"), stores)))


class Weights:
    """The float parameters and buffers of a module, each with a mirror that PopTorch reads and writes.

    ``Retention`` makes one for each run, and all stages share it. The weights are *stale* while the device has newer
    values than the mirrors. They are *watched* while any use of their values would be noticed. Whichever method an
    exception cuts short can be called again.
    """

    def __init__(self, module: nn.Module, may_overflow: bool, earlier: Optional["Weights"] = None) -> None:
        """Takes over the mirrors of ``earlier``, so that the programs of that run still find their weights."""
        self.module, self.may_overflow = module, may_overflow
        self.tensors: Dict[str, Tensor] = {}  #: the user's tensors and the added ones, by name
        self.names: Dict[int, str] = {}  #: by the identity of the tensor
        self.mirrors: Dict[str, Tensor] = {}
        self.generation = 0  #: moves when the mirrors no longer fit what was compiled
        self.edited: Set[str] = set()  #: the mirrors with values that the device lacks
        self.changed_on_device: Set[str] = set()  #: the weights that any call of this run has changed
        self._on_host: Set[str] = set()  # the weights that the device no longer keeps
        self.added: Dict[str, Tensor] = {}  #: gradients and optimizer state, if the steps make the update themselves
        self._shared = SharedMirrors()
        self._layout: Dict[str, Any] = {}  # the shape, the dtype and the class for which each mirror was made
        self._overlaps: List[Tuple[str, str]] = []  # the pairs of weights that share memory
        self._registrations: List[Registration] = []
        self._norms: Dict[str, Any] = {}  # the batch norm that each weight belongs to, if any
        self._stores: List[Dict[str, Any]] = []  # the modules' dictionaries of parameters, buffers and children
        self._empty_stores: List[Dict[str, Any]] = []
        self._contents: List[Any] = []  # what those held when the weights were collected
        self._identities: List[int] = []
        self._tags: Optional[cpython.DictionaryTags] = None  # of those stores
        self._views = Views()
        self._is_watching = False
        self._watched: List[Tuple[Tensor, type]] = []  # each watched tensor, with its own class
        self._watching_classes: Dict[type, type] = {}
        self._fetch: Optional[Callable[[], None]] = None  # set while the weights are stale
        self.training_queue: Optional[WeightUser] = None
        #: While training steps wait, the old values of the mirrors that have been changed for a validation.
        self.former_mirrors: Optional[Dict[str, Tensor]] = None
        self.copies = 0  #: how often all weights have been copied from the device
        self.line_of_copy: Optional[Line] = None  #: the user's line that caused the last copy
        #: The ``global_step`` that the weights belong to, on the device and in the module.
        self.step_on_device = self.step_on_host = 0
        self.is_behind = False  #: whether the module has missed updates that it will never get
        self.watches = 0  #: how often the watch has begun. While it stands still, nobody has touched a weight
        if earlier is not None:
            self._layout = {name: each for name, each in earlier._layout.items() if name not in earlier.added}
            self.mirrors = {name: earlier.mirrors[name] for name in self._layout}
            self._overlaps, self.generation = earlier._overlaps, earlier.generation
        self.refresh()

    @property
    def is_watched(self) -> bool:
        return self._is_watching

    def is_untouched(self) -> bool:
        """Tells whether nobody has used, edited or replaced a weight since the watch began."""
        return self._is_watching and not self._has_new_contents()

    def _has_new_contents(self) -> bool:
        """Tells whether a weight or a module has been added, removed or replaced. The host's own buffers may be."""
        if self._tags is not None and not self._tags.changed():
            return False
        if any(self._empty_stores):
            return True
        contents = _contents_of(self._stores)
        if list(map(id, contents)) == self._identities:
            if self._tags is not None:
                self._tags.accept()
            return False
        changed = [old for old, new in zip(self._contents, contents) if old is not new]
        are_the_hosts = all(isinstance(old, Tensor) and id(old) not in self.names for old in changed)
        return not (are_the_hosts and len(contents) == len(self._contents))

    def rebound(self) -> List[Registration]:
        """Returns the registrations that hold another tensor now."""
        if not self._has_new_contents():
            return []
        return [place for place in self._registrations if place.held() is not self.tensors[place.name]]

    def rebind(self, name: str, tensor: Tensor) -> None:
        """Makes ``tensor`` the weight of this name. The module holds it already, and it has the old one's memory."""
        old = self.tensors[name]
        del self.names[id(old)]
        self.tensors[name], self.names[id(tensor)] = tensor, name
        self._watched = [entry for entry in self._watched if entry[0] is not old]
        self._watch_too(tensor)
        self._contents = [tensor if each is old else each for each in self._contents]
        self._identities = list(map(id, self._contents))

    def is_moving_average(self, name: str) -> bool:
        """Tells whether a running statistic follows the latest batches. With ``momentum=None`` it counts all alike."""
        return name not in self._norms or self._norms[name].momentum is not None

    def count_registrations(self, name: str) -> int:
        return sum(place.name == name for place in self._registrations)

    def find_edits(self) -> List[str]:
        """Returns the names of the weights that the host has changed or replaced. Own mirrors keep the old values."""
        self.pull()
        self._unwatch()
        self._collect()
        layout = self._current_layout()
        with torch.inference_mode(False), torch.no_grad():
            return [
                name
                for name, old in self._layout.items()
                if name in layout and (layout[name] != old or self._has_new_values(name))
            ]

    def _has_new_values(self, name: str) -> bool:
        mirror = self.mirrors[name]
        return self._shared.was_edited(name, mirror) or not is_same(self.tensors[name].data, mirror)

    def accept_edits(self, edited: List[str]) -> None:
        """Gives the mirrors the values of the weights that :meth:`find_edits` has named, and of all new ones."""
        self.pull()
        self._unwatch()
        overlaps, layout = overlapping(self.tensors), self._current_layout()
        if self.former_mirrors is not None:
            former = {name: self.mirrors[name].clone() for name in edited if name not in self._shared}
            self.former_mirrors = {**former, **self.former_mirrors}
        with torch.inference_mode(False), torch.no_grad():
            if layout.items() <= self._layout.items() and {*overlaps} <= {*self._overlaps}:
                for name in self.tensors.keys() & edited:
                    self.edited.add(name)
                    self.mirrors[name].copy_(self.tensors[name])
                if self.former_mirrors is None:  # or training has yet to find these edits
                    self._shared.note_values(edited, self.mirrors)
                return
            mirrors = {**self.mirrors, **{name: _mirror(tensor) for name, tensor in self.tensors.items()}}
            self._layout, self._overlaps, self.mirrors, self.generation = layout, overlaps, mirrors, self.generation + 1
            self._shared = SharedMirrors()

    def set_edits_aside(self, edited: List[str]) -> Optional[Dict[str, Tensor]]:
        """Gives the module the mirrors' values back, and returns the host's, or ``None`` if a shape has changed."""
        layout = self._current_layout()
        if any(layout.get(name) != self._layout[name] for name in edited):
            return None
        values = {name: self.tensors[name].detach().clone() for name in edited}
        self.write({name: self.mirrors[name] for name in edited})
        return values

    def restore_mirrors(self) -> None:
        """Takes back the edits that a validation has accepted since ``former_mirrors`` was set."""
        former, self.former_mirrors = self.former_mirrors or {}, None
        for name, values in former.items():
            if (values.shape, values.dtype) == (self.mirrors[name].shape, self.mirrors[name].dtype):
                self.mirrors[name].copy_(values)
                self.edited.add(name)

    def names_of(self, tensors: Iterable[Tensor]) -> List[str]:
        """Returns the names of these tensors, and leaves out the tensors that are no weights."""
        return list(filter(None, map(self.names.get, map(id, tensors))))

    def refresh(self) -> None:
        """Brings the mirrors up to date with whatever the host has changed in the module."""
        self.accept_edits(self.find_edits())

    def _current_layout(self) -> Dict[str, Any]:
        return {name: (tensor.shape, tensor.dtype, type(tensor)) for name, tensor in self.tensors.items()}

    @in_plain_torch
    def write(self, values: Dict[str, Tensor]) -> None:
        """Puts these values into the module's tensors, which does not count as a use of them."""
        with without_subclasses(), torch.inference_mode(False):
            for name in values.keys() & self.tensors.keys():
                self.tensors[name].data.copy_(values[name])

    def _collect(self) -> None:
        """Finds the module's weights anew, and notes what :meth:`_has_new_contents` compares with."""
        tensors, registrations, norms = {}, [], {}
        names: Dict[int, str] = {}
        modules = device_modules(self.module)
        for path, module in modules.items():
            for store in (own_parameters(module), own_buffers(module)):
                for key, tensor in store.items():
                    name = names.get(id(tensor)) or f"{path}.{key}".lstrip(".")
                    if type(tensor) is StandIn:
                        self._on_host.add(name)
                    if tensor is not None and name not in self._on_host and is_for_device(name, tensor):
                        tensors[name], names[id(tensor)] = tensor, name
                        registrations.append(Registration(store, key, name))
                        if isinstance(module, BatchNorm):
                            norms[name] = module
        tensors.update(self.added)
        names.update({id(tensor): name for name, tensor in self.added.items()})
        self.tensors, self.names, self._registrations, self._norms = tensors, names, registrations, norms
        # Assigning a new weight or module touches no old one, so each step compares their identities.
        stores = [own(each) for each in modules.values() for own in (own_parameters, own_buffers, own_modules)]
        self._stores, self._empty_stores = list(filter(None, stores)), [store for store in stores if not store]
        has_tags = cpython.is_supported() and all(isinstance(store, dict) for store in stores)
        self._tags = cpython.DictionaryTags(stores) if has_tags else None
        self._contents = _contents_of(self._stores)
        self._identities = list(map(id, self._contents))

    @in_plain_torch
    @uninterrupted
    def add(self, name: str, tensor: Tensor) -> None:
        """Makes a tensor from outside the module a weight, which takes the place of any other of this name."""
        if name in self.added:
            self.pull()
            del self.names[id(self.added[name])]
        layout = tensor.shape, tensor.dtype, type(tensor)
        with torch.inference_mode(False), torch.no_grad():
            is_mirror_free = name not in self.added or self._shared.part(name, self.added[name], self.mirrors[name])
            if is_mirror_free and self._layout.get(name) == layout:
                self.mirrors[name].copy_(tensor)
                self.edited.add(name)
                self._shared.join(name, tensor, self.mirrors[name])
            else:
                if name in self._layout:
                    self.generation += 1
                shared = self._shared.join(name, tensor)
                self._layout[name], self.mirrors[name] = layout, _mirror(tensor) if shared is None else shared
        self.added[name], self.tensors[name], self.names[id(tensor)] = tensor, tensor, name
        self._watch_too(tensor)

    def _watch_too(self, tensor: Tensor) -> None:
        if self._is_watching:
            self._watched.append((tensor, type(tensor)))
            tensor.__class__ = self._watching_class(type(tensor))

    def leave_on_host(self, name: str) -> Tensor:
        """Makes a weight an ordinary host tensor, and returns it. Its mirror stays as it is, for steps that wait."""
        self.pull()
        self._unwatch()
        self._on_host.add(name)
        tensor = self.tensors.pop(name)
        self.names.pop(id(tensor), None)
        self._registrations = [place for place in self._registrations if place.name != name]
        return tensor

    def note_use(self, tensor: Tensor) -> None:
        """Ends the watch if this tensor is watched, for a use that its subclass cannot see."""
        if type(tensor) in self._watching_classes.values():
            self.expose()

    def require_own_memory(self, changed: Collection[str]) -> None:
        """Refuses to change a weight on the device if, on the host, that would change another."""
        for first, second in self._overlaps:
            if first in changed or second in changed:
                raise MisconfigurationException(
                    f"The weights `{first}` and `{second}` share memory, but on an IPU each has its own, so they would"
                    " come apart. To tie them, assign one `nn.Parameter` to both places, or keep one and take the view"
                    " in `forward`, as in `F.linear(x, self.encoder.weight.t())`. To part them, `.clone()` one."
                )

    @property
    def is_stale(self) -> bool:
        return self._fetch is not None

    def mark_stale(self, fetch: Callable[[], None]) -> None:
        """Notes that the device has newer values. ``fetch`` copies them to the mirrors, and can be repeated."""
        self._fetch = fetch

    def watch(self) -> None:
        """Begins the watch: gives the weights and their views the subclass that notices a use."""
        if self._is_watching:
            return
        self._unwatch()
        weights = list(self.tensors.values())
        self._views.update(weights)  # no new view can be taken without ending the watch
        self._watched = [(tensor, type(tensor)) for tensor in (*weights, *self._views.known)]
        for tensor, plain in self._watched:
            tensor.__class__ = self._watching_class(plain)
        self._is_watching, self.watches = True, self.watches + 1

    def _unwatch(self) -> None:
        self._is_watching = False
        for tensor, plain in self._watched:
            tensor.__class__ = plain
        self._watched = []

    def serve_unwatched_views(self) -> None:
        """Makes the module's weights current if they have a view, such as a NumPy array, whose use nothing reports."""
        if self._views.are_incomplete:
            self.expose()

    @property
    def has_unwatched_views(self) -> bool:
        return self._views.are_incomplete

    def note_step(self, global_step: int) -> None:
        """Notes the ``global_step`` that the device has reached. The module has it too, unless it lacks updates."""
        self.step_on_device = global_step
        if not (self.is_stale or self.is_behind):
            self.step_on_host = global_step

    def expose(self) -> None:
        """Ends the watch, with the values in the module that the CPU would have now."""
        if self.training_queue is not None:
            self.training_queue.before_weight_use()
        self.pull()
        self._unwatch()

    def pull(self) -> None:
        """Brings the mirrors and the module's tensors up to the device's values."""
        if self._fetch is not None:
            self._copy_from_device(self._fetch)

    @in_plain_torch
    @uninterrupted
    def _copy_from_device(self, fetch: Callable[[], None]) -> None:
        fetch()
        self._shared.note_values(self.changed_on_device, self.mirrors)
        self.copies, self.line_of_copy = self.copies + 1, users_line()
        self._require_finite()
        self.write({name: self.mirrors[name] for name in self.changed_on_device})
        self._fetch, self.step_on_host = None, self.step_on_device

    @in_plain_torch
    @uninterrupted
    def take_back_if_ruined(self) -> bool:
        """Puts the module's weights in the place of the device's if those are not finite, and tells whether it has."""
        if self._fetch is None:
            return False
        self._fetch()
        changed = self.changed_on_device & self.tensors.keys()
        if all(_is_finite(self.mirrors[name]) for name in changed):
            return False
        with without_subclasses(), torch.inference_mode(False), torch.no_grad():
            for name in changed:
                self.mirrors[name].copy_(self.tensors[name].data)
        self.edited, self._fetch = self.edited | changed, None
        return True

    def _require_finite(self) -> None:
        """Refuses parameters that float16 has made infinite or NaN, so that the module keeps its last good ones."""
        if not self.may_overflow:
            return
        trained = [name for name in self.changed_on_device if isinstance(self.tensors.get(name), nn.Parameter)]
        with without_subclasses():
            for name in sorted(trained):
                if not _is_finite(self.mirrors[name]) and _is_finite(self.tensors[name].data):
                    self._fetch, self.is_behind = None, True
                    self._unwatch()
                    raise FloatingPointError(
                        f"Training in float16 has made `{name}` infinite or NaN. The module keeps the weights that it"
                        " last got from the IPU. Look for NaN in the data. Go on from a checkpoint, with"
                        " `IPUStrategy(whole_step=True)`, which skips such updates, or with `precision='32-true'`."
                    )

    def release(self) -> None:
        """Leaves the module with its own plain tensors, whether or not the device could be read."""
        self.is_behind |= self.is_stale
        self._fetch, self._views = None, Views()
        self._unwatch()

    def _watching_class(self, plain: type) -> type:
        if plain not in self._watching_classes:
            self._watching_classes[plain] = watching_subclass(plain, self.expose)
        return self._watching_classes[plain]

    def build_root(
        self, root: nn.Module, trained: Set[str], used: Set[str], as_buffers: bool
    ) -> Dict[str, nn.Parameter]:
        """Registers the module's mirrors and the ``used`` ones on ``root``, and returns the parameters."""
        parameters = {}
        for name in (*(each for each in self.tensors if each not in self.added), *sorted(used)):
            mirror, (*path, key) = self.mirrors[name], name.split(".")
            holder = root
            for part in path:
                holder = own_modules(holder).setdefault(part, nn.Module())
            # Each executor wraps its tensors in classes of its own, so each gets its own views of the mirrors.
            if isinstance(self.tensors.get(name), nn.Parameter) and not as_buffers:
                parameters[name] = own_parameters(holder)[key] = nn.Parameter(mirror, requires_grad=name in trained)
            else:
                own_buffers(holder)[key] = mirror.detach()
        return parameters


def _is_finite(tensor: Tensor) -> bool:
    return bool(tensor.float().isfinite().all())


def _mirror(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
