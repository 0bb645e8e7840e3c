"""Code that reads or edits gradients before the step, on all processes or on one."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.cuda.amp.grad_scaler import OptState
from torch.distributed import barrier

from tests_pytorch.strategies.step_sync_scenario import (
    BATCHES,
    RANKS,
    Gan,
    Scenario,
    assert_like_one_process,
    fit_on_this_rank,
    launch,
    one_process,
)

LIMIT = 0.2


class ClipNorm(Scenario):
    def update(self):
        self.clip()
        super().update()

    def clip(self):
        self.seen.append(nn.utils.clip_grad_norm_(self.parameters(), LIMIT).item())


class ClipNormForeach(ClipNorm):
    def clip(self):
        nn.utils.clip_grad_norm_(self.parameters(), LIMIT, foreach=True)


class ClipValue(ClipNorm):
    def clip(self):
        nn.utils.clip_grad_value_(self.parameters(), LIMIT)


class ClipThroughData(ClipNorm):
    def clip(self):
        for parameter in self.parameters():
            parameter.grad.data.clamp_(-LIMIT, LIMIT)


class ClipByAssignment(ClipNorm):
    def clip(self):
        for parameter in self.parameters():
            parameter.grad = parameter.grad.clamp(-LIMIT, LIMIT)


class ClipOtherTypes(ClipNorm):
    reductions_per_batch = 3

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn((), dtype=torch.float64))
        self.phase = nn.Parameter(torch.randn(4, 3, dtype=torch.complex64).t())

    def loss(self, batch):
        return super().loss(batch) + 0.1 * (self.gain * batch).square().mean() + (self.phase * batch).abs().mean()

    def clip(self):
        for parameter in self.parameters():
            parameter.grad /= 1 + parameter.grad.abs()


class ClipInAClosure(ClipNorm):
    reductions_per_batch = 2  # the second is the closure's loss

    def training_step(self, batch, batch_idx):
        def closure():
            self.zero_grad()
            self.accumulate(batch)
            self.clip()

        self.optimizers().step(closure=closure)


class ClipAfterEachBackward(ClipNorm):
    reductions_per_batch = 2

    def accumulate(self, batch):
        for rows in (batch, batch.flip(-1)):
            self.loss(rows).backward()
            self.clip()


class ClipAfterSeveralBatches(ClipNorm):
    reductions_per_batch = 0.5

    def training_step(self, batch, batch_idx):
        self.accumulate(batch)
        if batch_idx % 2:
            self.update()
            self.zero_grad(set_to_none=False)


class ClipAssignedGradients(ClipNorm):
    def accumulate(self, batch):
        for parameter, slope in zip(self.parameters(), torch.autograd.grad(self.loss(batch), list(self.parameters()))):
            parameter.grad = slope


class ClipAfterUnevenBackwardCalls(ClipNorm):
    """Rank 0 comes to the clipping while rank 1 has backward calls to make, and at times without any of its own."""

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        with self.optimizers().toggle_model():
            if batch_idx % 2:
                self.accumulate(batch)
            for _ in range(2):
                self.backward_on(1, self.loss, batch)
        self.update()


class ClipAfterAReadAndABackwardCallOnOneRank(ClipNorm):
    reductions_per_batch = 2

    def accumulate(self, batch):
        super().accumulate(batch)
        self.seen.append(self.gradient_norm())
        self.backward_on(1, self.loss, batch)


class ClipOutsideTheTrainingStep(ClipNorm):
    def training_step(self, batch, batch_idx):
        pass

    def on_train_batch_end(self, outputs, batch, batch_idx):
        super().training_step(batch, batch_idx)


class GanThatClipsItsGenerator(Gan):
    set_to_none = True

    def training_step(self, batch, batch_idx):
        generator_optimizer, discriminator_optimizer = self.optimizers()
        with self.turn_of(discriminator_optimizer):
            discriminator_optimizer.zero_grad(set_to_none=self.set_to_none)
            self.manual_backward(F.softplus(-self.head(batch)).mean())
            self.manual_backward(F.softplus(self.head(self.body(batch).detach())).mean())
            discriminator_optimizer.step()
        with self.turn_of(generator_optimizer):
            generator_optimizer.zero_grad(set_to_none=self.set_to_none)
            self.manual_backward(F.softplus(-self.head(self.body(batch))).mean())
            self.seen.append(nn.utils.clip_grad_norm_(self.body.parameters(), 0.05).item())
            generator_optimizer.step()


class GanThatZeroesInPlace(GanThatClipsItsGenerator):
    set_to_none = False


class GanThatTogglesAndClips(GanThatClipsItsGenerator):
    def turn_of(self, optimizer):
        return optimizer.toggle_model()


class UpdateByHand(Scenario):
    def update(self):
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.data -= 0.1 * parameter.grad
                parameter.grad = None


class UpdateByHandWithoutAnOptimizer(Scenario):
    def configure_optimizers(self):
        return None

    @torch.no_grad()
    def update(self):
        torch._foreach_add_(list(self.parameters()), [p.grad for p in self.parameters()], alpha=-0.1)


class UpdateByHandWithUnusedParameters(UpdateByHand):
    reductions_per_batch = None

    def __init__(self):
        super().__init__()
        self.idle = nn.Linear(4, 4)

    def accumulate(self, batch):
        self.backward_on(0, lambda rows: self.body(rows).square().mean(), batch)
        self.backward_on(1, lambda rows: self.head(rows).square().mean(), batch)
        self.seen.append([p.grad is None for p in self.parameters()])


class ReduceInALoopWithUnevenBackwardCalls(UpdateByHand):
    reductions_per_batch = 2

    def training_step(self, batch, batch_idx):
        for rank in range(RANKS):
            self.backward_on(rank, self.loss, batch)
            self.reduce_now(self.parameters())
            self.update()


class KeptGradients(Scenario):
    """After the start, it never asks a parameter for its gradient."""

    reductions_per_batch = 1.25  # one more, for the zeros that it assigns and then reads

    def on_train_start(self):
        for parameter in self.parameters():
            parameter.grad = torch.zeros_like(parameter)
        self.kept = [self.keep(parameter.grad) for parameter in self.parameters()]

    def keep(self, gradient):
        return gradient

    def training_step(self, batch, batch_idx):
        self.accumulate(batch)
        for parameter, kept in zip(self.parameters(), self.kept):
            parameter.data -= 0.1 * torch.as_tensor(kept).clamp(-LIMIT, LIMIT)
            kept[...] = 0


class KeptData(KeptGradients):
    def keep(self, gradient):
        return gradient.data


class KeptArrays(KeptGradients):
    def keep(self, gradient):
        return gradient.numpy()


class GradientsInOneBuffer(Scenario):
    def on_train_start(self):
        sizes = [parameter.numel() for parameter in self.parameters()]
        self.flat = torch.zeros(sum(sizes))
        for parameter, piece in zip(self.parameters(), self.flat.split(sizes)):
            parameter.grad = piece.view_as(parameter).detach()

    def training_step(self, batch, batch_idx):
        self.flat.zero_()
        self.accumulate(batch)
        self.flat /= self.flat.norm()
        self.update()


class ListKeptAcrossABackwardCall(Scenario):
    reductions_per_batch = 2

    def accumulate(self, batch):
        super().accumulate(batch)
        gradients = [parameter.grad for parameter in self.parameters()]
        super().accumulate(batch.flip(-1))
        for gradient in gradients:
            gradient.clamp_(-LIMIT, LIMIT)


class EditThatDiffersByRank(Scenario):
    reductions_per_batch = 2

    def accumulate(self, batch):
        super().accumulate(batch)
        self.head.bias.grad.data += batch.mean()


class RankZeroReads(Scenario):
    ranks_that_see = [0]

    def read(self):
        if self.global_rank == 0:
            self.seen.append(self.gradient_norm())

    def accumulate(self, batch):
        super().accumulate(batch)
        self.read()


class RankOneReadsAtTimes(Scenario):
    ranks_that_see = [1]

    def update(self):
        if 1 in self.ranks and self.global_step % 3 == 0:
            self.seen.append(self.gradient_norm())
        super().update()


class RankZeroReadsThenAllClip(RankZeroReads):
    def update(self):
        nn.utils.clip_grad_norm_(self.parameters(), LIMIT)
        super().update()


class RankZeroReadsThenAllUpdateByHand(RankZeroReads, UpdateByHand):
    pass


class RankZeroReadsAfterEachBackward(RankZeroReadsThenAllClip):
    reductions_per_batch = 3

    def accumulate(self, batch):
        for rows in (batch, batch.flip(-1), -batch):
            self.loss(rows).backward()
            self.read()


class RankZeroReadsInAHook(RankZeroReadsThenAllClip):
    reductions_per_batch = 2

    def accumulate(self, batch):
        self.manual_backward(self.loss(batch))
        self.manual_backward(self.loss(-batch))

    def on_after_backward(self):
        self.read()


class RankZeroReadsBeforeCollectives(RankZeroReads):
    reductions_per_batch = None

    def accumulate(self, batch):
        collectives = [
            partial(self.log, "size", 1.0, sync_dist=True, prog_bar=True),
            partial(self.all_gather, batch),
            partial(self.trainer.strategy.broadcast, "text"),
            barrier if self.trainer.world_size > 1 else list,
        ]
        for collective in collectives:
            super().accumulate(0.1 * batch)
            collective()


class RankZeroReadsWhatAllDiscard(RankZeroReads):
    reductions_per_batch = 2

    def accumulate(self, batch):
        super().accumulate(-batch)
        self.zero_grad(set_to_none=self.global_step % 2 == 0)
        super().accumulate(batch)


class RankZeroReadsAfterTheBatch(Gan):
    """The generator's backward call leaves gradients in the discriminator, which no step averages."""

    ranks_that_see = [0]
    reductions_per_batch = 3

    def on_train_batch_end(self, *_):
        RankZeroReads.read(self)


