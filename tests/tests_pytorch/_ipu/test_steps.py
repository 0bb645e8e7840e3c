"""The Python of a step runs once for each batch, as on the CPU."""

import dataclasses
import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.strategies import IPUStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate

from tests_pytorch.helpers.ipu import (
    Hooks,
    Regressor,
    Validated,
    adam,
    assert_refused,
    assert_same_weights,
    compiles,
    cpu_trainer,
    drawn,
    fit_both,
    fit_with_replicas,
    ipu_trainer,
    loader,
    samples,
    sgd,
    with_step,
)
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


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


FACTORS = {
    "index": lambda self, batch_idx: 1 / (1 + batch_idx),
    "progress": lambda self, batch_idx: batch_idx / self.trainer.num_training_batches,
    "global step": lambda self, batch_idx: 0.9**self.global_step,
    "learning rate": lambda self, batch_idx: 10 * self.optimizers().param_groups[0].get("lr"),
    "epoch": lambda self, batch_idx: 1 / (1 + self.current_epoch),
    "branch": lambda self, batch_idx: 2 if self.current_epoch > 1 else 1,
    "table": lambda self, batch_idx: {2: 3.0}.get(self.current_epoch, 1.0),
    "warm-up": lambda self, batch_idx: min(1, self.global_step / 10),
}


@pytest.mark.parametrize("name", FACTORS)
def test_a_changing_number_costs_at_most_one_more_compile(name):
    model = with_step(lambda self, batch, batch_idx: self.loss(batch) * FACTORS[name](self, batch_idx))
    _, ipu = fit_both(model, max_epochs=4, accumulate_grad_batches=2)
    assert len(compiles(ipu)) <= 2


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
        lambda self, value: self.mean.add_(value / self.count.add_(1)),
        lambda self, value: self.mean.add_(torch.eye(2)[0].add_(value)),
        lambda self, value: self.net[0].bias.data.clamp_(0, 1),
    ],
)
def test_buffers_and_frozen_parameters_may_change_in_the_step(update):
    _, ipu = fit_both(lambda: Running(update), max_epochs=2)
    assert ipu.lightning_module.constant.item() == 0.1


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("prepare", [nn.utils.weight_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)])
def test_weights_that_a_hook_derives(prepare):
    def model():
        made = Regressor()
        prepare(made.net[0])
        return made

    fit_both(model)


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


def test_a_change_through_data_that_torchs_backward_pass_would_see_is_refused():
    assert_refused(Running(lambda self, value: self.net[2].weight.data.clamp_(0, 1)), "changed through `.data` since")


def test_a_step_that_replaces_a_parameter_is_refused():
    model = Running(lambda self, value: setattr(self.net[2], "bias", nn.Parameter(value)))
    assert_refused(model, "replaces the parameter `net.2.bias`")


@pytest.mark.parametrize(("replicas", "iterations"), [(1, 1), (2, 2)])
def test_a_buffer_that_evaluation_changes(replicas, iterations):
    class Model(Running):
        def validation_step(self, batch, batch_idx):
            self.mean += self(batch[0]).sum(0)

    model = Model()
    ipu_trainer(replicas, iterations).validate(model, loader(10))
    torch.testing.assert_close(model.mean, model(samples(10).tensors[0]).sum(0))


def mixup(self, inputs, output, loss):
    share = float(np.random.beta(0.4, 0.4))
    return loss + self(share * inputs + (1 - share) * inputs.flip(0)).square().mean()


def count(self, inputs, output, loss):
    self.state["calls"] = self.state.get("calls", 0) + len(inputs)
    return loss * min(1.0, self.state["calls"] / 16)


def keep(self, inputs, output, loss):
    self.state.setdefault("outputs", []).append(output.detach().mean(0))
    return loss


def carry(self, inputs, output, loss):
    earlier, self.state["last"] = self.state.get("last", torch.zeros(2)), output.detach().mean(0)
    return loss + (output - earlier).square().mean()


def total(self, inputs, output, loss):
    self.state["total"] = self.state.get("total", 0) + loss.detach()
    return loss


def read(self, inputs, output, loss):
    assert not loss.isnan()
    self.state.setdefault("losses", []).append(loss.item())
    return loss


def steer(self, inputs, output, loss):
    return loss / (1 + loss.item())


def log(self, inputs, output, loss):
    self.log("mean", output.mean(), on_step=True, on_epoch=True)
    return loss


IDIOMS = {
    **{each.__name__: each for each in (mixup, count, keep, carry, total, read, steer, log)},
    "random branch": lambda self, inputs, output, loss: loss + output.abs().mean() if random.random() < 0.5 else loss,
    "batch branch": lambda self, inputs, output, loss: loss.sqrt() if inputs.mean() > 0 else loss,
    "weight branch": lambda self, inputs, output, loss: loss.tanh() if output.mean() > 0 else loss,
    "noise": lambda self, inputs, output, loss: loss + (output * torch.randn_like(output)).mean(),
    "gradient hook": lambda self, inputs, output, loss: (output.register_hook(torch.tanh), loss)[1],
}


