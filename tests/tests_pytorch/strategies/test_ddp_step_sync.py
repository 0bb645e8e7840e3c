"""Two real processes on gloo run every scenario in one launch. The answer is one process on the joined batches."""

import os
import sys
import warnings
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.plugins import MixedPrecision, Precision
from pytorch_lightning.strategies import DDPStrategy, StrategyRegistry
from pytorch_lightning.strategies.ddp_step_sync import StepSyncDDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.data import DataLoader

RANKS = 2
BATCHES = 4
FLOAT_BYTES = 4
DATA = torch.randn(BATCHES, RANKS, 3, 4, generator=torch.Generator().manual_seed(1))
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1)


class Scenario(LightningModule):
    """A batch is `[ranks held, samples, features]`: one rank's share in a process of two, both in the reference."""

    strategy_arguments = {}
    reductions_per_batch = 1

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.body = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
        self.head = nn.Linear(4, 1)
        self.seen = []

    @property
    def ranks(self):
        return [self.global_rank] if self.trainer.world_size > 1 else list(range(RANKS))

    def train_dataloader(self):
        return DataLoader(DATA[:, self.ranks], batch_size=None)

    def configure_optimizers(self):
        return SGD(self.parameters())

    def plugins(self):
        return None

    def loss(self, batch):
        return (self.head(self.body(batch)) - batch.sum(-1, keepdim=True)).square().mean()

    def backward_on(self, rank, loss_of, batch):
        """A backward pass that only one rank makes, on its own samples."""
        if rank in self.ranks:
            self.manual_backward(loss_of(batch[self.ranks.index(rank)]) / len(self.ranks))

    def reduce_now(self, parameters):
        if isinstance(self.trainer.strategy, StepSyncDDPStrategy):
            self.trainer.strategy.reduce_gradients(parameters)

    def gradient_norm(self):
        return torch.cat([p.grad.flatten() for p in self.parameters()]).norm().item()

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.accumulate(batch)
        self.update()

    def accumulate(self, batch):
        self.manual_backward(self.loss(batch))

    def update(self):
        self.optimizers().step()


class Gan(Scenario):
    reductions_per_batch = 2

    def configure_optimizers(self):
        return SGD(self.body.parameters()), SGD(self.head.parameters())

    def differentiate(self, loss):
        self.manual_backward(loss)

    def turn_of(self, optimizer):
        return nullcontext()

    def training_step(self, batch, batch_idx):
        generator_optimizer, discriminator_optimizer = self.optimizers()
        with self.turn_of(discriminator_optimizer):
            discriminator_optimizer.zero_grad()
            self.differentiate(F.softplus(-self.head(batch)).mean())
            self.differentiate(F.softplus(self.head(self.body(batch).detach())).mean())
            self.differentiate(self.head(batch.flip(-1)).square().mean())
            discriminator_optimizer.step()
        with self.turn_of(generator_optimizer):
            generator_optimizer.zero_grad()
            self.differentiate(F.softplus(-self.head(self.body(batch))).mean())
            generator_optimizer.step()


class GanWithBareBackward(Gan):
    def differentiate(self, loss):
        loss.backward()


class GanWithToggling(Gan):
    def turn_of(self, optimizer):
        return optimizer.toggle_model(sync_grad=False)


class GanWithRawOptimizers(GanWithBareBackward):
    def optimizers(self):
        return super().optimizers(use_pl_optimizer=False)


class SmallBuckets(Scenario):
    strategy_arguments = {"bucket_cap_mb": 30 * FLOAT_BYTES / 2**20}
    reductions_per_batch = 3  # 24 + 6, 24 + 4, and 4 + 1 elements


class MixedTypes(Scenario):
    reductions_per_batch = 3

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn((), dtype=torch.float64))
        self.phase = nn.Parameter(torch.randn(4, dtype=torch.complex64))
        self.body[0].weight = nn.Parameter(torch.randn(4, 6).t())  # not contiguous

    def loss(self, batch):
        return super().loss(batch) + 0.1 * (self.gain * batch).square().mean() + (self.phase * batch).abs().mean()


