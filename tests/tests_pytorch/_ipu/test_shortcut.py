"""Batches that go without Lightning's loop leave the logs, checkpoints and counts that the CPU's would."""

import os
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, RichProgressBar, TQDMProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.loops import _TrainingEpochLoop
from pytorch_lightning.plugins import Precision
from pytorch_lightning.plugins.precision.ipu import IPUPrecision

from tests_pytorch.helpers.ipu import (
    Hooks,
    Regressor,
    assert_same_weights,
    cpu_trainer,
    fit_both,
    ipu_trainer,
    loader,
    with_step,
)
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)
BATCHES = 48


class Notes(Logger):
    name = version = "notes"

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, *args, **kwargs):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append([metrics, step])


class Model(Regressor):
    factor = 1.0

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch) * self.factor
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))


class Scheduled(Model):
    """Its scheduler is the only Python of the user's that runs between two steps."""

    def __init__(self, at_ninth_update=lambda module: None):
        super().__init__()
        self.at_ninth_update, self.seen = at_ninth_update, []

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8), "interval": "step"}]

    def lr_scheduler_step(self, scheduler, metric):
        self.seen.append([self.global_step, float(self.trainer.callback_metrics["loss"])])
        scheduler.step()
        if self.global_step == 9:
            self.at_ninth_update(self)


class OnPlateau(Model):
    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step", "monitor": "loss"}]


def stop(module):
    module.trainer.should_stop = True


def scale_loss(module):
    module.factor = 0.25


def halve_weight(module):
    module.net[0].weight.data.mul_(0.5)


def fail(module):
    raise KeyError("failed")


class Stopping:
    """A loader that tells the Trainer to stop while it makes a batch."""

    def __init__(self, trainer, last):
        self.trainer, self.last = trainer, last

    def __len__(self):
        return BATCHES

    def __iter__(self):
        for index, batch in enumerate(loader(4 * BATCHES)):
            self.trainer.should_stop = index >= self.last
            yield batch


def fit(make_trainer, model, make_data=lambda trainer: loader(4 * BATCHES), **flags):
    """Returns all that a fit leaves but the weights."""
    trainer = make_trainer(**{"logger": Notes(), "log_every_n_steps": 5, "max_epochs": 2, **flags})
    try:
        trainer.fit(model, make_data(trainer), loader())
    except KeyError:
        return {"step": trainer.global_step, "logs": trainer.logger.rows}
    progress = trainer.fit_loop.epoch_loop.state_dict()
    return {
        "step": trainer.global_step,
        "logs": trainer.logger.rows,
        "metrics": dict(trainer.callback_metrics),
        "seen": getattr(model, "seen", []),
        "counts": [progress[key] for key in ("state_dict", "batch_progress", "scheduler_progress")],
    }


def assert_as_on_cpu(make_model, accumulation, **arguments):
    expected, actual = make_model(), make_model()
    results = [
        fit(make_trainer, model, accumulate_grad_batches=accumulation, **arguments)
        for make_trainer, model in ((ipu_trainer, actual), (cpu_trainer, expected))
    ]
    torch.testing.assert_close(*results, atol=1e-5, rtol=0, check_dtype=False)
    assert_same_weights(actual, expected)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(
    "flags", [{}, {"max_steps": 13}, {"val_check_interval": 14}, {"log_every_n_steps": 0}, {"min_steps": 30}], ids=str
)
@pytest.mark.parametrize("make_model", [Model, OnPlateau, partial(Scheduled, stop)], ids=["plain", "plateau", "stop"])
def test_logs_and_counts_are_the_cpus(make_model, flags, accumulation):
    assert_as_on_cpu(make_model, accumulation, **flags)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("action", [scale_loss, halve_weight, fail])
def test_what_a_scheduler_does_reaches_the_next_step(action, accumulation):
    assert_as_on_cpu(partial(Scheduled, action), accumulation)


@pytest.mark.parametrize(("accumulation", "last"), [(1, 16), (4, 16), (4, 17), (4, 19)])
def test_a_loader_stops_the_trainer_after_its_own_batch(accumulation, last):
    assert_as_on_cpu(Model, accumulation, make_data=partial(Stopping, last=last))


@pytest.mark.parametrize("when", [{"every_n_train_steps": 7}, {"train_time_interval": timedelta(microseconds=1)}])
def test_each_checkpoint_is_saved(when, tmp_path):
    def saved(make_trainer, folder):
        checkpoint = ModelCheckpoint(folder, save_top_k=-1, **when)
        fit(make_trainer, Model(), callbacks=checkpoint, enable_checkpointing=True, max_epochs=1)
        return {path.name: torch.load(path)["state_dict"] for path in folder.iterdir()}

    expected = saved(cpu_trainer, tmp_path / "cpu")
    assert len(expected) >= BATCHES // 7
    torch.testing.assert_close(saved(ipu_trainer, tmp_path / "ipu"), expected)


