import importlib.util
import linecache
import os
import re
from functools import partial
from pathlib import Path

import pytest

import lightning_ipu
import poptorch_emulator

CHECKOUT = Path(__file__).resolve().parents[1]


def _has_hardware():
    if os.environ.get("POPTORCH_EMULATOR") == "1" or importlib.util.find_spec("poptorch") is None:
        return False
    import poptorch

    return poptorch.ipuHardwareIsAvailable()


def pytest_addoption(parser):
    parser.addoption("--require-ipu", action="store_true", help="fail unless the tests run on real IPUs")
    parser.addoption("--signals", type=int, default=10, help="how many fits get a signal at a random moment")
    parser.addoption("--passes", type=int, default=1, help="how often each line of a hand-over is interrupted")
    parser.addoption("--modules", type=int, default=16, help="how many modules are drawn from many features")
    parser.addoption("--all-operators", action="store_true", help="try all of torch's operator database, not a sample")


def pytest_configure(config):
    if CHECKOUT not in Path(lightning_ipu.__file__).resolve().parents:
        raise pytest.UsageError(f"{lightning_ipu.__file__} is not in this checkout. Run `pip install -e .` first.")
    config.on_hardware = _has_hardware()
    if config.getoption("--require-ipu") and not config.on_hardware:
        raise pytest.UsageError("--require-ipu: no IPU was found. Enable the Poplar SDK and unset POPTORCH_EMULATOR.")
    if not config.on_hardware:
        poptorch_emulator.install()


def pytest_collection_modifyitems(config, items):
    if config.on_hardware:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("emulator")])
        items[:] = [item for item in items if not item.get_closest_marker("emulator")]


def pytest_report_header(config):
    return "PopTorch device: " + ("IPU hardware" if config.on_hardware else "the emulator, on the CPU (not an IPU)")


def pytest_make_parametrize_id(val):
    """In place of `<lambda>3` and `flags0`: what the function does, or the value itself."""
    if getattr(val, "__name__", "") == "<lambda>":
        text = linecache.getline(val.__code__.co_filename, val.__code__.co_firstlineno)
        text = text.partition("lambda")[2].partition(":")[2]
    elif isinstance(val, partial):
        text = f"{getattr(val.func, '__name__', '')}{val.args or ''}{val.keywords or ''}"
    elif isinstance(val, (dict, list, tuple)):
        text = repr(val)
    else:
        return None
    text = re.sub(r" at 0x\w+|[<>'\"]", "", text)  # all workers must arrive at the same
    return " ".join(text.split()).rstrip(",")[:60]