class RankZeroReadsLast(Gan):
    ranks_that_see = [0]
    reductions_per_batch = 2.25

    def on_train_end(self):
        RankZeroReads.read(self)


class RankZeroMakesASideCalculation(Scenario):
    ranks_that_see = [0]

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        if self.global_rank == 0:
            self.loss(batch[0]).backward()
            self.seen.append(self.gradient_norm())
            self.zero_grad()
        self.accumulate(batch)
        nn.utils.clip_grad_norm_(self.parameters(), LIMIT)
        self.update()


class SideCalculationAmongBareBackwardCalls(RankZeroMakesASideCalculation):
    def accumulate(self, batch):
        self.loss(batch).backward()


class Compiled(RankZeroReadsThenAllUpdateByHand):
    reductions_per_batch = None

    def on_train_start(self):
        if self.trainer.world_size > 1:
            self.compiled_step = torch.compile(self.plain_step, backend="eager")

    def training_step(self, batch, batch_idx):
        getattr(self, "compiled_step", self.plain_step)(batch, self.optimizers().step)

    def plain_step(self, batch, step):
        self.accumulate(batch)
        self.loss(-batch).backward()
        self.update()
        step()


class AnotherTrainerOnRankZero(ClipNorm):
    ranks_that_see = [0]

    def clip(self):
        if self.global_rank == 0:
            self.seen.append(one_process(ClipNorm).seen)
        nn.utils.clip_grad_norm_(self.parameters(), LIMIT)


