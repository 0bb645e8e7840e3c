from functools import partial

import pytest
import torch
from pytorch_lightning.plugins import IPUPrecision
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
)
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


def two_groups(make):
    def build(parameters):
        first, *others = parameters
        return make([{"params": [first], "lr": 0.03, "weight_decay": 0.2}, {"params": others}])

    return build


OPTIMIZERS = {
    "momentum": partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01),
    "nesterov": partial(torch.optim.SGD, lr=0.05, momentum=0.9, nesterov=True),
    "dampened": partial(torch.optim.SGD, lr=0.05, momentum=0.9, dampening=0.3),
    "dampened without momentum": partial(torch.optim.SGD, lr=0.05, dampening=0.3),
    "adam": partial(torch.optim.Adam, betas=(0.8, 0.9), weight_decay=0.1),
    "adamw": partial(torch.optim.AdamW, lr=0.01),
    "rmsprop": torch.optim.RMSprop,
    "centered": partial(torch.optim.RMSprop, centered=True, momentum=0.5, weight_decay=0.1, alpha=0.9),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_torch_optimizers_keep_their_state_through_validation(name):
    class Model(Validated):
        def configure_optimizers(self):
            optimizer = two_groups(OPTIMIZERS[name])(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    cpu, ipu = fit_both(Model, val=loader, max_epochs=3, num_sanity_val_steps=2, atol=3e-5)
    assert compiles(ipu) == ["validate", "train"]
    torch.testing.assert_close(state_of(ipu), state_of(cpu), atol=1e-3, rtol=1e-3)


def state_of(trainer):
    states = trainer.optimizers[0].state_dict()["state"].items()
    entries = [(index, key, value) for index, state in states for key, value in state.items() if value is not None]
    return {f"{index}.{key}": torch.as_tensor(value).float() for index, key, value in entries}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"lr": 0.05, "momentum": 0.9, "loss_scaling": 8.0}),
        ("SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1, "use_combined_accum": True}),
        ("Adam", {}),
        ("AdamW", {"lr": 0.01}),
        ("RMSprop", {}),
        ("LAMB", {"lr": 0.01}),
    ],
)
def test_poptorch_optimizers_train_and_resume(poptorch, name, settings):
    def model():
        return Validated(partial(getattr(poptorch.optim, name), **settings))

    cpu, _ = fit_both(model, val=loader, max_epochs=2, atol=3e-5)
    first, resumed = ipu_trainer(), model()
    first.fit(model(), loader(), loader())
    first.save_checkpoint("first.ckpt")
    ipu_trainer(max_epochs=2).fit(resumed, loader(), loader(), ckpt_path="first.ckpt")
    assert_same_weights(resumed, cpu.lightning_module, atol=3e-5)


def test_parameters_outside_the_optimizer_stay_put():
    _, ipu = fit_both(lambda: Regressor(lambda parameters: torch.optim.AdamW(list(parameters)[2:], lr=0.1)))
    assert torch.equal(ipu.lightning_module.net[0].weight, Regressor().net[0].weight)
    assert ipu.lightning_module.net[0].weight.requires_grad


def test_a_tensor_as_learning_rate_is_followed():
    def halve(module, *_):
        group = module.trainer.optimizers[0].param_groups[0]
        group["lr"] = torch.as_tensor(group["lr"]).mul_(0.5)

    model = Slope()
    ipu_trainer(callbacks=Hooks(on_train_batch_start=halve)).fit(model, DataLoader(torch.ones(3)))
    assert model.weight.item() == -0.875


def test_momentum_may_start_later():
    def start_momentum(module):
        module.trainer.optimizers[0].param_groups[0]["momentum"] = 0.9

    fit_both(Regressor, callbacks=lambda: [Hooks(on_train_epoch_end=start_momentum)], max_epochs=2)


@pytest.mark.parametrize("optimizer", [sgd, adam, partial(torch.optim.AdamW, lr=0.01, eps=0.1)])
@pytest.mark.parametrize(("g", "r"), [(1, 1), (2, 2)])
def test_clipping_equals_torch(optimizer, g, r):
    expected, actual, unclipped = Regressor(optimizer), Regressor(optimizer), Regressor(optimizer)
    cpu_trainer(accumulate_grad_batches=g, gradient_clip_val=0.2).fit(expected, loader(64, 4 * r))
    cpu_trainer(accumulate_grad_batches=g).fit(unclipped, loader(64, 4 * r))
    ipu_trainer(r, accumulate_grad_batches=g, gradient_clip_val=0.2).fit(actual, loader(64))
    assert_same_weights(actual, expected)
    assert (actual.net[2].bias - unclipped.net[2].bias).abs().max() > 1e-4


@pytest.mark.parametrize(
    ("optimizer", "match"),
    [
        (torch.optim.LBFGS, "`LBFGS` cannot run"),
        (lambda _: sgd([torch.zeros(3, requires_grad=True)]), r"shape \(3,\) that is no parameter"),
        (lambda ps: sgd([p.requires_grad_(False) for p in ps]), "nothing to train"),
    ],
)
def test_what_the_device_would_ignore_is_refused(optimizer, match):
    assert_refused(Regressor(optimizer), match)


def test_a_subclass_that_only_sets_defaults_is_accepted():
    class Preset(torch.optim.Adam):
        def __init__(self, parameters):
            super().__init__(parameters, lr=0.02)

    fit_both(lambda: Regressor(Preset))


def test_contradicting_or_ignored_poptorch_settings_are_refused(poptorch):
    def model(**settings):
        return Regressor(partial(poptorch.optim.AdamW, **settings))

    assert_refused(model(bias_correction=False), "corrects the bias")
    assert_refused(model(max_grad_norm=2.0), "contradicts the optimizer's `max_grad_norm=2.0`", gradient_clip_val=1.0)
    assert_refused(model(loss_scaling=2.0), "contradicts the optimizer's 2.0", plugins=IPUPrecision(16, 4.0))


