"""Samples per second from the data set to the executor's call, with the cast to float16.

Ours is a whole Trainer step around a stock DataLoader, so it includes Lightning's loop and the check for overflow.
"""

from typing import Callable, Iterator

import poptorch
from torch.utils.data import DataLoader, Dataset

from .. import models
from ..results import HOST, Result, at_least, medians
from ..timing import HostClock, Schedule, ratios
from ..workers import Worker, take_turns

K, BATCH_SIZE, IMAGE = 64, 16, (3, 32, 32)
DISTINCT_IMAGES = 8192  # more than the caches hold
PEER = "poptorch.DataLoader"


def _images(schedule: Schedule) -> Dataset:
    return models.Cycled(models.random_samples(DISTINCT_IMAGES, IMAGE), schedule.steps * K * BATCH_SIZE)


def trainer_loop(schedule: Schedule, report: Callable[[float], None]) -> None:
    module = models.Classifier(models.PooledHead(IMAGE[0], models.CLASSES))
    trainer = models.ipu_trainer(K, precision="16-mixed", limit_val_batches=0)
    with HostClock(schedule, report).watching_executors():
        trainer.fit(module, DataLoader(_images(schedule), BATCH_SIZE, shuffle=True))


def bare_loop(schedule: Schedule, report: Callable[[float], None]) -> None:
    model = models.WithLoss(models.PooledHead(IMAGE[0], models.CLASSES))
    options = poptorch.Options().deviceIterations(K)
    executor = poptorch.trainingModel(model, options, models.adam(model))
    with HostClock(schedule, report).watching_executors():
        for images, labels in poptorch.DataLoader(options, _images(schedule), BATCH_SIZE, shuffle=True):
            executor(images.half(), labels)
    executor.destroy()


def measure(quick: bool) -> Iterator[Result]:
    schedule = Schedule(rounds=3 if quick else 41, timed_steps=5, warm_up_steps=1)
    with Worker() as ours, Worker() as bare:
        loops = {"ours": ours.stream(trainer_loop, schedule), PEER: bare.stream(bare_loop, schedule)}
        seconds = take_turns(loops, schedule.rounds)
    rates = {name: [K * BATCH_SIZE / each for each in rounds] for name, rounds in seconds.items()}
    note = f"{medians(rates, 'samples/s')}; batches of {BATCH_SIZE} images of {'x'.join(map(str, IMAGE))}, shuffled"
    yield Result(
        f"Samples per second / {PEER}'s, K = {K}", HOST, ratios(rates["ours"], rates[PEER]), at_least(0.9), note
    )
