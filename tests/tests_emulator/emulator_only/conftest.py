from pathlib import Path

import pytest


@pytest.hookimpl(tryfirst=True)  # before any hook that selects by marker
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:  # the hook gets the whole run's items
            item.add_marker(pytest.mark.emulator)
