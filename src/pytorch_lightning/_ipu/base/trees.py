"""Nested batches and results: sequences, mappings, dataclasses, and objects that hold tensors."""

import copy
import dataclasses
import sys
from collections.abc import Mapping, MutableMapping
from enum import Enum
from typing import Any, Callable, Dict, Hashable, List, Optional, Tuple

from torch import Tensor
from torch.nn import Module

PRIMITIVES = (bool, int, float, complex, str, bytes, type(None), Enum)

_LEAVES = (Tensor, *PRIMITIVES)


def _registered_tensors(node: Any) -> List[Tensor]:
    """Returns the tensors of an object whose type has a parser from ``poptorch.registerCustomArgParser``."""
    poptorch = sys.modules.get("poptorch")
    return [] if poptorch is None else list(poptorch.flattenTensorStructure(node))


def branches(node: Any) -> Optional[Tuple[Hashable, List[Any]]]:
    """Returns the keys and the children of a container, or ``None`` for a leaf.

    A container whose children go by position has their number in place of the keys.
    """
    if type(node) is list or type(node) is tuple:  # by far the commonest, at every step
        return len(node), list(node)
    if isinstance(node, _LEAVES):
        return None
    if isinstance(node, (list, tuple)):
        return len(node), list(node)
    tensors = [] if isinstance(node, dict) else _registered_tensors(node)
    if tensors:
        return len(tensors), tensors
    if isinstance(node, Mapping):
        return tuple(node), list(node.values())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = tuple(field.name for field in dataclasses.fields(node) if hasattr(node, field.name))
        return names, [getattr(node, name) for name in names]
    attributes = {} if isinstance(node, (Module, type)) or callable(node) else getattr(node, "__dict__", {})
    if any(_holds_tensor(value) for value in attributes.values()):
        return tuple(attributes), list(attributes.values())
    return None


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, Tensor):
        return True
    if isinstance(value, dict):
        return any(map(_holds_tensor, value.values()))
    return isinstance(value, (list, tuple)) and any(map(_holds_tensor, value))


def rebuild(node: Any, keys: Any, children: List[Any]) -> Any:
    """Returns a container like ``node`` with other children. ``keys`` are those that :func:`branches` gave."""
    if isinstance(node, (list, tuple)):
        return type(node)(*children) if hasattr(node, "_fields") else type(node)(children)
    if type(node) is dict:
        return dict(zip(keys, children))
    if isinstance(keys, int):
        return sys.modules["poptorch"].reconstructTensorStructure(node, children)
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return type(node)(dict(zip(keys, children)))  # type: ignore[call-arg]
    duplicate = copy.copy(node)
    if isinstance(node, Mapping) and not isinstance(node, dict):  # a shallow copy may share the inner dictionary
        vars(duplicate).update({name: dict(item) for name, item in vars(node).items() if type(item) is dict})
    for key, child in zip(keys, children):
        if isinstance(duplicate, MutableMapping):
            duplicate[key] = child
        else:
            object.__setattr__(duplicate, key, child)  # past a frozen dataclass's guard
    return duplicate


def map_leaves(node: Any, change: Callable[[Any], Any]) -> Any:
    """Returns a copy of the tree in which ``change`` has replaced each leaf."""
    found = branches(node)
    if found is None:
        return change(node)
    keys, children = found
    return rebuild(node, keys, [map_leaves(child, change) for child in children])


def leaves_of(node: Any) -> List[Any]:
    found = branches(node)
    if found is None:
        return [node]
    _, children = found
    return [leaf for child in children for leaf in leaves_of(child)]


def tensors_of(node: Any) -> List[Tensor]:
    if type(node) in (list, tuple) and all(type(each) is Tensor for each in node):  # most batches
        return list(node)
    return [leaf for leaf in leaves_of(node) if isinstance(leaf, Tensor)]


def shapes_of(node: Any, path: str = "batch") -> Dict[str, Tuple[int, ...]]:
    """Returns the shape of each tensor, by the expression that leads to it, such as ``batch['x'][0]``."""
    if isinstance(node, Tensor):
        return {path: tuple(node.shape)}
    keys, children = branches(node) or ((), [])
    keys = range(keys) if isinstance(keys, int) else keys
    is_indexed = isinstance(node, (Mapping, list, tuple))
    shapes = {}
    for key, child in zip(keys, children):  # type: ignore[call-overload]
        shapes.update(shapes_of(child, f"{path}[{key!r}]" if is_indexed else f"{path}.{key}"))
    return shapes


def is_column(node: Any) -> bool:
    """Tells whether ``node`` is a non-empty list or tuple without tensors, such as a batch's file names."""
    is_sequence = type(node) in (list, tuple) and len(node) > 0
    return is_sequence and not any(isinstance(leaf, Tensor) for leaf in leaves_of(node))
