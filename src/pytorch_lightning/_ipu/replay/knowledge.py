"""What a proof knows about the types and functions that are written in C.

Whatever is not listed here ends the proof.
"""

import _abc  # type: ignore[import-not-found]
import builtins
import collections
import contextvars
import functools
import gc
import itertools
import math
import operator
import re
import sys
import types
import warnings
from typing import Any, Dict, Tuple

import numpy as np
import torch
from torch import Tensor

from ..base import private


class Unproven(Exception):
    """Is raised when a call cannot be replayed, and never reaches the user's code.

    Its text is the reason, as a clause about the call: "it changes `calls`".
    """


#: The types whose instances never change, and refer to nothing that does.
ATOMS = {
    type(None), type(...), type(NotImplemented), bool, bytes, complex, float, int, range, str, re.Pattern,
    types.CodeType, np.bool_, np.float32, np.float64, np.int32, np.int64, np.ufunc,
    torch.Size, torch.device, torch.dtype, torch.finfo, torch.iinfo, torch.layout, torch.memory_format,
}  # fmt: skip
#: The containers whose items can be guarded. A subclass comes before its base.
CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque, tuple, frozenset)
#: The descriptors that read a field of a C structure.
FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType, type(vars(collections.namedtuple("Pair", "a"))["a"]))
C_FUNCTIONS = (
    types.BuiltinFunctionType, types.ClassMethodDescriptorType, types.MethodDescriptorType, types.MethodWrapperType,
    types.WrapperDescriptorType,
)  # fmt: skip
CACHED_FUNCTION = type(functools.lru_cache()(len))
#: The types that only refer to other objects, and the attributes that show those.
PARTS: Dict[type, Tuple[str, ...]] = {
    classmethod: ("__func__",),
    collections.defaultdict: ("default_factory",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    slice: ("start", "stop", "step"),
    staticmethod: ("__func__",),
    types.MethodType: ("__self__", "__func__"),
    types.SimpleNamespace: ("__dict__",),
}
#: C code sees nothing of these types' instances that the footprint does not guard.
_GUARDABLE = {
    object, type, contextvars.ContextVar, operator.itemgetter, types.FunctionType, types.MappingProxyType,
    types.ModuleType, CACHED_FUNCTION, type(private.TORCH_FUNCTIONS[0]),
    *ATOMS, *CONTAINERS, *FIELDS, *PARTS, *Tensor.__mro__,
    *(getattr(types, name) for name in ("GenericAlias", "UnionType") if hasattr(types, name)),
}  # fmt: skip
#: These types have a hidden state, which does no harm in an instance that the call has made itself.
_HARMLESS_IF_NEW = {
    contextvars.Token, enumerate, filter, map, np.generic, re.Match, reversed, super, types.GeneratorType, zip,
    *(type(getattr(kind(), view)()) for kind in CONTAINERS[:2] for view in ("items", "keys", "values")),
    *(each for each in vars(itertools).values() if isinstance(each, type)),
}  # fmt: skip

_PURE_BUILTINS = """
    abs all any callable chr divmod format hash id isinstance issubclass iter len max min next ord pow repr round
    sorted sum
"""
# These functions on torch's state count as pure: the tape sees torch's calls, and a region is only used with the
# switches of autograd and autocast that it was recorded with.
_OF_TORCHS_STATE = re.compile(
    "_has_torch_function|_log_api|_len_torch_|_is_torch_function|_?(set|is)_(grad|inference_mode)_enabled"
    "|(set|clear)_autocast|autocast_|_get_function_stack_at"
)
_PURE = {
    id(each)
    for each in (
        *(getattr(builtins, name) for name in _PURE_BUILTINS.split()),
        *vars(math).values(),
        *(each for name, each in vars(operator).items() if name not in ("call", "__call__")),
        *(functools.reduce, sys.exc_info, sys.getrecursionlimit, sys.intern, warnings.warn),
        *(getattr(_abc, f"_abc_{kind}check") for kind in ("instance", "subclass")),
        *(getattr(space, name) for space in private.TORCH_FUNCTIONS for name in dir(space) if name[:2] != "__"),
        *(each for name, each in vars(torch).items() if hasattr(private.TORCH_FUNCTIONS[0], name) and name[:2] != "__"),
        *(each for name, each in vars(private.TORCH_CORE).items() if _OF_TORCHS_STATE.match(name)),
    )
    if isinstance(each, C_FUNCTIONS)
}
_TORCHS_GETTER = re.compile("_?(is|get|has|are)_|_.*_is_|_autocast_supported")
#: The functions that read or write the attribute that an argument names.
BY_NAME = {"__delattr__", "__getattribute__", "__setattr__", "delattr", "getattr", "hasattr", "setattr"}
#: The methods of otherwise harmless types that reach state behind a proof's back.
UNFOLLOWED_METHODS = {
    "__delete__", "__dir__", "__get__", "__getstate__", "__reduce__", "__reduce_ex__", "__set__", "__sizeof__",
    "__subclasses__", "_make_subclass", "as_subclass", "cache_clear", "cache_info", "set_",
}  # fmt: skip

_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE, which every class that is written in Python has
#: Returns the class and its bases. Unlike ``kind.__mro__``, it runs no Python of a metaclass.
bases_of = type.__dict__["__mro__"].__get__
_proxy_of_class = type.__dict__["__dict__"].__get__


def dictionary_behind(proxy: Any) -> Dict[str, Any]:
    """Returns the real dictionary that a read-only ``mappingproxy`` shows."""
    return gc.get_referents(proxy)[0]


def class_dictionary(kind: type) -> Dict[str, Any]:
    """Returns the real dictionary of a class, of which ``vars`` gives only a proxy."""
    return dictionary_behind(_proxy_of_class(kind))


@functools.lru_cache(maxsize=4096)
def is_written_in_c(kind: type) -> bool:
    """Tells whether the class itself, leaving aside its bases, is built in or has methods in C."""
    own = class_dictionary(kind)
    slots = (each for each in own.values() if type(each) in (types.WrapperDescriptorType, types.MethodDescriptorType))
    has_own_new = getattr(own.get("__new__"), "__self__", None) is kind
    return has_own_new or any(each.__objclass__ is kind for each in slots) or not kind.__flags__ & _HEAP_TYPE


def can_be_guarded(kind: type) -> bool:
    """Tells whether a call may use an instance of this class that is older than the call."""
    return all(each in _GUARDABLE or not is_written_in_c(each) for each in bases_of(kind))


def can_be_made(kind: type) -> bool:
    """Tells whether a call may make a new instance of this class."""
    return all(each in _GUARDABLE or not is_written_in_c(each) or _is_harmless_if_new(each) for each in bases_of(kind))


def _is_harmless_if_new(kind: type) -> bool:
    is_result = issubclass(kind, BaseException) or kind.__module__ == "torch.return_types"
    return kind in _HARMLESS_IF_NEW or is_result or kind.__name__.endswith("iterator")


def is_pure(function: Any) -> bool:
    """Tells whether a C function looks only at its arguments, and at those only as operators do."""
    return id(function) in _PURE


def must_be_called_in_sight(item: Any) -> bool:
    """Tells whether ``item`` is a function whose calls a proof has to see, together with their arguments.

    What such a function reads depends on its arguments, as with ``getattr`` or a cached function. So the function must
    not be handed to C code, which would call it unseen.
    """
    if type(item) not in C_FUNCTIONS or is_pure(item):
        return type(item) is CACHED_FUNCTION
    owner = getattr(item, "__objclass__", None) or type(item.__self__)
    is_torchs = (getattr(item, "__module__", None) or "").startswith("torch")
    is_getter = is_torchs and bool(_TORCHS_GETTER.match(item.__name__))
    return is_getter or item.__name__ in BY_NAME or item is vars or owner is contextvars.ContextVar


def is_bound_to_instance(owner: Any) -> bool:
    """Tells whether ``owner``, the ``__self__`` of a C function, makes that function a method."""
    is_namespace = type(owner) is types.ModuleType or type(owner).__name__.startswith(("PyCapsule", "pybind11_detail"))
    return owner is not None and not is_namespace
