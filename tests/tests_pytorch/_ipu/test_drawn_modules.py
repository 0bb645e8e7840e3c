"""Modules that are drawn from many features at once leave what they leave on the CPU, and see what they see there."""

import pytest
import torch
from pytorch_lightning.strategies import IPUStrategy

from tests_pytorch.helpers.drawn_modules import draw, make_loader, make_module
from tests_pytorch.helpers.ipu import cpu_trainer, ipu_trainer, small_heap
from tests_pytorch.helpers.runif import RunIf

pytestmark = [RunIf(ipu=True), pytest.mark.filterwarnings("ignore::UserWarning:.*lightning")]
# A rate that changes after an early call, sums across a validation within a call, and a forecast that reads a buffer.
RARE_SEEDS = (359, 423, 578, 610, 761, 781, 853)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", sorted({*range(metafunc.config.getoption("--modules", 16)), *RARE_SEEDS}))


def outcome(recipe, make_trainer):
    flags = {
        "limit_val_batches": 5 if recipe.validates_every else 0,
        "val_check_interval": recipe.validates_every or 1.0,
    }
    module, trainer = make_module(recipe), make_trainer(max_epochs=1 if recipe.resumes else 2, **flags)
    loaders = make_loader(recipe, 0), make_loader(recipe, 1)
    trainer.fit(module, *loaders)
    if recipe.resumes:
        trainer.save_checkpoint("first.ckpt")
        trainer = make_trainer(max_epochs=2, **flags)
        trainer.fit(module, *loaders, ckpt_path="first.ckpt")
    return {
        "weights": dict(module.state_dict()),
        "seen": module.seen,
        "logs": dict(trainer.callback_metrics),
        "kept": [module.average, module.carried, module.total, module.calls, module.losses],
        "updates": trainer.global_step if recipe.iterations == 1 else None,
        "next random numbers": [torch.rand(()), torch.rand((), generator=module.generator)],
    }


def test_a_drawn_module_gives_the_cpus_result(seed):
    recipe = draw(seed)

    def on_cpu(**flags):
        return cpu_trainer(accumulate_grad_batches=recipe.accumulation * recipe.replicas, **flags)

    def on_ipu(**flags):
        strategy = IPUStrategy(device_iterations=recipe.iterations, max_compiles=64)
        return ipu_trainer(recipe.replicas, strategy=strategy, accumulate_grad_batches=recipe.accumulation, **flags)

    with small_heap():
        expected, actual = outcome(recipe, on_cpu), outcome(recipe, on_ipu)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4, msg=lambda text: f"{text}\n{recipe}")
