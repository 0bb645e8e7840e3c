import dataclasses
import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.nn.utils import prune

from tests_pytorch.helpers.ipu import (
    Hooks,
    Regressor,
    adam,
    assert_refused,
    compiles,
    fit_both,
    ipu_trainer,
    loader,
    samples,
    sgd,
)
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


def with_step(step, base=Regressor):
    class Model(base):
        def training_step(self, batch, batch_idx):
            return step(self, batch, batch_idx)

    return Model


def test_no_grad_stops_gradients_after_pooling():
    def step(self, batch, batch_idx):
        pooled = F.adaptive_avg_pool1d(self.net[0](batch[0])[None], 2)[0]
        with torch.no_grad():
            target = pooled * 2
        return F.mse_loss(self(batch[0]), target) + pooled.relu_().mean()

    fit_both(with_step(step))


def test_a_weight_may_be_frozen_for_part_of_the_step():
    def step(self, batch, batch_idx):
        self.net[0].requires_grad_(False)
        loss = self.loss(batch)
        self.net[0].requires_grad_(True)
        return loss + self(batch[0]).mean()

    fit_both(with_step(step))


@pytest.mark.filterwarnings("ignore:.*returns this output once")
def test_constant_results_come_for_every_micro_batch():
    class Model(Regressor):
        def predict_step(self, batch, batch_idx):
            return torch.ones(len(batch[0]), device=self.device)

    assert torch.cat(ipu_trainer(2).predict(Model(), loader(10))).tolist() == [1] * 10


def test_no_grad_stops_gradients():
    def step(self, batch, batch_idx):
        with torch.no_grad():
            target = self(batch[0] + 1)
            target *= 2
        return F.mse_loss(self(batch[0]), target)

    fit_both(with_step(step))


@pytest.mark.parametrize(
    ("factor", "expected_compiles"),
    [
        (lambda self, batch_idx: 1 / (1 + batch_idx), 1),
        (lambda self, batch_idx: batch_idx / self.trainer.num_training_batches, 1),
        (lambda self, batch_idx: 0.9**self.global_step, 1),
        (lambda self, batch_idx: 1 + self.trainer.global_step / 10, 1),
        (lambda self, batch_idx: 10 * self.optimizers().param_groups[0].get("lr"), 1),
        (lambda self, batch_idx: 1 / (1 + self.current_epoch), 2),
    ],
)
def test_counters_are_live(factor, expected_compiles):
    model = with_step(lambda self, batch, batch_idx: self.loss(batch) * factor(self, batch_idx))
    _, ipu = fit_both(model, max_epochs=4, accumulate_grad_batches=2)
    assert len(compiles(ipu)) == expected_compiles


def test_the_logged_learning_rate_is_live():
    class Model(Regressor):
        def training_step(self, batch, batch_idx):
            self.log("group", self.optimizers().param_groups[0]["lr"], on_epoch=True)
            self.log("scheduler", self.lr_schedulers().get_last_lr()[0], on_epoch=True)
            return self.loss(batch)

        def configure_optimizers(self):
            optimizer = sgd(self.parameters())
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8), "interval": "step"}]

    cpu, ipu = fit_both(Model)
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)
    assert compiles(ipu) == ["train"]


@pytest.mark.parametrize(
    "factor",
    [lambda epoch: 2 if epoch > 1 else 1, lambda epoch: {2: 3.0}.get(epoch, 1.0), lambda epoch: [1, 2, 3][epoch]],
)
def test_branching_on_the_epoch_compiles_again_and_says_so(factor):
    model = with_step(lambda self, batch, batch_idx: self.loss(batch) * factor(self.current_epoch))
    with pytest.warns(UserWarning, match="compiled again whenever `trainer.current_epoch` changes"):
        _, ipu = fit_both(lambda: model(adam), max_epochs=3)
    assert len(compiles(ipu)) == 3


@dataclasses.dataclass
class Settings:
    beta: float = 1.0


