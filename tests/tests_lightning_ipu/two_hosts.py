"""One process of a run on the IPU. It writes what it ends with to ``{folder}/{rank}.pt``."""

import os
import signal
import sys
from pathlib import Path

import torch
import torchmetrics
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader

from tests_pytorch.helpers.ipu import Hooks, Regressor, adam, ipu_trainer, loader


class Model(Regressor):
    def __init__(self):
        super().__init__(adam)
        self.error = torchmetrics.MeanAbsoluteError()
        self.losses = []

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, sync_dist=True)
        self.losses.append(loss.detach())
        return loss

    def validation_step(self, batch, batch_idx):
        self.error.update(self(batch[0]), batch[1])
        self.log("error", self.error)
        self.log("val_loss", self.loss(batch))
        self.log("largest", self.loss(batch), reduce_fx="max", sync_dist=True)
        self.log("samples", torch.ones_like(batch[0][:, 0]).sum(), reduce_fx="sum", sync_dist=True)
        self.log("stepwise", self.loss(batch), on_step=True, sync_dist=True)


def run(folder, replicas, dies=False):
    def die(module, *_):
        if dies and module.global_rank == 1 and module.current_epoch == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def peek(module):
        if module.global_rank == 0:
            with torch.random.fork_rng(devices=[]):
                next(iter(module.trainer.train_dataloader))

    def count_targets(module):
        with torch.random.fork_rng(devices=[]):
            own = torch.cat([targets[:, 0] for _, targets in module.trainer.train_dataloader])
        distinct.append(len(module.all_gather(own).unique()))

    distinct = []
    hooks = Hooks(on_train_start=count_targets, on_train_epoch_start=peek, on_train_batch_end=die)
    callbacks = [ModelCheckpoint(folder, "last", enable_version_counter=False), hooks]
    flags = {"logger": CSVLogger(folder), "enable_checkpointing": True, "num_sanity_val_steps": 1}
    trainer = ipu_trainer(replicas, max_epochs=2, accumulate_grad_batches=2, callbacks=callbacks, **flags)
    model, strategy, rank = Model(), trainer.strategy, trainer.global_rank
    torch.manual_seed(rank)  # the processes must agree on the order by themselves
    with torch.no_grad():
        model.net[0].weight.add_(rank)
    trainer.fit(model, loader(72, 2, shuffle=True), loader(25, 3))
    metrics = {name: value for name, value in trainer.callback_metrics.items() if name != "stepwise_step"}
    result = {"weights": model.state_dict(), "metrics": metrics, "steps": trainer.global_step, "distinct": distinct}
    result["last_losses"] = torch.stack(model.losses[-2:])

    ready = DataLoader(list(loader(25, 3)), batch_size=None)
    result["predictions"] = torch.cat(trainer.predict(model, ready))
    strategy.barrier()
    result["collectives"] = {
        "ranks": [trainer.world_size, trainer.local_rank, trainer.node_rank],
        "broadcast": strategy.broadcast(f"from {rank}", src=trainer.world_size - 1),
        "gathered": model.all_gather(torch.tensor(rank + 1.0)).tolist(),
        "mean": strategy.reduce(torch.tensor(rank + 1.0)).item(),
    }
    torch.save(result, Path(folder, f"{rank}.pt"))
    return result


if __name__ == "__main__":
    run(sys.argv[1], replicas=2, dies=sys.argv[2:] == ["dies"])
