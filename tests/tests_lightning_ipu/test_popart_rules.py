"""What PopART needs of the strategy: its cache, PopRun, the IPUs that it reserves, and graphs that cost little."""

import importlib
import math
import os
import threading

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning._ipu.base import tuning
from pytorch_lightning._ipu.device import instances
from pytorch_lightning.strategies import IPUStrategy
from pytorch_lightning.trainer.states import RunningStage
from torch import nn

import poptorch_emulator
from lightning_ipu.nn import SerializedLinear, pipeline
from poptorch_emulator.device import checks
from tests_pytorch.helpers.ipu import (
    Hooks,
    Regressor,
    Validated,
    adam,
    assert_refused,
    fit_both,
    ipu_trainer,
    loader,
    with_step,
)
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


@pytest.fixture
def poptorch():
    return importlib.import_module("poptorch")


def cached_by(way, folder, poptorch, monkeypatch):
    if way == "variable":
        monkeypatch.setenv("POPTORCH_CACHE_DIR", folder)
    options = poptorch.Options().enableExecutableCaching(folder) if way == "options" else None
    return IPUStrategy(training_opts=options, executable_cache_dir=folder if way == "argument" else None)


@pytest.mark.parametrize("way", ["argument", "options", "variable"])
def test_an_edited_coefficient_is_not_served_from_the_cache(way, poptorch, tmp_path, monkeypatch):
    steps = [
        lambda self, batch, _: self.loss(batch) + 0.5 * self.net[0].weight.square().sum(),
        lambda self, batch, _: self.loss(batch) + 0.25 * self.net[0].weight.square().sum(),
    ]
    for step in steps:
        fit_both(with_step(step), ipu={"strategy": cached_by(way, str(tmp_path / "cache"), poptorch, monkeypatch)})
    assert len(list((tmp_path / "cache").iterdir())) == 2


@pytest.mark.emulator
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_run_finds_what_was_compiled_ahead_of_time(precision, tmp_path):
    def fit(**flags):
        strategy = IPUStrategy(executable_cache_dir=tmp_path / "cache", **flags)
        ipu_trainer(2, strategy=strategy, precision=precision).fit(Validated(adam), loader(), loader(8))

    fit(compile_only=True)
    with poptorch_emulator.record() as traffic:
        fit()
    assert traffic.cache_hits == traffic.compiles == 2


class Pipelined(Regressor):
    def __init__(self, first=lambda: nn.Linear(4, 8), counts=(1, 2)):
        super().__init__()
        self.net[0] = first()
        pipeline(self.net, list(counts))


def test_compiling_ahead_for_three_ipus_says_that_it_is_in_vain(tmp_path):
    strategy = IPUStrategy(executable_cache_dir=tmp_path / "cache", compile_only=True)
    with pytest.warns(UserWarning, match="a run reserves 4.*over 4 IPUs"):
        ipu_trainer(strategy=strategy, accumulate_grad_batches=5).fit(Pipelined(counts=(1, 1, 1)), loader())


def test_three_replicas_are_refused():
    assert_refused(Regressor(), "3 replicas cannot share 4.*`devices=2` or `devices=4`", devices=3)


@pytest.mark.emulator
def test_under_poprun_an_instance_evaluates_alone(monkeypatch):
    expected = ipu_trainer().validate(Validated(), loader(), verbose=False)
    monkeypatch.setenv("POPDIST_NUM_TOTAL_REPLICAS", "2")
    monkeypatch.setattr("popdist._is_initialized", False)
    instances.started_popdist.cache_clear()
    assert ipu_trainer().validate(Validated(), loader(), verbose=False) == expected


def test_another_thread_makes_its_tensors_on_the_cpu_during_a_compile(poptorch):
    made = []

    def in_another_thread():
        thread = threading.Thread(target=lambda: made.append(torch.zeros(1).device.type))
        thread.start()
        thread.join()

    stock, handle = torch.zeros, poptorch.registerPreCompileHook(in_another_thread)
    try:
        ipu_trainer().fit(Regressor(), loader())
    finally:
        handle.remove()
    assert made == ["cpu"]
    assert torch.zeros is stock


@pytest.mark.emulator
def test_large_weights_go_into_a_file_of_their_own(monkeypatch):
    monkeypatch.setattr(checks, "_LARGEST_MESSAGE", 200)
    monkeypatch.setattr(tuning, "MOST_WEIGHT_BYTES", 150)
    fit_both(Validated, val=loader)


class OwnSerialization(nn.Linear):
    def forward(self, inputs):
        import poptorch

        mode = poptorch.MatMulSerializationMode.OutputChannels
        return poptorch.serializedMatMul(inputs, self.weight.t(), mode, 2) + self.bias


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("16-mixed", 5e-3)])
@pytest.mark.parametrize("layer", [lambda: SerializedLinear(4, 8, factor=2), lambda: OwnSerialization(4, 8)])
def test_a_serialized_weight_keeps_its_moments(layer, precision, tolerance):
    def make_model():
        model = Regressor(adam)
        model.net[0] = layer()
        return model

    trainers = fit_both(make_model, ipu={"precision": precision}, atol=tolerance)
    states = (each.optimizers[0].state_dict()["state"] for each in trainers)
    torch.testing.assert_close(*states, atol=tolerance, rtol=0)


