"""The lower bound of each IPU's memory, against sums worked out on paper."""

import re

import pytest
import torch
from pytorch_lightning._ipu.device import memory
from pytorch_lightning.strategies import IPUStrategy
from torch import nn
from torch.utils.data import DataLoader

from tests_pytorch.helpers.ipu import Regressor, adam, ipu_trainer, sgd
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


class Wide(Regressor):
    """Each layer has 1 MB of weights, and a batch is 0.2 MB at each."""

    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.net = nn.Sequential(nn.Linear(500, 500, bias=False), nn.Tanh(), nn.Linear(500, 500, bias=False))

    def training_step(self, batch, batch_idx):
        return self.net(batch).mean()


def table(caplog, model, **flags):
    with caplog.at_level("INFO"):
        ipu_trainer(**flags).fit(model, DataLoader(torch.ones(300, 500), 100))
    (text,) = [message for message in caplog.messages if "lower bound" in message]
    assert re.search("IPU +weights +gradients +optimizer +activations +total", text)
    return [list(map(float, row.split())) for row in text.splitlines()[2:]]


@pytest.mark.parametrize(
    ("optimizer", "flags", "expected"),
    [
        (sgd, {}, [2, 2, 0, 0.4, 4.4]),
        (adam, {}, [2, 2, 4, 0.4, 8.4]),
        (adam, {"precision": "16-true"}, [1, 1, 4, 0.2, 6.2]),
        (torch.optim.Adamax, {}, [2, 2, 4, 0.4, 8.4]),
    ],
    ids=["sgd", "adam", "float16", "whole step"],
)
def test_one_ipu(caplog, optimizer, flags, expected):
    assert table(caplog, Wide(optimizer), **flags) == [[0, *expected]]


def test_a_pipeline_with_its_state_off_the_chip(caplog, poptorch):
    model, options = Wide(adam), poptorch.Options()
    options.TensorLocations.setOptimizerLocation(poptorch.TensorLocationSettings().useOnChipStorage(False))
    poptorch.BeginBlock(model.net[2], ipu_id=1)
    rows = table(caplog, model, strategy=IPUStrategy(training_opts=options), accumulate_grad_batches=3)
    assert rows == [[0, 1, 1, 0, 0.2, 2.2], [1, 1, 1, 0, 0.2, 2.2]]


def test_a_bound_above_the_chip_says_what_helps(caplog, monkeypatch):
    monkeypatch.setattr(memory, "CHIP", 3 * 10**6)
    with pytest.warns(UserWarning, match="will not fit: IPU 0 needs at least 8 MB.*ipus_per.*float16.*smaller batch"):
        table(caplog, Wide(adam), strategy=IPUStrategy(ipus_per_replica=1))


def test_a_weight_that_travels_counts_with_its_gradient(caplog, poptorch):
    model = Wide(sgd)
    model.net[2].weight = model.net[0].weight
    poptorch.BeginBlock(model.net[2], ipu_id=1)
    assert table(caplog, model, accumulate_grad_batches=3)[1] == [1, 0, 0, 0, 2.2, 2.2]


def test_a_whole_step_keeps_gradients_and_state_with_their_weights(caplog):
    rows = table(caplog, Wide(torch.optim.Adamax), strategy=IPUStrategy(ipus_per_replica=2))
    assert rows == [[0, 1, 1, 2, 0.2, 4.2], [1, 1, 1, 2, 0.2, 4.2]]
