"""Calls that reach torch's operators without its Python: TorchScript's and functorch's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests_pytorch.helpers.ipu import Regressor, compiles, fit_both, fit_with_replicas, with_step
from tests_pytorch.helpers.runif import RunIf

pytestmark = [RunIf(ipu=True), pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")]


def gelu(x):
    return x * 0.5 * (1.0 + torch.erf(x / 1.41421))


def regrouped(x):
    return x.t().reshape(x.shape) * torch.sigmoid(x)


def branching(x):
    return x.tanh() if x.sum() > 0 else x * 2


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("function", [gelu, regrouped, branching])
def test_a_scripted_function_passes_gradients_even_after_the_cpu_has_optimized_it(function, replicas):
    scripted = torch.jit.script(function)
    model = with_step(lambda self, batch, _: F.mse_loss(self.net[2](scripted(self.net[0](batch[0]))), batch[1]))
    fit_with_replicas(model, replicas)


@pytest.mark.parametrize(
    "convert",
    [torch.jit.script, lambda net: torch.jit.trace(net.eval(), torch.ones(4, 4))],
    ids=["scripted", "traced"],
)
def test_a_torchscript_module_trains_and_keeps_its_statistics(convert):
    def model():
        made = Regressor()
        made.net = convert(nn.Sequential(nn.BatchNorm1d(4), made.net))
        return made

    _, ipu = fit_both(model)
    assert compiles(ipu) == ["train"]


TERMS = {
    "vmap": lambda self, x: torch.vmap(self.forward)(x),
    "jacrev": lambda self, x: torch.func.jacrev(self.forward)(x[0]),
    "jvp": lambda self, x: torch.func.jvp(self.forward, (x,), (torch.ones_like(x),))[1],
    "grad": lambda self, x: torch.func.grad(lambda hidden: self.net[2](hidden.tanh()).sum())(self.net[0](x)),
}


@pytest.mark.parametrize("name", TERMS)
def test_a_function_transform_trains_as_on_the_cpu(name):
    fit_both(with_step(lambda self, batch, _: self.loss(batch) + TERMS[name](self, batch[0]).pow(2).mean()))
