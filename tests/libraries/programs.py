"""A program is a function that fits a tiny random model with the Trainer that it is given, and returns the module."""

from typing import Callable, NamedTuple

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset


class Program(NamedTuple):
    library: str
    name: str
    fit: Callable
    is_quick: bool

    @property
    def id(self):
        return f"{self.library}: {self.name}"


PROGRAMS = []


def program(library, name, quick=False):
    def register(fit):
        PROGRAMS.append(Program(library, name, fit, quick))
        return fit

    return register


class Trained(pl.LightningModule):
    """Trains ``network`` on ``loss(network, batch)``, and validates with the same."""

    def __init__(self, network, loss, optimizer=lambda weights: torch.optim.SGD(weights, lr=0.02)):
        super().__init__()
        self.network, self.loss, self.make_optimizer = network, loss, optimizer

    def training_step(self, batch, batch_idx):
        loss = self.loss(self.network, batch)
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=1)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(self.network, batch), batch_size=1)

    def configure_optimizers(self):
        return self.make_optimizer([weight for weight in self.parameters() if weight.requires_grad])


def images(size=16, classes=4, count=16, batch_size=4):
    return DataLoader(TensorDataset(torch.randn(count, 3, size, size), torch.randint(classes, (count,))), batch_size)
