"""The host's part of an update, without a Trainer."""

import copy

import pytest
import torch
from pytorch_lightning._ipu.update.host_state import HostState
from pytorch_lightning._ipu.update.loss_scale import LossScale
from pytorch_lightning._ipu.update.state import StateTranslator


def with_gradient(steps):
    weight = torch.ones(2, requires_grad=True)
    weight.grad, optimizer = torch.tensor([1.0, -2.0]), torch.optim.Adam([weight], lr=0.1)
    for _ in range(steps):
        optimizer.step()
    return weight, optimizer


@pytest.mark.parametrize("steps", [0, 2])
def test_a_step_is_taken_back_and_a_later_change_of_the_rate_stays(steps):
    _, optimizer = with_gradient(steps)
    expected, before = copy.deepcopy(optimizer.state_dict()["state"]), HostState(optimizer, lambda tensor: False)
    optimizer.step()
    before.note_end()
    optimizer.param_groups[0]["lr"] = 0.5
    before.restore()
    torch.testing.assert_close(optimizer.state_dict()["state"], expected)
    assert (optimizer.param_groups[0]["lr"], before.has_created) == (0.5, steps == 0)


def test_adams_state_has_poparts_names():
    weight, optimizer = with_gradient(1)
    translator = StateTranslator(optimizer, "Adam", {"w": weight}, 1.0)
    blank = {"Accl1___w": torch.zeros(2), "Accl2___w": torch.zeros(2), "Step___w": torch.zeros(1)}
    variables = translator.to_device(blank)
    torch.testing.assert_close(torch.cat(list(variables.values())), torch.tensor([0.1, -0.2, 0.001, 0.004, 1]))
    torch.testing.assert_close(translator.to_host(variables, lambda _: 1)[weight], optimizer.state[weight])


def test_the_loss_scale_halves_at_an_overflow_and_doubles_after_calm():
    scale = LossScale(None, "16-mixed")
    scale.value = 64.0
    scale.note_update(False)
    assert scale.value == 32
    for _ in range(2000):
        scale.note_update(True)
    assert scale.value == 64
