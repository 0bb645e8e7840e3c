"""The host finishes the losses that the device cannot compute, and the evaluations whose shapes keep changing."""

import logging

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.strategies import IPUStrategy
from torch import nn
from torch.utils.data import DataLoader

from tests_pytorch.helpers.ipu import (
    Regressor,
    adam,
    assert_same_weights,
    compiles,
    cpu_trainer,
    fit_both,
    fit_with_replicas,
    ipu_trainer,
    loader,
    warnings_about,
    with_step,
)
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


def far_from_zero(self, batch, batch_idx):
    start = 1.7e9 + 1000 * batch[0][:, :2].double()
    return F.mse_loss(start + self(batch[0]).double(), start + batch[1])


def spectral(self, batch, batch_idx):
    return F.mse_loss(torch.fft.rfft(self.net[0](batch[0])).abs()[:, :2], batch[1]) + self.loss(batch)


def singular_values(self, batch, batch_idx):
    return torch.linalg.svdvals(self(batch[0])).sum() / 10 + self.loss(batch)


def eigenvalues(self, batch, batch_idx):
    output = self(batch[0])
    return torch.linalg.eigvalsh(output.t() @ output)[-1] / 10


def missing_labels(self, batch, batch_idx):
    known = batch[1] > -0.3
    return F.mse_loss(self(batch[0])[known], batch[1][known])


def mined(self, batch, batch_idx):
    hidden = F.normalize(self.net[0](batch[0]))
    similarity = hidden @ hidden.t()
    first, second = torch.where(similarity > 0.3)
    return similarity[first, second].sum() / 50 + self.loss(batch)


def layer_in_tail(self, batch, batch_idx):
    return F.mse_loss(self.net[2](self.net[0](batch[0]).double().tanh().float()), batch[1])


def fitted(self, batch, batch_idx):
    solution = torch.linalg.lstsq(self(batch[0]), batch[1], driver="gelsd").solution
    return solution.square().mean() / 1000 + self.loss(batch)


LOSSES = [far_from_zero, spectral, singular_values, eigenvalues, missing_labels, mined, layer_in_tail, fitted]


def batches():
    return loader(96, 8)


def logging_step(step):
    def logged(self, batch, batch_idx):
        loss = step(self, batch, batch_idx)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    return with_step(logged)


def lines_with(caplog, text):
    return [message for message in caplog.messages if text in message]


@pytest.fixture
def said(caplog):
    logger = logging.getLogger("pytorch_lightning.utilities.rank_zero")
    logger.addHandler(caplog.handler)
    propagates, logger.propagate = logger.propagate, False
    with caplog.at_level(logging.INFO, logger.name):
        yield caplog
    logger.propagate = propagates
    logger.removeHandler(caplog.handler)


@pytest.mark.parametrize("step", LOSSES)
def test_a_loss_with_a_tail_is_the_cpus_at_a_few_compiles_and_copies(step, poptorch, monkeypatch, said):
    copies, stock = [], poptorch.PoplarExecutor.copyWeightsToHost
    monkeypatch.setattr(poptorch.PoplarExecutor, "copyWeightsToHost", lambda self: copies.append(stock(self)))
    cpu, ipu = fit_both(logging_step(step), batches)
    assert float(ipu.callback_metrics["loss"]) == pytest.approx(float(cpu.callback_metrics["loss"]), rel=1e-4)
    assert len(compiles(ipu)) <= 3
    assert 0 < len(copies) <= 4
    (line,) = lines_with(said, "and all that follows from it")
    assert __file__ in line


@pytest.mark.parametrize("step", [far_from_zero, missing_labels, mined])
@pytest.mark.parametrize(("replicas", "accumulation"), [(1, 3), (2, 2)])
def test_with_replicas_and_accumulation(step, replicas, accumulation):
    fit_with_replicas(lambda: with_step(step)(adam), replicas, accumulation, batches, atol=1e-4)


@pytest.mark.parametrize("step", [far_from_zero, missing_labels, mined])
def test_with_replicas_that_each_call_the_optimizer(step):
    class Manual(Regressor):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(step(self, batch, batch_idx))
            self.optimizers().step()

    expected, actual = with_step(step)(), Manual()
    cpu_trainer(accumulate_grad_batches=2).fit(expected, batches())
    ipu_trainer(2).fit(actual, batches())
    assert_same_weights(actual, expected)


