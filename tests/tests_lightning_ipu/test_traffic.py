"""What crosses between host and device in a Trainer's run, as the emulator counts it."""

import poptorch
import pytest
import torch
from pytorch_lightning.callbacks import LearningRateMonitor
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.strategies import IPUStrategy

import poptorch_emulator
from tests_pytorch._ipu.test_checkpoints import Scheduled
from tests_pytorch._ipu.test_manual_optimization import Gan, manual, three_backward_calls
from tests_pytorch.helpers.ipu import (
    Hooks,
    Regressor,
    adam,
    assert_same_weights,
    cpu_trainer,
    fit_both,
    fit_with_replicas,
    ipu_trainer,
    loader,
    with_step,
)

pytestmark = pytest.mark.emulator


def test_no_weight_moves_between_the_first_step_and_the_last(tmp_path):
    moves = []
    hooks = Hooks(on_train_batch_end=lambda *_: moves.append((traffic.pulls, traffic.pushes, traffic.state_reads)))
    flags = {"logger": CSVLogger(tmp_path), "log_every_n_steps": 1, "enable_progress_bar": True}
    with poptorch_emulator.record() as traffic:
        ipu_trainer(callbacks=[hooks, LearningRateMonitor()], max_epochs=2, **flags).fit(Regressor(adam), loader())
    assert moves == [moves[0]] * 16
    assert (traffic.compiles, traffic.updates, traffic.pulls, traffic.pushes) == (1, 16, 1, 1)
    assert traffic.optimizer_pushes == 0


def test_an_epoch_with_validation_and_a_checkpoint(tmp_path):
    totals = []
    hooks = Hooks(on_train_epoch_start=lambda _: totals.append(torch.tensor([traffic.pushes, traffic.pulls])))
    flags = {"enable_checkpointing": True, "default_root_dir": tmp_path, "num_sanity_val_steps": 2}
    with poptorch_emulator.record() as traffic:
        ipu_trainer(callbacks=hooks, max_epochs=3, **flags).fit(Scheduled(adam), loader(), loader())
    assert (totals[2] - totals[1]).tolist() == [2, 1]
    assert traffic.compiles == 2


@pytest.mark.parametrize(("precision", "inputs", "targets"), [(32, 4, 4), (16, 2, 4), ("16-true", 2, 2)])
def test_float16_halves_the_input_stream(precision, inputs, targets):
    with poptorch_emulator.record() as traffic:
        ipu_trainer(precision=precision).fit(Regressor(), loader())
    assert traffic.input_bytes == 32 * (4 * inputs + 2 * targets)


def test_several_backward_calls_cost_one_reduction():
    with poptorch_emulator.record() as traffic:
        ipu_trainer(2).fit(manual(three_backward_calls)(), loader())
    assert traffic.reductions == traffic.updates == 4


def test_training_and_validation_share_a_small_machine(monkeypatch):
    monkeypatch.setenv("POPTORCH_EMULATOR_IPUS", "2")
    trainer = ipu_trainer(-1, max_epochs=2)
    trainer.fit(Scheduled(), loader(), loader(10))
    assert (trainer.num_devices, trainer.global_step) == (2, 8)


def test_views_that_are_not_used_or_no_longer_kept_move_no_weight():
    model, pulls = Regressor(), []
    model.register_buffer("positions", torch.arange(4).expand(1, 4))
    model.net[2].bias = torch.nn.Parameter(torch.zeros(9)[:2])
    kept = {"tensors": model.state_dict(), "array": model.net[0].bias.detach().numpy()}

    def note(module, outputs, batch, index):
        pulls.append(traffic.pulls)
        if index == 2:
            del kept["array"]

    with poptorch_emulator.record() as traffic:
        ipu_trainer(callbacks=Hooks(on_train_batch_end=note)).fit(model, loader())
    assert pulls == [1, 2, 3, 3, 3, 3, 3, 3]


@pytest.mark.parametrize("whole_step", [False, True], ids=["native", "whole step"])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_reading_the_loss_neither_copies_weights_nor_compiles_at_each_step(accumulation, whole_step):
    def step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.seen = [*getattr(self, "seen", []), loss.item(), float(f"{loss:.6f}"), *self(batch[0])[0].tolist()]
        return loss

    with poptorch_emulator.record() as traffic:
        strategy = IPUStrategy(whole_step=whole_step)
        cpu, ipu = fit_both(
            with_step(step), lambda: loader(128), accumulate_grad_batches=accumulation, ipu={"strategy": strategy}
        )
    assert ipu.lightning_module.seen == pytest.approx(cpu.lightning_module.seen, abs=1e-5)
    assert traffic.compiles == (accumulation if whole_step else 1)
    assert traffic.pulls <= 3


def test_replicas_reduce_once_for_each_update_and_the_weights_stay_on_the_device():
    with poptorch_emulator.record() as traffic:
        fit_with_replicas(lambda: Regressor(torch.optim.Adamax), 4, 1, lambda: loader(128), gradient_clip_val=0.1)
    assert (traffic.compiles, traffic.calls, traffic.reductions, traffic.pulls, traffic.pushes) == (1, 8, 8, 1, 1)


@pytest.mark.parametrize("iterations", [1, 2])
def test_a_gan_on_two_replicas_takes_one_call_and_one_reduction_for_each_optimizer(iterations):
    expected, actual = Gan(), Gan()
    cpu_trainer().fit(expected, loader(64, 8))
    with poptorch_emulator.record() as traffic:
        ipu_trainer(2, iterations).fit(actual, loader(64, 4))
    assert_same_weights(actual, expected, atol=1e-4)
    assert (traffic.compiles, traffic.calls, traffic.reductions) == (1, 8 // iterations, 16)
    assert (traffic.pulls, traffic.pushes, traffic.switches) == (1, 1, 0)


def test_an_optimizer_that_steps_now_and_then_switches_no_programs():
    with poptorch_emulator.record() as traffic:
        ipu_trainer().fit(Gan(critic_steps=3), loader(96))
    assert (traffic.compiles, traffic.calls, traffic.switches) == (2, 24, 1)


@pytest.mark.parametrize("whole_step", [False, True], ids=["native", "whole step"])
def test_a_device_that_computes_something_else_is_reported(monkeypatch, whole_step):
    call = poptorch.PoplarExecutor.__call__
    monkeypatch.setattr(poptorch.PoplarExecutor, "__call__", lambda *args: [each * 1.5 for each in call(*args)])
    with pytest.warns(UserWarning, match="For the first batch of `training_step`.*Please send us") as caught:
        ipu_trainer(strategy=IPUStrategy(whole_step=whole_step)).fit(Regressor(), loader())
    assert sum("first batch" in str(each.message) for each in caught) == 1
