"""Forms that PopTorch fails on or gets wrong, each beside one that it gets right."""

import inspect

import poptorch
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from poptorch_emulator import DiffersFromTorchWarning, UnsupportedOperatorWarning
from poptorch_emulator.device.operator_table import FORMS
from tests_emulator.helpers import Step, close, infer, t, total, train

IMAGE = torch.randn(2, 2, 6, 6, generator=torch.Generator().manual_seed(0))


def line_of(function):
    return f"{__file__}:{inspect.getsourcelines(function)[1]}: "


def gradient_on_device(function, x):
    model = Step(lambda m, x: total(function(x + m.w).float().sum() + m.w.sum() * 0), torch.zeros_like(x))
    train(model)(x)
    return -model.w.detach()


def lstm(x, **settings):
    layer = nn.LSTM(6, 3, **settings)
    state = [x.new_zeros(layer.num_layers * (1 + layer.bidirectional), 6, 3)] * 2
    weights = [torch.ones_like(weight, device=x.device) / 9 for weight in layer.parameters()]
    return torch.lstm(x[0], state, weights, layer.bias, layer.num_layers, 0.0, True, layer.bidirectional, False)[0]


def indices(x, *values):
    return torch.tensor(values, device=x.device)


FAILING_AND_WORKING = {
    "alias": (lambda x: x[...] * 2, lambda x: x[:] * 2),
    "slice of the full length": (lambda x: x[:2, :2], lambda x: x[:2, :1]),
    "max pooling without stride": (lambda x: F.max_pool2d(x, 2), lambda x: F.max_pool2d(x, 2, 2)),
    "1-d pooling without stride": (lambda x: F.max_pool1d(x[0], 2), lambda x: F.max_pool1d(x[0], 2, 2)),
    "average pooling without stride": (lambda x: F.avg_pool2d(x, 2), lambda x: F.avg_pool1d(x[0], 2)),
    "dilated pooling": (lambda x: F.max_pool2d(x, 2, 1, 0, 2), lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True)),
    "pooling indices": (lambda x: F.max_pool2d(x, 2, 2, return_indices=True)[0], lambda x: x.amax(1)),
    "uneven pooling padding": (lambda x: F.avg_pool2d(x, 3, 1, (1, 0)), lambda x: F.avg_pool2d(x, 3, 1, 1)),
    "adaptive pooling": (lambda x: F.adaptive_avg_pool2d(x, 4), lambda x: F.adaptive_avg_pool2d(x, 3)),
    "std": (lambda x: x.std(), lambda x: x.std(unbiased=True)),
    "triu": (lambda x: x.triu(), lambda x: x * torch.ones(6, 6, device=x.device).triu()),
    "layer norm without bias": (lambda x: F.layer_norm(x, [6], x[0, 0, 0]), lambda x: F.layer_norm(x, [6]) * x),
    "two-layer LSTM": (lambda x: lstm(x, num_layers=2), lstm),
    "bidirectional LSTM": (lambda x: lstm(x, bidirectional=True), lstm),
    "reflection": (lambda x: F.pad(x, [1] * 4, "reflect"), lambda x: F.pad(x, [1] * 4)),
    "replication": (lambda x: F.pad(x, [1] * 4, "replicate"), lambda x: F.pad(x, [-1] * 4)),
    "resizing": (lambda x: F.interpolate(x, (6, 12), mode="bilinear"), lambda x: F.interpolate(x, (6, 12))),
    "valid": (lambda x: F.conv2d(x, x, padding="valid"), lambda x: F.conv2d(x, x)),
    "dilated transposition": (lambda x: F.conv_transpose2d(x, x, dilation=2), lambda x: F.conv_transpose2d(x, x)),
    "root of integers": (lambda x: x * (x > 0).long().sqrt(), lambda x: x * (x > 0).float().sqrt()),
    "broadcast copy": (lambda x: x.clone().copy_(x[0]), lambda x: x.clone().copy_(x[0].expand_as(x))),
    "broadcast indices": (
        lambda x: x[indices(x, [0], [1]), indices(x, 1, 0)],
        lambda x: x[indices(x, 0, 1), indices(x, 1, 0)],
    ),
    "batch norm in evaluation": (
        lambda x: F.batch_norm(x, x.new_zeros(2), x.new_ones(2)),
        lambda x: F.batch_norm(x, None, None, training=True) * x,
    ),
    "no handler": (lambda x: x.exp2(), lambda x: F.pixel_unshuffle(x, 2) * ~x.isinf().any()),
}