def test_each_device_iteration_finds_the_weights_of_the_one_before():
    fit_both(with_step(spectral), batches, ipu={"device_iterations": 3})


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("replicas", [1, 2])
def test_the_tail_and_the_update_have_the_same_dropout(replicas, reads):
    class Model(Regressor):
        def __init__(self):
            super().__init__(lambda parameters: torch.optim.SGD(parameters, lr=0.125 * replicas))
            self.rows = nn.Parameter(torch.ones(4, 64))

        def training_step(self, batch, batch_idx):
            kept = F.dropout(F.one_hot(torch.tensor(batch_idx), 4).float() @ self.rows, 0.5)
            if reads:
                assert kept.sum() > 0
            return (kept.double() - 1).square().sum() / 2

    model = Model()
    ipu_trainer(replicas).fit(model, loader(16))
    # A kept weight has the gradient 2 (2 - 1). Under another mask in the tail it would be 2 (0 - 1).
    assert set(model.rows.flatten().tolist()) == {1.0, 0.75}


def test_buffers_and_an_optimizer_may_have_tails_too():
    class Whitening(torch.optim.SGD):
        def step(self, closure):
            loss = closure()
            with torch.no_grad():
                for weight in self.param_groups[0]["params"]:
                    largest = torch.linalg.svdvals(weight.grad.view(len(weight), -1))[0]
                    weight.sub_(weight.grad * 0.05 / largest)
            return loss

    class Model(Regressor):
        def __init__(self):
            super().__init__(lambda parameters: Whitening(parameters, lr=0.1))
            self.register_buffer("last", torch.zeros(()))

        def training_step(self, batch, batch_idx):
            loss = far_from_zero(self, batch, batch_idx)
            self.last.lerp_(loss.detach().float(), 0.5)
            return loss

    fit_both(Model)


def test_a_buffer_in_float64_arithmetic_is_exact_with_popart_too():
    class Model(Regressor):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", torch.zeros(()))

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.last.add_((loss.detach().double() + 1e9 - 1e9).float())
            return loss

    fit_both(Model, ipu={"device_iterations": 2})


def test_a_spectrum_of_the_batch_and_a_buffer_leaves_the_model_on_the_device(said):
    class Model(Regressor):
        def __init__(self):
            super().__init__()
            self.register_buffer("window", torch.hann_window(4))

        def forward(self, inputs):
            return self.net(torch.fft.fft(inputs * self.window).abs())

    assert compiles(fit_both(Model)[1]) == ["train"]
    assert lines_with(said, "PopART derives")


def test_a_mask_that_stays_the_same_keeps_poparts_update(said):
    mask = torch.tensor([True, False, True, True])
    model = with_step(lambda self, batch, batch_idx: F.mse_loss(self(batch[0])[mask], batch[1][mask]))
    assert compiles(fit_both(model)[1]) == ["train"]
    assert not lines_with(said, "the host")


def test_a_gradient_may_be_read_after_a_tail():
    class Model(with_step(far_from_zero)):
        norms = ()

        def on_before_optimizer_step(self, optimizer):
            self.norms += (self.net[0].weight.grad.norm().item(),)

    cpu, ipu = fit_both(Model, gradient_clip_val=0.3)
    assert ipu.lightning_module.norms == pytest.approx(cpu.lightning_module.norms, rel=1e-4)


def test_float16_with_a_tail():
    def step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]).double() + 1e9, batch[1].double() + 1e9)

    fit_both(with_step(step), ipu={"precision": "16-mixed"}, atol=5e-3)


def test_float64_after_a_pipeline_is_not_narrowed(poptorch):
    expected, actual = with_step(far_from_zero)(), with_step(far_from_zero)()
    actual.net[2] = poptorch.BeginBlock(actual.net[2], ipu_id=1)
    cpu_trainer(accumulate_grad_batches=4).fit(expected, loader())
    ipu_trainer(accumulate_grad_batches=4).fit(actual, loader())
    assert_same_weights(actual, expected)


def test_a_float64_table_that_the_device_indexes_keeps_its_digits():
    table = 1e9 + torch.arange(2 * 2000, dtype=torch.double).view(2, -1) / 7

    class Model(Regressor):
        def predict_step(self, batch, batch_idx):
            return table[self(batch[0])[0].argmax()], table[self(batch[0]).argmax(1)]

    expected, actual = (trainer.predict(Model(), loader(8)) for trainer in (cpu_trainer(), ipu_trainer()))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_an_evaluation_in_float64_is_exact():
    class Model(Regressor):
        def predict_step(self, batch, batch_idx):
            return self.net[2]((self.net[0](batch[0]).double() + 1e9 - 1e9).float())

    expected, actual = (trainer.predict(Model(), loader()) for trainer in (cpu_trainer(), ipu_trainer()))
    torch.testing.assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore:The batches for")
