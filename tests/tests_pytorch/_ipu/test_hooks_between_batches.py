"""Hooks, steps and fetches happen in the CPU's order within a call too, and see what they would see there."""

import warnings

import pytest
import torch
from pytorch_lightning.strategies import IPUStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch.autograd import Variable
from torch.utils.data import DataLoader, Dataset

from tests_pytorch.helpers.ipu import (
    Hooks,
    Regressor,
    adam,
    cpu_trainer,
    fit_both,
    fit_with_replicas,
    ipu_trainer,
    loader,
    samples,
    with_step,
)
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


@pytest.mark.parametrize("stage", ["fit", "validate", "test", "predict"])
def test_fetches_steps_and_hooks_alternate_as_on_the_cpu(stage):
    def events_of(trainer):
        events, name = [], {"fit": "train", "validate": "validation"}.get(stage, stage)

        class Noting(Dataset):
            def __len__(self):
                return 6

            def __getitem__(self, index):
                events.append(("fetch", index))
                return samples()[index]

        def step(self, batch, batch_idx):
            loss = self.loss(batch)
            events.append(("step", round(loss.item(), 4)))
            return loss

        model = type("Model", (Regressor,), {f"{name}_step".replace("train_", "training_"): step})()
        hooks = {
            f"on_{name}_batch_{end}": lambda *args, end=end: events.append((end, args[-1])) for end in ("start", "end")
        }
        trainer.callbacks.append(Hooks(**hooks))
        getattr(trainer, stage)(model, DataLoader(Noting()))
        return events

    assert events_of(ipu_trainer(4)) == events_of(cpu_trainer(accumulate_grad_batches=4))


@pytest.mark.parametrize(
    "flags", [{"accumulate_grad_batches": 4}, {"accumulate_grad_batches": 2, "ipu": {"device_iterations": 2}}]
)
def test_a_scheduler_that_a_hook_steps_gives_each_update_its_rate(flags):
    def warm_up(module, outputs, batch, batch_idx):
        module.trainer.optimizers[0].param_groups[0]["lr"] = 0.02 * (batch_idx + 1)

    fit_both(Regressor, callbacks=lambda: [Hooks(on_train_batch_end=warm_up)], **flags)


def test_a_checkpoint_from_any_batch_holds_its_own_step():
    def save(module, outputs, batch, batch_idx):
        module.trainer.save_checkpoint(f"{module.trainer.strategy.strategy_name}-{batch_idx}.ckpt")

    fit_with_replicas(lambda: Regressor(adam), 2, 2, callbacks=lambda: [Hooks(on_train_batch_end=save)])
    for batch_idx in range(8):
        cpu, ipu = (torch.load(f"{name}-{batch_idx}.ckpt") for name in ("single_device", "ipu_strategy"))
        assert ipu["global_step"] == cpu["global_step"] == (batch_idx + 1) // 4
        torch.testing.assert_close(dict(ipu["state_dict"]), dict(cpu["state_dict"]))
        torch.testing.assert_close(ipu["optimizer_states"][0]["state"], cpu["optimizer_states"][0]["state"])


def dropping(broken):
    def collate(rows):
        return None if rows[0] // 4 in broken else samples()[rows]

    return DataLoader(range(32), 4, collate_fn=collate)


@pytest.mark.filterwarnings("ignore:train_dataloader yielded None")
@pytest.mark.parametrize("broken", [[0], [3], [4], [5], [7], [3, 4]], ids=str)
def test_a_loader_may_yield_none_anywhere_in_an_update(broken):
    cpu, ipu = fit_with_replicas(lambda: Regressor(adam), 2, 2, lambda: dropping(broken), max_epochs=2)
    assert ipu.global_step == cpu.global_step


@pytest.mark.filterwarnings("ignore:train_dataloader yielded None")
def test_a_none_that_nothing_has_announced_is_exact_or_refused():
    def data(broken):
        return lambda: map({broken: None}.get, range(8), loader())

    fit_both(Regressor, data(3), accumulate_grad_batches=4)
    with pytest.raises(MisconfigurationException, match="yields `None` for the first batch of an update.*whole_step"):
        ipu_trainer(accumulate_grad_batches=4).fit(Regressor(), data(4)())


