import copy
import pickle

import poptorch
import pytest
import torch
from poptorch import optim
from torch import nn

from tests_emulator.helpers import Step, close, infer, line, options, t, total, train

pytestmark = pytest.mark.filterwarnings("ignore:.*PopTorch ignores")


def squared_error(model, x):
    return total((model.w - x) ** 2)


def moves(make, gradients, w=0.0, opts=None):
    """The weight after each call."""
    model = line((w,))
    executor = train(model, opts, make(model.parameters()))
    return torch.tensor([(executor(t(*torch.tensor(each).view(-1))), model.w.item())[1] for each in gradients])


@pytest.mark.parametrize("package", [optim, torch.optim])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
        ("Adam", {"betas": (0.5, 0.8), "weight_decay": 0.3, "eps": 0.1}),
        ("AdamW", {"betas": (0.5, 0.8), "weight_decay": 0.3}),
        ("RMSprop", {"alpha": 0.7, "weight_decay": 0.1}),
        ("RMSprop", {"alpha": 0.7, "momentum": 0.5, "centered": True}),
    ],
)
def test_updates_equal_torchs(package, name, settings):
    assert_follows_torch(getattr(package, name), getattr(torch.optim, name), settings, {})


@pytest.mark.parametrize(
    ("name", "settings", "extras"),
    [
        ("SGD", {"momentum": 0.9}, {"loss_scaling": 64.0}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}, {"use_combined_accum": True, "velocity_scaling": 8.0}),
        ("Adam", {"eps": 0.1}, {"loss_scaling": 64.0}),
        ("AdamW", {}, {"bias_correction": False}),
        ("AdamW", {"eps": 1.0}, {"max_grad_norm": 0.5}),
        ("RMSprop", {"eps": 0.1}, {"loss_scaling": 64.0}),
    ],
)
def test_the_extra_arguments_keep_torchs_result(name, settings, extras):
    assert_follows_torch(getattr(optim, name), getattr(torch.optim, name), settings, extras)


def assert_follows_torch(kind, torch_kind, settings, extras, size=5):
    model = Step(squared_error, torch.randn(size))
    plain = copy.deepcopy(model)
    plain_optimizer = torch_kind(plain.parameters(), lr=0.1, **settings)
    executor = train(model, optimizer=kind(model.parameters(), lr=0.1, **settings, **extras))
    for x in torch.randn(4, size):
        executor(x)
        plain_optimizer.zero_grad()
        plain(x).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), extras.get("max_grad_norm", 1e9))
        plain_optimizer.step()
    close(model.w, plain.w)


def test_a_large_weight_is_updated_throughout():
    assert_follows_torch(optim.AdamW, torch.optim.AdamW, {"eps": 0.1}, {}, size=300_000)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        # Dampening applies to the first step too, and without momentum.
        (lambda p: optim.SGD(p, 1.0, momentum=0.5, dampening=0.5), [-2, -5]),
        (lambda p: optim.SGD(p, 1.0, dampening=0.5), [-2, -4]),
        (lambda p: torch.optim.SGD(p, 1.0, maximize=True), [-4, -8]),
        # The mean square starts at 1 and becomes 8.5, then 12.25.
        (
            lambda p: optim.RMSprop(p, 1.0, alpha=0.5, eps=0.5, use_tf_variant=True),
            [-4 / 3, -4 / 3 - 4 / 12.75**0.5],
        ),
        # Clipped: the gradient without momentum, and the velocity of 4, then 6, with it.
        (lambda p: optim.SGD(p, 1.0, max_grad_norm=2.0), [-2, -4]),
        (lambda p: optim.SGD(p, 1.0, max_grad_norm=2.0, loss_scaling=4.0), [-0.5, -1]),
        (lambda p: optim.SGD(p, 1.0, max_grad_norm=5.0, momentum=0.5), [-4, -9]),
    ],
)
def test_where_popart_is_not_torch(make, expected):
    close(moves(make, [4, 4]), expected)


def test_sgd_clips_the_sum_of_the_micro_batches():
    close(moves(lambda p: optim.SGD(p, 1.0, max_grad_norm=2.0), [[4, 4]], opts=options(steps=2)), [-1])


