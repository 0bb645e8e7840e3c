"""What waits for the device acts as if it had happened at its line of the step."""

import copy

import pytest
import torch
import torchmetrics
from pytorch_lightning.strategies import IPUStrategy
from pytorch_lightning.tuner import Tuner
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import distributions, nn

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


class Noting(Regressor):
    def __init__(self, *args):
        super().__init__(*args)
        self.seen = []


class Manual(Noting):
    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def update(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        optimizer.step()
        return optimizer


def assert_saw_the_same(trainers):
    cpu, ipu = (trainer.lightning_module.seen for trainer in trainers)
    assert cpu
    torch.testing.assert_close(ipu, cpu)


@pytest.mark.parametrize("first_use", [0, 3])
@pytest.mark.parametrize("setting", ["lr", "momentum", "weight_decay"])
def test_an_update_has_the_settings_of_its_own_line(setting, first_use):
    def step(self, batch, batch_idx):
        self.update(batch).param_groups[0][setting] *= 0.5
        if batch_idx >= first_use:
            self.log("norm", self.net[0].weight.norm())

    model = with_step(step, Manual)
    fit_both(lambda: model(lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.1)))


def test_the_optimizers_state_is_current_after_its_step():
    def step(self, batch, batch_idx):
        self.seen.append(self.update(batch).state[self.net[0].bias]["exp_avg"].clone())

    assert_saw_the_same(fit_both(lambda: with_step(step, Manual)(adam)))


def test_the_optimizers_state_is_current_in_a_later_iteration_of_a_call():
    def step(self, batch, batch_idx):
        if batch_idx:
            self.seen.append(self.optimizers().state[self.net[0].bias]["exp_avg"].clone())
        return self.loss(batch)

    assert_saw_the_same(fit_both(lambda: with_step(step, Noting)(adam), ipu={"device_iterations": 2}))


@pytest.mark.parametrize("whole_step", [False, True], ids=["native", "whole step"])
@pytest.mark.parametrize(("replicas", "accumulation"), [(1, 1), (1, 3), (2, 2)])
def test_a_step_finds_all_earlier_logs(replicas, accumulation, whole_step):
    def step(self, batch, batch_idx):
        before = self.trainer.callback_metrics.get("loss_step", 1.0)
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        self.log("index", float(batch_idx), logger=False)
        self.log("mean", loss, on_step=False, on_epoch=True)
        self.seen += [dict(self.trainer.callback_metrics), dict(self.trainer.progress_bar_metrics)]
        return loss * float(before)

    flags = {"strategy": IPUStrategy(whole_step=whole_step)}
    cpu, ipu = trainers = fit_with_replicas(with_step(step, Noting), replicas, accumulation, ipu=flags)
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)
    torch.testing.assert_close(*(trainer.lightning_module.seen for trainer in trainers), atol=1e-5, rtol=0)


def test_a_metric_has_the_settings_of_each_call():
    class Model(Noting):
        def __init__(self):
            super().__init__()
            self.accuracy = torchmetrics.classification.BinaryAccuracy()

        def training_step(self, batch, batch_idx):
            for self.accuracy.threshold in (0.1, 0.9):
                self.seen.append(self.accuracy(self(batch[0]).sigmoid(), batch[1] > -1))
            return self.loss(batch)

    assert_saw_the_same(fit_with_replicas(Model, 2))


def test_a_metric_that_draws_takes_the_cpus_numbers():
    class Model(Regressor):
        def __init__(self):
            super().__init__()
            self.error = torchmetrics.wrappers.BootStrapper(torchmetrics.MeanSquaredError(), 3, False, False, raw=True)

        def training_step(self, batch, batch_idx):
            self.error.update(self(batch[0]).detach(), batch[1])
            return self.loss([batch[0] + torch.randn(4, 4), batch[1]])

    cpu, ipu = (trainer.lightning_module.error.compute() for trainer in fit_both(Model))
    torch.testing.assert_close(ipu, cpu)


def test_a_result_that_the_next_step_fills_again():
    class Model(Noting):
        def validation_step(self, batch, batch_idx):
            result = vars(self).setdefault("result", {})
            result.update(index=batch_idx, outputs=self(batch[0]))
            return result

        def on_validation_batch_end(self, outputs, batch, batch_idx):
            self.seen.append(dict(outputs))

    trainers = cpu_trainer(), ipu_trainer(2)
    for trainer in trainers:
        trainer.validate(Model(), loader(), verbose=False)
    assert_saw_the_same(trainers)


