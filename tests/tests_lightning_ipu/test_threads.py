import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.utils.data import DataLoader

from tests_pytorch.helpers.ipu import Validated, adam, assert_same_weights, cpu_trainer, ipu_trainer, loader


@pytest.mark.emulator  # PopTorch has one dispatcher for the process, and has been seen to crash on this
def test_trainers_in_two_threads_equal_the_cpu():
    expected, plain_init, interval = Validated(adam), DataLoader.__init__, sys.getswitchinterval()
    models = [copy.deepcopy(expected) for _ in range(4)]
    cpu_trainer(max_epochs=3).fit(expected, loader(8), loader(6))

    def fit(model):
        ipu_trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(model, loader(8), loader(6))

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(fit, models))
    finally:
        sys.setswitchinterval(interval)
    for model in models:
        assert_same_weights(model, expected)
    assert DataLoader.__init__ is plain_init
