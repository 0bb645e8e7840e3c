"""What it costs to ask for a value before its call, as the emulator counts it, and what the user is told of that."""

import copy

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader, Subset

import poptorch_emulator
from tests_pytorch.helpers.ipu import (
    Hooks,
    Regressor,
    Validated,
    fit_both,
    fit_with_replicas,
    ipu_trainer,
    loader,
    samples,
    with_step,
)

pytestmark = pytest.mark.emulator


@pytest.fixture
def lines(monkeypatch):
    found = []
    monkeypatch.setattr("pytorch_lightning._ipu.trainer.costs.rank_zero_info", found.append)
    return lambda text: [line for line in found if text in line]


class Unforeseeable(Subset):
    """Making its batches runs Python of the user's."""


def opaque_loader(count=128):
    return DataLoader(Unforeseeable(samples(count), range(count)), 4)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("where", ["step", "hook"])
def test_a_read_costs_no_weight_copy_while_the_forecast_holds(where, workers, lines):
    seen = []

    def step(self, batch, batch_idx):
        loss = self.loss([batch[0] + torch.randn(4, 4), batch[1]])
        seen.extend([loss.item()] if where == "step" else [])
        return loss

    hook = lambda module, outputs, *_: where == "hook" and seen.append(outputs["loss"].item())
    data = lambda: DataLoader(Unforeseeable(samples(256), range(256)), 4, num_workers=1) if workers else loader(256)
    with poptorch_emulator.record() as traffic:
        fit_with_replicas(with_step(step), 2, 2, data, callbacks=lambda: [Hooks(on_train_batch_end=hook)])
    assert seen[64:] == pytest.approx(seen[:64], abs=1e-5)
    assert (traffic.compiles, traffic.calls, lines("are copied")) == (1, 16, [])
    assert traffic.pulls <= 2


@pytest.mark.parametrize("accumulation", [1, 4])
def test_after_a_wrong_forecast_the_next_holds_again(accumulation, lines):
    def data():
        rows = samples(400)
        rows.tensors[0][9, 0] = float("nan")
        return DataLoader(rows, 4)

    def step(self, batch, batch_idx):
        loss = self.loss(batch)
        return loss if loss.isfinite() else None

    with poptorch_emulator.record() as traffic:
        fit_both(with_step(step), data, accumulate_grad_batches=accumulation)
    assert traffic.pulls <= 4
    assert lines("are copied") == []


def test_what_a_hook_computes_logs_and_measures_waits_for_the_call():
    class Model(Regressor):
        def __init__(self):
            super().__init__()
            self.error, self.total = torchmetrics.MeanAbsoluteError(), 0

        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "outputs": self(batch[0]).detach()}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.total = self.total + outputs["loss"].detach().cpu()
            self.log("hits", (outputs["outputs"].argmax(1) == batch[1].argmax(1)).float().mean(), on_epoch=True)
            self.log("error", self.error(outputs["outputs"], batch[1]), on_epoch=True)

    with poptorch_emulator.record() as traffic:
        cpu, ipu = fit_with_replicas(Model, 4, make_data=opaque_loader)
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)
    torch.testing.assert_close(ipu.lightning_module.total, cpu.lightning_module.total)
    assert (traffic.calls, traffic.pulls) == (8, 1)


def test_one_line_names_the_hook_that_has_the_weights_copied_for_each_update(lines):
    averages = []

    def callbacks():
        average = torch.zeros(8)
        averages.append(average)
        return [Hooks(on_train_batch_end=lambda module, *_: average.lerp_(module.net[0].bias.detach(), 0.1))]

    fit_both(Regressor, lambda: loader(64), callbacks=callbacks, accumulate_grad_batches=2)
    torch.testing.assert_close(*averages)
    (line,) = lines("are copied")
    assert "`Hooks.on_train_batch_end`" in line
    assert f"{__file__}:" in line


def test_one_line_names_the_step_that_has_the_weights_copied_for_each_update(lines):
    def step(self, batch, batch_idx):
        return self.loss(batch) * len(copy.deepcopy(self.net))

    fit_both(with_step(step), lambda: loader(64))
    (line,) = lines("are copied")
    assert f"`training_step` needs them at {__file__}:" in line


def test_a_value_that_steers_each_update_stops_costing_copies(lines):
    step = with_step(lambda self, batch, _: self.loss(batch) / (1 + self.loss(batch).item()))
    with poptorch_emulator.record() as traffic:
        fit_both(step, lambda: loader(160))
    assert traffic.pulls <= 8
    assert lines("are copied") == []


def test_no_line_blames_a_step_for_the_copies_of_a_validation(lines):
    ipu_trainer(val_check_interval=1).fit(Validated(), loader(), loader(4))
    assert lines("are copied") == lines("the IPU none") == []


def test_a_stage_that_ran_wholly_on_the_host_says_so(lines):
    class Model(Regressor):
        def predict_step(self, batch, batch_idx):
            return self(batch[0]).tolist()

    with poptorch_emulator.record() as traffic:
        ipu_trainer().predict(Model(), loader(4))
    assert (traffic.calls, len(lines("the host has computed every `predict_step`"))) == (0, 1)


def test_a_step_that_stacks_all_earlier_losses_has_a_graph_of_one_size():
    sizes = []

    def step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.losses = [*getattr(self, "losses", []), loss.detach()]
        self.log("mean", torch.stack(self.losses).mean())
        if isinstance(loss, torch.Tensor) and hasattr(loss, "handle"):
            sizes.append(len(loss.handle.step.known))
        return loss

    with poptorch_emulator.record() as traffic:
        cpu, ipu = fit_both(with_step(step), lambda: loader(160))
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)
    assert (traffic.compiles, traffic.pulls, sizes[-1]) == (1, 1, sizes[10])


def test_a_step_that_detaches_a_weight_costs_no_copy():
    def step(self, batch, batch_idx):
        return self.loss(batch) + (self.net[0].weight - self.net[0].weight.detach().clone() * 0.5).square().mean()

    with poptorch_emulator.record() as traffic:
        fit_both(with_step(step))
    assert traffic.pulls == 1