EVERY = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
}


@pytest.mark.parametrize("name", EVERY)
def test_every_optimizer_of_torchs_equals_the_cpu(name):
    class Model(Validated):
        def configure_optimizers(self):
            weights = [each for each in self.parameters() if name != "Muon" or each.dim() == 2]
            optimizer = EVERY[name](weights, lr=0.02)
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"}]

    is_rough = name == "Muon"  # the CPU works out its direction in bfloat16
    cpu, ipu = fit_both(Model, val=loader, max_epochs=2, atol=5e-3 if is_rough else 3e-5)
    assert compiles(ipu).count("train") <= 2
    torch.testing.assert_close(state_of(ipu), state_of(cpu), atol=1e-2 if is_rough else 1e-3, rtol=1e-3)


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def step(self, closure=None):
        loss = closure()
        for group in self.param_groups:
            for weight in group["params"]:
                average = self.state[weight].get("average", 0)
                weight.data -= group["lr"] * torch.tanh(0.9 * average + weight.grad.data)
                self.state[weight]["average"] = 0.9 * average + 0.1 * weight.grad
        return loss


class Sam(torch.optim.SGD):
    """It takes the gradient a second time, a little way uphill."""

    @torch.no_grad()
    def step(self, closure):
        closure()
        weights = self.param_groups[0]["params"]
        norm = torch.stack([each.grad.norm() for each in weights]).norm()
        moves = [each.grad * 0.05 / norm for each in weights]
        torch._foreach_add_(weights, moves)
        closure()
        torch._foreach_sub_(weights, moves)
        return super().step()


class Lars(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure):
        closure()
        for weight in self.param_groups[0]["params"]:
            if weight.norm() != 0 and weight.grad.norm() != 0:
                weight.grad.mul_(weight.norm() / weight.grad.norm())
        return super().step()


def with_step_hook(parameters):
    optimizer = adam(parameters)
    optimizer.register_step_post_hook(lambda *_: optimizer.param_groups[0]["params"][0].data.clamp_(-0.3, 0.3))
    return optimizer


BEYOND_POPART = {
    "own": (Lion, {}),
    "two passes": (partial(Sam, lr=0.1, momentum=0.5), {}),
    "reads norms": (partial(Lars, lr=0.02), {}),
    "amsgrad": (partial(torch.optim.Adam, amsgrad=True, foreach=True), {}),
    "maximize": (partial(torch.optim.SGD, lr=0.01, maximize=True), {}),
    "step hook": (with_step_hook, {}),
    "momentum clipped": (OPTIMIZERS["momentum"], {"gradient_clip_val": 0.2}),
    "decay clipped": (OPTIMIZERS["adam"], {"gradient_clip_val": 0.2}),
    "rmsprop clipped": (OPTIMIZERS["centered"], {"gradient_clip_val": 0.2}),
    "by value": (OPTIMIZERS["adamw"], {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}),
}


@pytest.mark.parametrize("name", BEYOND_POPART)
def test_an_update_that_popart_lacks_equals_the_cpu(name):
    optimizer, flags = BEYOND_POPART[name]
    _, ipu = fit_both(lambda: Validated(optimizer), val=loader, max_epochs=2, atol=1e-4, **flags)
    assert compiles(ipu).count("train") <= 2


def test_dampening_with_device_iterations():
    fit_both(lambda: Regressor(OPTIMIZERS["dampened"]), ipu={"device_iterations": 2})


def test_plain_sgd_is_clipped_right_under_a_loss_scale():
    fit_both(Regressor, gradient_clip_val=0.2, ipu={"plugins": IPUPrecision(16, loss_scaling=8)}, atol=2e-3)


def clamp_weights(optimizer, *_):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.data.clamp_(-0.2, 0.2)


def wrap_step(optimizer):
    stock = optimizer.step
    optimizer.step = lambda closure: (stock(closure), clamp_weights(optimizer))[0]


CHANGES = {
    "wrapper": wrap_step,
    "hook": lambda optimizer: optimizer.register_step_post_hook(clamp_weights),
    "maximize": lambda optimizer: optimizer.param_groups[0].update(maximize=True),
    "momentum": lambda optimizer: optimizer.param_groups[0].update(momentum=0.9),
}


@pytest.mark.parametrize("batch", [0, 3])
@pytest.mark.parametrize("name", CHANGES)
def test_the_optimizer_may_change_its_ways_at_any_time(name, batch):
    def in_two_groups(parameters):
        first, *rest = parameters
        return torch.optim.SGD([{"params": [first]}, {"params": rest, "momentum": 0.5}], lr=0.05)

    def change(module, _, batch_idx):
        if batch_idx == batch:
            CHANGES[name](module.trainer.optimizers[0])

    fit_both(partial(Regressor, in_two_groups), callbacks=lambda: Hooks(on_train_batch_start=change))


def test_a_weight_that_is_first_used_late_starts_undampened():
    class Model(Regressor):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) if batch_idx > 2 else self.net[0](batch[0]).square().mean()

    fit_both(partial(Model, partial(torch.optim.SGD, lr=0.05, momentum=0.9, dampening=0.5)))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_is_updated_twice():
    fit_both(partial(Regressor, lambda parameters: sgd(list(parameters) * 2)))


def test_a_rate_in_a_tensor_costs_no_compile():
    class Model(Regressor):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), torch.tensor(0.01), amsgrad=True, foreach=False)

    _, ipu = fit_both(Model)
    assert compiles(ipu) == ["train"]
