import importlib

import pytest
import torch


@pytest.fixture
def poptorch():
    return importlib.import_module("poptorch")


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _distributions_check_their_arguments():
    """That is torch's default, but the first use of ``torch.compile`` switches it off for the process."""
    torch.distributions.Distribution.set_default_validate_args(True)
