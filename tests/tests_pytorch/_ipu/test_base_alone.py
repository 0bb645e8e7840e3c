"""The shared words, without a Trainer."""

import dataclasses
import signal
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from pytorch_lightning._ipu.base import interrupts, patching, storages, trees


@dataclasses.dataclass(frozen=True)
class Sample:
    image: torch.Tensor
    name: str


def test_a_batch_keeps_its_containers():
    pair = namedtuple("Pair", "first second")
    batch = {"a": [Sample(torch.ones(2), "x")], "b": pair(SimpleNamespace(ids=torch.ones(3, 1)), None)}
    doubled = trees.map_leaves(batch, lambda leaf: leaf * 2 if isinstance(leaf, torch.Tensor) else leaf)
    assert (doubled["a"][0].name, doubled["b"].first.ids.sum(), batch["b"].first.ids.sum()) == ("x", 6, 3)
    assert trees.shapes_of(doubled) == {"batch['a'][0].image": (2,), "batch['b'][0].ids": (3, 1)}


def test_a_storage_counts_its_views():
    tensor = torch.ones(4)
    view = tensor[1:]
    assert storages.storage_id(view) == storages.storage_id(tensor) != storages.storage_id(tensor.clone())
    assert storages.count_users(tensor) == 2
    del view
    assert storages.count_users(tensor) == 1


def test_a_wrapper_stays_until_its_last_user_has_left():
    owner = SimpleNamespace(number=1)
    first, second = (patching.wrapped(owner, "number", lambda number: number + 1) for _ in range(2))
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert owner.number == 2
    assert owner.number == 1


def test_a_signal_waits_for_the_work_to_end():
    done = []

    @interrupts.uninterrupted
    def work():
        signal.raise_signal(signal.SIGINT)
        done.append(True)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        work()
    signal.signal(signal.SIGINT, before)
    assert done == [True]
