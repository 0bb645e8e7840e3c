"""Large optimizer state shares its memory with PopTorch's. Edits of it must act as they do on the CPU."""

import copy

import pytest
import torch
from pytorch_lightning.strategies import IPUStrategy
from torch import nn

from tests_pytorch.helpers.ipu import Hooks, Regressor, cpu_trainer, ipu_trainer, loader
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


class Wide(Regressor):
    def __init__(self):
        super().__init__(lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9))
        self.net = nn.Sequential(nn.Linear(4, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 2))


def negate(optimizer, state):
    state["momentum_buffer"].data.neg_()


def replace_keeping_the_old(optimizer, state):
    old, state["momentum_buffer"] = state["momentum_buffer"], state["momentum_buffer"] * 3
    return old


def replace_keeping_a_view(optimizer, state):
    return replace_keeping_the_old(optimizer, state)[0]


def reload(optimizer, state):
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][2]["momentum_buffer"].mul_(-2)
    optimizer.load_state_dict(saved)
    return state["momentum_buffer"]


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.parametrize("edit", [negate, replace_keeping_the_old, replace_keeping_a_view, reload])
def test_an_edit_of_the_state_acts_as_on_the_cpu(edit, whole_step):
    def fit(make_trainer, **flags):
        model, kept = Wide(), []

        def hook(module, batch, batch_idx):
            (optimizer,) = module.trainer.optimizers
            if batch_idx in (2, 5):
                kept.append(edit(optimizer, optimizer.state[module.net[2].weight]))

        trainer = make_trainer(callbacks=Hooks(on_train_batch_start=hook), **flags)
        trainer.fit(model, loader())
        return model.state_dict(), trainer.optimizers[0].state_dict()["state"], kept

    actual = fit(ipu_trainer, strategy=IPUStrategy(whole_step=whole_step))
    torch.testing.assert_close(actual, fit(cpu_trainer), atol=1e-5, rtol=1e-4)
