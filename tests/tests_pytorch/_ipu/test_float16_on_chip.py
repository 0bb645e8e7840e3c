"""float16 as PopART and the chip have it: overflows that may saturate, and sums in their operand's type."""

import math

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from pytorch_lightning._ipu.update import loss_scale
from pytorch_lightning.callbacks import OnExceptionCheckpoint
from pytorch_lightning.plugins import IPUPrecision
from pytorch_lightning.strategies import IPUStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests_pytorch.helpers.ipu import (
    Hooks,
    Regressor,
    assert_refused,
    compiles,
    cpu_trainer,
    fit_both,
    ipu_trainer,
    loader,
    samples,
    with_step,
)
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)
both_paths = pytest.mark.parametrize("whole_step", [False, True], ids=["native", "whole step"])


@pytest.fixture(params=["0", "1"], ids=["saturating", "infinite"])
def _either_overflow(request, monkeypatch):
    monkeypatch.setenv("POPTORCH_EMULATOR_INFINITIES", request.param)


class Scalar(LightningModule):
    """Has one weight, in a product, and the loss ``function(product, step)``."""

    def __init__(self, function, optimizer, start=0.0):
        super().__init__()
        self.weight, self.function, self.make_optimizer = nn.Parameter(torch.full((1, 1), start)), function, optimizer

    def training_step(self, batch, batch_idx):
        return self.function(batch @ self.weight, self.global_step)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def sgd(lr, **settings):
    return lambda parameters: torch.optim.SGD(parameters, lr, **settings)


def trained_weight(trainer, model, data):
    trainer.fit(model, DataLoader(data, batch_size=None))
    return model.weight.item()


@pytest.mark.usefixtures("_either_overflow")
@pytest.mark.parametrize("size", [1.0, 2.0**-10], ids=["in the weight's gradient", "only on the way"])
def test_a_whole_steps_scale_stops_growing_before_gradients_clip(size, monkeypatch):
    monkeypatch.setattr(loss_scale, "_CALM_UPDATES", 3)
    model = Scalar(lambda product, _: product.float().sum(), sgd(1 / size))
    trainer = ipu_trainer(strategy=IPUStrategy(whole_step=True), precision="16-mixed")
    moved = -trained_weight(trainer, model, [torch.full((2, 1), size)] * 80)
    # The scale takes some 24 updates to reach its limit. From then on, one in four is skipped and none is clipped.
    assert moved % 2 == 0
    assert 60 <= moved / 2 < 80


@both_paths
@pytest.mark.usefixtures("_either_overflow")
@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("position", [1, 50])
def test_one_overflow_does_not_end_a_run(position, precision, whole_step):
    inputs = samples(160).tensors[0]
    targets = inputs[:, :2].clone()
    spoilt = targets.clone()
    spoilt[4 + position] = 60_000
    model = Regressor(lambda parameters: torch.optim.AdamW(parameters, 0.03))
    strategy = IPUStrategy(whole_step=whole_step)
    trainer = ipu_trainer(strategy=strategy, precision=precision, gradient_clip_val=1.0, accumulate_grad_batches=2)
    trainer.fit(model, DataLoader(TensorDataset(inputs, spoilt), batch_size=4))
    assert model.float().loss((inputs, targets)) < Regressor().loss((inputs, targets)) / 4
    assert all(each.isfinite().all() for state in trainer.optimizers[0].state.values() for each in state.values())


def test_ruined_weights_never_reach_a_checkpoint(tmp_path):
    inputs, targets = samples().tensors
    targets[13] = math.nan
    model = Regressor(torch.optim.AdamW)
    trainer = ipu_trainer(precision="16-mixed", callbacks=OnExceptionCheckpoint(tmp_path), enable_checkpointing=True)
    with pytest.raises((FloatingPointError, MisconfigurationException), match="infinite or NaN|No checkpoint is saved"):
        trainer.fit(model, DataLoader(TensorDataset(inputs, targets), batch_size=4))
    assert not list(tmp_path.glob("*.ckpt"))
    assert all(each.isfinite().all() for each in model.parameters())
    assert all(each.isfinite().all() for state in trainer.optimizers[0].state.values() for each in state.values())


@pytest.mark.parametrize("optimizer", [sgd(1e-4, momentum=0.5), lambda each: torch.optim.Adam(each, 0.01)])
@pytest.mark.parametrize("growth", [1.25, 0.8])
def test_the_native_scale_follows_the_gradients_with_no_compile(growth, optimizer):
    def run(trainer):
        def loss(product, step):
            return (product.float().sum() + 1e5) * growth**step

        def slowing(parameters):
            made = optimizer(parameters)
            made.param_groups[0]["eps"] = 1e-16
            is_sgd = isinstance(made, torch.optim.SGD)
            rate = torch.optim.lr_scheduler.LambdaLR(made, lambda step: growth ** (-step * is_sgd))
            return {"optimizer": made, "lr_scheduler": {"scheduler": rate, "interval": "step"}}

        return trained_weight(trainer, Scalar(loss, slowing), [torch.ones(2, 1)] * 110)

    trainer = ipu_trainer(precision="16-mixed")
    assert run(trainer) == pytest.approx(run(cpu_trainer()), rel=5e-3)
    assert compiles(trainer) == ["train"]


