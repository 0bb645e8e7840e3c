"""Batches whose shapes keep changing get advice at the third, and an error at the limit of compiles."""

import pytest
import torch
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from tests_pytorch.helpers.ipu import Slope, compiles, fit_both, ipu_trainer, warnings_about, with_step
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)

Model = with_step(lambda self, batch, batch_idx: (self.weight * batch["tokens"] - 1).square().mean() / 100, Slope)


def collate(rows):
    return {"tokens": pad_sequence(rows, batch_first=True), "sizes": torch.ones(sum(map(len, rows)))}


def of_lengths(lengths):
    return DataLoader([torch.ones(length) for length in lengths for _ in range(2)], 2, collate_fn=collate)


@pytest.mark.filterwarnings("ignore:The batches for")
def test_too_many_shapes_are_refused_with_the_key_and_the_way_out():
    match = r"compiled 8 times.*`batch\['tokens'\]` has the shape \(2, 11\).*PaddedLoader.*torch_geometric"
    with pytest.raises(MisconfigurationException, match=match):
        ipu_trainer().fit(Model(), of_lengths(range(3, 23)))


@pytest.mark.parametrize(("lengths", "advice"), [([3, 4, 3], 0), ([3, 4, 5], 1), (range(3, 9), 1)])
def test_the_third_shape_gets_advice_and_each_compile_names_the_key(lengths, advice):
    trainer = ipu_trainer()
    with warnings_about("3 different shapes so far: `batch['tokens']` has the shape (2, 4)") as messages:
        trainer.fit(Model(), of_lengths(lengths))
    assert ["PaddedLoader" in message for message in messages] == [True] * advice
    assert trainer.strategy.compilations[1].reason == "`batch['tokens']` has the shape (2, 4) in place of (2, 3)"


def test_a_shape_that_never_reaches_the_device_is_no_obstacle():
    data = DataLoader([torch.ones(n) for size in range(3, 23) for n in (size, 40)], 2, collate_fn=collate)
    assert compiles(fit_both(Model, lambda: data)[1]) == ["train"]
