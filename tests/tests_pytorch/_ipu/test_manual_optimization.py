import pytest
import torch
import torch.nn.functional as F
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
            self.calls = 0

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


def count(self, optimizer, loss, batch_idx):
    self.calls += 1


ACTIONS = {
    "zero": lambda self, optimizer, loss, batch_idx: optimizer.zero_grad(),
    "backward": lambda self, optimizer, loss, batch_idx: self.manual_backward(loss),
    "partial": lambda self, optimizer, loss, batch_idx: self.manual_backward(loss, inputs=[self.net[0].weight]),
    "vector": lambda self, optimizer, loss, batch_idx: self.manual_backward(loss.expand(2)),
    "bare": lambda self, optimizer, loss, batch_idx: loss.backward(),
    "step": lambda self, optimizer, loss, batch_idx: optimizer.step(),
    "sometimes": lambda self, optimizer, loss, batch_idx: batch_idx % 2 and optimizer.step(),
    "clip_value": lambda self, optimizer, loss, batch_idx: self.clip_gradients(optimizer, 1.0, "value"),
    "clip_bare": lambda self, optimizer, loss, batch_idx: nn.utils.clip_grad_norm_(self.parameters(), 1.0),
    "schedule": lambda self, optimizer, loss, batch_idx: self.lr_schedulers().step(),
    "use": lambda self, optimizer, loss, batch_idx: self.log("norm", self.net[0].weight.norm()),
    "count": count,
}


@pytest.mark.parametrize(
    ("actions", "match"),
    [
        ("zero backward", "did not call `optimizer.step\\(\\)`"),
        ("zero backward sometimes", "cannot be compiled"),
        ("count zero backward step", "changes `self.calls`, which may decide whether it steps"),
        ("backward step", "never calls `optimizer.zero_grad\\(\\)`"),
        ("zero bare step", "calls `backward\\(\\)` itself"),
        ("backward zero step", "no `self.manual_backward` before it"),
        ("zero backward step step", "twice"),
        ("zero backward step backward", "after clipping or `optimizer.step\\(\\)`"),
        ("zero backward step use", "uses a weight after"),
        ("zero backward schedule step", "`scheduler.step\\(\\)` before"),
        ("zero backward clip_value step", "only by norm"),
        ("zero backward clip_bare step", "uses a gradient"),
        ("zero partial step", "`inputs` or `create_graph`"),
        ("zero vector step", "needs a single value"),
    ],
)
def test_what_one_program_cannot_express_is_refused(actions, match):
    def body(self, optimizer, batch, batch_idx):
        loss = self.loss(batch)
        for action in actions.split():
            ACTIONS[action](self, optimizer, loss, batch_idx)

    assert_refused(manual(body)(), match)
