"""Batches whose shapes keep changing are noticed before the first compile."""

import random

import numpy as np
import pytest
import torch
from pytorch_lightning.strategies import IPUStrategy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from tests_pytorch.helpers.ipu import Slope, assert_refused, compiles, fit_both, ipu_trainer, with_step
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)

Model = with_step(lambda self, batch, batch_idx: (self.weight * batch["tokens"] - 1).square().mean() / 100, Slope)


def collate(rows):
    return {"tokens": pad_sequence(rows, batch_first=True), "sizes": torch.ones(sum(map(len, rows)))}


def of_lengths(lengths):
    return DataLoader([torch.ones(length) for length in lengths for _ in range(2)], 2, collate_fn=collate)


def test_too_many_shapes_are_refused_with_the_key_and_the_way_out():
    match = r"20 different shapes: `batch\['tokens'\]` is \(2, 3\), \(2, 4\).*PaddedLoader.*torch_geometric"
    assert_refused(Model(), match, of_lengths(range(3, 23)))


def test_several_shapes_get_a_warning_and_each_compile_names_the_key():
    trainer = ipu_trainer()
    with pytest.warns(UserWarning, match="6 different shapes"):
        trainer.fit(Model(), of_lengths(range(3, 9)))
    assert trainer.strategy.compilations[1].reason == "`batch['tokens']` has the shape (2, 4) in place of (2, 3)"


def test_a_shape_that_never_reaches_the_device_is_no_obstacle():
    data = DataLoader([torch.ones(n) for size in range(3, 23) for n in (size, 40)], 2, collate_fn=collate)
    assert compiles(fit_both(Model, lambda: data)[1]) == ["train"]


class Noisy(Dataset):
    def __init__(self):
        self.own, self.reads = [torch.Generator(), np.random.default_rng(0), random.Random(0)], 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.reads += 1
        draws = [torch.rand(()), torch.rand((), generator=self.own[0]), self.own[1].random(), self.own[2].random()]
        return torch.tensor([*map(float, draws), index / 12, self.reads / 24][: 5 + index % 2])


def test_looking_ahead_changes_no_order_and_no_random_number():
    make = lambda: DataLoader(Noisy(), 2, shuffle=True, collate_fn=collate, generator=torch.Generator())
    fit_both(Model, make, max_epochs=2, atol=1e-7, ipu={"strategy": IPUStrategy(max_compiles=3)})


def test_a_look_ahead_that_ends_early_leaves_the_random_numbers_alone():
    def noisy(samples):
        return torch.stack(samples) + torch.rand(()) + random.random() + np.random.rand()

    def data():
        random.seed(0)
        np.random.seed(0)
        return DataLoader(torch.ones(40, 3), 2, collate_fn=noisy)

    fit_both(Slope, data)
