import copy

import poptorch
import pytest
import torch
import torch.nn.functional as F
from poptorch import optim
from torch import nn

from tests_emulator.helpers import REFUSAL, Step, close, infer, line, options, t, total, train

ULP = 2**-10  # of the halves between 1 and 2


def test_every_result_is_rounded():
    lost = infer(lambda x: x + ULP / 4 - x)(t(1).half())
    assert (lost.dtype, lost.item()) == (torch.half, 0)


def test_one_operator_sums_in_float32():
    assert infer(lambda x: x @ x)(torch.ones(4096).half()) == 4096


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda half, single: half + single, torch.float),
        (lambda half, single: half * single.sum(), torch.half),
        (lambda half, single: torch.cat([half, single]), torch.float),
        (lambda half, single: half < single, torch.bool),
        (lambda half, single: half.sum(dtype=torch.float), torch.float),
        (lambda half, single: half.clone().add_(single), torch.half),
        (lambda half, single: single.clone().add_(half), torch.float),
        (lambda half, single: F.linear(half, single[None], single[:1]), torch.half),
        (lambda half, single: F.linear(single, half[None]), torch.float),
    ],
)
def test_mixed_operands(function, dtype):
    assert infer(function)(t(1, 2).half(), t(3, 4)).dtype == dtype


@pytest.mark.parametrize("subtract", [lambda x, y: x.clone().sub_(y), lambda x, y: torch.sub(x, y, out=x.clone())])
def test_in_place_operands_take_the_type_of_the_destination(subtract):
    assert infer(subtract)(t(1).half(), t(1 + ULP / 4)) == 0


@pytest.mark.parametrize("activation", [torch.half, torch.float])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv1d(2, 2, 3, padding=1, bias=False),
        lambda: nn.BatchNorm1d(2),
        lambda: nn.LayerNorm(4),
        lambda: nn.GroupNorm(1, 2),
        lambda: nn.InstanceNorm1d(2, affine=True),
    ],
)
def test_weights_follow_the_activation(make, activation):
    weight_type = torch.float if activation == torch.half else torch.half

    def step(model, x):
        y = model.layer(x)
        return y, total(y.float() * x)

    plain, x = Step(step, layer=make()), torch.randn(3, 2, 4)
    model = copy.deepcopy(plain).to(weight_type)
    result, _ = train(model, optimizer=optim.SGD(model.parameters(), lr=0.1))(x.to(activation))
    expected, loss = plain(x)
    loss.backward()
    assert (result.dtype, model.layer.weight.dtype) == (activation, weight_type)
    close(result, expected, 1e-2)
    close(model.layer.weight, plain.layer.weight - 0.1 * plain.layer.weight.grad, 1e-2)


def test_a_linear_layer_on_a_batch_takes_one_type():
    with pytest.raises(REFUSAL, match="dtype|type"):
        infer(nn.Linear(2, 2))(torch.ones(3, 2).half())


@pytest.mark.parametrize(("dtype", "expected"), [(torch.half, 1), (torch.float, 1 + ULP)])
def test_small_updates_survive_only_in_float32_weights(dtype, expected):
    model = Step(lambda m, x: total(m.w.half() * x)).to(dtype)
    train(model, options(4))(torch.full((4,), -ULP / 4).half())
    assert model.w.item() == expected


@pytest.mark.parametrize(("scale", "expected"), [(1.0, 0), (1024.0, -(2**-26))])
def test_loss_scaling_saves_small_gradients(scale, expected):
    model = Step(lambda m, x: total(m.w.half() * x * x), (0.0,))
    train(model, optimizer=optim.SGD(model.parameters(), lr=1.0, loss_scaling=scale))(t(2**-13).half())
    assert model.w.item() == expected


def test_the_returned_loss_is_not_scaled():
    model = line((2.0,))
    assert train(model, optimizer=optim.SGD(model.parameters(), lr=1.0, loss_scaling=8.0))(t(3)) == 6


@pytest.mark.parametrize(("dtype", "expected"), [(torch.half, -0.5), (torch.float, -0.5 - ULP / 8)])
def test_the_accumulator_has_its_own_type(dtype, expected):
    model = line()
    executor = train(model, options(steps=2), optim.SGD(model.parameters(), lr=1.0, accum_type=dtype))
    executor(t(1, ULP / 4))
    assert model.w.item() == expected
    strategy = executor.options.Training.meanAccumulationAndReplicationReductionStrategy
    assert strategy.name == ("Running" if dtype == torch.half else "Post")


def test_moments_are_float32_unless_asked():
    model = line().half()
    optimizer = optim.Adam(model.parameters(), first_order_momentum_accum_type=torch.half)
    train(model, optimizer=optimizer)(t(1).half())
    state = optimizer.state_dict()["ipu_state"]
    assert (state["Accl1___w"].dtype, state["Accl2___w"].dtype) == (torch.half, torch.float)


@pytest.mark.parametrize("add", [torch.add, lambda x, y: x.clone().add_(y), lambda x, y: (x.float() + y).half()])
def test_stochastic_rounding_is_unbiased(add):
    opts = options().randomSeed(0)
    opts.Precision.enableStochasticRounding(True)
    ones = torch.ones(20_000).half()
    steps = (infer(add, opts)(ones, ones * ULP / 4).float() - 1) / ULP
    assert set(steps.tolist()) == {0, 1}
    assert steps.mean().item() == pytest.approx(0.25, abs=0.02)


def test_stochastic_rounding_keeps_small_updates_on_average():
    opts, model = options().randomSeed(0), line(torch.ones(20_000)).half()
    opts.Precision.enableStochasticRounding(True)
    train(model, opts)(torch.full((20_000,), -ULP / 4).half())
    assert (model.w.float() - 1).mean().item() / ULP == pytest.approx(0.25, abs=0.02)


def test_floating_point_exceptions():
    opts = options()
    opts.Precision.enableFloatingPointExceptions(True)
    executor = infer(lambda x: x * x, opts)
    assert executor(t(2).half()) == 4
    with pytest.raises(poptorch.Error):
        executor(t(300).half())


@pytest.mark.parametrize(("gradient", "scales"), [(1, [4, 8, 16]), (2000, [4, 2, 4])])
def test_automatic_loss_scaling_seeks_the_top_of_the_range(gradient, scales):
    opts, model = options(3, mode=poptorch.OutputMode.All), Step(lambda m, x: total(m.w.half() * x), (0.0,))
    opts.Training.setAutomaticLossScaling(True)
    opts.anchorTensor("scale", "finalLossScale")
    executor = train(model, opts, optim.SGD(model.parameters(), lr=1.0, loss_scaling=4.0))
    executor(t(gradient).repeat(3).half())
    assert executor.getAnchoredTensor("scale").tolist() == scales
    assert model.w.item() == -3 * gradient


@pytest.mark.parametrize("step", [lambda m, x: total(m.w * x), lambda m, x: total(m.w * (x.half() * 2).float())])
def test_automatic_loss_scaling_needs_a_float16_gradient(step):
    opts = options()
    opts.Training.setAutomaticLossScaling(True)
    with pytest.raises(poptorch.Error, match="No tracked gradient tensors"):
        train(Step(step), opts).compile(t(1))


def test_automatic_loss_scaling_is_refused_in_inference():
    opts = options()
    opts.Training.setAutomaticLossScaling(True)
    with pytest.raises(poptorch.Error, match="training"):
        infer(lambda x: x * 2, opts).compile(t(1).half())
