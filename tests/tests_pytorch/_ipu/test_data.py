import collections
import dataclasses
import pathlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import BasePredictionWriter
from pytorch_lightning.strategies import IPUStrategy
from pytorch_lightning.utilities import CombinedLoader
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from tests_pytorch.helpers.ipu import (
    Hooks,
    Regressor,
    Slope,
    Validated,
    adam,
    assert_refused,
    assert_same_weights,
    compiles,
    cpu_trainer,
    fit_both,
    fit_with_replicas,
    ipu_trainer,
    loader,
    samples,
)
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


class Writer(BasePredictionWriter):
    def __init__(self):
        super().__init__("batch_and_epoch")
        self.indices = []

    def write_on_batch_end(self, trainer, module, prediction, batch_indices, batch, *args):
        assert len(prediction) == len(batch_indices) == len(batch[0])
        self.indices += batch_indices

    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.epoch_indices = sum(batch_indices[0], [])


@pytest.mark.parametrize(("count", "b", "r", "d"), [(10, 2, 2, 1), (103, 8, 4, 1), (103, 8, 1, 1), (3, 8, 2, 2)])
def test_every_sample_is_predicted_once_and_in_order(count, b, r, d):
    model, writer = Regressor(), Writer()
    trainer = ipu_trainer(r, d, callbacks=writer)
    predictions = trainer.predict(model, loader(count, b))
    torch.testing.assert_close(torch.cat(predictions), model(samples(count).tensors[0]))
    assert writer.indices == writer.epoch_indices == list(range(count))
    assert len(compiles(trainer)) <= 2


@pytest.mark.parametrize("hook", ["on_validation_start", "on_validation_batch_start", "on_validation_batch_end"])
@pytest.mark.parametrize("look", [list, lambda batches: next(iter(batches))], ids=["all", "first"])
@pytest.mark.parametrize(
    "make_loader",
    [
        lambda: loader(41),
        lambda: loader(41, num_workers=1),
        lambda: loader(41, collate_fn=lambda items: default_collate(items)),
        lambda: DataLoader(list(loader(41)), batch_size=None),
        lambda: DataLoader(Stream(41), batch_size=4),
    ],
    ids=["plain", "workers", "collate", "batches", "stream"],
)
def test_a_hook_may_read_the_loader_that_the_loop_is_reading(hook, look, make_loader):
    hooks = Hooks(**{hook: lambda module, *_: look(module.trainer.val_dataloaders)})
    expected, actual = (
        trainer.validate(Validated(), make_loader(), verbose=False)[0]
        for trainer in (cpu_trainer(), ipu_trainer(2, 2, callbacks=hooks))
    )
    assert actual == pytest.approx(expected)


def test_drop_last_in_evaluation_drops_what_the_cpu_drops():
    arguments = Validated(), loader(23, 4, drop_last=True), None, False
    assert ipu_trainer(4).validate(*arguments)[0] == pytest.approx(cpu_trainer().validate(*arguments)[0])


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        data = samples(self.count)
        return (data[index] for index in range(self.count))


class SizedStream(Stream):
    def __len__(self):
        return self.count


class Batches:
    def __init__(self, count):
        self.batches = list(loader(count))

    def __iter__(self):
        return iter(self.batches)


