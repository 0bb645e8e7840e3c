import copy
import math
import os
import pickletools
import zipfile
from functools import partial

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins import IPUPrecision
from torch import nn
from torch.utils.data import DataLoader

from tests_pytorch.helpers.ipu import (
    Hooks,
    Regressor,
    Validated,
    adam,
    assert_same_weights,
    cpu_trainer,
    drawn,
    fit_both,
    ipu_trainer,
    loader,
    samples,
)
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    "adam": adam,
    "adamw": partial(torch.optim.AdamW, lr=0.01),
    "adagrad": torch.optim.Adagrad,
    "nadam": torch.optim.NAdam,
    "rmsprop": partial(torch.optim.RMSprop, lr=0.003, momentum=0.5, eps=1e-4),
}


class Scheduled(Validated):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]


def saving(make_trainer, folder, **kwargs):
    """A Trainer that leaves ``{folder}/{epoch}.ckpt`` behind after every epoch."""
    checkpoint = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, auto_insert_metric_name=False)
    return make_trainer(callbacks=checkpoint, enable_checkpointing=True, **kwargs)


@drawn(
    10,
    b=range(1, 4),
    d=range(1, 4),
    g=range(1, 4),
    r=[1, 2, 4],
    steps=range(1, 3),
    extra=range(0, 51),
    name=sorted(OPTIMIZERS),
    stop=range(0, 2),
)
def test_any_resumed_run_equals_the_cpu(tmp_path_factory, b, d, g, r, steps, extra, name, stop):
    per_step, folder = b * d * g * r, tmp_path_factory.mktemp("run")
    data, val = samples(steps * per_step + extra % per_step), loader(1 + extra, b)
    expected, actual = Scheduled(OPTIMIZERS[name]), Scheduled(OPTIMIZERS[name])
    cpu = cpu_trainer(max_epochs=3, accumulate_grad_batches=g * r)
    cpu.fit(expected, DataLoader(data, b), val)

    make = partial(ipu_trainer, r, d, accumulate_grad_batches=g)
    saving(make, folder, max_epochs=stop + 1).fit(Scheduled(OPTIMIZERS[name]), DataLoader(data, b), val)
    ipu = make(max_epochs=3)
    ipu.fit(actual, DataLoader(data, b), val, ckpt_path=folder / f"{stop}.ckpt")
    assert_same_weights(actual, expected, atol=1e-4)
    assert ipu.global_step == 3 * math.ceil(cpu.global_step / 3 / d)
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("first", "second"), [(ipu_trainer, cpu_trainer), (cpu_trainer, ipu_trainer)])
def test_checkpoints_move_between_ipu_and_cpu(name, first, second):
    expected, actual = Scheduled(OPTIMIZERS[name]), Scheduled(OPTIMIZERS[name])
    saving(first, "saved", max_epochs=3, accumulate_grad_batches=2).fit(expected, loader(), loader())
    trainer = second(max_epochs=3, accumulate_grad_batches=2)
    trainer.fit(actual, loader(), loader(), ckpt_path="saved/0.ckpt")
    assert_same_weights(actual, expected)
    assert trainer.global_step == 12


@pytest.mark.parametrize("first", [cpu_trainer, ipu_trainer])
def test_a_checkpoint_from_within_an_epoch_resumes_as_on_the_cpu(first):
    stopped = first(max_steps=1, accumulate_grad_batches=2)
    stopped.fit(Regressor(adam), loader())
    stopped.save_checkpoint("within.ckpt")
    expected, actual = Regressor(adam), Regressor(adam)
    cpu_trainer(max_epochs=2, accumulate_grad_batches=2).fit(expected, loader(), ckpt_path="within.ckpt")
    ipu_trainer(max_epochs=2, accumulate_grad_batches=2).fit(actual, loader(), ckpt_path="within.ckpt")
    assert_same_weights(actual, expected)


class Noisy(Scheduled):
    def __init__(self, optimizer=adam):
        super().__init__(optimizer)
        self.net.insert(1, nn.Dropout(0.5))
        self.net.insert(1, nn.BatchNorm1d(8))


@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [("adam", [32]), ("adam", [16]), ("adam", ["16-true", "auto"]), ("nadam", [32]), ("nadam", [16])],
    ids=str,
)
def test_resuming_is_exact_with_dropout(optimizer, settings):
    whole, resumed, reseeded = (Noisy(OPTIMIZERS[optimizer]) for _ in range(3))
    precision = partial(IPUPrecision, *settings)
    saving(ipu_trainer, "saved", max_epochs=3, plugins=precision()).fit(whole, loader(), loader())
    torch.manual_seed(99)
    ipu_trainer(max_epochs=3, plugins=precision()).fit(resumed, loader(), loader(), ckpt_path="saved/0.ckpt")
    assert_same_weights(resumed, whole, atol=0)
    ipu_trainer(max_epochs=3, plugins=precision()).fit(reseeded, loader(), loader())
    assert not torch.equal(reseeded.net[0].weight, whole.net[0].weight)


