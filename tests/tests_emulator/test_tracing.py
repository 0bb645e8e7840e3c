from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import poptorch
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests_emulator.helpers import REFUSAL, Step, close, infer, line, options, t, total, train

Pair = namedtuple("Pair", "left right")


@dataclass
class Box:
    content: torch.Tensor


class BoxParser(poptorch.ICustomArgParser):
    def yieldTensors(self, struct):
        yield struct.content

    def reconstruct(self, original_structure, tensor_iterator):
        return type(original_structure)(next(tensor_iterator))


def test_python_runs_once_on_one_micro_batch():
    seen = []

    def step(model, x):
        seen.append((x.shape, x.dtype, x.device.type, model.w.device.type, poptorch.isRunningOnIpu(), x.is_cpu))
        return x * len(seen)

    executor = infer(Step(step), options(3))
    for _ in range(2):
        assert executor(torch.arange(6)).tolist() == list(range(6))
    assert seen == [((2,), torch.int32, "ipu", "ipu", True, False)]
    assert not poptorch.isRunningOnIpu()


def test_train_and_eval_are_fixed_when_compiling():
    model = nn.Sequential(nn.Dropout()).eval()
    executor = infer(model)
    executor.compile(torch.ones(20))
    model.train()
    assert executor(torch.ones(20)).tolist() == [1] * 20


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum().item(),
        lambda x: float(x.sum()),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x.tolist(),
        lambda x: f"{x.sum():.2f}",
        lambda x: torch.equal(x, x),
        lambda x: torch.tensor([x[0], x[1]]),
        lambda x: x.cpu(),
        lambda x: x.to("cpu"),
        lambda x: x.type(torch.FloatTensor),
        lambda x: torch.tensor(x, device="cpu"),
        lambda x: torch.zeros(2, device="cpu").copy_(x),
        lambda x: x + torch.ones((), device="cpu"),
        lambda x: x + torch.zeros_like(x, device="cpu"),
        lambda x: x + torch.eye(2),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.repeat_interleave(2),
        lambda x: F.one_hot(x.long()),
        lambda x: F.embedding(x.long(), x[:, None], sparse=True),
        lambda x: x.bfloat16(),
        lambda x: setattr(x, "data", x + 1),
        lambda x: x.requires_grad_().sum().backward(),
        lambda x: torch.autograd.grad(x.requires_grad_().sum(), x),
    ],
)
def test_what_needs_values_or_the_cpu_is_refused(function):
    with pytest.raises(REFUSAL):
        infer(function)(t(0, 1))


def test_torch_refuses_to_make_an_array():
    with pytest.raises(TypeError, match="numpy"):
        infer(lambda x: x.numpy())(t(0, 1))


def assigned(x):
    y = x * 0
    y[0] = x[1]
    y[x > 2] = 7
    return y


CONSTANT = t(10, 20)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x + torch.arange(2) + torch.tensor([1.0, 2.0]) + torch.full((2,), 3.0), [5, 9]),
        (lambda x: x + torch.normal(0.0, 1.0, (2,)) * 0, [1, 3]),
        (lambda x: x + CONSTANT.to("ipu") + CONSTANT.to(x.device) + CONSTANT.type_as(x), [31, 63]),
        (lambda x: x + x.new_tensor([1.0]) + torch.as_tensor(x).type(torch.float), [3, 7]),
        (lambda x: x + torch.ones(2).copy_(CONSTANT), [11, 23]),
        (lambda x: x * sum(torch.ones(2, device="cpu").tolist()), [2, 6]),
        (lambda x: x[[1, 0]], [3, 1]),
        (lambda x: F.one_hot(x.long(), 4).sum(0), [0, 1, 0, 1]),
        (lambda x: x + torch.zeros(2).add_(x), [2, 6]),
        (lambda x: x[None].clone().squeeze_(0).t().t(), [1, 3]),
        (lambda x: torch.distributions.Bernoulli(x).variance, [0, -6]),
        (assigned, [3, 7]),
    ],
)
def test_constants_and_factories_join_the_device(function, expected):
    executor = infer(function)
    executor(t(2, 0))
    assert executor(t(1, 3)).tolist() == expected


def test_a_tensor_that_the_model_keeps_has_no_values():
    kept = []
    infer(lambda x: kept.append(x + 1) or x * 2)(t(1, 2))
    assert (kept[0].shape, kept[0].dtype, kept[0].device.type) == ((2,), torch.float, "ipu")
    with pytest.raises(REFUSAL):
        kept[0] + 1


def test_only_float_buffers_persist():
    model = Step(lambda m, x: (m.real.add_(1) + x, m.whole.add_(1) + x), real=t(0), whole=torch.tensor([0]))
    executor = infer(model, options(2))
    executor(t(0, 0))
    assert [output.tolist() for output in executor(t(0, 0))] == [[3, 4], [1, 1]]
    assert model.real == 0
    executor.copyWeightsToHost()
    assert (model.real, model.whole) == (4, 0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda m, x: setattr(m, "seen", m.seen + x), "reassigned"), (lambda m, x: delattr(m, "seen"), "removed")],
)
def test_a_buffer_cannot_be_rebound(change, cause):
    model = Step(change, seen=t(5))
    with pytest.raises(poptorch.Error, match=f"Buffer seen is {cause}"):
        infer(model)(t(1))
    assert cause == "removed" or model.seen == 5


