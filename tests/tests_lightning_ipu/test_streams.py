"""The fewest bytes cross to the device, each batch is copied at most once, and no loader can tell."""

import random
import threading

import numpy as np
import poptorch
import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate, get_worker_info

import poptorch_emulator
from tests_pytorch.helpers.ipu import Hooks, Regressor, compiles, cpu_trainer, fit_both, ipu_trainer, samples

pytestmark = [pytest.mark.emulator, pytest.mark.filterwarnings("ignore")]
SHAPE, ROWS, BATCHES = (3, 32, 32), 16, 24
MEAN = torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1)


class Pictures(LightningModule):
    def __init__(self, prepare=lambda images: images):
        super().__init__()
        torch.manual_seed(0)
        self.prepare, self.convolution = prepare, nn.Conv2d(3, 2, 8, stride=8)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.convolution(self.prepare(batch[0])).mean((2, 3)), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def pictures(dtype=torch.uint8, batches=BATCHES):
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (ROWS * batches, *SHAPE), generator=generator).to(dtype)
    return images if dtype == torch.uint8 else images / 255, torch.randint(2, (len(images),), generator=generator)


def in_batches(dtype=torch.uint8):
    return DataLoader(TensorDataset(*pictures(dtype)), ROWS)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda images: (images.float() / 255 - MEAN) / 0.2,
        lambda images: images.to(torch.float).div_(255).sub_(MEAN).flip(-1),
        lambda images: images / 255.0 * (0.5 + torch.rand(ROWS, 1, 1, 1)),
        lambda images: images.permute(0, 1, 3, 2).float().mul(random.random() / 255).clamp(0, 0.5),
    ],
)
def test_bytes_cross_as_bytes(prepare):
    def make_model():
        random.seed(0)
        return Pictures(prepare)

    with poptorch_emulator.record() as traffic:
        _, ipu = fit_both(make_model, in_batches, accumulate_grad_batches=4)
    assert traffic.input_bytes < 1.05 * BATCHES * ROWS * np.prod(SHAPE)
    assert compiles(ipu) == ["train"]


def changed_through_numpy(images):
    floats = images.float() / 255
    floats.numpy()[:, 0] = 0
    return floats


def changed_through_a_view(images):
    floats = images.float() / 255
    floats[:, :, 3:9].zero_()
    return floats


def source_changed_afterwards(images):
    floats = images.float() / 255
    images.zero_()
    return floats


def sometimes_augmented(images):
    floats = images.float() / 255
    for change in (lambda each: each.flip(-1), lambda each: each.flip(-2), torch.neg, lambda each: each + 1):
        floats = change(floats) if torch.rand(()) < 0.5 else floats
    return floats


@pytest.mark.parametrize(
    "prepare", [changed_through_numpy, changed_through_a_view, source_changed_afterwards, sometimes_augmented]
)
def test_the_host_keeps_what_the_device_cannot_follow(prepare):
    _, ipu = fit_both(lambda: Pictures(prepare), in_batches, accumulate_grad_batches=4)
    assert len(compiles(ipu)) <= 2


class Slices:
    """Yields neighbouring parts of one memory, and lets ``refill`` change that before each batch."""

    def __init__(self, refill=lambda images, index: None, make=lambda images: images):
        images, self.labels = pictures(torch.float, batches=8)
        self.images, self._refill = make(images), refill

    def __len__(self):
        return BATCHES

    def __iter__(self):
        for index in range(BATCHES):
            self._refill(self.images, index)
            rows = slice(index % 8 * ROWS, (index % 8 + 1) * ROWS)
            yield self.images[rows], self.labels[rows]


@pytest.fixture
def addresses(monkeypatch):
    """Holds the address of each call's largest input."""
    found, call = [], poptorch.PoplarExecutor.__call__

    def noting(executor, *inputs):
        found.append(max(inputs, key=torch.numel).data_ptr())
        return call(executor, *inputs)

    monkeypatch.setattr(poptorch.PoplarExecutor, "__call__", noting)
    return found


def test_batches_that_lie_side_by_side_are_not_copied(addresses):
    batches = Slices()
    fit_both(Pictures, lambda: batches, accumulate_grad_batches=4)
    assert addresses[-2:] == [batches.images[0].data_ptr(), batches.images[4 * ROWS].data_ptr()]


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "16-true"])
def test_other_batches_are_copied_into_the_same_memory_again_and_again(precision, addresses):
    ipu_trainer(accumulate_grad_batches=4, precision=precision).fit(Pictures(), in_batches(torch.float))
    assert len(set(addresses[2:])) <= 2


def in_mid_call(write):
    return lambda images, index: write(images) if index == 18 else None


@pytest.mark.parametrize(
    "make_batches",
    [
        lambda: Slices(in_mid_call(lambda images: images.neg_())),
        lambda: Slices(in_mid_call(lambda images: images.data.mul_(3))),
        lambda: Slices(in_mid_call(lambda images: images.numpy().fill(1))),
        lambda: Slices(in_mid_call(lambda images: images.apply_(lambda _: 1.0))),
        lambda: Slices(in_mid_call(lambda images: torch.from_dlpack(torch.utils.dlpack.to_dlpack(images)).mul_(3))),
        lambda: Slices(lambda images, index: images.mul_(0.9)),
        lambda: (lambda array: Slices(in_mid_call(lambda _: array.fill(1)), lambda _: torch.from_numpy(array)))(
            pictures(torch.float, 8)[0].numpy()
        ),
    ],
    ids=["in place", "data", "numpy", "apply", "DLPack", "always", "an array of its own"],
)
def test_a_loader_may_fill_its_memory_anew(make_batches):
    fit_both(Pictures, make_batches, accumulate_grad_batches=4)


