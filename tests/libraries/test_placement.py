"""Unmodified models that the strategy spreads over several IPUs, against the CPU."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from pytorch_lightning._ipu.device import layout
from pytorch_lightning.strategies import IPUStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests_pytorch.helpers.ipu import assert_same_weights, cpu_trainer, ipu_trainer
from tests_pytorch.helpers.layouts import ipus_and_mode

from .programs import Trained

SIZES = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def words(network, batch):
    return network(input_ids=batch[0], labels=batch[0]).loss


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(vocab_size=50, max_position_embeddings=8, **SIZES, **NO_DROPOUT)), words


def gpt_2():
    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 3, "n_head": 2}
    config = hf.GPT2Config(**sizes, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
    return hf.GPT2LMHeadModel(config), words


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    config = hf.T5Config(vocab_size=50, dropout_rate=0.0, decoder_start_token_id=0, use_cache=False, **sizes)
    return hf.T5ForConditionalGeneration(config), words


def vit():
    network = hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, num_labels=50, **SIZES))
    return network, lambda network, batch: network(batch[1], labels=batch[0][:, 0]).loss


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        block = lambda inputs: nn.Sequential(nn.Conv2d(inputs, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh())
        self.down, self.up = nn.ModuleList(map(block, (3, 4, 4))), nn.ModuleList(map(block, (8, 8)))
        self.head = nn.Conv2d(4, 3, 1)

    def forward(self, images):
        skipped = [self.down[0](images)]
        for block in self.down[1:]:
            skipped.append(block(F.avg_pool2d(skipped[-1], 2)))
        hidden = skipped.pop()
        for block in self.up:
            hidden = block(torch.cat([F.interpolate(hidden, scale_factor=2), skipped.pop()], 1))
        return self.head(hidden)


def u_net():
    return UNet(), lambda network, batch: F.mse_loss(network(batch[1]), batch[1])


def module_of(model):
    torch.manual_seed(0)
    return Trained(*model(), lambda weights: torch.optim.AdamW(weights, 0.003, eps=1e-3))


def batches(count):
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(1, 50, (2 * count, 6), generator=generator)
    return DataLoader(TensorDataset(ids, torch.randn(2 * count, 3, 8, 8, generator=generator)), 2)


MODELS = [bert, gpt_2, t5, vit, u_net]
WAYS = {"pipelined": (9, False), "sharded": (1, False), "whole step": (1, True)}


CASES = [(model, ipus, way) for model in MODELS for ipus in (2, 4) for way in ("pipelined", "sharded")]


@pytest.mark.parametrize(("model", "ipus", "way"), [*CASES, (gpt_2, 4, "whole step"), (u_net, 2, "whole step")])
def test_it_trains_as_on_the_cpu_and_resumes_exactly(model, ipus, way):
    accumulation, whole_step = WAYS[way]

    def fitted(epochs, checkpoint=None):
        strategy = IPUStrategy(ipus_per_replica=ipus, whole_step=whole_step)
        trainer = ipu_trainer(strategy=strategy, accumulate_grad_batches=accumulation, max_epochs=epochs)
        with ipus_and_mode() as seen:
            trainer.fit(module_of(model), batches(accumulation), ckpt_path=checkpoint)
        assert set(seen) == {(ipus, "pipelined" if way == "pipelined" else "sharded")}
        return trainer

    expected = module_of(model)
    cpu_trainer(accumulate_grad_batches=accumulation, max_epochs=2).fit(expected, batches(accumulation))
    unbroken = fitted(2).lightning_module
    assert_same_weights(unbroken, expected)
    fitted(1).save_checkpoint("first.ckpt")
    assert_same_weights(fitted(2, "first.ckpt").lightning_module, unbroken, atol=0)


@pytest.mark.parametrize("model", [bert, gpt_2])
def test_a_language_models_own_loss_is_serialized(model, monkeypatch, caplog):
    monkeypatch.setattr(layout, "_MOST_FOR_LOGITS", 1e-6)
    monkeypatch.setattr(layout, "_FOR_A_CHUNK", 1e-6)
    expected, actual = module_of(model), module_of(model)
    cpu_trainer().fit(expected, batches(2))
    with caplog.at_level("INFO"):
        ipu_trainer(strategy=IPUStrategy(ipus_per_replica=2)).fit(actual, batches(2))
    assert "a few rows at a time" in caplog.text
    assert_same_weights(actual, expected)
