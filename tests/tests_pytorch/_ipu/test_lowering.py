"""Ordinary torch code that PopTorch alone fails on or gets wrong. A warning of the emulator's is an error here."""

import logging
import math

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.strategies import IPUStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.ao import quantization
from torch.utils.data import DataLoader

from tests_pytorch.helpers.ipu import Regressor, assert_refused, fit_both, ipu_trainer, loader, with_step
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


def through(function, **members):
    """A model that applies ``function(self, hidden)`` to its hidden layer, of shape (4, 8)."""

    class Model(Regressor):
        def __init__(self):
            super().__init__()
            for name, make in members.items():
                member = make()
                (self.add_module if isinstance(member, nn.Module) else self.register_buffer)(name, member)

        def forward(self, inputs):
            return self.net[2](function(self, self.net[0](inputs)).tanh())

    return Model


def assert_same_logs(trainers):
    cpu, ipu = (trainer.callback_metrics for trainer in trainers)
    assert cpu
    torch.testing.assert_close(ipu, cpu, check_dtype=False)


def test_a_convolution_with_a_bias_trains_in_mixed_precision():
    model = through(lambda m, h: m.conv(h[:, None])[:, 0], conv=lambda: nn.Conv1d(1, 1, 3, padding=1))
    fit_both(model, ipu={"precision": "16-mixed"}, atol=2e-3)


def shifted_into_zeros(hidden):
    result = torch.zeros(hidden.shape, device=hidden.device)
    result[:, 1:] = hidden[:, :-1]
    result[..., 0] = 1
    return result


def changed(change):
    def function(hidden):
        result = hidden * 1
        change(result)
        return result

    return function


def two_slices(hidden):
    hidden[:, :2] = 0
    hidden[:, 5:] = hidden[:, 2:5] * 2


def with_indices(hidden):
    hidden[1:, [0, 3]] = 2.0
    hidden[::2, 1::3] += 1
    hidden[hidden > 0.9] = 0.5


def old_view(hidden):
    whole = hidden * 1
    view = whole.t()
    whole[0].zero_()
    view[1:3].mul_(2)
    return view.t() + whole


def copies(hidden):
    whole = hidden * 1
    whole[:, :2].reshape(-1).zero_()
    whole.t().contiguous().add_(1)
    return whole


