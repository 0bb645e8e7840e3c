"""Host time per step, outside the executor's call, over that of a bare PopTorch loop.

The batch is ready-made. The floor is the installed Lightning's loop around a step that does nothing. It has no device
to evict its caches, so with a large model nobody can reach it on the emulator.
"""

from functools import partial
from typing import Any, Callable, Iterator, NamedTuple, Tuple

import poptorch
import torch
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import Tensor, nn

from .. import models
from ..peers import LIGHTNING_2_0, PeerUnavailable
from ..results import HOST, Result, at_most, medians
from ..timing import HostClock, Schedule, ratios
from ..workers import Worker, take_turns

TARGET = at_most(0.9)
PEER = LIGHTNING_2_0.version
Report = Callable[[float], None]


class Case(NamedTuple):
    name: str
    network: Callable[[], nn.Module]
    optimizer: Callable[[nn.Module], torch.optim.Optimizer]
    sample_shape: Tuple[int, ...]
    schedule: Schedule

    @property
    def label(self) -> str:
        return f"Host time per step / {PEER}'s, {self.name}"

    def batches(self) -> models.ReadyMade:
        return models.ReadyMade(models.random_samples(2, self.sample_shape), self.schedule.steps)


CASES = (
    Case(
        "one linear layer",
        partial(nn.Linear, 32, models.CLASSES),
        models.adam,
        (32,),
        Schedule(25, 100, 10),
    ),
    Case(
        "ResNet-18 in 62 groups", models.resnet18, models.adam_with_a_group_per_parameter, (3, 8, 8), Schedule(9, 4, 1)
    ),
)


def trainer_loop(case: Case, report: Report) -> None:
    trainer = models.ipu_trainer(limit_val_batches=0)
    with HostClock(case.schedule, report).watching_executors():
        trainer.fit(models.Classifier(case.network(), case.optimizer), case.batches())


def bare_loop(case: Case, report: Report) -> None:
    model = models.WithLoss(case.network())
    executor = poptorch.trainingModel(model, optimizer=case.optimizer(model))
    with HostClock(case.schedule, report).watching_executors():
        for batch in case.batches():
            executor(*batch)
    executor.destroy()


class _EmptySteps(SingleDeviceStrategy):
    def __init__(self, clock: HostClock) -> None:
        super().__init__("cpu")
        self._clock, self._loss = clock, torch.zeros(())

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        return batch

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        return closure()

    def training_step(self, *args: Any) -> Tensor:
        self._clock.enter_device()
        self._clock.leave_device()
        return self._loss

    def backward(self, *args: Any, **kwargs: Any) -> None:
        pass


class _WithoutGradients(models.Classifier):
    def optimizer_zero_grad(self, *args: Any) -> None:
        pass


def empty_loop(case: Case, report: Report) -> None:
    strategy = _EmptySteps(HostClock(case.schedule, report))
    trainer = models.plain_trainer(accelerator="cpu", strategy=strategy, limit_val_batches=0)
    trainer.fit(_WithoutGradients(case.network(), case.optimizer), case.batches())


def _compare(case: Case, ours: Worker, peer: Worker, bare: Worker, floor: Worker) -> Iterator[Result]:
    loops = {
        "ours": ours.stream(trainer_loop, case),
        PEER: peer.stream(trainer_loop, case),
        "floor": floor.stream(empty_loop, case),
        "bare": bare.stream(bare_loop, case),
    }
    seconds = take_turns(loops, case.schedule.rounds)
    added = {name: [own - base for own, base in zip(seconds[name], seconds["bare"])] for name in ("ours", PEER)}
    figures = medians({**added, "floor": seconds["floor"], "bare loop": seconds["bare"]}, "us", 1e6)
    note = f"{figures}; {case.schedule.rounds} rounds of {case.schedule.timed_steps} steps"
    yield Result(case.label, HOST, ratios(added["ours"], added[PEER]), TARGET, note)
    yield Result(f"Lightning's empty loop / {PEER}'s, {case.name}", HOST, ratios(seconds["floor"], added[PEER]))


def measure(quick: bool) -> Iterator[Result]:
    waiting = [case._replace(schedule=case.schedule._replace(rounds=3)) if quick else case for case in CASES]
    try:
        with Worker() as ours, Worker(LIGHTNING_2_0) as peer, Worker() as bare, Worker() as floor:
            while waiting:
                yield from _compare(waiting[0], ours, peer, bare, floor)
                waiting.pop(0)
    except PeerUnavailable as reason:
        yield from (Result(case.label, HOST, [], TARGET, str(reason)) for case in waiting)