class Accumulation(Scenario):
    reductions_per_batch = 0.5

    def training_step(self, batch, batch_idx):
        self.accumulate(batch)
        if batch_idx % 2:
            self.update()
            self.zero_grad()


class GradientsNeverCleared(Scenario):
    def training_step(self, batch, batch_idx):
        self.manual_backward(0.1 * self.loss(batch))
        self.update()


class Clipping(Scenario):
    reductions_per_batch = 2  # the second is a vote of one number
    algorithm = "norm"

    def accumulate(self, batch):
        super().accumulate(batch)
        self.clip_gradients(self.optimizers(), 0.2, self.algorithm)


class ClippingByValue(Clipping):
    algorithm = "value"


class BareBackwardAfterClipping(Clipping):
    reductions_per_batch = 3

    def accumulate(self, batch):
        super().accumulate(batch)
        self.loss(batch.flip(-1)).backward()


class OneRankGoesOnAfterClipping(Clipping):
    reductions_per_batch = 3

    def accumulate(self, batch):
        super().accumulate(batch)
        self.backward_on(1, self.loss, batch)


class TorchClippingAfterReducing(Scenario):
    reductions_per_batch = 3

    def update(self):
        self.reduce_now(self.optimizers())
        self.seen.append(nn.utils.clip_grad_norm_(self.parameters(), 0.2).item())
        super().update()


class HookThatClips(Scenario):
    def on_before_optimizer_step(self, optimizer):
        self.seen.append(self.gradient_norm())
        self.clip_gradients(optimizer, 0.2)


class HookThatDifferentiates(Scenario):
    reductions_per_batch = 2

    def accumulate(self, batch):
        self.batch = batch
        super().accumulate(batch)

    def on_before_optimizer_step(self, optimizer):
        with torch.enable_grad():
            self.manual_backward(0.1 * self.loss(self.batch.flip(-1)))


class HookThatStepsAnotherOptimizer(Scenario):
    reductions_per_batch = 2

    def configure_optimizers(self):
        return SGD(self.body.parameters()), SGD(self.head.parameters())

    def update(self):
        self.optimizers()[0].step()

    def on_before_optimizer_step(self, optimizer):
        self.trainer.optimizers[1].step()


class Closure(HookThatClips):
    reductions_per_batch = 2  # the second is the closure's loss

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        assert self.optimizers().step(closure=partial(self.accumulate, batch)) is None


class ClosureThatReturnsAFloat(Scenario):
    reductions_per_batch = 2

    def training_step(self, batch, batch_idx):
        def closure():
            self.accumulate(batch)
            return self.loss(batch).item()

        self.zero_grad()
        self.seen.append(self.optimizers(use_pl_optimizer=False).step(closure=closure))


class LineSearch(Scenario):
    reductions_per_batch = None
    use_pl_optimizer = True

    def __init__(self):
        super().__init__()
        self.double()

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def training_step(self, batch, batch_idx):
        def closure():
            self.zero_grad()
            loss = self.loss(batch.double())
            self.manual_backward(loss)
            return loss

        self.seen.append(self.optimizers(self.use_pl_optimizer).step(closure).item())


class RawLineSearch(LineSearch):
    use_pl_optimizer = False


class OptimizerUnknownToTheTrainer(Scenario):
    def on_train_start(self):
        self.own = SGD(self.parameters())

    def update(self):
        self.own.step()


class PrivateOptimizerOnOneRank(Scenario):
    def update(self):
        if self.global_rank == 0:
            latent = torch.ones(2, requires_grad=True)
            latent.sum().backward()
            torch.optim.SGD([latent], lr=0.5).step()
            assert latent.tolist() == [0.5, 0.5]
        super().update()


