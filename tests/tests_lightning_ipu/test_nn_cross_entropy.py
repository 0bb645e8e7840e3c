import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_ipu.nn import serialized_cross_entropy

REDUCTIONS = ["mean", "sum", "none"]


def full_cross_entropy(
    hidden, weight, target, *, bias=None, ignore_index=-100, reduction="mean", label_smoothing=0.0, softcap=None
):
    logits = F.linear(hidden, weight, bias).reshape(-1, len(weight))
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    loss = F.cross_entropy(logits, target.reshape(-1).long(), **options)
    return loss.reshape(target.shape) if reduction == "none" else loss


def problem(shape=(2, 5), classes=7, features=4, dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden": (*shape, features), "weight": (classes, features), "bias": (classes,)}
    tensors = {name: torch.randn(size).to(dtype).requires_grad_() for name, size in sizes.items()}
    return {**tensors, "target": torch.randint(classes, shape)}


def outcome(loss_function, inputs, **options):
    """The loss and its gradients, under a different upstream gradient for each element."""
    loss = loss_function(**inputs, **options)
    leaves = [tensor for tensor in inputs.values() if tensor is not None and tensor.requires_grad]
    upstream = torch.linspace(0.5, 2, loss.numel(), dtype=loss.dtype).reshape(loss.shape)
    return [loss, *torch.autograd.grad(loss, leaves, upstream)]


def assert_like_torch(inputs, chunk_size=3, **options):
    actual = outcome(serialized_cross_entropy, inputs, chunk_size=chunk_size, **options)
    torch.testing.assert_close(actual, outcome(full_cross_entropy, inputs, **options), equal_nan=True)
    return actual


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    shape=st.lists(st.integers(0, 4), max_size=3).map(tuple),
    classes=st.integers(1, 9),
    chunk_size=st.integers(1, 12),
    ignore_index=st.sampled_from([-100, -1, 0, 50]),
    ignored_share=st.sampled_from([0.0, 0.4, 1.0]),
    reduction=st.sampled_from(REDUCTIONS),
    has_bias=st.booleans(),
    seed=st.integers(0, 99),
)
def test_equals_torch(shape, classes, chunk_size, ignore_index, ignored_share, reduction, has_bias, seed):
    inputs = problem(shape, classes, dtype=torch.float64, seed=seed)
    inputs["target"].masked_fill_(torch.rand(shape) < ignored_share, ignore_index)
    if not has_bias:
        inputs["bias"] = None
    assert_like_torch(inputs, chunk_size, ignore_index=ignore_index, reduction=reduction)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(("smoothing", "softcap"), [(0.1, None), (0, 3.0), (1, 0.5)])
def test_label_smoothing_and_softcap(reduction, smoothing, softcap):
    inputs = problem((5, 9))
    inputs["target"][0] = -100
    assert_like_torch(inputs, 40, reduction=reduction, label_smoothing=smoothing, softcap=softcap)


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "softcap": 3.0}], ids=["alone", "with the others"])
def test_the_z_loss_is_the_mean_squared_logsumexp_of_the_counted_rows(options):
    def with_z_loss(hidden, weight, target, bias):
        logits = F.linear(hidden, weight, bias)[target != -100]
        logits = 3 * torch.tanh(logits / 3) if options else logits
        plain = full_cross_entropy(hidden, weight, target, bias=bias, **options)
        return plain + 0.01 * logits.logsumexp(1).square().mean()

    inputs = problem((5, 9))
    inputs["target"][0] = -100
    actual = outcome(serialized_cross_entropy, inputs, chunk_size=20, lse_square_scale=0.01, **options)
    torch.testing.assert_close(actual, outcome(with_z_loss, inputs))


