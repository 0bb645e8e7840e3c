"""Wherever a fit is cut short, all that it leaves belongs to one update, equals the CPU's, and no IPU is held."""

import copy
import gc
import linecache
import os
import random
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import poptorch
import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning._ipu.base import interrupts
from pytorch_lightning.callbacks import OnExceptionCheckpoint
from pytorch_lightning.strategies import IPUStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

from tests_pytorch.helpers.ipu import Hooks, Regressor, adam, cpu_trainer, ipu_trainer, loader, small_heap

pytestmark = [pytest.mark.emulator, pytest.mark.filterwarnings("ignore")]

OURS = ["device/device", "device/randomness", "device/views", "device/watching", "device/weights", "update/watch"]
HAND_OVERS = {
    **{f"_ipu/{name}.py": None for name in OURS},
    "_ipu/update/state.py": {"to_host", "to_device"},
    "_ipu/trainer/run.py": {"step", "close"},
    "_ipu/trainer/training_loop.py": {"optimize", "_optimize", "on_device", "call_device"},
    "_ipu/trainer/counting.py": None,
    "_ipu/schedule/native_packing.py": {"flush", "_train"},
    "_ipu/device/cache.py": {"_compile", "_retire_for"},
    "strategies/ipu.py": {"teardown", "close_run", "_forget_run", "optimizer_state"},
}
# Only a signal can stop PopTorch's own Python, or the code that holds signals.
SIGNAL_PATHS = {
    "poptorch_emulator/executor.py": {"__call__", "copyWeightsToHost", "_read_optimizer_state", "detachFromDevice"},
    "_ipu/trainer/training_loop.py": None,
    "_ipu/trainer/counting.py": None,
    "_ipu/base/modes.py": {"_without_modes"},
    "_ipu/base/watches.py": {"__enter__", "__exit__", "leave"},
    "_ipu/base/interrupts.py": {"begin", "end", "held", "signals_held", "finish"},
}


class Model(Regressor):
    """It needs every hand-over: weights and optimizer state in both directions, two stages, and a recompile."""

    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.net = nn.Sequential(nn.Linear(4, 2, bias=False), nn.BatchNorm1d(2))
        self.views = [self.net[0].weight.data]

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (2 if self.current_epoch else 1)

    def validation_step(self, batch, batch_idx):
        pass

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 2:
            self.views[0].mul_(0.5)
        if self.global_step == 3:
            state = self.trainer.optimizers[0].state[self.net[0].weight]
            state["exp_avg" if "exp_avg" in state else "square_avg"].mul_(2)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedulers = [{"scheduler": ExponentialLR(optimizer, 0.9), "interval": each} for each in ("step", "epoch")]
        return [optimizer], schedulers


def essentials(weights, optimizer, schedulers):
    rates = [group["lr"] for group in optimizer["param_groups"]]
    state = {key: {**each, "step": float(each["step"])} for key, each in optimizer["state"].items()}
    # As on the CPU, a batch norm has counted a batch whose update was cut short.
    weights = {name: each for name, each in weights.items() if each.is_floating_point()}
    return copy.deepcopy((weights, state, rates, [each["last_epoch"] for each in schedulers]))


def in_memory(trainer):
    schedulers = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
    return essentials(trainer.lightning_module.state_dict(), trainer.optimizers[0].state_dict(), schedulers)


def in_file(path):
    saved = torch.load(path)
    return saved["global_step"], essentials(saved["state_dict"], *saved["optimizer_states"], saved["lr_schedulers"])


def state_of_the_process():
    return torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack(), sys.gettrace(), gc.isenabled()


