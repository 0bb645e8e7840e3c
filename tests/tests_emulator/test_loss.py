import copy

import poptorch
import pytest
import torch
import torch.nn.functional as F
from poptorch import identity_loss
from torch import nn

from tests_emulator.helpers import REFUSAL, Step, close, infer, t, total, train

pytestmark = pytest.mark.filterwarnings("ignore:.*PopTorch (trains|differentiates|builds)")


# With w = 1 and x = 3, the gradients of these three are -4, -1 and 3.
def mse(model, x):
    return F.mse_loss(model.w, x)


def mae(model, x):
    return F.l1_loss(model.w, x)


def plain(model, x):
    return (model.w * x).sum()


def gradient(step):
    model = Step(step)
    train(model)(t(3))
    return 1 - model.w.item()


def with_logged_loss(model, x):
    logged = mae(model, x).detach()
    return total(mse(model, x) + 0 * logged), logged


def with_dropped_loss(model, x):
    mae(model, x)
    return total(mse(model, x))


def with_dropped_marker(model, x):
    loss = mse(model, x) / 2
    total(loss)
    return loss


def divided_in_place(model, x):
    return mse(model, x).div_(2)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (mse, -4),
        (lambda m, x: mse(m, x) / 2, -4),
        (divided_in_place, -4),
        (lambda m, x: -mse(m, x), -4),
        (lambda m, x: mse(m, x) + plain(m, x), -4),
        (lambda m, x: (plain(m, x), mae(m, x)), -1),
        (lambda m, x: total(mse(m, x) / 2 + mae(m, x) + plain(m, x) * 3), 6),
        (lambda m, x: total(total(plain(m, x)) * 2), 6),
        (lambda m, x: identity_loss(torch.cat([m.w * x, m.w]), "mean"), 2),
        (lambda m, x: identity_loss(m.w * x, "none"), 3),
        (with_logged_loss, -4),
        (with_dropped_loss, -4),
        (with_dropped_marker, -4),
    ],
)
def test_the_last_marker_is_trained_whatever_is_returned(step, expected):
    assert gradient(step) == expected


def test_the_returned_value_is_reported_although_it_is_not_trained():
    assert train(Step(lambda m, x: mse(m, x) + plain(m, x)))(t(3)) == 7


def with_loss_in_buffer(model, x):
    model.seen.add_(mae(model, x).detach())
    return total(mse(model, x))


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda m, x: mse(m, x) + 0.1 * mae(m, x), "Multiple independent losses"),
        (lambda m, x: (total(mse(m, x)), mae(m, x).detach()), "Multiple independent losses"),
        (with_loss_in_buffer, "Multiple independent losses"),
        (plain, "find a loss"),
        (lambda m, x: F.cross_entropy((m.w * x)[None], x[None] / 7), "find a loss"),
        (lambda m, x: identity_loss(m.w * x, "none"), "scalar"),
        (lambda m, x: F.mse_loss(m.w * x, x, reduction="none"), "scalar"),
        (lambda m, x: F.cross_entropy((m.w * x)[None], x[:1].long() * 0, weight=x), "weight"),
        (lambda m, x: total(x), "parameter"),
    ],
)
def test_steps_without_one_scalar_loss_are_refused(step, cause):
    with pytest.raises(poptorch.Error, match=cause):
        train(Step(step, seen=t(0)))(t(3, 4))


def test_inference_takes_any_number_of_losses():
    assert infer(Step(lambda m, x: (mse(m, x), mae(m, x))))(t(3)) == (4, 2)


@pytest.mark.filterwarnings("error:.*PopTorch")
@pytest.mark.parametrize(
    "loss",
    [
        lambda y, x: F.smooth_l1_loss(y, x),
        lambda y, x: nn.CrossEntropyLoss()(y, x.argmax(1)),
        lambda y, x: F.nll_loss(y.view(1, 2, 2, 3), x[:2].gt(0).long()[None]),
        lambda y, x: F.binary_cross_entropy(y.sigmoid(), x.sigmoid()),
        lambda y, x: F.binary_cross_entropy_with_logits(y, x.sigmoid()),
        lambda y, x: F.kl_div(y.log_softmax(1), x.softmax(1), reduction="sum"),
        lambda y, x: F.poisson_nll_loss(y, x.abs()),
        lambda y, x: F.hinge_embedding_loss(y, x.sign()),
        lambda y, x: F.soft_margin_loss(y, x.sign()),
        lambda y, x: F.cosine_embedding_loss(y, x, x[:, 0].sign()),
        lambda y, x: F.margin_ranking_loss(y, x, x.sign()),
        lambda y, x: F.triplet_margin_loss(y, x, -x),
        lambda y, x: F.ctc_loss(y[:, None].log_softmax(2), x[:1, :1].gt(0).long() + 1, (4,), (1,)),
        lambda y, x: total(F.kl_div(y.log_softmax(1), x.softmax(1), reduction="batchmean")),
        lambda y, x: total(F.cross_entropy(y, x.argmax(1), label_smoothing=0.2, reduction="sum")),
        lambda y, x: total(F.cross_entropy(y, x.softmax(1), label_smoothing=0.2)),
    ],
)
def test_built_in_losses_train_as_in_torch(loss):
    model = Step(lambda m, x: loss(m.w * x, x), torch.randn(4, 3))
    reference = copy.deepcopy(model)
    executor = train(model)
    executor.compile(torch.randn(4, 3))
    x = torch.randn(4, 3)
    expected = reference(x)
    expected.backward()
    close(executor(x), expected)
    close(model.w, reference.w - reference.w.grad)


