"""Lightning takes seconds to import, so `hook_scenarios.py` makes many checks in each fresh interpreter."""

import ast
import importlib
import json
import sys
from pathlib import Path

import pytest

from tests_lightning_ipu import hook_scenarios
from tests_lightning_ipu.interpreters import CHECKOUT, run, write_files

PRINT_MODULES = "import json, sys; print(json.dumps(list(sys.modules)))"


@pytest.fixture
def python(tmp_path):
    return lambda code, *flags, **variables: run(sys.executable, *flags, "-c", code, cwd=tmp_path, **variables)


@pytest.mark.parametrize("scenario", hook_scenarios.SCENARIOS)
def test_in_a_fresh_interpreter(scenario, tmp_path):
    variables = {"PYTHONPATH": CHECKOUT / "tests", **hook_scenarios.SCENARIOS[scenario]}
    done = run(sys.executable, Path(hook_scenarios.__file__), scenario, cwd=tmp_path, **variables)
    assert done.stdout.splitlines()[-1] == f"{scenario} passed"


def test_start_up_imports_only_the_hook(python):
    code = f"import os, sys; sys.path.insert(0, {str(CHECKOUT / 'src')!r}); before = set(sys.modules)\n"
    code += "import lightning_ipu; print(*sorted(set(sys.modules) - before))"
    assert python(code, "-S").stdout.split() == ["lightning_ipu"]
    assert "lightning_ipu" in json.loads(python(PRINT_MODULES).stdout)


def test_a_real_poptorch_is_shadowed_only_on_request(python, tmp_path):
    sdk = write_files(tmp_path / "sdk", {"poptorch/__init__.py": ""})
    code = "import importlib.util; print(importlib.util.find_spec('poptorch').origin)"
    for value in ("", "0"):
        assert python(code, PYTHONPATH=sdk, POPTORCH_EMULATOR=value).stdout.startswith(str(sdk))
    assert "poptorch_emulator" in python(code, PYTHONPATH=sdk, POPTORCH_EMULATOR=1).stdout
    assert python(code, PYTHONPATH=sdk, POPTORCH_EMULATOR=1, LIGHTNING_IPU_DISABLE=1).stdout.startswith(str(sdk))


@pytest.mark.parametrize("version", ["1.9.5", "2.0.9", "2.2.5"])
def test_the_hook_stands_aside_for_an_older_lightning(python, tmp_path, version):
    files = {"__init__.py": f"__version__ = {version!r}", "strategies/__init__.py": "", "strategies/ipu.py": "OLD = 1"}
    write_files(tmp_path / "old/pytorch_lightning", files)
    done = python(f"from pytorch_lightning.strategies.ipu import OLD; {PRINT_MODULES}", PYTHONPATH=tmp_path / "old")
    assert "lightning_ipu.registration" not in json.loads(done.stdout)
    assert done.stderr == ""


def test_a_lightning_without_registries_still_imports(python, tmp_path):
    write_files(tmp_path / "new", {"pytorch_lightning/__init__.py": "__version__ = '3.0.0rc1'"})
    done = python("import pytorch_lightning", PYTHONPATH=tmp_path / "new")
    assert done.stderr.count("could not add IPU support to pytorch_lightning") == 1
    assert "LIGHTNING_IPU_DISABLE=1" in done.stderr


def absolute_imports(package):
    names = set()
    for file in (CHECKOUT / "src" / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module)
    return {name.partition(".")[0] for name in names}


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        # The overlay reaches Lightning by relative imports only, which is how it serves both package names.
        ("pytorch_lightning", {"poptorch_emulator"}),
        ("poptorch_emulator", {"lightning_utilities"}),
    ],
)
def test_imports_point_one_way(package, forbidden):
    imported = absolute_imports(package)
    assert "torch" in imported
    assert not imported & {"lightning_ipu", "pytorch_lightning", "lightning", "lightning_fabric", *forbidden}


@pytest.mark.parametrize(("trainer", "fabric"), [("pytorch_lightning", "lightning_fabric"), ("lightning", "lightning")])
def test_fabric_says_that_only_the_trainer_is_supported(trainer, fabric):
    importlib.import_module(trainer)
    with pytest.raises(ValueError, match="only the Trainer runs on IPUs"):
        importlib.import_module(fabric).Fabric(accelerator="ipu")
    assert type(importlib.import_module(fabric).Fabric(accelerator="cpu").accelerator).__name__ == "CPUAccelerator"
