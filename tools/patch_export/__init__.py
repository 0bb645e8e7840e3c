"""The parts of ``export_patches.py``. Paths are strings with slashes, relative to the root of Lightning's clone."""

PACKAGE = "src/lightning/pytorch"
TESTS = "tests/tests_pytorch"


class ExportError(Exception):
    """A failure that the user can mend."""
