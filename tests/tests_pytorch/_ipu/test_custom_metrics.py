"""A metric of the user's gets what it would get on the CPU, whether or not its update can wait for the device."""

import numpy as np
import pytest
import torch
from pytorch_lightning._ipu.trainer.metric_scan import keeps_to_itself
from torchmetrics import MeanMetric, Metric, MetricCollection, SumMetric

from tests_pytorch.helpers.ipu import Hooks, Regressor, fit_both, loader
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)
SETTINGS = {"factor": 1}


def squared(values):
    return torch.square(values)


class Total(Metric):
    def __init__(self, helper=None):
        super().__init__()
        self.add_state("total", torch.zeros(()))
        self.helper, self.power = helper, 2

    def update(self, values):
        self.total += squared(values).pow(self.power).sum()

    def compute(self):
        return self.total


class Derived(Total):
    def update(self, values):
        super().update(self.prepared(values))

    def prepared(self, values):
        return values.abs()


class Calling(Total):
    def update(self, values):
        self.total += self.helper(values).sum()


class ReadingAGlobal(Derived):
    def prepared(self, values):
        return values * SETTINGS["factor"]


class Counting(Total):
    calls = 0

    def update(self, values):
        self.calls += 1


class WithArray(Total):
    def update(self, values, array):
        self.total += values.sum() * float(array[0])


@pytest.mark.parametrize(
    "metric", [Total(), Derived(), WithArray(), MeanMetric()], ids=lambda each: type(each).__name__
)
def test_an_ordinary_update_may_wait(metric):
    assert keeps_to_itself(metric)


def totals(make_metric, update, callbacks=list):
    """Fits on the CPU and on the IPU, and returns the two values of the metric."""

    class Model(Regressor):
        def __init__(self):
            super().__init__()
            self.metric, self.array = make_metric(self), np.zeros(1)

        def training_step(self, batch, batch_idx):
            update(self, self(batch[0]).detach(), batch_idx)
            return self.loss(batch)

    trainers = fit_both(Model, lambda: loader(64), callbacks=callbacks, accumulate_grad_batches=4, max_epochs=2)
    return [each.lightning_module.metric.compute() for each in trainers]


def plain_update(model, outputs, batch_idx):
    model.metric.update(outputs)


def test_an_update_that_uses_a_weight():
    def make_metric(model):
        return Calling(lambda outputs: (outputs @ model.net[2].weight).detach())

    torch.testing.assert_close(*totals(make_metric, plain_update))


def test_an_update_that_reads_what_a_hook_changes():
    def hooks():
        return [Hooks(on_train_batch_start=lambda module, batch, index: SETTINGS.update(factor=index / 8))]

    torch.testing.assert_close(*totals(lambda _: ReadingAGlobal(), plain_update, hooks))


def test_an_attribute_that_is_no_state_is_current_after_each_batch():
    seen = []
    hook = Hooks(on_train_batch_end=lambda module, *_: seen.append(module.metric.calls))
    totals(lambda _: Counting(), plain_update, lambda: [hook])
    assert seen == [*range(1, 33)] * 2


def test_an_array_that_is_filled_anew_for_each_batch():
    def update(model, outputs, batch_idx):
        model.array[0] = batch_idx
        model.metric.update(outputs, model.array)

    torch.testing.assert_close(*totals(lambda _: WithArray(), update))


@pytest.mark.parametrize("joins_at", [0, 10])
def test_a_member_that_joins_a_collection_gets_only_the_later_batches(joins_at):
    def join(module, batch, index):
        if (module.current_epoch, index) == (1, joins_at):
            module.metric.add_metrics({"sum": SumMetric()})

    def make_collection(_):
        return MetricCollection({"mean": MeanMetric()})

    torch.testing.assert_close(*totals(make_collection, plain_update, lambda: [Hooks(on_train_batch_start=join)]))
