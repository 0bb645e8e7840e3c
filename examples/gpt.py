"""Trains a small character-level GPT on English text: pipelined over 2 IPUs, on 2 replicas, in float16.

Without IPUs: POPTORCH_EMULATOR=1 python examples/gpt.py
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins import IPUPrecision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ipu.nn import pipeline, serialized_cross_entropy

CONTEXT, WIDTH, HEADS, LAYERS = 32, 96, 4, 2
BATCH_SIZE, ACCUMULATION, REPLICAS = 5, 5, 2
VALIDATION_WINDOWS = 256


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.projection = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.register_buffer("mask", torch.full((CONTEXT, CONTEXT), -1e4).triu(1), persistent=False)

    def forward(self, hidden):
        batch, length, _ = hidden.shape
        heads = self.qkv(self.attention_norm(hidden)).view(batch, length, 3, HEADS, -1)
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        scores = query @ key.transpose(2, 3) / math.sqrt(WIDTH // HEADS) + self.mask[:length, :length]
        hidden = hidden + self.projection((scores.softmax(-1) @ value).transpose(1, 2).reshape(hidden.shape))
        return hidden + self.mlp(self.mlp_norm(hidden))


class GPT(pl.LightningModule):
    def __init__(self, vocabulary, total_steps):
        super().__init__()
        self.save_hyperparameters()
        self.embedding = nn.Embedding(vocabulary, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.05)
        self.positions = nn.Parameter(0.05 * torch.randn(CONTEXT, WIDTH))
        self.blocks = pipeline(nn.Sequential(*(Block() for _ in range(LAYERS))), ipus=2, recompute=True)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens):
        return self.norm(self.blocks(self.embedding(tokens) + self.positions[: tokens.shape[1]]))

    def loss(self, batch):
        (windows,) = batch
        # The embedding doubles as the output projection, which therefore runs in a last stage on its IPU.
        return serialized_cross_entropy(self(windows[:, :-1]), self.embedding.weight, windows[:, 1:], chunk_size=128)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def on_train_start(self):
        self.first_step = self.global_step

    def on_validation_end(self):
        if self.global_step > self.first_step:  # on resuming, Lightning 2.3 validates one batch once more
            perplexity = self.trainer.callback_metrics["val_loss"].exp()
            print(f"\nStep {self.global_step}: validation perplexity {perplexity:.2f}")

    def configure_optimizers(self):
        total = self.hparams.total_steps
        optimizer = torch.optim.AdamW(self.parameters(), lr=6e-3, eps=1e-6)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(10 * (step + 1), total - step) / total)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    @torch.no_grad()
    def generate(self, tokens, count):
        for _ in range(count):
            logits = self(torch.tensor([tokens[-CONTEXT:]]))[0, -1] @ self.embedding.weight.t()
            tokens = [*tokens, torch.multinomial((logits / 0.6).softmax(0), 1).item()]
        return tokens


def read_text(path):
    """By default, the language reference that Python's ``help()`` shows."""
    try:
        text = "\n".join(topics.values()) if path is None else Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {path}: {error}. Give --text a file that is saved as UTF-8.") from error
    text = " ".join(text.split())
    least = 10 * BATCH_SIZE * ACCUMULATION * REPLICAS * (CONTEXT + 1)
    if len(text) < least:
        raise SystemExit(f"{path} has {len(text)} characters, and training needs {least}. Give --text a longer file.")
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", help="a UTF-8 text file")
    parser.add_argument("--steps", type=int, default=300, help="the run stops halfway, and resumes from a checkpoint")
    parser.add_argument("--out", default=".", help="where `lightning_logs` goes")
    arguments = parser.parse_args()

    pl.seed_everything(0)
    text = read_text(arguments.text)
    alphabet = sorted(set(text))
    codes = {character: index for index, character in enumerate(alphabet)}
    windows = torch.tensor([codes[character] for character in text]).unfold(0, CONTEXT + 1, CONTEXT + 1)
    held_out = min(VALIDATION_WINDOWS, len(windows) // 10)
    train = DataLoader(TensorDataset(windows[:-held_out]), BATCH_SIZE, shuffle=True, drop_last=True)
    validation = DataLoader(TensorDataset(windows[-held_out:]), BATCH_SIZE)

    saved = None
    for last_step in (arguments.steps // 2, arguments.steps):
        checkpoint = ModelCheckpoint()
        trainer = pl.Trainer(
            accelerator="ipu",
            devices=REPLICAS,
            plugins=IPUPrecision("16-true", loss_scaling=128),
            accumulate_grad_batches=ACCUMULATION,
            gradient_clip_val=1.0,
            max_steps=last_step,
            val_check_interval=max(arguments.steps // 6, 1) * ACCUMULATION * REPLICAS,
            check_val_every_n_epoch=None,
            num_sanity_val_steps=0,
            callbacks=[checkpoint],
            default_root_dir=arguments.out,
        )
        model = GPT(len(alphabet), arguments.steps)
        trainer.fit(model, train, validation, ckpt_path=saved)
        saved = checkpoint.best_model_path

    sample = model.float().generate([codes[character] for character in text[:16]], 200)
    print("Sample:", "".join(alphabet[index] for index in sample))


if __name__ == "__main__":
    main()
