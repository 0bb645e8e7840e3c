"""Nested batches and results: sequences, mappings, dataclasses, and objects that hold tensors."""

import copy
import dataclasses
import sys
from collections.abc import Mapping, MutableMapping
from enum import Enum
from typing import Any, Callable, Hashable, Iterable, List, Optional, Tuple

from torch import Tensor
from torch.nn import Module

PRIMITIVES = (bool, int, float, complex, str, bytes, type(None), Enum)


class PerMicroBatch(tuple):
    """A part of a batch whose micro-batches cannot be concatenated: one item for each of them."""


class Leaf:
    """Never looked into."""


_LEAVES = (Tensor, PerMicroBatch, Leaf, *PRIMITIVES)


def _registered_tensors(node: Any) -> List[Tensor]:
    """The tensors of a type that has a parser from ``poptorch.registerCustomArgParser``."""
    poptorch = sys.modules.get("poptorch")
    return [] if poptorch is None else list(poptorch.flattenTensorStructure(node))


def branches(node: Any) -> Optional[Tuple[Hashable, List[Any]]]:
    """The keys and the children of a container, or ``None`` for a leaf."""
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
    if isinstance(value, (Tensor, PerMicroBatch)):
        return True
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return any(map(_holds_tensor, items))


def rebuild(node: Any, keys: Any, children: List[Any]) -> Any:
    """A container like ``node``, with other children."""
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
    found = branches(node)
    if found is None:
        return change(node)
    return rebuild(node, found[0], [map_leaves(child, change) for child in found[1]])


def flatten(node: Any, leaves: List[Any]) -> Any:
    """Appends the leaves, and returns a value that is equal for trees of the same shape."""
    found = branches(node)
    if found is None:
        leaves.append(node)
        return None
    return type(node), found[0], *[flatten(child, leaves) for child in found[1]]


def leaves_of(node: Any) -> List[Any]:
    leaves: List[Any] = []
    flatten(node, leaves)
    return leaves


def unflatten(template: Any, leaves: Iterable[Any]) -> Any:
    supply = iter(leaves)
    return map_leaves(template, lambda _: next(supply))


def zip_children(nodes: List[Any]) -> Optional[Tuple[Hashable, List[List[Any]]]]:
    """If all nodes are containers of one shape: their keys, and for each key the nodes' children."""
    found = [branches(node) for node in nodes]
    first = found[0]
    if first is None or any(each is None or each[0] != first[0] for each in found):
        return None
    return first[0], [list(children) for children in zip(*(each[1] for each in found if each is not None))]


def is_column(node: Any) -> bool:
    """A sequence of values that are no tensors, such as a batch's file names."""
    is_sequence = type(node) in (list, tuple) and len(node) > 0
    return is_sequence and not any(isinstance(leaf, (Tensor, PerMicroBatch)) for leaf in leaves_of(node))