class Fits:
    """Runs one fit again and again, and compares what each leaves with the CPU's after as many updates."""

    def __init__(self, optimizer, samples, epochs):
        self._optimizer, self._samples, self._epochs = optimizer, samples, epochs
        self._expected = {}
        self._probe = poptorch.inferenceModel(nn.Tanh())
        self._probe.compile(torch.ones(1))
        self._probe.detachFromDevice()

        def note(module, *_):
            self._expected.setdefault(module.global_step, []).append(in_memory(module.trainer))

        class Noting(Model):
            on_train_start = on_train_batch_end = note

            def on_train_batch_start(self, *args):
                super().on_train_batch_start(*args)
                note(self)  # an interrupt may come before the model's own edit, or after it

        self._fit(cpu_trainer(max_epochs=epochs), Noting(optimizer))

    def _fit(self, trainer, model):
        trainer.fit(model, loader(self._samples), loader(4))

    def run(self, disturbance, after=0):
        """Enters ``disturbance()`` after that many updates. Returns their total, and whether the fit was cut short."""
        model, stack = Model(self._optimizer), ExitStack()

        def disturb(module, *_):
            if module.global_step == after:
                stack.enter_context(disturbance())

        callbacks = [OnExceptionCheckpoint(".", "rescued"), Hooks(on_fit_start=disturb, on_train_batch_end=disturb)]
        trainer = ipu_trainer(callbacks=callbacks, max_epochs=self._epochs, enable_checkpointing=True)
        trainer.callbacks = callbacks  # without the `ModelCheckpoint` that comes with them
        with suppress(FileNotFoundError):
            os.remove("rescued.ckpt")
        on_terminate, kept, before = signal.getsignal(signal.SIGTERM), [], state_of_the_process()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with stack:
                self._fit(trainer, model)
        except (Injected, KeyboardInterrupt, SystemExit) as error:
            kept.append(error)  # as a notebook does, along with all that its frames refer to
        assert signal.getsignal(signal.SIGINT) in (signal.default_int_handler, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, on_terminate)
        assert state_of_the_process() == before

        self._probe.attachToDevice()  # takes the machine's one IPU
        self._probe.detachFromDevice()
        assert {type(each) for each in (*model.parameters(), *model.buffers())} == {nn.Parameter, torch.Tensor}
        self._compare(trainer.global_step, in_memory(trainer))
        assert torch.equal(model.views[0], model.net[0].weight)
        trainer.save_checkpoint("afterwards.ckpt")
        for path in ["afterwards.ckpt", *["rescued.ckpt"] * trainer.interrupted]:
            updates, state = in_file(path)
            assert updates == trainer.global_step
            self._compare(updates, state)
        return trainer.global_step, trainer.interrupted

    def _compare(self, updates, state):
        compare = partial(torch.testing.assert_close, state, atol=2e-5, rtol=1e-4)
        with suppress(AssertionError):
            return compare(self._expected[updates][-1])
        return compare(self._expected[updates][0])


class Injected(BaseException):
    """After an `Exception`, a compile may be tried again in another way, and the fit go on."""


@pytest.fixture(autouse=True)
def _one_ipu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("POPTORCH_EMULATOR_IPUS", "1")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with small_heap():
        yield
    signal.signal(signal.SIGINT, before)


@contextmanager
def at_each_line(paths, visit):
    """Calls ``visit`` with each line's place, and the number of times that it has come before."""
    counts, files, entries = {}, {}, {}

    def on_line(frame, event, _):
        if event == "line":
            place = files[frame.f_code.co_filename], frame.f_lineno
            # The line of a `with` comes again just before `__exit__`, where nothing but this test could raise.
            is_with = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")
            if not is_with or entries.setdefault(place, frame.f_lasti) == frame.f_lasti:
                counts[place] = counts.get(place, -1) + 1
                visit(place, counts[place])
        return on_line

    def on_call(frame, *_):
        code = frame.f_code
        if code.co_filename not in files:
            files[code.co_filename] = next((path for path in paths if code.co_filename.endswith(path)), None)
        path = files[code.co_filename]
        is_followed = path and not code.co_name.startswith("<") and (paths[path] is None or code.co_name in paths[path])
        return on_line if is_followed else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)