class Subclass(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


LOADERS = {
    "stream": lambda count: DataLoader(Stream(count), 4),
    "sized stream": lambda count: DataLoader(SizedStream(count), 4),
    "plain iterable": Batches,
    "subclass": lambda count: Subclass(samples(count), 4),
    "batch sampler": lambda count: DataLoader(samples(count), batch_sampler=BatchSampler(range(count), 4, False)),
    "index lists": lambda count: DataLoader(samples(count), batch_sampler=list(BatchSampler(range(count), 4, False))),
    "ready batches": lambda count: DataLoader(Batches(count).batches, batch_size=None),
    "workers": lambda count: loader(count, num_workers=2),
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("g", [1, 2])
def test_any_loader_trains_and_validates(kind, g):
    cpu, ipu = fit_both(
        Validated, lambda: LOADERS[kind](32), val=lambda: LOADERS[kind](23), accumulate_grad_batches=g, max_epochs=2
    )
    assert ipu.global_step == cpu.global_step
    results = ipu_trainer(2, 2).validate(ipu.lightning_module, LOADERS[kind](23), verbose=False)
    assert results[0]["val_loss"] == pytest.approx(cpu.callback_metrics["val_loss"].item(), rel=1e-5)


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("count", [3, 30])
def test_every_sample_of_any_loader_is_trained(kind, count):
    _, ipu = fit_with_replicas(Validated, 2, 3, lambda: LOADERS[kind](count), val=loader, max_epochs=2)
    assert "val_loss" in ipu.callback_metrics


def test_a_stock_loader_becomes_a_poptorch_loader(poptorch):
    trainer = ipu_trainer(4, accumulate_grad_batches=2)
    trainer.fit(Validated(), loader(64, 2), loader())
    assert isinstance(trainer.train_dataloader, poptorch.DataLoader)
    assert trainer.train_dataloader.options is trainer.strategy.training_opts
    assert trainer.val_dataloaders.options is trainer.strategy.inference_opts
    assert (trainer.train_dataloader.combinedBatchSize, trainer.val_dataloaders.combinedBatchSize) == (16, 16)
    again = ipu_trainer(2)
    again.fit(Regressor(), trainer.train_dataloader)
    assert again.global_step == 16


class Recorder(Slope):
    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen.append(batch)
        return super().training_step(batch, batch_idx)


def test_each_index_comes_once_an_epoch_from_the_users_own_loader(poptorch):
    class Model(Recorder):
        def train_dataloader(self):
            self.loader = poptorch.DataLoader(self.trainer.strategy.training_opts, torch.arange(64.0), 2, shuffle=True)
            return self.loader

    model, trainer = Model(), ipu_trainer(4)
    trainer.fit(model)
    assert trainer.train_dataloader.dataset is model.loader.dataset
    assert sorted(torch.cat(model.seen).tolist()) == list(range(64))


@pytest.mark.parametrize("own_loader", [False, True])
def test_each_replica_sees_one_intact_bucket(poptorch, own_loader):
    buckets, model = [[0, 2, 4, 6], [9, 11, 13, 15], [1, 3, 5, 7], [8, 10, 12, 14]], Recorder()
    trainer = ipu_trainer(2)
    make = lambda *args, **kwargs: poptorch.DataLoader(trainer.strategy.training_opts, *args, **kwargs)
    trainer.fit(model, (make if own_loader else DataLoader)(torch.arange(16.0), batch_sampler=buckets))
    assert [batch.tolist() for batch in model.seen] == buckets


@pytest.mark.parametrize("replicas", [1, 2])
def test_buckets_of_any_size(replicas):
    uneven = lambda: DataLoader(samples(), batch_sampler=[[0, 1], [2], [3, 4], [5], [6, 7, 8]])
    fit_with_replicas(lambda: Regressor(adam), replicas, 1, uneven, max_epochs=2)


def test_a_poptorch_loader_with_other_options_gives_its_micro_batches(poptorch):
    expected, actual = Regressor(), Regressor()
    cpu_trainer(accumulate_grad_batches=4).fit(expected, loader())
    data = poptorch.DataLoader(poptorch.Options().deviceIterations(2), samples(), 4)
    ipu_trainer(accumulate_grad_batches=4).fit(actual, data)
    assert_same_weights(actual, expected)


def test_a_poptorch_loader_in_evaluation(poptorch):
    model, writer = Validated(), Writer()
    trainer = ipu_trainer(2, callbacks=writer)

    def data(**kwargs):
        return poptorch.DataLoader(trainer.strategy.inference_opts, samples(23), 4, **kwargs)

    expected = cpu_trainer().validate(model, loader(23), verbose=False)[0]
    assert trainer.validate(model, data(drop_last=False), verbose=False)[0] == pytest.approx(expected)
    assert len(torch.cat(trainer.predict(model, data(drop_last=False)))) == 23
    assert writer.indices == list(range(23))
    with pytest.warns(UserWarning, match="drops the last 7 of 23 samples"):
        trainer.validate(model, data(), verbose=False)


@pytest.mark.parametrize("data", [samples(30), Stream(24)])
def test_a_poptorch_loader_that_is_short_or_unsized_trains(poptorch, data):
    expected, actual, trainer = Regressor(), Regressor(), ipu_trainer(2)
    cpu_trainer(accumulate_grad_batches=2).fit(expected, DataLoader(data, 4))
    trainer.fit(actual, poptorch.DataLoader(trainer.strategy.training_opts, data, 4, drop_last=False))
    assert_same_weights(actual, expected)


class Paired(Regressor):
    def training_step(self, batch, batch_idx):
        return self.loss(batch["a"]) + 2 * self.loss(batch["b"])

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx), batch_size=len(batch["a"][0]))


