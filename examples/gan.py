"""A GAN on scikit-learn's 8x8 digits, trained on two devices with one gradient reduction per optimizer step.

python examples/gan.py                 # trains, then draws some digits
python examples/gan.py --max-steps 20  # a quick check
POPTORCH_EMULATOR=1 python examples/gan.py --accelerator ipu
"""

import argparse
from typing import List, Optional

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.strategies.ddp_step_sync import StepSyncDDPStrategy
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

NOISE, WIDTH, PIXELS = 16, 128, 64
SHADES = " .:+#@"


def perceptron(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, WIDTH),
        nn.LeakyReLU(0.2),
        nn.Linear(WIDTH, WIDTH),
        nn.LeakyReLU(0.2),
        nn.Linear(WIDTH, outputs),
    )


class Gan(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(perceptron(NOISE, PIXELS), nn.Sigmoid())
        self.discriminator = perceptron(PIXELS, 1)

    def configure_optimizers(self) -> List[torch.optim.Optimizer]:
        networks = (self.generator, self.discriminator)
        return [torch.optim.Adam(network.parameters(), lr=1e-3, betas=(0.5, 0.99)) for network in networks]

    def on_train_start(self) -> None:
        # With the same noise, every process would make the same fakes.
        torch.manual_seed(torch.initial_seed() + self.global_rank)

    def forward(self, count: int) -> Tensor:
        return self.generator(torch.randn(count, NOISE, device=self.device))

    def training_step(self, batch: List[Tensor], batch_idx: int) -> None:
        generator_optimizer, discriminator_optimizer = self.optimizers()
        real = batch[0].requires_grad_()
        fake = self(len(real))

        # Three backward calls, and no gradient crosses between the devices until the step.
        discriminator_optimizer.zero_grad()
        self.manual_backward(F.softplus(-self.discriminator(real)).mean())
        self.manual_backward(F.softplus(self.discriminator(fake.detach())).mean())
        (slope,) = torch.autograd.grad(self.discriminator(real).sum(), real, create_graph=True)
        self.manual_backward(0.1 * slope.square().sum(dim=1).mean())
        discriminator_optimizer.step()

        generator_optimizer.zero_grad()
        self.manual_backward(F.softplus(-self.discriminator(fake)).mean())
        generator_optimizer.step()


@torch.no_grad()
def distance_from(digits: Tensor, model: Gan) -> float:
    """The mean distance from a real digit to the nearest fake. Blurred fakes and too few kinds both raise it."""
    return torch.cdist(digits, model(len(digits))).amin(dim=1).mean().item()


def draw(images: Tensor) -> str:
    levels = (images.reshape(-1, 8, 8) * (len(SHADES) - 1)).round().long().transpose(0, 1).tolist()
    return "\n".join("  ".join("".join(SHADES[level] for level in row) for row in rows) for rows in levels)


def main(argv: Optional[List[str]] = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--max-steps", type=int, default=3000, help="optimizer steps; a batch makes two")
    parser.add_argument("--devices", type=int, default=2, help="processes, or IPUs")
    parser.add_argument("--accelerator", default="cpu", choices=["cpu", "cuda", "ipu"])
    args = parser.parse_args(argv)

    pl.seed_everything(0)
    digits = torch.tensor(load_digits().data / 16, dtype=torch.float32)
    model = Gan()
    before = distance_from(digits, model)
    trainer = pl.Trainer(
        accelerator=args.accelerator,
        devices=args.devices,
        strategy="auto" if args.accelerator == "ipu" else StepSyncDDPStrategy(),
        max_steps=args.max_steps,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(TensorDataset(digits), batch_size=32, shuffle=True))

    if trainer.is_global_zero:
        print(draw(model(10)))
        print(f"Distance from a real digit to the nearest fake: {before:.2f} -> {distance_from(digits, model):.2f}")


if __name__ == "__main__":
    main()
