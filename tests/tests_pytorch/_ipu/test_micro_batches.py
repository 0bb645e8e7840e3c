"""A ``poptorch.DataLoader`` gives the batches that a plain loader makes with the same collator, or an error."""

import numpy as np
import pytest
import torch
from pytorch_lightning._ipu.batching.micro_batches import accept
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch.utils.data import DataLoader, IterableDataset, default_collate

from tests_pytorch.helpers.ipu import Regressor, assert_same_weights, cpu_trainer, ipu_trainer, samples
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def named(count):
    return [(torch.full([2], float(index)), f"name {index}") for index in range(count)]


def packed(items):
    values, names = default_collate(items)
    by_pack = [names[start : start + 4] for start in range(0, len(names), 4)]
    return {"values": values.view(-1, 4, 2), "names": names, "names by pack": by_pack}


def expanded(items):
    return default_collate([item for item in items for _ in range(2)])


def with_constants(items):
    values, names = default_collate(items)
    return values, np.array(names), {"task": "fine", "classes": list("abcdefg")}


def padded_packs(items):
    values = default_collate(items)[0]
    return torch.cat([values, torch.zeros(-len(values) % 4, 2)]).view(-1, 4, 2)


def ragged(items):
    return torch.cat([torch.ones(int(values[0]) + 1) for values, _ in items for _ in range(3)])


def plain(node):
    if isinstance(node, dict):
        return {key: plain(value) for key, value in node.items()}
    if isinstance(node, (list, tuple)):
        return [plain(child) for child in node]
    return node.tolist() if hasattr(node, "tolist") else node


def micro_batches(poptorch, data, batch_size=4, parts=3, **kwargs):
    options = poptorch.Options().deviceIterations(parts)
    return accept(poptorch.DataLoader(options, data, batch_size, **kwargs), "train", True, 1)


@pytest.mark.parametrize(
    ("collate", "count"),
    [
        *((packed, count) for count in (24, 20, 16, 8)),
        *((each, count) for each in (None, expanded, with_constants) for count in (24, 19, 18, 14, 6)),
    ],
)
def test_micro_batches_are_those_of_a_plain_loader(poptorch, collate, count):
    actual = micro_batches(poptorch, named(count), collate_fn=collate, drop_last=False)
    expected = DataLoader(named(count), 4, collate_fn=collate)
    assert plain(list(actual)) == plain(list(expected))
    assert len(actual) == len(expected)


@pytest.mark.parametrize(
    ("collate", "count", "drop_last"),
    [(packed, 24, True), (expanded, 12, True), (None, 6, False), (None, 19, False), (with_constants, 19, False)],
)
def test_micro_batches_of_a_stream(poptorch, collate, count, drop_last):
    actual = micro_batches(poptorch, Stream(named(count)), collate_fn=collate, drop_last=drop_last)
    assert plain(list(iter(actual))) == plain(list(DataLoader(named(count), 4, collate_fn=collate)))


def test_a_list_of_columns_as_long_as_the_batch_is_no_column(poptorch):
    pairs = [("a", "A"), ("b", "B")]
    assert plain(list(micro_batches(poptorch, pairs, 1, 2))) == [[["a"], ["A"]], [["b"], ["B"]]]


def test_a_loader_without_batching_is_left_whole(poptorch):
    assert plain(list(micro_batches(poptorch, named(2), None, drop_last=False))) == plain(named(2))


@pytest.mark.parametrize(
    ("data", "collate", "message"),
    [
        (named(18), padded_packs, r"shape \(2, 4, 2\) cannot be cut.*short one, of 6 samples"),
        (named(20), lambda items: torch.ones(6), r"shape \(6,\) cannot be cut.*short one, of 8 samples"),
        (named(24), ragged, "it had 234 rows in an earlier batch"),
        (named(12), lambda items: torch.tensor(len(items)), r"shape \(\) cannot be cut along"),
        (named(12), lambda items: [[torch.ones(3, 2) for _ in items]], "list of 12 items seems to hold tensors"),
        (named(12), lambda items: [torch.ones(12), np.arange(13)], r"array of shape \(13,\) has a row neither"),
        (Stream(named(24)), packed, "batch of 3 rows cannot be cut.*no length"),
    ],
)
def test_a_batch_that_does_not_show_how_to_cut_it_is_refused(poptorch, data, collate, message):
    with pytest.raises(MisconfigurationException, match=f"{message}.*plain torch `DataLoader`"):
        list(iter(micro_batches(poptorch, data, collate_fn=collate, drop_last=False)))


def test_packed_batches_train_as_on_the_cpu(poptorch):
    def pack(items):
        return [column.view(-1, 4, column.shape[1]) for column in default_collate(items)]

    expected, actual, trainer = Regressor(), Regressor(), ipu_trainer(2, accumulate_grad_batches=2)
    cpu_trainer(accumulate_grad_batches=4).fit(expected, DataLoader(samples(), 4, collate_fn=pack))
    trainer.fit(actual, poptorch.DataLoader(trainer.strategy.training_opts, samples(), 4, collate_fn=pack))
    assert_same_weights(actual, expected)
