"""A Trainer's throughput on a simulated pod, as a share of a hand-written PopTorch loop's.

This is a simulation, and no figure of an IPU. A program's first call runs on the emulator. Each later one only waits as
long as the published throughput says, and holds the GIL meanwhile, as PopTorch does. So the contestants differ in the
host's work alone. Times are wall-clock means over the calls after the first few, so the machine must be idle.
"""

import ctypes
import os
import tempfile
import time
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Tuple
from unittest import mock

import poptorch
import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import IPUStrategy
from torch.utils.data import DataLoader, TensorDataset

import poptorch_emulator

from .. import pod_models
from ..peers import LIGHTNING_2_0, PeerUnavailable
from ..pod_models import BERT, RESNET, Workload
from ..results import HOST, Result, at_least, at_most, medians
from ..timing import interleave, ratios
from ..workers import Worker

REPLICAS, ACCUMULATION = 4, 8
PER_UPDATE = REPLICAS * ACCUMULATION
UPDATES, UNTIMED_BATCHES = 20, 4 * PER_UPDATE
INFERENCE_SPEED_UP = 3


class Figures(NamedTuple):
    """Of one micro-batch."""

    seconds: float
    input_bytes: float


@contextmanager
def simulated_pod(pace: float) -> Iterator[Callable[[], Figures]]:
    """Yields a function that gives the figures once the run is over."""
    emulated_call, wait = poptorch.PoplarExecutor.__call__, ctypes.PyDLL(None).usleep
    outputs: Dict[int, Any] = {}
    starts: List[Tuple[float, int]] = []  # of each call: its time, and the micro-batches before it
    counts = {"all": 0, "emulated": 0}

    def call(executor: Any, *inputs: Any) -> Any:
        options = executor.options
        count = options.device_iterations * options.Training.gradient_accumulation * options.replication_factor
        starts.append((time.perf_counter(), counts["all"]))
        counts["all"] += count
        if id(executor) in outputs:
            wait(round(1e6 * pace * count))
        else:
            outputs[id(executor)] = emulated_call(executor, *inputs)
            counts["emulated"] += count
        return outputs[id(executor)]

    def figures() -> Figures:
        timed = [(moment, before) for moment, before in starts if before >= UNTIMED_BATCHES]
        seconds = (timed[-1][0] - timed[0][0]) / (timed[-1][1] - timed[0][1])
        return Figures(seconds, traffic.input_bytes / counts["emulated"])

    with poptorch_emulator.record() as traffic, mock.patch.object(poptorch.PoplarExecutor, "__call__", call):
        yield figures


class _Repeating:
    """Yields the batches of one update again and again."""

    def __init__(self, batches: List[Any]) -> None:
        self._batches = batches

    def __len__(self) -> int:
        return UPDATES * len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches * UPDATES)


def _loader(workload: Workload, rows: int, with_workers: Callable[..., Any]) -> Any:
    """``rows`` is the size of a ready-made batch."""
    torch.manual_seed(0)
    if workload.workers:
        samples = TensorDataset(*workload.samples(workload.micro_batch * PER_UPDATE * UPDATES))
        return with_workers(samples, workload.micro_batch, num_workers=workload.workers)
    columns = workload.samples(workload.micro_batch * PER_UPDATE)
    return _Repeating(list(zip(*(column.split(rows) for column in columns))))


def _options(accumulation: int) -> Any:
    options = poptorch.Options().replicationFactor(REPLICAS).outputMode(poptorch.OutputMode.All)
    options.Training.gradientAccumulation(accumulation)
    return options