class Annealed(Regressor):
    def __init__(self):
        super().__init__(adam)
        self.beta, self.settings, self.table = 1.0, Settings(), {"beta": [1.0]}
        self.space, self.tensor, self.unread = SimpleNamespace(beta=1.0), torch.ones(2), 0
        self.hparams["beta"], self.criterion, self.tail = 1.0, F.mse_loss, nn.Sequential()
        self.net.append(nn.LeakyReLU(1.0))

    def training_step(self, batch, batch_idx):
        factor = self.beta * self.settings.beta * self.table["beta"][0] * self.space.beta * self.hparams.beta
        factor = factor * getattr(self, "late", 1.0) * self.hparams.get("late", 1.0)
        return self.criterion(self.tail(self(batch[0])) * self.tensor * factor, batch[1])


@pytest.mark.parametrize(
    "change",
    [
        lambda model, value: setattr(model, "beta", value),
        lambda model, value: setattr(model.settings, "beta", value),
        lambda model, value: setattr(model.space, "beta", value),
        lambda model, value: setattr(model.hparams, "beta", value),
        lambda model, value: setattr(model.net[3], "negative_slope", value),
        lambda model, value: model.table["beta"].insert(0, value),
        lambda model, value: model.tensor.fill_(value),
        lambda model, value: model.tensor.data.fill_(value),
        lambda model, value: setattr(model, "settings", Settings(value)),
        lambda model, value: setattr(model, "criterion", partial(F.smooth_l1_loss, beta=value)),
        lambda model, value: value < 1 and setattr(model, "late", value),
        lambda model, value: value < 1 and model.hparams.update(late=value),
        lambda model, value: model.tail.extend([nn.Tanh()] * model.current_epoch),
    ],
)
def test_python_state_that_the_step_reads_is_followed(change):
    def callbacks():
        return [Hooks(on_train_epoch_start=lambda model: change(model, 0.5**model.current_epoch))]

    fit_both(Annealed, callbacks=callbacks, max_epochs=3)


@pytest.mark.parametrize(("name", "expected_compiles"), [("beta", 2), ("unread", 1)])
def test_an_attribute_may_change_with_every_batch(name, expected_compiles):
    def callbacks():
        return [Hooks(on_train_batch_start=lambda model, batch, index: setattr(model, name, 0.9**index))]

    _, ipu = fit_both(Annealed, lambda: loader(64), callbacks=callbacks)
    assert len(compiles(ipu)) == expected_compiles


def test_tensors_made_in_the_step_or_kept_outside_the_module_work():
    def step(self, batch, batch_idx):
        scale = torch.ones(2, device=self.device) + torch.eye(2)[0] + torch.tensor([0.5, 1.0])
        return F.mse_loss(self(batch[0]) * scale, batch[1]) + self.hidden[0].square().sum()

    def model():
        made = with_step(step)()
        made.hidden = [made.net[0].weight]
        return made

    fit_both(model)


class Running(Regressor):
    def __init__(self, update=None):
        super().__init__()
        self.update = update
        self.register_buffer("mean", torch.zeros(2))
        self.register_buffer("count", torch.zeros((), dtype=torch.long))
        self.register_buffer("constant", torch.tensor(0.1, dtype=torch.double))
        self.teacher = nn.Parameter(torch.zeros(2), requires_grad=False)

    def training_step(self, batch, batch_idx):
        output = self(batch[0])
        with torch.no_grad():
            self.update(self, output.mean(0))
        return F.mse_loss(output - self.mean.clone() + self.teacher.clone(), batch[1])