def fail():
    raise Injected


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("paths", "interrupt"), [(HAND_OVERS, fail), (SIGNAL_PATHS, press_ctrl_c)], ids=["error", "ctrl-c"]
)
def test_an_interrupt_at_any_line_of_a_hand_over_loses_nothing(paths, interrupt, pytestconfig):
    fits, passes = Fits(lambda parameters: torch.optim.RMSprop(parameters, momentum=0.5), samples=8, epochs=2), {}
    assert fits.run(lambda: at_each_line(paths, lambda place, count: passes.update({place: count + 1}))) == (4, False)
    assert {path for path, _ in passes} == set(paths)

    choices, moments, statuses, parent = random.Random(0), set(), {}, os.getpid()
    for place, total in passes.items():  # of the later passes, when there is training to lose
        counts = range(total // 2, total)
        moments |= {(place, count) for count in choices.sample(counts, min(len(counts), pytestconfig.option.passes))}

    def interrupt_a_copy(*moment):
        """A forked copy of this process saves running the fit up to each moment."""
        if os.getpid() == parent and moment in moments:
            child = os.fork()
            if child:
                statuses[moment] = os.waitpid(child, 0)[1]
            else:
                interrupt()

    status = 1
    try:
        outcome = fits.run(lambda: at_each_line(paths, interrupt_a_copy))
        assert os.getpid() == parent or outcome[1], "the interrupt was swallowed"
        status = 0
    finally:
        if os.getpid() != parent:
            os.write(2, traceback.format_exc().encode() * status)
            os._exit(status)
    print(len(statuses), "interrupts at", len(passes), "lines")
    assert [moment for moment, status in statuses.items() if status] == []
    assert len(statuses) > 0.9 * len(moments)  # the garbage collector varies a few counts


@contextmanager
def signal_after(seconds):
    """From another process, so that it may come at any instruction."""
    command = 'read _; sleep "$0"; kill -INT "$1"; read _'
    with subprocess.Popen(["sh", "-c", command, f"{seconds:.5f}", str(os.getpid())], stdin=subprocess.PIPE) as sender:
        os.write(sender.stdin.fileno(), b"\n")
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            sender.kill()


@pytest.mark.parametrize("optimizer", [adam, torch.optim.NAdam], ids=["native", "whole step"])
def test_signals_at_random_moments_lose_nothing(optimizer, pytestconfig):
    fits, moments, stops = Fits(optimizer, samples=24, epochs=3), random.Random(0), []
    while len(stops) < pytestconfig.option.signals:
        updates, was_interrupted = fits.run(partial(signal_after, moments.uniform(0, 0.02)), moments.randrange(19))
        stops += [updates] * was_interrupted
    print("updates at each signal:", sorted(stops))


def test_a_failed_read_of_the_device_still_frees_it(monkeypatch):
    def break_device(*_):
        monkeypatch.setattr(poptorch.PoplarExecutor, "copyWeightsToHost", lambda self: fail())
        monkeypatch.setattr(poptorch.PoplarExecutor, "copyWeightsToHostIfNeeded", lambda self: False)

    model = Regressor()
    with pytest.raises(Injected):
        ipu_trainer(callbacks=Hooks(on_train_batch_end=break_device)).fit(model, loader())
    assert {type(each) for each in model.parameters()} == {nn.Parameter}
    poptorch.inferenceModel(nn.Tanh())(torch.ones(1))


def test_no_checkpoint_is_saved_of_weights_that_a_dead_device_has_kept(monkeypatch):
    def use_or_kill(module, outputs, batch, batch_idx):
        if batch_idx == 1:
            module.good = copy.deepcopy(module.state_dict())
            monkeypatch.setattr(poptorch.PoplarExecutor, "copyWeightsToHostIfNeeded", lambda self: False)
        for name in ("__call__", "copyWeightsToHost") if batch_idx == 4 else ():
            monkeypatch.setattr(poptorch.PoplarExecutor, name, lambda *_: fail())

    model, callbacks = Regressor(), [Hooks(on_train_batch_end=use_or_kill), OnExceptionCheckpoint(".", "rescued")]
    trainer = ipu_trainer(callbacks=callbacks, enable_checkpointing=True)
    refusal = "No checkpoint is saved for step 5.*holds the weights of step 2"
    with pytest.raises(MisconfigurationException, match=refusal):
        trainer.fit(model, loader())
    with pytest.raises(MisconfigurationException, match=refusal):
        trainer.save_checkpoint("afterwards.ckpt")
    assert not list(Path().rglob("*.ckpt"))
    torch.testing.assert_close(model.state_dict(), model.good)


def test_a_callback_that_fails_on_an_exception_leaves_no_ipu_held_and_no_patch():
    def full_disk(*_):
        raise OSError("No space left on device")

    expected, model = Regressor(), Regressor()
    cpu_trainer(max_steps=3).fit(expected, loader())
    hooks = Hooks(on_train_batch_start=lambda module, batch, index: index == 3 and fail(), on_exception=full_disk)
    before = dict(vars(nn.Parameter)), nn.Module.zero_grad
    with pytest.raises(OSError, match="No space"):
        ipu_trainer(callbacks=hooks).fit(model, loader())
    assert (dict(vars(nn.Parameter)), nn.Module.zero_grad) == before
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    poptorch.inferenceModel(nn.Tanh())(torch.ones(1))


def test_the_error_of_a_dead_worker_waits_for_the_update(monkeypatch):
    def call_while_a_worker_dies(executor, *inputs):
        outputs = call(executor, *inputs)
        if model.global_step == 2:
            signal.raise_signal(signal.SIGCHLD)
        return outputs

    expected, model, call, trainer = Regressor(adam), Regressor(adam), poptorch.PoplarExecutor.__call__, ipu_trainer()
    cpu_trainer(max_steps=3).fit(expected, loader())
    monkeypatch.setattr(poptorch.PoplarExecutor, "__call__", call_while_a_worker_dies)
    before = signal.signal(signal.SIGCHLD, lambda *_: fail())
    try:
        with pytest.raises(Injected):
            trainer.fit(model, loader())
    finally:
        signal.signal(signal.SIGCHLD, before)
    assert trainer.global_step == 3
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("whole_step", [False, True], ids=["native", "whole step"])
def test_a_handler_that_saves_a_checkpoint_sees_a_whole_update(whole_step, accumulation):
    class Requeue(Callback):
        def on_train_start(self, trainer, module):
            def signal_then_step(*args):
                signal.raise_signal(signal.SIGUSR1)
                return step(*args)

            signal.signal(signal.SIGUSR1, lambda *_: trainer.save_checkpoint(f"{trainer.global_step}.ckpt"))
            step, trainer.strategy.post_training_step = trainer.strategy.post_training_step, signal_then_step

    flags = {"accumulate_grad_batches": accumulation}
    trainer = ipu_trainer(callbacks=Requeue(), max_steps=2, strategy=IPUStrategy(whole_step=whole_step), **flags)
    trainer.fit(Regressor(), loader())
    for updates in (1, 2):
        expected = Regressor()
        cpu_trainer(max_steps=updates, **flags).fit(expected, loader())
        torch.testing.assert_close(dict(torch.load(f"{updates}.ckpt")["state_dict"]), dict(expected.state_dict()))


def test_a_repeated_ctrl_c_stops_a_compile_that_hangs(monkeypatch, capfd):
    def hang(*_):
        for press in range(3):
            os.write(2, f"press {press}\n".encode())
            press_ctrl_c()

    monkeypatch.setattr(poptorch.PoplarExecutor, "compile", hang)
    monkeypatch.setattr(interrupts, "_PATIENCE_SECONDS", -1)
    model, trainer = Regressor(), ipu_trainer()
    with suppress(SystemExit):
        trainer.fit(model, loader())
    output = capfd.readouterr().err
    assert trainer.interrupted
    assert ("Press Ctrl-C again" in output, "press 1" in output, "press 2" in output) == (True, True, False)
    torch.testing.assert_close(model.state_dict(), Regressor().state_dict())


def test_a_fit_runs_outside_the_main_thread():
    expected, actual = Regressor(), Regressor()
    cpu_trainer().fit(expected, loader())
    thread = threading.Thread(target=lambda: ipu_trainer().fit(actual, loader()))
    thread.start()
    thread.join()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_the_emulators_call_is_whole_under_a_signal_as_a_device_call_is():
    class Sum(nn.Linear):
        def forward(self, inputs):
            return poptorch.identity_loss(super().forward(inputs), "sum")

    model = Sum(1, 1)
    before = model.bias.item()
    executor = poptorch.trainingModel(
        model, poptorch.Options().deviceIterations(3), poptorch.optim.SGD(model.parameters(), 1)
    )
    executor.compile(torch.ones(3, 1))
    in_an_update = at_each_line({"device/optimizer.py": {"update"}}, lambda *_: press_ctrl_c())
    with pytest.raises(KeyboardInterrupt), in_an_update:
        executor(torch.ones(3, 1))
    executor.copyWeightsToHost()
    assert model.bias.item() == pytest.approx(before - 3)
    executor.destroy()
