"""Reading and changing the arguments of a torch call."""

import inspect
from typing import Any, Callable, Dict, List, Tuple

from torch import Size, Tensor

Arguments = Tuple[Any, ...]
Keywords = Dict[str, Any]


def function_name(func: Callable) -> str:
    """The name of a torch function, or of the tensor attribute that it reads. Setting one is ``name=``."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        descriptor: Any = func.__self__  # type: ignore[attr-defined]
        attribute = getattr(descriptor, "fget", descriptor).__name__
        return attribute if name == "__get__" else f"{attribute}="
    return name.partition(".")[0]


def find(tree: Any, kind: Any) -> List[Any]:
    """The items of this kind in nested arguments or results."""
    if isinstance(tree, kind):
        return [tree]
    if isinstance(tree, (list, tuple, dict)):
        return [found for item in (tree.values() if isinstance(tree, dict) else tree) for found in find(item, kind)]
    return []


def substitute(tree: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """Visits the items in the order of :func:`find`."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, (list, tuple)) and type(tree) is not Size:
        items = [substitute(item, kind, change) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_make") else type(tree)(items)
    return {key: substitute(item, kind, change) for key, item in tree.items()} if isinstance(tree, dict) else tree


def tensors_in(tree: Any) -> List[Tensor]:
    return find(tree, Tensor)


def map_tensors(tree: Any, change: Callable[[Tensor], Any]) -> Any:
    return substitute(tree, Tensor, change)


def written_by(op: Any, args: Arguments, kwargs: Keywords) -> List[Tensor]:
    """The arguments that an ATen operator changes in place."""
    if not op._schema.is_mutable:
        return []
    declared = op._schema.arguments
    given = {**{each.name: argument for each, argument in zip(declared, args)}, **kwargs}
    return tensors_in([given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write])


def bound(func: Callable, args: Arguments, kwargs: Keywords) -> Keywords:
    """All arguments of a Python function, by name."""
    given = inspect.signature(func).bind(*args, **kwargs)
    given.apply_defaults()
    return dict(given.arguments)
