import importlib

import pytest


@pytest.fixture
def poptorch():
    return importlib.import_module("poptorch")


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
