"""``16-mixed`` means what it means on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from pytorch_lightning.plugins import IPUPrecision
from pytorch_lightning.strategies import IPUStrategy
from torch import nn
from torch.utils.data import DataLoader

from tests_pytorch.helpers.ipu import Hooks, Regressor, adam, assert_same_weights, cpu_trainer, ipu_trainer, loader
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)
both_paths = pytest.mark.parametrize("whole_step", [False, True], ids=["native", "whole step"])


def test_products_are_float16_and_sums_are_not_in_a_token_model():
    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.embedding, self.layer = nn.Embedding(5, 4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

        def predict_step(self, batch, batch_idx):
            hidden = self.embedding(batch)
            product = self.layer.linear1(hidden)
            with torch.autocast("cpu", enabled=False):
                wide = self.layer.linear1(hidden)
            return [each.dtype for each in (product, product.relu(), product.sum(), product.exp(), product**2, wide)]

    (types,) = ipu_trainer(precision="16-mixed").predict(Model(), DataLoader(torch.arange(4).view(1, 4)))
    assert types == [torch.half] * 2 + [torch.float] * 4


def test_what_no_float16_operator_takes_keeps_its_precision():
    class Model(Regressor):
        def predict_step(self, batch, batch_idx):
            return batch["id"], batch["token"], F.l1_loss(self(batch["x"])[:, 0].float() * 0 + 40_000, batch["target"])

    data = [{"x": torch.ones(4), "id": torch.tensor(10_001.0), "token": 2049, "target": torch.tensor(40_003.0)}] * 3
    predictions = ipu_trainer(precision="16-mixed").predict(Model(), DataLoader(data))
    assert [[each.item() for each in row] for row in predictions] == [[10_001, 2049, 3]] * 3


def test_float16_metrics_are_summed_in_float32():
    class Model(Regressor):
        def validation_step(self, batch, batch_idx):
            self.log("total", batch.sum(), reduce_fx="sum")

    results = ipu_trainer(4, precision="16-true").validate(Model(), DataLoader(torch.full([70], 1000.0)), verbose=False)
    assert results == [{"total": 70_000}]


class Line(LightningModule):
    """The gradient of its one weight is ``factor`` times the batch."""

    def __init__(self, factor, lr):
        super().__init__()
        self.layer, self.factor, self.lr = nn.Linear(1, 1, bias=False), factor, lr
        nn.init.zeros_(self.layer.weight)

    def training_step(self, batch, batch_idx):
        return self.layer(batch).float().mean() * self.factor

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


@both_paths
@pytest.mark.parametrize(
    ("factor", "scaling", "expected"),
    [(1e-8, None, 0.4), (1e6, None, 0.4), (1e-8, 1.0, 0), (1e-8, 4096.0, 0.4), (1e-8, "auto", 0.4)],
)
def test_gradients_beyond_float16_need_no_setting(factor, scaling, expected, whole_step):
    model, strategy = Line(factor, 0.01 / factor), IPUStrategy(whole_step=whole_step)
    trainer = ipu_trainer(strategy=strategy, plugins=IPUPrecision("16-mixed", loss_scaling=scaling))
    trainer.fit(model, DataLoader(torch.ones(40, 1)))
    assert -model.layer.weight.item() == pytest.approx(expected, abs=0.1 if scaling == "auto" else 0.001)


class Averaging(torch.optim.Optimizer):
    """Its state starts from the weights, and lies in a list and in the group too."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05, "count": 0.0})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        (group,) = self.param_groups
        group["count"] += 1
        for parameter in group["params"]:
            state = self.state[parameter]
            if not state:
                state.update(fast=parameter.clone(), history=[torch.zeros_like(parameter)])
            state["history"][0].add_(parameter.grad)
            state["fast"].sub_(state["history"][0], alpha=group["lr"])
            parameter.lerp_(state["fast"], 1 / group["count"])


OPTIMIZERS = {
    "Adam": adam,
    "NAdam": torch.optim.NAdam,
    "dampened": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, dampening=0.9),
    "own": Averaging,
}


@pytest.mark.parametrize(("overflowing", "device_iterations"), [(0, 1), (3, 1), (0, 2)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_whole_step_skips_an_update_that_overflows(name, overflowing, device_iterations):
    def spoil(module, batch, batch_idx):
        module.factor = torch.inf if batch_idx == overflowing else 1.0

    class Model(Regressor):
        factor = 1.0

        def training_step(self, batch, batch_idx):
            return self.loss(batch) * self.factor

    expected, actual, batches = Model(OPTIMIZERS[name]), Model(OPTIMIZERS[name]), list(loader())
    cpu_trainer().fit(expected, DataLoader(batches[:overflowing] + batches[overflowing + 1 :], batch_size=None))
    strategy = IPUStrategy(whole_step=True, device_iterations=device_iterations)
    trainer = ipu_trainer(strategy=strategy, precision="16-mixed", callbacks=Hooks(on_train_batch_start=spoil))
    trainer.fit(actual, loader())
    assert_same_weights(actual, expected, atol=2e-3)
    assert {int(state.get("step", 7)) for state in trainer.optimizers[0].state.values()} == {7}


def test_the_loss_may_warm_up():
    class Model(Regressor):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * min(1, self.global_step + 0.001)

    expected, actual = Model(), Model()
    cpu_trainer().fit(expected, loader())
    ipu_trainer(precision="16-mixed").fit(actual, loader())
    assert_same_weights(actual, expected, atol=2e-3)
