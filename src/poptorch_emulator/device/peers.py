"""Under PopRun every device program is a synchronized run. Where the hardware would hang, this raises an error."""

import functools
import os
from datetime import timedelta
from enum import Enum
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import popdist
from ..enums import ConnectionType
from ..errors import Error
from .pool import patience

if TYPE_CHECKING:
    from ..options import Options

_RULE = (
    "All processes must make the same calls on an executor whose options span them. Use"
    " `Options.Distributed.disable()` for one that a process uses alone"
)


class Run(Enum):
    COMPILE = "a compile"
    STEP = "a step"
    READ_WEIGHTS = "a copy of the weights to the host"
    WRITE_WEIGHTS = "a copy of the weights to the device"
    READ_OPTIMIZER_STATE = "a read of the optimizer state"
    WRITE_OPTIMIZER_STATE = "a write of the optimizer state"
    WRITE_HYPERPARAMETERS = "a write of the optimizer's settings"
    READ_RANDOM_STATE = "a read of the random state"
    WRITE_RANDOM_STATE = "a write of the random state"


_RUNS = list(Run)


def _patience() -> timedelta:
    return timedelta(seconds=patience())


@functools.lru_cache(maxsize=None)
def _device_links(world: Any) -> Any:
    """A group of its own, as the IPUs' links are: a host collective of the user's must not answer a device program."""
    return dist.new_group(backend="gloo", timeout=_patience())


class Peers:
    """The processes that an executor's options span."""

    def __init__(self, options: "Options") -> None:
        self._rank, self._count = options.Distributed.processId, options.Distributed.numProcesses
        self._is_offline = options.connection_type == ConnectionType.Never
        self._has_new_random_state = False

    def join(self, run: Run) -> None:
        """Returns once all processes make this run. PopTorch keeps the random state until the next step."""
        if self._is_offline or (run is Run.READ_RANDOM_STATE and not self._has_new_random_state):
            return
        popdist._check_run(run.value, is_alone=self._count == 1)
        if run in (Run.STEP, Run.READ_RANDOM_STATE, Run.WRITE_RANDOM_STATE):
            self._has_new_random_state = run is Run.STEP
        if self._count == 1:
            return
        codes = torch.zeros(self._count, dtype=torch.int64, device="cpu")
        codes[self._rank] = _RUNS.index(run)
        for rank, code in enumerate(self.sum(codes, run).tolist()):
            if _RUNS[code] is not run:
                raise Error(f"Process {self._rank} makes {run.value}, but process {rank} {_RUNS[code].value}. {_RULE}.")

    def sum(self, tensor: Tensor, run: Run) -> Tensor:
        if not dist.is_initialized() and not {"MASTER_ADDR", "MASTER_PORT"} <= set(os.environ):
            raise Error(
                f"The options describe {self._count} processes, and the emulator joins them through gloo. Set"
                " MASTER_ADDR and MASTER_PORT, or call `torch.distributed.init_process_group` first."
            )
        try:
            if not dist.is_initialized():
                dist.init_process_group("gloo", rank=self._rank, world_size=self._count, timeout=_patience())
            dist.all_reduce(tensor, group=_device_links(dist.group.WORLD))
        except RuntimeError as error:
            raise Error(
                f"Process {self._rank} makes {run.value}, but another has ended, or has not joined it within"
                f" {_patience().total_seconds():.0f} s (POPTORCH_EMULATOR_SYNC_TIMEOUT). {_RULE}."
            ) from error
        return tensor
