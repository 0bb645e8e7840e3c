import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests_pytorch.helpers.ipu import (
    Hooks,
    Regressor,
    Slope,
    Validated,
    adam,
    assert_refused,
    assert_same_weights,
    compiles,
    cpu_trainer,
    fit_both,
    ipu_trainer,
    loader,
    sgd,
    warnings_about,
    with_step,
)
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


@pytest.mark.parametrize(("d", "g", "r"), [(1, 1, 1), (2, 1, 1), (1, 3, 1), (1, 1, 4), (2, 3, 2)])
@pytest.mark.parametrize("optimizer", [sgd, adam])
def test_weights_match_the_cpu(d, g, r, optimizer):
    expected, actual = Regressor(optimizer), Regressor(optimizer)
    cpu_trainer(max_epochs=2, accumulate_grad_batches=g).fit(expected, loader(96, 2 * r))
    ipu_trainer(r, d, max_epochs=2, accumulate_grad_batches=g).fit(actual, loader(96, 2))
    assert_same_weights(actual, expected)


def test_shuffling_follows_the_hosts_seed():
    fit_both(Validated, lambda: loader(shuffle=True), val=loader, max_epochs=3, accumulate_grad_batches=2)


@pytest.mark.parametrize(("d", "g", "r"), [(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (2, 2, 2)])
def test_an_update_sees_only_its_own_gradients(d, g, r):
    model = Slope()
    gradients = torch.tensor([1.0, 10.0]).repeat_interleave(g * r)
    ipu_trainer(r, d, accumulate_grad_batches=g).fit(model, DataLoader(gradients))
    assert model.weight.item() == -11


@pytest.mark.parametrize(
    "objective",
    [
        lambda out, y, w: F.mse_loss(out, y) + 0.1 * w.pow(2).sum(),
        lambda out, y, w: F.mse_loss(out, y) / 2,
        lambda out, y, w: F.mse_loss(out, y) + 0.1 * F.l1_loss(out, y),
        lambda out, y, w: (out - y).pow(2).mean(),
        lambda out, y, w: F.cross_entropy(out, y.argmax(1), label_smoothing=0.2),
        lambda out, y, w: F.nll_loss(out, y.argmax(1), torch.tensor([1.0, 3.0]), reduction="sum") / 10,
        lambda out, y, w: F.cross_entropy(out, y.argmax(1), torch.tensor([1.0, 3.0]), label_smoothing=0.1),
        lambda out, y, w: F.cross_entropy(
            out.view(2, 2, 2), y.argmax(1).view(2, 2), ignore_index=1, reduction="none", label_smoothing=0.1
        ).mean(),
        lambda out, y, w: F.kl_div(out.log_softmax(1), y.softmax(1), reduction="batchmean"),
    ],
)
@pytest.mark.parametrize("as_dict", [False, True])
def test_the_returned_value_is_what_is_trained(objective, as_dict):
    class Model(Regressor):
        def training_step(self, batch, batch_idx):
            output = self(batch[0])
            self.log("other", F.smooth_l1_loss(output, batch[1]))
            loss = objective(output, batch[1], self.net[0].weight)
            return {"loss": loss, "aside": F.l1_loss(output, batch[1])} if as_dict else loss

    cpu, ipu = fit_both(Model)
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)


def test_a_loss_that_the_user_marked_is_trained(poptorch):
    class Model(Regressor):
        def training_step(self, batch, batch_idx):
            return 3 * poptorch.identity_loss(self.loss(batch), reduction="none")

    fit_both(Model)


@pytest.mark.parametrize(
    ("result", "match"), [(torch.detach, "without a gradient"), (lambda loss: loss.expand(3), r"shape \(3,\)")]
)
def test_a_step_without_one_loss_is_refused(result, match):
    class Model(Regressor):
        def training_step(self, batch, batch_idx):
            return result(self.loss(batch))

    assert_refused(Model(), match)


def test_accumulation_counts_once():
    def schedule_length(trainer):
        return trainer.lr_scheduler_configs[0].scheduler.total_steps

    class Model(Regressor):
        def setup(self, stage):
            self.steps = self.trainer.estimated_stepping_batches

        def configure_optimizers(self):
            optimizer = adam(self.parameters())
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.steps)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    cpu, ipu = fit_both(Model, lambda: loader(128), accumulate_grad_batches=4, max_epochs=2)
    assert ipu.global_step == cpu.global_step == schedule_length(ipu) == schedule_length(cpu) == 16
    assert ipu.accumulate_grad_batches == 4
    assert compiles(ipu) == ["train"]


