"""With replicas and accumulation, the user's code sees the loop of a CPU run that accumulates as many batches."""

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.loggers import Logger
from pytorch_lightning.strategies import IPUStrategy

from tests_pytorch.helpers.ipu import (
    Hooks,
    Regressor,
    adam,
    assert_same_weights,
    compiles,
    cpu_trainer,
    drawn,
    fit_both,
    ipu_trainer,
    loader,
)
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


class Model(Regressor):
    def training_step(self, batch, batch_idx):
        output = self(batch[0])
        loss = (output - batch[1]).square().mean()
        self.log("loss", loss, on_step=True, on_epoch=True)
        return {"loss": loss, "total": output.detach().sum(), "count": len(output)}

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))
        return self(batch[0]).t()

    def configure_optimizers(self):
        optimizer = adam(self.parameters())
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8), "interval": "step"}]


class Diary(Callback, Logger):
    """Each hook's arguments, and what it sees of the Trainer."""

    name = version = "diary"

    def __init__(self):
        super().__init__()
        self.entries = {}

    def log_hyperparams(self, *args, **kwargs):
        pass

    def log_metrics(self, metrics, step=None):
        self.entries.setdefault("logs", []).append([metrics, step])


def _noting(hook):
    def note(self, trainer, module, *args):
        rate, metrics = trainer.optimizers[0].param_groups[0]["lr"], dict(trainer.callback_metrics)
        seen = [trainer.global_step, rate, *[metrics.get("loss_step", 0)] * (hook == "on_train_batch_end")]
        self.entries.setdefault(hook, []).append([*args, *seen])

    return note


for _stage in ("train", "validation"):
    for _hook in ("batch_start", "batch_end", "epoch_end"):
        setattr(Diary, f"on_{_stage}_{_hook}", _noting(f"on_{_stage}_{_hook}"))


@drawn(
    12,
    replicas=[1, 2],
    accumulation=range(2, 4),
    full_batches=range(4, 18),
    last=range(0, 3),
    interval=[1.0, 4],
    mode=[{}, {"static_graph": True}, {"whole_step": True}],
)
def test_logs_and_weights_are_the_cpus_where_no_hook_listens(
    replicas, accumulation, full_batches, last, interval, mode
):
    flags = {"max_epochs": 2, "val_check_interval": interval, "log_every_n_steps": 1}
    diaries = [Diary(), Diary()]
    cpu, ipu = trainers = [
        cpu_trainer(accumulate_grad_batches=replicas * accumulation, logger=diaries[0], **flags),
        ipu_trainer(
            replicas, strategy=IPUStrategy(**mode), accumulate_grad_batches=accumulation, logger=diaries[1], **flags
        ),
    ]
    for trainer in trainers:
        trainer.fit(Model(), loader(3 * full_batches + last, 3), loader(7, 3))
    assert_same_weights(ipu.lightning_module, cpu.lightning_module, atol=1e-4)
    torch.testing.assert_close(diaries[1].entries, diaries[0].entries, atol=1e-4, rtol=1e-4)
    assert ipu.fit_loop.epoch_loop.batch_progress == cpu.fit_loop.epoch_loop.batch_progress


@drawn(
    16,
    replicas=[1, 2, 4],
    accumulation=range(1, 4),
    full_batches=range(1, 14),
    last=range(0, 3),
    interval=[1.0, 1, 2, 3, 5],
    whole_step=[False, True],
)
def test_every_hook_log_and_weight_is_the_cpus(replicas, accumulation, full_batches, last, interval, whole_step):
    flags = {"max_epochs": 2, "val_check_interval": min(interval, full_batches), "log_every_n_steps": 1}
    diaries, models = [Diary(), Diary()], [Model(), Model()]
    trainers = [
        cpu_trainer(accumulate_grad_batches=replicas * accumulation, callbacks=diaries[0], logger=diaries[0], **flags),
        ipu_trainer(
            replicas,
            strategy=IPUStrategy(whole_step=whole_step),
            accumulate_grad_batches=accumulation,
            callbacks=diaries[1],
            logger=diaries[1],
            **flags,
        ),
    ]
    for trainer, model in zip(trainers, models):
        trainer.fit(model, loader(3 * full_batches + last, 3), loader(7, 3))
    assert_same_weights(models[1], models[0], atol=1e-4)
    torch.testing.assert_close(diaries[1].entries, diaries[0].entries, atol=1e-4, rtol=1e-4)


def test_flags_and_counts_read_as_the_user_set_them():
    seen = []

    def note(module):
        trainer = module.trainer
        counts = trainer.accumulate_grad_batches, trainer.num_training_batches, len(trainer.train_dataloader)
        seen.append([(type(count), count) for count in (*counts, trainer.limit_train_batches)])

    ipu_trainer(2, accumulate_grad_batches=3, limit_train_batches=7, callbacks=Hooks(on_train_start=note)).fit(
        Regressor(), loader(38)
    )
    assert seen == [[(int, 3), (int, 7), (int, 10), (int, 7)]]


@pytest.mark.parametrize(("count", "expected"), [(32, 1), (28, 1), (30, 2)], ids=["whole", "fewer", "shorter"])
def test_only_a_short_last_batch_costs_a_compile(count, expected):
    _, ipu = fit_both(Regressor, lambda: loader(count), accumulate_grad_batches=4, max_epochs=3)
    assert len(compiles(ipu)) == expected
    assert expected == 1 or "`drop_last=True` saves this compile" in ipu.strategy.compilations[1].reason


def test_a_masked_loss_is_averaged_as_under_accumulation():
    class Masked(Regressor):
        def loss(self, batch):
            labels = torch.where(batch[1][:, 0] > 0.5, -100, batch[1].argmax(1))
            labels[0] = 0
            return torch.nn.functional.cross_entropy(self(batch[0]), labels)

    expected, actual = Masked(), Masked()
    cpu_trainer(accumulate_grad_batches=2).fit(expected, loader())
    ipu_trainer(2).fit(actual, loader())
    assert_same_weights(actual, expected)


@pytest.mark.parametrize("whole_step", [False, True])
def test_an_epoch_that_is_cut_short_counts_no_half_update(whole_step):
    class Model(Regressor):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    flags = {"strategy": IPUStrategy(whole_step=whole_step)}
    cpu, ipu = fit_both(Model, accumulate_grad_batches=2, max_epochs=2, ipu=flags)
    assert ipu.global_step == cpu.global_step == 2


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_short_last_batch_of_an_evaluation_costs_no_compile(replicas):
    trainer = ipu_trainer(replicas)
    torch.testing.assert_close(trainer.predict(Regressor(), loader(10)), cpu_trainer().predict(Regressor(), loader(10)))
    assert compiles(trainer) == ["predict"]
