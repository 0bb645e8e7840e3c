"""The manual's page and example for Hugging Face."""

import re
import runpy

import pytest

from tests_lightning_ipu.interpreters import CHECKOUT
from tests_lightning_ipu.test_docs import NEEDS_LIBRARIES, python_blocks


def test_the_example_learns_with_few_compiles(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["bert.py"])
    runpy.run_path(str(CHECKOUT / "examples/bert.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert int(re.search(r"Training compiles: (\d+)", output)[1]) <= 3
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1]) > 95


@pytest.mark.quick
def test_the_pages_code_runs():
    names = {}
    for block in python_blocks(NEEDS_LIBRARIES):
        exec(compile(block, NEEDS_LIBRARIES, "exec"), names)
    assert names["trainer"].global_step == 4
