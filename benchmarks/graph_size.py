"""Counts what the forward pass of a training program holds, beside the same model under bare PopTorch.

Run ``POPTORCH_EMULATOR=1 python -m benchmarks.graph_size`` with torchvision and transformers installed. The emulator
counts the operators that PopTorch traces. That is no measure of time or memory on an IPU.
"""

import logging
import warnings
from collections import Counter

import poptorch
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn
from torch.utils.data import DataLoader

import poptorch_emulator

LAYERS, LENGTH, VOCABULARY, ACCUMULATION = 2, 256, 1000, 2
#: PopART gives these no memory and no cycles of their own.
VIEWS = {
    "_unsafe_view",
    "expand",
    "permute",
    "select",
    "slice",
    "split",
    "squeeze",
    "t",
    "transpose",
    "unsqueeze",
    "view",
}


class Classifier(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, inputs, labels):
        scores = self.network(inputs)
        scores = getattr(scores, "logits", scores)
        return F.cross_entropy(scores.flatten(0, -2), labels.flatten())


class Training(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, batch_idx):
        return self.model(*batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def images():
    return torch.randn(2, 3, 64, 64), torch.randint(1000, (2,))


def tokens():
    return torch.randint(VOCABULARY, (2, LENGTH)), torch.randint(VOCABULARY, (2, LENGTH))


def bert():
    return transformers.BertForMaskedLM(
        transformers.BertConfig(VOCABULARY, num_hidden_layers=LAYERS, pad_token_id=None)
    )


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(VOCABULARY, LENGTH, n_layer=LAYERS, use_cache=False))


MODELS = {
    "ResNet-18": (torchvision.models.resnet18, images),
    "MobileNetV2": (torchvision.models.mobilenet_v2, images),
    "BERT": (bert, tokens),
    "GPT-2": (gpt2, tokens),
}


def bare(network, batch):
    model = Classifier(network).half()
    inputs = [each.half() if each.is_floating_point() else each for each in batch]
    with poptorch_emulator.record_programs() as programs, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of forms that PopTorch would not take as the libraries write them
        executor = poptorch.trainingModel(model, poptorch.Options(), poptorch.optim.AdamW(model.parameters()))
        executor.compile(*inputs)
        executor.destroy()
    return programs[0]


def ours(network, batch, batches):
    """Returns the program of the full calls, which is the first."""
    trainer = pl.Trainer(
        accelerator="ipu",
        devices=1,
        precision="16-true",
        accumulate_grad_batches=ACCUMULATION,
        max_epochs=1,
        max_steps=1,
        barebones=True,
    )
    with poptorch_emulator.record_programs() as programs:
        trainer.fit(Training(Classifier(network)), DataLoader([batch] * batches, batch_size=None))
    return programs[0]


def row(name, way, size, base):
    def counts(operators):
        return sum(operators.values()), sum(count for key, count in operators.items() if key not in VIEWS)

    cells = [f"{own} ({own / other:.2f})" for own, other in zip(counts(size.operators), counts(base.operators))]
    cells += [f"{size.constant_bytes / 1e6:.2f}", f"{size.widened_bytes / 1e6:.2f}"]
    return f"| {' | '.join([name, way, *cells])} |"


def main():
    logging.disable(logging.WARNING)
    print("| Model | Program | Operators | Without views | Constants, MB | float32 copies, MB |")
    print("|---|---|--:|--:|--:|--:|")
    extra = {}
    for name, (make, make_batch) in MODELS.items():
        torch.manual_seed(0)
        batch = make_batch()
        base = bare(make(), batch)
        print(row(name, "Bare PopTorch", base, base))
        for way, batches in (("`16-true`", ACCUMULATION), ("with a short last call", ACCUMULATION + 1)):
            size = ours(make(), batch, batches)
            print(row(name, way, size, base))
        extra[name] = (
            Counter(size.operators) - Counter(base.operators),
            Counter(base.operators) - Counter(size.operators),
        )
    for name, (more, fewer) in extra.items():
        print(f"\n{name} has more of {dict(more.most_common())}, and fewer of {dict(fewer.most_common())}.")


if __name__ == "__main__":
    main()
