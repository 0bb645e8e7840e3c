import copy
import io
import json
import os
import pickle
import signal
from contextlib import suppress
from unittest.mock import Mock

import pytest
import torch
from pytorch_lightning.strategies import IPUStrategy
from pytorch_lightning.trainer.states import RunningStage
from torch import nn
from torch.utils.data import DataLoader

from tests_pytorch.helpers.ipu import (
    Hooks,
    Regressor,
    Slope,
    Validated,
    adam,
    assert_refused,
    assert_same_weights,
    compiles,
    cpu_trainer,
    ipu_trainer,
    loader,
)
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


def footprint(trainer, model):
    """All that a run might leave changed."""
    tensors = [*model.parameters(), *model.buffers()]
    return {
        "classes": [type(each) for each in (trainer, *model.modules(), *tensors)],
        "tensors": [(id(each), each.requires_grad) for each in tensors],
        "shadows": [name for owner in (model, *trainer.optimizers) for name in vars(owner) if name in SHADOWED],
        "loop": [name for name, value in vars(trainer.fit_loop.epoch_loop).items() if callable(value)],
        "hooks": [len(module._forward_pre_hooks) for module in model.modules()],
        "device": model.device,
        "flags": (trainer.accumulate_grad_batches, trainer.limit_train_batches),
        "engine": os.environ.get("POPLAR_ENGINE_OPTIONS"),
    }


SHADOWED = {"log", "log_dict", "zero_grad", "optimizer_zero_grad", "state_dict", "load_state_dict"}


class Failing(Validated):
    def __init__(self, ending, monkeypatch=None):
        super().__init__(adam)
        self.ending, self.monkeypatch, self.norm = ending, monkeypatch, nn.BatchNorm1d(2)

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 2 and isinstance(self.ending, type):
            raise self.ending

    def on_validation_start(self):
        if self.ending == "failed compile":
            self.monkeypatch.setattr("poptorch.PoplarExecutor.compile", Mock(side_effect=ZeroDivisionError))


@pytest.mark.parametrize("ending", ["the end", "failed compile", ZeroDivisionError, KeyboardInterrupt])
def test_every_way_out_leaves_things_as_they_were(ending, monkeypatch):
    model, expected = Failing(ending, monkeypatch), Failing("the end")
    flags = {"accumulate_grad_batches": 2, "limit_train_batches": 4 if isinstance(ending, str) else 8}
    trainer = ipu_trainer(strategy=IPUStrategy(autoreport=True), **flags)
    before, on_interrupt = footprint(trainer, model), signal.getsignal(signal.SIGINT)
    with suppress(ZeroDivisionError, SystemExit):
        trainer.fit(model, loader(), loader())
    signal.signal(signal.SIGINT, on_interrupt)  # Lightning ignores a second Ctrl-C

    assert trainer.interrupted == (ending != "the end")
    assert footprint(trainer, model) == before
    assert not any(executor.isAttachedToDevice() for executor in trainer.strategy.poptorch_models.values())
    cpu_trainer(accumulate_grad_batches=2, max_steps=2).fit(expected, loader(), loader())
    assert_same_weights(model, expected)

    model.ending = "the end"
    for each in (model, expected):
        cpu_trainer().fit(each, loader(), loader())
    assert_same_weights(model, expected, atol=1e-4)


def test_one_stage_holds_the_ipus_at_a_time():
    seen = set()

    def note(module, *_):
        executors = module.trainer.strategy.poptorch_models
        seen.add((module.trainer.state.stage, *(stage for stage in executors if executors[stage].isAttachedToDevice())))

    trainer = ipu_trainer(callbacks=Hooks(on_train_batch_end=note, on_validation_batch_end=note), max_epochs=2)
    trainer.fit(Validated(), loader(), loader())
    assert seen == {("train", "train"), ("validate", "validate")}


def test_a_cpu_trainer_inside_a_fit_notices_nothing():
    sizes = []

    def predict(module):
        sizes.extend(map(len, cpu_trainer().predict(Regressor(), loader(16, 8))))

    ipu_trainer(4, callbacks=Hooks(on_train_epoch_end=predict)).fit(Regressor(), loader())
    assert sizes == [8, 8]


def test_a_trainer_and_a_strategy_can_be_used_again():
    expected, actual, strategy = Validated(), Validated(), IPUStrategy()
    cpu_trainer(max_epochs=3).fit(expected, loader(32, 8), loader())
    trainer = ipu_trainer(2, strategy=strategy)
    trainer.fit(actual, loader(), loader())
    trainer.fit_loop.max_epochs = 2
    trainer.fit(actual, loader(), loader())
    ipu_trainer("auto", strategy=strategy).fit(actual, loader(), loader())
    assert_same_weights(actual, expected)
    assert trainer.test(actual, loader())[0] == pytest.approx(cpu_trainer().test(expected, loader())[0])


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_the_module_and_the_trainer_can_be_copied_after_a_fit():
    model, trainer, file, inputs = Regressor(), ipu_trainer(), io.BytesIO(), torch.ones(1, 4)
    trainer.fit(model, loader())
    torch.save(model, file)
    file.seek(0)
    copies = [copy.deepcopy(model), torch.load(file, weights_only=False), torch.jit.script(model.net)]
    for duplicate in (*copies, pickle.loads(pickle.dumps(trainer)).lightning_module):
        assert torch.equal(duplicate(inputs), model(inputs))


def test_weights_that_are_pickled_during_a_fit_are_current():
    copies = []
    hooks = Hooks(on_train_batch_end=lambda module, *_: copies.append(pickle.loads(pickle.dumps(module.weight))))
    ipu_trainer(callbacks=hooks).fit(Slope(), DataLoader(torch.ones(2)))
    assert [(type(each), each.item()) for each in copies] == [(nn.Parameter, -1), (nn.Parameter, -2)]


def test_autoreport_adds_to_the_engine_options(monkeypatch):
    seen = []
    hooks = Hooks(on_train_start=lambda _: seen.append(json.loads(os.environ["POPLAR_ENGINE_OPTIONS"])))
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", '{"debug.verify": "true"}')
    ipu_trainer(strategy=IPUStrategy(autoreport=True, autoreport_dir="out"), callbacks=hooks).fit(Regressor(), loader())
    assert seen == [{"debug.verify": "true", "autoReport.all": "true", "autoReport.directory": "out"}]
    assert os.environ["POPLAR_ENGINE_OPTIONS"] == '{"debug.verify": "true"}'
    assert os.path.isdir("out")
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", "[1")
    assert_refused(Regressor(), r"'\[1' is no JSON object", strategy=IPUStrategy(autoreport=True))


def test_compiling_ahead_of_time_touches_no_device(poptorch, caplog):
    model, strategy = Validated(), IPUStrategy(compile_only=True, executable_cache_dir="cache")
    trainer = ipu_trainer(2, strategy=strategy)
    with caplog.at_level("INFO"):
        trainer.fit(model, loader(), loader(10))
        trainer.test(model, loader())
    assert compiles(trainer) == ["train", "validate", "test"]
    assert "compiled `validation_step` in" in caplog.text
    options = strategy.poptorch_models[RunningStage.TESTING].options.toDict()
    assert options["cachePath"].startswith("cache/")
    assert options["connection_type"] == poptorch.ConnectionType.Never
    assert (trainer.global_step, model.training) == (0, True)
    assert_same_weights(model, Validated(), atol=0)
