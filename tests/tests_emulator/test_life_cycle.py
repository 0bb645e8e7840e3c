import copy
import gc
import io
import pickle

import poptorch
import pytest
import torch
from poptorch import ConnectionType
from torch import nn

from tests_emulator.helpers import Step, close, executors, infer, line, options, t, total, train


def trained_once(model=None, opts=None):
    """The device's weight is then -1, and the host's still 0."""
    model = model or line()
    executor = train(model, opts)
    executor(t(1))
    return model, executor


def through_torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_hardware_comes_in_groups_and_hides_behind_the_ipu_model(monkeypatch):
    assert poptorch.ipuHardwareIsAvailable()
    assert not poptorch.ipuHardwareIsAvailable(3)
    assert poptorch.ipuHardwareVersion() in (1, 2, 21, -1)
    monkeypatch.setenv("POPTORCH_IPU_MODEL", "1")
    assert not poptorch.ipuHardwareIsAvailable()
    with pytest.raises(AssertionError):
        poptorch.ipuHardwareVersion()
    assert infer(torch.neg)(t(1)) == -1
    monkeypatch.setenv("POPTORCH_IPU_MODEL", "true")
    with pytest.raises(poptorch.Error):
        poptorch.ipuHardwareIsAvailable()


def test_the_ipu_model_runs_in_one_process_only():
    opts = options().useIpuModel(True)
    opts.Distributed.configureProcessId(0, 2)
    with pytest.raises(poptorch.Error):
        infer(torch.neg, opts)(t(1))


def test_errors_are_no_runtime_errors():
    error = poptorch.createPoptorchError("cause")
    assert isinstance(error, poptorch.Error)
    assert not isinstance(error, RuntimeError)
    assert (error.message, error.type) == ("cause", "poptorch_py_error")
    assert issubclass(poptorch.RecoverableError, poptorch.Error)
    assert issubclass(poptorch.UnrecoverableError, poptorch.Error)


def test_training_wraps_the_model_until_it_is_destroyed():
    model = Step(lambda m, x: total(m.w * x + m.offset), offset=t(0))
    classes = lambda: (type(model), type(model.w), type(model.offset))
    infer(model)
    assert classes() == (Step, nn.Parameter, torch.Tensor)
    executor = train(model)
    executor.destroy()  # it was never compiled
    assert [each.__name__ for each in classes()] == ["PoptorchStep", "PoptorchParameter", "PoptorchBuffer"]
    with pytest.raises(RuntimeError, match="already been wrapped"):
        train(model)
    executor(t(1))
    assert {type(each) for each in model.state_dict().values()} == {torch.Tensor}
    model.destroy()
    assert classes() == (Step, nn.Parameter, torch.Tensor)
    assert not executor.isCompiled()
    assert train(executor)(t(1)) == 0


def test_a_destroyed_training_executor_is_good_for_one_more_life():
    _, executor = trained_once()
    executor.destroy()
    assert executor(t(1)) == -1
    with pytest.raises(poptorch.Error, match="never wrapped"):
        executor.destroy()


def test_any_later_compile_wraps_a_destroyed_trainers_tensors_again():
    model, executor = trained_once(Step(with_offset, offset=t(0)))
    executor.destroy()
    infer(model)(t(1))
    assert type(model.offset).__name__ == "PoptorchBuffer"
    with pytest.raises(poptorch.Error, match="buffers"):
        train(model)


def test_a_shallow_copy_stays_tied_to_the_trainer():
    model, _ = trained_once()
    assert type(copy.copy(model)) is type(model)


def test_wrong_arguments_are_refused_when_wrapping():
    with pytest.raises(poptorch.Error, match="Invalid type"):
        poptorch.inferenceModel(line(), "options")
    model = line()
    model.register_buffer("odd", nn.Parameter(t(0)))
    with pytest.raises(poptorch.Error, match="buffers"):
        train(model)


def test_the_default_optimizer_is_sgd_at_one_hundredth():
    model = line()
    executors.append(poptorch.trainingModel(model))
    executors[-1](t(1))
    close(model.w, [-0.01])


def test_the_executor_works_on_a_frozen_copy_of_the_options_and_shows_the_model():
    model, opts = line(), options()
    executor = infer(model, opts)
    assert executor.options is not opts
    assert (opts.defaultOutputMode(), executor.options.output_mode) == (True, poptorch.OutputMode.All)
    assert (executor.step, executor.w.shape, repr(executor)) == (model.step, (1,), "Step()")
    for frozen in (opts, executor.options):
        with pytest.raises(AttributeError, match="frozen"):
            frozen.deviceIterations(2)