@pytest.mark.parametrize("edit", [lambda weight: weight.data.clamp_(-0.3, 0.3), lambda weight: weight.data.mul_(0.9)])
def test_a_hook_may_change_a_trained_weight_after_every_batch(edit):
    hooks = lambda: [Hooks(on_train_batch_end=lambda module, *_: edit(module.net[0].weight))]
    fit_with_replicas(Regressor, 2, 2, callbacks=hooks)


def assigned(weight):
    kept = torch.zeros(())
    kept.data = weight
    return kept


def exported(module):
    with warnings.catch_warnings():  # Lightning's own suite makes its deprecations errors, whatever a marker says
        warnings.filterwarnings("ignore", ".*to_torchscript.*deprecated")
        module.to_torchscript("model.pt")
    return next(torch.jit.load("model.pt").parameters())


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end", "on_train_end"])
@pytest.mark.parametrize(
    "take",
    [
        lambda module: torch.tensor(module.net[0].weight),
        lambda module: torch.as_tensor(module.net[0].weight, dtype=torch.double),
        lambda module: Variable(module.net[0].weight),
        lambda module: assigned(module.net[0].weight),
        lambda module: module.net[0].weight.as_subclass(torch.Tensor),
        lambda module: torch.jit.script(module.net)(torch.ones(4)),
        exported,
    ],
)
def test_c_code_finds_current_weights_in_any_hook(take, hook):
    seen = []
    hooks = Hooks(**{hook: lambda module, *_: seen.append(take(module).detach().clone())})
    fit_both(Regressor, lambda: loader(8), callbacks=lambda: [hooks])
    torch.testing.assert_close(seen[len(seen) // 2 :], seen[: len(seen) // 2])


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("take", [torch.tensor, Variable, assigned, lambda loss: torch.tensor([loss, loss])])
def test_c_code_finds_the_values_of_a_waiting_result(take):
    seen = []
    hooks = Hooks(on_train_batch_end=lambda module, outputs, *_: seen.append(take(outputs["loss"]).clone()))
    fit_with_replicas(Regressor, 4, callbacks=lambda: [hooks])
    torch.testing.assert_close(seen[8:], seen[:8])


@pytest.mark.parametrize("replicas", [1, 2])
def test_kept_tensors_share_their_memory_as_on_the_cpu(replicas):
    class Model(Regressor):
        def training_step(self, batch, batch_idx):
            self.whole = self(batch[0]).detach()
            self.row = self.whole[1]
            return self.loss(batch)

        def on_train_batch_end(self, *args):
            column = self.whole.t()[0]
            self.whole.mul_(2)
            self.seen = [*getattr(self, "seen", []), self.row, column]

    cpu, ipu = (trainer.lightning_module.seen for trainer in fit_with_replicas(Model, replicas))
    torch.testing.assert_close(ipu, cpu)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end", "on_train_epoch_end"])
def test_whoever_has_kept_a_rebound_buffer_keeps_its_values(hook, accumulation):
    class Model(Regressor):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(2))
            self.history = [self.centre]

        def training_step(self, batch, batch_idx):
            self.centre = 0.9 * self.centre + self(batch[0]).detach().mean(0)
            return self.loss(batch)

    hooks = lambda: [Hooks(**{hook: lambda module, *_: module.history.append(module.centre)})]
    trainers = fit_both(Model, callbacks=hooks, max_epochs=2, accumulate_grad_batches=accumulation)
    cpu, ipu = (trainer.lightning_module.history for trainer in trainers)
    torch.testing.assert_close(ipu, cpu)


def test_a_step_that_writes_through_an_older_view_of_a_trained_weight_is_refused():
    model = with_step(lambda self, batch, batch_idx: (batch_idx and self.view.mul_(0.5), self.loss(batch))[1])()
    model.view = model.net[0].weight.data
    with pytest.raises(MisconfigurationException, match="changes `net.0.weight` through a view"):
        ipu_trainer().fit(model, loader())


def test_under_mixed_precision_hooks_see_and_may_change_the_batchs_own_values():
    def shift(module, batch, batch_idx):
        assert batch[0].dtype == torch.float
        batch[0].add_(1) if batch_idx % 2 else batch[0].numpy().__iadd__(1)

    flags = {"precision": "16-mixed", "strategy": IPUStrategy()}
    fit_both(Regressor, callbacks=lambda: [Hooks(on_train_batch_start=shift)], ipu=flags, atol=2e-3)
