"""Several host processes, as PopRun, ``mpirun`` or ``torchrun`` start them. They talk through gloo."""

import atexit
import os
import time
import zlib
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Iterator, List, Optional, Tuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..utilities.exceptions import MisconfigurationException


def _disconnect() -> None:
    if dist.is_initialized():
        # torch 2.0 joins gloo's threads while it holds the GIL, which they need in order to free their last tensors.
        time.sleep(0.5)
        dist.destroy_process_group()


class Processes:
    def __init__(self, rank: int = 0, count: int = 1) -> None:
        self.rank, self.count = rank, count
        self._is_apart = False

    @classmethod
    def detect(cls, options: Any, cluster: Any) -> "Processes":
        if options.Distributed.numProcesses > 1:
            return cls(options.Distributed.processId, options.Distributed.numProcesses)
        if cluster is not None and cluster.creates_processes_externally:
            return cls(cluster.global_rank(), cluster.world_size())
        return cls()

    def local_rank(self, cluster: Any) -> int:
        if self.count == 1:
            return 0
        return int(os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK", cluster.local_rank()))

    def node_rank(self, cluster: Any) -> int:
        if self.count > 1 and "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ:
            return self.rank // int(os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"])
        return cluster.node_rank() if self.count > 1 else 0

    def connect(self, cluster: Any, timeout: timedelta) -> None:
        """The group outlives the run, as DDP's does: saving a checkpoint after ``fit`` needs it."""
        if self.count == 1 or dist.is_initialized():
            return
        if "TORCHELASTIC_RUN_ID" in os.environ:
            method = "env://"
        else:
            method = "tcp://{}:{}".format(*self._meeting_point(cluster))
        dist.init_process_group("gloo", init_method=method, rank=self.rank, world_size=self.count, timeout=timeout)
        atexit.register(_disconnect)

    def _meeting_point(self, cluster: Any) -> Tuple[str, int]:
        if cluster.world_size() == self.count:
            return cluster.main_address, cluster.main_port
        address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
        job = os.environ.get("PMIX_NAMESPACE") or os.environ.get("OMPI_MCA_ess_base_jobid")  # noqa: SIM112
        if address is None and os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(self.count):
            address = "127.0.0.1"
        if port is None and job is not None:
            port = str(15000 + zlib.crc32(job.encode()) % 15000)
        if address is None or port is None:
            raise MisconfigurationException(
                f"Process {self.rank} of {self.count} does not know where to meet the others. Set MASTER_ADDR to the"
                " host of process 0 and MASTER_PORT to a free port there, in all of them (`mpirun -x MASTER_ADDR=...`)."
            )
        return address, int(port)

    @property
    def _is_connected(self) -> bool:
        return self.count > 1 and not self._is_apart and dist.is_initialized()

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Turns the collectives off, for code that not every process runs equally often."""
        self._is_apart = True
        try:
            yield
        finally:
            self._is_apart = False

    def barrier(self) -> None:
        if self._is_connected:
            dist.barrier()

    def broadcast(self, value: Any, source: int = 0) -> Any:
        box = [value]
        if self._is_connected:
            dist.broadcast_object_list(box, source)
        return box[0]

    def gather_objects(self, value: Any) -> List[Any]:
        if not self._is_connected:
            return [value]
        values = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def all_gather(self, tensor: Tensor, group: Optional[Any]) -> Tensor:
        if not self._is_connected:
            return tensor
        parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
        dist.all_gather(parts, tensor.contiguous(), group)
        return torch.stack(parts)

    def reduce(self, tensor: Any, group: Optional[Any], operation: Any) -> Any:
        if not (self._is_connected and isinstance(tensor, Tensor)):
            return tensor
        name = operation.lower() if isinstance(operation, str) else None
        is_mean = name in ("mean", "avg") or (name is None and operation == dist.ReduceOp.AVG)
        if is_mean or operation is None:
            operation = dist.ReduceOp.SUM
        elif name is not None:
            operation = getattr(dist.ReduceOp, name.upper())
        total = tensor.clone()
        dist.all_reduce(total, operation, group)
        return total / dist.get_world_size(group) if is_mean else total

    def share_weights(self, module: torch.nn.Module) -> None:
        """Gives every process the weights of process 0."""
        if self._is_connected:
            for tensor in (*module.parameters(), *module.buffers()):
                shared = tensor.detach().clone(memory_format=torch.contiguous_format)
                dist.broadcast(shared.reshape(-1).view(torch.uint8), 0)  # gloo lacks some dtypes
                tensor.data.copy_(shared)
