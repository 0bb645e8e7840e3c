import copy
import inspect

import poptorch
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from poptorch_emulator import DiffersFromTorchWarning, UnsupportedOperatorWarning
from tests_emulator.helpers import Step, close, infer, line, options, t, total, train
from tests_emulator.test_detach import LIKE_TORCH, UNLIKE_TORCH, read_after
from tests_emulator.test_loss import IGNORED_BY_POPTORCH, divided_in_place, mae, mse, plain


def first_line_of_body(function):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + 1}"


def test_an_unsupported_operator_is_named_with_the_users_line():
    def step(model, x):
        return total(torch.nan_to_num(model.w * x))

    with pytest.warns(UnsupportedOperatorWarning, match="aten::nan_to_num") as caught:
        assert train(Step(step))(t(2, float("nan"))) == 2
    assert [str(each.message).split(": ")[0] for each in caught] == [first_line_of_body(step)]


def test_an_error_names_the_users_line():
    def function(x):
        return F.relu(x).sum().item()

    with pytest.raises(poptorch.Error) as caught:
        infer(function)(t(1))
    assert caught.value.location == first_line_of_body(function)
    assert caught.value.location in str(caught.value)


@pytest.mark.parametrize("function", [lambda x: x @ torch.ones(1, 1).tril(), lambda x: (x.nan_to_num(), -x)[1]])
def test_an_operator_that_is_folded_or_dropped_is_no_obstacle(function):
    infer(function)(t(1))


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x: mse(m, x) / 2,
        divided_in_place,
        lambda m, x: mse(m, x) + plain(m, x),
        lambda m, x: (plain(m, x), mae(m, x)),
        lambda m, x: (mse(m, x), F.dropout(m.w * x).sum()),
        lambda m, x: mae(m, x).requires_grad_().clone() / 2,
        lambda m, x: total(m.w * F.dropout(m.w * x).detach_()),
        *(step for step, _ in IGNORED_BY_POPTORCH),
    ],
)
def test_training_something_else_than_torch_is_announced(step):
    with pytest.warns(DiffersFromTorchWarning, match=r"test_\w+\.py:\d+: PopTorch"):
        train(Step(step))(t(3))


def test_maximize_is_announced():
    model = line()
    with pytest.warns(DiffersFromTorchWarning, match="maximize"):
        train(model, optimizer=torch.optim.SGD(model.parameters(), lr=1.0, maximize=True))


def with_metric(model, x):
    with torch.no_grad():
        metric = (model.w * x).mean()
    return mse(model, x), metric


@pytest.mark.parametrize(
    "step",
    [mse, mae, with_metric, lambda m, x: mse(m, x).float().view(1), lambda m, x: mae(m, x).requires_grad_().clone()],
)
def test_the_plain_cases_are_silent(step):
    train(Step(step))(t(3))


def test_inference_has_no_gradients_to_warn_about():
    for step, _ in IGNORED_BY_POPTORCH:
        infer(Step(step))(t(3))


@pytest.mark.parametrize("step", [case[0] for case in UNLIKE_TORCH])
def test_a_write_that_an_alias_misses_is_announced(step):
    with pytest.warns(DiffersFromTorchWarning, match=r"test_detach\.py:\d+: PopTorch hides"):
        infer(Step(step, b=t(1)))(t(3))


def test_a_missed_write_is_named_with_the_users_line():
    with pytest.warns(DiffersFromTorchWarning) as caught:
        infer(Step(read_after, b=t(1)))(t(3))
    line_of_write = inspect.getsourcelines(read_after)[1] + 1
    assert [str(each.message).split(": ")[0] for each in caught] == [f"{inspect.getfile(read_after)}:{line_of_write}"]


@pytest.mark.parametrize("step", [case[0] for case in LIKE_TORCH])
def test_a_write_that_arrives_as_in_torch_is_silent(step):
    infer(Step(step, b=t(1)))(t(3))


def test_a_constant_output_is_announced_where_torch_would_give_more_rows():
    def function(x):
        return x + 1, torch.ones_like(x), torch.tensor(4.0), torch.arange(3)

    infer(function)(t(1, 2))
    with pytest.warns(DiffersFromTorchWarning, match="returns this output once") as caught:
        infer(function, options(2))(t(1, 2))
    assert [str(each.message).split(": ")[0] for each in caught] == [first_line_of_body(function)]


class ResidualNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))

    def forward(self, x):
        x = self.stem(x)
        y = self.block(x)
        y += x
        return self.head(y.relu_())


def attend(layer, x, **settings):
    return F.scaled_dot_product_attention(layer(x)[None], x[None], x[None], **settings)


def translate(transformer, x):
    mask = torch.full((3, 3), float("-inf"), device=x.device, dtype=x.dtype).triu(1)
    return transformer(x, x, tgt_mask=mask, src_key_padding_mask=x[..., 0] > 5)


NETWORKS = {
    "resnet": (ResidualNet, lambda net, x: net(x), (4, 3, 12, 12)),
    "lstm": (lambda: nn.LSTM(8, 4), lambda net, x: net(x)[0], (3, 2, 8)),
    "gru": (lambda: nn.GRU(8, 4, batch_first=True), lambda net, x: net(x)[0], (2, 3, 8)),
    "transformer": (lambda: nn.Transformer(8, 2, 1, 1, 16, 0.0, batch_first=True), translate, (2, 3, 8)),
    "attention": (lambda: nn.Linear(8, 8), attend, (2, 3, 8)),
    "causal": (lambda: nn.Linear(8, 8), lambda net, x: attend(net, x, is_causal=True), (2, 3, 8)),
    "masked": (lambda: nn.Linear(8, 8), lambda net, x: attend(net, x, attn_mask=x[0, :, :3] > -9), (2, 3, 8)),
    "checkpoint": (lambda: nn.Linear(8, 8), lambda net, x: checkpoint(net, x, use_reentrant=False), (2, 8)),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float, 1e-4), (torch.half, 3e-2)])
@pytest.mark.parametrize("name", NETWORKS)
def test_common_networks_match_torch_without_an_alarm(name, dtype, tolerance):
    make, run, shape = NETWORKS[name]

    def step(model, x):
        y = run(model.net, x)
        return y, F.mse_loss(y.sin(), torch.ones_like(y))

    reference, x = Step(step, net=make()), torch.randn(shape)
    model = copy.deepcopy(reference).to(dtype)
    trainer = train(model, optimizer=poptorch.optim.SGD(model.parameters(), lr=0.5))
    trainer.compile(torch.randn(shape).to(dtype))
    trainer(x.to(dtype))
    reference(x)[1].backward()
    torch.optim.SGD(reference.parameters(), lr=0.5).step()
    for actual, expected in zip(model.parameters(), reference.parameters()):
        close(actual, expected, tolerance)
    with torch.no_grad():
        result = infer(model.eval())(x.to(dtype))[0]
    close(result, reference.eval()(x)[0], tolerance)
