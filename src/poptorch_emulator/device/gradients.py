"""Gathers one update's gradients: over accumulation steps, replicas and processes."""

import os
from datetime import timedelta
from typing import TYPE_CHECKING, List, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..enums import MeanReductionStrategy, ReductionType
from ..errors import Error
from ..traffic import count

if TYPE_CHECKING:
    from ..options import Options

_RENDEZVOUS_TIMEOUT = timedelta(minutes=5)


class Accumulator:
    """``reduce`` gives gradients that are still ``divisor`` times too large, as PopART's are before the update."""

    def __init__(self, options: "Options", dtype: torch.dtype) -> None:
        training = options.Training
        self._steps, self._replicas = training.gradient_accumulation, options.replication_factor
        self._rank, self._processes = options.Distributed.processId, options.Distributed.numProcesses
        self._dtype = dtype
        parts = self._steps * self._replicas * self._processes
        is_mean = training.accumulation_and_replication_reduction_type == ReductionType.Mean
        is_running = training.meanAccumulationAndReplicationReductionStrategy == MeanReductionStrategy.Running
        self._share = 1 / parts if is_mean and is_running else 1.0
        self.divisor = parts if is_mean and not is_running else 1
        self._is_single = parts == 1
        self._sums: Sequence[Tensor] = []

    def clear(self) -> None:
        self._sums = []

    def add(self, gradients: Sequence[Tensor]) -> None:
        if self._is_single:
            self._sums = gradients
        elif not self._sums:
            self._sums = [
                gradient.to(torch.float, copy=True).mul_(self._share).to(self._dtype) for gradient in gradients
            ]
        else:
            for total, gradient in zip(self._sums, gradients):
                total.add_(gradient, alpha=self._share)

    def reduce(self) -> List[Tensor]:
        sums, self._sums = [total.float() for total in self._sums], []
        if self._replicas * self._processes > 1:
            count("reductions")
        return self._across_processes(sums) if self._processes > 1 else sums

    def _across_processes(self, sums: List[Tensor]) -> List[Tensor]:
        if not dist.is_initialized():
            if not {"MASTER_ADDR", "MASTER_PORT"} <= set(os.environ):
                raise Error(
                    f"The options describe {self._processes} processes, and the emulator joins them through gloo. Set"
                    " MASTER_ADDR and MASTER_PORT, or call `torch.distributed.init_process_group` first."
                )
            dist.init_process_group("gloo", rank=self._rank, world_size=self._processes, timeout=_RENDEZVOUS_TIMEOUT)
        flat = torch.cat([total.reshape(-1) for total in sums])
        try:
            dist.all_reduce(flat)
        except RuntimeError as error:
            raise Error(f"Process {self._rank} lost contact with another while reducing gradients: {error}") from error
        return [part.view(total.shape) for part, total in zip(flat.split([total.numel() for total in sums]), sums)]
