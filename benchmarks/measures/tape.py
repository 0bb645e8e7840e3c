"""The Python of a step on a known tape, beside a forward pass on meta tensors, which is the other way to trace it."""

import time
from functools import partial
from typing import Callable, Iterator, NamedTuple, Sequence

from torch import Tensor, nn
from torch.utils.data import TensorDataset

from .. import models
from ..results import HOST, Result, at_most, medians
from ..timing import cpu_seconds, ratios
from ..workers import Worker, take_turns

WARM_UP = 2

Report = Callable[[float], None]


class Case(NamedTuple):
    name: str
    network: Callable[[], nn.Module]
    samples: Callable[[int], TensorDataset]


CASES = (
    Case("ResNet-18", models.resnet18, partial(models.random_samples, shape=(3, 8, 8))),
    Case("12-layer transformer", partial(models.SmallTransformer, layers=12), models.random_sentences),
)


def on_tape(case: Case, rounds: int, report: Report) -> None:
    seconds = []

    class Timed(models.Classifier):
        def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
            started = time.process_time()
            outputs = self.network(batch[0])
            seconds.append(time.process_time() - started)
            return outputs.mean()

        def on_train_batch_end(self, outputs: Tensor, batch: Sequence[Tensor], batch_idx: int) -> None:
            if batch_idx >= WARM_UP:
                report(seconds[-1])

    batches = models.ReadyMade(case.samples(2), WARM_UP + rounds)
    models.ipu_trainer(limit_val_batches=0).fit(Timed(case.network()), batches)


def on_meta(case: Case, rounds: int, report: Report) -> None:
    network, inputs = case.network().to("meta"), case.samples(2).tensors[0].to("meta")
    for count in range(WARM_UP + rounds):
        seconds = cpu_seconds(network, inputs)
        if count >= WARM_UP:
            report(seconds)


def measure(quick: bool) -> Iterator[Result]:
    rounds = 3 if quick else 15
    with Worker() as tape, Worker() as meta:
        for case in CASES:
            loops = {"tape": tape.stream(on_tape, case, rounds), "meta": meta.stream(on_meta, case, rounds)}
            seconds = take_turns(loops, rounds)
            label = f"Pass over the tape / on meta tensors, {case.name}"
            values = ratios(seconds["tape"], seconds["meta"])
            yield Result(label, HOST, values, at_most(1 / 30), medians(seconds, "ms", 1e3))
