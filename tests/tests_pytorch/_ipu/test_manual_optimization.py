import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from torch import nn

from tests_pytorch.helpers.ipu import (
    Regressor,
    adam,
    assert_refused,
    assert_same_weights,
    compiles,
    cpu_trainer,
    fit_both,
    ipu_trainer,
    loader,
    sgd,
)
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


def manual(body, optimizer=adam):
    class Model(Regressor):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            return body(self, self.optimizers(), batch, batch_idx)

        def configure_optimizers(self):
            made = optimizer(self.parameters())
            return [made], [torch.optim.lr_scheduler.StepLR(made, 1, 0.9)]

    return Model


def three_backward_calls(self, optimizer, batch, batch_idx):
    self.toggle_optimizer(optimizer)
    optimizer.zero_grad()
    self.manual_backward(self.loss(batch))
    self.manual_backward(F.l1_loss(self(batch[0]), batch[1]) / 2)
    self.manual_backward(self(batch[0]), gradient=batch[1] / 10)
    self.log("loss", self.loss(batch), on_epoch=True)
    optimizer.step()
    self.lr_schedulers().step()
    self.untoggle_optimizer(optimizer)


def clears_last(self, optimizer, batch, batch_idx):
    loss = self.loss(batch)
    self.manual_backward(loss)
    self.clip_gradients(optimizer, 0.1, "norm")
    optimizer.step()
    self.zero_grad()
    return loss


def with_closure(self, optimizer, batch, batch_idx):
    def closure():
        self.manual_backward(5 * self.loss(batch))
        self.net.zero_grad()
        self.manual_backward(self.loss(batch))

    optimizer.step(closure=closure)


def with_raw_optimizer(self, optimizer, batch, batch_idx):
    optimizer.optimizer.zero_grad()
    self.manual_backward(self.loss(batch))
    optimizer.optimizer.step()


@pytest.mark.parametrize("body", [three_backward_calls, clears_last, with_closure, with_raw_optimizer])
@pytest.mark.parametrize("optimizer", [sgd, adam])
def test_manual_optimization_equals_the_cpu(body, optimizer):
    cpu, ipu = fit_both(manual(body, optimizer), max_epochs=3, max_steps=12)
    assert ipu.global_step == cpu.global_step
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)
    assert compiles(ipu) == ["train"]


def test_replicas_equal_the_joined_batch():
    expected, actual = manual(clears_last, sgd)(), manual(clears_last, sgd)()
    cpu_trainer().fit(expected, loader(32, 8))
    ipu_trainer(2).fit(actual, loader())
    assert_same_weights(actual, expected)


ACTIONS = {
    "zero": lambda self, optimizer, loss, batch_idx: optimizer.zero_grad(),
    "backward": lambda self, optimizer, loss, batch_idx: self.manual_backward(self.loss(self.batch)),
    "partial": lambda self, optimizer, loss, batch_idx: self.manual_backward(loss, inputs=[self.net[0].weight]),
    "bare": lambda self, optimizer, loss, batch_idx: loss.backward(),
    "step": lambda self, optimizer, loss, batch_idx: optimizer.step(),
    "sometimes": lambda self, optimizer, loss, batch_idx: batch_idx % 2 and optimizer.step(),
    "clip_value": lambda self, optimizer, loss, batch_idx: self.clip_gradients(optimizer, 1.0, "value"),
    "clip_bare": lambda self, optimizer, loss, batch_idx: nn.utils.clip_grad_norm_(self.parameters(), 1.0),
    "schedule": lambda self, optimizer, loss, batch_idx: self.lr_schedulers().step(),
    "use": lambda self, optimizer, loss, batch_idx: self.log("norm", self.net[0].weight.norm()),
}