def test_the_native_scale_is_checked_although_the_loss_tells_nothing(monkeypatch):
    monkeypatch.setattr(loss_scale, "_FIRST_CHECK", 8)
    data = [torch.full((2, 1), size) for size in [1e-3] * 4 + [100.0] * 8 + [16_000.0] * 4]
    model = Scalar(lambda product, _: product.float().sum() / 1000 + 1e5, sgd(1.0))
    trainer = ipu_trainer(precision="16-mixed")
    assert trained_weight(trainer, model, data) == pytest.approx(-sum(map(torch.sum, data)).item() / 1000, rel=5e-3)


def dice(scores, mask):
    chances = scores[:, 1].sigmoid()
    return 1 - 2 * (chances * mask).sum() / (chances.sum() + mask.sum())


LARGE_LOSSES = {
    "cross entropy": lambda scores, mask: F.cross_entropy(scores, mask.long()),
    "summed": lambda scores, mask: F.cross_entropy(scores, mask.long(), reduction="sum") / mask.numel(),
    "soft": lambda scores, mask: F.cross_entropy(scores, torch.stack([mask, 1 - mask], 1)),
    "of the batch": lambda scores, mask: scores.mean() * mask.mean() * mask.norm() / 512,
    "mse": lambda scores, mask: F.mse_loss(scores[:, 0], mask),
    "binary": lambda scores, mask: F.binary_cross_entropy_with_logits(scores[:, 0], mask),
    "dice": dice,
    "mean": lambda scores, mask: (scores[:, 0] - mask).abs().mean(),
    "pool": lambda scores, mask: F.adaptive_avg_pool2d(scores + 1, 1).square().mean(),
    "logsumexp": lambda scores, mask: scores.flatten().logsumexp(0),
    "std": lambda scores, mask: (scores * 1000).std() / 1000,
    "norm": lambda scores, mask: F.instance_norm(scores)[:, 0].mul(mask).sum() / mask.numel(),
}


class Segmenter(LightningModule):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.loss = nn.Conv2d(2, 2, 1), loss

    def training_step(self, batch, batch_idx):
        loss = self.loss(self.layer(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


@pytest.mark.parametrize(
    ("name", "precision", "whole_step"),
    [
        *((name, "16-true", False) for name in LARGE_LOSSES),
        *((name, "16-true", True) for name in ("cross entropy", "dice", "mean")),
        *(("pool", "16-mixed", whole_step) for whole_step in (False, True)),
    ],
)
def test_losses_over_a_large_mask(name, precision, whole_step):
    image = torch.randn(1, 2, 512, 512, generator=torch.Generator().manual_seed(1)).half().float()
    data = DataLoader([(image, (image[:, 0] > -0.5).float())], batch_size=None)
    trainers = cpu_trainer(), ipu_trainer(precision=precision, strategy=IPUStrategy(whole_step=whole_step))
    models = [Segmenter(LARGE_LOSSES[name]) for _ in trainers]
    for trainer, model in zip(trainers, models):
        trainer.fit(model, data)
    torch.testing.assert_close(*(each.callback_metrics for each in trainers), rtol=3e-3, atol=1e-3)
    torch.testing.assert_close(*(each.float().state_dict() for each in models), rtol=0, atol=4e-3)


@both_paths
@pytest.mark.parametrize("gradient", [1e-8, 1e-5, 1e-2])
@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop])
def test_small_gradients_move_float16_weights(optimizer, gradient, whole_step):
    def run(trainer):
        model = Scalar(lambda product, _: product.float().sum() * gradient, lambda each: optimizer(each, 0.01))
        return trained_weight(trainer, model, [torch.ones(1, 1)] * 4)

    actual = run(ipu_trainer(precision="16-true", strategy=IPUStrategy(whole_step=whole_step)))
    assert actual == pytest.approx(run(cpu_trainer()), rel=5e-3)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("optimizer", [sgd(0.1), lambda each: torch.optim.AdamW(each, 0.1, eps=1.0)])
def test_float16_gradients_are_clipped_by_their_true_norm(optimizer, accumulation):
    def run(make_trainer, **flags):
        trainer = make_trainer(gradient_clip_val=1.0, accumulate_grad_batches=accumulation, **flags)
        return trained_weight(
            trainer, Scalar(lambda product, _: product.sum(), optimizer), [torch.full((1, 1), 8.0)] * 2
        )

    actual = run(ipu_trainer, plugins=IPUPrecision("16-true", loss_scaling=1024))
    assert actual == pytest.approx(run(cpu_trainer), rel=5e-3)


@both_paths
@pytest.mark.parametrize("function", [lambda x: x.cumsum(1), lambda x: 2**x, lambda x: F.relu6(x * 9)])
def test_forms_that_differ_in_float16(function, whole_step):
    kind = with_step(lambda self, batch, _: function(self(batch[0])).mean())
    expected, actual = kind(), kind()
    cpu_trainer().fit(expected, loader(8))
    ipu_trainer(precision="16-true", strategy=IPUStrategy(whole_step=whole_step)).fit(actual, loader(8))
    torch.testing.assert_close(actual.float().state_dict(), expected.state_dict(), rtol=0, atol=4e-3)


