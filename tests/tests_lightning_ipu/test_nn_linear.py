import pytest
import torch
from torch import nn

from lightning_ipu.nn import SerializedLinear


def seeded(layer_class, *args, **kwargs):
    torch.manual_seed(0)
    return layer_class(*args, **kwargs)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(4,), (3, 4), (2, 3, 4)])
def test_it_is_nn_linear_outside_an_executor(bias, shape):
    ours, plain = seeded(SerializedLinear, 4, 6, bias, factor=3), seeded(nn.Linear, 4, 6, bias)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=0)
    x = torch.randn(shape)
    results = [[layer(x), *torch.autograd.grad(layer(x).square().sum(), layer.parameters())] for layer in (ours, plain)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("bias", [True, False])
def test_float16_on_the_cpu(bias):
    layer, x = seeded(SerializedLinear, 4, 6, bias, dtype=torch.float16), torch.randn(3, 4).half()
    expected = x.double() @ layer.weight.double().t() + (layer.bias.double() if bias else 0)
    torch.testing.assert_close(layer(x), expected.half())


@pytest.mark.parametrize(("classes", "factor"), [(10, 1), (30_000, 4), (50_257, 29), (2 * 10_007, 2), (10_007, 1)])
def test_the_default_factor(classes, factor):
    assert SerializedLinear(1, classes).factor == factor


def test_repr():
    layer = SerializedLinear(4, 7, factor=2, mode="reducing_dim")
    assert repr(layer) == "SerializedLinear(in_features=4, out_features=7, bias=True, factor=2, mode='reducing_dim')"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"factor": 4}, ValueError, r"`factor=4` does not divide `out_features=6`.*\[1, 2, 3, 6\].*to 8"),
        ({"factor": 3, "mode": "reducing_dim"}, ValueError, "`factor=3` does not divide `in_features=4`"),
        ({"factor": 0}, ValueError, "`factor` is 0"),
        ({"factor": True}, TypeError, "`factor` is True"),
        ({"mode": "rows"}, ValueError, "'rows'.*'output_channels', 'reducing_dim'"),
        ({"bias": 3}, TypeError, "`bias` is 3.*`factor=` by name"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        SerializedLinear(4, 6, **arguments)
