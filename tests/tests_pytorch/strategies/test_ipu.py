"""The IPU strategy on `BoringModel`. Each test runs on a device, with a mock of PopTorch, or both."""

import sys
from unittest import mock

import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.demos.boring_classes import BoringModel
from pytorch_lightning.strategies import IPUStrategy
from pytorch_lightning.strategies.ipu import LightningIPUModule
from pytorch_lightning.trainer.states import RunningStage

from tests_pytorch.helpers.mock_poptorch import mock_poptorch
from tests_pytorch.helpers.runif import RunIf


@pytest.fixture(
    params=[
        pytest.param("device", marks=RunIf(ipu=True)),
        pytest.param("mock", marks=pytest.mark.filterwarnings("ignore:For the first batch")),
    ]
)
def poptorch(request, monkeypatch):
    if request.param == "mock":
        monkeypatch.setitem(sys.modules, "poptorch", mock_poptorch())
    return __import__("poptorch")


def make_trainer(tmp_path, **flags):
    limits = {f"limit_{stage}_batches": 4 for stage in ("train", "val", "test", "predict")}
    defaults = {"accelerator": "ipu", "devices": 1, "max_epochs": 1, "enable_progress_bar": False, "logger": False}
    return Trainer(default_root_dir=tmp_path, **{**limits, **defaults, **flags})


def seeded_model():
    torch.manual_seed(0)
    return BoringModel()


@pytest.mark.parametrize(("precision", "dtype"), [("32-true", torch.float), ("16-true", torch.half)])
def test_batch_to_device_casts_on_the_host(poptorch, tmp_path, precision, dtype):
    batch = {"signal": torch.ones(2), "labels": torch.ones(2, dtype=torch.long)}
    cast = make_trainer(tmp_path, precision=precision).strategy.batch_to_device(batch)
    assert (cast["signal"].dtype, cast["signal"].device.type, cast["labels"].dtype) == (dtype, "cpu", torch.long)


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_the_device_gets_float16(poptorch, tmp_path, monkeypatch, precision):
    trainer, sent = make_trainer(tmp_path, precision=precision, limit_val_batches=0), []

    class Model(BoringModel):
        def on_train_start(self):
            kind = type(trainer.strategy.poptorch_models[RunningStage.TRAINING])
            call = kind.__call__
            monkeypatch.setattr(kind, "__call__", lambda *args: sent.append(args[1].dtype) or call(*args))

    trainer.fit(Model())
    assert sent == [torch.half] * 4


def test_the_update_takes_no_zero_grad_and_no_backward_on_the_host(poptorch, tmp_path):
    model, trainer = BoringModel(), make_trainer(tmp_path, limit_val_batches=0)
    with mock.patch("torch.optim.SGD.zero_grad") as zero_grad, mock.patch("torch.Tensor.backward") as backward:
        trainer.fit(model)
    zero_grad.assert_not_called()
    backward.assert_not_called()
    assert (trainer.global_step, model.layer.weight.grad) == (4, None)


def test_the_shim_warns_and_calls_the_module():
    model, inputs = BoringModel(), torch.ones(1, 32)
    with pytest.deprecated_call(match="`LightningIPUModule` has been deprecated in v1.7.0"):
        wrapper = LightningIPUModule(model, 32)
    torch.testing.assert_close(wrapper(inputs), model(inputs))


def test_each_stage_gets_its_executor_and_options(poptorch, tmp_path):
    trainer = make_trainer(tmp_path, devices=2, accumulate_grad_batches=2, strategy=IPUStrategy(device_iterations=1))
    trainer.fit(BoringModel())
    options = {stage: executor.options for stage, executor in trainer.strategy.poptorch_models.items()}
    found = {stage: (each.replication_factor, each.Training.gradient_accumulation) for stage, each in options.items()}
    assert found == {RunningStage.TRAINING: (2, 2), RunningStage.VALIDATING: (2, 1)}
    assert trainer.global_step == 1


@RunIf(ipu=True)
@pytest.mark.parametrize("devices", [1, 2])
def test_a_fit_and_a_prediction_give_the_cpus_results(tmp_path, devices):
    def results(trainer):
        model = seeded_model()
        trainer.fit(model)
        return model.state_dict(), trainer.predict(model)

    expected = results(
        make_trainer(tmp_path, accelerator="cpu", accumulate_grad_batches=devices, enable_checkpointing=False)
    )
    torch.testing.assert_close(results(make_trainer(tmp_path, devices=devices, enable_checkpointing=False)), expected)


@RunIf(ipu=True)
def test_a_checkpoint_holds_the_trained_weights(tmp_path):
    model, trainer = seeded_model(), make_trainer(tmp_path)
    trainer.fit(model)
    loaded = BoringModel.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    assert not torch.equal(loaded.layer.weight, seeded_model().layer.weight)
