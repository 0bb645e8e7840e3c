"""How the Trainer chooses the strategy, and what crosses to the device. These tests need no PopTorch."""

import sys

import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.accelerators import CPUAccelerator, IPUAccelerator
from pytorch_lightning.plugins import IPUPrecision, Precision
from pytorch_lightning.strategies import IPUStrategy
from pytorch_lightning.trainer.states import RunningStage
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch.utils.data import DataLoader

from tests_pytorch.helpers.ipu import QUIET, Hooks, Regressor, Slope, ipu_trainer, loader
from tests_pytorch.helpers.mock_poptorch import mock_poptorch

pytestmark = pytest.mark.filterwarnings("ignore:For the first batch")  # the mock's results are zeros


@pytest.fixture(autouse=True)
def poptorch(monkeypatch):
    module = mock_poptorch()
    monkeypatch.setitem(sys.modules, "poptorch", module)
    return module


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"accelerator": "ipu"},
        lambda: {"accelerator": IPUAccelerator()},
        lambda: {"accelerator": "auto"},
        lambda: {"strategy": "ipu"},
        lambda: {"strategy": "ipu_strategy", "accelerator": "ipu"},
        lambda: {"strategy": IPUStrategy()},
        lambda: {"strategy": IPUStrategy(accelerator=IPUAccelerator()), "accelerator": "ipu"},
        lambda: {"strategy": IPUStrategy(precision_plugin=IPUPrecision(16))},
        lambda: {"strategy": IPUStrategy(parallel_devices=[0])},
        lambda: {"plugins": IPUPrecision(16)},
    ],
)
def test_any_way_to_ask_gives_all_three_parts(arguments):
    trainer = Trainer(precision="16-mixed", **arguments(), **QUIET)
    assert isinstance(trainer.accelerator, IPUAccelerator)
    assert isinstance(trainer.strategy, IPUStrategy)
    assert isinstance(trainer.precision_plugin, IPUPrecision)
    assert (trainer.precision, trainer.num_devices, trainer.world_size) == ("16-mixed", 1, 1)
    assert (trainer.local_rank, trainer.node_rank, trainer.is_global_zero) == (0, 0, True)


@pytest.mark.parametrize(
    ("arguments", "error", "match"),
    [
        ({"accelerator": "ipu", "strategy": "fsdp"}, ValueError, "`strategy='fsdp'` cannot run on IPUs"),
        ({"accelerator": "cpu", "strategy": "ipu"}, ValueError, "need `accelerator='ipu'`, not 'cpu'"),
        ({"accelerator": "ipu", "precision": "bf16-mixed"}, ValueError, "precision='bf16-mixed'.* is not supported"),
        ({"accelerator": "ipu", "precision": 64}, ValueError, "precision=64.* is not supported"),
        ({"accelerator": "ipu", "plugins": Precision()}, TypeError, "needs an `IPUPrecision` plugin"),
        ({"precision": 32, "plugins": [IPUPrecision(16)]}, ValueError, "Choose one"),
    ],
)
def test_parts_that_do_not_belong_together_are_refused(arguments, error, match):
    with pytest.raises(error, match=match):
        Trainer(**arguments, **QUIET)


@pytest.mark.parametrize("module", [None, mock_poptorch(ipus=0)])
def test_without_an_ipu_both_remedies_are_named(monkeypatch, module):
    monkeypatch.setitem(sys.modules, "poptorch", module)
    with pytest.raises(MisconfigurationException, match="No IPU is available.*Poplar SDK.*POPTORCH_EMULATOR=1"):
        Trainer(accelerator="ipu", **QUIET)
    assert not isinstance(Trainer(**QUIET).accelerator, IPUAccelerator)


def test_compiling_ahead_needs_no_ipu(monkeypatch):
    monkeypatch.setitem(sys.modules, "poptorch", mock_poptorch(ipus=0))
    assert Trainer(strategy=IPUStrategy(compile_only=True), devices=4, **QUIET).num_devices == 4


def test_a_cpu_trainer_is_left_alone():
    assert isinstance(Trainer(accelerator="cpu", **QUIET).accelerator, CPUAccelerator)


@pytest.mark.parametrize("arguments", [{"device_iterations": 0}, {"device_iterations": 2.0}, {"max_compiles": -1}])
def test_counts_must_be_positive_integers(arguments):
    with pytest.raises(ValueError, match="Use a positive integer"):
        IPUStrategy(**arguments)


def test_a_step_needs_a_run():
    with pytest.raises(RuntimeError, match="only inside `fit`"):
        IPUStrategy().validation_step(torch.ones(1))


@pytest.mark.parametrize(("iterations", "calls"), [(1, [1, 1, 1, 1]), (2, [0, 1, 0, 1])])
def test_optimizer_step_is_where_the_device_is_called(poptorch, iterations, calls):
    seen = []

    class Counting(IPUStrategy):
        def optimizer_step(self, *args, **kwargs):
            before = poptorch.calls.count("training.run")
            result = super().optimizer_step(*args, **kwargs)
            seen.append(poptorch.calls.count("training.run") - before)
            return result

    ipu_trainer(2, strategy=Counting(device_iterations=iterations)).fit(Regressor(), loader())
    assert seen == calls


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda weight: (weight.device, weight.shape), []),
        (lambda weight: weight.sum(), ["copyWeightsToHost"]),
        (lambda weight: weight.data.add_(1), ["copyWeightsToHost", "copyWeightsToDevice"]),
    ],
)
def test_weights_move_only_as_far_as_they_are_used(poptorch, use, expected):
    hooks = Hooks(on_train_batch_start=lambda module, batch, index: index and use(module.weight))
    ipu_trainer(callbacks=hooks).fit(Slope(), DataLoader(torch.ones(2)))
    assert poptorch.calls[2:-2] == [f"training.{name}" for name in ("run", *expected, "run")]


def test_only_changed_hyperparameters_are_sent(poptorch):
    def lower_rate(module, batch, index):
        module.trainer.optimizers[0].param_groups[0]["lr"] = 1.0 if index < 2 else 0.5

    trainer = ipu_trainer(callbacks=Hooks(on_train_batch_start=lower_rate))
    trainer.fit(Slope(), DataLoader(torch.ones(4)))
    assert poptorch.calls[1:-2] == [f"training.{name}" for name in ("setOptimizer", "run", "run") * 2]
    assert trainer.strategy.poptorch_models[RunningStage.TRAINING].optimizer.param_groups[0]["lr"] == 0.5


def test_the_executor_gets_the_options_and_a_float16_batch():
    trainer = ipu_trainer(4, 3, accumulate_grad_batches=2, precision="16-mixed")
    trainer.fit(Regressor(), loader(120, 5))
    executor = trainer.strategy.poptorch_models[RunningStage.TRAINING]
    options = executor.options
    assert (options.replication_factor, options.device_iterations, options.Training.gradient_accumulation) == (4, 3, 2)
    ((inputs, targets, *_),) = executor.inputs
    assert (inputs.shape, inputs.dtype, targets.dtype) == ((120, 4), torch.half, torch.float)
    assert trainer.strategy.inference_opts.Training.gradient_accumulation == 1


def test_a_subclass_with_the_old_strategies_step_is_told_what_to_override():
    class Old(IPUStrategy):
        def _step(self, stage, *args):
            raise AssertionError

    with pytest.raises(MisconfigurationException, match="`Old._step` would never be called.*Override `training_step`"):
        ipu_trainer(strategy=Old()).fit(Regressor(), loader())
