import copy

import poptorch
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from poptorch import MeanReductionStrategy, OutputMode, ReductionType
from torch import nn

from tests_emulator.helpers import REFUSAL, Step, close, infer, line, options, t, total, train

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)


@st.composite
def layouts(draw):
    """Rows of a micro-batch, D, G, R, the output mode and its period."""
    iterations, mode = draw(st.integers(1, 4)), draw(st.sampled_from(list(OutputMode)[:4]))
    periods = [n for n in range(1, 5) if iterations % n == 0] if mode == OutputMode.EveryN else [None]
    rows, steps, replicas = draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 4]))
    return rows, iterations, steps, replicas, mode, draw(st.sampled_from(periods))


def gather(results, iterations, steps, replicas, mode, period):
    shape = results[0].shape
    grid = torch.stack(results).view(iterations, steps, replicas, *shape)
    if mode == OutputMode.Final:
        grid = grid[-1, -1]
    elif mode == OutputMode.Sum:
        grid = grid.sum((0, 1))
    elif mode == OutputMode.EveryN:
        grid = grid[period - 1 :: period]
    return grid.reshape(-1, *shape[1:]) if shape else grid.reshape(-1).squeeze(0)


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)

    def forward(self, x, y):
        prediction = self.layer(x)
        return prediction, F.mse_loss(prediction, y)


@quick
@given(
    layouts(),
    st.sampled_from([ReductionType.Mean, ReductionType.Sum]),
    st.sampled_from([MeanReductionStrategy.Post, MeanReductionStrategy.Running]),
)
def test_training_equals_a_plain_loop(layout, reduction, strategy):
    rows, iterations, steps, replicas, mode, period = layout
    torch.manual_seed(0)
    model = Regression()
    plain = copy.deepcopy(model)
    plain_optimizer = torch.optim.SGD(plain.parameters(), lr=0.02, momentum=0.5)
    opts = options(iterations, steps, replicas).outputMode(mode, period)
    opts.Training.accumulationAndReplicationReductionType(reduction)
    opts.Training.setMeanAccumulationAndReplicationReductionStrategy(strategy)
    executor = train(model, opts, poptorch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5))
    parts = steps * replicas
    for _ in range(2):
        x, y = torch.randn(iterations * parts * rows, 3), torch.randn(iterations * parts * rows, 2)
        results = []
        for batch in zip(x.split(rows), y.split(rows)):
            results.append(plain(*batch))
            (results[-1][1] / (parts if reduction == ReductionType.Mean else 1)).backward()
            if len(results) % parts == 0:
                plain_optimizer.step()
                plain_optimizer.zero_grad()
        for actual, expected in zip(executor(x, y), zip(*results)):
            close(actual, gather(expected, *layout[1:]))
    close(model.layer.weight, plain.layer.weight)
    executor.destroy()


@quick
@given(layouts())
def test_inference_equals_a_plain_loop(layout):
    rows, iterations, _, replicas, mode, period = layout
    torch.manual_seed(0)
    model = Regression()
    x, y = torch.randn(iterations * replicas * rows, 3), torch.randn(iterations * replicas * rows, 2)
    results = list(map(model, x.split(rows), y.split(rows)))
    executor = infer(model, options(iterations, 1, replicas).outputMode(mode, period))
    for actual, expected in zip(executor(x, y), zip(*results)):
        close(actual, gather(expected, iterations, 1, replicas, mode, period))
    executor.destroy()


def test_training_returns_the_last_micro_batch_of_each_replica_and_inference_all():
    step = lambda m, x: (x.sum(), total(m.w * x))
    assert train(Step(step), options(2, 2, 2))(torch.arange(8.0))[0].tolist() == [6, 7]
    assert infer(Step(step), options(2, 1, 2))(torch.arange(4.0))[0].tolist() == [0, 1, 2, 3]


def test_no_gradient_leaks_into_the_next_update():
    model = line()
    executor = train(model)
    executor(t(1))
    executor(t(10))
    assert model.w.item() == -11


@pytest.mark.parametrize("odd", [torch.ones(3), torch.tensor(1.0)])
def test_every_input_must_split_evenly(odd):
    with pytest.raises(AssertionError, match="Invalid batch dimension"):
        infer(torch.add, options(2))(torch.ones(4), odd)


def test_each_input_is_split_by_its_own_length():
    assert infer(torch.mul, options(2))(t(1, 2, 3, 4), t(10, 100)).tolist() == [10, 20, 300, 400]


def test_the_period_must_divide_the_iterations():
    with pytest.raises(poptorch.Error, match="period"):
        infer(torch.neg, options(3).outputMode(OutputMode.EveryN, 2))(torch.ones(3))


@pytest.mark.parametrize(("kind", "expected"), [("Consecutive", [1, 1, 2, 2]), ("Orthogonal", [1, 2, 1, 2])])
def test_grouped_replicas_share_their_input(kind, expected):
    opts = options(replicas=4).inputReplicaGrouping(2, poptorch.CommGroupType[kind])
    assert infer(torch.abs, opts)(t(1, 2)).tolist() == expected