@pytest.mark.parametrize("limit", [{"max_steps": 3}, {"limit_train_batches": 5}, {"limit_train_batches": 0.75}])
def test_limits_count_as_on_the_cpu(limit):
    cpu, ipu = fit_both(Regressor, accumulate_grad_batches=2, **limit)
    assert ipu.global_step == cpu.global_step == 3
    assert ipu.limit_train_batches == cpu.limit_train_batches


def test_validation_comes_as_often_as_on_the_cpu():
    steps = []

    def note():
        return [Hooks(on_validation_start=lambda module: steps.append(module.global_step))]

    fit_both(Validated, val=loader, callbacks=note, accumulate_grad_batches=2, val_check_interval=4)
    assert steps == [2, 4, 2, 4]


class Halving(Slope):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), "interval": "step"}]


def test_a_scheduler_moves_the_rate_without_a_warning():
    positions = []
    trainer = ipu_trainer(callbacks=Hooks(on_train_batch_end=lambda module, *_: positions.append(module.weight.item())))
    with warnings_about("scheduler") as messages:
        trainer.fit(Halving(lr=0.1), DataLoader(torch.ones(3)))
    assert positions == pytest.approx([-0.1, -0.15, -0.175])
    assert not messages
    assert compiles(trainer) == ["train"]


def test_device_iterations_warn_where_they_change_a_meaning():
    model = Halving(lr=0.1)
    with pytest.warns(UserWarning, match="`max_steps=2` means 8 updates and a per-step scheduler moves once in 4"):
        ipu_trainer(device_iterations=4, max_steps=2).fit(model, DataLoader(torch.ones(16)))
    assert model.weight.item() == pytest.approx(-4 * 0.1 - 4 * 0.05)


def test_the_batch_sizes_are_announced_once(caplog):
    with caplog.at_level("INFO"):
        ipu_trainer(2, 2, accumulate_grad_batches=3, max_epochs=2).fit(Regressor(), loader(96))
    assert caplog.text.count("4 samples per micro-batch, 24 per update, 48 per step") == 1


def test_an_overridden_optimizer_step_runs():
    class Model(Regressor):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer.step(closure=optimizer_closure)
            optimizer.param_groups[0]["lr"] = 0.01 * batch_idx

    fit_both(Model)


def test_the_transfer_hooks_run_on_the_host_batch():
    class Model(Slope):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch * 2

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch.to(device) + 1

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch * 10

    model = Model()
    ipu_trainer(2).fit(model, DataLoader(torch.ones(2)))
    assert model.weight.item() == -30


def test_a_callback_can_allocate_on_the_root_device():
    made = []
    hooks = Hooks(on_train_batch_end=lambda m, *_: made.append(torch.ones(1, device=m.trainer.strategy.root_device)))
    ipu_trainer(callbacks=hooks).fit(Regressor(), loader(8))
    assert sum(made).item() == 2


class Recurrent(Regressor):
    def __init__(self):
        super().__init__()
        self.rnn, self.norm, self.tied = nn.LSTM(2, 2, batch_first=True), nn.BatchNorm1d(2), nn.Linear(2, 2)
        self.again = nn.Linear(2, 2)
        self.again.weight = self.tied.weight

    def forward(self, inputs):
        return self.again(self.tied(self.norm(self.rnn(inputs.view(-1, 2, 2))[0][:, -1]))) + self.net(inputs)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))


@pytest.mark.parametrize("precision", [16, "16-mixed", "16-true"])
@pytest.mark.parametrize("model_class", [Validated, Recurrent])
def test_float16_trains_close_to_float32(precision, model_class):
    def data():
        return loader(64, 16)

    cpu, ipu = fit_both(model_class, data, val=data, ipu={"precision": precision}, atol=2e-2)
    weight_type = torch.half if precision == "16-true" else torch.float
    assert {parameter.dtype for parameter in ipu.lightning_module.parameters()} == {weight_type}
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics, atol=2e-2, rtol=0)


def test_a_step_may_return_none():
    model = with_step(lambda self, batch, batch_idx: None if batch_idx % 3 == 1 else self.loss(batch))
    for accumulation in (1, 2):
        fit_both(lambda: model(adam), accumulate_grad_batches=accumulation)


def test_recurrence_batch_norm_and_tied_weights():
    cpu, ipu = fit_both(Recurrent, val=loader, max_epochs=2, accumulate_grad_batches=2, atol=1e-4)
    assert ipu.lightning_module.norm.num_batches_tracked == 16
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics, atol=1e-4, rtol=0)


class WithoutIndex(Regressor):
    def training_step(self, batch):
        return self.loss(batch)


class WithRenamedIndex(Regressor):
    def training_step(self, batch, position):
        return self.loss(batch) / (position + 1)


@pytest.mark.parametrize("model", [WithoutIndex, WithRenamedIndex])
def test_the_step_gets_the_index_only_if_it_takes_one(model):
    assert fit_both(model)[1].global_step == 8
