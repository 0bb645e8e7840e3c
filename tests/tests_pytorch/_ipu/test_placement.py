"""``ipus_per_replica``: the strategy's own placement, against the CPU and against sizes worked out on paper."""

import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from lightning_utilities.core.imports import RequirementCache
from pytorch_lightning._ipu.device import memory
from pytorch_lightning.accelerators import IPUAccelerator
from pytorch_lightning.strategies import IPUStrategy
from torch import nn
from torch.utils.data import DataLoader

from tests_pytorch.helpers.ipu import (
    QUIET,
    Validated,
    adam,
    assert_same_weights,
    compiles,
    fit_both,
    fit_with_replicas,
    ipu_trainer,
    loader,
    sgd,
)
from tests_pytorch.helpers.layouts import ipus_and_mode
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


class Deep(Validated):
    """Its eight inner layers have 10 kB of weights each."""

    def __init__(self, optimizer=sgd):
        super().__init__(optimizer)
        self.layers = nn.ModuleList(nn.Linear(50, 50, bias=False) for _ in range(8))
        self.net = nn.Sequential(nn.Linear(4, 50), nn.Linear(50, 2))

    def forward(self, inputs):
        hidden = self.net[0](inputs)
        for layer in self.layers:
            hidden = hidden + layer(hidden).tanh() / 8
        return self.net[1](hidden)


def on(ipus, **arguments):
    return {"strategy": IPUStrategy(ipus_per_replica=ipus, **arguments)}


@pytest.mark.parametrize(
    ("ipus", "accumulation", "mode"), [(2, 3, "pipelined"), (2, 2, "sharded"), (4, 7, "pipelined"), (3, 1, "sharded")]
)
def test_it_pipelines_with_enough_accumulation_and_else_names_that(ipus, accumulation, mode, caplog):
    with ipus_and_mode() as seen, caplog.at_level("INFO"):
        cpu, ipu = fit_both(Deep, lambda: loader(56), val=loader, accumulate_grad_batches=accumulation, ipu=on(ipus))
    assert seen == [(ipus, mode), (ipus, "pipelined")]
    assert (f"`accumulate_grad_batches={2 * ipus - 1}` or more" in caplog.text) == (mode == "sharded")
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)


@pytest.mark.parametrize("precision", ["16-true", "16-mixed"])
def test_placing_changes_no_weight_in_float16(precision):
    alone, placed = Deep(), Deep()
    for model, ipus in ((alone, 1), (placed, 4)):
        ipu_trainer(precision=precision, accumulate_grad_batches=7, **on(ipus)).fit(model, loader(56))
    assert_same_weights(placed, alone, atol=1e-4)


def test_equal_layers_are_shared_out_equally(caplog):
    with caplog.at_level("INFO"):
        ipu_trainer(accumulate_grad_batches=7, **on(4)).fit(Deep(), loader())
    (table,) = [message for message in caplog.messages if "is placed" in message]
    assert [row.split(None, 1) for row in table.splitlines()[2:]] == [
        ["0", "net.0, layers.0, layers.1"],
        ["1", "layers.2, layers.3"],
        ["2", "layers.4, layers.5"],
        ["3", "layers.6, layers.7, net.1"],
    ]


@pytest.mark.parametrize(
    ("chip", "offloads", "ipus", "is_off_chip"),
    [(350, None, 1, False), (320, None, 2, False), (200, None, 2, True), (200, False, 4, False), (100, None, 4, True)],
)
def test_auto_takes_the_fewest_ipus(chip, offloads, ipus, is_off_chip, monkeypatch):
    """With Adam the model takes 340 kB, of which 163 are state. Once it is placed, 60% of a chip count."""
    monkeypatch.setattr(memory, "CHIP", chip * 1000)
    with ipus_and_mode() as seen:
        _, trainer = fit_both(lambda: Deep(adam), lambda: loader(8), ipu=on("auto", offload_optimizer_state=offloads))
    executor = trainer.strategy.poptorch_models["train"]
    assert seen[0][0] == ipus
    assert (executor.options.toDict().get("location_optimizer") == {"onChip": 0}) == is_off_chip


