"""Two real processes on gloo run every scenario in one launch. The answer is one process on the joined batches."""

import os
import sys
import warnings
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.strategies.ddp_step_sync import StepSyncDDPStrategy
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.data import DataLoader

RANKS = 2
BATCHES = 4
TIMEOUT = timedelta(seconds=120)  # turns a hang into a failure
DATA = torch.randn(BATCHES, RANKS, 3, 4, generator=torch.Generator().manual_seed(1))
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1)


class Scenario(LightningModule):
    """A batch is `[ranks held, samples, features]`: one rank's share in a process of two, both in the reference."""

    strategy_arguments = {}
    reductions_per_batch = 1
    ranks_that_see = range(RANKS)
    fails = False

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.body = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
        self.head = nn.Linear(4, 1)
        self.seen = []

    @property
    def ranks(self):
        return [self.global_rank] if self.trainer.world_size > 1 else list(range(RANKS))

    def train_dataloader(self):
        return DataLoader(DATA[:, self.ranks], batch_size=None)

    def configure_optimizers(self):
        return SGD(self.parameters())

    def plugins(self):
        return None

    def loss(self, batch):
        return (self.head(self.body(batch)) - batch.sum(-1, keepdim=True)).square().mean()

    def backward_on(self, rank, loss_of, batch):
        """A backward pass that only one rank makes, on its own samples."""
        if rank in self.ranks:
            self.manual_backward(loss_of(batch[self.ranks.index(rank)]) / len(self.ranks))

    def reduce_now(self, parameters):
        if isinstance(self.trainer.strategy, StepSyncDDPStrategy):
            self.trainer.strategy.reduce_gradients(parameters)

    def gradient_norm(self):
        return torch.cat([p.grad.flatten() for p in self.parameters()]).norm().item()

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.accumulate(batch)
        self.update()

    def accumulate(self, batch):
        self.manual_backward(self.loss(batch))

    def update(self):
        self.optimizers().step()


class Gan(Scenario):
    reductions_per_batch = 2

    def configure_optimizers(self):
        return SGD(self.body.parameters()), SGD(self.head.parameters())

    def differentiate(self, loss):
        self.manual_backward(loss)

    def turn_of(self, optimizer):
        return nullcontext()

    def training_step(self, batch, batch_idx):
        generator_optimizer, discriminator_optimizer = self.optimizers()
        with self.turn_of(discriminator_optimizer):
            discriminator_optimizer.zero_grad()
            self.differentiate(F.softplus(-self.head(batch)).mean())
            self.differentiate(F.softplus(self.head(self.body(batch).detach())).mean())
            self.differentiate(self.head(batch.flip(-1)).square().mean())
            discriminator_optimizer.step()
        with self.turn_of(generator_optimizer):
            generator_optimizer.zero_grad()
            self.differentiate(F.softplus(-self.head(self.body(batch))).mean())
            generator_optimizer.step()


def make_trainer(strategy, **arguments):
    return Trainer(
        accelerator="cpu",
        devices=1 if strategy == "auto" else RANKS,
        strategy=strategy,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": 1, **arguments},
    )


def build(scenario, seed=0):
    torch.manual_seed(seed)
    return scenario()


def one_process(scenario, **arguments):
    model = build(scenario)
    make_trainer("auto", plugins=model.plugins(), **arguments).fit(model)
    return model


def _attributes(owner):
    return {name: value for name, value in vars(owner).items() if name != "__slotnames__"}  # pickle leaves that one


def _what_a_fit_patches(trainer, model):
    return {
        "module's class": _attributes(type(model)),
        "plugin": dict(vars(trainer.precision_plugin)),
        "Parameter": _attributes(nn.Parameter),
        "ProcessGroup": dict(vars(dist.ProcessGroup)),
        "backward": torch.autograd.backward,
        "step hooks": [*_global_optimizer_pre_hooks, *_global_optimizer_post_hooks],
        "groups": len(dist.distributed_c10d._world.pg_map),
    }


def fit_on_this_rank(scenario, strategy_class=StepSyncDDPStrategy, save_to=None, resume_from=None, **arguments):
    model = build(scenario, seed=dist.get_rank())  # the ranks start from different weights
    trainer = make_trainer(
        strategy_class(timeout=TIMEOUT, **scenario.strategy_arguments), plugins=model.plugins(), **arguments
    )
    before = _what_a_fit_patches(trainer, model)
    error = None
    sent = []

    def all_reduce(tensor, *args, stock=dist.all_reduce, **kwargs):
        sent.append(tensor.numel())  # a mock would keep the tensor, which makes it a kept gradient
        return stock(tensor, *args, **kwargs)

    # Before that, Lightning compares the lengths of the loaders.
    trainer.callbacks.append(LambdaCallback(on_train_start=lambda *_: sent.clear()))
    with mock.patch.object(dist, "all_reduce", all_reduce), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            trainer.fit(model, ckpt_path=resume_from)
        except (Exception, SystemExit) as raised:
            if not scenario.fails:
                raise
            error = f"{type(raised).__name__}: {raised}"
    if save_to:
        trainer.save_checkpoint(save_to)
    return {
        "state": dict(model.state_dict()),
        "seen": model.seen,
        "sent": sent,
        "drift": [str(warning.message) for warning in caught if "differ between" in str(warning.message)],
        "error": error,
        "left_changed": [name for name, value in _what_a_fit_patches(trainer, model).items() if value != before[name]],
    }


def _run_rank(rank, run, folder):
    os.environ["LOCAL_RANK"] = str(rank)  # tells Lightning that the processes already exist
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=TIMEOUT)
    torch.save(run(), folder / f"{rank}.pt")
    dist.destroy_process_group()


def launch(run, folder):
    """For each name in the dictionary that `run` returns, the results of rank 0 and of rank 1."""
    torch.multiprocessing.spawn(_run_rank, args=(run, folder), nprocs=RANKS)
    by_rank = [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]
    return {name: [result[name] for result in by_rank] for name in by_rank[0]}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_replicas_of(reference, ranks):
    assert_identical(ranks[1]["state"], ranks[0]["state"])
    torch.testing.assert_close(ranks[0]["state"], dict(reference.state_dict()), rtol=0, atol=1e-6)
    assert ranks[0]["drift"] == []


def assert_like_one_process(scenario, ranks):
    reference = one_process(scenario)
    assert not all(map(torch.equal, reference.parameters(), build(scenario).parameters()))
    assert_replicas_of(reference, ranks)
    for index, rank in enumerate(ranks):
        expected = reference.seen if index in scenario.ranks_that_see else []
        torch.testing.assert_close(rank["seen"], expected, rtol=1e-6, atol=1e-6)
        if scenario.reductions_per_batch is not None:
            assert len(rank["sent"]) == scenario.reductions_per_batch * BATCHES
