"""A step's Python is skipped where that is proven safe, and the results are the CPU's."""

import logging
import random
import sys
from collections import Counter, namedtuple

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from pytorch_lightning._ipu.base import cpython
from pytorch_lightning._ipu.tape.recorder import Recorder
from pytorch_lightning._ipu.trainer import costs
from pytorch_lightning.strategies import IPUStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests_pytorch.helpers.ipu import (
    Hooks,
    Regressor,
    Validated,
    adam,
    compiles,
    cpu_trainer,
    fit_both,
    fit_with_replicas,
    ipu_trainer,
    loader,
    samples,
    with_step,
)
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)
BATCHES = 40


def many():
    return loader(4 * BATCHES)


@pytest.fixture
def recorded(monkeypatch):
    """Counts by name the calls that go onto the tape, which a skipped one does not."""
    counts, record = Counter(), Recorder.record

    def counting(recorder, func, name, *args, **kwargs):
        counts[name] += 1
        return record(recorder, func, name, *args, **kwargs)

    monkeypatch.setattr(Recorder, "record", counting)
    return counts


class Passing(Regressor):
    def training_step(self, batch, batch_idx):
        return self.shared(batch, "train", index=batch_idx)

    def shared(self, batch, stage, index):
        return self.unless_verbose(self.loss(batch), index)

    @torch.enable_grad()
    def unless_verbose(self, loss, index, verbose=False):
        return print(index) if verbose else loss


class WithMetrics(Validated):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanSquaredError()

    def training_step(self, batch, batch_idx):
        outputs = self(batch[0])
        self.log("step_error", self.error(outputs.detach(), batch[1]), on_epoch=True)
        self.log("error", self.error, on_epoch=True)
        return {"loss": F.mse_loss(outputs, batch[1]), "outputs": outputs, "targets": batch[1]}


def with_layer(make_layer, use):
    class Model(Regressor):
        def __init__(self):
            super().__init__()
            self.layer = make_layer()

        def forward(self, inputs):
            return super().forward(use(self.layer, inputs))

    return Model


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True), 1)


SKIPPED = {
    "plain": Regressor,
    "passes its index on": Passing,
    "logs and metrics": WithMetrics,
    "noise": with_step(lambda self, batch, _: self.loss([batch[0] + torch.randn(4, 4), batch[1]])),
    "a distribution": with_step(
        lambda self, batch, _: -torch.distributions.Normal(self(batch[0]), 1).log_prob(batch[1]).mean()
    ),
    "batch norm": with_layer(lambda: nn.BatchNorm1d(4), lambda layer, inputs: layer(inputs)),
    "an LSTM": with_layer(lambda: nn.LSTM(4, 4), lambda layer, inputs: layer(inputs[None])[0][0]),
    "a transformer": with_layer(encoder, lambda layer, inputs: layer(inputs[None])[0]),
}


@pytest.mark.parametrize("flags", [{}, {"accumulate_grad_batches": 4}], ids=["alone", "accumulated"])
@pytest.mark.parametrize("model", SKIPPED)
def test_a_pure_step_runs_only_a_few_times(model, flags, recorded):
    cpu, ipu = fit_both(SKIPPED[model], many, atol=1e-4, **flags)
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)
    assert recorded["linear"] <= 4 * 4
    assert compiles(ipu) == ["train"]


@pytest.mark.parametrize("arguments", [{}, {"device_iterations": 2}, {"whole_step": True}], ids=str)
def test_both_updates_take_repeated_steps(arguments, recorded):
    flags, ipu = {"gradient_clip_val": 0.5, "max_epochs": 2}, {"strategy": IPUStrategy(**arguments)}
    fit_with_replicas(lambda: Regressor(adam), 2, 2, many, ipu=ipu, **flags)
    assert recorded["linear"] <= 2 * 5


def test_a_step_that_counts_and_draws_still_skips_its_model(recorded):
    class Model(Regressor):
        steps = 0

        def training_step(self, batch, batch_idx):
            self.steps += 1
            return self.loss(batch) * (1 + random.Random(batch_idx).random())

    _, ipu = fit_both(Model, many)
    assert ipu.lightning_module.steps == recorded["mse_loss"] == BATCHES
    assert recorded["linear"] <= 2 * 6


@pytest.mark.parametrize(
    "use",
    [
        lambda loss, index: loss * (1 + (index > 20)),
        lambda loss, index: (lambda *args: args[0] * (1 + (args[1] > 20)))(loss, index),
        lambda loss, index: (lambda **named: loss * (1 + (named["at"] > 20)))(at=index),
        lambda loss, index: loss * max(20, index) / 20,
        lambda loss, index: loss * (lambda: 1 + (index > 20))(),
        lambda loss, index: loss * (1 + (locals()["index"] > 20)),
    ],
)
def test_a_step_that_looks_at_its_index_runs_each_time(use):
    fit_both(with_step(lambda self, batch, batch_idx: use(self.loss(batch), batch_idx)), many)


