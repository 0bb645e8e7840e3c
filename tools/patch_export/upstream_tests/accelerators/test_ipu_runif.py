import sys
from unittest.mock import Mock

import pytest
from pytorch_lightning.accelerators.ipu import IPUAccelerator
from pytorch_lightning.utilities.testing import _runif_reasons


@pytest.mark.parametrize(
    ("poptorch", "available"),
    [
        (None, False),
        (Mock(ipuHardwareIsAvailable=lambda: False), False),
        (Mock(ipuHardwareIsAvailable=lambda: True), True),
    ],
)
def test_runif_follows_the_accelerator(monkeypatch, poptorch, available):
    monkeypatch.setitem(sys.modules, "poptorch", poptorch)
    assert IPUAccelerator.is_available() is available
    assert _runif_reasons(ipu=True) == ([] if available else ["IPU"], {"ipu": True})
    assert _runif_reasons() == ([], {})
