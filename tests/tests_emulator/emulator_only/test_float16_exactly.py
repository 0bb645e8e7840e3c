"""float16 to the last bit, beside float32 torch with a rounding after every operator. An IPU rounds in other places."""

import random

import pytest
import torch
from poptorch import optim

from tests_emulator.helpers import Step, infer, options, total, train

LARGE = 300_000  # several slices, the last of them short


def rounded(tensor):
    return tensor.half().float()


def same(actual, expected):
    torch.testing.assert_close(actual.detach().float(), expected, atol=0, rtol=0)


def with_first_row_scaled(tensor):
    result = tensor.clone()
    result[0] *= 1.25
    return result


# Each takes two float16 tensors and the cast to float16. None writes where an IPU would hide that from another.
OPERATIONS = [
    lambda a, b, half: a + b,
    lambda a, b, half: a * b,
    lambda a, b, half: -a,
    lambda a, b, half: a.relu(),
    lambda a, b, half: a.relu_(),
    lambda a, b, half: a.add_(b.clone()),
    lambda a, b, half: a.clone().t().mul_(0.75),
    lambda a, b, half: with_first_row_scaled(a),
    lambda a, b, half: a.clone().t(),
    lambda a, b, half: a.detach().clone(),
    lambda a, b, half: a[:1].expand(4, 4) * b,
    lambda a, b, half: torch.cat([a[:2], b[2:]]),
    lambda a, b, half: a.copy_(b.float() * 1.001),
    lambda a, b, half: half(a.to(torch.float, copy=True).mul_(1.001)),
    lambda a, b, half: half((a.float() * 1.001).relu()),
]


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_with_views_and_writes(seed):
    choose = random.Random(seed)
    lines = [(choose.choice(OPERATIONS), choose.randint(1, 3), choose.randrange(99)) for _ in range(8)]
    returned = [choose.randrange(9), -1]

    def program(x, weight, half, after_each=lambda result: result):
        values = [after_each(x * half(weight).t())]
        for operation, back, other in lines:
            values.append(after_each(operation(values[-min(back, len(values))], values[other % len(values)], half)))
        return [values[index].float() for index in returned]

    x, weight = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(seed))
    model = Step(lambda m, x: program(x, m.w, torch.Tensor.half), weight).to(choose.choice([torch.half, torch.float]))
    expected = program(rounded(x), weight, rounded, lambda result: result.copy_(rounded(result)))
    executor = infer(model)
    for _ in range(2):  # the first call must leave nothing behind
        for actual, wanted in zip(executor(x.half()), expected):
            same(actual, wanted)


def square(model, x):
    product = model.w.half() * x
    return total((product * product).float())


@pytest.mark.parametrize("dtype", [torch.half, torch.float])
@pytest.mark.parametrize("size", [3, LARGE])
def test_every_step_sees_the_latest_weights(dtype, size):
    def stepped(weight):
        gradient = rounded(2 * rounded(rounded(weight) * x) * x)
        return (weight - gradient / 8).to(dtype).float()

    x, first, second = torch.randn(3, size, generator=torch.Generator().manual_seed(0))
    x, first, second = rounded(x), first.to(dtype).float(), second.to(dtype).float()
    model = Step(square, first).to(dtype)
    executor = train(model, options(2), optim.SGD(model.parameters(), lr=1 / 8))
    executor(x.half().repeat(2))
    same(model.w, stepped(stepped(first)))

    model.w.data.copy_(second)
    executor.copyWeightsToDevice()
    executor(x.half().repeat(2))
    same(model.w, stepped(stepped(second)))


@pytest.mark.parametrize("dtype", [torch.half, torch.float])
def test_inference_sees_weights_only_once_they_are_sent(dtype):
    model = Step(lambda m, x: m.w.half() * x, torch.full((LARGE,), 1 / 3)).to(dtype)
    executor, x = infer(model), torch.full((LARGE,), 3.0)
    same(executor(x.half()), rounded(rounded(x / 9) * x))
    model.w.data.fill_(2)
    same(executor(x.half()), rounded(rounded(x / 9) * x))
    executor.copyWeightsToDevice()
    same(executor(x.half()), 2 * x)


def test_stochastic_rounding_computes_with_the_weights_that_it_stores():
    opts = options().randomSeed(0)
    opts.Precision.enableStochasticRounding(True)
    model = Step(lambda m, x: (m.w - 1, total(m.w * x)), torch.ones(1000)).half()
    executor, x = train(model, opts), torch.full((1000,), -(2**-12)).half()
    executor(x)
    stored = model.w.detach().float()
    assert set(stored.tolist()) == {1, 1 + 2**-10}
    same(executor(x)[0], stored - 1)


def test_a_cast_may_change_the_memory_format():
    def flattened(x):
        wide = (x * 2).to(torch.float, memory_format=torch.channels_last)
        return wide.permute(0, 2, 3, 1).view(-1)

    x = torch.arange(8.0).view(1, 2, 2, 2)
    same(infer(flattened)(x.half()), flattened(x))