@drawn(
    20,
    names=[random.Random(seed).choices(sorted(IDIOMS), k=1 + seed % 4) for seed in range(100)],
    geometry=[(1, 1, 1), (1, 1, 1), (1, 2, 1), (2, 1, 1), (1, 1, 2), (2, 2, 1), (2, 1, 2)],
)
def test_any_mix_of_idioms_equals_the_cpu(names, geometry):
    def step(self, batch, batch_idx):
        output = self(batch[0])
        loss = F.mse_loss(output, batch[1])
        for name in names:
            loss = IDIOMS[name](self, batch[0], output, loss)
        return loss

    replicas, accumulation, iterations = geometry
    strategy = IPUStrategy(device_iterations=iterations, max_compiles=30)
    trainers = [
        cpu_trainer(max_epochs=2, accumulate_grad_batches=replicas * accumulation),
        ipu_trainer(replicas, strategy=strategy, max_epochs=2, accumulate_grad_batches=accumulation),
    ]
    models = [with_step(step)(adam) for _ in trainers]
    for trainer, model in zip(trainers, models):
        model.state = {}
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        trainer.fit(model, loader())
    assert_same_weights(models[1], models[0], atol=1e-4)
    torch.testing.assert_close(models[1].state, models[0].state, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(trainers[1].callback_metrics, trainers[0].callback_metrics, atol=1e-4, rtol=1e-4)


def test_a_shape_that_follows_from_the_weights_is_exact_or_refused_with_its_line():
    def selects(self, batch, batch_idx):
        output = self(batch[0])
        return output[output > -10].square().mean()

    fit_both(with_step(selects))
    line = lambda self, batch, batch_idx: torch.segment_reduce(
        self(batch[0]), "max", lengths=torch.tensor([1, 3])
    ).sum()
    assert f"at {__file__}:{line.__code__.co_firstlineno}\n" in assert_refused(with_step(line)(), "segment_reduce")


def test_a_call_that_looks_at_values_may_be_logged_and_lacks_a_gradient_as_on_the_cpu():
    def step(self, batch, batch_idx, factor=0):
        output = self(batch[0])
        self.log("distinct", output.unique().sum(), on_epoch=True)
        return output.square().mean() + (output.unique().sum() if factor else 0)

    cpu, ipu = fit_both(with_step(step))
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)
    assert_refused(with_step(partial(step, factor=1))(), "derivative for '_unique2' is not", error=NotImplementedError)


def test_what_the_step_passes_through_comes_back_untouched():
    class Model(Regressor):
        def predict_step(self, batch, batch_idx):
            return {**batch, "output": self(batch["x"]), "nothing": self(batch["x"][:0])}

    rows = [{"x": torch.ones(4), "time": 1.7e9 + i, "id": 2**40 + i, "empty": torch.ones(0)} for i in range(5)]
    expected = cpu_trainer().predict(Model(), DataLoader(rows, 2))
    torch.testing.assert_close(ipu_trainer(2).predict(Model(), DataLoader(rows, 2)), expected, atol=1e-6, rtol=0)


def test_targets_in_a_list_cost_no_compile():
    class Model(Regressor):
        def training_step(self, batch, batch_idx):
            return F.mse_loss(self(batch[0])[:, 0], torch.tensor(batch[1], device=self.device))

    collate = lambda items: (torch.stack([x for x, _ in items]), [float(y[0]) for _, y in items])
    assert compiles(fit_both(Model, lambda: loader(collate_fn=collate))[1]) == ["train"]


@pytest.mark.parametrize("is_packed_by_loader", [False, True])
def test_packed_sequences(is_packed_by_loader):
    def pack(inputs, targets):
        lengths = 1 + (targets[:, 0] > 0).long() + 2 * (torch.arange(len(targets)) == 0)
        return nn.utils.rnn.pack_padded_sequence(inputs.unsqueeze(2), lengths.clamp(max=3), True, False), targets

    class Model(Regressor):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(1, 2, bidirectional=True)

        def training_step(self, batch, batch_idx):
            packed, targets = batch if is_packed_by_loader else pack(*batch)
            output, final = self.rnn(packed)
            return F.mse_loss(final.sum(0), targets) + nn.utils.rnn.pad_packed_sequence(output)[0].mean()

    collate = (lambda items: pack(*default_collate(items))) if is_packed_by_loader else None
    fit_both(Model, lambda: loader(collate_fn=collate))


