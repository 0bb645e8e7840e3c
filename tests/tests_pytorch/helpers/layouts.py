"""Watches how programs lie on the IPUs."""

from contextlib import contextmanager
from unittest import mock

from pytorch_lightning._ipu.device import memory


@contextmanager
def ipus_and_mode():
    """Yields a list that gets the number of IPUs and the execution mode of each program that is compiled."""
    seen, report = [], memory.report

    def watching(schedule, code, program, **settings):
        mode = ("pipelined", "sharded", "phased")[program.executor.options.toDict()["execution_mode"]]
        seen.append((len({stage.ipu for stage in schedule.stages if stage.terms}), mode))
        report(schedule, code, program, **settings)

    with mock.patch.object(memory, "report", watching):
        yield seen
