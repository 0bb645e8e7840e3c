"""A metric that gets many batches in one update ends with the CPU's state, and each batch keeps its own value."""

import pytest
import torch
import torchmetrics
from torchmetrics import classification

from tests_pytorch.helpers.ipu import Regressor, fit_with_replicas, loader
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

    cpu, ipu = (each.lightning_module for each in fit_with_replicas(Model, 2, 2, lambda: loader(62)))
    torch.testing.assert_close((ipu.metric.compute(), ipu.values), (cpu.metric.compute(), cpu.values))
    assert getattr(ipu.metric, "update_count", None) == getattr(cpu.metric, "update_count", None)