def test_a_pipeline_keeps_the_buffers_that_its_backward_pass_needs():
    fit_both(lambda: Pipelined(lambda: nn.utils.spectral_norm(nn.Linear(4, 8))), accumulate_grad_batches=4)


# Options, and the hold on the IPUs


def options_of(trainer, stage=RunningStage.TRAINING):
    return trainer.strategy.poptorch_models[stage].options


def test_options_that_change_no_number_are_set_unless_the_user_has(poptorch):
    own = poptorch.Options().replicationFactor(2).setAvailableMemoryProportion({"IPU0": 0.5})
    own._Popart.set("outlineThreshold", 3.0).setEngineOptions({"opt.useAutoloader": "true"})
    trainers = ipu_trainer(strategy=IPUStrategy(training_opts=own)), ipu_trainer(strategy=IPUStrategy(whole_step=True))
    for trainer in trainers:
        trainer.fit(Regressor(), loader())
    native, whole = map(options_of, trainers)
    assert (native.available_memory_proportion[0], whole.available_memory_proportion[0]) == (0.5, 0.2)
    native, whole = native._Popart.options, whole._Popart.options
    assert (native["outlineThreshold"], whole["outlineThreshold"]) == (3, 10)
    assert (native["decomposeGradSum"], whole["delayVarUpdates"]) == (True, False)
    assert native["engineOptions"] == {"opt.useAutoloader": "true", "target.syncReplicasIndependently": "true"}
    assert "decomposeGradSum" not in own._Popart.options


@pytest.mark.emulator
def test_a_fit_waits_for_ipus_that_another_job_has_taken(poptorch, monkeypatch):
    monkeypatch.setenv("POPTORCH_EMULATOR_IPUS", "1")
    rival, attach, timers = poptorch.inferenceModel(nn.Tanh()), poptorch.PoplarExecutor.attachToDevice, []
    rival.compile(torch.ones(1))
    rival.detachFromDevice()

    def after_the_rival(executor):
        attach(rival)
        timers.append(threading.Timer(0.05, rival.detachFromDevice))
        timers[-1].start()
        attach(executor)

    monkeypatch.setattr(poptorch.PoplarExecutor, "attachToDevice", after_the_rival)
    fit_both(Validated, val=loader, max_epochs=2)
    assert timers
    assert "POPTORCH_WAIT_FOR_IPU" not in os.environ


@pytest.mark.parametrize("whole_step", [False, True])
def test_validation_on_spare_ipus_costs_no_reload(whole_step, poptorch, monkeypatch):
    attach, attached, losses = poptorch.PoplarExecutor.attachToDevice, [], []
    monkeypatch.setattr(poptorch.PoplarExecutor, "attachToDevice", lambda each: attached.append(1) or attach(each))

    def after_validation(module):
        losses.append(module.trainer.callback_metrics["val_loss"])
        if module.current_epoch == 2:
            module.net[0].bias.data.zero_()

    own = {"training_opts": poptorch.Options().useIpuId(0), "inference_opts": poptorch.Options().useIpuId(1)}
    flags = {"strategy": IPUStrategy(whole_step=whole_step, **own)}
    hooks = lambda: [Hooks(on_validation_end=after_validation)]
    fit_both(lambda: Validated(adam), val=loader, max_epochs=5, ipu=flags, callbacks=hooks)
    torch.testing.assert_close(losses[5:], losses[:5])
    assert len(attached) == 1  # after the validation's compile


# Graphs


class Attending(nn.Module):
    def forward(self, hidden):
        scores = (hidden[:, :1] * hidden[:, :1].t()).repeat(64, 64) / math.sqrt(hidden.shape[1])
        is_later = torch.ones(256, dtype=torch.bool).cumsum(0) > 128
        return hidden * scores.masked_fill(is_later, -math.inf).softmax(-1)[:4, :1]


@pytest.mark.emulator
def test_a_graph_has_no_dense_constant_no_wide_copy_and_fused_operators():
    model = Regressor()
    model.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU6(), Attending(), nn.Linear(8, 2))
    with poptorch_emulator.record_programs() as programs:
        ipu_trainer(precision="16-true", accumulate_grad_batches=2).fit(model, loader(12))
    operators, constant_bytes, widened_bytes = programs[0]
    assert (operators["native_batch_norm"], operators["hardtanh"], operators["where"]) == (1, 1, 1)
    assert constant_bytes < 1000
    assert widened_bytes < 1000


def test_a_clipped_activation_has_torchs_gradient_at_its_ends():
    step = lambda self, batch, _: F.hardtanh(self.net[0].bias - self.net[0].bias.detach() + torch.arange(8), 1, 6).sum()
    fit_both(with_step(step))
    fit_both(with_step(step), ipu={"strategy": IPUStrategy(whole_step=True)})