@pytest.mark.parametrize("mode", ["max_size_cycle", "min_size"])
@pytest.mark.parametrize("g", [1, 2])
def test_combined_loaders_pair_batches_as_on_the_cpu(mode, g):
    def combined(a, b):
        return CombinedLoader({"a": loader(a), "b": loader(b, 2)}, mode)

    train = combined(32, 6 if mode == "max_size_cycle" else 12)
    cpu, ipu = fit_both(Paired, lambda: train, val=lambda: combined(22, 9), accumulate_grad_batches=g, max_epochs=2)
    assert {type(each) for each in train.flattened} == {DataLoader}
    results = ipu_trainer(4).validate(ipu.lightning_module, combined(22, 9), verbose=False)
    assert results[0]["loss"] == pytest.approx(cpu.callback_metrics["loss"].item(), rel=1e-5)


def test_evaluation_loaders_of_different_shapes():
    class Model(Regressor):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            assert type(dataloader_idx) is int
            self.log("value", batch.square().mean() if dataloader_idx else self.loss(batch))

    data = [loader(10), DataLoader(torch.arange(35.0).view(7, 5), 3)]
    expected = cpu_trainer().validate(Model(), data, verbose=False)
    assert ipu_trainer(2).validate(Model(), data, verbose=False) == [pytest.approx(each) for each in expected]


def test_collation_sees_one_micro_batch():
    def time_major(items):
        inputs, targets = default_collate(items)
        return {
            "inputs": (inputs - inputs.mean(0)).t(),
            "targets": targets,
            "scale": targets.abs().max(),
            "n": len(items),
        }

    class Model(Validated):
        def loss(self, batch):
            return F.mse_loss(self(batch["inputs"].t()), batch["targets"] / batch["scale"]) / batch["n"]

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch), batch_size=batch["n"])

    _, ipu = fit_both(Model, lambda: loader(collate_fn=time_major), accumulate_grad_batches=2)
    arguments = ipu.lightning_module, loader(23, 3, collate_fn=time_major), None, False
    assert ipu_trainer(4).validate(*arguments)[0] == pytest.approx(cpu_trainer().validate(*arguments)[0])


def test_samples_of_different_shapes_are_predicted_one_by_one():
    class Model(Regressor):
        def predict_step(self, batch, batch_idx):
            return batch.sum()

    data = DataLoader([torch.ones(length) for length in (2, 3, 3, 2, 5)])
    assert torch.stack(ipu_trainer(4).predict(Model(), data)).tolist() == [2, 3, 3, 2, 5]


Pair = collections.namedtuple("Pair", ["inputs", "targets"])


@dataclasses.dataclass(frozen=True)
class Frozen:
    inputs: torch.Tensor
    targets: torch.Tensor


class Plain:
    def __init__(self, inputs, targets):
        self.inputs, self.targets = inputs, targets


class Slotted:
    __slots__ = ("inputs", "targets")

    def __init__(self, inputs, targets):
        self.inputs, self.targets = inputs, targets


class Encoding(collections.UserDict):
    def __init__(self, inputs, targets):
        super().__init__(inputs=inputs, targets=targets)

    inputs = property(lambda self: self["inputs"])
    targets = property(lambda self: self["targets"])


@pytest.fixture
def _slotted_parser(poptorch):
    class Parser(poptorch.ICustomArgParser):
        def yieldTensors(self, struct):
            yield from (struct.inputs, struct.targets)

        def reconstruct(self, original_structure, tensor_iterator):
            return Slotted(next(tensor_iterator), next(tensor_iterator))

    poptorch.registerCustomArgParser(Slotted, Parser())
    yield
    poptorch.registerCustomArgParser(Slotted, None)


@pytest.mark.usefixtures("_slotted_parser")
@pytest.mark.parametrize("kind", [Pair, Frozen, Plain, Slotted, Encoding])
@pytest.mark.parametrize("precision", [32, 16])
def test_the_step_sees_the_same_structure(kind, precision):
    class Model(Regressor):
        def training_step(self, batch, batch_idx):
            (pair,) = batch["nested"]
            assert type(pair) is kind
            assert pair.inputs.shape == (4, 4)
            return self.loss((pair.inputs, pair.targets))

    def data():
        return loader(collate_fn=lambda items: {"nested": [kind(*default_collate(items))]})

    expected, actual = Regressor(), Model()
    cpu_trainer().fit(expected, loader(32, 8))
    ipu_trainer(2, precision=precision).fit(actual, data())
    assert_same_weights(actual, expected, atol=1e-5 if precision == 32 else 1e-2)


def named(count):
    return [{"x": x, "y": y, "name": f"{index}.png", "task": "fit"} for index, (x, y) in enumerate(samples(count))]