class OptimizerInsideAnOptimizer(Scenario):
    class Outer(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.inner = [SGD([parameter]) for parameter in parameters]

        def step(self, closure=None):
            for optimizer in self.inner:
                optimizer.step()

    def configure_optimizers(self):
        return self.Outer(list(self.parameters()))

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.accumulate(batch)
        self.optimizers(use_pl_optimizer=batch_idx % 2 == 0).step()


class UpdateByHandAfterReducing(Scenario):
    reductions_per_batch = None

    @torch.no_grad()
    def update(self):
        self.reduce_now([])
        self.reduce_now(self.head.bias)
        self.reduce_now(p for p in self.parameters() if p is not self.head.bias)
        for parameter in self.parameters():
            parameter -= 0.1 * parameter.grad


class GradientsOnSomeRanks(Scenario):
    """With weight decay, a zero in place of `None` would move the idle layer."""

    reductions_per_batch = None

    def __init__(self):
        super().__init__()
        self.idle = nn.Linear(4, 4)

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.backward_on(batch_idx % 2, lambda rows: self.body(rows).square().mean(), batch)
        if batch_idx in (1, 3):
            self.backward_on(0, lambda rows: self.head(rows).square().mean(), batch)
        self.update()
        self.seen.append([p.grad is None for p in self.parameters()])


class FrozenAtFirst(Scenario):
    reductions_per_batch = 1.25  # one more, on the batch that first brings gradients

    def __init__(self):
        super().__init__()
        self.body.requires_grad_(False)

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.body.requires_grad_(batch_idx >= 2)
        self.loss(batch).backward()
        self.body.requires_grad_(False)
        self.update()


class ParameterInTwoOptimizers(Scenario):
    reductions_per_batch = 2

    def configure_optimizers(self):
        return SGD([*self.body.parameters(), self.head.bias], lr=0.02), SGD(self.head.parameters(), lr=0.02)

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        for optimizer in self.optimizers():
            self.accumulate(batch)
            optimizer.step()


class SparseGradients(Scenario):
    reductions_per_batch = None

    def __init__(self):
        super().__init__()
        self.declared = nn.Embedding(9, 4, sparse=True)
        self.undeclared = nn.Parameter(torch.randn(9, 4))
        self.sometimes_dense = nn.Embedding(9, 4, sparse=True)

    def configure_optimizers(self):
        sparse = torch.optim.SparseAdam([self.declared.weight, self.undeclared], lr=0.01)
        return sparse, torch.optim.SGD(self.sometimes_dense.parameters(), lr=0.1)

    def training_step(self, batch, batch_idx):
        def look_up(table, rows, sparse=True):
            return F.embedding((rows.abs() * 4).long() % 9, table, sparse=sparse).square().mean()

        self.zero_grad()
        self.manual_backward(look_up(self.declared.weight, batch))
        self.backward_on(batch_idx % 2, partial(look_up, self.undeclared), batch)
        self.backward_on(1, partial(look_up, self.sometimes_dense.weight, sparse=False), batch)
        self.backward_on(0, partial(look_up, self.sometimes_dense.weight), batch)
        for optimizer in self.optimizers():
            optimizer.step()


class MinimalScaler:
    """For a torch whose `GradScaler` needs a GPU."""

    def __init__(self, init_scale):
        self.factor = init_scale

    def get_scale(self):
        return self.factor

    def scale(self, loss):
        return loss * self.factor

    def unscale_(self, optimizer):
        gradients = [p.grad.div_(self.factor) for p in optimizer.param_groups[0]["params"] if p.grad is not None]
        self.overflowed = not all(gradient.isfinite().all() for gradient in gradients)

    def step(self, optimizer):
        return None if self.overflowed else optimizer.step()

    def update(self):
        self.factor /= 2 if self.overflowed else 1


class ScalingOnly(MixedPrecision):
    def forward_context(self):
        return nullcontext()


class OverflowOnOneRank(Scenario):
    def plugins(self):
        make_scaler = partial(torch.amp.GradScaler, "cpu") if hasattr(torch.amp, "GradScaler") else MinimalScaler
        return ScalingOnly("16-mixed", "cpu", make_scaler(init_scale=64.0))

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        if batch_idx > 0:  # rank 0 comes to its first step without a backward pass
            self.accumulate(batch)
        self.backward_on(1, lambda rows: self.loss(rows) * (torch.inf if batch_idx == 2 else 0.1), batch)
        self.update()
        self.seen.append(self.trainer.precision_plugin.scaler.get_scale())


class Automatic(Scenario):
    reductions_per_batch = 0  # DDP's own do not pass through Python

    def __init__(self):
        super().__init__()
        self.automatic_optimization = True

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def on_before_optimizer_step(self, optimizer):
        assert isinstance(self.trainer.strategy.model, DistributedDataParallel) == (self.trainer.world_size > 1)
        self.reduce_now(optimizer)
        self.seen.append(self.gradient_norm())


LIKE_ONE_PROCESS = [
    Gan,
    GanWithBareBackward,
    GanWithToggling,
    GanWithRawOptimizers,
    SmallBuckets,
    MixedTypes,
    Accumulation,
    GradientsNeverCleared,
    Clipping,
    ClippingByValue,
    BareBackwardAfterClipping,
    OneRankGoesOnAfterClipping,
    TorchClippingAfterReducing,
    HookThatClips,
    HookThatDifferentiates,
    HookThatStepsAnotherOptimizer,
    Closure,
    ClosureThatReturnsAFloat,
    LineSearch,
    RawLineSearch,
    OptimizerUnknownToTheTrainer,
    PrivateOptimizerOnOneRank,
    OptimizerInsideAnOptimizer,
    UpdateByHandAfterReducing,
    GradientsOnSomeRanks,
    FrozenAtFirst,
    ParameterInTwoOptimizers,
    SparseGradients,
    OverflowOnOneRank,
    Automatic,
]


class TorchClipping(Scenario):
    def update(self):
        nn.utils.clip_grad_norm_(self.parameters(), 0.2)
        super().update()


class UpdateByHand(UpdateByHandAfterReducing):
    def reduce_now(self, parameters):
        pass


class Buffers(Scenario):
    _ddp_params_and_buffers_to_ignore = ["private_sum", "private_gain"]

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("constant", torch.randn(3).bfloat16())
        self.register_buffer("signs", torch.zeros(4, dtype=torch.bool))
        self.register_buffer("private_sum", torch.zeros(()))
        self.private_gain = nn.Parameter(torch.ones(()))

    def loss(self, batch):
        self.signs = batch[0, 0] > 0
        self.private_sum += batch.sum()
        return super().loss(self.norm(batch[0]) * self.private_gain)


class BuffersLeftAlone(Buffers):
    strategy_arguments = {"broadcast_buffers": False, "find_unused_parameters": True}


class DifferentModels(Scenario):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 1 + dist.get_rank())


