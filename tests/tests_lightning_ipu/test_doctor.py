import sys
import types

import pytest

from lightning_ipu import doctor
from lightning_ipu.__main__ import main
from tests_lightning_ipu.interpreters import CHECKOUT, Environment, run, write_files


def sdk(ipus):
    module = types.ModuleType("poptorch")
    vars(module).update(__version__="3.4.0", __file__="/sdk/poptorch", ipuHardwareIsAvailable=lambda n=1: n <= ipus)
    return module


def problems_in(output):
    """Each problem's line, joined with the remedy that must follow it."""
    lines = [" ".join(line.split()) for line in output.splitlines()]
    problems = [f"{line} {after}" for line, after in zip(lines, lines[1:]) if line.startswith("PROBLEM")]
    assert all(" Remedy " in problem for problem in problems)
    assert lines[-1] == f"Problems found: {len(problems)}"
    return problems


@pytest.fixture
def only_problem(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "poptorch", sdk(ipus=4))

    def examine():
        assert main(["doctor"]) == 1
        (problem,) = problems_in(capsys.readouterr().out)
        return problem

    return examine


def test_a_healthy_emulator(tmp_path):
    import pytorch_lightning
    import torch

    command = (sys.executable, "-m", "lightning_ipu", "doctor")
    output = run(*command, cwd=tmp_path, POPTORCH_EMULATOR=1, POPTORCH_EMULATOR_IPUS=8).stdout
    assert problems_in(output) == []
    for text in (torch.__version__, pytorch_lightning.__version__, "active at start-up", "the emulator", "8 emulated"):
        assert text in output


def test_healthy_hardware(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "poptorch", sdk(ipus=16))
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert "3.4.0, from /sdk/poptorch" in output
    assert "16 real" in output


def test_nothing_imports_and_the_hook_is_not_installed(tmp_path):
    broken = {
        "torch.py": "raise OSError('libtorch.so is missing')",
        "pytorch_lightning/__init__.py": "raise ModuleNotFoundError('no pkg_resources', name='pkg_resources')",
        "lightning/__init__.py": "import torch",
        "poptorch.py": "assert False, 'needs torch 2.0.1'",
    }
    path = f"{write_files(tmp_path / 'broken', broken)}:{CHECKOUT / 'src'}"
    python = Environment(tmp_path / "environment").python
    done = run(python, "-m", "lightning_ipu", "doctor", cwd=tmp_path, check=False, PYTHONPATH=path)
    assert (done.returncode, done.stderr) == (1, "")
    hook, torch, pytorch_lightning, lightning, poptorch = problems_in(done.stdout)
    assert "not active at start-up" in hook
    assert "`import lightning_ipu`" in hook
    assert "libtorch.so is missing" in torch
    assert "setuptools<81" in pytorch_lightning
    assert "reinstall lightning" in lightning
    assert all(text in poptorch for text in ("needs torch 2.0.1", "Poplar SDK", "POPTORCH_EMULATOR=1"))


def test_the_hook_is_turned_off(only_problem, monkeypatch):
    monkeypatch.setenv("LIGHTNING_IPU_DISABLE", "1")
    monkeypatch.setattr(doctor, "is_active", lambda: False)
    assert "Unset LIGHTNING_IPU_DISABLE" in only_problem()


def test_no_poptorch(only_problem, monkeypatch):
    monkeypatch.setitem(sys.modules, "poptorch", None)
    assert "POPTORCH_EMULATOR=1" in only_problem()


def test_no_ipus(only_problem, monkeypatch):
    monkeypatch.setitem(sys.modules, "poptorch", sdk(ipus=0))
    assert "IPUs none found Remedy See with `gc-monitor`" in only_problem()


def test_a_bad_size_for_the_emulator(only_problem, monkeypatch):
    from poptorch_emulator import api

    monkeypatch.setitem(sys.modules, "poptorch", api)
    monkeypatch.setenv("POPTORCH_EMULATOR_IPUS", "many")
    problem = only_problem()
    assert "'many'" in problem
    assert "Remedy Set POPTORCH_EMULATOR_IPUS" in problem


def test_an_old_lightning(only_problem, monkeypatch):
    monkeypatch.setattr("pytorch_lightning.__version__", "2.2.5")
    assert "2.2.5 is too old" in only_problem()


def test_only_our_files_are_left_of_lightning(only_problem, monkeypatch):
    monkeypatch.delattr("pytorch_lightning.__version__")
    assert "not installed Remedy Run `pip install 'pytorch-lightning" in only_problem()


def test_a_missing_private_name(only_problem, monkeypatch):
    monkeypatch.delattr("pytorch_lightning.tuner.lr_finder._LRCallback")
    assert "lacks tuner.lr_finder._LRCallback" in only_problem()


def test_the_command_is_required(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "doctor" in capsys.readouterr().err