WRAPPERS = {
    "checkpoint": lambda net: partial(checkpoint, net, use_reentrant=False),
    "reentrant checkpoint": lambda net: lambda x: checkpoint(net[1:], net[0](x), use_reentrant=True),
    "torch.compile": lambda net: torch.compile(net, backend="eager"),
    "generator": lambda net: partial(lambda own, x: net(x) + torch.randn(2, generator=own), torch.Generator()),
    "no autocast": lambda net: torch.autocast("cpu", enabled=False)(net.forward),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrapped_layers_train_with_poparts_update(name, caplog):
    def model():
        made = Regressor()
        vars(made)["forward"] = WRAPPERS[name](made.net)
        return made

    with caplog.at_level("INFO"):
        assert compiles(fit_both(model)[1]) == ["train"]
    assert "PopART derives the gradients" in caplog.text


def test_all_gather_in_a_step_is_right_or_refused():
    model = with_step(lambda self, batch, batch_idx: self.all_gather(self(batch[0]), sync_grads=True).square().mean())
    fit_both(model)
    assert_refused(model(), "cannot call `all_gather`", devices=2)


class Counted(Validated):
    calls = 0

    def training_step(self, batch, batch_idx):
        self.calls += 1
        loss = self.loss((batch[0] * 2, batch[1]))
        self.log("loss", loss, on_epoch=True)
        return loss


@pytest.mark.parametrize("accumulation", [1, 4])
def test_a_static_graph_skips_the_python_and_still_logs(accumulation):
    flags = {"max_epochs": 2, "accumulate_grad_batches": accumulation}
    strategy = IPUStrategy(static_graph=True)
    cpu, ipu = fit_both(Counted, lambda: loader(96), val=loader, ipu={"strategy": strategy}, **flags)
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)
    assert ipu.global_step == cpu.global_step
    assert ipu.lightning_module.calls == len([1, 2, 4, 8, 16, 25, 32])


@pytest.mark.parametrize(
    ("step", "match"),
    [
        (lambda self, batch, batch_idx: self.loss(batch) / (1 + batch_idx), "in step 2, a number at"),
        (lambda self, batch, batch_idx: self.loss(batch).abs() if batch_idx > 2 else self.loss(batch), "step 4.*path"),
    ],
    ids=["number", "path"],
)
def test_a_static_graph_checks_itself(step, match):
    with pytest.raises(MisconfigurationException, match=match):
        ipu_trainer(strategy=IPUStrategy(static_graph=True)).fit(with_step(step)(), loader())


def test_assigning_to_data_leaves_earlier_views_their_values():
    def step(self, batch, batch_idx):
        weight, old = self.net[2].weight, self.net[2].weight.data
        with torch.no_grad():
            weight.data = weight.data.sign() * 0.3
            target = self(batch[0])
            weight.data = old
        return self.loss(batch) + F.mse_loss(self(batch[0]), target)

    fit_both(with_step(step))


def test_an_edit_through_numpy_reaches_the_tensor():
    def step(self, batch, batch_idx):
        outputs = self(batch[0])
        shares = outputs.detach().softmax(1)
        array = shares.numpy()
        array[array < 0.5] = 0
        return (outputs * shares).mean()

    fit_both(with_step(step))


@pytest.mark.parametrize(
    "noise", [torch.randn_like, lambda like: like.detach().clone().normal_()], ids=["new", "in place"]
)
def test_noise_fills_a_transposed_tensor_as_on_the_cpu(noise):
    def step(self, batch, batch_idx):
        hidden = self.net[0](batch[0]).t()
        return F.mse_loss(self.net[2]((hidden + noise(hidden)).t()), batch[1])

    fit_both(with_step(step))


LOOKUPS = {
    "cross_entropy": lambda scores, index: F.cross_entropy(scores, index),
    "embedding": lambda scores, index: F.embedding(index, scores[:2]).sum(),
    "gather": lambda scores, index: scores.gather(1, index[:, None]).sum(),
    "__getitem__": lambda scores, index: scores[:, index].sum(),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_out_of_range_in_a_later_batch_stops_before_its_update(name):
    model = with_step(lambda self, batch, batch_idx: LOOKUPS[name](self(batch[0]), torch.full((4,), batch_idx)))
    trainers = cpu_trainer(), ipu_trainer()
    with pytest.raises((IndexError, RuntimeError)):
        trainers[0].fit(model(), loader())
    with pytest.raises(IndexError, match=f"`{name}` gets the index 2, but takes -?\\d to 1"):
        trainers[1].fit(model(), loader())
    assert_same_weights(trainers[1].lightning_module, trainers[0].lightning_module)
    assert trainers[1].global_step == 2


def test_two_losses_may_have_different_numbers_of_classes():
    def step(self, batch, batch_idx):
        labels = batch[1].argmax(1)
        return F.cross_entropy(self(batch[0]), labels) + F.cross_entropy(self.net[0](batch[0]), labels + 3)

    fit_both(with_step(step))


@pytest.mark.parametrize("replicas", [1, 2])
def test_an_embedding_limits_its_norms_in_training_and_in_validation(replicas):
    class Model(Validated):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(12, 4, max_norm=1.0)

        def forward(self, inputs):
            return self.net(self.table((inputs[:, 0].abs() * 3).long() + 2 * (not self.training)))

    cpu, ipu = fit_with_replicas(Model, replicas, val=loader, max_epochs=2)
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)


