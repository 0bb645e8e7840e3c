"""Faults of PopTorch's that no single operator has: shared memory, placement, several outputs, state."""

import poptorch
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poptorch_emulator
from poptorch_emulator import DiffersFromTorchWarning, UnsupportedOperatorWarning
from tests_emulator.helpers import Step, close, infer, options, t, total, train

HERE = r"test_graph_rules\.py:\d+: PopTorch"


def into_zeros(x):
    result = torch.zeros(3, device=x.device)
    result[1:] = x[:-1]
    return result + x * 0


def changed(change):
    def function(x):
        result = x.clone()
        change(result)
        return result

    return function


def two_slices(tensor):
    tensor[:1] = 7
    tensor[2:] = 8


def two_elements(tensor):
    tensor[0] = 7
    tensor[2] = 8


def added_to_an_element(tensor):
    tensor[0] += tensor[1]


def old_view(x):
    whole = x.clone()
    view = whole[:2]
    whole.mul_(2)
    return view * 1


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (into_zeros, [0, 0, 0]),
        (changed(lambda y: y[0].zero_()), [1, 2, 3]),
        (changed(lambda y: y.view(1, 3).add_(1)), [1, 2, 3]),
        (changed(two_slices), [7, 2, 3]),
        (old_view, [1, 2]),
    ],
    ids=["into zeros", "zero_", "view", "two slices", "old view"],
)
def test_a_write_through_a_view_is_lost(function, expected):
    with pytest.warns(DiffersFromTorchWarning, match=f"{HERE} hides"):
        assert infer(function)(t(1, 2, 3)).tolist() == expected


def test_circular_padding_is_such_a_write():
    with pytest.warns(DiffersFromTorchWarning, match=f"{HERE} hides"):
        infer(lambda x: F.pad(x.view(1, 1, 3), (1, 1), "circular"))(t(1, 2, 3))


@pytest.mark.parametrize("change", [two_elements, added_to_an_element, lambda y: y[1:].copy_(y[:2] * 2)])
def test_assigning_into_an_activation_works(change):
    model, x = Step(lambda m, x: total(changed(change)(m.w * x) ** 2), (1.0, 1.0, 1.0)), t(1, 2, 3)
    (expected,) = torch.autograd.grad(model(x), model.w)
    train(model)(x)
    close(1 - model.w, expected)


def test_adding_a_parameter_to_a_row_ends():
    def step(model, x):
        hidden = x * 2
        hidden[0] += model.w
        return total(hidden)

    model = Step(step, (1.0, 1.0))
    assert train(model)(torch.ones(2, 2)) == 10
    assert model.w.tolist() == [0, 0]


def test_a_slice_of_a_buffer_cannot_be_written():
    def step(model, x):
        model.b[:1] = x
        return model.b * 1

    with pytest.warns(UnsupportedOperatorWarning, match=f"{HERE} cannot store a change to a slice .* of b"):
        assert infer(Step(step, b=t(1, 2)))(t(5)).tolist() == [5, 2]


def staged(second_stage, **members):
    def step(model, x):
        hidden = x * model.w
        poptorch.Block.start(ipu_id=1)
        return total(second_stage(model, hidden))

    return Step(step, **members)


@pytest.mark.parametrize("use", [lambda w: w, torch.clone], ids=["itself", "a plain copy"])
def test_a_pipeline_cannot_use_a_weight_on_two_ipus(use):
    def step(model, x):
        weight = use(model.w)
        hidden = x * weight
        poptorch.Block.start(ipu_id=1)
        return total(hidden * weight)

    with pytest.raises(poptorch.Error, match="Can not copy variable tensor w .* IPU 0 .* IPU 1") as caught:
        train(Step(step), options(steps=3))(torch.ones(3))
    assert caught.value.location.startswith(__file__)
    assert train(Step(step), options().setExecutionStrategy(poptorch.ShardedExecution()))(t(2)) == 2


def test_a_weight_may_be_used_in_two_stages_of_one_ipu():
    def back_on_the_first(model, hidden):
        hidden = hidden * 2
        poptorch.Block.start(ipu_id=0)
        return hidden * model.w

    opts = options(steps=5).setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
    model = staged(back_on_the_first)
    train(model, opts)(torch.ones(5))
    assert model.w == 1 - 4


def test_a_buffer_that_meets_a_gradient_cannot_change_in_a_later_stage():
    def reading_and_changing(model, hidden):
        result = hidden * model.b
        model.b.add_(1)
        return result

    with pytest.raises(poptorch.Error, match="Can not copy variable tensor b .* detaches every buffer"):
        train(staged(reading_and_changing, b=t(2)), options(steps=3))(torch.ones(3))
    assert train(staged(lambda m, hidden: hidden * m.b, b=t(2)), options(steps=3))(torch.ones(3)) == 2


def logging_the_index(model, x):
    value, index = (model.w * x).max(0)
    return total(value + index * 0)


