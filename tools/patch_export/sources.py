"""Our files as they read in Lightning's tree, and which of them import which."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path, PurePosixPath
from typing import Dict, Iterable, Iterator, Set

from . import PACKAGE, TESTS

_CHECKOUT = Path(__file__).resolve().parents[2]
_FOLDERS = (
    (_CHECKOUT / "src/pytorch_lightning", PACKAGE),
    (_CHECKOUT / "tests/tests_pytorch", TESTS),
    (Path(__file__).parent / "upstream_tests", TESTS),
)
_STAND_INS = {f"{TESTS}/helpers/runif.py"}
_RELATIVE_IMPORT = re.compile(r"^(\s*from )(\.[\w.]*)(?= import )", re.MULTILINE)
# The series gives Lightning the extension points itself, so their backport stays out, with the lines that use it.
_BACKPORT_FILE = f"{PACKAGE}/_ipu/trainer/backports.py"
_BACKPORT = re.compile(r"^from \.backports import .*\n|^ *undo\.enter_context\(extension_points\(.*\n", re.MULTILINE)
_HEADER = """\
# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
#
# Unless required by applicable law or agreed to in writing, software
# distributed under the License is distributed on an "AS IS" BASIS,
# WITHOUT WARRANTIES OR CONDITIONS OF ANY KIND, either express or implied.
# See the License for the specific language governing permissions and
# limitations under the License.
"""


def collect() -> Dict[str, str]:
    """The text of each file, by its path upstream."""
    files = {}
    for folder, target in _FOLDERS:
        for file in sorted(folder.rglob("*.py")):
            path = f"{target}/{file.relative_to(folder).as_posix()}"
            if path not in _STAND_INS and path != _BACKPORT_FILE:
                files[path] = convert(path, file.read_text(encoding="utf-8"))
    return files


def convert(path: str, text: str) -> str:
    package = ".".join(PurePosixPath(path).parts[1:-1])
    text = _RELATIVE_IMPORT.sub(lambda match: match[1] + resolve_name(match[2], package), _BACKPORT.sub("", text))
    # In the sources, a quoted bare name is an entry in a list of packages, which holds both spellings.
    end = r"\b(?!\")" if path.startswith(PACKAGE) else r"\b"
    text = re.sub(rf"\bpytorch_lightning{end}", "lightning.pytorch", text)
    text = re.sub(rf"\blightning_fabric{end}", "lightning.fabric", text)
    return text and _HEADER + _without_context_manager_alias(text)


def _without_context_manager_alias(text: str) -> str:
    """Upstream's ruff settings reject ``typing.ContextManager``, and ruff has no fix for it."""
    match = re.search(r"^from typing import (\([^)]*|.*)\bContextManager\b", text, re.MULTILINE)
    if match is None:
        return text
    rest = re.sub(r"\bContextManager\b", "AbstractContextManager", text[match.end() :])
    return f"{text[: match.start()]}from contextlib import AbstractContextManager\n{match[0]}{rest}"


def imported_names(text: str) -> Iterator[str]:
    """``from a import b`` gives ``a.b``, whether ``b`` is a module or not."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def with_imports(paths: Iterable[str], files: Dict[str, str]) -> Set[str]:
    """These files, their packages' ``__init__`` files, and all among ``files`` that they import, however indirectly."""
    found: Set[str] = set()
    waiting = set(paths)
    while waiting:
        path = waiting.pop()
        found.add(path)
        own_name = ".".join(PurePosixPath(path).with_suffix("").parts[1:])
        for name in (own_name, *imported_names(files[path])):
            waiting |= set(_files_run_by(name)) & files.keys() - found
    return found


def _files_run_by(name: str) -> Iterator[str]:
    path = "src" if name.startswith("lightning.") else "tests"
    for part in name.split("."):
        path += f"/{part}"
        yield from (f"{path}.py", f"{path}/__init__.py")
