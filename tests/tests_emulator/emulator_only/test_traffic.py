import poptorch
import torch
from torch import nn

from poptorch_emulator import record
from tests_emulator.helpers import infer, line, options, t, train


def counted(traffic):
    return {name: count for name, count in vars(traffic).items() if count}


def test_a_steady_run_moves_only_its_inputs():
    with record() as outer:
        executor = train(line(), options(3, 2, 2))
        executor.compile(torch.ones(12))
        with record() as inner:
            executor(torch.ones(12))
        executor(torch.ones(12))
    executor(torch.ones(12))
    assert counted(inner) == {"calls": 1, "updates": 3, "reductions": 3, "input_bytes": 48}
    assert counted(outer) == {"compiles": 1, "pushes": 1, "calls": 2, "updates": 6, "reductions": 6, "input_bytes": 96}


def test_inputs_count_at_the_devices_width():
    with record() as traffic:
        infer(lambda *xs: sum(xs))(t(1).half(), t(1).double(), t(1).long(), t(1).bool())
    assert traffic.input_bytes == 2 + 4 + 4 + 1


def test_weights_move_once_per_change():
    model = line()
    trainer, validator = train(model), infer(model)
    validator.compile(t(1))
    trainer(t(1))
    with record() as traffic:
        validator(t(1))
        validator(t(1))
        model.state_dict()
    assert (traffic.pulls, traffic.pushes) == (1, 1)


def test_settings_and_state_have_their_own_counters():
    model = nn.Sequential(line())
    optimizer = poptorch.optim.Adam(model.parameters(), lr=0.1)
    executor = train(model, optimizer=optimizer)
    executor(t(1))
    with record() as traffic:
        executor.setOptimizer(optimizer)
        optimizer.param_groups[0]["lr"] = 0.2
        executor.setOptimizer(optimizer)
        optimizer.state_dict()
        optimizer.state_dict()
    assert counted(traffic) == {"optimizer_pushes": 1, "state_reads": 1}
    with record() as traffic:
        executor.detachFromDevice()
        executor.attachToDevice()
    assert counted(traffic) == {"pulls": 1, "pushes": 1, "state_writes": 1}
