import math
from collections import namedtuple
from types import MappingProxyType

import pytest
import torch
from pytorch_lightning.plugins import IPUPrecision, IPUPrecisionPlugin
from pytorch_lightning.strategies import IPUStrategy

Pair = namedtuple("Pair", ["first", "second"])


@pytest.mark.parametrize("precision", [16, "16", "16-mixed", "16-true"])
def test_only_floats_are_cast_and_only_in_a_copy(precision):
    floats, tokens, mask = torch.tensor([0.5, -math.inf]), torch.tensor([2049]), torch.tensor([True])
    batch = {"pair": Pair(floats, [tokens, floats.double()]), "fixed": MappingProxyType({"mask": mask}), "name": "a"}
    cast = IPUStrategy(precision_plugin=IPUPrecision(precision)).batch_to_device(batch)
    for half in (cast["pair"].first, cast["pair"].second[1]):
        torch.testing.assert_close(half, floats.half())
    assert cast["pair"].second[0] is tokens
    assert cast["fixed"]["mask"] is mask
    assert cast["name"] == "a"
    assert batch["pair"].first.dtype == torch.float


def test_float32_leaves_the_batch_alone():
    batch = [torch.ones(1)]
    assert IPUStrategy().batch_to_device(batch) is batch


def test_a_large_batch_is_cast_and_checked_whole():
    batch = torch.linspace(-1, 1, 300_000)
    batch[0] = math.inf
    assert torch.equal(IPUPrecision(16).cast_batch(batch), batch.half())
    batch[-1] = 1e5
    with pytest.raises(ValueError, match="holds 100000"):
        IPUPrecision(16).cast_batch(batch)


def test_the_largest_value_that_rounds_to_a_float16_passes():
    assert IPUPrecision(16).cast_batch(torch.tensor([65519.0])).item() == 65504
    with pytest.raises(ValueError, match="holds -65520, which would overflow"):
        IPUPrecision(16).cast_batch(torch.tensor([math.nan, -65520.0]))


@pytest.mark.parametrize(
    ("precision", "dtype"), [(32, torch.float), ("16-mixed", torch.float), ("16-true", torch.half)]
)
def test_weights_are_halved_only_for_true_half(precision, dtype):
    assert IPUPrecisionPlugin(precision).convert_module(torch.nn.Linear(1, 1)).weight.dtype == dtype


def test_a_weight_that_would_overflow_is_kept():
    module = torch.nn.Linear(1, 1)
    torch.nn.init.constant_(module.bias, 1e5)
    with pytest.raises(ValueError, match="The weight `bias` holds 100000"):
        IPUPrecision("16-true").convert_module(module)
    assert module.bias.item() == 1e5


def test_automatic_loss_scaling_needs_float16():
    with pytest.raises(ValueError, match="follows float16 gradients"):
        IPUPrecision(32, loss_scaling="auto")


@pytest.mark.parametrize("scaling", [0, -1, math.inf, math.nan, True, "dynamic"])
def test_invalid_loss_scaling(scaling):
    with pytest.raises(ValueError, match="Use a positive number, 'auto' or None"):
        IPUPrecision(16, loss_scaling=scaling)
