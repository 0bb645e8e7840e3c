"""A value that each step makes from the previous step's, through more steps of one call than Python can recurse."""

import pytest
import torch
from pytorch_lightning.strategies import IPUStrategy
from torch import nn

from tests_pytorch.helpers.ipu import Regressor, cpu_trainer, ipu_trainer, loader
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)

BATCHES = 400


class InAnAttribute(Regressor):
    average = 0

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.average = 0.99 * self.average + loss.detach()
        return loss


class ReadWithinTheCall(InAnAttribute):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == BATCHES - 10:
            self.read = self.average.item()

    def on_train_end(self):
        self.average = torch.tensor(self.read)


class InAHook(Regressor):
    average = 0

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.average = 0.99 * self.average + outputs["loss"]


class InABuffer(Regressor):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.average.mul_(0.99).add_(loss.detach())
        return loss


class InAnInstanceNorm(Regressor):
    def __init__(self):
        super().__init__()
        norm = nn.InstanceNorm1d(2, momentum=0.01, track_running_stats=True)
        self.net = nn.Sequential(nn.Linear(4, 6), nn.Unflatten(1, (2, 3)), norm, nn.Flatten(), nn.Linear(6, 2))

    @property
    def average(self):
        return self.net[2].running_mean


@pytest.mark.parametrize("make", [InAnAttribute, ReadWithinTheCall, InAHook, InABuffer, InAnInstanceNorm])
def test_a_running_average_over_a_long_call_is_the_cpus(make):
    expected, actual = make(), make()
    cpu_trainer(accumulate_grad_batches=4).fit(expected, loader(4 * BATCHES))
    ipu_trainer(devices=4, strategy=IPUStrategy(device_iterations=BATCHES // 4)).fit(actual, loader(4 * BATCHES))
    torch.testing.assert_close(actual.average, expected.average, rtol=1e-4, atol=1e-4)