@pytest.mark.parametrize(
    ("written", "trained"),
    [
        (
            lambda y, x: F.kl_div(y, x.softmax(1), reduction="batchmean"),
            lambda y, x: F.kl_div(y, x.softmax(1), reduction="sum"),
        ),
        (
            lambda y, x: F.cross_entropy(y, x.argmax(1), label_smoothing=0.5, reduction="sum"),
            lambda y, x: F.cross_entropy(y, x.argmax(1), reduction="sum"),
        ),
    ],
)
def test_a_loss_that_torch_decomposes_is_cut_short(written, trained):
    model, x = Step(lambda m, x: written(m.w, x), torch.zeros(2, 3)), torch.randn(2, 3)
    train(model)(x)
    weight = torch.zeros(2, 3, requires_grad=True)
    close(model.w, -torch.autograd.grad(trained(weight, x), weight)[0])


def test_the_mean_with_label_smoothing_has_no_fixed_shape():
    with pytest.raises(REFUSAL, match="masked_select"):
        infer(lambda x: F.cross_entropy(x, x.argmax(1), label_smoothing=0.1))(torch.ones(2, 3))


def test_ctc_needs_a_reduction():
    with pytest.raises(poptorch.Error, match="CTCLoss"):
        infer(lambda x, y: F.ctc_loss(x, y, (2,), (1,), reduction="none"))(torch.ones(2, 1, 2), t(1).long()[None])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def under_no_grad(model, x):
    with torch.no_grad():
        factor = model.w * x
    return total(model.w * factor)


def detached_in_place(model, x):
    return total(model.w * (model.w * x).detach_())


def hooked(model, x):
    y = model.w * x
    y.register_hook(lambda gradient: gradient * 100)
    return total(y)


def frozen_late(model, x):
    model.w.requires_grad_(False)
    return total(model.w * x)


def changed_through_data(model, x):
    y = model.w * x
    y.data.mul_(2)
    return total(y)


def overwritten(model, x):
    y = model.w * x
    square = y * y
    y.zero_()
    return total(square + y)


IGNORED_BY_POPTORCH = [
    (under_no_grad, 6),
    (detached_in_place, 6),
    (lambda m, x: total(Reversed.apply(m.w * x)), 3),
    (hooked, 3),
    (frozen_late, 3),
    (lambda m, x: total(m.w * m.w.data * x), 6),
    (changed_through_data, 6),
]


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda m, x: total(m.w * (m.w * x).detach()), 3),
        (overwritten, 18),
        *IGNORED_BY_POPTORCH,
    ],
)
def test_only_detach_changes_a_gradient(step, expected):
    assert gradient(step) == expected


def test_what_is_frozen_is_fixed_when_compiling():
    model = Step(lambda m, x: total(m.w * x + m.b), b=nn.Parameter(t(0), requires_grad=False))
    executor = train(model)
    executor.compile(t(3))
    model.w.requires_grad_(False)
    model.b.requires_grad_(True)
    executor(t(3))
    assert (model.w.item(), model.b.item(), model.w.grad) == (-2, 0, None)


TAKEN_WHOLE = {
    "dropout": lambda m, y: F.dropout(y, 0.0),
    "dropout_in_eval": lambda m, y: F.dropout(y, training=False),
    "dropout1d": lambda m, y: F.dropout1d(y, 0.0),
    "lstm": lambda m, y: m.lstm(y)[0],
    "lstm_state": lambda m, y: m.lstm(y)[1][1],
    "max_pool1d": lambda m, y: F.max_pool1d(y, 2, 2),
    "adaptive_avg_pool1d": lambda m, y: F.adaptive_avg_pool1d(y, 1),
    "adaptive_avg_pool2d": lambda m, y: F.adaptive_avg_pool2d(y[None], 1),
    "l1_loss": lambda m, y: F.l1_loss(y, y * 3),
    "kl_div": lambda m, y: F.kl_div(y, torch.ones_like(y), reduction="batchmean"),
    "bilinear": lambda m, y: F.bilinear(y, y, torch.ones(1, 2, 2)),
}


@pytest.mark.filterwarnings("error:.*PopTorch")
@pytest.mark.parametrize("restore", [lambda y: y, lambda y: y.requires_grad_().clone()], ids=["as_is", "restored"])
@pytest.mark.parametrize("name", TAKEN_WHOLE)
def test_some_functions_lose_requires_grad_but_not_the_gradient(name, restore):
    seen = []

    def step(model, x):
        y = TAKEN_WHOLE[name](model, model.w * x)
        seen.append((y.requires_grad, y.grad_fn))
        return total(restore(y).mul_(2))

    model, x = Step(step, (1.0, 2.0), lstm=nn.LSTM(2, 2, batch_first=True)), torch.rand(1, 2, 2)
    (expected,) = torch.autograd.grad(TAKEN_WHOLE[name](model, model.w * x).sum() * 2, model.w)
    train(model)(x)
    assert seen == [(False, None)]
    close(t(1, 2) - model.w, expected)
