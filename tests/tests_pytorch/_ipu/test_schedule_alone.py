"""The backlog of steps by itself, with a count of calls in the place of the device."""

from types import SimpleNamespace

from pytorch_lightning._ipu.schedule.backlog import Backlog
from pytorch_lightning._ipu.tape.step import Step


def test_steps_are_done_at_the_moment_at_which_the_device_counts_their_call():
    device = SimpleNamespace(training_calls=0)
    backlog = Backlog(device)
    for position in range(5):
        backlog.steps.append(Step(None, position, None))
        backlog.steps[-1].ends_update = position % 2 == 1

    backlog.expect(4)
    assert (len(backlog.pending), backlog.updates_made) == (5, 0)
    device.training_calls += 1
    assert ([step.batch for step in backlog.pending], backlog.updates_made) == ([4], 2)
    assert len(backlog.take_all()) == 5
    assert (backlog.pending, backlog.updates_made) == ([], 2)