def scripted(actions):
    def body(self, optimizer, batch, batch_idx):
        self.batch, loss = batch, self.loss(batch)
        for action in actions.split():
            ACTIONS[action](self, optimizer, loss, batch_idx)

    return manual(body)


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    "actions",
    [
        "zero backward",
        "zero backward sometimes",
        "backward sometimes",
        "backward step",
        "zero bare step",
        "backward zero step",
        "zero backward step step",
        "zero backward step backward",
        "zero backward step zero backward step",
        "zero backward step use",
        "zero backward schedule step",
        "zero backward clip_value step",
        "zero backward clip_bare step",
        "zero partial step",
    ],
)
def test_any_order_of_calls_equals_the_cpu(actions):
    cpu, ipu = fit_both(scripted(actions), max_epochs=2)
    assert ipu.global_step == cpu.global_step
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)
    assert len(compiles(ipu)) <= 3


class Gan(LightningModule):
    def __init__(self, critic_steps=1, penalty=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization, self.critic_steps, self.penalty = False, critic_steps, penalty
        self.generator = nn.Sequential(nn.Linear(2, 8), nn.LeakyReLU(0.2), nn.Linear(8, 4))
        self.critic = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 1))

    def training_step(self, batch, batch_idx):
        (real, noise), (for_generator, for_critic) = batch, self.optimizers()
        fake = self.generator(noise)
        with for_critic.toggle_model():
            loss = F.softplus(self.critic(fake.detach())).mean() + F.softplus(-self.critic(real)).mean()
            if self.penalty:
                between = ((real + fake.detach()) / 2).requires_grad_()
                (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
                loss = loss + self.penalty * (slope.norm(dim=1) - 1).square().mean()
            for_critic.zero_grad()
            self.manual_backward(loss)
            for_critic.step()
        if batch_idx % self.critic_steps == 0:
            loss = F.softplus(-self.critic(fake)).mean()
            for_generator.zero_grad()
            self.manual_backward(loss)
            for_generator.step()
            self.log("generator", loss, on_step=False, on_epoch=True)

    def configure_optimizers(self):
        return adam(self.generator.parameters()), torch.optim.RMSprop(self.critic.parameters(), 0.003, eps=1e-3)


@pytest.mark.parametrize(("critic_steps", "penalty"), [(1, 0), (3, 0), (1, 10)])
def test_a_gan_equals_the_cpu(critic_steps, penalty):
    cpu, ipu = fit_both(lambda: Gan(critic_steps, penalty), max_epochs=2, atol=1e-4)
    assert ipu.global_step == cpu.global_step
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)


def test_replicas_that_take_different_paths_are_refused():
    assert_refused(Gan(critic_steps=2), "does not do the same for their batches", devices=2)


def test_a_gan_resumes_on_either_device():
    expected = Gan()
    cpu_trainer(max_epochs=3).fit(expected, loader())
    for epochs, make_trainer in enumerate((ipu_trainer, cpu_trainer, ipu_trainer), start=1):
        actual, trainer = Gan(), make_trainer(max_epochs=epochs)
        trainer.fit(actual, loader(), ckpt_path="last.ckpt" if epochs > 1 else None)
        trainer.save_checkpoint("last.ckpt")
    assert_same_weights(actual, expected, atol=1e-4)


def assert_replicas_equal_a_joined_batch(make_model):
    expected, actual = make_model(), make_model()
    cpu_trainer().fit(expected, loader(batch_size=8))
    ipu_trainer(devices=2).fit(actual, loader())
    assert_same_weights(actual, expected)


def test_replicas_share_a_spectral_norm():
    def model():
        made = Gan()
        nn.utils.spectral_norm(made.critic[0])
        return made

    assert_replicas_equal_a_joined_batch(model)


class Descent(Regressor):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


def test_a_scheduler_moves_once_for_all_replicas_wherever_it_is_kept_and_called():
    class Model(Descent):
        def on_train_start(self):
            self.scheduler = torch.optim.lr_scheduler.StepLR(self.trainer.optimizers[0], 1, 0.5)

        def on_train_batch_end(self, *_):
            self.scheduler.step()

    assert_replicas_equal_a_joined_batch(Model)


def test_replicas_with_different_rates_are_refused():
    class Model(Descent):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5

    assert_refused(Model(), "different learning rates", devices=2)
