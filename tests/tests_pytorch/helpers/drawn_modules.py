"""Builds a module, its loaders and its Trainer's flags from many features at once, by a seed."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import torchmetrics
from pytorch_lightning import LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STEP_FEATURES = [
    "item", "branch on the loss", "branch on the index", "skip by value", "noise", "own generator", "counter",
    "buffer in place", "rebound buffer", "carry", "keep losses", "mask after read", "metric", "logs",
    "read logs", "batch norm",
]  # fmt: skip
HOOK_FEATURES = [
    "hook reads loss", "hook scores", "hook metric", "hook average", "hook steers", "hook sums", "hook draws",
    "hook reads logs", "hook decays", "hook scheduler", "hook stops", "hook skips rest", "hook reads state",
    "hook reads buffers", "hook counts",
]  # fmt: skip
LOADERS = ["tensors", "augmented", "list", "reused buffer", "shuffled", "no length", "with None"]
OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1),
    "momentum": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.8),
    "adam": lambda parameters: torch.optim.Adam(parameters, 0.01, eps=1e-3),
    "adagrad": lambda parameters: torch.optim.Adagrad(parameters, 0.05, eps=1e-3),
}


@dataclass
class Recipe:
    features: frozenset
    loader: str
    optimizer: str
    samples: int
    accumulation: int
    replicas: int
    iterations: int
    optimizers: int  # 0 for automatic optimization
    validates_every: float
    resumes: bool


def draw(seed):
    """Leaves out only the combinations for which the IPU's result is defined to differ from the CPU's."""
    dice = random.Random(seed)
    features = {*dice.sample(STEP_FEATURES, dice.randint(0, 4)), *dice.sample(HOOK_FEATURES, dice.randint(0, 3))}
    optimizers = dice.choice([0, 0, 0, 0, 1, 2])
    accumulation, replicas = (1, 1) if optimizers else (dice.choice([1, 2, 3]), dice.choice([1, 1, 2]))
    iterations = dice.choice([1, 1, 2])
    if replicas > 1:
        features.discard("batch norm")
    if iterations > 1:
        features -= {"hook counts", *(["hook scheduler"] if optimizers else [])}
    return Recipe(
        frozenset(features),
        dice.choice(LOADERS),
        dice.choice(list(OPTIMIZERS)),
        4 * dice.randint(5, 12) + dice.choice([0, 0, 2]),
        accumulation,
        replicas,
        iterations,
        optimizers,
        dice.choice([0, 0, 1.0, 3, 4]),
        dice.random() < 0.2,
    )


def _samples(count, seed):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs[:, :3].argmax(1)


class _Augmented(TensorDataset):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + 0.3 * torch.randn(4), label


class _Stream:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        yield from self.batches


class _Refilled(_Stream):
    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        inputs, labels = torch.empty(4, 4), torch.empty(4, dtype=torch.long)
        for x, y in self.batches:
            yield inputs[: len(x)].copy_(x), labels[: len(y)].copy_(y)


def make_loader(recipe, seed):
    tensors = _samples(recipe.samples, seed)
    batches = list(zip(*(each.split(4) for each in tensors)))
    if recipe.loader == "with None" and seed == 0:
        batches[recipe.samples % 5] = None
    return {
        "augmented": lambda: DataLoader(_Augmented(*tensors), 4),
        "shuffled": lambda: DataLoader(TensorDataset(*tensors), 4, shuffle=seed == 0),
        "tensors": lambda: DataLoader(TensorDataset(*tensors), 4),
        "reused buffer": lambda: _Refilled(batches),
        "no length": lambda: _Stream(batches),
    }.get(recipe.loader, lambda: DataLoader(batches, batch_size=None))()


class Drawn(LightningModule):
    """``seen`` gets all that its steps and hooks have looked at."""

    def __init__(self, recipe):
        super().__init__()
        torch.manual_seed(0)
        self.recipe, self.has, self.seen = recipe, recipe.features.__contains__, []
        self.automatic_optimization = not recipe.optimizers
        self.body, self.head = nn.Linear(4, 6, bias=False), nn.Linear(6, 3)
        self.norm = nn.BatchNorm1d(6) if self.has("batch norm") else nn.Identity()
        self.register_buffer("centre", torch.zeros(6))
        self.register_buffer("level", torch.zeros(6))
        self.accuracy, self.hook_accuracy = (torchmetrics.classification.MulticlassAccuracy(3) for _ in range(2))
        self.generator = torch.Generator().manual_seed(3)
        self.calls, self.gain, self.total, self.carried, self.losses = 0, 1.0, 0, torch.zeros(6), []
        self.average = torch.zeros(3, 6)

    def configure_optimizers(self):
        make = OPTIMIZERS[self.recipe.optimizer]
        parts = [self.parameters()]
        if self.recipe.optimizers == 2:
            parts = [[*self.body.parameters(), *self.norm.parameters()], self.head.parameters()]
        optimizers = list(map(make, parts))
        if self.has("hook scheduler"):
            self.schedule = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.95)
        return optimizers

    def loss(self, batch, batch_idx):
        has, (inputs, labels) = self.has, batch
        if has("noise"):
            inputs = inputs + 0.1 * torch.randn_like(inputs)
        if has("own generator"):
            inputs = inputs + 0.1 * torch.randn(inputs.shape, generator=self.generator)
        hidden = torch.tanh(self.norm(self.body(inputs)))
        if has("buffer in place") and self.training:
            self.centre.lerp_(hidden.detach().mean(0), 0.2)
        if has("rebound buffer") and self.training:
            self.level = 0.8 * self.level + 0.2 * hidden.detach().mean(0)
        logits = self.head(hidden - self.centre - self.level + self.carried)
        if has("carry"):
            self.carried = 0.5 * hidden.detach().mean(0)
        self.logits = logits.detach()
        loss = F.cross_entropy(logits, labels) * self.gain
        if has("counter"):
            self.calls += 1
            loss = loss * (1 + 0.01 * self.calls)
        if has("item") or has("mask after read"):
            self.seen.append(loss.item())
        if has("mask after read"):
            loss = loss + 0.01 * logits[labels == 0].square().sum()
        if has("branch on the loss") and loss > 1.1:
            loss = loss * 0.5
        if has("branch on the index") and batch_idx % 3 == 1:
            loss = loss + 0.1 * logits.square().mean()
        self.report(loss, logits, labels)
        return loss

    def report(self, loss, logits, labels):
        has, stage = self.has, "train" if self.training else "val"
        if has("keep losses"):
            self.losses.append(loss.detach())
            self.log(f"{stage}_mean", torch.stack(self.losses).mean())
        if has("metric") and self.training:
            self.accuracy(logits, labels)
            self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        if has("read logs"):
            self.seen.append(float(self.trainer.callback_metrics.get("train_loss_step", 0)))
        if has("logs") or has("read logs") or has("hook reads logs"):
            self.log(f"{stage}_loss", loss, on_step=True, on_epoch=True)
            self.log(f"{stage}_peak", logits.max(), on_step=False, on_epoch=True, reduce_fx="max")

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch, batch_idx)
        if self.has("skip by value") and loss > 1.3:
            return None
        if not self.automatic_optimization:
            for optimizer in self.trainer.optimizers:
                optimizer.zero_grad()
            self.manual_backward(loss)
            for optimizer in self.optimizers() if self.recipe.optimizers == 2 else [self.optimizers()]:
                optimizer.step()
        return loss

    def validation_step(self, batch, batch_idx):
        return {"loss": self.loss(batch, batch_idx)}


class WithHooks(Drawn):
    def on_train_batch_start(self, batch, batch_idx):
        if self.has("hook reads buffers"):
            self.seen.append(torch.cat([buffer.flatten().float() for buffer in self.buffers()]))
        return -1 if self.has("hook skips rest") and batch_idx == 4 else None

    def on_train_batch_end(self, outputs, batch, batch_idx):
        has = self.has
        if outputs:
            self.after_any_batch(outputs, batch)
        if has("hook average"):
            self.average.lerp_(self.head.weight.detach(), 0.1)
        if has("hook decays"):
            self.head.weight.data.mul_(0.98)
        if has("hook scheduler"):
            self.schedule.step()
        if has("hook stops") and outputs and self.current_epoch and outputs["loss"] > 0.3 and batch_idx > 1:
            self.trainer.should_stop = True
        if has("hook reads state") and batch_idx % 3 == 2:
            state = self.trainer.optimizers[-1].state.get(self.head.bias, {})
            self.seen += [state[key].clone() for key in ("exp_avg", "sum") if key in state]
        if has("hook counts"):
            self.seen.append([self.global_step, self.trainer.fit_loop.epoch_loop.total_batch_idx])

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.after_any_batch(outputs, batch)

    def after_any_batch(self, outputs, batch):
        has, stage = self.has, "train" if self.training else "val"
        if has("hook reads loss"):
            self.seen.append(outputs["loss"].item())
        if has("hook scores"):
            self.log(f"{stage}_hits", (self.logits.argmax(1) == batch[1]).float().mean(), on_epoch=True)
        if has("hook metric"):
            self.seen.append(self.hook_accuracy(self.logits, batch[1]))
        if has("hook steers"):
            self.gain = 1 / (1 + 0.1 * float(outputs["loss"]))
        if has("hook sums"):
            self.total += outputs["loss"]
        if has("hook draws"):
            self.seen.append(torch.rand(()))
        if has("hook reads logs"):
            self.seen.append(dict(self.trainer.callback_metrics))


def make_module(recipe):
    return (WithHooks if recipe.features.intersection(HOOK_FEATURES) else Drawn)(recipe)