@pytest.mark.parametrize("monitor", ["val_loss", "loss_step"])
def test_a_checkpoint_that_is_declined_is_tried_again_before_the_next_update(monitor, tmp_path):
    def saved(make_trainer, folder):
        checkpoint = ModelCheckpoint(folder, monitor=monitor, every_n_train_steps=5)
        flags = {"accumulate_grad_batches": 4, "val_check_interval": 20, "enable_checkpointing": True, "max_epochs": 1}
        model = Model(partial(torch.optim.SGD, lr=0.8))
        with mock.patch.object(checkpoint, "_save_checkpoint", wraps=checkpoint._save_checkpoint) as save:
            fit(make_trainer, model, lambda _: loader(4 * 210), callbacks=checkpoint, **flags)
        return [os.path.basename(call.args[1]) for call in save.call_args_list]

    assert saved(ipu_trainer, tmp_path / "ipu") == saved(cpu_trainer, tmp_path / "cpu")


def test_a_step_may_read_lightnings_count_of_updates():
    def step(self, batch, batch_idx):
        return self.loss(batch) * (1.0 if self.trainer.fit_loop.epoch_loop._batches_that_stepped < 5 else 0.1)

    fit_both(with_step(step), lambda: loader(4 * 80), accumulate_grad_batches=8)


def test_a_callback_that_joins_within_an_epoch_gets_every_later_batch():
    def losses(make_trainer):
        found = []
        late = Hooks(on_train_batch_end=lambda module, outputs, *_: found.append(outputs["loss"].item()))
        adding = Hooks(on_validation_end=lambda module: module.trainer.callbacks.append(late))
        fit(make_trainer, Model(), callbacks=adding, val_check_interval=30, num_sanity_val_steps=0, max_epochs=1)
        return found

    assert losses(ipu_trainer) == pytest.approx(losses(cpu_trainer), abs=1e-5)


def doubling_inputs(base):
    return type("Own", (base,), {"convert_input": lambda self, batch: [batch[0] * 2, batch[1]]})


def doubling_in_steps(base):
    class Own(base):
        @contextmanager
        def forward_context(self):
            with mock.patch.object(Model, "factor", 2.0):
                yield

    return Own


@pytest.mark.parametrize("subclass", [doubling_inputs, doubling_in_steps])
def test_a_precision_plugin_has_its_part_in_every_batch(subclass):
    class Scaled(Model):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch) * self.factor)

    results = []
    for make_trainer, base in ((ipu_trainer, IPUPrecision), (cpu_trainer, Precision)):
        trainer, model = make_trainer(plugins=subclass(base)()), Scaled()
        trainer.fit(model, loader(4 * BATCHES))
        results.append([trainer.validate(model, loader(4 * BATCHES), verbose=False), model.state_dict()])
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)


class Wrapper:
    def __init__(self, **settings):
        self.inner = loader(4 * BATCHES, **settings)

    def __len__(self):
        return len(self.inner)

    def __iter__(self):
        return iter(self.inner)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_may_hand_out_the_iterator_of_another(workers):
    def reading():
        return [Hooks(on_train_batch_end=lambda module, outputs, *_: outputs["loss"].item())]

    make_data = partial(Wrapper, num_workers=workers)
    fit_both(Model, make_data, val=make_data, callbacks=reading, accumulate_grad_batches=2)


def test_only_the_batches_with_logs_go_through_lightnings_loop():
    stock = _TrainingEpochLoop.advance
    with mock.patch.object(_TrainingEpochLoop, "advance", autospec=True, side_effect=stock) as advance:
        fit(ipu_trainer, Model(), log_every_n_steps=20, max_epochs=1)
    assert advance.call_count <= 8  # five until the step repeats, the 20th, the 40th and the last


@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize("kind", [TQDMProgressBar, RichProgressBar])
def test_a_progress_bar_counts_all_batches(kind, accumulation):
    counts = []

    class Bar(kind):
        def on_train_epoch_end(self, *args):
            is_rich = kind is RichProgressBar
            counts.append(self.train_progress_bar.completed if is_rich else self.train_progress_bar.n)
            super().on_train_epoch_end(*args)

    fit(ipu_trainer, Model(), callbacks=Bar(), enable_progress_bar=True, accumulate_grad_batches=accumulation)
    assert counts == [BATCHES, BATCHES]
