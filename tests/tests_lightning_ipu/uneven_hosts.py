"""What two processes do when they differ. Each runs all the cases, and stops at the first that fails."""

import copy
import os
import sys
from pathlib import Path

import poptorch
import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.utilities import CombinedLoader
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch.utils.data import DataLoader, IterableDataset

from tests_pytorch.helpers.ipu import (
    Hooks,
    Regressor,
    Slope,
    Validated,
    adam,
    assert_same_weights,
    cpu_trainer,
    ipu_trainer,
    loader,
    samples,
    with_step,
)

RANK = int(os.environ["RANK"])
CASES = []


def case(function):
    CASES.append(function)
    return function


def ddp_trainer(**flags):
    return cpu_trainer(devices=2, strategy="ddp", **flags)


class Stream(IterableDataset):
    """Yields the samples that ``order`` names for each pass."""

    def __init__(self, order):
        self.order, self.passes = order, 0

    def __iter__(self):
        self.passes += 1
        data = samples(64)
        return (data[index] for index in self.order())


class SizedStream(Stream):
    def __len__(self):
        return len(self.order())


def sharded(count=64):
    return lambda: range(RANK, count, 2)


def own_shard():
    return DataLoader(Stream(sharded(32)), 4)


def shuffled():
    return torch.randperm(64, generator=torch.Generator().manual_seed(RANK)).tolist()


def first_batch_alike():
    return [*range(4), *range(4 + RANK, 60, 2)]


@case
def streams_that_differ_train_as_under_ddp():
    for kind, order in [(Stream, sharded()), (Stream, shuffled), (SizedStream, sharded()), (SizedStream, shuffled)]:
        trainers = [make(max_epochs=2, accumulate_grad_batches=2) for make in (ddp_trainer, ipu_trainer)]
        for trainer in trainers:
            trainer.fit(Regressor(), DataLoader(kind(order), 4))
        assert trainers[1].global_step == trainers[0].global_step
        assert_same_weights(trainers[1].lightning_module, trainers[0].lightning_module)


@case
def streams_that_only_begin_alike_lose_nothing():
    expected, actual = Regressor(), Regressor()
    ddp_trainer().fit(expected, DataLoader(Stream(first_batch_alike), 4))
    ipu_trainer().fit(actual, DataLoader(Stream(first_batch_alike), 4))
    assert_same_weights(actual, expected)


@case
def a_common_stream_is_shared_out():
    for kind in (Stream, SizedStream):
        expected, actual = Validated(), Validated()
        cpu, ipu = cpu_trainer(max_epochs=2), ipu_trainer(max_epochs=2)
        cpu.fit(expected, DataLoader(samples(64), 8), DataLoader(kind(lambda: range(41)), 4))
        ipu.fit(actual, DataLoader(kind(lambda: range(64)), 4), DataLoader(kind(lambda: range(41)), 4))
        assert_same_weights(actual, expected)
        torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)


@case
def a_common_stream_that_parts_later_trains_every_sample():
    seen = []
    stream = SizedStream(lambda: shuffled() if stream.passes > 1 else range(64))
    hooks = Hooks(on_train_batch_start=lambda module, batch, index: seen.append(batch[1][:, 0]))
    trainer = ipu_trainer(max_epochs=3, callbacks=hooks)
    trainer.fit(Regressor(), DataLoader(stream, 4))
    _, counts = trainer.strategy.all_gather(torch.cat(seen)).unique(return_counts=True)
    assert counts.tolist() == [3] * 64


@case
def a_shorter_shard_repeats_its_last_batch_and_is_validated_whole():
    for kind in (Stream, SizedStream):
        expected, actual, trainer = Validated(), Validated(), ipu_trainer()
        evened = sharded(48) if RANK else lambda: [*range(0, 32, 2), *[24, 26, 28, 30] * 2]
        ddp_trainer().fit(expected, DataLoader(kind(evened), 4))
        trainer.fit(actual, DataLoader(kind(sharded(32 + 16 * RANK)), 4), DataLoader(kind(sharded(17)), 4))
        assert_same_weights(actual, expected)
        whole = [each[:17] for each in samples(64).tensors]
        torch.testing.assert_close(trainer.callback_metrics["val_loss"], expected.loss(whole))


@case
def paired_streams_are_validated_whole():
    class Model(Regressor):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch[0]) + self.loss(batch[1]), batch_size=4)

    def data():
        return CombinedLoader([DataLoader(Stream(lambda n=n: range(n)), 4) for n in (20, 40)], "min_size")

    (expected,) = cpu_trainer().validate(Model(), data(), verbose=False)
    assert ipu_trainer().validate(Model(), data(), verbose=False) == [pytest.approx(expected)]


