"""Other people's code, installed from its packages and unmodified, trains as it does on the CPU."""

import importlib
import random

import numpy as np
import pytest
import torch

from tests_pytorch.helpers.ipu import QUIET

from . import structured, text, tutorials, vision  # noqa: F401
from .programs import PROGRAMS


def run(program, accelerator):
    """How far the weights and buffers have moved, the logs, and the Trainer."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)

    def fit(module, training, validation=None, **flags):
        is_unified = any(base.__module__.startswith("lightning.") for base in type(module).__mro__)
        lightning = importlib.import_module("lightning.pytorch" if is_unified else "pytorch_lightning")
        trainer = lightning.Trainer(accelerator=accelerator, **{**QUIET, "max_epochs": 2, **flags})
        before, buffers = flat(module.parameters()), bytes_of_buffers(module)
        trainer.fit(module, training, validation)
        # A buffer that stays as it was may never have been initialized.
        changed = [name for name, each in bytes_of_buffers(module).items() if each != buffers.get(name)]
        moved = [flat(module.parameters()) - before, flat(map(module.get_buffer, changed))]
        return moved, {name: float(value) for name, value in trainer.callback_metrics.items()}, trainer

    return program.fit(fit)


def bytes_of_buffers(module):
    return {name: each.detach().numpy().tobytes() for name, each in module.named_buffers()}


def flat(tensors):
    return torch.cat([torch.zeros(1), *(each.detach().flatten().float().nan_to_num(0, 0, 0) for each in tensors)])


@pytest.mark.parametrize(
    "program", [pytest.param(each, id=each.id, marks=[pytest.mark.quick] * each.is_quick) for each in PROGRAMS]
)
def test_it_trains_as_on_the_cpu(program, record_property):
    (expected, expected_logs, _), (actual, logs, trainer) = (run(program, each) for each in ("cpu", "ipu"))
    stages = [compilation.stage.value for compilation in trainer.strategy.compilations]
    record_property("compiles", f"{stages.count('train')} + {stages.count('validate')}")
    assert expected[0].norm() > 0
    for found, wanted in zip(actual, expected):
        assert (found - wanted).norm() <= 2e-3 * wanted.norm()
    assert logs == pytest.approx(expected_logs, rel=2e-3, abs=1e-5)