def test_hooks_get_each_repeated_steps_own_outputs(recorded):
    seen = []
    hooks = Hooks(on_train_batch_end=lambda module, outputs, batch, index: seen.append(outputs))
    fit_with_replicas(WithMetrics, 2, 2, many, callbacks=lambda: [hooks])
    torch.testing.assert_close(seen[BATCHES:], seen[:BATCHES], atol=1e-5, rtol=1e-4)
    assert recorded["linear"] <= 2 * 4


def test_a_hook_that_changes_a_setting_is_followed():
    def step(self, batch, batch_idx):
        return self.loss(batch) * self.hparams.factor

    def hooks():
        return [Hooks(on_train_batch_start=lambda module, batch, index: module.hparams.update(factor=1 + index // 19))]

    fit_with_replicas(with_step(step), 2, 2, many, callbacks=hooks)


Result = namedtuple("Result", "outputs labels")


@pytest.mark.parametrize("count", [4 * 150, 4 * 67 + 1])
def test_evaluation_is_skipped_too(count, recorded):
    class Model(WithMetrics):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.error.update(self(batch[0]), batch[1])
            self.log_dict({"loss": self.loss(batch), "size": float(len(batch[0]))})
            self.log("error", self.error)

        def predict_step(self, batch, batch_idx):
            return {"result": Result(self(batch[0]), batch[1])}

    def results(trainer):
        loaders = [loader(count), loader(count // 2, batch_size=2)]
        return trainer.validate(Model(), loaders, verbose=False), trainer.predict(Model(), loader(count))

    torch.testing.assert_close(results(ipu_trainer(2)), results(cpu_trainer()), atol=1e-5, rtol=1e-4)
    assert recorded["linear"] <= 4 * 12


@pytest.mark.parametrize("size", [4, 4096])
@pytest.mark.parametrize("static_graph", [False, True])
def test_a_hooks_edit_to_a_host_tensor_is_followed(size, static_graph):
    class Model(Regressor):
        def __init__(self):
            super().__init__()
            self.table, self.steps = torch.ones(size, 2), 0

        def training_step(self, batch, batch_idx):
            self.steps += static_graph
            return self.loss(batch) + (self(batch[0]) @ self.table.t()).mean()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.table.data.mul_(0.5 if batch_idx == 20 else 1)

    fit_both(Model, many, ipu={"strategy": IPUStrategy(static_graph=static_graph)})


def test_a_static_graph_does_not_lose_the_tensors_that_a_step_keeps():
    def step(self, batch, batch_idx):
        loss = self.loss(batch)
        vars(self).setdefault("losses", []).append(loss.detach())
        return loss

    cpu, ipu = fit_both(with_step(step), many, ipu={"strategy": IPUStrategy(static_graph=True)})
    torch.testing.assert_close(ipu.lightning_module.losses, cpu.lightning_module.losses)


def test_a_debugger_sees_each_step_and_keeps_its_place():
    steps = []

    def trace(frame, event, _):
        steps.extend([event] * (frame.f_code is Regressor.training_step.__code__))

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        ipu_trainer().fit(Regressor(), loader())
        assert sys.gettrace() is trace
    finally:
        sys.settrace(before)
    assert len(steps) == 8


def test_on_another_python_the_step_just_runs(monkeypatch, recorded):
    monkeypatch.setattr(cpython, "is_supported", lambda: False)
    fit_both(Regressor, many)
    assert recorded["mse_loss"] == BATCHES


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda self, batch, _: self.loss(batch) * (1 + 0 * random.random()), "it uses `Random.random`"),
        (lambda self, batch, _: self.loss(batch) * (1 + 0 * self.global_step), "it uses `"),
        (lambda self, batch, _: self.loss(batch), None),
    ],
)
def test_one_line_names_what_keeps_the_device_waiting(step, reason, monkeypatch, caplog):
    monkeypatch.setattr(costs, "_NOTICEABLE_SECONDS", 0)
    monkeypatch.setattr(costs, "_NOTICEABLE_SHARE", 0)
    with caplog.at_level(logging.INFO):
        ipu_trainer().fit(with_step(step)(), many())
    lines = [record.getMessage() for record in caplog.records if "cannot be skipped" in record.getMessage()]
    assert len(lines) == (reason is not None)
    assert all(reason in line and f"{__file__}:{step.__code__.co_firstlineno}" in line for line in lines)


@pytest.mark.parametrize("is_buffer", [False, True])
def test_one_way_through_a_step_sees_what_another_has_written(is_buffer):
    class Model(Regressor):
        def __init__(self):
            super().__init__()
            (self.register_buffer if is_buffer else self.__setattr__)("center", torch.zeros(4))

        def predict_step(self, batch, batch_idx):
            inputs, tasks = batch
            if tasks[0] == 0:
                self.center.mul_(0.5).add_(inputs.mean(0))
                return self(inputs)
            return self(inputs - self.center * 2)

    data = DataLoader(TensorDataset(samples(192).tensors[0], torch.arange(192) // 4 % 2), 4)
    torch.testing.assert_close(ipu_trainer().predict(Model(), data), cpu_trainer().predict(Model(), data))
