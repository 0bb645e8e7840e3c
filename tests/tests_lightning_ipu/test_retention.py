"""A Trainer's programs serve its later runs, and hold no IPU in between."""

import poptorch
import pytest
import torch
from torch import nn

from tests_pytorch.helpers.ipu import Validated, adam, assert_same_weights, compiles, cpu_trainer, ipu_trainer, loader

pytestmark = pytest.mark.ipu


@pytest.fixture(autouse=True)
def _one_ipu(monkeypatch):
    monkeypatch.setenv("POPTORCH_EMULATOR_IPUS", "1")


def test_each_stage_is_compiled_once_and_finds_the_current_weights():
    def runs(trainer):
        model, results = Validated(adam), []
        for _ in range(3):
            trainer.fit(model, loader(), loader())
            trainer.fit_loop.max_epochs += 1
            results += [trainer.validate(model, loader(), verbose=False), trainer.test(model, loader(), verbose=False)]
            with torch.no_grad():
                model.net[0].weight.mul_(0.5)
            results.append(trainer.predict(model, loader()))
            other = poptorch.inferenceModel(nn.Tanh())
            other(torch.ones(1))
            other.destroy()
        return results, trainer.optimizers[0].state_dict()["state"]

    cpu, ipu = cpu_trainer(), ipu_trainer()
    torch.testing.assert_close(runs(ipu), runs(cpu), atol=1e-5, rtol=1e-4)
    assert_same_weights(ipu.lightning_module, cpu.lightning_module)
    assert compiles(ipu) == ["train", "validate", "test", "predict"]


@pytest.mark.parametrize(
    "change",
    [
        lambda model, strategy: setattr(model.net, "1", nn.Sigmoid()),
        lambda model, strategy: setattr(model.net, "2", nn.Linear(8, 3)),
        lambda model, strategy: setattr(strategy, "device_iterations", 2),
        lambda model, strategy: Validated(),
    ],
    ids=["a layer", "a shape", "the options", "another module"],
)
def test_a_change_in_between_takes_a_compile(change):
    model, trainer = Validated(), ipu_trainer()
    trainer.predict(model, loader())
    model = change(model, trainer.strategy) or model
    torch.testing.assert_close(trainer.predict(model, loader()), cpu_trainer().predict(model, loader()))
    assert compiles(trainer) == ["predict", "predict"]
