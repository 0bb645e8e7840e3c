"""In a whole step, torch's optimizers run their Python for one weight of each kind, and all get the CPU's update."""

from functools import partial

import pytest
import torch
from pytorch_lightning._ipu.tape.recorder import Recorder
from pytorch_lightning._ipu.update.optimizers import OptimizerSteps
from pytorch_lightning.strategies import IPUStrategy
from torch import optim
from torch.utils.data import DataLoader

from tests_pytorch.helpers.ipu import (
    Hooks,
    Regressor,
    assert_same_weights,
    compiles,
    cpu_trainer,
    fit_both,
    ipu_trainer,
    loader,
)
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
#: With `foreach`, torch adds the momentum to the gradient itself, and then every weight needs the optimizer's Python.
NESTEROV = partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True)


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


class Scheduled(Regressor):
    """Its step can be replayed, so that its updates are repeated."""

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True)
        return loss

    configure_optimizers = Uneven.configure_optimizers


def assert_same_fit(make_model, batches=50, replicas=1, iterations=1, accumulation=1, **flags):
    strategy = IPUStrategy(whole_step=True, device_iterations=iterations)
    ipu = {"strategy": strategy, "devices": replicas, "accumulate_grad_batches": accumulation}
    cpu, ipu = fit_both(
        make_model, lambda: loader(4 * batches), ipu=ipu, accumulate_grad_batches=replicas * accumulation, **flags
    )
    expected, actual = (each.strategy.optimizer_state(each.optimizers[0])["state"] for each in (cpu, ipu))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4, check_dtype=False)
    torch.testing.assert_close(dict(ipu.callback_metrics), dict(cpu.callback_metrics), atol=1e-5, rtol=1e-4)


@pytest.fixture
def recorded_updates(monkeypatch):
    """Gets an entry for each update that goes onto the tape."""
    updates, record = [], OptimizerSteps.step
    monkeypatch.setattr(OptimizerSteps, "step", lambda *args, **kwargs: updates.append(0) or record(*args, **kwargs))
    return updates


@pytest.mark.parametrize(("replicas", "accumulation"), [(1, 1), (1, 3), (2, 2)])
@pytest.mark.parametrize("make_optimizer", [*OPTIMIZERS[:-1], NESTEROV])
def test_a_repeated_update_is_the_cpus(make_optimizer, replicas, accumulation, recorded_updates):
    batches = 20 * replicas * accumulation + 1
    assert_same_fit(lambda: Scheduled(make_optimizer), batches, replicas, accumulation=accumulation)
    assert len(recorded_updates) <= 8


def test_repeated_updates_may_share_a_call(recorded_updates):
    assert_same_fit(lambda: Regressor(OPTIMIZERS[2]), iterations=4, accumulation=2)
    assert len(recorded_updates) <= 8


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_a_repeated_update_clips(algorithm, recorded_updates):
    assert_same_fit(lambda: Scheduled(NESTEROV), gradient_clip_val=0.05, gradient_clip_algorithm=algorithm)
    assert len(recorded_updates) <= 8


def last_state(trainer):
    return trainer.optimizers[0].state[trainer.lightning_module.net[2].bias]


def first_group(trainer):
    return trainer.optimizers[0].param_groups[0]


EDITS = {
    "clear the state": lambda trainer: trainer.optimizers[0].state.clear(),
    "clear one weight's state": lambda trainer: last_state(trainer).clear(),
    "change one count": lambda trainer: last_state(trainer)["step"].fill_(1),
    "scale one moment": lambda trainer: last_state(trainer)["exp_avg"].mul_(9),
    "replace one moment": lambda trainer: last_state(trainer).update(exp_avg=torch.ones(2)),
    "begin to decay": lambda trainer: first_group(trainer).update(weight_decay=0.5),
    "other betas": lambda trainer: first_group(trainer).update(betas=(0.5, 0.7)),
    "maximize": lambda trainer: first_group(trainer).update(maximize=True),
    "take a weight out": lambda trainer: trainer.optimizers[0].state.pop(first_group(trainer)["params"].pop(1)),
    "freeze a weight": lambda trainer: trainer.lightning_module.net[2].bias.requires_grad_(False),
    "begin to clip": lambda trainer: setattr(trainer, "gradient_clip_val", 0.01),
    "add a gradient hook": lambda trainer: trainer.lightning_module.net[2].bias.register_hook(torch.neg),
    "add a step hook": lambda trainer: trainer.optimizers[0].register_step_pre_hook(
        lambda optimizer, *_: first_group(trainer).update(lr=0.05)
    ),
}


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("name", EDITS)
def test_a_repeated_update_follows_a_hooks_edit(name, accumulation, monkeypatch):
    # In torch 2.0, an earlier `torch.compile` in the process has taken the hooks' wrapper off.
    monkeypatch.setattr(optim.Adam, "step", optim.Optimizer.profile_hook_step(optim.Adam.step))

    def hooks():
        return [Hooks(on_train_batch_start=lambda module, batch, index: index == 20 and EDITS[name](module.trainer))]

    make_optimizer = partial(optim.Adam, lr=0.01)
    assert_same_fit(lambda: Scheduled(make_optimizer), 40, accumulation=accumulation, callbacks=hooks)


def test_a_repeated_update_that_overflows_is_skipped(recorded_updates):
    batches = list(loader(4 * 30))
    spoiled = [*batches[:20], [batches[20][0], batches[20][1] * torch.inf], *batches[20:]]
    expected, actual = (Regressor(partial(optim.Adam, lr=0.01)) for _ in range(2))
    cpu, ipu = cpu_trainer(), ipu_trainer(strategy=IPUStrategy(whole_step=True), precision="16-mixed")
    cpu.fit(expected, DataLoader(batches, batch_size=None))
    ipu.fit(actual, DataLoader(spoiled, batch_size=None))
    assert_same_weights(actual, expected, atol=2e-3)
    assert [float(state["step"]) for state in ipu.optimizers[0].state.values()] == [30] * 4
    assert len(recorded_updates) <= 8
