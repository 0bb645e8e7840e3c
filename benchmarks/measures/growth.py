"""Time and peak memory of a whole `fit` at ten times the steps and the layers, and the time to record and to compile.

It also counts the copies of a large model's weights that the host holds.

Each fit has a forked process of its own. Memory is the rise of its peak resident size, so this needs Linux. A compile
is the lowering and the emulator's own work.
"""

import ctypes
import gc
import math
import multiprocessing
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Callable, Dict, Iterator, NamedTuple, Optional

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.strategies import IPUStrategy
from torch import nn
from torch.utils.data import DataLoader

from .. import models
from ..results import EMULATOR, Result, at_most, medians
from ..timing import cpu_seconds, interleave, ratios
from ..workers import Worker

FACTOR, WIDTH, DEVICE_ITERATIONS = 10, 256, 4
LARGE_CALL, IMAGE = 512, (3, 32, 32)
LARGE_WIDTH, LARGE_LAYERS = 1448, 12  # 25 million parameters
LINEAR = 12
MOST_COPIES = 10
FLAT = 1.25  # more steps need no more memory, but the allocator's peak varies


class Size(NamedTuple):
    steps: int = 30
    layers: int = 6


BASE = Size()
#: Each larger fit, and the bounds of its costs.
LARGER = {
    "steps": (BASE._replace(steps=BASE.steps * FACTOR), {"Time of fit": LINEAR, "Memory of fit": FLAT}),
    "layers": (
        BASE._replace(layers=BASE.layers * FACTOR),
        dict.fromkeys(["Time to record", "Time to compile", "Memory of fit"], LINEAR),
    ),
}


class _Timed(models.Classifier):
    first_step: Optional[float] = None

    def training_step(self, *args: Any) -> Any:
        started = time.process_time()
        loss = super().training_step(*args)
        self.first_step = self.first_step or time.process_time() - started
        return loss


def fit(size: Size) -> Dict[str, float]:
    # With ReLUs, some die, and the subnormal moments that they leave make later updates dearer than early ones.
    module = _Timed(models.perceptron(*[WIDTH] * (size.layers + 1), activation=nn.Tanh))
    samples = models.Cycled(models.random_samples(256, (WIDTH,)), size.steps * DEVICE_ITERATIONS * models.BATCH_SIZE)
    trainer = models.ipu_trainer(DEVICE_ITERATIONS, limit_val_batches=0)
    seconds = cpu_seconds(trainer.fit, module, DataLoader(samples, models.BATCH_SIZE))
    (compilation,) = trainer.strategy.compilations
    return {"Time of fit": seconds, "Time to record": module.first_step, "Time to compile": compilation.seconds}


def warm_up() -> None:
    fit(Size(steps=2, layers=2))


def _status_mib(field: str) -> float:
    (kib,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kib) / 1024


def fit_with_large_calls(batches_per_call: int) -> Dict[str, float]:
    network = nn.Sequential(nn.Conv2d(3, 4, 1, stride=8), models.PooledHead(4, models.CLASSES))
    samples = models.Cycled(models.random_samples(256, IMAGE), 3 * batches_per_call * models.BATCH_SIZE)
    trainer = models.ipu_trainer(batches_per_call, limit_val_batches=0)
    trainer.fit(models.Classifier(network), DataLoader(samples, models.BATCH_SIZE))
    return {"Size of a call": batches_per_call * models.BATCH_SIZE * math.prod(IMAGE) * 4 / 2**20}


class LargeFit(NamedTuple):
    """A fit with AdamW and validation, whose memory is measured in copies of its float32 weights."""

    precision: str
    saves_checkpoints: bool = True
    is_whole_step: bool = False

    @property
    def label(self) -> str:
        update = "a whole step" if self.is_whole_step else "a native update"
        return f"Memory of fit / the weights, {update} at {self.precision}{', checkpoints' * self.saves_checkpoints}"


LARGE_FITS = [
    LargeFit(precision, *flags)
    for precision in ("32-true", "16-true")
    for flags in ((False, False), (True, False), (True, True))
]


def fit_with_large_weights(kind: LargeFit) -> Dict[str, float]:
    network = models.perceptron(*[LARGE_WIDTH] * (LARGE_LAYERS + 1), activation=nn.Tanh)
    size = sum(weight.numel() for weight in network.parameters()) * 4 / 2**20
    module = models.Classifier(network, lambda module: torch.optim.AdamW(module.parameters()))
    batches = DataLoader(models.random_samples(8, (LARGE_WIDTH,)), 4)
    with TemporaryDirectory() as folder:
        trainer = Trainer(
            strategy=IPUStrategy(whole_step=True) if kind.is_whole_step else IPUStrategy(),
            devices=1,
            precision=kind.precision,
            max_epochs=2,  # the second begins with the state that the first has saved
            enable_checkpointing=kind.saves_checkpoints,
            default_root_dir=folder,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module, batches, batches)
    return {"Size of the weights": size}


def _cost(run: Callable[[Any], Dict[str, float]], size: Any) -> Dict[str, float]:
    warm_up()  # a forked process maps torch's code in again, which would count as memory
    gc.collect()
    with suppress(AttributeError):  # glibc keeps freed memory, and the fit would reuse it unseen
        ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status_mib("VmRSS")
    return {**run(size), "Memory of fit": _status_mib("VmHWM") - before}


def cost_in_a_fork(size: Any, run: Callable[[Any], Dict[str, float]] = fit) -> Dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_cost, run, size).result()


def measure(quick: bool) -> Iterator[Result]:
    if sys.platform != "linux":
        yield Result("Growth of time and memory", EMULATOR, [], at_most(LINEAR), "needs Linux")
        return
    sizes = {"base": BASE, **{name: size for name, (size, _) in LARGER.items()}}
    with Worker() as worker:
        worker.run(warm_up)
        fits = {name: partial(worker.run, cost_in_a_fork, size) for name, size in sizes.items()}
        costs = interleave(fits, 1 if quick else 3)
        large = worker.run(cost_in_a_fork, LARGE_CALL, fit_with_large_calls)
        kinds = LARGE_FITS[1:2] if quick else LARGE_FITS
        large_fits = {kind: worker.run(cost_in_a_fork, kind, fit_with_large_weights) for kind in kinds}
    label, note = (
        f"Memory of fit / the {LARGE_CALL} batches of one call",
        medians({name: [each] for name, each in large.items()}, "MiB"),
    )
    yield Result(label, EMULATOR, [large["Memory of fit"] / large["Size of a call"]], at_most(2.5), note)
    for kind, cost in large_fits.items():
        note = medians({name: [each] for name, each in cost.items()}, "MiB")
        copies = cost["Memory of fit"] / cost["Size of the weights"]
        yield Result(kind.label, EMULATOR, [copies], at_most(MOST_COPIES), note)
    for name, (_, bounds) in LARGER.items():
        for what, bound in bounds.items():
            base, larger = ([cost[what] for cost in costs[each]] for each in ("base", name))
            figures = {f"{BASE.steps} steps, {BASE.layers} layers:": base, "larger:": larger}
            note = medians(figures, "MiB" if what.startswith("Memory") else "s")
            yield Result(f"{what} at {FACTOR} times the {name}", EMULATOR, ratios(larger, base), at_most(bound), note)
