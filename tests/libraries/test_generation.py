"""`lightning_ipu.generate` decodes on the device, and gives the tokens that `generate()` gives on the CPU."""

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import lightning_ipu
from tests_pytorch.helpers.ipu import compiles, cpu_trainer, ipu_trainer

from .text import WORDS, bart, decoder, gpt2, t5

MODELS = {"GPT-2": gpt2, "Llama": lambda: decoder("llama"), "T5": t5, "BART": bart}
WAYS = {"greedy": {}, "sampled": {"do_sample": True}, "beams": {"num_beams": 2}}


class Writer(pl.LightningModule):
    def __init__(self, make_network, way, length=16):
        super().__init__()
        torch.manual_seed(0)
        self.network, self.way, self.length = make_network(), {"max_new_tokens": 5, "pad_token_id": 0, **way}, length
        for weight in self.network.parameters():  # so that the tokens depend on the text
            weight.data.add_(torch.randn_like(weight) * 0.3)

    def predict_step(self, batch, batch_idx):
        return lightning_ipu.generate(self.network, self.length, **batch, **self.way)


def prompts():
    """Each batch has another length, the first row is padded on the left, and the last batch is short."""
    batches = []
    for rows, length in [(3, 4), (3, 7), (3, 5), (2, 6)]:
        mask = torch.ones(rows, length, dtype=torch.long)
        mask[0, :2] = 0
        batches.append({"input_ids": torch.randint(3, WORDS, mask.shape) * mask, "attention_mask": mask})
    return DataLoader(batches, batch_size=None)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("model", MODELS)
def test_the_device_decodes_the_cpus_tokens_in_a_few_compiles(model, way):
    trainer = ipu_trainer()
    expected, actual = (each.predict(Writer(MODELS[model], WAYS[way]), prompts()) for each in (cpu_trainer(), trainer))
    torch.testing.assert_close(actual, expected)
    assert 1 <= len(compiles(trainer)) <= 3


@pytest.mark.parametrize("way", [{"do_sample": True, "top_k": 1}, {"num_beams": 2}], ids=["sampled", "beams"])
def test_the_host_searches_among_float16_logits(way):
    trainers = cpu_trainer(), ipu_trainer(precision="16-mixed")
    expected, actual = (each.predict(Writer(gpt2, way), prompts()) for each in trainers)
    torch.testing.assert_close(actual, expected)


def test_a_text_beyond_the_length_is_an_error():
    with pytest.raises(ValueError, match="reached 7 tokens.*`length=6`"):
        ipu_trainer().predict(Writer(gpt2, {}, length=6), prompts())
