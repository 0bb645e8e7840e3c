"""Time and peak memory of a whole `fit` at ten times the steps, the parameters and K.

Each fit has a forked process of its own. Memory is the rise of its peak resident size, so this needs Linux.
"""

import ctypes
import gc
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Iterator, NamedTuple, Tuple

from torch import nn
from torch.utils.data import DataLoader

from .. import models
from ..results import EMULATOR, Result, at_most, medians
from ..timing import cpu_seconds, interleave, ratios
from ..workers import Worker

FACTOR = 10
WIDTH = 256
FLAT = 1.25  # more steps need no more memory, but the allocator's peak varies


class Size(NamedTuple):
    steps: int = 30
    layers: int = 3
    k: int = 4


BASE = Size()
#: Each larger fit, and how much more memory its work needs.
LARGER = {
    "steps": (BASE._replace(steps=BASE.steps * FACTOR), FLAT),
    "parameters": (BASE._replace(layers=BASE.layers * FACTOR), FACTOR),
    "K": (BASE._replace(k=BASE.k * FACTOR), FACTOR),
}


def fit(size: Size) -> None:
    # With ReLUs, some die, and the subnormal moments that they leave make later updates dearer than early ones.
    module = models.Classifier(models.perceptron(*[WIDTH] * (size.layers + 1), activation=nn.Tanh))
    samples = models.Cycled(models.random_samples(256, (WIDTH,)), size.steps * size.k * models.BATCH_SIZE)
    models.ipu_trainer(size.k, limit_val_batches=0).fit(module, DataLoader(samples, models.BATCH_SIZE))


def warm_up() -> None:
    fit(Size(steps=2, layers=2, k=2))


def _status_mib(field: str) -> float:
    (kib,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kib) / 1024


def _cost(size: Size) -> Tuple[float, float]:
    warm_up()  # a forked process maps torch's code in again, which would count as memory
    gc.collect()
    with suppress(AttributeError):  # glibc keeps freed memory, and the fit would reuse it unseen
        ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status_mib("VmRSS")
    return cpu_seconds(fit, size), _status_mib("VmHWM") - before


def cost_in_a_fork(size: Size) -> Tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_cost, size).result()


def measure(quick: bool) -> Iterator[Result]:
    if sys.platform != "linux":
        yield Result("Growth of time and memory", EMULATOR, [], at_most(FACTOR), "needs Linux")
        return
    sizes = {"base": BASE, **{name: size for name, (size, _) in LARGER.items()}}
    with Worker() as worker:
        worker.run(warm_up)
        fits = {name: partial(worker.run, cost_in_a_fork, size) for name, size in sizes.items()}
        costs = interleave(fits, 1 if quick else 3)
    for name, (_, memory_bound) in LARGER.items():
        for index, (what, unit, bound) in enumerate([("Time", "s", FACTOR), ("Memory", "MiB", memory_bound)]):
            base, larger = ([cost[index] for cost in costs[each]] for each in ("base", name))
            note = medians({f"{BASE.steps} steps, {BASE.layers} layers, K = {BASE.k}:": base, "larger:": larger}, unit)
            yield Result(
                f"{what} of fit at {FACTOR} times the {name}", EMULATOR, ratios(larger, base), at_most(bound), note
            )
