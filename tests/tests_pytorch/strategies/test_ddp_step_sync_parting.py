"""Processes that go their own ways: on purpose, under DDP's `no_sync`, or by mistake, in their steps."""

import copy
import inspect
import pickle
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from pytorch_lightning.strategies import DDPStrategy
from torch import nn

from tests_pytorch.strategies.step_sync_scenario import BATCHES, RANKS, SGD, Scenario, fit_on_this_rank, launch


class SharpnessAware(Scenario):
    """Each process climbs along its own gradient, and all descend along the average of what they find there."""

    def local(self):
        return self.trainer.strategy.block_backward_sync()

    def reading(self):
        return nullcontext()

    def accumulate(self, batch):
        with self.reading():
            with self.local():
                super().accumulate(batch)
            self.seen.append(self.gradient_norm())
            climbs = [0.3 * p.grad / self.seen[-1] for p in self.parameters()]
        self.move(climbs, 1)
        self.zero_grad(set_to_none=self.global_step % 2 == 0)
        super().accumulate(batch)
        self.move(climbs, -1)

    @torch.no_grad()
    def move(self, climbs, sign):
        for parameter, climb in zip(self.parameters(), climbs):
            parameter += sign * climb


class SharpnessAwareThatReadsInTheBlock(SharpnessAware):
    reading = SharpnessAware.local


class SharpnessAwareThroughTheModel(SharpnessAware):
    def local(self):
        return self.trainer.model.no_sync()

    reading = local


class SharpnessAwareThroughTheFlag(SharpnessAware):
    @contextmanager
    def local(self):
        self.trainer.model.require_backward_grad_sync = False
        yield
        self.trainer.model.require_backward_grad_sync = True


class SharpnessAwareThroughToggling(SharpnessAware):
    def local(self):
        return self.optimizers().toggle_model(sync_grad=False)


class Accumulation(Scenario):
    def accumulate(self, batch):
        with self.trainer.model.no_sync():
            super().accumulate(batch)
        self.seen.append(self.gradient_norm())
        super().accumulate(-batch)
        self.seen.append(self.gradient_norm())


class BlockedAfterASharedCall(Scenario):
    def accumulate(self, batch):
        super().accumulate(batch)
        with self.trainer.model.no_sync():
            super().accumulate(-batch)
        self.seen.append(self.gradient_norm())
        super().accumulate(batch.flip(-1))


class LocalClipping(Scenario):
    def accumulate(self, batch):
        with self.trainer.model.no_sync():
            super().accumulate(batch)
        self.clip_gradients(self.optimizers(), 0.2, "norm")
        self.head.bias.grad = 2 * self.head.bias.grad
        super().accumulate(0.1 * batch)


class SideCalculationOnOneRank(Scenario):
    def accumulate(self, batch):
        if self.global_rank == 0:
            with self.trainer.model.no_sync():
                super().accumulate(-batch)
            self.seen.append(self.gradient_norm())
            self.zero_grad()
        super().accumulate(batch)


class LocalSteps(Scenario):
    def accumulate(self, batch):
        with self.trainer.model.no_sync() if self.global_step % 2 else nullcontext():
            super().accumulate(batch)


class LocalClosure(Scenario):
    def training_step(self, batch, batch_idx):
        def closure():
            loss = self.loss(batch)
            self.manual_backward(loss)
            return loss

        self.zero_grad()
        with self.trainer.model.no_sync():
            self.seen.append(self.optimizers().step(closure).item())


class OwnOptimizerWithAClosure(Scenario):
    def training_step(self, batch, batch_idx):
        def closure():
            self.accumulate(batch)
            return self.loss(batch).item()

        self.zero_grad()
        self.seen.append(SGD(self.parameters()).step(closure))


LIKE_STOCK_DDP = [
    SharpnessAware,
    SharpnessAwareThatReadsInTheBlock,
    SharpnessAwareThroughTheModel,
    SharpnessAwareThroughTheFlag,
    SharpnessAwareThroughToggling,
    Accumulation,
    BlockedAfterASharedCall,
    LocalClipping,
    SideCalculationOnOneRank,
    LocalSteps,
    LocalClosure,
    OwnOptimizerWithAClosure,
]


class Copies(Scenario):
    def update(self):
        self.seen.append(
            [hasattr(each, "no_sync") for each in (self, copy.copy(self), pickle.loads(pickle.dumps(self)))]
        )
        super().update()


class RankOneSkipsTheOnlyStep(Scenario):
    fails = True

    def update(self):
        if self.global_rank == 0 or self.global_step < 2:
            self.optimizers().step()  # the line


class RankOneSkipsAStepBeforeTheBuffersAreSent(RankOneSkipsTheOnlyStep):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)


