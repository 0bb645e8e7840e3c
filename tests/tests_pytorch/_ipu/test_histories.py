"""A gradient stops where torch stops it, in each mix of grad mode, view, write, ``detach`` and ``.data``."""

import copy
import itertools
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning._ipu.tape import autograd, derivatives, patches
from pytorch_lightning._ipu.tape.step import Step
from pytorch_lightning.strategies import IPUStrategy
from torch import nn

from tests_pytorch.helpers.ipu import Regressor, assert_refused, fit_both, with_step
from tests_pytorch.helpers.runif import RunIf
from tests_pytorch.helpers.tape import HostTape

pytestmark = RunIf(ipu=True)

SCRIPTS = torch.jit.CompilationUnit("""
def view(x):
    return x[1:]

def detached(x):
    return x.detach()

def data(x):
    return x.data

def add(x, other):
    x.add_(other)
    return x
""")


def under_no_grad(function):
    return torch.no_grad()(function)


def assigned(tensor):
    other = tensor * 3
    other.data = tensor
    return other


SUBJECTS = {
    "activation": lambda model: model.first * 2,
    "activation without a gradient": lambda model: model.first.detach() * 2,
    "weight": lambda model: model.first,
    "buffer": lambda model: model.buffer,
    "host tensor": lambda model: model.plain,
}
WAYS = {
    "itself": lambda x: x,
    "view": lambda x: x[1:],
    "view under no_grad": under_no_grad(lambda x: x[1:]),
    "chunk under no_grad": under_no_grad(lambda x: x.chunk(3)[1]),
    "row by a tensor": lambda x: x[torch.tensor(1)],
    "row by a tensor under no_grad": under_no_grad(lambda x: x[torch.tensor(1)]),
    "detach": lambda x: x.detach(),
    "data": lambda x: x.data,
    "view of detach": lambda x: x.detach()[1:],
    "data of view": lambda x: x[1:].data,
    "row of data": lambda x: x.data[torch.tensor(1)],
    "new leaf": lambda x: x.detach().requires_grad_(),
    "assigned to data": assigned,
    "scripted view": SCRIPTS.view,
    "scripted view under no_grad": under_no_grad(lambda x: SCRIPTS.view(x)),
    "scripted detach": SCRIPTS.detached,
    "scripted data": SCRIPTS.data,
}
WRITES = {
    "none": lambda x, other: None,
    "a number": lambda x, other: x.add_(2.0),
    "a sum": lambda x, other: x.add_(other),
    "a copy": lambda x, other: x.copy_(other),
    "an item": lambda x, other: x.__setitem__(0, other[0]),
    "two": lambda x, other: x.add_(other).sub_(other.sin()),
    "through data": lambda x, other: x.data.add_(other),
    "scripted": SCRIPTS.add,
}


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = (nn.Parameter(torch.randn(shape)) for shape in ((3, 2), 2, ()))
        self.register_buffer("buffer", torch.randn(3, 2))
        self.plain = torch.randn(3, 2)


def gradients_on_tape(model, step_function):
    tape = HostTape(model)
    tape.tensors["buffer"], tape.names[id(model.buffer)] = model.buffer, "buffer"
    step, recorder = Step(tape, (), None), tape.recorder
    recorder.tracker.begin(step, {}, writes_weights=True)
    with recorder.recording():
        loss = recorder.template(step_function(model))
    graph = recorder.tracker.graph
    seeds = {loss: graph.apply(autograd.filled, [loss], False, 1)}
    found = {}
    for value, gradient in derivatives.propagate(graph, seeds, recorder.tracker.owners.__contains__).items():
        name = tape.names.get(id(recorder.tracker.owners[value]))
        if name is not None:
            found[name] = found.get(name, 0) + step.read(gradient)
    return step.read(loss), found


@pytest.mark.parametrize("subject", SUBJECTS)
def test_each_way_to_a_tensor_and_each_write_give_torchs_gradients(subject):
    """A weight without a gradient in torch has none here, since an optimizer tells that from zero."""
    wrong, compared = [], 0
    torch.manual_seed(0)
    original = Holder()
    cases = itertools.product(WAYS, WRITES, (nullcontext, torch.no_grad), ("the way", "the subject"))
    with patches.following_steps():
        for way, write, mode, target in cases:
            if (write == "none" and mode is torch.no_grad) or (target == "the subject" and write != "a sum"):
                continue

            def step(model, way=way, write=write, mode=mode, target=target):
                tensor, other = SUBJECTS[subject](model), model.second.cos()
                reached = WAYS[way](tensor)
                with mode():
                    WRITES[write](reached if target == "the way" else tensor, other)
                return tensor.sin().sum() + reached.cos().sum() + model.last

            model = copy.deepcopy(original)
            try:
                expected = step(model)
                expected.backward()
            except RuntimeError:  # torch forbids it
                continue
            gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
            compared += 1
            try:
                torch.testing.assert_close(gradients_on_tape(copy.deepcopy(original), step), (expected, gradients))
            except Exception as error:
                wrong.append(f"{way}, {write}, {mode.__name__}, {target}: {error!r:.200}")
    assert not wrong, "\n".join(wrong)
    assert compared > 150


