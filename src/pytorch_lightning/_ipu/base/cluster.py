"""The cluster of processes that ``Options.Distributed`` describes, as PopRun and ``mpirun`` start them."""

import os
import zlib
from typing import Any, Optional

from typing_extensions import override

from ...plugins.environments import ClusterEnvironment
from ...utilities.exceptions import MisconfigurationException


class OpenMPIEnvironment(ClusterEnvironment):
    """A cluster environment that reads Open MPI's variables.

    :func:`environment_for` makes it. Lightning's ``MPIEnvironment`` would need ``mpi4py``, which PopRun does not bring.
    """

    def __init__(self, rank: int, count: int) -> None:
        self._rank, self._count = rank, count

    @staticmethod
    @override
    def detect() -> bool:
        return "OMPI_COMM_WORLD_SIZE" in os.environ

    @property
    @override
    def creates_processes_externally(self) -> bool:
        return True

    @property
    @override
    def main_address(self) -> str:
        if "MASTER_ADDR" not in os.environ and os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") != str(self._count):
            raise self._no_meeting_point_error()
        return os.environ.get("MASTER_ADDR", "127.0.0.1")

    @property
    @override
    def main_port(self) -> int:
        if "MASTER_PORT" in os.environ:
            return int(os.environ["MASTER_PORT"])
        job = os.environ.get("PMIX_NAMESPACE") or os.environ.get("OMPI_MCA_ess_base_jobid")  # noqa: SIM112
        if job is None:
            raise self._no_meeting_point_error()
        # All processes of a job derive the same port, and two jobs on one host most likely differ.
        return 15000 + zlib.crc32(job.encode()) % 15000

    def _no_meeting_point_error(self) -> Exception:
        return MisconfigurationException(
            f"Process {self._rank} of {self._count} does not know where to meet the others. Set MASTER_ADDR to the"
            " host of process 0 and MASTER_PORT to a free port there, in all of them (`mpirun -x MASTER_ADDR=...`)."
        )

    @override
    def world_size(self) -> int:
        return self._count

    @override
    def set_world_size(self, size: int) -> None:
        """Does nothing, since the launcher has decided the number of processes."""

    @override
    def global_rank(self) -> int:
        return self._rank

    @override
    def set_global_rank(self, rank: int) -> None:
        """Does nothing, since the launcher has decided the rank."""

    @override
    def local_rank(self) -> int:
        return int(os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK", os.environ.get("LOCAL_RANK", 0)))

    @override
    def node_rank(self) -> int:
        on_each_host = os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE")
        return int(os.environ.get("NODE_RANK", 0)) if on_each_host is None else self._rank // int(on_each_host)


def environment_for(options: Any, detected: Optional[ClusterEnvironment]) -> Optional[ClusterEnvironment]:
    """Returns the cluster environment that Lightning has detected, or else one for Open MPI.

    The latter is needed if PopTorch's ``options`` name several processes that the detected environment does not know
    of.
    """
    rank, count = options.Distributed.processId, options.Distributed.numProcesses
    is_known = detected is not None and detected.creates_processes_externally and detected.world_size() == count
    return detected if count == 1 or is_known else OpenMPIEnvironment(rank, count)