@pytest.mark.parametrize("name", FAILING_AND_WORKING)
def test_a_form_that_would_not_compile_is_announced_and_runs_as_in_torch(name):
    def in_torch(function):
        x = IMAGE.clone().requires_grad_()
        return torch.autograd.grad(function(x).sum(), x)[0]

    failing, working = FAILING_AND_WORKING[name]
    with pytest.warns(UnsupportedOperatorWarning, match=r"test_operator_forms\.py:\d+: PopTorch"):
        close(gradient_on_device(failing, IMAGE), in_torch(failing), 1e-4)
    close(gradient_on_device(working, IMAGE), in_torch(working), 1e-4)


WRONG_VALUES = {
    "integer division": (lambda x: x.long() / 2, [-1, 2]),
    "floor division": (lambda x: x.long() // 2, [-1, 2]),
    "rounding mode": (lambda x: torch.div(x, 2, rounding_mode="floor"), [-1.5, 2.5]),
    "rsub": (lambda x: torch.rsub(x, 1, alpha=2), [4, -4]),
    "decimals": (lambda x: (x / 4).round(decimals=1), [-1, 1]),
    "celu": (lambda x: F.celu(x, 2.0), [2 * (torch.e**-3 - 1), 5]),
    "correction": (lambda x: x.repeat(2).var(0, correction=2), 64 / 3),
    "divisor": (lambda x: F.avg_pool2d(x.view(1, 1, 2), (1, 2), 1, divisor_override=1), [[[1.0]]]),
    "accumulate": (lambda x: x.index_put((indices(x, 0),), x[1:], accumulate=True), [5, 5]),
}


@pytest.mark.parametrize("name", WRONG_VALUES)
def test_a_wrong_form_is_announced_with_its_line_and_gives_poptorchs_result(name):
    function, expected = WRONG_VALUES[name]
    with pytest.warns(DiffersFromTorchWarning) as caught:
        close(infer(function)(t(-3, 5)), expected)
    assert [str(each.message).startswith(line_of(function)) for each in caught] == [True]


@pytest.mark.parametrize("function", [lambda x: F.prelu(x, x[:1]), poptorch.nop], ids=["prelu", "nop"])
def test_some_operators_pass_no_gradient(function):
    with pytest.warns(DiffersFromTorchWarning, match="passes no gradient"):
        assert gradient_on_device(function, t(-3, 5)).tolist() == [0, 0]


def test_a_missing_gradient_does_not_matter_in_inference():
    assert infer(lambda x: F.pad(F.prelu(x, x[1:])[None], (1, 0), "reflect"))(t(-3, 5)).tolist() == [[5, -15, 5]]


@pytest.mark.parametrize(
    ("function", "harmless", "harmful"),
    [
        (lambda x: x.long() // 2, (3, 5), (-3, 5)),
        (lambda x: x[x.long()], (1, 0), (-1, 0)),
        (lambda x: F.logsigmoid(x), (-3, 5), (-100, 5)),
        (lambda x: F.binary_cross_entropy(x, x / 2), (0.1, 0.9), (0.1, 1)),
        (lambda x: F.cross_entropy(x[None], indices(x, 0)), (1, -1e4), (1, -torch.inf)),
    ],
    ids=["floor division", "negative index", "logsigmoid", "saturated", "infinite logit"],
)
def test_a_fault_that_takes_certain_data_is_announced_when_they_come(function, harmless, harmful):
    executor = infer(function)
    close(executor(t(*harmless)), function(t(*harmless)))
    with pytest.warns(DiffersFromTorchWarning, match=line_of(function)):
        executor(t(*harmful))


def test_constants_are_folded_by_torch():
    assert infer(lambda x: x * (torch.tensor([-3, 5]) / 2))(t(1, 1)).tolist() == [-1.5, 2.5]


def test_a_convolution_refuses_a_bias_of_another_type():
    with pytest.raises(poptorch.Error, match="bias") as caught:
        infer(lambda x: F.conv2d(x.half(), x, x[0, :, 0, 0]))(IMAGE)
    assert caught.value.location.startswith(__file__)
    result = infer(lambda x: F.conv2d(x.half(), x, x[0, :, 0, 0].half()))(IMAGE)
    close(result, F.conv2d(IMAGE, IMAGE, IMAGE[0, :, 0, 0]), 2e-2)


def test_the_table_names_only_operators_that_exist():
    names = {name for form in FORMS for name in form.operators.split()}
    unknown = {name for name in names if not any(hasattr(torch.ops.aten, name + end) for end in ("", "_"))}
    assert unknown == {"dropout1d", "dropout2d", "dropout3d", "max_pool_with_indices", "nop"}
