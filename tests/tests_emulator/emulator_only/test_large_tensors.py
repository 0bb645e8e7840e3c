"""Large tensors share and reuse memory in the emulator. None of that may show in a result."""

import copy
import random
import weakref

import poptorch
import pytest
import torch
from torch import nn

from tests_emulator.helpers import infer, total, train

SHAPE = (256, 256)
OPERATIONS = [
    lambda first, second, flag: first + second,
    lambda first, second, flag: first - second.t(),
    lambda first, second, flag: first * 0.5,
    lambda first, second, flag: second.sum() * 1e-6 * first,
    lambda first, second, flag: first.clone(),
    lambda first, second, flag: first.neg().neg(),
    lambda first, second, flag: first.t(),
    lambda first, second, flag: (first * 1).add_(second),
    lambda first, second, flag: torch.where(flag, first, second),
    lambda first, second, flag: torch.where(~flag, first, second),
]


class DrawnUpdate(nn.Module):
    """Computes new values for its buffers with a drawn sequence of operators."""

    def __init__(self, seed, dtype):
        super().__init__()
        self.seed = seed
        torch.manual_seed(seed)
        for name in "abc":
            self.register_buffer(name, torch.randn(SHAPE).to(dtype))

    def forward(self, inputs, flags):
        draw, buffers = random.Random(self.seed), list(self.buffers())
        old = [buffer.neg().neg() for buffer in buffers]
        values = [inputs, *old]
        for _ in range(8):
            values.append(draw.choice(OPERATIONS)(draw.choice(values), draw.choice(values), flags[0] > 0))
        for buffer, former in zip(buffers, old):
            buffer.copy_(torch.where(flags[1] > 0, draw.choice(values[-5:]), former))
        return draw.choice(values), draw.choice(values).sum(0)


def run_drawn_update(call, dtype):
    torch.manual_seed(0)
    flags = torch.tensor([[1.0, 1.0], [0.0, 1.0], [1.0, 0.0], [0.0, 0.0], [1.0, 1.0]])
    return [call(torch.randn(SHAPE).to(dtype), each) for each in flags]


@pytest.mark.parametrize("seed", range(25))
def test_an_update_of_buffers_has_torchs_bits(seed):
    model, expected = DrawnUpdate(seed, torch.float), DrawnUpdate(seed, torch.float)
    executor = infer(model)
    outputs = run_drawn_update(executor, torch.float)
    executor.copyWeightsToHost()
    torch.testing.assert_close(outputs, run_drawn_update(expected, torch.float), rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(15))
def test_reusing_memory_changes_no_bit_in_float16(seed, monkeypatch):
    def results():
        model = DrawnUpdate(seed, torch.half)
        executor = infer(model)
        outputs = run_drawn_update(executor, torch.half)
        executor.copyWeightsToHost()
        return outputs, model.state_dict()

    reusing = results()
    for name in ("reuse_memory", "store_early"):
        monkeypatch.setattr(f"poptorch_emulator.device.compiler.{name}", lambda graph: None)
    torch.testing.assert_close(reusing, results(), rtol=0, atol=0)


def test_compiling_leaves_the_hosts_buffers_alone():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("counts", torch.zeros(SHAPE))

        def forward(self, inputs):
            return self.counts.add_(inputs).sum()

    model = Counter()
    executor = infer(model)
    assert [executor(torch.ones(SHAPE)).item() for _ in range(2)] == [256**2, 2 * 256**2]
    assert not model.counts.any()


def test_the_tracer_keeps_no_tensor_that_the_model_has_dropped():
    are_alive = []

    def function(inputs):
        hidden = inputs + 1
        reference, hidden = weakref.ref(hidden), hidden * 2
        are_alive.append(reference() is not None)
        return hidden

    assert infer(function)(torch.ones(2)).tolist() == [4, 4]
    assert are_alive == [False]


class Layer(nn.Linear):
    def forward(self, inputs):
        return total(super().forward(inputs))


@pytest.mark.parametrize("is_edited", [False, True])
def test_state_that_a_load_leaves_out_goes_back_to_the_last_read(is_edited):
    model, inputs = Layer(*SHAPE), torch.ones(1, 256)
    optimizer = poptorch.optim.AdamW(model.parameters())
    executor = train(model, optimizer=optimizer)
    executor(inputs)
    saved = optimizer.state_dict()
    expected = copy.deepcopy(saved["ipu_state"])
    executor(inputs)
    left_out = saved["ipu_state"].pop("Accl1___weight")
    if is_edited:  # the emulator has no other copy, and must not take the edit for the device's values
        left_out.zero_()
        expected["Accl1___weight"].fill_(torch.nan)
    optimizer.load_state_dict(saved)
    executor.setOptimizer(optimizer)
    optimizer.host_state_is_dirty = True
    torch.testing.assert_close(optimizer.state_dict()["ipu_state"], expected, rtol=0, atol=0, equal_nan=True)