class MinimalScaler:
    """For a torch whose `GradScaler` needs a GPU."""

    def __init__(self, init_scale):
        self.factor = init_scale
        self._per_optimizer_states = {}

    def get_scale(self):
        return self.factor

    def scale(self, loss):
        return loss * self.factor

    def unscale_(self, optimizer):
        gradients = [p.grad.div_(self.factor) for p in optimizer.param_groups[0]["params"] if p.grad is not None]
        self._per_optimizer_states[id(optimizer)] = {"stage": OptState.UNSCALED}
        self.overflowed = not all(gradient.isfinite().all() for gradient in gradients)

    def step(self, optimizer):
        if id(optimizer) not in self._per_optimizer_states:
            self.unscale_(optimizer)
        return None if self.overflowed else optimizer.step()

    def update(self):
        self._per_optimizer_states.clear()
        self.factor /= 2 if self.overflowed else 1


class ScalingOnly(MixedPrecision):
    def forward_context(self):
        return nullcontext()


def _scaler(scale):
    return torch.amp.GradScaler("cpu", init_scale=scale) if hasattr(torch.amp, "GradScaler") else MinimalScaler(scale)


class OverflowOnOneRank(Scenario):
    def plugins(self):
        return ScalingOnly("16-mixed", "cpu", _scaler(64.0))

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        if batch_idx > 0:  # rank 0 comes to its first step without a backward pass
            self.accumulate(batch)
        self.backward_on(1, lambda rows: self.loss(rows) * (torch.inf if batch_idx == 2 else 0.1), batch)
        self.update()
        self.seen.append(self.trainer.precision_plugin.scaler.get_scale())