class CommunicationHook(Scenario):
    strategy_arguments = {"ddp_comm_hook": print, "dim": 1}


class Failure(Scenario):
    def update(self):
        raise ZeroDivisionError("in the step")


class OwnClipping(Clipping):
    def plugins(self):
        plugin = Precision()
        plugin.clip_gradients = partial(Precision.clip_gradients, plugin)
        return plugin


SPECIAL = [
    TorchClipping,
    UpdateByHand,
    Buffers,
    BuffersLeftAlone,
    DifferentModels,
    CommunicationHook,
    Failure,
    OwnClipping,
]


def _trainer(strategy, **arguments):
    return Trainer(
        accelerator="cpu",
        devices=1 if strategy == "auto" else RANKS,
        strategy=strategy,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": 1, **arguments},
    )


def _build(scenario, seed=0):
    torch.manual_seed(seed)
    return scenario()


def _one_process(scenario, **arguments):
    model = _build(scenario)
    _trainer("auto", plugins=model.plugins(), **arguments).fit(model)
    return model


def _fit_on_this_rank(scenario, strategy_class=StepSyncDDPStrategy, save_to=None, resume_from=None, **arguments):
    model = _build(scenario, seed=dist.get_rank())  # the ranks start from different weights
    trainer = _trainer(strategy_class(**scenario.strategy_arguments), plugins=model.plugins(), **arguments)
    plugin_before = dict(vars(trainer.precision_plugin))
    error = None
    all_reduce = mock.Mock(wraps=dist.all_reduce)
    # Before that, Lightning compares the lengths of the loaders.
    trainer.callbacks.append(LambdaCallback(on_train_start=lambda *_: all_reduce.reset_mock()))
    with mock.patch.object(dist, "all_reduce", all_reduce), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            trainer.fit(model, ckpt_path=resume_from)
        except Exception as raised:
            if scenario not in (DifferentModels, CommunicationHook, Failure):
                raise
            error = f"{type(raised).__name__}: {raised}"
    if save_to:
        trainer.save_checkpoint(save_to)
    return {
        "state": dict(model.state_dict()),
        "seen": model.seen,
        "sent": [call.args[0].numel() for call in all_reduce.call_args_list],
        "drift": [str(warning.message) for warning in caught if "differ between" in str(warning.message)],
        "error": error,
        "hooks_left": len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks),
        "plugin_restored": vars(trainer.precision_plugin) == plugin_before,
    }


