"""A batch becomes float16 just before its step, with the values that `.half()` gives."""

import copy
import math

import pytest
import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.plugins import IPUPrecision
from pytorch_lightning.strategies import IPUStrategy
from torch import nn
from torch.utils.data import DataLoader

from tests_pytorch.helpers.ipu import Hooks, ipu_trainer
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)

WIDTH, BATCH_SIZE, ITERATIONS, STEPS = 20_000, 3, 3, 3
PER_STEP = BATCH_SIZE * ITERATIONS


class Echo(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        return self.weight * batch["signal"].float().mean()

    def predict_step(self, batch, batch_idx):
        return batch["signal"].clone()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def signals():
    return list(torch.randn(STEPS * PER_STEP, WIDTH, generator=torch.Generator().manual_seed(0)))


def loader(rows, **kwargs):
    return DataLoader([{"signal": row, "index": index} for index, row in enumerate(rows)], BATCH_SIZE, **kwargs)


def half_trainer(**kwargs):
    return ipu_trainer(device_iterations=ITERATIONS, precision="16-true", **kwargs)


def predicted(rows, **kwargs):
    return torch.cat(half_trainer().predict(Echo(), loader(rows, **kwargs)))


@pytest.mark.parametrize("workers", [0, 1])
def test_training_gets_the_halved_samples(workers):
    seen, rows = [], signals()
    hooks = Hooks(on_train_batch_start=lambda module, batch, index: seen.append(batch))
    half_trainer(callbacks=hooks, max_epochs=2).fit(Echo(), loader(rows, num_workers=workers))
    expected = torch.stack(rows).half().repeat(2, 1)
    torch.testing.assert_close(torch.cat([batch["signal"] for batch in seen]), expected, atol=0, rtol=0)
    assert torch.cat([batch["index"] for batch in seen]).tolist() == 2 * list(range(len(rows)))


@pytest.mark.parametrize(
    "change",
    [
        lambda row: row * 1000,
        lambda row: row.fill_(65519),
        lambda row: row.fill_(-math.inf),
        lambda row: row.fill_(math.nan),
        lambda row: row.double(),
        lambda row: row.half(),
        lambda row: row.long(),
        lambda row: row.repeat_interleave(2)[::2],
        lambda row: row.clone().requires_grad_(),
    ],
    ids=["large", "largest", "infinite", "nan", "double", "half", "integer", "strided", "requires_grad"],
)
def test_an_unusual_sample_is_cast_like_the_rest(change):
    rows = signals()
    rows[5] = change(rows[5])
    expected = torch.cat([torch.stack(rows[at : at + BATCH_SIZE]) for at in range(0, len(rows), BATCH_SIZE)])
    expected = expected.half().detach()
    torch.testing.assert_close(predicted(rows), expected, atol=0, rtol=0, equal_nan=True)


def test_numpy_samples_and_a_short_last_batch():
    rows = signals()[:-2]
    assert torch.equal(predicted([row.numpy() for row in rows]), torch.stack(rows).half())


@pytest.mark.parametrize("position", [0, 5, -1])
@pytest.mark.parametrize("value", [65520, -1e30])
def test_overflow_is_refused_wherever_it_is(position, value):
    rows = signals()
    rows[position][-1] = value
    with pytest.raises(ValueError, match="The batch holds .*, which would overflow"):
        predicted(rows)


@pytest.mark.parametrize("width", [WIDTH - 1, 1])
def test_micro_batches_may_differ_in_shape(width):
    rows = list(torch.randn(2 * PER_STEP, 30_000))
    rows[-BATCH_SIZE:] = [row[:width] for row in rows[-BATCH_SIZE:]]
    last = half_trainer().predict(Echo(), loader(rows))[-1]
    assert torch.equal(last, torch.stack(rows[-BATCH_SIZE:]).half())


@pytest.mark.parametrize(
    ("owner", "hook"),
    [
        (Echo, "on_before_batch_transfer"),
        (Echo, "on_after_batch_transfer"),
        (IPUStrategy, "batch_to_device"),
        (IPUPrecision, "convert_input"),
        (IPUPrecision, "cast_batch"),
    ],
)
def test_whatever_comes_before_the_cast_sees_float32(owner, hook):
    seen = []

    def note(self, batch, *args, **kwargs):
        seen.append(batch["signal"].dtype)
        return getattr(owner, hook)(self, batch, *args, **kwargs)

    classes = {each: each for each in (Echo, IPUStrategy, IPUPrecision)}
    classes[owner] = type("Noting", (owner,), {hook: note})
    strategy = classes[IPUStrategy](device_iterations=ITERATIONS, precision_plugin=classes[IPUPrecision]("16-true"))
    ipu_trainer(strategy=strategy).fit(classes[Echo](), loader(signals()))
    assert len(seen) >= STEPS
    assert set(seen) == {torch.float}


def test_the_loaders_can_be_copied_during_a_fit():
    class Paired(Echo):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch["first"], batch_idx)

    copies = []
    hooks = Hooks(on_train_batch_end=lambda module, *_: copies.append(copy.deepcopy(module.trainer.train_dataloader)))
    half_trainer(callbacks=hooks, max_steps=1).fit(Paired(), {"first": loader(signals()), "second": loader(signals())})
    assert len(list(copies[0]["first"])) == STEPS * ITERATIONS