@pytest.mark.parametrize(
    "update",
    [
        lambda self, value: self.mean.mul_(0.9).add_(0.1 * value),
        lambda self, value: setattr(self, "mean", 0.9 * self.mean + 0.1 * value),
        lambda self, value: (self.mean.data.mul_(0.9), self.mean.detach().add_(value), self.mean[0].data.add_(0.1)),
        lambda self, value: self.mean.data.add_(F.l1_loss(value, value + 0.1)),
        lambda self, value: setattr(self.teacher, "data", 0.5 * self.teacher.data + self.net[2].bias.data),
    ],
)
def test_buffers_and_frozen_parameters_may_change_in_the_step(update):
    _, ipu = fit_both(lambda: Running(update), max_epochs=2)
    assert ipu.lightning_module.constant.item() == 0.1


@pytest.mark.parametrize(
    ("update", "match"),
    [
        (lambda self, value: self.count.add_(1), "changes the buffer `count`.*float buffer"),
        (lambda self, value: self.net[2].bias.data.clamp_(0, 1), "changes a trained parameter"),
        (lambda self, value: self.net[2].bias[0].zero_(), "changes a trained parameter"),
        (lambda self, value: setattr(self.net[2].bias, "data", value), "changes a trained parameter"),
        (lambda self, value: setattr(self.net[2], "bias", nn.Parameter(value)), "changes the trained parameter `net.2"),
        (lambda self, value: setattr(self, "mean", value[:1]), "removes or reshapes `mean`"),
        (lambda self, value: torch.eye(2)[0].add_(value), "writes into a tensor that is on the host"),
    ],
)
def test_changes_that_the_device_would_lose_are_refused(update, match):
    assert_refused(Running(update), match)


def test_a_buffer_that_evaluation_changes():
    class Model(Running):
        def validation_step(self, batch, batch_idx):
            self.mean += batch[1].sum(0)

    model = Model()
    ipu_trainer().validate(model, loader(10))
    torch.testing.assert_close(model.mean, samples(10).tensors[1].sum(0))
    with pytest.raises(MisconfigurationException, match="changes the buffer `mean`"):
        ipu_trainer(device_iterations=2).validate(model, loader(10))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("prepare", [nn.utils.weight_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)])
def test_weights_that_a_hook_derives(prepare):
    def model():
        made = Regressor()
        prepare(made.net[0])
        return made

    fit_both(model)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def carry_over(self, loss):
    self.total = getattr(self, "total", 0) + loss


def replace_item(self, loss):
    self.items[0] = loss


@pytest.mark.parametrize(
    ("line", "match"),
    [
        (lambda self, loss, i: Reverse.apply(loss), "custom backward of `Reverse`"),
        (lambda self, loss, i: Reverse.apply(loss) * 2, "custom backward of `Reverse`"),
        (lambda self, loss, i: Reverse.apply(F.l1_loss(loss, loss * 2)), "custom backward of `Reverse`"),
        (lambda self, loss, i: loss.data.clamp_(0, 1), "behind autograd's back"),
        (lambda self, loss, i: loss.detach_(), "behind autograd's back"),
        (lambda self, loss, i: loss.register_hook(torch.neg), "gradient hook would never run"),
        (lambda self, loss, i: self.net[0].weight.grad, "uses a gradient"),
        (lambda self, loss, i: torch.autograd.grad(loss, self.net[0].weight), "uses a gradient"),
        (lambda self, loss, i: carry_over(self, loss), "carries `self.total` over"),
        (lambda self, loss, i: replace_item(self, loss), "replaces items of `self.items`"),
        (lambda self, loss, i: i in {0, 1}, "in a set or dictionary"),
        (lambda self, loss, i: self.optimizers().param_groups[0].__setitem__("lr", 1), "sets the optimizer's `lr`"),
    ],
)
def test_what_tracing_would_change_is_refused(line, match):
    model = with_step(lambda self, batch, batch_idx: line(self, self.loss(batch), batch_idx))()
    model.total, model.items = 0, [None]
    assert_refused(model, match)
    assert (model.total, model.items) == (0, [None])


