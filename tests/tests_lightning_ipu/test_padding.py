from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from lightning_ipu import PaddedLoader
from tests_pytorch.helpers.ipu import Regressor, assert_same_weights, compiles, cpu_trainer, ipu_trainer


def batch(length, **more):
    ones = torch.ones(1, length, dtype=torch.long)
    return {"input_ids": ones * 7, "attention_mask": ones, "labels": ones * 5, **more}


def test_each_key_gets_its_usual_value():
    (padded,) = PaddedLoader([batch(2, weight=torch.ones(1), image=torch.ones(1, 3, 2), name=["a"])], [4])
    rows = {key: padded[key][0].tolist() for key in batch(2)}
    assert rows == {"input_ids": [7, 7, 0, 0], "attention_mask": [1, 1, 0, 0], "labels": [5, 5, -100, -100]}
    assert (padded["weight"].shape, padded["image"].shape, padded["name"]) == ((1,), (1, 3, 2), ["a"])


@pytest.mark.parametrize("labels", [torch.tensor([3]), torch.tensor([[0, 1, 1]]), torch.ones(1, 2)], ids=str)
def test_labels_of_whole_sequences_stay(labels):
    (padded,) = PaddedLoader([batch(2, labels=labels)])
    assert torch.equal(padded["labels"], labels)


@pytest.mark.parametrize(("lengths", "expected"), [(None, [16, 16, 32, 128]), ([20, 10], [10, 20, 20, 80])])
def test_nothing_is_cut_off(lengths, expected):
    padded = list(PaddedLoader([batch(length) for length in (1, 16, 17, 65)], lengths))
    assert [each["input_ids"].shape[1] for each in padded] == expected
    assert [int(each["attention_mask"].sum()) for each in padded] == [1, 16, 17, 65]


def test_the_collators_tokenizer_gives_the_token_and_the_side():
    collate = lambda rows: rows[0]
    collate.tokenizer = SimpleNamespace(pad_token_id=9, padding_side="left")
    (padded,) = PaddedLoader(DataLoader([batch(2)], collate_fn=collate), [3])
    assert padded["input_ids"].tolist() == [[9, 7, 7]]


def test_an_unknown_sequence_needs_a_value():
    batches = [(torch.ones(1, length, 2), torch.ones(1)) for length in (1, 2)]
    with pytest.raises(ValueError, match=r"`batch\[0\]` has the length 2 after 1.*fill=\{0: VALUE\}"):
        list(PaddedLoader(batches))
    first, _ = PaddedLoader(batches, [2], fill={0: -1})
    assert (type(first), first[0].tolist()) == (tuple, [[[1, 1], [-1, -1]]])


@pytest.mark.parametrize("settings", [{"lengths": []}, {"lengths": 8}, {"lengths": [0]}, {"side": "up"}], ids=str)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=f"`{next(iter(settings))}` is"):
        PaddedLoader([], **settings)


def test_the_batches_of_one_call_are_alike_and_train_as_unpadded():
    class Tagger(Regressor):
        def __init__(self):
            super().__init__()
            self.net = nn.Embedding(10, 10)

        def training_step(self, batch, batch_idx):
            return nn.functional.cross_entropy(self.net(batch["input_ids"]).transpose(1, 2), batch["labels"])

    def collate(rows):
        return {
            "input_ids": pad_sequence(rows, True),
            "labels": pad_sequence([(row + 1) % 10 for row in rows], True, -100),
        }

    data = DataLoader([torch.arange(1 + index * 7 % 30) % 10 for index in range(64)], 2, collate_fn=collate)
    expected, actual, trainer = Tagger(), Tagger(), ipu_trainer(2)
    cpu_trainer(accumulate_grad_batches=2).fit(expected, data)
    trainer.fit(actual, PaddedLoader(data, [24, 32]))
    assert_same_weights(actual, expected)
    assert compiles(trainer) == ["train"] * 2
