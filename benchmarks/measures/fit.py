"""A whole `fit`, compile included, beside `Trainer(accelerator="cpu")` with the same flags and DataLoader.

A short fit of each kind comes first, so that neither pays for the modules that torch imports on first use.
"""

import gc
from functools import partial
from typing import Any, Callable, Iterator, NamedTuple

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

from .. import models
from ..results import EMULATOR, Result, at_least, medians
from ..timing import cpu_seconds, interleave, ratios
from ..workers import Worker


class Case(NamedTuple):
    name: str
    module: Callable[[], pl.LightningModule]
    samples: Callable[[int], TensorDataset]
    batch_size: int
    batches: int
    epochs: int
    device_iterations: int
    rounds: int
    least_speed_up: float


def _classifier(network: Callable[..., Any], *args: Any) -> pl.LightningModule:
    return models.Classifier(network(*args))


_VECTORS = partial(models.random_samples, shape=(784,))
_MLP = partial(_classifier, models.perceptron, 784, 128, 10), _VECTORS
_TRANSFORMER = partial(_classifier, models.SmallTransformer), models.random_sentences
_RESNET = partial(_classifier, models.resnet18), partial(models.random_samples, shape=models.IMAGE)
_GAN = partial(models.Gan, 784), _VECTORS
_MANY = Case("MLP, 16 iterations", *_MLP, 32, batches=640, epochs=2, device_iterations=16, rounds=4, least_speed_up=1.5)
CASES = (
    _MANY,
    Case("transformer", *_TRANSFORMER, 8, batches=100, epochs=2, device_iterations=1, rounds=4, least_speed_up=0.9),
    Case("ResNet-18", *_RESNET, 32, batches=32, epochs=1, device_iterations=1, rounds=2, least_speed_up=0.9),
    Case("whole-step GAN", *_GAN, 32, batches=200, epochs=2, device_iterations=1, rounds=3, least_speed_up=0.7),
)


def fit_seconds(case: Case, on_ipu: bool) -> float:
    torch.manual_seed(0)
    module = case.module()
    loader = DataLoader(case.samples(case.batches * case.batch_size), case.batch_size, shuffle=True)
    flags = {"max_epochs": case.epochs, "limit_val_batches": 0}
    if on_ipu:
        trainer = models.ipu_trainer(case.device_iterations, **flags)
    else:
        trainer = models.plain_trainer(accelerator="cpu", **flags)
    gc.collect()
    return cpu_seconds(trainer.fit, module, loader)


def measure(quick: bool) -> Iterator[Result]:
    with Worker() as worker:
        for on_ipu in (True, False):
            worker.run(fit_seconds, CASES[2]._replace(batches=2), on_ipu)
        for case in CASES:
            fit = partial(worker.run, fit_seconds, case)
            seconds = interleave({"ours": partial(fit, True), "CPU": partial(fit, False)}, 1 if quick else case.rounds)
            yield Result(
                f"Speed of fit / the CPU Trainer's, {case.name}",
                EMULATOR,
                ratios(seconds["CPU"], seconds["ours"]),
                at_least(case.least_speed_up),
                f"{medians(seconds, 's')}; {case.batches * case.epochs:,} updates of batch {case.batch_size}, Adam",
            )