@pytest.mark.parametrize(
    "attach",
    [
        lambda net: net[0].weight.register_hook(torch.neg),
        lambda net: net[0].register_full_backward_hook(lambda *_: None),
    ],
)
def test_gradient_hooks_on_the_module_are_refused(attach):
    model = Regressor()
    attach(model.net)
    assert_refused(model, "gradient hook on `net.0")


@pytest.mark.parametrize(
    "line",
    [
        lambda self, loss, i: loss * loss.item(),
        lambda self, loss, i: loss[loss > 0].sum(),
        lambda self, loss, i: loss if i == 0 else loss * 2,
        lambda self, loss, i: loss * min(1, self.global_step / 10),
    ],
)
def test_a_failed_trace_names_the_users_line(line):
    model = with_step(lambda self, batch, batch_idx: line(self, self.loss(batch), batch_idx))()
    message = assert_refused(model, "`training_step` cannot be compiled for the IPU")
    assert f"at {__file__}:{line.__code__.co_firstlineno}\n" in message
    assert "`on_train_batch_end`" in message


def count_calls(self, loss):
    self.calls += 1


def keep_feature(self, loss):
    self.features["loss"] = loss


@pytest.mark.parametrize(
    ("line", "match"),
    [
        (lambda self, loss: self.features.update(seen=len(self.features)), "changes `self.features`"),
        (lambda self, loss: self.seen.append(loss.dtype), "changes `self.seen`"),
        (count_calls, "changes `self.calls`"),
        (keep_feature, r"stores a tensor in `self.features`"),
        (lambda self, loss: random.random(), "draws random numbers from `random` or NumPy"),
    ],
)
def test_python_that_runs_only_once_gets_a_warning(line, match):
    def step(self, batch, batch_idx):
        loss = self.loss(batch)
        line(self, loss)
        return loss

    model, trainer = with_step(step)(), ipu_trainer()
    model.calls, model.features, model.seen = 0, {}, []
    with pytest.warns(UserWarning, match=match):
        trainer.fit(model, loader())
    assert compiles(trainer) == ["train"]


def test_a_lazily_cached_tensor_works():
    def step(self, batch, batch_idx):
        if getattr(self, "ramp", None) is None:
            self.ramp = torch.arange(4.0, device=self.device)
        return self.loss((batch[0] * self.ramp, batch[1]))

    _, ipu = fit_both(with_step(step))
    assert ipu.lightning_module.ramp.tolist() == [0, 1, 2, 3]


def test_a_mode_that_the_step_switches_and_restores_costs_no_compile():
    def step(self, batch, batch_idx):
        self.net.eval()
        loss = self.loss(batch) * (1 + self.net.training)
        self.net.train()
        return loss

    assert compiles(fit_both(with_step(step))[1]) == ["train"]


def test_weights_that_the_device_cannot_hold_are_refused():
    with pytest.raises(MisconfigurationException, match="`net.0.weight` is torch.float64"):
        ipu_trainer().fit(Regressor().double(), loader())
    model = Regressor()
    model.lazy = nn.LazyLinear(2)
    with pytest.raises(MisconfigurationException, match="lazy weight `lazy.weight`"):
        ipu_trainer().predict(model, loader())


def test_a_hyperparameter_may_change_with_every_batch():
    def callbacks():
        return [Hooks(on_train_batch_start=lambda model, batch, index: model.hparams.update(beta=0.9**index))]

    assert len(compiles(fit_both(Annealed, lambda: loader(64), callbacks=callbacks)[1])) == 2


def test_a_transformer_with_a_causal_mask():
    class Model(Regressor):
        def __init__(self):
            super().__init__()
            self.transformer = nn.Transformer(2, 1, 1, 1, 4, dropout=0.0, batch_first=True)
            self.register_buffer("mask", torch.full((2, 2), -torch.inf).triu(1))

        def forward(self, inputs):
            tokens = inputs.view(-1, 2, 2)
            return self.transformer(tokens, tokens, src_mask=self.mask, tgt_mask=self.mask).mean(1)

    fit_both(Model, lambda: loader(8), atol=1e-3)