def with_rounded_gradients(module, optimizer):
    for weight in module.parameters():
        weight.grad = weight.grad.to(weight.dtype)


@pytest.mark.parametrize(
    "optimizer",
    [
        sgd(0.05, momentum=0.9, dampening=0.5),
        lambda each: torch.optim.Adam(each, 0.01, weight_decay=0.1, amsgrad=True),
        lambda each: torch.optim.AdamW(each, 0.01, foreach=True),
        lambda each: torch.optim.Adagrad(each, 0.01),
        lambda each: torch.optim.NAdam(each, 0.01),
        lambda each: torch.optim.Adamax(each, 0.01),
    ],
)
def test_optimizers_have_float32_state_for_float16_weights(optimizer, tmp_path):
    def run(make_trainer, **flags):
        hooks = Hooks(on_before_optimizer_step=with_rounded_gradients)
        flags.update(accumulate_grad_batches=2, gradient_clip_val=1.0, callbacks=hooks)
        first, second = make_trainer(**flags), make_trainer(max_epochs=2, **flags)
        first.fit(Regressor(optimizer), loader())
        first.save_checkpoint(tmp_path / "first.ckpt")
        second.fit(Regressor(optimizer), loader(), ckpt_path=tmp_path / "first.ckpt")
        return second.lightning_module.float().state_dict(), second.optimizers[0].state_dict()["state"]

    torch.testing.assert_close(run(ipu_trainer, precision="16-true"), run(cpu_trainer), atol=4e-3, rtol=0)


def test_a_grid_finds_its_pixels_in_a_wide_image():
    torch.manual_seed(0)
    image, grid = torch.rand(1, 1, 2, 1000).half(), (torch.rand(1, 1, 50, 2) * 2 - 1).half()

    class Sampling(Regressor):
        def __init__(self):
            super().__init__()
            self.image = nn.Parameter(image.float())

        def predict_step(self, batch, batch_idx):
            return F.grid_sample(self.image, batch, align_corners=False)

    (actual,) = ipu_trainer(precision="16-true").predict(Sampling(), DataLoader([grid], batch_size=None))
    expected = F.grid_sample(image.float(), grid.float(), align_corners=False)
    torch.testing.assert_close(actual.float(), expected, atol=3e-3, rtol=0)


def padded_batches(is_padded):
    """Returns batches with a mask, whose first row is empty if ``is_padded(batch_idx)``."""
    return DataLoader(
        [
            (inputs, targets, torch.tensor([[not is_padded(index)], [1], [1], [1]]))
            for index, (inputs, targets) in enumerate(loader(4 * 24))
        ],
        batch_size=None,
    )


def normalizing_step(self, batch, batch_idx):
    inputs, targets, mask = batch
    return F.mse_loss(self.net[2](F.normalize(self.net[0](inputs) * mask)), targets)


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("is_padded", [lambda index: index == 0, lambda index: True], ids=["first", "all"])
def test_a_huge_gradient_that_a_mask_drops_does_not_decide_the_scale(is_padded, precision):
    def step(self, batch, batch_idx):
        inputs, targets, mask = batch
        return F.mse_loss(self.net[2]((self.net[0](inputs) * mask).float().div(mask + 1e-9).to(self.dtype)), targets)

    fit_both(with_step(step), lambda: padded_batches(is_padded), ipu={"precision": precision}, atol=5e-3)


def test_normalized_padding_trains_natively_and_is_refused_in_a_whole_step():
    def make_data():
        return padded_batches(lambda index: True)

    fit_both(with_step(normalizing_step), make_data, ipu={"precision": "16-mixed"}, atol=5e-3)
    model = with_step(normalizing_step)()
    assert_refused(model, "tiny number", make_data(), precision="16-mixed", strategy=IPUStrategy(whole_step=True))


@both_paths
def test_a_first_batch_with_a_tiny_gradient_and_an_ordinary_loss_leaves_room(whole_step):
    def dice(self, batch, batch_idx):
        shares, truth = self(batch[0]).float().sigmoid(), (batch[1] > 0) * batch[2].prod()
        return 1 - (2 * (shares * truth).sum() + 1e-5) / (shares.sum() + truth.sum() + 1e-5)

    ipu = {"precision": "16-mixed", "strategy": IPUStrategy(whole_step=whole_step)}
    fit_both(with_step(dice), lambda: padded_batches(lambda index: index == 0), ipu=ipu, atol=2e-3)


def test_a_weight_may_be_given_the_type_of_its_input():
    def step(self, batch, batch_idx):
        hidden, weight = self.net[0](batch[0]), self.net[2].weight
        weight.data = weight.data.to(hidden.device).type(hidden.dtype)
        return F.mse_loss(hidden @ weight.t(), batch[1])

    fit_both(with_step(step), ipu={"precision": "16-mixed"}, atol=2e-3)
