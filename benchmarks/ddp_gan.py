"""A GAN step on two processes: stock DDP against `StepSyncDDPStrategy`, in bytes sent and in time.

The step makes three backward calls for the discriminator and one for the generator. The two strategies take turns in
the same processes, on gloo over loopback. Bytes come from torch's profiler, in a run that is not timed; step
sync's requests for a turn, which do not pass through torch on one host, are counted beside them.
"""

import argparse
import logging
import math
import os
import statistics
import tempfile
import time
import warnings
from typing import Any, Callable, Dict, List, Tuple
from unittest import mock

import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.strategies._step_sync.turns import MESSAGE, TurnChannel
from pytorch_lightning.strategies.ddp_step_sync import StepSyncDDPStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader

RANKS, BATCH_SIZE = 2, 8
WARM_UP_BATCHES = 2  # stock DDP lays its buckets out again after the first
ALL_REDUCE, REQUEST = "gloo:all_reduce", "request"
ELEMENT_BYTES = 4  # float32 gradients and flags, and stock DDP's int32 usage maps
Sizes = Dict[str, List[int]]
STRATEGIES: Dict[str, Callable[[], DDPStrategy]] = {
    "stock DDP": lambda: DDPStrategy(find_unused_parameters=True),
    "step sync": StepSyncDDPStrategy,
}


def perceptron(*sizes: int) -> nn.Sequential:
    layers = [layer for pair in zip(sizes, sizes[1:]) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


class Gan(pl.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.generator = perceptron(width * 3 // 8, width, width, width // 2)
        self.discriminator = perceptron(width // 2, width, width, 1)

    def configure_optimizers(self) -> List[torch.optim.Optimizer]:
        return [torch.optim.SGD(network.parameters(), lr=0.01) for network in (self.generator, self.discriminator)]

    def training_step(self, real: Tensor, batch_idx: int) -> None:
        generator_optimizer, discriminator_optimizer = self.optimizers()
        fake = self.generator(torch.randn(len(real), self.generator[0].in_features))
        discriminator_optimizer.zero_grad()
        self.manual_backward(F.softplus(-self.discriminator(real)).mean())
        self.manual_backward(F.softplus(self.discriminator(fake.detach())).mean())
        self.manual_backward(0.1 * self.discriminator((real + fake.detach()) / 2).square().mean())
        discriminator_optimizer.step()
        generator_optimizer.zero_grad()
        self.manual_backward(F.softplus(-self.discriminator(fake)).mean())
        generator_optimizer.step()


class Stopwatch(pl.Callback):
    def __init__(self) -> None:
        self.seconds: List[float] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self.started = time.perf_counter()

    def on_train_batch_end(self, *_: Any) -> None:
        self.seconds.append(time.perf_counter() - self.started)


class Traffic(pl.Callback):
    """The bytes of each collective in the first batch after the warm-up."""

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx == WARM_UP_BATCHES:
            self.spy = mock.patch.object(TurnChannel, "next_turn", autospec=True, side_effect=TurnChannel.next_turn)
            self.requests = self.spy.start()
            self.profiler = torch.profiler.profile(record_shapes=True)
            self.profiler.start()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx == WARM_UP_BATCHES:
            self.profiler.stop()
            self.spy.stop()
            shapes = [event.input_shapes[0] for event in self.profiler.events() if event.name == ALL_REDUCE]
            self.sizes: Sizes = {
                ALL_REDUCE: [math.prod(shape) * ELEMENT_BYTES for shape in shapes],
                REQUEST: [MESSAGE.size] * self.requests.call_count,
            }


def fit(strategy: str, width: int, batches: int, callback: pl.Callback) -> Tensor:
    torch.manual_seed(dist.get_rank())
    model = Gan(width)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy=STRATEGIES[strategy](),
        max_epochs=1,
        callbacks=[callback],
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(torch.randn(WARM_UP_BATCHES + batches, BATCH_SIZE, width // 2), batch_size=None))
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def measure(args: argparse.Namespace) -> Tuple[Dict[str, Tensor], Dict[str, Sizes], Dict[str, List[float]]]:
    weights, sizes = {}, {}
    for name in STRATEGIES:
        traffic = Traffic()
        weights[name] = fit(name, args.width, 1, traffic)
        sizes[name] = traffic.sizes
    seconds: Dict[str, List[float]] = {name: [] for name in STRATEGIES}
    for round_index in range(args.rounds):
        for name in sorted(STRATEGIES, reverse=round_index % 2 == 1):
            stopwatch = Stopwatch()
            fit(name, args.width, args.batches, stopwatch)
            seconds[name].append(statistics.median(stopwatch.seconds[WARM_UP_BATCHES:]))
    return weights, sizes, seconds


def report(weights: Dict[str, Tensor], sizes: Dict[str, Sizes], seconds: Dict[str, List[float]]) -> None:
    stock, ours = STRATEGIES
    print(f"torch {torch.__version__}, Lightning {pl.__version__}, {len(weights[ours]) / 1e6:.1f}M parameters")
    totals = {name: sum(map(sum, sizes[name].values())) for name in STRATEGIES}
    for name in STRATEGIES:
        print(
            f"{name}: {len(sizes[name][ALL_REDUCE]):2} all-reduces, {len(sizes[name][REQUEST])} requests for a turn,"
            f" {totals[name] / 1e6:5.1f} MB,"
            f" {statistics.median(seconds[name]) * 1e3:5.1f} ms a step"
        )
    ratios = [mine / theirs for mine, theirs in zip(seconds[ours], seconds[stock])]
    print(f"bytes: {totals[stock] / totals[ours]:.2f} times fewer (target: 4)")
    print(
        f"time: {statistics.median(ratios):.2f} of stock DDP's, from {min(ratios):.2f} to {max(ratios):.2f} over"
        f" {len(ratios)} rounds (target: at most 0.55)"
    )
    print(f"largest difference between the two strategies' weights: {(weights[ours] - weights[stock]).abs().max():.0e}")


def run_rank(rank: int, store_path: str, args: argparse.Namespace) -> None:
    os.environ["LOCAL_RANK"] = str(rank)  # tells Lightning that the processes already exist
    for logger in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store_path, RANKS), rank=rank, world_size=RANKS)
    results = measure(args)
    if rank == 0:
        report(*results)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--batches", type=int, default=4, help="timed batches a round")
    parser.add_argument("--width", type=int, default=2048, help="2048 gives 14M parameters")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, args=(os.path.join(folder, "store"), args), nprocs=RANKS)


if __name__ == "__main__":
    main()