def test_an_input_changed_in_place_is_written_back():
    x = t(1, 2, 3, 4)
    assert infer(lambda x: x.mul_(2).sum(), options(2))(x).tolist() == [6, 14]
    assert x.tolist() == [2, 4, 6, 8]


def test_tied_weights_get_one_update():
    model = Step(lambda m, x: total(m.w * x + m.inner.w), inner=line())
    model.inner.w = model.w
    train(model)(t(3))
    assert model.inner.w is model.w
    assert model.w == -3


def test_compiling_works_in_inference_mode():
    model = nn.Linear(2, 2)
    with torch.inference_mode():
        close(infer(model)(t(1, 2)), model(t(1, 2)))


def test_structures_keep_their_types_both_ways():
    def batch(x):
        return {"pair": Pair(x, [x + 1, "text"]), "ordered": OrderedDict(x=x + 2), "number": 3, "none": None}

    executor = infer(lambda structure: structure)
    executor(batch(t(0)))
    result = executor(dict(reversed(list(batch(t(5)).items()))))
    assert result == batch(t(5))
    assert (type(result["pair"]), type(result["ordered"])) == (Pair, OrderedDict)


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (t(1), t(1, 2), "Shape mismatch"),
        (t(1), t(1).half(), "Data type mismatch"),
        (t(1), 1.0, "Type mismatch"),
        (1, 2, "Value mismatch"),
        ("a", "b", "Value mismatch"),
        ([1], [2], "Value mismatch"),
        ((t(1), 1), (t(1), 2), "Value mismatch"),
        ((t(1),), (t(1), t(1)), "Length mismatch"),
        ([t(1)], [t(1, 2)], "Shape mismatch"),
        ({"a": t(1)}, {"b": t(1)}, "Keys mismatch"),
    ],
)
def test_an_executor_never_compiles_again(first, second, cause):
    executor = infer(lambda x, other: -x)
    executor(t(1), other=first)
    with pytest.raises(poptorch.Error, match=cause):
        executor(t(1), other=second)


def test_a_number_beside_a_tensor_in_a_list_is_silently_kept():
    executor = infer(lambda items: items[0] * items[1])
    executor([t(1), 2])
    assert executor([t(5), 100]) == 10


class Signature(nn.Module):
    def forward(self, x, y=2, z=3):
        return x * y + z


def test_arguments_are_bound_to_the_signature():
    executor = infer(Signature())
    assert executor(t(1)) == executor(z=3, y=2, x=t(1)) == 5
    for args, kwargs in [((t(1), 2, 3, 4), {}), ((t(1),), {"other": 1}), ((t(1),), {"x": t(1)})]:
        with pytest.raises(AssertionError):
            executor(*args, **kwargs)
    with pytest.raises(poptorch.Error, match="Mandatory parameter x"):
        executor(y=2)
    variadic = infer(lambda *xs: sum(xs))
    variadic(t(1))
    with pytest.raises(poptorch.Error, match="Number of positional arguments"):
        variadic(t(1), t(1))


def test_an_object_is_opaque_until_it_has_a_parser():
    class Parcel(Box):
        pass

    add = lambda x, box: type(box)(x + box.content)
    with pytest.raises(REFUSAL, match="(?i)CPU|IPU"):
        infer(add)(t(1), Parcel(t(2)))
    with pytest.raises(poptorch.Error, match="ICustomArgParser"):
        poptorch.registerCustomArgParser(Parcel, object())
    poptorch.registerCustomArgParser(Parcel, BoxParser())
    executor = infer(add, options(2))
    executor(t(0, 0), Parcel(t(0, 0)))
    assert executor(t(1, 2), Parcel(t(10, 20))).content.tolist() == [11, 22]


def test_a_cpu_output_stays_constant():
    with pytest.warns(UserWarning, match="Output expected to be on the IPU"):
        assert infer(lambda x: (-x, CONSTANT))(t(1))[1] is CONSTANT


def test_64_bits_are_narrowed_without_a_check():
    whole, real = infer(lambda *xs: [x + 0 for x in xs])(torch.tensor([2**32 + 5]), t(1).double() / 3)
    assert (whole.dtype, whole.item(), real.dtype) == (torch.int32, 5, torch.float32)


@pytest.mark.parametrize("x", [torch.ones(1).bfloat16(), torch.ones(1).cfloat(), torch.ones(1, 0)])
def test_unsupported_inputs(x):
    with pytest.raises(REFUSAL, match="[Uu]nsupported"):
        infer(torch.neg)(x)


def test_inputs_are_made_contiguous_and_detached(caplog):
    x = torch.randn(2, 3, requires_grad=True).t()
    result = infer(lambda x: x.view(-1))(x)
    close(result, x.reshape(-1))
    assert not result.requires_grad
    assert "contiguous" in caplog.text
    assert "requires_grad" in caplog.text


def test_outputs_are_fresh_and_have_no_backward():
    model = Step(lambda m, x: (m.w, total(m.w * x)))
    executor = train(model)
    before, loss = executor(t(1))
    assert (executor(t(1))[0], before) == (0, 1)
    with pytest.raises(poptorch.Error, match="backward"):
        loss.backward()
