"""Samples per second from the data set to the executor's call, with the cast to float16.

Ours is a whole Trainer step around a stock DataLoader, so it includes Lightning's loop and the check for overflow.
"""

from typing import Callable, Iterator

import poptorch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from .. import models
from ..results import HOST, Result, at_least, medians
from ..timing import HostClock, Schedule, ratios
from ..workers import Worker, take_turns

PER_CALL, BATCH_SIZE, IMAGE = 64, 16, (3, 32, 32)
DISTINCT_IMAGES = 8192  # more than the caches hold
PEER = "poptorch.DataLoader"


def _network() -> nn.Module:
    """A weight meets the images, so that they have to go to the device."""
    return nn.Sequential(nn.Conv2d(IMAGE[0], 4, 1, stride=8, bias=False), models.PooledHead(4, models.CLASSES))


def _images(schedule: Schedule) -> Dataset:
    return models.Cycled(models.random_samples(DISTINCT_IMAGES, IMAGE), schedule.steps * PER_CALL * BATCH_SIZE)


def trainer_loop(schedule: Schedule, static_graph: bool, report: Callable[[float], None]) -> None:
    module = models.Classifier(_network())
    trainer = models.ipu_trainer(PER_CALL, static_graph, precision="16-mixed", limit_val_batches=0)
    with HostClock(schedule, report).watching_executors():
        trainer.fit(module, DataLoader(_images(schedule), BATCH_SIZE, shuffle=True))


def bare_loop(schedule: Schedule, report: Callable[[float], None]) -> None:
    model = models.WithLoss(_network())
    options = poptorch.Options().deviceIterations(PER_CALL)
    executor = poptorch.trainingModel(model, options, models.adam(model))
    with HostClock(schedule, report).watching_executors():
        for images, labels in poptorch.DataLoader(options, _images(schedule), BATCH_SIZE, shuffle=True):
            executor(images.half(), labels)
    executor.destroy()


def measure(quick: bool) -> Iterator[Result]:
    schedule = Schedule(rounds=3 if quick else 25, timed_steps=5, warm_up_steps=1)
    with Worker() as ours, Worker() as static, Worker() as bare:
        loops = {
            "default": ours.stream(trainer_loop, schedule, False),
            "static": static.stream(trainer_loop, schedule, True),
            PEER: bare.stream(bare_loop, schedule),
        }
        seconds = take_turns(loops, schedule.rounds)
    rates = {name: [PER_CALL * BATCH_SIZE / each for each in rounds] for name, rounds in seconds.items()}
    note = f"{medians(rates, 'samples/s')}; batches of {BATCH_SIZE} images of {'x'.join(map(str, IMAGE))}, shuffled"
    label = f"Samples per second / {PEER}'s"
    yield Result(label, HOST, ratios(rates["default"], rates[PEER]), at_least(0.75), note)
    yield Result(f"{label}, static", HOST, ratios(rates["static"], rates[PEER]), at_least(0.75))
