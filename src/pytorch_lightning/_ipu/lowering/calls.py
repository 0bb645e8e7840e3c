"""Reading and changing the arguments of a torch call."""

import inspect
from typing import Any, Callable, Dict, List, Tuple

from torch import Tensor

Arguments = Tuple[Any, ...]
Keywords = Dict[str, Any]

_IN_PLACE_OPERATORS = {
    "__iadd__", "__iand__", "__idiv__", "__ifloordiv__", "__ilshift__", "__imod__", "__imul__", "__ior__", "__ipow__",
    "__irshift__", "__isub__", "__itruediv__", "__ixor__", "__setitem__",
}  # fmt: skip


def function_name(func: Callable) -> str:
    """The name of a torch function, or of the tensor attribute that it reads."""
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" else name.partition(".")[0]  # type: ignore[attr-defined]


def is_in_place(name: str, kwargs: Keywords) -> bool:
    """Whether the call changes its first argument."""
    return name in _IN_PLACE_OPERATORS or (name[-1:] == "_" and name[-2:] != "__") or bool(kwargs.get("inplace"))


def tensors_in(tree: Any) -> List[Tensor]:
    if isinstance(tree, (list, tuple, dict)):
        return [tensor for item in (tree.values() if isinstance(tree, dict) else tree) for tensor in tensors_in(item)]
    return [tree] if isinstance(tree, Tensor) else []


def map_tensors(tree: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(tree, Tensor):
        return change(tree)
    if isinstance(tree, (list, tuple)) and tensors_in(tree):
        items = [map_tensors(item, change) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") and hasattr(tree, "_make") else type(tree)(items)
    return {key: map_tensors(item, change) for key, item in tree.items()} if type(tree) is dict else tree


def bound(func: Callable, args: Arguments, kwargs: Keywords) -> Keywords:
    """All arguments of a Python function, by name."""
    given = inspect.signature(func).bind(*args, **kwargs)
    given.apply_defaults()
    return dict(given.arguments)
