"""`lightning_ipu.nn` inside PopTorch's executors, against the plain layers and loss in eager torch."""

import copy
from unittest import mock

import poptorch
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_ipu.nn import SerializedLinear, pipeline, serialized_cross_entropy

pytestmark = pytest.mark.ipu

CLASSES, FEATURES, LEARNING_RATE = 12, 4, 0.5


class LanguageModel(nn.Module):
    """`finish` turns the loss into what the model returns."""

    def __init__(self, serialized, reduction="mean", finish=lambda loss: loss, classes=CLASSES):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(classes, FEATURES)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.Tanh()) for _ in range(3)))
        self.weight, self.bias = nn.Parameter(torch.randn(classes, FEATURES)), nn.Parameter(torch.randn(classes))
        self.serialized, self.reduction, self.finish = serialized, reduction, finish

    def forward(self, tokens, target):
        hidden, weight = self.blocks(self.embedding(tokens)), self.weight
        if self.serialized:
            loss = serialized_cross_entropy(
                hidden, weight, target, bias=self.bias, chunk_size=4, reduction=self.reduction
            )
        else:
            loss = F.cross_entropy(
                F.linear(hidden, weight, self.bias).transpose(1, 2), target, reduction=self.reduction
            )
        return self.finish(loss)


def batches(count=3, rows=2):
    """Ten tokens a micro-batch, in chunks of four. What is ignored changes after the trace."""
    generator = torch.Generator().manual_seed(1)
    for index in range(count):
        tokens, target = torch.randint(CLASSES, (2, rows, 5), generator=generator)
        target[0, : 2 * index] = -100  # in the third batch, a whole chunk
        yield tokens, target


def train_on_device(model, data, options=None):
    executor = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), lr=LEARNING_RATE))
    losses = [executor(*batch) for batch in data]
    executor.destroy()
    return losses, dict(model.state_dict())


def train_eagerly(model, data, micro_batches=1):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE), []
    for batch in data:
        optimizer.zero_grad()
        pieces = [model(*piece) for piece in zip(*(tensor.chunk(micro_batches) for tensor in batch))]
        torch.stack(pieces).mean().backward()
        optimizer.step()
        losses.append(pieces[-1].detach())
    return losses, dict(model.state_dict())


def halved(loss):
    return poptorch.identity_loss(0.5 * loss, reduction="mean")


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_bare_loss_is_what_gets_trained(reduction):
    actual = train_on_device(LanguageModel(True, reduction), batches())
    torch.testing.assert_close(actual, train_eagerly(LanguageModel(False, reduction), batches()), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_loss_under_identity_loss(reduction):
    actual = train_on_device(LanguageModel(True, reduction, halved), batches())
    expected = train_eagerly(LanguageModel(False, reduction, halved), batches())
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def test_a_wholly_ignored_batch_leaves_the_weights_alone():
    data = list(batches())
    data[1][1].fill_(-100)
    actual = train_on_device(LanguageModel(True), data)
    assert actual[0][1].isnan()
    torch.testing.assert_close(actual, train_eagerly(LanguageModel(False), data), equal_nan=True)


def test_float16():
    losses, weights = train_on_device(LanguageModel(True).half(), batches())
    expected_losses, expected_weights = train_eagerly(LanguageModel(False).half().float(), batches())
    torch.testing.assert_close(losses, expected_losses, rtol=1e-3, atol=0)
    torch.testing.assert_close(weights, expected_weights, rtol=2e-3, atol=2e-3, check_dtype=False)


def test_token_losses_in_inference():
    executor = poptorch.inferenceModel(LanguageModel(True, "none"))
    for batch in batches():
        torch.testing.assert_close(executor(*batch), LanguageModel(False, "none")(*batch))


def test_a_large_vocabulary_is_projected_in_pieces():
    with mock.patch.object(poptorch, "serializedMatMul", wraps=poptorch.serializedMatMul) as matmul:
        actual = train_on_device(LanguageModel(True, classes=30_000), batches())
    assert [(len(call.args[0]), call.args[3]) for call in matmul.call_args_list] == [(4, 4), (4, 4), (2, 4)]
    expected = train_eagerly(LanguageModel(False, classes=30_000), batches())
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


class TiedHead(nn.Module):
    def __init__(self, head):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(CLASSES, FEATURES), head()
        self.head.weight = self.embedding.weight

    def forward(self, tokens, target):
        return F.cross_entropy(self.head(self.embedding(tokens)).flatten(0, 1), target.flatten())


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("mode", "factor"), [("output_channels", 3), ("reducing_dim", 2), ("output_channels", None)])
def test_a_tied_serialized_linear_trains_like_nn_linear(mode, factor, bias):
    ours = TiedHead(lambda: SerializedLinear(FEATURES, CLASSES, bias, factor=factor, mode=mode))
    plain = TiedHead(lambda: nn.Linear(FEATURES, CLASSES, bias))
    torch.testing.assert_close(train_on_device(ours, batches()), train_eagerly(plain, batches()))


def test_float32_weights_serve_float16_activations():
    torch.manual_seed(0)
    layer, x = SerializedLinear(FEATURES, CLASSES, factor=2), torch.randn(3, FEATURES).half()
    expected = F.linear(x.float(), layer.weight, layer.bias).half()
    torch.testing.assert_close(poptorch.inferenceModel(layer)(x), expected, rtol=2e-3, atol=2e-3)


def accumulating(micro_batches, auto_stage=poptorch.AutoStage.SameAsIpu):
    options = poptorch.Options().setExecutionStrategy(poptorch.PipelinedExecution(auto_stage))
    options.Training.gradientAccumulation(micro_batches)
    return options


def pipelined(**arguments):
    model = LanguageModel(True)
    pipeline([model.embedding, *model.blocks], [2, 2], **arguments)
    return model


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("auto_stage", list(poptorch.AutoStage))
def test_a_pipelined_model_trains_like_a_plain_one(recompute, auto_stage):
    model = copy.deepcopy(pipelined(recompute=recompute))
    actual = train_on_device(model, batches(rows=6), accumulating(3, auto_stage))
    torch.testing.assert_close(actual, train_eagerly(LanguageModel(False), batches(rows=6), micro_batches=3))


def test_poptorch_sees_two_stages():
    with pytest.raises(poptorch.Error, match="(?i)pipelin"):
        train_on_device(pipelined(), batches(rows=4), accumulating(2))


def test_recomputation_marks_every_floating_point_output():
    class Structured(nn.Module):
        def forward(self, x):
            return {"values": (x + 1, x * 2), "largest": x.argmax(), "name": "layer"}

    model, x = pipeline(nn.Sequential(nn.Tanh(), Structured()), [2], recompute=True), torch.arange(3.0)
    with mock.patch.object(poptorch, "recomputationCheckpoint", wraps=poptorch.recomputationCheckpoint) as checkpoint:
        output = poptorch.inferenceModel(model)(x)
    assert checkpoint.call_count == 3
    torch.testing.assert_close(output["values"], (x.tanh() + 1, x.tanh() * 2))
    assert (output["largest"], output["name"]) == (2, "layer")


def test_the_users_own_blocks_are_not_overridden_silently():
    layers = [nn.Tanh(), nn.Sequential(poptorch.BeginBlock(nn.Tanh(), ipu_id=3))]
    with pytest.raises(ValueError, match=r"`layers\[1\]` already has BeginBlock.*ipu_id=3.*removeBlocks"):
        pipeline(layers, ipus=2)
    poptorch.removeBlocks(layers[1])
    assert pipeline(layers, ipus=2) is layers
