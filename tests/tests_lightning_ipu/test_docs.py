"""Runs the manual's code and the examples."""

import gc
import os
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
from pytorch_lightning._ipu.base import patching

from tests_pytorch.helpers.ipu import Hooks, Validated, ipu_trainer, loader

pytestmark = pytest.mark.emulator
CHECKOUT = Path(__file__).parents[2]
PAGES = {page.name: page for page in (CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md")))}
NEEDS_LIBRARIES = "hugging-face.md"  # the libraries' suite runs it


def python_blocks(name):
    return re.findall(r"^```python\n(.*?)^```", PAGES[name].read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("name", [name for name in PAGES if python_blocks(name) and name != NEEDS_LIBRARIES])
def test_the_pages_code_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"model": Validated(), "train_loader": loader(64), "val_loader": loader(10)}
    for block in python_blocks(name):
        exec(compile(block, name, "exec"), names)


@pytest.mark.parametrize("name", PAGES)
def test_the_pages_links_lead_somewhere(name):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", PAGES[name].read_text(encoding="utf-8"))
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []


def run_example(name, *arguments, cwd):
    command = [sys.executable, CHECKOUT / "examples" / name]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    return subprocess.run([*command, *arguments], cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)


def output_of(name, *arguments, cwd):
    result = run_example(name, *arguments, cwd=cwd)
    assert result.returncode == 0, result.stderr
    assert "UnsupportedOperatorWarning" not in result.stderr
    assert "DiffersFromTorchWarning" not in result.stderr
    return result.stdout


def test_the_digits_example_learns(tmp_path):
    output = output_of("digits.py", cwd=tmp_path)
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1]) > 95
    assert Path(tmp_path, re.search(r"Checkpoint: (.*)", output)[1]).is_file()


def test_the_gpt_example_learns_resumes_and_writes(tmp_path):
    output = output_of("gpt.py", "--steps", "24", cwd=tmp_path)
    perplexities = dict(re.findall(r"Step (\d+): validation perplexity ([\d.]+)", output))
    assert float(perplexities["24"]) < float(perplexities["12"]) < float(perplexities["4"])
    assert len(re.search(r"Sample: (.*)", output)[1]) == 216


@pytest.mark.parametrize("accelerator", ["cpu", "ipu"])
def test_the_gan_example_improves(accelerator, tmp_path):
    output = output_of("gan.py", "--max-steps", "20", "--accelerator", accelerator, cwd=tmp_path)
    before, after = re.search(r"([\d.]+) -> ([\d.]+)", output).groups()
    assert float(after) < float(before)


def test_the_table_of_patches_has_all_that_a_fit_wraps():
    found = set()

    def note(*_):
        owners = {id(each): each for each in gc.get_objects() if issubclass(type(each), (type, ModuleType))}
        names = {key: "poptorch" if each is sys.modules["poptorch"] else each.__name__ for key, each in owners.items()}
        found.update(f"{names[owner]}.{name}" for owner, name in patching._WRAPPED)

    ipu_trainer(callbacks=Hooks(on_train_end=note)).fit(Validated(), loader(4))
    table = PAGES["architecture.md"].read_text(encoding="utf-8").partition("## Patches")[2]
    listed = {name for row in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for name in re.findall("`(.*?)`", row)}
    # Once `torch.compile` has been imported, torch 2.0 gives each optimizer a copy of `zero_grad`.
    assert {name for name in found if name in listed or not name.endswith(".zero_grad")} == listed
