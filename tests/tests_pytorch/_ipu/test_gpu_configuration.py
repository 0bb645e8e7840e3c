"""A configuration for several GPUs, in which only the accelerator is changed."""

import logging
from unittest import mock

import pytest
import torch
from lightning_utilities.core.imports import RequirementCache
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.plugins import TorchCheckpointIO
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy, IPUStrategy, SingleDeviceStrategy, StrategyRegistry
from pytorch_lightning.strategies.ddp_step_sync import StepSyncDDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from tests_pytorch.helpers.ipu import QUIET, Regressor, assert_same_weights, cpu_trainer, ipu_trainer, loader
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


class OwnDDP(DDPStrategy):
    pass


@pytest.mark.parametrize(
    ("strategy", "name"),
    [
        ("ddp", "`strategy='ddp'`"),
        (
            "{class_path: DDPStrategy, init_args: {start_method: spawn}, dict_kwargs: {static_graph: true}}",
            "`DDPStrategy`",
        ),
    ],
)
def test_a_configuration_file_trains_two_replicas_and_says_so(tmp_path, monkeypatch, caplog, strategy, name):
    # On Python 3.8, this check ignores the markers of jsonargparse's requirements, and so turns LightningCLI off.
    monkeypatch.setattr(RequirementCache, "_check_extras_available", lambda *_: True, raising=False)
    from pytorch_lightning.cli import LightningCLI

    class Model(Regressor):
        def __init__(self):
            super().__init__()

    file = tmp_path / "gpus.yaml"
    file.write_text(f"trainer:\n  accelerator: ipu\n  strategy: {strategy}\n  devices: [0, 1]\n")
    with mock.patch("sys.argv", ["train.py", "--config", str(file)]), caplog.at_level(logging.INFO):
        cli = LightningCLI(
            Model, trainer_defaults=QUIET, save_config_callback=None, seed_everything_default=False, run=False
        )
    assert [message for message in caplog.messages if name in message] == [
        f"IPU: {name} with `devices=[0, 1]` runs as 2 replicas in this process, on whichever IPUs are free"
    ]
    assert not cli.trainer.strategy.static_graph  # DDP's argument of that name promises something else

    expected = Regressor()
    cpu_trainer(accumulate_grad_batches=2).fit(expected, loader())
    cli.trainer.fit(cli.model, loader())
    assert_same_weights(cli.model, expected)


def test_every_name_of_ddp_means_replicas():
    names = [name for name in StrategyRegistry if name.startswith("ddp")]
    assert {"ddp_spawn", "ddp_find_unused_parameters_true", "ddp_step_sync"} < set(names)
    for strategy in (*names, DDPStrategy(find_unused_parameters=True), StepSyncDDPStrategy()):
        made = ipu_trainer(2, strategy=strategy).strategy
        assert (type(made), made.replication_factor, made.world_size) == (IPUStrategy, 2, 1)


@pytest.mark.parametrize("strategy", ["auto", "ddp"])
@pytest.mark.parametrize(("devices", "replicas"), [("0,1", 2), ("3,", 1), ([5], 1), ((4, 5, 6, 7), 4), ("2", 2)])
def test_each_listed_device_is_a_replica(strategy, devices, replicas):
    assert ipu_trainer(devices, strategy=strategy).strategy.replication_factor == replicas


def test_the_parts_of_a_ddp_strategy_carry_over():
    io, environment = TorchCheckpointIO(), LightningEnvironment()
    gpus = [torch.device("cuda", index) for index in range(2)]
    strategy = DDPStrategy(parallel_devices=gpus, checkpoint_io=io, cluster_environment=environment)
    made = ipu_trainer("auto", strategy=strategy).strategy
    assert (made.checkpoint_io, made.cluster_environment, made.replication_factor) == (io, environment, 2)


@pytest.mark.parametrize(
    ("make_strategy", "message"),
    [
        (lambda: "deepspeed", "`strategy='deepspeed'` cannot run on IPUs"),
        (lambda: "ddp_sharded", "`strategy='ddp_sharded'` cannot run on IPUs"),
        (SingleDeviceStrategy, "`SingleDeviceStrategy` cannot run on IPUs"),
        (OwnDDP, "`OwnDDP` cannot run on IPUs"),
        (lambda: DDPStrategy(ddp_comm_hook=print, dim=1), r"cannot apply its \['ddp_comm_hook', 'dim'\]"),
        (lambda: DDPStrategy(accelerator=CPUAccelerator()), r"cannot apply its \['accelerator'\]"),
    ],
)
def test_a_strategy_that_does_not_mean_replicas_is_refused(make_strategy, message):
    with pytest.raises(ValueError, match=f"{message}.*Leave `strategy` out"):
        ipu_trainer(2, strategy=make_strategy())


def test_a_launcher_with_a_process_for_each_gpu_does_not_multiply_the_replicas(monkeypatch):
    variables = {"TORCHELASTIC_RUN_ID": "run", "WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0", "GROUP_RANK": "0"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(MisconfigurationException, match="2 replicas to each of the 2 processes"):
        ipu_trainer(2, strategy="ddp")
    assert ipu_trainer(2, strategy="ddp", num_nodes=2).strategy.replication_factor == 2
