"""Trains a small CNN on scikit-learn's handwritten digits, on 4 replicas in float16.

Without IPUs: POPTORCH_EMULATOR=1 python examples/digits.py
"""

import argparse

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy


class DigitClassifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(0.2),
            nn.Linear(32 * 4 * 4, 10),
        )
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = F.cross_entropy(self.net(images), labels)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.accuracy.update(self.net(images), labels)
        self.log("accuracy", self.accuracy, prog_bar=True)

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--out", default=".", help="where `lightning_logs` goes")
    arguments = parser.parse_args()

    pl.seed_everything(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    train, validation, test = random_split(TensorDataset(images, torch.tensor(digits.target)), [1280, 217, 300])

    checkpoint = ModelCheckpoint(monitor="accuracy", mode="max")
    trainer = pl.Trainer(
        accelerator="ipu",
        devices=4,
        precision=16,
        max_epochs=arguments.epochs,
        callbacks=[checkpoint],
        default_root_dir=arguments.out,
        log_every_n_steps=10,
    )
    model = DigitClassifier()
    trainer.fit(model, DataLoader(train, batch_size=8, shuffle=True), DataLoader(validation, batch_size=16))
    (metrics,) = trainer.test(model, DataLoader(test, batch_size=16), ckpt_path="best", verbose=False)
    print(f"Checkpoint: {checkpoint.best_model_path}")
    print(f"Held-out accuracy: {metrics['accuracy']:.1%}")


if __name__ == "__main__":
    main()