class Remembering(Regressor):
    def __init__(self, step):
        super().__init__(lambda weights: torch.optim.SGD(weights, 0.1, weight_decay=0.1))
        self.spare, self.step = nn.Linear(8, 8), step
        self.register_buffer("centres", torch.zeros(4, 8))
        self.plain = torch.zeros(4, 8)

    def on_train_batch_start(self, batch, batch_idx):
        with torch.no_grad():
            self.early_view = self.net[0].weight[:4]

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + self.step(self, self.net[0](batch[0]))


def target_under_no_grad(self, hidden):
    with torch.no_grad():
        target, weight = hidden[1:], self.spare.weight.t()
    return F.mse_loss(hidden[:-1] @ weight, target)


def kept_view(self, hidden):
    if not hasattr(self, "kept"):
        with torch.no_grad():
            self.kept = self.spare.weight.t()
    return (hidden @ self.kept).square().mean()


def unseen_write(self, hidden):
    with torch.no_grad():
        hidden.add_(self.spare(hidden))
    return hidden.square().mean()


def written_through_data(name):
    def step(self, hidden):
        getattr(self, name).data.copy_(0.5 * getattr(self, name) + self.spare(hidden))
        return F.mse_loss(hidden, getattr(self, name))

    return step


def masked_through_data(self, hidden):
    hidden.data.masked_fill_(torch.eye(4, 8) > 0, -torch.inf)
    return hidden.softmax(1).square().sum()


def binarized(self, hidden):
    hidden.data = hidden.data.sign()
    return self.spare(hidden).square().mean()


def assigned_to_a_buffer(self, hidden):
    values = hidden.detach() * 2
    self.centres.data = values
    values.mul_(0.5)
    return F.mse_loss(self.spare(hidden), self.centres)


STEPS = {
    "a target under no_grad": target_under_no_grad,
    "a weight's view from a hook": lambda self, hidden: (self.early_view @ hidden).square().mean(),
    "a weight's view from an earlier step": kept_view,
    "a write under no_grad": unseen_write,
    "a buffer's data": written_through_data("centres"),
    "a host tensor's data": written_through_data("plain"),
    "an activation's data": masked_through_data,
    "assigned data": binarized,
    "shared data": assigned_to_a_buffer,
}


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_a_fit_gives_the_cpus_weights(name, whole_step):
    ipu = {"strategy": IPUStrategy(whole_step=True)} if whole_step else {}
    fit_both(lambda: Remembering(STEPS[name]), limit_train_batches=4, accumulate_grad_batches=2, ipu=ipu)


@pytest.mark.parametrize("compile", [torch.jit.script, lambda layer: torch.jit.trace(layer, torch.ones(4, 8))])
def test_a_scripted_layer_that_takes_an_activation_is_trained(compile):
    def make():
        model = Regressor()
        del model.net[1:]
        model.net.append(compile(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 2))))
        return model

    fit_both(make)


def test_a_quantizer_keeps_its_codes_in_a_buffer():
    class Quantized(Regressor):
        def __init__(self):
            super().__init__()
            self.register_buffer("codes", torch.randn(5, 8))
            self.register_buffer("sums", self.codes.clone())
            self.register_buffer("counts", torch.ones(5))

        def training_step(self, batch, batch_idx):
            hidden = self.net[0](batch[0])
            nearest = (hidden.square().sum(1, True) - 2 * hidden @ self.codes.t() + self.codes.square().sum(1)).argmin(
                1
            )
            chosen, quantized = F.one_hot(nearest, 5).float(), F.embedding(nearest, self.codes)
            self.counts.data.mul_(0.9).add_(chosen.sum(0), alpha=0.1)
            self.sums.data.mul_(0.9).add_((hidden.t() @ chosen).t(), alpha=0.1)
            self.codes.data.copy_(self.sums / self.counts.unsqueeze(1))
            outputs = self.net[2](hidden + (quantized - hidden).detach())
            return F.mse_loss(outputs, batch[1]) + F.mse_loss(hidden, F.embedding(nearest, self.codes))

    fit_both(Quantized, accumulate_grad_batches=2)


@pytest.mark.parametrize(
    "make",
    [torch.tanh, lambda hidden: (hidden[1:].tanh_(), hidden)[1]],
    ids=["a result", "a part that was written"],
)
def test_a_change_through_data_to_what_the_backward_pass_needs_is_refused(make):
    def step(self, batch, batch_idx):
        hidden = make(self.net[0](batch[0]))
        hidden.data.mul_(2)
        return hidden.sum()

    assert_refused(with_step(step)(), "changed through `.data` since")


@pytest.mark.parametrize("is_from_device", [False, True])
def test_so_is_such_a_change_to_a_host_tensor(is_from_device):
    def step(self, hidden):
        loss = (hidden * self.plain).mean()
        self.plain.data.add_(hidden if is_from_device else 1)
        return loss

    assert_refused(Remembering(step), "changed through `.data` since")


def test_two_weights_may_share_their_data_only_for_a_while():
    def step(self, hidden, restores=True):
        own, self.spare.bias.data = self.spare.bias.data, self.net[0].bias.data
        target = self.spare(hidden).detach()
        if restores:
            self.spare.bias.data = own
        return F.mse_loss(hidden, target)

    fit_both(lambda: Remembering(step))
    assert_refused(Remembering(lambda *args: step(*args, restores=False)), "shares its memory with `net.0.bias`")
