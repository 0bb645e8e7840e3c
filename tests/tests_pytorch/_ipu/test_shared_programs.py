"""Paths through a step that share a program go through each other's micro-batches, and must not harm each other."""

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.strategies import IPUStrategy
from torch import nn
from torch.utils.data import DataLoader

from tests_pytorch.helpers.ipu import Regressor, fit_both, ipu_trainer, samples
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


class Forking(Regressor):
    def __init__(self, path):
        super().__init__()
        self.fine, self.path = nn.Linear(8, 10), path
        self.register_buffer("spread", torch.zeros(8))
        self.register_buffer("place", torch.full((1,), 99.0))

    def training_step(self, batch, batch_idx):
        return self.path(self, self.net[0](batch[0]), batch[1], batch_idx)


def batches(classes=(2, 10)):
    """The labels of every other batch go beyond the first task's."""
    inputs = samples().tensors[0].split(4)
    return DataLoader(
        [(each, torch.arange(4) * 3 % classes[index % len(classes)]) for index, each in enumerate(inputs)], None
    )


def initialized_by_the_first_batch(self, hidden, labels, batch_idx):
    if not batch_idx:
        self.spread.copy_(hidden.detach().std(0))
        self.place.fill_(3)
    return (hidden / self.spread).tanh()[:, self.place.long()].mean()


def initialized_by_the_second_batch(self, hidden, labels, batch_idx):
    if batch_idx < 2:
        self.spread.add_(hidden.detach().std(0))
        self.place.fill_(3)
        return hidden.square().mean()
    return (hidden / self.spread).tanh()[:, self.place.long()].mean()


def root_on_one_path(self, hidden, labels, batch_idx):
    values = hidden.square() + labels.max() - 8
    return values.sqrt().mean() if batch_idx % 2 else values.mean()


def two_tasks(self, hidden, labels, batch_idx):
    return F.cross_entropy((self.fine if batch_idx % 2 else self.net[2])(hidden), labels)


def index_like_the_labels(self, hidden, labels, batch_idx):
    if batch_idx % 2:
        return self.fine.weight[labels].mul(hidden).mean()
    return F.cross_entropy(self.net[2](hidden), labels)


def split_by_the_batch(self, hidden, labels, batch_idx):
    first, second = hidden.tensor_split(torch.tensor([1 + batch_idx % 2]))
    return first.square().mean() + second.mean()


def smoothed_with_nothing_to_learn(self, hidden, labels, batch_idx):
    labels = labels if batch_idx % 3 else torch.full_like(labels, -100)
    return F.cross_entropy(self.fine(hidden), labels, torch.linspace(1, 2, 10), label_smoothing=0.1)


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.parametrize(
    "path",
    [
        initialized_by_the_first_batch,
        initialized_by_the_second_batch,
        root_on_one_path,
        two_tasks,
        index_like_the_labels,
        split_by_the_batch,
        smoothed_with_nothing_to_learn,
    ],
)
def test_the_weights_are_the_cpus(path, whole_step):
    ipu = {"strategy": IPUStrategy(whole_step=True)} if whole_step else {}
    fit_both(lambda: Forking(path), batches, accumulate_grad_batches=4, ipu=ipu)


def test_two_tasks_share_a_pipeline():
    import poptorch

    def make():
        model = Forking(lambda self, hidden, *rest: two_tasks(self, self.middle(hidden), *rest))
        poptorch.BeginBlock(model.net[0], ipu_id=0)
        model.middle = poptorch.BeginBlock(nn.Linear(8, 8), ipu_id=1)
        return model

    fit_both(make, batches, accumulate_grad_batches=4)


@pytest.mark.parametrize("whole_step", [False, True])
def test_a_label_beyond_its_own_task_is_still_an_error(whole_step):
    strategy = IPUStrategy(whole_step=True) if whole_step else IPUStrategy()
    with pytest.raises(IndexError, match="gets the index 3, but takes 0 to 1"):
        ipu_trainer(accumulate_grad_batches=4, strategy=strategy).fit(Forking(two_tasks), batches((2, 10, 10)))
