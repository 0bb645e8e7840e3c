"""What crosses between host and device in a Trainer's run, as the emulator counts it."""

import pytest
import torch
from pytorch_lightning.callbacks import LearningRateMonitor
from pytorch_lightning.loggers import CSVLogger

import poptorch_emulator
from tests_pytorch._ipu.test_checkpoints import Scheduled
from tests_pytorch._ipu.test_manual_optimization import manual, three_backward_calls
from tests_pytorch.helpers.ipu import Hooks, Regressor, adam, ipu_trainer, loader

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


@pytest.mark.parametrize(("precision", "width"), [(32, 4), (16, 2), ("16-true", 2)])
def test_float16_halves_the_input_stream(precision, width):
    with poptorch_emulator.record() as traffic:
        ipu_trainer(precision=precision).fit(Regressor(), loader())
    assert traffic.input_bytes == 32 * 6 * width + 8 * 4  # six floats a sample, and each batch's index


def test_several_backward_calls_cost_one_reduction():
    with poptorch_emulator.record() as traffic:
        ipu_trainer(2).fit(manual(three_backward_calls)(), loader())
    assert traffic.reductions == traffic.updates == 4


def test_training_and_validation_share_a_small_machine(monkeypatch):
    monkeypatch.setenv("POPTORCH_EMULATOR_IPUS", "2")
    trainer = ipu_trainer(-1, max_epochs=2)
    trainer.fit(Scheduled(), loader(), loader(10))
    assert (trainer.num_devices, trainer.global_step) == (2, 8)


def test_an_unsupported_operator_is_traced_to_the_users_line():
    class Model(Regressor):
        def training_step(self, batch, batch_idx):
            return torch.nan_to_num(self.loss(batch))

    line = Model.training_step.__code__.co_firstlineno + 1
    with pytest.warns(poptorch_emulator.UnsupportedOperatorWarning, match=f"test_traffic.py:{line}: .*nan_to_num"):
        ipu_trainer().fit(Model(), loader())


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
