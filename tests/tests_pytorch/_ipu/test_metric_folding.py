"""A metric that gets many batches in one update ends with the CPU's state, and each batch keeps its own value."""

import pytest
import torch
import torchmetrics
from torch import nn
from torchmetrics import classification

from tests_pytorch.helpers.ipu import Regressor, fit_with_replicas, loader, with_step
from tests_pytorch.helpers.runif import RunIf

pytestmark = [RunIf(ipu=True), pytest.mark.filterwarnings("ignore")]


def classes(outputs, targets):
    return outputs, targets.argmax(1)


def flags(outputs, targets):
    """Only some batches lie between 0 and 1, and torchmetrics takes the others for logits."""
    return outputs[:, 0] * 0.1 + targets[:, 1].abs() * 0.6, targets[:, 0] > 0


class PerCall(torchmetrics.MeanSquaredError):
    def update(self, outputs, targets):
        super().update(outputs[:1], targets[:1])


METRICS = {
    "accuracy": (lambda: classification.MulticlassAccuracy(2), classes),
    "confusion": (lambda: classification.MulticlassConfusionMatrix(2), classes),
    "area": (lambda: classification.MulticlassAUROC(2), classes),
    "binary": (classification.BinaryF1Score, flags),
    "binary area": (classification.BinaryAUROC, flags),
    "collection": (
        lambda: torchmetrics.MetricCollection(
            [classification.MulticlassPrecision(2), classification.MulticlassRecall(2)]
        ),
        classes,
    ),
    "mean": (torchmetrics.MeanMetric, lambda outputs, targets: (outputs.mean(), targets.abs().sum())),
    "mean of rows": (torchmetrics.MeanMetric, lambda outputs, targets: (outputs, targets.abs().sum())),
    "mean of a number": (torchmetrics.MeanMetric, lambda outputs, targets: (1.5, targets.abs().sum())),
    "mean by columns": (torchmetrics.MeanMetric, lambda outputs, targets: (outputs[:2], targets[:2, 0].abs())),
    "all values": (torchmetrics.CatMetric, lambda outputs, targets: (outputs.sum(),)),
    "an update of its own": (PerCall, lambda outputs, targets: (outputs, targets)),
}


@pytest.mark.parametrize("method", ["update", "forward"])
@pytest.mark.parametrize("name", METRICS)
def test_a_metric_has_the_cpus_values(name, method):
    make, pick = METRICS[name]

    class Model(Regressor):
        def __init__(self):
            super().__init__()
            self.metric, self.values = make(), []

        def training_step(self, batch, batch_idx):
            value = getattr(self.metric, method)(*pick(self(batch[0]).detach(), batch[1]))
            return {"loss": self.loss(batch), "value": value}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.values.append(outputs["value"])

    cpu, ipu = (each.lightning_module for each in fit_with_replicas(Model, 2, 2, lambda: loader(66)))
    torch.testing.assert_close((ipu.metric.compute(), ipu.values), (cpu.metric.compute(), cpu.values))
    assert getattr(ipu.metric, "update_count", None) == getattr(cpu.metric, "update_count", None)


@pytest.mark.parametrize("method", ["update", "forward"])
def test_a_collection_groups_the_members_that_it_groups_on_the_cpu(method):
    """In the first epoch the two have the same state. `update` then ties them for good, and `forward` does not."""

    class Model(Regressor):
        def __init__(self):
            super().__init__()
            self.metrics = torchmetrics.MetricCollection(
                {str(percent): classification.BinaryRecall(percent / 100) for percent in (70, 90)}
            )

        def training_step(self, batch, batch_idx):
            scores = self(batch[0]).detach()[:, 0].sigmoid() * 0.01 + (0.8 if self.current_epoch else 0.5)
            getattr(self.metrics, method)(scores, batch[1][:, 0] > 0)
            return self.loss(batch)

        def on_train_epoch_end(self):
            self.log_dict(self.metrics.compute())
            self.metrics.reset()

    cpu, ipu = fit_with_replicas(Model, 2, 2, lambda: loader(64), max_epochs=2)
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)


@pytest.mark.parametrize(
    "join", [lambda first, second: torchmetrics.MetricCollection([first, second]), lambda first, second: first + second]
)
def test_a_metric_sees_the_updates_that_its_parts_have_had(join):
    class Model(Regressor):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList([torchmetrics.MeanAbsoluteError(), torchmetrics.MeanSquaredError()])
            self.whole, self.results = join(*self.parts), []

        def training_step(self, batch, batch_idx):
            for part in self.parts:
                part.update(self(batch[0]).detach(), batch[1])
            return self.loss(batch)

        def on_train_epoch_end(self):
            self.results.append(self.whole.compute())
            self.whole.reset()

    cpu, ipu = fit_with_replicas(Model, 2, 2, lambda: loader(64), max_epochs=2)
    torch.testing.assert_close(ipu.lightning_module.results, cpu.lightning_module.results)


def test_a_logs_weight_may_be_a_fraction():
    def step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=batch[1].abs().mean() * 3)
        return loss

    cpu, ipu = fit_with_replicas(with_step(step), 2, 2, lambda: loader(64))
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)


def test_a_setting_may_change_the_shape_of_a_metrics_result():
    class Model(Regressor):
        def __init__(self):
            super().__init__()
            self.accuracy = classification.MulticlassAccuracy(2)

        def on_train_epoch_start(self):
            self.accuracy.average = "none" if self.current_epoch else "macro"

        def training_step(self, batch, batch_idx):
            self.log("size", self.accuracy(*classes(self(batch[0]), batch[1])).ge(0).sum().float())
            return self.loss(batch)

    _, ipu = fit_with_replicas(Model, 2, 2, lambda: loader(64), max_epochs=2)
    assert ipu.callback_metrics["size"] == 2
