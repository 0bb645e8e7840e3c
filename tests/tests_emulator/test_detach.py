"""On the IPU ``.detach()`` makes a new tensor, while ``.data`` is another name for the same one."""

import poptorch
import pytest
import torch.nn.functional as F

from tests_emulator.helpers import Step, infer, options, t, total, train

pytestmark = pytest.mark.filterwarnings("ignore:.*PopTorch hides")


def read_after(model, x):
    model.b.detach().add_(x)
    return model.b * 1


def returned_after(model, x):
    model.b.detach().add_(x)
    return model.b


def detached_twice(model, x):
    model.b.detach().add_(x)
    model.b.detach().add_(x * 10)
    return x


def base_second(model, x):
    model.b.detach().add_(x)
    model.b.add_(x * 10)
    return model.b * 1


def base_changed_since(model, x):
    old = model.b.detach()
    model.b.add_(x)
    old.add_(x * 10)
    return old * 1


def activation(model, x):
    y = x * 2
    y.detach().zero_()
    return y


def after_idle_dropout(model, x):
    y = x * 2
    F.dropout(y, training=False).zero_()
    return y


def kept(model, x):
    return model.b.detach().detach().add_(x).mul_(2)


def base_first(model, x):
    model.b.add_(x)
    return model.b.detach().mul_(2)


def through_data(model, x):
    model.b.data.add_(x)
    model.b.data.mul_(2)
    return model.b * 1


# The step, its output, and its buffer afterwards, for a buffer of 1 and an input of 3.
UNLIKE_TORCH = [
    (read_after, 1, 4),
    (returned_after, 1, 4),
    (detached_twice, 3, 4),
    (base_second, 31, 4),
    (base_changed_since, 31, 4),
    (activation, 6, 1),
    (after_idle_dropout, 6, 1),
]
LIKE_TORCH = [(kept, 8, 8), (base_first, 8, 8), (through_data, 8, 8)]


@pytest.mark.parametrize(("step", "output", "buffer"), UNLIKE_TORCH + LIKE_TORCH)
def test_one_chain_of_writes_reaches_a_buffer_and_none_an_activation(step, output, buffer):
    model = Step(step, b=t(1))
    executor = infer(model)
    assert executor(t(3)) == output
    executor.copyWeightsToHost()
    assert model.b == buffer


def test_a_write_through_a_detached_buffer_persists_in_training():
    model = Step(lambda m, x: total(m.w * read_after(m, x)), b=t(1))
    executor = train(model)
    executor(t(3))
    executor(t(3))
    assert (model.w.item(), model.b.item()) == (1 - 1 - 4, 7)


def test_a_write_through_a_detached_input_reaches_the_callers_tensor():
    x = t(3)
    assert infer(lambda x: x.detach().add_(1) * 2)(x) == 8
    assert x == 4


def test_a_write_through_a_detached_buffer_counts_as_a_change_under_replication():
    with pytest.raises(poptorch.Error, match="broadcasting buffers"):
        infer(Step(read_after, b=t(1)), options(replicas=2))(t(3, 3))


def test_a_detached_tensor_has_its_own_version():
    moved = []

    def step(model, x):
        before = model.b._version
        result = model.b.detach().add_(x)
        moved.append(model.b._version - before)
        return result

    infer(Step(step, b=t(1)))(t(3))
    assert moved == [0]


def test_the_forward_pass_misses_a_write_through_a_detached_parameter():
    def step(model, x):
        model.w.detach().mul_(10)
        return total(model.w * model.w * x)

    assert train(Step(step))(t(3)) == 3
