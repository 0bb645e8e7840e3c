"""No program gets past the proof: each gives the CPU's result, whether its step or only its model may be skipped."""

import contextvars
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from pytorch_lightning._ipu.replay.guards import Guards
from pytorch_lightning.strategies import IPUStrategy

from tests_pytorch.helpers.breakers import PROGRAMS, Net
from tests_pytorch.helpers.ipu import cpu_trainer, ipu_trainer
from tests_pytorch.helpers.runif import RunIf

pytestmark = [RunIf(ipu=True), pytest.mark.filterwarnings("ignore")]
BATCHES = 12


class Pure(LightningModule):
    def __init__(self, use):
        super().__init__()
        self.net = Net(use)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02)


class Indexed(Pure):
    def training_step(self, batch, batch_idx):
        self.latest = batch_idx
        return F.cross_entropy(self.net(batch[0]), batch[1])


class Changing:
    """A loader that makes the change, where no hook tells of it."""

    def __init__(self, change, position):
        self._batches = [(torch.randn(4, 6), torch.randint(3, (4,))) for _ in range(BATCHES)]
        self._change, self._position = change, position

    def __len__(self):
        return BATCHES

    def __iter__(self):
        for position, batch in enumerate(self._batches):
            if position == self._position:
                self._change()
            yield batch


def outcome(name, kind, trainer):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    use, change, *probes = PROGRAMS[name]()
    module = kind(use)
    batches = Changing(lambda: change and change(module.net), 8 if name == "frozen_later" else 9)
    try:
        contextvars.copy_context().run(trainer.fit, module, batches)
    finally:
        for handle in module.net.handles:
            handle.remove()
    return module.state_dict(), [probe() for probe in probes], torch.rand(1).item()


def assert_like_the_cpu(name, kinds):
    weights, *effects = outcome(name, Pure, cpu_trainer(accumulate_grad_batches=4))
    for kind in kinds:
        trainer = ipu_trainer(accumulate_grad_batches=4, strategy=IPUStrategy(max_compiles=BATCHES))
        actual_weights, *actual_effects = outcome(name, kind, trainer)
        torch.testing.assert_close(actual_weights, weights, atol=2e-5, rtol=1e-4)
        assert actual_effects == effects


@pytest.fixture(autouse=True)
def _undo_changes_to_the_process(monkeypatch):
    monkeypatch.setenv("REPLAY_TEST_FACTOR", "1")
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        yield


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_the_cpus_result(name):
    assert_like_the_cpu(name, (Pure, Indexed))


@pytest.mark.parametrize("kind", [Pure, Indexed])
@pytest.mark.parametrize("name", ["computed_name", "nested_list", "layer_swapped"])
def test_without_its_guards_a_replay_would_be_wrong(name, kind, monkeypatch):
    monkeypatch.setattr(Guards, "first_broken", lambda self: None)
    with pytest.raises(AssertionError, match="not close"):
        assert_like_the_cpu(name, [kind])