def test_adam_clips_the_decay_too():
    # 1 + 3 is clipped to 1, and then u = 1 / (1 + eps).
    close(moves(lambda p: optim.Adam(p, 1.0, eps=1.0, weight_decay=1.0, max_grad_norm=1.0), [1], w=3.0), [2.5])


@pytest.mark.parametrize(
    ("start", "settings", "expected"),
    [
        # u = (1, -1), so the weight moves by lr times its norm, along the diagonal.
        ((3.0, 4.0), {}, (3 - 0.5 / 2**0.5, 4 + 0.5 / 2**0.5)),
        ((3.0, 4.0), {"max_weight_norm": 1.0}, (3 - 0.1 / 2**0.5, 4 + 0.1 / 2**0.5)),
        ((3.0, 4.0), {"weight_decay": 1.0}, (2.6, 3.7)),
        ((0.0, 0.0), {}, (-0.1, 0.1)),
        ((0.0, 0.0), {"bias_correction": False, "betas": (0.75, 0.75)}, (-0.05, 0.05)),
    ],
)
@pytest.mark.parametrize("on_device", [True, False])
def test_lamb(start, settings, expected, on_device):
    model = line(start)
    optimizer = optim.LAMB(model.parameters(), lr=0.1, **{"weight_decay": 0.0, **settings})
    if on_device:
        train(model, optimizer=optimizer)(t(2, -7))
    else:
        optimizer.step(lambda: model(t(2, -7)).backward())
    close(model.w, expected)


def test_a_subclass_runs_as_its_base(caplog):
    class Idle(torch.optim.SGD):
        def step(self):
            raise NotImplementedError

    close(moves(lambda p: Idle(p, lr=1.0), [3]), [-3])
    assert "Idle" in caplog.text


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda p: torch.optim.Adagrad(p), AssertionError),
        (lambda p: torch.optim.Adam(p, amsgrad=True), ValueError),
        (lambda p: torch.optim.SGD([{"params": p, "lr": torch.tensor(0.1)}], lr=0.1), AssertionError),
        (lambda p: torch.optim.Adam([{"params": p, "betas": [0.9, 0.99]}]), AssertionError),
        (lambda p: optim.Adam(p, accum_type=torch.double), AssertionError),
        (lambda p: optim.SGD(p, 0.1, loss_scaling=0.0), poptorch.Error),
        (lambda p: optim.Adam([{"params": p, "lr": 0.0}]), poptorch.Error),
        (lambda p: optim.SGD([{"params": p, "lr": -1.0}], 0.1), poptorch.Error),
        (lambda p: optim.SGD([*p, nn.Parameter(t(0))], 0.1), KeyError),
    ],
)
def test_refused_optimizers(make, error):
    with pytest.raises(error):
        moves(make, [1])


def test_groups_only_override_the_defaults():
    members = {name: nn.Parameter(t(1)) for name in ("left_out", "unused")}
    model = Step(lambda m, x: total((m.w + m.left_out) * x), **members)
    groups = [{"params": [model.w], "lr": 2.0, "weight_decay": 0.0}, {"params": [model.unused]}]
    optimizer = optim.SGD(groups, lr=1.0, weight_decay=0.5)
    train(model, optimizer=optimizer)(t(3))
    assert [weight.item() for weight in model.parameters()] == [-5, -2.5, 1]
    assert "scaledLearningRate0___default___FLOAT" in optimizer.state_dict()["ipu_param"]


def started(make):
    model = line()
    optimizer = make(model.parameters())
    executor = train(model, optimizer=optimizer)
    executor(t(1))
    return model, optimizer, executor


