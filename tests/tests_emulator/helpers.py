"""Small models, and executors that are destroyed when the test ends."""

import poptorch
import torch
from torch import nn

executors = []
#: Where torch's own checks may come before PopTorch's, the source does not tell which of the two raises.
REFUSAL = poptorch.Error if "emulator" in poptorch.Error.__module__ else (poptorch.Error, RuntimeError, TypeError)


def close(actual, expected, tolerance=1e-5):
    expected = torch.as_tensor(expected).detach()
    torch.testing.assert_close(actual.detach(), expected, rtol=tolerance, atol=tolerance, check_dtype=False)


def options(iterations=1, steps=1, replicas=1, mode=None):
    made = poptorch.Options().deviceIterations(iterations).replicationFactor(replicas)
    made.Training.gradientAccumulation(steps)
    return made if mode is None else made.outputMode(mode)


def train(model, opts=None, optimizer=None):
    """The default optimizer moves each weight by exactly its gradient."""
    optimizer = optimizer or poptorch.optim.SGD(model.parameters(), lr=1.0)
    executors.append(poptorch.trainingModel(model, opts, optimizer))
    return executors[-1]


def infer(model, opts=None):
    executors.append(poptorch.inferenceModel(model if isinstance(model, nn.Module) else Function(model), opts))
    return executors[-1]


def total(tensor):
    return poptorch.identity_loss(tensor, "sum")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


class Step(nn.Module):
    """Runs ``step(self, ...)``. It has the weight ``w``, and the members given; plain tensors become buffers."""

    def __init__(self, step, w=(1.0,), **members):
        super().__init__()
        self.step, self.w = step, nn.Parameter(torch.as_tensor(w).clone())
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, *args):
        return self.step(self, *args)


def _dot(model, x):
    return total(model.w * x)


def line(w=(0.0,)):
    """Returns w·x, so the gradient of its weight is its input."""
    return Step(_dot, w)


def t(*values):
    return torch.tensor([float(value) for value in values])
