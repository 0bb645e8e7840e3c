"""Gathers what the micro-batches of one call return, as the output mode asks."""

from typing import List, Optional

import torch
from torch import Tensor

from ..enums import OutputMode
from ..errors import Error
from .dtypes import visible_dtype


def check_period(mode: int, period: int, device_iterations: int) -> None:
    if mode == OutputMode.EveryN and device_iterations % period:
        raise Error(
            f"The output return period ({period}) must divide the device iterations ({device_iterations}). Change one."
        )


class OutputStream:
    def __init__(self, mode: int, period: int, replicas: int) -> None:
        self._mode, self._period, self._replicas = mode, period, replicas
        self._parts: List[Tensor] = []

    def add(self, tensor: Tensor, iteration: int, replica: int) -> None:
        """Takes a tensor that nothing changes afterwards."""
        if self._mode == OutputMode.All or (self._mode == OutputMode.EveryN and (iteration + 1) % self._period == 0):
            self._parts.append(tensor)
        elif self._mode != OutputMode.EveryN:
            earlier: Optional[Tensor] = self._parts[replica] if replica < len(self._parts) else None
            if earlier is None:
                self._parts.append(tensor)
            else:
                self._parts[replica] = earlier + tensor if self._mode == OutputMode.Sum else tensor

    def result(self) -> Tensor:
        first = self._parts[0]
        if len(self._parts) == 1:
            return first.to(visible_dtype(first.dtype), copy=True, memory_format=torch.contiguous_format)
        joined = torch.cat(self._parts) if first.dim() else torch.stack(self._parts)
        return joined.to(visible_dtype(first.dtype)).contiguous()