def test_the_hosts_seed_decides_the_devices():
    first, second = Noisy(), Noisy()
    for model in (first, second):
        torch.manual_seed(5)
        ipu_trainer().fit(model, loader(), loader())
    assert_same_weights(first, second, atol=0)


@pytest.mark.parametrize("own_optimizer", [False, True])
def test_a_checkpoint_needs_only_torch(poptorch, own_optimizer):
    saving(ipu_trainer, "saved").fit(Noisy(poptorch.optim.Adam if own_optimizer else adam), loader(), loader())
    assert os.listdir("saved") == ["0.ckpt"]
    with zipfile.ZipFile("saved/0.ckpt") as archive:
        (name,) = [name for name in archive.namelist() if name.endswith("data.pkl")]
        names = {argument for code, argument, _ in pickletools.genops(archive.read(name)) if code.name == "GLOBAL"}
    assert {name.split()[0] for name in names} <= {"torch", "torch._utils", "collections"}


class OldWrapper(nn.Module):
    def __init__(self, attribute, module):
        super().__init__()
        self.add_module(attribute, module)

    def forward(self, inputs, targets):
        return next(self.children()).loss((inputs, targets))


@pytest.mark.parametrize("attribute", ["_forward_module", "module"])
@pytest.mark.parametrize(("name", "scaling"), [("Adam", 1.0), ("SGD", 4.0)])
def test_device_state_of_the_earlier_integrations_loads(poptorch, attribute, name, scaling):
    chosen = {"lr": 0.01, **({"momentum": 0.9} if name == "SGD" else {})}
    make = partial(getattr(torch.optim, name), **chosen)
    expected, old, actual = Regressor(make), Regressor(), Regressor(make)
    saving(cpu_trainer, "saved", max_epochs=2).fit(expected, loader())

    optimizer = getattr(poptorch.optim, name)(old.parameters(), loss_scaling=scaling, **chosen)
    executor = poptorch.trainingModel(OldWrapper(attribute, old), optimizer=optimizer)
    for batch in loader():
        executor(*batch)
    checkpoint = {**torch.load("saved/0.ckpt"), "optimizer_states": [optimizer.state_dict()]}
    executor.destroy()
    torch.save(checkpoint, "old.ckpt")

    ipu_trainer(max_epochs=2).fit(actual, loader(), ckpt_path="old.ckpt")
    assert_same_weights(actual, expected)


@pytest.mark.parametrize(
    ("state", "expectation"),
    [
        ({"state": {}}, pytest.warns(UserWarning, match="holds no optimizer state")),
        ({"state": {}, "ipu_state": {"Accl1___other": torch.ones(1)}}, pytest.raises(Exception, match="fits no param")),
        ({"state": {0: {"step": torch.ones(()), "exp_avg": torch.ones(3)}}}, pytest.raises(Exception, match=r"\(3,\)")),
    ],
)
def test_missing_or_foreign_optimizer_state_is_reported(state, expectation):
    saving(cpu_trainer, "saved").fit(Regressor(adam), loader())
    checkpoint = torch.load("saved/0.ckpt")
    checkpoint["optimizer_states"][0].update(state)
    torch.save(checkpoint, "edited.ckpt")
    with expectation:
        ipu_trainer(max_epochs=2).fit(Regressor(adam), loader(), ckpt_path="edited.ckpt")


def test_a_callback_can_roll_the_optimizer_back():
    def callbacks():
        saved = []

        def roll_back(module):
            optimizer = module.trainer.optimizers[0]
            saved.append(copy.deepcopy(optimizer.state_dict()))
            optimizer.load_state_dict(copy.deepcopy(saved[0]))

        return [Hooks(on_train_epoch_start=roll_back)]

    fit_both(lambda: Regressor(adam), callbacks=callbacks, max_epochs=3)


def test_the_random_state_of_another_device_falls_back_to_its_seed():
    saving(ipu_trainer, "saved").fit(Regressor(), loader())
    checkpoint = torch.load("saved/0.ckpt")
    checkpoint["optimizer_states"][0]["ipu_extra_state"] = [
        {"seed": "1", "rng_state": torch.arange(7), "variables": {}}
    ]
    torch.save(checkpoint, "edited.ckpt")
    trainer = ipu_trainer(max_epochs=2)
    with pytest.warns(UserWarning, match="another kind or number of IPUs"):
        trainer.fit(Regressor(), loader(), ckpt_path="edited.ckpt")
    assert trainer.global_step == 16
