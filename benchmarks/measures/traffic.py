"""What crosses between host and device, as the emulator counts it. Counts do not vary, so they have no spread."""

import tempfile
from dataclasses import asdict
from typing import Any, Callable, Dict, Iterator, List, Sequence, Tuple, Union

import poptorch
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import poptorch_emulator

from .. import models
from ..peers import LIGHTNING_1_6, LIGHTNING_2_0, Peer, PeerUnavailable
from ..results import HOST, Result, at_most, number
from ..workers import Worker

Counts = Dict[str, float]
STEPS, EPOCHS = 4, 5
WEIGHT_COPIES = ("pushes", "pulls", "state_writes", "state_reads")  # PopTorch moves the weights with the state
OPTIMIZERS = {"torch's Adam": models.adam, "PopTorch's Adam": models.poptorch_adam}


class _Counter(pl.Callback):
    def __init__(self, traffic: poptorch_emulator.Traffic) -> None:
        self._traffic = traffic
        self.at_steps: List[Counts] = []
        self.at_epochs: List[Counts] = []

    def on_train_batch_end(self, *args: Any) -> None:
        self.at_steps.append(asdict(self._traffic))

    def on_train_epoch_start(self, *args: Any) -> None:
        self.at_epochs.append(asdict(self._traffic))


def _mean_rise(counts: Sequence[Counts]) -> Counts:
    return {name: (counts[-1][name] - counts[0][name]) / (len(counts) - 1) for name in counts[0]}


class _ClassifierFor16(models.Classifier):
    """What Lightning 1.6.1 needs of a module in order to run on PopTorch 3 and torch 2."""

    def lr_scheduler_step(self, scheduler: Any, *args: Any) -> None:
        scheduler.step()

    def on_train_batch_end(self, *args: Any) -> None:
        self._device = torch.device("cpu")  # tracing leaves it on the IPU


def bytes_per_step() -> Counts:
    classifier = _ClassifierFor16 if pl.__version__ == LIGHTNING_1_6.version else models.Classifier
    module = classifier(models.resnet18())
    weight_bytes = sum(parameter.numel() * parameter.element_size() for parameter in module.parameters())
    samples = models.random_samples(STEPS * models.BATCH_SIZE, models.IMAGE)
    loader = poptorch.DataLoader(poptorch.Options(), samples, batch_size=models.BATCH_SIZE)
    with poptorch_emulator.record() as traffic:
        counter = _Counter(traffic)
        models.ipu_trainer(precision=16, limit_val_batches=0, callbacks=[counter]).fit(module, loader)
    step = _mean_rise(counter.at_steps)
    return {"weights": sum(step[name] for name in WEIGHT_COPIES) * weight_bytes, "inputs": step["input_bytes"]}


def copies_per_epoch(make_optimizer: Callable[..., Any]) -> Counts:
    module = models.Classifier(models.perceptron(32, 32, models.CLASSES), make_optimizer)
    training, validation = (DataLoader(models.random_samples(8 * STEPS, (32,)), batch_size=8) for _ in range(2))
    with tempfile.TemporaryDirectory() as folder, poptorch_emulator.record() as traffic:
        counter = _Counter(traffic)
        flags = {"max_epochs": EPOCHS, "enable_checkpointing": True, "default_root_dir": folder}
        models.ipu_trainer(callbacks=[counter], **flags).fit(module, training, validation)
    return _mean_rise(counter.at_epochs[1:])  # the first epoch compiles


def compiles_with_short_batches() -> int:
    module = models.Classifier(models.SmallTransformer())
    loader = DataLoader(models.random_sentences(8 * STEPS + 3), batch_size=8)
    with poptorch_emulator.record() as traffic:
        trainer = models.ipu_trainer(max_epochs=2)
        trainer.fit(module, loader, loader)
        trainer.validate(module, loader, verbose=False)
        trainer.predict(module, loader)
    return traffic.compiles


def _on_peer(peer: Peer, calls: Sequence[Tuple[Any, ...]]) -> List[Union[Counts, PeerUnavailable]]:
    try:
        with Worker(peer) as worker:
            return [worker.run(*call) for call in calls]
    except PeerUnavailable as reason:
        return [reason] * len(calls)


def _beside(peer: Peer, theirs: Union[Counts, PeerUnavailable], ours: Counts, key: str, scale: float = 1) -> str:
    if isinstance(theirs, PeerUnavailable):
        return str(theirs)
    ratio = f", so ours is {number(ours[key] / theirs[key])}x" if theirs[key] else ""
    return f"{peer.version}: {number(theirs[key] * scale)}{ratio}"


def measure(quick: bool) -> Iterator[Result]:
    calls = [(copies_per_epoch, optimizer) for optimizer in OPTIMIZERS.values()]
    with Worker() as worker:
        ours, (theirs,) = worker.run(bytes_per_step), _on_peer(LIGHTNING_1_6, [(bytes_per_step,)])
        for key, bound, unit, scale in (("weights", 0, "MB", 1e-6), ("inputs", 151, "kB", 1e-3)):
            note = _beside(LIGHTNING_1_6, theirs, ours, key, scale)
            label = f"Bytes of {key} per step, ResNet-18 at precision 16"
            yield Result(label, HOST, [ours[key] * scale], at_most(bound), note, unit)
        label = "Compiles of fit, validate and predict, short last batches"
        yield Result(label, HOST, [worker.run(compiles_with_short_batches)], at_most(6), unit="")
        for name, call, theirs in zip(OPTIMIZERS, calls, _on_peer(LIGHTNING_2_0, calls)):
            ours = worker.run(*call)
            for key, what, target in (
                ("pushes", "Weight pushes", at_most(2)),
                ("pulls", "Weight pulls", at_most(1)),
                ("switches", "Program switches", at_most(2)),
                ("state_writes", "Optimizer state writes", None),
                ("state_reads", "Optimizer state reads", None),
            ):
                note = _beside(LIGHTNING_2_0, theirs, ours, key)
                yield Result(f"{what} per epoch, {name}", HOST, [ours[key]], target, note, unit="")
