"""Steps, buffers and the life cycle of a fit on two processes."""

import errno
import os
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from pytorch_lightning.plugins import Precision
from pytorch_lightning.strategies import DDPStrategy, StrategyRegistry
from pytorch_lightning.strategies._step_sync import channels, replicas
from pytorch_lightning.strategies.ddp_step_sync import StepSyncDDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests_pytorch.strategies.step_sync_scenario import (
    BATCHES,
    DATA,
    RANKS,
    SGD,
    Gan,
    Scenario,
    assert_identical,
    assert_like_one_process,
    assert_replicas_of,
    build,
    fit_on_this_rank,
    launch,
    make_trainer,
    one_process,
)

FLOAT_BYTES = 4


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
    algorithm = "norm"

    def accumulate(self, batch):
        super().accumulate(batch)
        self.clip_gradients(self.optimizers(), 0.2, self.algorithm)


class ClippingByValue(Clipping):
    algorithm = "value"


class BareBackwardAfterClipping(Clipping):
    reductions_per_batch = 2

    def accumulate(self, batch):
        super().accumulate(batch)
        self.loss(batch.flip(-1)).backward()


class OneRankGoesOnAfterClipping(Clipping):
    reductions_per_batch = 2

    def accumulate(self, batch):
        super().accumulate(batch)
        self.backward_on(1, self.loss, batch)


class TorchClippingAfterReducing(Scenario):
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


class HookWithBareBackward(HookThatDifferentiates):
    def on_before_optimizer_step(self, optimizer):
        with torch.enable_grad():
            (0.1 * self.loss(self.batch.flip(-1))).backward()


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


class OwnOptimizerOfTheModuleOnOneRank(Scenario):
    def update(self):
        if self.global_rank == 0:
            probe = torch.optim.SGD(self.parameters(), lr=0.0)
            self.clip_gradients(probe, 100.0, "value")
            probe.step()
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


class HeadReachedOnlyWhileBlocked(Scenario):
    def accumulate(self, batch):
        with self.trainer.model.no_sync() if self.trainer.world_size > 1 else nullcontext():
            super().accumulate(batch)
        self.manual_backward(self.body(-batch).square().mean())
        self.seen.append(self.gradient_norm())


class SharedGradient(Scenario):
    def accumulate(self, batch):
        super().accumulate(batch)
        slope = torch.autograd.grad(self.loss(batch), self.body[2].weight)[0]
        self.body[2].weight.grad, self.body[0].weight.grad = slope, slope.view(6, 4)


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
    HookWithBareBackward,
    HookThatStepsAnotherOptimizer,
    Closure,
    ClosureThatReturnsAFloat,
    LineSearch,
    RawLineSearch,
    OptimizerUnknownToTheTrainer,
    PrivateOptimizerOnOneRank,
    OwnOptimizerOfTheModuleOnOneRank,
    OptimizerInsideAnOptimizer,
    UpdateByHandAfterReducing,
    GradientsOnSomeRanks,
    FrozenAtFirst,
    ParameterInTwoOptimizers,
    SparseGradients,
    HeadReachedOnlyWhileBlocked,
    Automatic,
]


#: These run with every gradient counted as large, and so reduced where it lies.
IN_PLACE = [Gan, MixedTypes, GradientsOnSomeRanks, SparseGradients, SharedGradient]


class UpdateFromOwnBatch(Scenario):
    def accumulate(self, batch):
        self.slopes = torch.autograd.grad(self.loss(batch), list(self.parameters()))

    def update(self):
        for parameter, slope in zip(self.parameters(), self.slopes):
            parameter.data -= 0.1 * slope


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
    fails = True

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 1 + dist.get_rank())


class CommunicationHook(Scenario):
    fails = True
    strategy_arguments = {"ddp_comm_hook": print, "dim": 1}


class Failure(Scenario):
    fails = True

    def update(self):
        raise ZeroDivisionError("in the step")


class Interrupt(Failure):
    def on_before_backward(self, loss):
        raise KeyboardInterrupt


class OwnClipping(Clipping):
    def plugins(self):
        plugin = Precision()
        plugin.clip_gradients = partial(Precision.clip_gradients, plugin)
        return plugin


SPECIAL = [
    UpdateFromOwnBatch,
    Buffers,
    BuffersLeftAlone,
    DifferentModels,
    CommunicationHook,
    Failure,
    Interrupt,
    OwnClipping,
]