def test_the_rate_finder_reads_once_for_each_update_of_the_replicas(tmp_path):
    flags = {"max_epochs": 9, "default_root_dir": tmp_path}
    cpu, ipu = (
        Tuner(trainer).lr_find(Regressor(), loader(256), num_training=12, max_lr=0.1, update_attr=False).results
        for trainer in (cpu_trainer(accumulate_grad_batches=4, **flags), ipu_trainer(4, **flags))
    )
    assert len(cpu["lr"]) == 12
    torch.testing.assert_close(ipu, cpu, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "distribution",
    [
        lambda outputs: distributions.Normal(outputs, outputs.abs() - 9),
        lambda outputs: distributions.Categorical(outputs.abs() * torch.tensor([1.0, -0.001])),
        lambda outputs: distributions.Bernoulli(outputs.abs() + 1),
    ],
)
@pytest.mark.parametrize("make_trainer", [cpu_trainer, ipu_trainer])
def test_a_distribution_checks_its_parameters(make_trainer, distribution):
    model = with_step(lambda self, batch, _: distribution(self(batch[0])).entropy().mean())()
    with pytest.raises(ValueError, match=r"(?s)Expected parameter (scale|probs) .* to satisfy the constraint"):
        make_trainer().fit(model, loader())


def test_that_check_costs_no_compile_and_can_be_switched_off():
    def step(self, batch, batch_idx):
        outputs = self(batch[0])
        unchecked = distributions.Normal(outputs, -outputs.exp(), validate_args=False)
        return -distributions.Normal(outputs, outputs.exp()).log_prob(batch[1]).mean() + unchecked.mean.mean()

    assert compiles(fit_both(with_step(step))[1]) == ["train"]


@pytest.mark.parametrize("function", [torch.linalg.cholesky, torch.linalg.inv, torch.inverse])
@pytest.mark.parametrize("make_trainer", [cpu_trainer, ipu_trainer])
def test_a_singular_matrix_is_an_error(make_trainer, function):
    model = with_step(lambda self, batch, _: function(self(batch[0])[:2] * 0).sum())()
    with pytest.raises(torch.linalg.LinAlgError, match=r"singular|not positive-definite"):
        make_trainer().fit(model, loader())


@pytest.mark.parametrize(
    "initialize",
    [
        lambda layer: layer.reset_parameters(),
        lambda layer: nn.init.normal_(layer.weight, std=0.1),
        lambda layer: nn.init.uniform_(layer.bias),
        lambda layer: nn.init.constant_(layer.bias, 0.5),
        lambda layer: nn.init.trunc_normal_(layer.weight),
    ],
)
def test_a_step_may_initialize_a_layer_again(initialize):
    def step(self, batch, batch_idx):
        if batch_idx == 2:
            initialize(self.net[0])
        return self.loss(batch)

    fit_both(with_step(step))


class Normed(Validated):
    def __init__(self, *args):
        super().__init__(*args)
        self.net.insert(2, nn.BatchNorm1d(8))
        self.seen = []


@pytest.mark.parametrize("whole_step", [False, True], ids=["native", "whole step"])
@pytest.mark.parametrize(("iterations", "accumulation"), [(2, 1), (1, 3), (2, 2)])
def test_a_batch_start_hook_finds_the_earlier_batches_done(iterations, accumulation, whole_step):
    def look(module, batch, batch_idx):
        module.seen.append(copy.deepcopy(dict(module.state_dict())))
        if batch_idx % accumulation == 0:
            module.net[0].weight.data.mul_(0.9)

    flags = {"strategy": IPUStrategy(whole_step=whole_step, device_iterations=iterations)}
    hooks = lambda: [Hooks(on_train_batch_start=look)]
    assert_saw_the_same(fit_both(Normed, callbacks=hooks, accumulate_grad_batches=accumulation, ipu=flags))


def test_a_batch_start_hook_may_clear_the_optimizers_state_within_a_call():
    def clear(module, batch, batch_idx):
        if batch_idx % 4 == 1:
            module.trainer.optimizers[0].state.clear()

    hooks = lambda: [Hooks(on_train_batch_start=clear)]
    fit_both(lambda: Regressor(adam), callbacks=hooks, ipu={"device_iterations": 2})


@pytest.mark.parametrize(
    "edit", [lambda module: module.net[2].reset_running_stats(), lambda module: module.net[0].weight.data.mul_(0.5)]
)
@pytest.mark.parametrize("hook", ["on_validation_start", "on_validation_end"])
@pytest.mark.parametrize("whole_step", [False, True], ids=["native", "whole step"])
def test_an_edit_in_a_validation_within_an_update_is_exact(edit, hook, whole_step):
    hooks, strategy = lambda: [Hooks(**{hook: edit})], IPUStrategy(whole_step=whole_step)
    flags = {"accumulate_grad_batches": 3, "val_check_interval": 2}
    cpu, ipu = fit_both(Normed, val=loader, callbacks=hooks, ipu={"strategy": strategy}, **flags)
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)


