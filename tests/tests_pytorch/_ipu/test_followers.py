"""In a whole step, torch's optimizers run their Python for one weight of each kind, and all get the CPU's update."""

from functools import partial

import pytest
import torch
from pytorch_lightning._ipu.tape.recorder import Recorder
from pytorch_lightning.strategies import IPUStrategy
from torch import optim

from tests_pytorch.helpers.ipu import Hooks, Regressor, compiles, fit_both, ipu_trainer, loader
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)

OPTIMIZERS = [
    partial(optim.Adadelta, weight_decay=0.1),
    partial(optim.Adagrad, lr_decay=0.1),
    partial(optim.Adam, lr=0.01, amsgrad=True, maximize=True),
    partial(optim.Adam, lr=0.01, weight_decay=0.1, foreach=True),
    partial(optim.Adamax, lr=0.01),
    partial(optim.AdamW, lr=0.01),
    partial(optim.RAdam, lr=0.01),
    partial(optim.RMSprop, momentum=0.5, centered=True, eps=1e-3),
    partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
]


class Uneven(Regressor):
    """It has two groups, and its last bias gets no gradient in some batches, so the counts of steps differ."""

    def training_step(self, batch, batch_idx):
        self.net[2].bias.requires_grad_(batch_idx % 4 != 2)
        return self.loss(batch)

    def configure_optimizers(self):
        first, *others = self.parameters()
        optimizer = self.make_optimizer([{"params": others}, {"params": [first], "lr": 0.03}])
        return [optimizer], [{"scheduler": optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


def as_whole_step(make_model, **flags):
    return fit_both(make_model, lambda: loader(48), ipu={"strategy": IPUStrategy(whole_step=True)}, **flags)


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
def test_weights_and_state_are_the_cpus(make_optimizer):
    cpu, ipu = as_whole_step(lambda: Uneven(make_optimizer))
    expected, actual = (each.strategy.optimizer_state(each.optimizers[0])["state"] for each in (cpu, ipu))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4, check_dtype=False)


def test_a_setting_that_changes_the_formula_reaches_every_weight():
    def decay(module, batch, batch_idx):
        module.trainer.optimizers[0].param_groups[0]["weight_decay"] = 0.5 * (batch_idx // 3 % 2)

    make_optimizer = partial(optim.Adam, lr=0.01)
    as_whole_step(lambda: Regressor(make_optimizer), callbacks=lambda: [Hooks(on_train_batch_start=decay)])


def test_a_hook_of_the_optimizer_sees_all_weights(monkeypatch):
    # In torch 2.0, an earlier `torch.compile` in the process has taken the hooks' wrapper off.
    monkeypatch.setattr(optim.Adam, "step", optim.Optimizer.profile_hook_step(optim.Adam.step))
    counts = []

    def make_optimizer(parameters):
        optimizer = optim.Adam(parameters)
        optimizer.register_step_post_hook(lambda own, *_: counts.append(len(own.param_groups[0]["params"])))
        return optimizer

    as_whole_step(lambda: Regressor(make_optimizer))
    assert len(counts) >= 24
    assert set(counts) == {4}


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "16-true"])
def test_the_python_runs_for_one_weight_and_the_program_stays(precision, monkeypatch):
    names, record = [], Recorder.record
    monkeypatch.setattr(Recorder, "record", lambda *args, **kwargs: names.append(args[2]) or record(*args, **kwargs))
    trainer = ipu_trainer(strategy=IPUStrategy(whole_step=True), precision=precision)
    trainer.fit(Regressor(partial(optim.Adam, lr=0.01)), loader(4 * 30))
    assert names.count("addcdiv_") <= 30 + 3 * 3
    assert compiles(trainer) == ["train"]