def by_hand(workload: Workload, stage: str) -> Figures:
    trains, model = stage == "fit", pod_models.ByHand(workload.network()).half()
    options = _options(ACCUMULATION if trains else 1)
    rows = workload.micro_batch * (PER_UPDATE if trains else REPLICAS)
    optimizer, schedule = pod_models.optimizer_and_schedule(model, poptorch.optim.AdamW)
    executor = (
        poptorch.trainingModel(model, options, optimizer) if trains else poptorch.inferenceModel(model.eval(), options)
    )
    with simulated_pod(_pace(workload, stage)) as figures:
        for batch in _loader(workload, rows, partial(poptorch.DataLoader, options)):
            guesses, losses = executor(*batch)
            if stage != "predict":
                _ = (guesses == batch[-1]).float().mean().item(), losses.mean().item()
            if trains:
                schedule.step()
                executor.setOptimizer(optimizer)
    executor.destroy()
    return figures()


def with_trainer(workload: Workload, stage: str, kind: type) -> Figures:
    """The progress bar, the logger and the checkpoints are Lightning's defaults."""
    is_peer = pl.__version__ == LIGHTNING_2_0.version
    module, flags = kind(workload.network()), {"precision": "16-true", "accumulate_grad_batches": ACCUMULATION}
    batches = _loader(workload, workload.micro_batch, DataLoader)
    strategy = IPUStrategy()
    if is_peer:  # it counts a whole call as one batch
        module, flags, strategy = (
            module.half(),
            {"precision": "16-mixed"},
            IPUStrategy(training_opts=_options(ACCUMULATION)),
        )
        batches = _loader(
            workload, workload.micro_batch * PER_UPDATE, partial(poptorch.DataLoader, strategy.training_opts)
        )
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        trainer = pl.Trainer(
            accelerator="ipu", strategy=strategy, devices=REPLICAS, max_epochs=1, default_root_dir=folder, **flags
        )
        with simulated_pod(_pace(workload, stage)) as figures:
            getattr(trainer, stage)(module, batches)
    return figures()


def _pace(workload: Workload, stage: str) -> float:
    return workload.pace / (1 if stage == "fit" else INFERENCE_SPEED_UP)


class Case(NamedTuple):
    name: str
    stage: str
    module: type
    target: float


CASES = (
    Case("fit", "fit", pod_models.Usual, 0.8),
    Case("fit, a step that counts and draws, a hook that reads", "fit", pod_models.Restless, 0.5),
    Case("fit as a whole step", "fit", pod_models.BeyondPopART, 0.8),
    Case("validate", "validate", pod_models.Usual, 0.7),
    Case("predict", "predict", pod_models.Usual, 0.7),
)


def _compare(label: str, target: Optional[float], hand: Callable, trainer: Callable, rounds: int) -> List[Result]:
    found = interleave({"by hand": hand, "Trainer": trainer}, rounds)
    seconds = {name: [each.seconds for each in figures] for name, figures in found.items()}
    shares, note = ratios(seconds["by hand"], seconds["Trainer"]), f"{medians(seconds, 'ms', 1e3)} for a micro-batch"
    more_bytes = found["Trainer"][0].input_bytes / found["by hand"][0].input_bytes
    return [
        Result(f"Share of a hand-written loop, {label}", HOST, shares, target and at_least(target), note),
        Result(f"Input bytes / a hand-written loop's, {label}", HOST, [more_bytes], at_most(1.1)),
    ]


def measure(quick: bool) -> Iterator[Result]:
    rounds = 1 if quick else 3
    with Worker() as worker:
        for workload in (BERT, RESNET):
            for case in CASES:
                hand = partial(worker.run, by_hand, workload, case.stage)
                ours = partial(worker.run, with_trainer, workload, case.stage, case.module)
                share, sent = _compare(f"{workload.name}, {case.name}", case.target, hand, ours, rounds)
                yield from (share, sent) if case is CASES[0] else (share,)
            label = f"{workload.name}, fit with Lightning {LIGHTNING_2_0.version} and no logs"
            try:
                with Worker(LIGHTNING_2_0) as peer:
                    theirs = partial(peer.run, with_trainer, workload, "fit", pod_models.Silent)
                    yield _compare(label, None, partial(worker.run, by_hand, workload, "fit"), theirs, rounds)[0]
            except PeerUnavailable as reason:
                yield Result(f"Share of a hand-written loop, {label}", HOST, [], note=str(reason))
