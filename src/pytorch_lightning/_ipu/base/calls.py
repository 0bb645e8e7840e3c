"""Reading and changing the arguments of a torch call."""

import inspect
from functools import lru_cache
from typing import Any, Callable, Dict, List, Tuple

from torch import Size, Tensor

from .private import schema_of

Arguments = Tuple[Any, ...]
Keywords = Dict[str, Any]

#: After a call of one of these, a tensor's memory can be changed without any operator.
SHARE_MEMORY_UNSEEN = {"__array__", "__dlpack__", "data_ptr", "numpy", "storage", "untyped_storage"}

_SCALARS = {bool, float, int, type(None)}


def function_name(func: Callable) -> str:
    """Returns the name of a torch function, or of the tensor attribute that it reads.

    A function that sets an attribute is named ``name=``.
    """
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        descriptor: Any = func.__self__  # type: ignore[attr-defined]
        attribute = getattr(descriptor, "fget", descriptor).__name__
        return attribute if name == "__get__" else f"{attribute}="
    return name.partition(".")[0]


def find(tree: Any, kind: Any) -> List[Any]:
    """Returns the instances of ``kind`` in nested lists, tuples and dictionaries, depth first."""
    if isinstance(tree, kind):
        return [tree]
    if isinstance(tree, (list, tuple, dict)):
        items = tree.values() if isinstance(tree, dict) else tree
        return [found for item in items for found in find(item, kind)]
    return []


def substitute(tree: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """Returns a copy of ``tree`` in which ``change`` has replaced each instance of ``kind``.

    The instances are visited in the order of :func:`find`.
    """
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) is tuple:  # as most are
        return tuple([each if type(each) in _SCALARS else substitute(each, kind, change) for each in tree])
    if isinstance(tree, (list, tuple)) and type(tree) is not Size:
        items = [substitute(item, kind, change) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_make") else type(tree)(items)
    if isinstance(tree, dict):
        return {key: substitute(item, kind, change) for key, item in tree.items()}
    return tree


def tensors_in(tree: Any) -> List[Tensor]:
    return find(tree, Tensor)


def map_tensors(tree: Any, change: Callable[[Tensor], Any]) -> Any:
    return substitute(tree, Tensor, change)


def written_by(op: Any, args: Arguments, kwargs: Keywords) -> List[Tensor]:
    """Returns the arguments that an ATen operator changes in place."""
    if not schema_of(op).is_mutable:
        return []
    declared = schema_of(op).arguments
    given = {**{each.name: argument for each, argument in zip(declared, args)}, **kwargs}
    return tensors_in([given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write])


@lru_cache(maxsize=None)
def _defaults(func: Callable) -> Keywords:
    return {name: each.default for name, each in inspect.signature(func).parameters.items()}


def bound(func: Callable, args: Arguments, kwargs: Keywords) -> Keywords:
    """Returns all arguments of a call of a Python function by name, with the defaults filled in."""
    defaults = _defaults(func)
    return {**defaults, **dict(zip(defaults, args)), **kwargs}
