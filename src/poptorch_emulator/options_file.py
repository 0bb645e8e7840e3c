"""Reads options from text. PopTorch executes an options file; here it is parsed, and can only call setters."""

import ast
import json
import os
from difflib import get_close_matches
from functools import reduce
from inspect import ismethod
from types import SimpleNamespace
from typing import Any, Iterator, List, Optional, Tuple, Union

import torch

from . import enums, execution
from .errors import ConfigFileError
from .option_groups import TensorLocationSettings
from .option_set import Freezable

_ENUMS = {name: getattr(enums, name) for name in enums.__all__}
_CONSTRUCTORS = {
    kind.__name__: kind
    for kind in (
        TensorLocationSettings,
        execution.Stage,
        execution.Phase,
        execution.PipelinedExecution,
        execution.ShardedExecution,
        execution.SerialPhasedExecution,
        execution.ParallelPhasedExecution,
    )
}
_SETTABLE = (Freezable, execution.Stage, execution.Phase, execution._IExecutionStrategy)
_NOT_SETTERS = ("loadFromFile", "from_json", "onStartTracing", "onEndTracing")
_TORCH = SimpleNamespace(**{name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)})
_POPTORCH = SimpleNamespace(
    **_ENUMS, **_CONSTRUCTORS, enums=SimpleNamespace(**_ENUMS), options=SimpleNamespace(**_CONSTRUCTORS), torch=_TORCH
)
_COLLECTIONS = {ast.List: list, ast.Tuple: tuple, ast.Set: set}
_MOST_CHARACTERS, _LONGEST_LINE, _DEEPEST = 1_000_000, 10_000, 100


def apply_json(options: Freezable, text: str) -> None:
    try:
        settings = json.loads(text)
    except RecursionError:
        raise ValueError("The options' JSON is nested too deeply. Map each setter to its arguments.") from None
    for path, value in settings.items():
        setter = reduce(_member, path.split("."), options)
        # As in PopTorch, enum names inside a list of arguments stay strings.
        _call(setter, path, value if isinstance(value, list) else [_as_enum_if_named(value)], {})


def _as_enum_if_named(value: Any) -> Any:
    kind, _, member = str(value).partition(".")
    return _ENUMS[kind].__members__.get(member, value) if kind in _ENUMS else value


def apply_file(options: Freezable, path: Union[str, "os.PathLike[str]"]) -> None:
    options.checkIsFrozen()
    name = os.path.basename(path)
    # Every line is parsed first, so that a syntax error leaves the options as they were.
    statements = [(number, line, _parse(line, number, name)) for number, line in _read_lines(path)]
    for number, line, statement in statements:
        try:
            _interpret(statement, options)
        except (AssertionError, AttributeError, IndexError, TypeError, ValueError, ZeroDivisionError) as error:
            raise _located(error, str(error), line, number, name) from error


def _read_lines(path: Union[str, "os.PathLike[str]"]) -> Iterator[Tuple[int, str]]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise ConfigFileError(f"{os.path.basename(path)} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    if len(text) > _MOST_CHARACTERS:
        raise ConfigFileError(
            f"{os.path.basename(path)} is longer than the limit of {_MOST_CHARACTERS} characters. Pass a file with one"
            " setter call on each line."
        )
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if line and not line.startswith("#"):
            yield number, f"options.{line}"


def _parse(line: str, number: int, name: str) -> ast.Call:
    try:
        statements = _shallow_tree(line).body
        call = statements[0].value if len(statements) == 1 and isinstance(statements[0], ast.Expr) else None
        if not isinstance(call, ast.Call):
            raise SyntaxError("each line must be one setter call, such as deviceIterations(4)")
    except (SyntaxError, ValueError) as error:
        raise _located(error, error.args[0], line, number, name) from None
    return call


def _shallow_tree(line: str) -> ast.Module:
    if len(line) > _LONGEST_LINE:
        raise SyntaxError(f"the line is longer than the limit of {_LONGEST_LINE} characters. Split it into several")
    too_deep = SyntaxError(f"the line is nested beyond the limit of {_DEEPEST} levels. Write one setter call a line")
    try:
        tree = ast.parse(line)
    except (MemoryError, RecursionError):  # how Python's parser reports its own limits
        raise too_deep from None
    level: List[ast.AST] = [tree]
    for _ in range(_DEEPEST):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise too_deep
    return tree


def _located(error: Exception, cause: str, line: str, number: int, name: str) -> ConfigFileError:
    return ConfigFileError(f"{type(error).__name__} at line {number} of {name}: {cause}\n> {line[:200]}")


def _interpret(node: Optional[ast.AST], options: Freezable) -> Any:
    if isinstance(node, ast.Name):
        roots = {"options": options, "poptorch": _POPTORCH, "torch": _TORCH}
        if node.id not in roots:
            raise ValueError(f"the name {node.id!r} is unknown. Quote a string; start an enum or class with poptorch.")
        return roots[node.id]
    if isinstance(node, ast.Attribute):
        return _member(_interpret(node.value, options), node.attr)
    if isinstance(node, ast.Call) and all(keyword.arg for keyword in node.keywords):
        return _call(
            _interpret(node.func, options),
            getattr(node.func, "attr", "this"),
            [_interpret(argument, options) for argument in node.args],
            {keyword.arg: _interpret(keyword.value, options) for keyword in node.keywords},
        )
    if isinstance(node, (ast.List, ast.Tuple, ast.Set)):
        return _COLLECTIONS[type(node)](_interpret(item, options) for item in node.elts)
    if isinstance(node, ast.Dict):
        return {_interpret(key, options): _interpret(value, options) for key, value in zip(node.keys, node.values)}
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_interpret(node.operand, options)
    raise ValueError("the file is not executed, so it cannot compute. Write each value as a literal, enum or dtype.")


def _member(owner: Any, name: str) -> Any:
    if isinstance(owner, SimpleNamespace):
        members = vars(owner)
    elif owner in _ENUMS.values():
        members = owner.__members__
    elif isinstance(owner, _SETTABLE):
        members = {name: getattr(owner, name) for name in dir(type(owner)) if _is_setter_or_group(name)}
    else:
        raise AttributeError(f"{name!r} cannot follow {owner!r}. Start a new line for it.")
    if name not in members:
        close = get_close_matches(name, members, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else "Only setters, option classes, enums and dtypes can be used."
        raise AttributeError(f"{name!r} is unknown here. {hint}")
    return members[name]


def _is_setter_or_group(name: str) -> bool:
    return name == "_Popart" or not (name.startswith("_") or name in _NOT_SETTERS)


def _call(function: Any, name: str, args: List[Any], kwargs: Any) -> Any:
    if not (ismethod(function) or function in _CONSTRUCTORS.values()):
        raise TypeError(f"{name!r} is neither a setter nor an option class, so it cannot be called.")
    return function(*args, **kwargs)
