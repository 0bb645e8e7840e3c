"""The emulated machine: its switch, its IPUs, and what it leaves behind."""

import gc
import logging
import multiprocessing
import os
import subprocess
import sys
import threading
import weakref
from types import ModuleType

import poptorch
import pytest
import torch
import torch.distributed as dist
from torch import nn

import poptorch_emulator
from tests_emulator.helpers import Step, executors, infer, line, options, t, total, train

FIRST_RUN = """
import sys, poptorch_emulator
poptorch_emulator.install()
assert "torch" not in sys.modules
import poptorch.optim, torch
for _ in range(2):
    poptorch.inferenceModel(torch.nn.ReLU())(torch.ones(1))
assert not [name for name in sys.modules if name.startswith(("pytorch_lightning", "lightning."))]
"""


def test_the_emulator_says_once_that_it_is_no_ipu():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("POPTORCH")}
    run = subprocess.run([sys.executable, "-c", FIRST_RUN], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("not on an IPU") == 1


def test_it_does_not_replace_a_poptorch_that_is_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "poptorch", ModuleType("poptorch"))
    with pytest.raises(RuntimeError, match="already imported"):
        poptorch_emulator.install()


def test_the_log_level_decides_what_reaches_stderr(capsys):
    logger = logging.getLogger("poptorch::python")
    level = logger.level
    for number, text in [(4, "hidden"), (3, "shown")]:
        poptorch.setLogLevel(number)
        logger.warning(text)
    logger.setLevel(level)
    assert capsys.readouterr().err == "[poptorch::python] [warning] shown\n"


def test_executors_compete_for_the_ipus(monkeypatch):
    gc.collect()
    monkeypatch.setenv("POPTORCH_EMULATOR_IPUS", "2")
    assert [poptorch.ipuHardwareIsAvailable(count) for count in (2, 4)] == [True, False]
    first, second = infer(torch.neg, options(replicas=2)), infer(torch.neg)
    first(t(1, 2))
    with pytest.raises(poptorch.Error, match="Failed to acquire 1 IPU"):
        second(t(1))
    first.detachFromDevice()
    second(t(1))
    with pytest.raises(poptorch.Error, match="Failed to acquire 2 IPU"):
        first(t(1, 2))
    second.destroy()
    first(t(1, 2))


def live_tensors_and_objects():
    gc.collect()
    objects = gc.get_objects()
    return sum(issubclass(type(each), torch.Tensor) for each in objects), sys.getallocatedblocks()


def test_memory_is_flat_over_ten_thousand_calls():
    model = Step(lambda m, x: total(m.layer(x) ** 2), layer=nn.Linear(2, 2))
    optimizer = poptorch.optim.Adam(model.parameters(), lr=1e-3)
    executor, x = train(model, optimizer=optimizer), torch.ones(2)

    def run(calls):
        for call in range(calls):
            executor(x)
            if call % 100 == 0:
                optimizer.param_groups[0]["lr"] *= 0.99
                executor.setOptimizer(optimizer)
                model.state_dict()
                optimizer.state_dict()
        return live_tensors_and_objects()

    (tensors, blocks), (later_tensors, later_blocks) = run(500), run(10_000)
    assert later_tensors <= tensors
    assert later_blocks - blocks < 2000  # one leaked object a call would be 10,000


def test_nothing_outlives_an_executor():
    def running():
        return set(threading.enumerate()), set(multiprocessing.active_children())

    threads, processes = running()
    model = line()
    train(model, options(2, 2, 2))(torch.ones(8))
    reference = weakref.ref(executors.pop())
    model.destroy()
    gc.collect()
    assert reference() is None
    assert running()[0] <= threads
    assert running()[1] <= processes


def test_an_interrupted_call_leaves_no_gradient_behind():
    model = Step(lambda m, x: total(m.w[x]), (0.0, 0.0))
    executor = train(model, options(steps=2))
    with pytest.raises(IndexError):
        executor(torch.tensor([0, 9]))
    executor(torch.tensor([1, 1]))
    assert model.w.tolist() == [0, -1]


def as_one_of_two_processes(model):
    opts = options()
    opts.Distributed.configureProcessId(0, 2)
    return train(model, opts)


def test_processes_need_a_place_to_meet(monkeypatch):
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(poptorch.Error, match="MASTER_ADDR"):
        as_one_of_two_processes(line())(t(1))


def test_synthetic_data_moves_no_inputs():
    with poptorch_emulator.record() as traffic:
        assert infer(torch.exp, options().enableSyntheticData(True))(t(1, 2)).shape == (2,)
    assert traffic.input_bytes == 0


@pytest.mark.parametrize("weight", [torch.ones(2).double(), torch.ones(2, 3).t()])
def test_a_weight_that_poptorch_would_misread_is_refused(weight):
    with pytest.raises(poptorch.Error, match="misread"):
        infer(line(weight))(t(1))


def test_a_state_that_poptorch_would_misread_is_refused():
    model = line()
    optimizer = poptorch.optim.Adam(model.parameters())
    optimizer.load_state_dict({**optimizer.state_dict(), "ipu_state": {"Accl1___w": t(1, 2)}, "ipu_param": {}})
    with pytest.raises(poptorch.Error, match="misread"):
        train(model, optimizer=optimizer)(t(1))


def test_only_some_tensors_can_be_anchored():
    opts = options()
    opts.anchorTensor("product", "Mul:0")
    with pytest.raises(poptorch.Error, match="does not model the anchor"):
        infer(line(), opts)(t(1))


def test_a_detach_that_nothing_writes_to_costs_no_copy():
    executor, x = infer(lambda x: torch.nn.functional.dropout(x.detach(), training=False) * 2), t(1)
    executor(x)
    with torch.autograd.profiler.profile() as profile:
        executor(x)
    assert "aten::clone" not in {event.name for event in profile.function_events}
