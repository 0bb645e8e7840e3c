import torch
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.strategies import SingleDeviceStrategy


class InPairs(SingleDeviceStrategy):
    batches_per_update = 2


def fit(**flags):
    torch.manual_seed(0)
    trainer = Trainer(accelerator="cpu", barebones=True, max_epochs=1, limit_train_batches=7, **flags)
    trainer.fit(BoringModel())
    return trainer


def test_a_strategy_accumulates_as_the_flag_would():
    expected, actual = fit(accumulate_grad_batches=2), fit(strategy=InPairs())
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict())
    assert actual.global_step == actual.estimated_stepping_batches == 4
    assert actual.accumulate_grad_batches == 1