def with_offset(model, x):
    return total(model.w * x + model.offset)


@pytest.mark.parametrize(
    "touch",
    [
        lambda model, weight, buffer, executor: weight.shape,
        lambda model, weight, buffer, executor: weight.device,
        lambda model, weight, buffer, executor: torch.equal(weight, t(0)),
        lambda model, weight, buffer, executor: buffer.dtype,
        lambda model, weight, buffer, executor: torch.add(buffer, 1),
        lambda model, weight, buffer, executor: model.w,
        lambda model, weight, buffer, executor: list(model.parameters()),
        lambda model, weight, buffer, executor: model.state_dict(),
        lambda model, weight, buffer, executor: model(t(1)),
        lambda model, weight, buffer, executor: pickle.dumps(model),
        lambda model, weight, buffer, executor: model.copyWeightsToHostIfNeeded(),
        lambda model, weight, buffer, executor: executor.copyWeightsToHost(),
        lambda model, weight, buffer, executor: executor.detachFromDevice(),
        lambda model, weight, buffer, executor: executor.destroy(),
    ],
)
def test_any_touch_brings_the_weights_back(touch):
    model = Step(with_offset, (0.0,), offset=t(0))
    memory, weight, buffer = model.w.data, model.w, model.offset
    _, executor = trained_once(model)
    assert memory == 0
    touch(model, weight, buffer, executor)
    assert memory == -1
    assert not executor.copyWeightsToHostIfNeeded()


@pytest.mark.parametrize("duplicate", [lambda model: pickle.loads(pickle.dumps(model)), through_torch_save])
def test_a_pickled_model_is_plain_and_current(duplicate):
    twin = duplicate(trained_once()[0])
    assert (type(twin), type(twin.w), twin.w.item()) == (Step, nn.Parameter, -1)


def test_a_deep_copy_has_its_own_current_weights():
    model, executor = trained_once()
    twin = copy.deepcopy(model)
    executor(t(1))
    assert (twin.w.item(), model.w.item()) == (-1, -2)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda model, executor: model.w.data.fill_(5), -2),
        (lambda model, executor: model.load_state_dict({"w": t(5)}), -2),
        (lambda model, executor: executor.load_state_dict({"w": t(5)}), 4),
        (lambda model, executor: (model.w.data.fill_(5), executor.copyWeightsToDevice()), 4),
        (lambda model, executor: (executor.detachFromDevice(), executor.load_state_dict({"w": t(5)})), 4),
        (lambda model, executor: (executor.detachFromDevice(), model.w.data.fill_(5), executor.attachToDevice()), 4),
        (lambda model, executor: executor.copyWeightsToDevice(), -1),  # the first update is overwritten
    ],
)
def test_host_edits_count_only_when_pushed(edit, expected):
    model, executor = trained_once()
    edit(model, executor)
    executor(t(1))
    assert model.w.item() == expected


def test_a_collected_executor_takes_its_progress_with_it():
    model = trained_once()[0]
    executors.clear()
    gc.collect()
    assert model.w.item() == 0
    model.destroy()


@pytest.mark.emulator  # PopTorch hands PopART a bare pointer, and misreads it
def test_a_reshaped_weight_cannot_be_copied():
    model = line()
    executor = infer(model)
    executor(t(1))
    model.w = nn.Parameter(t(1, 2))
    with pytest.raises(poptorch.Error):
        executor.copyWeightsToDevice()


def test_inference_follows_only_a_trainer_that_was_wrapped_before_it():
    model = line()
    earlier = infer(model)
    trainer = train(model)
    later, other_root = infer(model), infer(nn.Sequential(model))
    trainer(t(1))
    assert [each(t(1)).item() for each in (earlier, later, other_root)] == [-1, -1, -1]
    trainer(t(1))
    assert [each(t(1)).item() for each in (earlier, later, other_root)] == [-1, -2, -1]
    other_root.detachFromDevice()
    assert other_root(t(1)) == -2


def test_buffers_that_inference_changes_are_lost_on_detach():
    executor = infer(Step(lambda m, x: m.seen.add_(x).clone(), seen=t(0)))
    assert [executor(t(1)).item() for _ in range(2)] == [1, 2]
    executor.detachFromDevice()
    assert executor(t(1)) == 1


def test_named_buffers_can_be_pushed_alone():
    model = Step(with_offset, offset=t(0))
    executor = infer(model, options().updatableNamedBuffers(["offset"]))
    executor(t(1))
    model.offset.fill_(10)
    model.w.data.fill_(100)
    executor.copyNamedBuffersToDevice()
    assert executor(t(1)) == 11
    with pytest.raises(poptorch.Error, match="updatable"):
        trained_once()[1].copyNamedBuffersToDevice()


