import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_seed_and_free_ipus():
    from tests_emulator.helpers import executors  # pytest reads this file before `import poptorch` works

    torch.manual_seed(0)
    yield
    while executors:
        executors.pop().destroy()