@pytest.mark.parametrize("detached", [False, True])
def test_a_new_rate_counts_from_set_optimizer(detached):
    model, optimizer, executor = started(lambda p: torch.optim.SGD(p, lr=1.0))
    optimizer.param_groups[0]["lr"] = 10.0
    executor(t(1))
    if detached:
        executor.detachFromDevice()
    executor.setOptimizer(optimizer)
    executor(t(1))
    assert model.w.item() == -12


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda p: optim.Adam(p), {"lr": 0.5}),
        (lambda p: optim.SGD(p, 0.1), {"momentum": 0.5}),
        (lambda p: torch.optim.Adam(p), {"betas": (0.5, 0.999)}),
        (lambda p: torch.optim.SGD(p, 0.1), {"weight_decay": 0.5}),
        (lambda p: torch.optim.SGD(p, 0.1, weight_decay=0.5), {"weight_decay": 0.0}),
    ],
)
def test_constants_cannot_change(make, change):
    _, optimizer, executor = started(make)
    before = dict(optimizer.param_groups[0])
    optimizer.param_groups[0].update(change)
    with pytest.raises(poptorch.Error, match="valid replacement"):
        executor.setOptimizer(optimizer)
    optimizer.param_groups[0].update(before)
    executor.setOptimizer(optimizer)


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda p: optim.AdamW(p), poptorch.Error),
        (lambda p: optim.Adam(p, max_grad_norm=1.0), poptorch.Error),
        (lambda p: optim.Adam(p, accum_type=torch.half), ValueError),
    ],
)
def test_the_kind_of_optimizer_cannot_change(make, error):
    model, optimizer, executor = started(optim.Adam)
    with pytest.raises(error):
        executor.setOptimizer(make(model.parameters()))
    executor.setOptimizer(optimizer)


def test_attributes_can_be_marked_before_wrapping():
    def make(parameters):
        optimizer = optim.SGD(parameters, lr=1.0, dampening=0.0)
        optimizer.variable_attrs.markAsVariable("momentum")
        optimizer.variable_attrs.markAsConstant("dampening")
        return optimizer

    model, optimizer, executor = started(make)
    assert [optimizer.variable_attrs.isConstant(name) for name in ("lr", "momentum", "dampening")] == [0, 0, 1]
    optimizer.param_groups[0]["momentum"] = 0.5
    executor.setOptimizer(optimizer)
    executor(t(1))
    assert model.w.item() == -2.5
    with pytest.raises(AssertionError, match="Unknown attribute"):
        optimizer.variable_attrs.markAsVariable("typo")


def test_late_attributes_are_ignored_with_one_warning(caplog):
    _, optimizer, executor = started(lambda p: optim.SGD(p, 1.0))
    optimizer.param_groups[0]["velocity_scaling"] = 4.0
    executor.setOptimizer(optimizer)
    executor.setOptimizer(optimizer)
    assert caplog.text.count("velocity_scaling") == 1


def test_inference_has_no_optimizer():
    model = line()
    with pytest.raises((poptorch.Error, AttributeError)):
        infer(model).setOptimizer(optim.Adam(model.parameters()))


def with_momentum(parameters, package=optim, lr=1.0):
    return package.SGD(parameters, lr=lr, momentum=0.5)


@pytest.mark.parametrize(("package", "expected"), [(optim, -2.5), (torch.optim, -2)])
@pytest.mark.parametrize(
    "push", [lambda executor: executor.detachFromDevice(), lambda executor: executor.load_state_dict({"w": t(-1)})]
)
def test_a_push_resets_a_plain_optimizer(package, expected, push):
    model, optimizer, executor = started(lambda p: with_momentum(p, package))
    push(executor)
    executor(t(1))
    assert model.w.item() == expected
    assert not optimizer.state_dict()["state"]


def test_a_new_optimizer_inherits_the_moments_and_the_old_one_keeps_its_own():
    model, old, executor = started(with_momentum)
    new = with_momentum(model.parameters(), lr=2.0)
    executor.setOptimizer(new)
    executor(t(1))
    assert model.w.item() == -4
    assert [each.state_dict()["ipu_state"]["Accl1___w"].item() for each in (old, new)] == [1, 1.5]


def test_an_optimizer_serves_one_running_executor():
    model, optimizer, executor = started(with_momentum)
    with pytest.raises(AssertionError):
        train(nn.Sequential(model), optimizer=optimizer)(t(1))
    executor.setOptimizer(optimizer)