def test_auto_warns_if_the_replicas_leave_too_few_ipus(monkeypatch):
    monkeypatch.setattr(memory, "CHIP", 100_000)
    with ipus_and_mode() as seen, pytest.warns(UserWarning, match="will not fit.*ipus_per_replica"):
        ipu_trainer(-1).fit(Deep(), loader(4 * IPUAccelerator.parse_devices(-1)))
    assert seen == [(1, "pipelined")]


def test_minus_one_takes_as_many_replicas_as_the_ipus_allow():
    assert ipu_trainer(-1, **on(4)).strategy.replication_factor == IPUAccelerator.parse_devices(-1) // 4


def test_declared_blocks_win(poptorch):
    model = Deep()
    poptorch.BeginBlock(model.layers[7], ipu_id=1)
    with ipus_and_mode() as seen:
        ipu_trainer(accumulate_grad_batches=8, **on(4)).fit(model, loader())
    assert seen == [(2, "pipelined")]


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_whole_step_is_sharded(replicas):
    model = lambda: Deep(lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9))
    with ipus_and_mode() as seen:
        fit_with_replicas(model, replicas, 2, gradient_clip_val=0.1, ipu=on(4))
    assert set(seen) == {(4, "sharded")}


class Frozen(Deep):
    def __init__(self):
        super().__init__()
        self.layers[6] = nn.LayerNorm(50).requires_grad_(False)


class Penalized(Deep):
    def loss(self, batch):
        return super().loss(batch) + 0.01 * sum(weight.square().sum() for weight in self.parameters())


class Branching(Deep):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) if batch_idx % 2 else self.net[1](self.layers[2](self.net[0](batch[0]))).square().mean()


class Looping(Deep):
    def forward(self, inputs):
        return super().forward(super().forward(inputs).repeat(1, 2).tanh())


class Remembering(Deep):
    """The first layer uses what the last has found."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, inputs):
        result = super().forward(inputs - self.centre)
        self.centre.copy_(result.detach().mean(0).repeat(2))
        return result


@pytest.mark.parametrize("whole_step", [False, True], ids=["native", "whole step"])
@pytest.mark.parametrize("model", [Frozen, Penalized, Branching, Looping, Remembering])
def test_weights_that_are_used_out_of_turn(model, whole_step):
    with ipus_and_mode() as seen:
        fit_both(model, lambda: loader(56), accumulate_grad_batches=7, ipu=on(2, whole_step=whole_step))
    assert set(seen) == {(2, "sharded" if whole_step or model is Remembering else "pipelined")}


class Language(Validated):
    """A batch's logits are 30 × 500 floats, which is 60 kB."""

    def __init__(self, uses_logits=False):
        super().__init__()
        self.embedding, self.net = nn.Embedding(500, 2), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        self.bias, self.uses_logits = nn.Parameter(torch.zeros(500)), uses_logits

    def loss(self, tokens):
        logits = F.linear(self.net(self.embedding(tokens)), self.embedding.weight, self.bias)
        logits = (logits / 3).tanh() * 3
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=1)
        return loss + logits.mean() if self.uses_logits else loss


@pytest.mark.parametrize("uses_logits", [False, True])
def test_logits_that_do_not_fit_are_serialized_unless_they_have_another_use(uses_logits, monkeypatch, caplog):
    monkeypatch.setattr(memory, "CHIP", 300_000)
    tokens = lambda: DataLoader(torch.arange(330).reshape(30, 11) % 23 * 21 + 1, 3)
    with caplog.at_level("INFO"):
        cpu, ipu = fit_both(lambda: Language(uses_logits), tokens, val=tokens, accumulate_grad_batches=5, ipu=on(2))
    torch.testing.assert_close(ipu.callback_metrics, cpu.callback_metrics)
    assert ("a few rows at a time" in caplog.text) != uses_logits


def test_a_later_run_keeps_its_programs_only_for_the_same_ipus():
    trainer, model = ipu_trainer(**on(2)), Deep()
    for ipus in (2, 2, 4):
        trainer.strategy.ipus_per_replica = ipus
        trainer.validate(model, loader())
    assert compiles(trainer) == ["validate"] * 2