def test_the_logs_of_an_update_that_is_cut_short_arrive():
    def step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))
        self.trainer.should_stop = batch_idx == 4
        return self.loss(batch)

    cpu, ipu = fit_both(with_step(step), accumulate_grad_batches=3)
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)


@pytest.mark.parametrize("flags", [{"devices": 2}, {"device_iterations": 2}])
def test_validation_carries_a_state_into_a_later_layer(flags):
    class Model(Noting):
        def validation_step(self, batch, batch_idx):
            hidden = self.net[0](batch[0]) + (self.hidden if batch_idx else 0)
            self.hidden = hidden.mean(0)
            self.seen.append(self.net[2](hidden))

    trainers = cpu_trainer(), ipu_trainer(**flags)
    for trainer in trainers:
        trainer.validate(Model(), loader(), verbose=False)
    assert_saw_the_same(trainers)


def keep_the_previous(self, mean):
    self.first, self.second = self.second, mean


def swap(self, mean):
    self.first, self.second = self.second, self.first.add_(mean)


def keep_a_history(self, mean):
    self.seen.append(self.first)
    self.first = self.first + mean


def keep_views(self, mean):
    self.seen.append(self.first[:2])
    self.first, self.second = self.first + mean, self.first.detach()


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("rebind", [keep_the_previous, swap, keep_a_history, keep_views])
def test_a_buffer_that_is_replaced_keeps_its_values(rebind, accumulation):
    class Model(Noting):
        def __init__(self):
            super().__init__()
            self.register_buffer("first", torch.zeros(2))
            self.register_buffer("second", torch.ones(2))

        def training_step(self, batch, batch_idx):
            outputs = self(batch[0])
            rebind(self, outputs.detach().mean(0))
            return (outputs - self.first + self.second).square().mean()

    cpu, ipu = (trainer.lightning_module.seen for trainer in fit_both(Model, accumulate_grad_batches=accumulation))
    torch.testing.assert_close(ipu, cpu)


def add_a_parameter(module):
    module.net[1].gain = nn.Parameter(torch.ones(8))
    module.net[1].register_forward_hook(lambda layer, _, outputs: outputs * layer.gain)
    return [module.net[1].gain]


def replace_the_head(module):
    module.net[2] = nn.Linear(8, 2)
    return list(module.net[2].parameters())


@pytest.mark.parametrize("whole_step", [False, True], ids=["native", "whole step"])
@pytest.mark.parametrize("change", [add_a_parameter, replace_the_head])
def test_new_parameters_are_trained_from_the_next_epoch(change, whole_step):
    def start(module):
        if module.current_epoch:
            module.trainer.optimizers[0].add_param_group({"params": change(module)})

    hooks, flags = lambda: [Hooks(on_train_epoch_start=start)], {"strategy": IPUStrategy(whole_step=whole_step)}
    fit_both(lambda: Regressor(adam), callbacks=hooks, max_epochs=2, ipu=flags)


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda module: setattr(module, "automatic_optimization", False), "`automatic_optimization` has changed"),
        (lambda module: setattr(module.trainer, "accumulate_grad_batches", 4), "changes to 4 between two batches"),
        (lambda module: module.optimizers().add_param_group({"params": module.net[0].bias}), "PopART has dropped it"),
    ],
    ids=["manual", "accumulation", "a group with old gradients"],
)
def test_a_change_within_an_update_that_cannot_be_followed_is_refused(change, match):
    hooks = Hooks(on_train_batch_start=lambda module, _, batch_idx: batch_idx == 3 and change(module))
    model = Regressor(lambda parameters: adam(list(parameters)[2:]))
    with pytest.raises(MisconfigurationException, match=match):
        ipu_trainer(callbacks=hooks, accumulate_grad_batches=2).fit(model, loader())


def test_a_teacher_that_changes_between_the_passes_is_refused():
    class Model(Regressor):
        def __init__(self):
            super().__init__()
            self.teacher = nn.Linear(2, 2).requires_grad_(False)

        def training_step(self, batch, batch_idx):
            return self.teacher(self(batch[0])).square().mean()

        def on_before_zero_grad(self, optimizer):
            self.teacher.weight.data.mul_(0.9)

    assert_refused(Model(), r"has been changed through `\.data` since")


@pytest.mark.parametrize(("replicas", "iterations"), [(2, 1), (2, 2)])
def test_a_batch_start_hook_finds_what_the_last_step_has_left(replicas, iterations):
    class Model(Noting):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))

        def on_train_batch_start(self, batch, batch_idx):
            self.seen += [float(self.last), float(self.total)] if batch_idx else []

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.last = loss.detach()
            self.total += loss.detach()
            return loss

    cpu, ipu = fit_with_replicas(Model, replicas, ipu={"device_iterations": iterations})
    torch.testing.assert_close(ipu.lightning_module.seen, cpu.lightning_module.seen, atol=1e-5, rtol=0)