@case
def one_process_reads_while_the_other_waits_or_goes_on():
    def run(make_trainer):
        reads = []

        def read(module, *_):
            trainer = module.trainer
            if module.global_rank == trainer.global_step % 2:
                state = trainer.strategy.optimizer_state(trainer.optimizers[0])["state"]
                reads.append(copy.deepcopy([module.state_dict(), state]))
            if trainer.global_step % 3:
                dist.barrier()

        make_trainer(max_epochs=2, callbacks=Hooks(on_train_batch_end=read)).fit(
            Validated(adam), own_shard(), loader(18)
        )
        return reads

    torch.testing.assert_close(run(ipu_trainer), run(ddp_trainer))


@case
def one_process_edits_as_under_ddp():
    def edit(module, *_):
        if RANK == 0 and module.global_step == 2:
            module.net[0].bias.data.mul_(0.5)
        if RANK == 1 and module.global_step == 3:
            module.trainer.optimizers[0].state[module.net[2].weight]["exp_avg"].zero_()

    expected, actual = Validated(adam), Validated(adam)
    for make, model in ((ddp_trainer, expected), (ipu_trainer, actual)):
        make(max_epochs=2, callbacks=Hooks(on_train_batch_end=edit)).fit(model, own_shard(), loader(18))
    assert_same_weights(actual, expected)


@case
def a_checkpoint_resumes_with_the_state_of_each_process():
    expected, actual = Validated(adam), Validated(adam)
    cpu_trainer(max_epochs=2).fit(expected, loader(32, 8), loader(18))
    saving = ModelCheckpoint(".", "last", enable_version_counter=False)
    ipu_trainer(callbacks=saving, enable_checkpointing=True).fit(Validated(adam), loader(), loader(18))
    assert len(torch.load("last.ckpt")["optimizer_states"][0]["ipu_extra_state"]) == 2
    ipu_trainer(max_epochs=2).fit(actual, loader(), loader(18), ckpt_path="last.ckpt")
    assert_same_weights(actual, expected)


@case
def what_uneven_shares_collected_is_gathered():
    class Model(Regressor):
        def on_validation_start(self):
            self.outputs = []

        def validation_step(self, batch, batch_idx):
            self.outputs.append(self(batch[0]))

        def on_validation_epoch_end(self):
            joined = torch.cat(self.outputs)
            self.gathered = [
                self.all_gather(joined),
                self.trainer.strategy.all_gather(joined),
                torch.cat([each["y"] for each in self.all_gather([{"y": each} for each in self.outputs])], dim=1),
            ]

    model = Model()
    ipu_trainer().validate(model, loader(18), verbose=False)
    expected = model(samples(18).tensors[0]).sort(0).values
    for gathered in model.gathered:
        torch.testing.assert_close(gathered.flatten(0, 1).sort(0).values, expected)
    assert "all_gather" not in vars(model)


@case
def programs_or_settings_that_differ_are_refused():
    def slow_down(module, *_):
        module.trainer.optimizers[0].param_groups[0]["lr"] = 0.1 / (1 + RANK)

    with pytest.raises(MisconfigurationException, match="different optimizer settings"):
        ipu_trainer(callbacks=Hooks(on_train_batch_end=slow_down)).fit(Regressor(), loader())
    model = with_step(lambda self, batch, batch_idx: (self.weight * batch).mean(), Slope)()
    with pytest.raises(MisconfigurationException, match="need different programs"):
        ipu_trainer().fit(model, DataLoader(Ragged(), 1))
    assert model.weight.item() == -1.5


class Ragged(IterableDataset):
    def __iter__(self):
        return iter([torch.ones(1) + RANK, torch.ones(1 + RANK)])


@case
def an_error_in_one_process_ends_the_other_with_its_weights():
    def fail(module, *_):
        if RANK == 1 and module.global_step == 2:
            raise ZeroDivisionError

    expected, actual = Regressor(), Regressor()
    cpu_trainer(max_steps=2).fit(expected, loader(32, 8))
    with pytest.raises(ZeroDivisionError) if RANK else pytest.raises(RuntimeError, match="process 1 has ended its run"):
        ipu_trainer(callbacks=Hooks(on_train_batch_start=fail)).fit(actual, loader())
    assert_same_weights(actual, expected)


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(2))

    def forward(self, inputs):
        return poptorch.identity_loss(self.weight * inputs, "sum")


def spanning_executor():
    options, model = poptorch.Options(), Line()
    options.Distributed.configureProcessId(RANK, 2)
    return poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), lr=1.0))


@case
def the_emulator_fails_on_what_only_one_process_does():
    executor, inputs = spanning_executor(), torch.tensor([2.0, 4.0]) + 8 * RANK
    executor(inputs)
    assert executor.model.weight.tolist() == [-6, -8]
    for words, alone in {
        "weights to the host": executor.copyWeightsToHost,
        "random state": lambda: executor.rng_state,
        "a compile": lambda: spanning_executor().compile(inputs),
    }.items():
        with pytest.raises(poptorch.Error, match=f"(a step.*{words}|{words}.*a step)"):
            executor(inputs) if RANK else alone()
    if RANK == 0:  # the other ends
        with pytest.raises(poptorch.Error, match="makes a step, but another has ended, or has not joined"):
            executor(inputs)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    for each in CASES:
        each()
    Path(f"{RANK}.passed").touch()
