import poptorch
import pytest
import torch
from torch import nn

from tests_emulator.helpers import Step, infer, line, options, t, total, train

OVERLAP = poptorch.OverlapMode.NoOverlap


def within(context):
    def function(x):
        with context:
            return x * 1

    return function


def in_multi_conv(x):
    """PopTorch refuses one without a convolution."""
    with multi_conv():
        return torch.conv1d(x[None, None], torch.ones(1, 1, 1, device=x.device)).reshape(2)


def multi_conv():
    made = poptorch.MultiConv().availableMemoryProportions([0.5]).partialsTypes(torch.half).enableConvDithering(True)
    return made.planType(poptorch.MultiConvPlanType.Serial).perConvReservedTiles(10).cycleBackOff(0.1)


@pytest.mark.parametrize(
    "hint",
    [
        poptorch.recomputationCheckpoint,
        lambda x: poptorch.recomputationCheckpoint(x, x)[1],
        lambda x: poptorch.recomputationCheckpoint([x, x])[0],
        lambda x: poptorch.set_available_memory(x, 0.5),
        lambda x: poptorch.serializedMatMul(
            x[None], torch.eye(2, device=x.device), poptorch.MatMulSerializationMode.OutputChannels, 2
        )[0],
        within(poptorch.NameScope("scope")),
        within(poptorch.Attribute(key={"name": "value"})),
        in_multi_conv,
    ],
)
def test_hints_change_no_value_and_no_gradient(hint):
    model = Step(lambda m, x: total(hint(m.w * x)), (1.0, 1.0))
    assert hint(t(2, 3)).tolist() == [2, 3]
    assert train(model)(t(2, 3)) == 5
    assert model.w.tolist() == [-1, -2]


def test_an_overlapped_output_keeps_its_value():
    assert infer(lambda x: poptorch.set_overlap_for_output(x * 2, OVERLAP))(t(2, 3)).tolist() == [4, 6]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: poptorch.nop(1), poptorch.Error),
        (lambda: poptorch.recomputationCheckpoint(1), ValueError),
        (lambda: poptorch.identity_loss(t(1), "max"), AssertionError),
        (lambda: poptorch.serializedMatMul(t(1), t(1), "none"), AssertionError),
        (lambda: poptorch.MultiConv().partialsTypes(torch.int), ValueError),
        (lambda: poptorch.for_loop(2, torch.neg, t(1)), ValueError),
        (lambda: poptorch.dynamic_slice(t(1), 0, torch.tensor([0]), 1.0, 1), poptorch.Error),
        (lambda: poptorch.dynamic_update(t(1), t(1).half(), 0, torch.tensor([0]), 1), poptorch.Error),
        (lambda: poptorch.BeginBlock(1), poptorch.Error),
        (lambda: poptorch.setLogLevel("LOUD"), (ValueError, KeyError)),
    ],
)
def test_wrong_arguments(call, error):
    with pytest.raises(error):
        call()


def test_identity_loss_is_differentiable_on_the_cpu():
    x = t(1, 3).requires_grad_()
    results = [poptorch.identity_loss(x, reduction) for reduction in ("sum", "mean", "none")]
    assert [result.tolist() for result in results] == [4, 2, [1, 3]]
    assert torch.autograd.grad(results[1], x)[0].tolist() == [0.5, 0.5]


def looped(x):
    return poptorch.for_loop(3, lambda a, b: (b, a + b), [x, x + 1])


def chosen(x):
    return poptorch.cond(x > 0, lambda a: a * 2, [x], lambda a: a - 1, [x])


def on_host(x):
    return [poptorch.CPU(torch.exp, "exp")(x)]


def test_a_loop_repeats_on_the_device_only():
    executor = infer(looped)
    executor(t(0))
    assert executor(t(1)) == [5, 8]
    assert looped(t(1)) == [2, 3]


def test_a_condition_is_decided_at_every_call():
    executor = infer(chosen)
    for x, expected in [(3, [6]), (-3, [-4])]:
        assert executor(t(x)) == chosen(t(x)) == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda x: poptorch.for_loop(2, lambda a: a.repeat(2), [x]),
        lambda x: poptorch.cond(x > 0, lambda a: a.repeat(2), [x], torch.neg, [x]),
    ],
)
def test_control_flow_keeps_its_shapes(function):
    with pytest.raises(poptorch.Error, match="shape"):
        infer(function)(t(1))


