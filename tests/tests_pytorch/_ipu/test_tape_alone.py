"""From a step's Python to a graph and its gradients, against plain torch."""

import torch
from pytorch_lightning._ipu.tape import autograd, derivatives
from pytorch_lightning._ipu.tape.graph import Kind
from torch import nn

from tests_pytorch.helpers.tape import HostTape


def with_writes(layer, inputs, factor=2.0):
    hidden = layer(inputs)
    hidden[:, 1:].mul_(factor)
    return hidden.t()[1].tanh().sum()


def test_values_and_gradients_are_torchs():
    layer, inputs = nn.Linear(3, 4), torch.randn(2, 3)
    tape = HostTape(layer)
    step, loss = tape.record(with_writes, layer, inputs)
    graph = tape.recorder.tracker.graph
    seed = graph.apply(autograd.filled, [loss], False, 1)
    found = derivatives.propagate(graph, {loss: seed}, lambda value: value.node.kind is Kind.WEIGHT)

    expected = with_writes(layer, inputs)
    expected.backward()
    torch.testing.assert_close(step.read(loss), expected)
    gradients = {weight.node.name: step.read(gradient) for weight, gradient in found.items()}
    torch.testing.assert_close(gradients, {"weight": layer.weight.grad, "bias": layer.bias.grad})


def test_other_inputs_and_numbers_give_the_same_graph_and_other_shapes_do_not():
    layer = nn.Linear(3, 4)
    tape = HostTape(layer)
    _, first = tape.record(with_writes, layer, torch.randn(2, 3))
    step, second = tape.record(with_writes, layer, torch.ones(2, 3), 5.0)
    assert second is first
    torch.testing.assert_close(step.read(second), with_writes(layer, torch.ones(2, 3), 5.0))
    assert tape.record(with_writes, layer, torch.ones(7, 3))[1] is not first
