"""Each folder imports only those before it, and only the last knows of Lightning's loop."""

import ast
import re
import runpy
from importlib.util import resolve_name
from pathlib import Path

import pytest
import torch
from pytorch_lightning import _ipu
from pytorch_lightning._ipu.base import private
from pytorch_lightning._ipu.trainer import internals
from pytorch_lightning.utilities.exceptions import MisconfigurationException

ROOT = Path(_ipu.__file__).parent
FOLDERS = ["base", "batching", "tape", "replay", "lowering", "update", "device", "schedule", "trainer"]
PUBLIC_ALL_THE_SAME = {"_Popart", "_getframe", "_ipu", "_replace"}
FOR_ALL = {"utilities", "plugins"}
WITH_LIGHTNINGS_NAMES = ("internals.py", "backports.py")


def imported(file):
    """The folders of ours, and the parts of Lightning, that a file names."""
    package = ".".join([_ipu.__name__, *file.relative_to(ROOT).parts[:-1]])
    names = [
        f"{resolve_name('.' * node.level + (node.module or ''), package)}.{each.name}"
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom)
        for each in node.names
    ]
    return parts_of(_ipu.__name__, names), parts_of(_ipu.__name__.rpartition(".")[0], names) - {"_ipu"}


def parts_of(package, names):
    return {name[len(package) + 1 :].split(".")[0] for name in names if name.startswith(f"{package}.")}


def test_these_are_all_the_folders():
    assert {file.relative_to(ROOT).parts[0] for file in ROOT.glob("*/**/*.py")} == set(FOLDERS)


@pytest.mark.parametrize("folder", FOLDERS)
def test_imports_go_one_way(folder):
    seen = set()
    for file in (ROOT / folder).rglob("*.py"):
        ours, lightnings = imported(file)
        assert ours <= set(FOLDERS[: FOLDERS.index(folder) + 1]), file
        assert folder == "trainer" or lightnings <= FOR_ALL, file
        seen |= ours
    assert "base" in seen


def private_names(file):
    """Those that it imports, or takes from another object than ``self``."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self":
            names = [node.attr]
        elif isinstance(node, ast.ImportFrom):
            names = [*(node.module or "").split("."), *(each.name for each in node.names)]
        else:
            continue
        yield from (name for name in names if re.fullmatch(r"_[a-zA-Z]\w*", name) and name not in PUBLIC_ALL_THE_SAME)


def test_the_private_names_of_others_are_only_in_the_files_for_them():
    files = [file for file in ROOT.rglob("*.py") if file.name not in ("private.py", *WITH_LIGHTNINGS_NAMES)]
    source = "".join(file.read_text() for file in files)
    ours = set(re.findall(r"(?:def |self\.)(_\w+)", source))
    assert {(file.name, name) for file in files for name in private_names(file) if name not in ours} == set()


def test_the_start_up_check_covers_all_of_lightnings():
    tables = repr([value for name, value in vars(internals).items() if name.startswith("_NEEDED")])
    used = set()
    for file in ROOT.glob("trainer/*.py"):
        if file.name in WITH_LIGHTNINGS_NAMES:
            used |= {*private_names(file), *re.findall(r'private\("[\w.]+", "(_\w+)"', file.read_text())}
    assert len(used) > 20
    assert used - set(re.findall(r"\w+", tables)) == set()


def test_a_name_that_torch_lacks_is_named_at_the_start(monkeypatch):
    monkeypatch.delattr(torch.overrides, "_pop_mode")
    monkeypatch.setattr(private, "MISSING", runpy.run_path(private.__file__)["MISSING"])
    with pytest.raises(MisconfigurationException, match="torch .* lacks torch.overrides._pop_mode"):
        internals.require_names()
