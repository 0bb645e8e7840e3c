import logging

import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.accelerators import IPUAccelerator
from pytorch_lightning.strategies import IPUStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch.utils.data import BatchSampler, DataLoader, Dataset, SequentialSampler

from tests_pytorch.helpers.ipu import (
    QUIET,
    Regressor,
    Validated,
    adam,
    assert_refused,
    assert_same_weights,
    cpu_trainer,
    fit_both,
    ipu_trainer,
    loader,
    samples,
)
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


def test_changing_only_the_accelerator_changes_nothing():
    trainers = [Trainer(accelerator=accelerator, **QUIET) for accelerator in ("cpu", "ipu")]
    for trainer in trainers:
        trainer.fit(Regressor(), loader())
    assert trainers[1].global_step == trainers[0].global_step == 8
    assert_same_weights(trainers[1].lightning_module, trainers[0].lightning_module)


@pytest.mark.parametrize(
    ("devices", "use", "hints"), [("auto", "1 replica", 1), (1, "1 replica", 0), (4, "4 replicas", 0)]
)
def test_the_banner_says_what_is_used_and_how_to_use_more(caplog, devices, use, hints):
    with caplog.at_level(logging.INFO):
        cpu_trainer()
        assert "IPU" not in caplog.text
        ipu_trainer(devices)
    assert f"IPU available: True, using: {use}" in caplog.messages
    assert sum("set `devices`" in message for message in caplog.messages) == hints


@pytest.mark.parametrize(("ipus", "reserved"), [((), 1), ((0, 1), 2), ((0, 1, 2), 4)])
def test_minus_one_takes_as_many_replicas_as_fit(poptorch, ipus, reserved):
    replicas, expected, actual = IPUAccelerator.parse_devices(-1) // reserved, Regressor(), Regressor()
    for layer, ipu in zip(actual.net, ipus):
        poptorch.BeginBlock(layer, ipu_id=ipu)
    cpu_trainer(accumulate_grad_batches=5 * replicas).fit(expected, loader(10 * replicas, 1))
    trainer = ipu_trainer(-1, accumulate_grad_batches=5)
    trainer.fit(actual, loader(10 * replicas, 1))
    assert (trainer.num_devices, trainer.global_step) == (replicas, 2)
    assert_same_weights(actual, expected)


def test_absurd_counts_are_refused(poptorch):
    assert_refused(Regressor(), "`devices=1000000000` .* limit of 4096", error=ValueError, devices=10**9)
    assert_refused(Regressor(), "1000000000 device iterations.* limit is 10000000", device_iterations=10**9)
    assert_refused(Regressor(), "1000000000 accumulation steps.* limit is 10000000", accumulate_grad_batches=10**9)
    strategy = IPUStrategy(inference_opts=poptorch.Options().deviceIterations(10**9))
    with pytest.raises(MisconfigurationException, match="1000000000 device iterations.* limit is 10000000"):
        ipu_trainer(strategy=strategy).validate(Validated(), loader())


def centred_rmsprop(parameters):
    return torch.optim.RMSprop(parameters, momentum=0.5, centered=True)


@pytest.mark.parametrize(
    ("optimizer", "entry"),
    [(adam, "exp_avg"), (adam, "exp_avg_sq"), (centred_rmsprop, "grad_avg"), (centred_rmsprop, "momentum_buffer")],
)
def test_a_checkpoint_that_lacks_optimizer_state_is_refused_as_on_the_cpu(optimizer, entry):
    trainer = cpu_trainer()
    trainer.fit(Regressor(optimizer), loader())
    trainer.save_checkpoint("last.ckpt")
    checkpoint = torch.load("last.ckpt")
    del checkpoint["optimizer_states"][0]["state"][2][entry]
    torch.save(checkpoint, "last.ckpt")
    with pytest.raises(KeyError, match=entry):
        cpu_trainer(max_epochs=2).fit(Regressor(optimizer), loader(), ckpt_path="last.ckpt")
    model = Regressor(optimizer)
    with pytest.raises(MisconfigurationException, match=f"`net.2.weight` .* lacks `{entry}`"):
        ipu_trainer(max_epochs=2).fit(model, loader(), ckpt_path="last.ckpt")
    assert_same_weights(model, trainer.lightning_module, atol=0)


class Endless(Dataset):
    def __init__(self, item):
        self.item = item

    def __len__(self):
        return 10**10

    def __getitem__(self, index):
        return self.item(index % 8)


class OwnBatchSampler(BatchSampler):
    pass


@pytest.mark.parametrize("kind", ["plain", "batch sampler", "ready batches"])
def test_a_very_long_data_set_is_not_read_ahead(kind):
    data = Endless(samples().__getitem__)
    loaders = {
        "plain": DataLoader(data, 3),
        "batch sampler": DataLoader(data, batch_sampler=OwnBatchSampler(SequentialSampler(data), 3, False)),
        "ready batches": DataLoader(Endless(list(loader()).__getitem__), batch_size=None),
    }
    flags = {"max_steps": 2, "limit_val_batches": 2, "val_check_interval": 2, "accumulate_grad_batches": 2}
    cpu, ipu = fit_both(Validated, lambda: loaders[kind], val=lambda: loaders[kind], **flags)
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)