def test_attaching_and_detaching_must_alternate():
    executor = infer(line())
    for method in ("attachToDevice", "detachFromDevice", "copyWeightsToHost", "copyWeightsToDevice"):
        with pytest.raises(poptorch.Error, match="not been compiled"):
            getattr(executor, method)()
    executor.compile(t(1))
    executor.compile(t(1, 2))  # ignored
    with pytest.raises(poptorch.Error, match="already attached"):
        executor.attachToDevice()
    executor.detachFromDevice()
    assert (executor.isCompiled(), executor.isAttachedToDevice()) == (True, False)
    with pytest.raises(poptorch.Error, match="not attached"):
        executor.detachFromDevice()
    executor(t(1))
    assert executor.isAttachedToDevice()


@pytest.mark.parametrize("connection", list(ConnectionType))
def test_compiling_attaches_unless_offline(connection):
    executor = infer(line(), options().connectionType(connection))
    executor.compile(t(1))
    assert executor.isAttachedToDevice() == (connection != ConnectionType.Never)


def test_compile_hooks_surround_each_trace():
    events = []
    before = poptorch.registerPreCompileHook(lambda: events.append("pre"))
    with before, poptorch.registerPostCompileHook(lambda: events.append("post")):
        executor = infer(lambda x: events.append("trace") or -x)
        executor(t(1))
        executor(t(1))
    infer(torch.neg)(t(1))
    assert events == ["pre", "trace", "post"]
    with pytest.raises(RuntimeError, match="callable"):
        poptorch.registerPreCompileHook(1)


def noise(seed=None):
    return infer(lambda x: x + torch.rand(8), options() if seed is None else options().randomSeed(seed))


def test_only_the_options_seed_the_device():
    def draw(seed):
        executor = noise(seed)
        torch.manual_seed(1)
        return executor(t(0)).tolist()

    assert draw(5) == draw(5) != draw(6)
    assert draw(None) != draw(None)


def test_the_random_state_can_be_rewound_and_is_not_the_hosts():
    executor, host = noise(), torch.get_rng_state()
    first, state = executor(t(0)).tolist(), executor.rng_state
    second = executor(t(0)).tolist()
    executor.rng_state = state
    executor.detachFromDevice()
    assert executor(t(0)).tolist() == second != first
    assert torch.equal(torch.get_rng_state(), host)


def test_a_program_without_random_numbers_reports_the_seed_zero_once_it_has_run():
    plain, noisy = infer(lambda x: x + 1, options().randomSeed(5)), noise(5)
    plain.compile(t(0))
    assert plain.rng_state[0] == 5
    for executor in (plain, noisy):
        executor(t(0))
    assert plain.rng_state[0] == 0 != noisy.rng_state[0]


def test_a_random_state_fits_one_number_of_replicas_and_a_seed_fits_all():
    one, two = noise(), infer(lambda x: x + torch.rand(8), options(replicas=2))
    one(t(0))
    two(t(0, 0))
    for executor, other in ((one, two), (two, one)):
        with pytest.raises(poptorch.Error, match="rngState of size"):
            executor.rng_state = other.rng_state
        executor.rng_state = [5]
        executor(t(0, 0) if executor is two else t(0))
    one.rng_state = [5]
    assert one(t(0)).tolist() == noise(5)(t(0)).tolist()


def test_a_wrong_random_state_set_while_detached_fails_the_next_attach():
    executor = noise()
    executor(t(0))
    executor.detachFromDevice()
    executor.rng_state = [*executor.rng_state, 0]
    with pytest.raises(poptorch.Error, match="rngState of size"):
        executor.attachToDevice()


def test_anchors_return_weights_and_gradients():
    opts = options(2, mode=poptorch.OutputMode.All)
    opts.anchorTensor("before", "w")
    opts.anchorTensor("gradient", "Gradient___w", poptorch.OutputMode.Sum)
    opts.anchorTensor("after", "UpdatedVar___w")
    executor = train(line(), opts)
    assert executor(t(1, 10)).tolist() == [0, -10]
    assert {"w", "Gradient___w"} <= set(executor.getTensorNames())
    anchored = [executor.getAnchoredTensor(name).tolist() for name in ("before", "gradient", "after")]
    assert anchored == [[0, -1], [11], [-1, -11]]


def test_printing_shows_the_blocks(capsys):
    poptorch.print(nn.Sequential(poptorch.BeginBlock(nn.ReLU(), "last", 1)))
    assert "(0): BeginBlock(user_id=last, ipu_id=1) ReLU()" in capsys.readouterr().out