def _run_all(folder):
    results = {scenario.__name__: fit_on_this_rank(scenario) for scenario in LIKE_ONE_PROCESS + SPECIAL}
    with mock.patch.object(replicas, "_LARGE_BYTES", 0):
        results.update({f"large {scenario.__name__}": fit_on_this_rank(scenario) for scenario in IN_PLACE})
    # Rank 1 finds no socket file, as on another host.
    with mock.patch.object(channels.socket.socket, "connect_ex", return_value=errno.ENOENT):
        results["two hosts"] = fit_on_this_rank(OneRankGoesOnAfterClipping)
    results["stock"] = fit_on_this_rank(Automatic, DDPStrategy)
    fit_on_this_rank(Gan, save_to=folder / "first_epoch.ckpt")
    results["resumed"] = fit_on_this_rank(Gan, resume_from=folder / "first_epoch.ckpt", max_epochs=2)
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return launch(partial(_run_all, folder), folder)


@pytest.mark.parametrize("scenario", LIKE_ONE_PROCESS, ids=lambda scenario: scenario.__name__)
def test_two_processes_train_like_one(results, scenario):
    assert_like_one_process(scenario, results[scenario.__name__])


@pytest.mark.parametrize("name", ["Gan", "GanWithBareBackward", "GanWithToggling", "GanWithRawOptimizers"])
def test_a_gan_sends_each_network_once_with_one_flag_per_parameter(results, name):
    discriminator, generator = (4 + 1) + 2, (24 + 6 + 24 + 4) + 4
    assert results[name][0]["sent"] == [discriminator, generator] * BATCHES


@pytest.mark.parametrize("scenario", IN_PLACE, ids=lambda scenario: scenario.__name__)
def test_large_gradients_are_averaged_like_small_ones(results, scenario):
    assert_replicas_of(one_process(scenario), results[f"large {scenario.__name__}"])


def test_large_gradients_travel_alone_after_the_flags(results):
    assert results["large Gan"][0]["sent"] == [2, 4, 1, 4, 24, 6, 24, 4] * BATCHES


def test_processes_on_two_hosts_take_turns_too(results):
    assert_like_one_process(OneRankGoesOnAfterClipping, results["two hosts"])


def test_a_step_after_clipping_does_not_send_the_gradients_again(results):
    assert results["Clipping"][0]["sent"] == [63 + 6] * BATCHES


def test_frozen_parameters_are_not_sent(results):
    assert results["FrozenAtFirst"][0]["sent"][:2] == [5 + 6, 5 + 6]


def test_a_gradient_that_nobody_has_stays_none(results):
    for rank in results["GradientsOnSomeRanks"]:
        assert rank["seen"][:2] == [[False] * 4 + [True] * 4, [False] * 6 + [True] * 2]


def test_an_update_from_values_of_one_rank_is_reported(results):
    messages = results["UpdateFromOwnBatch"][0]["drift"]
    assert len(messages) == 4  # after batches 1, 2 and 4, and at the end
    assert "first `body.0.weight`" in messages[0]
    assert "torch.autograd.grad" in messages[0]


def _rank_statistics(rank):
    norm = nn.BatchNorm1d(4)
    for batch in DATA:
        norm(batch[rank])
    return norm.running_var


def test_buffers_follow_rank_zero_unless_ddp_is_told_to_ignore_them(results):
    first, second = (dict(rank["state"]) for rank in results["Buffers"])
    for name in Buffers._ddp_params_and_buffers_to_ignore:
        assert first.pop(name) != second.pop(name)
    assert_identical(second, first)
    torch.testing.assert_close(second["norm.running_var"], _rank_statistics(0))
    assert_identical(second["constant"], build(Buffers).constant)


def test_buffers_can_be_left_to_each_rank(results):
    for rank, result in enumerate(results["BuffersLeftAlone"]):
        torch.testing.assert_close(result["state"]["norm.running_var"], _rank_statistics(rank))
        assert_identical(result["state"]["constant"], build(Buffers).constant)


def test_resuming_continues_the_run(results):
    assert_replicas_of(one_process(Gan, max_epochs=2), results["resumed"])
    assert len(results["resumed"][0]["sent"]) == 2 * BATCHES


def test_automatic_optimization_is_stock_ddp(results):
    assert_identical(results["Automatic"][1]["state"], results["stock"][1]["state"])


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
        assert [rank["left_changed"] for rank in ranks] == [[]] * RANKS, name


def test_lightning_can_spawn_the_processes():
    model = build(GanWithBareBackward)
    with mock.patch.dict(os.environ):
        make_trainer(StepSyncDDPStrategy(start_method="spawn")).fit(model)
    torch.testing.assert_close(model.state_dict(), one_process(Gan).state_dict(), rtol=0, atol=1e-6)


def test_it_registers_its_name():
    registry = type(StrategyRegistry)()
    StepSyncDDPStrategy.register_strategies(registry)
    assert list(registry) == ["ddp_step_sync"]
    assert type(registry.get("ddp_step_sync")) is StepSyncDDPStrategy
