import pytest


def RunIf(*, ipu):
    """``ipu=True``: the test needs a PopTorch device. It gets the hardware if there is one, and else the emulator."""
    assert ipu, "a test that needs no device needs no marker"
    return pytest.mark.ipu
