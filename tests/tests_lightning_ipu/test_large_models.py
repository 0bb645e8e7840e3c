"""``lightning_ipu.nn`` through the Trainer."""

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from pytorch_lightning.strategies import IPUStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_ipu.nn import SerializedLinear, pipeline, serialized_cross_entropy
from tests_pytorch.helpers.ipu import assert_same_weights, cpu_trainer, fit_both, ipu_trainer, with_step
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


class Tied(LightningModule):
    def __init__(self, projection):
        super().__init__()
        torch.manual_seed(0)
        self.projection, self.losses = projection, []
        self.embedding = nn.Embedding(60, 16)
        nn.init.normal_(self.embedding.weight, std=0.3)
        self.layers = pipeline(nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16)), [2, 1], recompute=True)
        self.head = SerializedLinear(16, 60, bias=False, factor=4)
        self.head.weight = self.embedding.weight

    def training_step(self, tokens, batch_idx):
        hidden, target = self.layers(self.embedding(tokens[:, :-1])), tokens[:, 1:]
        if self.projection == "serialized loss":
            return serialized_cross_entropy(hidden, self.head.weight, target, chunk_size=5, ignore_index=0)
        logits = self.head(hidden) if self.projection == "serialized layer" else F.linear(hidden, self.head.weight)
        return F.cross_entropy(logits.flatten(0, 1).float(), target.flatten(), ignore_index=0)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"].item())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-4)


def fitted(trainer, projection):
    model = Tied(projection)
    trainer.fit(model, DataLoader(torch.randint(60, (72, 9), generator=torch.Generator().manual_seed(1)), 2))
    return model


@pytest.mark.parametrize("projection", ["serialized loss", "serialized layer"])
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("16-true", 1e-3), ("16-mixed", 1e-3)])
def test_serializing_changes_no_loss(projection, precision, tolerance):
    whole, pieces = (
        fitted(ipu_trainer(2, accumulate_grad_batches=3, precision=precision), each) for each in ("whole", projection)
    )
    assert len(pieces.losses) == 36
    assert pieces.losses == pytest.approx(whole.losses, abs=tolerance)


def test_the_serialized_pipeline_equals_plain_torch_on_the_cpu():
    expected = fitted(cpu_trainer(accumulate_grad_batches=6), "whole")
    assert_same_weights(fitted(ipu_trainer(2, accumulate_grad_batches=3), "serialized loss"), expected)


@pytest.mark.parametrize("whole_step", [False, True], ids=["native", "whole step"])
def test_a_smoothed_and_capped_loss_equals_the_cpus(whole_step):
    def step(self, batch, batch_idx):
        layer, labels = self.net[2], batch[1].argmax(1).masked_fill(batch[1][:, 0] > 1, -100)
        settings = {"chunk_size": 3, "label_smoothing": 0.1, "softcap": 0.5, "lse_square_scale": 0.1}
        return serialized_cross_entropy(self.net[0](batch[0]), layer.weight, labels, bias=layer.bias, **settings)

    fit_both(with_step(step), ipu={"strategy": IPUStrategy(whole_step=whole_step)})
