"""Workloads for the simulated pod. The networks have their real depth and input size, and next to no width.

So they take the host as much Python as the real ones, and the emulator little time for its one call.
"""

import random
from functools import partial
from typing import Any, Callable, List, NamedTuple, Sequence, Tuple

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import torchmetrics
from torch import Tensor, nn

CLASSES = 4


class Workload(NamedTuple):
    """The paces are Graphcore's published training results for a Bow Pod16, as one process sees them."""

    name: str
    network: Callable[[], nn.Module]
    samples: Callable[[int], Tuple[Tensor, ...]]  #: so many rows of each input, the labels last
    micro_batch: int
    samples_per_second: float
    workers: int  #: none for ready-made batches, which one worker could not make as fast

    @property
    def pace(self) -> float:
        """The pod's seconds for one micro-batch."""
        return self.micro_batch / self.samples_per_second


class Encoder(nn.Module):
    def __init__(self, layers: int = 12, width: int = 4) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(100, width), nn.Embedding(128, width)
        self.layers = nn.ModuleList(_EncoderLayer(width) for _ in range(layers))
        self.head = nn.Linear(width, CLASSES)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        hidden = self.words(tokens) + self.places(torch.arange(tokens.shape[1]))
        bias = (1.0 - mask[:, None, :].to(hidden.dtype)) * -1e4
        for layer in self.layers:
            hidden = layer(hidden, bias)
        return self.head(hidden[:, 0])


class _EncoderLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.mix, self.up, self.down = (nn.Linear(width, width) for _ in range(6))
        self.first_norm, self.second_norm, self.dropout = nn.LayerNorm(width), nn.LayerNorm(width), nn.Dropout(0.1)

    def forward(self, hidden: Tensor, bias: Tensor) -> Tensor:
        scores = self.query(hidden) @ self.key(hidden).transpose(1, 2) * 0.5 + bias
        attended = self.dropout(scores.softmax(-1)) @ self.value(hidden)
        hidden = self.first_norm(hidden + self.dropout(self.mix(attended)))
        return self.second_norm(hidden + self.dropout(self.down(F.gelu(self.up(hidden)))))


def sentences(rows: int) -> Tuple[Tensor, ...]:
    mask = (torch.arange(128) < torch.randint(8, 128, (rows, 1))).long()
    return torch.randint(1, 100, (rows, 128)) * mask, mask, torch.randint(CLASSES, (rows,))


class _Block(nn.Sequential):
    def __init__(self) -> None:
        sizes = (1, 3, 1)
        parts = [(nn.Conv2d(2, 2, size, padding=size // 2, bias=False), nn.BatchNorm2d(2), nn.ReLU()) for size in sizes]
        super().__init__(*[layer for part in parts for layer in part][:-1])

    def forward(self, features: Tensor) -> Tensor:
        return F.relu(features + super().forward(features))


class ResidualNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 2, 1, stride=32, bias=False), nn.Linear(2, CLASSES)
        self.blocks = nn.Sequential(*(_Block() for _ in range(16)))

    def forward(self, images: Tensor) -> Tensor:
        normalized = images.to(self.stem.weight.dtype).div(255).sub(0.45).div(0.225)
        return self.head(self.blocks(self.stem(normalized)).mean((2, 3)))


def photographs(rows: int) -> Tuple[Tensor, ...]:
    return torch.randint(256, (rows, 3, 224, 224), dtype=torch.uint8), torch.randint(CLASSES, (rows,))


BERT = Workload("BERT-base", Encoder, sentences, 32, 15_911, workers=1)
RESNET = Workload("ResNet-50", ResidualNetwork, photographs, 18, 37_061 / 4, workers=0)


def optimizer_and_schedule(module: nn.Module, kind: Any = torch.optim.AdamW) -> Tuple[Any, Any]:
    optimizer = kind(module.parameters(), 1e-4)
    return optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=100)


class Silent(pl.LightningModule):
    """It logs nothing, since that would crash Lightning 2.0.6."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self.network(*batch[:-1]).float(), batch[-1])

    def configure_optimizers(self) -> Any:
        optimizer, schedule = optimizer_and_schedule(self)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Usual(Silent):
    """It logs its loss and an accuracy."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        self.accuracy = torchmetrics.classification.MulticlassAccuracy(CLASSES, average="micro")

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        logits = self.network(*batch[:-1])
        loss = F.cross_entropy(logits, batch[-1])
        self.accuracy(logits, batch[-1])
        self.log("loss", loss, prog_bar=True)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        return loss

    validation_step = training_step

    def predict_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        return self.network(*batch[:-1]).argmax(1)


class Restless(Usual):
    """Its step counts and draws, so that only its model can be skipped, and a hook reads each loss."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        self.samples, self.draws = 0, 0.0
        self.losses: List[float] = []

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        self.samples += len(batch[-1])
        self.draws += random.random()
        return super().training_step(batch, batch_idx)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.losses.append(outputs["loss"].item())


class BeyondPopART(Usual):
    """PopART has no AMSGrad, so it trains as a whole step."""

    def configure_optimizers(self) -> Any:
        optimizer, schedule = optimizer_and_schedule(self, partial(torch.optim.AdamW, amsgrad=True))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class ByHand(nn.Module):
    """What a PopTorch user without Lightning would wrap."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *batch: Tensor) -> Tuple[Tensor, Tensor]:
        logits = self.network(*batch[:-1])
        return logits.argmax(1), F.cross_entropy(logits.float(), batch[-1])