def test_the_host_takes_the_evaluation_batches_that_have_no_program(said):
    data = DataLoader([(torch.randn(2, length, 4),) for length in [*range(1, 8), 1, 2]], batch_size=None)
    trainer, model = ipu_trainer(strategy=IPUStrategy(max_compiles=3)), Regressor()
    for _ in range(2):
        torch.testing.assert_close(trainer.predict(model, data), cpu_trainer().predict(Regressor(), data))
    assert compiles(trainer) == ["predict"] * 3
    assert len(lines_with(said, "so the host computes the batches")) == 2


@pytest.mark.parametrize("samples", [False, True])
def test_a_decoding_loop_gives_the_cpus_tokens_without_a_compile(samples, said):
    class Model(Regressor):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(9, 8), nn.Linear(8, 9)

        def predict_step(self, tokens, batch_idx):
            while tokens.shape[1] < 12 + batch_idx and (tokens[:, -1] >= 0).all():
                scores = self.head(self.table(tokens).cumsum(1)[:, -1].sin())
                chosen = scores.softmax(1).multinomial(1) if samples else scores.argmax(1, keepdim=True)
                tokens = torch.cat([tokens, chosen], 1)
            return tokens

    data = DataLoader([torch.arange(2 * length).view(2, -1) % 9 for length in range(1, 6)], batch_size=None)
    trainer = ipu_trainer()
    torch.testing.assert_close(trainer.predict(Model(), data), cpu_trainer().predict(Model(), data))
    assert not compiles(trainer)
    assert len(lines_with(said, "the host")) == 1


def test_a_value_that_steers_the_step_crosses_without_the_weights(poptorch, monkeypatch):
    def step(self, batch, batch_idx):
        output = self(batch[0])
        nearest = torch.cdist(output, batch[1]).detach().numpy().argmin(1)
        return F.mse_loss(output, batch[1][nearest])

    copies, stock = [], poptorch.PoplarExecutor.copyWeightsToHost
    monkeypatch.setattr(poptorch.PoplarExecutor, "copyWeightsToHost", lambda self: copies.append(stock(self)))
    assert len(compiles(fit_both(with_step(step), lambda: loader(160))[1])) == 2
    assert 0 < len(copies) < 10  # all in the first few of its 40 updates


def test_the_third_path_is_told_with_the_branch_that_decides_it():
    def step(self, batch, batch_idx):
        hidden = self.net[0](batch[0])
        for layer in range(2):
            if torch.tensor(batch_idx % 3) != layer:
                hidden = hidden.sin() if layer else hidden.tanh()
        return self.net[2](hidden).square().mean()

    with warnings_about("3 different paths") as messages:
        ipu_trainer().fit(with_step(step)(), loader(12))
    (message,) = messages
    assert "torch.where" in message
    assert "if torch.tensor(batch_idx % 3) != layer:" in message
    assert "Pad" not in message


@pytest.mark.parametrize("step", [far_from_zero, spectral, missing_labels])
def test_what_follows_the_backward_pass_of_a_tail_is_the_cpus(step):
    class Model(with_step(step)):
        def on_before_optimizer_step(self, optimizer):
            self.log("norm", self.net[0].weight.grad.norm(), on_step=False, on_epoch=True)

    cpu, ipu = fit_both(Model, batches)
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)


def known_classes(self, batch, batch_idx):
    known = batch[1][:, 0] > -0.5
    return F.cross_entropy(self(batch[0])[known], batch[1].argmax(1)[known])


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("step", [spectral, known_classes])
def test_a_tail_trains_in_float16(step, precision):
    fit_both(with_step(step), batches, ipu={"precision": precision}, atol=1e-2)


def by_class(self, batch, batch_idx):
    output, labels = self(batch[0]), (batch[1][:, 0] * 2).round()
    return self.loss(batch) + sum(output[labels == each].mean(0).square().sum() for each in labels.unique()) / 10


def by_column(self, batch, batch_idx):
    output, loss = self.net[0](batch[0]), self.loss(batch)
    for column in range(3):
        known = batch[0][:, column] > 1
        if known.any():
            loss = loss + output[known, column].square().mean()
    return loss


@pytest.mark.parametrize("step", [by_class, by_column])
def test_a_loop_over_masks_shares_its_programs(step):
    _, ipu = fit_both(with_step(step), lambda: loader(320, 8))
    assert len(compiles(ipu)) <= 4
