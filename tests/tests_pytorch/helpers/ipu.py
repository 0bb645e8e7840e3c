"""A small regression problem, and Trainers for it on the CPU and on the IPU."""

import copy
import gc
import random
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.strategies import IPUStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "max_epochs": 1,
}


def drawn(count, **choices):
    """Runs a test for so many seeded draws, each with one of the choices for every argument."""
    generator = random.Random(0)
    examples = [[generator.choice(each) for each in choices.values()] for _ in range(count)]
    return pytest.mark.parametrize(list(choices), examples)


def samples(count=32, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(torch.randn(count, 4, generator=generator), torch.randn(count, 2, generator=generator))


def loader(count=32, batch_size=4, **kwargs):
    return DataLoader(samples(count), batch_size=batch_size, **kwargs)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.01)


class Regressor(LightningModule):
    def __init__(self, optimizer=sgd):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
        self.make_optimizer = optimizer

    def forward(self, inputs):
        return self.net(inputs)

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self(batch[0])

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Validated(Regressor):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))


def with_step(step, base=Regressor):
    class Model(base):
        def training_step(self, batch, batch_idx):
            return step(self, batch, batch_idx)

    return Model


class Slope(LightningModule):
    """The gradient of its one weight is the mean of the batch."""

    def __init__(self, lr=1.0):
        super().__init__()
        self.weight, self.lr = nn.Parameter(torch.zeros(())), lr

    def training_step(self, batch, batch_idx):
        return self.weight * batch.mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


class Hooks(Callback):
    """A callback from functions, which get the hook's arguments after the trainer."""

    def __init__(self, **hooks):
        for name, function in hooks.items():
            setattr(self, name, lambda trainer, *args, function=function, **kwargs: function(*args, **kwargs))

    def __getstate__(self):
        return {}


def cpu_trainer(**kwargs):
    return Trainer(**{"accelerator": "cpu", "devices": 1, **QUIET, **kwargs})


def ipu_trainer(devices=1, device_iterations=1, **kwargs):
    if device_iterations > 1:
        kwargs["strategy"] = IPUStrategy(device_iterations=device_iterations)
    return Trainer(**{"accelerator": "ipu", "devices": devices, **QUIET, **kwargs})


def assert_same_weights(actual, expected, atol=1e-5):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=atol, rtol=0, check_dtype=False)


def fit_both(make_model, make_data=loader, *, callbacks=list, val=None, ipu=None, atol=1e-5, **kwargs):
    """Fits on the CPU and on the IPU from one seed, and compares the weights. Returns the two Trainers."""
    trainers = [
        cpu_trainer(callbacks=callbacks(), **kwargs),
        ipu_trainer(callbacks=callbacks(), **{**kwargs, **(ipu or {})}),
    ]
    for trainer in trainers:
        model = make_model()
        torch.manual_seed(2)
        trainer.fit(model, make_data(), val and val())
    assert_same_weights(trainers[1].lightning_module, trainers[0].lightning_module, atol)
    return trainers


def fit_with_replicas(make_model, replicas, accumulation=1, make_data=loader, *, ipu=None, **kwargs):
    """Like ``fit_both``. On the CPU, accumulation takes the place of the replicas."""
    flags = {"devices": replicas, "accumulate_grad_batches": accumulation, **(ipu or {})}
    return fit_both(make_model, make_data, accumulate_grad_batches=replicas * accumulation, ipu=flags, **kwargs)


def assert_refused(model, match, data=None, error=MisconfigurationException, **kwargs):
    """The fit must fail with this message, and before the first update. Returns the message."""
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=match) as raised:
        ipu_trainer(**kwargs).fit(model, loader() if data is None else data)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    return str(raised.value)


@contextmanager
def warnings_about(text):
    """Yields a list that afterwards holds the messages that contain ``text``."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if text in str(warning.message)]


@contextmanager
def small_heap():
    """Hides the objects of earlier tests from the search for views of the weights, which then takes no time."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def compiles(trainer):
    return [compilation.stage.value for compilation in trainer.strategy.compilations]
