"""The networks, data and Trainer flags that all contestants share. It must import under every peer."""

from typing import Any, Callable, Iterator, List, Sequence, Tuple

import poptorch
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.strategies import IPUStrategy
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

IMAGE, BATCH_SIZE, CLASSES = (3, 28, 28), 32, 10
VOCABULARY, TOKENS = 1000, 32


def perceptron(*sizes: int, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Module:
    layers = [layer for pair in zip(sizes, sizes[1:]) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


class PooledHead(nn.Linear):
    """Casts to its own type for the peers: PopTorch refuses float16 activations in a float32 linear layer."""

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images.mean((2, 3)).to(self.weight.dtype))


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> List[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False), nn.BatchNorm2d(outputs)]


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(
            *_convolution(inputs, outputs, 3, stride), nn.ReLU(inplace=True), *_convolution(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Identity() if stride == 1 else nn.Sequential(*_convolution(inputs, outputs, 1, stride))

    def forward(self, images: Tensor) -> Tensor:
        return F.relu(self.branch(images) + self.shortcut(images), inplace=True)


def resnet18() -> nn.Module:
    """62 parameters, of 46.8 MB in all."""
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    stem = [*_convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, padding=1)]
    return nn.Sequential(*stem, *map(_Residual, widths, widths[1:]), PooledHead(512, 1000))


class SmallTransformer(nn.Module):
    def __init__(self, width: int = 64, layers: int = 2) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.zeros(TOKENS, width))
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(layers))
        )
        self.head = nn.Linear(width, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.embedding(tokens) + self.positions).mean(1))


def adam(module: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(module.parameters(), lr=1e-3)


def poptorch_adam(module: nn.Module) -> torch.optim.Optimizer:
    return poptorch.optim.Adam(module.parameters(), lr=1e-3)


def adam_with_a_group_per_parameter(module: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam([{"params": [parameter]} for parameter in module.parameters()], lr=1e-3)


class Classifier(pl.LightningModule):
    """Logs nothing, because `self.log` in a step crashes the peers."""

    def __init__(self, network: nn.Module, make_optimizer: Callable[[nn.Module], Any] = adam) -> None:
        super().__init__()
        self.network, self.make_optimizer = network, make_optimizer

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def predict_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        return self.network(batch[0])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.make_optimizer(self)


class Gan(pl.LightningModule):
    def __init__(self, features: int, noise: int = 64) -> None:
        super().__init__()
        self.automatic_optimization, self.noise = False, noise
        self.generator = perceptron(noise, 256, features, activation=nn.LeakyReLU)
        self.critic = perceptron(features, 256, 1, activation=nn.LeakyReLU)

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        real, (for_generator, for_critic) = batch[0], self.optimizers()
        fake = self.generator(torch.randn(len(real), self.noise))
        self._update(for_critic, F.softplus(self.critic(fake.detach())).mean() + F.softplus(-self.critic(real)).mean())
        with for_generator.toggle_model():
            self._update(for_generator, F.softplus(-self.critic(fake)).mean())

    def _update(self, optimizer: Any, loss: Tensor) -> None:
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self) -> List[torch.optim.Optimizer]:
        return [adam(self.generator), adam(self.critic)]


class WithLoss(nn.Module):
    """What a PopTorch user without Lightning would write."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.network(inputs), labels)


def random_samples(count: int, shape: Sequence[int]) -> TensorDataset:
    """Centred, or many ReLUs die, and the time goes into Adam's moments as they decay through subnormal numbers."""
    return TensorDataset(torch.randn(count, *shape), torch.randint(CLASSES, (count,)))


def random_sentences(count: int) -> TensorDataset:
    return TensorDataset(torch.randint(VOCABULARY, (count, TOKENS)), torch.randint(CLASSES, (count,)))


class Cycled(Dataset):
    """A data set of any length that takes no more memory."""

    def __init__(self, samples: TensorDataset, length: int) -> None:
        self._inputs, self._labels = samples.tensors
        self._distinct, self._length = len(samples), length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Tuple[Tensor, Tensor]:
        index %= self._distinct
        return self._inputs[index], self._labels[index]


class ReadyMade:
    """A loader that costs nothing: one batch, again and again."""

    def __init__(self, samples: TensorDataset, steps: int) -> None:
        self._batch, self._steps = samples.tensors, steps

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Sequence[Tensor]]:
        return iter([self._batch] * self._steps)


def plain_trainer(**flags: Any) -> pl.Trainer:
    """One device and one epoch, with no logger, progress bar, summary or checkpoint."""
    off = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    return pl.Trainer(**{"devices": 1, "max_epochs": 1, **off, **flags})


def ipu_trainer(device_iterations: int = 1, **flags: Any) -> pl.Trainer:
    return plain_trainer(accelerator="ipu", strategy=IPUStrategy(device_iterations=device_iterations), **flags)