def test_a_hook_may_change_a_batch_after_its_step():
    def hooks():
        return [Hooks(on_train_batch_end=lambda module, outputs, batch, index: batch[0].numpy().fill(0.5))]

    fit_both(Pictures, Slices, callbacks=hooks, accumulate_grad_batches=4)


class Counting(Pictures):
    steps = 0

    def training_step(self, batch, batch_idx):
        self.steps += 1
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("make_model", [Pictures, Counting])
@pytest.mark.parametrize(("hook", "offset"), [("start", 0), ("end", -1), ("end", 0), ("end", 1)])
def test_a_hook_may_change_a_large_batch_that_a_forecast_has_taken(make_model, hook, offset):
    def fit(make_trainer):
        images, labels = pictures(torch.float)
        batches, losses = list(zip(images.split(ROWS), labels.split(ROWS))), []

        def change(module, *arguments):
            if arguments[-1] == 13:
                batches[13 + offset][0].mul_(-3)

        model, loader = make_model(), DataLoader(batches, batch_size=None)
        reading = Hooks(on_train_batch_end=lambda module, outputs, *_: losses.append(outputs["loss"].item()))
        changing = Hooks(**{f"on_train_batch_{hook}": change})
        make_trainer(callbacks=[reading, changing], accumulate_grad_batches=4).fit(model, loader)
        return losses, model.state_dict()

    torch.testing.assert_close(fit(ipu_trainer), fit(cpu_trainer), atol=1e-5, rtol=0)


def test_a_thread_that_begins_to_overwrite_batches_gets_an_error():
    def in_a_thread(images):
        thread = threading.Thread(target=images.neg_)
        thread.start()
        thread.join()

    with pytest.raises(RuntimeError, match="Another thread has written"):
        ipu_trainer(accumulate_grad_batches=4).fit(Pictures(), Slices(in_mid_call(in_a_thread)))


class Noisy(Dataset):
    def __init__(self, fails_at=None):
        self.samples, self.fails_at, self.offset = samples(400), fails_at, 0

    def __len__(self):
        return len(self.samples) - 1

    def __getitem__(self, index):
        if index == self.fails_at:
            raise KeyError("a broken sample")
        inputs, targets = self.samples[index]
        return inputs + torch.randn(4) + random.random() + self.offset, targets, f"sample {index}"


def prepare_worker(worker):
    get_worker_info().dataset.offset = worker


@pytest.mark.parametrize(("workers", "is_persistent", "limit"), [(1, False, 1.0), (2, True, 1.0), (2, True, 71)])
def test_workers_make_the_batches_and_the_noise_that_they_make_for_the_cpu(workers, is_persistent, limit):
    def data():
        settings = {"num_workers": workers, "persistent_workers": is_persistent, "worker_init_fn": prepare_worker}
        return DataLoader(Noisy(), 4, shuffle=True, **settings)

    seen = []
    hooks = Hooks(on_train_batch_start=lambda module, batch, index: seen.append(batch))
    fit_both(
        Regressor, data, callbacks=lambda: [hooks], accumulate_grad_batches=4, max_epochs=2, limit_train_batches=limit
    )
    cpu, ipu = seen[: len(seen) // 2], seen[len(seen) // 2 :]
    torch.testing.assert_close([batch[:2] for batch in ipu], [batch[:2] for batch in cpu], atol=0, rtol=0)
    assert [batch[2] for batch in ipu] == [batch[2] for batch in cpu]
    assert len({batch[0].untyped_storage().data_ptr() for batch in ipu}) < len(ipu) / 3


def test_a_workers_error_comes_at_its_own_batch():
    trainers = cpu_trainer(accumulate_grad_batches=4), ipu_trainer(accumulate_grad_batches=4)
    for trainer in trainers:
        with pytest.raises(KeyError, match="(?s)in DataLoader worker process 0.*a broken sample"):
            trainer.fit(Regressor(), DataLoader(Noisy(fails_at=90), 4, num_workers=1))
    assert [trainer.global_step for trainer in trainers] == [5, 5]


@pytest.mark.parametrize(
    "indices", [range(5, 30), [3, -1, 7, 8], torch.arange(20)], ids=["range", "negative", "tensor"]
)
def test_a_part_of_a_table_gives_torchs_batches(indices):
    fit_both(Regressor, lambda: DataLoader(Subset(samples(), indices), 4, shuffle=True))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("finish", [torch.clone, torch.Tensor.tolist], ids=["tensors", "lists"])
def test_a_prediction_that_looks_ahead_gets_each_batch_once(finish, workers):
    class Model(Regressor):
        def predict_step(self, batch, batch_idx):
            return finish(self(batch[0]))

    data = DataLoader(samples(120), 4, num_workers=workers)
    torch.testing.assert_close(ipu_trainer(4).predict(Model(), data), cpu_trainer().predict(Model(), data))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("through_trainer", [False, True])
def test_a_loader_may_get_another_collator_between_epochs(through_trainer, workers):
    made = []

    def data():
        made.append(DataLoader(samples(64), 4, num_workers=workers))
        return made[-1]

    def swap(module):
        (module.trainer.train_dataloader if through_trainer else made[-1]).collate_fn = doubled

    fit_both(Regressor, data, callbacks=lambda: [Hooks(on_train_epoch_end=swap)], max_epochs=2)


def doubled(items):
    return [2 * each for each in default_collate(items)]
