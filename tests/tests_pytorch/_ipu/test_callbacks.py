import copy
from collections import defaultdict

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning import callbacks as built_in
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.strategies import IPUStrategy
from pytorch_lightning.tuner import Tuner
from torch import nn

from tests_pytorch.helpers.ipu import (
    Hooks,
    Regressor,
    Validated,
    adam,
    assert_refused,
    assert_same_weights,
    compiles,
    cpu_trainer,
    fit_both,
    ipu_trainer,
    loader,
)
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


def scale_weights(module, *_):
    with torch.no_grad():
        module.net[0].weight.mul_(0.9)


def replace_buffer(module, *_):
    module.shift = module.shift + 0.1


class Shifted(Validated):
    def __init__(self):
        super().__init__(adam)
        self.register_buffer("shift", torch.zeros(2))
        self.register_buffer("order", torch.tensor([0, 1]))
        self.norm = nn.BatchNorm1d(2, affine=False)

    def forward(self, inputs):
        return (self.net(inputs) + self.shift)[:, self.order] + self.norm(inputs[:, :2])


EDITS = {
    "in place": scale_weights,
    "through data": lambda module, *_: module.net[0].weight.data.clamp_(-0.2, 0.2),
    "state dict": lambda module, *_: module.load_state_dict(Shifted().state_dict()),
    "new buffer": replace_buffer,
    "unread new buffer": lambda module, *_: setattr(module, "shift", torch.full([2], module.global_step / 10)),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_start", "on_validation_batch_start"])
def test_host_edits_reach_the_device(edit, hook):
    cpu, ipu = fit_both(Shifted, val=loader, callbacks=lambda: [Hooks(**{hook: EDITS[edit]})], max_epochs=2)
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)
    assert len(compiles(ipu)) == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.net[0].requires_grad_(module.current_epoch != 1),
        lambda module: module.net[0].requires_grad_(module.current_epoch == 1),
        lambda module: module.norm.train(module.current_epoch != 1),
        lambda module: module.order.copy_(module.order.flip(0)),
        lambda module: module.net.__setitem__(1, nn.ReLU() if module.current_epoch else nn.Tanh()),
    ],
)
def test_changes_between_epochs_take_effect(change):
    fit_both(Shifted, callbacks=lambda: [Hooks(on_train_epoch_start=change)], max_epochs=3)


class Average(Callback):
    def on_fit_start(self, trainer, module):
        self.average = copy.deepcopy(module.net)

    def on_train_batch_end(self, trainer, module, *args):
        for average, weight in zip(self.average.parameters(), copy.deepcopy(module.net).parameters()):
            average.data.lerp_(weight.data, 0.3)

    def on_validation_start(self, trainer, module):
        for average, weight in zip(self.average.parameters(), module.net.parameters()):
            average.data, weight.data = weight.data, average.data

    on_validation_end = on_validation_start


def test_averaged_weights_are_validated():
    cpu, ipu = fit_both(lambda: Validated(adam), val=loader, callbacks=lambda: [Average()], max_epochs=2)
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_epoch_start"])
def test_views_of_the_weights_that_a_callback_keeps_are_live(hook):
    class Shrink(Callback):
        def on_train_batch_end(self, *args):
            self.state["net.0.weight"].mul_(0.9)

    setattr(Shrink, hook, lambda self, trainer, module: setattr(self, "state", module.state_dict()))
    fit_both(Regressor, callbacks=lambda: [Shrink()], max_epochs=2)


@pytest.mark.parametrize(
    "edit",
    [
        lambda optimizer: optimizer.state.clear(),
        lambda optimizer: setattr(optimizer, "state", defaultdict(dict)),
        lambda optimizer: [state["exp_avg"].mul_(0.5) for state in optimizer.state.values()],
        lambda optimizer: [state.update(exp_avg=-state["exp_avg"]) for state in optimizer.state.values()],
        lambda optimizer: copy.deepcopy(optimizer.state),
    ],
)
def test_the_optimizers_state_can_be_read_and_edited(edit):
    def callbacks():
        return [Hooks(on_train_batch_end=lambda module, _, batch, i: i % 3 or edit(module.trainer.optimizers[0]))]

    _, ipu = fit_both(lambda: Regressor(adam), callbacks=callbacks)
    assert type(ipu.optimizers[0].state) is defaultdict


