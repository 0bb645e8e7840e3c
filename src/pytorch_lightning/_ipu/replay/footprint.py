"""Collects all that a running call can have seen of the *older* objects, which existed before the call began.

An older object reaches running code only through an argument, a global, a cell, a default, an import, an attribute or a
container. Each of these ways *admits* the object. Whatever C code could see of an admitted object becomes a guard, and
an object with any hidden state ends the proof.
"""

import collections
import contextvars
import re
import types
import weakref
from typing import Any, Callable, Dict, Hashable, List, Optional, Set

import torch
from torch import Tensor, nn

from ..base.cpython import MISSING
from ..base.errors import users_line
from ..base.trust import TRANSPARENT_CODE
from . import knowledge
from .guards import Guard, form_of, items_of
from .knowledge import Unproven, bases_of, class_dictionary, is_written_in_c

_LARGEST_CONTAINER = 2000
_DESCRIPTOR_METHODS = {"__delete__", "__get__", "__set__"}
_CELL = class_dictionary(types.CellType)["cell_contents"]


def _field(descriptor: Any, owner: Any) -> Any:
    """Returns the field of a C structure that ``descriptor`` reads, or ``MISSING`` if the field is empty."""
    try:
        return descriptor.__get__(owner)
    except (AttributeError, ValueError):  # it is empty
        return MISSING