class OwnScaler(Scenario):
    def on_train_start(self):
        self.scaler = _scaler(64.0)

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=batch_idx % 2 == 0)
        self.zero_grad()
        factor = torch.inf if batch_idx == 2 and 1 in self.ranks else 1.0
        self.manual_backward(self.scaler.scale(factor * self.loss(batch)))
        self.before_step(optimizer)
        self.scaler.step(optimizer)
        self.scaler.update()
        self.seen.append(self.scaler.get_scale())

    def before_step(self, optimizer):
        pass


class OwnScalerThatUnscales(OwnScaler):
    def before_step(self, optimizer):
        self.scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(self.parameters(), LIMIT)


class ScaledClipping(Scenario):
    algorithm = "norm"

    def plugins(self):
        """The one process that gives the answer runs without a scaler."""
        return ScalingOnly("16-mixed", "cpu", _scaler(1024.0)) if dist.is_initialized() else None

    def clip(self):
        self.clip_gradients(self.optimizers(), LIMIT, self.algorithm)

    def update(self):
        self.clip()
        super().update()


class ScaledClippingByValue(ScaledClipping):
    algorithm = "value"


class ScaledClippingOfAnOverflow(ScaledClippingByValue):
    def training_step(self, batch, batch_idx):
        if batch_idx == 1 and self.trainer.world_size == 1:
            return
        self.zero_grad()
        self.accumulate(batch)
        if batch_idx == 1:
            self.backward_on(1, lambda _: torch.inf * self.head.bias.sum(), batch)
        self.update()


class ScaledClippingBetweenBackwardCalls(ScaledClipping):
    reductions_per_batch = 2

    def accumulate(self, batch):
        super().accumulate(batch)
        self.clip()
        super().accumulate(0.1 * batch)


class ScaledClippingInTheHook(ScaledClipping):
    update = Scenario.update

    def on_before_optimizer_step(self, optimizer):
        self.clip()


class ScaledClippingAfterUnscaling(ScaledClipping):
    def update(self):
        optimizer = self.optimizers(use_pl_optimizer=False)
        if self.trainer.world_size == 1:
            super().update()
            return
        scaler = self.trainer.precision_plugin.scaler
        scaler.unscale_(optimizer)
        self.clip()
        scaler.step(optimizer)
        scaler.update()


