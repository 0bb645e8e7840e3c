"""Code that reads, changes or defines gradients gives the CPU's weights."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.strategies import IPUStrategy
from pytorch_lightning.utilities import grad_norm
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn

from tests_pytorch.helpers.ipu import (
    Hooks,
    Regressor,
    Validated,
    adam,
    assert_refused,
    compiles,
    cpu_trainer,
    fit_both,
    fit_with_replicas,
    ipu_trainer,
    loader,
    with_step,
)
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)

NATIVE, WHOLE = "IPU: PopART derives the gradients", "IPU: the program holds torch's own backward pass"


def paths(caplog):
    return [kind for message in caplog.messages for kind in (NATIVE, WHOLE) if message.startswith(kind)]


@pytest.fixture(autouse=True)
def _informative(caplog):
    with caplog.at_level("INFO"):
        yield


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, potential, sharpness):
        ctx.save_for_backward(potential)
        ctx.sharpness = sharpness
        return (potential > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        (potential,) = ctx.saved_tensors
        return gradient / (1 + ctx.sharpness * potential.abs()) ** 2, None


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(tensor):
        return tensor.view_as(tensor), tensor.argmax(1), tensor * 2

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, gradient, _, unused):
        return unused - gradient


spike = Spike.apply


def hooked(self, batch):
    hidden = self.net[0](batch[0])
    hidden.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return F.mse_loss(self.net[1:](hidden), batch[1])


def adversarial(self, batch):
    inputs = batch[0].clone().requires_grad_()
    self.loss((inputs, batch[1])).backward()
    with torch.no_grad():
        inputs += 0.1 * inputs.grad.tanh()
    return self.loss((inputs.detach(), batch[1]))


def differential_equation(self, batch):
    inputs = batch[0].requires_grad_()
    (slope,) = torch.autograd.grad(self(inputs * 2)[:, 0], inputs, torch.ones(len(inputs)), create_graph=True)
    (curvature,) = torch.autograd.grad(slope[:, 0].sum(), inputs, create_graph=True)
    return F.mse_loss(slope[:, :2] + curvature[:, :2], batch[1])


def learning_to_learn(self, batch):
    weights = list(self.net[0].parameters())
    adapted = [
        each - 0.1 * slope
        for each, slope in zip(weights, torch.autograd.grad(self.loss(batch), weights, None, True, True))
    ]
    return F.mse_loss(self.net[1:](F.linear(batch[0].flip(0), *adapted)), batch[1].flip(0))


STEPS = {
    "surrogate": (lambda self, batch: F.mse_loss(self.net[2](spike(self.net[0](batch[0]), 5.0)), batch[1]), WHOLE),
    "reversal": (
        lambda self, batch: F.mse_loss(self.net[1:](Reverse.apply(self.net[0](batch[0]))[0]), batch[1]),
        WHOLE,
    ),
    "tensor hook": (hooked, WHOLE),
    "adversarial": (adversarial, WHOLE),
    "differential equation": (differential_equation, NATIVE),
    "learning to learn": (learning_to_learn, NATIVE),
}


@pytest.mark.parametrize("name", STEPS)
def test_gradients_in_a_step(name, caplog):
    loss, path = STEPS[name]
    _, ipu = fit_both(lambda: with_step(lambda self, batch, batch_idx: loss(self, batch))(adam), max_epochs=2)
    assert (compiles(ipu), paths(caplog)) == (["train"], [path])


@pytest.mark.parametrize(
    "attach",
    [
        lambda net: net[0].weight.register_hook(lambda gradient: gradient.flip(0)),
        lambda net: net[2].register_full_backward_hook(lambda layer, inputs, outputs: (inputs[0] * 3,)),
        lambda net: net[2].register_full_backward_pre_hook(lambda layer, outputs: None),
    ],
    ids=["weight", "module", "before module"],
)
def test_hooks_on_the_module(attach):
    def model():
        made = Regressor()
        attach(made.net)
        return made

    fit_both(model, accumulate_grad_batches=2)


@pytest.mark.parametrize("accumulation", [1, 4])
def test_a_weights_hook_runs_for_each_batch_of_a_replayed_step(accumulation):
    def make_model():
        model, calls = Regressor(), itertools.count()
        model.net[0].weight.register_hook(lambda gradient: gradient * (1 + next(calls) % 3))
        return model

    fit_both(make_model, lambda: loader(4 * 24), accumulate_grad_batches=accumulation)


def test_a_hook_that_needs_torchs_graph_is_refused():
    model = Regressor()
    model.net[0].register_backward_hook(lambda *_: None)
    assert_refused(model, "`net.0`.*Use `register_full_backward_hook`")


def log_norms(module, *_):
    module.log_dict(grad_norm(module, 2), on_epoch=True)


def freeze_last_layer(module, *_):
    if module.current_epoch == 0:
        module.net[2].weight.grad = None


def centre(module, *_):
    module.net[0].weight.grad = module.net[0].weight.grad - module.net[0].weight.grad.mean(1, keepdim=True)


def read_norm(module, *_):
    module.log("norm", sum(each.grad.norm().item() for each in module.parameters() if each.grad is not None))


USES = {
    "clips": {"on_before_optimizer_step": lambda module, _: nn.utils.clip_grad_norm_(module.parameters(), 0.05)},
    "clips each part": {"on_after_backward": lambda module: nn.utils.clip_grad_value_(module.parameters(), 0.05)},
    "masks": {"on_after_backward": lambda module: module.net[0].weight.grad[::2].zero_()},
    "logs": {"on_before_optimizer_step": log_norms},
    "logs late": {"on_before_optimizer_step": lambda module, _: module.global_step == 2 and log_norms(module)},
    "drops": {"on_before_optimizer_step": freeze_last_layer},
    "replaces": {"on_before_optimizer_step": centre},
    "reads": {"on_after_backward": read_norm},
    "reads after the batch": {"on_train_batch_end": read_norm},
    "logs before clearing": {"on_before_zero_grad": log_norms},
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize(("replicas", "accumulation"), [(1, 1), (2, 2)])
def test_a_hook_that_uses_gradients(name, replicas, accumulation):
    flags = {"callbacks": lambda: [Hooks(**USES[name])], "max_epochs": 2, "val": loader}
    cpu, ipu = fit_with_replicas(lambda: Validated(adam), replicas, accumulation, lambda: loader(38), **flags)
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics, atol=1e-5, rtol=1e-4)
    gradients = [[each.grad for each in trainer.lightning_module.parameters()] for trainer in (ipu, cpu)]
    torch.testing.assert_close(*gradients)


def test_a_gradient_that_popart_has_dropped_is_refused():
    hooks = Hooks(on_train_batch_end=lambda module, *_: getattr(module.net[0].weight, "GRAD".lower()))
    with pytest.raises(MisconfigurationException, match="`net.0.weight` is used after an update.*whole_step=True"):
        ipu_trainer(callbacks=hooks).fit(Regressor(), loader())


class Listening(Regressor):
    def __init__(self):
        super().__init__(adam)
        self.calls, self.average = [], copy.deepcopy(self.net).requires_grad_(False)

    def on_before_zero_grad(self, optimizer):
        self.calls.append("before clearing")
        for average, weight in zip(self.average.parameters(), self.net.parameters()):
            average.lerp_(weight.detach(), 0.5)

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        self.calls.append(f"clear {batch_idx}")
        optimizer.zero_grad(set_to_none=False)

    def on_before_backward(self, loss):
        self.log("loss", loss, on_epoch=True)

    def backward(self, loss):
        self.calls.append("backward")
        (loss * 3).backward()

    def on_after_backward(self):
        self.calls.append(f"after backward {self.global_step}")

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, 0.3, "norm")

    def on_before_optimizer_step(self, optimizer):
        self.calls.append("before step")


@pytest.mark.parametrize(("replicas", "accumulation"), [(1, 1), (1, 3), (2, 1)])
def test_hooks_that_leave_gradients_alone_are_called_and_keep_poparts_update(replicas, accumulation, caplog):
    cpu, ipu = fit_with_replicas(Listening, replicas, accumulation)
    assert ipu.lightning_module.calls == cpu.lightning_module.calls
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)
    assert paths(caplog) == [NATIVE]


class Clamped(Regressor):
    def optimizer_step(self, *args):
        super().optimizer_step(*args)
        self.net[0].weight.data.clamp_(-0.3, 0.3)


class Skipping(Regressor):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(closure) if batch_idx % 3 else closure()


@pytest.mark.parametrize("model", [Clamped, Skipping])
@pytest.mark.parametrize("flags", [{}, {"device_iterations": 2}], ids=["one update", "two updates"])
def test_an_optimizer_step_of_ones_own(model, flags):
    fit_both(lambda: model(adam), ipu=flags)


def test_a_pipeline_that_needs_the_whole_step_is_sharded(poptorch):
    def model():
        model = Regressor(lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9))
        poptorch.BeginBlock(model.net[2], ipu_id=1)
        return model

    fit_both(model, gradient_clip_val=0.1, accumulate_grad_batches=4)


def test_evaluation_may_derive():
    class Saliency(Regressor):
        def predict_step(self, batch, batch_idx):
            with torch.enable_grad():
                inputs = batch[0].requires_grad_()
                hidden = self.net[0](inputs)
                hidden.retain_grad()
                self.net[1:](hidden).sum().backward()
            return inputs.grad, hidden.grad

    expected = cpu_trainer(inference_mode=False).predict(Saliency(), loader(10))
    torch.testing.assert_close(ipu_trainer(2, inference_mode=False).predict(Saliency(), loader(10)), expected)


def test_an_exception_leaves_the_optimizer_with_the_updates_that_were_made():
    class Failing(Regressor):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) if batch_idx < 6 else 1 / 0

    model, expected, trainer = Failing(torch.optim.Adamax), Regressor(torch.optim.Adamax), ipu_trainer(1, 4)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(model, loader())
    reference = cpu_trainer(max_steps=4)
    reference.fit(expected, loader())
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    torch.testing.assert_close(*(each.optimizers[0].state_dict()["state"] for each in (trainer, reference)))


def test_a_whole_step_compiles_ahead_of_time():
    model, trainer = Regressor(torch.optim.Adamax), ipu_trainer(2, strategy=IPUStrategy(compile_only=True))
    trainer.fit(model, loader())
    assert (compiles(trainer), trainer.global_step, dict(trainer.optimizers[0].state)) == (["train"], 0, {})
    torch.testing.assert_close(model.state_dict(), Regressor().state_dict())


@pytest.mark.parametrize("is_trained", [lambda index: index >= 3, lambda index: index < 3], ids=["thaw", "freeze"])
@pytest.mark.parametrize("place", ["step", "hook"])
def test_a_weight_may_be_frozen_for_some_batches_of_an_update(place, is_trained):
    def follow(module, batch, batch_idx):
        module.net[0].requires_grad_(is_trained(batch_idx))
        return module.loss(batch) if place == "step" else None

    model = with_step(follow) if place == "step" else Regressor
    hooks = {"on_train_batch_start": follow} if place == "hook" else {}
    fit_both(model, accumulate_grad_batches=2, callbacks=lambda: [Hooks(**hooks)])


def test_a_weight_that_is_frozen_after_the_backward_pass_is_still_updated():
    hooks = lambda: Hooks(
        on_train_batch_start=lambda module, *_: module.net[0].requires_grad_(True),
        on_after_backward=lambda module: module.net[0].requires_grad_(False),
    )
    fit_both(Regressor, callbacks=hooks)


def test_an_optimizer_that_lightning_does_not_know_gets_all_gradients():
    class Model(Regressor):
        def configure_optimizers(self):
            self.second = adam(self.net[0].parameters())
            return adam(self.net[2].parameters())

        def on_train_epoch_end(self):
            self.second.step()

    fit_both(Model)


def test_gradients_that_have_been_dropped_are_never_taken_for_zero():
    def clip(module, optimizer):
        if module.global_step == 2:
            nn.utils.clip_grad_norm_(module.parameters(), 1.0)

    model = Regressor(lambda parameters: adam(list(parameters)[2:]))
    with pytest.raises(MisconfigurationException, match="`net.0.weight` is used after an update.*whole_step=True"):
        ipu_trainer(callbacks=Hooks(on_before_optimizer_step=clip)).fit(model, loader())


def test_a_validation_may_not_add_to_the_gradients_of_an_unfinished_update():
    class Model(Regressor):
        def validation_step(self, batch, batch_idx):
            with torch.enable_grad():
                self.loss(batch).backward()

    flags = {"accumulate_grad_batches": 4, "inference_mode": False}
    fit_both(Model, val=loader, val_check_interval=4, **flags)
    with pytest.raises(MisconfigurationException, match="(?s)between two batches of one update.*backward"):
        ipu_trainer(val_check_interval=3, **flags).fit(Model(), loader(), loader())