class Footprint:
    """The admitted objects of one call, and their guards.

    A ``Recording`` makes it, and a ``Proof`` tells it what the call does. Its methods raise ``Unproven`` for anything
    that cannot be guarded.
    """

    def __init__(self, is_weight: Callable[[Tensor], bool]) -> None:
        self._is_weight = is_weight
        self.objects: Dict[int, Any] = {}  #: the admitted objects, by their identity
        self.weights: List[Tensor] = []  #: those of the admitted objects that are weights
        self.guards: List[Guard] = []
        self._guarded: Set[Hashable] = set()
        self._dictionaries: Dict[int, Optional[Dict[str, Any]]] = {}
        # The code that may run, and for each the admitted functions whose closures have not been looked at yet.
        self._functions: Dict[types.CodeType, List[types.FunctionType]] = {}

    def guard(self, read: Callable, *arguments: Any, key: Hashable = None) -> Any:
        """Adds a guard that ``read(*arguments)`` keeps its result, and returns that result.

        Asking for the same guard again returns ``None``, since by then the call may have put an object of its own
        there, which must not be admitted. ``key`` identifies the guard where the identities of the arguments do not.
        """
        key = read, key or tuple(each if type(each) is str else id(each) for each in arguments)
        if key in self._guarded:
            return None
        self._guarded.add(key)
        found = read(*arguments)
        self.guards.append(Guard(read, arguments, found, users_line()))
        return found

    # The ways to an object

    def enter(self, code: types.CodeType) -> None:
        """Admits the defaults and the closure of a function that begins to run."""
        if code not in self._functions:
            raise Unproven(f"C code calls `{code.co_name}`")
        functions = self._functions[code]
        while functions:
            function = functions.pop()
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                self.admit(self.guard(getattr, function, name))
            for cell in function.__closure__ or ():
                self.admit(self.guard(_field, _CELL, cell))
        for inner in code.co_consts:
            if type(inner) is types.CodeType:
                self._functions.setdefault(inner, [])

    def use_entry(self, dictionary: Dict[str, Any], key: str) -> Any:
        """Guards one entry that the call reads or writes, and returns its current value or ``MISSING``."""
        self.admit(self.guard(dict.get, dictionary, key, MISSING))
        return dict.get(dictionary, key, MISSING)

    def use_attribute(self, owner: Any, name: str, is_write: bool = False) -> None:
        """Guards each place in which Python looks for this attribute, and admits what is there."""
        kind = type(owner)
        if kind is super:
            self._use_in_classes(owner.__self_class__, name, takes_all=True)
            owner, kind = owner.__self__, type(owner.__self__)
        if issubclass(kind, Tensor) and (is_write or name == "__dict__"):
            raise Unproven(f"it sets `{name}` of a tensor")
        is_formatting = name in ("format", "format_map")
        if is_formatting and (owner is str or (issubclass(kind, str) and _has_fields(owner))):
            raise Unproven("`format` reads attributes")
        found = self._use_in_classes(kind, name)
        if issubclass(kind, type):
            self._use_in_classes(owner, name)
            if is_write:
                self.use_entry(class_dictionary(owner), name)
        elif kind is types.MethodType and found is MISSING:
            self.use_attribute(owner.__func__, name)
        if id(owner) in self.objects:
            self._use_in_instance(owner, name, found)

    def _use_in_classes(self, kind: type, name: str, takes_all: bool = False) -> Any:
        """Guards the search for a name through a class and its bases, and returns the first find or ``MISSING``.

        With ``takes_all``, as ``super`` needs it, the search goes through all bases and returns ``MISSING``.
        """
        self.admit(kind)
        for base in bases_of(kind):
            own = class_dictionary(base)
            found = own.get(name, MISSING)
            if is_written_in_c(base):
                self.admit(found)
            else:
                self.use_entry(own, name)
            if found is not MISSING and not takes_all:
                return found
        return MISSING

    def _use_in_instance(self, owner: Any, name: str, in_class: Any) -> None:
        # The tape sees the fields of a tensor.
        if type(in_class) in knowledge.FIELDS and not issubclass(type(owner), Tensor) and name != "__dict__":
            self.admit(self.guard(_field, in_class, owner))
        own = self.dictionary_of(owner)
        if own is not None and name == "__dict__":
            self.admit(own)
        elif own is not None:
            self.use_entry(own, name)

    def dictionary_of(self, owner: Any) -> Any:
        """Returns the ``__dict__`` of an admitted object, or ``None``, without admitting the attributes in it."""
        if id(owner) not in self._dictionaries:
            has_own = type(owner).__dictoffset__ and not issubclass(type(owner), type)
            self._dictionaries[id(owner)] = self.guard(object.__getattribute__, owner, "__dict__") if has_own else None
        return self._dictionaries[id(owner)]

    # What C code can see of an object

    def admit(self, item: Any) -> None:
        """Notes that the call has reached an older object, and guards all that C code could see of the object."""
        kind = type(item)
        if kind in knowledge.ATOMS or item is MISSING or id(item) in self.objects:
            return
        self.objects[id(item)] = item
        if issubclass(kind, type):
            self._admit_class(item)
        elif kind is types.FunctionType:
            self._functions.setdefault(item.__code__, []).append(item)
            if item.__code__ in TRANSPARENT_CODE:
                self.admit(vars(item).get("__wrapped__"))
        elif kind in knowledge.C_FUNCTIONS:
            self._admit_c_function(item)
        elif issubclass(kind, Tensor):
            self._admit_tensor(item)
        elif kind is weakref.ref and self._is_weight(item()):  # as an RNN keeps them. The module keeps it alive
            self.admit(item())
        elif kind is not torch.Generator:  # the tape sees its draws, and its methods end the proof
            self._admit_instance(item)

    def _admit_tensor(self, tensor: Tensor) -> None:
        if self._is_weight(tensor):
            self.weights.append(tensor)
        elif type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided:
            self.guard(form_of, tensor)
        else:
            raise Unproven("it uses a result of another call, a view of a weight or a special kind of tensor")

    def _admit_instance(self, item: Any) -> None:
        kind: Any = type(item)
        if not knowledge.can_be_guarded(kind):
            raise Unproven(f"it uses a `{kind.__module__}.{kind.__name__}`".replace("builtins.", ""))
        if not is_written_in_c(kind):
            self.admit(self.guard(type, item))
        for base in bases_of(kind):
            for name in knowledge.PARTS.get(base, ()):
                self._admit_part(item, class_dictionary(base)[name], name)
        if kind is types.MappingProxyType:
            self.admit(knowledge.dictionary_behind(item))
        container = next((each for each in knowledge.CONTAINERS if each in bases_of(kind)), None)
        if container is not None:
            self._admit_items(item, container)

    def _admit_part(self, item: Any, descriptor: Any, name: str) -> None:
        part = _field(descriptor, item)
        is_cached_method = type(item) is types.MethodType and type(part) is knowledge.CACHED_FUNCTION
        held = part if name == "args" else [part]
        if not is_cached_method and any(map(knowledge.must_be_called_in_sight, held)):
            raise Unproven("C code would call a function that reads by name")
        if isinstance(item, collections.defaultdict):  # its factory can be replaced, unlike the other types' parts
            part = self.guard(_field, descriptor, item)
        self.admit(part)

    def _admit_items(self, container: Any, base: Any) -> None:
        """Guards and admits the contents of a container. ``base`` is the built-in type that it derives from."""
        if base.__len__(container) > _LARGEST_CONTAINER:
            raise Unproven(f"it uses a `{base.__name__}` with more than {_LARGEST_CONTAINER} items")
        can_change = base not in (tuple, frozenset)
        is_dictionary = issubclass(base, dict)
        walks = [base.__iter__]
        if is_dictionary:
            self.guard(dict.__len__, container)
            walks.append(dict.values)
        for walk in walks:
            items = items_of(walk, container)
            if can_change and (items or not is_dictionary):  # an empty dictionary needs only the guard on its length
                self.guard(items_of, walk, container)
            for each in items:
                self.admit(each)

    def _admit_class(self, kind: type) -> None:
        """Guards a class's bases and special methods, which C code finds without any instruction that a proof sees."""
        self.admit(type(kind))
        if is_written_in_c(kind):
            return
        own = class_dictionary(kind)
        self.guard(dict.__len__, own)
        for base in self.guard(bases_of, kind)[1:]:
            self.admit(base)
        for name, member in list(own.items()):
            is_torchs = issubclass(kind, Tensor) and type(member) in knowledge.C_FUNCTIONS
            if name == "keys" or (_is_special_method(name, member) and not is_torchs):
                self.use_entry(own, name)

    def _admit_c_function(self, function: Any) -> None:
        """Accepts a C function that is known to be harmless, or a method of an object that can be admitted."""
        owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
        hides_its_owner = type(owner) is contextvars.ContextVar or type(function) is types.MethodWrapperType
        if knowledge.is_pure(function) or (knowledge.must_be_called_in_sight(function) and not hides_its_owner):
            return
        is_of_unknown_type = not knowledge.can_be_made(owner if isinstance(owner, type) else type(owner))
        is_unfollowed = function.__name__ in knowledge.UNFOLLOWED_METHODS
        if not knowledge.is_bound_to_instance(owner) or is_unfollowed or is_of_unknown_type:
            raise Unproven(f"it uses `{getattr(function, '__qualname__', function.__name__)}`")
        self.admit(owner)
        self.admit(getattr(function, "__self__", None))


def _has_fields(template: str) -> bool:
    """Tells whether a template for ``str.format`` reads an attribute, as ``{0.name}`` does."""
    return re.search(r"{[^}:]*\.", template) is not None


def _is_special_method(name: str, member: Any) -> bool:
    is_unused = name in knowledge.UNFOLLOWED_METHODS and name not in _DESCRIPTOR_METHODS
    is_code = callable(member) or hasattr(type(member), "__get__")
    return name.startswith("__") and is_code and not is_unused and type(member) not in knowledge.FIELDS
