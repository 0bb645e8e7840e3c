"""From batches to the inputs of a call, without a Trainer."""

import pytest
import torch
from pytorch_lightning._ipu.batching import batches, call
from pytorch_lightning._ipu.batching.lookahead import LoopLoader
from torch.utils.data import DataLoader


def test_filling_keeps_each_sample_with_its_name():
    last = batches.filled({"x": torch.tensor([3, 4]), "names": list("de")}, 3)
    assert (last["x"].tolist(), last["names"]) == ([3, 4, 3], list("ded"))


@pytest.mark.parametrize("count", [1, 2])
def test_an_input_that_the_device_cannot_hold_is_refused(count):
    assert call.joined([torch.tensor([1.5, torch.inf])] * count, torch.half).tolist() == [1.5, torch.inf] * count
    with pytest.raises(ValueError, match="70000, which would overflow"):
        call.joined([torch.tensor([70_000.0])] * count, torch.half)
    with pytest.raises(ValueError, match="2147483648, which would wrap"):
        call.joined([torch.tensor([2**31])] * count, torch.long)


def test_looking_ahead_loses_no_batch():
    batches = [0, 1, 2]
    loader = iter(LoopLoader(DataLoader(batches, batch_size=None), "max_size_cycle"))
    assert loader.peek(loader.iterables, 2, may_end_early=False) == [0, 1]
    assert next(loader)[0] == 0
    assert loader.peek(loader.iterables, 5, may_end_early=False) == [next(loader)[0], next(loader)[0]] == [1, 2]
    assert next(loader, None) is None