def _run_rank(rank, folder):
    os.environ["LOCAL_RANK"] = str(rank)  # tells Lightning that the processes already exist
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=120))
    results = {scenario.__name__: _fit_on_this_rank(scenario) for scenario in LIKE_ONE_PROCESS + SPECIAL}
    results["stock"] = _fit_on_this_rank(Automatic, DDPStrategy)
    _fit_on_this_rank(Gan, save_to=folder / "first_epoch.ckpt")
    results["resumed"] = _fit_on_this_rank(Gan, resume_from=folder / "first_epoch.ckpt", max_epochs=2)
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """For each scenario's name, the results of rank 0 and of rank 1."""
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(_run_rank, args=(folder,), nprocs=RANKS)
    by_rank = [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]
    return {name: [result[name] for result in by_rank] for name in by_rank[0]}


def _assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def _assert_replicas_of(reference, ranks):
    _assert_identical(ranks[1]["state"], ranks[0]["state"])
    torch.testing.assert_close(ranks[0]["state"], dict(reference.state_dict()), rtol=0, atol=1e-6)
    assert ranks[0]["drift"] == []


@pytest.mark.parametrize("scenario", LIKE_ONE_PROCESS, ids=lambda scenario: scenario.__name__)
def test_two_processes_train_like_one(results, scenario):
    ranks, reference = results[scenario.__name__], _one_process(scenario)
    assert not all(map(torch.equal, reference.parameters(), _build(scenario).parameters()))
    _assert_replicas_of(reference, ranks)
    for rank in ranks:
        torch.testing.assert_close(rank["seen"], reference.seen, rtol=1e-6, atol=1e-6)
        if scenario.reductions_per_batch is not None:
            assert len(rank["sent"]) == scenario.reductions_per_batch * BATCHES


@pytest.mark.parametrize("name", ["Gan", "GanWithBareBackward", "GanWithToggling", "GanWithRawOptimizers"])
def test_a_gan_sends_each_network_once_with_one_flag_per_parameter(results, name):
    discriminator, generator = (4 + 1) + 2, (24 + 6 + 24 + 4) + 4
    assert results[name][0]["sent"] == [discriminator, generator] * BATCHES


def test_a_step_after_clipping_does_not_send_the_gradients_again(results):
    assert results["Clipping"][0]["sent"] == [63 + 6, 1] * BATCHES


def test_frozen_parameters_are_not_sent(results):
    assert results["FrozenAtFirst"][0]["sent"][:2] == [5 + 6, 5 + 6]


