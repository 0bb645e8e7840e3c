"""Reads PopTorch's options files. PopTorch runs each line as Python, so only plain calls of setters get that far."""

import ast
import os
import re
from pathlib import Path
from typing import Any

from .imports import import_poptorch

#: What a line may take from ``poptorch``: its enumerations, the classes that setters take, and two types.
_OF_POPTORCH = re.compile(
    r"poptorch\.(torch\.(half|float|float16|float32)$|(enums\.|options\.)?"
    r"(AutoStage|Liveness|Phase|Stage|SyncPattern|[A-Z]\w+(Behavior|Execution|Mode|Settings|Strategy|Type))\b)"
)
_PUBLIC_NAME = re.compile(r"(?!loadFromFile$|from_json$)([A-Za-z]\w*|_Popart)")
_PLAIN = (
    ast.Attribute, ast.Call, ast.Constant, ast.Dict, ast.Expression, ast.keyword, ast.List, ast.Load, ast.Name, ast.Set,
    ast.Tuple, ast.UnaryOp, ast.USub,
)  # fmt: skip


def loaded(given: Any) -> Any:
    """Returns the options in the file if ``given`` is a path, and else ``given``."""
    if not isinstance(given, (str, os.PathLike)):
        return given
    path = Path(given)
    if not path.is_file():
        raise FileNotFoundError(f"There is no options file {str(path)!r}. Give its path, or a `poptorch.Options`.")
    for number, line in enumerate(map(str.strip, path.read_text(encoding="utf-8").split("\n")), start=1):
        if line and not line.startswith("#") and not _is_setter_call(f"options.{line}"):
            raise ValueError(
                f"Line {number} of {path} is {line!r}. Each line must be one call of a setter of `poptorch.Options`"
                " with plain values, such as `deviceIterations(4)`."
            )
    return import_poptorch().Options().loadFromFile(str(path))


def _is_setter_call(text: str) -> bool:
    """Tells whether the text is one call that uses only plain values, the options and PopTorch's enumerations."""
    try:
        tree = ast.parse(text, mode="eval")
    except (SyntaxError, ValueError):
        return False
    nodes = list(ast.walk(tree))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    inner = {node.value for node in attributes}
    paths = [_path_of(node) for node in nodes if isinstance(node, (ast.Attribute, ast.Name)) and node not in inner]
    return (
        isinstance(tree.body, ast.Call)
        and all(isinstance(node, _PLAIN) for node in nodes)
        and all(_PUBLIC_NAME.fullmatch(node.attr) for node in attributes)
        and all(path.startswith("options.") or _OF_POPTORCH.match(path) for path in paths)
    )


def _path_of(node: ast.AST) -> str:
    """Returns the dotted names, without the calls in between."""
    if isinstance(node, ast.Attribute):
        return f"{_path_of(node.value)}.{node.attr}"
    if isinstance(node, ast.Call):
        return _path_of(node.func)
    return node.id if isinstance(node, ast.Name) else ""
