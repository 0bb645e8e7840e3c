"""The loader that stands for the user's has the same class, settings and workers."""

import multiprocessing

import pytest
import torch
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader, Dataset

from tests_pytorch.helpers.ipu import Hooks, Regressor, cpu_trainer, fit_both, ipu_trainer, loader, samples
from tests_pytorch.helpers.runif import RunIf

pytestmark = [RunIf(ipu=True), pytest.mark.filterwarnings("ignore")]


class Scaled(Dataset):
    """Each copy, as in a worker, counts the samples that it has made."""

    def __init__(self):
        self.samples, self.scale, self.made = samples(32), 1.0, 0

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        inputs, targets = self.samples[index]
        self.made += 1
        return inputs * self.scale, targets * (1 + self.made / 64)


@pytest.mark.parametrize("is_grouped", [False, True])
def test_persistent_workers_end_with_their_run(is_grouped):
    def weights(make_trainer):
        model, data = Regressor(), Scaled()
        batches = DataLoader(data, 4, num_workers=1, persistent_workers=True, timeout=0 if is_grouped else 60)
        before = set(multiprocessing.active_children())
        for data.scale in (1.0, 0.3):
            make_trainer(max_epochs=2).fit(model, batches)
            assert set(multiprocessing.active_children()) <= before
        return model.state_dict()

    torch.testing.assert_close(weights(ipu_trainer), weights(cpu_trainer))


def test_a_loader_that_is_asked_for_again_keeps_its_workers():
    class Model(Regressor):
        def __init__(self):
            super().__init__()
            self.batches = DataLoader(Scaled(), 4, num_workers=1, persistent_workers=True)

        def train_dataloader(self):
            return self.batches

    fit_both(Model, lambda: None, max_epochs=3, reload_dataloaders_every_n_epochs=1)


class Louder(DataLoader):
    factor = 1.0

    def __iter__(self):
        return ((inputs * self.factor, targets) for inputs, targets in super().__iter__())


def test_a_hook_finds_the_class_of_its_loader():
    def adjust(module):
        if isinstance(module.trainer.train_dataloader, Louder):
            module.trainer.train_dataloader.factor = 2.0

    fit_both(Regressor, lambda: Louder(samples(32), 4), callbacks=lambda: [Hooks(on_train_epoch_start=adjust)])


@pytest.mark.parametrize("size", [None, [4, 4]])
def test_a_batch_sampler_may_have_no_single_size(size):
    sampler = type("Sampler", (list,), {"batch_size": size})([[0, 1, 2, 3], [4, 5, 6, 7]])
    fit_both(Regressor, lambda: DataLoader(samples(8), batch_sampler=sampler))


def test_new_members_of_a_combined_loader_are_read():
    class Model(Regressor):
        def validation_step(self, batch, batch_idx):
            self.log("loss", self.loss(batch))

    def last_loss(make_trainer):
        combined = CombinedLoader([loader(16)], "sequential")
        other = DataLoader([(inputs * 3, targets) for inputs, targets in samples(16)], 4)
        swap = Hooks(on_train_epoch_end=lambda module: setattr(combined, "flattened", [other]))
        trainer = make_trainer(max_epochs=2, callbacks=swap)
        trainer.fit(Model(), loader(), combined)
        return trainer.callback_metrics["loss"]

    torch.testing.assert_close(last_loss(ipu_trainer), last_loss(cpu_trainer))