def test_a_gradient_that_nobody_has_stays_none(results):
    for rank in results["GradientsOnSomeRanks"]:
        assert rank["seen"][:2] == [[False] * 4 + [True] * 4, [False] * 6 + [True] * 2]


def test_all_ranks_back_off_when_one_overflows(results):
    assert [rank["seen"] for rank in results["OverflowOnOneRank"]] == [[64.0, 64.0, 32.0, 32.0]] * RANKS


def test_torch_clipping_before_the_step_clips_each_rank_and_then_averages(results):
    reference = _build(Scenario)
    optimizer = SGD(reference.parameters())
    for batch in DATA:
        shares = []
        for rows in batch:
            reference.zero_grad()
            reference.loss(rows).backward()
            nn.utils.clip_grad_norm_(reference.parameters(), 0.2)
            shares.append([parameter.grad for parameter in reference.parameters()])
        for parameter, first, second in zip(reference.parameters(), *shares):
            parameter.grad = (first + second) / 2
        optimizer.step()
    _assert_replicas_of(reference, results["TorchClipping"])


def test_an_update_by_hand_on_unreduced_gradients_is_reported(results):
    messages = results["UpdateByHand"][0]["drift"]
    assert len(messages) == 4  # after batches 1, 2 and 4, and at the end
    assert "first `body.0.weight`" in messages[0]
    assert "reduce_gradients" in messages[0]


def _rank_statistics(rank):
    norm = nn.BatchNorm1d(4)
    for batch in DATA:
        norm(batch[rank])
    return norm.running_var


def test_buffers_follow_rank_zero_unless_ddp_is_told_to_ignore_them(results):
    first, second = (dict(rank["state"]) for rank in results["Buffers"])
    for name in Buffers._ddp_params_and_buffers_to_ignore:
        assert first.pop(name) != second.pop(name)
    _assert_identical(second, first)
    torch.testing.assert_close(second["norm.running_var"], _rank_statistics(0))
    _assert_identical(second["constant"], _build(Buffers).constant)


def test_buffers_can_be_left_to_each_rank(results):
    for rank, result in enumerate(results["BuffersLeftAlone"]):
        torch.testing.assert_close(result["state"]["norm.running_var"], _rank_statistics(rank))
        _assert_identical(result["state"]["constant"], _build(Buffers).constant)


def test_resuming_continues_the_run(results):
    _assert_replicas_of(_one_process(Gan, max_epochs=2), results["resumed"])
    assert len(results["resumed"][0]["sent"]) == 2 * BATCHES


def test_automatic_optimization_is_stock_ddp(results):
    _assert_identical(results["Automatic"][1]["state"], results["stock"][1]["state"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("DifferentModels", "RuntimeError: `head.weight` is torch.float32[1, 4] on rank 0 but torch.float32[2, 4] on"),
        ("CommunicationHook", "MisconfigurationException: `StepSyncDDPStrategy` cannot apply ['ddp_comm_hook', 'dim']"),
        ("Failure", "ZeroDivisionError: in the step"),
    ],
)
def test_errors_are_raised_on_every_rank(results, name, message):
    assert [rank["error"][: len(message)] for rank in results[name]] == [message] * RANKS


def test_nothing_stays_patched_however_the_fit_ends(results):
    for name, ranks in results.items():
        assert [(rank["hooks_left"], rank["plugin_restored"]) for rank in ranks] == [(0, True)] * RANKS, name


def test_lightning_can_spawn_the_processes():
    model = _build(GanWithBareBackward)
    with mock.patch.dict(os.environ):
        _trainer(StepSyncDDPStrategy(start_method="spawn")).fit(model)
    torch.testing.assert_close(model.state_dict(), _one_process(Gan).state_dict(), rtol=0, atol=1e-6)


def test_it_registers_its_name():
    registry = type(StrategyRegistry)()
    StepSyncDDPStrategy.register_strategies(registry)
    assert list(registry) == ["ddp_step_sync"]
    assert type(registry.get("ddp_step_sync")) is StepSyncDDPStrategy
