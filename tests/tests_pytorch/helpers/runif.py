import pytest


def RunIf(*, ipu):
    """``ipu=True``: the test needs a PopTorch device. It gets the hardware if there is one, and else the emulator."""
    return pytest.mark.ipu if ipu else pytest.mark.skipif(False, reason="needs no device")
