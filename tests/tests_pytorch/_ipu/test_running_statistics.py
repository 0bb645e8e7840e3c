"""With replicas, a batch norm's running statistics are replica 0's, or else the CPU's."""

import pytest
import torch
from pytorch_lightning.strategies import IPUStrategy
from torch import nn

from tests_pytorch.helpers.ipu import Regressor, cpu_trainer, fit_with_replicas, ipu_trainer, loader
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)

REPLICAS = 4


def data():
    return loader(128)


class Normalized(Regressor):
    """The norm comes first, so that its statistics follow from the batches alone."""

    def __init__(self, momentum=0.1):
        super().__init__()
        self.norm = nn.BatchNorm1d(4, momentum=momentum)
        self.net = nn.Sequential(self.norm, self.net)


def statistics(norm):
    return norm.running_mean, norm.running_var


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("whole_step", [False, True])
def test_a_moving_average_is_the_first_replicas(whole_step, accumulation):
    on_cpu, actual, first = Normalized(), Normalized(), nn.BatchNorm1d(4)
    for inputs, _ in list(data())[::REPLICAS]:
        first(inputs)
    cpu_trainer(accumulate_grad_batches=REPLICAS * accumulation).fit(on_cpu, data())
    strategy = IPUStrategy(whole_step=whole_step)
    ipu_trainer(devices=REPLICAS, accumulate_grad_batches=accumulation, strategy=strategy).fit(actual, data())
    torch.testing.assert_close(statistics(actual.norm), statistics(first))
    torch.testing.assert_close(list(actual.parameters()), list(on_cpu.parameters()))


@pytest.mark.parametrize("scales", [[1], [1, 2]], ids=["native", "whole step"])
def test_so_it_is_in_manual_optimization(scales):
    class Manual(Normalized):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for scale in scales:
                self.optimizers().zero_grad()
                self.manual_backward(self.loss((batch[0] * scale, batch[1])))
                self.optimizers().step()

    actual, first = Manual(), nn.BatchNorm1d(4)
    for inputs, _ in list(data())[::REPLICAS]:
        for scale in scales:
            first(inputs * scale)
    ipu_trainer(devices=REPLICAS).fit(actual, data())
    torch.testing.assert_close(statistics(actual.norm), statistics(first))


@pytest.mark.parametrize("whole_step", [False, True])
def test_an_average_of_all_batches_is_the_cpus(whole_step):
    fit_with_replicas(lambda: Normalized(None), REPLICAS, 1, data, ipu={"strategy": IPUStrategy(whole_step=whole_step)})


class AlsoInEvaluationMode(Normalized):
    first_use = 0

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if self.global_step >= self.first_use:
            self.norm.eval()
            loss = loss + self.loss(batch)
            self.norm.train()
        return loss


class CopiedToATeacher(Normalized):
    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(4))

    def training_step(self, batch, batch_idx):
        loss = self.loss((batch[0], batch[1] - self.center[:2].clone()))
        self.center.lerp_(self.norm.running_mean, 0.5)
        return loss


@pytest.mark.parametrize("make", [AlsoInEvaluationMode, CopiedToATeacher])
def test_a_whole_step_that_computes_with_the_statistics_finds_the_cpus(make):
    fit_with_replicas(make, REPLICAS, 1, data, ipu={"strategy": IPUStrategy(whole_step=True)})


def test_statistics_that_are_first_used_later_go_on_from_the_first_replicas():
    actual, expected = AlsoInEvaluationMode(), nn.BatchNorm1d(4)
    actual.first_use = 5
    batches, start = list(data()), actual.first_use * REPLICAS
    for inputs, _ in [*batches[:start:REPLICAS], *batches[start:]]:
        expected(inputs)
    ipu_trainer(devices=REPLICAS, strategy=IPUStrategy(whole_step=True)).fit(actual, data())
    torch.testing.assert_close(statistics(actual.norm), statistics(expected))