@pytest.mark.parametrize("function", [looped, chosen, on_host])
def test_control_flow_and_host_calls_do_not_train(function):
    with pytest.raises(poptorch.Error, match="inference"):
        train(Step(lambda m, x: total(function(m.w * x)[0])))(t(1))


def test_a_host_call_is_traced_with_zeros_and_runs_every_time():
    seen = []
    host = poptorch.CPU(lambda x: seen.append(x.item()) or x * len(seen), "count")
    executor = infer(lambda x: host(x + 1) + 1, options(2))
    assert executor(t(1, 2)).tolist() == [5, 10]
    assert seen == [0, 2, 3]
    assert host(t(1)) == 4


def test_a_host_call_in_a_loop():
    host = poptorch.CPU(nn.Softplus(threshold=0), "identity")
    assert infer(lambda x: poptorch.for_loop(3, lambda a: host(a) * 2, [x]))(t(1)) == [8]


def test_dynamic_slices_start_at_a_tensor():
    def function(x, start):
        return poptorch.dynamic_slice(x, 0, start, 3, 2), poptorch.dynamic_update(x, x[:2] * 0, 0, start, 2)

    executor, x = infer(function), t(1, 2, 3, 4, 5, 6)
    executor(x, torch.tensor([0]))
    for run in (executor, function):
        assert [result.tolist() for result in run(x, torch.tensor([2]))] == [[3, 5], [1, 2, 0, 0, 5, 6]]
    with pytest.raises(poptorch.Error, match="must be a factor"):
        infer(function)(x[:5], torch.tensor([0]))


@pytest.mark.parametrize("print_gradient", [True, False])
def test_a_tensor_is_printed_at_each_run_on_the_device(capfd, print_gradient):
    model = Step(lambda m, x: total(poptorch.ipu_print_tensor(m.w * 1, "weight", print_gradient) * x))
    model(t(1))
    train(model, options(2))(t(1, 7))
    printed = "".join(capfd.readouterr())
    assert (printed.count("weight:"), printed.count("weight_gradient")) == (2, 2 * print_gradient)
    assert model.w.item() == -7


def test_begin_block_marks_a_module_until_it_is_removed():
    model = nn.Sequential(line((2.0,)), line((3.0,)))
    assert poptorch.BeginBlock(model[1], ipu_id=1) is model[1]
    assert (list(model.state_dict()), model(t(1))) == (["0.w", "1.w"], 6)
    with pytest.raises(poptorch.Error, match="already been assigned"):
        poptorch.BeginBlock(model[1], ipu_id=2)
    with pytest.raises(poptorch.Error, match="deviceIterations"):
        infer(model)(t(1))
    poptorch.removeBlocks(model)
    assert infer(model)(t(1)) == 6


def test_begin_block_wraps_a_function_and_never_ends():
    second = poptorch.BeginBlock(torch.neg, ipu_id=1)
    assert isinstance(second, nn.Module)
    assert infer(lambda x: second(x * 2) + 1, options(2))(t(1, 2)).tolist() == [-1, -3]


@pytest.mark.parametrize("block", [within(poptorch.Block(ipu_id=0)), poptorch.BlockFunction(ipu_id=0)(torch.abs)])
def test_nothing_may_follow_a_closed_block(block):
    assert block(t(1)) + 1 == 2
    assert infer(block)(t(1)) == 1
    with pytest.raises(poptorch.Error, match="No active Block"):
        infer(lambda x: block(x) + 1)(t(1))
    assert infer(lambda x: (block(x), poptorch.Block.start(ipu_id=0))[0] + 1)(t(1)) == 2


def test_the_strategy_must_be_able_to_place_each_block():
    def function(x):
        poptorch.Block.useAutoId()
        return within(poptorch.Block())(x)

    with pytest.raises(AssertionError, match="no IPU was specified"):
        infer(function)(t(1))
    with pytest.raises(AssertionError, match="Unknown Block"):
        infer(function, options().setExecutionStrategy(poptorch.ShardedExecution("other")))(t(1))
    assert infer(function, options().setExecutionStrategy(poptorch.ShardedExecution("0")))(t(1)) == 1


@pytest.mark.parametrize(("key", "value"), [("enableOutlinin", True), ("enableOutlining", 1), ("dotChecks", None)])
def test_popart_settings_are_checked_when_compiling(key, value):
    opts = options()
    opts._Popart.set(key, value)
    with pytest.raises(poptorch.Error, match="Unknown"):
        infer(torch.neg, opts)(t(1))