def logging_the_cell(model, x):
    sequence, (_, cell) = model.lstm((model.w * x).view(1, 1, 2))
    return total(sequence.sum() + cell.detach().sum() * 0)


@pytest.mark.parametrize("step", [logging_the_index, logging_the_cell])
def test_an_output_without_a_gradient_must_not_reach_the_loss(step):
    with pytest.warns(UnsupportedOperatorWarning, match=f"{HERE} cannot differentiate an operator with several"):
        train(Step(step, (1.0, 1.0), lstm=nn.LSTM(2, 2)))(t(1, 2))


def test_an_index_may_be_returned_or_used_alone():
    def step(model, x):
        value, index = (model.w * x).max(0)
        chosen = (model.w * x).gather(0, (model.w * x).detach().topk(1)[1])
        return index, total(value + chosen)

    model = Step(step, (1.0, 1.0))
    assert train(model)(t(1, 2))[0] == 1
    assert model.w.tolist() == [1, -3]


def totalled(store):
    def step(model, x):
        loss = F.mse_loss(model.w * x, x * 0)
        store(model.b, loss.detach())
        return total(loss)

    return Step(step, b=torch.zeros(()))


def test_a_loss_has_a_dimension_that_a_scalar_buffer_lacks():
    with pytest.warns(UnsupportedOperatorWarning, match=rf"{HERE} gives this loss the shape \(1,\)"):
        train(totalled(lambda b, loss: b.add_(loss)))(t(3))
    model = totalled(lambda b, loss: b.add_(loss.reshape(())))
    train(model)(t(3))
    assert model.b == 9


def test_a_scalar_is_not_broadcast_into_a_buffer():
    with pytest.warns(UnsupportedOperatorWarning, match=f"{HERE} does not broadcast"):
        infer(Step(lambda m, x: m.b.copy_(x.sum()), b=t(0, 0)))(t(3))


def test_a_batch_norm_that_is_called_twice_keeps_the_last_calls_statistics():
    model = Step(lambda m, x: total(m.w * m.norm(x) * m.norm(x + 10)), norm=nn.BatchNorm1d(1))
    with pytest.warns(DiffersFromTorchWarning, match=f"{HERE} keeps the running statistics of only the last call"):
        train(model)(t(1, 3).view(2, 1))
    close(model.norm.running_mean, [0.1 * 12])


def test_instance_norm_keeps_no_statistics():
    model = Step(lambda m, x: total(m.w * m.norm(x)), norm=nn.InstanceNorm1d(1, track_running_stats=True))
    with pytest.warns(UserWarning, match=HERE):
        train(model)(t(1, 3).view(1, 1, 2))
    assert model.norm.running_mean == 0


class Counting(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("total", torch.ones(1))

    def forward(self, x):
        return self.step(self.total, x)


def test_in_inference_a_write_must_follow_from_the_readers_of_the_old_value():
    def unordered(total, x):
        result = x * total
        total.add_(x)
        return result

    def ordered(total, x):
        old = total * 1
        total.copy_(old + x)
        return x * old

    with pytest.raises(poptorch.Error, match="Nothing orders this write to the buffer total"):
        poptorch.inferenceModel(Counting(unordered))(torch.tensor([2.0]))
    executor = poptorch.inferenceModel(Counting(ordered))
    assert [executor(torch.tensor([2.0])).item() for _ in range(2)] == [2, 6]


def test_an_all_reduce_gives_each_replica_the_sum():
    def step(total, x):
        add = lambda part: poptorch.custom_op([part], "ReplicatedAllReduce", "ai.graphcore", 1, [part])[0]
        return add(total.add_(add(x)) * x)

    executor = poptorch.inferenceModel(Counting(step), poptorch.Options().replicationFactor(2).broadcastBuffers(False))
    with poptorch_emulator.record() as traffic:
        assert executor(torch.tensor([1.0, 2.0])).tolist() == [(1 + 3) * (1 + 2)] * 2
    assert traffic.reductions == 2


def test_gathers_of_different_shapes_must_follow_from_each_other():
    x, index = torch.arange(6.0).view(2, 3), torch.tensor([[1], [0]])
    run = lambda function: poptorch.inferenceModel(Step(function))(x, index)
    with pytest.raises(poptorch.Error, match="joins this `gather`"):
        run(lambda self, x, index: x.gather(1, index) + x[:, :2].gather(1, index))
    close(run(lambda self, x, index: x.gather(1, index) + (x * 2).gather(1, index)), [[3.0], [9.0]])
    close(run(lambda self, x, index: (x[:, :2] + x.gather(1, index)).gather(1, index)), [[2.0], [6.0]])


@pytest.mark.parametrize("cut", [lambda x: torch.where(x > 0, x, 0), lambda x: F.hardtanh(x, 0, 9)])
def test_an_infinite_gradient_passes_a_mask_as_nan(cut):
    model = Step(lambda self, x: total(cut(self.w * x).sqrt()), t(4, -4))
    train(model)(t(1, 1))
    assert model.w.isnan().tolist() == [False, True]