@pytest.mark.parametrize("r", [1, 2])
def test_strings_may_change_and_come_back(r):
    class Model(Regressor):
        def training_step(self, batch, batch_idx):
            return self.loss((batch["x"], batch["y"])) * (2 if batch["task"][0] == "fit" else 0)

        def predict_step(self, batch, batch_idx):
            return {"name": batch["name"], "class": self(batch["x"]).argmax(1)}

    _, ipu = fit_both(Model, lambda: DataLoader(named(32), 4), accumulate_grad_batches=r)
    assert compiles(ipu) == ["train"]
    predictions = ipu_trainer(r).predict(ipu.lightning_module, DataLoader(named(11), 2))
    assert [name for each in predictions for name in each["name"]] == [f"{index}.png" for index in range(11)]
    expected = ipu.lightning_module(samples(11).tensors[0]).argmax(1)
    torch.testing.assert_close(torch.cat([each["class"] for each in predictions]), expected)


def test_strings_paths_and_arrays_can_be_used():
    class Model(Slope):
        def training_step(self, batch, batch_idx):
            inputs, paths, array = batch
            return self.weight * inputs.sum() * {"0": 2, "2": -1}[paths[0].name] * array.sum()

    def collate(items):
        return torch.stack(items), [pathlib.Path(str(int(item))) for item in items], np.ones(len(items))

    model = Model()
    ipu_trainer(2).fit(model, DataLoader(torch.arange(4.0), 2, collate_fn=collate))
    assert model.weight.item() == -(1 * 2 * 2 - 5 * 2) / 2


class Scaling(Slope):
    def training_step(self, batch, batch_idx):
        return (self.weight * batch).mean()


def test_shapes_that_keep_changing_hit_the_cap():
    data = (torch.ones(1, length) for length in range(1, 20))
    with pytest.raises(MisconfigurationException, match=r"compiled 3 times.*shape \(1, 4\) in place of.*PaddedLoader"):
        ipu_trainer(strategy=IPUStrategy(max_compiles=3)).fit(Scaling(), data)


def test_a_tensor_that_cannot_be_cut_is_refused(poptorch):
    options = poptorch.Options().replicationFactor(2)
    data = poptorch.DataLoader(options, samples(), 4, collate_fn=lambda items: [*default_collate(items), torch.ones(3)])
    assert_refused(Regressor(), r"shape \(3,\) cannot be cut", data, devices=2)


def test_values_that_the_device_cannot_hold_are_refused():
    large = DataLoader([(torch.full([4], 7e4), torch.ones(2))])
    assert_refused(Regressor(), "70000, which would overflow", large, ValueError, precision=16)
    assert_refused(Scaling(), f"integer {2**40}, which would wrap", DataLoader(torch.tensor([2**40])), ValueError)


@pytest.mark.parametrize("base", [DataLoader, Batches])
def test_a_stateful_loader_is_saved_and_restored(base):
    class Stateful(base):
        restored = None

        def state_dict(self):
            return {"position": 7}

        def load_state_dict(self, state):
            self.restored = state

    first, second = (Stateful(samples(), 4) if base is DataLoader else Stateful(32) for _ in range(2))
    trainer = ipu_trainer(2, max_steps=1)
    trainer.fit(Regressor(), first)
    trainer.save_checkpoint("last.ckpt")
    ipu_trainer(2, max_steps=2).fit(Regressor(), second, ckpt_path="last.ckpt")
    assert second.restored == {"position": 7}


@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "on_after_batch_transfer"])
def test_a_transfer_hook_sees_one_micro_batch(hook):
    def two_views(self, batch, dataloader_idx):
        return torch.cat([batch[0], batch[0] - batch[0].mean(0)]).t(), batch[1]

    class Model(Validated):
        def loss(self, batch):
            first, second = self(batch[0].t()).chunk(2)
            return F.mse_loss(first - 2 * second, batch[1])

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch), batch_size=len(batch[1]))

    setattr(Model, hook, two_views)
    _, ipu = fit_both(Model, accumulate_grad_batches=2)
    arguments = ipu.lightning_module, loader(23, 3), None, False
    assert ipu_trainer(4).validate(*arguments)[0] == pytest.approx(cpu_trainer().validate(*arguments)[0])


def test_predictions_with_an_item_for_each_sample_are_chained():
    class Model(Regressor):
        def predict_step(self, batch, batch_idx):
            return [{"boxes": row} for row in self(batch[0])]

    def predictions(trainer):
        return sum(trainer.predict(Model(), loader(14, 3)), [])

    torch.testing.assert_close(predictions(ipu_trainer(2)), predictions(cpu_trainer()))