class Unfreeze(built_in.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class Finetuned(Validated):
    def __init__(self):
        super().__init__(lambda parameters: adam(each for each in parameters if each.requires_grad))
        self.example_input_array = torch.ones(1, 4)

    backbone = property(lambda self: self.net[0])


CALLBACKS = {
    "BaseFinetuning": Unfreeze,
    "BackboneFinetuning": lambda: built_in.BackboneFinetuning(1),
    "DeviceStatsMonitor": lambda: built_in.DeviceStatsMonitor(cpu_stats=False),
    "LambdaCallback": lambda: built_in.LambdaCallback(on_train_batch_end=lambda _, module, *a: scale_weights(module)),
    "LearningRateMonitor": lambda: built_in.LearningRateMonitor("step", log_momentum=True),
    "ModelSummary": built_in.ModelSummary,
    "OnExceptionCheckpoint": lambda: built_in.OnExceptionCheckpoint("."),
    "RichModelSummary": built_in.RichModelSummary,
    "RichProgressBar": built_in.RichProgressBar,
    "SpikeDetection": lambda: built_in.SpikeDetection(warmup=100),
    "StochasticWeightAveraging": lambda: built_in.StochasticWeightAveraging(0.05, 2, 1),
    "TQDMProgressBar": built_in.TQDMProgressBar,
    "ThroughputMonitor": lambda: built_in.ThroughputMonitor(lambda batch: len(batch[0])),
    "Timer": lambda: built_in.Timer("00:01:00:00"),
}
if hasattr(built_in, "WeightAveraging"):
    CALLBACKS["WeightAveraging"] = built_in.WeightAveraging
    CALLBACKS["EMAWeightAveraging"] = lambda: built_in.EMAWeightAveraging(decay=0.5)


@pytest.mark.parametrize("name", CALLBACKS)
def test_built_in_callbacks_give_the_cpus_result(name):
    flags = {"enable_progress_bar": "ProgressBar" in name, "logger": CSVLogger("."), "log_every_n_steps": 1}
    flags["enable_checkpointing"] = "Checkpoint" in name
    if name == "ThroughputMonitor":  # in Lightning 2.3 its clock may run backwards after a validation, on any device
        flags["check_val_every_n_epoch"] = 4
    cpu, ipu = fit_both(Finetuned, val=loader, callbacks=lambda: [CALLBACKS[name]()], max_epochs=4, **flags)
    torch.testing.assert_close(ipu.callback_metrics["val_loss"], cpu.callback_metrics["val_loss"])


@pytest.mark.parametrize(
    ("flags", "match"),
    [
        ({"sync_batchnorm": True, "devices": 2}, "`sync_batchnorm=True` cannot"),
        ({"detect_anomaly": True}, "`detect_anomaly=True` cannot"),
        ({"num_nodes": 2}, "`num_nodes=2` needs a process on each host"),
    ],
)
def test_what_cannot_work_is_refused(flags, match):
    assert_refused(Shifted(), match, **flags)


def test_fetching_in_the_step_is_refused():
    class Fetching(Regressor):
        def training_step(self, dataloader_iter):
            raise AssertionError

    assert_refused(Fetching(), "dataloader_iter")


@pytest.mark.parametrize(
    ("callback", "most_compiles"),
    [
        (lambda: built_in.GradientAccumulationScheduler({0: 4, 1: 2, 3: 1}), 3),
        (
            lambda: built_in.ModelPruning(
                "l1_unstructured", [], ["weight"], amount=0.2, use_lottery_ticket_hypothesis=False
            ),
            3,
        ),
        (lambda: built_in.StochasticWeightAveraging(0.05, 2, 1), 3),
    ],
    ids=["accumulation", "pruning", "averaging with batch norm"],
)
@pytest.mark.parametrize("whole_step", [False, True], ids=["native", "whole step"])
def test_callbacks_that_change_the_program(callback, most_compiles, whole_step):
    flags = {"ipu": {"strategy": IPUStrategy(whole_step=whole_step)}, "max_epochs": 4, "val": loader}
    _, ipu = fit_both(Shifted, callbacks=lambda: [callback()], **flags)
    assert compiles(ipu).count("train") <= most_compiles


@pytest.mark.parametrize(
    "flags",
    [{"profiler": "simple"}, {"profiler": "pytorch"}, {"fast_dev_run": 2}, {"overfit_batches": 2}, {"barebones": True}],
)
def test_trainer_flags(flags):
    cpu, ipu = fit_both(Validated, val=loader, **flags)
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)


class Tunable(Validated):
    def __init__(self):
        super().__init__()
        self.lr, self.batch_size = 0.01, 2

    def train_dataloader(self):
        return loader(64, self.batch_size)

    def val_dataloader(self):
        return loader()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


def test_the_learning_rate_finder_equals_the_cpus():
    models, curves = [Tunable(), Tunable()], []
    for model, trainer in zip(models, (cpu_trainer(limit_val_batches=0), ipu_trainer(limit_val_batches=0))):
        curves.append(Tuner(trainer).lr_find(model, num_training=20, min_lr=1e-4, max_lr=0.1).results["loss"])
        trainer.fit(model)
    assert curves[1] == pytest.approx(curves[0], rel=1e-4)
    assert_same_weights(*models, atol=1e-4)


def test_the_batch_size_finder_leaves_the_model_as_it_was():
    model = Tunable()
    Tuner(ipu_trainer(limit_val_batches=0)).scale_batch_size(model, steps_per_trial=1, max_trials=3)
    assert model.batch_size > 2
    assert_same_weights(model, Tunable(), atol=0)
