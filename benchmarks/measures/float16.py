"""A training step of ResNet-18 in float16, beside float32 and beside torch's own float16 on the CPU."""

from functools import lru_cache, partial
from typing import Callable, Iterator

import poptorch
import torch

from .. import models
from ..results import EMULATOR, Result, at_least, at_most, medians
from ..timing import cpu_seconds, interleave, ratios
from ..workers import Worker

#: The types of the inputs and of the weights.
PRECISIONS = {
    "32-true": (torch.float, torch.float),
    "16-mixed": (torch.half, torch.float),
    "16-true": (torch.half, torch.half),
}
EPSILON = 1e-4  # Adam's default is zero in float16


def _training(precision: str) -> tuple:
    input_type, weight_type = PRECISIONS[precision]
    torch.manual_seed(0)
    model = models.WithLoss(models.resnet18()).to(weight_type)
    images, labels = models.random_samples(models.BATCH_SIZE, models.IMAGE).tensors
    return model, (images.to(input_type), labels)


@lru_cache(maxsize=None)
def _emulated_step(precision: str) -> Callable[[], object]:
    model, batch = _training(precision)
    executor = poptorch.trainingModel(model, optimizer=poptorch.optim.Adam(model.parameters(), eps=EPSILON))
    executor(*batch)
    return partial(executor, *batch)


def emulated_seconds(precision: str) -> float:
    return cpu_seconds(_emulated_step(precision))


def native_seconds() -> float:
    model, batch = _training("16-true")
    optimizer = torch.optim.Adam(model.parameters(), eps=EPSILON)
    return cpu_seconds(lambda: (model(*batch).backward(), optimizer.step()))


def why_native_cannot_run() -> str:
    try:
        torch.nn.Conv2d(1, 1, 1).half()(torch.ones(1, 1, 1, 1).half())
    except RuntimeError as error:
        return f"does not apply: torch {torch.__version__} has no float16 convolution on the CPU ({error})"
    return ""


def measure(quick: bool) -> Iterator[Result]:
    with Worker() as worker:
        steps = {precision: partial(worker.run, emulated_seconds, precision) for precision in PRECISIONS}
        seconds = interleave(steps, 3 if quick else 21)
        for precision in ("16-mixed", "16-true"):
            note = medians({name: seconds[name] for name in (precision, "32-true")}, "ms", 1e3)
            values = ratios(seconds[precision], seconds["32-true"])
            yield Result(f"Time of a step at {precision} / float32's, ResNet-18", EMULATOR, values, at_most(1.2), note)

        label, obstacle = "Speed at 16-true / torch's own float16, ResNet-18", worker.run(why_native_cannot_run)
        if obstacle:
            yield Result(label, EMULATOR, [], note=obstacle)
            return
        steps = {"ours": steps["16-true"], "torch": partial(worker.run, native_seconds)}
        seconds = interleave(steps, 1 if quick else 2)  # one of torch's steps can take many seconds
        yield Result(label, EMULATOR, ratios(seconds["torch"], seconds["ours"]), at_least(20), medians(seconds, "s"))
