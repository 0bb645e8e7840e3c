import sys

import pytest
from pytorch_lightning.accelerators import IPUAccelerator

from tests_pytorch.helpers.mock_poptorch import mock_poptorch


@pytest.mark.parametrize(("ipus", "all_of_them"), [(16, 16), (6, 4), (1, 1)])
def test_device_counts(monkeypatch, ipus, all_of_them):
    monkeypatch.setitem(sys.modules, "poptorch", mock_poptorch(ipus))
    assert IPUAccelerator.is_available()
    assert IPUAccelerator.auto_device_count() == 1
    assert IPUAccelerator.parse_devices("-1") == all_of_them


def test_without_poptorch(monkeypatch):
    monkeypatch.setitem(sys.modules, "poptorch", None)
    assert not IPUAccelerator.is_available()
    assert IPUAccelerator().get_device_stats("cpu") == {}


def test_devices_are_a_number_of_replicas():
    assert IPUAccelerator.get_parallel_devices(IPUAccelerator.parse_devices(" 2")) == [0, 1]


@pytest.mark.parametrize("devices", [[], [0, 0], [-1], [0.0], "0,x", ",", -2, 1.5, True])
def test_other_devices_are_refused(devices):
    with pytest.raises(ValueError, match="it is the number of replicas"):
        IPUAccelerator.parse_devices(devices)