FORMS = {
    "ellipsis": lambda h: h[...],
    "slice of the full length": lambda h: h[:4, :8],
    "valid convolution": lambda h: h * F.conv1d(h[:, None], h[:1, None], padding="valid")[:, 0],
    "into zeros": shifted_into_zeros,
    "row zeroed": changed(lambda h: h[0].zero_()),
    "flat view": changed(lambda h: h.view(-1).add_(1)),
    "transposed view": changed(lambda h: h.T.mul_(torch.arange(4.0, device=h.device))),
    "diagonal": changed(lambda h: h.view(-1)[::9].fill_(1)),
    "activation in place": changed(lambda h: F.relu(h[:, 4:], inplace=True)),
    "two slices": changed(two_slices),
    "index tensors": changed(with_indices),
    "broadcast copy": changed(lambda h: h.copy_(h[0] * 2)),
    "old view": old_view,
    "copies that look like views": copies,
    "circular padding": lambda h: F.pad(h[None], (2, -2), "circular")[0],
    "reflection": lambda h: F.pad(h[None, None], (2, 1, 1, 2), "reflect")[0, 0, :4, 1:9],
    "replication": lambda h: F.pad(h[None], (3, 2), "replicate")[0, :, 4:12],
    "true division": lambda h: h * ((h > 0).sum() / 24),
    "division by integers": lambda h: h * (3 / ((h > 0).sum() + 1)),
    "floor division": lambda h: h * ((h * 10).long() // 3),
    "rounding modes": lambda h: (
        h * torch.div(h * 10, 3, rounding_mode="floor") + (h * 9).long().div(2, rounding_mode="trunc")
    ),
    "root of a count": lambda h: h / ((h > 0).sum(1, keepdim=True) + 1).sqrt(),
    "routing": lambda h: h * (lambda top: top.values * h.gather(1, top.indices))(h.topk(2)).sum(1, keepdim=True),
    "sorting": lambda h: (lambda values, order: values + order / 8)(*h.sort()),
    "the tail of erfc": lambda h: torch.erfc(h * 3 + 4).log() / 10,
    "scatter": lambda h: h.scatter(1, torch.tensor([[2, 0, 5]] * 4), h[:, :3].square()),
    "scatter_add": lambda h: h.scatter_add(1, torch.tensor([[2, 2, 5]] * 4), h[:, :3].square()),
    "median": lambda h: h * (lambda values, index: values * index)(*h.median(1, keepdim=True)),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("whole_step", [False, True], ids=["native", "whole step"])
def test_a_form_trains_as_on_the_cpu(name, whole_step):
    flags = {"strategy": IPUStrategy(whole_step=whole_step)}
    fit_both(through(lambda _, hidden: FORMS[name](hidden)), lambda: loader(8), ipu=flags)


def without_rows(hidden, value):
    """The first row is masked entirely, as padding is."""
    return hidden.masked_fill((hidden.detach() < 0) | (torch.arange(4) == 0)[:, None], value)


def masked_mean(hidden):
    is_kept = without_rows(hidden, 0) > 0
    return hidden + (without_rows(hidden, 0).sum(1) / is_kept.sum(1)).nan_to_num()[:, None]


def ignored_row(hidden):
    scores = without_rows(hidden, -math.inf)
    labels = scores.argmax(1).masked_fill(scores.amax(1).isinf(), -100)
    return hidden + F.cross_entropy(scores, labels)


def by_hand_softmax(scores):
    exponentials = (scores - scores.amax(1, keepdim=True).detach()).exp()
    return exponentials / exponentials.sum(1, keepdim=True)


def ranking(hidden):
    scores = hidden.masked_fill(torch.arange(8) > 5, -math.inf)
    losses = F.softplus(scores[:, :, None] - scores[:, None])
    return losses.masked_fill(torch.maximum(torch.arange(8)[:, None], torch.arange(8)) > 5, 0).mean(2)


CUT_OFF = {
    "root of a clamp": lambda h: h.clamp(min=0).sqrt(),
    "root of a relu": lambda h: (2 * h.relu()).t().pow(0.5).t(),
    "length of a masked row": lambda h: h + without_rows(h, 0).square().sum(1, keepdim=True).sqrt(),
    "angle of a clamp": lambda h: (h * 2).clamp(-1, 1).acos(),
    "angle of a hardtanh": lambda h: F.hardtanh(h * 2).asin(),
    "logarithm between two masks": lambda h: without_rows(h, 0).log().masked_fill(without_rows(h, 0) == 0, 0),
    "mean of no elements": masked_mean,
    "softmax of a masked row": lambda h: without_rows(h, -math.inf).softmax(1).nan_to_num(),
    "softmax of a masked column": lambda h: without_rows(h, -math.inf).t().softmax(0).t().nan_to_num(),
    "cross entropy of an ignored row": ignored_row,
    "root of chosen columns of a clamp": lambda h: h.clamp(min=0)[:, torch.arange(8).roll(1)].sqrt(),
    "softmax of a masked row, by hand": lambda h: by_hand_softmax(without_rows(h, -math.inf)).nan_to_num(),
    "attention of a masked row": lambda h: (without_rows(h, -math.inf).softmax(1) @ torch.eye(8).roll(1)).nan_to_num(),
    "running sum of masked exponentials": lambda h: without_rows(h, -math.inf).logcumsumexp(1).nan_to_num(neginf=0),
    "ranking of masked pairs": ranking,
}


@pytest.mark.parametrize("name", CUT_OFF)
def test_an_infinite_gradient_stops_at_a_mask(name):
    fit_both(through(lambda _, hidden: CUT_OFF[name](hidden)), lambda: loader(8), atol=1e-4)


def with_gaps():
    """Returns batches whose targets are NaN where they are unknown, at other places in each batch."""
    batches = [(inputs, targets.clone()) for inputs, targets in loader(16)]
    for index, (_, targets) in enumerate(batches):
        targets[index % 4, index % 2] = math.nan
    return DataLoader(batches, batch_size=None)


def masked_twice(loss_of_each):
    def loss(outputs, targets):
        is_known = ~targets.isnan()
        losses = loss_of_each(torch.where(is_known, outputs, 0), targets)
        return torch.where(is_known, losses, 0).sum() / is_known.sum()

    return loss


OF_UNKNOWN_TARGETS = {
    "square": masked_twice(lambda outputs, targets: (outputs - targets).square()),
    "product": masked_twice(lambda outputs, targets: outputs.tanh() * (targets * 2)),
    "cross entropy": masked_twice(lambda *pair: F.binary_cross_entropy_with_logits(*pair, reduction="none")),
    "nansum": lambda outputs, targets: (outputs.masked_fill(targets.isnan(), 0) - targets).square().nansum(),
    "selection": lambda outputs, targets: (outputs.masked_fill(targets.isnan(), 0) * targets)[~targets.isnan()].mean(),
    "infinite targets": lambda outputs, targets: F.smooth_l1_loss(
        outputs, targets.nan_to_num(math.inf), reduction="none"
    )[~targets.isnan()].mean(),
    "clamped difference": lambda outputs, targets: (outputs - targets).clamp(-1, 0.5).square().nansum(),
    "clamp to the targets": lambda outputs, targets: outputs.clamp(min=targets).nansum(),
    "mask from the outputs too": lambda outputs, targets: (
        (outputs.masked_fill(targets.isnan() | (outputs < -0.2), 0) - targets).square().nansum()
    ),
    "dot product": lambda outputs, targets: torch.einsum(
        "bd,bd->b", outputs.masked_fill(targets.isnan().any(1, keepdim=True), 0), targets
    ).nansum(),
    "no second mask": lambda outputs, targets: (outputs.masked_fill(targets.isnan(), 0) - targets).square().mean(),
}


@pytest.mark.parametrize("name", OF_UNKNOWN_TARGETS)
@pytest.mark.parametrize("whole_step", [False, True])
def test_the_gradient_of_an_unknown_target_stops_at_a_mask(name, whole_step):
    make_model = with_step(lambda self, batch, _: OF_UNKNOWN_TARGETS[name](self(batch[0]), batch[1]))
    fit_both(make_model, with_gaps, ipu={"strategy": IPUStrategy(whole_step=whole_step)})


def test_the_elements_that_tie_for_the_median_share_its_gradient():
    fit_both(through(lambda _, hidden: hidden + (hidden - hidden.detach()).median()))


def test_a_perturbation_may_be_changed_through_its_data():
    def step(self, batch, batch_idx):
        perturbation = torch.zeros_like(batch[0], requires_grad=True)
        (gradient,) = torch.autograd.grad(self(batch[0] + perturbation).square().sum(), perturbation)
        perturbation.data += 0.1 * gradient
        perturbation.data = perturbation.data.clamp_(-0.01, 0.01)
        return self.loss((batch[0] + perturbation.detach(), batch[1]))

    fit_both(with_step(step))


class Quantized(Regressor):
    def __init__(self, version, is_warmed_up=False):
        super().__init__()
        self.net.qconfig = quantization.get_default_qat_qconfig("fbgemm", version)
        quantization.prepare_qat(self.net, inplace=True)
        self.is_warmed_up = is_warmed_up

    def on_fit_start(self):
        if self.is_warmed_up:
            self(torch.ones(2, 4))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("version", "message"), [(0, "`resize_` would change the shape"), (1, "no fused observer")])
def test_an_observer_that_resizes_its_buffers_is_refused(version, message):
    with pytest.raises(MisconfigurationException, match=message):
        ipu_trainer().fit(Quantized(version), loader())


@pytest.mark.filterwarnings("ignore")
def test_an_observer_works_once_it_has_its_shapes():
    fit_both(lambda: Quantized(0, is_warmed_up=True), atol=1e-3)


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("name", ["square", "product", *CUT_OFF])
def test_a_gradient_that_a_mask_drops_is_no_overflow(name, precision, whole_step):
    if name in CUT_OFF:
        make_model, make_data = through(lambda _, hidden: CUT_OFF[name](hidden)), lambda: loader(8)
    else:
        make_model = with_step(lambda self, batch, _: OF_UNKNOWN_TARGETS[name](self(batch[0]), batch[1]))
        make_data = with_gaps
    ipu = {"precision": precision, "strategy": IPUStrategy(whole_step=whole_step)}
    fit_both(make_model, make_data, ipu=ipu, atol=1e-2)


def test_the_index_of_a_maximum_may_be_logged():
    def function(model, hidden):
        confidence, prediction = hidden.softmax(1).max(1)
        model.log("prediction", prediction.float().mean())
        return hidden * confidence[:, None]

    assert_same_logs(fit_both(through(function), lambda: loader(8)))


def test_the_state_of_an_lstm_may_be_logged():
    def function(model, hidden):
        sequence, (_, cell) = model.lstm(hidden[:, None])
        model.log("cell", cell.mean())
        return sequence[:, 0]

    assert_same_logs(fit_both(through(function, lstm=lambda: nn.LSTM(8, 8)), lambda: loader(8)))


@pytest.mark.parametrize(
    "store",
    [
        lambda model, loss: model.total.add_(loss),
        lambda model, loss: model.row.copy_(loss),
        lambda model, loss: model.row[1:].add_(loss),
        lambda model, loss: model.row.__setitem__(0, loss),
    ],
    ids=["running total", "broadcast", "slice", "element"],
)
def test_a_loss_may_be_stored_in_a_buffer(store):
    def function(model, hidden):
        store(model, F.mse_loss(hidden, hidden * 0).detach())
        return hidden

    fit_both(through(function, total=lambda: torch.zeros(()), row=lambda: torch.zeros(3)))


def test_a_batch_norm_may_be_called_twice():
    fit_both(through(lambda m, h: m.norm(h) * m.norm(h.flip(1) + 1), norm=lambda: nn.BatchNorm1d(8)))


def test_a_gradient_passes_a_batch_norm_in_evaluation_mode():
    fit_both(through(lambda m, h: m.norm.eval()(h), norm=lambda: nn.BatchNorm1d(8)))


def in_a_second_stage(function, **members):
    def staged(model, hidden):
        import poptorch

        poptorch.Block.start(ipu_id=1)
        return function(model, hidden * 2)

    return through(staged, **members)


def tied(model, hidden):
    return hidden + F.linear(hidden[:, :4], model.net[0].weight)


@pytest.mark.parametrize(("accumulation", "is_passed_on"), [(5, False), (3, True)])
def test_a_tied_weight_trains_in_a_pipeline(accumulation, is_passed_on, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pytorch_lightning"), "propagate", True)
    with caplog.at_level("INFO"):
        fit_both(in_a_second_stage(tied), lambda: loader(120), accumulate_grad_batches=accumulation)
    assert ("accumulate_grad_batches=5" in caplog.text) == is_passed_on


def test_a_tied_weight_trains_under_the_users_own_options():
    import poptorch

    strategy = IPUStrategy(training_opts=poptorch.Options())
    fit_both(in_a_second_stage(tied), lambda: loader(40), accumulate_grad_batches=5, ipu={"strategy": strategy})


def test_the_weight_of_an_earlier_stage_may_be_logged():
    def function(model, hidden):
        model.log("size", model.net[0].weight.abs().sum())
        return hidden

    assert_same_logs(fit_both(in_a_second_stage(function), lambda: loader(40), accumulate_grad_batches=5))


def test_a_buffer_may_change_in_a_later_stage():
    def function(model, hidden):
        result = hidden + model.centre
        model.centre.mul_(0.5).add_(hidden.detach().mean(0))
        return result

    fit_both(in_a_second_stage(function, centre=lambda: torch.zeros(8)), lambda: loader(24), accumulate_grad_batches=3)


def test_a_buffer_that_changes_away_from_its_ipu_is_refused():
    class Model(in_a_second_stage(lambda m, h: h + m.centre.add_(1)[0], centre=lambda: torch.zeros(4))):
        def forward(self, inputs):
            return super().forward(inputs + self.centre)

    assert_refused(Model(), "changes `centre` on another IPU", loader(24), accumulate_grad_batches=3)