@pytest.mark.parametrize(
    "options", [{"label_smoothing": 1.5}, {"softcap": 0}, {"softcap": "3"}, {"lse_square_scale": -1}], ids=str
)
def test_settings_out_of_range_are_named(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` is"):
        serialized_cross_entropy(**problem(), **options)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_wholly_ignored_chunk(reduction):
    inputs = problem((10,))
    inputs["target"][3:6] = -100
    assert_like_torch(inputs, reduction=reduction)


def test_the_mean_of_nothing_is_nan_with_zero_gradients():
    inputs = problem()
    inputs["target"].fill_(-100)
    loss, *gradients = assert_like_torch(inputs)
    assert loss.isnan()
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("trainable", ["hidden", "weight", "bias"])
def test_frozen_inputs(trainable):
    assert_like_torch({name: t if name == trainable else t.detach() for name, t in problem().items()})


def test_huge_logits_and_masked_classes():
    inputs = problem()
    inputs["target"].clamp_(min=1)
    with torch.no_grad():
        inputs["bias"] += 200
        inputs["bias"][0] = -torch.inf
    assert assert_like_torch(inputs)[0].isfinite()


def test_strided_inputs_and_narrow_targets():
    inputs = problem((3, 5))
    inputs["hidden"], inputs["target"] = inputs["hidden"][:, :-1], inputs["target"][:, 1:].int()
    inputs["weight"] = torch.randn(4, 7, requires_grad=True).t()
    assert_like_torch(inputs)


def test_tied_weights_and_a_second_backward():
    inputs = problem()
    weight, tokens = inputs["weight"], inputs["target"]
    loss = serialized_cross_entropy(weight[tokens.flip(1)], weight, tokens, chunk_size=4)
    expected = torch.autograd.grad(full_cross_entropy(weight[tokens.flip(1)], weight, tokens), weight)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, weight, retain_graph=True), expected)


def test_a_second_derivative_is_refused():
    inputs = problem()
    (gradient,) = torch.autograd.grad(serialized_cross_entropy(**inputs) ** 2, inputs["weight"], create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        gradient.sum().backward()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-3), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("wide_weights", [False, True])
def test_half_inputs_give_a_float32_loss(dtype, tolerance, wide_weights):
    inputs = problem((300,), dtype=dtype)
    exact = {name: t.float() if t.is_floating_point() else t for name, t in inputs.items()}
    if wide_weights:
        inputs.update(weight=exact["weight"], bias=exact["bias"])
    actual = outcome(serialized_cross_entropy, inputs, chunk_size=2)
    assert [t.dtype for t in actual] == [torch.float32, dtype, inputs["weight"].dtype, inputs["bias"].dtype]
    for found, expected in zip(actual, outcome(full_cross_entropy, exact)):
        assert (found - expected).norm() < tolerance * expected.norm()


def test_a_sum_beyond_the_range_of_float16():
    hidden, weight = torch.zeros(40_000, 1).half(), torch.zeros(8, 1).half()
    loss = serialized_cross_entropy(hidden, weight, torch.zeros(40_000).long(), chunk_size=4096, reduction="sum")
    torch.testing.assert_close(loss, 40_000 * torch.tensor(8.0).log())


def test_autocast_chooses_the_projections_type():
    inputs = problem((40,))
    with torch.autocast("cpu", dtype=torch.bfloat16):  # around the backward pass too, as in manual optimization
        actual = outcome(serialized_cross_entropy, inputs, chunk_size=16)
        expected = outcome(full_cross_entropy, inputs)
        assert_like_torch(problem(dtype=torch.float64))
    assert (actual[0] - expected[0]).abs() < 0.1 * (full_cross_entropy(**inputs) - expected[0]).abs()
    torch.testing.assert_close(actual, expected, rtol=2e-2, atol=2e-3)


def test_inference_mode():
    inputs = problem()
    with torch.inference_mode():
        torch.testing.assert_close(serialized_cross_entropy(**inputs, chunk_size=3), full_cross_entropy(**inputs))


class LargeTensors(TorchDispatchMode):
    """Keeps the storages of all large results alive, so that none is mistaken for another."""

    def __init__(self, at_least_bytes):
        super().__init__()
        self.at_least_bytes, self.storages = at_least_bytes, {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.untyped_storage().nbytes() >= self.at_least_bytes:
            self.storages[result.untyped_storage().data_ptr()] = result.untyped_storage()
        return result


def test_one_chunk_of_logits_is_allocated_per_pass():
    inputs, chunk_bytes = problem((200,), classes=500), 16 * 500 * 4
    with LargeTensors(chunk_bytes) as serialized:
        outcome(serialized_cross_entropy, inputs, chunk_size=16)
    with LargeTensors(chunk_bytes) as full:
        outcome(full_cross_entropy, inputs)
    assert [storage.nbytes() for storage in serialized.storages.values()] == [chunk_bytes] * 2
    assert max(storage.nbytes() for storage in full.storages.values()) == 200 * 500 * 4


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"chunk_size": 0}, ValueError, "`chunk_size` is 0.*at least 1"),
        ({"chunk_size": 2.0}, TypeError, "`chunk_size` is 2.0, a float"),
        ({"reduction": "avg"}, ValueError, "'avg'.*'mean', 'sum', 'none'"),
        ({"weight": torch.nn.Linear(4, 7)}, TypeError, "`weight` is a Linear.*`.weight`"),
        ({"weight": torch.zeros(2, 5).long()}, TypeError, "torch.int64.*hidden, weight, target"),
        ({"weight": torch.zeros(4, 7)}, ValueError, r"shape \[4, 7\].*\[classes, features\]"),
        ({"target": torch.zeros(2, 5)}, TypeError, "torch.float32.*class indices"),
        ({"target": torch.zeros(5, 2).long()}, ValueError, r"shape \[5, 2\].*target of shape \[2, 5\]"),
        ({"target": torch.full((2, 5), 7)}, IndexError, "holds 7.*0 to 6"),
        ({"target": torch.full((2, 5), -1)}, IndexError, r"holds -1.*`ignore_index` \(-100\)"),
        ({"bias": torch.zeros(1)}, ValueError, r"shape \[1\].*shape \[7\]"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        serialized_cross_entropy(**{**problem(), **change})