class RankOneSkipsTheLastStep(Scenario):
    fails = True

    def update(self):
        if self.global_rank == 0 or self.global_step < BATCHES - 1:
            self.optimizers().step()  # the line


class RankOneSkipsTheDiscriminator(Scenario):
    fails = True
    use_pl_optimizer = True

    def configure_optimizers(self):
        return SGD(self.body.parameters()), SGD(self.head.parameters())

    def update(self):
        generator_optimizer, discriminator_optimizer = self.optimizers(self.use_pl_optimizer)
        if self.global_rank == 0:
            discriminator_optimizer.step()  # the line
        generator_optimizer.step()


class RankOneSkipsARawOptimizer(RankOneSkipsTheDiscriminator):
    use_pl_optimizer = False


class RankOneSkipsAClosure(Scenario):
    fails = True

    def update(self):
        if self.global_rank == 0:
            self.optimizers().step(closure=lambda: 1.0)  # the line
        self.log("size", 1.0, sync_dist=True)


class RankOneSkipsClipping(Scenario):
    fails = True

    def update(self):
        if self.global_rank == 0:
            self.clip_gradients(self.optimizers(), 0.2)  # the line
        super().update()


class RankOneFails(Scenario):
    fails = True

    def update(self):
        if self.global_rank == 1:
            raise ZeroDivisionError("on rank 1")
        self.optimizers().step()  # the line


#: What rank 0 and rank 1 are doing when they find out.
PARTINGS = {
    # Rank 1 comes to the next batch, or in some releases of Lightning to a collective before it.
    RankOneSkipsTheOnlyStep: ("in batch 3 of the fit, steps optimizer 0 (SGD)",),
    RankOneSkipsAStepBeforeTheBuffersAreSent: ("in batch 3 of the fit, steps", "after batch 3 of the fit, has gone on"),
    RankOneSkipsTheLastStep: ("in batch 4 of the fit, steps", "after batch 4 of the fit, has gone on"),
    RankOneSkipsTheDiscriminator: (
        "in batch 1 of the fit, steps optimizer 1",
        "in batch 1 of the fit, steps optimizer 0",
    ),
    RankOneSkipsARawOptimizer: ("in batch 1 of the fit, steps optimizer 1", "in batch 1 of the fit, steps optimizer 0"),
    RankOneSkipsAClosure: ("in batch 1 of the fit, steps", "in batch 1 of the fit, has gone on to a collective"),
    RankOneSkipsClipping: ("in batch 1 of the fit, clips", "in batch 1 of the fit, steps"),
}


def _run_all():
    stock = partial(DDPStrategy, find_unused_parameters=True)
    results = {each.__name__: fit_on_this_rank(each) for each in (*PARTINGS, RankOneFails, Copies, *LIKE_STOCK_DDP)}
    results.update({f"stock {each.__name__}": fit_on_this_rank(each, stock) for each in LIKE_STOCK_DDP})
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return launch(_run_all, tmp_path_factory.mktemp("ranks"))


def _marked_line(scenario):
    lines, first = inspect.getsourcelines(scenario.update)
    number, text = next(each for each in enumerate(lines, first) if "# the line" in each[1])
    return f"{__file__}:{number}: {text.strip()}"


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in LIKE_STOCK_DDP])
def test_each_rank_sees_what_it_sees_under_stock_ddp(results, name):
    for ours, stock in zip(results[name], results[f"stock {name}"]):
        torch.testing.assert_close([ours["state"], ours["seen"]], [stock["state"], stock["seen"]], rtol=1e-5, atol=1e-6)


def test_a_sharpness_aware_step_sends_only_its_second_gradient(results):
    first, second = results["SharpnessAware"]
    assert first["seen"] != second["seen"]
    assert first["sent"] == [63 + 6] * BATCHES


def test_only_the_module_of_the_fit_has_no_sync_and_only_during_it(results):
    assert results["Copies"][0]["seen"] == [[True, False, False]] * BATCHES
    for name, ranks in results.items():
        assert [rank["left_changed"] for rank in ranks] == [[]] * RANKS, name


@pytest.mark.parametrize("scenario", PARTINGS, ids=lambda scenario: scenario.__name__)
def test_ranks_that_step_differently_all_get_the_line(results, scenario):
    first, second = (rank["error"] for rank in results[scenario.__name__])
    assert first == second
    assert first.startswith("RuntimeError: The processes do not step the same optimizers")
    assert _marked_line(scenario) in first
    for rank, action in enumerate(PARTINGS[scenario]):
        assert f"Rank {rank}, {action}" in first


def test_a_rank_does_not_wait_for_one_that_has_failed(results):
    first, second = (rank["error"] for rank in results["RankOneFails"])
    assert second == "ZeroDivisionError: on rank 1"
    assert first.startswith("RuntimeError: This process waited for the others, and got no answer")
    assert _marked_line(RankOneFails) in first