def test_the_format_of_the_state():
    model = nn.Sequential(line())
    optimizer = optim.Adam(model.parameters(), lr=0.5, betas=(0.5, 0.75), loss_scaling=2.0)
    executor = train(model, optimizer=optimizer)
    assert (optimizer.state_dict()["ipu_state"], optimizer.has_state()) == (None, False)
    executor(t(4))
    executor.destroy()
    state = optimizer.state_dict()
    assert set(state) == {"ipu_state", "ipu_param", "state", "param_groups"}
    numbers = {name: value.item() for part in ("ipu_state", "ipu_param") for name, value in state[part].items()}
    assert numbers == {
        "Accl1___0.w": 2,
        "Accl2___0.w": 4,
        "Step___0.w": 1,
        "learningRate___specific___0.w": 0.5,
        "adamBeta1___specific___0.w": 0.5,
        "adamBeta2___specific___0.w": 0.75,
        "adamGradientScaling___specific___0.w": 0.5,
        "lossScaling_FLOAT": 2,
    }
    assert pickle.loads(pickle.dumps(optimizer)).state_dict()["ipu_state"]["Step___0.w"] == 1


@pytest.mark.parametrize(
    ("settings", "name", "value"),
    [
        ({}, "scaledLearningRate0", 0.125),
        ({"weight_decay": 0.5}, "weightDecayScaleFactor0", 0.75),
        ({"momentum": 0.5}, "scaledLearningRate2", 0.125),
        ({"momentum": 0.5, "nesterov": True}, "sgdMomentum", 0.5),
        ({"momentum": 0.5, "use_combined_accum": True, "velocity_scaling": 2.0}, "scaledLearningRate1", 0.25),
    ],
)
def test_sgd_folds_its_settings(settings, name, value):
    _, optimizer, _ = started(lambda p: optim.SGD(p, lr=0.5, loss_scaling=4.0, **settings))
    assert optimizer.state_dict()["ipu_param"][f"{name}___specific___w"] == value


@pytest.mark.parametrize("kind", [with_momentum, optim.Adam, optim.AdamW, optim.RMSprop, optim.LAMB])
def test_a_resumed_run_equals_an_unbroken_one(kind):
    x, model = torch.randn(4, 3), Step(squared_error, torch.randn(3))
    optimizer = kind(model.parameters(), lr=0.1)
    executor = train(model, options(2), optimizer)
    executor(x[:2].view(-1))
    resumed = Step(squared_error, model.w.detach())
    resumed_optimizer = kind(resumed.parameters(), lr=0.1)
    resumed_optimizer.load_state_dict(optimizer.state_dict())
    executor(x[2:].view(-1))
    train(resumed, options(2), resumed_optimizer)(x[2:].view(-1))
    assert torch.equal(resumed.w, model.w)


def test_loading_a_state_changes_the_moments_but_not_the_rate():
    model, optimizer, executor = started(with_momentum)
    state = optimizer.state_dict()
    state["ipu_state"]["Accl1___w"] = t(10)
    state["ipu_param"]["scaledLearningRate2___specific___w"] = torch.tensor(100.0)
    state["param_groups"][0]["lr"] = 100.0
    optimizer.load_state_dict(state)
    executor(t(1))
    assert model.w.item() == -7
    assert optimizer.state_dict()["ipu_param"]["scaledLearningRate2___specific___w"] == 100


def test_a_state_under_other_names_is_skipped():
    state = started(with_momentum)[1].state_dict()
    model = nn.Sequential(line())
    optimizer = with_momentum(model.parameters())
    optimizer.load_state_dict(state)
    train(model, optimizer=optimizer)(t(1))
    assert model[0].w.item() == -1


def test_a_state_from_torch_is_refused():
    weights = [nn.Parameter(t(0))]
    with pytest.raises(RuntimeError, match="Only IPU optimizer states"):
        optim.Adam(weights).load_state_dict(torch.optim.Adam(weights).state_dict())
    with pytest.raises(RuntimeError, match="empty"):
        optim.Adam(weights).set_state_dict({})


def test_writing_the_state_sends_the_last_copied_weights_along():
    model = Step(lambda m, x: (m.seen.add_(x).clone(), total(m.w * x)), seen=t(0))
    optimizer = with_momentum(model.parameters())
    executor = train(model, options(replicas=2).broadcastBuffers(False), optimizer)
    assert executor(t(1, 10))[0].tolist() == [1, 10]
    optimizer.load_state_dict(optimizer.state_dict())
    assert executor(t(1, 10))[0].tolist() == [2, 11]