def test_only_what_has_no_history_is_a_leaf():
    def step(self, batch, batch_idx):
        loss = self.loss(batch)
        assert [loss.is_leaf, loss.detach().is_leaf, self.net[0].bias.is_leaf] == [False, True, True]
        return loss

    fit_both(with_step(step))


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize("lengths", [[4, 2, 1], None], ids=["padded at the end", "with gaps"])
@pytest.mark.parametrize(
    "settings", [{}, {"norm_first": True}, {"nhead": 1}, {"batch_first": False}, {"activation": torch.tanh}]
)
def test_an_encoder_treats_its_padding_as_in_torchs_evaluation(settings, lengths):
    padding = torch.eye(3, 4).bool() if lengths is None else torch.arange(4) >= torch.tensor(lengths)[:, None]

    class Model(Regressor):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(4, **{"nhead": 2, "dim_feedforward": 8, "batch_first": True, **settings})
            self.net = nn.TransformerEncoder(layer, 2, nn.Linear(4, 4))

        def predict_step(self, batch, batch_idx):
            shape = (3, 4, 4) if settings.get("batch_first", True) else (4, 3, 4)
            return self.net(batch[0].view(shape), src_key_padding_mask=padding)

    cpu, ipu = (trainer.predict(Model(), loader(24, 12)) for trainer in (cpu_trainer(), ipu_trainer()))
    torch.testing.assert_close(ipu, cpu)


def subtract_the_maximum(inputs, hidden):
    hidden = hidden.masked_fill(torch.arange(8) == 0, float("-inf"))
    with torch.no_grad():
        hidden.sub_(hidden.max())
    return hidden.softmax(1)


def derive_by_a_copy(inputs, hidden):
    leaf = torch.tensor(hidden.detach(), requires_grad=True)
    return torch.autograd.grad(leaf.square().sum(), leaf)[0]


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:size_average and reduce")
@pytest.mark.parametrize(
    "form",
    [
        subtract_the_maximum,
        derive_by_a_copy,
        lambda x, h: x.to(h, copy=True).mul_(2).sum() + x.sum(),
        lambda x, h: h.to(torch.float, False, True).mul_(2),
        lambda x, h: torch.asarray(h.detach(), copy=True).mul_(2),
        lambda x, h: torch.batch_norm(h, None, None, None, None, training=True, momentum=0, eps=1, cudnn_enabled=False),
        lambda x, h: F.cross_entropy(h, x.argmax(1), size_average=False, label_smoothing=0.1),
        lambda x, h: F.cross_entropy(h, x.argmax(1), reduce=False, label_smoothing=0.1)[:, None],
        lambda x, h: F.one_hot(input=h.argmax(1), num_classes=8),
        lambda x, h: torch.empty(4, 8).bernoulli_(h.detach().mean().sigmoid()),
        lambda x, h: torch.multinomial(h.softmax(0).t(), 1).t() / 4,
        lambda x, h: h.detach().clone()[:, ::2].normal_().repeat(1, 2),
        lambda x, h: torch.normal(h.detach(), 1.0, out=torch.empty(4, 8)),
        lambda x, h: torch.mean(h.detach(), 0, out=torch.empty(0)),
    ],
)
def test_rarer_spellings(form):
    def step(self, batch, batch_idx):
        hidden = self.net[0](batch[0])
        return F.mse_loss(self.net[1:](form(batch[0], hidden) + hidden), batch[1])

    fit_both(with_step(step))


@pytest.mark.parametrize(
    ("action", "match"),
    [
        (lambda self: self.net[0].weight.data.numpy().fill(0), "changes `net.0.weight` through NumPy"),
        (lambda self: torch.empty(0).set_(self.net[0].weight.detach() * 2), "`set_` would share"),
        (lambda self: setattr(self, "kept", self.net[0].bias.detach()), "`kept` a view of `net.0.bias`"),
    ],
    ids=["numpy", "set_", "a buffer"],
)
def test_sharing_memory_with_the_device_is_refused(action, match):
    def step(self, batch, batch_idx):
        action(self)
        return self.loss(batch)

    model = with_step(step)()
    model.register_buffer("kept", torch.zeros(8))
    with pytest.raises(MisconfigurationException, match=match):
        ipu_trainer().fit(model, loader())
