"""Tensors and arrays that share a weight's memory."""

import functools

import numpy as np
import pytest
import torch
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn

from tests_pytorch.helpers.ipu import (
    Hooks,
    Regressor,
    Validated,
    adam,
    assert_refused,
    cpu_trainer,
    fit_both,
    ipu_trainer,
    loader,
    small_heap,
)
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(ipu=True)


@pytest.fixture(autouse=True)
def _quick_search():
    with small_heap():
        yield


class Marked(torch.Tensor):
    pass


VIEWS = {
    "data": lambda weight: weight.data,
    "slice": lambda weight: weight.detach().t()[1:],
    "parameter": nn.Parameter,
    "subclass": lambda weight: weight.data.as_subclass(Marked),
    "numpy": lambda weight: weight.detach().numpy(),
    "numpy and back": lambda weight: torch.from_numpy(weight.detach().numpy()),
    "dlpack": lambda weight: torch.from_dlpack(weight.data),
}


@pytest.mark.parametrize("taken_at", [0, 3])
@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_is_read_and_written_wherever_it_is_kept(kind, taken_at):
    seen = []

    def callbacks():
        uses = []

        @torch.no_grad()
        def use(view):
            seen.append(view.tolist())
            view[0] *= 0.9

        def on_train_batch_start(module, batch, index):
            if index == taken_at:
                uses.append(functools.partial(use, VIEWS[kind](module.net[0].weight)))

        return [Hooks(on_train_batch_start=on_train_batch_start, on_train_batch_end=lambda *_: uses and uses[0]())]

    fit_both(lambda: Regressor(adam), callbacks=callbacks)
    on_cpu, on_ipu = np.split(np.array(seen), 2)
    np.testing.assert_allclose(on_ipu, on_cpu, atol=1e-5)


def test_a_write_through_an_array_reaches_evaluation():
    losses = []
    for make_trainer in (cpu_trainer, ipu_trainer):
        model = Validated()
        array = model.net[2].bias.detach().numpy()
        hooks = Hooks(on_test_batch_end=lambda *_, array=array: np.add(array, 1, out=array))
        losses.append(make_trainer(callbacks=hooks).test(model, loader(), verbose=False)[0])
    assert losses[1] == pytest.approx(losses[0])


class Flat(Regressor):
    """Its weights are cut from one buffer."""

    def __init__(self, cut):
        super().__init__()
        self.flat = torch.randn(8, 8) / 4
        self.net[0].weight, self.net[2].weight = map(nn.Parameter, cut(self.flat))


@pytest.mark.parametrize(
    "cut",
    [lambda flat: (flat[:4].view(8, 4), flat[4:6]), lambda flat: (flat[:, :4], flat[:, 4:6].t())],
    ids=["rows", "columns"],
)
def test_weights_side_by_side_in_one_buffer_work(cut):
    cpu, ipu = fit_both(lambda: Flat(cut))
    torch.testing.assert_close(ipu.lightning_module.flat, cpu.lightning_module.flat)


@pytest.mark.parametrize(
    "cut",
    [lambda flat: (flat[:, :4], flat[:, :2].t()), lambda flat: (flat[:4].view(8, 4), flat.view(-1)[31:47].view(2, 8))],
)
def test_trained_weights_that_overlap_are_refused(cut):
    assert_refused(Flat(cut), r"`net.0.weight` and `net.2.weight` share memory.*assign one `nn.Parameter`")


def test_weights_that_are_tied_by_memory_during_a_fit_are_refused_before_the_next_update():
    def tie(module, *_):
        module.net[2].bias.data = module.net[0].bias.data[:2]

    trainer = ipu_trainer(callbacks=Hooks(on_train_batch_end=tie))
    with pytest.raises(MisconfigurationException, match="`net.0.bias` and `net.2.bias` share memory"):
        trainer.fit(Regressor(), loader())
    assert trainer.global_step == 1


def test_constant_weights_may_overlap_or_be_expanded():
    def make():
        model = Flat(lambda flat: (flat[:, :4], flat[:, :2].t()))
        model.net[0].weight.requires_grad = model.net[2].weight.requires_grad = False
        model.register_buffer("positions", torch.arange(3.0).expand(2, 3))
        return model

    fit_both(make)
