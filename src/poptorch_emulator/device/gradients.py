"""Gathers one update's gradients: over accumulation steps, replicas and processes."""

from typing import TYPE_CHECKING, List, Sequence

import torch
from torch import Tensor

from ..enums import MeanReductionStrategy, ReductionType
from ..traffic import count
from .half import write_rounded
from .peers import Peers, Run

if TYPE_CHECKING:
    from ..options import Options


class Accumulator:
    """``reduce`` gives gradients that are still ``divisor`` times too large, as PopART's are before the update."""

    def __init__(self, options: "Options", dtype: torch.dtype) -> None:
        training = options.Training
        self._steps, self._replicas = training.gradient_accumulation, options.replication_factor
        self._peers, self._processes = Peers(options), options.Distributed.numProcesses
        self._dtype = dtype if self._steps > 1 else torch.float  # only accumulation has accumulators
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
                if total.dtype == torch.half:
                    write_rounded(total, total.float().add_(gradient, alpha=self._share))
                else:
                    total.add_(gradient, alpha=self._share)

    def reduce(self) -> List[Tensor]:
        sums, self._sums = [total.float() for total in self._sums], []
        if self._replicas * self._processes > 1:
            count("reductions")
        return self._across_processes(sums) if self._processes > 1 else sums

    def _across_processes(self, sums: List[Tensor]) -> List[Tensor]:
        flat = self._peers.sum(torch.cat([total.reshape(-1) for total in sums]), Run.STEP)
        return [part.view(total.shape) for part, total in zip(flat.split([total.numel() for total in sums]), sums)]
