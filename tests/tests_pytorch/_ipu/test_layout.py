"""Each folder imports only those before it, and only the last knows of Lightning's loop."""

import ast
from pathlib import Path

import pytest
from pytorch_lightning import _ipu

ROOT = Path(_ipu.__file__).parent
FOLDERS = ["base", "batching", "tape", "lowering", "update", "runtime", "trainer"]
FOR_ALL = {"utilities", "plugins"}


def imported(file):
    """The folders of ours, and the parts of Lightning, that a file names."""
    found = {2: set(), 3: set()}
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level in found:
            found[node.level].update([node.module.split(".")[0]] if node.module else (each.name for each in node.names))
    return found[2], found[3]


def test_these_are_all_the_folders():
    assert {file.parent.name for file in ROOT.glob("*/*.py")} == set(FOLDERS)


@pytest.mark.parametrize("folder", FOLDERS)
def test_imports_go_one_way(folder):
    for file in (ROOT / folder).glob("*.py"):
        ours, lightnings = imported(file)
        assert ours <= set(FOLDERS[: FOLDERS.index(folder)]), file
        assert folder == "trainer" or lightnings <= FOR_ALL, file
