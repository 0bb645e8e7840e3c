"""Configurations that Graphcore has published as fitting must come out below the chip."""

import gc
import re
from unittest import mock

import poptorch
import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from pytorch_lightning._ipu.device import memory
from pytorch_lightning.strategies import IPUStrategy
from torch.utils.data import DataLoader

from lightning_ipu.nn import pipeline
from tests_pytorch.helpers.ipu import ipu_trainer

from .programs import Trained

LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}


@pytest.fixture(autouse=True)
def _free_the_model():
    yield
    gc.collect()  # a run's objects refer to each other, and BERT-large's take several gigabytes


class Shown(BaseException):
    """The table comes before the compile, which these models can do without."""


def largest_total(module, batch, accumulation=1, state_is_on_chip=True, **arguments):
    def stop(message):
        raise Shown(message)

    options = poptorch.Options()
    options.TensorLocations.setOptimizerLocation(poptorch.TensorLocationSettings().useOnChipStorage(state_is_on_chip))
    strategy = IPUStrategy(training_opts=options, compile_only=True, **arguments)
    trainer = ipu_trainer(
        strategy=strategy, precision="16-true", accumulate_grad_batches=accumulation, limit_val_batches=0
    )
    with mock.patch.object(memory, "rank_zero_info", stop), pytest.raises(Shown) as shown:
        trainer.fit(module, DataLoader([batch], batch_size=None))
    print(shown.value)
    return max(float(total.replace(",", "")) for total in re.findall(r"([\d,.]+)$", str(shown.value), re.MULTILINE)[1:])


def language(network):
    return Trained(network, lambda network, ids: network(input_ids=ids, labels=ids).loss, torch.optim.AdamW)


def test_resnet_50_fits_one_ipu():
    loss = lambda network, batch: F.cross_entropy(network(batch[0]), batch[1])
    module = Trained(torchvision.models.resnet50(), loss, lambda weights: torch.optim.SGD(weights, 0.1, 0.9))
    assert 300 < largest_total(module, (torch.zeros(18, 3, 224, 224), torch.zeros(18, dtype=torch.long))) < 900


@pytest.mark.parametrize(
    ("sizes", "layers", "batch_size"), [({}, [0, 4, 4, 4], 32), (LARGE, [3, 7, 7, 7], 8)], ids=["base", "large"]
)
def test_bert_fits_four_ipus(sizes, layers, batch_size):
    network = hf.BertForMaskedLM(hf.BertConfig(**sizes))
    pipeline(network.bert.encoder.layer, layers, recompute=True)
    poptorch.BeginBlock(network.cls, ipu_id=0)
    loss = lambda network, ids: network.cls(network.bert(ids)[0][:, :20]).logsumexp(-1).mean()  # 20 masked words
    ids = torch.ones(batch_size, 128, dtype=torch.long)
    assert 100 < largest_total(Trained(network, loss, torch.optim.AdamW), ids, 16, state_is_on_chip=False) < 900


def test_gpt_2_fits_four_ipus():
    network = hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False))
    pipeline(network.transformer.h, [0, 4, 4, 4], recompute=True)
    assert 100 < largest_total(language(network), torch.ones(1, 1024, dtype=torch.long), 16) < 900


def test_bert_large_with_adam_exceeds_one_ipu():
    module = language(hf.BertForMaskedLM(hf.BertConfig(**LARGE)))
    assert largest_total(module, torch.ones(1, 8, dtype=torch.long), ipus_per_replica=1) > 335 * (2 + 2 + 8)