@pytest.mark.parametrize(
    "arguments",
    [
        {"ipus_per_replica": 0},
        {"ipus_per_replica": "all"},
        {"ipus_per_replica": True},
        {"memory_proportion": 20},
        {"half_partials": "yes"},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(arguments):
    ((name, value),) = arguments.items()
    with pytest.raises(ValueError, match=re.escape(f"{name}={value!r})` is not valid")):
        IPUStrategy(**arguments)


def test_the_plain_arguments_reach_the_program_and_leave_the_given_options_alone(poptorch):
    given, expected = poptorch.Options().replicationFactor(2), poptorch.Options()
    location = poptorch.TensorLocationSettings().useOnChipStorage(False).useReplicatedTensorSharding(True)
    expected.TensorLocations.setOptimizerLocation(location)
    expected.Precision.enableStochasticRounding(True).setPartialsType(torch.half)
    switches = ("offload_optimizer_state", "shard_optimizer_state", "half_partials", "stochastic_rounding")
    trainer = ipu_trainer(**on(1, training_opts=given, memory_proportion=0.3, **dict.fromkeys(switches, True)))
    trainer.fit(Deep(adam), loader(8))
    options = trainer.strategy.poptorch_models["train"].options
    assert expected._Popart.options.items() <= options._Popart.options.items()
    assert options.TensorLocations.location_optimizer == expected.TensorLocations.location_optimizer
    assert options.available_memory_proportion[0] == 0.3
    assert not given.available_memory_proportion


def test_options_come_from_a_file(tmp_path):
    lines = [
        "# Two replicas",
        "replicationFactor(2)",
        "Precision.setPartialsType(poptorch.torch.float32)",
        "TensorLocations.setOptimizerLocation(poptorch.TensorLocationSettings().useOnChipStorage(False))",
        "_Popart.set('outlineThreshold', -1.0)",
        "setExecutionStrategy(poptorch.ShardedExecution(poptorch.AutoStage.AutoIncrement))",
    ]
    (tmp_path / "options.conf").write_text("\n".join(lines))
    with ipus_and_mode() as seen:
        fit_both(
            Deep,
            accumulate_grad_batches=2,
            ipu={"accumulate_grad_batches": 1, **on(2, training_opts=str(tmp_path / "options.conf"))},
        )
    assert seen == [(2, "sharded")]


@pytest.mark.parametrize(
    "line", ["deviceIterations(4", "deviceIterations(len('ab'))", "logDir(poptorch.os.getcwd())", "__init__()", "a = 1"]
)
def test_an_options_file_holds_only_setters(line, tmp_path):
    (tmp_path / "options.conf").write_text(f"replicationFactor(2)\n{line}\n")
    with pytest.raises(ValueError, match=f"Line 2 of .* is {re.escape(repr(line))}"):
        IPUStrategy(inference_opts=tmp_path / "options.conf")


def test_the_arguments_come_from_a_configuration_file(tmp_path, monkeypatch):
    # On Python 3.8, this check ignores the markers of jsonargparse's requirements, and so turns LightningCLI off.
    monkeypatch.setattr(RequirementCache, "_check_extras_available", lambda *_: True, raising=False)
    from pytorch_lightning.cli import LightningCLI

    class Model(Deep):
        def __init__(self):
            super().__init__()

    options, file = tmp_path / "options.conf", tmp_path / "config.yaml"
    options.write_text("replicationFactor(2)")
    arguments = f"ipus_per_replica: 4, memory_proportion: 0.3, offload_optimizer_state: true, training_opts: {options}"
    file.write_text(f"trainer: {{strategy: {{class_path: IPUStrategy, init_args: {{{arguments}}}}}}}")
    with mock.patch("sys.argv", ["train.py", "--config", str(file)]):
        cli = LightningCLI(
            Model, trainer_defaults=QUIET, save_config_callback=None, seed_everything_default=False, run=False
        )
    strategy = cli.trainer.strategy
    assert (strategy.ipus_per_replica, strategy.replication_factor) == (4, 2)
    assert strategy.training_opts.available_memory_proportion[3] == 0.3
    assert strategy.training_opts.TensorLocations.location_optimizer == {"onChip": 0}


def test_a_missing_options_file_is_named():
    with pytest.raises(FileNotFoundError, match="no options file 'absent.conf'"):
        IPUStrategy(training_opts="absent.conf")
