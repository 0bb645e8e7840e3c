"""Several host processes, as PopRun, ``mpirun`` or ``torchrun`` start them. They talk through gloo."""

import atexit
import functools
import time
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from typing import Any, Iterator, List, Optional

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import Tensor

from ...plugins.environments import ClusterEnvironment


def _disconnect() -> None:
    if dist.is_initialized():
        time.sleep(0.5)  # gloo's threads need the GIL to free their last tensors, or the process hangs or aborts
        dist.destroy_process_group()
    _side_channel.cache_clear()


def _collective() -> Any:
    """Returns a new ``TorchCollective``, from the Fabric that belongs to the Lightning package in use."""
    plugins = ClusterEnvironment.__module__.partition(".environments.")[0]
    return import_module(f"{plugins}.collectives").TorchCollective()


@functools.lru_cache(maxsize=None)
def _side_channel(world: Any, timeout: timedelta) -> Any:
    return _collective().create_group(backend="gloo", timeout=timeout)


class Processes:
    """This process's place among the others, and the collectives between them.

    The strategy makes it from the cluster environment. For a single process, each collective returns what it was given.
    """

    def __init__(self, cluster: Any = None, timeout: timedelta = timedelta(minutes=30)) -> None:
        is_launched = cluster is not None and cluster.creates_processes_externally
        self.count: int = cluster.world_size() if is_launched else 1
        self.rank: int = cluster.global_rank() if self.count > 1 else 0
        self._cluster, self.timeout = cluster, timeout
        self._is_apart = False

    @property
    def local_rank(self) -> int:
        return self._cluster.local_rank() if self.count > 1 else 0

    @property
    def node_rank(self) -> int:
        return self._cluster.node_rank() if self.count > 1 else 0

    def connect(self) -> None:
        """Joins the process group, unless this process is alone or has joined already.

        The group outlives the run, as DDP's does, since saving a checkpoint after ``fit`` needs it.
        """
        if self.count > 1 and not dist.is_initialized():
            meeting_point = self._cluster.main_address, self._cluster.main_port
            _collective().setup(
                *meeting_point, backend="gloo", rank=self.rank, world_size=self.count, timeout=self.timeout
            )
            atexit.register(_disconnect)

    def side_channel(self) -> Any:
        """Returns a collective on a second group, which stays free while a process waits in the main group."""
        return _side_channel(dist.group.WORLD, self.timeout)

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
            _collective().barrier()

    def broadcast(self, value: Any, source: int = 0) -> Any:
        return _collective().broadcast_object_list([value], source)[0] if self._is_connected else value

    def gather_objects(self, value: Any, group: Optional[Any] = None) -> List[Any]:
        """Returns the ``value`` of each process, in the order of their ranks."""
        if not self._is_connected:
            return [value]
        values = [None] * dist.get_world_size(group)
        dist.all_gather_object(values, value, group)
        return values

    def all_gather(self, tensor: Tensor, group: Optional[Any], sync_grads: bool) -> Tensor:
        """Returns the tensors of all processes, stacked along a new first dimension.

        Tensors of different lengths cannot be stacked, so they come back as one row that holds them all.
        """
        if not self._is_connected:
            return tensor
        if len(set(self.gather_objects((tensor.shape, tensor.dtype), group))) > 1:
            return in_one_row(self.gather_objects(tensor.detach().clone(), group))
        with torch.set_grad_enabled(sync_grads and torch.is_grad_enabled()):
            return torch.stack(differentiable.all_gather(tensor.contiguous(), group or dist.group.WORLD))

    def reduce(self, tensor: Any, group: Optional[Any], operation: Any) -> Any:
        """Returns the reduction of a tensor over all processes. ``operation`` is a name or a ``ReduceOp``."""
        if not (self._is_connected and isinstance(tensor, Tensor)):
            return tensor
        if isinstance(operation, str):
            is_mean = operation.lower() in ("mean", "avg")
        else:
            is_mean = operation == dist.ReduceOp.AVG
        if is_mean or operation is None:  # gloo has no mean
            operation = dist.ReduceOp.SUM
        elif isinstance(operation, str):
            operation = getattr(dist.ReduceOp, operation.upper())
        total = tensor.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, operation, group)
        return total / dist.get_world_size(group) if is_mean else total

    def share_weights(self, module: torch.nn.Module) -> None:
        """Gives every process the weights of process 0."""
        if self._is_connected:
            for tensor in (*module.parameters(), *module.buffers()):
                shared = tensor.detach().clone(memory_format=torch.contiguous_format)
                _collective().broadcast(shared.reshape(-1).view(torch.uint8), 0)  # gloo lacks some dtypes
                tensor.data.copy_(shared)


def in_one_row(parts: List[Tensor]) -> Tensor:
    """Joins the parts along their first dimension, and puts a dimension of size 1 in front.

    Padding the parts in order to stack them would invent samples.
    """
    filled = [torch.atleast_1d(part) for part in parts if part.numel()] or parts[:1]
    if len({part.shape[1:] for part in filled}) > 1:
        raise ValueError(
            f"`all_gather` got the shapes {[tuple(part.shape) for part in parts]} from the processes, but only their"
            " first dimension may differ. Pad the others to one size."
        )
    return torch.cat(filled).unsqueeze(0)
