import torch
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils.data import DataLoader


class FirstOnly(SingleDeviceStrategy):
    def select_dataloaders(self, dataloaders, stage):
        self.stage = stage
        return dataloaders[0]

    def prepare_dataloader(self, dataloader, prepare):
        return prepare(DataLoader(dataloader.dataset, batch_size=3))


def test_a_strategy_chooses_and_prepares_the_loaders():
    trainer = Trainer(accelerator="cpu", strategy=FirstOnly(), barebones=True)
    predictions = trainer.predict(BoringModel(), [DataLoader(torch.ones(4, 32)), DataLoader(torch.ones(9, 32))])
    assert list(map(len, predictions)) == [3, 1]
    assert trainer.strategy.stage == "predict"