def normalized():
    return Step(lambda m, x: total(m.w * m.norm(x)), norm=nn.BatchNorm1d(2))


def test_batch_norm_keeps_the_statistics_of_replica_zero():
    model, plain, x = normalized(), nn.BatchNorm1d(2), torch.randn(4, 2, 3, 2)
    train(model, options(2, 2, 2))(x.view(-1, 2))
    for micro_batch in x[:, 0]:
        plain(micro_batch)
    close(model.norm.running_mean, plain.running_mean)
    close(model.norm.running_var, plain.running_var)
    assert model.norm.num_batches_tracked == 0


@pytest.mark.filterwarnings("ignore:.*only in a training executor")
def test_inference_does_not_advance_batch_norm():
    model = normalized()
    executor = infer(model)
    executor(torch.randn(3, 2))
    executor.copyWeightsToHost()
    assert model.norm.running_mean.tolist() == [0, 0]


def test_batch_norm_needs_a_momentum():
    model = normalized()
    model.norm.momentum = None
    with pytest.raises(REFUSAL):
        train(model)(torch.randn(3, 2))


def test_replicas_change_a_buffer_only_if_each_may_keep_its_own():
    counter = lambda: Step(lambda m, x: m.seen.add_(x).clone(), seen=t(0))
    with pytest.raises(poptorch.Error, match="broadcast"):
        infer(counter(), options(2, 1, 2))(t(1, 10, 2, 20))
    assert infer(counter(), options(2, 1, 2).broadcastBuffers(False))(t(1, 10, 2, 20)).tolist() == [1, 10, 3, 30]


def placed(*ipus):
    def step(model, x):
        for position, ipu in enumerate(ipus):
            poptorch.Block.start(ipu_id=ipu)
            x = x * (1 if position else model.w)
        return total(x)

    return Step(step)


def test_a_pipeline_must_be_filled():
    with pytest.raises(poptorch.Error, match=r"gradientAccumulation.*\(3\)"):
        train(placed(0, 1), options(steps=2))(torch.ones(2))
    train(placed(0, 1), options(steps=3))(torch.ones(3))
    with pytest.raises(poptorch.Error, match="deviceIterations"):
        infer(placed(0, 1))(t(1))
    infer(placed(0, 1), options(2))(t(1, 2))


@pytest.mark.parametrize(
    "strategy",
    [poptorch.ShardedExecution, lambda: poptorch.SerialPhasedExecution(poptorch.Stage("0").ipu(0), "1")],
)
def test_other_strategies_have_no_minimum(strategy):
    assert train(placed(0, 1), options().setExecutionStrategy(strategy()))(t(2)) == 2


def test_returning_to_an_ipu_needs_a_new_stage():
    with pytest.raises(poptorch.Error, match="stage"):
        infer(placed(0, 1, 0), options(3))(torch.ones(3))
    opts = options(3).setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
    assert infer(placed(0, 1, 0), opts)(t(1, 2, 3)).tolist() == [1, 2, 3]


def test_ipus_come_in_powers_of_two_up_to_64():
    with pytest.raises(poptorch.Error, match="power of 2"):
        infer(placed(0, 1, 2), options(3))(torch.ones(3))
    infer(placed(0, 1, 2), options(3).autoRoundNumIPUs())(torch.ones(3))
    with pytest.raises(poptorch.Error, match="Too many IPUs"):
        infer(torch.neg, options(replicas=128))(torch.ones(128))


def test_inference_does_not_accumulate():
    with pytest.raises(poptorch.Error, match="gradientAccumulation to 1"):
        infer(line(), options(steps=2))


@pytest.mark.filterwarnings("ignore:.*PopTorch returns")
@pytest.mark.parametrize("mode", [OutputMode.All, OutputMode.Sum, OutputMode.Final])
def test_an_output_of_constants_alone_comes_back_once(mode):
    def step(model, x):
        return x + 1, torch.tensor(4.0), torch.arange(3) * 2, torch.ones_like(x), model.count + 1

    executor = infer(Step(step, count=torch.tensor([5])), options(3, replicas=2, mode=mode))
    for _ in range(2):
        constants = executor(torch.zeros(6))[1:]
        assert [each.tolist() for each in constants] == [4, [0, 2, 4], [1], [6]]


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x: x * 0,
        lambda m, x: m.w + 1,
        lambda m, x: torch.rand(1),
        lambda m, x: torch.zeros(1).copy_(x),
        lambda m, x: poptorch.for_loop(2, lambda y: y + 1, [torch.zeros(1)])[0],
    ],
)
def test_any_other_output_comes_back_for_each_micro_batch(step):
    assert infer(Step(step), options(3, replicas=2))(torch.zeros(6)).shape == (6,)