class ClippingPastAnIdleScaler(ScaledClipping):
    def accumulate(self, batch):
        self.loss(batch).backward()

    def update(self):
        self.clip()
        self.optimizers(use_pl_optimizer=False).step()


SCENARIOS = [
    ClipNorm,
    ClipNormForeach,
    ClipValue,
    ClipThroughData,
    ClipByAssignment,
    ClipOtherTypes,
    ClipInAClosure,
    ClipAfterEachBackward,
    ClipAfterSeveralBatches,
    ClipAssignedGradients,
    ClipAfterUnevenBackwardCalls,
    ClipAfterAReadAndABackwardCallOnOneRank,
    ClipOutsideTheTrainingStep,
    GanThatClipsItsGenerator,
    GanThatZeroesInPlace,
    GanThatTogglesAndClips,
    UpdateByHand,
    UpdateByHandWithoutAnOptimizer,
    UpdateByHandWithUnusedParameters,
    ReduceInALoopWithUnevenBackwardCalls,
    KeptGradients,
    KeptData,
    KeptArrays,
    GradientsInOneBuffer,
    ListKeptAcrossABackwardCall,
    EditThatDiffersByRank,
    RankZeroReads,
    RankOneReadsAtTimes,
    RankZeroReadsThenAllClip,
    RankZeroReadsThenAllUpdateByHand,
    RankZeroReadsAfterEachBackward,
    RankZeroReadsInAHook,
    RankZeroReadsBeforeCollectives,
    RankZeroReadsWhatAllDiscard,
    RankZeroReadsAfterTheBatch,
    RankZeroReadsLast,
    RankZeroMakesASideCalculation,
    SideCalculationAmongBareBackwardCalls,
    Compiled,
    AnotherTrainerOnRankZero,
    OverflowOnOneRank,
    OwnScaler,
    OwnScalerThatUnscales,
    ScaledClipping,
    ScaledClippingByValue,
    ScaledClippingOfAnOverflow,
    ScaledClippingBetweenBackwardCalls,
    ScaledClippingInTheHook,
    ScaledClippingAfterUnscaling,
    ClippingPastAnIdleScaler,
]
LIKE_STOCK_DDP = [
    ClipNorm,
    GanThatClipsItsGenerator,
    UpdateByHand,
    KeptData,
    RankZeroReadsInAHook,
    RankZeroMakesASideCalculation,
    OwnScalerThatUnscales,
]


def _run_all():
    stock = partial(DDPStrategy, find_unused_parameters=True)
    results = {scenario.__name__: fit_on_this_rank(scenario) for scenario in SCENARIOS}
    results.update({f"stock {scenario.__name__}": fit_on_this_rank(scenario, stock) for scenario in LIKE_STOCK_DDP})
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return launch(_run_all, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_two_processes_see_the_gradients_of_one(results, scenario):
    assert_like_one_process(scenario, results[scenario.__name__])


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in LIKE_STOCK_DDP])
def test_each_rank_sees_what_it_sees_under_stock_ddp(results, name):
    for ours, stock in zip(results[name], results[f"stock {name}"]):
        torch.testing.assert_close([ours["state"], ours["seen"]], [stock["state"], stock["seen"]], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", ["GanThatClipsItsGenerator", "GanThatZeroesInPlace", "GanThatTogglesAndClips"])
def test_a_gan_that_clips_still_sends_each_network_once(results, name):
    discriminator, generator = (4 + 1) + 2, (24 + 6 + 24 + 4) + 4
    assert results[name][0]["sent"] == [discriminator, generator] * BATCHES


@pytest.mark.parametrize("name", ["OverflowOnOneRank", "OwnScaler", "OwnScalerThatUnscales"])
def test_all_ranks_back_off_when_one_overflows(results, name):
    assert [rank["seen"] for rank in results[name]] == [[64.0, 64.0, 32.0, 32.0]] * RANKS
